"""Kill every process that carries a launcher's mark in its environment, whatever it is doing.

    python reaper.py NAME VALUE FILE

As a script it first waits for the end of its standard input, which only the launcher holds open. So it cleans up after
`kill -9` too, and also deletes the launcher's FILE, which may be a folder.
"""

import contextlib
import shutil
import sys
import time
from pathlib import Path

import psutil


def kill_marked(name: str, value: str) -> None:
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        marked = [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get(name) == value]
        if not marked:
            return
        for process in marked:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        while any(map(alive, marked)) and time.monotonic() < deadline:
            time.sleep(0.02)


def alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


if __name__ == "__main__":
    sys.stdin.read()
    kill_marked(sys.argv[1], sys.argv[2])
    shutil.rmtree(sys.argv[3], ignore_errors=True)
    Path(sys.argv[3]).unlink(missing_ok=True)
