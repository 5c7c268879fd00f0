"""What each token of a piece attends to: its ancestors' keys and values, its prompt's, and its own segment's.

Sliding windows and evictions hide some of those keys. Keys that no query of a block sees are left out of its attention
call, so with compaction a piece costs the same however long the sequence before it is.

Axes: Q queries, K keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from flatgrpo.compaction import NEVER
from flatgrpo.model import attention
from flatgrpo.model.attention import Attend, Layer, Reach
from flatgrpo.model.recurrent import Mixer
from flatgrpo.trainer import flash
from flatgrpo.trainer.prefix_tree import Ints, Piece, Segment

BLOCK_TOKENS = 256  # short siblings share an attention call up to this size: fewer calls, but more masked-out work
Handed = dict[Layer | Mixer, tuple[Tensor, ...]]  # an attention layer's keys and values, or a recurrent layer's state


@dataclass
class Past:
    """What a piece with children leaves for them."""

    segment: Segment
    keys_values: Handed


@dataclass
class View:
    """What one block sees in the layers of one reach."""

    ancestors: list[tuple[Past, int]]  # each from this offset on
    bias: Tensor | None  # [Q, K] over those, the prompt if it is in the piece, and the block's own tokens


def keep(piece: Piece, own: Handed, requires_grad: bool) -> Past:
    def leaf(x: Tensor) -> Tensor:  # a copy, since `x` may be a view that would keep the queries alive too
        return x.detach().clone().requires_grad_(requires_grad)

    return Past(piece.segments[0], {layer: tuple(map(leaf, tensors)) for layer, tensors in own.items()})


def release_expired(past: list[Past], piece: Piece) -> None:
    """Free the earlier segments of this piece's own row that are wholly evicted. No later piece can see them."""
    current = piece.segments[0]
    for ancestor in past:
        same_row = current.expires is not None and ancestor.segment.expires is current.expires
        if same_row and ancestor.keys_values and _expiry(current, _span(ancestor.segment)).max() <= current.start:
            ancestor.keys_values = {}


def attender(piece: Piece, past: list[Past]) -> tuple[Attend, Handed]:
    """The piece's attention function, and where that puts the piece's keys and values if it has children."""
    blocks = _blocks(piece)
    sizes = [sum(len(segment.tokens) for segment in block) for block in blocks]
    block_of = {block[0]: index for index, block in enumerate(blocks)}
    views: dict[tuple[int, Reach], View] = {}  # by block and reach: the layers share them
    own: Handed = {}
    evicts = any(segment.expires is not None for segment in [*piece.segments, *(p.segment for p in past)])
    layout = cache(partial(flash.lay_out, piece, sum(len(p.segment.tokens) for p in past)))

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if piece.children:
            own[layer] = key, value
        if not evicts and (kernel := flash.kernel_for(query, value, layer)):
            keys, values = zip(*(p.keys_values[layer] for p in past), (key, value), strict=True)
            return flash.attend(kernel, layout(query.device), layer, query, _cat(keys), _cat(values))
        kvs = list(zip(key.split(sizes, 2), value.split(sizes, 2), strict=True))
        outputs = []
        for index, (block, queries) in enumerate(zip(blocks, query.split(sizes, 2), strict=True)):
            if (index, layer.reach) not in views:
                views[index, layer.reach] = _view(layer, block, past, query)
            view = views[index, layer.reach]
            earlier = [[x[:, :, first:] if first else x for x in p.keys_values[layer]] for p, first in view.ancestors]
            prompt = [kvs[block_of[block[0].prompt]]] if block[0].prompt else []
            keys, values = zip(*earlier, *prompt, kvs[index], strict=True)
            outputs.append(attention.attention(layer, queries, _cat(keys), _cat(values), view.bias))
        return _cat(outputs)

    return attend, own


def _blocks(piece: Piece) -> list[list[Segment]]:
    """Split a piece into runs of segments that share an attention call: a prompt, or completions of one prompt."""
    blocks: list[list[Segment]] = []
    size = 0
    for segment in piece.segments:
        size += len(segment.tokens)
        if blocks and segment.start > 0 and blocks[-1][0].prompt is segment.prompt and size <= BLOCK_TOKENS:
            blocks[-1].append(segment)
        else:
            blocks.append([segment])
            size = len(segment.tokens)
    return blocks


def _view(layer: Layer, block: list[Segment], past: list[Past], like: Tensor) -> View:
    start, device = block[0].start, like.device  # siblings start at the same position
    if start == 0 and block[0].expires is None:
        return View([], None)

    # What the block's first queries no longer see, no later one does.
    ancestors, spans = [], [_span(block[0].prompt)] if block[0].prompt else []
    for ancestor in filter(lambda ancestor: ancestor.keys_values, past):
        span = _span(ancestor.segment)
        seen = np.any([_expiry(segment, span) > start for segment in block], axis=0)
        seen &= span >= attention.first_visible(layer, start)
        if seen.any():
            ancestors.append((ancestor, int(seen.argmax())))
            spans.append(span[seen.argmax() :])

    key_positions = np.concatenate([*spans, *map(_span, block)])
    keys, queries = join([key_positions], device), positions(block, device)
    mask = attention.visible(layer, queries, keys)
    before, first = len(keys) - len(queries), 0
    for segment in block:
        end = first + len(segment.tokens)
        mask[first:end, before : before + first] = mask[first:end, before + end :] = False  # its siblings
        if segment.expires is not None:
            expires = _expiry(segment, key_positions.clip(max=len(segment.expires) - 1))  # a sibling may be longer
            mask[first:end] &= queries[first:end, None] < join([expires], device)
        first = end
    return View(ancestors, attention.as_bias(mask, like.dtype))


def _expiry(segment: Segment, key_positions: Ints) -> Ints:
    return np.full(len(key_positions), NEVER) if segment.expires is None else segment.expires[key_positions]


def _span(segment: Segment) -> Ints:
    return np.arange(segment.start, segment.start + len(segment.tokens))


def positions(segments: list[Segment], device: torch.device) -> Tensor:
    return join([_span(segment) for segment in segments], device)


def join(arrays: list[Ints], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays)).to(device)


def _cat(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim=2)
