"""From a step's rollout files to one rank's batches. train.py calls these in turn:

    read            parse and check every row
    add_advantages  compare the rewards within each group
    minibatches     split the groups among the step's updates
    shard           choose the tokens that train, and keep this rank's part
    step_metrics    what the step's log says about the samples

Every rank reads the whole step, so that all work out the same advantages, denominators and split.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean
from types import ModuleType

import numpy as np
import torch

from flatgrpo import images, rollouts
from flatgrpo.config import Config, LossConfig
from flatgrpo.errors import UserError
from flatgrpo.model import vision
from flatgrpo.repeats import has_repetition
from flatgrpo.rollouts import Limits, Sample
from flatgrpo.runs import diagnosis
from flatgrpo.trainer import loss_terms, prefix_tree
from flatgrpo.trainer.batch import Batch
from flatgrpo.trainer.distributed import World


def read(files: Sequence[Path], limits: Limits, config: Config, rank: int) -> list[Sample]:
    """The step's samples. Only rank 0 keeps text: it measures repetition, and calls the user's masks and weights."""
    all_columns = rank == 0 and loss_terms.reads_samples(config.loss)
    samples = []
    for path in files:
        for sample in rollouts.read(path, limits, all_columns):
            if sample.image_files:
                _locate_images(sample, config)
            if rank > 0:
                sample.extra.pop("completion", None)
            samples.append(sample)
    return samples


def add_advantages(samples: list[Sample], loss: ModuleType, settings: LossConfig, max_new_tokens: int) -> None:
    """Give an advantage to each sample that has a reward and none. `loss` is loss.py.

    An episode counts once in its group's baseline, however many samples it has.
    """
    loss_terms.check_settings_arrive(loss, settings)
    episodes = _scored_episodes(samples)
    numbers: dict[Hashable, int] = {}
    group_ids = [numbers.setdefault(episode[0].group, len(numbers)) for episode in episodes]
    penalties = [0.0] * len(episodes)
    if settings.overlong_buffer:  # max_new_tokens limits a turn, so an episode's longest turn decides
        for index, episode in enumerate(episodes):
            longest = max((turn.stop - turn.start for sample in episode for turn in sample.turns()), default=0)
            fraction = loss.overlong_penalty(longest, max_new_tokens, settings.overlong_buffer)
            penalties[index] = settings.overlong_penalty * fraction
    options = loss_terms.settings_for(loss.group_advantages, settings)

    def compare(scores: Sequence[float | None], **changes: str) -> torch.Tensor:
        return loss.group_advantages(scores, group_ids, **options | changes)

    if settings.scale == "reward":  # each reward is normalised within the group, and only then weighted
        by_episode = -compare(penalties, scale="none") if settings.overlong_buffer else torch.zeros(len(episodes))
        for weight, scores in _reward_parts([episode[0] for episode in episodes]):
            by_episode += weight * compare(scores, scale="group")
    else:
        rewards = [episode[0].reward - penalty for episode, penalty in zip(episodes, penalties, strict=True)]
        by_episode = compare(rewards)

    # In a group with process rewards, each token has its own advantage.
    process_groups = {sample.group for sample in chain(*episodes) if sample.scores_by_token is not None}
    if process_groups:
        by_turn = loss.process_advantages(list(map(_scores_by_turn, episodes, penalties)), group_ids, **options)

    for index, episode in enumerate(episodes):
        for sample in episode:
            advantages: float | np.ndarray = by_episode[index].item()
            if sample.group in process_groups:
                advantages = np.zeros(len(sample.input_ids), np.float32)
                for turn in sample.turns():
                    advantages[turn] = by_turn[index].pop(0).numpy()
            if sample.advantages is None:
                sample.advantages = advantages


def minibatches(samples: list[Sample], count: int) -> list[list[Sample]]:
    """Whole groups, dealt out in the order of their ids. With fewer groups than `count`, each is a minibatch."""
    keys = [(0, sample.group_id) if sample.group_id is not None else (1, row) for row, sample in enumerate(samples)]
    minibatch_of = {key: place % count for place, key in enumerate(sorted(set(keys)))}
    parts: list[list[Sample]] = [[] for _ in range(min(count, len(minibatch_of)) or 1)]
    for key, sample in zip(keys, samples, strict=True):
        parts[minibatch_of[key]].append(sample)
    return parts


def shard(samples: list[Sample], world: World, settings: LossConfig, max_new_tokens: int) -> Batch:
    """This rank's part of the samples that train. To keep a sample out of the loss, leave it out of `trained`."""
    valid = trained = [sample for sample in samples if sample.advantages is not None]
    if settings.mask_truncated:
        truncated = {sample.episode for sample in samples if sample.finish_reason == "length"}
        trained = [sample for sample in valid if sample.episode not in truncated]
    loss_terms.select_tokens(trained, valid, world, settings, max_new_tokens)
    needed = [sample for sample in trained if any(sample.denominators.values())]  # the others have no gradient
    if not needed:  # no sample has a gradient. Run one group at zero weight, so that entropy and update_kl are logged.
        sampled = [sample for sample in samples if sample.loss_mask.any()]
        needed = [sample for sample in sampled if sample.group == sampled[0].group]
    own = prefix_tree.partition(needed, world.size)[world.rank]
    return Batch(own, world, [term.label() for term in settings.terms().values()])


def step_metrics(samples: list[Sample], config: Config) -> dict[str, float | None]:
    """The metrics of the whole step that need no forward pass. docs/formats.md says what each means."""
    episodes = {sample.episode: sample for sample in samples}.values()  # the last sample stands for its episode
    scored = [episode[-1] for episode in _scored_episodes(samples)]
    has_signal: dict[Hashable, bool] = defaultdict(bool)  # by group
    for sample in samples:
        advantages = sample.advantages[sample.loss_mask] if np.ndim(sample.advantages) else sample.advantages
        has_signal[sample.group] |= bool(np.any(advantages))
    texts = [sample.extra.get("completion") for sample in samples]

    averaged = {
        "reward": [sample.reward for sample in scored],
        "reward_error_frac": ["scoring_error" in sample.extra for sample in episodes],
        "completion_len": [sample.loss_mask.sum() for sample in samples],
        "truncated_frac": [sample.finish_reason == "length" for sample in samples],
        "evictions": [len(sample.evictions or ()) for sample in samples],
        "repetition_frac": [has_repetition(text, **dict(config.repetition)) for text in texts if isinstance(text, str)],
        "policy_lag": [sample.lag for sample in samples if sample.policy_version is not None],
        "no_signal_frac": [not signal for signal in has_signal.values()],
        "invalid_frac": [sample.advantages is None for sample in samples],
    }
    for source in config.data.mix:
        averaged[f"reward/{source.name}"] = [s.reward for s in scored if s.extra.get("source") == source.name]
        averaged[f"share/{source.name}"] = [s.extra.get("source") == source.name for s in episodes]
    logged = defaultdict(list)
    for sample in episodes:
        for name, value in sample.episode_metrics().items():
            if math.isfinite(value):
                logged[name].append(value)
    metrics = {name: fmean(values) if values else None for name, values in (logged | averaged).items()}

    for term in config.loss.terms().values():
        name = term.label()
        taken = [sample.terms[name] for sample in samples if sample.terms]
        tokens = metrics[f"{name}/tokens"] = sum(count for count, _ in taken)
        metrics[f"{name}/weight"] = sum(count * (weight or 0) for count, weight in taken) / tokens if tokens else None
    metrics |= diagnosis.sample_metrics(samples)
    return metrics | {"samples": len(samples), "tokens": metrics[f"{config.loss.primary.label()}/tokens"]}


def update_metrics(updates: list[dict[str, float | None]]) -> dict[str, float | None]:
    """Those of one pass over the minibatches, as a mean by their scored tokens."""
    if len(updates) == 1:
        return updates[0]
    metrics: dict[str, float | None] = {}
    tokens = [update["scored_tokens"] or 0 for update in updates]
    for name in dict.fromkeys(chain(*updates)):
        known = [(update.get(name), count) for update, count in zip(updates, tokens, strict=True) if count]
        known = [(value, count) for value, count in known if value is not None]
        metrics[name] = fmean(*zip(*known, strict=True)) if known else updates[0].get(name)
    return metrics | {"scored_tokens": sum(tokens)}


def _scored_episodes(samples: list[Sample]) -> list[list[Sample]]:
    """The samples of each episode that has a reward."""
    episodes: dict[Hashable, list[Sample]] = defaultdict(list)
    for sample in samples:
        if sample.has_reward:
            episode = episodes[sample.episode]
            episode.append(sample)
            if sample.reward != episode[0].reward:
                raise UserError(
                    f"{sample.where}: reward is {sample.reward}, but an earlier row of episode {sample.episode_id} "
                    f"has {episode[0].reward}. Give all rows of an episode its one reward."
                )
    return list(episodes.values())


def _reward_parts(episodes: list[Sample]) -> list[tuple[float, list[float | None]]]:
    """Each reward function's weight, and its score of each episode, which is None where it did not apply."""
    weights: dict[str, float] = {}
    for sample in episodes:
        weights |= sample.reward_weights
        total = sum(weight * sample.extra.get(f"reward_{name}", 0) for name, weight in sample.reward_weights.items())
        if sample.scores_by_token is not None or not math.isclose(total, sample.reward, rel_tol=1e-6, abs_tol=1e-6):
            raise UserError(
                f'{sample.where}: loss.scale = "reward" needs a reward that is the weighted sum of the reward_<name> '
                'columns, with reward_weights in the metadata, and no process rewards. Set loss.scale to "group".'
            )
    return [(weight, [sample.extra.get(f"reward_{name}") for sample in episodes]) for name, weight in weights.items()]


def _scores_by_turn(episode: list[Sample], penalty: float) -> list[torch.Tensor]:
    """The scores of each turn's tokens. The overlong penalty goes on the last token, as does an outcome reward."""
    turns = []
    for sample in episode:
        given = np.zeros(len(sample.input_ids)) if sample.scores_by_token is None else sample.scores_by_token
        turns += [torch.tensor(given[turn], dtype=torch.float64) for turn in sample.turns()]
    turns = turns or [torch.zeros(1, dtype=torch.float64)]  # an episode with no token is still in the baseline
    reward, scores = episode[0].reward, torch.cat(turns)
    if all(sample.scores_by_token is None for sample in episode):
        turns[-1][-1] = reward
    elif abs(scores.sum() - reward) > 1e-6 + 1e-4 * scores.abs().sum():
        raise UserError(
            f"{episode[0].where}: reward is {reward}, but the episode's scores_by_token add up to "
            f"{scores.sum().item()}. Add what is missing to its last masked-in token."
        )
    turns[-1][-1] -= penalty
    return turns


def _locate_images(sample: Sample, config: Config) -> None:
    """Check a sample's images, and note which of its tokens they take up."""
    prompt = sample.prompt_ids
    try:
        for file in sample.image_files:
            images.pixels(file, config.data.max_image_pixels)
        processor = vision.load_processor(config.model.name, config.model.processor_kwargs)
        places = np.flatnonzero(sample.input_ids == processor.placeholder)
        if not len(places) or places[-1] >= len(prompt):
            # The model may have sampled a placeholder. Only the processor can tell that from a misplaced image.
            processor.inputs(prompt.tolist(), sample.image_files)
    except images.BadImage as error:
        raise UserError(f"{sample.where} {error}. Fix the program that wrote it.") from None
    except UserError as error:
        raise UserError(
            f"{sample.where} has images, which must all lie before its first masked-in token. {error}"
        ) from None
    last = places[places < len(prompt)][-1]  # the images end after this placeholder and the token that closes it
    sample.images_start, sample.images_end = int(places[0]), min(int(last) + 2, len(prompt))
