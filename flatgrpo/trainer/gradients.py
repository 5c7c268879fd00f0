"""The policy's gradients on one rank: summing them over the ranks, and their norm."""

import math
from typing import Any

import torch
import torch.distributed as dist

from flatgrpo.trainer.policy import Policy

ALIGNMENT = 64  # entries, so that every gradient starts where fused kernels like it
BUCKET = 2**26  # entries in one all-reduce, of which Gloo makes a copy


class Gradients:
    """They exist from the start, so that a rank with no rows reduces and steps just as the others do.

    Unless FSDP2 has sharded them, they are views of one buffer, which takes a few large messages to reduce.
    """

    def __init__(self, policy: Policy) -> None:
        self.sharded_over = policy.sharded_over
        self.parameters = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        if self.sharded_over:
            for parameter in self.parameters:
                parameter.grad = torch.zeros_like(parameter)
            return
        sizes = [math.ceil(parameter.numel() / ALIGNMENT) * ALIGNMENT for parameter in self.parameters]
        self.buffer = self.parameters[0].new_zeros(sum(sizes))
        for parameter, own in zip(self.parameters, self.buffer.split(sizes), strict=True):
            # With the parameter's strides, which a fused optimizer takes for granted.
            strides = torch.empty_like(parameter, device="meta").stride()
            parameter.grad = own.as_strided(parameter.shape, strides)
        # A sparse embedding adds to its tokens' rows of that gradient, where each pass would make a whole second one.
        if policy.model.device.type == "cpu" and policy.dtype == torch.float32:
            for module in policy.modules():
                if isinstance(module, torch.nn.Embedding):
                    module.sparse = True

    @property
    def local(self) -> list[Any]:
        gradients: list[Any] = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        return [gradient.to_local() for gradient in gradients] if self.sharded_over else gradients

    def reduce(self) -> float:
        """Sum them over all ranks. Returns the norm of the whole, which every rank finds the same."""
        # A sum, not a mean: the loss is already divided by the whole step's tokens.
        if self.sharded_over:
            self.multiply(self.sharded_over.size)  # FSDP2 has averaged
        elif dist.is_initialized():
            self._check_in_buffer()
            for work in [dist.all_reduce(bucket, async_op=True) for bucket in self.buffer.split(BUCKET)]:
                work.wait()
        # Row by row: on a CPU, one float32 norm over millions of entries is off in the third digit.
        square = torch.stack([torch.linalg.vector_norm(g, dim=-1).double().square().sum() for g in self.local]).sum()
        if self.sharded_over:
            dist.all_reduce(square)
        return math.sqrt(square)

    def multiply(self, factor: float) -> None:
        if factor != 1:
            torch._foreach_mul_(self.local, factor)

    def zero(self) -> None:
        torch._foreach_zero_(self.local)

    def _check_in_buffer(self) -> None:
        address = self.buffer.untyped_storage().data_ptr()
        if any(x.grad is None or x.grad.untyped_storage().data_ptr() != address for x in self.parameters):
            raise RuntimeError("A .grad was replaced, so the ranks would not sum it. Change gradients in place.")
