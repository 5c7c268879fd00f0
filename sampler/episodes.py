"""From a step's prompts to scored rows in the rollout format."""

import json
from statistics import fmean
from typing import Any

from transformers import PreTrainedModel

from config import Config
from prompting import prompts, supervised, transcript
from runfolder.metrics import Metrics, timed
from sampler import sampling, turns
from sampler.task import Task
from sampler.turns import Episode

Group = list[tuple[Episode, dict[str, float | None]]]  # each episode with its rewards


def roll_out(
    model: PreTrainedModel, task: Task, config: Config, step: int, worker: int, timings: Metrics
) -> list[dict[str, Any]]:
    """This worker's rows of the step, in the rollout format."""
    infer = config.infer
    group_ids = list(range(worker, infer.prompts_per_step, infer.workers))
    if config.data.messages_column:
        chosen = prompts.order(len(task.train.dataset), config.seed, step, infer.prompts_per_step)
        return [
            row | {"temperature": 1.0, "group_id": group_id, "episode_id": group_id, "advantages": 0.0}
            for group_id in group_ids
            for row in supervised.take(task.train, chosen[group_id])
        ]

    groups = _sample_groups(model, task, config, step, group_ids, 0, timings)
    first_rewards = {group_id: _rewards(group) for group_id, group in groups.items()}
    for attempt in range(1, infer.resample_rounds + 1):  # DAPO's dynamic sampling, arXiv:2503.14476
        if flat := [group_id for group_id, group in groups.items() if len(set(_rewards(group))) < 2]:
            groups |= _sample_groups(model, task, config, step, flat, attempt, timings)

    records = []
    for group_id, group in groups.items():
        for member, (episode, scores) in enumerate(group):
            shared: dict[str, Any] = {
                "temperature": infer.temperature,
                "group_id": group_id,
                "episode_id": group_id * infer.group_size + member,
                "finish_reason": episode.finish_reason,
                "prompt_id": episode.prompt.id,
                **(scores if task.rewards else {"advantages": 0.0}),
            }
            if task.multi_turn:
                shared["messages"] = json.dumps(episode.messages, default=str)
            if infer.resample_rounds:  # the kept groups' rewards no longer say how good the policy is
                shared["reward_before_resampling"] = fmean(first) if (first := first_rewards[group_id]) else None
            for row in episode.rows:
                records.append(
                    transcript.columns(row) | {"logprobs": row.logprobs, "evictions": row.evictions} | shared
                )
    return records


def _sample_groups(
    model: PreTrainedModel, task: Task, config: Config, step: int, group_ids: list[int], attempt: int, timings: Metrics
) -> dict[int, Group]:
    """Each attempt at a group has a prompt and a seed set aside for it, whatever becomes of the other groups."""
    infer, size = config.infer, config.infer.group_size
    slots = [attempt * infer.prompts_per_step + group_id for group_id in group_ids]
    slots_per_step = (infer.resample_rounds + 1) * infer.prompts_per_step
    asked = prompts.draw(task.train, [step * slots_per_step + slot for slot in slots])
    seeds = [(config.seed, sampling.TRAIN_STREAM, step, slot) for slot in slots]
    spent: Metrics = {}
    with timed(spent, "time_generate"):
        episodes = turns.play(model, task, config, task.train, asked, seeds, infer)
    with timed(spent, "time_reward"):
        scored = list(zip(episodes, turns.score(episodes, task, config, step), strict=True))
    timings |= {name: (timings.get(name) or 0.0) + (seconds or 0.0) for name, seconds in spent.items()}
    if infer.resample_rounds:
        timings["resample_rounds"] = attempt
    return {group_id: scored[place * size : (place + 1) * size] for place, group_id in enumerate(group_ids)}


def _rewards(group: Group) -> list[float]:
    return [reward for _, scores in group if (reward := scores["reward"]) is not None]
