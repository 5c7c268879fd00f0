"""From a rank's batch to its share of the gradient: the loss of loss.py, run through segments.py."""

import torch
from torch import Tensor

import metrics
import segments
from config import Config
from data import Batch
from loss import grpo_loss, kl_divergence
from metrics import Metrics
from segments import Policy


def prepare(policy: Policy, reference: Policy | None, teacher: Policy | None, batch: Batch, config: Config) -> None:
    """Add to the batch the log-probabilities that stay fixed over a step's updates."""
    if reference is not None:
        batch.ref_logprobs = segments.forward(reference, batch, config.train.segment_len).logprobs


def accumulate_gradient(policy: Policy, batch: Batch, config: Config) -> Metrics:
    """Add this rank's share of the step's gradient to `.grad`. Returns the loss and token metrics over all ranks."""
    ref_logprobs = batch.ref_logprobs

    def objective(logprobs: Tensor, slots: Tensor | slice) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss of some of the batch's tokens. Each stands as a row of its own: [n] -> [n, 1]."""
        old_logprobs = batch.old_logprobs[slots]
        return grpo_loss(
            logprobs[:, None],
            torch.where(old_logprobs.isnan(), logprobs.detach(), old_logprobs)[:, None],
            batch.advantages[slots],
            torch.ones_like(logprobs, dtype=torch.bool)[:, None],
            None if ref_logprobs is None else ref_logprobs[slots, None],
            kl_coef=config.loss.kl_coef,
            kl_clamp=config.loss.kl_clamp,
            clip_low=config.loss.clip_low,
            clip_high=config.loss.clip_high,
            normalizer=batch.step_tokens,
        )

    detached = config.train.segment_mode == "detached"
    scores = segments.forward_backward(
        policy, batch, config.train.segment_len, lambda logprobs, _, slots: objective(logprobs, slots)[0], detached
    )

    loss, shares = objective(scores.logprobs, slice(None))
    sampled = ~batch.old_logprobs.isnan()
    mismatch = kl_divergence(batch.old_logprobs, scores.logprobs)
    per_token = {"entropy": scores.entropy, "mismatch_kl": mismatch[sampled]}
    per_token["mismatch_kl_no_lag"] = mismatch[sampled & batch.no_lag]
    sums = {name: (values.sum(), len(values)) for name, values in per_token.items()}
    scored = len(batch.targets)
    sums = {name: (share * batch.step_tokens, scored) for name, share in shares.items()} | sums
    return metrics.over_ranks({"loss": loss, "scored_tokens": scored}, sums, loss.device) | (
        {} if ref_logprobs is not None else {"kl": None}
    )
