"""The record of a run: config.json once, and for each step metrics.jsonl, TensorBoard and one line to read."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib.metadata import version
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from config import Config
from utils import atomic, log

LIBRARIES = ["torch", "transformers", "datasets", "pyarrow", "accelerate"]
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

Metrics = dict[str, float | None]  # None: there was nothing to measure


@contextmanager
def timed(metrics: Metrics, name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    metrics[name] = time.perf_counter() - start


def over_ranks(totals: dict[str, Tensor | int], means: dict[str, tuple[Tensor, int]], device: torch.device) -> Metrics:
    """Add up `totals`, and each (sum, count) of `means` before dividing. Every rank must pass the same names."""
    pairs = [*((total, 0) for total in totals.values()), *means.values()]
    table = torch.tensor([[float(x) for x in pair] for pair in pairs], dtype=torch.float64, device=device)
    if dist.is_initialized():
        dist.all_reduce(table)
    summed = dict(zip([*totals, *means], table.tolist(), strict=True))
    return {
        name: total if name in totals else total / count if count else None for name, (total, count) in summed.items()
    }


def write_config(config: Config, **facts: Any) -> None:
    record = config.model_dump(mode="json") | {"versions": {name: version(name) for name in LIBRARIES}} | facts
    with atomic(config.output_dir / "config.json") as temporary:
        temporary.write_text(json.dumps(record, indent=2) + "\n")


def to_tensorboard(writer: SummaryWriter, step: int, metrics: Metrics, prefix: str = "") -> None:
    for name, value in metrics.items():
        if value is not None:
            writer.add_scalar(prefix + name, value, step)
    writer.flush()


def recorder(config: Config, dtype: torch.dtype) -> Callable[[int, Metrics], None]:
    """A function that records a finished step."""
    writer = SummaryWriter(config.output_dir / "tensorboard")
    durations: list[float] = []

    def record(step: int, metrics: Metrics) -> None:
        with open(config.output_dir / "metrics.jsonl", "a") as file:
            file.write(json.dumps({"step": step} | metrics) + "\n")
        to_tensorboard(writer, step, metrics)

        durations.append(metrics["time_step"] or 0.0)
        recent = durations[1:][-50:] or durations  # the first step includes the sampler's start
        left = timedelta(seconds=round(sum(recent) / len(recent) * (config.steps - step - 1)))
        shown = [form.format(metrics[name]) for name, form in SHOWN.items() if metrics.get(name) is not None]
        log("  ".join([f"step {step + 1:>{len(str(config.steps))}}/{config.steps}", *shown, f"{left} left"]))
        if (mismatch := metrics["mismatch_kl_no_lag"] or 0.0) > MISMATCH_LIMIT[dtype]:
            log(
                f"warning: rows with no policy lag have a mismatch_kl of {mismatch:.2g}, far above rounding. "
                "Check that the sampler has the trainer's weights, type and temperature, and records every eviction."
            )

    return record
