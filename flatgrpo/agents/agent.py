"""The agent of a run, which plays episodes in place of infer.py's `run_episode`.

For each episode it opens a session at the endpoint, starts a process with that session's key, and waits for the result:

    a number              the episode's reward
    text, or None         what [[rewards]] score; None is the model's last reply
    {"x": 1, "o": -1}     a reward for each role, which is the `model` that a request names
"""

import asyncio
import inspect
import os
import secrets
import shutil
import zlib
from contextlib import ExitStack, suppress
from copy import copy, deepcopy
from dataclasses import replace
from functools import cached_property, partial
from multiprocessing.connection import Connection
from typing import Any

import psutil

from flatgrpo import reaper, workers
from flatgrpo.agents import process
from flatgrpo.agents.endpoint import Endpoint
from flatgrpo.agents.session import Session
from flatgrpo.chat.reasoning import answer_of
from flatgrpo.chat.replies import Reply
from flatgrpo.chat.template import tokenisable
from flatgrpo.config import Config
from flatgrpo.engine import AsyncEngine
from flatgrpo.envs import EnvironmentFailed
from flatgrpo.episode import Episode
from flatgrpo.errors import UserError, log_once
from flatgrpo.prompts.source import Source
from flatgrpo.rewards.reward import AGENTS_OWN, GRADERS, Reward
from flatgrpo.user_code import required, wanted
from flatgrpo.workers import ForkServer, WorkerError

# In the environment of whatever an agent starts, so that even a daemon can be found and killed.
SAMPLER_MARK, EPISODE_MARK = "FLATGRPO_AGENTS", "FLATGRPO_EPISODE"


class AgentFailed(EnvironmentFailed, UserError):
    pass


class Agent:
    def __init__(self, config: Config) -> None:
        self.config, self.settings = config, config.agent
        self.slots = asyncio.Semaphore(self.settings.concurrency)
        self.function = process.import_agent(self.settings.name) if self.settings.name else None
        if self.settings.command and not shutil.which(self.settings.command[0]):
            raise UserError(f'There is no program "{self.settings.command[0]}". Install it, or fix agent.command.')
        # One that asks for both keeps the user's variables, so that a judge which it calls is not the policy.
        named = inspect.signature(self.function).parameters if self.function else {}
        self.gets_variables = not ("base_url" in named and "api_key" in named)
        self._how_to_call = "gives base_url and api_key to its client"
        if self.gets_variables:
            self._how_to_call = "takes base_url and api_key, or uses OPENAI_BASE_URL or ANTHROPIC_BASE_URL"
        self.for_life = ExitStack()  # never closed: the reaper waits for this process to end

    @cached_property
    def endpoint(self) -> Endpoint:
        return Endpoint(self.settings.host, 0, self.config.model.name)

    @cached_property
    def forks(self) -> ForkServer:
        proxy_exceptions = ",".join(filter(None, [os.getenv("no_proxy") or os.getenv("NO_PROXY"), self.endpoint.host]))
        environment = dict.fromkeys(("no_proxy", "NO_PROXY"), proxy_exceptions)
        environment[SAMPLER_MARK] = str(self.for_life.enter_context(reaper.guard(SAMPLER_MARK)))
        # OpenAI's agents library would upload every episode.
        environment["OPENAI_AGENTS_DISABLE_TRACING"] = os.getenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
        return ForkServer(
            partial(process.load, self.settings.name, self.settings.command, self.gets_variables), **environment
        )

    def task_columns(self, offered: dict[str, Any]) -> dict[str, Any]:
        """Those that the agent gets."""
        return wanted(self.function, offered) if self.function else offered

    def check_columns(self, source: Source) -> None:
        for name in required(self.function) if self.function else ():
            if name not in {*source.reward_columns, *source.prompt_cell, "base_url", "api_key"}:
                raise source.no_column(
                    name, f"The agent {self.settings.label} needs it. Add it, or rename the argument."
                )

    async def play(self, engine: AsyncEngine, episode: Episode, rewards: list[Reward], imitates: bool) -> list[Episode]:
        """Returns the finished episode, or one for each role. A loss that `imitates` can do without a reward."""
        limits = self.config.infer.max_new_tokens, self.settings.max_calls
        session = Session(engine, episode.trajectory, episode.seed, *limits)
        others = [reward.spec for reward in rewards if reward.weight and reward.spec != AGENTS_OWN]
        episode.agent_text = ""
        try:
            async with self.slots, self.endpoint.opened(session) as key:
                result = await self._run(self._job(episode, key))
            if not session.replies:
                raise UserError(f"made no call to the model. Check that it {self._how_to_call}, and hides no error.")
            is_reward = isinstance(result, float | dict)
            if not (is_reward or others or imitates):
                raise UserError(f"returned {result!r:.80}. Return a reward, or add a [[rewards]] table to score text.")
            if isinstance(result, float) and (graders := set(others) & set(GRADERS)):
                raise UserError(
                    f"returned the number {result:g}, which could be a reward or an answer for {min(graders)}. "
                    "Return an answer as text, or remove that reward."
                )
            return _players(episode, session, result)
        except UserError as error:
            refused = f" The endpoint's last error: {session.refusals[-1]}" if session.refusals else ""
            what, _, details = str(error).partition("\n")
            message = f"On {episode.prompt.where}, the agent {what}{refused}\n{details}"
            raise AgentFailed(message.strip()) from None

    def _job(self, episode: Episode, key: str) -> process.Job:
        origin, environment = self.endpoint.origin, {EPISODE_MARK: secrets.token_hex(8)}
        arguments = deepcopy(self.task_columns(episode.prompt.columns | episode.prompt.cell))
        if self.function:
            arguments |= wanted(self.function, {"base_url": f"{origin}/v1", "api_key": key})
        if self.gets_variables:
            environment |= dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{origin}/v1")
            environment |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), key)
            environment |= {"ANTHROPIC_BASE_URL": origin}
            if "ANTHROPIC_AUTH_TOKEN" in os.environ:
                environment["ANTHROPIC_AUTH_TOKEN"] = key
        return process.Job(arguments, environment, zlib.crc32(repr(episode.seed).encode()))

    async def _run(self, job: process.Job) -> process.Result:
        """A failure is a UserError whose message goes on from "The agent"."""
        try:
            worker = self.forks.start_worker()
        except (EOFError, OSError):
            self.forks.close()
            raise UserError("could not be started in a process of its own, as printed above.") from None
        try:
            worker.send(job)
            # Its clock stops while a reward or a load of weights holds up the endpoint.
            await workers.call(partial(_readable, worker), timeout=self.settings.timeout, what="An agent is late.")
            result = worker.recv()
        except TimeoutError:
            result = UserError(f"did not finish in {self.settings.timeout:g} s. Fix it, or raise agent.timeout.")
        except (EOFError, OSError):
            result = UserError("ended its process without a result.")
        finally:
            self._stop(worker)
            await asyncio.to_thread(reaper.kill_marked, EPISODE_MARK, job.environment[EPISODE_MARK])
        if isinstance(result, WorkerError):
            raise UserError(f"{result.what.splitlines()[0]:.500}.\n{result.trace}")
        if isinstance(result, UserError):
            raise result
        return result

    def _stop(self, worker: Connection) -> None:
        """With its descendants, some of which may have left its process group and dropped our marks."""
        descendants = []
        with suppress(psutil.Error, KeyError):
            descendants = psutil.Process(self.forks.workers[worker]).children(recursive=True)
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.kill()
        try:
            self.forks.stop_worker(worker)
        except (EOFError, OSError):  # the fork server has been killed. The next episode starts another.
            self.forks.close()
        except KeyError:  # another episode has found that out
            pass


def by_role(group: list[Episode]) -> list[Episode]:
    """A group with each role's episodes together, as a reward that compares them needs. Failed ones come last."""
    scored = [episode for episode in group if not episode.error]
    if len({episode.role is None for episode in scored}) > 1:  # those without would be compared with none of the others
        raise UserError(
            f"On {group[0].prompt.where}, the agent returned a reward for each role in some episodes, and not in "
            "others. Return a dict in all of them, also after an illegal move."
        )
    return sorted(scored, key=lambda episode: episode.role or "") + [episode for episode in group if episode.error]


async def _readable(connection: Connection) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(connection)


def _players(episode: Episode, session: Session, result: process.Result) -> list[Episode]:
    """An episode for each role with a reward, in the alphabet's order, with only that role's calls. Or one with all."""
    models = list(dict.fromkeys(row.role for row in episode.rows))
    episode.prompt, episode.history = replace(episode.prompt, text=episode.rows[0].prompt), session.first_messages
    rewards: dict[Any, float | None] = {None: result if isinstance(result, float) else None}
    if isinstance(result, dict):
        rewards = {role: result[role] for role in sorted(result) if result[role] is not None}
        if rewards.keys().isdisjoint(models):
            raise UserError(
                f"returned rewards for the roles {list(rewards)}, but its requests name the models {models}. "
                "Send each role's name as `model`, or return just one number."
            )
        for model in sorted(set(models) - set(result)):
            log_once(f"agent: calls to the model {model!r} have no reward, so they are served and not trained.")
    players = []
    for role, reward in rewards.items():
        player = copy(episode)
        player.role, player.agent_reward = role, reward
        completions = [completion for completion in session.replies if role in (None, completion.model)]
        choices = [choice for completion in completions for choice in completion.choices]
        last_reply = completions[-1].choices[0].content if completions else ""
        player.agent_text = tokenisable(result if isinstance(result, str) else last_reply)
        player.reply = Reply({}, {}, answer_of(player.agent_text))
        player.messages = [choice.message() for choice in choices]
        player.finish_reason = "length" if any(choice.hit_our_limit for choice in choices) else "stop"
        player.scores = {"turns": len(choices), "tool_calls": sum(len(choice.calls) for choice in choices)}
        player.scores["refused_calls"] = len(session.refusals)
        player.scores |= {f"role/{name}": value for name, value in rewards.items() if name is not None}
        players.append(player)
    return players
