"""The trainer's ranks as a group, and the small messages that keep them all on one code path."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState

from flatgrpo.errors import UserError

T = TypeVar("T")
MetricSums = dict[str, list[tuple[Any, ...]]]  # each metric's parts: (sum, count) of a mean, or (sum,) of a total


@dataclass(frozen=True)
class World:
    """Every rank must call the same methods in the same order. The default is a single process on the CPU."""

    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (it is immutable)
    # Messages go over Gloo, which sleeps where NCCL spins: rank 0 may be writing files for as long as that takes.
    group: Any = None

    @staticmethod
    def join() -> "World":
        """Set up Gloo on CPUs or NCCL on GPUs, under torchrun, `accelerate launch` or plain python."""
        state = PartialState(cpu=not torch.cuda.is_available(), timeout=timedelta(hours=2))
        return World(state.process_index, state.num_processes, state.device).with_new_group()

    def with_new_group(self) -> "World":
        """Each thread that sends messages needs a group of its own."""
        if self.size == 1:
            return self
        return replace(self, group=dist.new_group(backend="gloo", timeout=timedelta(days=30)))

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.group is not None:
            dist.all_gather_object(values, value, self.group)
        return values

    def min(self, value: int) -> int:
        values = torch.tensor(value)
        if self.group is not None:
            dist.all_reduce(values, dist.ReduceOp.MIN, self.group)
        return int(values)

    def on_each_rank(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. If it raises a UserError on one rank, all ranks raise that."""
        try:
            own: Any = work()
        except UserError as error:
            own = error
        results = self.all_gather(own)
        for result in results:
            if isinstance(result, UserError):
                raise result
        return results

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and broadcast its result or its UserError."""
        results: list[Any] = self.on_each_rank(lambda: None if self.rank else work())
        return results[0]

    def barrier(self, seconds: float | None = None) -> bool:
        """Whether every rank got here in time. If not, the group is of no further use."""
        try:
            if self.group is not None:
                dist.monitored_barrier(self.group, timedelta(seconds=seconds) if seconds else timedelta(days=30))
        except RuntimeError:
            return False
        return True

    def reduce_metrics(self, sums: MetricSums) -> dict[str, float | None]:
        """Each metric's total or mean over all ranks. A rank may lack some metrics."""
        totals: dict[str, list[Any]] = {name: list(map(sum, zip(*parts, strict=True))) for name, parts in sums.items()}
        tensors = [x for values in totals.values() for x in values if isinstance(x, torch.Tensor)]
        read = iter(
            torch.stack([x.double().reshape(()).to(self.device) for x in tensors]).tolist() if tensors else ()
        )  # one wait
        own = {name: [next(read) if isinstance(x, torch.Tensor) else x for x in xs] for name, xs in totals.items()}
        by_rank, metrics = self.all_gather(own), dict[str, float | None]()
        for name in sorted(set().union(*by_rank)):
            total, *count = map(sum, zip(*(part[name] for part in by_rank if name in part), strict=True))
            if not count:
                metrics[name] = total
            else:
                metrics[name] = total / count[0] if count[0] else None
        return metrics
