"""The trainer's processes as a group: who we are, and the small messages that keep all ranks on one path."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState

from flatgrpo.errors import UserError

T = TypeVar("T")
Tally = dict[str, list[tuple[Any, ...]]]  # for each metric its parts: (sum, count) of a mean, or (sum,) of a total


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (it is immutable)
    # For messages. Gloo sleeps where NCCL spins, and rank zero may be writing files for as long as it takes.
    control: dist.ProcessGroup | None = None


def join() -> World:
    """Gloo on CPU and NCCL on CUDA, under torchrun, `accelerate launch` or python."""
    state = PartialState(cpu=not torch.cuda.is_available(), timeout=timedelta(hours=2))
    control = message_group() if state.num_processes > 1 else None
    return World(state.process_index, state.num_processes, state.device, control)


def message_group() -> Any:
    """A new group of all ranks. Each thread that sends messages needs its own."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=30))


def leave(world: World) -> None:
    """Wait for the others: once one rank has ended with a status, torchrun ends the rest."""
    lowest(world, 0)
    if dist.is_initialized():
        dist.destroy_process_group()


def from_zero(world: World, work: Callable[[], T]) -> T:
    """Run `work` on rank zero alone. Every rank gets its result, or raises its UserError."""
    if world.control is None:
        return work()
    message: list[Any] = [None]
    if world.rank == 0:
        try:
            message = [work()]
        except UserError as error:
            message = [error]
    dist.broadcast_object_list(message, src=0, group=world.control)
    if isinstance(message[0], UserError):
        raise message[0]
    return message[0]


def lowest(world: World, value: int) -> int:
    """The least of all ranks' values."""
    values = torch.tensor(value)
    if world.control is not None:
        dist.all_reduce(values, dist.ReduceOp.MIN, group=world.control)
    return int(values)


def all_arrive(world: World, seconds: float) -> bool:
    """Whether every rank gets here in time. If not, the group is of no further use."""
    try:
        if world.control is not None:
            dist.monitored_barrier(world.control, timedelta(seconds=seconds))
    except RuntimeError:
        return False
    return True


def add_up(tally: Tally) -> dict[str, float | None]:
    """Each metric's total or mean over all ranks. A rank may lack some."""
    by_rank = [{name: [float(sum(column)) for column in zip(*pairs, strict=True)] for name, pairs in tally.items()}]
    if dist.is_initialized():
        dist.all_gather_object(by_rank := by_rank * dist.get_world_size(), by_rank[0])
    found: dict[str, float | None] = {}
    for name in sorted(set().union(*by_rank)):
        total, *count = map(sum, zip(*(part[name] for part in by_rank if name in part), strict=True))
        found[name] = total if not count else total / count[0] if count[0] else None
    return found
