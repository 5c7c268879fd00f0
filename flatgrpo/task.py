"""What the policy is asked and how it is judged: prompts, chat template, environment or agent, and rewards."""

import hashlib
import json

from flatgrpo import supervised
from flatgrpo.agents.agent import Agent
from flatgrpo.chat.grammar import Grammars
from flatgrpo.config import Config, RewardConfig
from flatgrpo.engine.engine import eos_token_ids
from flatgrpo.envs import EnvironmentPool
from flatgrpo.errors import UserError
from flatgrpo.prompts import overlap
from flatgrpo.prompts.source import Encoder, load_sources
from flatgrpo.rewards import gym
from flatgrpo.rewards.reward import AGENTS_OWN, CHOICES, OF_FORM, Reward, agents_own, choose_headline, load_rewards
from flatgrpo.rewards.scoring import Scorer

EVAL_BATCHES_AT_ONCE = 16  # so that the engine can refill its batch as episodes end


class Task:
    """Everything that a sampler needs but the weights. Whatever is wrong with the user's files shows on loading.

    `check_prompts` also reads every row of the data, which a run does only once.
    """

    def __init__(self, config: Config, check_prompts: bool = True):
        self.config = config
        self.environment = environment = EnvironmentPool(config)
        self.agent = Agent(config) if config.agent.on else None
        self.multi_turn = bool(environment.tools or environment.user or environment.class_name)
        self.imitates = bool(config.data.messages_column) or config.loss.primary.function in (
            "sft",
            "opd",
        )  # needs no reward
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
