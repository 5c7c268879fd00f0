"""A decoding pass without Python between its operations: a CUDA graph, or on a CPU a compiled pass for the last row.

Each must first give the logits of the eager pass. If it does not, or cannot be made, one log line says so and decoding
goes on without it. Sampling stays outside, so the same graph serves any sampling settings.

Axes: R rows, V vocabulary.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flatgrpo.engine.attention import Backend, DecodeBatch, flex, gathered
from flatgrpo.engine.kv_cache import KVCache
from flatgrpo.errors import brief, log

CHECKED_ROWS = 8
KL_LIMIT = {torch.float32: 1e-5, torch.bfloat16: 2e-2}
Pass = Callable[[], Tensor]  # gives the logits, [R, V]


class FastPasses:
    def __init__(self, forward: Callable[[DecodeBatch, Backend], Tensor], cache: KVCache) -> None:
        self.forward = forward
        self.cache = cache
        self.backends: list[Backend] = [flex, gathered] if cache.positions.is_cuda else []  # for graphs, the best first
        self.compiled_forward: Callable[[DecodeBatch, Backend], Tensor] | None = None
        self.forget_graphs()

    def forget_graphs(self) -> None:
        """A graph holds addresses, so it is void once the cache or the weights have moved."""
        self.graphs: dict[torch.Size, tuple[DecodeBatch, Pass]] = {}  # each with the tensors that it reads
        self.generation = self.cache.generation
        self.memory_pool: Any = None  # shared by the graphs, since only one runs at a time

    def graphed(self, batch: DecodeBatch) -> Tensor:
        """Run the graph of the batch's shape, which is captured when it first comes."""
        if self.generation != self.cache.generation:
            self.forget_graphs()
        shape = batch.block_table.shape
        if shape in self.graphs:
            inputs, replay = self.graphs[shape]
            torch._foreach_copy_(list(inputs), list(batch))
            return replay()

        undo = self._undo(batch)
        expected = self.forward(DecodeBatch._make(x[:CHECKED_ROWS] for x in batch), gathered)
        while self.backends:
            try:
                replay = self._capture(partial(self.forward, batch, self.backends[0]))
                undo()
                logits = _checked(replay(), expected)
                self.graphs[shape] = batch, replay
                return logits
            except Exception as error:  # a model may read a tensor on the host, and a kernel may not take its shapes
                undo()
                self.memory_pool = None  # a pool that has no graph left cannot be used again
                failed = self.backends.pop(0).__name__
                instead = f"graphs use {self.backends[0].__name__} attention" if self.backends else "decoding is eager"
                log(f"sampler: no graph with {failed} attention ({brief(error):.200}), so {instead}.")
        return self.forward(batch, gathered)

    def compiled(self, batch: DecodeBatch) -> Tensor:
        """Run a batch of one row. One compilation serves every length and every size of the cache."""
        batch = DecodeBatch._make(x.clone() for x in batch)  # the compiler would guard on how the views overlap
        torch._dynamo.maybe_mark_dynamic(batch.block_table, 1)
        for tensor in self.cache.page_tensors():
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        if self.compiled_forward:
            return self.compiled_forward(batch, gathered)

        log("sampler: compiling the pass of a last row, which takes a minute or two. infer.compile can turn that off.")
        undo = self._undo(batch)
        expected = self.forward(batch, gathered)
        try:
            undo()
            self.compiled_forward = torch.compile(self.forward, fullgraph=True, options={"compile_threads": 1})
            return _checked(self.compiled_forward(batch, gathered), expected)
        except Exception as error:  # as with no C++ compiler
            log(f"sampler: compiling failed ({brief(error):.200}), so decoding is eager.")
            undo()
            self.compiled_forward = self.forward
            return self.forward(batch, gathered)

    def _undo(self, batch: DecodeBatch) -> Callable[[], object]:
        """A pass writes the same keys and values however often it runs, but recurrent states move on each time."""
        saved = [(state, state[batch.batch_slots]) for state in self.cache.state_tensors()]
        return lambda: [state.index_copy_(0, batch.batch_slots, before) for state, before in saved]

    def _capture(self, run: Pass) -> Pass:
        if not self.cache.positions.is_cuda:  # tests take this path on a CPU
            return run
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                run()  # compiles, and lets the libraries set themselves up
                torch.cuda.set_sync_debug_mode("error")  # a read by the host fails cleanly here, and badly in a capture
                run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
            main.wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        self.memory_pool = self.memory_pool or torch.cuda.graph_pool_handle()
        with torch.cuda.stream(main), torch.cuda.graph(graph, pool=self.memory_pool, capture_error_mode="thread_local"):
            logits = run()

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay


def _checked(logits: Tensor, expected: Tensor) -> Tensor:
    found, right = (x[:CHECKED_ROWS].float().log_softmax(-1) for x in (logits, expected))
    kl = float((right.exp() * (right - found)).sum(-1).max())
    if not kl <= KL_LIMIT.get(logits.dtype, 2e-2) and right.isfinite().all():
        raise ValueError(f"its KL from the eager pass is {kl:.2g}")
    return logits
