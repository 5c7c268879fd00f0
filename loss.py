"""Advantages, KL, and GRPO (Shao et al. 2024, arXiv:2402.03300) with its relatives. Pure functions on torch alone.

Departures from the paper: log-ratios are clamped before `exp`, so that no gap can overflow, and by default the loss
is a mean over tokens, not over sequences. docs/loss.md lists the settings of each published objective.

Runs train on `group_advantages` and `grpo_loss`: edit one, and the next run follows. Each gets the `loss.`
settings that it names as arguments.

Axes: B samples, T tokens of a sample, N tokens of any samples. Everything is computed in float32 or wider.
"""

from typing import Any

import torch
from torch import Tensor

LOG_RATIO_CLAMP = 20.0
STD_EPSILON = 1e-6


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _require_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, choices))}")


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
    scale: the deviation of the "group" or of the whole "batch", the group's "mean" absolute reward, or "none".
    The result is exactly 0 for an invalid sample, and in a group with one valid sample or with equal rewards.

    The trainer calls it once a step on each rank, with the valid episodes of the whole step. All ranks must agree.
    With process rewards, `process_advantages` calls it again for each place in an episode.
    """
    _require_choice("baseline", baseline, "mean", "leave_one_out")
    _require_choice("scale", scale, "group", "batch", "mean", "none")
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
    elif scale == "mean":
        advantages = advantages / (over_group(r.abs(), "mean") + STD_EPSILON)
    elif scale == "batch" and len(r) > 1:
        advantages = advantages / (r.std() + STD_EPSILON)
    # Compare the rewards themselves: the mean of equal rewards can be off by a rounding error.
    has_signal = over_group(r, "amax") > over_group(r, "amin")
    result = torch.zeros_like(rewards, dtype=dtype)
    result[keep] = torch.where(has_signal, advantages, 0).to(dtype)
    return result


def process_advantages(
    scores: list[list[Tensor]],  # for each of B valid episodes and each of its turns, [T] its tokens' scores
    group_ids: Tensor | list[int],  # [B]
    baseline: str = "mean",
    scale: str = "group",
    **settings: Any,  # any that you add to `group_advantages`
) -> list[list[Tensor]]:  # shaped like `scores`
    """For each token, `group_advantages` of the rewards to go: the sums of each episode's scores from that place on.

    A place is a turn and a token in it. An episode whose turn is shorter is taken at that turn's last token, and one
    with fewer turns at its very last. So scores on last tokens alone give just `group_advantages`.

    DeepSeekMath's process supervision centres each score and then adds up, so the baseline grows with the steps that
    the episode goes on to take, and the policy can move it. This one is settled before the token is drawn.
    """
    to_go = [torch.cat(turns).double().flip(0).cumsum(0).flip(0).split([*map(len, turns)]) for turns in scores]
    found: list[list[Tensor]] = [[] for _ in scores]
    for turn in range(max(map(len, scores), default=0)):
        own = [turns[turn] if turn < len(turns) else turns[-1][-1:] for turns in to_go]
        places = torch.arange(max(map(len, own)))
        table = torch.stack([x[places.clamp(max=len(x) - 1)] for x in own], 1)  # [T, B]
        distinct, index = table.unique_consecutive(dim=0, return_inverse=True)  # scores by turn leave one row
        advantages = torch.stack([group_advantages(r, group_ids, None, baseline, scale, **settings) for r in distinct])
        for episode, turns in enumerate(scores):
            if turn < len(turns):
                found[episode].append(advantages[index[: len(turns[turn])], episode].float())
    return found


def overlong_penalty(length: int, limit: int, buffer: int) -> float:
    """DAPO's soft punishment: 0 up to `limit - buffer` tokens, rising linearly to 1 at `limit`."""
    return min(max((length - limit + buffer) / buffer, 0.0), 1.0)


def policy_loss(
    logprobs: Tensor,  # [N] the policy's
    old_logprobs: Tensor,  # [N] the sampler's
    start_logprobs: Tensor,  # [N] the policy's before the batch's first update
    advantages: Tensor,  # [N]
    sequences: Tensor | None = None,  # [N] which sequence each token is in, for one ratio a sequence
    *,
    trust_region: str = "clip",
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    max_probability_shift: float = 0.2,
    importance_cap: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether the trust region acted on it. With ratio = exp(clamp(logprob - old, ±20)):

    "clip"         -min(ratio * A, clip(ratio, 1 - clip_low, 1 + clip_high) * A)              PPO
    "clamp"        -stop_gradient(clip(ratio, 1 - clip_low, 1 + clip_high)) * A * logprob     CISPO
    "probability"  -ratio * A, or 0 if p - old p is beyond the bound in A's direction         DPPO
    "none"         -ratio * A

    With an `importance_cap`, the ratio is against `start_logprobs`, and the loss is multiplied by
    min(exp(start - old), cap): truncated importance sampling.
    """
    _require_choice("trust_region", trust_region, "clip", "clamp", "probability", "none")
    log_ratio = logprobs - (start_logprobs if importance_cap else old_logprobs)
    if sequences is not None:
        # GSPO: the value is the sequence's mean. The gradient goes to each token alone, which is the same in sum if
        # a sequence has one advantage, and credits the right token if it has several.
        index = sequences.unique(return_inverse=True)[1]
        means = torch.zeros_like(log_ratio).scatter_reduce(0, index, log_ratio.detach(), "mean", include_self=False)
        log_ratio = means[index] + (logprobs - logprobs.detach())
    ratio = log_ratio.clamp(-LOG_RATIO_CLAMP, LOG_RATIO_CLAMP).exp()
    bounded = ratio.detach().clamp(1 - clip_low, 1 + clip_high)

    gain, outside = ratio * advantages, torch.zeros_like(ratio, dtype=torch.bool)
    if trust_region == "clip":
        outside = bounded * advantages < gain
        gain = torch.where(outside, bounded * advantages, gain)
    elif trust_region == "clamp":
        outside = bounded != ratio
        gain = bounded * advantages * logprobs
    elif trust_region == "probability":
        outside = (logprobs.exp() - old_logprobs.exp()) * advantages.sign() > max_probability_shift
        gain = torch.where(outside, 0, gain)
    if importance_cap:
        gain = gain * (start_logprobs - old_logprobs).exp().clamp(max=importance_cap)
    return -gain, outside


def penalties(
    logprobs: Tensor,  # [N]
    old_logprobs: Tensor,  # [N]
    ref_logprobs: Tensor | None,  # [N]; None leaves the KL term out
    entropy: Tensor | None,  # [N]
    *,
    kl_coef: float = 0.04,
    kl_clamp: float | None = 20.0,
    kl_cap: float = 0.0,
    log_ratio_coef: float = 0.0,
    entropy_coef: float = 0.0,
    full_logprobs: Tensor | None = None,  # [N] for the KL, if `logprobs` are truncated
) -> tuple[Tensor, Tensor]:
    """Each token's kl_coef * min(KL, kl_cap) + log_ratio_coef * (logprob - old)² - entropy_coef * entropy, and KL."""
    total = kl = torch.zeros_like(logprobs)
    if ref_logprobs is not None:
        kl = kl_divergence(logprobs if full_logprobs is None else full_logprobs, ref_logprobs, kl_clamp)
        if kl_coef:
            total = total + kl_coef * (kl.clamp(max=kl_cap) if kl_cap else kl)
    if log_ratio_coef:
        total = total + log_ratio_coef * (logprobs - old_logprobs).clamp(-LOG_RATIO_CLAMP, LOG_RATIO_CLAMP) ** 2
    if entropy_coef:
        if entropy is None:
            raise ValueError("entropy_coef needs entropy, computed with its gradient")
        total = total - entropy_coef * entropy
    return total, kl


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
    normalize: str = "token",
    ratio: str = "token",
    trust_region: str = "clip",
    max_probability_shift: float = 0.2,
    importance_cap: float = 0.0,
    start_logprobs: Tensor | None = None,  # [B, T] the policy's before the batch's first update; None is `logprobs`
    kl_cap: float = 0.0,
    log_ratio_coef: float = 0.0,
    entropy_coef: float = 0.0,
    entropy: Tensor | None = None,  # [B, T]
    full_logprobs: Tensor | None = None,  # [B, T] the policy's over the whole vocabulary; None is `logprobs`
) -> tuple[Tensor, dict[str, Tensor]]:
    """`policy_loss` plus `penalties`. By default, per token, with ratio = exp(clamp(logprob - old logprob, ±20)):

        -min(ratio * A, clip(ratio, 1 - clip_low, 1 + clip_high) * A) + kl_coef * kl_divergence

    summed and divided by `normalizer`. Pass the whole step's, and the losses of its micro-batches add up to the
    step's. By default it is the count of masked-in tokens. With normalize="sequence" each row is averaged first, and
    it is the count of rows that have tokens; with "constant" it is that count times T.
    The metrics are detached scalars, averaged in the same way. The trainer logs any that you add as `rl/<name>`.

    With top-k or top-p, `logprobs`, `old_logprobs` and `start_logprobs` are normalised over the tokens that were kept.
    `ref_logprobs` are not, so compare them with `full_logprobs`.

    BEFORE YOU EDIT. The trainer calls this many times an update, and adds up the results. By default it passes pieces
    of rows, as short as one token and with no prompt, and the whole step's `normalizer`, which already follows
    `loss.normalize`. It skips rows whose advantages are all 0, unless a penalty is on. So a token's loss must depend
    on that token alone, and be 0 where its advantage is. If yours needs more, set `loss.whole_rows = true`: every row
    then comes whole, for one more forward pass. Either way a call has only some rows, so divide by `normalizer`.
    """
    _require_choice("ratio", ratio, "token", "sequence")
    _require_choice("normalize", normalize, "token", "sequence", "constant")
    if advantages.shape == logprobs.shape[:1] and logprobs.ndim == 2:
        advantages = advantages[:, None].expand_as(logprobs)
    given = {"old_logprobs": old_logprobs, "advantages": advantages, "mask": mask, "ref_logprobs": ref_logprobs}
    given |= {"start_logprobs": start_logprobs, "entropy": entropy, "full_logprobs": full_logprobs}
    for name, tensor in given.items():
        if tensor is not None and tensor.shape != logprobs.shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but logprobs has {tuple(logprobs.shape)}")
    mask = torch.atleast_2d(mask.bool())

    def kept(x: Tensor) -> Tensor:  # [B, T] -> [N], with 0 outside the mask. Selecting would make a GPU stop.
        return _wide(x).where(mask, 0).flatten()  # mask the inputs, not just the result: NaN * 0 is NaN in backward

    new = kept(logprobs)
    start = (new if start_logprobs is None else kept(start_logprobs)).detach()
    old = start if old_logprobs is None else kept(old_logprobs).detach()
    lengths = mask.sum(-1, keepdim=True)  # [B, 1]
    rows = torch.arange(len(mask), device=mask.device)[:, None].where(mask, -1).flatten()  # [N]
    surrogate, outside = policy_loss(
        new,
        old,
        start,
        kept(advantages),
        rows if ratio == "sequence" else None,
        trust_region=trust_region,
        clip_low=clip_low,
        clip_high=clip_high,
        max_probability_shift=max_probability_shift,
        importance_cap=importance_cap,
    )
    penalty, kl = penalties(
        new,
        old,
        None if ref_logprobs is None else kept(ref_logprobs).detach(),
        None if entropy is None else kept(entropy),
        kl_coef=kl_coef,
        kl_clamp=kl_clamp,
        kl_cap=kl_cap,
        log_ratio_coef=log_ratio_coef,
        entropy_coef=entropy_coef,
        full_logprobs=None if full_logprobs is None else kept(full_logprobs),
    )

    samples = lengths.count_nonzero()
    default = {"token": lengths.sum(), "sequence": samples, "constant": samples * mask.shape[-1]}[normalize]
    count = torch.as_tensor(default if normalizer is None else normalizer)

    def average(x: Tensor) -> Tensor:
        x = x.view(mask.shape) * mask
        return (x / lengths.clamp(min=1) if normalize == "sequence" else x).sum() / torch.where(count > 0, count, 1)

    metrics = {"kl": kl, "mismatch_kl": kl_divergence(old, start, LOG_RATIO_CLAMP), "clip_frac": outside}
    return average(surrogate + penalty), {name: average(value.detach()) for name, value in metrics.items()}
