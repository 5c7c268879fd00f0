"""A step's prompts: in shuffled epochs, or by the weights that `data.curriculum` gives to each prompt's record.

Step N goes by the steps before N - infer.max_staleness. The trainer has finished those before N may be sampled, so no
sampler waits for another, and each works out the same plan for the whole step.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flatgrpo.config import Config
from flatgrpo.errors import UserError, brief
from flatgrpo.prompts import mixing, records, sources as prompts, tables
from flatgrpo.prompts.mixing import Pick
from flatgrpo.prompts.records import Records
from flatgrpo.prompts.sources import Prompts
from flatgrpo.runs import outcomes
from flatgrpo.runs.outcomes import Outcome
from flatgrpo.runs.versions import Version
from flatgrpo.task import Task
from flatgrpo.user_code import load_function, wanted


@dataclass
class Course:
    """What a sampler keeps from step to step. All of it can be read again from the run folder."""

    config: Config
    sources: list[Prompts]
    weigh: Callable[..., Any] | None = None  # None is no curriculum
    digests: dict[str, str] = field(default_factory=dict)  # these three by source
    known: dict[str, Records] = field(default_factory=dict)
    usable: dict[str, dict[int, bool]] = field(default_factory=dict)  # rows tried, where some are skipped
    steps_read: int = 0
    weights_id: str = "base"  # the newest when they were read


@dataclass
class Plan:
    picks: list[Pick]  # by slot
    digests: dict[str, str]
    metadata: dict[str, list[Outcome]]  # for this sampler's part of the step


def sources(task: Task) -> list[Prompts]:
    return [*task.mix.values()] or [task.train]


def load(task: Task, config: Config) -> Course:
    """With no records yet. What is wrong with the user's function shows here, if it does at step 0."""
    course, spec = Course(config, sources(task)), config.data.curriculum
    if spec == "learnable" and (not (config.rewards or config.environment.name) or config.infer.group_size < 2):
        raise UserError(
            'data.curriculum = "learnable" compares the rewards of a group, so it needs a reward and an '
            "infer.group_size above 1. Remove it."
        )
    if spec:
        course.weigh = records.learnable if spec == "learnable" else load_function(spec, "data.curriculum")
        course.digests = {source.label: tables.digest(source.dataset)[:16] for source in course.sources}
        _forget(course)
        for known in course.known.values():
            _weights(course, known, 0)
    return course


def plan(course: Course, step: int, version: Version | None = None) -> Plan:
    """`version` is the newest of the run. Without one, the run folder is not read."""
    if not course.weigh:
        return Plan(mixing.picks(course.sources, course.config, step), {}, {})
    if version:
        _catch_up(course, max(0, step - course.config.infer.max_staleness), version)
    picks = mixing.picks(course.sources, course.config, step, partial(_choose, course, step))
    return Plan(picks, course.digests, {outcomes.KEY: []})


def note(plan: Plan, slot: int, rewards: list[float]) -> None:
    """How an attempt at a group went."""
    if plan.metadata:
        name, row = plan.picks[slot].source.label, plan.picks[slot].row
        outcome = Outcome(
            slot=slot, source=name, digest=plan.digests[name], prompt_id=row, rewards=[*map(float, rewards)]
        )
        plan.metadata[outcomes.KEY].append(outcome)


def _forget(course: Course) -> None:
    shares = zip(course.sources, mixing.shares(course.sources, course.config), strict=True)
    per_step, course.steps_read = course.config.infer.prompts_per_step, 0
    course.known = {source.label: records.blank(source, float(share * per_step)) for source, share in shares if share}


def _catch_up(course: Course, end: int, version: Version) -> None:
    """Bring the records to those of the steps before `end`. Each is read once, unless the trainer has gone back."""
    if end < course.steps_read or not version.descends_from(course.weights_id):
        _forget(course)
    for step in range(course.steps_read, end):
        for outcome in outcomes.read(course.config.output_dir, step):
            if (name := outcome["source"]) in course.known and outcome["digest"] == course.digests[name]:
                records.add(course.known[name], outcome["prompt_id"], step, outcome["rewards"])
    course.steps_read, course.weights_id = end, version.id


def _choose(course: Course, step: int, source: Prompts, places: range) -> list[int]:
    """Rows drawn one after another in proportion to their weights. None comes twice until all have come once."""
    weights = _weights(course, course.known[source.label], step)
    rows = np.flatnonzero(weights)
    noise = mixing.generator(course.config.seed, mixing.CHOICE_STREAM, step, source.label).gumbel(size=len(weights))
    ranks = -(np.log(weights[rows]) + noise[rows])  # the Gumbel top-k trick
    found: list[int] = []
    tried = 0
    while len(found) < len(places) and tried < len(rows):
        tried = min(len(rows), 2 * tried or len(places))
        best = np.argpartition(ranks, tried - 1)[:tried]
        found = _usable(course, source, rows[best[np.argsort(ranks[best])]].tolist())
    if not found:
        raise UserError(
            f"At step {step}, data.curriculum gives weight only to prompts of {source.name} that are skipped as bad. "
            "Fix those, or give some weight to others."
        )
    return [found[i % len(found)] for i in range(len(places))]


def _usable(course: Course, source: Prompts, rows: Sequence[int]) -> list[int]:
    if course.config.data.bad_prompts == "refuse":
        return list(rows)
    usable = course.usable.setdefault(source.label, {})
    for row in rows:
        if row not in usable:
            usable[row] = bool(prompts.take(source, [row]))
    return [row for row in rows if usable[row]]


def _weights(course: Course, known: Records, step: int) -> NDArray[np.float64]:
    """[rows] as the function gives them, checked."""
    assert course.weigh is not None
    name, source = f"data.curriculum, {course.config.data.curriculum},", known.prompts
    arguments = wanted(course.weigh, {"step": step, "max_steps": course.config.steps})
    try:
        inspect.signature(course.weigh).bind(known, **arguments)
    except TypeError as error:
        raise UserError(
            f"{name} cannot be called ({error}). It must take the records first, and may take `step` and `max_steps`."
        ) from None
    # Copies, since the function may well work out its weights in one of them.
    arrays: dict[str, Any] = {key: x.copy() for key, x in vars(known).items() if isinstance(x, np.ndarray)}
    try:
        given = course.weigh(replace(known, **arrays), **arguments)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise RuntimeError(f"{name} raised {brief(error)} on {source.name} at step {step}") from error
    try:
        weights = np.asarray(given, float)
    except (TypeError, ValueError):
        weights = np.empty(())
    if weights.shape != (len(known),):
        what = f"weights of shape {weights.shape}" if weights.ndim else f"{given!r:.80}"
        raise UserError(
            f"{name} returned {what}. Return one number for each of the {len(known):,} rows of {source.name}."
        )
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise UserError(
            f"{name} gave the weight {weights[bad[0]]} to {prompts.where(source, int(bad[0]))} at step {step}. "
            "Return finite numbers of 0 or more. A prompt that has had no reward yet has NaN in `records.reward`."
        )
    if not weights.any():
        raise UserError(f"{name} gave every row of {source.name} the weight 0 at step {step}. Give some more.")
    return weights
