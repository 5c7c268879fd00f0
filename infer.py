"""One sampler: take up the newest weights, sample a group for each prompt, score it, write the step's parquet file.

    python infer.py CONFIG [--worker I] [--section.key VALUE ...]

With `infer.workers` above 1, start one for each I from 0. A sampler reads from the run folder what is to be done, so
it can be killed and started again at any time, and it follows a trainer that goes back to a checkpoint.
"""

import argparse
import hashlib
import json
from typing import Literal

import numpy as np
from datasets import Dataset

from config import Config, load_config
from modeling import lora, models
from runfolder import resume, rollouts, storage, versions, weights
from runfolder.metrics import Metrics, timed
from runfolder.versions import Version
from sampler import episodes, heldout
from sampler.task import load_task
from support import lifetime
from support.utils import UserError, wait_for
from trainer.inbox import is_live

Job = int | Literal["evaluate", "exit"]  # a number is the step to sample


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--worker", type=int, default=0)
    flags, rest = parser.parse_known_args()
    config, worker = load_config(rest, __doc__), flags.worker
    out = config.output_dir
    if not 0 <= worker < config.infer.workers:
        raise UserError(f"--worker is {worker}, outside 0 to {config.infer.workers - 1}. Raise infer.workers.")
    task = load_task(config, check_prompts=not lifetime.launched())  # run.py has checked them
    with wait_for(lambda: storage.try_lock(out, "sampler-settings"), "sampler: waiting for another to start", 60):
        resume.check_sampler(config, digest(task.train.dataset))

    busy = f"sampler: another sampler {worker} is running in {out}; this one takes over when it ends"
    with wait_for(lambda: storage.try_lock(out, f"sampler-{worker}"), busy, quiet_seconds=0):
        model = models.load_for_sampling(config.model)
        if config.lora.rank:
            lora.add(model, config, model.dtype)
        loaded: Version | None = Version()
        check_settings = resume.watch_settings(config)

        while True:
            version, job = wait_for(lambda: next_job(config, worker), f"sampler: waiting for {out / 'weights'}", 60)
            if job == "exit":
                return
            check_settings()
            timings: Metrics = {}
            with timed(timings, "time_load"):
                loaded = version if version == loaded or weights.load(model, version, config) else None
            if loaded is None:
                continue  # pruned while we read it, so there is a newer one
            if job == "evaluate":
                heldout.evaluate(model, task, config, version, worker)
                continue
            records = episodes.roll_out(model, task, config, job, worker, timings)
            check_settings()
            rollouts.write(
                rollouts.part_path(out, job, worker, config.infer.workers),
                [record | {"policy_version": version.number} for record in records],
                {"weights_id": version.id, "timings": timings},
            )


def next_job(config: Config, worker: int) -> tuple[Version, Job] | None:
    """The newest weights and what to do with them, or None if we must wait for the trainer."""
    out = config.output_dir
    if (version := versions.newest(out)) is None:
        return None
    if heldout.needs(config, version, worker):
        return version, "evaluate"
    step = version.number
    while step < config.steps and is_live(rollouts.part_path(out, step, worker, config.infer.workers), version):
        step += 1
    if versions.newest(out) != version:  # the trainer has moved on, and may have pruned what we looked for
        return None
    if step >= config.steps:
        # Stay while a resume could still ask for some steps again, and for the last evaluation.
        safe = resume.checkpointed_step(out) >= version.number
        return (version, "exit") if safe and (version.number >= config.steps or not config.eval.path) else None
    # An evaluation is of exactly its step's weights. The trainer cannot get past them before our file is there.
    lag = 0 if heldout.is_due(config, step) else config.infer.max_staleness
    return (version, step) if step <= version.number + lag else None


def digest(dataset: Dataset) -> str:
    """Of the number of rows, and up to 1,000 of them at even distances."""
    rows = dataset[np.linspace(0, len(dataset) - 1, min(len(dataset), 1000)).astype(int).tolist()]
    text = json.dumps([len(dataset), rows], default=lambda value: type(value).__name__, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


if __name__ == "__main__":
    lifetime.run_script(main, "sampler")
