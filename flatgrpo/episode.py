"""An episode: what the model and the other side wrote on one prompt, its rewards, and its rows in the run folder."""

import json
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from flatgrpo import rollouts, texts
from flatgrpo.chat import transcript
from flatgrpo.chat.parsing import Message
from flatgrpo.chat.transcript import Transcript
from flatgrpo.config import Config, truncates
from flatgrpo.engine.rows import NO_COUNTS
from flatgrpo.errors import UserError, printable
from flatgrpo.prompts.sources import Prompt
from flatgrpo.rewards import scoring as rewards
from flatgrpo.rewards.calls import Instances
from flatgrpo.rewards.retries import OnError
from flatgrpo.task import Task


@dataclass
class Episode:
    prompt: Prompt
    where: str
    seed: tuple[int, ...]
    rows: list[Transcript]
    history: list[Message]  # the whole conversation, as the template gets it
    messages: list[Message] = field(default_factory=list)  # those after the prompt, as reward functions get them
    finish_reason: str = ""  # "stop", "length", "turns" or "error"; empty until then
    instance: Any = None  # of the environment class
    failure: str = ""  # why it cannot be scored, if its environment failed. It may then have no turn.
    figures: dict[str, float] = field(default_factory=dict)  # for the metrics, by name


Group = list[tuple[Episode, dict[str, Any]]]  # each episode with its rewards


def score(episodes: list[Episode], task: Task, config: Config, step: int) -> list[dict[str, Any]]:
    """The rewards and figures of each episode, under the names of their columns. JSON can hold them."""
    found = iter(_score([episode for episode in episodes if not episode.failure], task, config, step))
    unscored = {"reward": None} | {f"reward_{reward.name}": None for reward in task.rewards}
    scores = [unscored | {"scoring_error": printable(e.failure)} if e.failure else next(found) for e in episodes]
    return [own | episode.figures for own, episode in zip(scores, episodes, strict=True)]


def _score(episodes: list[Episode], task: Task, config: Config, step: int) -> list[dict[str, Any]]:
    asked = [episode.prompt for episode in episodes]
    names = dict.fromkeys([*(name for prompt in asked for name in prompt.columns), *task.columns])
    arguments = {name: [prompt.columns.get(name) for prompt in asked] for name in names}
    if config.environment.name:
        arguments["environments"] = Instances(episode.instance for episode in episodes)
    arguments["prompts"] = [prompt.content for prompt in asked]
    arguments["completion_ids"] = [[i for row in e.rows for i in compress(row.ids, row.mask)] for e in episodes]
    arguments["completions"] = [
        episode.messages[0]["content"] if isinstance(episode.prompt.content, str) else episode.messages
        for episode in episodes
    ]
    infer = config.infer
    on_error = OnError(infer.reward_retries, infer.reward_pause, infer.on_reward_error == "invalid", task.stuck_notes)
    limits = infer.reward_timeout, infer.reward_concurrency, on_error
    turns = [[turn.stop - turn.start for row in e.rows for turn in rollouts.turns(row.mask)] for e in episodes]
    return rewards.score(task.rewards, arguments, *limits, turns, global_step=step, max_steps=config.steps)


def valid_rewards(group: Group) -> list[float]:
    """Each episode's total. Where two differ, so do their first tokens' advantages, also with process rewards."""
    return [reward for _, scores in group if (reward := scores["reward"]) is not None]


def records(group: Group, group_id: int, task: Task, config: Config) -> list[dict[str, Any]]:
    """A group's rows in the rollout format."""
    found = []
    for member, (episode, scores) in enumerate(group):
        common: dict[str, Any] = {
            "temperature": config.infer.temperature,
            "group_id": group_id,
            "episode_id": group_id * config.infer.group_size + member,
            "finish_reason": "error" if episode.failure else episode.finish_reason,
            "prompt_id": episode.prompt.id,
            **(scores if task.rewards or episode.failure else {"advantages": 0.0}),
            **episode.figures,
        }
        by_token = iter(common.get("scores_by_token", ()))
        if (answer := texts.answer(episode.prompt.columns.get("answer"))) is not None:
            common["answer"] = answer
        if episode.prompt.source:
            common["source"] = episode.prompt.source
        if task.multi_turn:
            common["messages"] = json.dumps(episode.messages, default=str)
        for row in episode.rows:
            found.append(transcript.columns(row) | {"logprobs": row.logprobs, "evictions": row.evictions} | common)
            if any(row.kept):
                found[-1]["kept_counts"] = row.kept
            elif row.turns and truncates(config.infer):
                raise UserError(NO_COUNTS)
            if "scores_by_token" in common:
                found[-1]["scores_by_token"] = [next(by_token) if sampled else 0.0 for sampled in row.mask]
    return found
