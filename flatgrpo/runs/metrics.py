"""The record of a run: for each step metrics.jsonl, TensorBoard and one line to read."""

import itertools
import json
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
from torch.utils.tensorboard import SummaryWriter

from flatgrpo import rollouts
from flatgrpo.config import Config
from flatgrpo.errors import log, printable
from flatgrpo.files import writing

SHOWN = {  # metric: label and format in the printed line
    "reward": "reward {:.3f}",
    "loss": "loss {:+.4f}",
    "kl": "kl {:.4f}",
    "entropy": "entropy {:.2f}",
    "grad_norm": "grad {:.2f}",
    "completion_len": "len {:.1f}",
    "time_step": "{:.1f} s",
}
# k3 is half the squared gap, so these stand for log-probabilities that typically differ by 0.0014 and by 0.14.
MISMATCH_LIMIT = {torch.float32: 1e-6, torch.bfloat16: 1e-2}
NO_SIGNAL_STEPS = 5  # in a row, before a warning
SAMPLES_EVERY = 10  # steps between completions in TensorBoard

Metrics = dict[str, float | None]  # None: there was nothing to measure


@contextmanager
def timed(metrics: Metrics, name: str) -> Iterator[None]:
    """Add the block's seconds to `metrics[name]`."""
    start = time.perf_counter()
    yield
    metrics[name] = (metrics.get(name) or 0.0) + time.perf_counter() - start


def to_tensorboard(writer: SummaryWriter, step: int, metrics: Metrics, prefix: str = "") -> None:
    for name, value in metrics.items():
        if value is not None:
            writer.add_scalar(prefix + name, value, step)
    writer.flush()


def recorder(config: Config, dtype: torch.dtype, first_step: int) -> Callable[[int, Metrics, list[Path]], None]:
    """A function that records a finished step, given its metrics and its rollout files."""
    with writing(config.output_dir / "tensorboard"):  # TensorBoard hides what earlier attempts wrote from here on
        writer = SummaryWriter(config.output_dir / "tensorboard", purge_step=first_step)
    durations: deque[float] = deque(maxlen=50)
    steps_without_signal = 0

    def record(step: int, metrics: Metrics, files: list[Path]) -> None:
        nonlocal steps_without_signal
        metrics = {name: x if x is not None and math.isfinite(x) else None for name, x in metrics.items()}  # for JSON
        with writing(path := config.output_dir / "metrics.jsonl"), open(path, "a") as file:
            file.write(json.dumps({"step": step} | metrics) + "\n")
        with writing(config.output_dir / "tensorboard"):
            if step % SAMPLES_EVERY == 0 and (samples := _samples(files)):
                writer.add_text("samples", samples, step)
            to_tensorboard(writer, step, metrics)

        if step == first_step + 1:
            durations.clear()  # the first step includes the sampler's start
        durations.append(metrics["time_step"] or 0.0)
        left = timedelta(seconds=round(sum(durations) / len(durations) * (config.steps - step - 1)))
        shown = [form.format(metrics[name]) for name, form in SHOWN.items() if metrics.get(name) is not None]
        log("  ".join([f"step {step + 1:>{len(str(config.steps))}}/{config.steps}", *shown, f"{left} left"]))
        if (mismatch := metrics["mismatch_kl_no_lag"] or 0.0) > MISMATCH_LIMIT[dtype]:
            log(
                f"warning: rows with no policy lag have a mismatch_kl of {mismatch:.2g}, far above rounding. "
                "Check that the sampler has the trainer's weights, type and temperature, and records every eviction."
            )
        no_signal = metrics["no_signal_frac"] == 1 and config.loss.primary.function == "rl"
        steps_without_signal = steps_without_signal + 1 if no_signal else 0
        if steps_without_signal % 50 == NO_SIGNAL_STEPS:
            log(
                f"warning: for {steps_without_signal} steps no group has had rewards that differ, so there is nothing "
                "to learn from. Look at the samples with report.py, or with run.py CONFIG --check."
            )

    return record


def _samples(files: list[Path]) -> str:
    """The step's first rows as Markdown. Every line is indented, which makes it a code block and keeps it text."""
    rows = itertools.islice((record for path in files for record in rollouts.stream(path)), 4)
    texts = [f"reward {r.get('reward')}\n{printable(r['completion'][-2000:])}" for r in rows if "completion" in r]
    return "".join(f"    {line}\n" for text in texts for line in [*text.splitlines(), ""])
