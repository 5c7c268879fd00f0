"""Time `analyze_repetition` on texts of several kinds and lengths.

python benchmarks/repetition_speed.py
"""

import sys
import timeit
import zlib
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))
from repetition import analyze_repetition


def compress_all(windows):
    for window in windows:
        zlib.compress(window, 9)


if __name__ == "__main__":
    prose = "".join(path.read_text() for path in sorted((ROOT / "docs").glob("*.md")))  # longer than a window
    for kind, unit in (("prose", prose), ("a loop", "Wait, let me check that again. ")):
        for length in (10**6, 10**7):
            text = (unit * (length // len(unit) + 1))[:length]
            seconds = min(timeit.repeat(partial(analyze_repetition, text), number=1, repeat=3))
            windows = [text[w.start : w.end].encode() for w in analyze_repetition(text).windows]
            alone = min(timeit.repeat(partial(compress_all, windows), number=1, repeat=3))
            print(f"{kind}, {length:,} characters: {seconds * 1000:.0f} ms; zlib alone {alone * 1000:.0f} ms")
