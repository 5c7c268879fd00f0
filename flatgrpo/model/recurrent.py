"""Layers that hand on a state of fixed size: gated delta, short convolutions, Mamba-2.

As with attention, the model computes and the caller decides what comes before what. In `attention.hidden_states` each
such layer calls `recur`, which runs it on runs of tokens, each from the state of its choice.

Axes: B sequences, T tokens.
"""

import inspect
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

State = tuple[Tensor, ...]  # each [B, ...]; empty before a sequence's first token
CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
NO_LIMITS = (0.0, math.inf)


@dataclass(eq=False)
class Mixer:
    """One recurrent layer. It is also the key under which its state is kept."""

    module: nn.Module
    forward: Callable[..., Tensor]  # its own
    cache_argument: str
    parts: list[tuple[str, int]] = field(default_factory=list)  # what its state's tensors are, known once it has run


Recur = Callable[[Mixer, Tensor], Tensor]  # [B, T, hidden] -> [B, T, hidden]


def take_over(model: nn.Module) -> None:
    """A recurrent layer is known by what it has: a place in the cache, and a convolution over tokens."""
    found = []
    for module in model.modules():
        if not (hasattr(module, "layer_idx") and any(isinstance(x, nn.Conv1d) for x in module.children())):
            continue
        arguments = inspect.signature(module.forward).parameters
        if argument := next((name for name in CACHE_ARGUMENTS if name in arguments), None):
            found.append(mixer := Mixer(module, module.forward, argument))
            module.forward = partial(_dispatch, mixer)
    vars(model)["flatgrpo_mixers"] = found


def mixers(model: nn.Module) -> list[Mixer]:
    return vars(model).get("flatgrpo_mixers", [])


def _dispatch(mixer: Mixer, hidden_states: Tensor, *arguments: Any, recur: Recur | None = None, **kwargs: Any) -> Any:
    return recur(mixer, hidden_states) if recur else mixer.forward(hidden_states, *arguments, **kwargs)


def run(mixer: Mixer, x: Tensor, state: State = ()) -> tuple[Tensor, State]:
    """x [B, T, hidden] -> the layer's output, and its state after the last token.

    One token with a state takes the layer's decoding path. That may write into `state`, and on a GPU has no gradient.
    """
    cache = _Cache(dict(zip(mixer.parts, state, strict=False)))
    with _steps_limited(mixer.module) if state and x.shape[1] == 1 else nullcontext():
        output = mixer.forward(x, **{mixer.cache_argument: cache})
    if not mixer.parts:
        mixer.parts = list(cache.after)
    return output, tuple(cache.after[part] for part in mixer.parts)


def from_the_start(mixer: Mixer, x: Tensor) -> Tensor:
    """The `Recur` for whole sequences."""
    return run(mixer, x)[0]


def _steps_limited(module: Any) -> AbstractContextManager:
    """Mamba-2 holds its step sizes, softplus(dt + bias), within limits, but not on its decoding path."""
    if (limits := tuple(getattr(module, "time_step_limit", None) or NO_LIMITS)) == NO_LIMITS:
        return nullcontext()
    low, high = (limit + math.log(-math.expm1(-limit)) if limit else -math.inf for limit in limits)

    def limit(_: nn.Module, __: Any, projected: Tensor) -> None:  # [B, 1, channels], of which dt is the last
        projected[..., -len(module.dt_bias) :].clamp_(low - module.dt_bias, high - module.dt_bias)

    return module.in_proj.register_forward_hook(limit)


class _Cache:
    """What a layer asks of transformers' cache, which writes in place and so would cut or corrupt the gradient."""

    record_past = True  # keeps the convolution off its in-place path

    def __init__(self, before: dict[tuple[str, int], Tensor]) -> None:
        self.before, self.after = before, dict(before)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.before.get(("conv", state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.before.get(("recurrent", state_idx))

    def update_conv_state(self, x: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        """x [B, channels, T] -> the same after the inputs that came before it"""
        if (before := self.get_conv_state(layer_idx, state_idx)) is not None:
            x = torch.cat([before, x], dim=-1)
        self.after["conv", state_idx] = F.pad(x, (conv_kernel_size - x.shape[-1], 0))  # cuts, or fills with zeros
        return x

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.after["recurrent", state_idx] = state
        return state

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return bool(self.before)

    def is_recording_past(self, layer_idx: int) -> bool:
        return self.record_past

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    # transformers 5.17 reads `cache.layers[index].conv_states[0]`.
    def __getitem__(self, layer_idx: int) -> "_Cache":
        return self

    @property
    def layers(self) -> "_Cache":
        return self

    @property
    def conv_states(self) -> dict[int, Tensor]:
        return {index: x for (kind, index), x in self.before.items() if kind == "conv"}

    @property
    def recurrent_states(self) -> dict[int, Tensor]:
        return {index: x for (kind, index), x in self.before.items() if kind == "recurrent"}
