"""The terms of the loss: their names, the user's functions, and which tokens each term takes at what weight.

Masks and weights are resolved here, once a step and before any forward pass. objective.py computes the terms.
"""

import inspect
import re
import traceback
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from config import Config, LossConfig, TermConfig
from support.utils import UserError, brief, load_function, wanted
from trainer.ranks import World, from_zero

BUILT_IN = {
    "function": ("rl", "sft", "opd"),
    "mask": ("completion", "prompt", "all"),
    "weight": ("auto", "advantage"),
}
# What a term of the user's may ask for by name, each [n] over the term's tokens in one row.
INPUTS = "logprobs entropy weight advantages token_ids old_logprobs start_logprobs ref_logprobs teacher_logprobs"

Episode = tuple[Hashable, Hashable]  # its group, and its name in the group


@dataclass(slots=True)
class Sample:
    where: str  # its file and row
    episode: Episode
    columns: dict[str, Any]  # loss_mask, advantages if it is valid, and the rest if a function of the user's reads it


@dataclass(slots=True)
class Choice:
    """What one term takes of one row."""

    mask: NDArray[np.bool_]  # [length]
    weight: NDArray[np.float32]  # [length]
    share: float = 0.0  # the factor of each token's loss in the term's average; 0 if the term skips the row


def named(settings: LossConfig) -> dict[str, TermConfig]:
    """The terms by their names in the metrics, the primary first."""
    return {_name(term): term for term in (settings.primary, *settings.overlays)}


def _name(term: TermConfig) -> str:
    return term.name or term.function.rpartition(":")[2]


def is_own(term: TermConfig, field: str = "function") -> bool:
    """Whether the field names a function of the user's."""
    return isinstance(getattr(term, field), str) and getattr(term, field) not in BUILT_IN[field]


def reads_samples(settings: LossConfig) -> bool:
    return any(is_own(term, field) for term in named(settings).values() for field in ("mask", "weight"))


def _uses_advantage(term: TermConfig) -> bool:
    return term.weight == "advantage" or (term.weight == "auto" and term.function not in ("sft", "opd"))


def check(settings: LossConfig) -> None:
    taken = set()
    for index, term in enumerate((settings.primary, *settings.overlays)):
        key, name = f"loss.overlays[{index - 1}]" if index else "loss.primary", _name(term)
        _check_functions(term, key)
        if not re.fullmatch(r"[\w.-]+", name):
            raise UserError(f'{key}.name is "{name}". Use only letters, digits, "_", "-" and ".".')
        if (name in ("sft", "opd") and name != term.function) or (name == "rl" and index):
            owner = "the primary term" if name == "rl" else f"the built-in {name} term"
            raise UserError(f'{key} is named "{name}", which is kept for {owner}. Set {key}.name to another name.')
        if name in taken:
            raise UserError(f'Two loss terms are named "{name}". Set {key}.name to another name.')
        taken.add(name)
        if term.tau != 1 and not _uses_advantage(term):
            raise UserError(f'{key}.tau scales the advantage, which is not its weight. Set {key}.weight = "advantage".')
        if term.function in ("rl", "opd") and term.mask in ("prompt", "all"):
            raise UserError(
                f'{key}.mask is "{term.mask}", but {term.function} holds only for tokens that the policy sampled. '
                'Use "completion", or an sft term.'
            )


def _check_functions(term: TermConfig, key: str) -> None:
    """The user's functions must load, get every argument that they need, and between them take all of `kwargs`."""
    if clash := term.kwargs.keys() & set(INPUTS.split()):
        raise UserError(f'{key}.kwargs has "{min(clash)}", which is one of the inputs of a term. Rename it.')
    unused = set(term.kwargs)
    for field, built_in in BUILT_IN.items():
        if not is_own(term, field):
            continue
        if ":" not in (spec := getattr(term, field)):
            choices = "a number, " * (field == "weight") + ", ".join(f'"{choice}"' for choice in built_in)
            raise UserError(f'{key}.{field} is "{spec}". Use {choices} or "file.py:function".')
        try:
            function = load_function(spec, f"{key}.{field}")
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


_load = cache(load_function)


def call(term: TermConfig, field: str, where: str, *arguments: Any, **inputs: Any) -> Any:
    """Call a function of the user's on one row, with the inputs and `kwargs` that it names."""
    function = _load(spec := getattr(term, field), f"The {field} of a loss term")
    try:
        return function(*arguments, **wanted(function, inputs | term.kwargs))
    except Exception as error:
        line = traceback.extract_tb(error.__traceback__)[:2][-1].lineno
        raise UserError(f"{spec} failed at its line {line}, on {where}: {brief(error)}") from None


def choose(
    samples: dict[int, Sample], left_out: set[Episode], config: Config, rank: int, ranks: int
) -> tuple[dict[int, list[Choice]], dict[str, float | None]]:
    """For each valid sample that is not left out, what each term takes of it. And the terms' metrics."""
    if not (reads_samples(config.loss) and ranks > 1 and dist.is_initialized()):
        return _choose(samples, left_out, config)
    # The user's functions may be random, and the ranks must agree on the rows and the denominators.
    return from_zero(World(rank, ranks, control=dist.group.WORLD), lambda: _choose(samples, left_out, config))


def _choose(
    samples: dict[int, Sample], left_out: set[Episode], config: Config
) -> tuple[dict[int, list[Choice]], dict[str, float | None]]:
    settings, groups = config.loss, defaultdict(list)
    for sample in samples.values():
        groups[sample.episode[0]].append(sample.columns)
    samples = {index: sample for index, sample in samples.items() if sample.episode not in left_out}
    choices: dict[int, list[Choice]] = {index: [] for index in samples}
    metrics: dict[str, float | None] = {}
    penalised = settings.kl_coef or settings.entropy_coef or settings.log_ratio_coef
    for name, term in named(settings).items():
        chosen = [_resolve(term, sample, groups[sample.episode[0]]) for sample in samples.values()]
        shares = _shares(samples.values(), chosen, config)
        # A row of zero weights has no gradient, so it is skipped, but it has counted. The primary term keeps it for
        # the penalties, and if it is the user's, which need not be proportional to the weight.
        keeps_all = term is settings.primary and (penalised or is_own(term))
        for index, choice, share in zip(samples, chosen, shares, strict=True):
            choice.share = share if keeps_all or choice.weight[choice.mask].any() else 0.0
            choices[index].append(choice)
        tokens = metrics[f"{name}/tokens"] = sum(int(choice.mask.sum()) for choice in chosen)
        total = sum(float(choice.weight[choice.mask].sum()) for choice in chosen)
        metrics[f"{name}/weight"] = total / tokens if tokens else None
    return choices, metrics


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

    if is_own(term, "mask"):
        values = ask("mask").astype(bool)
        mask = values if values.ndim else sampled & values
    elif term.mask != "completion":
        mask = ~np.logical_or.accumulate(sampled) if term.mask == "prompt" else np.ones_like(sampled)
    if mask[0]:  # nothing predicts the first token
        mask = np.append(False, mask[1:])
    if term.function in ("rl", "opd") and (mask & ~sampled).any():
        raise UserError(
            f"{term.mask} chose tokens outside loss_mask on {sample.where}, but {term.function} holds only for tokens "
            'that the policy sampled. Combine the mask with sample["loss_mask"].'
        )

    if is_own(term, "weight"):
        weight = ask("weight")
    elif _uses_advantage(term):
        weight = np.asarray(sample.columns["advantages"], np.float32) * np.float32(term.tau)
    else:
        weight = np.asarray(1 if term.weight == "auto" else term.weight, np.float32)
    weight = np.broadcast_to(weight, mask.shape)
    if not np.isfinite(weight[mask]).all():
        raise UserError(
            f'{sample.where}: the weight of the loss term "{_name(term)}" is not finite at a token of its mask. '
            f"Fix {term.weight if is_own(term, 'weight') else 'the advantages'}, or the mask."
        )
    return Choice(mask, weight)


def _shares(samples: Iterable[Sample], chosen: list[Choice], config: Config) -> list[float]:
    """For each row, 1 over what its tokens' losses are divided by. The rows of an episode are one sequence."""
    rows = [(sample.episode, int(choice.mask.sum())) for sample, choice in zip(samples, chosen, strict=True)]
    lengths: Counter[Episode] = Counter()
    for episode, tokens in rows:
        lengths[episode] += tokens
    step_tokens, sequences = lengths.total(), len(+lengths)

    def denominator(episode: Episode) -> int:
        if config.loss.normalize == "token":
            return step_tokens
        return sequences * (lengths[episode] if config.loss.normalize == "sequence" else config.infer.max_new_tokens)

    return [1 / denominator(episode) if tokens else 0.0 for episode, tokens in rows]
