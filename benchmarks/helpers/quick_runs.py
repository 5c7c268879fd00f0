"""Real runs that start in a second, as forks of a process that has imported the libraries."""

import os
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT), str(ROOT / "tests"), str(ROOT / "tests" / "startup")]
os.environ["PYTHONPATH"] = str(ROOT / "tests" / "startup")

import forks

TOY = "benchmarks/helpers/toy_tasks.py"


def flags(settings):
    return [f"--{key}={value}".replace("'", '"') for key, value in settings.items()]


def rewards(*names):
    return [{"name": name} for name in names]


def train(config, settings, out, sampler_settings=(), stop=lambda: False):
    """Run to the end or until `stop`, unless `out` has that run already. The weights are deleted."""
    if (out / "over").exists():
        return
    shutil.rmtree(out, ignore_errors=True)
    words, cache = [config, *flags(settings), f"--output_dir={out}"], {"HF_DATASETS_CACHE": out.parent / ".datasets"}
    sampler_words = [*words, *flags(dict(sampler_settings))]
    with (
        forks.running("train.py", *words, **cache) as trainer,
        forks.running("infer.py", *sampler_words, **cache) as sampler,
    ):
        while trainer.is_alive() and not sampler.exitcode and not stop():
            trainer.join(0.2)
        printed = trainer.output() + sampler.output()
    if not (out / "metrics.jsonl").exists():
        sys.exit(printed)
    for name in ("weights", "checkpoints", "final"):
        shutil.rmtree(out / name, ignore_errors=True)
    (out / "over").write_text(printed)
