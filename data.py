"""A step's rollouts, from files to one rank's batch.

Every rank streams the files twice. The first pass checks each row and keeps its mask and a few numbers, from which
all ranks work out the same advantages, weights, denominators and split. The second pass keeps the rank's own rows.

Axes: N the scored tokens of the rank's rows, row after row; K the terms of the loss, the primary first.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from config import Config
from loss import group_advantages, overlong_penalty
from repetition import has_repetition
from runfolder import rollouts
from runfolder.rollouts import Limits, Row
from support.utils import UserError
from trainer import terms
from trainer.terms import Choice, Episode, Sample


@dataclass
class Batch:
    rows: list[Row]
    targets: Tensor  # [N] token ids
    temperature: Tensor  # [N]
    advantages: Tensor  # [N]
    old_logprobs: Tensor  # [N] the sampler's; NaN where the file has none
    no_lag: Tensor  # [N] whether the token is known to come from the current weights
    row_index: Tensor  # [N] into `rows`
    weights: Tensor  # [K, N] 0 outside a term's mask
    shares: Tensor  # [K, N] a token's factor in a term's average over the whole step; 0 outside the term's mask
    step_tokens: int  # the primary term's tokens on all ranks, those of skipped rows too
    ref_logprobs: Tensor | None = None  # [N] set by objective.prepare
    teacher_logprobs: Tensor | None = None  # [N] likewise
    start_logprobs: Tensor | None = None  # [N] the policy's before the first update, which sets them
    start_entropy: Tensor | None = None  # [N] likewise


@dataclass(slots=True)
class Summary:
    """What every rank keeps of every row."""

    sample: Sample
    reward: float  # NaN if none
    prompt: bytes  # a hash
    prompt_len: int
    length: int
    metrics: dict[str, float]


def read_batch(
    files: Sequence[Path], limits: Limits, config: Config, rank: int, ranks: int, device: torch.device
) -> tuple[Batch, dict[str, float | None]]:
    """This rank's share of the step, and the metrics of the whole step. Only rank 0 measures `repetition_frac`."""
    whole = terms.reads_samples(config.loss)
    summaries = [summarise(record, limits, config, where, rank, whole) for record, where in all_records(files, whole)]
    add_advantages(summaries, config)
    valid = {i: s for i, s in enumerate(summaries) if "advantages" in s.sample.columns}
    cut = {s.sample.episode for s in summaries if s.metrics["truncated_frac"] and config.loss.mask_truncated}
    choices, term_metrics = terms.choose({i: s.sample for i, s in valid.items()}, cut, config, rank, ranks)

    needed = [i for i, row_choices in choices.items() if any(choice.share for choice in row_choices)]
    shapes = [(summaries[i].prompt, summaries[i].prompt_len, summaries[i].length) for i in needed]
    mine = {needed[place] for place in partition(shapes, ranks)[rank]}
    rows = [
        _row(record, limits, summaries[index].sample, choices[index])
        for index, (record, _) in enumerate(all_records(files))
        if index in mine
    ]

    step_tokens = sum(int(row_choices[0].mask.sum()) for row_choices in choices.values())
    groups = {s.sample.episode[0] for s in summaries}
    signal = {s.sample.episode[0] for s in valid.values() if _has_signal(s.sample)}
    metrics = _means(summaries) | {
        "no_signal_frac": 1 - len(signal) / len(groups) if groups else None,
        "invalid_frac": 1 - len(valid) / len(summaries) if summaries else None,
        "samples": len(summaries),
        "tokens": step_tokens,
    }
    return make_batch(rows, step_tokens, device, 1 + len(config.loss.overlays)), metrics | term_metrics


def make_batch(rows: list[Row], step_tokens: int, device: torch.device, term_count: int = 1) -> Batch:
    def per_token(values: Sequence[Any], dtype: type = np.float32, lead: tuple[int, ...] = ()) -> Tensor:
        arrays = [np.broadcast_to(value, (*lead, len(row.scored))) for row, value in zip(rows, values, strict=True)]
        return torch.from_numpy(np.concatenate([np.empty((*lead, 0), dtype), *arrays], -1, dtype=dtype)).to(device)

    return Batch(
        rows,
        targets=per_token([row.input_ids[row.scored] for row in rows], np.int64),
        temperature=per_token([row.temperature for row in rows]),
        advantages=per_token([row.advantages for row in rows]),
        old_logprobs=per_token([np.nan if row.logprobs is None else row.logprobs for row in rows]),
        no_lag=per_token([row.lag == 0 for row in rows], bool),
        row_index=per_token(range(len(rows)), np.int64),
        weights=per_token([row.advantages if row.weights is None else row.weights for row in rows], lead=(term_count,)),
        shares=per_token([1 / step_tokens if row.shares is None else row.shares for row in rows], lead=(term_count,)),
        step_tokens=step_tokens,
    )


def partition(rows: Sequence[tuple[Hashable, int, int]], ranks: int) -> list[list[int]]:
    """Split rows, given as (prompt, prompt length, length), into one list of indices a rank, of about equal cost.

    Rows with one prompt stay together, so that it runs once, unless they come to more than a rank's share.
    """
    by_prompt = defaultdict(list)
    for index, (prompt, _, _) in enumerate(rows):
        by_prompt[prompt].append(index)

    def cost(bundle: list[int]) -> int:
        return rows[bundle[0]][1] + sum(rows[i][2] - rows[i][1] for i in bundle)

    share = sum(map(cost, by_prompt.values())) / ranks
    bundles = []
    for members in by_prompt.values():
        parts = min(len(members), math.ceil(cost(members) / share))
        members.sort(key=lambda i: rows[i][2])
        bundles += [members[part::parts] for part in range(parts)]

    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for bundle in sorted(bundles, key=cost, reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest] += bundle
        loads[lightest] += cost(bundle)
    return shares


def all_records(files: Sequence[Path], all_columns: bool = False) -> Iterator[tuple[dict[str, Any], str]]:
    for path in files:
        for index, record in enumerate(rollouts.stream(path, all_columns)):
            yield record, f"{path}, row {index}"


def summarise(record: dict[str, Any], limits: Limits, config: Config, where: str, rank: int, whole: bool) -> Summary:
    row = rollouts.parse(record, limits, where)
    prompt = row.prompt if len(row.scored) else row.input_ids
    metrics = {
        name: float(x) for name, x in record.items() if name.startswith("reward_") and isinstance(x, int | float)
    }
    metrics |= {"completion_len": len(row.scored), "truncated_frac": record.get("finish_reason") == "length"}
    metrics["evictions"] = len(record.get("evictions", ()))
    if rank == 0 and isinstance(record.get("completion"), str):
        metrics["repetition_frac"] = has_repetition(record["completion"], **config.repetition.model_dump())
    if "policy_version" in record:
        metrics["policy_lag"] = limits.step - record["policy_version"]
    columns = {name: value for name, value in record.items() if whole or name == "advantages"}
    episode = record.get("group_id", where), record.get("episode_id", where)
    return Summary(
        Sample(where, episode, columns | {"loss_mask": _loss_mask(row)}),
        reward=float(record.get("reward", math.nan)),
        prompt=hashlib.blake2b(prompt.tobytes(), digest_size=16).digest(),
        prompt_len=len(prompt),
        length=len(row.input_ids),
        metrics=metrics,
    )


def _loss_mask(row: Row) -> NDArray[np.bool_]:
    """Read-only, since every term and the user's functions get it. One plain completion takes no memory of its own."""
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


def _row(record: dict[str, Any], limits: Limits, sample: Sample, choices: list[Choice]) -> Row:
    """The row with the tokens that any term needs, which may be more or fewer than its `loss_mask`."""
    row, loss_mask = rollouts.parse(record, limits, sample.where), sample.columns["loss_mask"]
    masks = np.array([choice.mask & bool(choice.share) for choice in choices])  # [K, length]
    row.scored = np.flatnonzero(masks.any(0))
    row.logprobs = np.where(loss_mask, record.get("logprobs", np.nan), np.nan)[row.scored].astype(np.float32)
    row.advantages = np.broadcast_to(sample.columns["advantages"], len(loss_mask))[row.scored].astype(np.float32)
    row.weights = np.where(masks, [choice.weight for choice in choices], 0)[:, row.scored].astype(np.float32)
    row.shares = np.where(masks, [[choice.share] for choice in choices], 0)[:, row.scored].astype(np.float32)
    return row


def _episodes(summaries: list[Summary]) -> dict[Episode, float]:
    """The reward of each valid episode."""
    rewards: dict[Episode, float] = {}
    for s in summaries:
        if not math.isnan(s.reward) and rewards.setdefault(s.sample.episode, s.reward) != s.reward:
            raise UserError(
                f"{s.sample.where}: reward is {s.reward}, but an earlier row of episode {s.sample.episode[1]} has "
                f"{rewards[s.sample.episode]}. Give all rows of an episode its one reward."
            )
    return rewards


def add_advantages(summaries: list[Summary], config: Config) -> None:
    """Give an advantage to each row that has a reward and none. The rows of an episode count once in the baseline."""
    rewards, settings = _episodes(summaries), config.loss
    if settings.overlong_buffer:
        longest: dict[Episode, int] = defaultdict(int)  # the limit is on a turn, which is a run of sampled tokens
        for s in summaries:
            edges = np.flatnonzero(np.diff(s.sample.columns["loss_mask"], prepend=False, append=False))
            longest[s.sample.episode] = max([longest[s.sample.episode], *(edges[1::2] - edges[::2]).tolist()])
        for episode in rewards:
            fraction = overlong_penalty(longest[episode], config.infer.max_new_tokens, settings.overlong_buffer)
            rewards[episode] -= settings.overlong_penalty * fraction
    numbers: dict[Hashable, int] = {}
    group_ids = [numbers.setdefault(group, len(numbers)) for group, _ in rewards]
    values = group_advantages(list(rewards.values()), group_ids, baseline=settings.baseline, scale=settings.scale)
    by_episode = dict(zip(rewards, values.tolist(), strict=True))
    for s in summaries:
        if not math.isnan(s.reward):
            s.sample.columns.setdefault("advantages", by_episode[s.sample.episode])


def _has_signal(sample: Sample) -> bool:
    advantages = sample.columns["advantages"]
    return bool(advantages[sample.columns["loss_mask"]].any() if np.ndim(advantages) else advantages)


def _means(summaries: list[Summary]) -> dict[str, float | None]:
    values: dict[str, list[float]] = {"reward": list(_episodes(summaries).values())}
    values |= {name: [] for name in ("completion_len", "truncated_frac", "evictions", "repetition_frac", "policy_lag")}
    last = {summary.sample.episode: summary for summary in summaries}  # an episode's rewards count once
    for summary in summaries:
        for name, value in summary.metrics.items():
            if math.isfinite(value) and (summary is last[summary.sample.episode] or not name.startswith("reward_")):
                values.setdefault(name, []).append(value)
    return {name: sum(found) / len(found) if found else None for name, found in values.items()}
