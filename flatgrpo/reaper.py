"""Make sure that the processes which we start end with us, even after `kill -9`.

They carry a mark in their environment, which whatever they start inherits. The reaper is this file run as a script. It
waits for the end of its standard input, which only we hold open, and then kills every process that has the mark.
"""

import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil


@contextlib.contextmanager
def guard(variable: str) -> Iterator[Path]:
    """Yield a private temporary folder. A process is marked if its environment has `variable` set to that folder."""
    folder = tempfile.mkdtemp(prefix=f"{variable.lower().replace('_', '-')}-")
    command = [sys.executable, "-P", __file__, variable, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as reaper:
        try:
            yield Path(folder)
        finally:
            reap(variable, folder)
            reaper.kill()


def reap(variable: str, folder: str) -> None:
    kill_marked(variable, folder)
    shutil.rmtree(folder, ignore_errors=True)


def kill_marked(variable: str, mark: str) -> None:
    """Kill the processes whose environment has this entry, and wait until they are gone."""
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        marked = [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get(variable) == mark]
        if not marked:
            break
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
    reap(*sys.argv[1:])
