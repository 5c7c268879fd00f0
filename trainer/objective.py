"""From a rank's batch to its share of the gradient: the terms of the loss, run through segments.py.

    loss = sum over terms of average(term) + average(penalties, on the primary term's tokens)

Where a token's loss depends on that token alone, it is computed inside the one forward and backward pass. A sequence
ratio or a term of the user's needs whole rows: those are scored first, and segments.py gets the per-token gradient.

Axes: N scored tokens of the batch, n some of them.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from config import Config, LossConfig, TermConfig
from data import Batch
from loss import kl_divergence, penalties, policy_loss
from modeling import models
from runfolder import metrics
from runfolder.metrics import Metrics
from support.utils import UserError
from trainer import segments, terms
from trainer.segments import Policy

POLICY_KEYS = {"trust_region", "clip_low", "clip_high", "max_probability_shift", "importance_cap"}
PENALTY_KEYS = {"kl_coef", "kl_clamp", "kl_cap", "log_ratio_coef", "entropy_coef"}

Means = dict[str, tuple[Any, Any]]  # metric: its sum and its count on this rank


def check(config: Config) -> None:
    """Refuse loss settings that cannot work together. It loads no weights."""
    settings = config.loss
    terms.check(settings)
    if settings.overlong_buffer > config.infer.max_new_tokens:
        raise UserError(
            f"loss.overlong_buffer is {settings.overlong_buffer}, more than a completion can have. "
            f"Set it to at most infer.max_new_tokens, {config.infer.max_new_tokens}."
        )
    if 0 < settings.importance_cap < 1:
        raise UserError("loss.importance_cap is below 1, so it would shrink on-policy tokens too. Try 2, or 0 for off.")
    if config.data.messages_column and settings.primary.function in ("rl", "opd"):
        raise UserError(
            f"data.messages_column gives conversations that were not sampled, which {settings.primary.function} "
            'cannot learn from. Set loss.primary.function to "sft".'
        )
    distils = any(term.function == "opd" for term in terms.named(settings).values())
    if distils and not settings.teacher:
        raise UserError("An opd term needs a teacher. Set loss.teacher to a hub name or folder.")
    if settings.teacher and not distils:
        raise UserError('loss.teacher is set, but no term uses it. Set loss.primary.function to "opd", or remove it.')
    if settings.teacher:
        _check_vocabulary(config.model.name, settings.teacher)


def _check_vocabulary(student: str, teacher: str) -> None:
    def vocabulary(name: str) -> tuple[set[tuple[str, int]], int]:
        entries = models.load_model_config(name).get_text_config().vocab_size
        return set(models.load_tokenizer(name).get_vocab().items()), entries

    ours, our_size = vocabulary(student)
    try:
        theirs, their_size = vocabulary(teacher)
    except UserError as error:
        raise UserError(f"loss.teacher: {str(error).replace('model.name', 'it')}") from None
    if ours != theirs or their_size < our_size:  # more is fine: output layers are padded to round sizes
        cause = f"it scores {their_size} ids, not {our_size}"
        if ours != theirs:
            cause = "only one of them has {!r} as token {}".format(*min(ours ^ theirs, key=lambda pair: pair[::-1]))
        raise UserError(
            f'loss.teacher "{teacher}" has another vocabulary than "{student}": {cause}. '
            "Choose a teacher with the same tokenizer."
        )


def prepare(policy: Policy, reference: Policy | None, teacher: Policy | None, batch: Batch, config: Config) -> None:
    """Add to the batch the log-probabilities that stay fixed over a step's updates."""
    batch.start_logprobs = batch.start_entropy = None  # the first update's own pass gives these
    if reference is not None:
        batch.ref_logprobs = segments.forward(reference, batch, config.train.segment_len).logprobs
    if teacher is not None:
        context = models.context_length(teacher.model.config)
        for row in batch.rows:
            if context and len(row.input_ids) > context:
                raise UserError(
                    f"{row.where}: {len(row.input_ids)} tokens exceed the teacher's context of {context}. "
                    "Lower infer.max_new_tokens, or set another loss.teacher."
                )
        batch.teacher_logprobs = segments.forward(teacher, batch, config.train.segment_len).logprobs


def accumulate_gradient(policy: Policy, batch: Batch, config: Config) -> Metrics:
    """Add this rank's share of the step's gradient to `.grad`. Returns the loss and token metrics over all ranks."""
    settings, segment_len, detached = config.loss, config.train.segment_len, config.train.segment_mode == "detached"
    all_terms = terms.named(settings).values()
    has_own = any(map(terms.is_own, all_terms))

    if has_own or (settings.ratio == "sequence" and any(term.function != "sft" for term in all_terms)):
        scores = segments.forward(policy, batch, segment_len)
        leaves = [x.clone().requires_grad_() for x in (scores.logprobs, scores.entropy)]
        losses, means = _losses(leaves[0], leaves[1], slice(None), batch, settings)
        if losses["loss"].requires_grad:  # else no row was given to the user's term
            losses["loss"].backward()
        d_logprobs, d_entropy = (torch.zeros_like(x) if x.grad is None else x.grad for x in leaves)

        def same_gradient(logprobs: Tensor, entropy: Tensor, slots: Tensor) -> Tensor:
            return (logprobs * d_logprobs[slots] + entropy * d_entropy[slots]).sum()

        segments.forward_backward(policy, batch, segment_len, same_gradient, detached, leaves[1].grad is not None)
    else:

        def token_loss(logprobs: Tensor, entropy: Tensor, slots: Tensor) -> Tensor:
            return _losses(logprobs, entropy, slots, batch, settings)[0]["loss"]

        scores = segments.forward_backward(policy, batch, segment_len, token_loss, detached, settings.entropy_coef != 0)
        losses, means = _losses(scores.logprobs, scores.entropy, slice(None), batch, settings)

    if batch.start_logprobs is None:
        batch.start_logprobs, batch.start_entropy = scores.logprobs, scores.entropy
    mismatch, sampled = kl_divergence(batch.old_logprobs, batch.start_logprobs), ~batch.old_logprobs.isnan()
    means |= {"mismatch_kl": _mean(mismatch, sampled), "mismatch_kl_no_lag": _mean(mismatch, sampled & batch.no_lag)}
    if has_own and dist.is_initialized():  # the user's metrics may differ by row, and a rank may have no rows
        names: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(names, list(means))
        means = {name: means.get(name, (0, 0)) for rank_names in names for name in rank_names}
    totals: dict[str, Any] = {name: value.detach() for name, value in losses.items()}
    found = metrics.over_ranks(totals | {"scored_tokens": len(batch.targets)}, means, batch.targets.device)
    return {"kl": None, "clip_frac": found.get(f"{next(iter(terms.named(settings)))}/clip_frac")} | found


def _losses(
    logprobs: Tensor, entropy: Tensor, slots: Tensor | slice, batch: Batch, settings: LossConfig
) -> tuple[dict[str, Tensor], Means]:
    """What the tokens at `slots` add to the step's "loss" and to each term's, and to the metrics."""
    start = logprobs.detach() if batch.start_logprobs is None else batch.start_logprobs[slots]
    old = torch.where(batch.old_logprobs[slots].isnan(), start, batch.old_logprobs[slots])
    ref, teacher = (None if x is None else x[slots] for x in (batch.ref_logprobs, batch.teacher_logprobs))
    weights, shares = batch.weights[:, slots], batch.shares[:, slots]

    penalty, kl = penalties(logprobs, old, ref, entropy, **settings.model_dump(include=PENALTY_KEYS))
    losses = {"loss": (penalty * shares[0]).sum()}
    means = {"entropy": _mean(entropy, shares[0] > 0)} | ({} if ref is None else {"kl": _mean(kl, shares[0] > 0)})
    for (name, term), weight, share in zip(terms.named(settings).items(), weights, shares, strict=True):
        mask, own = share > 0, {}
        if term.function == "sft":
            per_token, own["nll"] = -weight * logprobs, _mean(-logprobs, mask)
        elif term.function in ("rl", "opd"):
            if term.function == "opd":
                assert teacher is not None
                weight, own["teacher_kl"] = weight * (teacher - start), _mean(start - teacher, mask)
            sequences = torch.where(mask, batch.row_index[slots], -1) if settings.ratio == "sequence" else None
            choices = settings.model_dump(include=POLICY_KEYS)
            per_token, outside = policy_loss(logprobs, old, start, weight, sequences, **choices)
            own["clip_frac"] = _mean(outside, mask)
        else:
            inputs = [logprobs, entropy, weight, batch.advantages, batch.targets, old, start, ref, teacher]
            per_token, own = _own_term(term, dict(zip(terms.INPUTS.split(), inputs, strict=True)), mask, batch)
        losses[f"{name}/loss"] = (per_token * share).sum()
        losses["loss"] = losses["loss"] + losses[f"{name}/loss"]
        means |= {f"{name}/{metric}": value for metric, value in own.items()}
    return losses, means


def _own_term(term: TermConfig, inputs: dict[str, Tensor | None], mask: Tensor, batch: Batch) -> tuple[Tensor, Means]:
    """Call the user's function on each row's tokens in `mask` [N]. Returns the losses [N], and its metrics."""
    lengths = batch.row_index[mask].bincount(minlength=len(batch.rows)).tolist()
    by_row = {name: x[mask].split(lengths) for name, x in inputs.items() if x is not None and lengths}
    parts = [batch.advantages.new_zeros(0)]
    means: Means = {}
    for index, (row, length) in enumerate(zip(batch.rows, lengths, strict=True)):
        if not length:
            continue
        given = dict.fromkeys(inputs) | {name: rows[index] for name, rows in by_row.items()}
        result = terms.call(term, "function", row.where, **given)
        values, measured = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(values, Tensor) or values.shape not in ((), (length,)) or not isinstance(measured, dict):
            raise UserError(
                f"{term.function} returned {type(values).__name__} {list(getattr(values, 'shape', ()))} on {row.where}."
                f" Return a tensor with a loss for each of the {length} tokens or one for all, or that and a dict."
            )
        if not values.requires_grad and values.any():
            raise UserError(f"{term.function} returned a loss with no gradient on {row.where}. Build it on logprobs.")
        parts.append(values.float().expand(length))
        for name, value in measured.items():
            if name in ("loss", "tokens", "weight") or not isinstance(value, Tensor | int | float):
                raise UserError(
                    f'{term.function} returned the metric "{name}". Make it a number or a tensor, '
                    "and name it other than loss, tokens and weight."
                )
            total, count = means.get(name, (0, 0))
            value = torch.as_tensor(value, device=mask.device).detach()
            means[name] = total + value.sum(), count + value.numel()
    return torch.zeros_like(batch.advantages).masked_scatter(mask, torch.cat(parts)), means


def _mean(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(mask, values.detach(), 0).sum(), mask.sum()
