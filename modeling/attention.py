"""Our attention inside an HF model. The model computes queries, keys and values; the caller decides who sees what.

`hidden_states(model, tokens, positions, attend)` runs the model's own layers with no HF cache and no HF mask, and
each layer calls `attend`. The trainer's `attend` is in context.py and the sampler's in passes.py.

Axes: H query heads, Hkv key/value heads, Q queries, K keys, D head size.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from support.utils import UserError

NAME, EAGER_FLOAT32 = "flatgrpo", "eager_float32"
# On recent GPUs torch prefers cuDNN's attention, which builds a plan for each new shape. Ours change on every call.
torch.backends.cuda.enable_cudnn_sdp(False)


@dataclass(frozen=True)
class Layer:
    """One attention layer. It is also the key under which its keys and values are kept."""

    module: nn.Module
    scale: float
    window: int | None  # a query sees this many positions, its own included
    softcap: float | None


Attend = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]  # [B, H, Q, D], 2 x [B, Hkv, Q, D] -> [B, H, Q, D]
KeysValues = dict[Layer, tuple[Tensor, Tensor]]


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None or kwargs.get("s_aux") is not None:
        raise NotImplementedError("its attention has a bias or sinks")
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    layer = Layer(module, scale, kwargs.get("sliding_window"), kwargs.get("softcap"))
    return kwargs["attend"](layer, query, key, value).transpose(1, 2).contiguous(), None


def _eager_float32(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """The architecture's own eager attention, which in bfloat16 would round the scores before the softmax."""
    eager = sys.modules[type(module).__module__].eager_attention_forward
    return eager(module, query.float(), key.float(), value.float(), attention_mask, **kwargs)[0].to(value.dtype), None


AttentionInterface.register(NAME, _dispatch)
AttentionInterface.register(EAGER_FLOAT32, _eager_float32)
AttentionMaskInterface.register(EAGER_FLOAT32, eager_mask)


def use_eager(model: PreTrainedModel) -> None:
    replaceable = hasattr(sys.modules[type(model).__module__], "eager_attention_forward")
    model.set_attn_implementation(EAGER_FLOAT32 if replaceable else "eager")


def on_fast_path(model: PreTrainedModel) -> bool:
    return model.config._attn_implementation == NAME


def require_fast_path(model: PreTrainedModel, need: str) -> None:
    if not on_fast_path(model):
        raise UserError(
            f"{need}, but {model.name_or_path} runs on the plain forward, which cannot leave out evicted tokens. "
            "Sample with compaction.window_size 0, or use another model."
        )


def hidden_states(model: PreTrainedModel, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """tokens, positions [B, Q] -> the input of the output layer, [B, Q, hidden]."""
    return model.base_model(input_ids=tokens, position_ids=positions, use_cache=False, attend=attend)[0]


def visible(layer: Layer, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """[..., Q], [..., K] -> [..., Q, K], true where causality and the layer's window let a query see a key."""
    queries, keys = query_positions[..., :, None], key_positions[..., None, :]
    return keys <= queries if layer.window is None else (keys <= queries) & (keys > queries - layer.window)


def cap(scores: Tensor, limit: float | None) -> Tensor:
    return scores if limit is None else torch.tanh(scores / limit) * limit


def product(query: Tensor, key: Tensor) -> Tensor:
    """[..., Q, D] @ [..., D, K] -> [..., Q, K] in float32.

    Trained models have scores in the thousands that differ by ones, and bfloat16 would round the difference away.
    """
    if key.is_cuda and key.dtype != torch.float32 and not torch.is_grad_enabled():  # needs no float32 copy of the keys
        flat = torch.bmm(query.flatten(0, -3), key.flatten(0, -3), out_dtype=torch.float32)
        return flat.unflatten(0, query.shape[:-2])
    return query.float() @ key.float()


def attention(layer: Layer, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    """Attention under `bias` [..., Q, K] of 0 and -inf. With none, the keys are the queries' own tokens, in order."""
    length = query.shape[2]
    if bias is None and (layer.softcap is not None or length > (layer.window or length)):
        positions = torch.arange(length, device=query.device)
        bias = as_bias(visible(layer, positions, positions), query.dtype)
    # CUDA's fused kernel for a bias needs one key head per query head.
    if key.shape[1] != query.shape[1] and (layer.softcap is not None or (query.is_cuda and bias is not None)):
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    if layer.softcap is not None:  # SDPA cannot soft-cap
        assert bias is not None
        scores = cap(product(query, key.mT) * layer.scale, layer.softcap) + bias
        return scores.softmax(-1).to(value.dtype) @ value
    causal, gqa = bias is None, key.shape[1] != query.shape[1]
    return F.scaled_dot_product_attention(query, key, value, bias, is_causal=causal, scale=layer.scale, enable_gqa=gqa)


def as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full(mask.shape, -torch.inf, dtype=dtype, device=mask.device).masked_fill_(mask, 0)
