"""From a rank's batch to its part of the gradient.

segments.py runs the model a piece at a time, and objective.py turns each piece's tokens into a loss on the spot. A
loss that needs whole rows costs one more forward pass: it is differentiated first, and the pieces get its gradient.
"""

from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from flatgrpo import launch as processes
from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.memory.plan import DEFAULT_PASS
from flatgrpo.model import attention, loading as models
from flatgrpo.runs.metrics import Metrics
from flatgrpo.trainer import balance, distributed as ranks, forward_backward as segments, objective
from flatgrpo.trainer.batch import Batch
from flatgrpo.trainer.forward_backward import Policy, Scores, TokenLoss
from loss import kl_divergence


def score_frozen(reference: Policy | None, teacher: Policy | None, batch: Batch, config: Config) -> None:
    """Add to the batch the log-probabilities that stay fixed over a step's updates."""
    untruncated = replace(batch, kept=None)
    if reference is not None:
        batch.ref_logprobs = segments.forward(reference, untruncated, _begin(reference, config)).logprobs
    if teacher is not None:
        context = models.context_length(teacher.model.config)
        for row in batch.rows:
            if context and len(row.input_ids) > context:
                raise UserError(
                    f"{row.where}: {len(row.input_ids)} tokens exceed the teacher's context of {context}. "
                    "Lower infer.max_new_tokens, or set another loss.teacher."
                )
        try:
            batch.teacher_logprobs = segments.forward(teacher, untruncated, _begin(teacher, config)).logprobs
        except UserError as error:
            raise UserError(
                f"loss.teacher must take the tokens and images of model.name as they are. {error}"
            ) from None


def loss_and_backward(policy: Policy, batch: Batch, grpo_loss: objective.GrpoLoss, config: Config) -> Metrics:
    """Add this rank's part of the step's gradient to `.grad`. Returns the loss and token metrics over all ranks."""
    tally: ranks.Tally = defaultdict(list, scored_tokens=[(len(batch.targets),)])
    settings, segment_len = config.loss, _begin(policy, config)
    token_loss: TokenLoss = partial(objective.token_loss, batch, settings, grpo_loss, tally)
    whole_rows = settings.whole_rows or settings.ratio == "sequence"
    routing, before = balance.measure(policy, batch, segment_len) if settings.balance_coef else (None, None)
    if any(term.from_user() or (whole_rows and term.function != "sft") for term in settings.terms().values()):
        token_loss = _same_gradient(token_loss, before or segments.forward(policy, batch, segment_len))
    elif not batch.rows:  # so that the step has its metrics' names
        token_loss(batch.advantages, batch.advantages, batch.row_index)
    detached = config.train.segment_mode == "detached"
    with balance.in_loss(policy, routing, settings.balance_coef) if routing else nullcontext():
        scores = segments.forward_backward(policy, batch, segment_len, token_loss, detached)

    if batch.start_logprobs is None:
        batch.start_logprobs, batch.start_entropy = scores.logprobs, scores.entropy
        batch.full_start_logprobs = scores.full_logprobs
    mismatch, sampled = kl_divergence(batch.old_logprobs, batch.start_logprobs), ~batch.old_logprobs.isnan()
    tally["mismatch_kl"].append(objective.masked(mismatch, sampled))
    tally["mismatch_kl_no_lag"].append(objective.masked(mismatch, sampled & batch.no_lag))
    found = ranks.add_up(tally)
    if routing:
        found["balance_loss"] = routing.loss
        found["loss"] = (found["loss"] or 0.0) + settings.balance_coef * (routing.loss or 0.0)
    return {"clip_frac": found.get(f"{settings.primary.label()}/clip_frac")} | found


def _begin(policy: Policy, config: Config) -> int:
    """Note that passes follow, and return their length. An "auto" that `room.settled` has not seen is the default."""
    length = DEFAULT_PASS if config.train.segment_len == "auto" else config.train.segment_len
    way_out = f"Lower train.segment_len (now {length})."
    if not attention.on_fast_path(policy.model):
        way_out = f"This model runs whole rows, so lower infer.max_new_tokens (now {config.infer.max_new_tokens})."
    processes.if_out_of_memory("in a pass", way_out, only_gpu=policy.model.device.type == "cuda")
    return length


def _same_gradient(token_loss: TokenLoss, scores: Scores) -> TokenLoss:
    """Apply `token_loss` to all tokens at once. Returns a loss for any few of them that has the same gradient."""
    given = scores.logprobs, scores.entropy, scores.full_logprobs
    leaves = [x.clone().requires_grad_() for x in given if x is not None]
    token_loss(leaves[0], leaves[1], torch.arange(len(leaves[0]), device=leaves[0].device), *leaves[2:]).backward()

    def linear(logprobs: Tensor, entropy: Tensor, slots: Tensor, *full: Tensor) -> Tensor:
        pairs = zip((logprobs, entropy, *full), leaves, strict=True)
        return torch.stack([x * leaf.grad[slots] for x, leaf in pairs if leaf.grad is not None]).sum()

    return linear
