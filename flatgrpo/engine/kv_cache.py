"""The sampler's keys and values, in pages of a few tokens, and which pages hold which row's.

Each slot of a page also records its token's position. So attention needs only a list of pages for a row: what is unused
lies in the future, and the causal mask hides it.

A recurrent layer's state has one size however long the row. A row in flight has it at its place in the pool. A prompt
or a resting row holds its own, which counts against the limit as so many pages.

Axes: S slots a page, Hkv key/value heads, D head size.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from flatgrpo.compaction import NEVER
from flatgrpo.memory import estimate
from flatgrpo.model import attention, longrope, recurrent, vision
from flatgrpo.model.attention import Layer
from flatgrpo.model.recurrent import Mixer, State
from flatgrpo.model.vision import Picture

SLOTS, GROWTH, MORE_PAGES = estimate.PAGE_TOKENS, estimate.POOL_GROWTH, estimate.MORE_PAGES  # by device type
EMPTY, SPARE, RESERVED = 0, 1, 2  # the page that pads a list of pages, the one that a padding row writes to, and both


@dataclass
class Pool:
    keys_values: dict[nn.Module, list[Tensor]]  # by attention layer, 2 x [pages, S, Hkv, D]
    positions: Tensor  # [pages, S]
    plain: bool = True  # no soft cap or sinks, and values of the keys' size
    limit: int = RESERVED  # pages
    users: list[int] = field(default_factory=lambda: [1] * RESERVED)  # of each page
    free: list[int] = field(default_factory=list)
    states: dict[Mixer, State] = field(default_factory=dict)  # each [places + 1, ...]
    shifts: Tensor | None = None  # [places + 1] from a token's position to its rotary position, if that can differ
    held_states: int = 0
    comes_back_to: int = 0  # pages at the next reset, so that it need not grow in the same steps again

    @property
    def slots(self) -> int:
        return self.positions.shape[1]

    @property
    def page_bytes(self) -> int:
        return sum(x[0].nbytes for pair in self.keys_values.values() for x in pair) or self.positions[0].nbytes

    @property
    def state_bytes(self) -> int:
        return sum(x[0].nbytes for state in self.states.values() for x in state)

    @property
    def state_pages(self) -> int:
        return math.ceil(self.state_bytes / self.page_bytes)

    @property
    def room(self) -> int:
        """The pages that can still be taken."""
        return (
            self.limit - len(self.users) + len(self.free) - (self.held_states and self.held_states * self.state_pages)
        )


@dataclass
class Held:
    """The pages of one sequence."""

    shared: list[int] = field(default_factory=list)  # its prompt's, which it only reads
    own: list[int] = field(default_factory=list)
    own_start: int = 0  # the position of the first slot of those
    gap: range = range(0)  # the pages, counted from there, that compaction has taken out of `own`
    states: dict[Mixer, State] = field(default_factory=dict)  # each [1, ...], after the last of its tokens
    prompt_states: Mapping[Mixer, State] = field(default_factory=dict)  # until it has its own
    picture: Picture | None = None
    shift: int = 0  # see longrope.py


def make_pool(model: PreTrainedModel, slots: int) -> Pool:
    """One with no pages to give yet. A forward pass shows which layers there are, and what each keeps of a token."""
    pool = Pool({}, torch.full((RESERVED, slots), NEVER, device=model.device))

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        pool.keys_values[layer.module] = [x.new_zeros(RESERVED, slots, x.shape[1], x.shape[3]) for x in (key, value)]
        pool.plain &= layer.softcap is None and layer.sinks is None and key.shape == value.shape
        return attention.attention(layer, query, key, value)

    def recur(mixer: Mixer, x: Tensor) -> Tensor:
        output, state = recurrent.run(mixer, x)
        pool.states[mixer] = tuple(part.new_zeros(2, *part.shape[1:]) for part in state)
        return output

    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    attention.hidden_states(model, token, token, attend, recur)
    if vision.takes_images(model.config) or longrope.short_length(model):
        pool.shifts = token.new_zeros(2)
    return pool


def by_place(pool: Pool) -> list[Tensor]:
    return [x for state in pool.states.values() for x in state] + ([] if pool.shifts is None else [pool.shifts])


def set_places(pool: Pool, places: int) -> None:
    """One more is for padding rows."""
    if any(len(x) != places + 1 for x in by_place(pool)):
        for mixer, state in pool.states.items():
            pool.states[mixer] = tuple(x.new_zeros(places + 1, *x.shape[1:]) for x in state)
        pool.shifts = None if pool.shifts is None else pool.shifts.new_zeros(places + 1)


def keep_states(pool: Pool, held: Held, states: dict[Mixer, State]) -> None:
    pool.held_states += bool(states) - bool(held.states)
    held.states, held.prompt_states = states, {}


def seat(pool: Pool, held: Held, place: int) -> None:
    """Move a row's state to its place."""
    for mixer, state in pool.states.items():
        for stored, own in zip(state, held.states.get(mixer) or held.prompt_states[mixer], strict=True):
            stored[place] = own[0]
    keep_states(pool, held, {})
    if pool.shifts is not None:
        pool.shifts[place : place + 1].fill_(held.shift + (held.picture.shift if held.picture else 0))


def unseat(pool: Pool, held: Held, place: int) -> None:
    keep_states(pool, held, {mixer: tuple(x[place, None].clone() for x in s) for mixer, s in pool.states.items()})


def reset(pool: Pool, gigabytes: float) -> None:
    """Free every page, and set the limit."""
    pool.held_states = 0
    pool.limit = max(RESERVED, int(gigabytes * 1e9 // pool.page_bytes))
    _resize(pool, size := min(pool.limit, max(len(pool.positions), pool.comes_back_to)))
    pool.comes_back_to = 0
    pool.users, pool.free = [1] * RESERVED + [0] * (size - RESERVED), list(reversed(range(RESERVED, size)))


def shrink(pool: Pool) -> None:
    """Give the memory back. The pool is of no use until it is reset."""
    _resize(pool, RESERVED)
    set_places(pool, 1)


def missing(pool: Pool, held: Held, end: int) -> int:
    """How many more pages it takes to hold the positions below `end`."""
    return max(0, math.ceil((end - held.own_start) / pool.slots) - len(held.own) - len(held.gap))


def extend(pool: Pool, held: Held, end: int) -> None:
    """Take those pages, growing the pool if it must. Whoever calls this has seen to `room`."""
    count, size, device = missing(pool, held, end), len(pool.users), pool.positions.device.type
    if count > len(pool.free):
        ahead = min(pool.limit, math.ceil(size * GROWTH[device]) + MORE_PAGES[device])
        _resize(pool, grown := max(ahead, size + count - len(pool.free)))
        pool.free[:0] = reversed(range(size, grown))
        pool.users += [0] * (grown - size)
    for _ in range(count):
        held.own.append(page := pool.free.pop())
        pool.users[page] = 1


def share(pool: Pool, prompt: Held, length: int) -> Held:
    for page in prompt.own:
        pool.users[page] += 1
    return Held(list(prompt.own), [], length, prompt_states=prompt.states, picture=prompt.picture, shift=prompt.shift)


def slot_of(pool: Pool, held: Held, position: int) -> int:
    """Where it lies in a layer's flattened pages."""
    page, within = divmod(position - held.own_start, pool.slots)
    return held.own[page if page < held.gap.start else page - len(held.gap)] * pool.slots + within


def own_positions(pool: Pool, held: Held) -> NDArray[np.int64]:
    """The position that belongs in each slot of the row's own pages, [pages, S]."""
    numbers = np.arange(len(held.own))
    numbers[held.gap.start :] += len(held.gap)
    return held.own_start + numbers[:, None] * pool.slots + np.arange(pool.slots)


def forgotten(pool: Pool, held: Held) -> range:
    """The positions in the gap."""
    return range(held.own_start + held.gap.start * pool.slots, held.own_start + held.gap.stop * pool.slots)


def cut(pool: Pool, held: Held, length: int) -> int:
    """Keep at most the first `length` tokens, and return how many that is. Nobody writes into a prompt's pages."""
    if (gone := forgotten(pool, held)) and length < gone.stop:
        length, held.gap = min(length, gone.start), range(0)
    if length < held.own_start:
        whole = length // pool.slots
        _give_back(pool, held.shared[whole:])
        held.shared[whole:], held.own_start = [], (length := whole * pool.slots)
    kept = math.ceil((length - held.own_start) / pool.slots) - len(held.gap)
    _give_back(pool, held.own[kept:])
    del held.own[kept:]
    return length


def forget(pool: Pool, held: Held, evicted: range) -> None:
    """Free the row's own pages that lie wholly in `evicted`, which starts at the same position until the gap is cut."""
    first = math.ceil((evicted.start - held.own_start) / pool.slots)
    gap = range(first, (evicted.stop - held.own_start) // pool.slots)
    if (count := len(gap) - len(held.gap)) > 0:
        _give_back(pool, held.own[first : first + count])
        held.own[first : first + count], held.gap = [], gap


def release(pool: Pool, held: Held) -> None:
    _give_back(pool, held.shared + held.own)
    held.shared, held.own, held.own_start, held.gap = [], [], 0, range(0)
    keep_states(pool, held, {})


def _give_back(pool: Pool, pages: list[int]) -> None:
    for page in pages:
        pool.users[page] -= 1
        if not pool.users[page]:
            pool.free.append(page)


def _resize(pool: Pool, pages: int) -> None:
    """One tensor at a time, so that little is held twice. Zeros, since a mask does not hide NaN."""

    def resized(x: Tensor) -> Tensor:
        new = x.new_zeros(pages, *x.shape[1:])
        new[: len(x)] = x[:pages]
        return new

    if pages != len(pool.positions):
        pool.positions = resized(pool.positions)
        for pair in pool.keys_values.values():
            for index, x in enumerate(pair):
                pair[index] = resized(x)
            if pool.positions.is_cuda:  # torch would keep the old tensors' room, which a trainer may be counting on
                torch.cuda.empty_cache()
