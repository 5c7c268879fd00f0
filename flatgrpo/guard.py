"""Start processes that outlive neither a block nor this process, however that ends."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flatgrpo import reaper
from flatgrpo.files import remove


@contextmanager
def guarding(name: str, private: Path) -> Iterator[dict[str, str]]:
    """Yields the environment variable to mark them with. At the end they are killed, and `private` is deleted."""
    command = [sys.executable, "-P", reaper.__file__, name, str(private), str(private)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as guard:
        try:
            yield {name: str(private)}
        finally:
            reaper.kill_marked(name, str(private))
            remove(private)
            guard.kill()
