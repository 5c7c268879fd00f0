"""A frozen base in 4 or 8 bits, for LoRA (Dettmers et al. 2023, arXiv:2305.14314), through bitsandbytes.

Only weights are quantised, so a layer stays one linear map, whatever else is in the batch. bitsandbytes' own layers are
not used: LLM.int8() rounds activations and picks outlier columns by batch, and on some CPUs its 4-bit layer repacks its
weight and computes in bfloat16 when there is no gradient. With either, a sampler would differ from its trainer.
"""

import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from flatgrpo.errors import UserError, brief, log
from flatgrpo.model import experts, vision

BLOCK = 64  # nf4 weights that share a float32 scale. In int8, a row does.
TRAINED_ON = "flatgrpo_quantize"  # the kind, as a model's attribute and in the metadata of its adapters' file
MERGED_INTO = "flatgrpo_merged_into"  # the kind, in the config of a model that `expand` made
KEEP_THE_BASE = (True, False, "gaussian", "orthogonal", "eva")  # of peft's `init_lora_weights`


class Linear(nn.Linear):
    """What `quantize` turns a layer into. To peft it is a linear layer like any other."""

    kind: str
    was: Any  # nn.Linear or Conv1D
    dtype: torch.dtype  # the compute type
    codes: Tensor  # nf4: [out * in / 2, 1] bytes; int8: [out, in]
    scales: Tensor  # nf4: [out * in / BLOCK]; int8: [out, 1]
    a: Tensor | None  # [rank, in] of the adapters that model.name holds. Rounded with the weight, they would be lost.
    b: Tensor | None  # [out, rank]

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """[out, in], made anew each time. Some architectures read it without calling the layer."""
        weight = _dequantized(self, self.dtype)
        return weight if self.a is None or self.b is None else weight.addmm_(self.b, self.a)

    def forward(self, x: Tensor) -> Tensor:
        y = _Product.apply(x, self) if x.requires_grad else _product(x, self)
        return y if self.a is None or self.b is None else y + F.linear(F.linear(x, self.a), self.b)


class _Product(torch.autograd.Function):
    """Dequantises again in the backward pass. Autograd would keep every layer's weight until then."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Linear) -> Tensor:
        ctx.layer = layer
        return _product(x, layer)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor, None]:
        return d_outputs[0] @ _dequantized(ctx.layer, d_outputs[0].dtype), None


def _product(x: Tensor, layer: Linear) -> Tensor:
    """x [..., in] -> [..., out]"""
    bias = None if layer.bias is None else layer.bias.detach().to(x.dtype)
    if layer.kind == "nf4" and x.is_cuda and layer.in_features % BLOCK == 0:  # on few rows, it reads only the codes
        state = _state(layer, (layer.out_features, layer.in_features), x.dtype)
        return _library().matmul_4bit(x, layer.codes, state, bias=bias)
    return F.linear(x, _dequantized(layer, x.dtype), bias)


def _dequantized(layer: Linear, dtype: torch.dtype) -> Tensor:
    """[out, in]"""
    if layer.kind == "int8":  # multiplied in float32, and rounded once
        return torch.mul(layer.codes, layer.scales, out=torch.empty_like(layer.codes, dtype=dtype))
    blocks = _library().functional.dequantize_4bit(layer.codes, _state(layer, (len(layer.scales), BLOCK), dtype))
    return blocks.view(-1)[: layer.out_features * layer.in_features].view(layer.out_features, -1)


def _state(layer: Linear, shape: tuple[int, int], dtype: torch.dtype) -> Any:
    return _library().functional.QuantState(layer.scales, shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)


def _library() -> Any:
    try:
        import bitsandbytes
    except ImportError as error:
        way_out = 'Install the extra with pip install ".[quantize]".'
        raise UserError(f"A quantised base needs bitsandbytes ({brief(error)}). {way_out}") from None
    return bitsandbytes


def check_stored(config: PreTrainedConfig, name: str, kind: str) -> None:
    """Refuse to load a model that is stored by bitsandbytes, or to quantise one for a second time."""
    stored = getattr(config, "quantization_config", None) or {}
    by_bitsandbytes = stored.get("load_in_4bit") or stored.get("load_in_8bit")
    if by_bitsandbytes or (kind and stored):
        raise UserError(
            f'"{name}" is stored quantised, by {stored.get("quant_method", "bitsandbytes")}. '
            "Name the unquantised model that it was made from, and let model.quantize do the quantising."
        )
    if kind and (merged := getattr(config, MERGED_INTO, None)):
        raise UserError(
            f'"{name}" has adapters merged into {merged} weights. Quantising it again would round away what they '
            'learnt. Set model.quantize to "", or model.name to the adapters, such as the run\'s weights/latest.'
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
def quantize(model: PreTrainedModel, kind: str, dtype: torch.dtype) -> None:
    """Change a model that is on the CPU in its stored type, one layer at a time. `dtype` is the compute type.

    So the codes are the same bits on every machine and in every compute type. Until its turn, a weight is only a
    mapping of its file.
    """
    functional = _library().functional
    for layer in chosen(model):
        weight = (layer.weight.T if type(layer) is Conv1D else layer.weight).float().contiguous()  # [out, in]
        if kind == "nf4":
            padded = F.pad(weight.view(-1), (0, -weight.numel() % BLOCK))
            codes, state = functional.quantize_4bit(padded, blocksize=BLOCK, quant_type="nf4")
            scales = state.absmax
        else:
            codes, largest, _ = functional.int8_vectorwise_quant(weight)
            scales = largest[:, None] / 127
        del layer.weight
        layer.kind, layer.was, layer.dtype = kind, type(layer), dtype
        layer.__class__, (layer.out_features, layer.in_features) = Linear, weight.shape
        for name, tensor in {"codes": codes, "scales": scales, "a": None, "b": None}.items():
            layer.register_buffer(name, tensor, persistent=False)
    vars(model)[TRAINED_ON] = kind
    if fused := sum(weight.numel() for weight in experts.fused(model).values()):
        log(f"model.quantize does not reach fused experts. Their {fused * dtype.itemsize / 1e9:.1f} GB stay {dtype}.")


def cast_rest(model: PreTrainedModel, fresh: PreTrainedModel) -> None:
    """Give all else the types of a model that was built in the compute type, and the buffers that it worked out.

    `.to` would round the rotary frequencies, and leave Gemma's embedding scale as the stored type has rounded it.
    """
    stored = fresh.state_dict()
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = tensor.data.to(torch.float32 if _stays_float32(model, name) else stored[name].dtype)
    for name, buffer in fresh.named_buffers():
        if name not in stored:
            model.get_buffer(name).data = buffer
    for config in filter(None, (model.config, *(getattr(model.config, name) for name in model.config.sub_configs))):
        config.dtype = fresh.dtype


def absorb(model: PreTrainedModel, settings: Any, folder: Path) -> None:
    """Move the adapters that peft has put on quantised layers into their `a` and `b`. Others are left to be merged."""
    import peft

    for name, wrapper in list(model.named_modules()):
        if type(layer := getattr(wrapper, "base_layer", None)) is not Linear:
            continue
        plain = type(wrapper) is peft.tuners.lora.Linear and not wrapper.lora_variant and not settings.lora_bias
        if not plain or settings.init_lora_weights not in KEEP_THE_BASE:
            raise UserError(
                f"{folder} is no plain LoRA: it changes the weights under it, which quantised ones cannot follow. "
                "Merge it into its base with peft, and set model.name to the result."
            )
        a, b = (half["default"].weight.detach() for half in (wrapper.lora_A, wrapper.lora_B))
        a, b = a.to(layer.dtype), (b * wrapper.scaling["default"]).to(layer.dtype)
        layer.a = a if layer.a is None else torch.cat([layer.a, a])
        layer.b = b if layer.b is None else torch.cat([layer.b, b], dim=1)
        model.set_submodule(name, layer)


def expand(model: PreTrainedModel) -> None:
    """Make the quantised layers plain ones again, which compute the same."""
    for layer in [layer for layer in model.modules() if type(layer) is Linear]:
        weight, plain = layer.weight, layer.was
        for name in ("codes", "scales", "a", "b", "kind", "was", "dtype"):
            delattr(layer, name)
        layer.__class__ = plain
        layer.register_parameter("weight", nn.Parameter(weight.T.contiguous() if plain is Conv1D else weight))
    setattr(model.config, MERGED_INTO, vars(model)[TRAINED_ON])


def metadata(model: PreTrainedModel) -> dict[str, str] | None:
    """For the file of the model's adapters. Loading them then gives the base that they were trained on."""
    return {"format": "pt", TRAINED_ON: vars(model)[TRAINED_ON]} if TRAINED_ON in vars(model) else None
