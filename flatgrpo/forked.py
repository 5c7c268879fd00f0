# TRANSITION
"""Call a function on many items in forked helper processes, which stay for the next call and die with this one.

Threads would not do. math-verify and many graders bound their time with signals, which fail off the main thread,
and a grader that catches the failure scores 0 without a word. A thread that hangs cannot be stopped, either.
"""

import contextlib
import fcntl
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn

import psutil

PATIENCE = 0.03  # seconds without a result before another helper starts, so a quick function needs only one


@dataclass
class Failure:
    """In place of a result: the function raised, ran out of time or ended its process."""

    what: str
    trace: str = ""


@dataclass(eq=False)
class Helper:
    pid: int
    function: Callable[[Any], Any]
    connection: Connection
    lifeline: int  # the end of a pipe that only this process holds


_helpers: list[Helper] = []
_lock = threading.Lock()


def call_each(
    function: Callable[[Any], Any], items: Sequence[Any], timeout: float, concurrency: int, keep_going: bool = False
) -> list[Any]:
    """The result or Failure of each item. Its time counts from its own start. A Failure leaves the rest None."""
    results: list[Any] = [None] * len(items)
    waiting = list(reversed(range(len(items))))
    busy: dict[Helper, tuple[int, float]] = {}  # the item, and when it is overdue
    with _lock:
        try:
            stalled = False
            while waiting or busy:
                idle = [helper for helper in _helpers if helper.function is function and helper not in busy]
                if waiting and not idle and (not busy or (stalled and len(busy) < concurrency and _spare_core(busy))):
                    idle = [_start(function)]
                for helper in idle[: min(len(waiting), concurrency - len(busy))]:
                    busy[helper] = waiting[-1], time.monotonic() + timeout
                    helper.connection.send(items[waiting.pop()])
                ready = wait([helper.connection for helper in busy], PATIENCE)
                stalled = not ready
                for helper, (index, overdue) in list(busy.items()):
                    if helper.connection in ready or time.monotonic() > overdue:
                        results[index] = _receive(helper, timeout)
                        del busy[helper]
                        if isinstance(results[index], Failure) and not keep_going:
                            return results
            return results
        finally:
            for helper in busy:  # or its result would be taken for that of a later item
                _stop(helper)


def stop_all() -> None:
    """They hold copies of every pipe and socket that was open when they were forked."""
    with _lock:
        for helper in list(_helpers):
            _stop(helper)


def _spare_core(busy: dict[Helper, Any]) -> bool:
    """Helpers that compute must not crowd each other out: a grader's own time limit would fail right answers."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return sum(psutil.Process(helper.pid).status() == psutil.STATUS_RUNNING for helper in busy) < cores


def _receive(helper: Helper, timeout: float) -> Any:
    if not helper.connection.poll():
        _stop(helper)
        return Failure(f"did not return in {timeout:g} s")
    try:
        return helper.connection.recv()
    except (EOFError, OSError):
        return Failure(f"ended its process with status {_stop(helper)}")


def _start(function: Callable[[Any], Any]) -> Helper:
    near, far = Pipe()
    watched, lifeline = os.pipe()
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        near.close()
        os.close(lifeline)
        _serve(function, far, watched)
    far.close()
    os.close(watched)
    _helpers.append(Helper(pid, function, near, lifeline))
    return _helpers[-1]


def _stop(helper: Helper) -> int:
    _helpers.remove(helper)
    os.kill(helper.pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(helper.pid, signal.SIGKILL)
    helper.connection.close()
    os.close(helper.lifeline)
    return os.waitstatus_to_exitcode(os.waitpid(helper.pid, 0)[1])


def _serve(function: Callable[[Any], Any], connection: Connection, watched: int) -> NoReturn:
    try:
        # When the parent's end closes, the kernel sends SIGIO, which ends us and whatever we started, even in C code.
        os.setsid()
        fcntl.fcntl(watched, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP's threads did not come along, and it would wait for them
        while True:
            item = connection.recv()
            try:
                result = function(item)
            except BaseException as error:
                result = Failure(f"raised {type(error).__name__}: {error}", traceback.format_exc())
            sys.stdout.flush()
            connection.send(result)
    finally:
        os._exit(1)


def _forget() -> None:
    """A fork must not talk to its parent's helpers, or keep them alive."""
    global _lock
    _lock = threading.Lock()
    while _helpers:
        helper = _helpers.pop()
        helper.connection.close()
        os.close(helper.lifeline)


os.register_at_fork(after_in_child=_forget)
