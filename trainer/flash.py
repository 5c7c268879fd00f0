"""A piece's attention as one call of flash-attn's variable-length kernel, where that is installed and applies.

Each segment is one of the kernel's sequences. Its keys are its ancestors', its prompt's and then its own, so there are
more keys than queries. The kernel aligns its causal mask with the last key, which is what that needs.

Axes: H query heads, Hkv key/value heads, Q the piece's tokens, K those and its ancestors', D head size.
"""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from modeling import attention
from modeling.attention import Layer
from support.utils import UserError
from trainer.packing import Piece, Segment

Kernel = Callable[..., Tensor]


@dataclass
class Layout:
    keys: Tensor  # indices into K, sequence after sequence
    query_ends: Tensor  # [segments + 1] from 0
    key_ends: Tensor  # [segments + 1]
    longest: tuple[int, int]  # queries and keys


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


def kernel_for(query: Tensor, value: Tensor) -> Kernel | None:
    fits = query.is_cuda and query.dtype == torch.bfloat16 and query.shape[-1] == value.shape[-1] <= 256
    return _installed(query.device) if fits else None


@functools.cache
def _installed(device: torch.device) -> Kernel | None:
    if importlib.util.find_spec("flash_attn") is None:
        return None
    kernel = importlib.import_module("flash_attn").flash_attn_varlen_func
    check(kernel, device, torch.bfloat16)
    return kernel


def check(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> None:
    """Refuse a kernel that aligns its mask in another way, as flash-attn did before 2.1."""
    generator, layer = torch.Generator().manual_seed(0), Layer(torch.nn.Identity(), 0.3, 6, 2.0)
    query, key, value = (torch.randn(1, 2, n, 32, generator=generator).to(device, dtype) for n in (3, 8, 8))
    piece = Piece([Segment(np.zeros(3, np.int64), 5, np.zeros(0, np.int64), np.zeros(0, np.int64))])
    positions = torch.arange(8, device=device)
    bias = attention.as_bias(attention.visible(layer, positions[5:], positions), dtype)
    expected = attention.attention(layer, query, key, value, bias)
    if not (attend(kernel, lay_out(piece, 5, device), layer, query, key, value) - expected).abs().max() < 0.1:
        raise UserError("The installed flash-attn gives other results than torch's attention. Upgrade or uninstall it.")
