"""At its first call, RWKV divides some of its weights in place, to keep float16 from overflowing.

Saved weights would be divided again by whoever loads them, and neither adapters nor quantised weights would follow. We
never compute in float16, so we switch that off. The model's function stays the same.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

UNDIVIDED = "undivided"  # an empty file in a checkpoint. One of release 34b1397 lacks it, and has the divided weights.
DIVIDED = re.compile(r"rwkv\.blocks\.(\d+)\.(attention\.output|feed_forward\.value)\.(lora_B\.default\.)?weight")


def keep_weights(model: Any) -> None:
    if getattr(model.config, "rescale_every", 0) > 0:
        model.asked_to_rescale_every, model.config.rescale_every = model.config.rescale_every, 0


def mark(checkpoint: Path, names: Iterable[str]) -> None:
    if any(map(DIVIDED.fullmatch, names)):
        (checkpoint / UNDIVIDED).touch()


def divisors(model: Any, checkpoint: Path) -> dict[nn.Parameter, int]:
    """By how much the checkpoint's values of the model's parameters are too small."""
    if not (every := getattr(model, "asked_to_rescale_every", 0)) or (checkpoint / UNDIVIDED).exists():
        return {}
    matches = ((DIVIDED.fullmatch(name), parameter) for name, parameter in model.named_parameters())
    return {parameter: 2 ** (int(match[1]) // every) for match, parameter in matches if match}
