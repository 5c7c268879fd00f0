"""What a curriculum knows of each prompt, and the built-in rule that turns it into weights."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flatgrpo.errors import UserError, brief
from flatgrpo.prompts import tables
from flatgrpo.prompts.sources import Prompts

KEPT_GROUPS = 4  # of each prompt
DOUBT = 0.1  # the hope that a prompt is learnable counts as so many groups
REST = 0.25  # epochs until a prompt that was drawn has its whole weight again


@dataclass
class Records:
    """Of one source. Each array has an entry for each row. In a running mean, the newest group counts one half."""

    prompts: Prompts
    epoch: float  # the steps that it would take to draw every row once
    drawn: NDArray[np.int64]  # groups so far
    mixed: NDArray[np.int64]  # those whose rewards were not all equal
    last_step: NDArray[np.int64]  # -1 if never drawn
    reward: NDArray[np.float64]  # running mean of its groups' mean rewards; NaN until it has one
    spread: NDArray[np.float64]  # running mean of their standard deviations
    groups: dict[int, list[NDArray[np.float64]]] = field(default_factory=dict)  # by row: the rewards of its last few
    columns: dict[tuple[str, Any], NDArray[Any]] = field(default_factory=dict)  # those that have been read

    @property
    def source(self) -> str:
        return self.prompts.label

    def __len__(self) -> int:
        return len(self.drawn)

    def column(self, name: str, dtype: Any = float) -> NDArray[Any]:
        """A column of the dataset, read once. "a.b" may be a key of the dicts in column a."""
        if (name, dtype) not in self.columns:
            self.columns[name, dtype] = _read_column(self.prompts, name, dtype)
        return self.columns[name, dtype]


def learnable(records: Records, step: int) -> NDArray[np.float64]:
    """Favour the prompts whose next group is likely to have mixed rewards. docs/curricula.md has the formula."""
    spread, age = records.spread, (step - records.last_step) / records.epoch
    # Against the spread of the groups that teach something, so that a small length penalty does not pass for a signal.
    mixed = np.minimum(spread * spread.sum() / np.square(spread).sum(), 1) if spread.any() else spread
    trust = records.drawn * np.exp2(-age)  # the model changes, so what was seen of a prompt fades
    chance = (trust * mixed + DOUBT) / (trust + DOUBT)
    return chance**2 * np.where(records.drawn > 0, np.minimum(age / REST, 1), 1)


def blank(prompts: Prompts, groups_per_step: float) -> Records:
    count = len(prompts.dataset)
    drawn, mixed, never = np.zeros(count, np.int64), np.zeros(count, np.int64), np.full(count, -1)
    return Records(prompts, count / groups_per_step, drawn, mixed, never, np.full(count, np.nan), np.zeros(count))


def add(records: Records, row: int, step: int, rewards: list[float]) -> None:
    """One group. If it has no valid rewards, it counts as one that taught nothing."""
    group, is_mixed = np.array(rewards, float), len(set(rewards)) > 1
    spread = group.std() if is_mixed else 0.0
    records.spread[row] = (records.spread[row] + spread) / 2 if records.drawn[row] else spread
    if rewards:
        old, new = records.reward[row], fmean(rewards)
        records.reward[row] = new if np.isnan(old) else (old + new) / 2
    records.drawn[row] += 1
    records.mixed[row] += is_mixed
    records.last_step[row] = step
    records.groups[row] = [*records.groups.get(row, ()), group][-KEPT_GROUPS:]


def _read_column(prompts: Prompts, name: str, dtype: Any) -> NDArray[Any]:
    names = prompts.dataset.column_names
    outer, _, key = (name, "", "") if name in names else name.partition(".")
    if outer not in names:
        raise tables.no_column(prompts.name, prompts.dataset, name, "Add it, or change data.curriculum.")
    alone = prompts.dataset.select_columns([outer])  # so that no image is decoded
    found = np.empty(len(alone), object if dtype is str else dtype)  # numpy's str would hold one character
    for first in range(0, len(alone), 1000):
        for row, cell in enumerate(alone[first : first + 1000][outer], first):
            try:
                found[row] = cell[key] if key else cell
            except (TypeError, ValueError, KeyError) as error:
                raise UserError(
                    f'{prompts.name}, row {row + 1}: data.curriculum cannot read "{name}" from {cell!r:.80} '
                    f'({brief(error)}). Fix the row, or ask for column("{outer}", object).'
                ) from None
    found.flags.writeable = False
    return found
