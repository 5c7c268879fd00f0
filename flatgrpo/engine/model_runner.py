"""The model's passes over the paged cache: a prefill of packed chunks, and one token for each running sequence.

Axes: R rows, W pages a row, K keys, V vocabulary, D head size.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from flatgrpo import compaction
from flatgrpo.config import CompactionConfig
from flatgrpo.engine.attention import Backend, DecodeBatch, gathered, shared_prompts
from flatgrpo.engine.cuda_graphs import FastPasses
from flatgrpo.engine.kv_cache import EMPTY_PAGE, SCRATCH_PAGE, KVCache, Output, Sequence
from flatgrpo.engine.sampling import sample_tokens, to_device
from flatgrpo.memory import PREFILL_TOKENS
from flatgrpo.model import attention, lm_head, vision
from flatgrpo.model.attention import Layer, Reach
from flatgrpo.model.recurrent import RecurrentLayer

WORTH_SHARING = 2e6  # bytes of one layer that `shared_prompts` must save from being copied
SMALLEST_BUCKET = 8  # a graph's rows, and its pages a row, are powers of two from this on
Result = Callable[[], list[list[float]]]  # waits for what `sample_tokens` gave, and for no later pass


class Chunk(NamedTuple):
    """Some of a sequence's tokens, queued for a prefill."""

    sequence: Sequence
    positions: range
    cache_slots: list[int]
    before: Output
    after: Output


class ModelRunner:
    def __init__(self, model: PreTrainedModel, cache: KVCache, window: CompactionConfig, use_fast: bool) -> None:
        self.model = model
        self.cache = cache
        self.window = window
        self.use_fast = use_fast
        self.fast = FastPasses(self.forward, cache)
        self.to_device = partial(to_device, device=model.device)
        self.queued: list[Chunk] = []
        # Each batch slot's last token stays on the device, so a pass can start before the host has read the last one.
        self.last_tokens = cache.positions.new_zeros(cache.batch_size + 1)

    def evicted(self, sequence: Sequence, position: int) -> range:
        return compaction.evicted(sequence.request.protected, position, self.window.window_size, self.window.stride)

    def queue_prefill(self, sequence: Sequence, end: int) -> None:
        """Give pages to the sequence's tokens up to `end`, and add them to the next `prefill`."""
        positions = range(sequence.length, end)
        if sum(len(chunk.positions) for chunk in self.queued) + len(positions) > PREFILL_TOKENS:
            self.prefill()
        before, sequence.output = sequence.output, Output()
        cache_slots = self.cache.append(sequence, len(positions))
        self.queued.append(Chunk(sequence, positions, cache_slots, before, sequence.output))

    def prefill(self) -> None:
        """Run the queued chunks in one pass, without padding. A chunk may follow one that is earlier in the queue."""
        chunks, self.queued = self.queued, []
        if not chunks:
            return
        cache, sizes = self.cache, [len(chunk.positions) for chunk in chunks]
        inputs = [
            (chunk.sequence.tokens[position], position, position + chunk.sequence.rope_shift, slot)
            for chunk in chunks
            for position, slot in zip(chunk.positions, chunk.cache_slots, strict=True)
        ]
        tokens, positions, rotary_positions, cache_slots = self.to_device(np.transpose(inputs))
        cache.positions.flatten().index_copy_(0, cache_slots, positions)
        tables = [self.to_device(chunk.sequence.pages) for chunk in chunks]
        biases: dict[tuple[int, Reach], Tensor] = {}

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:  # [1, heads, tokens, D]
            cache.write(layer, cache_slots, key[0].transpose(0, 1), value[0].transpose(0, 1))
            outputs = []
            for index, (q, k, v) in enumerate(zip(*(x.split(sizes, 2) for x in (query, key, value)), strict=True)):
                if chunks[index].positions.start:  # otherwise it sees only itself, and needs no mask
                    table = tables[index]
                    k, v = (x[table].flatten(0, 1).transpose(0, 1)[None] for x in cache.keys_values[layer.module])
                    if (index, layer.reach) not in biases:
                        biases[index, layer.reach] = attention.as_bias(self._mask(layer, chunks[index], table), q.dtype)
                outputs.append(attention.attention(layer, q, k, v, biases.get((index, layer.reach))))
            return torch.cat(outputs, dim=2)

        def recur(mixer: RecurrentLayer, x: Tensor) -> Tensor:  # [1, tokens, hidden]
            outputs = []
            for chunk, own in zip(chunks, x.split(sizes, 1), strict=True):
                # The layer may write into the state that it gets, and the one that it returns may be a large view.
                output, state = mixer.run(own, tuple(map(torch.clone, chunk.before.states.get(mixer, ()))))
                chunk.after.states[mixer] = tuple(map(torch.clone, state))
                outputs.append(output)
            return torch.cat(outputs, dim=1)

        runs = [(chunk.sequence.picture, chunk.positions.start, len(chunk.positions)) for chunk in chunks]
        image_inputs = vision.input_embeds(self.model, tokens[None], rotary_positions[None], runs)
        hidden = attention.hidden_states(self.model, tokens[None], rotary_positions[None], attend, recur, image_inputs)
        for chunk, last in zip(chunks, hidden[0, self.to_device(np.cumsum(sizes) - 1)], strict=True):
            chunk.after.hidden = last
            picture = chunk.sequence.picture
            if picture and chunk.positions.stop >= picture.length:
                picture.features = None

    def _mask(self, layer: Layer, chunk: Chunk, table: Tensor) -> Tensor:
        """Which keys in the table's pages each token of the chunk sees, [tokens, K]."""
        keys = self.cache.positions[table].flatten()
        visible = attention.visible(layer, self.to_device(chunk.positions), keys)
        if self.window.window_size:
            evicted_to = self.to_device([self.evicted(chunk.sequence, position).stop for position in chunk.positions])
            visible &= (keys < chunk.sequence.request.protected) | (keys >= evicted_to[:, None])
        return visible

    def start(self, sequences: list[Sequence]) -> Tensor:
        """Finish the prefill, put the recurrent states into the batch, and return the next logits, [R, V]."""
        self.prefill()
        rows: dict[Tensor, int] = {}  # the sequences of a group have the same hidden state
        indices = [rows.setdefault(sequence.output.hidden, len(rows)) for sequence in sequences]
        for sequence in sequences:
            for mixer, state in sequence.output.states.items():
                for stored, own in zip(self.cache.states[mixer], state, strict=True):
                    stored[sequence.slot] = own[0]
            sequence.output = Output()
        return lm_head.logits(self.model, torch.stack(list(rows)))[self.to_device(indices)]

    def save_state(self, sequence: Sequence) -> None:
        """Copy the sequence's recurrent state out of the batch."""
        for mixer, state in self.cache.states.items():
            sequence.output.states[mixer] = tuple(x[sequence.slot, None].clone() for x in state)

    def decode(self, sequences: list[Sequence]) -> Tensor:
        """Take in each sequence's last token, in the fastest way that the device has. Returns the logits, [R, V]."""
        rows = []
        for sequence in sequences:
            position, evicted = sequence.length, sequence.evicted
            rotary = position + sequence.rope_shift + (sequence.picture.shift if sequence.picture else 0)
            rows.append((sequence.slot, position, rotary, *self.cache.append(sequence, 1), evicted.start, evicted.stop))
        tables = [sequence.pages for sequence in sequences]
        width = max(map(len, tables))

        if self.use_fast and self.fast.backends:
            # Padding rows see only themselves, in a page and a batch slot that are no one's.
            padding = _bucket(len(rows)) - len(rows)
            rows += [(self.cache.batch_size, 0, 0, SCRATCH_PAGE * self.cache.page_size, 0, 0)] * padding
            batch = self._batch(rows, tables + [[SCRATCH_PAGE]] * padding, _bucket(width))
            return self.fast.graphed(batch)[: len(sequences)]
        backend = self._shared_prompts(sequences)
        if backend:
            own_pages = [sequence.pages[sequence.prompt_pages :] for sequence in sequences]
            return self.forward(self._batch(rows, own_pages), backend)
        batch = self._batch(rows, tables, 2)  # the compiler takes a width of 1 for a case of its own
        if self.use_fast and len(rows) == 1 and self.last_tokens.is_cpu:
            return self.fast.compiled(batch)
        return self.forward(batch, gathered)

    def forward(self, batch: DecodeBatch, backend: Backend) -> Tensor:
        """The decoding pass itself. It reads nothing back from the device, so that it can be compiled or captured."""
        cache = self.cache
        cache.positions.flatten().index_copy_(0, batch.cache_slots, batch.positions)
        attend_to_cache = backend(cache, batch)

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:  # [R, heads, 1, D]
            cache.write(layer, batch.cache_slots, key[:, :, 0], value[:, :, 0])
            by_key_head = query.reshape(*key.shape[:2], -1, query.shape[3])
            return attend_to_cache(layer, by_key_head).reshape(*query.shape[:3], -1)

        def recur(mixer: RecurrentLayer, x: Tensor) -> Tensor:
            state = cache.states[mixer]
            output, after = mixer.run(x, tuple(part.index_select(0, batch.batch_slots) for part in state))
            for stored, new in zip(state, after, strict=True):
                stored.index_copy_(0, batch.batch_slots, new.to(stored.dtype))
            return output

        tokens = self.last_tokens[batch.batch_slots, None]
        hidden = attention.hidden_states(self.model, tokens, batch.rotary_positions[:, None], attend, recur)
        return lm_head.logits(self.model, hidden[:, 0])

    def sample(self, sequences: list[Sequence], logits: Tensor) -> Result:
        """Sample each sequence's next token, and start to copy the result to the host."""
        uniforms = [sequence.request.uniforms[sequence.num_sampled] for sequence in sequences]
        result = sample_tokens(logits, uniforms, [sequence.request.params for sequence in sequences])
        self.last_tokens.index_copy_(0, self.to_device([sequence.slot for sequence in sequences]), result[:, 0].long())
        if not result.is_cuda:
            return result.tolist
        on_host = torch.empty(result.shape, pin_memory=True).copy_(result, non_blocking=True)
        arrived = torch.cuda.Event()
        arrived.record()

        def wait() -> list[list[float]]:
            arrived.synchronize()
            return on_host.tolist()

        return wait

    def _batch(self, rows: list[tuple[int, ...]], tables: list[list[int]], least_width: int = 1) -> DecodeBatch:
        return DecodeBatch._make([*self.to_device(np.transpose(rows)), self._table(tables, least_width)])

    def _table(self, tables: list[list[int]], least_width: int = 1) -> Tensor:
        padded = np.full((len(tables), max(least_width, *map(len, tables))), EMPTY_PAGE)
        for line, pages in zip(padded, tables, strict=True):
            line[: len(pages)] = pages
        return self.to_device(padded)

    def _shared_prompts(self, sequences: list[Sequence]) -> Backend | None:
        """That backend, if the sequences share enough pages for it to pay."""
        cache = self.cache
        if not (cache.positions.is_cpu and cache.plain_attention and cache.keys_values):
            return None
        groups: dict[tuple[int, ...], list[int]] = {}
        for row, sequence in enumerate(sequences):
            groups.setdefault(tuple(sequence.pages[: sequence.prompt_pages]), []).append(row)
        saved_pages = sum(len(pages) * (len(rows) - 1) for pages, rows in groups.items())
        if saved_pages * cache.page_bytes / len(cache.keys_values) <= WORTH_SHARING:
            return None
        group_size = max(map(len, groups.values()))
        places = np.empty(len(sequences), np.int64)
        for group, rows in enumerate(groups.values()):
            places[rows] = group * group_size + np.arange(len(rows))
        prompts = self._table(list(map(list, groups)))
        return partial(shared_prompts, prompts=prompts, places=self.to_device(places), group_size=group_size)


def _bucket(size: int) -> int:
    return max(SMALLEST_BUCKET, 1 << (size - 1).bit_length())
