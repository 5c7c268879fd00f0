"""Send kill -9 to a random process of a run at random moments, and start it again with the same command each time.

    python benchmarks/faults.py [--kills 50] [--seed 0] [--staleness 0]

After each kill it checks for hangs, orphans, torn files, and missing or doubled steps. At the end the run must have
the weights of an unbroken one, bit for bit. It runs a tiny model on two sharded ranks, with two samplers.
Above staleness 0, weights are written behind the next step, and no two runs end with the same weights.
"""

import argparse
import contextlib
import glob
import json
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import torch
import torch.distributed.checkpoint as dcp

ROOT = Path(__file__).parent.parent
sys.path += [str(ROOT), str(ROOT / "tests")]
from flatgrpo.reaper import alive

import forks
import tiny

SETTINGS = "--train.shard --checkpoint.every 3 --eval.every 4 --rollouts.keep_last 2"
WRITES = ["checkpoints/.*.tmp", "weights/.step*.tmp", "rollouts/*/.*.tmp"]
MOMENTS = ["start-up", "any time", "any time", *WRITES]


def role(process):
    scripts = {"train.py": "rank", "infer.py": "sampler", "processes.py": "torchrun"}
    with contextlib.suppress(psutil.NoSuchProcess):
        return next((scripts[Path(w).name] for w in process.cmdline() if Path(w).name in scripts), None)


def left_over(out):
    return [p for p in psutil.process_iter(["cmdline"]) if str(out.parent / "run.toml") in (p.info["cmdline"] or ())]


def wait_for_moment(moment, launcher, out, rng):
    def running_until(condition):
        deadline = time.monotonic() + 200
        while not condition():
            assert launcher.is_alive() and time.monotonic() < deadline, "a hang or a crash:\n" + launcher.output()
            time.sleep(0.02)

    if moment == "start-up":
        running_until(lambda: any(map(role, psutil.Process(launcher.pid).children())))
        end = time.monotonic() + rng.uniform(0, 15)
        running_until(lambda: time.monotonic() > end or "trainer: " in launcher.output())
        return
    running_until(lambda: " left" in launcher.output())  # it has trained a step
    time.sleep(rng.uniform(0, 1.5))


def check_files(out):
    """Everything that is visible is whole. Returns the number of recorded steps."""
    for path in out.glob("rollouts/step_*/part-*"):
        assert pq.read_table(path).num_rows
    for path in out.glob("weights/step_*"):
        assert tiny.flat(path).isfinite().all() and (path / "version.json").exists()
    for path in out.glob("checkpoints/step_*"):
        stored = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        dcp.load({key: torch.empty(item.size) for key, item in stored.items()}, checkpoint_id=path, no_dist=True)
        assert (path / "progress.json").exists()
    for path in [*out.glob("[!.]*.json"), *out.glob("*/step_*.json"), *out.glob("*/step_*/*.json")]:
        json.loads(path.read_text())
    steps = [metrics["step"] for metrics in tiny.read_metrics(out)] if (out / "metrics.jsonl").exists() else []
    assert steps == list(range(len(steps)))
    return len(steps)


def survive(folder, kills, seed, staleness=0):
    """Returns how often each process was hit at each kind of moment, and the steps of the finished run."""
    rng, out, hits, furthest = random.Random(seed), folder / "out", Counter(), 0
    tiny.save_model("llama", folder / "model")
    flags = [tiny.write_config(folder, folder / "model"), *SETTINGS.split(), "--eval.path", folder / "prompts.jsonl"]
    flags += ["--infer.max_staleness", staleness]
    for kill in range(kills):
        launcher = forks.start("run.py", *flags, "--train.ranks", 2, "--infer.workers", 2, "--steps", 10**6)
        try:
            parent = psutil.Process(launcher.pid)
            wait_for_moment(moment := rng.choice(MOMENTS), launcher, out, rng)
            family = [parent, *parent.children(recursive=True)]
            victim = rng.choice([parent, *filter(role, family[1:])])  # not what a library starts for a moment
            name = role(victim) or "launcher"
            if moment in WRITES:  # last, since a write is over in milliseconds
                tiny.until(lambda: glob.glob(moment, root_dir=out), pause=0.0002)
            victim.kill()
            if name == "sampler":  # the run goes on, so it is stopped once the new sampler has done its part
                tiny.until(lambda: "Starting it again" in launcher.output())  # noqa: B023
                enough = launcher.output().count(" left") + 2
                tiny.until(lambda: launcher.output().count(" left") >= enough)  # noqa: B023
                launcher.terminate()
            launcher.join(25)
            assert launcher.exitcode in ((143,) if name == "sampler" else (1, -9)), launcher.output()
            tiny.until(lambda: not any(map(alive, [*family, *left_over(out)])), seconds=60)  # noqa: B023
        finally:
            launcher.kill()
        torn = len(list(out.rglob(".*.tmp")))
        steps = check_files(out)
        furthest = max(furthest, steps)  # a resume goes back to its checkpoint
        hits.update([name, moment, *["left a write unfinished"] * bool(torn)])
        print(f"kill {kill + 1}: {name} at {moment}; {steps} steps, {torn} unfinished writes", flush=True)

    flags += ["--steps", steps := furthest + 3]
    tiny.run(*flags, ranks=2, workers=2)
    tiny.run(*flags, "--output_dir", folder / "unbroken", ranks=2, workers=2)
    assert check_files(out) == steps and not list(out.rglob(".*.tmp"))
    assert staleness or torch.equal(tiny.flat(out / "final"), tiny.flat(folder / "unbroken" / "final"))
    assert sorted(os.listdir(out / "evals")) == sorted(os.listdir(folder / "unbroken" / "evals")), os.listdir(
        out / "evals"
    )
    return hits, steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--staleness", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"OMP_NUM_THREADS": "1", "HF_DATASETS_CACHE": f"{folder}/cache"}
        os.environ["PYTHONPATH"] = str(ROOT / "tests" / "startup")
        hits, steps = survive(Path(folder), arguments.kills, arguments.seed, arguments.staleness)
    print(f"{steps} steps{'' if arguments.staleness else ', with the weights of an unbroken run'}.", dict(hits))
