"""Faster forms of some of HF's layers. Each computes the same function as the one it replaces."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

FEW_ROWS, BLOCK = 256, 64


def fuse_gelu(model: nn.Module) -> None:
    """GPT-2's activation is written as eight operations, each of which keeps a tensor for the backward pass."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is NewGELUActivation:
                setattr(parent, name, nn.GELU(approximate="tanh"))


def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For the output layer, with no gradient. On CPU in float32, oneDNN is about 1.5 times as fast as the default."""
    if x.is_cpu and x.dtype == torch.float32 and x.numel() and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


def for_cpu_decoding(model: nn.Module) -> None:
    """Speed up the model's linear layers on few rows. It can then no longer be trained."""
    for module in model.modules():
        if type(module) is Conv1D:  # GPT-2's is [in, out]. Only the order in memory changes.
            module.weight.data = module.weight.data.T.contiguous().T
        if type(module) is Conv1D or type(module) is nn.Linear:
            weight = module.weight.data.T if type(module) is Conv1D else module.weight.data
            blocks = weight.unflatten(0, (-1, math.gcd(len(weight), BLOCK))).mT  # a view, so new weights reach it
            module.forward = partial(_in_blocks, weight, blocks, module.bias)  # type: ignore[method-assign]


def _in_blocks(weight: Tensor, blocks: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """x [..., in] @ blocks [out / 64, in, 64]. Each block stays in a core's cache, and even one row uses all cores."""
    rows = x.reshape(1, -1, x.shape[-1])
    if rows.shape[1] > FEW_ROWS:
        return nn.functional.linear(x, weight, bias)
    y = torch.bmm(rows.expand(len(blocks), -1, -1), blocks).transpose(0, 1).reshape(*x.shape[:-1], len(weight))
    return y if bias is None else y.add_(bias)
