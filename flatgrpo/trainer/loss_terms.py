"""The terms of the loss: the user's functions, and which tokens each term takes at what weight.

Masks and weights are resolved here, once a step and before any forward pass. objective.py computes the terms.
"""

import inspect
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flatgrpo.config import TERM_CHOICES, Config, LossConfig, TermConfig, truncates
from flatgrpo.errors import UserError, brief
from flatgrpo.model import loading as models
from flatgrpo.runs.metrics import Metrics
from flatgrpo.summaries import EpisodeKey, Sample
from flatgrpo.user_code import load_function, wanted

# What a term of the user's may ask for by name, each [n] over the term's tokens in one row.
INPUTS = (
    "logprobs entropy weight advantages token_ids old_logprobs start_logprobs ref_logprobs teacher_logprobs "
    "full_logprobs full_start_logprobs"
)


@dataclass(slots=True)
class Choice:
    """What one term takes of one row."""

    mask: NDArray[np.bool_]  # [length]
    weight: NDArray[np.float32]  # [length]
    share: float = 0.0  # the factor of each token's loss in the term's average; 0 if the term skips the row


Choices = dict[int, list[Choice]]  # by row, one for each term


def reads_samples(settings: LossConfig) -> bool:
    return any(term.from_user(field) for term in settings.terms().values() for field in ("mask", "weight"))


def check_sources(config: Config) -> None:
    """Load what the terms name, the user's functions and the teacher's tokenizer, and refuse what does not fit."""
    for key, term in config.loss.terms().items():
        _check_functions(term, key)
        if term.from_user() and truncates(config.infer):
            _check_like_with_like(term, key)
    if config.loss.teacher:
        _check_vocabulary(config.model.name, config.loss.teacher)


def _check_vocabulary(student: str, teacher: str) -> None:
    def vocabulary(name: str) -> tuple[set[tuple[str, int]], int]:
        entries = models.load_model_config(name).get_text_config().vocab_size
        return set(models.load_tokenizer(name).get_vocab().items()), entries

    tokens, size = vocabulary(student)
    try:
        teacher_tokens, teacher_size = vocabulary(teacher)
    except UserError as error:
        raise UserError(f"loss.teacher: {str(error).replace('model.name', 'it')}") from None
    if tokens != teacher_tokens or teacher_size < size:  # more is fine: output layers are padded to round sizes
        cause = f"it scores {teacher_size} ids, not {size}"
        if tokens != teacher_tokens:
            cause = "only one of them has {!r} as token {}".format(*min(tokens ^ teacher_tokens, key=lambda x: x[::-1]))
        raise UserError(
            f'loss.teacher "{teacher}" has another vocabulary than "{student}": {cause}. '
            "Choose a teacher with the same tokenizer."
        )


def _check_functions(term: TermConfig, key: str) -> None:
    """The user's functions must load, get every argument that they need, and between them take all of `kwargs`."""
    if clash := term.kwargs.keys() & set(INPUTS.split()):
        raise UserError(f'{key}.kwargs has "{min(clash)}", which is one of the inputs of a term. Rename it.')
    unused = set(term.kwargs)
    for field in filter(term.from_user, TERM_CHOICES):
        try:
            function = load_function(spec := getattr(term, field), f"{key}.{field}")
        except UserError:
            raise
        except Exception as error:
            raise UserError(f'{key}.{field} is "{spec}", whose file does not load ({brief(error)}). Fix it.') from None
        offered = term.kwargs | dict.fromkeys(INPUTS.split() if field == "function" else ())
        try:
            inspect.signature(function).bind(*[None, None] * (field != "function"), **wanted(function, offered))
        except TypeError as error:
            gets = f"any of {INPUTS.replace(' ', ', ')}" if field == "function" else "(sample, group)"
            raise UserError(f"{key}.{field}: cannot call {spec} ({error}). It gets {gets}, and {key}.kwargs.") from None
        unused -= wanted(function, offered).keys()
    if unused:
        raise UserError(f'{key}.kwargs has "{min(unused)}", which no function of yours in that term takes. Remove it.')


def _check_like_with_like(term: TermConfig, key: str) -> None:
    """A term that was written without top-k and top-p in mind would take their renormalisation for a divergence."""
    named = inspect.signature(load_function(term.function, f"{key}.function")).parameters.keys()
    full = named & {"full_logprobs", "full_start_logprobs"}
    if (frozen := named & {"ref_logprobs", "teacher_logprobs"}) and not full:
        raise UserError(
            f"{key}.function: {term.function} takes {min(frozen)}, which are over the full vocabulary. "
            "With infer.top_k or infer.top_p, logprobs are not. Compare with full_logprobs or full_start_logprobs."
        )


_load = cache(load_function)


def call(term: TermConfig, field: str, where: str, *arguments: Any, **inputs: Any) -> Any:
    """Call a function of the user's on one row, with the inputs and `kwargs` that it names."""
    function = _load(spec := getattr(term, field), f"The {field} of a loss term")
    try:
        return function(*arguments, **wanted(function, inputs | term.kwargs))
    except Exception as error:
        line = traceback.extract_tb(error.__traceback__)[:2][-1].lineno
        raise UserError(f"{spec} failed at its line {line}, on {where}: {brief(error)}") from None


def choose(samples: dict[int, Sample], left_out: set[EpisodeKey], config: Config) -> tuple[Choices, Metrics]:
    """For each valid sample that is not left out, what each term takes of it. And the terms' metrics."""
    settings, groups = config.loss, defaultdict(list)
    for sample in samples.values():
        groups[sample.episode[0]].append(sample.columns)
    samples = {index: sample for index, sample in samples.items() if sample.episode not in left_out}
    choices: Choices = {index: [] for index in samples}
    metrics: Metrics = {}
    penalised = settings.kl_coef or settings.entropy_coef or settings.log_ratio_coef or settings.balance_coef
    for term in settings.terms().values():
        chosen = [_resolve(term, sample, groups[sample.episode[0]]) for sample in samples.values()]
        shares = _shares(samples.values(), chosen, config)
        # A row of zero weights has no gradient, so it is skipped, but it has counted. The primary term keeps it for
        # the penalties, and for a function that the user wrote or edited, which need not be proportional to the weight.
        keeps_all = term is settings.primary and (penalised or term.from_user() or settings.whole_rows)
        for index, choice, share in zip(samples, chosen, shares, strict=True):
            choice.share = share if keeps_all or choice.weight[choice.mask].any() else 0.0
            choices[index].append(choice)
        tokens = metrics[f"{term.label()}/tokens"] = sum(int(choice.mask.sum()) for choice in chosen)
        total = sum(float(choice.weight[choice.mask].sum()) for choice in chosen)
        metrics[f"{term.label()}/weight"] = total / tokens if tokens else None
    return choices, metrics


def describe(choices: list[Choice], settings: LossConfig) -> dict[str, tuple[int, float | None]]:
    """For each term, how many tokens of a row it takes, and their mean weight."""
    taken = {term.label(): c.weight[c.mask] for term, c in zip(settings.terms().values(), choices, strict=True)}
    return {name: (len(x), float(x.mean(dtype=np.float64)) if len(x) else None) for name, x in taken.items()}


def _resolve(term: TermConfig, sample: Sample, group: list[dict[str, Any]]) -> Choice:
    sampled = mask = sample.columns["loss_mask"]

    def ask(field: str) -> NDArray[np.float32]:
        result = call(term, field, sample.where, sample.columns, group)
        try:
            values = np.asarray(result)
        except (ValueError, TypeError, RuntimeError):
            values = np.asarray(None)
        problem = None
        if values.dtype.kind not in "biuf" or values.shape not in ((), sampled.shape):
            problem = f"{type(result).__name__} of shape {values.shape}"
        elif field == "mask" and not np.isin(values, (0, 1)).all():
            problem = "something other than true and false"
        if problem:
            raise UserError(
                f"{getattr(term, field)} returned {problem} on {sample.where}. "
                f"Return one {field} for the sample, or one for each of its {len(sampled)} input_ids."
            )
        return values.astype(np.float32)

    if term.from_user("mask"):
        values = ask("mask").astype(bool)
        mask = values if values.ndim else sampled & values
    elif term.mask != "completion":
        mask = ~np.logical_or.accumulate(sampled) if term.mask == "prompt" else np.ones_like(sampled)
    if mask[: sample.first_scorable].any():
        mask = mask & (np.arange(len(mask)) >= sample.first_scorable)
    if term.function in ("rl", "opd") and (mask & ~sampled).any():
        raise UserError(
            f"{term.mask} chose tokens outside loss_mask on {sample.where}, but {term.function} holds only for tokens "
            'that the policy sampled. Combine the mask with sample["loss_mask"].'
        )

    if term.from_user("weight"):
        weight = ask("weight")
    elif term.uses_advantage():
        weight = np.asarray(sample.columns["advantages"], np.float32) * np.float32(term.tau)
    else:
        weight = np.asarray(1 if term.weight == "auto" else term.weight, np.float32)
    weight = np.broadcast_to(weight, mask.shape)
    if not np.isfinite(weight[mask]).all():
        raise UserError(
            f'{sample.where}: the weight of the loss term "{term.label()}" is not finite at a token of its mask. '
            f"Fix {term.weight if term.from_user('weight') else 'the advantages'}, or the mask."
        )
    return Choice(mask, weight)


def _shares(samples: Iterable[Sample], chosen: list[Choice], config: Config) -> list[float]:
    """For each row, 1 over what its tokens' losses are divided by. The rows of an episode are one sequence."""
    rows = [(sample.episode, int(choice.mask.sum())) for sample, choice in zip(samples, chosen, strict=True)]
    lengths: Counter[EpisodeKey] = Counter()
    for episode, tokens in rows:
        lengths[episode] += tokens
    step_tokens, sequences = lengths.total(), len(+lengths)

    def denominator(episode: EpisodeKey) -> int:
        if config.loss.normalize == "token":
            return step_tokens
        return sequences * (lengths[episode] if config.loss.normalize == "sequence" else config.infer.max_new_tokens)

    return [1 / denominator(episode) if tokens else 0.0 for episode, tokens in rows]
