"""How varied a group's completions are. It needs only tokens, so any program's rollouts have it."""

from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from flatgrpo import rollouts, summaries
from flatgrpo.errors import UserError

Tokens = NDArray[np.int64]  # [length]


def of_group(completions: list[Tokens]) -> float:
    """Of a completion's distinct pairs of neighbouring tokens, the share that another completion lacks.

    The start counts as a token, so that a completion of one token has a pair.
    """
    pairs = [_counted(np.concatenate([[-1], tokens[:-1]]) * 2**32 + tokens)[0] for tokens in completions]
    having = _counted(np.concatenate(pairs))[1]  # [distinct pairs] the completions that have each
    return float(1 - (having * (having - 1)).sum() / (having.sum() * (len(completions) - 1)))


def _counted(values: Tokens) -> tuple[Tokens, Tokens]:
    return np.unique(values, return_counts=True)  # which sorts, several times faster than the hashing without counts


def of_step(run: Path, step: int) -> float | None:
    """The mean over the groups of two or more episodes. None if there is none, or the step cannot be read."""
    limits = rollouts.Limits(step, step, vocab_size=2**31, context=None, temperature=1.0)
    groups: dict[Hashable, dict[Hashable, list[Tokens]]] = defaultdict(lambda: defaultdict(list))
    try:
        for record, where in summaries.all_records(rollouts.complete_parts(rollouts.step_folder(run, step)) or []):
            if len((row := rollouts.parse(record, limits, where)).scored):
                group = groups[record.get("group_id", row.prompt.tobytes())]
                group[record.get("episode_id", where)].append(row.input_ids[row.scored])
    except (UserError, OSError):
        return None
    found = [of_group([*map(np.concatenate, group.values())]) for group in groups.values() if len(group) > 1]
    return fmean(found) if found else None
