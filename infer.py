"""One sampler: take up the newest weights, sample a group for each prompt, score it, write the step's parquet file.

    python infer.py CONFIG [--worker I] [--section.key VALUE ...]

With `infer.workers` above 1, start one for each I from 0. A sampler reads from the run folder what is to be done, so
it can be killed and started again at any time, and it follows a trainer that goes back to a checkpoint.
"""

import argparse
from statistics import fmean
from typing import Any, Literal

from flatgrpo import episode as episodes, heldout, launch as processes, nfs, rollouts, turns
from flatgrpo.chat import supervised
from flatgrpo.config import Config, check_sampling, load_config
from flatgrpo.engine import engines, sampling
from flatgrpo.envs import instances as environments
from flatgrpo.episode import Group
from flatgrpo.errors import UserError
from flatgrpo.files import remove, wait_for
from flatgrpo.prompts import curriculum, mixing
from flatgrpo.prompts.curriculum import Plan
from flatgrpo.runs import borrowed, history, resume, storage, versions
from flatgrpo.runs.metrics import Metrics, timed
from flatgrpo.runs.versions import Version
from flatgrpo.task import Task, load_task

Job = int | Literal["evaluate", "exit"]  # a number is the step to sample


def roll_out(
    model: sampling.Model,
    task: Task,
    config: Config,
    step: int,
    worker: int,
    timings: Metrics,
    plan: Plan | None = None,
) -> list[dict[str, Any]]:
    """This worker's rows of the step, in the rollout format: draw prompts, generate a group on each, score it.

    Without a `plan`, a curriculum chooses as if no prompt had been drawn before.
    """
    infer, size = config.infer, config.infer.group_size
    plan = plan or curriculum.plan(curriculum.load(task, config), step)
    group_ids = list(range(worker, infer.prompts_per_step, infer.workers))
    if config.data.messages_column:
        return supervised.records(plan.picks, group_ids)

    sampling.take_counts(model)  # an evaluation's
    attempts: dict[int, list[Group]] = {group_id: [] for group_id in group_ids}
    for attempt in range(infer.resample_rounds + 1):  # several for DAPO's dynamic sampling, arXiv:2503.14476
        # Each attempt at a group has a prompt and a seed set aside for it, whatever becomes of the other groups.
        slots = [attempt * infer.prompts_per_step + group_id for group_id in group_ids]
        asked = mixing.take([plan.picks[slot] for slot in slots])
        seeds = [(config.seed, sampling.TRAIN_STREAM, step, slot) for slot in slots]
        with environments.closing(task.stage):
            with timed(timings, "time_generate"):
                played = turns.play(model, task, config, task.train, asked, seeds, infer)
            with timed(timings, "time_reward"):
                scored = list(zip(played, episodes.score(played, task, config, step), strict=True))
        for place, group_id in enumerate(group_ids):
            attempts[group_id].append(scored[place * size : (place + 1) * size])
            curriculum.note(plan, slots[place], episodes.valid_rewards(attempts[group_id][-1]))
        if not (group_ids := [i for i in group_ids if len(set(episodes.valid_rewards(attempts[i][-1]))) < 2]):
            break

    timings |= sampling.take_counts(model)
    records: list[dict[str, Any]] = []
    for group_id, groups in attempts.items():
        # The kept groups' rewards no longer say how good the policy is.
        before = {"reward_before_resampling": fmean(first) if (first := episodes.valid_rewards(groups[0])) else None}
        rows = episodes.records(groups[-1], group_id, task, config)
        records += [row | before for row in rows] if infer.resample_rounds else rows
    if infer.resample_rounds:
        timings["resample_rounds"] = attempt
    return records


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--worker", type=int, default=0)
    flags, rest = parser.parse_known_args()
    config, worker = load_config(rest, __doc__), flags.worker
    check_sampling(config)
    out = config.output_dir
    if not 0 <= worker < config.infer.workers:
        raise UserError(f"--worker is {worker}, outside 0 to {config.infer.workers - 1}. Raise infer.workers.")
    borrowed.keep(given := config)
    config = borrowed.resolved(given)
    task = load_task(config, check_prompts=not processes.launched())  # run.py has checked them
    task.stuck_notes = out / "stuck" / f"sampler-{worker}"
    course = curriculum.load(task, config)
    with history.lock(out):
        resume.check_sampler(given, mixing.digest(course.sources))

    busy = f"sampler: another sampler {worker} is running in {out}; this one takes over when it ends"
    with wait_for(lambda: storage.try_lock(out, f"sampler-{worker}"), busy, quiet_seconds=0):
        model = engines.load(config, in_run=True)
        config.infer = engines.settled(model, config, worker)
        loaded: Version | None = Version()
        check_settings = resume.watch_settings(given)
        waiting, watch = f"sampler: waiting for {out / 'weights'}", [out, out / "weights", out / "checkpoints"]

        while True:
            version, job = wait_for(lambda: next_job(config, worker), waiting, 60, watch)
            if job == "exit":
                return
            check_settings()
            timings: Metrics = {}
            with timed(timings, "time_load"):
                loaded = version if version == loaded or engines.load_weights(model, version, config) else None
            if loaded is None:
                continue  # pruned while we read it, so there is a newer one
            if job == "evaluate":
                with engines.turn(model, config, worker):
                    heldout.evaluate(model, task, config, version, worker)
            else:
                plan = curriculum.plan(course, job, version)
                planned = {"plan": plan} if config.data.curriculum else {}  # a user's own roll_out may take none
                with engines.turn(model, config, worker):
                    records = roll_out(model, task, config, job, worker, timings, **planned)
                check_settings()
                rows = [record | {"policy_version": version.number} for record in records]
                path = rollouts.part_path(out, job, worker, config.infer.workers)
                rollouts.write(path, rows, {"weights_id": version.id, "timings": timings} | plan.metadata)
            remove(task.stuck_notes)


@nfs.retried
def next_job(config: Config, worker: int) -> tuple[Version, Job] | None:
    """The newest weights and what to do with them, or None if we must wait for the trainer."""
    out, workers = config.output_dir, config.infer.workers
    if (version := versions.newest(out)) is None:
        return None
    if heldout.needs(config, version, worker):
        return version, "evaluate"
    step = version.number
    while step < config.steps and rollouts.is_live(rollouts.part_path(out, step, worker, workers), version):
        step += 1
    if versions.newest(out) != version:  # the trainer has moved on, and may have pruned what we looked for
        return None
    if step < (checkpointed := resume.checkpointed_step(out)):  # the same, and this machine has yet to see it
        return None
    if step >= config.steps:
        # Stay while a resume could still ask for some steps again, and for the last evaluation.
        safe = checkpointed >= version.number
        return (version, "exit") if safe and (version.number >= config.steps or not config.eval.on) else None
    # An evaluation is of exactly its step's weights. The trainer cannot get past them before our file is there.
    lag = 0 if heldout.is_due(config, step) else config.infer.max_staleness
    return (version, step) if step <= version.number + lag else None


if __name__ == "__main__":
    processes.run_script(main, "sampler")
