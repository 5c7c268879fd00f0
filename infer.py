"""One sampler: take up the newest weights, sample a group for each prompt, score it, write the step's parquet file.

    python infer.py CONFIG [--worker I] [--section.key VALUE ...]

With `infer.workers` above 1, start one for each I from 0. A sampler that is started again carries on at the first
step whose file it has not written.
"""

import argparse
import json

from torch.utils.tensorboard import SummaryWriter
from transformers import PreTrainedModel

import episodes
import metrics
import models
import processes
import rollouts
import weights
from config import Config, load_config
from eval import score_share, summarise
from metrics import Metrics, timed
from task import Task, load_task
from utils import UserError, atomic, log, step_name


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--worker", type=int, default=0)
    flags, rest = parser.parse_known_args()
    config, worker = load_config(rest, __doc__), flags.worker
    if not 0 <= worker < config.infer.workers:
        raise UserError(f"--worker is {worker}, outside 0 to {config.infer.workers - 1}. Raise infer.workers.")
    task = load_task(config, check_prompts=not processes.launched())  # run.py has checked them
    model = models.load_for_sampling(config.model)
    version = weights.Version()
    evaluates = worker == 0 and task.held_out is not None

    for step in range(config.steps):
        path = rollouts.part_path(config.output_dir, step, worker, config.infer.workers)
        if path.exists():
            continue
        # An evaluation is of exactly this step's weights. The trainer cannot get past them before our file is there.
        eval_due = evaluates and step % (config.eval.every or config.steps) == 0
        weights.wait_for_version(config.output_dir, step if eval_due else step - config.infer.max_staleness)
        timings: Metrics = {}
        with timed(timings, "time_load"):
            version = weights.update(model, config.output_dir, version)
        if eval_due:
            record_evaluation(model, task, config, version.number)
        records = episodes.roll_out(model, task, config, step, worker, timings)
        records = [record | {"policy_version": version.number} for record in records]
        rollouts.write(path, records, {"weights_id": version.id, "timings": timings})

    if evaluates:
        weights.wait_for_version(config.output_dir, config.steps)
        record_evaluation(model, task, config, weights.update(model, config.output_dir, version).number)


def record_evaluation(model: PreTrainedModel, task: Task, config: Config, step: int) -> None:
    result = summarise(score_share(model, task, config, 0, 1), task, config)
    with atomic(config.output_dir / "evals" / f"{step_name(step)}.json") as temporary:
        temporary.write_text(json.dumps({"step": step} | result, indent=2) + "\n")
    with SummaryWriter(config.output_dir / "tensorboard" / "eval") as writer:
        metrics.to_tensorboard(writer, step, result, prefix="eval/")
    shown = "".join(f"{name} {result[name]:.3f}  " for name in ("accuracy", "reward") if result[name] is not None)
    log(f"held-out after {step} steps: {shown}({result['scored']} of {result['prompts']} prompts scored)")


if __name__ == "__main__":
    processes.run_script(main, "sampler")
