"""Three backends with which a decoding pass attends to the pages. They give the same result.

`gathered` copies each row's pages together for SDPA, and runs anywhere. On a CPU, `shared_prompts` copies a group's
prompt only once. On a GPU, `flex` has FlexAttention read the pages where they lie.

A backend is called once a pass, and returns the function that each layer calls. Queries come grouped by key head, so
that no backend has to repeat the keys.

Axes: R rows, N prompts, G rows a prompt, W pages a row, Hkv key/value heads, Q query heads for each of those, D head
size.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from flatgrpo.engine.kv_cache import EMPTY_PAGE, KVCache
from flatgrpo.model import attention
from flatgrpo.model.attention import Layer


class DecodeBatch(NamedTuple):
    """The inputs of one decoding pass."""

    batch_slots: Tensor  # [R]
    rotary_positions: Tensor  # [R]
    positions: Tensor  # [R] of the token that the row takes in
    cache_slots: Tensor  # [R] where its keys and values go
    block_table: Tensor  # [R, W]


Attend = Callable[[Layer, Tensor], Tensor]  # queries [R, Hkv, Q, D] -> their attention over the cache, the same shape
Backend = Callable[[KVCache, DecodeBatch], Attend]


def gathered(cache: KVCache, batch: DecodeBatch) -> Attend:
    biases = cache.biases(batch.block_table, batch.positions[:, None])
    read = partial(cache.read, table=batch.block_table, buffers={})

    def attend(layer: Layer, query: Tensor) -> Tensor:
        keys, values = read(layer)
        return attention.attention(layer, query, keys, values, biases[layer.reach])

    return attend


def shared_prompts(cache: KVCache, batch: DecodeBatch, prompts: Tensor, groups: Tensor) -> Attend:
    """The batch's table has only the rows' own pages, and `prompts` [N, W] the rest.

    `groups` [N, G] lists each prompt's rows. It begins with row 0, and is padded with it.
    """
    own_biases = cache.biases(batch.block_table, batch.positions[:, None])
    prompt_biases = cache.biases(prompts, batch.positions[groups])
    read_own = partial(cache.read, table=batch.block_table, buffers={})
    read_prompts = partial(cache.read, table=prompts, buffers={})
    first_places = torch.from_numpy(np.unique(groups.numpy(), return_index=True)[1])  # [R], in the flattened groups

    def by_row(x: Tensor) -> Tensor:  # [N, Hkv, G * Q, ...] -> [R, Hkv, Q, ...]
        return x.unflatten(2, (groups.shape[1], -1)).transpose(1, 2).flatten(0, 1)[first_places]

    def attend(layer: Layer, query: Tensor) -> Tensor:
        flash = partial(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, scale=layer.scale)
        from_own, own_lse = flash(query, *read_own(layer), attn_mask=own_biases[layer.reach])
        by_prompt = query[groups].transpose(1, 2).flatten(2, 3)
        bias = prompt_biases[layer.reach].repeat_interleave(query.shape[2], dim=2)
        from_prompt, prompt_lse = map(by_row, flash(by_prompt, *read_prompts(layer), attn_mask=bias))
        # Each is a softmax of its own. The logs of their denominators say how to mix them.
        prompt_weight = (prompt_lse - own_lse).sigmoid_()[..., None]
        return torch.lerp(from_own.float(), from_prompt.float(), prompt_weight).to(query.dtype)

    return attend


def flex(cache: KVCache, batch: DecodeBatch) -> Attend:
    kernel: Callable = torch.compile(
        flex_attention, dynamic=False, fullgraph=True
    )  # uncompiled, it reads every row's pages
    table = batch.block_table.int()[:, None, None]
    page_counts = (table != EMPTY_PAGE).sum(-1).int()
    table = torch.nn.functional.pad(table, (0, len(cache.positions) - table.shape[-1]))  # it wants room for every page

    @torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=4096)  # it compiles for each shape
    def attend(layer: Layer, query: Tensor) -> Tensor:
        def visible(row: Tensor, _: Tensor, __: Tensor, slot: Tensor) -> Tensor:
            return cache.visible(layer, (slot // cache.page_size, slot % cache.page_size), batch.positions[row])

        keys, values = (x.flatten(0, 1).transpose(0, 1)[None] for x in cache.keys_values[layer.module])
        queries = query.shape[2]
        mask = BlockMask.from_kv_blocks(
            page_counts,
            table,
            BLOCK_SIZE=(max(128, queries), cache.page_size),
            mask_mod=visible,
            seq_lengths=(queries, keys.shape[2]),
            compute_q_blocks=False,
        )
        arguments = query, keys, values, lambda score, *_: attention.cap(score, layer.softcap), mask, layer.scale
        if layer.sinks is None:
            return kernel(*arguments)
        output, aux = kernel(*arguments, return_aux=AuxRequest(lse=True))
        left_by_sink = (aux.lse - layer.sinks.view(-1, queries)).sigmoid()
        return (output * left_by_sink[..., None]).to(query.dtype)

    return attend
