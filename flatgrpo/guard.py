# TRANSITION
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flatgrpo import reaper


@contextmanager
def guarding(name: str, private: Path) -> Iterator[dict[str, str]]:
    with reaper.guard(name) as folder:
        yield {name: str(folder)}
