"""From a step's files to one rank's batch: read every row, give it its advantage, and keep this rank's part.

Every rank streams the files twice. The first pass checks each row and keeps its mask and a few numbers, from which
all ranks work out the same advantages, weights, denominators and split. The second pass keeps the rank's rows whole.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import loss
from flatgrpo import images, rollouts
from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.model import processors
from flatgrpo.rollouts import Limits, Row
from flatgrpo.runs.metrics import Metrics
from flatgrpo.summaries import EpisodeKey, Sample, Summary, all_records, is_of_episode, summarise
from flatgrpo.trainer import loss_terms as terms
from flatgrpo.trainer.batch import Batch, make_batch
from flatgrpo.trainer.distributed import World, from_zero
from flatgrpo.trainer.loss_terms import Choice


def read_step(files: Sequence[Path], limits: Limits, config: Config, rank: int) -> list[Summary]:
    """A summary of each row of the step. Only rank 0 measures `repetition_frac`."""
    whole = terms.reads_samples(config.loss)
    summaries = []
    for record, where in all_records(files, whole):
        summaries.append(summary := summarise(record, limits, config, where, rank, whole))
        if isinstance(record.get("image_files"), tuple):
            summary.sample.first_scorable = _after_images(record, summary, config)
    return summaries


def _after_images(record: dict[str, Any], summary: Summary, config: Config) -> int:
    """Check a row's images, and find the first token after them and the one that closes them."""
    where, (prompt, rest) = summary.sample.where, np.split(record["input_ids"], [summary.prompt_len])
    try:
        for file in record["image_files"]:
            images.pixels(file, config.data.max_image_pixels)
        processor = processors.load(config.model.name, config.model.processor_kwargs)
        places = np.flatnonzero(prompt == processor.placeholder)
        if processor.placeholder in rest or not len(places):  # rare. Only the processor can tell whose those are.
            processors.inputs(processor, prompt.tolist(), record["image_files"])
    except images.BadImage as error:
        raise UserError(f"{where} {error}. Fix the program that wrote it.") from None
    except UserError as error:
        raise UserError(f"{where} has images, which must all lie before its first masked-in token. {error}") from None
    return min(int(places[-1]) + 2, len(prompt))


def add_advantages(summaries: list[Summary], config: Config) -> None:
    """Give an advantage to each row that has a reward and none. The rows of an episode count once in the baseline."""
    rewards, settings = _episodes(summaries), config.loss
    penalties = _overlong_penalties(summaries, config)
    numbers: dict[Hashable, int] = {}
    group_ids = [numbers.setdefault(group, len(numbers)) for group, _ in rewards]
    totals = [reward - penalties[episode] for episode, reward in rewards.items()]
    found = loss.group_advantages(totals, group_ids, baseline=settings.baseline, scale=settings.scale)
    by_episode = dict(zip(rewards, found.tolist(), strict=True))
    valid = [s for s in summaries if not math.isnan(s.reward)]
    if any(map(_has_scores, valid)):
        _add_process_advantages(valid, group_ids, penalties, config)
    for s in valid:
        s.sample.columns.setdefault("advantages", by_episode[s.sample.episode])


def _overlong_penalties(summaries: list[Summary], config: Config) -> dict[EpisodeKey, float]:
    """What to take off each episode's reward. The limit is on a turn, so the longest decides."""
    settings, limit = config.loss, config.infer.max_new_tokens
    penalties: dict[EpisodeKey, float] = defaultdict(float)
    for s in summaries if settings.overlong_buffer else ():
        for turn in rollouts.turns(s.sample.columns["loss_mask"]):
            fraction = loss.overlong_penalty(turn.stop - turn.start, limit, settings.overlong_buffer)
            penalties[s.sample.episode] = max(penalties[s.sample.episode], settings.overlong_penalty * fraction)
    return penalties


def _has_scores(row: Summary) -> bool:
    return rollouts.scores_by_token(row.sample.columns) is not None


def _add_process_advantages(
    valid: list[Summary], group_ids: list[int], penalties: dict[EpisodeKey, float], config: Config
) -> None:
    """Give one for each token to the rows of each group that has `scores_by_token`. `group_ids` is by episode."""
    episodes: dict[EpisodeKey, list[Summary]] = defaultdict(list)
    for s in valid:
        episodes[s.sample.episode].append(s)
    scores = [_scores_by_turn(rows, penalties[episode]) for episode, rows in episodes.items()]
    found = loss.process_advantages(scores, group_ids, baseline=config.loss.baseline, scale=config.loss.scale)
    groups = {s.sample.episode[0] for s in valid if _has_scores(s)}
    for (episode, rows), by_turn in zip(episodes.items(), map(iter, found), strict=True):
        for s in rows if episode[0] in groups else ():
            advantages = np.zeros(s.length, np.float32)
            for turn in rollouts.turns(s.sample.columns["loss_mask"]):
                advantages[turn] = next(by_turn).numpy()
            advantages.flags.writeable = False  # the user's functions get it
            s.sample.columns.setdefault("advantages", advantages)


def _scores_by_turn(rows: list[Summary], penalty: float) -> list[torch.Tensor]:
    """Of one episode. The penalty lies on its last token, and so does a reward that has no `scores_by_token`."""
    turns = []
    for s in rows:
        given = s.sample.columns["scores_by_token"] if _has_scores(s) else np.zeros(s.length)
        scores = torch.tensor(given, dtype=torch.float64)
        turns += [scores[turn] for turn in rollouts.turns(s.sample.columns["loss_mask"])]
    turns = turns or [torch.zeros(1, dtype=torch.float64)]  # an episode with no token is still in the baseline
    reward, every = rows[0].reward, torch.cat(turns)
    if not any(map(_has_scores, rows)):
        turns[-1][-1] = reward
    elif abs((total := float(every.sum())) - reward) > 1e-6 + 1e-4 * every.abs().sum():
        raise UserError(
            f"{rows[0].sample.where}: reward is {reward}, but the episode's scores_by_token add up to {total}. "
            "Add what is missing to its last masked-in token."
        )
    turns[-1][-1] -= penalty
    return turns


def rank_batch(
    summaries: list[Summary], files: Sequence[Path], limits: Limits, config: Config, world: World
) -> tuple[Batch, Metrics]:
    """This rank's part of the rows that train, and the metrics of the whole step."""
    valid = {i: s.sample for i, s in enumerate(summaries) if "advantages" in s.sample.columns}
    cut = {s.sample.episode for s in summaries if s.metrics["truncated_frac"] and config.loss.mask_truncated}
    # The user's masks and weights may be random, and the ranks must agree on the rows and the denominators.
    deciding = world if terms.reads_samples(config.loss) else World()
    choices, term_metrics = from_zero(deciding, lambda: terms.choose(valid, cut, config))

    for i, row_choices in choices.items():
        valid[i].terms = terms.describe(row_choices, config.loss)

    needed = [i for i, row_choices in choices.items() if any(choice.share for choice in row_choices)]
    shapes = [(summaries[i].prompt, summaries[i].prompt_len, summaries[i].length) for i in needed]
    mine = {needed[place] for place in partition(shapes, world.size)[world.rank]}
    records = enumerate(all_records(files))
    rows = [_row(record, limits, valid[i], choices[i]) for i, (record, _) in records if i in mine]

    step_tokens = sum(int(row_choices[0].mask.sum()) for row_choices in choices.values())
    groups = {s.sample.episode[0] for s in summaries}
    signal = {sample.episode[0] for sample in valid.values() if _has_signal(sample)}
    metrics = _means(summaries) | _by_source(summaries, config)
    metrics |= {
        "no_signal_frac": 1 - len(signal) / len(groups) if groups else None,
        "invalid_frac": 1 - len(valid) / len(summaries) if summaries else None,
        "samples": len(summaries),
        "tokens": step_tokens,
    }
    return make_batch(rows, step_tokens, world.device, 1 + len(config.loss.overlays)), metrics | term_metrics


def partition(rows: Sequence[tuple[Hashable, int, int]], ranks: int) -> list[list[int]]:
    """Split rows, given as (prompt, prompt length, length), into one list of indices a rank, of about equal cost.

    Rows with one prompt stay together, so that it runs once, unless they come to more than a rank's part.
    """
    by_prompt = defaultdict(list)
    for index, (prompt, _, _) in enumerate(rows):
        by_prompt[prompt].append(index)

    def cost(bundle: list[int]) -> int:
        return rows[bundle[0]][1] + sum(rows[i][2] - rows[i][1] for i in bundle)

    fair = sum(map(cost, by_prompt.values())) / ranks
    bundles = []
    for members in by_prompt.values():
        parts = min(len(members), math.ceil(cost(members) / fair))
        members.sort(key=lambda i: rows[i][2])
        bundles += [members[part::parts] for part in range(parts)]

    by_rank: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for bundle in sorted(bundles, key=cost, reverse=True):
        lightest = loads.index(min(loads))
        by_rank[lightest] += bundle
        loads[lightest] += cost(bundle)
    return by_rank


def _row(record: dict[str, Any], limits: Limits, sample: Sample, choices: list[Choice]) -> Row:
    """The row with the tokens that any term needs, which may be more or fewer than its `loss_mask`."""
    row, loss_mask = rollouts.parse(record, limits, sample.where), sample.columns["loss_mask"]
    masks = np.array([choice.mask & bool(choice.share) for choice in choices])  # [K, length]
    row.scored = np.flatnonzero(masks.any(0))
    row.logprobs = np.where(loss_mask, record.get("logprobs", np.nan), np.nan)[row.scored].astype(np.float32)
    if row.kept is not None:
        row.kept = np.where(loss_mask, record["kept_counts"], 0)[row.scored].astype(np.int64)
    row.advantages = np.broadcast_to(sample.columns["advantages"], len(loss_mask))[row.scored].astype(np.float32)
    row.weights = np.where(masks, [choice.weight for choice in choices], 0)[:, row.scored].astype(np.float32)
    row.shares = np.where(masks, [[choice.share] for choice in choices], 0)[:, row.scored].astype(np.float32)
    return row


def _episodes(summaries: list[Summary]) -> dict[EpisodeKey, float]:
    """The reward of each valid episode."""
    rewards: dict[EpisodeKey, float] = {}
    for s in summaries:
        if not math.isnan(s.reward) and rewards.setdefault(s.sample.episode, s.reward) != s.reward:
            raise UserError(
                f"{s.sample.where}: reward is {s.reward}, but an earlier row of episode {s.sample.episode[1]} has "
                f"{rewards[s.sample.episode]}. Give all rows of an episode its one reward."
            )
    return rewards


def _has_signal(sample: Sample) -> bool:
    advantages = sample.columns["advantages"]
    return bool(advantages[sample.columns["loss_mask"]].any() if np.ndim(advantages) else advantages)


def _means(summaries: list[Summary]) -> Metrics:
    values: dict[str, list[float]] = {"reward": list(_episodes(summaries).values())}
    values |= {name: [] for name in ("completion_len", "truncated_frac", "evictions", "repetition_frac", "policy_lag")}
    last = {summary.sample.episode: summary for summary in summaries}  # an episode's rewards count once
    for summary in summaries:
        for name, value in summary.metrics.items():
            if math.isfinite(value) and (summary is last[summary.sample.episode] or not is_of_episode(name)):
                values.setdefault(name, []).append(value)
    return {name: sum(found) / len(found) if found else None for name, found in values.items()}


def _by_source(summaries: list[Summary], config: Config) -> Metrics:
    """For each name in data.mix, the mean reward of its valid episodes, and its share of all episodes."""
    sources, rewards = {s.sample.episode: s.source for s in summaries}, _episodes(summaries)
    metrics: Metrics = {}
    for name in (source.name for source in config.data.mix):
        own = [reward for episode, reward in rewards.items() if sources[episode] == name]
        metrics[f"reward/{name}"] = sum(own) / len(own) if own else None
        metrics[f"share/{name}"] = [*sources.values()].count(name) / len(sources) if sources else None
    return metrics
