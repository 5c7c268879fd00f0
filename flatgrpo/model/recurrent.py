"""Layers that hand on a state of fixed size: gated delta, short convolutions, Mamba-2.

As with attention, the model computes and the caller decides what comes before what. In `attention.hidden_states` each
such layer calls `recur`, which runs it on sequences of the caller's choice, each from a state of the caller's choice.

Axes: B sequences, T tokens.
"""

import inspect
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

State = tuple[Tensor, ...]  # each [B, ...]; empty before a sequence's first token
Recur = Callable[["RecurrentLayer", Tensor], Tensor]  # [B, T, hidden] -> [B, T, hidden]
CACHE_ARGUMENTS = {"cache", "cache_params", "past_key_values"}  # what architectures call their cache
NO_LIMITS = (0.0, math.inf)


class RecurrentLayer:
    """One recurrent layer, which from now on calls `recur` if it gets one. It is also the key of its state."""

    def __init__(self, module: Any, cache_argument: str) -> None:
        self.module, self.cache_argument = module, cache_argument
        # A state has the convolutions' parts first. These are the layer's indices for the parts, known once it has run.
        self.conv_indices: list[int] = []
        self.recurrent_indices: list[int] = []
        self.own_forward, module.forward = module.forward, self._forward

    def _forward(self, hidden_states: Tensor, *arguments: Any, recur: Recur | None = None, **kwargs: Any) -> Any:
        return recur(self, hidden_states) if recur else self.own_forward(hidden_states, *arguments, **kwargs)

    def run(self, x: Tensor, state: State = ()) -> tuple[Tensor, State]:
        """x [B, T, hidden] -> the layer's output, and its state after the last token.

        A single token with a state takes the layer's decoding path. That may write into `state`, and on a GPU it has
        no gradient.
        """
        conv = dict(zip(self.conv_indices, state, strict=False))
        recurrent = dict(zip(self.recurrent_indices, state[len(conv) :], strict=False))
        with self._limit_step_sizes() if state and x.shape[1] == 1 else nullcontext():
            output = self.own_forward(x, **{self.cache_argument: _Cache(conv, recurrent, bool(state))})
        if not state:
            self.conv_indices, self.recurrent_indices = list(conv), list(recurrent)
        return output, (*conv.values(), *recurrent.values())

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
            names = CACHE_ARGUMENTS & inspect.signature(module.forward).parameters.keys()
            if names:
                layers.append(RecurrentLayer(module, min(names)))
    return layers


def from_the_start(layer: RecurrentLayer, x: Tensor) -> Tensor:
    """The `Recur` for whole sequences."""
    return layer.run(x)[0]


@dataclass
class _Cache:
    """Stands in for the cache of transformers, which writes in place and so would cut or corrupt the gradient."""

    conv_states: dict[int, Tensor]
    recurrent_states: dict[int, Tensor]
    resumes: bool  # tokens came before these
    record_past = True  # keeps the convolution off its in-place path

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.conv_states.get(state_idx)

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.recurrent_states.get(state_idx)

    def update_conv_state(self, x: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        """x [B, channels, T] -> the same after the inputs that came before it"""
        if self.resumes:
            x = torch.cat([self.conv_states[state_idx], x], dim=-1)
        self.conv_states[state_idx] = F.pad(x, (conv_kernel_size - x.shape[-1], 0))  # cuts, or fills with zeros
        return x

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.recurrent_states[state_idx] = state
        return state

    def has_previous_state(self, layer_idx: int = 0, state_idx: int = 0) -> bool:
        return self.resumes

    def is_recording_past(self, layer_idx: int) -> bool:
        return True

    def get_recurrent_states_to_keep(self, layer_idx: int = 0) -> int:
        return 0

    # transformers 5.17 reads `cache.layers[index].conv_states[0]`.
    @property
    def layers(self) -> Self:
        return self

    def __getitem__(self, layer_idx: int) -> Self:
        return self
