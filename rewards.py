"""Built-in rewards, and calling them and the user's.

A reward function has TRL's shape. It takes keyword arguments `prompts`, `completions`, `completion_ids` and every
other dataset column, each a list with one entry a sample. For chat data, prompts and completions are lists of
messages. It returns a float for each sample, or None where it does not apply.
"""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from config import RewardConfig
from utils import UserError, load_function

ALWAYS_PASSED = ("prompts", "completions", "completion_ids")


def exact_match(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
    """1 if the completion is the answer, apart from white space around them. None for an empty answer."""
    scores: list[float | None] = []
    for text, value in zip(map(_text, completions), answer, strict=True):
        # A column that holds 18 and 2.5 is loaded as floats, and how 18.0 was spelled is lost.
        spellings = {_gold(value), str(value)} if isinstance(value, float) else {_gold(value)}
        scores.append(float(text.strip() in spellings) if _gold(value) else None)
    return scores


def math_match(completions: list[Any], answer: list[Any], strict: bool = False, **_: Any) -> list[float | None]:
    r"""1 if the completion's final answer equals the answer as mathematics. None for an answer that cannot be parsed.

    A final answer is marked by `\boxed{}` or `####`. Without a mark math-verify looks for one in the text, unless
    `strict`, which also gives 0 to several marked answers that differ. Call it on the main thread: math-verify
    bounds its time with signals.
    """
    import math_answers  # brings in sympy, which takes a second

    pairs = zip(map(_text, completions), map(_gold, answer), strict=True)
    return [math_answers.grade(text, gold, strict) for text, gold in pairs]


def _text(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _gold(answer: Any) -> str:
    if isinstance(answer, float):
        return "" if math.isnan(answer) else np.format_float_positional(answer, trim="-")
    return "" if answer is None else str(answer).strip()


BUILT_IN: dict[str, Callable[..., Any]] = {"exact_match": exact_match, "math_match": math_match}


@dataclass
class Reward:
    name: str  # its scores are stored as reward_<name>
    function: Callable[..., Any]
    weight: float
    kwargs: dict[str, Any]


def load(settings: Sequence[RewardConfig]) -> list[Reward]:
    choices = f'one of {", ".join(BUILT_IN)}, or "file.py:function"'
    if not settings:
        raise UserError(f"The config has no reward. Add a [[rewards]] table whose name is {choices}.")
    rewards: list[Reward] = []
    for setting in settings:
        if setting.name not in BUILT_IN and ":" not in setting.name:
            raise UserError(f'There is no built-in reward "{setting.name}". Set rewards.name to {choices}.')
        function = BUILT_IN.get(setting.name) or load_function(setting.name, "rewards.name")
        if setting.name in BUILT_IN and (unknown := setting.kwargs.keys() - inspect.signature(function).parameters):
            raise UserError(f'{setting.name} has no option "{min(unknown)}". Fix rewards.kwargs.')
        name = setting.name.rpartition(":")[2]
        while any(reward.name == name for reward in rewards):
            name += f"_{len(rewards) + 1}"
        rewards.append(Reward(name, function, setting.weight, setting.kwargs))
    return rewards


def check_columns(rewards: list[Reward], columns: Sequence[str], source: str) -> None:
    """Refuse a dataset that lacks a column which a reward function requires."""
    for reward in rewards:
        for name, parameter in inspect.signature(reward.function).parameters.items():
            variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if (
                parameter.default is parameter.empty
                and not variadic
                and name not in (*ALWAYS_PASSED, *columns, *reward.kwargs)
            ):
                way_out = "Set data.answer_column." if name == "answer" else "Add it, or rename the argument."
                raise UserError(
                    f'{source} has no column "{name}", which the reward {reward.name} needs. '
                    f"Its columns beside the prompt: {', '.join(columns) or 'none'}. {way_out}"
                )


def score(
    rewards: list[Reward], arguments: dict[str, list[Any]], timeout: float = 600.0, concurrency: int = 16
) -> list[dict[str, float | None]]:
    """For each sample, `reward_<name>` of each function and their weighted sum `reward`: None if none applies."""
    count = len(arguments["completions"])
    scores: list[dict[str, float | None]] = [{"reward": None} for _ in range(count)]
    for reward in rewards if count else ():
        parameters = inspect.signature(reward.function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        # Copies, so that a function that edits its arguments cannot change what is stored or trained on.
        # Lists of ids are flat, and `deepcopy` would visit every token in Python.
        passed = {
            name: list(map(copy.copy if name == "completion_ids" else copy.deepcopy, xs))
            for name, xs in arguments.items()
            if takes_all or name in parameters
        }
        try:
            values = reward.function(**passed | reward.kwargs)
        except (Exception, SystemExit) as error:
            raise RuntimeError(f"the reward {reward.name} raised {type(error).__name__}: {error}") from error
        try:
            values = [None if value is None else float(value) for value in values]
        except (TypeError, ValueError):
            raise UserError(f"The reward {reward.name} returned {values!r:.80}. Return a list of floats.") from None
        if len(values) != count:
            raise UserError(f"The reward {reward.name} returned {len(values)} values for {count} samples.")
        for sample, value, completion in zip(scores, values, arguments["completions"], strict=True):
            if value is not None and math.isinf(value):
                raise UserError(
                    f"The reward {reward.name} gave {value} to {completion!r:.80}. Return a number or None."
                )
            sample[f"reward_{reward.name}"] = None if value is None or math.isnan(value) else value
            if value is not None and not math.isnan(value):
                sample["reward"] = (sample["reward"] or 0.0) + reward.weight * value
    return scores
