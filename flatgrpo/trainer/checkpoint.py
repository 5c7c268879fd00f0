"""All that the trainer saves: weights/step_N for the samplers, checkpoints for a resume, and final/.

A thread writes while the loop goes on with the next step. It needs no copy: the weights and the optimizer's state stay
as they are until the next update, and the loop calls `wait` just before that. Writes happen in the order in which they
were asked for, and after one has failed there is no other.

Sharded ranks work in rounds: each is sent the slices of one layer, and writes that layer's file. So no rank gathers
more than one file's worth. The slices travel from CPU to CPU over Gloo, which leaves NCCL to the pass that is running.
The ranks may be on machines that see each other's files late, so they learn of those only by message.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from flatgrpo.config import Config
from flatgrpo.errors import log
from flatgrpo.files import Metrics, atomic, flush, refresh, shows, step_name, timed, writing
from flatgrpo.model.export import AdapterStack, Exporter, Tensors, Written, merge_adapters
from flatgrpo.model.source import ModelSource, trained_parameters
from flatgrpo.runs import migrate, weights
from flatgrpo.runs.retention import carry_over
from flatgrpo.runs.run_dir import PROGRESS_FILE, Progress, RunDir, Version
from flatgrpo.trainer.distributed import World

MEETING_SECONDS = 60  # that a rank with an error waits for the others
CAST_AT_ONCE = 2**24  # entries, which bounds what a copy takes of a GPU's memory


class WeightWriter:
    """Every rank makes one, and calls its methods at the same points. They write what `progress` then says."""

    def __init__(
        self, model: Any, optimizer: Any, progress: Progress, dtype: torch.dtype, config: Config, world: World
    ) -> None:
        self.model, self.optimizer, self.progress, self.config = model, optimizer, progress, config
        self.run = RunDir(config)
        self.world = world.with_new_group()  # the loop goes on using its own
        self.tokenizer_files = weights.tokenizer_files(config) if world.rank == 0 else {}
        # The thread must not look into the model: a pass swaps its parameters, and LoRA's reference freezes them.
        # Nor may it load one, which changes torch's defaults for all threads. So all that is done here.
        self.exporter = Exporter(model, dtype, AdapterStack.under(model) if world.rank == 0 else None)
        self.trained = trained_parameters(model)
        self.stream = torch.cuda.Stream(world.device) if world.device.type == "cuda" else None
        self.thread = ThreadPoolExecutor(1, "weight-writer")
        # A stream is the thread's own setting, and makes its device the thread's too.
        self.last_write = self.thread.submit(torch.cuda.set_stream, self.stream)  # type: ignore[arg-type]
        self.times: Metrics = {}

    def restore(self) -> None:
        """Load the checkpoint of `progress` into the model and the optimizer."""
        folder = self.run.path / "checkpoints" / step_name(self.progress.step)
        refresh(self.run.path, folder.parent, folder)
        shows((folder / PROGRESS_FILE).exists, folder.parent, folder)  # rank 0 has seen it, maybe on another machine
        weights.read_checkpoint(folder, self.model, self.optimizer, self.world.group)

    def publish(self, now: bool = False) -> Metrics:
        """Write weights/step_N. Returns how long the thread has worked since the last call."""
        self.wait()
        times = {"time_write": self.times.pop("time_write", 0.0)}
        write = partial(self._write_version, self.progress.version)
        if now or self.config.infer.max_staleness == 0:  # the samplers can do nothing without them
            write()
        else:
            self._start(write)
        return times

    def start_checkpoint(self) -> None:
        self._start(partial(self._write_checkpoint, replace(self.progress)))

    def checkpoint(self) -> None:
        """Return once this step has a checkpoint, and all else is written."""
        self.wait()
        if self.world.on_rank_zero(self.run.checkpointed_step) != self.progress.step:
            self._write_checkpoint(self.progress)

    def write_final(self) -> None:
        """Write final/, in float32. Adapters are merged into their base unless `lora.merge` is off."""
        exporter = Exporter(self.model, torch.float32, self.exporter.stack, ModelSource(self.config.model.name).base())
        merge = self.config.lora.rank > 0 and self.config.lora.merge
        self._write_model(exporter, self.run.path / "final", self.progress.version, durable=True, merge=merge)

    def wait(self) -> None:
        """Until the thread is idle. If a write has failed, on whichever rank, this raises its error."""
        self.last_write.result()

    def has_failed(self) -> bool:
        return self.last_write.done() and self.last_write.exception() is not None

    def save_after_error(self, checkpoint: bool) -> None:
        """Finish what has been started. With `checkpoint`, the weights are as a step left them, and are saved.

        That takes all ranks, so there is no checkpoint after an error that only some of them meet.
        """
        try:
            self.wait()
            if checkpoint and self.world.barrier(MEETING_SECONDS):
                self.checkpoint()
        except Exception as error:
            log(f"trainer: could not save a checkpoint before stopping. {error}")

    def _start(self, write: Callable[[], None]) -> None:
        before = self.last_write

        def work() -> None:
            before.result()  # raises if that one has failed
            with timed(self.times, "time_write"):
                write()

        if self.stream is not None:  # its copies come after the update, but do not queue behind the next passes
            self.stream.wait_stream(torch.cuda.current_stream())
        self.last_write = self.thread.submit(work)

    def _write_version(self, version: Version) -> None:
        # Flushing to disk is slow, and a resume publishes again. So only versions that are kept for good are flushed.
        every, path = self.config.weights.keep_every, self.run.weights(version.number)
        self._write_model(self.exporter, path, version, durable=every > 0 and version.number % every == 0)
        self.world.on_rank_zero(writing(path)(partial(self.run.announce, version.number)))

    def _write_model(
        self, exporter: Exporter, path: Path, version: Version, durable: bool, merge: bool = False
    ) -> None:
        @writing(path)
        def write_own_file(files: list[str], values: Tensors) -> Written:
            if world.rank >= len(files):
                return {}
            own = exporter.write(folder / files[world.rank], values)
            if durable:
                flush(folder / files[world.rank])
            return own

        @writing(path)
        def complete() -> None:
            exporter.finish(folder, written)
            if merge:
                merge_adapters(folder)
            weights.add_files(folder, version, self.tokenizer_files)
            if path.name == "final":  # the only folder that we write over
                carry_over(path, folder, self.run.path)

        world, written = self.world, Written()
        with self._shared_folder(path, durable) as folder:
            for start in range(0, len(exporter.files), world.size):
                files = list(exporter.files)[start : start + world.size]  # by rank, in this round
                for of_rank in world.on_each_rank(partial(write_own_file, files, self._gather(exporter, files))):
                    written |= of_rank
            world.on_rank_zero(complete)

    @torch.no_grad()
    def _gather(self, exporter: Exporter, files: list[str]) -> Tensors:
        """Rank r gets the whole tensors of `files[r]` on the CPU, with the parameters in the exporter's type."""
        world, dtype, whole = self.world, exporter.dtype, {}
        transfers: list[Any] = []
        for owner, file in enumerate(files):
            for tag, (name, tensor) in enumerate(exporter.files[file].items()):
                if not isinstance(tensor, DTensor):
                    if owner == world.rank:
                        whole[name] = _to_cpu(tensor, dtype if isinstance(tensor, nn.Parameter) else tensor.dtype)
                    continue
                assert tensor.placements == (Shard(0),), "the slices must be `chunk`s of rows, as FSDP2 cuts them"
                own = _to_cpu(tensor.to_local(), dtype)
                if owner == world.rank:
                    whole[name] = torch.empty(tensor.shape, dtype=dtype)
                    for rank, rows in enumerate(whole[name].chunk(world.size)):  # the last ranks may have none
                        if rank == owner:
                            rows.copy_(own)
                        elif rows.numel():
                            transfers.append(dist.irecv(rows, rank, world.group, tag))
                elif own.numel():
                    transfers.append(dist.isend(own, owner, world.group, tag))
        for transfer in transfers:
            transfer.wait()
        return whole

    @torch.no_grad()
    def _write_checkpoint(self, progress: Progress) -> None:
        """Write checkpoints/step_N with torch distributed checkpoint. Only then delete what it replaces."""
        path = self.run.path / "checkpoints" / step_name(progress.step)

        @writing(path)
        def complete() -> None:
            flush(self.run.path / "metrics.jsonl")
            if self.model.config.model_type == "rwkv":
                (folder / migrate.UNDIVIDED).touch()
            progress.write(folder)

        state = self.optimizer.state
        moments = {name: state[parameter] for name, parameter in self.trained.items() if state.get(parameter)}
        tensors = {"model": dict(self.trained), "optimizer": moments}
        with self._shared_folder(path) as folder:
            with writing(path):
                # Copying ahead from a GPU would pin every copy, at its size rounded up, and torch never frees that.
                writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
                weights.allow_one_process()
                try:
                    dcp.save(tensors, storage_writer=writer, process_group=self.world.group)
                except dcp.CheckpointException as error:
                    raise weights.first_failure(error) from None
            self.world.on_rank_zero(complete)
        self.world.on_rank_zero(writing(path.parent)(self.run.prune_checkpoints))

    @contextmanager
    def _shared_folder(self, path: Path, durable: bool = True) -> Iterator[Path]:
        """Yield a new hidden folder to all ranks, which rank 0 renames to `path` on success."""

        @writing(path)
        def make() -> None:
            refresh(path.parent.parent, path.parent)
            with suppress(FileExistsError):
                folder.mkdir()

        with ExitStack() as stack:
            folder = self.world.on_rank_zero(lambda: stack.enter_context(atomic(path, durable)))
            self.world.on_each_rank(make)
            yield folder
            self.world.on_rank_zero(stack.close)


def _to_cpu(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """No copy, if it is there already in that type."""
    if tensor.is_cpu:
        return tensor.to(dtype).contiguous()
    copy = torch.empty(tensor.shape, dtype=dtype)
    for target, source in zip(copy.view(-1).split(CAST_AT_ONCE), tensor.reshape(-1).split(CAST_AT_ONCE), strict=True):
        target.copy_(source.to(dtype))
    return copy
