"""Keep the run folder bounded and in one pair of hands: numbered folders, pruning and locks."""

import os
import re
import shutil
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from filelock import AcquireReturnProxy, FileLock, Timeout

from flatgrpo import nfs
from flatgrpo.errors import UserError, log
from flatgrpo.files import remove, writing


@nfs.retried
def listing(folder: Path) -> list[str]:
    """Empty only if the folder is, or is not there. `is_dir` would hide ESTALE in some versions of Python."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def refresh(output_dir: Path) -> None:
    """From here on, see what other machines have put into the run folder and into the folders in it."""
    nfs.refresh(output_dir)
    nfs.refresh(*filter(os.path.isdir, (output_dir / name for name in listing(output_dir) if name != "best")))


def numbered(root: Path) -> dict[int, Path]:
    """What `root` holds under the names step_N and step_N.json, in order."""
    names = listing(root)
    return dict(sorted((int(m[1]), root / name) for name in names if (m := re.fullmatch(r"step_(\d+)(\.json)?", name))))


def prune(root: Path, before: int, keep_every: int, spare: Container[int] = ()) -> None:
    """Delete the steps below `before`. What cannot be deleted is logged, and tried again at the next call."""
    steps = {step: path for step, path in numbered(root).items() if step < before and step not in spare}
    discard([*root.glob(".*.old"), *(path for step, path in steps.items() if not keep_every or step % keep_every)])


def discard(paths: list[Path]) -> None:
    for path in paths:
        try:
            # Out of sight first: a half-deleted folder must never be found under its name.
            remove(path if path.suffix == ".old" else path.rename(path.with_name(f".{path.name}.old")))
        except OSError as error:
            log(f"warning: could not delete {path}: {error}")


def link_or_copy(source: str, target: str) -> None:
    """For a file that never changes. A hard link takes no room, but not every file system has them."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


@nfs.retried
def _acquire(output_dir: Path, role: str) -> AcquireReturnProxy | None:
    with writing(path := output_dir / "locks" / role), suppress(Timeout):
        return FileLock(path, fallback_to_soft=False).acquire(timeout=0)  # a soft lock would outlive `kill -9`
    return None


def try_lock(output_dir: Path, role: str) -> AcquireReturnProxy | None:
    """Become the folder's only `role`, until the `with` block of the result ends, or this process in whatever way."""
    if lock := _acquire(output_dir, role):
        refresh(output_dir)  # the last to hold it may have been on another machine
    return lock


def claim(output_dir: Path, role: str) -> AcquireReturnProxy:
    if lock := _acquire(output_dir, role):
        return lock
    raise UserError(f"Another {role} is running in {output_dir}. Stop it first, or set another output_dir.")
