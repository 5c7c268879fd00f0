"""FSDP2: each rank keeps a slice of every weight, gradient and optimizer state, and gathers one layer at a time."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from trainer.ranks import World
from trainer.segments import Policy


def shard(policy: Policy, world: World) -> None:
    """Shard a policy that is on the CPU. Its layers move to the device one by one."""
    mesh = init_device_mesh(world.device.type, (world.size,))
    precision = MixedPrecisionPolicy(policy.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    names = policy.model._no_split_modules or ()
    layers = [module for module in policy.model.modules() if type(module).__name__ in names]
    # The root keeps the embeddings and the output layer, which may be one tensor.
    for module in [*reversed(layers), policy]:
        fully_shard(module, mesh=mesh, mp_policy=precision)
    policy.sharded_over = world


def local(tensor: Tensor) -> Tensor:
    """This rank's slice."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All slices joined. Every rank must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
