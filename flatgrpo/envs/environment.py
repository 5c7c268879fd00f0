"""The other side of an episode: it opens the conversation, answers the model's tool calls, and plays the user.

A run may name a class (`environment.name`, in the shape of TRL's `environment_factory`), functions that are tools
(`chat.tools`), and a function that writes the user's turns (`chat.environment`). `EnvironmentPool` loads whichever
there are, and gives each episode an `Environment` that calls them. With none, the episode ends after its first turn.

An episode's plain functions all run on one thread, as an sqlite connection needs, and episodes run side by side on a
bounded pool of threads. With a concurrency of 1, they all run on the main thread.
"""

import asyncio
import copy
import inspect
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import repeat
from types import MethodType
from typing import Any

from flatgrpo import workers
from flatgrpo.chat.replies import Message, Reply, ToolCall, tool_name
from flatgrpo.config import Config
from flatgrpo.envs.tools import Tool, as_text, describe, join_parts, tokenisable
from flatgrpo.errors import UserError, log
from flatgrpo.prompts.source import BadPrompt, Encoder, Prompt, Source
from flatgrpo.user_code import load_function, required, wanted

NOT_TOOLS = ("reset", "get_reward", "reply", "close")
RESET_GRACE_SECONDS = 20  # for a reset that is under way when the run stops. run.py waits a little longer.


class EnvironmentFailed(RuntimeError):
    """An episode cannot be scored. `infer.on_reward_error` says whether that ends the run."""


class BadObservation(EnvironmentFailed, UserError):
    """The model cannot read the prompt that `reset` has made."""


class EnvironmentPool:
    """The user's class and functions, their limits, and the environments that are open now."""

    def __init__(self, config: Config):
        self.infer, settings = config.infer, config.environment
        self.tools: dict[str, Tool] = {}
        for spec in config.chat.tools:
            function = load_function(spec, "chat.tools")
            schema = describe(function, f"{spec} of chat.tools")
            if tool_name(schema) in self.tools:
                raise UserError(f'chat.tools has two functions called "{tool_name(schema)}". Rename one.')
            self.tools[tool_name(schema)] = Tool(function, schema)

        self.has_class = bool(settings.name)
        self.class_name = ""
        self.methods: dict[str, Callable[..., Any]] = {}  # unbound
        if self.has_class:
            self._load_class(settings.name, settings.kwargs)

        self.user_spec = config.chat.environment
        self.user = load_function(self.user_spec, "chat.environment") if self.user_spec else None
        if self.user and "reply" in self.methods:
            raise UserError(
                f"chat.environment and {self.class_name}.reply would both write the user's turns. Remove one."
            )

        # Plain functions were not written for threads or limits, so they get them only when the settings ask.
        limits: dict[str, Any] = {"concurrency": config.chat.concurrency}
        if self.has_class:
            limits = {"concurrency": sys.maxsize, "timeout": 60.0, "max_result_chars": 10_000}
        limits |= {key: value for key, value in settings if value != "auto"}
        self.timeout, self.max_result_chars = limits.get("timeout"), limits.get("max_result_chars")
        self.concurrent = limits["concurrency"] > 1
        self.slots = asyncio.Semaphore(limits["concurrency"])
        self.max_threads = max(workers.MAX_THREADS, 0 if settings.concurrency == "auto" else settings.concurrency)

        self.environments: dict[Any, Environment] = {}  # by episode, until they are closed
        self.observed: dict[tuple[int, str], Prompt] = {}  # so that a group renders an equal text of `reset` once

    def _load_class(self, spec: str, kwargs: dict[str, Any]) -> None:
        factory = load_function(spec, "environment.name")
        try:
            inspect.signature(factory).bind(**kwargs)
        except TypeError as error:
            raise UserError(
                f"environment.name cannot be called with {kwargs} ({error}). Fix environment.kwargs."
            ) from None
        self.make_instance = lambda: factory(**copy.deepcopy(kwargs))  # no two instances share a list
        cls = factory if isinstance(factory, type) else workers.run(_class_made_by(self.make_instance))
        self.class_name = cls.__name__
        self.methods = dict(inspect.getmembers(cls, inspect.isfunction))  # on an instance, this would run properties
        if "reset" not in self.methods:
            raise UserError(f"The environment {cls.__name__} has no method reset. Add `def reset(self, **row): ...`.")
        for name, function in self.methods.items():
            if name.startswith("_") or name in NOT_TOOLS:
                continue
            if name in self.tools:
                raise UserError(f'"{name}" is both in chat.tools and a method of {spec}. Rename one.')
            if not isinstance(inspect.getattr_static(cls, name), staticmethod):
                function = MethodType(function, cls)  # hides its first argument, whatever that is called
            label = f"the method {name} of the environment {cls.__name__}"
            schema = describe(function, label, ' If it is no tool, start its name with "_".')
            schema["function"]["name"] = name  # a decorator may have lost it
            self.tools[name] = Tool(function, schema, is_method=True)

    def check_columns(self, source: Source) -> None:
        """Refuse a dataset that lacks a column which `reset` or the function of chat.environment needs."""
        if self.has_class:
            for name in required(partial(self.methods["reset"], None)):  # None stands for the instance
                if name not in source.reward_columns | source.prompt_cell:
                    raise source.no_column(name, f"{self.class_name}.reset needs it. Add it, or rename the argument.")
        if self.user:
            try:
                inspect.signature(self.user).bind(**wanted(self.user, source.reward_columns) | {"messages": []})
            except TypeError as error:
                raise UserError(
                    f"chat.environment cannot be called ({error}). It must take `messages`, and may take these "
                    f"columns of {source.path}: {', '.join(source.reward_columns) or 'none'}."
                ) from None

    def open(self, episodes: list[Any], encoder: Encoder) -> None:
        """Give each episode an environment. Call this within `closing`."""
        threads = workers.thread_pool(self.max_threads) if self.concurrent else repeat(workers.MAIN)
        for episode in episodes:
            self.environments[episode] = Environment(self, episode.prompt, encoder, next(threads))

    async def get_rewards(self, environments: list[Any]) -> list[Any]:
        """The class's `get_reward` as a reward function, which is given the instances."""
        by_instance = {id(env.instance): env for env in self.environments.values()}
        calls = (by_instance[id(instance)].get_reward() for instance in environments)
        results = await asyncio.gather(*calls, return_exceptions=True)  # none is left running when we retry
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results

    @contextmanager
    def closing(self) -> Iterator[None]:
        """Close the environments that the block opens, however it ends. SIGTERM takes effect only after that."""
        terminated, can_interrupt = False, True

        def on_sigterm(*_: Any) -> None:
            nonlocal terminated, can_interrupt
            terminated = True
            if can_interrupt:
                can_interrupt = False
                raise KeyboardInterrupt  # which asyncio passes on, unlike an exception of our own

        async def close_all() -> None:
            await asyncio.gather(*(env.close() for env in self.environments.values()))

        if "close" in self.methods and threading.current_thread() is threading.main_thread():
            _replaced_handlers.append(signal.signal(signal.SIGTERM, on_sigterm))
        try:
            yield
        finally:
            can_interrupt = False
            if self.has_class:
                workers.run(close_all())
            self.environments, self.observed = {}, {}
            _restore_sigterm()
            if terminated:
                signal.raise_signal(signal.SIGTERM)


class Environment:
    """One episode's side of the user's code, with its own instance of the class if the run has one."""

    def __init__(self, pool: EnvironmentPool, prompt: Prompt, encoder: Encoder, thread: workers.Thread):
        self.pool = pool
        self.prompt = prompt
        self.encoder = encoder
        self.thread = thread
        self.instance: Any = None
        self.unclosed: dict[int, Any] = {}  # that instance, and any that a late constructor has made, by id
        self.resetting: asyncio.Task[Any] | None = None
        self.rewards: list[Any] = []  # what `get_reward` gave, once it has
        self.metrics = {"tool_calls": 0, "tool_errors": 0, "tool_timeouts": 0}

    async def reset(self) -> Prompt:
        """Make the instance, and return the prompt with its text at the end. Each retry is on a fresh instance."""
        pool = self.pool
        if not pool.has_class:
            return self.prompt

        async def attempt(_: int) -> Any:
            self.resetting = asyncio.create_task(self._reset_instance())
            return await asyncio.shield(self.resetting)  # if the run stops, it may yet open what must be closed

        async with pool.slots:
            result = await workers.retry(attempt, pool.infer.reward_retries, pool.infer.reward_pause)
        text = join_parts(result, f"{pool.class_name}.reset")
        if not isinstance(text, str | None):
            raise UserError(f"{pool.class_name}.reset returned {result!r:.80}. Return text for the prompt, or None.")
        key = id(self.prompt), tokenisable(text or "")
        if key not in pool.observed:
            try:
                pool.observed[key] = self.encoder.with_observation(self.prompt, key[1])
            except BadPrompt as error:
                raise BadObservation(f"The prompt of {self.prompt.where} {error}.") from None
        self.prompt = pool.observed[key]
        return self.prompt

    async def step(self, reply: Reply, messages: list[Message]) -> list[Message]:
        """The results of the reply's tool calls, or else the user's next message, or else nothing.

        `messages` are those after the prompt, up to and with the reply.
        """
        async with self.pool.slots:
            if not reply.calls:
                return await self._users_turn(messages)
            results = [await self._run_tool(call) for call in reply.calls]
        self.metrics["tool_calls"] += len(results)
        self.metrics["tool_errors"] += sum(result["content"].startswith("Error:") for result in results)
        return results

    async def get_reward(self) -> Any:
        """When the scoring of a batch is retried, an instance that has answered is not asked again."""
        async with self.pool.slots:
            if not self.rewards:
                self.rewards.append(await self._call(self.instance.get_reward))
        return self.rewards[0]

    async def close(self) -> None:
        """A reset under way is waited for. A tool is not, since `close` may be what ends it."""
        if self.resetting:
            with suppress(Exception):
                await asyncio.wait_for(self.resetting, RESET_GRACE_SECONDS)
        async with self.pool.slots:
            await self._close_instances()

    async def _reset_instance(self) -> Any:
        def construct() -> Any:
            made = self.pool.make_instance()
            if not inspect.isawaitable(made):
                self.unclosed[id(made)] = made  # here, because nobody may be waiting for it any longer
            return made

        name = self.pool.class_name
        try:
            instance = self.instance = await self._ask(f"{name}()", construct)
            self.unclosed[id(instance)] = instance
            row = copy.deepcopy(wanted(instance.reset, self.prompt.columns | self.prompt.cell))
            return await self._ask(f"{name}.reset", partial(instance.reset, **row))
        except EnvironmentFailed as error:
            await self._close_instances()
            if "close" not in self.pool.methods:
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
        if call is None:
            return dict(self.encoder.template.parser.malformed_notice)
        name, tools, limit = call["name"], self.pool.tools, self.pool.max_result_chars
        try:
            if name not in tools:
                raise LookupError(f"there is no such tool. The tools: {', '.join(tools)}.")
            tools[name].check_arguments(call["arguments"])
            function = getattr(self.instance, name) if tools[name].is_method else tools[name].function
            result = await self._call(partial(function, **copy.deepcopy(call["arguments"])))
        except workers.Overdue as error:
            self.metrics["tool_timeouts"] += 1
            result = f"Error: TimeoutError: {error}"
        except Exception as error:
            result = f"Error: {type(error).__name__}: {error}"
        text = as_text(join_parts(result, f"The tool {name}"))
        if limit and len(text) > limit:
            text = f"{text[:limit]}\n[Cut: {len(text) - limit} more characters.]"
        return {"role": "tool", "name": tokenisable(name), "content": tokenisable(text)}

    async def _users_turn(self, messages: list[Message]) -> list[Message]:
        pool, prompt = self.pool, self.prompt
        if not (pool.user or "reply" in pool.methods):
            return []
        # The user's code gets a copy that it may change. For a long conversation, pickle is far faster than deepcopy.
        conversation = pickle.loads(pickle.dumps([*prompt.content, *messages]))
        if pool.user:
            columns = copy.deepcopy(wanted(pool.user, prompt.columns | {"rendered_prompt": prompt.text}))
            name = f"chat.environment, {pool.user_spec},"
            text = await self._ask(name, partial(pool.user, **columns | {"messages": conversation}))
        else:
            name = f"{pool.class_name}.reply"
            text = await self._ask(name, partial(self.instance.reply, conversation))
        if not isinstance(text, str | None):
            raise UserError(f"{name} returned {text!r:.80}. Return the user's next message as text, or None to end.")
        return [] if text is None else [{"role": "user", "content": tokenisable(text)}]

    async def _ask(self, name: str, function: Callable[[], Any]) -> Any:
        """A call that the model has not made, so that its failure is not for the model to read."""
        try:
            return await self._call(function)
        except workers.Overdue as error:
            way_out = "Fix it, or raise environment.timeout"
            raise EnvironmentFailed(f"{name} raised TimeoutError on {self.prompt.where}: {error}. {way_out}") from error
        except Exception as error:
            raise EnvironmentFailed(f"{name} raised {type(error).__name__} on {self.prompt.where}: {error}") from error

    async def _call(self, function: Callable[[], Any]) -> Any:
        timeout = self.pool.timeout
        late = f"On {self.prompt.where}, a call of the environment took over {timeout or 0:g} s."
        return await workers.call(function, self.thread, timeout, late)


async def _class_made_by(factory: Callable[[], Any]) -> type:
    instance = await workers.call(factory)
    with suppress(Exception):  # it may have no `close`, or one that counts on `reset`
        await workers.call(instance.close)
    return type(instance)


_replaced_handlers: list[Any] = []  # the SIGTERM handler that `closing` has replaced, if it has


def _restore_sigterm() -> None:
    if _replaced_handlers:
        signal.signal(signal.SIGTERM, _replaced_handlers.pop())


os.register_at_fork(after_in_child=_restore_sigterm)  # or a tool could not `terminate()` a process that it has forked
