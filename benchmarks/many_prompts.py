"""Time and memory from a file of many prompts to the first step's batch, with the check of every row.

python benchmarks/many_prompts.py [ROWS ...]
"""

import json
import multiprocessing
import sys
import tempfile
import threading
import time
from pathlib import Path

import datasets
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

sys.path.insert(0, str(Path(__file__).parent.parent))
from flatgrpo.config import Config
from flatgrpo.model import loading as models
from flatgrpo.prompts import sources as prompts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def question(n):
    return f"A shop has {n} apples and sells {n % 97} of them every day. " * 3 + "How many are left after a week?"


def write(folder, count):
    with open(folder / "p.csv", "w") as table, open(folder / "p.jsonl", "w") as lines:
        table.write("prompt,answer\n")
        for n in range(count):
            table.write(f"{question(n)},{n}\n")
            lines.write(json.dumps({"prompt": question(n), "answer": n}) + "\n")
    chats = [[{"role": "user", "content": question(n)}] for n in range(count)]
    pq.write_table(pa.table({"prompt": chats, "answer": range(count)}), folder / "p.parquet", row_group_size=10_000)


def measure(path, count):
    def own_bytes():  # without mapped files, which the system takes back when it needs to
        info = psutil.Process().memory_info()
        return info.rss - info.shared

    def watch():
        while True:
            seen.append(own_bytes())
            time.sleep(0.05)

    datasets.config.HF_DATASETS_CACHE = path.parent / "cache"
    tokenizer = models.load_tokenizer(MODEL)
    seen = [own_bytes()]
    threading.Thread(target=watch, daemon=True).start()
    start = time.process_time()
    loaded = prompts.load(Config(model={"name": MODEL}, data={"path": str(path)}), "data", tokenizer, 8192)
    opened = time.process_time()
    prompts.check_all(loaded)
    prompts.draw(loaded, range(8))
    print(
        f"{count:,} rows, {path.suffix} of {path.stat().st_size / 1e6:.0f} MB: load {opened - start:.1f} s, check "
        f"{time.process_time() - opened:.1f} s of CPU; {(max(seen) - seen[0]) / 1e6:.0f} MB more at the peak",
        flush=True,
    )


def in_own_process(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or [100_000, 1_000_000]):
        with tempfile.TemporaryDirectory() as folder:
            in_own_process(write, Path(folder), count)
            for name in ("p.csv", "p.jsonl", "p.parquet"):
                in_own_process(measure, Path(folder) / name, count)
