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
from contextlib import ExitStack
from copy import copy, deepcopy
from dataclasses import replace
from functools import cached_property, partial
from multiprocessing.connection import Connection
from typing import Any

from flatgrpo import reaper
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
from flatgrpo.user_code import load_function, required, wanted
from flatgrpo.workers import ForkServer, WorkerError

# In the environment of whatever an agent starts, so that even a daemon can be found and killed.
SAMPLER_MARK, EPISODE_MARK = "FLATGRPO_AGENTS", "FLATGRPO_EPISODE"


class AgentFailed(EnvironmentFailed, UserError):
    pass


class Agent:
    def __init__(self, config: Config) -> None:
        self.config, self.settings = config, config.agent
        self.slots = asyncio.Semaphore(self.settings.concurrency)
        self.function = load_function(self.settings.name, "agent.name") if self.settings.name else None
        if self.settings.command and not shutil.which(self.settings.command[0]):
            raise UserError(f'There is no program "{self.settings.command[0]}". Install it, or fix agent.command.')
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
        return ForkServer(partial(process.load, self.settings.name, self.settings.command), **environment)

    def task_columns(self, offered: dict[str, Any]) -> dict[str, Any]:
        """Those that the agent gets."""
        return wanted(self.function, offered) if self.function else offered

    def check_columns(self, source: Source) -> None:
        for name in required(self.function) if self.function else ():
            if name not in {*source.reward_columns, *source.prompt_cell, "base_url", "api_key"}:
                raise source.no_column(
                    name, f"The agent {self.settings.label} needs it. Add it, or rename the argument."
                )

    async def play(self, engine: AsyncEngine, episode: Episode, needs_number: bool) -> list[Episode]:
        """Returns the finished episode, or one for each role that has a reward."""
        limits = self.config.infer.max_new_tokens, self.settings.max_calls
        session = Session(engine, episode.trajectory, episode.seed, *limits)
        episode.agent_text = ""
        try:
            async with self.slots, self.endpoint.opened(session) as key:
                result = await self._run(self._job(episode, key))
            if not session.replies:
                way = "takes base_url and api_key, and gives both to its client"
                if not self.function:
                    way = "takes its address and key from OPENAI_BASE_URL and OPENAI_API_KEY, or Anthropic's variables"
                raise UserError(f"made no call to the model. Check that it {way}, and that it hides no error.")
            if not isinstance(result, float | dict) and needs_number:
                raise UserError(f"returned {result!r:.80}. Return a reward, or add a [[rewards]] table to score text.")
            return _players(episode, session, result)
        except UserError as error:
            refused = f" The endpoint's last error: {session.last_refusal}" if session.last_refusal else ""
            what, _, details = str(error).partition("\n")
            message = f"On {episode.prompt.where}, the agent {what}{refused}\n{details}"
            raise AgentFailed(message.strip()) from None

    def _job(self, episode: Episode, key: str) -> process.Job:
        origin, environment = self.endpoint.origin, {EPISODE_MARK: secrets.token_hex(8)}
        arguments = deepcopy(self.task_columns(episode.prompt.columns | episode.prompt.cell))
        if self.function:
            arguments |= wanted(self.function, {"base_url": f"{origin}/v1", "api_key": key})
        # A function that asks for both keeps the user's variables: a judge that it calls with those is not the policy.
        if not self.function or not {"base_url", "api_key"} <= inspect.signature(self.function).parameters.keys():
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
            await asyncio.wait_for(_readable(worker), self.settings.timeout)
            result = worker.recv()
        except TimeoutError:
            result = UserError(f"did not finish in {self.settings.timeout:g} s. Fix it, or raise agent.timeout.")
        except (EOFError, OSError):
            result = UserError("ended its process without a result.")
        finally:
            self.forks.stop_worker(worker)
            await asyncio.to_thread(reaper.kill_marked, EPISODE_MARK, job.environment[EPISODE_MARK])
        if isinstance(result, WorkerError):
            raise UserError(f"{result.what.splitlines()[0]:.500}.\n{result.trace}")
        if isinstance(result, UserError):
            raise result
        return result


async def _readable(connection: Connection) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(connection)


def _players(episode: Episode, session: Session, result: process.Result) -> list[Episode]:
    """An episode for each role that has a reward, with that role's calls alone. Without roles, one with all calls."""
    models = list(dict.fromkeys(row.role for row in episode.rows))
    episode.prompt = replace(episode.prompt, text=episode.rows[0].prompt)
    rewards: dict[Any, float | None] = {None: result if isinstance(result, float) else None}
    if isinstance(result, dict):
        rewards = {role: reward for role, reward in result.items() if reward is not None}
        if rewards.keys().isdisjoint(models):
            raise UserError(
                f"returned rewards for the roles {list(rewards)}, but its requests name the models {models}. "
                "Send each role's name as `model`, or return just one number."
            )
        for model in (model for model in models if model not in result):
            log_once(f"agent: calls to the model {model!r} have no reward, so they are served and not trained.")
    players = []
    for role, reward in rewards.items():
        player = copy(episode)
        player.role, player.agent_reward = role, reward
        choices = [choice for call, choice in session.replies.items() if role in (None, call.row.role)]
        player.agent_text = tokenisable(result if isinstance(result, str) else choices[-1].content if choices else "")
        player.reply = Reply({}, {}, answer_of(player.agent_text))
        player.messages = [choice.message() for choice in choices]
        player.finish_reason = "length" if any(choice.finish_reason == "length" for choice in choices) else "stop"
        player.scores = {"turns": len(choices), "tool_calls": sum(len(choice.calls) for choice in choices)}
        player.scores |= {f"role/{name}": value for name, value in rewards.items() if name is not None}
        players.append(player)
    return players
