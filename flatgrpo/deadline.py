# TRANSITION
"""A time limit for a user's code that runs in this process. It leaves SIGALRM to that code."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from types import FrameType

from flatgrpo import old_watchdog as watchdog
from flatgrpo.errors import printable

GRACE_SECONDS = 10


class Overdue(BaseException):
    """No Exception, so that a function which catches those does not turn it into a score."""


@contextlib.contextmanager
def limit(seconds: float, message: str, notes: Sequence[tuple[str, str]] = ()) -> Iterator[None]:
    """Raise Overdue in a block that takes too long. If that does not end it, this process is killed.

    The watchdog then prints `message`, and appends to the file of each of the `notes` its line.
    """
    on_main = threading.current_thread() is threading.main_thread()
    running = False

    def interrupt(_: int, frame: FrameType | None) -> None:
        if running and frame and frame.f_code.co_filename not in (__file__, contextlib.__file__):  # not on the way out
            raise Overdue

    previous = signal.signal(signal.SIGUSR2, interrupt) if on_main else None
    end, last_words = time.monotonic() + seconds, printable(f"{message} It cannot be interrupted, so it is killed.")
    order = json.dumps([os.getpid(), end, GRACE_SECONDS, on_main, last_words, notes])
    command = [sys.executable, "-I", "-S", watchdog.__file__, order]
    watcher = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        running = True
        yield
    finally:
        running = False
        watcher.kill()
        watcher.wait()
        if on_main:
            signal.signal(signal.SIGUSR2, previous)
    if time.monotonic() > end:  # a bare `except:` swallowed it, or it never arrived
        raise Overdue
