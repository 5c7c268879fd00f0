"""Forward and backward over the pieces that packing.py plans, with one piece's activations alive at a time.

On the way down a tree, a piece with children runs without gradients and leaves its keys and values as leaf tensors.
Its descendants attend to those leaves, and their backward passes add up in the leaves' `.grad`. On the way up, the
piece runs again with gradients, and backpropagates its own loss together with what reached its leaves. That is the
chain rule, so the result equals one backward over whole sequences. A piece without children runs once.

Axes: T tokens of a piece, N scored tokens of the batch, V vocabulary.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

import attention
import head
import packing
from attention import Attend, KeysValues, Layer
from data import Batch
from packing import Ints, Piece, Segment

BLOCK_TOKENS = 256  # short siblings share an attention call up to this size: fewer calls, but more masked-out work

TokenLoss = Callable[[Tensor, Tensor], Tensor]  # log-probabilities [n], and their slots [n] in the batch -> scalar


class Policy(nn.Module):
    """The layers and the output layer as one call, which is what FSDP2 needs of its root module."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype  # the compute type

    def forward(self, piece: Piece, attend: Attend, chunk_loss: head.ChunkLoss | None) -> Tensor | None:
        """The piece's loss. With no `chunk_loss`, only run the layers, for `attend` to see their keys and values."""
        device, segments = self.model.device, piece.segments
        tokens = _join([s.tokens for s in segments], device)[None]  # [1, T]
        offsets = np.cumsum([0] + [len(s.tokens) for s in segments])
        scoring = _join([s.scoring - s.start + offset for s, offset in zip(segments, offsets, strict=False)], device)
        if not attention.uses_ours(self.model):
            assert chunk_loss is not None
            return chunk_loss(self.model(input_ids=tokens, use_cache=False).logits[0, scoring], slice(None))
        hidden = attention.hidden_states(self.model, tokens, _positions(segments, device)[None], attend)[0]
        return None if chunk_loss is None else head.chunked_loss(self.model, hidden[scoring], chunk_loss)


@dataclass
class Scores:
    logprobs: Tensor  # [N]
    entropy: Tensor  # [N]


def forward(policy: Policy, batch: Batch, segment_len: int) -> Scores:
    """Score the batch's tokens without gradients."""
    scores = _empty_scores(batch)
    past: list[KeysValues] = []
    with torch.no_grad():
        for piece, down in packing.walk(_plan(policy, batch, segment_len)):
            if down:
                past.append(_run(policy, piece, past, _scorer(piece, batch, scores, None))[1])
            else:
                past.pop()
    return scores


def forward_backward(policy: Policy, batch: Batch, segment_len: int, token_loss: TokenLoss) -> Scores:
    """Add the gradient of the summed `token_loss` to the parameters' `.grad`."""
    scores = _empty_scores(batch)
    past: list[KeysValues] = []
    for piece, down in packing.walk(_plan(policy, batch, segment_len)):
        if down and piece.children:
            with torch.no_grad():
                kept = _run(policy, piece, past, None)[1]
            past.append(
                {layer: (k.clone().requires_grad_(), v.clone().requires_grad_()) for layer, (k, v) in kept.items()}
            )
            del kept
        elif not down:
            leaves = past.pop() if piece.children else {}
            _backward(*_run(policy, piece, past, _scorer(piece, batch, scores, token_loss)), leaves)
    return scores


def _backward(loss: Tensor | None, own: KeysValues, leaves: KeysValues) -> None:
    # The loss is always a root, even if the piece scores nothing: FSDP2's hooks hang on the path through every layer.
    assert loss is not None
    outputs = [loss, *(tensor for layer in leaves for tensor in own[layer])]
    torch.autograd.backward(outputs, [torch.ones_like(loss), *(leaf.grad for kv in leaves.values() for leaf in kv)])


def _plan(policy: Policy, batch: Batch, segment_len: int) -> list[Piece]:
    return (
        packing.plan(batch.rows, segment_len) if attention.uses_ours(policy.model) else packing.plan_plain(batch.rows)
    )


def _empty_scores(batch: Batch) -> Scores:
    return Scores(torch.full_like(batch.advantages, torch.nan), torch.full_like(batch.advantages, torch.nan))


def _scorer(piece: Piece, batch: Batch, scores: Scores, token_loss: TokenLoss | None) -> head.ChunkLoss:
    """What to do with a chunk of the piece's logits: record their scores, and return their loss."""
    piece_slots = _join([segment.slots for segment in piece.segments], batch.targets.device)

    def chunk_loss(logits: Tensor, rows: slice) -> Tensor:  # [n, V]
        slots = piece_slots[rows]
        distribution = (logits.float() / batch.temperature[slots, None]).log_softmax(-1)
        logprobs = distribution.gather(1, batch.targets[slots, None])[:, 0]
        with torch.no_grad():
            scores.logprobs[slots] = logprobs
            scores.entropy[slots] = -distribution.exp().mul_(distribution).nansum(-1)  # 0 * -inf counts as 0
        return logprobs.new_zeros(()) if token_loss is None else token_loss(logprobs, slots)

    return chunk_loss


def _run(
    policy: Policy, piece: Piece, past: list[KeysValues], chunk_loss: head.ChunkLoss | None
) -> tuple[Tensor | None, KeysValues]:
    """One forward pass: the piece's loss, and its keys and values if it has children."""
    blocks = _blocks(piece)
    sizes = [sum(len(segment.tokens) for segment in block) for block in blocks]
    block_of = {block[0]: index for index, block in enumerate(blocks)}
    biases: dict[tuple[int, int | None], Tensor | None] = {}  # by block and window: the layers share them
    own: KeysValues = {}

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if piece.children:
            own[layer] = key, value
        kvs = list(zip(key.split(sizes, 2), value.split(sizes, 2), strict=True))
        outputs = []
        for index, (block, queries) in enumerate(zip(blocks, query.split(sizes, 2), strict=True)):
            prompt = [kvs[block_of[block[0].prompt]]] if block[0].prompt else []
            keys, values = zip(*(kv[layer] for kv in past), *prompt, kvs[index], strict=True)
            if (index, layer.window) not in biases:
                biases[index, layer.window] = _bias(layer, block, query)
            outputs.append(attention.attention(layer, queries, _cat(keys), _cat(values), biases[index, layer.window]))
        return _cat(outputs)

    # Cast the float32 master weights for this call. Unlike autocast, this computes just what the sampler's and the
    # reference's copies do, and the gradient flows back through the cast, so pieces add up in float32.
    cast = {}
    if policy.model.dtype != policy.dtype:
        cast = {name: parameter.to(policy.dtype) for name, parameter in policy.named_parameters()}
    arguments = (piece, attend, chunk_loss)
    return torch.func.functional_call(policy, cast, arguments) if cast else policy(*arguments), own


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


def _bias(layer: Layer, block: list[Segment], like: Tensor) -> Tensor | None:
    """[Q, K], where the keys are all that comes before the block's segments and then the block's own tokens."""
    before = block[0].start
    if before == 0:
        return None
    positions = _positions(block, like.device)
    mask = attention.visible(layer, positions, torch.cat([torch.arange(before, device=like.device), positions]))
    owner = _join([np.full(len(segment.tokens), index) for index, segment in enumerate(block)], like.device)
    mask[:, before:] &= owner[:, None] == owner
    return attention.as_bias(mask, like.dtype)


def _positions(segments: list[Segment], device: torch.device) -> Tensor:
    return _join([s.start + np.arange(len(s.tokens)) for s in segments], device)


def _join(arrays: list[Ints], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays)).to(device)


def _cat(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim=2)
