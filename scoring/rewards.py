"""Load reward functions, call them, and combine their scores. The built-in ones are in graders.py.

A function in TRL's shape takes keyword arguments `prompts`, `completions`, `completion_ids` and every other dataset
column, each a list with one entry a sample. For chat data, prompts and completions are lists of messages. It returns
a float for each sample, or None where it does not apply. It is called on this thread, so its signals work.

A function in verl's shape has an argument `solution_str` and scores one sample. Either may be async.
"""

import asyncio
import copy
import inspect
import math
import os
import re
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from types import SimpleNamespace
from typing import Any

from config import RewardConfig
from scoring import deadline, forked
from scoring.graders import exact_match, last_text, length, math_match, regex_format, reward_model
from support.userfiles import load_function, wanted
from support.utils import UserError

BUILT_IN: dict[str, Any] = {f.__name__: f for f in (exact_match, math_match, regex_format, length, reward_model)}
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
        return partial(_score_one, self)


def load(settings: Sequence[RewardConfig]) -> list[Reward]:
    choices = f'one of {", ".join(BUILT_IN)}, or "file.py:function"'
    if not settings:
        raise UserError(f"The config has no reward. Add a [[rewards]] table whose name is {choices}.")
    rewards: list[Reward] = []
    for setting in settings:
        if setting.name not in BUILT_IN and ":" not in setting.name:
            raise UserError(f'There is no built-in reward "{setting.name}". Set rewards.name to {choices}.')
        function = BUILT_IN.get(setting.name) or load_function(setting.name, "rewards.name")
        name = setting.name.rpartition(":")[2]
        while any(reward.name == name for reward in rewards):
            name += f"_{len(rewards) + 1}"
        kwargs = _options(setting) if setting.name in BUILT_IN else setting.kwargs
        rewards.append(Reward(name, function, setting.weight, kwargs))
    return rewards


def _options(setting: RewardConfig) -> dict[str, Any]:
    """All of a built-in's options, so that a column called `label` or `target` cannot set one."""
    parameters = inspect.signature(BUILT_IN[setting.name]).parameters.values()
    known = {parameter.name: parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    options = {name: parameter.default for name, parameter in known.items()} | setting.kwargs
    for name, value in options.items():
        if name not in known:
            raise UserError(f'{setting.name} has no option "{name}". Fix rewards.kwargs.')
        if type(value) is not known[name].annotation:
            raise UserError(f"{setting.name} needs {name} in rewards.kwargs, as {known[name].annotation.__name__}.")
    try:
        re.compile(options.get("pattern", ""))
    except re.error as error:
        raise UserError(f"The pattern in rewards.kwargs is no regular expression ({error}). Fix it.") from None
    return options


def check_columns(rewards: list[Reward], columns: Sequence[str], source: str) -> None:
    """Refuse a dataset that lacks a column which a reward function requires."""
    for reward in rewards:
        given = [*columns, "rendered_prompt", *reward.kwargs, *(VERL_ARGUMENTS if reward.per_sample else TRL_ARGUMENTS)]
        given += ["ground_truth"] if reward.per_sample and "answer" in columns else []
        for name, parameter in inspect.signature(reward.function).parameters.items():
            variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if parameter.default is parameter.empty and not variadic and name not in given:
                is_answer = name == ("ground_truth" if reward.per_sample else "answer")
                raise UserError(
                    f'{source} has no column "{name}", which the reward {reward.name} needs. '
                    f"Its columns beside the prompt: {', '.join(columns) or 'none'}. "
                    + ("Set data.answer_column." if is_answer else "Add it, or rename the argument.")
                )


def score(
    rewards: list[Reward], arguments: Columns, timeout: float = 600.0, concurrency: int = 16, **state: int
) -> list[dict[str, float | None]]:
    """For each sample, `reward_<name>` of each function and their weighted sum `reward`: None if none applies.

    `state` becomes the attributes of TRL's `trainer_state`.
    """
    if not arguments["completions"]:
        return []
    per_batch = [reward for reward in rewards if not reward.per_sample]
    found = _score_batch(per_batch, arguments, timeout, state)
    found |= {r.name: _score_each(r, arguments, timeout, concurrency) for r in rewards if r.per_sample}
    scores: list[dict[str, float | None]] = [{"reward": None} for _ in arguments["completions"]]
    for reward in rewards:
        for sample, value in zip(scores, _checked(reward, found[reward.name], arguments), strict=True):
            sample[f"reward_{reward.name}"] = value
            if value is not None:
                sample["reward"] = (sample["reward"] or 0.0) + reward.weight * value
    return scores


def _score_batch(rewards: list[Reward], arguments: Columns, timeout: float, state: dict[str, int]) -> dict[str, Any]:
    """Synchronous functions run one after the other. Async ones all start together, and are then waited for in turn."""

    def call(reward: Reward, rows: slice = slice(None)) -> Any:
        extras = {"trainer_state": SimpleNamespace(**state), "log_extra": _discard, "log_metric": _discard}
        return _call(reward, {name: values[rows] for name, values in arguments.items()} | extras)

    def guarded(reward: Reward, work: Callable[[], Any]) -> Any:
        late = f"did not return in {timeout:g} s"
        try:
            with deadline.limit(timeout, _report(reward, late, arguments, None)):
                try:
                    return work()
                except UserError:
                    raise
                except (Exception, SystemExit) as error:
                    culprit = _culprit(lambda rows: _finish(call(reward, rows)), len(arguments["completions"]), error)
                    what = f"raised {type(error).__name__}: {error}"
                    raise RuntimeError(_report(reward, what, arguments, culprit)) from error
        except deadline.Overdue as error:
            # An async function that blocks holds up the others too, and it is the one that gets interrupted.
            ended = {name: task.exception() for name, task in tasks.items() if task.done()}
            blocked = next((r for r in rewards if isinstance(ended.get(r.name), deadline.Overdue)), reward)
            held = _held(ended.get(blocked.name) or error, arguments)
            raise UserError(_report(blocked, late, arguments, held)) from None

    tasks: dict[str, asyncio.Task[Any]] = {}
    results = {reward.name: guarded(reward, partial(call, reward)) for reward in rewards}
    tasks = {name: _loop(os.getpid()).create_task(x) for name, x in results.items() if inspect.iscoroutine(x)}
    try:
        return results | {r.name: guarded(r, partial(_finish, tasks[r.name])) for r in rewards if r.name in tasks}
    finally:
        for task in tasks.values():
            task.cancel()


def _score_each(reward: Reward, arguments: Columns, timeout: float, concurrency: int) -> list[Any]:
    """In helper processes, or with a concurrency of 1 in this one, which a function that uses CUDA needs."""
    samples, named = [], inspect.signature(reward.function).parameters.keys()
    for index, completion in enumerate(arguments["completions"]):
        row = {name: values[index] for name, values in arguments.items() if name not in TRL_ARGUMENTS}
        text = completion if isinstance(completion, str) else "\n".join(m.get("content") or "" for m in completion)
        rule = row["reward_model"] if isinstance(row.get("reward_model"), dict) else {}
        truth = rule.get("ground_truth", row.get("answer", row.get("ground_truth")))
        verl = {"solution_str": text, "ground_truth": truth, "data_source": row.get("data_source")}
        samples.append({name: row[name] for name in named & row.keys()} | verl)
        samples[-1]["extra_info"] = row.get("extra_info") or {}
    if concurrency > 1:
        results = forked.call_each(reward.in_helper, samples, timeout, concurrency)
    else:
        results = []
        for index, sample in enumerate(samples):
            late = _report(reward, f"did not return in {timeout:g} s", arguments, index)
            try:
                with deadline.limit(timeout, late):
                    results.append(_score_one(reward, sample))
            except deadline.Overdue:
                raise UserError(late) from None
            except (Exception, SystemExit) as error:
                what = f"raised {type(error).__name__}: {error}"
                raise RuntimeError(_report(reward, what, arguments, index)) from error
    for index, result in enumerate(results):
        if isinstance(result, forked.Failure):
            raise UserError(result.trace + _report(reward, result.what, arguments, index))
    return results


def _score_one(reward: Reward, sample: dict[str, Any]) -> float | None:
    result = _finish(_call(reward, sample))
    value = result["score"] if isinstance(result, dict) else result
    return None if value is None else float(value)


def _call(reward: Reward, arguments: dict[str, Any]) -> Any:
    """With copies of what it takes, so that it cannot change what is stored, trained on or given to the next."""
    passed = {}
    for name, value in wanted(reward.function, arguments).items():
        copier = copy.copy if name == "completion_ids" else copy.deepcopy  # which would visit every token
        passed[name] = list(map(copier, value)) if isinstance(value, list) else copier(value)
    return reward.function(**passed | reward.kwargs)


@cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for the life of a process, because async clients bind themselves to the first that they meet."""
    return asyncio.new_event_loop()


def _finish(result: Any) -> Any:
    return _loop(os.getpid()).run_until_complete(result) if inspect.isawaitable(result) else result


def _discard(name: str, value: Any) -> None:
    """TRL's `log_metric` and `log_extra`. A function of weight 0 is the way to log a number here."""


def _checked(reward: Reward, result: Any, arguments: Columns) -> Scores:
    count = len(arguments["completions"])
    try:
        if isinstance(result, dict | set | str):  # `float` may well take what they iterate over
            raise TypeError
        values = [None if value is None else float(value) for value in result]
    except (TypeError, ValueError):
        raise UserError(_report(reward, f"returned {result!r:.80}, not a list of floats", arguments, None)) from None
    if len(values) != count:
        raise UserError(_report(reward, f"returned {len(values)} values for {count} samples", arguments, None))
    for index, value in enumerate(values):
        if value is not None and math.isinf(value):
            raise UserError(_report(reward, f"gave {value}, not a finite number or None", arguments, index))
    return [None if value is None or math.isnan(value) else value for value in values]


def _culprit(call: Callable[[slice], Any], count: int, error: BaseException) -> int | None:
    """The first sample that gives the same error alone."""
    for index in range(count):
        try:
            call(slice(index, index + 1))
        except deadline.Overdue:
            break
        except (Exception, SystemExit) as again:
            if repr(again) == repr(error):
                return index
    return None


def _held(error: BaseException, arguments: Columns) -> int | None:
    """The sample whose text the interrupted function had in a variable. Copies share their strings."""
    places = {id(last_text(completion)): index for index, completion in enumerate(arguments["completions"])}
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        for value in frame.f_locals.values():
            if id(value) in places and len(value) > 1:  # shorter ones are shared with everyone
                return places[id(value)]
    return None


def _report(reward: Reward, what: str, arguments: Columns, index: int | None) -> str:
    completion = last_text(arguments["completions"][index or 0])
    sample = f"the completion {completion!r:.200}"
    if "prompts" in arguments:
        prompt = arguments["prompts"][index or 0]
        sample += f" of the prompt {prompt if isinstance(prompt, str) else prompt[-1].get('content')!r:.200}"
    way_out = ". Fix it, or raise infer.reward_timeout." if what.startswith("did not return") else ""
    batch = "a batch that starts with " if index is None else ""
    return f"On {batch}{sample}, the reward {reward.name} {what}{way_out}"
