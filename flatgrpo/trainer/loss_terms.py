"""The terms of the loss, each averaged over the whole step.

    select_tokens   once a step, before any forward pass: which tokens each term takes, at what weight
    Objective       in each update: the sum of the terms, on a few tokens at a time
    BalanceLoss     the routers' term, in a mixture of experts
    check_sources   before a run: the user's functions and the teacher

The `rl` and `opd` terms are loss.py's `grpo_loss`, which also adds the primary term's penalties. `sft` and the user's
terms do not pass through it.

Axes: L the tokens of a sample, n some scored tokens of the batch, B samples among those, T tokens of one of them.
"""

import inspect
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from flatgrpo.config import TERM_CHOICES, Config, LossConfig, TermConfig, truncates
from flatgrpo.devices import to_device
from flatgrpo.errors import UserError, brief
from flatgrpo.model import layers, loading
from flatgrpo.rollouts import Sample
from flatgrpo.trainer.batch import Batch, Scores
from flatgrpo.trainer.distributed import MetricSums, World
from flatgrpo.user_code import load_function, wanted

# What a term of the user's may ask for by name. Each is a tensor over the term's tokens in one sample.
INPUTS = (
    "logprobs", "entropy", "weight", "advantages", "token_ids", "old_logprobs", "start_logprobs", "ref_logprobs",
    "teacher_logprobs", "full_logprobs", "full_start_logprobs",
)  # fmt: skip
GRPO_POSITIONAL = ("logprobs", "old_logprobs", "weight", "ref_logprobs")  # the inputs that `grpo_loss` takes first
RESERVED_METRICS = ("loss", "tokens", "weight")  # every term has these

TokenLoss = Callable[[Scores, Tensor], Tensor]  # the scores of n tokens, and their slots [n] on the host -> scalar
Inputs = dict[str, Any]  # by the names in INPUTS: [n], or None

_load = cache(load_function)


def settings_for(function: Callable, settings: LossConfig) -> dict[str, Any]:
    """The settings that a function of loss.py names. `loss.normalize` reaches it as the step's `normalizer`."""
    return wanted(function, {name: value for name, value in settings if name != "normalize"})


def check_settings_arrive(loss: ModuleType, settings: LossConfig) -> None:
    """A setting that only the helpers of `grpo_loss` name would quietly keep its default there."""
    passed = settings_for(loss.grpo_loss, settings).keys()
    for inner in (loss.policy_loss, loss.penalties):
        if lost := settings_for(inner, settings).keys() - passed:
            raise UserError(
                f"In loss.py, {inner.__name__} takes loss.{min(lost)}, but grpo_loss does not. Add it, and pass it on."
            )


def reads_samples(settings: LossConfig) -> bool:
    """Whether a term has a mask or weight function of the user's, which gets all of a sample's columns."""
    return any(term.from_user("mask") or term.from_user("weight") for term in settings.terms().values())


def select_tokens(
    samples: list[Sample], valid: list[Sample], world: World, settings: LossConfig, max_new_tokens: int
) -> None:
    """Set the samples' `masks`, `weights`, `denominators` and `terms`. The user's functions see groups of `valid`."""
    columns: dict[Sample, dict[str, Any]] = {}
    groups = defaultdict(list)
    if reads_samples(settings):
        for sample in valid:
            columns[sample] = sample.columns()
            groups[sample.group].append(columns[sample])
            for value in columns[sample].values():
                if isinstance(value, np.ndarray):
                    value.flags.writeable = False

    def select(term: TermConfig) -> list[tuple]:
        return [_mask_and_weight(term, sample, columns.get(sample), groups[sample.group]) for sample in samples]

    penalised = any(value for name, value in settings if name.endswith("_coef"))  # a penalty's factor is named so
    for term in settings.terms().values():
        name = term.label()
        # The user's functions may be random, and the ranks must agree on the tokens and the denominators.
        selected = world.on_rank_zero(partial(select, term)) if columns else select(term)
        lengths: Counter[Hashable] = Counter()  # by episode, whose samples count as one sequence
        for sample, (mask, weight) in zip(samples, selected, strict=True):
            sample.masks[name], sample.weights[name] = mask, weight
            lengths[sample.episode] += int(mask.sum())
        step_tokens, sequences = lengths.total(), sum(map(bool, lengths.values()))

        # Zero weights give no gradient, so the term skips such a sample, which still counts in the denominator. The
        # primary keeps it for the penalties, and for a loss that the user wrote or edited, which may ignore the weight.
        keeps_all = term is settings.primary and (penalised or term.from_user() or settings.whole_rows)
        for sample in samples:
            denominator = {
                "token": step_tokens,
                "sequence": sequences * lengths[sample.episode],
                "constant": sequences * max_new_tokens,
            }[settings.normalize]
            taken = sample.weights[name][sample.masks[name]]
            sample.denominators[name] = denominator if len(taken) and (keeps_all or taken.any()) else 0
            sample.terms[name] = len(taken), taken.mean(dtype=float).item() if len(taken) else None


def _mask_and_weight(term: TermConfig, sample: Sample, *arguments: Any) -> tuple[np.ndarray, np.ndarray]:
    """Both are [L]. `arguments` are for the user's functions."""
    sampled = mask = sample.loss_mask

    def ask(field: str) -> np.ndarray:
        result = _call(term, field, sample.where, *arguments)
        try:
            values = np.asarray(result)
        except (ValueError, TypeError, RuntimeError):
            values = np.asarray(None)
        fits = values.dtype.kind in "biuf" and values.shape in ((), sampled.shape)
        if not fits or (field == "mask" and not np.isin(values, (0, 1)).all()):
            raise UserError(
                f"{getattr(term, field)} returned {type(result).__name__} of shape {values.shape} on {sample.where}. "
                f"Return one {field} for the sample, or one for each of its {len(sampled)} input_ids. "
                "Weights are numbers, and a mask holds nothing other than true and false."
            )
        return values

    if term.from_user("mask"):
        values = ask("mask").astype(bool)
        mask = values if values.ndim else sampled & values
    elif term.mask == "prompt":
        mask = sampled.cumsum() == 0
    elif term.mask == "all":
        mask = np.ones_like(sampled)
    # Nothing predicts token 0, and no term takes an image or what comes before it.
    mask = mask & (np.arange(len(mask)) >= (sample.images_end or 1))
    if term.function in ("rl", "opd") and (mask & ~sampled).any():
        raise UserError(
            f"{term.mask} chose tokens outside loss_mask on {sample.where}, but {term.function} holds only for tokens "
            'that the policy sampled. Combine the mask with sample["loss_mask"].'
        )

    weight: Any = 1 if term.weight == "auto" else term.weight
    if term.from_user("weight"):
        weight = ask("weight")
    elif term.uses_advantage():
        weight = sample.advantages * term.tau
    weight = np.broadcast_to(np.array(weight, np.float32), mask.shape)
    if not np.isfinite(weight[mask]).all():
        raise UserError(
            f'{sample.where}: the weight of the loss term "{term.label()}" is not finite at a token of its mask. '
            f"Fix {term.weight if term.from_user('weight') else 'the advantages'}, or the mask."
        )
    return mask, weight


def _call(term: TermConfig, field: str, where: str, *arguments: Any, **inputs: Any) -> Any:
    """Call a function of the user's on one sample, with the inputs and `kwargs` that it names."""
    spec = getattr(term, field)
    function = _load(spec, f"The {field} of a loss term")
    try:
        return function(*arguments, **wanted(function, inputs | term.kwargs))
    except Exception as error:
        line = traceback.extract_tb(error.__traceback__)[:2][-1].lineno
        raise UserError(f"{spec} failed at its line {line}, on {where}: {brief(error)}") from None


class Objective:
    """The `TokenLoss` of one update. Call it once for each token, in any order. It adds up the metrics as it goes."""

    def __init__(self, batch: Batch, settings: LossConfig, grpo_loss: Callable, penalties: Callable) -> None:
        self.batch, self.settings, self.grpo_loss, self.penalties = batch, settings, grpo_loss, penalties
        self.penalty_settings, self.grpo_settings = settings_for(penalties, settings), settings_for(grpo_loss, settings)
        self.sums: MetricSums = defaultdict(list, scored_tokens=[(len(batch.targets),)])
        # Whether a token's loss may depend on the other tokens of its sample.
        whole = settings.whole_rows or settings.ratio == "sequence"
        self.needs_whole_samples = any(
            term.from_user() or (whole and term.function != "sft") for term in settings.terms().values()
        )

    def __call__(self, scores: Scores, slots: Tensor) -> Tensor:
        batch, settings = self.batch, self.settings
        host_slots, order = slots.sort()  # sample after sample
        slots, order = (to_device(x, batch.world.device) for x in (host_slots, order))
        logprobs, entropy, full = (x[order] for x in scores)
        start, _, full_start = (x[slots] for x in batch.start) if batch.start else (x[order].detach() for x in scores)
        old = batch.old_logprobs[slots]
        old = start.where(old.isnan(), old)
        ref, teacher = (None if x is None else x[slots] for x in (batch.ref_logprobs, batch.teacher_logprobs))
        inputs: Inputs = {
            "logprobs": logprobs,
            "entropy": entropy,
            "advantages": batch.advantages[slots],
            "token_ids": batch.targets[slots],
            "old_logprobs": old,
            "start_logprobs": start,
            "ref_logprobs": ref,
            "teacher_logprobs": teacher,
            "full_logprobs": full,
            "full_start_logprobs": full_start,
        }
        samples, denominators = batch.host_sample_index[host_slots], batch.denominators[:, slots]
        masks = denominators > 0

        def average(values: Tensor, term: int) -> Tensor:  # these tokens' part of a term's mean over the step
            return (values * masks[term] / denominators[term].clamp(min=1)).sum()

        penalties, kl = self.penalties(logprobs, old, ref, entropy, full_logprobs=full, **self.penalty_settings)
        measured = masks[0] | ~masks.any(0)  # a step with no signal runs some tokens that no term takes
        self._add_mean("entropy", entropy, measured)
        self._add_mean("kl", kl, measured & (ref is not None))
        if batch.support_sizes is not None:
            self._add_mean("kept_tokens", batch.support_sizes[slots], batch.support_sizes[slots] > 0)

        total = logprobs[:0].sum()  # 0, which can be differentiated even if no term takes these tokens
        for k, term in enumerate(settings.terms().values()):
            name, primary = term.label(), k == 0
            penalty = average(penalties, 0) if primary else 0
            inputs["weight"] = batch.weights[k, slots]
            if term.function == "opd":
                assert teacher is not None
                inputs["weight"] *= teacher - full_start
                self._add_mean(f"{name}/teacher_kl", full_start - teacher, masks[k])
            if term.function == "sft":
                self._add_mean(f"{name}/nll", -full, masks[k])
                value = average(-inputs["weight"] * full, k) + penalty
            elif term.from_user():
                value = average(self._user_term(term, inputs, batch.sample_index[slots], masks[k]), k) + penalty
            else:
                options = self.grpo_settings
                if not primary:  # the penalties are the primary term's alone
                    options = {key: 0.0 if key.endswith("_coef") else value for key, value in options.items()}
                value = self._grpo_term(name, options, inputs, samples, batch.host_denominators[k, host_slots])
            total = total + value
            self.sums[f"{name}/loss"].append(((value - penalty).detach(),))
        self.sums["loss"].append((total.detach(),))
        return total

    def _add_mean(self, metric: str, values: Tensor, mask: Tensor) -> None:
        self.sums[metric].append((torch.where(mask, values.detach(), 0).sum(), mask.sum()))

    def _grpo_term(
        self, name: str, options: dict[str, Any], inputs: Inputs, samples: Tensor, denominators: Tensor
    ) -> Tensor:
        """Lay the term's tokens out as [B, T], and call `grpo_loss` once for each denominator among them.

        `samples` and `denominators` [n] are on the host.
        """
        total, device = inputs["weight"].new_zeros(()), inputs["weight"].device
        self.sums[f"{name}/clip_frac"].append((0, 0))
        for normalizer in denominators[denominators > 0].unique().tolist():
            chosen = (denominators == normalizer).nonzero()[:, 0]
            lengths = samples[chosen].unique_consecutive(return_counts=True)[1]
            mask = torch.arange(int(lengths.max())) < lengths[:, None]
            mask, chosen, *places = (to_device(x, device) for x in (mask, chosen, *mask.nonzero(as_tuple=True)))
            padded = dict.fromkeys(("start_logprobs", "entropy", "full_logprobs", *GRPO_POSITIONAL))
            for key in padded:
                x = inputs[key]
                padded[key] = None if x is None else x.new_zeros(mask.shape).index_put(places, x[chosen])
            logprobs, old, advantages, ref = map(padded.pop, GRPO_POSITIONAL)
            value, metrics = self.grpo_loss(
                logprobs, old, advantages, mask, ref, normalizer=normalizer, **padded, **options
            )
            total = total + value
            for metric in metrics.keys() - {"kl", "mismatch_kl", *RESERVED_METRICS}:  # the first two are the step's
                summed = torch.as_tensor(metrics[metric]).detach() * normalizer
                self.sums[f"{name}/{metric}"].append((summed, len(chosen)))
        return total

    def _user_term(self, term: TermConfig, inputs: Inputs, samples: Tensor, mask: Tensor) -> Tensor:
        """Call the user's function on each sample's tokens in `mask` [n]. Returns the losses [n]."""
        indices, lengths = (x.tolist() for x in samples[mask].unique_consecutive(return_counts=True))
        by_sample = {name: x[mask].split(lengths) for name, x in inputs.items() if x is not None and lengths}
        losses = [inputs["weight"][:0]]
        for place, (index, length) in enumerate(zip(indices, lengths, strict=True)):
            given = dict.fromkeys(inputs) | {name: parts[place] for name, parts in by_sample.items()}
            where = self.batch.samples[index].where
            result = _call(term, "function", where, **given)
            values, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
            if not isinstance(values, Tensor) or values.shape not in ((), (length,)) or not isinstance(metrics, dict):
                raise UserError(
                    f"{term.function} returned {type(values).__name__} {list(getattr(values, 'shape', ()))} on {where}."
                    f" Return a tensor with a loss for each of the {length} tokens or one for all, or that and a dict."
                )
            if not values.requires_grad and values.any():
                raise UserError(f"{term.function} returned a loss with no gradient on {where}. Build it on logprobs.")
            losses.append(values.float().expand(length))
            for name, value in metrics.items():
                if name in RESERVED_METRICS or not isinstance(value, Tensor | int | float):
                    raise UserError(
                        f'{term.function} returned the metric "{name}". Make it a number or a tensor, '
                        "and name it other than loss, tokens and weight."
                    )
                value = torch.as_tensor(value, device=mask.device).detach()
                self.sums[f"{term.label()}/{name}"].append((value.sum(), value.numel()))
        return torch.zeros_like(inputs["weight"]).masked_scatter(mask, torch.cat(losses))

    def linearized(self, scores: Scores) -> TokenLoss:
        """Differentiate the loss of all tokens at once. Returns a loss for any few that has the same gradient."""
        leaves = Scores(*(x.clone().requires_grad_() for x in scores))
        self(leaves, torch.arange(len(scores.logprobs))).backward()

        def linear(some: Scores, slots: Tensor) -> Any:
            pairs, slots = zip(some, leaves, strict=True), to_device(slots, self.batch.world.device)
            return sum(x @ leaf.grad[slots] for x, leaf in pairs if leaf.grad is not None)

        return linear

    def metrics(self, start: Scores) -> dict[str, Any]:
        """Over all ranks, which must all call it, once the update has seen every token."""
        batch = self.batch
        if not batch.samples:  # so that the step has the names of its metrics
            self(start, batch.host_sample_index)
        log_ratio = (start.logprobs - batch.old_logprobs).clamp(-20, 20)
        mismatch, known = log_ratio.expm1() - log_ratio, ~batch.old_logprobs.isnan()  # the k3 estimate
        self._add_mean("mismatch_kl", mismatch, known)
        self._add_mean("mismatch_kl_no_lag", mismatch, known & batch.no_lag)
        metrics = batch.world.reduce_metrics(self.sums)
        return {"clip_frac": metrics.get(f"{self.settings.primary.label()}/clip_frac")} | metrics


def experts_per_token(model: PreTrainedModel) -> int:
    """Refuses a model that has no routers."""
    routers = layers.routers(model)
    places = [model.config.get_text_config(), *routers]
    stated = [getattr(x, name, None) for name in ("num_experts_per_tok", "top_k_experts", "top_k") for x in places]
    known = [k for k in stated if isinstance(k, int)]
    if not routers or not known:
        raise UserError(
            f'loss.balance_coef is set, but transformers reports no routers of experts in "{model.name_or_path}". '
            "Set it to 0."
        )
    return known[0]


class BalanceLoss:
    """The routers' balance loss (Fedus et al. 2021, arXiv:2101.03961), as transformers defines it. For E experts:

        loss = E * sum_e load[e] * probability[e]

    Over the step's scored tokens and all routers, `load` is the share that has expert e among its top k, and
    `probability` the mean of the routers' softmax. The load has no gradient. So a first pass counts it, and after
    `reduce` the loss is a sum over tokens, to which each micro-batch adds its own.
    """

    def __init__(self, model: PreTrainedModel, coef: float) -> None:
        self.routers, self.top_k, self.coef = layers.routers(model), experts_per_token(model), coef
        self.outputs: list[Tensor] = []  # of each router in the current micro-batch, [tokens, E]
        self.counts = torch.zeros(2, 1, dtype=torch.float64)  # [2, E] once a micro-batch has run: load, probability
        self.slope: Tensor | None = None  # [E] of the loss, in one router's probability for one token

    @contextmanager
    def recording(self) -> Iterator[None]:
        def record(router: nn.Module, _: Any, output: Any) -> None:
            self.outputs.append((output[self.routers[router]] if isinstance(output, tuple) else output).flatten(0, -2))

        with ExitStack() as hooks:
            for router in self.routers:
                hooks.enter_context(router.register_forward_hook(record))
            yield

    def of_tokens(self, indices: Tensor) -> Tensor | float:
        """What the tokens at `indices` [n] of the recorded micro-batch add to the loss. The first pass only counts."""
        if len({x.shape for x in self.outputs}) != 1:
            raise UserError("This model's routers differ in their experts or tokens. Set loss.balance_coef to 0.")
        values = torch.stack(self.outputs).float()
        self.outputs.clear()
        is_softmax = (values >= 0).all() & ((values.sum(-1) - 1).abs() < 1e-5).all()  # Gemma 4 reports no logits
        chosen = values[:, indices].flatten(0, 1)
        probabilities = torch.where(is_softmax, chosen, chosen.softmax(-1))
        if self.slope is not None:
            return self.coef * (probabilities * self.slope).sum()
        load = probabilities.topk(self.top_k).indices.flatten().bincount(minlength=probabilities.shape[1])
        self.counts = self.counts + torch.stack([load.double(), probabilities.sum(0).double()]).cpu()
        return 0.0

    def reduce(self, world: World) -> float | None:
        """End the first pass, on all ranks. Returns the loss before `coef`, or None if the step scores no token."""
        load, probability = sum(world.all_gather(self.counts))  # type: ignore[misc]
        routed = float(load.sum()) / self.top_k
        slope = len(load) * load / max(routed, 1) ** 2
        self.slope = slope.float().to(world.device)
        return float(slope @ probability) if routed else None


def check_sources(config: Config) -> None:
    """Load what the terms name, the user's functions and the teacher's tokenizer, and refuse what does not fit."""
    for key, term in config.loss.terms().items():
        _check_functions(term, key, truncates(config.infer))
    if config.loss.teacher:
        _check_vocabulary(config.model.name, config.loss.teacher)


def _check_functions(term: TermConfig, key: str, truncated: bool) -> None:
    """The user's functions must load, get every argument that they need, and between them take all of `kwargs`."""
    if clash := term.kwargs.keys() & INPUTS:
        raise UserError(f'{key}.kwargs has "{min(clash)}", which is one of the inputs of a term. Rename it.')
    unused = set(term.kwargs)
    for field in filter(term.from_user, TERM_CHOICES):
        spec = getattr(term, field)
        try:
            function = load_function(spec, f"{key}.{field}")
        except UserError:
            raise
        except Exception as error:
            raise UserError(f'{key}.{field} is "{spec}", whose file does not load ({brief(error)}). Fix it.') from None
        if field == "function":
            arguments, offered, gets = [], dict.fromkeys(INPUTS), f"any of {', '.join(INPUTS)}"
        else:
            arguments, offered, gets = [None, None], {}, "(sample, group)"
        signature, keywords = inspect.signature(function), wanted(function, offered | term.kwargs)
        try:
            signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise UserError(f"{key}.{field}: cannot call {spec} ({error}). It gets {gets}, and {key}.kwargs.") from None
        unused -= keywords.keys()

        # A term that was written without top-k and top-p in mind would take their renormalisation for a divergence.
        named = signature.parameters.keys() & offered
        frozen = named & {"ref_logprobs", "teacher_logprobs"}
        if truncated and frozen and not named & {"full_logprobs", "full_start_logprobs"}:
            raise UserError(
                f"{key}.function: {spec} takes {min(frozen)}, which are over the full vocabulary. "
                "With infer.top_k or infer.top_p, logprobs are not. Compare with full_logprobs or full_start_logprobs."
            )
    if unused:
        raise UserError(f'{key}.kwargs has "{min(unused)}", which no function of yours in that term takes. Remove it.')


def _check_vocabulary(student: str, teacher: str) -> None:
    def vocabulary(name: str) -> tuple[set[tuple[int, str]], int]:
        size = loading.load_model_config(name).get_text_config().vocab_size
        return {(number, token) for token, number in loading.load_tokenizer(name).get_vocab().items()}, size

    tokens, size = vocabulary(student)
    try:
        teacher_tokens, teacher_size = vocabulary(teacher)
    except UserError as error:
        raise UserError(f"loss.teacher: {str(error).replace('model.name', 'it')}") from None
    if tokens != teacher_tokens:
        number, token = min(tokens ^ teacher_tokens)
        cause = f"only one of them has {token!r} as token {number}"
    elif teacher_size < size:  # more is fine: output layers are padded to round sizes
        cause = f"it scores {teacher_size} ids, not {size}"
    else:
        return
    raise UserError(
        f'loss.teacher "{teacher}" has another vocabulary than "{student}": {cause}. '
        "Choose a teacher with the same tokenizer."
    )
