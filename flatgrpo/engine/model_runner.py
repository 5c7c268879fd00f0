"""The model's passes over the paged cache: a prefill of packed chunks, and one token for each running sequence.

With `infer.compile`, a decoding pass runs compiled layers, and on a GPU it is replayed as a CUDA graph. Either must
first give the logits of the eager pass. If it does not, or cannot be made, one log line says so and decoding goes on
without it: a graph only for that number of rows and pages. Sampling stays outside, so the same graph serves any
sampling settings.

Axes: R rows, T tokens, V vocabulary, D head size.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from flatgrpo.devices import to_device
from flatgrpo.engine.attention import Backend, DecodeBatch, flex, gathered, shared_prompts
from flatgrpo.engine.compiled import CompiledLayers
from flatgrpo.engine.kv_cache import EMPTY_PAGE, SCRATCH_PAGE, KVCache, Output, Sequence
from flatgrpo.engine.sampling import sample_tokens
from flatgrpo.errors import brief, lacking_memory, log_once
from flatgrpo.memory import PREFILL_TOKENS
from flatgrpo.model import attention, lm_head, vision
from flatgrpo.model.attention import Layer
from flatgrpo.model.recurrent import RecurrentLayer

WORTH_SHARING = 2e6  # bytes of one layer that `shared_prompts` must save from being copied
# A graph's rows, and its pages a row, are powers of two from these on. bitsandbytes has a faster kernel below 8 rows.
FEWEST_ROWS, FEWEST_PAGES = 4, 8
CHECKED_ROWS = 8  # of a new fast pass
FastPass = Callable[[DecodeBatch], Tensor]  # gives the logits, [R, V]


class Chunk(NamedTuple):
    """Some of a sequence's tokens, queued for a prefill."""

    sequence: Sequence
    start: int
    size: int
    before: Output
    after: Output


class ModelRunner:
    def __init__(self, model: PreTrainedModel, cache: KVCache, compiles: bool) -> None:
        self.model = model
        self.cache = cache
        self.on_gpu = model.device.type == "cuda"
        self.to_device = partial(to_device, device=model.device)
        self.chunks: list[Chunk] = []
        self.chunk_tokens: list[tuple[int, ...]] = []  # the same, as `_place` takes them
        # Each batch slot's last token stays on the device, so a pass can start before the host has read the last one.
        self.last_tokens = cache.positions.new_zeros(cache.batch_size + 1)
        self.graph_backends: list[Backend] = [flex, gathered] if compiles and self.on_gpu else []  # the best first
        self.compiled = CompiledLayers(model, cache.layers) if compiles else None
        self.memory_pool: Any = None  # of the graphs
        self.unchecked = {"one row", "several rows"}  # the compiler makes other code for each

    def queue_prefill(self, sequence: Sequence, end: int) -> None:
        """Give pages to the sequence's tokens up to `end`, and add them to the next `prefill`."""
        chunk = Chunk(sequence, sequence.length, end - sequence.length, sequence.output, Output())
        if len(self.chunk_tokens) + chunk.size > PREFILL_TOKENS:
            self.prefill()
        sequence.output = chunk.after
        self.chunks.append(chunk)
        for position, expiry, slot in self.cache.append(sequence, chunk.size):
            self.chunk_tokens.append(
                (sequence.tokens[position], position + sequence.rope_shift, position, expiry, slot)
            )

    def _place(self, tokens: list[tuple[int, ...]]) -> tuple[Tensor, ...]:
        """Enter new tokens in the cache's slots, and return their columns on the device, all but the expiries.

        Each is its id or batch slot, its rotary position, and the three numbers from `KVCache.append`.
        """
        ids, rotary_positions, positions, expiries, cache_slots = self.to_device(np.transpose(tokens))
        self.cache.positions.view(-1)[cache_slots] = positions
        self.cache.expiries.view(-1)[cache_slots] = expiries
        return ids, rotary_positions, positions, cache_slots

    def prefill(self) -> None:
        """Run the queued chunks in one pass, without padding. A chunk may follow one that is earlier in the queue."""
        if not self.chunks:
            return
        tokens, rotary_positions, positions, cache_slots = self._place(self.chunk_tokens)
        chunks, self.chunks, self.chunk_tokens = self.chunks, [], []
        sizes = [chunk.size for chunk in chunks]
        contexts = {}  # a sequence's first chunk sees only itself, and needs neither pages nor a mask
        for index, (chunk, own_positions) in enumerate(zip(chunks, positions.split(sizes), strict=True)):
            if chunk.start:
                table = self.to_device([chunk.sequence.pages])
                contexts[index] = table, self.cache.biases(table, own_positions[None])

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:  # [1, heads, T, D]
            self.cache.write(layer, cache_slots, key, value)
            outputs = []
            for index, (q, k, v) in enumerate(zip(*(x.split(sizes, 2) for x in (query, key, value)), strict=True)):
                bias = None
                if index in contexts:
                    table, biases = contexts[index]
                    (k, v), bias = self.cache.read(layer, table, {}), biases[layer.reach]
                outputs.append(attention.attention(layer, q, k, v, bias))
            return torch.cat(outputs, dim=2)

        def recur(layer: RecurrentLayer, x: Tensor) -> Tensor:  # [1, T, hidden]
            outputs = []
            for chunk, own in zip(chunks, x.split(sizes, 1), strict=True):
                # The layer may write into the state that it gets, and the one that it returns may be a large view.
                output, state = layer.run(own, tuple(map(torch.clone, chunk.before.states.get(layer, ()))))
                chunk.after.states[layer] = tuple(map(torch.clone, state))
                outputs.append(output)
            return torch.cat(outputs, dim=1)

        inputs = self.model, tokens[None], rotary_positions[None]
        embeds = vision.input_embeds(*inputs, [(chunk.sequence.images, chunk.start, chunk.size) for chunk in chunks])
        hidden = attention.hidden_states(*inputs, attend, recur, embeds)
        for chunk, last in zip(chunks, hidden[0, self.to_device(np.cumsum(sizes) - 1)], strict=True):
            chunk.after.hidden = last
            images = chunk.sequence.images
            if images and chunk.start + chunk.size >= (images.length or 0):
                images.features = None

    def start(self, sequences: list[Sequence]) -> Tensor:
        """Finish the prefill, put the recurrent states into the batch, and return the next logits, [R, V]."""
        self.prefill()
        distinct: dict[Any, int] = {}  # the sequences of a group have the same hidden state
        rows = [distinct.setdefault(sequence.output.hidden, len(distinct)) for sequence in sequences]
        for sequence in sequences:
            for layer, state in sequence.output.states.items():
                for stored, own in zip(self.cache.states[layer], state, strict=True):
                    stored[sequence.slot] = own[0]
            sequence.output = Output()
        return lm_head.logits(self.model, torch.stack(list(distinct)))[self.to_device(rows)]

    def decode(self, sequences: list[Sequence]) -> Tensor:
        """Take in each sequence's last token, in the fastest way that the device has. Returns the logits, [R, V]."""
        cache, rows = self.cache, list[tuple[int, ...]]()
        for sequence in sequences:
            rotary_position = sequence.length + sequence.rope_shift + (sequence.images.shift if sequence.images else 0)
            rows.append((sequence.slot, rotary_position, *cache.append(sequence, 1)[0]))
        tables = [sequence.pages for sequence in sequences]

        if self.graph_backends:
            # Padding rows see only themselves, in a page and a batch slot that are no one's.
            padding = _bucket(len(rows), FEWEST_ROWS) - len(rows)
            rows += [(cache.batch_size, 0, 0, 1, SCRATCH_PAGE * cache.page_size)] * padding
            width = _bucket(max(map(len, tables)), FEWEST_PAGES)
            return self._replay(self._batch(rows, tables + [[SCRATCH_PAGE]] * padding, width))[: len(sequences)]

        if not self.on_gpu and cache.plain_attention:
            groups = defaultdict(list)  # rows, by the pages of their prompt
            for row, sequence in enumerate(sequences):
                groups[tuple(sequence.pages[: sequence.prompt_pages])].append(row)
            saved_pages = sum(len(pages) * (len(members) - 1) for pages, members in groups.items())
            if saved_pages * cache.page_bytes > WORTH_SHARING * len(cache.keys_values):
                backend = partial(shared_prompts, prompts=self._table(groups), groups=self._table(groups.values()))
                own_pages = [sequence.pages[sequence.prompt_pages :] for sequence in sequences]
                return self.forward(self._batch(rows, own_pages), backend)
        return self.forward(self._batch(rows, tables))

    def _batch(self, rows: list[tuple[int, ...]], tables: list[list[int]], least_width: int = 1) -> DecodeBatch:
        return DecodeBatch._make([*self._place(rows), self._table(tables, least_width)])

    def _table(self, lines: Any, least_width: int = 1) -> Tensor:
        """Lists of numbers, padded to one width."""
        table = np.full((len(lines), max(least_width, *map(len, lines))), EMPTY_PAGE)
        for padded, line in zip(table, lines, strict=True):
            padded[: len(line)] = line
        return self.to_device(table)

    def forward(self, batch: DecodeBatch, backend: Backend = gathered) -> Tensor:
        """A decoding pass, on the compiled layers if they work."""
        kind = "one row" if len(batch.positions) == 1 else "several rows"
        if self.compiled and kind in self.unchecked:
            log_once("sampler: compiling, which takes a while for each new shape. infer.compile can turn that off.")
            self.unchecked.remove(kind)
            fast = partial(self._forward, backend=gathered, compiled=self.compiled)
            if not self._agrees(lambda: fast, batch, "compiling the model's layer", "decoding is eager"):
                self.compiled = None
        return self._forward(batch, backend, self.compiled)

    def _forward(self, batch: DecodeBatch, backend: Backend, compiled: CompiledLayers | None = None) -> Tensor:
        """It reads nothing back from the device, so that it can be captured."""
        attend_to_cache = backend(self.cache, batch)

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:  # [R, heads, 1, D]
            self.cache.write(layer, batch.cache_slots, key, value)
            by_key_head = query.reshape(*key.shape[:2], -1, query.shape[3])
            return attend_to_cache(layer, by_key_head).reshape(*query.shape[:3], -1)

        def recur(layer: RecurrentLayer, x: Tensor) -> Tensor:
            state = self.cache.states[layer]
            output, after = layer.run(x, tuple(part.index_select(0, batch.batch_slots) for part in state))
            for stored, new in zip(state, after, strict=True):
                stored.index_copy_(0, batch.batch_slots, new.to(stored.dtype))
            return output

        tokens = self.last_tokens[batch.batch_slots, None]
        inputs = self.model, tokens, batch.rotary_positions[:, None]
        with compiled.swapped_in(attend) if compiled else nullcontext(attend) as attends:
            hidden = attention.hidden_states(*inputs, attends, recur)
        return lm_head.logits(self.model, hidden[:, 0])

    def sample(self, sequences: list[Sequence], logits: Tensor) -> Tensor:
        """Sample each sequence's next token, and start to copy the result of `sample_tokens` to the host."""
        uniforms = [sequence.request.uniforms[sequence.completion_length] for sequence in sequences]
        logits = lm_head.restrict(logits, [sequence.request.next_allowed() for sequence in sequences])
        result = sample_tokens(logits, uniforms, [sequence.request.params for sequence in sequences])
        self.last_tokens[self.to_device([sequence.slot for sequence in sequences])] = result[:, 0].long()
        return result.to("cpu", non_blocking=True)

    def _replay(self, batch: DecodeBatch) -> Tensor:
        """Run the graph for this shape, which is captured when the shape first comes."""
        graphs, shape = self.cache.graphs, batch.block_table.shape
        if shape not in graphs:
            graph: FastPass | None = None
            for backend in self.graph_backends:
                what = f"a CUDA graph of {shape[0]} rows with {backend.__name__} attention"
                graph = graph or self._agrees(partial(self._capture, batch, backend), batch, what, "it is left out")
            graphs[shape] = graph or self.forward
        return graphs[shape](batch)

    def _agrees(self, make: Callable[[], FastPass], batch: DecodeBatch, what: str, instead: str) -> FastPass | None:
        """The fast pass that `make` gives, if it can be made and has the logits of the eager one."""
        # A pass writes the same keys and values however often it runs, but recurrent states move on each time.
        saved = [(state, state[batch.batch_slots]) for state in self.cache.state_tensors]

        def logprobs(run: FastPass) -> Tensor:
            for state, before in saved:
                state[batch.batch_slots] = before
            return run(batch)[:CHECKED_ROWS].float().log_softmax(-1)

        try:
            expected = logprobs(partial(self._forward, backend=gathered))
            fast = make()
            kl = (expected.exp() * (expected - logprobs(fast))).sum(-1).max()
            if not kl <= (1e-5 if self.model.dtype == torch.float32 else 2e-2) and expected.isfinite().all():
                raise ValueError(f"its KL from the eager pass is {kl:.2g}")
            return fast
        except Exception as error:  # no C++ compiler, a model that reads a tensor on the host, a kernel's limits
            if lacking_memory(error):
                raise
            self.memory_pool = None  # a capture that fails may leave it broken
            log_once(f"sampler: {what} failed ({brief(error):.200}), so {instead}.")
            return None
        finally:
            for state, before in saved:
                state[batch.batch_slots] = before

    def _capture(self, inputs: DecodeBatch, backend: Backend) -> FastPass:
        """A CUDA graph of the pass. It goes on reading `inputs`, so each batch is copied there."""
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                self.forward(inputs, backend)  # compiles, and lets the libraries set themselves up
                torch.cuda.set_sync_debug_mode("error")  # a read by the host fails cleanly here, and badly in a capture
                self.forward(inputs, backend)
        finally:
            torch.cuda.set_sync_debug_mode("default")
            main.wait_stream(side)
        # Graphs share a pool, since only one runs at a time. It ends with the last of them.
        if self.memory_pool is None or all(graph == self.forward for graph in self.cache.graphs.values()):
            self.memory_pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        # The outer block restores the stream even if the capture fails.
        with torch.cuda.stream(main), torch.cuda.graph(graph, self.memory_pool, capture_error_mode="thread_local"):
            logits = self.forward(inputs, backend)

        def replay(batch: DecodeBatch) -> Tensor:
            torch._foreach_copy_(inputs, batch)
            graph.replay()
            return logits

        return replay


def _bucket(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())
