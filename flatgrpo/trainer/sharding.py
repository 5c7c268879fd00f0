"""FSDP2: each rank keeps a slice of every weight, gradient and optimizer state, and gathers one layer at a time."""

import ctypes
import math
import platform
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import PreTrainedModel

from flatgrpo.errors import log
from flatgrpo.model import attention, loading as models, meta_init as stored, probe, vision
from flatgrpo.model.meta_init import Absent
from flatgrpo.trainer import distributed as ranks
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.forward_backward import Policy

M_MMAP_THRESHOLD = -3  # of glibc's malloc.h


def open_model(
    name: str, dtype: torch.dtype, processor_kwargs: dict[str, Any], world: World
) -> tuple[PreTrainedModel, Absent]:
    """`models.load_model` with placeholders for weights, which `shard` fills. Rank zero runs the probe for all."""
    if world.device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # Or glibc would keep most of the layers that a pass has gathered and freed, and sharding would save little.
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**20)
    model, absent, obstacle = stored.open_model(name, dtype, world.device)
    if obstacle and world.rank == 0:
        log(f"trainer: every rank has loaded all of {name} into CPU memory before it takes its slice: {obstacle}.")
    models.prepare(model)
    probe.take_over(model)
    vision.use_processor(model, name, processor_kwargs)

    def run_probe() -> probe.Verdict:
        with stored.layer_by_layer(model, absent, _layers(model), [mixer.module for mixer in probe.run_alone(model)]):
            return probe.verdict(model, name)

    probe.adopt(model, ranks.from_zero(world, run_probe))
    return model, absent


def _layers(model: PreTrainedModel) -> list[nn.Module]:
    language = attention.language_model(model)
    names = {*(model._no_split_modules or ()), *(language._no_split_modules or ())}
    return [module for module in language.modules() if type(module).__name__ in names]


def shard(policy: Policy, world: World, absent: Absent | None = None) -> None:
    """Shard a policy, a layer at a time. Of the weights that are `absent`, a rank then reads only its own rows."""
    mesh, absent = init_device_mesh(world.device.type, (world.size,)), absent or {}
    precision = MixedPrecisionPolicy(policy.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    reads = {name: absent[parameter] for name, parameter in policy.named_parameters() if parameter in absent}
    # The root keeps the embeddings and the output layer, which may be one tensor, and a vision tower, which each rank
    # runs as often as it has images.
    for module in [*reversed(_layers(policy.model)), policy]:
        for parameter in module.parameters():
            if absent.pop(parameter, None):  # FSDP2 wants a contiguous tensor. It copies out a slice and drops it.
                parameter.data = parameter.new_empty(parameter.shape)
        fully_shard(module, mesh=mesh, mp_policy=precision)
    if hasattr(policy, "set_reduce_scatter_unused_params"):  # older versions lack it
        policy.set_reduce_scatter_unused_params(True)  # type: ignore[operator]  # rows may use different weights
    for name in list(reads):
        whole: Any = policy.get_parameter(name).detach()
        own, start = whole.to_local(), world.rank * math.ceil(len(whole) / world.size)  # as `torch.chunk` cuts
        own.copy_(reads.pop(name)(slice(start, start + len(own)), own.device))
    policy.sharded_over = world
