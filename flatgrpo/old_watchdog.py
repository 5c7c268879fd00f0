# TRANSITION
"""The process behind `deadline.limit`: interrupt the parent when its time is up, and kill it if that does not help.

A thread could not do this, since C code may hold the interpreter's lock for ever. The parent kills this process when
the block ends in time. It imports nothing of ours, so that it starts at once.
"""

import json
import os
import signal
import sys
import time


def watch(parent: int, end: float, grace: float, interrupt: bool, message: str, notes: list[list[str]]) -> None:
    """`notes` are a file and a line to append to it, each, before the kill."""
    while time.monotonic() < end + grace:
        if os.getppid() != parent:
            return
        if interrupt and time.monotonic() >= end:
            os.kill(parent, signal.SIGUSR2)
        time.sleep(0.1)
    try:
        for path, line in notes:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "a") as file:
                file.write(line + "\n")
        print(message, file=sys.stderr, flush=True)
    finally:
        if os.getppid() == parent:
            os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    watch(*json.loads(sys.argv[1]))
