"""Advantages, KL and the GRPO objective (Shao et al. 2024, arXiv:2402.03300). Pure functions that import only torch.

Departures from the paper: log-ratios are clamped before `exp`, so that no gap can overflow, and the loss is a mean
over tokens, not over sequences, so that it does not depend on how a batch is cut.

Axes: B samples, T tokens. Everything is computed in float32 or wider.
"""

import torch
from torch import Tensor

LOG_RATIO_CLAMP = 20.0
STD_EPSILON = 1e-6


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def kl_divergence(logprobs: Tensor, ref_logprobs: Tensor, clamp: float | None = 20.0) -> Tensor:
    """Per token, the k3 estimate of KL(policy || reference): exp(r) - r - 1, with r = clamp(ref - logprob, ±clamp).

    The clamp comes before `exp`: capping the result instead would leave inf * 0 in the backward pass.
    """
    r = _wide(ref_logprobs) - _wide(logprobs)
    if clamp is not None:
        r = r.clamp(-clamp, clamp)
    return torch.expm1(r) - r


def group_advantages(
    rewards: Tensor | list[float] | list[float | None],  # [B]
    group_ids: Tensor | list[int],  # [B], in any order
    valid: Tensor | list[bool] | None = None,  # [B]
    baseline: str = "mean",
    scale: str = "group",
) -> Tensor:  # [B]
    """(reward - baseline) / (sample standard deviation + 1e-6), over valid samples. NaN and None are invalid.

    baseline: the group's "mean", or "leave_one_out" for the mean of the sample's valid peers.
    scale: the deviation of the "group", of the whole "batch", or "none".
    The result is exactly 0 for an invalid sample, and in a group with one valid sample or with equal rewards.
    """
    if baseline not in ("mean", "leave_one_out"):
        raise ValueError(f'baseline is {baseline!r}; use "mean" or "leave_one_out"')
    if scale not in ("group", "batch", "none"):
        raise ValueError(f'scale is {scale!r}; use "group", "batch" or "none"')
    dtype = _wide(rewards).dtype if isinstance(rewards, Tensor) else torch.float32
    if not isinstance(rewards, Tensor):
        rewards = torch.tensor([torch.nan if r is None else r for r in rewards], dtype=torch.float64)
    group_ids = torch.as_tensor(group_ids, device=rewards.device)
    keep = torch.as_tensor(torch.ones_like(rewards) if valid is None else valid, device=rewards.device).bool()
    if rewards.ndim != 1 or not rewards.shape == group_ids.shape == keep.shape:
        shapes = [tuple(x.shape) for x in (rewards, group_ids, keep)]
        raise ValueError(f"rewards, group_ids and valid must each be [batch]; got {shapes}")
    keep = keep & ~rewards.isnan()
    r = rewards[keep].double()
    if r.isinf().any():
        raise ValueError("a reward is infinite; use NaN to mark an invalid sample")
    group = group_ids[keep].unique(return_inverse=True)[1]

    def over_group(x: Tensor, reduce: str) -> Tensor:
        return torch.zeros_like(r).scatter_reduce(0, group, x, reduce, include_self=False)[group]

    count = over_group(torch.ones_like(r), "sum")
    centred = r - over_group(r, "mean")
    advantages = centred if baseline == "mean" else centred * count / (count - 1)
    if scale == "group":
        advantages = advantages / ((over_group(centred**2, "sum") / (count - 1)).sqrt() + STD_EPSILON)
    elif scale == "batch" and len(r) > 1:
        advantages = advantages / (r.std() + STD_EPSILON)
    # Compare the rewards themselves: the mean of equal rewards can be off by a rounding error.
    has_signal = over_group(r, "amax") > over_group(r, "amin")
    result = torch.zeros_like(rewards, dtype=dtype)
    result[keep] = torch.where(has_signal, advantages, 0).to(dtype)
    return result


def grpo_loss(
    logprobs: Tensor,  # [B, T] the policy's
    old_logprobs: Tensor | None,  # [B, T] the sampler's; None is on-policy
    advantages: Tensor,  # [B] or [B, T]
    mask: Tensor,  # [B, T] the tokens that count
    ref_logprobs: Tensor | None = None,  # [B, T]; None leaves the KL term out
    *,
    kl_coef: float = 0.04,
    kl_clamp: float | None = 20.0,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    normalizer: float | Tensor | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Per token, with ratio = exp(clamp(logprob - old logprob, ±20)):

        -min(ratio * A, clip(ratio, 1 - clip_low, 1 + clip_high) * A) + kl_coef * kl_divergence

    summed and divided by `normalizer`, by default the count of masked-in tokens. Pass the whole step's count, and
    the losses of its micro-batches add up to the step's. The metrics are detached scalars, divided in the same way.
    """
    if advantages.shape == logprobs.shape[:1] and logprobs.ndim == 2:
        advantages = advantages[:, None].expand_as(logprobs)
    given = {"old_logprobs": old_logprobs, "advantages": advantages, "mask": mask, "ref_logprobs": ref_logprobs}
    for name, tensor in given.items():
        if tensor is not None and tensor.shape != logprobs.shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but logprobs has {tuple(logprobs.shape)}")
    mask = mask.bool()
    count = torch.as_tensor(mask.sum() if normalizer is None else normalizer)
    count = torch.where(count > 0, count, 1)

    def masked(x: Tensor) -> Tensor:
        # Mask the inputs, not the result: NaN * 0 is NaN, forward and backward. Zeros in give zero in every term.
        return torch.where(mask, _wide(x), 0)

    logprobs, advantages = masked(logprobs), masked(advantages)
    old_logprobs = (logprobs if old_logprobs is None else masked(old_logprobs)).detach()

    ratio = (logprobs - old_logprobs).clamp(-LOG_RATIO_CLAMP, LOG_RATIO_CLAMP).exp()
    unclipped = ratio * advantages
    clipped = ratio.clamp(1 - clip_low, 1 + clip_high) * advantages
    per_token = -torch.minimum(unclipped, clipped)
    kl = torch.zeros_like(per_token)
    if ref_logprobs is not None:
        kl = kl_divergence(logprobs, masked(ref_logprobs).detach(), kl_clamp)
        if kl_coef:
            per_token = per_token + kl_coef * kl

    metrics = {
        "kl": kl,
        "mismatch_kl": kl_divergence(old_logprobs, logprobs.detach(), LOG_RATIO_CLAMP),
        "clip_frac": clipped < unclipped,
    }
    return per_token.sum() / count, {name: value.detach().sum() / count for name, value in metrics.items()}
