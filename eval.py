"""Score a model on the held-out prompts of `eval.path`, and print the result as JSON. See docs/evaluation.md.

    python eval.py CONFIG [--model.name FOLDER] [--section.key VALUE ...]
    torchrun --nproc-per-node N eval.py CONFIG [...]

During a run, the samplers do the same every `eval.every` steps.
"""

import json
import math
import os
import sys
from contextlib import redirect_stdout
from datetime import timedelta
from statistics import fmean, stdev
from typing import Any

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

import data
from config import Config, load_config
from modeling import models
from prompting import prompts
from sampler import sampling, turns
from sampler.task import Task, load_task
from support import lifetime
from support.utils import UserError


def score_share(model: PreTrainedModel, task: Task, config: Config, part: int, parts: int) -> list[dict[str, Any]]:
    """For each prompt in one of `parts` shares, its id and its samples' rewards. They can be stored as JSON."""
    assert task.held_out is not None
    samples = config.eval.samples
    settings = config.infer.model_copy(update={"group_size": samples, "temperature": config.eval.temperature})
    everything = prompts.take(task.held_out, range(len(task.held_out.dataset)))
    costs = [(p.id, len(p.ids), len(p.ids) + samples * settings.max_new_tokens) for p in everything]
    mine = [everything[index] for index in data.partition(costs, parts)[part]]
    per_call, scores = max(1, settings.batch_size // samples), []
    for first in range(0, len(mine), per_call):
        asked = mine[first : first + per_call]
        seeds = [(config.seed, sampling.EVAL_STREAM, 0, prompt.id) for prompt in asked]
        played = turns.play(model, task, config, task.held_out, asked, seeds, settings)
        found = turns.score(played, task, config, config.steps)  # a reward with a schedule is judged at its end
        scores += [{"prompt_id": p.id, "samples": found[i * samples : (i + 1) * samples]} for i, p in enumerate(asked)]
    return scores


def summarise(scores: list[dict[str, Any]], task: Task, config: Config) -> dict[str, float | None]:
    """Means over the prompts of all shares, and their standard errors. A prompt's samples count as one observation."""

    def given(name: str) -> list[list[float]]:  # for each prompt that has any, its values
        found = ([sample[name] for sample in prompt["samples"] if sample[name] is not None] for prompt in scores)
        return [values for values in found if values]

    names = [f"reward_{reward.name}" for reward in task.rewards]
    verdicts = given(names[0])
    if not all(value in (0, 1) for values in verdicts for value in values):
        verdicts = []  # the first reward does not say right or wrong
    by_prompt = {"accuracy": [fmean(values) for values in verdicts]}
    by_prompt |= {name: [fmean(values) for values in given(name)] for name in ("reward", *names)}
    for k in sorted(config.eval.pass_at or {1, config.eval.samples}):
        by_prompt[f"pass@{k}"] = [pass_at(k, len(values), values.count(1)) for values in verdicts if len(values) >= k]

    result: dict[str, float | None] = {}
    for name, values in by_prompt.items():
        result[name] = fmean(values) if values else None
        result[f"stderr_{name}"] = stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return result | {"prompts": len(scores), "scored": len(by_prompt["reward"]), "samples": config.eval.samples}


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one (arXiv:2107.03374)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def main() -> None:
    config = load_config(description=__doc__)
    if not config.eval.path:
        raise UserError("eval.path is not set. Name the held-out prompts there.")
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    with redirect_stdout(sys.stderr):  # standard output is for the JSON alone
        task = load_task(config, check_prompts=True)
        shares = [score_share(models.load_for_sampling(config.model), task, config, rank, ranks)] * ranks
    if ranks > 1:
        dist.init_process_group("gloo", timeout=timedelta(days=30))  # another rank may need hours more
        dist.all_gather_object(shares, shares[rank])
        dist.destroy_process_group()
    if rank == 0:
        print(json.dumps(summarise([prompt for share in shares for prompt in share], task, config), indent=2))


if __name__ == "__main__":
    lifetime.run_script(main, "eval")
