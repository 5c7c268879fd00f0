"""The fast path: a model's own layers, with the caller deciding which tokens attend to which.

`hidden_states(model, tokens, positions, attend)` runs the layers with no HF cache and no HF mask. Each attention layer
computes its queries, keys and values and calls `attend`. The engine's `attend` reads its paged cache, and the trainer's
reads a prefix tree. Recurrent layers call `recur` in the same way: see recurrent.py.

probe.py decides whether a model may take this path. Calling `model(...)` is always HF's own "plain forward".

Axes: B sequences, H query heads, Hkv key/value heads, Q queries, K keys, D head size.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from flatgrpo.errors import UserError
from flatgrpo.model.recurrent import Recur, RecurrentLayer, from_the_start

NAME = "flatgrpo"  # of our attention, among transformers' implementations
EAGER_FLOAT32 = "eager_float32"
# On recent GPUs torch prefers cuDNN's attention, which builds a plan for each new shape. Ours change on every call.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Reach = tuple[int | None, int | None]  # a layer's window and chunk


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
    def reach(self) -> Reach:
        """Layers with the same reach can share a mask."""
        return self.window, self.chunk


Attend = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]  # [B, H, Q, D], 2 x [B, Hkv, Q, D] -> [B, H, Q, D]
KeysValues = dict[Layer, tuple[Tensor, Tensor]]


@dataclass
class Traits:
    """What we know about one loaded model beyond its config. probe.py fills it in."""

    own_attention: str  # the implementation that it was loaded with, such as "sdpa"
    fast: bool = False  # whether text takes the fast path
    fast_with_images: bool | None = None  # None until the first image comes
    recurrent_layers: list[RecurrentLayer] = field(default_factory=list)
    short_rope_length: int | None = None  # with long rope, the longest sequence that has the short frequencies
    substitutes: dict[int, int] = field(default_factory=dict)  # tokens that the model embeds as another token
    processor: tuple[str, dict[str, Any]] | None = None  # the arguments of `vision.load_processor`


def traits(model: Any) -> Traits:
    """They are kept on the model, so that they go wherever it is passed or copied."""
    if not hasattr(model, "flatgrpo_traits"):
        model.flatgrpo_traits = Traits(language_model(model).config._attn_implementation)
    return model.flatgrpo_traits


def language_model(model: PreTrainedModel) -> PreTrainedModel:
    """The part from the embeddings to the last norm: no output layer, and no vision tower."""
    inner: Any = model.get_decoder() if model.config.get_text_config() is not model.config else model
    if inner.base_model is not inner:
        return inner.base_model
    return next((child for child in inner.children() if isinstance(child, PreTrainedModel)), inner)


def on_fast_path(model: PreTrainedModel) -> bool:
    return traits(model).fast


def switch(model: PreTrainedModel, ours: bool) -> None:
    """Put the model on the fast path, or take it off."""
    traits(model).fast = ours
    _set_attention(model, ours)


def _set_attention(model: PreTrainedModel, ours: bool) -> None:
    """Only for the language model. A vision tower keeps its own attention."""
    language_model(model).config._attn_implementation_internal = NAME if ours else traits(model).own_attention


def keep_plain_forward(model: PreTrainedModel) -> None:
    """Give the model its own attention back for the length of each `model(...)` call, as `generate` makes them."""
    model.register_forward_pre_hook(lambda module, _: _set_attention(module, ours=False))
    model.register_forward_hook(lambda module, *_: _set_attention(module, on_fast_path(module)), always_call=True)


def use_eager(model: PreTrainedModel) -> None:
    """Make the plain forward use eager attention, with float32 scores where the architecture allows it."""
    replaceable = hasattr(sys.modules[type(model).__module__], "eager_attention_forward")
    model.set_attn_implementation(EAGER_FLOAT32 if replaceable else "eager")


def require_fast_path(model: PreTrainedModel, need: str, plain_rows: bool = False) -> None:
    """Refuse a model that cannot leave out the tokens that compaction has evicted."""
    if plain_rows or not on_fast_path(model):
        why = "runs on the plain forward, which cannot leave out evicted tokens"
    elif traits(model).recurrent_layers:
        why = "has recurrent layers, whose state cannot forget evicted tokens"
    elif traits(model).short_rope_length:
        why = "has two sets of rotary frequencies, and evicted tokens cannot be run again with the second"
    else:
        return
    raise UserError(
        f"{need}, but {model.name_or_path} {why}. Sample with compaction.window_size 0, or use another model."
    )


def as_embedded(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    """Some models embed another token for a placeholder with no image behind it: Gemma 4 takes it for padding."""
    for token, substitute in traits(model).substitutes.items():
        tokens = tokens.masked_fill(tokens == token, substitute)
    return tokens


def hidden_states(
    model: PreTrainedModel,
    tokens: Tensor,
    positions: Tensor,
    attend: Attend,
    recur: Recur = from_the_start,
    input_embeds: dict[str, Any] | None = None,
) -> Tensor:
    """tokens, positions [B, Q] -> the input of the output layer, [B, Q, hidden].

    `input_embeds` is for tokens with images, and comes from `vision.input_embeds`.
    """
    inputs = input_embeds or {"input_ids": as_embedded(model, tokens), "position_ids": positions}
    hidden = language_model(model)(**inputs, use_cache=False, attend=attend, recur=recur, positions=positions)[0]
    return hidden.to(model.get_output_embeddings().weight.dtype)  # Mamba's are float32 in any case


def _call_attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """What transformers calls as our attention. `kwargs` has the layer's settings and those of `hidden_states`."""
    if attention_mask is not None:
        raise NotImplementedError("its attention has a bias")
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    chunk = getattr(getattr(module, "config", None), "attention_chunk_size", None)
    if not chunk or module.config.layer_types[module.layer_idx] != "chunked_attention":
        chunk = None
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        # Llama 4 has scaled each query by its index in the pass, which it takes for its position. Correct that.
        indices = torch.arange(query.shape[2], device=query.device)
        right, used = (
            ((x + 1) // module.floor_scale).log1p() * module.attn_scale + 1 for x in (kwargs["positions"], indices)
        )
        query = (query * (right / used)[:, None, :, None]).to(query.dtype)
    layer = Layer(module, scale, kwargs.get("sliding_window"), kwargs.get("softcap"), chunk, kwargs.get("s_aux"))
    return kwargs["attend"](layer, query, key, value).transpose(1, 2).contiguous(), None


def _eager_float32(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """The architecture's own eager attention, which in bfloat16 would round the scores before the softmax."""
    eager = sys.modules[type(module).__module__].eager_attention_forward
    return eager(module, query.float(), key.float(), value.float(), attention_mask, **kwargs)[0].to(value.dtype), None


AttentionInterface.register(NAME, _call_attend)
AttentionInterface.register(EAGER_FLOAT32, _eager_float32)
AttentionMaskInterface.register(EAGER_FLOAT32, eager_mask)


# The parts from which the engine and the trainer build their `attend`.


def first_visible(layer: Layer, position: Any) -> Any:
    """The lowest position that a query sees, or something below 0. For a number or a tensor."""
    if layer.chunk is not None:
        return position - position % layer.chunk
    return 0 if layer.window is None else position - layer.window + 1


def visible(layer: Layer, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """[..., Q], [..., K] -> [..., Q, K], true where causality and the layer's reach let a query see a key."""
    queries, keys = query_positions[..., :, None], key_positions[..., None, :]
    mask = keys <= queries
    return mask & (keys >= first_visible(layer, queries)) if any(layer.reach) else mask


def as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """0 where `mask` is true, and -inf elsewhere."""
    return torch.full(mask.shape, -torch.inf, dtype=dtype, device=mask.device).masked_fill_(mask, 0)


def cap(scores: Tensor, limit: float | None) -> Tensor:
    """Gemma's soft cap."""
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
    length, capped = query.shape[2], layer.softcap is not None
    if bias is None and (capped or length > (layer.chunk or layer.window or length)):
        positions = torch.arange(length, device=query.device)
        bias = as_bias(visible(layer, positions, positions), query.dtype)
    if layer.sinks is not None:
        return _with_sinks(layer, query, key, value, bias)
    # Like the matmuls of a soft cap, every fused CUDA kernel but flash needs one key head per query head.
    if key.shape[1] != query.shape[1] and (capped or (query.is_cuda and not _takes_flash(query, value, bias))):
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    if capped:  # which SDPA cannot do
        assert bias is not None
        scores = cap(product(query, key.mT) * layer.scale, layer.softcap) + bias
        return scores.softmax(-1).to(value.dtype) @ value
    is_grouped = key.shape[1] != query.shape[1]
    with sdpa_kernel(KERNELS) if query.is_cuda else nullcontext():
        return F.scaled_dot_product_attention(
            query, key, value, bias, is_causal=bias is None, scale=layer.scale, enable_gqa=is_grouped
        )


def _takes_flash(query: Tensor, value: Tensor, bias: Tensor | None) -> bool:
    fits = bias is None and query.dtype != torch.float32 and query.shape[-1] == value.shape[-1] <= 256
    return fits and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _with_sinks(layer: Layer, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    """Turn the sink into a first key, so that the fused kernels serve.

    The heads get 8 more channels, since kernels like multiples of 8. In the first of those, each query has its sink's
    score, the new key has 1, and every other key has 0.
    """
    assert layer.sinks is not None and layer.softcap is None
    sinks = (layer.sinks / layer.scale).to(query.dtype).view(query.shape[1], -1, 1)  # also for queries by key head
    query = F.pad(torch.cat([query, sinks.expand(*query.shape[:3], 1)], dim=-1), (0, 7))
    key, value = (F.pad(x, (0, 8, 1, 0)) for x in (key, value))
    key[:, :, 0, -8] = 1
    plain = Layer(layer.module, layer.scale, None, None)
    if bias is None:  # one more query keeps the causal mask in line
        return attention(plain, F.pad(query, (0, 0, 1, 0)), key, value)[:, :, 1:, :-8]
    return attention(plain, query, key, value, F.pad(bias, (1, 0)))[..., :-8]
