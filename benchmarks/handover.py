"""What handing over weights and checkpoints costs the trainer.

    python benchmarks/handover.py [CONFIG] [--section.key VALUE ...]
    torchrun --standalone --nproc-per-node 4 benchmarks/handover.py --memory MODEL

The first makes two runs with a sampler at staleness 1: one writes in the loop, and one behind the next step. Each has
52 steps, and so one checkpoint. The second prints by how much a publish raises a sharded rank's memory, on Linux.
"""

import ctypes
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
from compat.wrappers import gather

import run
from flatgrpo.config import Config, load_config
from flatgrpo.runs.metrics import timed
from flatgrpo.runs.versions import Version
from flatgrpo.trainer import distributed as ranks, loading, publishing
from flatgrpo.trainer.weight_sync import Handover


def train_without_thread():
    publish, spent = Handover.publish, {}

    def publish_now(self, now=True):
        return publish(self, now) | {"time_checkpoint": spent.pop("seconds", 0.0)}

    def checkpoint_now(self):
        with timed(spent, "seconds"):
            self.save()

    Handover.publish, Handover.start_checkpoint = publish_now, checkpoint_now
    runpy.run_path(str(ROOT / "train.py"), run_name="__main__")


def measure(trainer, settings):
    """The metrics of all steps but the first, which waits for the sampler's start."""
    with tempfile.TemporaryDirectory() as out:
        settings = [*settings, "--output_dir", out]
        gpus = [str(index) for index in range(torch.cuda.device_count())]
        ours, (theirs,) = run.divide_hardware(load_config(settings), torch.get_num_threads(), gpus)
        with subprocess.Popen([sys.executable, ROOT / "infer.py", *settings], env=os.environ | theirs) as sampler:
            try:
                subprocess.run([sys.executable, *trainer, *settings], env=os.environ | ours, check=True)
            finally:
                sampler.kill()
        return [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()[1:]]


def compare(words):
    given = bool(words) and not words[0].startswith("--")
    file, flags = (words[0], words[1:]) if given else (str(ROOT / "configs/quickstart.toml"), words)
    settings, rows = [file, "--steps=52", "--infer.max_staleness=1", "--eval.path=", *flags], []
    for name, trainer in (("in the loop", [__file__, "--without-thread"]), ("behind the step", [ROOT / "train.py"])):
        steps = measure(trainer, settings)
        blocked, whole = (
            [m[key] + m.get("time_checkpoint", 0) for m in steps] for key in ("time_publish", "time_step")
        )
        shares = sum(blocked) / sum(whole), median(part / step for part, step in zip(blocked, whole, strict=True))
        seconds = fmean(whole), *(fmean(m[key] for m in steps) for key in ("time_wait", "time_write"))
        rows.append([name, *(f"{share:.2%}" for share in shares), *(f"{x:.2f} s" for x in seconds)])
    print("| writes | blocked | in the median step | a step | `time_wait` | `time_write` |\n" + "|---" * 6 + "|")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


def growth(work):
    """In MB, from the memory in use before to the peak."""

    def status(key):
        return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # forget this process's peak
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def memory(name):
    world = ranks.join()
    with tempfile.TemporaryDirectory() as folder:
        out = ranks.from_zero(world, lambda: folder)
        config = Config(model={"name": name}, output_dir=out, train={"shard": True}, loss={"kl_coef": 0})
        model = loading.load_policies(config, torch.float32, world)[0].model
        layout = publishing.layout(model, torch.float32)
        by_layers = growth(lambda: publishing.publish(layout, Version().next(), {}, config, world))
        whole = growth(lambda: gather(model, torch.float32, world.rank))
        print(f"rank {world.rank}: {by_layers:.0f} MB by layers, {whole:.0f} MB when rank zero gathers all")
        ranks.leave(world)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--without-thread"]:
        del sys.argv[1]
        train_without_thread()
    elif sys.argv[1:2] == ["--memory"]:
        memory(sys.argv[2])
    else:
        compare(sys.argv[1:])
