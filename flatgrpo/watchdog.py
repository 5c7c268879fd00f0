"""A process that interrupts its parent when a call is overdue, and kills it if that does not help.

A thread could not do this, since C code may hold the interpreter's lock for ever. One watchdog serves all the calls of
its parent, which tells it of each one's start and end in a line of JSON. It interrupts with SIGUSR2, and so leaves
SIGALRM to the user's code. This file imports nothing of ours, so that the process starts at once.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

GRACE_SECONDS = 10  # from the deadline to the kill
POLL_SECONDS = 0.05
Notes = Sequence[tuple[str, str]]  # a file and a line to append to it, each


@contextmanager
def watching(deadline: float, message: str, notes: Notes) -> Iterator[None]:
    """Watch a block that should end by `deadline`. Before a kill, the watchdog prints `message` and writes `notes`."""
    pipe, call = _process(os.getpid()).stdin, (deadline, deadline + GRACE_SECONDS, message, notes)
    print(json.dumps([True, call]), file=pipe, flush=True)
    try:
        yield
    finally:
        print(json.dumps([False, call]), file=pipe, flush=True)


@cache
def _process(parent: int) -> subprocess.Popen[str]:
    command = [sys.executable, "-I", "-S", __file__, str(parent)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True)


def main(parent: int) -> None:
    calls = []  # those under way

    def listen() -> None:
        for starts, call in map(json.loads, sys.stdin):
            if starts:
                calls.append(call)
            else:
                calls.remove(call)

    threading.Thread(target=listen).start()
    while os.getppid() == parent:
        for deadline, kill_at, message, notes in sorted(calls)[:1]:
            if time.monotonic() > kill_at:
                try:
                    for path, line in notes:
                        os.makedirs(os.path.dirname(path), exist_ok=True)
                        with open(path, "a") as file:
                            print(line, file=file)
                    print(message, "It cannot be interrupted, so it is killed.", file=sys.stderr)
                finally:
                    os.kill(parent, signal.SIGKILL)
                return
            if time.monotonic() > deadline + POLL_SECONDS:  # an event loop that is free has ended the call by now
                os.kill(parent, signal.SIGUSR2)
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    main(int(sys.argv[1]))
