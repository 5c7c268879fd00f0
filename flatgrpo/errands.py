# TRANSITION
"""Wait for a user's functions, async or on threads, while this thread has other work. All share one event loop.

Every thread here is a daemon, so a call that never returns does not keep the process alive.
"""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from flatgrpo.errors import log

LOOP_GRACE_SECONDS = 5  # for the event loop to come to rest


class Abandoned(Exception):
    """A call has not returned in time."""


@dataclass
class Runner:
    places: threading.Semaphore | None  # with none, an errand is done at once, on this thread
    under_way: int = 0
    done: SimpleQueue[tuple[Any, Future[Any]]] = field(default_factory=SimpleQueue)
    over: bool = False


@dataclass
class Lane:
    """One thread for a series of calls, as an sqlite connection needs. While it is stuck, another takes over."""

    jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] | None = None
    last: Future[Any] | None = None


@contextmanager
def runner(concurrency: int) -> Iterator[Runner]:
    """For errands, of which so many run at once. With more than one, the event loop has a thread meanwhile."""
    running = Runner(threading.Semaphore(concurrency) if concurrency > 1 else None)
    with _loop_beside() if running.places else nullcontext():
        try:
            yield running
        finally:
            running.over = True


def send(running: Runner, key: Hashable, errand: Callable[[], Any]) -> None:
    result: Future[Any] = Future()

    def work() -> None:
        with running.places or nullcontext():
            if not running.over:
                _settle(result, errand)
        running.done.put((key, result))

    running.under_way += 1
    if running.places:
        threading.Thread(target=work, daemon=True).start()
    else:
        result.set_result(errand())
        running.done.put((key, result))


def collect(running: Runner, wait: bool) -> list[tuple[Any, Any]]:
    """The key and result of each errand that has ended; with `wait` at least one, if any is under way."""
    ended: list[tuple[Any, Future[Any]]] = []
    while running.under_way and (not running.done.empty() or (wait and not ended)):
        ended.append(running.done.get())
        running.under_way -= 1
    return [(key, result.result()) for key, result in ended]


def each(errands: list[Callable[[], Any]], concurrency: int) -> list[Any]:
    """The results, in order."""
    results: dict[int, Any] = {}
    with runner(concurrency) as running:
        for index, errand in enumerate(errands):
            send(running, index, errand)
        while running.under_way:
            results |= collect(running, wait=True)
    return [results[index] for index in range(len(errands))]


def on_lane(lane: Lane, function: Callable[[], Any], seconds: float | None) -> Any:
    """Within an errand on a thread: the function's result, awaited if need be. A late coroutine is cancelled."""
    start = time.monotonic()
    if lane.jobs is None or (lane.last and not lane.last.done()):
        release(lane)
        lane.jobs = SimpleQueue()
        threading.Thread(target=_serve, args=(lane.jobs,), daemon=True).start()

    def in_time(future: Future[Any]) -> Any:
        if not futures.wait([future], seconds and max(0.0, start + seconds - time.monotonic())).done:
            raise Abandoned
        return future.result()

    called: Future[Any] = Future()
    lane.last = called
    lane.jobs.put((called, function))
    if not inspect.isawaitable(result := in_time(called)):
        return result
    waited_for = asyncio.run_coroutine_threadsafe(contained(result), event_loop())
    try:
        return in_time(waited_for)
    finally:
        waited_for.cancel()


def release(lane: Lane) -> None:
    """Let its thread end, once it is free."""
    jobs, lane.jobs = lane.jobs, None
    if jobs is not None:
        jobs.put(None)


def _serve(jobs: SimpleQueue[Any]) -> None:
    for result, function in iter(jobs.get, None):
        _settle(result, function)


def _settle(result: Future[Any], function: Callable[[], Any]) -> None:
    try:
        result.set_result(function())
    except BaseException as error:
        result.set_exception(error)


@contextmanager
def _loop_beside() -> Iterator[None]:
    """Or async calls would stand still, and run out of time, during each pass of the model."""
    loop = event_loop()
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join(LOOP_GRACE_SECONDS)
        if thread.is_alive():
            from flatgrpo import workers

            workers.event_loop.cache_clear()
            log(
                "warning: an async function blocks the event loop, which holds up all others. A new loop takes over. "
                "Make a function that blocks a plain one."
            )


def event_loop() -> asyncio.AbstractEventLoop:
    from flatgrpo import workers

    return workers.event_loop()


def awaited(result: Any) -> Any:
    """What a user's function returned, once it is there. If the wait is interrupted, the work is cancelled."""
    if not inspect.isawaitable(result):
        return result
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
