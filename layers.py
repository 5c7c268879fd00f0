"""Faster forms of some of HF's layers. Each computes the same function as the one it replaces."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

FEW_ROWS = 128


def fuse_gelu(model: nn.Module) -> None:
    """GPT-2's activation is written as eight operations, each of which keeps a tensor for the backward pass."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is NewGELUActivation:
                setattr(parent, name, nn.GELU(approximate="tanh"))


def for_cpu_decoding(model: nn.Module) -> None:
    """With a few rows, the CPU's matmul is faster as weight @ rowsᵀ, on a weight stored as [out, in]."""
    for module in model.modules():
        if type(module) is Conv1D:
            module.weight.data = module.weight.data.T.contiguous().T
            module.forward = partial(_linear, module.weight.data.T, module.bias)  # type: ignore[method-assign]
        elif type(module) is nn.Linear:
            module.forward = partial(_linear, module.weight, module.bias)  # type: ignore[method-assign]


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if not 1 < len(rows) <= FEW_ROWS:
        return nn.functional.linear(x, weight, bias)
    columns = torch.mm(weight, rows.T) if bias is None else torch.addmm(bias[:, None], weight, rows.T)
    return columns.T.contiguous().view(*x.shape[:-1], -1)
