"""One sampler: load the newest weights, play a group of episodes on each prompt, score them, write the step's file.

    python infer.py CONFIG [--worker I] [--section.key VALUE ...]

With `infer.workers` above 1, start one for each I from 0. A sampler reads from the run folder what is to be done, so
it can be killed and started again at any time, and it follows a trainer that goes back to a checkpoint.

`main` is the loop. Edit `run_episode` to change how an episode goes, in training and in evaluation. Edit `sample_step`
to change which groups a step trains on. With `agent.name`, your agent takes the place of `run_episode`.
"""

import argparse
from statistics import fmean
from typing import Any

from flatgrpo import launch, supervised
from flatgrpo.config import check_sampling, load_config
from flatgrpo.engine import AsyncEngine, gpu_turn, load_engine
from flatgrpo.envs import Environment
from flatgrpo.episode import Episode
from flatgrpo.errors import UserError
from flatgrpo.evaluator import Evaluator
from flatgrpo.files import Metrics
from flatgrpo.prompts.curriculum import Curriculum
from flatgrpo.rollouts import Sample
from flatgrpo.runs import weights
from flatgrpo.runs.resume import register_sampler
from flatgrpo.runs.run_dir import Job, RunDir
from flatgrpo.sampler import TRAIN_STREAM, Group, Sampler
from flatgrpo.task import Task


async def run_episode(engine: AsyncEngine, env: Environment, episode: Episode) -> None:
    """The model and the environment take turns. With no tools and no user to answer it, the model has one turn."""
    episode.start(await env.reset())
    while not episode.done:
        reply = await episode.chat(engine)  # records tokens and log-probabilities
        episode.add(await env.step(reply))  # tool results, the user's turn, or the end


async def sample_step(
    sampler: Sampler, curriculum: Curriculum, step: int, worker: int, timings: Metrics
) -> tuple[list[Sample], dict[str, Any]]:
    """This worker's samples of a step, and what the curriculum wants stored with them."""
    config, infer = sampler.config, sampler.config.infer
    # Attempt a at group g has the slot a * prompts_per_step + g. A slot has its own prompt and seed on any worker.
    picks = curriculum.pick(step)  # a row of the data for each slot
    slots = list(range(worker, infer.prompts_per_step, infer.workers))
    samples = []
    if config.data.messages_column:  # a supervised warm-up samples nothing: each group is one given conversation
        for slot in slots:
            samples += supervised.samples(picks[slot].source, picks[slot].row, infer.stop, group_id=slot)
        return samples, {}

    played: dict[int, Group] = {}  # by slot
    for attempt in range(infer.resample_rounds + 1):
        prompts = curriculum.prompts([picks[slot] for slot in slots])
        seeds = [(config.seed, TRAIN_STREAM, step, slot) for slot in slots]
        groups = await sampler.play(prompts, seeds, step, timings)  # runs the episodes, and scores them
        played.update(zip(slots, groups, strict=True))
        if infer.resample_rounds:
            timings["resample_rounds"] = attempt
        # Dynamic sampling (DAPO, arXiv:2503.14476). A group whose valid rewards are all equal has no advantages and
        # teaches nothing, so it gets another attempt, in its next slot.
        slots = [slot + infer.prompts_per_step for slot in slots if not has_signal(played[slot])]
        if not slots:
            break

    last_attempts = {slot % infer.prompts_per_step: group for slot, group in played.items()}  # even with equal rewards
    for group_id, group in last_attempts.items():
        # With dynamic sampling, only the first attempts say how good the policy is.
        first_rewards = valid_rewards(played[group_id])
        unfiltered = fmean(first_rewards) if infer.resample_rounds and first_rewards else None
        samples += sampler.samples(group, group_id, reward_before_resampling=unfiltered)
    return samples, curriculum.metadata((picks[slot], valid_rewards(group)) for slot, group in played.items())


def valid_rewards(group: Group) -> list[float]:
    """If an agent has several roles, those of the first."""
    return [episode.reward for episode in group if episode.reward is not None and episode.role == group[0].role]


def has_signal(group: Group) -> bool:
    """Whether some role has two rewards that differ."""
    distinct = {(episode.role, episode.reward) for episode in group if episode.reward is not None}
    return len(distinct) > len({role for role, _ in distinct})


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--worker", type=int, default=0)
    flags, rest = parser.parse_known_args()
    config, worker = load_config(rest, __doc__), flags.worker
    check_sampling(config)
    if not 0 <= worker < config.infer.workers:
        raise UserError(f"--worker is {worker}, outside 0 to {config.infer.workers - 1}. Raise infer.workers.")

    run = RunDir(config)
    with run.sampler_lock(worker):
        weights.snapshot_bases(config)
        config = weights.with_snapshots(config)
        task = Task(config, check_prompts=not launch.launched())  # run.py has checked them
        task.scorer.notes = run.stuck_notes(worker)  # counts the reward calls that hung, across restarts
        curriculum, evaluator = Curriculum(config, task.train), Evaluator(task, config)
        register_sampler(run, task.digests(), task.train + task.held_out)
        engine = load_engine(config, task.tokenizer, in_run=True, worker=worker)
        sampler = Sampler(task, engine, run_episode)

        async def sample(job: Job) -> None:
            timings: Metrics = {}
            curriculum.catch_up(job.step, job.version)
            samples, metadata = await sample_step(sampler, curriculum, job.step, worker, timings)
            sampler.write(run, job, samples, metadata, timings)

        for job in run.sampler_jobs(worker, evaluator.hash):  # waits; obeys max_staleness; follows a resume
            if not sampler.load_weights(run, job.version):
                continue
            with gpu_turn(engine, config, worker):
                if job.is_eval:
                    evaluator.write_part(job, engine, run_episode)
                    engine.take_metrics()  # or the next step would count the evaluation's tokens
                else:
                    sampler.run(sampler.pipeline(run, job, sample))  # later steps start as groups end


if __name__ == "__main__":
    launch.run_script(main, "sampler")
