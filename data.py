"""A step's rollouts, from files to one rank's batch.

Every rank streams the files twice. The first pass checks
each row and keeps a few numbers about it, from which all ranks work out the same advantages, token count and split.
The second pass keeps the rank's own rows.

Axes: N the masked-in tokens of the rank's rows, row after row.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import rollouts
from config import Config, LossConfig, RepetitionConfig
from loss import group_advantages
from repetition import has_repetition
from rollouts import Limits, Row
from utils import UserError


@dataclass
class Batch:
    rows: list[Row]
    targets: Tensor  # [N] token ids
    temperature: Tensor  # [N]
    advantages: Tensor  # [N]
    old_logprobs: Tensor  # [N] the sampler's; NaN where the file has none
    no_lag: Tensor  # [N] whether the token is known to come from the current weights
    step_tokens: int  # masked-in tokens of the step's valid rows on all ranks, skipped rows too
    ref_logprobs: Tensor | None = None  # [N] set by objective.prepare


@dataclass(slots=True)
class Summary:
    """What every rank keeps of every row."""

    where: str
    group: Hashable
    episode: Hashable
    reward: float  # NaN if none
    given_signal: bool | None  # whether the row's own advantages are not all zero; None if it has none
    tokens: int  # masked in
    prompt: bytes  # a hash
    prompt_len: int
    length: int
    metrics: dict[str, float]


def read_batch(
    files: Sequence[Path], limits: Limits, config: Config, rank: int, ranks: int, device: torch.device
) -> tuple[Batch, dict[str, float | None]]:
    """This rank's share of the step, and the metrics of the whole step."""
    summaries = [_summarise(record, limits, config.repetition, where) for record, where in _records(files)]
    advantages = _advantages(summaries, config.loss)
    valid = [i for i, s in enumerate(summaries) if s.given_signal is not None or not math.isnan(s.reward)]
    signal = {i for i in valid if (advantages[i] if summaries[i].given_signal is None else summaries[i].given_signal)}
    # Without a KL term a row of zero advantage has no gradient. It is skipped, but its tokens still count.
    needed = [i for i in valid if summaries[i].tokens and (config.loss.kl_coef > 0 or i in signal)]
    shapes = [(summaries[i].prompt, summaries[i].prompt_len, summaries[i].length) for i in needed]
    mine = {needed[place] for place in partition(shapes, ranks)[rank]}

    rows = []
    for index, (record, where) in enumerate(_records(files)):
        if index in mine:
            rows.append(row := rollouts.parse(record, limits, where))
            if row.advantages is None:
                row.advantages = np.full(len(row.scored), advantages[index], np.float32)

    step_tokens = sum(summaries[i].tokens for i in valid)
    groups = {s.group for s in summaries}
    metrics = _means(summaries) | {
        "no_signal_frac": 1 - len({summaries[i].group for i in signal}) / len(groups) if groups else None,
        "invalid_frac": 1 - len(valid) / len(summaries) if summaries else None,
        "samples": len(summaries),
        "tokens": step_tokens,
    }
    return make_batch(rows, step_tokens, device), metrics


def make_batch(rows: list[Row], step_tokens: int, device: torch.device) -> Batch:
    def per_token(values: list[Any], dtype: type = np.float32) -> Tensor:
        arrays = [np.broadcast_to(value, len(row.scored)) for row, value in zip(rows, values, strict=True)]
        return torch.from_numpy(np.concatenate([np.empty(0, dtype), *arrays], dtype=dtype)).to(device)

    return Batch(
        rows,
        targets=per_token([row.input_ids[row.scored] for row in rows], np.int64),
        temperature=per_token([row.temperature for row in rows]),
        advantages=per_token([row.advantages for row in rows]),
        old_logprobs=per_token([np.nan if row.logprobs is None else row.logprobs for row in rows]),
        no_lag=per_token([row.lag == 0 for row in rows], bool),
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


def _records(files: Sequence[Path]) -> Iterator[tuple[dict[str, Any], str]]:
    for path in files:
        for index, record in enumerate(rollouts.stream(path)):
            yield record, f"{path}, row {index}"


def _summarise(record: dict[str, Any], limits: Limits, detector: RepetitionConfig, where: str) -> Summary:
    row = rollouts.parse(record, limits, where)
    prompt = row.prompt if len(row.scored) else row.input_ids
    metrics = {name: float(value) for name, value in record.items() if name.startswith("reward_")}
    metrics |= {"completion_len": len(row.scored), "truncated_frac": record.get("finish_reason") == "length"}
    metrics["evictions"] = len(record.get("evictions", ()))
    if "completion" in record:
        metrics["repetition_frac"] = has_repetition(record["completion"], **detector.model_dump())
    if "policy_version" in record:
        metrics["policy_lag"] = limits.step - record["policy_version"]
    return Summary(
        where,
        group=record.get("group_id", where),
        episode=record.get("episode_id", where),
        reward=float(record.get("reward", math.nan)),
        given_signal=None if row.advantages is None else bool(row.advantages.any()),
        tokens=len(row.scored),
        prompt=hashlib.blake2b(prompt.tobytes(), digest_size=16).digest(),
        prompt_len=len(prompt),
        length=len(row.input_ids),
        metrics=metrics,
    )


def _episodes(summaries: list[Summary]) -> dict[tuple[Hashable, Hashable], float]:
    """The reward of each valid (group, episode)."""
    rewards: dict[tuple[Hashable, Hashable], float] = {}
    for s in summaries:
        if not math.isnan(s.reward) and rewards.setdefault((s.group, s.episode), s.reward) != s.reward:
            raise UserError(
                f"{s.where}: reward is {s.reward}, but an earlier row of episode {s.episode} has "
                f"{rewards[s.group, s.episode]}. Give all rows of an episode its one reward."
            )
    return rewards


def _advantages(summaries: list[Summary], settings: LossConfig) -> list[float]:
    """Each row's advantage from its reward. The rows of an episode count once in the baseline."""
    rewards = _episodes(summaries)
    numbers: dict[Hashable, int] = {}
    group_ids = [numbers.setdefault(group, len(numbers)) for group, _ in rewards]
    values = group_advantages(list(rewards.values()), group_ids, baseline=settings.baseline, scale=settings.scale)
    by_episode = dict(zip(rewards, values.tolist(), strict=True))
    return [by_episode.get((s.group, s.episode), 0.0) for s in summaries]


def _means(summaries: list[Summary]) -> dict[str, float | None]:
    values: dict[str, list[float]] = {"reward": list(_episodes(summaries).values())}
    values |= {name: [] for name in ("completion_len", "truncated_frac", "evictions", "repetition_frac", "policy_lag")}
    for summary in summaries:
        for name, value in summary.metrics.items():
            if math.isfinite(value):
                values.setdefault(name, []).append(value)
    return {name: sum(found) / len(found) if found else None for name, found in values.items()}
