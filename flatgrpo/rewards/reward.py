"""A reward function: loading it, the arguments that it gets, and what its result means.

A function in TRL's shape takes the keyword arguments `prompts`, `completions`, `completion_ids` and every other dataset
column, each a list with one entry a sample. It returns a float for each sample, or None where it does not apply. A
function in verl's shape has an argument `solution_str` and scores one sample. In place of a sample's float, either may
give a list: a score for each of its turns, or for each of its tokens. Either may be async.

`Reward` hides these differences: `call` takes some samples and gives a `Score` for each. scoring.py decides where it
runs, and what happens when it fails.
"""

import copy
import inspect
import json
import math
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from statistics import fmean
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from flatgrpo import workers
from flatgrpo.errors import UserError, log, printable
from flatgrpo.redact import hide_known, remember
from flatgrpo.rewards import BUILT_IN, exact_match, gold_text, math_answers, math_match
from flatgrpo.user_code import load_function, required, wanted

if TYPE_CHECKING:  # a worker process starts sooner without pydantic
    from flatgrpo.config import RewardConfig

ALWAYS_GIVEN = ("rendered_prompt", "completion_ids", "completion_answers", "group_ids")
TRL_ARGUMENTS = ("prompts", "completions", "trainer_state", "log_extra", "log_metric")
VERL_ARGUMENTS = ("solution_str", "data_source", "extra_info")
INSTANCE_ARGUMENTS = ("environments", "environment")  # in verl's shape, both name the sample's own
OF_FORM = ("regex_format", "length")  # the built-in rewards that say nothing of whether a task is solved
GRADERS = ("exact_match", "math_match", "reasoning_gym")  # those that say whether an answer is right
AGENTS_OWN = "agent"  # the `spec` of what an agent returns as its reward
CHOICES = f'one of {", ".join(BUILT_IN)}, or "file.py:function"'
LONGEST_NAME, LONGEST_TEXT = 100, 10_000  # characters of what a function logs
LARGEST_NUMBER = 1e38  # TensorBoard stores float32
Columns = dict[str, list[Any]]
Turns = Sequence[Sequence[int]]  # for each sample, the number of tokens in each of the model's turns


@dataclass
class Score:
    """What one function made of one sample."""

    total: float | None  # None where the function does not apply
    by_token: list[float]  # over `completion_ids`, if the function gave a list; else empty
    logged: dict[str, float | str]  # by column
    error: str = ""  # why there is no total, if the function failed


@dataclass
class BadResult(UserError):
    """A result in the wrong shape, which no retry mends."""

    what: str  # completes "The function ..."
    sample: int | None = None  # the index of the one to blame


@dataclass
class Reward:
    name: str  # its scores are stored as reward_<name>
    function: Callable[..., Any]
    weight: float = 1.0
    kwargs: dict[str, Any] = field(default_factory=dict)
    spec: str = ""  # rewards.name, by which a worker process loads the function
    per_group: bool = False
    is_environments: bool = False  # whether it is an environment's `get_reward`

    def __post_init__(self) -> None:
        self.parameters = inspect.signature(self.function).parameters
        self.per_sample = "solution_str" in self.parameters
        if self.per_sample and self.per_group:
            raise UserError(f"{self.name} takes solution_str, so it scores one sample at a time. Remove per_group.")
        self.pool = workers.ProcessPool(partial(_load_in_worker, self.name, self.spec, self.kwargs))
        self.instance_arguments = list(wanted(self.function, {"environments": None}))
        if self.per_sample:
            self.instance_arguments = [name for name in INSTANCE_ARGUMENTS if name in self.parameters]
        given = [*ALWAYS_GIVEN, *self.kwargs, *(VERL_ARGUMENTS if self.per_sample else TRL_ARGUMENTS)]
        self.needs = [name for name in required(self.function) if name not in given]  # of the dataset or an environment
        self.reads = [name for name in self.parameters if name not in given]  # those, and what it can do without

    def lacks(self, row: dict[str, Any]) -> str:
        """The name of a column that it needs and that has no value in this row, or ""."""
        for name in self.needs:
            value = row.get("answer", row.get(name)) if name == "ground_truth" else row.get(name)
            if self.function in (exact_match, math_match):
                value = gold_text(value)
                value = math_answers.find_gold(value) if self.function is math_match else value
            if name in ("answer", "ground_truth") and isinstance(value, str) and not value.strip():
                return name
            if name not in self.instance_arguments and is_missing(value):
                return name
        return ""

    def has_reference(self, row: dict[str, Any]) -> bool:
        """Whether the row has a value in a column that it reads. A reward for length or format reads none."""
        names = [*self.reads, "answer"] if "ground_truth" in self.reads else self.reads
        is_unreadable = self.spec in BUILT_IN and self.lacks(row)
        return not is_unreadable and any(not is_missing(row.get(name)) for name in names)

    def check_columns(self, columns: list[str], source: str, has_environment: bool) -> None:
        """Refuse a dataset that lacks a column which the function requires."""
        given = list(columns)
        if self.per_sample and "answer" in columns:
            given.append("ground_truth")
        if has_environment:
            given += self.instance_arguments
        for name in self.needs:
            if name in given:
                continue
            if name in self.instance_arguments:
                raise UserError(
                    f'The reward {self.name} takes "{name}", but the run has no environment class, and {source} no '
                    'such column. Set environment.name to "file.py:Class", or remove the argument.'
                )
            way_out = "Add it, or rename the argument."
            if name == ("ground_truth" if self.per_sample else "answer"):
                way_out = "Set data.answer_column."
            elif name == "environment" and has_environment:
                way_out = 'For the instances of the environment, name the argument "environments".'
            raise UserError(
                f'{source} has no column "{name}", which the reward {self.name} needs. '
                f"Its columns beside the prompt: {', '.join(columns) or 'none'}. {way_out}"
            )

    def arguments(self, columns: Columns, environments: Sequence[Any], trainer_state: dict[str, int]) -> dict[str, Any]:
        """What the function takes of some samples: of just one, if it is in verl's shape.

        It gets copies, so that it cannot change what is stored, trained on or given to the next function. Only the
        instances of an environment are the real ones.
        """
        if self.per_sample:
            offered = self._verl_arguments({name: values[0] for name, values in columns.items()})
        else:
            offered = columns | {"trainer_state": SimpleNamespace(**trainer_state)}
        arguments = {}
        for name, value in wanted(self.function, offered).items():
            copier = copy.copy if name == "completion_ids" else copy.deepcopy  # which would visit every token
            arguments[name] = list(map(copier, value)) if isinstance(value, list) else copier(value)
        if environments:
            arguments |= dict.fromkeys(self.instance_arguments, environments[0] if self.per_sample else environments)
        return arguments

    def _verl_arguments(self, row: dict[str, Any]) -> dict[str, Any]:
        text = completion = row["completions"]
        num_turns = 2  # as verl's agent loops count: the prompt, each turn of the model, and each answer to one
        if not isinstance(completion, str):
            text = "\n".join(message.get("content") or "" for message in completion)
            num_turns = 1 + len(list(groupby(message.get("role") == "assistant" for message in completion)))
        truth = row.get("answer")
        if truth is None:  # also where only other sources of a mix have that column
            truth = row.get("ground_truth")
        if isinstance(row.get("reward_model"), dict):
            truth = row["reward_model"].get("ground_truth", truth)
        info = row.get("extra_info") or {}
        if isinstance(info, dict) and info.get("num_turns") is None:  # the dataset's own stays
            info = info | {"num_turns": num_turns}
        named = {name: row[name] for name in self.parameters if name in row and name not in TRL_ARGUMENTS}
        return dict(named, solution_str=text, ground_truth=truth, data_source=row.get("data_source"), extra_info=info)

    async def call(self, arguments: dict[str, Any], turns: Turns, **time_limit: Any) -> list[Score]:
        """One attempt, under the `time_limit` of `workers.call`. A generator runs to its end within that."""
        logged = Logged()
        if not self.per_sample:
            arguments |= wanted(self.function, {"log_extra": logged.log_extra, "log_metric": logged.log_metric})
        result = await workers.call(lambda: _exhausted(self.function(**arguments | self.kwargs)), **time_limit)
        if self.per_sample and isinstance(result, dict) and "score" in result:
            for name, value in result.items():
                if name != "score":
                    logged.log_extra(name, [value])
            result = result["score"]
        try:
            values = [_numbers(value) for value in _sequence([result] if self.per_sample else result)]
        except (TypeError, ValueError):
            raise BadResult(f"returned {result!r:.80}, not a list of floats") from None
        if len(values) != len(turns):
            raise BadResult(f"returned {len(values)} values for {len(turns)} samples")
        columns = logged.columns(self.name, len(turns))
        return [_score(value, turns[i], columns[i], i) for i, value in enumerate(values)]


def load_rewards(settings: Sequence["RewardConfig"]) -> list[Reward]:
    rewards: list[Reward] = []
    for setting in settings:
        spec = setting.name
        if spec not in BUILT_IN and ":" not in spec:
            raise UserError(f'There is no built-in reward "{spec}". Set rewards.name to {CHOICES}.')
        name = spec.rpartition(":")[2]
        while any(reward.name == name for reward in rewards):
            name += f"_{len(rewards) + 1}"
        kwargs = _built_in_options(spec, setting.kwargs) if spec in BUILT_IN else setting.kwargs
        rewards.append(Reward(name, _load_function(spec), setting.weight, kwargs, spec, setting.per_group))
    return rewards


def agents_own(agent_reward: Sequence[float | None] = ()) -> Sequence[float | None]:
    return agent_reward


def is_missing(cell: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def why_unscored(rewards: Sequence[Reward], row: dict[str, Any]) -> str:
    """Why a row would be scored on length or format alone, or "".

    It may lack one reward's column if another reward can grade it.
    """
    counted = [reward for reward in rewards if reward.weight and reward.spec != AGENTS_OWN]
    for reward in rewards:
        column = reward.lacks(row)
        if counted == [reward] and reward.spec not in BUILT_IN and column in row:
            continue  # the user's only function decides what an empty cell means
        if column and reward.weight and not any(other.is_environments or other.has_reference(row) for other in counted):
            return f'has nothing usable in "{column}", which the reward {reward.name} needs'
    return ""


def choose_headline(rewards: Sequence[Reward], rows: Sequence[dict[str, Any]]) -> tuple[str, str]:
    """The field of an evaluation's result that measures the task, and the column that `accuracy` is taken from.

    Both follow from the settings and the held-out `rows`, never from a score, so they hold for a whole run.
    """
    counted = [reward for reward in rewards if reward.weight] or list(rewards)
    if any(reward.spec not in (*OF_FORM, AGENTS_OWN) for reward in counted):  # the agent may return text for that one
        counted = [reward for reward in counted if reward.spec != AGENTS_OWN]
    of_task = [reward for reward in counted if reward.spec not in OF_FORM] or counted
    for reward in of_task:
        is_grader = reward.spec in GRADERS and not reward.kwargs.get("partial")
        if is_grader and reward.weight >= 0 and all(map(reward.has_reference, rows)):
            return "accuracy", f"reward_{reward.name}"
    main = max(of_task, key=lambda reward: (reward.is_environments, all(map(reward.has_reference, rows))))
    column, is_the_task = f"reward_{main.name}", main.is_environments or len(of_task) == 1
    if not main.weight or (is_the_task and main.weight > 0 and len(counted) > 1):
        return column, column
    return "reward", column


def _load_function(spec: str) -> Callable[..., Any]:
    return BUILT_IN.get(spec) or load_function(spec, "rewards.name")


def _load_in_worker(name: str, spec: str, kwargs: dict[str, Any]) -> Callable[[Any], list[Score]]:
    remember({"kwargs": kwargs})
    reward = Reward(name, _load_function(spec), kwargs=kwargs)
    return lambda arguments_and_turns: workers.run(reward.call(*arguments_and_turns))


def _built_in_options(name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of them, defaults too, so that a column called `label` or `target` cannot set one."""
    signature = inspect.getfullargspec(BUILT_IN[name])
    options: dict[str, Any] = dict.fromkeys(signature.kwonlyargs) | (signature.kwonlydefaults or {}) | kwargs
    for key, value in options.items():
        if key not in signature.kwonlyargs:
            raise UserError(f'{name} has no option "{key}". Fix rewards.kwargs.')
        if type(value) is not signature.annotations[key]:
            raise UserError(f"{name} needs {key} in rewards.kwargs, as {signature.annotations[key].__name__}.")
    try:
        re.compile(options.get("pattern", ""))
    except re.error as error:
        raise UserError(f"The pattern in rewards.kwargs is no regular expression ({error}). Fix it.") from None
    return options


def _exhausted(result: Any) -> Any:
    """A function's result with any generator run to its end; if the function is async, a coroutine that gives that."""

    async def awaited() -> Any:
        return [item async for item in result] if isinstance(result, AsyncIterator) else _exhausted(await result)

    if inspect.isawaitable(result) or isinstance(result, AsyncIterator):
        return awaited()
    return list(result) if isinstance(result, Iterator) else result


def _sequence(result: Any) -> Any:
    if isinstance(result, dict | set | str | bytes):  # `float` may well take what they iterate over
        raise TypeError
    return result


def _numbers(value: Any) -> float | list[float]:
    """One sample's score or scores. NaN stands for None."""
    try:
        return math.nan if value is None else float(value)
    except (TypeError, ValueError, RuntimeError):  # a list, an array or a tensor
        return [math.nan if item is None else float(item) for item in _sequence(value)]


def _score(value: float | list[float], turns: Sequence[int], logged: dict[str, float | str], index: int) -> Score:
    values = value if isinstance(value, list) else [value]
    if any(map(math.isinf, values)):
        raise BadResult(f"gave {max(values, key=math.isinf)}, not a finite number or None", index)
    if isinstance(value, list) and len(values) not in (len(turns), sum(turns)):
        raise BadResult(
            f"gave a list of {len(values)} scores. Give one score, one for each of the model's turns ({len(turns)}), "
            f"or one for each of completion_ids ({sum(turns)}).",
            index,
        )
    if all(map(math.isnan, values)):
        return Score(None, [], logged)
    if not isinstance(value, list):
        return Score(value, [], logged)
    by_token = values = [0.0 if math.isnan(score) else score for score in values]
    if len(values) != sum(turns):  # each turn's score lies on its last token
        by_token = []
        for score, length in zip(values, turns, strict=True):
            by_token += [0.0] * (length - 1) + [score]
    return Score(sum(values), by_token, logged)


class Logged:
    """What one attempt reports beside its scores: TRL's `log_metric` and `log_extra`, and a verl result's other keys.

    A value becomes a float or text at once, so that any pipe, parquet file or JSON can carry it. Its column is named
    <kind>/<reward>/<name>, so it has one type, and can replace neither one of ours nor another function's.
    """

    def __init__(self) -> None:
        self.metrics: dict[str, list[Any]] = defaultdict(list)  # of the whole call
        self.extras: dict[str, list[Any]] = defaultdict(list)  # one for each sample

    def log_metric(self, name: str, value: Any) -> None:
        self.metrics[_storable_name(name)].append(_storable(value))

    def log_extra(self, column: str, values: Any) -> None:
        """As in TRL, a further call goes on with the next samples."""
        try:
            values = list(_sequence(values))
        except TypeError:
            values = [values]
        self.extras[_storable_name(column)] += map(_storable, values)

    def columns(self, reward: str, count: int) -> list[dict[str, float | str]]:
        """For each sample. Each has the call's metrics, so that a step's mean weighs calls by their size."""
        shared: dict[str, float | str] = {}
        for name, values in self.metrics.items():
            if numbers := [value for value in values if isinstance(value, float)]:
                shared[f"metric/{reward}/{name}"] = fmean(numbers)
            shared |= {f"text/{reward}/{name}": value for value in values if isinstance(value, str)}  # the last stays
        samples = [dict(shared) for _ in range(count)]
        for name, values in self.extras.items():
            if len(values) != count:
                log(
                    f'warning: {reward} gave log_extra {len(values)} values of "{name}" for {count} samples. '
                    "None is kept."
                )
                continue
            for sample, value in zip(samples, values, strict=True):
                if value is not None:
                    sample[f"{'text' if isinstance(value, str) else 'extra'}/{reward}/{name}"] = value
        return samples


def _storable_name(name: Any) -> str:
    return printable(str(name)).replace("\n", " ")[:LONGEST_NAME]


def _storable(value: Any) -> float | str | None:
    """A number that a float holds, None for None and NaN, and text for all else. No value makes it fail."""
    if value is None:
        return None
    with suppress(Exception):
        value = value.tolist()  # numpy's and torch's
    with suppress(Exception):
        if math.isnan(value):  # it refuses text, which `float` would read
            return None
        if abs(value) <= (2**53 if isinstance(value, int) else LARGEST_NUMBER):
            return float(value)
    text = f"<{type(value).__name__}>"
    with suppress(Exception):
        text = str(value)
        if isinstance(value, dict | list | tuple):
            text = json.dumps(value, ensure_ascii=False, default=str)
    text = hide_known(text)
    if len(text) > LONGEST_TEXT:
        text = text[: LONGEST_TEXT - 1] + "…"
    return text.encode(errors="backslashreplace").decode()  # half a surrogate pair has no UTF-8
