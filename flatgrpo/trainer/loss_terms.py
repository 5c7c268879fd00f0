"""The terms of the loss: the user's functions, and which tokens each term takes at what weight.

Masks and weights are resolved here, once a step and before any forward pass. objective.py computes the terms.

Axes: L the tokens of a sample.
"""

import inspect
import traceback
from collections import Counter, defaultdict
from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flatgrpo.config import TERM_CHOICES, Config, LossConfig, TermConfig, truncates
from flatgrpo.errors import UserError, brief
from flatgrpo.model import loading
from flatgrpo.rollouts import Sample
from flatgrpo.trainer.distributed import World
from flatgrpo.user_code import load_function, wanted

# What a term of the user's may ask for by name. Each is a tensor over the term's tokens in one sample.
INPUTS = (
    "logprobs", "entropy", "weight", "advantages", "token_ids", "old_logprobs", "start_logprobs", "ref_logprobs",
    "teacher_logprobs", "full_logprobs", "full_start_logprobs",
)  # fmt: skip

_load = cache(load_function)


def reads_samples(settings: LossConfig) -> bool:
    """Whether a term has a mask or weight function of the user's, which gets all of a sample's columns."""
    return any(term.from_user("mask") or term.from_user("weight") for term in settings.terms().values())


def select_tokens(
    samples: list[Sample], valid: list[Sample], world: World, settings: LossConfig, max_new_tokens: int
) -> None:
    """Set the samples' `masks`, `weights`, `denominators` and `terms`. The user's functions see groups of `valid`."""
    terms = settings.terms().values()
    columns: dict[Sample, dict[str, Any]] = {}
    groups = defaultdict(list)
    if reads_samples(settings):
        for sample in valid:
            columns[sample] = sample.columns()
            groups[sample.episode[0]].append(columns[sample])
            for value in columns[sample].values():
                if isinstance(value, np.ndarray):
                    value.flags.writeable = False

    def resolve() -> list[list[tuple[NDArray, NDArray]]]:
        return [[_mask_and_weight(term, s, columns.get(s), groups[s.episode[0]]) for s in samples] for term in terms]

    # The user's functions may be random, and the ranks must agree on the tokens and the denominators.
    resolved = world.on_rank_zero(resolve) if columns else resolve()
    penalised = settings.kl_coef or settings.entropy_coef or settings.log_ratio_coef or settings.balance_coef
    for term, pairs in zip(terms, resolved, strict=True):
        name = term.label()
        # Zero weights give no gradient, so the term skips such a sample, which still counts in the denominator. The
        # primary keeps it for the penalties, and for a loss that the user wrote or edited, which may ignore the weight.
        keeps_all = term is settings.primary and (penalised or term.from_user() or settings.whole_rows)
        lengths: Counter[Hashable] = Counter()  # by episode, whose samples count as one sequence
        for sample, (mask, _) in zip(samples, pairs, strict=True):
            lengths[sample.episode] += int(mask.sum())
        step_tokens, sequences = lengths.total(), sum(map(bool, lengths.values()))
        for sample, (mask, weight) in zip(samples, pairs, strict=True):
            denominator = {
                "token": step_tokens,
                "sequence": sequences * lengths[sample.episode],
                "constant": sequences * max_new_tokens,
            }[settings.normalize]
            taken = weight[mask]
            sample.masks[name], sample.weights[name] = mask, weight
            sample.denominators[name] = denominator if len(taken) and (keeps_all or taken.any()) else 0
            sample.terms[name] = len(taken), float(taken.mean(dtype=float)) if len(taken) else None


def _mask_and_weight(
    term: TermConfig, sample: Sample, columns: dict[str, Any] | None, group: list[dict[str, Any]]
) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
    """Both are [L]. `columns` and `group` are the arguments of the user's functions."""
    sampled = mask = sample.loss_mask

    def ask(field: str) -> NDArray[np.float32]:
        result = call(term, field, sample.where, columns, group)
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
    elif term.mask == "prompt":
        mask = ~np.logical_or.accumulate(sampled)
    elif term.mask == "all":
        mask = np.ones_like(sampled)
    first = sample.images_end or 1  # nothing predicts token 0, and no term takes an image or what comes before it
    if mask[:first].any():
        mask = mask & (np.arange(len(mask)) >= first)
    if term.function in ("rl", "opd") and (mask & ~sampled).any():
        raise UserError(
            f"{term.mask} chose tokens outside loss_mask on {sample.where}, but {term.function} holds only for tokens "
            'that the policy sampled. Combine the mask with sample["loss_mask"].'
        )

    if term.from_user("weight"):
        weight = ask("weight")
    elif term.uses_advantage():
        weight = np.asarray(sample.advantages, np.float32) * np.float32(term.tau)
    else:
        weight = np.asarray(1 if term.weight == "auto" else term.weight, np.float32)
    weight = np.broadcast_to(weight, mask.shape)
    if not np.isfinite(weight[mask]).all():
        raise UserError(
            f'{sample.where}: the weight of the loss term "{term.label()}" is not finite at a token of its mask. '
            f"Fix {term.weight if term.from_user('weight') else 'the advantages'}, or the mask."
        )
    return mask, weight


def call(term: TermConfig, field: str, where: str, *arguments: Any, **inputs: Any) -> Any:
    """Call a function of the user's on one sample, with the inputs and `kwargs` that it names."""
    spec = getattr(term, field)
    function = _load(spec, f"The {field} of a loss term")
    try:
        return function(*arguments, **wanted(function, inputs | term.kwargs))
    except Exception as error:
        line = traceback.extract_tb(error.__traceback__)[:2][-1].lineno
        raise UserError(f"{spec} failed at its line {line}, on {where}: {brief(error)}") from None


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
