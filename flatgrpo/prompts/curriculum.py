"""Which prompts each step gets. It follows from the seed and the step alone, so every sampler works out the same.

The weights of `data.mix` say how many of a step's groups each source gets. Within a source, rows come in shuffled
epochs, or by the weights that `data.curriculum` gives them from their records. Step N goes by the records of the steps
before N - infer.max_staleness. The trainer has finished those before N may be sampled, so no sampler waits for another.

A step has one slot for each attempt at each group: slot = attempt * prompts_per_step + group. All attempts at a group
draw from one source, so dynamic sampling leaves the shares of a mix as they are.
"""

import copy
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, lru_cache, partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.random import default_rng

from flatgrpo import rollouts
from flatgrpo.config import Config
from flatgrpo.errors import UserError, brief
from flatgrpo.files import listing, read_json, refresh, retried, shows, step_name, write_json
from flatgrpo.runs.run_dir import RunDir, Version
from flatgrpo.user_code import load_function, required, wanted

if TYPE_CHECKING:  # the trainer calls `keep_outcomes`, and should not have to load `datasets` for that
    from flatgrpo.prompts.source import Prompt, Source

ORDER_STREAM, GROUP_STREAM, CHOICE_STREAM = 3, 4, 5  # part of a seed, beside the streams that tokens are sampled with
STAND_INS = 10_000  # rows to try in place of a skipped one
KEY = "curriculum"  # of the outcomes in a rollout file's metadata, and the name of the folder with their copies
KEPT_GROUPS = 4  # of each prompt, in its record
DOUBT = 0.1  # the hope that a prompt is learnable counts as so many groups
REST = 0.25  # epochs until a prompt that was drawn has its whole weight again
Outcome = dict[str, Any]  # of one group: slot, source, digest, prompt_id and rewards


@dataclass
class Pick:
    """The row that one slot of a step gets."""

    slot: int
    source: "Source"
    position: int  # how many slots the source has had in the run before this one
    row: int


class Records:
    """What a curriculum knows of the prompts of one source. Each array has an entry for each row."""

    def __init__(self, source: "Source", groups_per_step: float) -> None:
        rows = len(source)
        self.source = source.name
        self.epoch = rows / groups_per_step  # the steps that it would take to draw every row once
        self.drawn = np.zeros(rows, np.int64)  # groups so far
        self.mixed = np.zeros(rows, np.int64)  # those whose rewards were not all equal
        self.last_step = np.full(rows, -1)  # -1 if never drawn
        self.reward = np.full(rows, np.nan)  # running mean of its groups' mean rewards; the newest counts one half
        self.spread = np.zeros(rows)  # the same of their standard deviations
        self.groups: dict[int, list[np.ndarray]] = {}  # by row: the rewards of its last few groups
        self.column = cache(partial(_read_column, source))  # column(name, dtype=float), read once

    def __len__(self) -> int:
        return len(self.drawn)

    def add(self, row: int, step: int, rewards: list[float]) -> None:
        """One group. If it has no valid rewards, it counts as one that taught nothing."""
        group, is_mixed = np.array(rewards, float), len(set(rewards)) > 1
        spread = group.std() if is_mixed else 0.0
        self.spread[row] = (self.spread[row] + spread) / 2 if self.drawn[row] else spread
        if rewards:
            old, new = self.reward[row], fmean(rewards)
            self.reward[row] = new if np.isnan(old) else (old + new) / 2
        self.drawn[row] += 1
        self.mixed[row] += is_mixed
        self.last_step[row] = step
        self.groups[row] = [*self.groups.get(row, ()), group][-KEPT_GROUPS:]


def learnable(records: Records, step: int) -> np.ndarray:
    """[rows] weights that favour the prompts whose next group is likely to have mixed rewards."""
    spread, age = records.spread, (step - records.last_step) / records.epoch
    # Against the spread of the groups that teach something, so that a small length penalty does not pass for a signal.
    mixed = np.minimum(spread * spread.sum() / np.square(spread).sum(), 1) if spread.any() else spread
    trust = records.drawn * np.exp2(-age)  # the model changes, so what was seen of a prompt fades
    chance = (trust * mixed + DOUBT) / (trust + DOUBT)
    return chance**2 * np.where(records.drawn > 0, np.minimum(age / REST, 1), 1)


class Curriculum:
    """Gives each step its prompts, with or without `data.curriculum`. All its state can be read from the run folder."""

    def __init__(self, config: Config, sources: Sequence["Source"]) -> None:
        """What is wrong with the user's function shows here, if it does at step 0."""
        self.config = config
        self.sources = sources
        # Exact fractions, so that no rounding can take back a group that a source was given.
        self.weights = [Fraction(str(source.weight)) for source in sources]
        self.records: dict[str, Records] = {}  # by source; empty without data.curriculum
        self.steps_read = 0
        self.weights_id = "base"  # of the newest weights when those steps were read

        spec = config.data.curriculum
        if spec == "learnable" and (not config.may_have_reward or config.infer.group_size < 2):
            raise UserError(
                'data.curriculum = "learnable" compares the rewards of a group, so it needs a reward and an '
                "infer.group_size above 1. Remove it."
            )
        if spec:
            self.function = learnable if spec == "learnable" else load_function(spec, "data.curriculum")
            if set(required(self.function)[1:]) - {"step", "max_steps"}:
                raise UserError(
                    f"data.curriculum, {spec}, must take the records first, and may take `step` and `max_steps`."
                )
            self._forget()
            for source in sources:
                if source.weight:
                    self._row_weights(source, step=0)

    def pick(self, step: int) -> list[Pick]:
        """The step's rows, by slot. With `data.curriculum`, call `catch_up` first."""
        per_step, attempts = self.config.infer.prompts_per_step, self.config.infer.resample_rounds + 1
        before, after = apportion(self.weights, step * per_step), apportion(self.weights, (step + 1) * per_step)
        groups = []  # for each, the picks of its attempts
        for source, first, end in zip(self.sources, before, after, strict=True):
            positions = range(first * attempts, end * attempts)
            if self.records and positions:
                rows = self._sample_rows(source, step, len(positions))
            else:
                rows = [self._shuffled_row(source.name, len(source), position) for position in positions]
            own = [(source, position, row) for position, row in zip(positions, rows, strict=True)]
            groups += [own[group :: end - first] for group in range(end - first)]
        if len(self.sources) > 1:  # or some samplers might get all the groups of a slow source
            groups = [groups[i] for i in _shuffle(self._seed(GROUP_STREAM, step), per_step)]
        return [Pick(slot, *groups[slot % per_step][slot // per_step]) for slot in range(attempts * per_step)]

    def prompts(self, picks: Sequence[Pick]) -> list["Prompt"]:
        """One for each pick. Another row of the same source stands in for one that data.bad_prompts skips."""
        usable = {}
        for source in self.sources:
            for prompt in source.take([pick.row for pick in picks if pick.source is source]):
                usable[source, prompt.id] = prompt
        return [usable.get((pick.source, pick.row)) or self._stand_in(pick) for pick in picks]

    def metadata(self, results: Iterable[tuple[Pick, list[float]]]) -> dict[str, list[Outcome]]:
        """For a rollout file: every attempt at a group with its valid rewards, kept by dynamic sampling or not.

        So the outcomes are written, abandoned and sampled again together with the file.
        """
        if not self.records:
            return {}
        outcomes = [
            {
                "slot": pick.slot,
                "source": pick.source.name,
                "digest": pick.source.digest[:16],  # without it, `prompt_id` means nothing
                "prompt_id": pick.row,
                "rewards": list(map(float, rewards)),
            }
            for pick, rewards in results
        ]
        return {KEY: outcomes}

    def catch_up(self, step: int, version: Version) -> None:
        """Read the outcomes that `step` goes by. Each is read once, unless the trainer has gone back since."""
        if not self.records:
            return
        end = max(0, step - self.config.infer.max_staleness)
        if end < self.steps_read or not version.descends_from(self.weights_id):
            self._forget()
        digests = {source.name: source.digest[:16] for source in self.sources if source.weight}
        for finished in range(self.steps_read, end):
            for outcome in read_outcomes(RunDir(self.config), finished):
                if outcome["digest"] == digests.get(outcome["source"]):
                    self.records[outcome["source"]].add(outcome["prompt_id"], finished, outcome["rewards"])
        self.steps_read, self.weights_id = end, version.id

    def _forget(self) -> None:
        self.steps_read = 0
        for source, weight in zip(self.sources, self.weights, strict=True):
            if weight:
                groups_per_step = weight / sum(self.weights) * self.config.infer.prompts_per_step
                self.records[source.name] = Records(source, float(groups_per_step))

    def _seed(self, stream: int, number: int, name: str = "") -> tuple[int, ...]:
        return self.config.seed, stream, number, zlib.crc32(name.encode())

    def _shuffled_row(self, name: str, rows: int, position: int) -> int:
        """The row at a position in the endless order of a source. Each epoch is a fresh shuffle of all its rows."""
        epoch, offset = divmod(position, rows)
        # The name keeps sources of the same size out of step. Stored runs depend on both forms of the seed.
        seed = self._seed(ORDER_STREAM, epoch, name) if name else (self.config.seed, epoch)
        return int(_shuffle(seed, rows)[offset])

    def _stand_in(self, pick: Pick) -> "Prompt":
        """A random usable prompt, which follows from the seed and the pick's position."""
        source, rows = pick.source, len(pick.source)
        others = (
            default_rng([self.config.seed, pick.position, 1]).choice(rows, min(rows, STAND_INS), replace=False).tolist()
        )
        for row in [self._shuffled_row("", rows, pick.position), *others]:
            if usable := source.take([row]):
                return usable[0]
        raise UserError(f"{source.path}: all {len(others):,} prompts tried are empty or too long. Check the data.")

    def _sample_rows(self, source: "Source", step: int, count: int) -> list[int]:
        """Rows drawn one after another in proportion to their weights. None comes twice until all have come once."""
        weights = self._row_weights(source, step)
        rows = np.flatnonzero(weights)
        noise = default_rng(self._seed(CHOICE_STREAM, step, source.name)).gumbel(size=len(weights))
        ranked: Iterable[int] = map(int, rows[np.argsort(-(np.log(weights[rows]) + noise[rows]))])  # Gumbel top-k
        if source.settings.bad_prompts == "skip":
            ranked = (row for row in ranked if _is_usable(source, row))
        found = list(islice(cycle(ranked), count))
        if not found:
            raise UserError(
                f"At step {step}, data.curriculum gives weight only to prompts of {source.path} that are skipped as "
                "bad. Fix those, or give some weight to others."
            )
        return found

    def _row_weights(self, source: "Source", step: int) -> np.ndarray:
        """[rows] as the curriculum's function gives them, checked."""
        name = f"data.curriculum, {self.config.data.curriculum},"
        records = copy.copy(self.records[source.name])
        for array in ("drawn", "mixed", "last_step", "reward", "spread"):  # the function may well write into one
            setattr(records, array, getattr(records, array).copy())
        given = self.function(records, **wanted(self.function, {"step": step, "max_steps": self.config.steps}))

        weights = np.empty(())
        with suppress(TypeError, ValueError):
            weights = np.asarray(given, float)
        if weights.shape != (len(source),):
            what = f"weights of shape {weights.shape}" if weights.ndim else f"{given!r:.80}"
            raise UserError(
                f"{name} returned {what}. Return one number for each of the {len(source):,} rows of {source.path}."
            )
        invalid = ~np.isfinite(weights) | (weights < 0)
        if invalid.any():
            row = int(invalid.argmax())
            raise UserError(
                f"{name} gave the weight {weights[row]} to {source.where(row)} at step {step}. "
                "Return finite numbers of 0 or more. A prompt that has had no reward yet has NaN in `records.reward`."
            )
        if not weights.any():
            raise UserError(f"{name} gave every row of {source.path} the weight 0 at step {step}. Give some more.")
        return weights


def apportion(weights: Sequence[Fraction], count: int) -> list[int]:
    """How many of the first `count` groups each source gets. One more group adds 1 to one of them.

    The count is split between the two halves of the sources, to the nearest whole number, and so on down.
    """
    if len(weights) == 1 or not count:
        return [count] * len(weights)
    half = len(weights) // 2
    to_left = int(count * sum(weights[:half]) / sum(weights) + Fraction(1, 2))
    return apportion(weights[:half], to_left) + apportion(weights[half:], count - to_left)


@lru_cache(maxsize=64)
def _shuffle(seed: tuple[int, ...], count: int) -> np.ndarray:
    return default_rng(seed).permutation(count)


@cache
def _is_usable(source: "Source", row: int) -> bool:
    return bool(source.take([row]))


def _read_column(source: "Source", name: str, dtype: Any = float) -> np.ndarray:
    """[rows] a column of the dataset. "a.b" may be a key of the dicts in column a."""
    names = source.dataset.column_names
    outer, _, key = (name, "", "") if name in names else name.partition(".")
    if outer not in names:
        raise source.no_column(name, "Add it, or change data.curriculum.")
    batches = source.dataset.select_columns([outer]).iter(1000)  # one column, so that no image is decoded
    found = np.empty(len(source), object if dtype is str else dtype)  # numpy's str would hold one character
    for row, cell in enumerate(cell for batch in batches for cell in batch[outer]):
        try:
            found[row] = cell[key] if key else cell
        except (TypeError, ValueError, KeyError) as error:
            raise UserError(
                f'{source.where(row)}: data.curriculum cannot read "{name}" from {cell!r:.80} ({brief(error)}). '
                f'Fix the row, or ask for column("{outer}", object).'
            ) from None
    found.flags.writeable = False
    return found


@retried
def read_outcomes(run: RunDir, step: int) -> list[Outcome]:
    """Those of a step that has been trained on, by slot. A step that was sampled without a curriculum has none."""
    folder, kept = run.rollouts(step), _kept_path(run, step)

    def is_settled() -> bool:
        """The trainer has had all the parts. Without one that NFS shows late, we would pick other rows."""
        if rollouts.complete_parts(folder) or not folder.exists():
            return True
        latest = run.latest()
        return latest is not None and latest.number <= step  # a resume has abandoned the step, and our job with it

    refresh(run.path, folder.parent, folder)
    if not shows(is_settled, run.path / "weights", folder.parent, folder):
        raise UserError(f"{folder} lacks a part that was trained on. Restore it, or move the folder away.")
    try:
        if outcomes := _outcomes_in(folder):
            return outcomes
    except (UserError, FileNotFoundError):
        if folder.exists():  # or else it was pruned while we read it
            raise
    refresh(run.path, kept.parent)
    return (
        read_json(kept, "Restore it, or move it away to go on without it.") if kept.name in listing(kept.parent) else []
    )


def keep_outcomes(run: RunDir, step: int) -> None:
    """Copy a step's outcomes to curriculum/step_N.json. The trainer calls this before it deletes the rollouts."""
    outcomes = []
    with suppress(UserError):  # a file that was damaged after its step must not stop the trainer
        outcomes = _outcomes_in(run.rollouts(step))
    if outcomes:
        write_json(_kept_path(run, step), outcomes)


def _outcomes_in(folder: Path) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for part in rollouts.complete_parts(folder) or ():
        outcomes += rollouts.metadata(part, KEY) or ()
    return sorted(outcomes, key=lambda outcome: outcome["slot"])


def _kept_path(run: RunDir, step: int) -> Path:
    return run.path / KEY / f"{step_name(step)}.json"
