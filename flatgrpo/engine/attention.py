"""Three backends with which a decoding pass attends to the pages. They give the same result.

`gathered` copies each row's pages together for SDPA, and runs anywhere. On a CPU, `shared_prompts` copies a group's
prompt only once. On a GPU, `flex` has FlexAttention read the pages where they lie.

A backend is called once a pass, and returns the function that each layer calls. Queries come grouped by key head, so
that no backend has to repeat the keys.

Axes: R rows, N prompts, G rows a prompt, W pages a row, K keys, Hkv key/value heads, Q query heads for each of
those, D head size.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from flatgrpo.engine.kv_cache import EMPTY_PAGE, KVCache
from flatgrpo.model import attention
from flatgrpo.model.attention import Layer, Reach


class DecodeBatch(NamedTuple):
    """The inputs of one decoding pass."""

    batch_slots: Tensor  # [R]
    positions: Tensor  # [R] of the token that the row takes in
    rotary_positions: Tensor  # [R]
    cache_slots: Tensor  # [R] where its keys and values go
    evicted_from: Tensor  # [R] the positions from here
    evicted_to: Tensor  # [R] to here are hidden
    block_table: Tensor  # [R, W]


Attend = Callable[[Layer, Tensor], Tensor]  # queries [R, Hkv, Q, D] -> their attention over the cache, the same shape
Backend = Callable[[KVCache, DecodeBatch], Attend]


class GatheredPages:
    """The pages of a block table, copied together one layer at a time.

    `owners` [R] says which line of the table each row of the batch reads, if it is not its own.
    """

    def __init__(self, cache: KVCache, batch: DecodeBatch, table: Tensor, owners: Any = ...) -> None:
        self.cache, self.batch, self.table = cache, batch, table
        self.key_positions = cache.positions[table].flatten(1)[owners]  # [R, K]
        self.buffers: dict[Any, Tensor] = {}  # shared by the layers, or a CPU would fault in new memory for each
        self.biases: dict[Reach, Tensor] = {}

    def keys_values(self, layer: Layer) -> list[Tensor]:
        """2 x [lines of the table, Hkv, K, D]"""
        found = []
        for which, stored in enumerate(self.cache.keys_values[layer.module]):
            kind = which, *stored.shape[1:]
            if kind not in self.buffers:
                self.buffers[kind] = stored.new_empty(self.table.numel(), *stored.shape[1:])
            torch.index_select(stored, 0, self.table.flatten(), out=self.buffers[kind])
            found.append(self.buffers[kind].view(len(self.table), -1, *stored.shape[2:]).transpose(1, 2))
        return found

    def bias(self, layer: Layer, dtype: torch.dtype) -> Tensor:
        """[R, 1, 1, K]. A hidden key gets a very low score and not -inf, so that all of a row's may be hidden."""
        if layer.reach not in self.biases:
            keys, batch = self.key_positions, self.batch
            kept = (keys < batch.evicted_from[:, None]) | (keys >= batch.evicted_to[:, None])
            visible = attention.visible(layer, batch.positions[:, None], keys) & kept[:, None]
            self.biases[layer.reach] = attention.as_bias(visible[:, None], dtype).clamp_(min=-1e30)
        return self.biases[layer.reach]


def gathered(cache: KVCache, batch: DecodeBatch) -> Attend:
    pages = GatheredPages(cache, batch, batch.block_table)

    def attend(layer: Layer, query: Tensor) -> Tensor:
        keys, values = pages.keys_values(layer)
        return attention.attention(layer, query, keys, values, pages.bias(layer, query.dtype))

    return attend


def shared_prompts(cache: KVCache, batch: DecodeBatch, prompts: Tensor, places: Tensor, group_size: int) -> Attend:
    """The batch's table has only the rows' own pages, and `prompts` [N, W] the rest. places [R] index a flat [N, G]."""
    own = GatheredPages(cache, batch, batch.block_table)
    shared = GatheredPages(cache, batch, prompts, places // group_size)
    shared_biases: dict[Reach, Tensor] = {}

    def by_prompt(x: Tensor) -> Tensor:  # [R, a, b, c] -> [N, a, G * b, c]
        padded = x.new_zeros(len(prompts) * group_size, *x.shape[1:]).index_copy_(0, places, x)
        return padded.unflatten(0, (-1, group_size)).transpose(1, 2).flatten(2, 3)

    def by_row(x: Tensor) -> Tensor:  # and back
        return x.unflatten(2, (group_size, -1)).transpose(1, 2).flatten(0, 1).index_select(0, places)

    def attend(layer: Layer, query: Tensor) -> Tensor:
        if layer.reach not in shared_biases:
            shared_biases[layer.reach] = by_prompt(shared.bias(layer, query.dtype).expand(-1, -1, query.shape[2], -1))
        flash = functools.partial(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, scale=layer.scale)
        from_own, own_lse = flash(query, *own.keys_values(layer), attn_mask=own.bias(layer, query.dtype))
        from_prompt, prompt_lse = flash(
            by_prompt(query), *shared.keys_values(layer), attn_mask=shared_biases[layer.reach]
        )
        # Each is a softmax of its own. The logs of their denominators say how to mix them.
        prompt_weight = (by_row(prompt_lse[..., None]) - own_lse[..., None]).sigmoid_()
        return torch.lerp(from_own.float(), by_row(from_prompt).float(), prompt_weight).to(query.dtype)

    return attend


def flex(cache: KVCache, batch: DecodeBatch) -> Attend:
    table = batch.block_table.int()[:, None, None]
    page_counts = (table != EMPTY_PAGE).sum(-1).int()
    table = torch.nn.functional.pad(table, (0, len(cache.positions) - table.shape[-1]))  # it wants room for every page
    key_positions, masks = cache.positions.flatten(), {}

    def attend(layer: Layer, query: Tensor) -> Tensor:
        window, chunk, softcap = layer.window or 2**31, layer.chunk or 2**31, layer.softcap

        def visible(row: Tensor, _: Tensor, __: Tensor, slot: Tensor) -> Tensor:
            key, now = key_positions[slot], batch.positions[row]
            kept = (key < batch.evicted_from[row]) | (key >= batch.evicted_to[row])
            return (key <= now) & (key > now - window) & (key >= now - now % chunk) & kept

        keys, values = (x.flatten(0, 1).transpose(0, 1)[None] for x in cache.keys_values[layer.module])
        queries = query.shape[2]
        if (layer.reach, queries) not in masks:
            masks[layer.reach, queries] = BlockMask.from_kv_blocks(
                page_counts,
                table,
                BLOCK_SIZE=(max(128, queries), cache.page_size),
                mask_mod=visible,
                seq_lengths=(queries, len(key_positions)),
                compute_q_blocks=False,
            )
        capped = (lambda score, *_: attention.cap(score, softcap)) if softcap else None
        arguments = query, keys, values, capped, masks[layer.reach, queries], layer.scale
        # Only the compiled kernel keeps to a row's blocks, and every bucket is a shape to compile for.
        with torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=4096):
            if layer.sinks is None:
                return _compiled_flex()(*arguments)
            output, aux = _compiled_flex()(*arguments, return_aux=AuxRequest(lse=True))
        left_by_sink = (aux.lse - layer.sinks.view(-1, queries)).sigmoid()
        return (output * left_by_sink[..., None]).to(query.dtype)

    return attend


@functools.cache
def _compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)
