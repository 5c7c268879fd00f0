"""From a step's prompts to scored rows in the rollout format."""

from typing import Any

from transformers import PreTrainedModel

import prompts
import sampling
from config import Config
from metrics import Metrics, timed
from task import Task, score


def roll_out(
    model: PreTrainedModel, task: Task, config: Config, step: int, worker: int, timings: Metrics
) -> list[dict[str, Any]]:
    """This worker's rows of the step, in the rollout format."""
    infer = config.infer
    groups = range(worker, infer.prompts_per_step, infer.workers)
    asked = prompts.draw(task.train, [step * infer.prompts_per_step + group for group in groups])
    with timed(timings, "time_generate"):
        seeds = [(config.seed, sampling.TRAIN_STREAM, step, group) for group in groups]
        completions = sampling.sample(
            model, task.tokenizer, [prompt.ids for prompt in asked], seeds, infer, config.compaction
        )
    asked = [prompt for prompt in asked for _ in range(infer.group_size)]
    with timed(timings, "time_reward"):
        scores = score(task, asked, completions)
    return [
        {
            "input_ids": prompt.ids + completion.ids,
            "prompt_len": len(prompt.ids),
            "loss_mask": [False] * len(prompt.ids) + [True] * len(completion.ids),
            "logprobs": [0.0] * len(prompt.ids) + completion.logprobs,
            "temperature": infer.temperature,
            "group_id": groups[index // infer.group_size],
            "evictions": completion.evictions,
            "finish_reason": completion.finish_reason,
            "prompt_id": prompt.id,
            "prompt": prompt.text,
            "completion": completion.text,
            **scores[index],
        }
        for index, (prompt, completion) in enumerate(zip(asked, completions, strict=True))
    ]
