"""The step's loss on some of a batch's tokens: the sum of its terms, each averaged over the whole step.

The `rl` and `opd` terms are `loss.grpo_loss`, which also adds the primary term's penalties. `sft` and the user's
terms do not pass through it.

With top-k or top-p, `logprobs` are normalised over the tokens that were kept, like the sampler's. `full` are not, like
the reference's and the teacher's.

Axes: n some scored tokens of the batch, B rows among them, T tokens of a row.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flatgrpo.config import LossConfig, TermConfig
from flatgrpo.errors import UserError
from flatgrpo.trainer import loss_terms as terms
from flatgrpo.trainer.batch import Batch
from flatgrpo.trainer.distributed import Tally
from loss import penalties

POLICY_KEYS = {"ratio", "trust_region", "clip_low", "clip_high", "max_probability_shift", "importance_cap"}
PENALTY_KEYS = {"kl_coef", "kl_clamp", "kl_cap", "log_ratio_coef", "entropy_coef"}
TAKEN = ("loss", "tokens", "weight")  # metrics that every term has

GrpoLoss = Callable[..., tuple[Tensor, dict[str, Tensor]]]
Inputs = dict[str, Any]  # by the names in terms.INPUTS: [n], or None


def token_loss(
    batch: Batch,
    settings: LossConfig,
    grpo: GrpoLoss,
    tally: Tally,
    logprobs: Tensor,
    entropy: Tensor,
    slots: Tensor,
    full: Tensor | None = None,
) -> Tensor:
    """What the tokens at `slots` [n] add to the step's loss. Call it once for each token of an update."""
    slots, order = slots.sort()  # row after row
    logprobs, entropy, rows = logprobs[order], entropy[order], batch.row_index[slots]
    start = logprobs.detach() if batch.start_logprobs is None else batch.start_logprobs[slots]
    truncated: Inputs = {}  # passed on only where they differ, so that a `loss.py` without the argument still serves
    if full is None:
        full, full_start = logprobs, start
    else:
        full = truncated["full_logprobs"] = full[order]
        full_start = full.detach() if batch.full_start_logprobs is None else batch.full_start_logprobs[slots]
    old = torch.where(batch.old_logprobs[slots].isnan(), start, batch.old_logprobs[slots])
    ref, teacher = (None if x is None else x[slots] for x in (batch.ref_logprobs, batch.teacher_logprobs))
    weights, shares = batch.weights[:, slots], batch.shares[:, slots]

    penalty, kl = penalties(logprobs, old, ref, entropy, **truncated, **settings.model_dump(include=PENALTY_KEYS))
    penalty = (penalty * shares[0]).sum()
    tally["entropy"].append(masked(entropy, shares[0] > 0))
    tally["kl"].append(masked(kl, (shares[0] > 0) & (ref is not None)))
    if batch.kept is not None:
        tally["kept_tokens"].append(masked(batch.kept[slots], batch.kept[slots] > 0))

    total = logprobs[:0].sum()  # 0, which can be differentiated even if no term takes these tokens
    for term, weight, share in zip(settings.terms().values(), weights, shares, strict=True):
        name, primary, mask = term.label(), term is settings.primary, share > 0
        if term.function == "opd":
            assert teacher is not None
            weight = weight * (teacher - full_start)
            tally[f"{name}/teacher_kl"].append(masked(full_start - teacher, mask))
        given = [logprobs, entropy, weight, batch.advantages[slots], batch.targets[slots], old, start, ref, teacher]
        inputs = dict(zip(terms.INPUTS.split(), [*given, full, full_start], strict=True))
        if term.function in ("rl", "opd"):
            options = {"kl_coef": 0.0} | settings.model_dump(include=POLICY_KEYS | (PENALTY_KEYS if primary else set()))
            value = _grpo_term(grpo, options, inputs, rows, share, name, tally)
        else:
            if term.function == "sft":
                tally[f"{name}/nll"].append(masked(-full, mask))
            losses = _user_term(term, inputs, rows, mask, batch, tally) if term.from_user() else -weight * full
            value = (losses * share).sum() + (penalty if primary else 0)
        total = total + value
        tally[f"{name}/loss"].append(((value - penalty if primary else value).detach(),))
    tally["loss"].append((total.detach(),))
    return total


def masked(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(mask, values.detach(), 0).sum(), mask.sum()


def _grpo_term(
    grpo: GrpoLoss, options: dict[str, Any], inputs: Inputs, rows: Tensor, share: Tensor, name: str, tally: Tally
) -> Tensor:
    """Lay the term's tokens out as [B, T], and call `grpo` once for each normaliser among them."""
    total = share.new_zeros(())
    named = ["start_logprobs", "entropy"] + ["full_logprobs"] * (inputs["full_logprobs"] is not inputs["logprobs"])
    tally[f"{name}/clip_frac"].append((0, 0))
    for factor in share[share > 0].unique().tolist():
        chosen, normalizer = (share == factor).nonzero()[:, 0], float(f"{1 / factor:.7g}")  # a count, in float32
        lengths = rows[chosen].unique_consecutive(return_counts=True)[1]
        mask = torch.arange(int(lengths.max()), device=rows.device) < lengths[:, None]
        logprobs, old, advantages, ref, *rest = (
            None if (x := inputs[key]) is None else x.new_zeros(mask.shape).masked_scatter(mask, x[chosen])
            for key in ("logprobs", "old_logprobs", "weight", "ref_logprobs", *named)
        )
        options = options | {"normalizer": normalizer} | dict(zip(named, rest, strict=True))
        value, measured = grpo(logprobs, old, advantages, mask, ref, **options)
        total = total + value
        for metric in measured.keys() - {"kl", "mismatch_kl", *TAKEN}:  # the first two have the step's names
            tally[f"{name}/{metric}"].append((torch.as_tensor(measured[metric]).detach() * normalizer, len(chosen)))
    return total


def _user_term(term: TermConfig, inputs: Inputs, rows: Tensor, mask: Tensor, batch: Batch, tally: Tally) -> Tensor:
    """Call the user's function on each row's tokens in `mask` [n]. Returns the losses [n]."""
    indices, lengths = (x.tolist() for x in rows[mask].unique_consecutive(return_counts=True))
    by_row = {name: x[mask].split(lengths) for name, x in inputs.items() if x is not None and lengths}
    parts = [batch.advantages.new_zeros(0)]
    for place, (index, length) in enumerate(zip(indices, lengths, strict=True)):
        given, where = dict.fromkeys(inputs) | {name: x[place] for name, x in by_row.items()}, batch.rows[index].where
        result = terms.call(term, "function", where, **given)
        values, measured = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(values, Tensor) or values.shape not in ((), (length,)) or not isinstance(measured, dict):
            raise UserError(
                f"{term.function} returned {type(values).__name__} {list(getattr(values, 'shape', ()))} on {where}."
                f" Return a tensor with a loss for each of the {length} tokens or one for all, or that and a dict."
            )
        if not values.requires_grad and values.any():
            raise UserError(f"{term.function} returned a loss with no gradient on {where}. Build it on logprobs.")
        parts.append(values.float().expand(length))
        for name, value in measured.items():
            if name in TAKEN or not isinstance(value, Tensor | int | float):
                raise UserError(
                    f'{term.function} returned the metric "{name}". Make it a number or a tensor, '
                    "and name it other than loss, tokens and weight."
                )
            value = torch.as_tensor(value, device=mask.device).detach()
            tally[f"{term.label()}/{name}"].append((value.sum(), value.numel()))
    return torch.zeros_like(inputs["weight"]).masked_scatter(mask, torch.cat(parts))
