"""Play and score groups of episodes on an engine, for one step or for several at once.

`Sampler.play` does one step's groups. Above staleness 0, `Sampler.pipeline` keeps later steps going beside it, so that
a slow episode holds up only its own step:

    step 7   ███████░░░░░░░░░░░░░░░░░░█      one episode waits long for its tool
    step 8        ███████                    its groups start as those of step 7 end
    step 9             ███████
    weights  6 ──────────── 7 ─────────      loaded between two passes, under the episodes in flight
"""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any, TypeVar

from flatgrpo import workers
from flatgrpo.agents.agent import by_role
from flatgrpo.engine import AsyncEngine, Engine, draw_uniforms
from flatgrpo.envs import Environment, EnvironmentFailed
from flatgrpo.episode import Episode
from flatgrpo.errors import log, printable
from flatgrpo.files import Metrics, timed
from flatgrpo.prompts.source import Prompt
from flatgrpo.rewards.reward import AGENTS_OWN
from flatgrpo.rollouts import Sample
from flatgrpo.runs import weights
from flatgrpo.runs.run_dir import Job, RunDir, Version
from flatgrpo.task import Task

TRAIN_STREAM, EVAL_STREAM = 1, 2  # part of each seed, so that training and evaluation never share random numbers
POLL_SECONDS = 0.05
Group = list[Episode]  # the episodes of one prompt
RunEpisode = Callable[[AsyncEngine, Environment, Episode], Awaitable[None]]  # infer.py has it
T = TypeVar("T")


class Sampler:
    def __init__(self, task: Task, engine: Engine, run_episode: RunEpisode, is_eval: bool = False) -> None:
        self.task, self.config, self.run_episode, self.is_eval = task, task.config, run_episode, is_eval
        infer, evaluation = self.config.infer, self.config.eval
        lockstep = not (task.environment.concurrent or task.agent)
        self.engine = AsyncEngine(engine, task.template, evaluation if is_eval else infer, infer.stop, lockstep)
        self.group_size = evaluation.samples if is_eval else infer.group_size
        self.scorer = replace(task.scorer, rewards=task.eval_rewards) if is_eval else task.scorer
        self.overlaps = infer.max_staleness > 0 and engine.loads_in_flight and not is_eval
        # However many steps are under way, no more groups are open than one step has: a server may allow no more.
        self.max_open_groups = task.eval_batch_size if is_eval else -(-infer.prompts_per_step // infer.workers)
        self.group_slots = asyncio.Semaphore(self.max_open_groups)
        self.version: Version | None = Version()  # of the engine's weights; None after a load that failed
        self.timings: Metrics = {}  # since the last file was written

    def load_weights(self, run: RunDir, version: Version) -> bool:
        """False if they were pruned while we read them, which means that there are newer ones."""
        if version != self.version:
            with timed(self.timings, "time_load"):
                self.version = version if weights.load_version(self.engine.engine, run, version) else None
        return self.version is not None

    def write(self, run: RunDir, job: Job, samples: list[Sample], metadata: dict[str, Any], timings: Metrics) -> None:
        """The file names the newest weights that its rows may have met, by which a resume tells if it is still good."""
        assert self.version
        for sample in samples:
            if sample.policy_version is None:
                sample.policy_version = job.version.number
        timings = {"time_load": 0.0} | self.timings | timings | self.engine.engine.take_metrics()
        self.timings = {}
        metadata = metadata | {"timings": timings, "reward_weights": {x.name: x.weight for x in self.scorer.rewards}}
        run.write_rollouts(replace(job, version=self.version), samples, metadata)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine that plays groups. However it ends, no environment is left open."""

        async def served() -> T:
            async with self.task.agent.endpoint.serving() if self.task.agent else nullcontext(), self.engine.serving():
                return await work

        try:
            with self.task.environment.closing():
                return workers.run(served())
        except ExceptionGroup as errors:
            first = workers.first_error(errors)
            if isinstance(first, EnvironmentFailed):
                log('To go on without the episodes that fail, set infer.on_reward_error = "invalid".')
            raise first from first.__cause__
        finally:
            self.group_slots = asyncio.Semaphore(self.max_open_groups)  # groups that were cancelled have kept theirs

    async def pipeline(self, run: RunDir, job: Job, sample: Callable[[Job], Coroutine[Any, Any, None]]) -> None:
        """`sample` the job, and each later one that infer.max_staleness allows once a group can start.

        It returns when no step is under way. That is so before any evaluation, which therefore sees one version.
        """
        async with asyncio.TaskGroup() as tasks:
            steps, worker = {job.step: tasks.create_task(sample(job))}, job.worker
            while True:
                await asyncio.wait(steps.values(), timeout=POLL_SECONDS if self.overlaps else None)
                steps = {step: task for step, task in steps.items() if not task.done()}
                if not steps:
                    return
                if not await workers.call(partial(self._follow_trainer, run)):
                    for task in steps.values():
                        task.cancel()
                    return
                later = None if self.group_slots.locked() else run.next_job(worker, under_way=steps)
                if isinstance(later, Job) and later.version == self.version and not later.is_eval:
                    steps[later.step] = tasks.create_task(sample(later))

    def _follow_trainer(self, run: RunDir) -> bool:
        """Load the newest weights. False if a resume has abandoned those that the steps under way were sampled with."""
        sampled_with = self.version
        assert sampled_with
        while latest := run.latest():
            if not latest.descends_from(sampled_with.id):
                return False
            if self.load_weights(run, latest):
                break
        return self.version is not None

    async def play(
        self, prompts: list[Prompt], seeds: Sequence[tuple[int, ...]], step: int, timings: Metrics
    ) -> list[Group]:
        """A scored group for each prompt. Its random numbers follow from the prompt's seed alone."""
        async with asyncio.TaskGroup() as tasks:  # the first error cancels the others
            playing = [tasks.create_task(self._play_group(*own)) for own in zip(prompts, seeds, strict=True)]
            async for ended in self._to_score(playing, timings):
                with timed(timings, "time_reward"):
                    await self._score(ended, step)
                if self.task.environment.class_name:
                    await self.task.environment.close(list(chain(*ended)))
                    for _ in ended:
                        self.group_slots.release()
        groups = [task.result() for task in playing]
        if failures := [episode.error for episode in chain(*groups) if episode.error]:
            who, count = "agent" if self.task.agent else "environment", len(groups) * self.group_size
            log(f"warning: the {who} failed in {len(failures)} of {count} episodes. {failures[0]}")
        return groups

    async def _to_score(self, playing: list[asyncio.Task[Group]], timings: Metrics) -> AsyncIterator[list[Group]]:
        """Batches of groups that have ended. Rewards work best on large ones, so groups wait while the engine is busy.

        Single turns have no slow episodes, so their step is one batch. After a reward has hung, whole steps are
        scored too, so that its count of attempts finds the same batch.
        """
        has_hung = self.scorer.notes is not None and self.scorer.notes.exists()
        early = self.overlaps and (self.task.multi_turn or self.task.agent) and not has_hung
        while playing:
            with timed(timings, "time_generate"):
                await asyncio.wait(playing, timeout=POLL_SECONDS if early else None)
            ended = [task for task in playing if task.done()]
            is_half_idle = len(self.engine.in_flight) <= self.max_open_groups * self.group_size / 2
            if ended and (len(ended) == len(playing) or is_half_idle):
                playing = [task for task in playing if task not in ended]
                size = self.task.eval_scoring_size if self.is_eval else len(ended)
                for first in range(0, len(ended), size):
                    yield [task.result() for task in ended[first : first + size]]

    async def _play_group(self, prompt: Prompt, seed: tuple[int, ...]) -> Group:
        await self.group_slots.acquire()
        task, infer = self.task, self.config.infer
        max_turns = self.config.chat.max_turns if task.multi_turn else 1
        group = [
            Episode(prompt, task.encoder, max_turns, (*seed, member), uniforms, task.multi_turn, infer.json_schema)
            for member, uniforms in enumerate(draw_uniforms(seed, self.group_size, infer.max_new_tokens))
        ]
        async with asyncio.TaskGroup() as tasks:
            playing = [self._start_episode(tasks, episode) for episode in group]
        if not task.environment.class_name:  # an instance keeps the slot until it is scored and closed
            self.group_slots.release()
        if self.is_eval:  # it measures an agent's first role
            return [players.result()[0] for players in playing]
        return by_role([episode for players in playing for episode in players.result() if episode.rows])

    def _start_episode(self, tasks: asyncio.TaskGroup, episode: Episode) -> asyncio.Task[list[Episode]]:
        """The engine knows of it from now on, and not only from when its task first runs."""
        episode.policy_version = self.version.number if self.version else None
        self.engine.start_episode()
        playing = tasks.create_task(self._play_episode(episode))
        playing.add_done_callback(lambda _: self.engine.end_episode(episode))
        return playing

    async def _play_episode(self, episode: Episode) -> list[Episode]:
        """Returns the episode. An agent may make one of each role."""
        task = self.task
        try:
            if task.agent:
                return await task.agent.play(
                    self.engine, episode, self.scorer.rewards, task.imitates and not self.is_eval
                )
            env = task.environment.environments[episode] = Environment(task.environment, episode)
            await self.run_episode(self.engine, env, episode)
        except EnvironmentFailed as error:
            if self.config.infer.on_reward_error == "stop":
                raise
            episode.fail(printable(str(error))[:1000])
        return [episode]

    async def _score(self, groups: list[Group], step: int) -> None:
        """Fill in the episodes' `scores`: their rewards, and their metrics."""
        task, episodes = self.task, []
        environments, has_class = task.environment.environments, bool(task.environment.class_name)
        compared = (list(same) for group in groups for _, same in groupby(group, lambda episode: episode.role))
        group_ids = {episode: number for number, same in enumerate(compared) for episode in same}
        for episode in chain(*groups):
            if task.multi_turn:
                episode.scores |= {"turns": len(episode.calls)} | environments[episode].metrics
            if not has_class:
                environments.pop(episode, None)
            if episode.error:
                episode.scores |= {"reward": None, "scoring_error": episode.error}
            elif episode.agent_reward is not None or any(reward.spec != AGENTS_OWN for reward in self.scorer.rewards):
                episodes.append(episode)
            else:  # the loss needs no reward
                episode.scores["advantages"] = 0.0

        prompts = [episode.prompt for episode in episodes]
        names = dict.fromkeys(chain(*(prompt.columns for prompt in prompts), task.mix_columns))
        columns = {name: [prompt.columns.get(name) for prompt in prompts] for name in names}
        columns |= {
            "prompts": [prompt.content for prompt in prompts],
            "rendered_prompt": [prompt.text for prompt in prompts],
            "completions": [e.completion if isinstance(e.prompt.content, str) else e.messages for e in episodes],
            "group_ids": [group_ids[episode] for episode in episodes],
            "completion_answers": [episode.reply.answer for episode in episodes],
            "completion_ids": [episode.completion_ids for episode in episodes],
        }
        if task.agent:
            columns["prompts"] = [e.prompt.content if e.prompt.cell else e.history for e in episodes]
            columns["completions"] = [episode.completion for episode in episodes]
            columns["agent_reward"] = [episode.agent_reward for episode in episodes]
        turns = [[len(call.sampled.ids) for call in episode.calls] for episode in episodes]
        instances = [environments[episode].instance for episode in episodes] if has_class else None
        scores = await self.scorer.score(columns, turns, instances, global_step=step, max_steps=self.config.steps)
        for episode, own in zip(episodes, scores, strict=True):
            episode.scores |= own

    def evaluate(self, prompts: list[Prompt]) -> list[Group]:
        """Play and score up to `eval_batch_size` held-out prompts. Rewards get the run's last step as `global_step`."""
        seeds = [(self.config.seed, EVAL_STREAM, 0, prompt.id) for prompt in prompts]
        return self.run(self.play(prompts, seeds, self.config.steps, {}))

    def samples(self, group: Group, group_id: int, **columns: float | None) -> Iterator[Sample]:
        """A scored group as the trainer gets it, with these further columns."""
        columns |= {"group_id": group_id, "temperature": self.config.infer.temperature}
        for episode in group:
            messages = json.dumps(episode.messages, default=str) if self.task.multi_turn else None
            episode_id = group_id * self.group_size + episode.seed[-1]
            yield from episode.samples(episode_id=episode_id, messages=messages, **columns)
