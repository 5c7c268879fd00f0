"""What the policy is asked and how it is judged: prompts, chat template, environment or agent, and rewards."""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain, groupby

from flatgrpo import supervised, workers
from flatgrpo.agents.agent import Agent
from flatgrpo.chat.grammar import Grammars
from flatgrpo.config import Config, RewardConfig
from flatgrpo.engine import AsyncEngine, Engine, draw_uniforms
from flatgrpo.engine.engine import eos_token_ids
from flatgrpo.envs import Environment, EnvironmentFailed, EnvironmentPool
from flatgrpo.episode import Episode
from flatgrpo.errors import UserError, log, printable
from flatgrpo.prompts import overlap
from flatgrpo.prompts.source import Encoder, Prompt, load_sources
from flatgrpo.rewards import gym
from flatgrpo.rewards.reward import AGENTS_OWN, CHOICES, OF_FORM, Reward, agents_own, choose_headline, load_rewards
from flatgrpo.rewards.scoring import Scorer
from flatgrpo.rollouts import Sample

TRAIN_STREAM, EVAL_STREAM = 1, 2  # part of each seed, so that training and evaluation never share random numbers
EVAL_BATCHES_AT_ONCE = 16  # so that the engine can refill its batch as episodes end
Group = list[Episode]  # the episodes of one prompt
RunEpisode = Callable[[AsyncEngine, Environment, Episode], Awaitable[None]]  # infer.py has it


class Task:
    """Everything that a sampler needs but the weights. Whatever is wrong with the user's files shows on loading.

    `check_prompts` also reads every row of the data, which a run does only once.
    """

    def __init__(self, config: Config, check_prompts: bool = True):
        self.config = config
        self.environment = environment = EnvironmentPool(config)
        self.agent = Agent(config) if config.agent.on else None
        self.multi_turn = bool(environment.tools or environment.user or environment.class_name)
        self.imitates = config.data.messages_column or config.loss.primary.function in ("sft", "opd")  # needs no reward
        self.rewards = self._load_rewards(config.rewards)
        self.eval_rewards = self._load_rewards(config.eval_rewards)
        self._check_rewards()
        self.scorer = Scorer(self.rewards, config.infer)
        if check_prompts and any(reward.name == "reasoning_gym" for reward in config.rewards + config.eval.rewards):
            gym.check_sources([config.data, *config.data.mix, config.eval, *config.eval.sets])

        self.encoder = Encoder.load(config, [tool.schema for tool in environment.tools.values()])
        self.tokenizer, self.template = self.encoder.tokenizer, self.encoder.template
        if check_prompts and config.infer.json_schema:
            end_tokens = self.template.stop_token_ids(eos_token_ids(self.tokenizer))
            Grammars(self.template, end_tokens).matcher("", config.infer.json_schema, [], is_chat=False)

        self.train = load_sources(config, "data", self.encoder)
        self.held_out = load_sources(config, "eval", self.encoder)
        for source in self.train + self.held_out:
            source.task_columns = (self.agent or environment).task_columns(source.reward_columns)
        # The names of the held-out sets that still overlap the training data.
        self.sets_in_training = overlap.separate(self.train, self.held_out, quiet=not check_prompts)
        for source in self.held_out:
            source.keep(range(len(source))[: config.eval.max_prompts or None])
        # A reward may name a column that only some sources of a mix have. The rows of the others give it None.
        self.mix_columns = [x for source in self.train + self.held_out if source.name for x in source.reward_columns]
        for source in self.train + self.held_out:
            if source.has_conversations:
                if check_prompts:
                    supervised.check(source, config.infer.stop)
                continue
            source.rewards = self.rewards if source in self.train else self.eval_rewards
            columns = list(dict.fromkeys([*source.reward_columns, *self.mix_columns]))
            for reward in source.rewards:
                reward.check_columns(columns, source.path, bool(environment.class_name))
            (self.agent or environment).check_columns(source)
            if check_prompts:
                source.check()

        # An evaluation plays several batches at once, and scores them one by one, each within the rewards' time limit.
        # With an environment class it plays only one, since each instance lives until its episode is scored.
        self.eval_scoring_size = max(1, config.infer.batch_size // config.eval.samples)
        self.eval_batch_size = self.eval_scoring_size * (1 if environment.class_name else EVAL_BATCHES_AT_ONCE)

    def _load_rewards(self, tables: list[RewardConfig]) -> list[Reward]:
        rewards, name = load_rewards(tables), self.environment.class_name
        if "get_reward" in self.environment.methods:
            if any(reward.name == name for reward in rewards):
                name += "_own"
            rewards.append(Reward(name, self.environment.get_rewards, is_environments=True))
        if self.agent:
            name = self.config.agent.label
            name += "_own" if any(reward.name == name for reward in rewards) else ""
            rewards.append(Reward(name, agents_own, spec=AGENTS_OWN))
        return rewards

    def _check_rewards(self) -> None:
        config, name = self.config, self.environment.class_name
        if not (self.rewards or self.imitates) or (config.eval.on and not self.rewards + self.eval_rewards):
            if name:
                raise UserError(f"The run has no reward. Give {name} a method get_reward, or add a [[rewards]] table.")
            raise UserError(f"The config has no reward. Add a [[rewards]] table whose name is {CHOICES}.")
        counted = [reward for reward in self.eval_rewards if reward.weight]
        by_group = config.eval.on and not config.eval.rewards and any(reward.per_group for reward in self.rewards)
        if by_group and all(reward.spec in OF_FORM for reward in counted):
            raise UserError(
                "A reward with per_group only compares a group's samples, so it cannot say how good a model is. "
                "Add an [[eval.rewards]] table with one that scores a sample by itself."
            )
        if config.eval.keep_best and not counted:
            raise UserError("eval.keep_best needs a reward whose weight is not 0. Add an [[eval.rewards]] table.")

    def digests(self) -> dict[str, str]:
        """Of the training rows and the held-out ones, for a resume to compare."""
        found = {}
        for key, sources in (("data_digest", self.train), ("eval_digest", self.held_out)):
            by_name = {source.name: source.digest for source in sources}
            found[key] = by_name.get("") or hashlib.sha256(json.dumps(by_name, sort_keys=True).encode()).hexdigest()
        return found

    def headline(self) -> tuple[str, str]:
        """See `choose_headline`."""
        return choose_headline(self.eval_rewards, [row for source in self.held_out for row in source.reward_rows()])

    def play(
        self,
        engine: Engine,
        prompts: list[Prompt],
        seeds: Sequence[tuple[int, ...]],
        run_episode: RunEpisode,
        is_eval: bool = False,
    ) -> list[Group]:
        """A group of finished episodes for each prompt. Their random numbers follow from the prompt's seed alone.

        Play and score them within `with task.environment.closing()`.
        """
        config, pool = self.config, self.environment
        settings = config.eval if is_eval else config.infer
        group_size = config.eval.samples if is_eval else config.infer.group_size
        max_turns = config.chat.max_turns if self.multi_turn else 1
        groups = []
        for prompt, seed in zip(prompts, seeds, strict=True):
            members = enumerate(draw_uniforms(seed, group_size, config.infer.max_new_tokens))
            options = self.multi_turn, config.infer.json_schema
            groups.append([Episode(prompt, self.encoder, max_turns, (*seed, i), x, *options) for i, x in members])
        episodes, concurrent = list(chain(*groups)), pool.concurrent or self.agent is not None
        async_engine = AsyncEngine(engine, self.template, settings, config.infer.stop, len(episodes), not concurrent)
        players = {episode: [episode] for episode in episodes}  # an agent may make one of each role
        needs_number = len(self.eval_rewards if is_eval else self.rewards) == 1 and (is_eval or not self.imitates)

        async def play_one(episode: Episode) -> None:
            try:
                if self.agent:
                    players[episode] = await self.agent.play(async_engine, episode, needs_number)
                else:
                    env = pool.environments[episode] = Environment(pool, episode)
                    await run_episode(async_engine, env, episode)
            except EnvironmentFailed as error:
                if config.infer.on_reward_error == "stop":
                    raise
                episode.fail(printable(str(error))[:1000])
            async_engine.end_episode(episode)

        async def play_all() -> None:
            endpoint = self.agent.endpoint.serving() if self.agent else nullcontext()
            async with endpoint, asyncio.TaskGroup() as tasks:  # the first error cancels the others
                for episode in episodes:
                    tasks.create_task(play_one(episode))
                await async_engine.serve()

        try:
            workers.run(play_all(), background=concurrent)
        except ExceptionGroup as errors:
            first = errors.exceptions[0]
            if isinstance(first, EnvironmentFailed):
                log('To go on without the episodes that fail, set infer.on_reward_error = "invalid".')
            raise first from first.__cause__
        failures = [episode.error for episode in episodes if episode.error]
        if failures:
            who = "agent" if self.agent else "environment"
            log(f"warning: the {who} failed in {len(failures)} of {len(episodes)} episodes. {failures[0]}")
        if is_eval:  # it measures the first role
            return [[players[episode][0] for episode in group] for group in groups]
        return [_by_role([x for episode in group for x in players[episode] if x.rows]) for group in groups]

    def score(self, groups: list[Group], step: int, is_eval: bool = False) -> None:
        """Fill in the episodes' `scores`: their rewards, and their metrics."""
        environments, episodes = self.environment.environments, []
        scorer = replace(self.scorer, rewards=self.eval_rewards) if is_eval else self.scorer
        compared = (list(same) for group in groups for _, same in groupby(group, lambda episode: episode.role))
        group_ids = {episode: number for number, same in enumerate(compared) for episode in same}
        for episode in chain(*groups):
            if self.multi_turn:
                episode.scores |= {"turns": len(episode.calls)} | environments[episode].metrics
            if episode.error:
                episode.scores |= {"reward": None, "scoring_error": episode.error}
            elif any(reward.spec != AGENTS_OWN for reward in scorer.rewards) or episode.agent_reward is not None:
                episodes.append(episode)
            else:  # the loss needs no reward
                episode.scores["advantages"] = 0.0

        prompts = [episode.prompt for episode in episodes]
        names = dict.fromkeys(chain(*(prompt.columns for prompt in prompts), self.mix_columns))
        columns = {name: [prompt.columns.get(name) for prompt in prompts] for name in names}
        columns |= {
            "prompts": [prompt.content for prompt in prompts],
            "rendered_prompt": [prompt.text for prompt in prompts],
            "completions": [e.completion if isinstance(e.prompt.content, str) else e.messages for e in episodes],
            "group_ids": [group_ids[episode] for episode in episodes],
            "completion_answers": [episode.reply.answer for episode in episodes],
            "completion_ids": [episode.completion_ids for episode in episodes],
        }
        if self.agent:
            columns["completions"] = [episode.completion for episode in episodes]
            columns["agent_reward"] = [episode.agent_reward for episode in episodes]
        turns = [[len(call.sampled.ids) for call in episode.calls] for episode in episodes]
        instances = [environments[episode].instance for episode in episodes] if self.environment.class_name else None
        scores = scorer.score(columns, turns, instances, global_step=step, max_steps=self.config.steps)
        for episode, own in zip(episodes, scores, strict=True):
            episode.scores |= own

    def evaluate(self, engine: Engine, prompts: list[Prompt], run_episode: RunEpisode) -> list[Group]:
        """Play and score up to `eval_batch_size` held-out prompts. Rewards get the run's last step as `global_step`."""
        seeds = [(self.config.seed, EVAL_STREAM, 0, prompt.id) for prompt in prompts]
        with self.environment.closing():
            groups = self.play(engine, prompts, seeds, run_episode, is_eval=True)
            for first in range(0, len(groups), self.eval_scoring_size):
                self.score(groups[first : first + self.eval_scoring_size], self.config.steps, is_eval=True)
        return groups

    def samples(self, group: Group, group_id: int, **columns: float | None) -> Iterator[Sample]:
        """A scored group as the trainer gets it, with these further columns."""
        infer = self.config.infer
        for episode in group:
            episode_id = group_id * infer.group_size + episode.seed[-1]
            messages = json.dumps(episode.messages, default=str) if self.multi_turn else None
            yield from episode.samples(
                group_id=group_id, episode_id=episode_id, temperature=infer.temperature, messages=messages, **columns
            )


def _by_role(group: Group) -> Group:
    """Each role's episodes together, since a reward that compares them takes a run of neighbours. Failed ones last."""
    roles = list(dict.fromkeys(episode.role for episode in sorted(group, key=lambda episode: bool(episode.error))))
    return sorted(group, key=lambda episode: roles.index(episode.role))
