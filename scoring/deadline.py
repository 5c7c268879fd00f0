"""A time limit for a user's code that runs in this process. It leaves SIGALRM to that code."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from support.utils import log

GRACE_SECONDS = 10


class Overdue(BaseException):
    """No Exception, so that a function which catches those does not turn it into a score."""


@contextmanager
def limit(seconds: float, message: str) -> Iterator[None]:
    """Raise Overdue in a block that takes too long. If that does not end it, log `message` and exit."""
    done, overdue = threading.Event(), threading.Event()
    on_main = threading.current_thread() is threading.main_thread()

    def interrupt(*_: object) -> None:
        if not done.is_set():
            raise Overdue

    def watch() -> None:
        if done.wait(seconds):
            return
        overdue.set()
        for _ in range(GRACE_SECONDS * 10):
            if on_main:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
            if done.wait(0.1):
                return
        log(message)
        os._exit(1)

    previous = signal.signal(signal.SIGUSR2, interrupt) if on_main else None
    watcher = threading.Thread(target=watch, daemon=True)
    try:
        watcher.start()  # a short limit can be over before this returns
        yield
    finally:
        done.set()
        if watcher.is_alive():
            watcher.join()
        if on_main:
            signal.signal(signal.SIGUSR2, previous)
    if overdue.is_set():  # a bare `except:` swallowed it
        raise Overdue
