"""Write weights/step_N and final/ from the ranks' weights, of which no rank gathers more than one file's worth.

Sharded ranks work in rounds: each is sent the slices of one layer, and writes that layer's file. The slices travel
from CPU to CPU on `world.control`, so this needs no NCCL, and can run on a thread beside a pass.
"""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from flatgrpo.config import Config
from flatgrpo.files import flush
from flatgrpo.model import export as saving, lora
from flatgrpo.model.export import Layout, Tensors, Written
from flatgrpo.runs import versions, weights
from flatgrpo.runs.versions import Version
from flatgrpo.trainer import together
from flatgrpo.trainer.distributed import World

CAST_AT_ONCE = 2**24  # entries, which bounds what a copy takes of a GPU's memory


def layout(model: Any, dtype: torch.dtype) -> Layout:
    return saving.layout(model, dtype, by_layers=any(isinstance(x, DTensor) for x in model.parameters()))


def publish(layout: Layout, version: Version, files: dict[Path, bytes], config: Config, world: World) -> None:
    """Write weights/step_N, point weights/latest at it, and delete old versions."""
    path, durable = versions.folder(config.output_dir, version.number), weights.is_history(version, config)
    with together.atomic(world, path, durable) as folder:
        written = _write(layout, path, folder, durable, world)
        together.zero(world, path, lambda: weights.complete(layout, written, folder, version, files))
    together.zero(world, path, lambda: weights.announce(version, config))


def finish(model: Any, version: Version, files: dict[Path, bytes], config: Config, world: World) -> None:
    """Write final/, in float32."""
    path, final = config.output_dir / "final", layout(model, torch.float32)
    uses = Counter(() if lora.has_adapters(model) else model.state_dict(keep_vars=True).values())
    shared = [tensor for tensor in uses if uses[tensor] > 1]  # the original may have these under a second name
    with together.atomic(world, path) as folder:
        written = _write(final, path, folder, True, world)
        tied = _gather(final, [dict(zip(shared, shared, strict=True))], world)
        together.zero(world, path, lambda: weights.finish(final, written, tied, folder, version, files, config))


def _write(layout: Layout, path: Path, folder: Path, durable: bool, world: World) -> Written:
    """The layout's files, in the `folder` that will become `path`."""

    def write(mine: list[str], whole: Tensors) -> Written:
        if not mine:
            return {}
        written = saving.write_file(layout, mine[0], whole, folder)
        if durable:
            flush(folder / mine[0])
        return written

    names, found = list(layout.files), Written()
    for start in range(0, len(names), world.size):
        now = names[start : start + world.size]
        whole = _gather(layout, [layout.files[name] for name in now], world)
        for written in together.each(world, path, partial(write, now[world.rank :][:1], whole)):
            found |= written
        del whole
    return found


@torch.no_grad()
def _gather(layout: Layout, parts: list[dict[Any, Tensor]], world: World) -> dict[Any, Tensor]:
    """Rank r gets the whole values of `parts[r]`, on the CPU and in the layout's type."""
    whole, transfers = {}, list[Any]()
    for owner, part in enumerate(parts):
        for tag, (name, tensor) in enumerate(part.items()):
            dtype = layout.dtype_of(tensor)
            if not isinstance(tensor, DTensor):
                if owner == world.rank:
                    whole[name] = _on_cpu(tensor, dtype)
                continue
            assert tensor.placements == (Shard(0),), "the slices must be `chunk`s of rows, as FSDP2 cuts them"
            own = _on_cpu(tensor.to_local(), dtype)
            if owner == world.rank:
                whole[name] = torch.empty(tensor.shape, dtype=dtype)
                for rank, rows in enumerate(whole[name].chunk(world.size)):  # the last ranks may have none
                    if rank == owner:
                        rows.copy_(own)
                    elif rows.numel():
                        transfers.append(dist.irecv(rows, rank, world.control, tag))
            elif own.numel():
                transfers.append(dist.isend(own, owner, world.control, tag))
    for transfer in transfers:
        transfer.wait()
    return whole


def _on_cpu(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """No copy, if it is there already in that type."""
    if tensor.is_cpu:
        return tensor.detach().to(dtype).contiguous()
    copy = torch.empty(tensor.shape, dtype=dtype)
    for target, source in zip(*(x.reshape(-1).split(CAST_AT_ONCE) for x in (copy, tensor)), strict=True):
        target.copy_(source.to(dtype))
    return copy
