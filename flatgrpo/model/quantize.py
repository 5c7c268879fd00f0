"""A frozen base in 4 or 8 bits, for LoRA (Dettmers et al. 2023, arXiv:2305.14314), through bitsandbytes.

Only weights are quantised, so a layer stays one linear map, whatever else is in the batch. bitsandbytes' own layers are
not used: LLM.int8() rounds activations and picks outlier columns by batch, and on some CPUs its 4-bit layer repacks its
weight and computes in bfloat16 when there is no gradient. With either, a sampler would differ from its trainer.
"""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from flatgrpo.errors import UserError, brief, log
from flatgrpo.model import vision
from flatgrpo.model.layers import fused_experts

BLOCK = 64  # nf4 weights that share a float32 scale. In int8, a row does.
MERGED_INTO = "flatgrpo_merged_into"  # in the config of a model that `dequantize` made: the kind that it had


class QuantizedLinear(nn.Linear):
    """What `quantize` turns a layer into. To peft it is a linear layer like any other."""

    kind: str  # "nf4" or "int8"
    original_class: Any  # nn.Linear or Conv1D
    codes: Tensor  # nf4: [out * in / 2, 1] bytes; int8: [out, in]
    scales: Tensor  # nf4: [out * in / BLOCK]; int8: [out, 1]
    # The adapters that model.name holds stay beside the weight. Rounded with it, they would be lost.
    a: Tensor  # [rank, in] in the compute type, where the rank is 0 without any
    b: Tensor  # [out, rank]

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """[out, in], made anew each time. Some architectures read it without calling the layer."""
        return self.dequantized(self.a.dtype).addmm_(self.b, self.a)

    def forward(self, x: Tensor) -> Tensor:
        y = _Product.apply(x, self) if x.requires_grad else self.product(x)
        return y + F.linear(F.linear(x, self.a), self.b) if len(self.a) else y

    def add_lora(self, a: Tensor, b: Tensor) -> None:
        self.a = torch.cat([self.a, a.to(self.a)])
        self.b = torch.cat([self.b, b.to(self.b)], dim=1)

    def product(self, x: Tensor) -> Tensor:
        """x [..., in] -> [..., out]"""
        bias = None if self.bias is None else self.bias.detach().to(x.dtype)
        if self.kind == "nf4" and x.is_cuda and self.in_features % BLOCK == 0:  # on few rows, it reads only the codes
            return _bitsandbytes().matmul_4bit(x, self.codes, self._nf4_state(self.in_features, x.dtype), bias=bias)
        return F.linear(x, self.dequantized(x.dtype), bias)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        """[out, in]"""
        if self.kind == "int8":  # multiplied in float32, and rounded once
            return torch.mul(self.codes, self.scales, out=torch.empty_like(self.codes, dtype=dtype))
        padded = _bitsandbytes().functional.dequantize_4bit(self.codes, self._nf4_state(BLOCK, dtype))
        return padded.view(-1)[: self.out_features * self.in_features].view(self.out_features, -1)

    def _nf4_state(self, columns: int, dtype: torch.dtype) -> Any:
        """How bitsandbytes is to read the codes, as a matrix with this many columns."""
        shape = len(self.scales) * BLOCK // columns, columns
        return _bitsandbytes().functional.QuantState(self.scales, shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)


class _Product(torch.autograd.Function):
    """Dequantises again in the backward pass. Autograd would keep every layer's weight until then."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.layer = layer
        return layer.product(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad @ ctx.layer.dequantized(grad.dtype), None


def _bitsandbytes() -> Any:
    try:
        import bitsandbytes
    except ImportError as error:
        raise UserError(
            f'A quantised base needs bitsandbytes ({brief(error)}). Install the extra with pip install ".[quantize]".'
        ) from None
    return bitsandbytes


def check_stored(config: PreTrainedConfig, name: str, kind: str) -> None:
    """Refuse to load a model that is stored by bitsandbytes, or to quantise one for a second time."""
    stored = getattr(config, "quantization_config", None) or {}
    if stored.get("load_in_4bit") or stored.get("load_in_8bit") or (kind and stored):
        raise UserError(
            f'"{name}" is stored quantised, by {stored.get("quant_method", "bitsandbytes")}. '
            "Name the unquantised model that it was made from, and let model.quantize do the quantising."
        )
    if kind and hasattr(config, MERGED_INTO):
        raise UserError(
            f'"{name}" has adapters merged into {getattr(config, MERGED_INTO)} weights. Quantising it again would '
            'round away what they learnt. Set model.quantize to "", or model.name to the adapters, such as the run\'s '
            "weights/latest."
        )


def chosen(model: PreTrainedModel) -> list[Any]:
    """The layers to quantise: the language model's inner linear ones. `model` may be on the meta device."""
    output, tower = model.get_output_embeddings(), vision.tower_parameters(model)
    return [
        layer
        for name, layer in model.named_modules()
        if type(layer) in (nn.Linear, Conv1D)
        and not (layer is output or layer.weight in tower or _stays_float32(model, f"{name}.weight"))
    ]


def _stays_float32(model: PreTrainedModel, name: str) -> bool:
    """Whether transformers keeps that tensor in float32 in any compute type."""
    return any(re.search(part.replace("*", ".*"), name) for part in model._keep_in_fp32_modules_strict or ())


@torch.no_grad()
def quantize(model: Any, kind: str, empty: PreTrainedModel) -> None:
    """Change a model that is on the CPU in its stored type. `empty` is the same model, built in the compute type.

    The codes are thus the same bits on every machine and in every compute type. Until its turn, a weight is only a
    mapping of its file.
    """
    functional, dtype = _bitsandbytes().functional, empty.dtype
    for layer in chosen(model):
        weight = (layer.weight.T if type(layer) is Conv1D else layer.weight).float().contiguous()
        rows, columns = layer.out_features, layer.in_features = weight.shape
        if kind == "nf4":
            padded = F.pad(weight.view(-1), (0, -rows * columns % BLOCK))
            codes, state = functional.quantize_4bit(padded, blocksize=BLOCK, quant_type="nf4")
            scales = state.absmax
        else:
            codes, largest, _ = functional.int8_vectorwise_quant(weight)
            scales = largest[:, None] / 127
        del layer.weight
        layer.kind, layer.original_class = kind, type(layer)
        layer.__class__ = QuantizedLinear  # in place, since a layer may be shared
        a, b = torch.empty(0, columns, dtype=dtype), torch.empty(rows, 0, dtype=dtype)
        for name, buffer in dict(codes=codes, scales=scales, a=a, b=b).items():
            layer.register_buffer(name, buffer, persistent=False)

    # All else gets the types of `empty`, and its buffers. `model.to` would round the rotary frequencies, and leave
    # Gemma's embedding scale as the stored type has rounded it.
    like = empty.state_dict()
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = tensor.data.to(torch.float32 if _stays_float32(model, name) else like[name].dtype)
    for name, buffer in empty.named_buffers():
        if name not in like:
            model.get_buffer(name).data = buffer
    set_dtype(model.config, dtype)
    model.quantized_as = kind  # saved adapters record it, also after `dequantize`
    if fused := sum(map(torch.numel, fused_experts(model).values())):
        log(f"model.quantize does not reach fused experts. Their {fused * dtype.itemsize / 1e9:.1f} GB stay {dtype}.")


def set_dtype(config: PreTrainedConfig, dtype: torch.dtype) -> None:
    """Also in the configs of its parts, such as a vision tower."""
    for part in filter(None, [config, *(getattr(config, name) for name in config.sub_configs)]):
        part.dtype = dtype


def dequantize(model: Any) -> None:
    """Make the quantised layers plain ones again, which compute the same."""
    for layer in model.modules():
        if type(layer) is QuantizedLinear:
            weight = layer.weight.T.contiguous() if layer.original_class is Conv1D else layer.weight
            layer.__class__ = layer.original_class
            layer._buffers.clear()
            layer.register_parameter("weight", nn.Parameter(weight))
    setattr(model.config, MERGED_INTO, model.quantized_as)
