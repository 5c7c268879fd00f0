"""The released cache, which no run uses: each prompt's keys and values once, and each row's own in a fixed buffer.

Once few rows are left, sharing saves nothing. Each row then gets a copy of its prompt, and attention is one call.

Axes: N prompts, G rows a prompt, R unfinished rows, P the longest prompt, C completion tokens, H query heads,
Hkv key/value heads, D head size, V vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache as once

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from modeling import attention, head
from modeling.attention import KeysValues, Layer

ROWS_TO_COPY = 2  # with so few for each prompt, on average, rows get copies of it


@dataclass
class Cache:
    prompts: KeysValues  # [N, Hkv, P, D], padded on the right; empty once the rows have copies
    own: KeysValues  # [N * G, Hkv, C, D], or [R, Hkv, P + C, D] with those copies; the unfinished rows are the first R
    prompt_lens: Tensor  # [N]
    longest: int  # P
    group_size: int
    rows: Tensor  # [R] which rows are unfinished; row r belongs to prompt r // G
    length: int = 0  # completion tokens held for each row
    evicted: int = 0  # completion tokens before those, which are gone

    @property
    def start(self) -> int:
        """Where the completion begins in a row's own buffer."""
        return 0 if self.prompts else self.longest


def prefill(model: PreTrainedModel, prompts: list[Tensor], group_size: int, capacity: int) -> tuple[Cache, Tensor]:
    """Run each prompt once, packed without padding. Returns the cache and each row's first logits, [N * G, V]."""
    sizes = [len(prompt) for prompt in prompts]
    lens = torch.tensor(sizes, device=model.device)
    cache = Cache({}, {}, lens, max(sizes), group_size, torch.arange(len(prompts) * group_size, device=model.device))

    def padded(x: Tensor) -> Tensor:  # [1, Hkv, sum of lengths, D] -> [N, Hkv, P, D]
        return pad_sequence(x[0].transpose(0, 1).split(sizes), batch_first=True).transpose(1, 2).contiguous()

    def buffer(x: Tensor) -> Tensor:
        return x.new_empty(len(cache.rows), x.shape[1], capacity, x.shape[3])

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        kept = key.float() if key.is_cpu else key  # or `attention.product` would convert them all for every token
        cache.prompts[layer] = padded(kept), padded(value)
        cache.own[layer] = buffer(kept), buffer(value)
        each = zip(query.split(sizes, 2), key.split(sizes, 2), value.split(sizes, 2), strict=True)
        return torch.cat([attention.attention(layer, *qkv) for qkv in each], dim=2)

    positions = torch.cat([torch.arange(size) for size in sizes]).to(model.device)
    hidden = attention.hidden_states(model, torch.cat(prompts)[None], positions[None], attend)[0]
    return cache, head.logits(model, hidden[lens.cumsum(0) - 1]).repeat_interleave(group_size, dim=0)


def decode(model: PreTrainedModel, cache: Cache, tokens: Tensor) -> Tensor:
    """Append tokens [R] to the unfinished rows, and return their next logits, [R, V]."""
    count, prompt_of = len(cache.rows), cache.rows // cache.group_size
    if cache.prompts and count <= ROWS_TO_COPY * len(cache.prompt_lens):
        _copy_prompts(cache, prompt_of)
    length, end = cache.length + 1, cache.start + cache.length + 1
    lens = cache.prompt_lens[prompt_of, None]  # [R, 1]
    first = lens + cache.evicted  # positions run on over an eviction
    positions = first + cache.length
    in_prompt = torch.arange(cache.longest, device=lens.device)
    in_prompt = torch.where(in_prompt < lens, in_prompt, positions + 1)  # padding lies in the future
    key_positions = torch.cat([in_prompt, first + torch.arange(length, device=lens.device)], dim=1)
    bias_by_window: dict[int | None, Tensor] = {}  # [R, 1, 1, P + length]

    @once
    def places(heads: int) -> Tensor:  # [R * Hkv], into a flattened [N, Hkv, G]
        groups = prompt_of[:, None] * heads + torch.arange(heads, device=lens.device)
        return (groups * cache.group_size + cache.rows[:, None] % cache.group_size).flatten()

    def with_prompt(x: Tensor, shared: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """[R, Hkv, H/Hkv, a] @ [N, Hkv, a, b] -> [R, Hkv, H/Hkv, b], as one product for each group."""
        (prompts, heads, a, b), each = shared.shape, x.shape[2]
        grouped = x.new_zeros(prompts * heads * cache.group_size, each, a)
        grouped.index_copy_(0, places(heads), x.flatten(0, 1))
        product = multiply(grouped.view(prompts * heads, -1, a), shared.flatten(0, 1))
        return product.view(-1, each, b).index_select(0, places(heads)).view(count, heads, each, b)

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:  # query [R, H, 1, D]
        keys, values = (buffer[:count, :, :end] for buffer in cache.own[layer])
        keys[:, :, -1:], values[:, :, -1:] = key, value
        if layer.window not in bias_by_window:
            visible = attention.visible(layer, positions, key_positions)[:, None]
            bias_by_window[layer.window] = attention.as_bias(visible, query.dtype)
        grouped, bias = query.reshape(count, key.shape[1], -1, query.shape[3]), bias_by_window[layer.window]
        if not cache.prompts:
            return attention.attention(layer, grouped, keys, values, bias).reshape(count, query.shape[1], 1, -1)

        prompt_keys, prompt_values = cache.prompts[layer]
        parts = with_prompt(grouped, prompt_keys.mT, attention.product), attention.product(grouped, keys.mT)
        scores = torch.cat(parts, dim=-1).mul_(layer.scale)
        weights = attention.cap(scores, layer.softcap).add_(bias).softmax(-1).to(value.dtype)
        on_prompt, on_own = weights[..., : cache.longest], weights[..., cache.longest :]
        output = with_prompt(on_prompt, prompt_values, torch.bmm) + on_own @ values
        return output.reshape(count, query.shape[1], 1, -1)

    hidden = attention.hidden_states(model, tokens[:, None], positions, attend)[:, 0]
    cache.length = length
    return head.logits(model, hidden)


def _copy_prompts(cache: Cache, prompt_of: Tensor) -> None:
    for layer, (keys, values) in cache.own.items():
        prompt_keys, prompt_values = cache.prompts.pop(layer)
        cache.own[layer] = (
            torch.cat([prompt_keys[prompt_of], keys[: len(prompt_of)]], dim=2).to(values.dtype),
            torch.cat([prompt_values[prompt_of], values[: len(prompt_of)]], dim=2),
        )


def evict(cache: Cache, count: int) -> None:
    """Forget each row's oldest `count` completion tokens. The prompts stay."""
    kept = cache.length - count
    for buffers in cache.own.values():
        for buffer in buffers:
            completions = buffer[: len(cache.rows), :, cache.start :]
            completions[:, :, :kept] = completions[:, :, count : cache.length].clone()  # the two ranges may overlap
    cache.length, cache.evicted = kept, cache.evicted + count


def drop(cache: Cache, finished: list[bool]) -> Tensor:
    """Take finished rows out of the batch. Returns the old place of each row that stays.

    The last rows move into the gaps, so the cost follows the rows that finished, not the size of the cache.
    """
    count, end = finished.count(False), cache.start + cache.length
    gaps = [place for place in range(count) if finished[place]]
    movers = [place for place in range(count, len(finished)) if not finished[place]]
    order = torch.arange(count, device=cache.rows.device)
    if gaps:
        to, source = (torch.tensor(places, device=order.device) for places in (gaps, movers))
        order[to] = source
        for buffers in cache.own.values():
            for buffer in buffers:
                buffer[to, :, :end] = buffer[source, :, :end]
    cache.rows = cache.rows[order]
    return order
