"""How a user's code runs: tools, environments and rewards, plain or async, with time limits and retries.

There is one event loop for the life of the process. `run` drives it on the main thread, and coroutines reach the user's
code by `call`:

    async def greet(instance, thread):
        return await call(instance.greet, thread, timeout=60)

    run(greet(instance, next(thread_pool())))

A plain function runs outside the loop: on the main thread, where signals work, or on a thread of a pool. Code that
should use several cores, or that may have to be killed, runs in a `ProcessPool`.
"""

import asyncio
import contextvars
import inspect
import itertools
import math
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import recv_handle, send_handle
from queue import SimpleQueue
from typing import Any, TypeVar

import psutil

from flatgrpo import PACKAGE
from flatgrpo.errors import UserError, log, printable
from flatgrpo.watchdog import Notes, watching

MAX_THREADS = 256  # in a pool, unless the user asks for more calls at once
LONGEST_PAUSE = 300  # seconds before a retry
PATIENCE = 0.03  # seconds without a result before another worker process starts, so a quick function needs only one
T = TypeVar("T")


class Thread:
    """Runs plain functions one at a time, always on the same thread, as an sqlite connection needs.

    It is a daemon thread, so a call that never returns does not keep the process alive. While such a call lasts, a new
    thread takes over.
    """

    def __init__(self) -> None:
        self.turn = asyncio.Lock()  # a caller waits here, before its time limit starts
        self.jobs: SimpleQueue[Any] = SimpleQueue()
        self.last: Future[Any] | None = None

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        if self is MAIN:
            event_loop().stop()  # `run` does the main thread's jobs, and may have to come out of the loop for that
        elif self.last is None or self.last.running():
            self.jobs = SimpleQueue()
            threading.Thread(target=_serve_jobs, args=[self.jobs], daemon=True).start()
            weakref.finalize(self, self.jobs.put, None)  # the thread ends once nothing is pinned to it
        self.last = Future()
        self.jobs.put(partial(contextvars.copy_context().run, _settle, self.last, function))
        return self.last


MAIN = Thread()


def thread_pool(size: int = MAX_THREADS) -> Iterator[Thread]:
    """Threads to pin instances to. The first `size` instances get one each, and later ones share those."""
    return itertools.cycle(Thread() for _ in range(size))


def _serve_jobs(jobs: SimpleQueue[Any]) -> None:
    while job := jobs.get():
        job()
        del job  # or an idle thread would keep the instance alive


def _settle(future: Future[Any], function: Callable[[], Any]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        result = function()
    except KeyboardInterrupt:
        future.set_exception(asyncio.CancelledError())
        raise
    except StopIteration:  # asyncio cannot carry it, and the caller would wait for ever
        future.set_exception(RuntimeError("StopIteration"))
    except BaseException as error:
        future.set_exception(error)
    else:  # outside the `try`, where Ctrl-C at this moment would settle the future twice
        future.set_result(result)


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One for the life of the process, because async clients bind themselves to the first that they meet."""
    return asyncio.new_event_loop()


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine. This thread takes turns at the event loop and at the plain functions that are sent to MAIN.

    So async code too can use signals and be interrupted. Ctrl-C cancels the coroutine, and is raised once that has
    cleaned up. A second one is raised at once.
    """
    signal.signal(signal.SIGUSR2, _interrupt)
    loop = event_loop()
    task = loop.create_task(coroutine)
    task.add_done_callback(lambda _: loop.stop())
    interrupt = None
    while True:
        try:
            with no_alarm_left():
                while not task.done():
                    if MAIN.jobs.empty():
                        with suppress(SystemExit):  # asyncio lets it out of a task, but the task has it too
                            loop.run_forever()  # until the task is done or MAIN has a job
                    else:
                        MAIN.jobs.get()()
            break
        except KeyboardInterrupt as error:
            if interrupt is None:
                interrupt = error
                loop.call_soon_threadsafe(task.cancel)
            elif error is not interrupt:  # asyncio raises the same one again for each task that it passes through
                raise
    if interrupt:
        raise interrupt
    return task.result()


def first_error(error: BaseException) -> BaseException:
    """Of those that task groups have collected."""
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


@contextmanager
def no_alarm_left() -> Iterator[None]:
    """An alarm that a grader sets in the block, and leaves behind, would go off in our code."""
    had_alarm = signal.getitimer(signal.ITIMER_REAL)[0]
    yield
    if not had_alarm:
        signal.alarm(0)


class Overdue(TimeoutError):
    """A call did not return in time. Each call makes its own as it starts, for the signal handler to check."""

    deadline = math.inf
    variables: Sequence[Any] = ()  # if it had to be interrupted, the values of its local variables, innermost first
    watch: Callable[[], AbstractContextManager[None]] = nullcontext  # has the watchdog look out for the deadline

    def start_clock(self, seconds: float) -> None:
        self.deadline, self.watched = time.monotonic() + seconds, ExitStack()
        self.watched.enter_context(self.watch())

    def stop_clock(self) -> float:
        """Returns the seconds that were left."""
        left, self.deadline = self.deadline - time.monotonic(), math.inf
        self.watched.close()
        return left


class Interrupted(BaseException):
    """Raised inside an overdue call. It is no Exception, so that code which catches those does not make it a score."""


# The time limits of the calls that the running code is part of. A task that a user's function starts inherits them.
_limits: contextvars.ContextVar[tuple[Overdue, ...]] = contextvars.ContextVar("limits", default=())
_async_limits: set[Overdue] = set()  # of the async calls that are under way


async def call(
    function: Callable[[], Any],
    thread: Thread = MAIN,
    timeout: float | None = None,
    what: str = "A call took too long.",
    notes: Notes = (),
) -> Any:
    """The result of a plain or async function. Whatever goes wrong in it is raised as an Exception.

    After `timeout` seconds it raises Overdue. An async function is then cancelled, a plain one on MAIN is interrupted,
    and one on another thread is abandoned. If it holds up the whole process even so, the watchdog prints `what`, writes
    the `notes` and kills us.
    """

    async def in_time(start: Callable[[], asyncio.Future[Any]], can_block_us: bool) -> Any:
        limit = Overdue(f"no answer in {timeout or 0:g} s")
        if timeout and can_block_us:
            limit.watch = lambda: watching(limit.deadline, printable(what), notes)
        limit.start_clock(timeout or math.inf)
        outside = _limits.set((*_limits.get(), limit))
        future = start()
        _limits.reset(outside)
        if timeout and isinstance(future, asyncio.Task):
            _async_limits.add(limit)
        try:
            while not future.done() and (left := limit.deadline - time.monotonic()) > 0:
                await asyncio.wait([future], timeout=min(left, timeout) if timeout else None)
            if isinstance(future, asyncio.Task) and future.done() and time.monotonic() > limit.deadline:
                log(f"warning: {what} It blocks the event loop and all other calls. Make it a plain function.")
                raise limit
            # An interrupted function is late even if it has a result: a bare `except:` may have made that up.
            if limit.variables or not future.done():
                raise limit
            return _result(future)
        finally:
            _async_limits.discard(limit)
            limit.stop_clock()
            future.cancel()

    if inspect.iscoroutinefunction(function):
        result = function()
    else:
        async with thread.turn:
            with _other_clocks_stopped() if thread is MAIN else nullcontext():
                result = await in_time(lambda: asyncio.wrap_future(thread.submit(function)), thread is MAIN)
        if not inspect.isawaitable(result):
            return result
        async with thread.turn:
            pass  # Plain calls that wait for MAIN go first, so that the async ones run side by side afterwards.
    return await in_time(partial(asyncio.ensure_future, result), can_block_us=True)


@contextmanager
def _other_clocks_stopped() -> Iterator[None]:
    """A plain call on MAIN holds up the event loop. That time does not count against the async calls that it pauses."""
    left = {limit: limit.stop_clock() for limit in _async_limits - set(_limits.get())}
    try:
        yield
    finally:
        for limit in left.keys() & _async_limits:
            limit.start_clock(left[limit])


def _result(future: asyncio.Future[T]) -> T:
    """With an Exception in place of whatever the caller would take for its own cancellation, exit or lateness."""
    try:
        return future.result()
    except asyncio.CancelledError as error:
        raise RuntimeError("it was cancelled") from error
    except SystemExit as error:
        raise RuntimeError(f"exit({error.code!r})") from error
    except Overdue as error:  # of a call inside this one
        raise TimeoutError(error) from error


def _interrupt(_: int, frame: Any) -> None:
    """Handle the watchdog's signal: raise Interrupted if the main thread is in the code of an overdue call."""
    if frame.f_globals.get("__name__", "").startswith(("asyncio.", "concurrent.")):
        return  # the call is just starting or ending, and the signal comes again if need be
    for limit in _limits.get():
        if time.monotonic() > limit.deadline:
            limit.variables = [value for outer, _ in traceback.walk_stack(frame) for value in outer.f_locals.values()]
            raise Interrupted


async def gather(calls: Iterable[Awaitable[T]]) -> list[T]:
    """The calls' results. An error is raised only once all have ended, so that none is left running at a retry."""
    results: list[Any] = await asyncio.gather(*calls, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


async def retry(attempt: Callable[[int], Awaitable[T]], retries: int, pause: float) -> T:
    """Await `attempt(1)`, `attempt(2)` and so on until one succeeds, with a pause between them that doubles.

    A UserError is not tried again, since only the user can mend it.
    """
    longest = max(pause, LONGEST_PAUSE)
    for number in range(1, retries + 1):
        try:
            return await attempt(number)
        except UserError:
            raise
        except Exception as error:
            log(f"{printable(str(error)):.400}; retry {number} of {retries} in {pause:g} s.")
        await asyncio.sleep(pause)
        pause = min(2 * pause, longest)
    return await attempt(retries + 1)


@dataclass
class WorkerError(Exception):
    """The function raised in a worker process, or ended that process."""

    what: str  # completes "The function ..."
    trace: str = ""  # if it raised


class ForkServer:
    """Starts worker processes for one function. Each answers the items that it is sent, and dies with us.

    Forking this process is not safe, since it has threads and may have CUDA. So a fresh Python, the fork server, calls
    `load` to get the function, and the workers are forks of that. They share its imports and start in milliseconds.
    Unlike multiprocessing's fork server, it does not import `__main__`, so a script needs no guard.
    """

    def __init__(self, load: Callable[[], Callable[[Any], Any]], **environment: str) -> None:
        self.load, self.environment = load, environment
        self.server: subprocess.Popen[bytes] | None = None
        self.workers: dict[Connection, int] = {}  # with their process ids

    def start_worker(self) -> Connection:
        """It raises EOFError or OSError if the server cannot load the function, which has then printed why."""
        if not self.server:
            self.control, theirs = Pipe()
            # A clone has no install. Once the package is found, the server takes over our sys.path.
            code = f"import sys; sys.path.insert(0, {str(PACKAGE.parent)!r}); import {__name__} as w; w.serve_forks()"
            with theirs:
                self.server = subprocess.Popen(
                    [sys.executable, "-u", "-P", "-c", code],
                    stdin=theirs.fileno(),
                    env=os.environ | self.environment,
                    start_new_session=True,  # Ctrl-C is for us
                )
            self.control.send(sys.path)
            self.control.send(self.load)
        self.control.send(None)
        pid = self.control.recv()
        worker = Connection(recv_handle(self.control))
        self.workers[worker] = pid
        return worker

    def stop_worker(self, worker: Connection) -> int:
        """Kill it and its process group. Returns its exit status."""
        self.control.send(self.workers.pop(worker))
        return self.control.recv()

    def close(self) -> None:
        """The server kills its workers and ends. The next worker starts another."""
        if self.server:
            self.control.close()
        self.server, self.workers = None, {}


class ProcessPool(ForkServer):
    """Workers that start as they are needed, and stay for the next call.

    Threads would not do. math-verify and many graders bound their time with signals, which fail off the main thread,
    and a grader that catches the failure scores 0 without a word. A thread that hangs cannot be stopped, either.
    """

    def __init__(self, load: Callable[[], Callable[[Any], Any]], **environment: str) -> None:
        super().__init__(load, **environment)
        self.lock = threading.Lock()

    def map(
        self, items: Sequence[Any], concurrency: int = 1, timeout: float = math.inf, keep_going: bool = True
    ) -> list[Any]:
        """The function's result for each item. In place of one there may be a WorkerError, Overdue or UserError.

        An item's time counts from its own start. Unless `keep_going`, no item starts after a failure, and the results
        of the remaining ones are None.
        """
        results: list[Any] = [None] * len(items)
        waiting = list(enumerate(items))[::-1]
        busy: dict[Connection, tuple[int, float]] = {}  # the item's index, and its deadline
        stalled = False
        with self.lock:
            if self.server and self.server.poll() is not None:  # it was killed, or it belongs to whoever forked us
                self.close()
            try:
                while waiting or busy:
                    for worker in self.workers.keys() - busy:
                        if worker.poll():  # it has died, since an idle one has nothing to say
                            self.stop_worker(worker)
                    idle = self.workers.keys() - busy
                    can_start = idle or not busy or (stalled and self._spare_core())
                    if waiting and len(busy) < concurrency and can_start:
                        worker = idle.pop() if idle else self._start_worker()
                        index, item = waiting.pop()
                        busy[worker], stalled = (index, time.monotonic() + timeout), False
                        with suppress(OSError):  # it has died this moment, which its reply will show
                            worker.send(item)
                        continue
                    ready = wait(busy, PATIENCE)
                    stalled = not ready
                    for worker, (index, deadline) in list(busy.items()):
                        if worker in ready or time.monotonic() > deadline:
                            del busy[worker]
                            results[index] = self._receive(worker)
                            if isinstance(results[index], Exception) and not keep_going:
                                waiting.clear()
            except BaseException:
                self.close()  # or a late reply would be taken for that to the next item
                raise
        return results

    def _start_worker(self) -> Connection:
        try:
            return self.start_worker()
        except (EOFError, OSError):
            raise UserError(
                "A reward's worker process could not start, as printed above. It imports the reward's file again. "
                "To keep your own function in the sampler, set infer.reward_concurrency = 1."
            ) from None

    def _receive(self, worker: Connection) -> Any:
        """The reply of a worker that is ready or late. One that has no reply is stopped."""
        in_time = worker.poll()
        if in_time:
            with suppress(EOFError, OSError):
                return worker.recv()
        status = self.stop_worker(worker)
        if not in_time or status == -signal.SIGPROF:  # that is `cpu_limit`
            return Overdue()
        return WorkerError(f"ended its process with status {status}")

    def _spare_core(self) -> bool:
        """Workers that compute must not crowd each other out: a grader's own time limit would fail right answers."""
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        return sum(psutil.Process(pid).status() == psutil.STATUS_RUNNING for pid in self.workers.values()) < cores


def serve_forks() -> None:
    """The process of a `ForkServer`. It gets None to start a worker, or a worker's process id to stop it."""
    control = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    workers: set[int] = set()

    def stop(pid: int) -> int:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)  # with whatever it has started
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    sys.path[:] = control.recv()
    function = control.recv()()
    with suppress(EOFError, OSError):  # the pool is closed, or its process has died
        while True:
            if pid := control.recv():
                workers.remove(pid)
                control.send(stop(pid))
                continue
            ours, theirs = Pipe()
            with ours, theirs:
                pid = os.fork()
                os.setpgid(pid, pid)  # on both sides, so that it holds whichever runs first
                if pid == 0:
                    control.close()
                    theirs.close()
                    _work(function, ours)
                workers.add(pid)
                control.send(pid)
                send_handle(control, theirs.fileno(), 0)
    for pid in workers:
        stop(pid)
    os._exit(0)  # the user's file may have started threads


def _work(function: Callable[[Any], Any], connection: Connection) -> None:
    try:
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)  # OpenMP's threads did not come along, and it would wait for them
        while True:
            item = connection.recv()
            try:
                result = function(item)
            except UserError as error:
                result = error
            except BaseException as error:
                result = WorkerError(f"raised {type(error).__name__}: {error}", traceback.format_exc())
            connection.send(result)
    finally:
        os._exit(1)


@contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """For a worker process: past so much CPU time the kernel ends it, even in C code, and its result is Overdue."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
