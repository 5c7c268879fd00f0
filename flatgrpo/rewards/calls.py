"""One attempt at calling a reward function: its arguments, its time limit, and what came of it.

A function in TRL's shape takes keyword arguments `prompts`, `completions`, `completion_ids` and every other dataset
column, each a list with one entry a sample. For chat data, prompts and completions are lists of messages. It returns
a float for each sample, or None where it does not apply. It is called on this thread, so its signals work.

A function in verl's shape has an argument `solution_str` and scores one sample. Either may be async.

In place of a sample's float, either may give a list: a score for each of its turns, or for each of its tokens.
"""

import copy
import inspect
import math
import traceback
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from types import SimpleNamespace
from typing import Any

from flatgrpo import deadline, forked
from flatgrpo.errors import UserError
from flatgrpo.rewards import figures
from flatgrpo.rewards.figures import Logged
from flatgrpo.rewards.graders import last_text
from flatgrpo.user_code import wanted
from flatgrpo.workers import awaited, contained

TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
VERL_ARGUMENTS = ("solution_str", "data_source", "extra_info")
INSTANCE_ARGUMENTS = ("environments", "environment")  # in verl's shape, both name the sample's own
Columns = dict[str, list[Any]]
Scores = list[float | None]


class Instances(list[Any]):
    """An environment's, as a batch's "environments". A plain list there is a dataset's column like any other."""


@dataclass
class Reward:
    name: str  # its scores are stored as reward_<name>
    function: Callable[..., Any]
    weight: float
    kwargs: dict[str, Any]

    @cached_property
    def per_sample(self) -> bool:
        return "solution_str" in inspect.signature(self.function).parameters

    @cached_property
    def in_helper(self) -> Callable[[dict[str, Any]], Any]:
        """The same object every time, so that its helper processes are used again."""
        return partial(_call_and_wait, self)


@dataclass
class Failure(forked.Failure):
    error: BaseException | None = None  # if it arose in this process
    row: int | None = None  # the sample to blame, if one is known


@dataclass
class Answer:
    """What an attempt returned, not yet checked, and what it logged on the way."""

    result: Any
    logged: Logged


@dataclass
class Score:
    """One function's, of one sample."""

    total: float | None
    by_token: list[float] | None  # over `completion_ids`, if it gave a list
    figures: dict[str, float | str]  # by column


@dataclass(frozen=True)
class Call:
    """A function on some samples of a batch: just one, if it is in verl's shape."""

    reward: Reward
    batch: Columns
    rows: range
    state: dict[str, int]  # the attributes of TRL's `trainer_state`
    timeout: float
    turns: Sequence[Sequence[int]]  # for each sample of the batch, the number of tokens in each of its turns

    @property
    def has_instances(self) -> bool:
        return isinstance(self.batch.get("environments"), Instances)

    @property
    def live(self) -> list[str]:
        """The arguments in which it gets instances of the environment. Those are never copied or sent to a helper."""
        if not self.has_instances:
            return []
        if not self.reward.per_sample:
            return list(wanted(self.reward.function, {"environments": None}))
        return [name for name in INSTANCE_ARGUMENTS if name in inspect.signature(self.reward.function).parameters]

    def arguments(self) -> dict[str, Any]:
        batch = {name: values for name, values in self.batch.items() if not isinstance(values, Instances)}
        batch |= {name: self.batch["environments"] for name in self.live}
        if not self.reward.per_sample:
            own = {name: values[self.rows.start : self.rows.stop] for name, values in batch.items()}
            return own | {"trainer_state": SimpleNamespace(**self.state)}
        completion = batch["completions"][index := self.rows[0]]
        row = {name: x[index] for name, x in batch.items() if name not in TRL_ARGUMENTS or name == "completion_ids"}
        text = completion if isinstance(completion, str) else "\n".join(m.get("content") or "" for m in completion)
        rule = row["reward_model"] if isinstance(row.get("reward_model"), dict) else {}
        answer = row.get("answer")  # None where only other sources of a mix have that column
        truth = rule.get("ground_truth", row.get("ground_truth") if answer is None else answer)
        verl = {"solution_str": text, "ground_truth": truth, "data_source": row.get("data_source")}
        named = {name: row[name] for name in inspect.signature(self.reward.function).parameters if name in row}
        info = row.get("extra_info") or {}
        if isinstance(info, dict) and info.get("num_turns") is None:  # the dataset's own stays
            info = info | {"num_turns": _num_turns(completion)}
        return named | verl | {"extra_info": info}

    @property
    def late(self) -> str:
        return f"did not return in {self.timeout:g} s"


def start(call: Call) -> Any:
    """The function's Answer, with generators run to their end. If it is async, that is still to be awaited."""
    return _call(call.reward, call.arguments(), call.live)


def finish(call: Call) -> Answer:
    return _call_and_wait(call.reward, call.arguments(), call.live)


def attempt(call: Call, work: Callable[[], Any], notes: Sequence[tuple[str, str]] = ()) -> Any:
    """The result of `work`, which is the call or a part of it, or else a Failure. For `notes`, see `deadline.limit`."""
    try:
        with deadline.limit(call.timeout, report(call, call.late), notes):
            return work()
    except (Exception, SystemExit, deadline.Overdue) as error:
        return failure(call, error)


def in_helpers(calls: list[Call], concurrency: int, keep_going: bool) -> list[Any]:
    """Attempts at calls of one function, each in a forked process. See `forked.call_each`."""
    items = [call.arguments() for call in calls]
    results = forked.call_each(calls[0].reward.in_helper, items, calls[0].timeout, concurrency, keep_going)
    return [Failure(x.what, x.trace) if isinstance(x, forked.Failure) else x for x in results]


def failure(call: Call, error: BaseException) -> Failure:
    if isinstance(error, deadline.Overdue):
        return Failure(call.late, row=_held(error, call))
    return Failure(f"raised {type(error).__name__}: {error}", error=error)


def checked(call: Call, answer: Answer) -> list[Score]:
    """A result in the wrong shape is a fault of the function, which no second attempt mends."""
    result = answer.result
    try:
        values = [_numbers(x) for x in ([result] if call.reward.per_sample else _sequence(result))]
    except (TypeError, ValueError):
        raise UserError(report(call, f"returned {result!r:.80}, not a list of floats")) from None
    if len(values) != len(call.rows):
        raise UserError(report(call, f"returned {len(values)} values for {len(call.rows)} samples"))
    logged = figures.columns(answer.logged, call.reward.name, len(values))
    return [_score(call, row, value, own) for row, value, own in zip(call.rows, values, logged, strict=True)]


def _sequence(result: Any) -> Any:
    if isinstance(result, dict | set | str | bytes):  # `float` may well take what they iterate over
        raise TypeError
    return result


def _numbers(value: Any) -> float | list[float]:
    """One sample's score or scores. NaN stands for None."""
    try:
        return math.nan if value is None else float(value)
    except (TypeError, ValueError, RuntimeError):  # a list, an array or a tensor
        return [math.nan if x is None else float(x) for x in _sequence(value)]


def _score(call: Call, row: int, value: float | list[float], logged: dict[str, float | str]) -> Score:
    turns, values = call.turns[row], value if isinstance(value, list) else [value]
    if infinite := [x for x in values if math.isinf(x)]:
        raise UserError(report(call, f"gave {infinite[0]}, not a finite number or None", row))
    if isinstance(value, list) and len(value) not in (len(turns), sum(turns)):
        way_out = f"one for each of the model's turns ({len(turns)}), or one for each of completion_ids ({sum(turns)})"
        raise UserError(report(call, f"gave a list of {len(value)} scores. Give one score, {way_out}.", row))
    if all(map(math.isnan, values)):
        return Score(None, None, logged)
    if not isinstance(value, list):
        return Score(value, None, logged)
    values = [0.0 if math.isnan(x) else x for x in values]
    if len(values) == len(turns):  # if there are as many tokens, both readings are the same
        values = [x for score, length in zip(values, turns, strict=True) for x in [*[0.0] * (length - 1), score]]
    return Score(sum(values), values, logged)


def report(call: Call, what: str, row: int | None = None) -> str:
    index = call.rows[0] if row is None else row
    sample = f"the completion {last_text(call.batch['completions'][index])!r:.200}"
    if "prompts" in call.batch:
        prompt = call.batch["prompts"][index]
        sample += f" of the prompt {prompt if isinstance(prompt, str) else prompt[-1].get('content')!r:.200}"
    way_out = ". Fix it, or raise infer.reward_timeout." if what == call.late else ""
    batch = "a batch that starts with " if row is None and len(call.rows) > 1 else ""
    return f"On {batch}{sample}, the reward {call.reward.name} {what}{way_out}"


def _num_turns(completion: str | list[dict[str, Any]]) -> int:
    """As verl's agent loops count: the prompt, each turn of the model, and each answer, of however many tools."""
    return 2 if isinstance(completion, str) else 1 + len([*groupby(m.get("role") == "assistant" for m in completion)])


def _call(reward: Reward, arguments: dict[str, Any], live: Sequence[str]) -> Any:
    """With copies of what it takes, so that it cannot change what is stored, trained on or given to the next."""
    passed, logged = wanted(reward.function, arguments), Logged()
    for name in passed.keys() - live:
        copier = copy.copy if name == "completion_ids" else copy.deepcopy  # which would visit every token
        passed[name] = list(map(copier, value)) if isinstance(value := passed[name], list) else copier(value)
    if not reward.per_sample:
        passed |= wanted(reward.function, {"log_extra": logged.log_extra, "log_metric": logged.log_metric})
    result = reward.function(**passed | reward.kwargs)
    if inspect.isawaitable(result) or isinstance(result, AsyncIterator):
        return _when_done(result, logged)
    return Answer(_whole(result), logged)


async def _when_done(result: Any, logged: Logged) -> Answer:
    return Answer(_whole(await contained(_listed(result) if isinstance(result, AsyncIterator) else result)), logged)


async def _listed(items: AsyncIterator[Any]) -> list[Any]:
    return [item async for item in items]


def _whole(result: Any) -> Any:
    return list(result) if isinstance(result, Iterator) else result


def _call_and_wait(reward: Reward, arguments: dict[str, Any], live: Sequence[str] = ()) -> Answer:
    answer = awaited(_call(reward, arguments, live))
    if not reward.per_sample:
        return answer
    value = result = answer.result
    if isinstance(result, dict) and "score" in result:
        value = result["score"]
        for name in filter(lambda name: name != "score", result):
            answer.logged.log_extra(name, [result[name]])
    try:
        return Answer(_numbers(value), answer.logged)  # which a helper can send, whatever the function returned
    except (TypeError, ValueError):
        return Answer(f"{result!r:.80}.", answer.logged)  # no number, so `checked` refuses it


def _held(error: BaseException, call: Call) -> int | None:
    """The sample whose text the interrupted function had in a variable. Copies share their strings."""
    places = {id(last_text(call.batch["completions"][row])): row for row in call.rows}
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        for value in frame.f_locals.values():
            if id(value) in places and len(value) > 1:  # shorter ones are shared with everyone
                return places[id(value)]
    return None
