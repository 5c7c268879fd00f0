"""Would drafting a last row's tokens from its siblings pay? Count the tokens that a pass would give.

    python benchmarks/drafting.py CONFIG [--section.key VALUE ...]

It samples one step. For each group's longest row, from where it is alone, it drafts what followed the longest
earlier match of its last few, in the prompt, the siblings or itself. A row's draws are fixed by its seed, so a drafted
token is accepted exactly when it is the one that was sampled.
"""

import sys
from itertools import groupby
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
import infer
from flatgrpo.config import load_config
from flatgrpo.engine import engines
from flatgrpo.task import load_task


def draft(so_far, siblings, size):
    for length in (4, 3, 2, 1):
        for text in (so_far, *siblings):
            for end in range(len(text) - 1, length - 1, -1):
                if text[end - length : end] == so_far[-length:]:
                    return text[end : end + size]
    return []


def passes(row, siblings, size):
    at, count = max(map(len, siblings)), 0
    while at < len(row):
        right = [a == b for a, b in zip(draft(row[:at], siblings, size), row[at:], strict=False)]
        at, count = at + 1 + [*right, False].index(False), count + 1
    return count


if __name__ == "__main__":
    config = load_config(description=__doc__)
    records = infer.roll_out(engines.load(config), load_task(config, check_prompts=False), config, 0, 0, {})
    groups = [sorted((r["input_ids"] for r in rows), key=len) for _, rows in groupby(records, lambda r: r["group_id"])]
    alone = sum(len(group[-1]) - len(group[-2]) for group in groups)
    for size in (1, 3, 7):
        needed = sum(passes(group[-1], group[:-1], size) for group in groups)
        print(f"drafts of {size}: {alone / max(1, needed):.2f} tokens a pass, over {alone} tokens of last rows")
