"""The other side of an episode: its own instance of the environment class, and every call of the user's code for it.

An episode's calls run one after the other, on a thread of its own, and episodes run side by side. With a concurrency
of 1, all run on the main thread.
"""

import copy
import inspect
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from flatgrpo import deadline, forked, workers as errands
from flatgrpo.chat import parsing as toolcalls
from flatgrpo.config import Config
from flatgrpo.envs.environment import Kind
from flatgrpo.errors import UserError, log
from flatgrpo.prompts.sources import Prompt
from flatgrpo.rewards import retries
from flatgrpo.user_code import wanted

TIMEOUT, MAX_RESULT_CHARS = 60.0, 10_000  # what "auto" is for a class
RESET_GRACE_SECONDS = 20  # for a reset under way when the run stops. run.py waits a little longer.
_sigterm_before: list[Any] = []  # the handler that `closing` stands in for


@dataclass(eq=False)
class Session:
    stage: "Stage"
    episode: Any  # an Episode
    lane: errands.Lane = field(default_factory=errands.Lane)
    instance: Any = None
    unclosed: list[Any] = field(default_factory=list)  # that one, and any that a late constructor has made
    resetting: threading.Lock = field(default_factory=threading.Lock)
    over: threading.Event = field(default_factory=threading.Event)
    timeouts: int = 0
    reward: list[Any] = field(default_factory=list)  # what `get_reward` gave, once it has


@dataclass
class Stage:
    kind: Kind | None = None
    concurrency: int = 1
    timeout: float | None = None
    max_result_chars: int | None = None
    sessions: list[Session] = field(default_factory=list)  # those of a class that are still to be closed


class Failed(RuntimeError):
    """An episode's environment did, so that it cannot be scored."""


def make_stage(kind: Kind | None, config: Config) -> Stage:
    """Plain functions were not written for threads or limits, so they get them only when asked."""
    usual = (sys.maxsize, TIMEOUT, MAX_RESULT_CHARS) if kind else (config.chat.concurrency, None, None)
    given = config.environment.concurrency, config.environment.timeout, config.environment.max_result_chars
    chosen: list[Any] = [default if value == "auto" else value for value, default in zip(given, usual, strict=True)]
    return Stage(kind, *chosen)


def begin(stage: Stage, episode: Any) -> Session:
    session = Session(stage, episode)
    if stage.kind:
        stage.sessions.append(session)
    return session


def call(session: Session, function: Callable[[], Any]) -> Any:
    """The function's result, awaited if need be. TimeoutError if it is late."""
    seconds, where = session.stage.timeout, session.episode.where
    try:
        if session.stage.concurrency > 1:
            return errands.on_lane(session.lane, function, seconds)
        if seconds is None:
            return errands.awaited(function())
        with deadline.limit(seconds, f"On {where}, a call of the environment took over {seconds:g} s."):
            return errands.awaited(function())
    except (errands.Abandoned, deadline.Overdue):
        session.timeouts += 1
        raise TimeoutError(f"no answer in {seconds:g} s") from None


def ask(session: Session, name: str, function: Callable[[], Any]) -> Any:
    """A call that the model has not made, so that its failure is not the model's to read."""
    before = session.timeouts
    try:
        return call(session, function)
    except (Exception, SystemExit) as error:
        way_out = ". Fix it, or raise environment.timeout" * (session.timeouts > before)
        raise Failed(f"{name} raised {type(error).__name__} on {session.episode.where}: {error}{way_out}") from error


def reset(session: Session, prompt: Prompt, config: Config) -> str:
    """Make the session's instance, and return its text for the prompt. Each retry is on a fresh instance."""
    kind, infer, tried = session.stage.kind, config.infer, 0
    assert kind is not None
    row = {name: value for name, value in prompt.columns.items() if name != "rendered_prompt"} | prompt.cell

    def make() -> Any:
        if not inspect.isawaitable(made := kind.make()):
            session.unclosed.append(made)  # here, in case nobody waits for it any longer
        return made

    with session.resetting:
        while True:
            if session.over.is_set():
                return ""
            try:
                instance = session.instance = ask(session, f"{kind.name}()", make)
                if not any(made is instance for made in session.unclosed):
                    session.unclosed.append(instance)
                arguments = copy.deepcopy(wanted(instance.reset, row))
                found = ask(session, f"{kind.name}.reset", partial(instance.reset, **arguments))
                break
            except Failed as error:
                _close(session)
                if (tried := tried + 1) > infer.reward_retries:
                    if "close" not in kind.methods:
                        error.add_note("Instances are not used again. One that connects to a server needs `close`.")
                    raise
                seconds = retries.pause_after(tried, infer.reward_pause)
                log(f"{error!s:.300}; retry {tried} of {infer.reward_retries} in {seconds:g} s.")
                session.over.wait(seconds)
    session.timeouts = 0  # from here on they are the tools'
    if not isinstance(text := toolcalls.joined(found, f"{kind.name}.reset"), str | None):
        raise UserError(f"{kind.name}.reset returned {found!r:.80}. Return text for the prompt, or None.")
    return toolcalls.tokenisable(text or "")


def own_rewards(stage: Stage, environments: list[Any]) -> list[Any]:
    """`get_reward` as a reward function. A retry asks only the instances that have not answered."""
    sessions = {id(session.instance): session for session in stage.sessions}

    def get(session: Session) -> Exception | SystemExit | None:
        try:
            session.reward = session.reward or [call(session, session.instance.get_reward)]
        except (Exception, SystemExit) as error:
            return error
        return None

    asked = [sessions[id(instance)] for instance in environments]
    for error in filter(None, errands.each([partial(get, session) for session in asked], stage.concurrency)):
        raise error
    return [session.reward[0] for session in asked]


@contextmanager
def closing(stage: Stage) -> Iterator[None]:
    """Close every instance that the block has made, however it ends. SIGTERM takes effect only after that."""
    guard = stage.kind and "close" in stage.kind.methods and threading.current_thread() is threading.main_thread()
    terminated, ending = False, False

    def on_sigterm(*_: Any) -> None:
        nonlocal terminated
        terminated = True
        if not ending:
            raise KeyboardInterrupt  # which asyncio passes on, unlike an exception of our own

    if guard:
        _sigterm_before.append(signal.signal(signal.SIGTERM, on_sigterm))
    try:
        yield
    finally:
        ending, sessions, stage.sessions = True, stage.sessions, []
        for session in sessions:
            session.over.set()
        if sessions:
            forked.stop_all()  # or a shell would not see its input end, nor a server its client go
        errands.each([partial(_end, session) for session in sessions], stage.concurrency if sessions else 1)
        if guard:
            _restore_sigterm()
        if terminated:
            os.kill(os.getpid(), signal.SIGTERM)


def _restore_sigterm() -> None:
    if _sigterm_before:
        signal.signal(signal.SIGTERM, _sigterm_before.pop())


os.register_at_fork(after_in_child=_restore_sigterm)  # or a tool could not `terminate()` a process that it has forked


def _end(session: Session) -> None:
    """A reset under way may yet open what is to be closed. A tool is not waited for: `close` may be what ends it."""
    if session.resetting.acquire(timeout=RESET_GRACE_SECONDS):
        session.resetting.release()
    _close(session)
    session.episode.instance = None  # one with no `close` may let go of its connection when it is collected
    errands.release(session.lane)


def _close(session: Session) -> None:
    session.instance, kind = None, session.stage.kind
    while session.unclosed:
        instance = session.unclosed.pop()
        if kind and "close" in kind.methods:
            try:
                ask(session, f"{kind.name}.close", instance.close)
            except Failed as error:
                log(f"warning: {error!s:.300}")
