"""Atomic writes, and waiting for what another process writes."""

import errno
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from flatgrpo import nfs
from flatgrpo.errors import UserError, brief, log

T = TypeVar("T")
POLL_SECONDS = 0.02


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    """Of the start that two lists of tokens have in common."""
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def step_name(step: int) -> str:
    return f"step_{step:06d}"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failed write with its cause. Each library has its own error for a full disk, and some hide it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        free = shutil.disk_usage(next(folder for folder in path.absolute().parents if os.path.exists(folder))).free
        full = free < 2**20 or any(os.strerror(code) in brief(error) for code in (errno.ENOSPC, errno.EDQUOT))
        advice = f" Its disk has {free // 2**20} MB free. Make room: the same command then resumes the run."
        raise UserError(f"Cannot write {path} ({brief(error)}).{advice if full else ''}") from error


@contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a hidden name to create a file, link or folder under, and rename it to `path` on success.

    A path has one writer at a time, which clears what a killed one left. `durable` also survives a power cut.
    """
    temporary, old = path.with_name(f".{path.name}.tmp"), path.with_name(f".{path.name}.old")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            remove(temporary)
            yield temporary
            for written in [*temporary.rglob("*"), temporary] if durable else ():
                flush(written)
            if path.is_dir() and temporary.is_dir() and not temporary.is_symlink():  # no rename replaces a folder
                remove(old)
                path.rename(old)
            os.replace(temporary, path)
            if durable:
                flush(path.parent)
    finally:
        with suppress(OSError):
            remove(temporary)
    with suppress(OSError):  # NFS keeps a folder while one of its files is open on this machine
        remove(old)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2) + "\n")


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def wait_for(find: Callable[[], T | None], message: str, quiet_seconds: float, watch: Sequence[Path] = ()) -> T:
    """Poll until `find` returns something. Log `message` after `quiet_seconds`, and then once a minute.

    `watch` are the folders in which `find` looks for another machine's files.
    """
    start, refresh_at = time.monotonic(), 0.0
    while True:
        if (waited := time.monotonic() - start) >= refresh_at:
            nfs.refresh(*watch)
            refresh_at = waited + nfs.REFRESH_SECONDS
        if (found := find()) is not None:
            return found
        if (waited := time.monotonic() - start) >= quiet_seconds:
            log(f"{message} ({waited:.0f} s)")
            quiet_seconds += 60
        time.sleep(POLL_SECONDS)
