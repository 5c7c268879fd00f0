"""Layers that hand on a state of fixed size: gated delta, short convolutions, Mamba-2.

As with attention, the model computes and the caller decides what comes before what. In `attention.hidden_states` each
such layer calls `recur`, which runs it on sequences of the caller's choice, each from a state of the caller's choice.

Axes: B sequences, T tokens.
"""

import inspect
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

State = tuple[Tensor, ...]  # each [B, ...]; empty before a sequence's first token
Recur = Callable[["RecurrentLayer", Tensor], Tensor]  # [B, T, hidden] -> [B, T, hidden]
CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")  # what architectures call their cache
NO_LIMITS = (0.0, math.inf)


class RecurrentLayer:
    """One recurrent layer, which from now on calls `recur` if it gets one. It is also the key of its state."""

    def __init__(self, module: Any, cache_argument: str) -> None:
        self.module, self.cache_argument = module, cache_argument
        self.state_names: list[tuple[str, int]] = []  # such as ("conv", 0); known once it has run
        self.own_forward, module.forward = module.forward, self._forward

    def _forward(self, hidden_states: Tensor, *arguments: Any, recur: Recur | None = None, **kwargs: Any) -> Any:
        return recur(self, hidden_states) if recur else self.own_forward(hidden_states, *arguments, **kwargs)

    def run(self, x: Tensor, state: State = ()) -> tuple[Tensor, State]:
        """x [B, T, hidden] -> the layer's output, and its state after the last token.

        A single token with a state takes the layer's decoding path. That may write into `state`, and on a GPU it has
        no gradient.
        """
        cache = _Cache(dict(zip(self.state_names, state, strict=False)))
        with self._limit_step_sizes() if state and x.shape[1] == 1 else nullcontext():
            output = self.own_forward(x, **{self.cache_argument: cache})
        if not self.state_names:
            self.state_names = list(cache.after)
        return output, tuple(cache.after[name] for name in self.state_names)

    def _limit_step_sizes(self) -> AbstractContextManager:
        """Mamba-2 holds its step sizes, softplus(dt + bias), within limits, but forgets to on its decoding path."""
        limits = tuple(getattr(self.module, "time_step_limit", None) or NO_LIMITS)
        if limits == NO_LIMITS:
            return nullcontext()
        low, high = (limit + math.log(-math.expm1(-limit)) if limit else -math.inf for limit in limits)  # softplus⁻¹
        bias = self.module.dt_bias

        def clamp(_: nn.Module, __: Any, projected: Tensor) -> None:  # [B, 1, channels], of which dt is the last
            projected[..., -len(bias) :].clamp_(low - bias, high - bias)

        return self.module.in_proj.register_forward_hook(clamp)


def patch_layers(model: nn.Module) -> list[RecurrentLayer]:
    """Find the recurrent layers by what they have: a place in the cache, and a convolution over tokens."""
    layers = []
    for module in model.modules():
        if hasattr(module, "layer_idx") and any(isinstance(child, nn.Conv1d) for child in module.children()):
            names = [name for name in CACHE_ARGUMENTS if name in inspect.signature(module.forward).parameters]
            if names:
                layers.append(RecurrentLayer(module, names[0]))
    return layers


def from_the_start(layer: RecurrentLayer, x: Tensor) -> Tensor:
    """The `Recur` for whole sequences."""
    return layer.run(x)[0]


class _Cache:
    """Stands in for the cache of transformers, which writes in place and so would cut or corrupt the gradient."""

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
