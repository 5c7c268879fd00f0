"""Time report.py on made-up runs of 1,000 steps, and the page in Chromium.

python benchmarks/report_speed.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
from flatgrpo import rollouts

import browser

STEPS, GROUPS = 1000, 16
SHAPES = {"16 x 16 x 4 tokens": (16, 4), "16 x 8 x 512 tokens": (8, 512), "16 x 8 x 8,192 tokens": (8, 8192)}


def make_run(run, group_size, tokens):
    """Every step links to one file, of words drawn from the docs."""
    random = np.random.default_rng(0)
    words = np.array(" ".join(path.read_text() for path in (ROOT / "docs").glob("*.md")).split())
    records = [
        {"input_ids": random.integers(50_000, size=64 + tokens), "logprobs": -random.random(64 + tokens)}
        | {"prompt_len": 64, "group_id": index // group_size, "reward": random.random()}
        | {"prompt": " ".join(words[:48]), "completion": " ".join(random.choice(words, tokens * 3 // 4))}
        for index in range(GROUPS * group_size)
    ]
    rollouts.write(first := rollouts.part_path(run, 0, 0, 1), records)
    for step in range(1, STEPS):
        rollouts.step_folder(run, step).mkdir()
        os.link(first, rollouts.part_path(run, step, 0, 1))
    with open(run / "metrics.jsonl", "w") as file:
        for step in range(STEPS):
            values = {f"metric_{index}": random.normal() for index in range(30)}
            print(json.dumps({"step": step, "reward": step / STEPS + random.normal(0, 0.1)} | values), file=file)


if __name__ == "__main__":
    print(
        "| groups x samples x length | write | its CPU time | page | open | next step | search |\n" + "|---" * 7 + "|"
    )
    for name, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder, browser.start() as tab:
            make_run(Path(folder), *shape)
            start, used = time.perf_counter(), sum(os.times()[2:4])
            subprocess.run([sys.executable, ROOT / "report.py", folder], check=True, stdout=subprocess.DEVNULL)
            written, used = time.perf_counter(), sum(os.times()[2:4]) - used
            tab.open(page := Path(folder) / "report.html")
            opened = time.perf_counter()
            tab.evaluate("document.querySelector('#previous').click(), document.body.offsetHeight")
            cells = [f"{written - start:.0f} s", f"{used:.0f} s", f"{page.stat().st_size / 1e6:.1f} MB"]
            cells += [f"{opened - written:.1f} s", f"{time.perf_counter() - opened:.2f} s"]
            start = time.perf_counter()
            tab.evaluate("search('reward'), document.body.offsetHeight")
            cells += [f"{time.perf_counter() - start:.2f} s"]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
