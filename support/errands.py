"""Wait for a user's functions, async or on threads, while this thread has other work. All share one event loop."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

THREAD = "flatgrpo-errand"


@dataclass
class Runner:
    threads: ThreadPoolExecutor | None  # with none, an errand is done at once, on this thread
    under_way: dict[asyncio.Future[Any], Hashable] = field(default_factory=dict)
    done: list[tuple[Any, Any]] = field(default_factory=list)


@contextmanager
def runner(concurrency: int) -> Iterator[Runner]:
    threads = ThreadPoolExecutor(concurrency, THREAD) if concurrency > 1 else None
    try:
        yield Runner(threads)
    finally:
        if threads:
            threads.shutdown(wait=False, cancel_futures=True)


def send(running: Runner, key: Hashable, errand: Callable[[], Any]) -> None:
    if running.threads:
        running.under_way[event_loop().run_in_executor(running.threads, errand)] = key
    else:
        running.done.append((key, errand()))


def collect(running: Runner, wait: bool) -> list[tuple[Any, Any]]:
    """The key and result of each errand that has ended; with `wait` at least one. The loop runs only meanwhile."""
    if running.under_way:
        awaited(asyncio.wait(running.under_way, timeout=None if wait else 0.001, return_when=asyncio.FIRST_COMPLETED))
        running.done += [(running.under_way.pop(x), x.result()) for x in list(running.under_way) if x.done()]
    done, running.done = running.done, []
    return done


def event_loop() -> asyncio.AbstractEventLoop:
    """One for the life of a process, because async clients bind themselves to the first that they meet."""
    return _loop(os.getpid())


@cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


def awaited(result: Any) -> Any:
    """What a user's function returned, once it is there. If the wait is interrupted, the work is cancelled."""
    if not inspect.isawaitable(result):
        return result
    if threading.current_thread().name.startswith(THREAD):
        return asyncio.run_coroutine_threadsafe(contained(result), event_loop()).result()
    task = asyncio.ensure_future(result, loop=event_loop())
    try:
        return event_loop().run_until_complete(task)
    except asyncio.CancelledError as error:  # no Exception, so callers would not take it for the function's failure
        raise RuntimeError("it was cancelled") from error
    finally:
        task.cancel()


async def contained(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except SystemExit as error:  # it would stop the loop under all the others
        raise RuntimeError(f"exit({error.code!r})") from error
