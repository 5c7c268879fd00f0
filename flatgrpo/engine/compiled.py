"""Compile one layer of the model for decoding, and run every layer through that code.

torch.compile reuses its code for a module of the same class and shapes, so a model of 30 layers compiles about as fast
as one of a single layer. But the code must not depend on which layer it is, and attention does, through its cache. So
attention is an operator that the compiler cannot look into. It calls the pass's `attend` for each layer in turn.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from flatgrpo.model import attention, layers
from flatgrpo.model.attention import Attend, Layer

_next_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")
torch.library.define("flatgrpo::attend", "(Tensor query, Tensor key, Tensor value) -> Tensor")
torch.library.impl("flatgrpo::attend", "default", lambda *inputs: _next_attend.get()(*inputs).contiguous())
torch.library.register_fake("flatgrpo::attend", lambda q, _, v: q.new_empty(*q.shape[:3], v.shape[3]))


def opaque_attend(_: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return torch.ops.flatgrpo.attend(query, key, value)


class CompiledLayers:
    """`in_order` are the model's attention layers as a pass calls them.

    A layer with a recurrent part stays eager. So does one with experts, whose kernel depends on the number of rows.
    """

    def __init__(self, model: PreTrainedModel, in_order: list[Layer]) -> None:
        self.in_order = in_order
        recurrent = {layer.module for layer in attention.traits(model).recurrent_layers}
        self.eager = {
            layer: layer.forward
            for layer in layers.decoder_layers(model)
            if recurrent.isdisjoint(layer.modules()) and not layers.fused_experts(layer)
        }
        options: Any = {"compile_threads": 1, "size_asserts": False}
        self.compiled = {x: _any_rows(torch.compile(x.forward, fullgraph=True, options=options)) for x in self.eager}

    @contextmanager
    def swapped_in(self, attend: Attend) -> Iterator[Attend]:
        """For one pass. Yields what to give `hidden_states` in place of `attend`."""
        in_order = iter(self.in_order)
        token = _next_attend.set(lambda *inputs: attend(next(in_order), *inputs))
        for layer, forward in self.compiled.items():
            vars(layer)["forward"] = forward
        try:
            yield opaque_attend
        finally:
            _next_attend.reset(token)
            for layer, forward in self.eager.items():
                vars(layer)["forward"] = forward


def _any_rows(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Tell the compiler at the first call that the number of rows will vary, or it would compile twice to learn so."""
    marked = False

    def call(*arguments: Any, **keywords: Any) -> Any:
        nonlocal marked
        if not marked and (rows := arguments[0].shape[0]) > 1:
            marked = True
            for x in tree_leaves((arguments, keywords)):
                if isinstance(x, Tensor) and x.ndim and len(x) == rows:
                    torch._dynamo.maybe_mark_dynamic(x, 0)
        return forward(*arguments, **keywords)

    return call
