"""Read what another machine has written to a network file system. docs/nfs.md says what its clients get wrong."""

import errno
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
PATIENCE_SECONDS = 90.0  # with the default mount options, a client believes its cache for at most 60
REFRESH_SECONDS = 0.5  # while waiting


def refresh(*folders: Path) -> None:
    """Make this machine forget which names these folders hold, as it does when it sees a folder's time change."""
    for folder in folders:
        with suppress(OSError):  # not there yet, or not ours to change: then its names only come late
            os.utime(folder)


def is_stale(error: BaseException | None) -> bool:
    """Whether ESTALE lies behind it. Libraries that are not written in Python leave only its text."""
    while error is not None and os.strerror(errno.ESTALE) not in str(error):
        error = error.__cause__ or error.__context__
    return error is not None


def retried(function: Callable[P, T]) -> Callable[P, T]:
    """Call it again after ESTALE, which says that a name has to be looked up anew. It must be safe to repeat."""

    @functools.wraps(function)
    def again(*arguments: P.args, **keywords: P.kwargs) -> T:
        deadline, pause = 0.0, 0.01
        while True:
            try:
                return function(*arguments, **keywords)
            except Exception as error:
                deadline = deadline or time.monotonic() + PATIENCE_SECONDS
                if not is_stale(error) or time.monotonic() > deadline:
                    raise
            time.sleep(pause)
            pause = min(2 * pause, 2.0)

    return again


def resumed(read: Callable[[], Iterator[T]]) -> Iterator[T]:
    """The items of `read()`, none of which is None. After ESTALE it reads again, and skips those that it has given."""
    items: Iterator[T] | None = None

    @retried
    def after(given: int) -> T | None:
        nonlocal items
        going, items = items or itertools.islice(read(), given, None), None
        item, items = next(going, None), going
        return item

    for given in itertools.count():
        if (item := after(given)) is None:
            return
        yield item


def shows(condition: Callable[[], object], *folders: Path) -> bool:
    """Wait for what another machine has already done in `folders`. False if no cache can explain its absence."""
    deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.0
    while not retried(condition)():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        refresh(*folders)
        pause = min(pause + 0.02, REFRESH_SECONDS)
    return True
