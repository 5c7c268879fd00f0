"""The sampler's keys and values: each prompt's once for its whole group, and each row's own in a fixed buffer.

Axes: N prompts, G rows a prompt, R unfinished rows, P the longest prompt, C completion tokens, H query heads,
Hkv key/value heads, D head size, V vocabulary.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

import attention
import head
from attention import KeysValues, Layer


@dataclass
class Cache:
    prompts: KeysValues  # [N, Hkv, P, D], padded on the right
    completions: KeysValues  # [N * G, Hkv, C, D]; the unfinished rows are the first R
    prompt_lens: Tensor  # [N]
    group_size: int
    rows: Tensor  # [R] which rows are unfinished; row r belongs to prompt r // G
    length: int = 0  # completion tokens held for each row
    evicted: int = 0  # completion tokens before those, which are gone


def prefill(model: PreTrainedModel, prompts: list[Tensor], group_size: int, capacity: int) -> tuple[Cache, Tensor]:
    """Run each prompt once, packed without padding. Returns the cache and each row's first logits, [N * G, V]."""
    sizes = [len(prompt) for prompt in prompts]
    lens = torch.tensor(sizes, device=model.device)
    cache = Cache({}, {}, lens, group_size, torch.arange(len(prompts) * group_size, device=model.device))

    def padded(x: Tensor) -> Tensor:  # [1, Hkv, sum of lengths, D] -> [N, Hkv, P, D]
        return pad_sequence(x[0].transpose(0, 1).split(sizes), batch_first=True).transpose(1, 2).contiguous()

    def buffer(x: Tensor) -> Tensor:
        return x.new_empty(len(cache.rows), x.shape[1], capacity, x.shape[3])

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cache.prompts[layer] = padded(key), padded(value)
        cache.completions[layer] = buffer(key), buffer(value)
        each = zip(query.split(sizes, 2), key.split(sizes, 2), value.split(sizes, 2), strict=True)
        return torch.cat([attention.attention(layer, *qkv) for qkv in each], dim=2)

    positions = torch.cat([torch.arange(size) for size in sizes]).to(model.device)
    hidden = attention.hidden_states(model, torch.cat(prompts)[None], positions[None], attend)[0]
    return cache, head.logits(model, hidden[lens.cumsum(0) - 1]).repeat_interleave(group_size, dim=0)


def decode(model: PreTrainedModel, cache: Cache, tokens: Tensor) -> Tensor:
    """Append tokens [R] to the unfinished rows, and return their next logits, [R, V]."""
    count, length = len(cache.rows), cache.length + 1
    prompt_of, member = cache.rows // cache.group_size, cache.rows % cache.group_size
    lens = cache.prompt_lens[prompt_of, None]  # [R, 1]
    first = lens + cache.evicted  # positions run on over an eviction
    positions = first + cache.length
    hidden_by_window: dict[int | None, Tensor] = {}

    def hidden_keys(layer: Layer, longest: int) -> Tensor:  # [R, 1, 1, P + length]
        in_prompt = torch.arange(longest, device=lens.device)
        in_prompt = torch.where(in_prompt < lens, in_prompt, positions + 1)  # padding lies in the future
        key_positions = torch.cat([in_prompt, first + torch.arange(length, device=lens.device)], dim=1)
        return ~attention.visible(layer, positions, key_positions)[:, None]

    def with_prompt(x: Tensor, shared: Tensor) -> Tensor:
        """[R, Hkv, H/Hkv, a] @ [N, Hkv, a, b] -> [R, Hkv, H/Hkv, b], as one product for each group."""
        grouped = x.new_zeros(len(shared), x.shape[1], cache.group_size, *x.shape[2:])
        grouped[prompt_of, :, member] = x
        return (grouped.flatten(2, 3) @ shared).unflatten(2, (cache.group_size, -1))[prompt_of, :, member]

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:  # query [R, H, 1, D]
        prompt_keys, prompt_values = cache.prompts[layer]
        keys, values = (buffer[:count, :, :length] for buffer in cache.completions[layer])
        keys[:, :, -1:], values[:, :, -1:] = key, value
        longest = prompt_keys.shape[2]
        if layer.window not in hidden_by_window:
            hidden_by_window[layer.window] = hidden_keys(layer, longest)

        grouped = query.reshape(count, key.shape[1], -1, query.shape[3])
        scores = torch.cat([with_prompt(grouped, prompt_keys.mT), grouped @ keys.mT], dim=-1).float() * layer.scale
        scores = attention.cap(scores, layer.softcap).masked_fill_(hidden_by_window[layer.window], -torch.inf)
        weights = scores.softmax(-1).to(value.dtype)
        output = with_prompt(weights[..., :longest], prompt_values) + weights[..., longest:] @ values
        return output.reshape(count, query.shape[1], 1, -1)

    hidden = attention.hidden_states(model, tokens[:, None], positions, attend)[:, 0]
    cache.length = length
    return head.logits(model, hidden)


def evict(cache: Cache, count: int) -> None:
    """Forget each row's oldest `count` completion tokens. The prompts stay."""
    rows, kept = len(cache.rows), cache.length - count
    for buffers in cache.completions.values():
        for buffer in buffers:
            buffer[:rows, :, :kept] = buffer[:rows, :, count : cache.length].clone()  # the two ranges may overlap
    cache.length, cache.evicted = kept, cache.evicted + count


def drop(cache: Cache, finished: list[bool]) -> Tensor:
    """Take finished rows out of the batch. Returns the old place of each row that stays.

    The last rows move into the gaps, so the cost follows the rows that finished, not the size of the cache.
    """
    count = finished.count(False)
    gaps = [place for place in range(count) if finished[place]]
    movers = [place for place in range(count, len(finished)) if not finished[place]]
    order = torch.arange(count, device=cache.rows.device)
    if gaps:
        to, source = (torch.tensor(places, device=order.device) for places in (gaps, movers))
        order[to] = source
        for buffers in cache.completions.values():
            for buffer in buffers:
                buffer[to, :, : cache.length] = buffer[source, :, : cache.length]
    cache.rows = cache.rows[order]
    return order
