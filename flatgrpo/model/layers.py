"""Faster forms of some of HF's layers. Each computes the same function as the one it replaces."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

FEW_ROWS, LARGE_WEIGHT = 64, 2**20
HAS_ONEDNN = torch.backends.mkldnn.is_available()


def fuse_gelu(model: nn.Module) -> None:
    """GPT-2's activation is written as eight operations, each of which keeps a tensor for the backward pass."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is NewGELUActivation:
                setattr(parent, name, nn.GELU(approximate="tanh"))


def for_cpu_decoding(model: nn.Module) -> None:
    """Speed up the model's linear layers on few rows. It can then no longer be trained."""
    for module in model.modules():
        if type(module) is Conv1D:  # GPT-2's is [in, out]. Only the order in memory changes.
            module.weight.data = module.weight.data.T.contiguous().T
        if type(module) is Conv1D or type(module) is nn.Linear:
            weight = module.weight.data.T if type(module) is Conv1D else module.weight.data  # new weights reach a view
            module.forward = partial(linear, weight=weight, bias=module.bias)  # type: ignore[method-assign]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x [..., in], weight [out, in] -> [..., out], with no gradient.

    On CPU in float32, torch's own is up to three times slower on few rows, or on a wide output layer.
    """
    if not (x.is_cpu and x.dtype == torch.float32 and x.numel() and HAS_ONEDNN):
        return nn.functional.linear(x, weight, bias)
    rows, wide = x.reshape(-1, x.shape[-1]), weight.shape[0] > 16 * weight.shape[1]
    if len(rows) > FEW_ROWS:
        return _onednn(x, weight, bias) if wide else nn.functional.linear(x, weight, bias)
    # With the weight on the left, the library repacks the few rows and reads the weight once, as it lies.
    if len(rows) == 1 and torch.compiler.is_compiling():  # this becomes one loop on all cores, with no call to make
        y = (weight * rows).sum(-1, keepdim=True)
    elif wide or (len(rows) > 4 and weight.numel() >= LARGE_WEIGHT):  # oneDNN takes longer to start
        y = _onednn(weight, rows, None)
    elif len(rows) == 1 and weight.shape[0] % 2 == 0:  # a matrix times a vector runs on one core, but a batch does not
        y = torch.bmm(weight.reshape(2, -1, weight.shape[1]), rows.T.expand(2, -1, -1)).view(-1, 1)
    elif len(rows) == 3:  # the library has a kernel for four
        y = torch.mm(weight, nn.functional.pad(rows, (0, 0, 0, 1)).T)[:, :3]
    else:
        y = torch.mm(weight, rows.T)
    y = y.T.contiguous().view(*x.shape[:-1], -1)
    return y if bias is None else y.add_(bias)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
