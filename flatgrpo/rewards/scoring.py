"""Load reward functions and combine their scores. The built-in ones are in graders.py.

calls.py describes the two shapes that a function may have, and retries.py what happens when one fails.
"""

import inspect
import re
from collections.abc import Sequence
from typing import Any

from flatgrpo.config import RewardConfig
from flatgrpo.errors import UserError, log, printable
from flatgrpo.rewards import retries
from flatgrpo.rewards.calls import INSTANCE_ARGUMENTS, TRL_ARGUMENTS, VERL_ARGUMENTS, Call, Columns, Reward, Score
from flatgrpo.rewards.graders import exact_match, length, math_match, reasoning_gym, regex_format, reward_model
from flatgrpo.rewards.retries import OnError
from flatgrpo.user_code import load_function, required

BUILT_IN: dict[str, Any] = {
    f.__name__: f for f in (exact_match, math_match, regex_format, length, reward_model, reasoning_gym)
}
STOP_AT_ONCE = OnError()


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
    """Refuse a dataset that lacks a column which a reward function requires. "environments" counts as one."""
    for reward in rewards:
        given = [*columns, "rendered_prompt", *reward.kwargs, *(VERL_ARGUMENTS if reward.per_sample else TRL_ARGUMENTS)]
        if reward.per_sample:
            given += ["completion_ids"] + ["ground_truth"] * ("answer" in columns)
            given += INSTANCE_ARGUMENTS if "environments" in columns else ()
        for name in required(reward.function):
            if name not in given:
                raise UserError(_missing(name, reward, columns, source))


def _missing(name: str, reward: Reward, columns: Sequence[str], source: str) -> str:
    if name == "environments" or (name == "environment" and reward.per_sample):
        return (
            f'The reward {reward.name} takes "{name}", but the run has no environment class, and {source} no such '
            'column. Set environment.name to "file.py:Class", or remove the argument.'
        )
    way_out = "Add it, or rename the argument."
    if name == ("ground_truth" if reward.per_sample else "answer"):
        way_out = "Set data.answer_column."
    elif name == "environment" and "environments" in columns:
        way_out = 'For the instances of the environment, name the argument "environments".'
    listed = ", ".join(column for column in columns if column != "environments") or "none"
    return (
        f'{source} has no column "{name}", which the reward {reward.name} needs. '
        f"Its columns beside the prompt: {listed}. {way_out}"
    )


def score(
    rewards: list[Reward],
    arguments: Columns,
    timeout: float = 600.0,
    concurrency: int = 16,
    on_error: OnError = STOP_AT_ONCE,
    turns: Sequence[Sequence[int]] | None = None,
    **state: int,
) -> list[dict[str, Any]]:
    """For each sample, `reward_<name>` of each function and their weighted sum `reward`: None if none applies.

    A sample also has their figures, `scores_by_token` if one gave it a list, and `scoring_error` if one failed.
    `turns` has the tokens in each turn of each sample; by default it is one turn. `state` is TRL's `trainer_state`.
    """
    if not (count := len(arguments["completions"])):
        return []
    turns = turns or [[len(ids)] for ids in arguments.get("completion_ids", [])] or [[1]] * count
    batches = [Call(reward, arguments, range(count), state, timeout, turns) for reward in rewards]
    found = retries.score_batches([c for c in batches if not c.reward.per_sample], concurrency, on_error)
    found |= {c.reward.name: retries.score_samples(c, concurrency, on_error) for c in batches if c.reward.per_sample}
    for outcomes in found.values():
        if causes := [outcome for outcome in outcomes if isinstance(outcome, str)]:
            log(f"warning: {len(causes)} of {count} samples could not be scored. {causes[0]:.1000}")
    return [_combined(rewards, [found[reward.name][row] for reward in rewards]) for row in range(count)]


def _combined(rewards: list[Reward], outcomes: retries.Outcomes) -> dict[str, Any]:
    """A function of weight 0 is only watched: it makes no sample valid, and none invalid."""
    pairs = list(zip(rewards, outcomes, strict=True))
    counted = [(r.weight, x) for r, x in pairs if r.weight and isinstance(x, Score) and x.total is not None]
    if any(r.weight and isinstance(x, str) for r, x in pairs):  # a sum with a part missing would be another reward
        counted = []
    total = 0.0 if rewards and not any(reward.weight for reward in rewards) else None
    for weight, x in counted:
        total = (total or 0.0) + weight * (x.total or 0.0)
    scores: dict[str, Any] = {"reward": total}
    scores |= {f"reward_{r.name}": None if isinstance(x, str) else x.total for r, x in pairs}
    if by_token := _by_token(counted):
        scores["scores_by_token"] = by_token
    scores |= {name: value for x in outcomes if isinstance(x, Score) for name, value in x.figures.items()}
    causes = [printable(x[:1000]) for x in outcomes if isinstance(x, str)]
    return scores | {"scoring_error": "\n".join(causes)} if causes else scores


def _by_token(counted: list[tuple[float, Score]]) -> list[float]:
    """The weighted sum at each token, or [] if no function gave a list. A single score lies on the last token."""
    sums = [0.0] * max((len(x.by_token or ()) for _, x in counted), default=0)
    for weight, x in counted if sums else ():
        values = x.by_token or [x.total or 0.0]
        for place, value in enumerate(values, len(sums) - len(values)):
            sums[place] += weight * value
    return sums
