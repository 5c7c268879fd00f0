"""TRANSITION. A step's rows, checked and reduced to what advantages, loss terms and the report need of each."""

import hashlib
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flatgrpo import old_rollouts as rollouts
from flatgrpo.config import Config
from flatgrpo.repeats import has_repetition
from flatgrpo.old_rollouts import Limits, Row

EpisodeKey = tuple[Hashable, Hashable]  # its group, and its name in the group


@dataclass(slots=True)
class Sample:
    where: str  # its file and row
    episode: EpisodeKey
    columns: dict[str, Any]  # loss_mask, any advantages and scores_by_token, and the rest if the user's code reads it
    terms: dict[str, tuple[int, float | None]] = field(default_factory=dict)  # each one's tokens, and their mean weight
    first_scorable: int = 1  # nothing predicts the first token, and no term takes an image or what comes before it


@dataclass(slots=True)
class Summary:
    """What every rank keeps of every row."""

    sample: Sample
    reward: float  # NaN if none
    prompt: bytes  # a hash of its tokens and images
    prompt_len: int
    length: int
    metrics: dict[str, float]
    images: tuple[bytes, ...] = ()  # kept only with all the columns
    source: str = ""  # its name in data.mix


def all_records(files: Sequence[Path], all_columns: bool = False) -> Iterator[tuple[dict[str, Any], str]]:
    for path in files:
        for index, record in enumerate(rollouts.stream(path, all_columns)):
            yield record, f"{path}, row {index}"


def summarise(record: dict[str, Any], limits: Limits, config: Config, where: str, rank: int, whole: bool) -> Summary:
    """`whole` keeps all the record's columns. Only rank 0 measures `repetition_frac`, which is slow."""
    row = rollouts.parse(record, limits, where)
    prompt = row.prompt if len(row.scored) else row.input_ids
    metrics = {name: float(x) for name, x in record.items() if is_of_episode(name) and isinstance(x, int | float)}
    metrics |= {"completion_len": len(row.scored), "truncated_frac": record.get("finish_reason") == "length"}
    metrics["reward_error_frac"] = "scoring_error" in record
    metrics["evictions"] = len(record.get("evictions", ()))
    if rank == 0 and isinstance(record.get("completion"), str):
        metrics["repetition_frac"] = has_repetition(record["completion"], **config.repetition.model_dump())
    if "policy_version" in record:
        metrics["policy_lag"] = limits.step - record["policy_version"]
    columns = {name: value for name, value in record.items() if whole or name in ("advantages", "scores_by_token")}
    episode = record.get("group_id", where), record.get("episode_id", where)
    return Summary(
        Sample(where, episode, columns | {"loss_mask": _loss_mask(row)}),
        reward=float(record.get("reward", math.nan)),
        prompt=hashlib.blake2b(prompt.tobytes() + _digests(row.images), digest_size=16).digest(),
        prompt_len=len(prompt),
        length=len(row.input_ids),
        metrics=metrics,
        images=row.images if whole else (),
        source=source if isinstance(source := record.get("source"), str) else "",
    )


def is_of_episode(metric: str) -> bool:
    """Whether all rows of an episode have the same value, which then counts once."""
    return metric.startswith("reward_") or rollouts.is_figure(metric)


@lru_cache(maxsize=1)
def _digests(images: tuple[bytes, ...]) -> bytes:
    return b"".join(hashlib.blake2b(file).digest() for file in images)


def _loss_mask(row: Row) -> NDArray[np.bool_]:
    """Read-only, since every term and the user's functions get it. Without gaps it takes no extra memory."""
    length, start = len(row.input_ids), len(row.input_ids) - len(row.scored)
    if len(row.scored) and row.scored[0] == start:
        half = 1 << length.bit_length()
        mask = _false_then_true(half)[half - start : half - start + length]
    else:
        mask = np.isin(np.arange(length), row.scored)
    mask.flags.writeable = False
    return mask


@cache
def _false_then_true(half: int) -> NDArray[np.bool_]:
    return np.repeat([False, True], half)
