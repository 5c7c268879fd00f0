"""TRANSITION: see files.py."""

import itertools
from collections.abc import Callable, Iterator

from flatgrpo.files import REFRESH_SECONDS, T, is_stale, refresh, retried, shows  # noqa: F401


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
