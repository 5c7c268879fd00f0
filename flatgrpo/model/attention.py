"""Our attention inside an HF model. The model computes queries, keys and values; the caller decides who sees what.

`hidden_states(model, tokens, positions, attend)` runs the model's own layers with no HF cache and no HF mask, and
each attention layer calls `attend`. The trainer's `attend` is in context.py and the sampler's in passes.py. Recurrent
layers call `recur` in the same way: see recurrent.py.

Axes: H query heads, Hkv key/value heads, Q queries, K keys, D head size.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from flatgrpo.errors import UserError
from flatgrpo.model import longrope, recurrent
from flatgrpo.model.recurrent import Recur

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
    chunk: int | None = None  # the sequence is cut every so many positions, and a query sees only its own part
    sinks: Tensor | None = field(default=None, compare=False)  # [H] the score of one more key, whose value is zero

    @property
    def reach(self) -> "Reach":
        """Layers with the same one can share a mask."""
        return self.window, self.chunk


Reach = tuple[int | None, int | None]
Attend = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]  # [B, H, Q, D], 2 x [B, Hkv, Q, D] -> [B, H, Q, D]
KeysValues = dict[Layer, tuple[Tensor, Tensor]]


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise NotImplementedError("its attention has a bias")
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    chunk = getattr(getattr(module, "config", None), "attention_chunk_size", None)
    chunk = chunk if chunk and module.config.layer_types[module.layer_idx] == "chunked_attention" else None
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _retuned(module, query, kwargs["positions"])
    layer = Layer(module, scale, kwargs.get("sliding_window"), kwargs.get("softcap"), chunk, kwargs.get("s_aux"))
    return kwargs["attend"](layer, query, key, value).transpose(1, 2).contiguous(), None


def _retuned(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Llama 4 has scaled each query by its place in the pass, which it takes for its position."""
    places = torch.arange(query.shape[2], device=query.device)
    right, used = (((x + 1) // module.floor_scale).log1p() * module.attn_scale + 1 for x in (positions, places))
    return (query * (right / used)[:, None, :, None]).to(query.dtype)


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


def language_model(model: PreTrainedModel) -> PreTrainedModel:
    """The part from the embeddings to the last norm: no output layer, and no vision tower."""
    inner: Any = model.get_decoder() if model.config.get_text_config() is not model.config else model
    if inner.base_model is not inner:
        return inner.base_model
    return next((child for child in inner.children() if isinstance(child, PreTrainedModel)), inner)


def on_fast_path(model: PreTrainedModel) -> bool:
    return language_model(model).config._attn_implementation == NAME


def switch(model: PreTrainedModel, ours: bool) -> None:
    """Between our attention and what the language model had. A vision tower keeps its own."""
    config = language_model(model).config
    built_in = vars(model).setdefault("flatgrpo_built_in", config._attn_implementation)
    config._attn_implementation_internal = NAME if ours else built_in


def keep_own_forward(model: PreTrainedModel) -> None:
    """A call with no `attend`, as `generate` makes, stays the plain forward."""
    calls: list[bool] = []  # under way: whether each found the model on the fast path
    for module in {model, language_model(model)}:  # either may make masks
        module.register_forward_pre_hook(partial(_enter, model, calls), with_kwargs=True)
        module.register_forward_hook(partial(_leave, model, calls), with_kwargs=True, always_call=True)


def _enter(model: PreTrainedModel, calls: list[bool], _: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
    if "attend" not in kwargs:
        calls.append(on_fast_path(model))
        switch(model, ours=False)


def _leave(model: PreTrainedModel, calls: list[bool], _: nn.Module, __: Any, kwargs: dict[str, Any], ___: Any) -> None:
    if "attend" not in kwargs:
        switch(model, ours=calls.pop())


def require_fast_path(model: PreTrainedModel, need: str, plain_rows: bool = False) -> None:
    """For leaving out evicted tokens."""
    if plain_rows or not on_fast_path(model):
        why = "runs on the plain forward, which cannot leave out evicted tokens"
    elif recurrent.mixers(model):
        why = "has recurrent layers, whose state cannot forget evicted tokens"
    elif longrope.short_length(model):
        why = "has two sets of rotary frequencies, and evicted tokens cannot be run again with the second"
    else:
        return
    raise UserError(
        f"{need}, but {model.name_or_path} {why}. Sample with compaction.window_size 0, or use another model."
    )


def as_embedded(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    """Some models embed another token for a placeholder with no image behind it. The probe finds out which."""
    for token, other in vars(model).get("flatgrpo_stand_ins", ()):
        tokens = tokens.masked_fill(tokens == token, other)
    return tokens


def hidden_states(
    model: PreTrainedModel,
    tokens: Tensor,
    positions: Tensor,
    attend: Attend,
    recur: Recur = recurrent.from_the_start,
    given: dict[str, Any] | None = None,
) -> Tensor:
    """tokens, positions [B, Q] -> the input of the output layer, [B, Q, hidden]. `given` is from `vision.given`."""
    inputs = {"input_ids": as_embedded(model, tokens), "position_ids": positions} | (given or {})
    hidden = language_model(model)(**inputs, use_cache=False, attend=attend, recur=recur, positions=positions)[0]
    return hidden.to(model.get_output_embeddings().weight.dtype)  # Mamba's are float32 in any case


def first_visible(layer: Layer, position: Any) -> Any:
    """The lowest position that a query sees, or something below 0. For a number or a tensor."""
    if layer.chunk is not None:
        return position - position % layer.chunk
    return 0 if layer.window is None else position - layer.window + 1


def visible(layer: Layer, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """[..., Q], [..., K] -> [..., Q, K], true where causality and the layer's reach let a query see a key."""
    queries, keys = query_positions[..., :, None], key_positions[..., None, :]
    return (keys <= queries) & (keys >= first_visible(layer, queries)) if any(layer.reach) else keys <= queries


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
    if bias is None and (layer.softcap is not None or length > (layer.chunk or layer.window or length)):
        positions = torch.arange(length, device=query.device)
        bias = as_bias(visible(layer, positions, positions), query.dtype)
    if layer.sinks is not None:
        return _with_sinks(layer, query, key, value, bias)
    # CUDA's fused kernel for a bias needs one key head per query head.
    if key.shape[1] != query.shape[1] and (layer.softcap is not None or (query.is_cuda and bias is not None)):
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    if layer.softcap is not None:  # SDPA cannot soft-cap
        assert bias is not None
        scores = cap(product(query, key.mT) * layer.scale, layer.softcap) + bias
        return scores.softmax(-1).to(value.dtype) @ value
    causal, gqa = bias is None, key.shape[1] != query.shape[1]
    return F.scaled_dot_product_attention(query, key, value, bias, is_causal=causal, scale=layer.scale, enable_gqa=gqa)


def _with_sinks(layer: Layer, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    """The sink as a first key, so that the fused kernels serve. Only a new channel of the queries meets that key."""
    assert layer.sinks is not None and layer.softcap is None
    sinks = (layer.sinks / layer.scale).to(query.dtype).view(query.shape[1], -1, 1)  # also for queries by key head
    query = F.pad(torch.cat([query, sinks.expand(*query.shape[:3], 1)], dim=-1), (0, 7))  # kernels like eights
    key, padded = (F.pad(x, (0, 8, 1, 0)) for x in (key, value))
    key[:, :, 0, -8] = 1
    plain = Layer(layer.module, layer.scale, None, None)
    if bias is None:  # one more query keeps the causal mask in line
        return attention(plain, F.pad(query, (0, 0, 1, 0)), key, padded)[:, :, 1:, :-8]
    return attention(plain, query, key, padded, F.pad(bias, (1, 0)))[..., :-8]


def as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full(mask.shape, -torch.inf, dtype=dtype, device=mask.device).masked_fill_(mask, 0)
