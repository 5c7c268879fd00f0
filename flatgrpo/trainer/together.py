"""A folder that all ranks write, each its own files. What fails on one rank is raised on all.

The ranks may be on machines that see each other's changes late, so they learn of them only by message.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from flatgrpo import files, nfs
from flatgrpo.errors import UserError
from flatgrpo.files import writing
from flatgrpo.trainer import distributed as ranks
from flatgrpo.trainer.distributed import World

T = TypeVar("T")


@contextmanager
def atomic(world: World, path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a new hidden folder, which rank zero renames to `path` on success. Other ranks flush their own files."""

    def make() -> None:
        nfs.refresh(path.parent.parent, path.parent)
        with suppress(FileExistsError):
            temporary.mkdir()

    with ExitStack() as stack:
        temporary = ranks.from_zero(world, lambda: stack.enter_context(files.atomic(path, durable)))
        each(world, path, make)
        yield temporary
        ranks.from_zero(world, stack.close)


def each(world: World, path: Path, work: Callable[[], T]) -> list[T]:
    """Every rank's result of `work`, which writes part of `path`."""
    outcomes: list[Any]
    try:
        with writing(path):
            outcomes = [work()]
    except UserError as error:
        outcomes = [error]
    if world.control is not None:
        dist.all_gather_object(outcomes := outcomes * world.size, outcomes[0], group=world.control)
    if failed := [outcome for outcome in outcomes if isinstance(outcome, UserError)]:
        raise failed[0]
    return outcomes


def zero(world: World, path: Path, work: Callable[[], object]) -> None:
    """Like `each`, with only rank zero at work."""
    each(world, path, work if world.rank == 0 else lambda: None)
