"""A decoding pass without Python between its operations: as a CUDA graph, or on a CPU compiled for the last row.

Each must first give the logits of the eager pass. If it does not, or cannot be made, one log line says so.

Axes: R rows, V vocabulary.
"""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from flatgrpo.engine import attention as readers, kv_cache as pages, model_runner as passes
from flatgrpo.engine.kv_cache import Pool
from flatgrpo.engine.model_runner import Plan, Reader
from flatgrpo.engine.rows import Rules
from flatgrpo.errors import brief, log

CHECKED_ROWS = 8
KL_LIMIT = {torch.float32: 1e-5, torch.bfloat16: 2e-2}
Replay = Callable[[], tuple[Tensor, Tensor]]  # the logits, and what `passes.choose` made of them


@dataclass
class Replays:
    readers: list[Reader]  # to try in a graph, the best first; one that has failed is dropped
    graphs: dict[Hashable, tuple[Plan, Replay]] = field(default_factory=dict)  # with the tensors that each reads
    addresses: dict[str, list[int]] = field(default_factory=dict)
    memory: Any = None  # that the graphs share, since only one runs at a time
    one_row: Callable[..., Tensor] | None = None


def forget_if_moved(replays: Replays, name: str, tensors: list[Tensor]) -> None:
    addresses = [number for tensor in tensors for number in (tensor.data_ptr(), tensor.numel())]
    if replays.addresses.get(name) != addresses:
        replays.addresses[name], replays.graphs, replays.memory = addresses, {}, None


def graphed(
    replays: Replays,
    plan: Plan,
    rules: Rules,
    forward: Callable[[Plan, Reader], Tensor],
    choose: Callable[[Plan, Tensor], Tensor],
    by_place: list[Tensor],
) -> Tensor | None:
    """The pass by the graph of its shape, which is captured when it first comes. None if there can be no graphs."""
    if (key := (*plan.table.shape, rules.temperature, rules.top_k, rules.top_p)) in replays.graphs:
        inputs, replay = replays.graphs[key]
        torch._foreach_copy_(list(inputs), list(plan))
        return replay()[1]

    put_back = _saved(by_place, plan)
    expected = forward(Plan._make(x[:CHECKED_ROWS] for x in plan), readers.gathered)

    def step() -> tuple[Tensor, Tensor]:
        logits = forward(plan, replays.readers[0])
        return logits, choose(plan, logits)

    while replays.readers:
        try:
            replay = _capture(step, replays) if plan.places.is_cuda else step
            put_back()
            logits, result = replay()
            _compare(logits[:CHECKED_ROWS], expected)
        except Exception as error:  # a model may read a tensor on the host, and a kernel may not take its shapes
            put_back()
            replays.memory = None  # a pool that has no graph left cannot be used again
            failed = replays.readers.pop(0).__name__
            rest = f"graphs use {replays.readers[0].__name__} pages" if replays.readers else "decoding is eager"
            log(f"sampler: no graph with {failed} pages ({brief(error):.200}), so {rest}.")
        else:
            replays.graphs[key] = plan, replay
            return result
    return None


def compiled(replays: Replays, model: PreTrainedModel, pool: Pool, plan: Plan, last: Tensor) -> Tensor:
    """The logits of one row, [1, V]. One compilation serves every length and every size of the pool."""
    for grows in (
        pool.positions,
        last,
        *(x for pair in pool.keys_values.values() for x in pair),
        *pages.by_place(pool),
    ):
        torch._dynamo.maybe_mark_dynamic(grows, 0)
    torch._dynamo.maybe_mark_dynamic(plan.table, 1)
    arguments = model, pool, Plan._make([*(x.clone() for x in plan[:5]), *plan[5:]]), last, readers.gathered
    if replays.one_row is not None:
        return replays.one_row(*arguments)
    log("sampler: compiling the pass of a last row, which takes a minute or two. infer.compile can turn that off.")
    put_back = _saved(pages.by_place(pool), plan)
    start, expected = time.monotonic(), passes.decode(*arguments)
    try:
        put_back()
        replays.one_row = torch.compile(passes.decode, fullgraph=True, options={"compile_threads": 1})
        _compare(logits := replays.one_row(*arguments), expected)
    except Exception as error:  # as with no C++ compiler
        log(f"sampler: that failed after {time.monotonic() - start:.0f} s ({brief(error):.200}), so decoding is eager.")
        put_back()
        replays.one_row, logits = passes.decode, passes.decode(*arguments)
    return logits


def _saved(by_place: list[Tensor], plan: Plan) -> Callable[[], object]:
    """Undoes a pass. It writes the same keys and values however often it runs, but last tokens and states move on."""
    before = [x[plan.places] for x in by_place]
    return lambda: [x.index_copy_(0, plan.places, old) for x, old in zip(by_place, before, strict=True)]


def _capture(step: Replay, replays: Replays) -> Replay:
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            step()  # compiles, and lets the libraries set themselves up
            torch.cuda.set_sync_debug_mode("error")  # a read by the host fails cleanly here, and badly in a capture
            step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        main.wait_stream(side)
    graph, replays.memory = torch.cuda.CUDAGraph(), replays.memory or torch.cuda.graph_pool_handle()
    with torch.cuda.stream(main), torch.cuda.graph(graph, pool=replays.memory, capture_error_mode="thread_local"):
        outputs = step()

    def replay() -> tuple[Tensor, Tensor]:
        graph.replay()
        return outputs

    return replay


def _compare(logits: Tensor, expected: Tensor) -> None:
    found, right = logits.float().log_softmax(-1), expected.float().log_softmax(-1)
    kl = float((right.exp() * (right - found)).sum(-1).max())
    if not kl <= KL_LIMIT.get(logits.dtype, 2e-2) and bool(right.isfinite().all()):
        raise ValueError(f"its KL from the eager pass is {kl:.2g}")
