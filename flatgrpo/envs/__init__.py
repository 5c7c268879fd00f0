"""The other side of an episode: it opens the conversation, answers the model's tool calls, and plays the user.

A run may name a class (`environment.name`, in the shape of TRL's `environment_factory`), functions that are tools
(`chat.tools`), and a function that writes the user's turns (`chat.environment`). `EnvironmentPool` loads whichever
there are, and gives each episode an `Environment` that calls them. With none, the episode ends after its first turn.

An episode's plain functions all run on one thread, as an sqlite connection needs, and episodes run side by side on a
bounded pool of threads. With a concurrency of 1, they all run on the main thread.
"""

import asyncio
import inspect
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from itertools import repeat
from types import MethodType
from typing import Any

from flatgrpo import workers
from flatgrpo.chat.replies import Message, Reply, ToolCall, tool_name
from flatgrpo.chat.template import tokenisable
from flatgrpo.config import Config
from flatgrpo.envs.seeding import Resets
from flatgrpo.envs.tools import Tool, as_text, image_parts, join_parts
from flatgrpo.episode import Episode
from flatgrpo.errors import UserError, log
from flatgrpo.prompts import messages
from flatgrpo.prompts.source import BadPrompt, Prompt, Source
from flatgrpo.redact import hide_known, hide_likely
from flatgrpo.user_code import load_function, required, wanted

RESET_GRACE_SECONDS = 20  # for a reset that is under way when the run stops. run.py waits a little longer.


class EnvironmentFailed(RuntimeError):
    """An episode cannot be scored. `infer.on_reward_error` says whether that ends the run."""


class BadObservation(EnvironmentFailed, UserError):
    """The model cannot read the prompt that `reset` has made."""


class EnvironmentPool:
    """The user's class and functions, their limits, and the environments that are open now."""

    def __init__(self, config: Config):
        self.infer, settings, chat = config.infer, config.environment, config.chat
        self.class_name = ""  # empty if the run has no class
        self.methods: dict[str, Callable[..., Any]] = {}  # unbound
        self.tools: dict[str, Tool] = {}
        for spec in chat.tools:
            tool = Tool(load_function(spec, "chat.tools"), f"{spec} of chat.tools")
            name = tool_name(tool.schema)
            if name in self.tools:
                raise UserError(f'chat.tools has two functions called "{name}". Rename one.')
            self.tools[name] = tool

        # Plain functions were not written for threads or limits, so they get them only when the settings ask.
        limits: dict[str, Any] = {"concurrency": chat.concurrency}
        if settings.name:
            self._load_class(settings.name, settings.kwargs)
            limits = {"concurrency": sys.maxsize, "timeout": 60.0, "max_result_chars": 10_000}
        limits |= {key: value for key, value in settings if value != "auto"}
        self.timeout, self.max_result_chars = limits.get("timeout"), limits.get("max_result_chars")
        self.concurrent = limits["concurrency"] > 1
        self.slots = asyncio.Semaphore(limits["concurrency"])
        max_threads = max(workers.MAX_THREADS, 0 if settings.concurrency == "auto" else settings.concurrency)
        self.threads = workers.thread_pool(max_threads) if self.concurrent else repeat(workers.MAIN)  # for all steps

        self.user = load_function(chat.environment, "chat.environment") if chat.environment else None
        if self.user and "reply" in self.methods:
            raise UserError(
                f"chat.environment and {self.class_name}.reply would both write the user's turns. Remove one."
            )

        self.resets = Resets()
        self.environments: dict[Episode, Environment] = {}  # those that `closing` is to close
        self.observed: dict[tuple[str, int, str], Prompt] = {}  # a group renders an equal text of `reset` once

    def _load_class(self, spec: str, kwargs: dict[str, Any]) -> None:
        factory = load_function(spec, "environment.name")
        try:
            inspect.signature(factory).bind(**kwargs)
        except TypeError as error:
            raise UserError(f"environment.name cannot be called ({error}). Fix environment.kwargs.") from None
        self.make_instance = lambda: factory(**deepcopy(kwargs))  # no two instances share a list
        cls = factory if isinstance(factory, type) else workers.run(self._class_of_an_instance())
        self.class_name = cls.__name__
        self.methods = dict(inspect.getmembers(cls, inspect.isfunction))  # on an instance, this would run properties
        if "reset" not in self.methods:
            raise UserError(f"The environment {cls.__name__} has no method reset. Add `def reset(self, **row): ...`.")
        if "close" in self.methods:  # `closing` handles SIGTERM, but a process that a tool forks must still end by it
            os.register_at_fork(after_in_child=partial(signal.signal, signal.SIGTERM, signal.SIG_DFL))
        for name, function in self.methods.items():
            if name in self.tools:
                raise UserError(f'"{name}" is both in chat.tools and a method of {spec}. Rename one.')
            if name.startswith("_") or name in ("reset", "get_reward", "reply", "close"):
                continue
            if not isinstance(inspect.getattr_static(cls, name), staticmethod):
                function = MethodType(function, cls)  # hides its first argument, whatever that is called
            way_out = ' If it is no tool, start its name with "_".'
            tool = self.tools[name] = Tool(function, f"the method {name} of the environment {cls.__name__}", way_out)
            tool.schema["function"]["name"] = name  # a decorator may have lost it

    async def _class_of_an_instance(self) -> type:
        instance = await workers.call(self.make_instance)
        with suppress(Exception):  # it may have no `close`, or one that counts on `reset`
            await workers.call(instance.close)
        return type(instance)

    def task_columns(self, columns: dict[str, str]) -> dict[str, str]:
        """Those that `reset` or the function of chat.environment takes."""
        functions = filter(None, (self.methods.get("reset"), self.user))
        return {name: column for function in functions for name, column in wanted(function, columns).items()}

    def check_columns(self, source: Source) -> None:
        """Refuse a dataset that lacks a column which `reset` or the function of chat.environment needs."""
        columns = source.reward_columns
        if self.class_name:
            for name in required(partial(self.methods["reset"], None)):  # None stands for the instance
                if name not in columns | source.prompt_cell:
                    raise source.no_column(name, f"{self.class_name}.reset needs it. Add it, or rename the argument.")
        if self.user:
            try:
                inspect.signature(self.user).bind(**wanted(self.user, columns) | {"messages": []})
            except TypeError as error:
                raise UserError(
                    f"chat.environment cannot be called ({error}). It must take `messages`, and may take these "
                    f"columns of {source.path}: {', '.join(columns) or 'none'}."
                ) from None

    async def get_rewards(self, environments: list[Any]) -> list[Any]:
        """The class's `get_reward` as a reward function, which is given the instances."""
        by_instance = {id(env.instance): env for env in self.environments.values()}
        return await workers.gather(by_instance[id(instance)].get_reward() for instance in environments)

    async def close(self, episodes: list[Episode]) -> None:
        await asyncio.gather(*(self.environments[episode].close() for episode in episodes))
        for episode in episodes:
            del self.environments[episode]
        self.observed.clear()

    @contextmanager
    def closing(self) -> Iterator[None]:
        """Close the `environments` that the block leaves open, however it ends. SIGTERM takes effect after that."""
        terminated, can_interrupt = False, True

        def on_sigterm(*_: Any) -> None:
            nonlocal terminated, can_interrupt
            terminated = True
            if can_interrupt:
                can_interrupt = False
                raise KeyboardInterrupt  # which asyncio passes on, unlike an exception of our own

        handler = signal.signal(signal.SIGTERM, on_sigterm) if "close" in self.methods else None
        try:
            yield
        finally:
            can_interrupt = False
            if self.class_name:
                workers.run(self.close(list(self.environments)))
            if handler is not None:
                signal.signal(signal.SIGTERM, handler)
            self.environments, self.observed = {}, {}
            if terminated:
                signal.raise_signal(signal.SIGTERM)


class Environment:
    """One episode's side of the user's code, with its own instance of the class if the run has one."""

    def __init__(self, pool: EnvironmentPool, episode: Episode):
        self.pool = pool
        self.episode = episode
        self.thread = next(pool.threads)
        self.instance: Any = None
        self.unclosed: dict[int, Any] = {}  # that instance, and any that a late constructor has made, by id
        self.resetting: asyncio.Task[str | None] | None = None
        self.closing: asyncio.Task[None] | None = None
        self.rewards: list[Any] = []  # what `get_reward` gave, once it has
        self.metrics = {"tool_calls": 0, "tool_errors": 0, "tool_timeouts": 0}

    async def reset(self) -> Prompt:
        """Make the instance, and return the prompt with its text at the end. Each retry is on a fresh instance."""
        pool, prompt = self.pool, self.episode.prompt
        if not pool.class_name:
            return prompt

        async def attempt(_: int) -> str | None:
            self.resetting = asyncio.create_task(self._reset_instance())
            return await asyncio.shield(self.resetting)  # if the run stops, it may yet open what must be closed

        async def reset_anew() -> str:
            async with pool.slots:
                await self._close_instances()
                return await workers.retry(attempt, pool.infer.reward_retries, pool.infer.reward_pause) or ""

        text = await (pool.resets.run(reset_anew) if pool.concurrent else reset_anew())
        key = prompt.source, prompt.id, text
        if key not in pool.observed:
            try:
                pool.observed[key] = self.episode.encoder.with_observation(prompt, text)
            except BadPrompt as error:
                raise BadObservation(f"The prompt of {prompt.where} {error}.") from None
        return pool.observed[key]

    async def step(self, reply: Reply) -> list[Message]:
        """The results of the reply's tool calls, or else the user's next message, or else nothing.

        A reply that has ended the episode gets nothing: it was cut off, or it calls a tool in the last turn.
        """
        if self.episode.done:
            return []
        async with self.pool.slots:
            results = [await self._run_tool(call) for call in reply.calls]
            for result, call, call_id in zip(results, reply.calls, reply.call_ids, strict=True):
                if call:
                    result["tool_call_id"] = call_id
            return results or await self._users_turn()

    async def get_reward(self) -> Any:
        """When the scoring of a batch is retried, an instance that has answered is not asked again."""
        async with self.pool.slots:
            if not self.rewards:
                self.rewards.append(await self._call(self.instance.get_reward))
        return self.rewards[0]

    async def close(self) -> None:
        """It goes on even if the caller is cancelled, and the next caller waits for that."""
        self.closing = self.closing or asyncio.create_task(self._close())
        await asyncio.shield(self.closing)

    async def _close(self) -> None:
        """A reset under way is waited for. A tool is not, since `close` may be what ends it."""
        if self.resetting:
            with suppress(Exception):
                await asyncio.wait_for(self.resetting, RESET_GRACE_SECONDS)
        async with self.pool.slots:
            await self._close_instances()

    async def _reset_instance(self) -> str | None:
        pool, prompt = self.pool, self.episode.prompt

        def construct() -> Any:
            made = pool.make_instance()
            if not inspect.isawaitable(made):
                self.unclosed[id(made)] = made  # here, because nobody may be waiting for it any longer
            return made

        try:
            instance = self.instance = await self._ask(f"{pool.class_name}()", construct)
            self.unclosed[id(instance)] = instance
            row = deepcopy(wanted(instance.reset, prompt.columns | prompt.cell))
            return await self._ask_for_text(f"{pool.class_name}.reset", partial(instance.reset, **row))
        except EnvironmentFailed as error:
            await self._close_instances()
            if "close" not in pool.methods:
                error.add_note("Instances are not used again. One that connects to a server needs `close`.")
            raise

    async def _close_instances(self) -> None:
        self.instance = None  # one with no `close` may let go of its connection when it is collected
        while self.unclosed:
            _, instance = self.unclosed.popitem()
            if "close" in self.pool.methods:
                try:
                    await self._ask(f"{self.pool.class_name}.close", instance.close)
                except EnvironmentFailed as error:
                    log(f"warning: {error!s:.300}")

    async def _run_tool(self, call: ToolCall | None) -> Message:
        """The tool's result as a message. Whatever goes wrong is text for the model to read."""
        pool = self.pool
        self.metrics["tool_calls"] += 1
        if call is None:
            self.metrics["tool_errors"] += 1
            return self.episode.encoder.template.parser.malformed_notice()
        name = call["name"]
        try:
            if name not in pool.tools:
                raise LookupError(f"there is no such tool. The tools: {', '.join(pool.tools)}.")
            arguments = pool.tools[name].checked_arguments(call["arguments"])
            function = getattr(self.instance, name) if name in pool.methods else pool.tools[name].function
            result = await self._call(partial(function, **arguments))
        except workers.Overdue as error:
            self.metrics["tool_timeouts"] += 1
            result = f"Error: TimeoutError: {error}"
        except Exception as error:
            result = f"Error: {type(error).__name__}: {error}"
        message: Message = {"role": "tool", "name": tokenisable(name)}
        if parts := image_parts(result):
            parts = [part | {"text": self._readable(part["text"])} if "text" in part else part for part in parts]
            return message | messages.join_parts(parts, "tool", f"The tool {name}")
        text = as_text(join_parts(result, f"The tool {name}"))
        if text.startswith("Error:"):
            self.metrics["tool_errors"] += 1
            text = hide_likely(hide_known(text))  # not in other results, where such text may be part of the task
        return message | {"content": self._readable(text)}

    def _readable(self, text: str) -> str:
        text, limit = hide_known(text, passwords=False), self.pool.max_result_chars
        if limit and len(text) > limit:
            text = f"{text[:limit]}\n[Cut: {len(text) - limit} more characters.]"
        return tokenisable(text)

    async def _users_turn(self) -> list[Message]:
        pool, prompt = self.pool, self.episode.prompt
        if not (pool.user or "reply" in pool.methods):
            return []
        # The user's code gets a copy that it may change. For a long conversation, pickle is far faster than deepcopy.
        copy = pickle.loads(pickle.dumps([*prompt.content, *self.episode.messages]))
        if pool.user:
            columns = deepcopy(wanted(pool.user, prompt.columns | {"rendered_prompt": prompt.text}))
            text = await self._ask_for_text("chat.environment", partial(pool.user, **columns | {"messages": copy}))
        else:
            text = await self._ask_for_text(f"{pool.class_name}.reply", partial(self.instance.reply, copy))
        return [] if text is None else [{"role": "user", "content": text}]

    async def _ask_for_text(self, name: str, function: Callable[[], Any]) -> str | None:
        text = join_parts(await self._ask(name, function), name)
        if not isinstance(text, str | None):
            raise UserError(f"{name} returned {text!r:.80}. Return text for the model to read, or None.")
        return text and tokenisable(hide_known(text, passwords=False))

    async def _ask(self, name: str, function: Callable[[], Any]) -> Any:
        """A call that the model has not made, so that its failure is not for the model to read."""
        where = self.episode.prompt.where
        try:
            return await self._call(function)
        except workers.Overdue as error:
            raise EnvironmentFailed(f"{name} gave {error} on {where}. Fix it, or raise environment.timeout") from error
        except Exception as error:
            raise EnvironmentFailed(f"{name} raised {type(error).__name__} on {where}: {error}") from error

    async def _call(self, function: Callable[[], Any]) -> Any:
        late = f"On {self.episode.prompt.where}, a call of the environment took longer than environment.timeout."
        return await workers.call(function, self.thread, self.pool.timeout, late)
