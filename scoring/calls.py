"""One attempt at calling a reward function: its arguments, its time limit, and what came of it.

A function in TRL's shape takes keyword arguments `prompts`, `completions`, `completion_ids` and every other dataset
column, each a list with one entry a sample. For chat data, prompts and completions are lists of messages. It returns
a float for each sample, or None where it does not apply. It is called on this thread, so its signals work.

A function in verl's shape has an argument `solution_str` and scores one sample. Either may be async.
"""

import copy
import inspect
import math
import traceback
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

from scoring import deadline, forked
from scoring.graders import last_text
from support.errands import awaited, contained
from support.userfiles import wanted
from support.utils import UserError

TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
VERL_ARGUMENTS = ("solution_str", "data_source", "extra_info")
Columns = dict[str, list[Any]]
Scores = list[float | None]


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


@dataclass(frozen=True)
class Call:
    """A function on some samples of a batch: just one, if it is in verl's shape."""

    reward: Reward
    batch: Columns
    rows: range
    state: dict[str, int]  # the attributes of TRL's `trainer_state`
    timeout: float

    def arguments(self) -> dict[str, Any]:
        if not self.reward.per_sample:
            extras = {"trainer_state": SimpleNamespace(**self.state), "log_extra": _discard, "log_metric": _discard}
            return {name: values[self.rows.start : self.rows.stop] for name, values in self.batch.items()} | extras
        completion = self.batch["completions"][index := self.rows[0]]
        row = {name: values[index] for name, values in self.batch.items() if name not in TRL_ARGUMENTS}
        text = completion if isinstance(completion, str) else "\n".join(m.get("content") or "" for m in completion)
        rule = row["reward_model"] if isinstance(row.get("reward_model"), dict) else {}
        truth = rule.get("ground_truth", row.get("answer", row.get("ground_truth")))
        verl = {"solution_str": text, "ground_truth": truth, "data_source": row.get("data_source")}
        named = {name: row[name] for name in inspect.signature(self.reward.function).parameters if name in row}
        return named | verl | {"extra_info": row.get("extra_info") or {}}

    @property
    def late(self) -> str:
        return f"did not return in {self.timeout:g} s"


def start(call: Call) -> Any:
    """What the function gives, with generators run to their end. If it is async, that is still to be awaited."""
    return _call(call.reward, call.arguments())


def finish(call: Call) -> Any:
    return _call_and_wait(call.reward, call.arguments())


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


def checked(call: Call, result: Any) -> Scores:
    """A result in the wrong shape is a fault of the function, which no second attempt mends."""
    try:
        if isinstance(result, dict | set | str):  # `float` may well take what they iterate over
            raise TypeError
        values = [None if x is None else float(x) for x in ([result] if call.reward.per_sample else result)]
    except (TypeError, ValueError):
        raise UserError(report(call, f"returned {result!r:.80}, not a list of floats")) from None
    if len(values) != len(call.rows):
        raise UserError(report(call, f"returned {len(values)} values for {len(call.rows)} samples"))
    for row, value in zip(call.rows, values, strict=True):
        if value is not None and math.isinf(value):
            raise UserError(report(call, f"gave {value}, not a finite number or None", row))
    return [None if value is None or math.isnan(value) else value for value in values]


def report(call: Call, what: str, row: int | None = None) -> str:
    index = call.rows[0] if row is None else row
    sample = f"the completion {last_text(call.batch['completions'][index])!r:.200}"
    if "prompts" in call.batch:
        prompt = call.batch["prompts"][index]
        sample += f" of the prompt {prompt if isinstance(prompt, str) else prompt[-1].get('content')!r:.200}"
    way_out = ". Fix it, or raise infer.reward_timeout." if what == call.late else ""
    batch = "a batch that starts with " if row is None and len(call.rows) > 1 else ""
    return f"On {batch}{sample}, the reward {call.reward.name} {what}{way_out}"


def _call(reward: Reward, arguments: dict[str, Any]) -> Any:
    """With copies of what it takes, so that it cannot change what is stored, trained on or given to the next."""
    passed = {}
    for name, value in wanted(reward.function, arguments).items():
        copier = copy.copy if name == "completion_ids" else copy.deepcopy  # which would visit every token
        passed[name] = list(map(copier, value)) if isinstance(value, list) else copier(value)
    result = reward.function(**passed | reward.kwargs)
    return _when_done(result) if inspect.isawaitable(result) or isinstance(result, AsyncIterator) else _whole(result)


async def _when_done(result: Any) -> Any:
    return await contained(_listed(result)) if isinstance(result, AsyncIterator) else _whole(await contained(result))


async def _listed(items: AsyncIterator[Any]) -> list[Any]:
    return [item async for item in items]


def _whole(result: Any) -> Any:
    return list(result) if isinstance(result, Iterator) else result


def _call_and_wait(reward: Reward, arguments: dict[str, Any]) -> Any:
    result = awaited(_call(reward, arguments))
    if not reward.per_sample:
        return result
    value = result.get("score", result) if isinstance(result, dict) else result
    try:
        return None if value is None else float(value)
    except (TypeError, ValueError):
        return f"{result!r:.80}."  # no number, so `checked` refuses it


def _discard(name: str, value: Any) -> None:
    """TRL's `log_metric` and `log_extra`. A function of weight 0 is the way to log a number here."""


def _held(error: BaseException, call: Call) -> int | None:
    """The sample whose text the interrupted function had in a variable. Copies share their strings."""
    places = {id(last_text(call.batch["completions"][row])): row for row in call.rows}
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        for value in frame.f_locals.values():
            if id(value) in places and len(value) > 1:  # shorter ones are shared with everyone
                return places[id(value)]
    return None
