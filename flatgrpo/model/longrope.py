"""Rotary frequencies that change for the whole sequence once it passes a length, as Phi's do.

transformers decides by the highest position in a pass. Our passes mix sequences and cut them, so the caller decides
for each token: it adds `LONG` to the position. A token is predicted from the tokens before it, so it is their count
that decides, in the sampler and in the trainer.

Axes: B sequences, T tokens, D head size.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LONG = 2**30


def take_over(model: nn.Module) -> None:
    for module in model.modules():
        if getattr(module, "rope_type", None) == "longrope":
            length = module.config.rope_parameters["original_max_position_embeddings"]  # type: ignore[union-attr,index]
            module.forward = partial(_by_token, module.forward, length)  # type: ignore[arg-type]
            vars(model)["flatgrpo_short_length"] = length


def short_length(model: nn.Module) -> int | None:
    """The longest sequence that has the short frequencies. None if there is only one set."""
    return vars(model).get("flatgrpo_short_length")


def shift(length: int, longest_short: int | None) -> int:
    """What to add to the positions of a sequence."""
    return LONG if longest_short is not None and length > longest_short else 0


def _by_token(rotary: Callable[..., tuple[Tensor, ...]], length: int, x: Tensor, position_ids: Tensor) -> tuple:
    """position_ids [B, T] -> cosines and sines, each [B, T, D]"""
    long = position_ids >= LONG
    with_short = rotary(x, position_ids.masked_fill(long, 0))
    with_long = rotary(x, F.pad(position_ids % LONG, (0, 1), value=length))
    return tuple(torch.where(long[..., None], a[:, :-1], b) for a, b in zip(with_long, with_short, strict=True))
