"""A piece's attention as one call of a variable-length flash kernel: flash-attn's 2, 3 or 4, or torch's own.

Each segment is one of the kernel's sequences. Its keys are its ancestors', its prompt's and then its own, so there are
more keys than queries. The kernel aligns its causal mask with the last key, which is what that needs.

Axes: H query heads, Hkv key/value heads, Q the piece's tokens, K those and its ancestors', D head size.
"""

import functools
import importlib.util
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flatgrpo.errors import UserError, brief, log
from flatgrpo.model import attention
from flatgrpo.model.attention import Layer
from flatgrpo.trainer.prefix_tree import Piece, Segment

Kernel = Callable[..., Tensor]  # called as flash-attn 2's `flash_attn_varlen_func` is
# In the order in which they are tried. Version 4 is late since it compiles as it runs, and 2 ships a draft of it.
MODULES = {
    "flash-attn 3": "flash_attn_interface",
    "flash-attn 2": "flash_attn",
    "flash-attn 4": "flash_attn.cute",
    "torch": "torch.nn.attention.varlen",
}


@dataclass
class Layout:
    keys: Tensor  # indices into K, sequence after sequence
    query_ends: Tensor  # [segments + 1] from 0
    key_ends: Tensor  # [segments + 1]
    longest: tuple[int, int]  # queries and keys


@dataclass(frozen=True)
class Case:
    """What a kernel is checked on. Each has its own limits on heads, windows and caps, some only in the backward."""

    heads: int = 2
    key_heads: int = 2
    head_size: int = 32
    slides: bool = True
    capped: bool = True


def lay_out(piece: Piece, earlier: int, device: torch.device) -> Layout:
    """`earlier` counts the ancestors' tokens."""
    ends = np.cumsum([0] + [len(segment.tokens) for segment in piece.segments])
    own = {segment: earlier + np.arange(ends[i], ends[i + 1]) for i, segment in enumerate(piece.segments)}
    keys = [np.concatenate([np.arange(earlier), *([own[s.prompt]] if s.prompt else []), own[s]]) for s in own]
    key_ends = np.cumsum([0, *map(len, keys)])
    bounds = [torch.tensor(x, dtype=torch.int32, device=device) for x in (ends, key_ends)]
    longest = int(np.diff(ends).max()), max(map(len, keys))
    return Layout(torch.from_numpy(np.concatenate(keys)).to(device), bounds[0], bounds[1], longest)


def attend(kernel: Kernel, layout: Layout, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """query [1, H, Q, D], key and value [1, Hkv, K, D] -> [1, H, Q, D]"""
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    options = dict(softmax_scale=layer.scale, causal=True, softcap=layer.softcap or 0.0)
    window = (layer.window - 1, 0) if layer.window else (-1, -1)
    sizes = (layout.query_ends, layout.key_ends, *layout.longest)
    output = kernel(query, key[layout.keys], value[layout.keys], *sizes, window_size=window, **options)
    return output.transpose(0, 1)[None]


def kernel_for(query: Tensor, value: Tensor, layer: Layer | None = None) -> Kernel | None:
    """None leaves it to SDPA. With no `layer`, the kernel must serve any, which torch's does not: it has no cap."""
    if not (query.is_cuda and query.dtype == torch.bfloat16 and query.shape[-1] == value.shape[-1] <= 256):
        return None
    if layer and (layer.chunk or layer.sinks is not None):
        return None
    needs = (bool(layer.window), bool(layer.softcap)) if layer else (True, True)
    return choose(query.device, query.dtype, Case(query.shape[1], value.shape[1], query.shape[-1], *needs))


@functools.cache
def choose(device: torch.device, dtype: torch.dtype, case: Case) -> Kernel | None:
    """The first installed kernel that agrees with plain attention. One line tells of those that did not."""
    faults, chosen, used = [], None, "SDPA"
    for name in MODULES:
        try:
            if not (name == "torch" and case.capped) and (kernel := load(name)):
                check(kernel, device, dtype, case)
                chosen, used = kernel, f"{name}'s kernel"
                break
        except Exception as error:  # built for another torch or another GPU, or not for these heads
            faults.append(f"{name}'s kernel ({brief(error):.200})")
    if faults:
        _log_once(f"trainer: cannot use {' or '.join(faults)}, so attention runs on {used}.")
    return chosen


@functools.cache
def _log_once(message: str) -> None:
    log(message)


def load(name: str) -> Kernel | None:
    """One of `MODULES`, unchecked. None if it is not installed."""
    path = MODULES[name]
    spec = importlib.util.find_spec(path.partition(".")[0]) and importlib.util.find_spec(path)
    if spec is None or spec.origin is None:  # version 4 alone makes `flash_attn` a folder with no code of its own
        return None
    module = importlib.import_module(path)
    if name == "torch":  # 2.11 takes fewer key heads without being told, and 2.13 must be told
        grouped = {"enable_gqa": True} if "enable_gqa" in inspect.signature(module.varlen_attn).parameters else {}
        return functools.partial(_call_torch, functools.partial(module.varlen_attn, **grouped))
    return functools.partial(_call_flash_attn, module.flash_attn_varlen_func, None if name == "flash-attn 4" else -1)


def _call_flash_attn(
    function: Callable[..., Any], unbounded: int | None, *arguments: Any, window_size: tuple[int, int], **options: Any
) -> Tensor:
    """The versions name their arguments alike but order them differently, and some return the log-sum-exp too."""
    sizes = dict(zip(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), arguments[3:], strict=True))
    window = tuple(unbounded if side < 0 else side for side in window_size)
    output = function(*arguments[:3], window_size=window, **sizes, **options)
    return output[0] if isinstance(output, tuple) else output


def _call_torch(function: Kernel, *arguments: Any, **options: Any) -> Tensor:
    """It has no `causal`: the window ends at the query."""
    if options["softcap"]:
        raise NotImplementedError("torch's kernel has no soft cap")
    return function(*arguments, scale=options["softmax_scale"], window_size=(options["window_size"][0], 0))


def check(kernel: Kernel, device: torch.device, dtype: torch.dtype, case: Case | None = None) -> None:
    """Refuse a kernel with another output or gradient, as flash-attn had before 2.1, with its mask at the first key."""
    case, generator, nothing = case or Case(), torch.Generator().manual_seed(0), np.zeros(0, np.int64)
    layer = Layer(torch.nn.Identity(), 1.7 / case.head_size**0.5, 6 if case.slides else None, case.capped * 2.0 or None)
    # Two siblings, of 3 and 4 tokens, after 5 of an ancestor.
    piece = Piece([Segment(np.zeros(length, np.int64), 5, nothing, nothing) for length in (3, 4)])
    positions, owner = torch.tensor([*range(8), *range(5, 9)]), torch.tensor([0] * 5 + [1] * 3 + [2] * 4)
    visible = attention.visible(layer, positions[5:], positions) & ((owner == 0) | (owner == owner[5:, None]))
    shapes = [(case.heads, 7), (case.key_heads, 12), (case.key_heads, 12), (case.heads, 7)]
    *inputs, upstream = (torch.randn(1, *shape, case.head_size, generator=generator).to(dtype) for shape in shapes)

    def results(function: Callable[..., Tensor], *where: Any) -> list[Tensor]:
        leaves = [x.detach().to(*where).requires_grad_() for x in inputs]
        with torch.enable_grad():
            output = function(layer, *leaves)
        return [x.detach().float().cpu() for x in (output, *torch.autograd.grad(output, leaves, upstream.to(output)))]

    found = results(functools.partial(attend, kernel, lay_out(piece, 5, device)), device)
    plain = functools.partial(attention.attention, bias=attention.as_bias(visible, torch.float32))
    if not all((x - y).norm() < 0.04 * y.norm() for x, y in zip(found, results(plain, torch.float32), strict=True)):
        raise UserError("The installed flash-attn gives other results than torch's attention. Upgrade or uninstall it.")
