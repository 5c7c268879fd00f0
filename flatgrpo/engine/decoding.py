"""From the rows in flight to their next tokens: lay out a pass, and run it in the fastest way that the device has.

Axes: R rows, W pages a row, V vocabulary.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from flatgrpo.engine import attention as readers, cuda_graphs as replay, kv_cache as pages, model_runner as passes
from flatgrpo.engine.cuda_graphs import Replays
from flatgrpo.engine.kv_cache import Held, Pool
from flatgrpo.engine.model_runner import Plan, Reader
from flatgrpo.engine.rows import Row, Rules
from flatgrpo.memory import facts, turns

WORTH_SHARING = 2e6  # bytes of one layer that `readers.by_group` must save from being copied
FEWEST_ROWS, FEWEST_PAGES = 8, 8  # of a graph; above them, the buckets are the powers of two


@dataclass(eq=False)
class Flight:
    row: Row
    held: Held
    place: int
    drawn: int  # tokens, counting those that the host has not read yet
    evicted: range = range(0)  # the positions that compaction hides from its last token
    decoded: bool = False

    @property
    def position(self) -> int:
        """Of its last token, which the next pass takes in."""
        return len(self.row.context) + self.drawn - 1


@dataclass
class Decoder:
    """What lasts from call to call for one model."""

    model: PreTrainedModel
    pool: Pool
    last: Tensor  # [places + 1] each place's last token, which never leaves the device; one more for padding rows
    is_end: Tensor  # [V]
    lag: int  # passes that are launched before an earlier one is read
    replays: Replays
    fast: bool = False  # whether to use those
    counts: Counter[str] = field(default_factory=Counter)
    warned: bool = False


def decoder_of(model: PreTrainedModel) -> Decoder:
    if "flatgrpo_decoder" not in vars(model):
        device, vocab_size = model.device, model.get_output_embeddings().weight.shape[0]
        pool = pages.make_pool(model, pages.SLOTS[device.type])
        last, is_end = torch.zeros(1, dtype=torch.long, device=device), torch.zeros(vocab_size, device=device)
        on_gpu = device.type == "cuda"
        replays = Replays([readers.in_place, readers.gathered] if on_gpu else [])
        vars(model)["flatgrpo_decoder"] = Decoder(model, pool, last, is_end, int(on_gpu), replays)
    return vars(model)["flatgrpo_decoder"]


def prepare(decoder: Decoder, rules: Rules, gigabytes: float, fast: bool) -> Rules:
    """Get ready for a call. Tensors stay where they are if they can, since graphs hold their addresses.

    Returns the rules with no more places than have their recurrent states in half of the cache. Each counts twice:
    all rows may end in one pass, and each then takes a copy.
    """
    decoder.fast, pool = fast, decoder.pool
    taken = (len(pool.positions) * pool.page_bytes + sum(x.nbytes for x in pages.by_place(pool))) / 1e9
    gigabytes = gigabytes or free_gigabytes(decoder.model.device) + taken
    if pool.states:
        rules = replace(rules, places=min(rules.places, max(1, int(gigabytes * 0.25e9 // pool.state_bytes))))
    pages.reset(pool, gigabytes - 2 * rules.places * pool.state_bytes / 1e9)
    if len(decoder.last) <= rules.places:
        decoder.last = decoder.last.new_zeros(rules.places + 1)
    pages.set_places(pool, len(decoder.last) - 1)
    ends = np.isin(np.arange(len(decoder.is_end)), list(rules.end_tokens))
    decoder.is_end.copy_(passes.send(ends, decoder.pool))
    replay.forget_if_moved(
        decoder.replays, "weights", [*decoder.model.parameters(), decoder.last, *pages.by_place(pool)]
    )
    return rules


@torch.inference_mode()
def release(model: PreTrainedModel) -> None:
    """Free the cache and the graphs, until the next `prepare`."""
    if (decoder := vars(model).get("flatgrpo_decoder")) is not None:
        pool, replays = decoder.pool, decoder.replays
        # The pool may come back with some tensors at their old addresses, which `forget_if_moved` would take for all.
        replays.graphs, replays.addresses, replays.memory = {}, {}, None
        pool.comes_back_to = max(pool.comes_back_to, len(pool.positions))
        # The old tensors go last: a small new one that is cut from a freed block would keep all of that block taken.
        old = [pool.positions, *(x for pair in pool.keys_values.values() for x in pair), *pages.by_place(pool)]
        turns.give_back()
        pages.shrink(pool)
        del old
    turns.give_back()


def free_gigabytes(device: torch.device) -> float:
    """What the cache may take. The rest is for the passes themselves, and on a CPU for the trainer."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return 0.8 * (torch.cuda.mem_get_info(device)[0] + unused) / 1e9
    return 0.5 * facts.host_memory()[1] / 1e9


def first_tokens(decoder: Decoder, flights: list[Flight], logits: Tensor, rules: Rules) -> Tensor:
    """Draw from the logits [R, V] that a prefill gave. Returns what `passes.choose` does."""
    noise, places = _noise(flights, len(flights)), [flight.place for flight in flights]
    send = partial(passes.send, pool=decoder.pool)
    return passes.choose(logits, send(noise), rules, decoder.is_end, decoder.last, send(places))


def next_tokens(decoder: Decoder, flights: list[Flight], rules: Rules) -> Tensor:
    """One pass. Returns what `passes.choose` does, with any padding rows last."""
    model, pool, last, replays = decoder.model, decoder.pool, decoder.last, decoder.replays

    def forward(plan: Plan, reader: Reader) -> Tensor:
        return passes.decode(model, pool, plan, last, reader)

    def choose(plan: Plan, logits: Tensor) -> Tensor:
        return passes.choose(logits, plan.noise, rules, decoder.is_end, last, plan.places)

    whole = [flight.held.shared + flight.held.own for flight in flights]
    if decoder.fast and replays.readers:
        replay.forget_if_moved(replays, "pool", [pool.positions])
        plan = _plan(
            decoder, flights, whole, _bucket(len(flights), FEWEST_ROWS), _bucket(max(map(len, whole)), FEWEST_PAGES)
        )
        if (result := replay.graphed(replays, plan, rules, forward, choose, [last, *pages.by_place(pool)])) is not None:
            return result
    if reader := _by_group(pool, flights):
        plan = _plan(decoder, flights, [flight.held.own for flight in flights], len(flights))
        return choose(plan, forward(plan, reader))
    # A compiled pass takes a width of 1 for a case of its own.
    plan = _plan(decoder, flights, whole, len(flights), max(2, *map(len, whole)))
    if decoder.fast and len(flights) == 1 and plan.table.is_cpu:
        return choose(plan, replay.compiled(replays, model, pool, plan, last))
    return choose(plan, forward(plan, readers.gathered))


def fetch(result: Tensor) -> Callable[[], list[list[float]]]:
    """Start to bring a result to the host. The function waits for that alone, and not for later passes."""
    if not result.is_cuda:
        return result.tolist
    host = torch.empty(result.shape, pin_memory=True).copy_(result, non_blocking=True)
    (arrived := torch.cuda.Event()).record()

    def wait() -> list[list[float]]:
        arrived.synchronize()
        return host.tolist()

    return wait


def _plan(decoder: Decoder, flights: list[Flight], lists: list[list[int]], rows: int, width: int = 0) -> Plan:
    """Of the `rows`, those beyond the flights are padding: they see only themselves, in a page that is no one's."""
    slots, padding = decoder.pool.slots, rows - len(flights)
    numbers = [
        (f.place, f.position, pages.slot_of(decoder.pool, f.held, f.position), f.evicted.start, f.evicted.stop)
        for f in flights
    ]
    numbers += [(len(decoder.last) - 1, 0, pages.SPARE * slots, 0, 0)] * padding
    columns = passes.send(np.array(numbers).T.copy(), decoder.pool).unbind()
    table = passes.send(_table(lists + [[pages.SPARE]] * padding, width), decoder.pool)
    return Plan._make([*columns, table, passes.send(_noise(flights, rows), decoder.pool)])


def _table(lists: list[list[int]], width: int = 0) -> NDArray[np.int64]:
    table = np.full((len(lists), width or max(1, *map(len, lists))), pages.EMPTY)
    for line, own in zip(table, lists, strict=True):
        line[: len(own)] = own
    return table


def _noise(flights: list[Flight], rows: int) -> NDArray[np.float32]:
    return np.array([flight.row.noise[flight.drawn] for flight in flights] + [0] * (rows - len(flights)), np.float32)


def _bucket(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


def _by_group(pool: Pool, flights: list[Flight]) -> Reader | None:
    """That reader, if the rows share enough for it to pay."""
    if not (pool.positions.is_cpu and pool.plain and pool.keys_values):
        return None
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, flight in enumerate(flights):
        groups.setdefault(tuple(flight.held.shared), []).append(index)
    saved = sum(len(shared) * (len(members) - 1) for shared, members in groups.items())
    if saved * pool.page_bytes / len(pool.keys_values) <= WORTH_SHARING:
        return None
    size, seats = max(map(len, groups.values())), np.empty(len(flights), np.int64)
    for number, members in enumerate(groups.values()):
        seats[members] = number * size + np.arange(len(members))
    prompts = torch.from_numpy(_table(list(map(list, groups))))
    return partial(readers.by_group, prompts=prompts, seats=torch.from_numpy(seats), size=size)
