"""Forward and backward over the pieces that packing.py plans, with one piece's activations alive at a time.

On the way down a tree, a piece with children runs without gradients and leaves what it hands on as leaf tensors: keys
and values, and recurrent states. Its descendants start from those leaves, and their backward passes add up in the
leaves' `.grad`. On the way up, the piece runs again with gradients, and backpropagates its own loss together with what
reached its leaves. That is the chain rule, so the result equals one backward over whole sequences. A piece without
children runs once.

Axes: T tokens of a piece, N scored tokens of the batch, V vocabulary.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from flatgrpo.model import attention, lm_head as head, longrope, lora, probe, recurrent, vision
from flatgrpo.model.attention import Attend
from flatgrpo.model.recurrent import Recur
from flatgrpo.trainer import attention as context, distributed as ranks, prefix_tree as packing, states
from flatgrpo.trainer.attention import Handed, Past
from flatgrpo.trainer.batch import Batch
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.prefix_tree import Needs, Piece, Segment

# Log-probabilities, entropies, batch slots and, if the batch has `kept`, full log-probabilities: each [n] -> scalar
TokenLoss = Callable[..., Tensor]
FORWARD, FORWARD_AND_BACKWARD, DONE = range(3)


class Policy(nn.Module):
    """The layers and the output layer as one call, which is what FSDP2 needs of its root module."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, adapters_off: bool = False) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype  # the compute type
        self.adapters_off = adapters_off  # for a reference that shares its model with a LoRA policy
        self.sharded_over: World | None = None
        # Called after a piece's layers with its scoring positions [n] in [0, T) and their slots [n]. Adds to its loss.
        self.added_loss: Callable[[Tensor, Tensor], Tensor] | None = None

    def forward(
        self, piece: Piece, attend: Attend, chunk_loss: head.ChunkLoss | None, recur: Recur = recurrent.from_the_start
    ) -> Tensor | None:
        """The piece's loss. With no `chunk_loss`, only run the layers, for what they hand on."""
        model, device, segments = self.model, self.model.device, piece.segments
        tokens = context.join([s.tokens for s in segments], device)[None]  # [1, T]
        offsets = np.cumsum([0] + [len(s.tokens) for s in segments[:-1]])
        scoring = context.join([s.scoring - s.start + at for s, at in zip(segments, offsets, strict=True)], device)
        if piece.plain or not attention.on_fast_path(model):
            assert chunk_loss is not None
            with vision.whole_inputs(model, tokens, segments[0].picture) as inputs:
                loss = chunk_loss(model(**inputs, use_cache=False).logits[0, scoring], slice(None))
        else:
            positions = context.join([s.shift + s.start + np.arange(len(s.tokens)) for s in segments], device)[None]
            given = vision.given(model, tokens, positions, [(s.picture, s.start, len(s.tokens)) for s in segments])
            hidden = attention.hidden_states(model, tokens, positions, attend, recur, given)[0]
            if chunk_loss is None:
                return None
            loss = head.chunked_loss(model, hidden[scoring], chunk_loss)
        if self.sharded_over:  # FSDP2 reduces only what got a gradient, and other ranks may have images
            loss = sum((0 * p.flatten()[0] for p in vision.tower_parameters(model) if p.requires_grad), loss)
        if self.added_loss is None:
            return loss
        return loss + self.added_loss(scoring, context.join([s.slots for s in segments], device))


@dataclass
class Scores:
    logprobs: Tensor  # [N]
    entropy: Tensor  # [N]
    full_logprobs: Tensor | None = None  # [N] if the batch has `kept`, over which `logprobs` are then normalised


def forward(policy: Policy, batch: Batch, segment_len: int) -> Scores:
    """Score the batch's tokens without gradients."""
    with torch.no_grad(), lora.switched_off(policy.model) if policy.adapters_off else nullcontext():
        return forward_backward(policy, batch, segment_len, None, detached=True)


def forward_backward(
    policy: Policy, batch: Batch, segment_len: int, token_loss: TokenLoss | None, detached: bool = False
) -> Scores:
    """Add the gradient of the summed `token_loss`, which gets each token once, to the parameters' `.grad`.

    `detached` runs each piece once and lets no gradient into the pieces before it. The loss is the same, but the
    gradient is not exact. With no `token_loss` it only scores, which is how `forward` uses it.
    """
    scores = Scores(*(torch.full_like(batch.advantages, torch.nan) for _ in range(2 if batch.kept is None else 3)))
    past: list[Past] = []
    # Cuts decide a detached gradient, which must not depend on the rows that happen to be on one rank.
    for piece, down in packing.walk(_plan(policy, batch, segment_len, always_cut=detached and token_loss is not None)):
        if detached and down:
            context.release_expired(past, piece)
            loss, own = _run(policy, piece, past, _scorer(piece, batch, scores, token_loss))
            if token_loss is not None:
                _backward(loss, own, {})
            past.append(context.keep(piece, own, requires_grad=False))
            del loss, own
        elif detached:
            past.pop()
        elif down and piece.children:
            with torch.no_grad():
                past.append(context.keep(piece, _run(policy, piece, past, None)[1], requires_grad=True))
        elif not down:
            leaves = past.pop().keys_values if piece.children else {}
            _backward(*_run(policy, piece, past, _scorer(piece, batch, scores, token_loss)), leaves)
        if not down and not past:  # a tree is done
            for picture in filter(None, (segment.picture for segment in piece.segments)):
                picture.features = None
    _keep_pace(policy, DONE)
    return scores


def _keep_pace(policy: Policy, wish: int) -> None:
    """Sharded ranks gather each layer together, so all must run the same kinds of pass in the same order.

    Before each pass they name the kind they need, and the lowest goes first. A rank that needs another kind, or is
    done, joins in with two tokens that score nothing, which adds exactly zero to the gradient.
    """
    if policy.sharded_over is None:
        return
    nothing = np.zeros(0, np.int64)
    # A single token may not reach what decays a state, and all ranks must have gradients for the same weights.
    padding = Piece([Segment(np.zeros(2, np.int64), 0, nothing, nothing)])
    while (turn := ranks.lowest(policy.sharded_over, wish)) != wish:
        with torch.set_grad_enabled(turn == FORWARD_AND_BACKWARD):
            loss = policy(padding, context.attender(padding, [])[0], lambda logits, _: logits.float().sum())
            if turn == FORWARD_AND_BACKWARD:
                loss.backward()
    if wish == DONE:
        policy.reshard()  # type: ignore[operator]  # after a forward alone, the root's weights are still gathered
        # FSDP2 notes each forward for a backward that a frozen model never has. Older versions cannot forget them.
        if hasattr(policy, "reset_iter_state") and not any(p.requires_grad for p in policy.parameters()):
            policy.reset_iter_state()  # type: ignore[operator]


def _backward(loss: Tensor | None, own: Handed, leaves: Handed) -> None:
    # The loss is always a root, even if the piece scores nothing: FSDP2's hooks hang on the path through every layer.
    assert loss is not None
    pairs = [pair for layer in leaves for pair in zip(own[layer], leaves[layer], strict=True)]
    # Left out: what no later token saw, and what only frozen weights made.
    reached = [(output, leaf.grad) for output, leaf in pairs if leaf.grad is not None and output.requires_grad]
    outputs, gradients = zip((loss, torch.ones_like(loss)), *reached, strict=True)
    torch.autograd.backward(outputs, gradients)


def _plan(policy: Policy, batch: Batch, segment_len: int, always_cut: bool) -> list[Piece]:
    model, images = policy.model, any(row.images for row in batch.rows)
    plain_images = images and not probe.fast_with_images(model)
    if any(row.expires is not None for row in batch.rows):
        attention.require_fast_path(model, "The rollouts have evictions", plain_images)
    if not attention.on_fast_path(model):
        return packing.plan_plain(batch.rows, longrope.short_length(model))
    needs = Needs(bool(recurrent.mixers(model)), longrope.short_length(model), plain_images)
    return packing.plan(batch.rows, segment_len, always_cut, needs)


def _scorer(piece: Piece, batch: Batch, scores: Scores, token_loss: TokenLoss | None) -> head.ChunkLoss:
    """What to do with a chunk of the piece's logits: record their scores, and return their loss."""
    piece_slots = context.join([segment.slots for segment in piece.segments], batch.targets.device)

    def chunk_loss(logits: Tensor, rows: slice) -> Tensor:  # [n, V]
        slots = piece_slots[rows]
        kept = None if batch.kept is None else batch.kept[slots]
        logprobs, entropy, *full = head.token_scores(logits, batch.targets[slots], batch.temperature[slots], kept)
        scores.logprobs[slots], scores.entropy[slots] = logprobs.detach(), entropy.detach()
        if scores.full_logprobs is not None:
            scores.full_logprobs[slots] = full[0].detach()
        return logprobs.new_zeros(()) if token_loss is None else token_loss(logprobs, entropy, slots, *full)

    return chunk_loss


def _run(
    policy: Policy, piece: Piece, past: list[Past], chunk_loss: head.ChunkLoss | None
) -> tuple[Tensor | None, Handed]:
    """One forward pass: the piece's loss, and what it hands on if it has children."""
    _keep_pace(policy, FORWARD_AND_BACKWARD if torch.is_grad_enabled() else FORWARD)
    attend, own = context.attender(piece, past)
    # Cast the float32 master weights for this call. Unlike autocast, this computes just what the sampler's and the
    # reference's copies do, and the gradient flows back through the cast, so pieces add up in float32.
    cast = {}
    if policy.dtype != torch.float32 and not policy.sharded_over:  # FSDP2 casts as it gathers
        tower = vision.tower_parameters(policy.model)  # float32 even when frozen, to be saved as it came
        cast = {name: p.to(policy.dtype) for name, p in policy.named_parameters() if p.requires_grad or p in tower}
    arguments = (piece, attend, chunk_loss, states.carrier(piece, past, own))
    return torch.func.functional_call(policy, cast, arguments) if cast else policy(*arguments), own
