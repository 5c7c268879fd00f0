"""A model as the trainer runs it: forward and backward over the prefix tree, one micro-batch's activations at a time.

On the way down the tree, a micro-batch with children runs without gradients, and leaves its keys, values and recurrent
states as leaf tensors. Its descendants start from those leaves, and their gradients add up in the leaves' `.grad`.
On the way up it runs again with gradients, and backpropagates its own loss together with what reached its leaves. That
is the chain rule, so the result equals one backward over whole sequences. A micro-batch without children runs once.

Axes: T tokens of a micro-batch, n those that it scores, N scored tokens of the batch, V vocabulary.
"""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from flatgrpo import launch
from flatgrpo.config import LossConfig, TrainConfig
from flatgrpo.devices import to_device
from flatgrpo.errors import UserError
from flatgrpo.model import attention, lm_head, loading, lora, probe, vision
from flatgrpo.model.lm_head import ChunkLoss
from flatgrpo.rollouts import Sample
from flatgrpo.trainer import prefix_tree
from flatgrpo.trainer.attention import Past, States, TreePass
from flatgrpo.trainer.batch import Batch, Scores
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.loss_terms import BalanceLoss, Objective, TokenLoss
from flatgrpo.trainer.prefix_tree import MicroBatch, Node, Row

FORWARD, FORWARD_AND_BACKWARD, DONE = range(3)  # what a sharded rank needs next


class Policy(nn.Module):
    """The policy, the reference or the teacher. `forward` is a whole micro-batch, as FSDP2 needs of its root module."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, adapters_off: bool = False) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype  # the compute type
        self.adapters_off = adapters_off  # for a reference that shares its model with a LoRA policy
        self.sharded_over: World | None = None
        self.loss_scale = 1.0  # in float16, small gradients would round to 0. `.grad` is this many times too large.

    def logprobs(self, batch: Batch, segment_len: int) -> Tensor:
        """[N] with no top-k or top-p, and no gradients."""
        untruncated = copy.copy(batch)
        untruncated.support_sizes = None
        return self.score(untruncated, segment_len).logprobs

    def teacher_logprobs(self, batch: Batch, segment_len: int) -> Tensor:
        """`logprobs` of a model that the samples were not made for."""
        context = loading.context_length(self.model.config)
        for sample in batch.samples:
            if context and len(sample.input_ids) > context:
                raise UserError(
                    f"{sample.where}: {len(sample.input_ids)} tokens exceed the teacher's context of {context}. "
                    "Lower infer.max_new_tokens, or set another loss.teacher."
                )
        try:
            return self.logprobs(batch, segment_len)
        except UserError as error:
            raise UserError(
                f"loss.teacher must take the tokens and images of model.name as they are. {error}"
            ) from None

    def forward_backward(
        self, batch: Batch, grpo_loss: Callable, penalties: Callable, settings: LossConfig, train: TrainConfig
    ) -> dict[str, float | None]:
        """Add this rank's part of the step's gradient to `.grad`. Returns the loss and its metrics over all ranks."""
        assert isinstance(train.segment_len, int)
        objective = Objective(batch, settings, grpo_loss, penalties)
        token_loss: TokenLoss = objective
        balance = BalanceLoss(self.model, settings.balance_coef) if settings.balance_coef else None
        # The micro-batches hand the loss a few tokens at a time. A loss that needs more costs one more forward pass.
        if balance or objective.needs_whole_samples:
            scores = self.score(batch, train.segment_len, balance)
        if balance:
            balance_loss = balance.reduce(batch.world)
        if objective.needs_whole_samples:
            token_loss = objective.linearized(scores)
        scores = self.backward(batch, train.segment_len, token_loss, train.segment_mode == "detached", balance)
        batch.start = batch.start or scores
        metrics = objective.metrics(batch.start)
        if balance:
            metrics["balance_loss"] = balance_loss
            metrics["loss"] += balance.coef * (balance_loss or 0.0)
        return metrics

    def score(self, batch: Batch, segment_len: int, balance: BalanceLoss | None = None) -> Scores:
        """The scores [N] of the batch's tokens, without gradients."""
        with torch.no_grad(), lora.switched_off(self.model) if self.adapters_off else nullcontext():
            return self.backward(batch, segment_len, None, balance=balance)

    def backward(
        self,
        batch: Batch,
        segment_len: int,
        token_loss: TokenLoss | None,
        detached: bool = False,
        balance: BalanceLoss | None = None,
    ) -> Scores:
        """Add the gradient of the summed `token_loss`, which gets each token once, to `.grad`. With None, only score.

        `detached` runs each segment once, and lets no gradient into those before it. The loss is the same, but the
        gradient is not exact.
        """
        scores = Scores(*batch.advantages.new_full((3, len(batch.targets)), torch.nan))

        device = self.model.device

        def chunk_loss(all_slots: Tensor, logits: Tensor, rows: slice) -> Tensor:  # [n] on the host, and [rows, V]
            host_slots, slots = all_slots[rows], to_device(all_slots[rows], device)
            if batch.allowed_sets:
                logits = lm_head.restrict(logits, [batch.allowed_sets[slot] for slot in host_slots.tolist()])
            sizes = None if batch.support_sizes is None else batch.support_sizes[slots]
            logprobs, entropy, *full = lm_head.token_scores(
                logits, batch.targets[slots], batch.temperature[slots], sizes
            )
            chunk = Scores(logprobs, entropy, full[0] if full else logprobs)
            for whole, values in zip(scores, chunk, strict=True):
                whole[slots] = values.detach()
            return token_loss(chunk, host_slots) * self.loss_scale if token_loss else logprobs.new_zeros(())

        past: Past = {}
        cast = self._cast_weights()

        def run_with_loss(micro_batch: MicroBatch, leaves: States) -> States:
            indices, slots = map(torch.as_tensor, micro_batch.scored())
            indices = to_device(indices, device)
            self._align_ranks(FORWARD_AND_BACKWARD if token_loss else FORWARD)  # first, or `balance` records dummies
            with balance.recording() if balance else nullcontext():
                loss, states = self._run(micro_batch, past, cast, indices, partial(chunk_loss, slots))
            if balance:
                loss = loss + balance.of_tokens(indices) * self.loss_scale
            if token_loss:
                _with_later_gradient(loss, states, leaves).backward()
            return states

        exact = token_loss is not None and not detached
        for micro_batch, down in prefix_tree.walk(self._plan(batch, segment_len, detached)):
            node = micro_batch.nodes[0]
            if down and not exact:
                for ancestor in past:  # earlier segments of this node are needed by nothing else
                    if ancestor.rows is node.rows and not node.sees(ancestor):
                        past[ancestor] = {}
                past[node] = _as_leaves(run_with_loss(micro_batch, {}), requires_grad=False)
            elif down and micro_batch.children:
                self._align_ranks(FORWARD)
                with torch.no_grad():
                    past[node] = _as_leaves(self._run(micro_batch, past, cast)[1], requires_grad=True)
            elif not down:
                if exact:
                    run_with_loss(micro_batch, past.pop(node, {}))
                past.pop(node, None)
                for images in {node.images for node in micro_batch.nodes} - {node.images for node in past}:
                    if images:
                        images.features = None
        self._align_ranks(DONE)
        return scores

    def _plan(self, batch: Batch, segment_len: int, detached: bool) -> list[MicroBatch]:
        model, fast = self.model, attention.on_fast_path(self.model)
        way_out = f"Lower train.segment_len (now {segment_len})."
        if not fast:
            way_out = "This model runs whole rows, so lower infer.max_new_tokens."
        launch.if_out_of_memory("in a pass", way_out, only_gpu=model.device.type == "cuda")

        short_length = attention.traits(model).short_rope_length
        rows = prefix_tree.make_rows(batch.samples, batch.scored, short_length)
        plain_images = any(row.images for row in rows) and not probe.fast_with_images(model)
        if any(row.expiry is not None for row in rows):
            attention.require_fast_path(model, "The rollouts have evictions", plain_images)
        shared, plain = [], []
        for row in rows:
            if fast and not (row.images and plain_images):
                shared.append(row)
            else:  # the model's own forward may pick its rotary frequencies by the length that it gets
                length = len(row.keys if short_length else row.sample.input_ids)
                plain.append(MicroBatch([Node([row], 0, length)], plain=True))
        return prefix_tree.plan(shared, segment_len, detached, bool(attention.traits(model).recurrent_layers)) + plain

    def _cast_weights(self) -> dict[str, Tensor]:
        """The float32 master weights in the compute type, once for all passes of an update.

        Unlike autocast, this computes just what the sampler's and the reference's copies do.
        """
        if self.dtype == torch.float32 or self.sharded_over:  # FSDP2 casts as it gathers
            return {}
        tower = vision.tower_parameters(self.model)  # float32 even when frozen, to be saved as it came
        return {name: p.detach().to(self.dtype) for name, p in self.named_parameters() if p.requires_grad or p in tower}

    def _run(
        self,
        micro_batch: MicroBatch,
        past: Past,
        cast: dict[str, Tensor],
        indices: Tensor | None = None,
        chunk_loss: ChunkLoss | None = None,
    ) -> tuple[Tensor, States]:
        """One forward pass: the loss of the outputs at `indices` [n], and what the micro-batch leaves its children."""
        tree_pass = TreePass(micro_batch, past, self.model.device)
        arguments = tree_pass, indices, chunk_loss
        if not cast:
            return self(*arguments), tree_pass.states
        weights = {name: _CastOf.apply(self.get_parameter(name), value) for name, value in cast.items()}
        return torch.func.functional_call(self, weights, arguments), tree_pass.states

    def forward(self, tree_pass: TreePass, indices: Tensor | None, chunk_loss: ChunkLoss | None) -> Tensor | None:
        """With no `chunk_loss`, only run the layers, for what they leave."""
        model, nodes = self.model, tree_pass.micro_batch.nodes

        def join(parts: list) -> Tensor:  # [1, T]
            return tree_pass.tensor(np.concatenate(parts)).long()[None]

        tokens = join([node.rows[0].sample.input_ids[node.start : node.end] for node in nodes])
        if tree_pass.micro_batch.plain:
            assert chunk_loss is not None
            with vision.whole_inputs(model, tokens, nodes[0].images) as inputs:
                loss = chunk_loss(model(**inputs, use_cache=False).logits[0, indices], slice(None))
        else:
            positions = join([node.rows[0].shift + np.arange(node.start, node.end) for node in nodes])
            spans = [(node.images, node.start, node.length) for node in nodes]
            embeds = vision.input_embeds(model, tokens, positions, spans)
            hidden = attention.hidden_states(model, tokens, positions, tree_pass.attend, tree_pass.recur, embeds)[0]
            if chunk_loss is None:
                return None
            loss = lm_head.chunked_loss(model, hidden[indices], chunk_loss)
        if self.sharded_over:  # FSDP2 reduces only what got a gradient, and other ranks may have images
            loss = sum((0 * p.flatten()[0] for p in vision.tower_parameters(model) if p.requires_grad), loss)
        return loss

    def _align_ranks(self, need: int) -> None:
        """Sharded ranks gather each layer together, so all must run the same kinds of pass in the same order.

        Before each pass they name the kind that they need, and the lowest goes first. A rank that needs another kind,
        or is done, joins in with a dummy micro-batch that scores nothing, which adds exactly zero to the gradient.
        """
        if self.sharded_over is None:
            return
        # Two tokens, since one may not reach what decays a state, and all ranks need gradients for the same weights.
        tokens = np.zeros(2, np.int64)
        dummy = MicroBatch(
            [Node([Row(Sample(tokens), tokens, tokens, tokens)], 0, 2)], not attention.on_fast_path(self.model)
        )
        while (kind := self.sharded_over.min(need)) != need:
            with torch.set_grad_enabled(kind == FORWARD_AND_BACKWARD):
                loss = self(TreePass(dummy, {}, self.model.device), slice(0), lambda logits, _: logits.float().sum())
                if kind == FORWARD_AND_BACKWARD:
                    loss.backward()
        if need == DONE:
            self.reshard()  # type: ignore[operator]  # after a forward alone, the root's weights are still gathered
            # FSDP2 notes each forward for a backward that a frozen model never has. Older versions cannot forget them.
            if hasattr(self, "reset_iter_state") and not any(p.requires_grad for p in self.parameters()):
                self.reset_iter_state()  # type: ignore[operator]


class _CastOf(torch.autograd.Function):
    """A cast that has been made already. The gradient flows back through it, so micro-batches add up in float32."""

    @staticmethod
    def forward(ctx: Any, master: Tensor, cast: Tensor) -> Tensor:
        return cast.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None  # which autograd casts to the master's type


def _as_leaves(states: States, requires_grad: bool) -> States:
    # Copies, since a key may be a view that would keep the queries alive too.
    return {
        layer: tuple(x.detach().clone().requires_grad_(requires_grad) for x in tensors)
        for layer, tensors in states.items()
    }


def _with_later_gradient(loss: Tensor, states: States, leaves: States) -> Tensor:
    """Add to a micro-batch's loss a term that gives its `states` the gradient that its descendants left in `leaves`."""
    for layer in leaves:
        for state, leaf in zip(states[layer], leaves[layer], strict=True):
            if leaf.grad is not None:  # or no later token saw it
                loss = loss + (state * leaf.grad).sum()
    return loss
