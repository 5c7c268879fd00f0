"""Does anything grow that should not?

    python benchmarks/long_run.py [--steps 1000]

First a long run of a tiny model with pruning on: memory, disk and step time along the way. Then the memory that one
rank needs to read its 256 rows of a step, as other ranks and their rows are added.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

ROOT = Path(__file__).parent.parent
sys.path += [str(ROOT), str(ROOT / "tests")]
from flatgrpo import rollouts
from flatgrpo.config import Config

import forks
import stepping
import tiny

LOGS = ("metrics.jsonl", "tensorboard")


def kilobytes(out):
    """(all but the logs, the logs)"""
    sizes = [0, 0]
    for folder, _, names in os.walk(out):
        for path in (Path(folder) / name for name in names):
            if path.exists():
                sizes[path.relative_to(out).parts[0] in LOGS] += path.stat().st_size // 1024
    return sizes


def long_run(folder, steps):
    tiny.save_model("llama", folder / "model")
    flags = [tiny.write_config(folder, folder / "model"), "--steps", steps + 50, "--train.lr", 1e-4]
    flags += ["--rollouts.keep_last", 5, "--checkpoint.every", 50]
    processes, out = [forks.start(script, *flags) for script in ("train.py", "infer.py")], folder / "out"
    print("| step | trainer | sampler | folder without logs | logs | median step |\n" + "|---" * 6 + "|")
    for step in (steps // 10, steps // 2, steps):
        tiny.until((out / "rollouts" / f"step_{step + 10:06d}").exists, seconds=3600)
        for process in processes:
            psutil.Process(process.pid).suspend()
        time.sleep(0.1)
        memory = [f"{psutil.Process(process.pid).memory_info().rss / 2**20:.0f} MB" for process in processes]
        seconds = statistics.median(m["time_step"] for m in tiny.read_metrics(out)[step - 50 : step])
        cells = [step, *memory, *(f"{size} kB" for size in kilobytes(out)), f"{seconds * 1000:.0f} ms"]
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
        for process in processes:
            psutil.Process(process.pid).resume()
    forks.finish(processes)


def one_ranks_memory(folder, rows=256, length=4096):
    random = np.random.default_rng(0)
    for ranks in (1, 4, 16):
        files = [rollouts.part_path(folder / str(ranks), 0, part, ranks) for part in range(ranks)]
        for part, path in enumerate(files):
            sample = [{"input_ids": random.integers(1000, size=length), "reward": random.random()} for _ in range(rows)]
            rollouts.write(path, [row | {"group_id": (part * rows + i) // 8} for i, row in enumerate(sample)])
        tracemalloc.start()
        limits = rollouts.Limits(0, 0, 1000, None, 1.0)
        batch, _ = stepping.read_batch(files, limits, Config(model={"name": "m"}), 0, ranks, tiny.CPU)
        peak, arrow = tracemalloc.get_traced_memory()[1], pa.default_memory_pool().max_memory()
        tracemalloc.stop()
        print(f"{ranks} ranks, {len(batch.rows)} own rows: {peak / 2**20:.1f} MB, and {arrow / 2**20:.1f} MB in Arrow")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"OMP_NUM_THREADS": "1", "HF_DATASETS_CACHE": f"{folder}/cache"}
        long_run(Path(folder), parser.parse_args().steps)
        one_ranks_memory(Path(folder))
