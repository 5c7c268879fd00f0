"""Three ways for a decoding pass to attend to the pages. They give the same result.

`gathered` copies each row's pages together for SDPA, and runs anywhere. On a CPU, `by_group` does that only once for a
group's prompt. On a GPU, `in_place` has FlexAttention read the pages where they lie.

Axes: R rows, N prompts, G rows a prompt, W pages a row, K keys, H query heads, Hkv key/value heads, D head size.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from flatgrpo.engine import kv_cache as pages
from flatgrpo.engine.kv_cache import Pool
from flatgrpo.engine.model_runner import Plan, Read
from flatgrpo.model import attention
from flatgrpo.model.attention import Layer, Reach

Gather = Callable[[Layer], list[Tensor]]  # keys and values, 2 x [R, Hkv, K, D]


def gathered(pool: Pool, plan: Plan) -> Read:
    gather, bias = _gatherer(pool, plan.table), _biases(pool.positions[plan.table].flatten(1), plan)

    def read(layer: Layer, query: Tensor) -> Tensor:
        keys, values = gather(layer)
        grouped = query.reshape(len(query), keys.shape[1], -1, query.shape[3])  # by key head
        return attention.attention(layer, grouped, keys, values, bias(layer, query)).reshape(*query.shape[:3], -1)

    return read


def by_group(pool: Pool, plan: Plan, prompts: Tensor, seats: Tensor, size: int) -> Read:
    """`plan.table` has only the rows' own pages, and `prompts` [N, W] the rest. seats [R] index a flat [N, G]."""
    own, shared = _gatherer(pool, plan.table), _gatherer(pool, prompts)
    own_bias = _biases(pool.positions[plan.table].flatten(1), plan)
    shared_bias = _biases(pool.positions[prompts].flatten(1)[seats // size], plan)
    seated_bias: dict[Reach, Tensor] = {}

    def seated(x: Tensor) -> Tensor:  # [R, a, b, c] -> [N, a, G * b, c]
        table = x.new_zeros(len(prompts) * size, *x.shape[1:]).index_copy_(0, seats, x)
        return table.unflatten(0, (-1, size)).transpose(1, 2).flatten(2, 3)

    def unseated(x: Tensor) -> Tensor:  # and back
        return x.unflatten(2, (size, -1)).transpose(1, 2).flatten(0, 1).index_select(0, seats)

    def read(layer: Layer, query: Tensor) -> Tensor:
        keys, values = own(layer)
        grouped = query.reshape(len(query), keys.shape[1], -1, query.shape[3])
        if layer.reach not in seated_bias:
            seated_bias[layer.reach] = seated(shared_bias(layer, query).expand(-1, -1, grouped.shape[2], -1))
        flash = functools.partial(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, scale=layer.scale)
        near, near_sum = flash(grouped, keys, values, attn_mask=own_bias(layer, query))
        far, far_sum = flash(seated(grouped), *shared(layer), attn_mask=seated_bias[layer.reach])
        # Each is a softmax of its own. The logs of their denominators say how to mix them.
        part = (unseated(far_sum[..., None]) - near_sum[..., None]).sigmoid_()
        return torch.lerp(near.float(), unseated(far).float(), part).to(query.dtype).reshape(*query.shape[:3], -1)

    return read


def in_place(pool: Pool, plan: Plan) -> Read:
    counts = (plan.table != pages.EMPTY).sum(1).int()[:, None, None]
    # It wants room for every page of the pool in each row's list.
    table = torch.nn.functional.pad(plan.table.int(), (0, len(pool.positions) - plan.table.shape[1]))[:, None, None]
    key_positions, masks = pool.positions.flatten(), {}

    def read(layer: Layer, query: Tensor) -> Tensor:
        window, chunk, softcap = layer.window or 2**31, layer.chunk or 2**31, layer.softcap

        def visible(row: Tensor, _: Tensor, __: Tensor, slot: Tensor) -> Tensor:
            key, now = key_positions[slot], plan.positions[row]
            kept = (key < plan.evicted_from[row]) | (key >= plan.evicted_to[row])
            return (key <= now) & (key > now - window) & (key >= now - now % chunk) & kept

        keys, values = (x.flatten(0, 1).transpose(0, 1)[None] for x in pool.keys_values[layer.module])
        grouped = query.reshape(len(query), keys.shape[1], -1, query.shape[3])  # its own way needs 2^n heads to a key
        if (kind := (layer.reach, grouped.shape[2])) not in masks:
            options: dict[str, Any] = {"seq_lengths": (grouped.shape[2], keys.shape[2]), "compute_q_blocks": False}
            size = (max(128, grouped.shape[2]), pool.slots)
            masks[kind] = BlockMask.from_kv_blocks(counts, table, BLOCK_SIZE=size, mask_mod=visible, **options)
        capped = (lambda score, *_: attention.cap(score, softcap)) if softcap else None
        # Only the compiled kernel keeps to a row's blocks, and every bucket is a shape to compile for.
        with torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=4096):
            arguments = grouped, keys, values, capped, masks[kind], layer.scale
            if layer.sinks is None:
                return _flex()(*arguments).reshape(*query.shape[:3], -1)
            output, sums = _flex()(*arguments, return_aux=AuxRequest(lse=True))
        share = (sums.lse - layer.sinks.view(keys.shape[1], -1)).sigmoid()  # what the sink leaves to the keys
        return (output * share[..., None]).to(query.dtype).reshape(*query.shape[:3], -1)

    return read


@functools.cache
def _flex() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def _gatherer(pool: Pool, table: Tensor) -> Gather:
    """The layers take turns with the same memory, which a CPU would otherwise fault in anew for each."""
    index = table.flatten()
    rooms: dict[tuple[int, ...], Tensor] = {}

    def gather(layer: Layer) -> list[Tensor]:
        found = []
        for which, x in enumerate(pool.keys_values[layer.module]):
            if (key := (which, *x.shape[1:])) not in rooms:
                rooms[key] = x.new_empty(len(index), *x.shape[1:])
            torch.index_select(x, 0, index, out=rooms[key])
            found.append(rooms[key].view(len(table), -1, *x.shape[2:]).transpose(1, 2))
        return found

    return gather


def _biases(key_positions: Tensor, plan: Plan) -> Callable[[Layer, Tensor], Tensor]:
    """For keys at [R, K]: each layer's bias, [R, 1, 1, K]. Hidden is very low, not -inf, so that all may be hidden."""
    kept = (key_positions < plan.evicted_from[:, None]) | (key_positions >= plan.evicted_to[:, None])
    by_reach: dict[Reach, Tensor] = {}

    def bias(layer: Layer, like: Tensor) -> Tensor:
        if layer.reach not in by_reach:
            visible = attention.visible(layer, plan.positions[:, None], key_positions) & kept[:, None]
            by_reach[layer.reach] = attention.as_bias(visible[:, None], like.dtype).clamp_(min=-1e30)
        return by_reach[layer.reach]

    return bias
