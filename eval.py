"""Score a model on the held-out prompts of `eval.path`, and print the result as JSON.

    python eval.py CONFIG [--model.name FOLDER] [--section.key VALUE ...]

During a run, the first sampler does the same every `eval.every` steps.
"""

import json
import sys
from contextlib import redirect_stdout
from statistics import fmean
from typing import Any

from transformers import PreTrainedModel

import models
import processes
import prompts
import sampling
from config import Config, load_config
from task import Task, load_task, score
from utils import UserError


def score_share(model: PreTrainedModel, task: Task, config: Config, part: int, parts: int) -> list[dict[str, Any]]:
    """The scores of one of `parts` shares of the held-out prompts. They can be stored as JSON."""
    assert task.held_out is not None
    settings = config.infer.model_copy(update={"group_size": 1, "temperature": config.eval.temperature})
    rows = range(part, len(task.held_out.dataset), parts)
    scores = []
    for first in rows[:: settings.batch_size]:
        asked = prompts.take(task.held_out, rows[first : first + settings.batch_size])
        seeds = [(config.seed, sampling.EVAL_STREAM, 0, prompt.id) for prompt in asked]
        completions = sampling.sample(
            model, task.tokenizer, [prompt.ids for prompt in asked], seeds, settings, config.compaction
        )
        scores += score(task, asked, completions)
    return scores


def summarise(scores: list[dict[str, Any]], task: Task, config: Config) -> dict[str, float | None]:
    """Mean rewards over all shares. `accuracy` is the first reward's mean, if it gave only 0 and 1."""
    values = {name: [value for sample in scores if (value := sample[name]) is not None] for name in scores[0]}
    means = {name: fmean(found) if found else None for name, found in values.items()}
    first_reward = f"reward_{task.rewards[0].name}"
    accuracy = means[first_reward] if set(values[first_reward]) <= {0, 1} else None
    return {"accuracy": accuracy, **means, "prompts": len(scores), "scored": len(values["reward"])}


def main() -> None:
    config = load_config(description=__doc__)
    if not config.eval.path:
        raise UserError("eval.path is not set. Name the held-out prompts there.")
    with redirect_stdout(sys.stderr):  # standard output is for the JSON alone
        task = load_task(config, check_prompts=False)
        result = summarise(score_share(models.load_for_sampling(config.model), task, config, 0, 1), task, config)
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    processes.run_script(main, "eval")
