"""Write weights and checkpoints on a thread, while the loop goes on with the next step.

Nothing is copied beforehand: the weights and the optimizer's state stay as they are until the next update, so the
loop calls `wait` before that. Writes happen in the order in which they were asked for, and after one has failed there
is no other.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from flatgrpo import launch as processes
from flatgrpo.config import Config
from flatgrpo.errors import log
from flatgrpo.model import lora, stacking
from flatgrpo.runs import best, weights
from flatgrpo.runs.metrics import Metrics, timed
from flatgrpo.runs.resume import Progress
from flatgrpo.trainer import checkpoint, distributed as ranks, publishing
from flatgrpo.trainer.distributed import World

MEETING_SECONDS = 60


class Handover:
    """Every rank makes one, and calls its methods at the same points. They write what `progress` then says."""

    def __init__(
        self, model: Any, optimizer: Optimizer, progress: Progress, dtype: torch.dtype, config: Config, world: World
    ) -> None:
        self.model, self.optimizer, self.progress, self.config, self.world = model, optimizer, progress, config, world
        self.files = weights.tokenizer_files(config) if world.rank == 0 else {}
        if world.rank == 0 and lora.has_adapters(model):
            stacking.merged_before(model)  # it may load a model, which changes torch's defaults for all threads
        # The thread must not look into the model: a pass swaps its parameters, and LoRA's reference freezes them.
        self.layout, self.trained = publishing.layout(model, dtype), checkpoint.trained(model)
        self.threads_world = replace(world, control=None if world.control is None else ranks.message_group())
        self.stream = torch.cuda.Stream(world.device) if world.device.type == "cuda" else None
        self.thread = ThreadPoolExecutor(1, "handover")
        self.last: Future[None] | None = None
        self.times: Metrics = {}

    def publish(self, now: bool = False) -> Metrics:
        """Write weights/step_N. Returns how long the thread has worked since the last call."""
        self.wait()
        times, self.times = self.times, {}
        job = partial(publishing.publish, self.layout, self.progress.version, self.files, self.config)
        if now or self.config.infer.max_staleness == 0:  # the samplers can do nothing without them
            job(self.world)
        else:
            self._start(job)
        return {"time_write": times.get("time_write", 0.0)}

    def start_checkpoint(self) -> None:
        self._start(partial(checkpoint.write, self.trained, self.optimizer, replace(self.progress), self.config))

    def save(self) -> None:
        """Return once this step has a checkpoint, and all else is written."""
        self.wait()
        checkpoint.save(self.model, self.optimizer, self.progress, self.config, self.world)

    def finish(self) -> None:
        """Write final/."""
        with best.trainer_lock(self.config, self.world.rank):  # or a sampler might merge best/ meanwhile
            publishing.finish(self.model, self.progress.version, self.files, self.config, self.world)

    def wait(self) -> None:
        """Until the thread is idle. If a write has failed, on whichever rank, this raises its error."""
        if self.last:
            self.last.result()

    def must_stop(self) -> bool:
        """After a signal, or a failed write: the rollouts that we wait for may need those weights."""
        return processes.asked_to_stop() or bool(self.last and self.last.done() and self.last.exception())

    @contextmanager
    def save_on_error(self, unless: bool = False) -> Iterator[None]:
        """If the block fails, save before the error ends the run. It must leave the weights as a step left them.

        A save takes all ranks, so there is none after an error that only some of them meet.
        """
        try:
            yield
        except Exception:
            try:
                self.wait()  # even then, what has been started is finished
                if not unless and ranks.all_arrive(self.world, MEETING_SECONDS):
                    self.save()
            except Exception as error:
                log(f"trainer: could not save a checkpoint before stopping. {error}")
            raise

    def _start(self, job: Callable[[World], None]) -> None:
        def work(before: Future[None] | None) -> None:
            if before:
                before.result()
            if self.stream is not None:  # both settings are this thread's own
                torch.cuda.set_device(self.stream.device)
                torch.cuda.set_stream(self.stream)
            with timed(self.times, "time_write"):
                job(self.threads_world)

        if self.stream is not None:  # its copies come after the update, but do not queue behind the next passes
            self.stream.wait_stream(torch.cuda.current_stream())
        self.last = self.thread.submit(work, self.last)
