"""Files that several processes share: atomic writes, step_N folders, and waiting for what another process writes.

The other process may be on another machine. An NFS client remembers what a folder holds for up to a minute, and gives
ESTALE for a file that was replaced. `refresh` is the answer to the first, and `retried` to the second.
"""

import errno
import functools
import json
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from flatgrpo.errors import UserError, brief, log

P = ParamSpec("P")
T = TypeVar("T")
Metrics = dict[str, float | None]  # None: there was nothing to measure
POLL_SECONDS = 0.02
REFRESH_SECONDS = 0.5  # while waiting
NFS_PATIENCE_SECONDS = 90.0  # with the default mount options, a client believes its cache for at most 60


def refresh(*folders: Path) -> None:
    """Make an NFS client forget which names these folders hold, as it does when it sees a folder's time change."""
    for folder in folders:
        with suppress(OSError):  # not there yet, or not ours to change: then its names only come late
            os.utime(folder)


def is_stale(error: BaseException | None) -> bool:
    """Whether ESTALE lies behind the error. Libraries that are not written in Python leave only its text."""
    while error is not None and os.strerror(errno.ESTALE) not in str(error):
        error = error.__cause__ or error.__context__
    return error is not None


def retried(function: Callable[P, T]) -> Callable[P, T]:
    """Call the function again after ESTALE, which asks for a name to be looked up anew. It must be safe to repeat."""

    @functools.wraps(function)
    def again(*arguments: P.args, **keywords: P.kwargs) -> T:
        waited, pause = 0.0, 0.01
        while True:
            try:
                return function(*arguments, **keywords)
            except Exception as error:
                if not is_stale(error) or waited > NFS_PATIENCE_SECONDS:
                    raise
            time.sleep(pause)
            waited += pause
            pause = min(2 * pause, 2.0)

    return again


def shows(condition: Callable[[], object], *folders: Path) -> bool:
    """Wait for what another machine has already done in `folders`. False if no cache can explain its absence."""
    deadline, pause = time.monotonic() + NFS_PATIENCE_SECONDS, 0.0
    while not retried(condition)():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        refresh(*folders)
        pause = min(pause + POLL_SECONDS, REFRESH_SECONDS)
    return True


def wait_for(find: Callable[[], T | None], message: str, quiet_seconds: float) -> T:
    """Poll until `find` returns something. Log `message` after `quiet_seconds`, and then once a minute."""
    start = time.monotonic()
    while True:
        if (found := find()) is not None:
            return found
        waited = time.monotonic() - start
        if waited >= quiet_seconds:
            log(f"{message} ({waited:.0f} s)")
            quiet_seconds += 60
        time.sleep(POLL_SECONDS)


@contextmanager
def timed(metrics: Metrics, name: str) -> Iterator[None]:
    """Add the block's seconds to `metrics[name]`."""
    start = time.perf_counter()
    yield
    metrics[name] = (metrics.get(name) or 0.0) + time.perf_counter() - start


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
            if durable:
                for written in [*temporary.rglob("*"), temporary]:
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


def write_text(path: Path, text: str, mode: int = 0o666) -> None:
    """`mode` is the most that anybody may do with the file, from its first byte on."""
    with atomic(path) as temporary:
        temporary.touch(mode)
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any, mode: int = 0o666) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n", mode)


def mode_for_copy(source: Path) -> int:
    """The permissions under which a copy is no more readable than `source`, which a folder above it may protect."""
    mode, source = 0o600, source.resolve()
    for read, enter in ((stat.S_IRGRP, stat.S_IXGRP), (stat.S_IROTH, stat.S_IXOTH)):
        if source.stat().st_mode & read and all(folder.stat().st_mode & enter for folder in source.parents):
            mode |= read
    return mode


@retried
def read_json(path: Path, way_out: str = "Restore it, or set another output_dir.") -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} ({error}). {way_out}") from None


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


def link_or_copy(source: str, target: str) -> None:
    """For a file that never changes. A hard link takes no room, but not every file system has them."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)


@retried
def listing(folder: Path) -> list[str]:
    """The names in a folder, or none if it is not there. `is_dir` would hide ESTALE in some versions of Python."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def step_name(step: int) -> str:
    return f"step_{step:06d}"


def numbered(root: Path) -> dict[int, Path]:
    """What `root` holds under the names step_N and step_N.json, by N and in order."""
    matches = [re.fullmatch(r"step_(\d+)(\.json)?", name) for name in listing(root)]
    return dict(sorted((int(match[1]), root / match[0]) for match in matches if match))
