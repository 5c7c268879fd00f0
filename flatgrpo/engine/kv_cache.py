"""Keys and values in pages of a few tokens, and the prefix cache through which sequences share those pages.

Each slot of a page records its token's position, and an unused slot lies in the far future, where the causal mask hides
it. So attention needs only a sequence's list of pages, and the list may have half-empty pages and gaps anywhere. That
spares us copy-on-write: nobody writes into a page that is shared, and the next token simply starts a new one.

A recurrent layer has a state of fixed size in place of keys and values. A running sequence has it in its batch slot,
and each cached prefix has a copy, which counts against the limit as so many pages.

Axes: S slots a page, Hkv key/value heads, D head size.
"""

import bisect
import math
from collections.abc import Container, Hashable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from flatgrpo.compaction import NEVER
from flatgrpo.engine.engine import Request
from flatgrpo.memory import MORE_PAGES, POOL_GROWTH
from flatgrpo.model import attention
from flatgrpo.model.attention import Layer
from flatgrpo.model.recurrent import RecurrentLayer, State
from flatgrpo.model.vision import ImageInputs

EMPTY_PAGE = 0  # pads a block table
SCRATCH_PAGE = 1  # takes what a CUDA graph's padding rows write
RESERVED_PAGES = 2


@dataclass
class Output:
    """What the model has after a prefix. Sequences may share it before the prefill that fills it in has run."""

    states: dict[RecurrentLayer, State] = field(default_factory=dict)  # each [1, ...]
    hidden: Tensor | None = None  # [hidden], the input of the output layer


@dataclass(eq=False)
class Sequence:
    """A request's tokens in the cache, while it runs or as a cached prefix."""

    request: Request
    tokens: list[int]  # those known when it was admitted or cached
    rope_shift: int  # see layers.rope_shift
    picture: ImageInputs | None
    slot: int  # in the batch
    num_sampled: int  # including a token that the host has not read yet
    length: int = 0  # tokens in the cache, and so the position of the next
    pages: list[int] = field(default_factory=list)  # its block table
    prompt_pages: int = 0  # how many of those its whole group reads
    evicted: range = range(0)  # the positions that compaction hides from the next token
    output: Output = field(default_factory=Output)
    stale: bool = False  # it has keys and values of older weights, so it must not be cached

    def sort_key(self) -> tuple[tuple[bytes, ...], int, list[int]]:
        return self.request.images, self.rope_shift, self.tokens


class KVCache:
    """The tensors and their page allocator. It grows as pages are needed; the scheduler keeps it within `limit`."""

    def __init__(self, model: PreTrainedModel, page_size: int, gigabytes: float = 0, batch_size: int = 1) -> None:
        self.page_size = page_size
        self.positions = torch.full((RESERVED_PAGES, page_size), NEVER, device=model.device)  # [pages, S]
        self.keys_values: dict[nn.Module, list[Tensor]] = {}  # by attention layer, 2 x [pages, S, Hkv, D]
        self.states: dict[RecurrentLayer, State] = {}  # each [batch slots + 1, ...]; the last slot is for padding rows
        self.plain_attention = True  # no soft cap or sinks, and values of the keys' size
        self.ref_counts = [1] * RESERVED_PAGES
        self.free: list[int] = []
        self.starts: dict[int, int] = {}  # the position of each page's first token
        self.generation = 0  # changes when the tensors move
        self.regrow_to = 0  # the least number of pages to grow to

        # A forward pass on one token shows which layers there are, and what each keeps.
        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self.keys_values[layer.module] = [
                x.new_zeros(RESERVED_PAGES, page_size, x.shape[1], x.shape[3]) for x in (key, value)
            ]
            self.plain_attention &= layer.softcap is None and layer.sinks is None and key.shape == value.shape
            return attention.attention(layer, query, key, value)

        def recur(mixer: RecurrentLayer, x: Tensor) -> Tensor:
            output, self.states[mixer] = mixer.run(x)
            return output

        token = self.positions.new_zeros(1, 1)
        with torch.inference_mode():
            attention.hidden_states(model, token, token, attend, recur)
        self.page_bytes = sum(x[0].nbytes for x in self.page_tensors()[1:]) or self.positions[0].nbytes
        self.state_bytes = sum(x.nbytes for x in self.state_tensors())
        self.state_pages = math.ceil(self.state_bytes / self.page_bytes)

        # The batch's recurrent states may take half of the memory. Each counts twice, because all sequences may end in
        # one pass, and each then leaves a copy in the prefix cache.
        budget = int(gigabytes * 1e9)
        if self.states:
            batch_size = min(batch_size, max(1, budget // (4 * self.state_bytes)))
        self.batch_size = batch_size
        self.limit = max(RESERVED_PAGES, (budget - 2 * batch_size * self.state_bytes) // self.page_bytes)

    def page_tensors(self) -> list[Tensor]:
        return [self.positions, *(x for pair in self.keys_values.values() for x in pair)]

    def state_tensors(self) -> list[Tensor]:
        return [x for state in self.states.values() for x in state]

    def write(self, layer: Layer, slots: Tensor, key: Tensor, value: Tensor) -> None:
        """Store key and value [tokens, Hkv, D] in the slots [tokens] that `append` gave."""
        for stored, new in zip(self.keys_values[layer.module], (key, value), strict=True):
            stored.flatten(0, 1).index_copy_(0, slots, new)

    def pages_needed(self, sequence: Sequence, count: int) -> int:
        """How many new pages `count` more tokens take."""
        return math.ceil((count - self._writable_slots(sequence)) / self.page_size)

    def append(self, sequence: Sequence, count: int) -> list[int]:
        """Make room for `count` more tokens, and return their slots in a layer's flattened pages."""
        missing = self.pages_needed(sequence, count) - len(self.free)
        if missing > 0:
            size, device = len(self.ref_counts), self.positions.device.type
            ahead = max(self.regrow_to, math.ceil(size * POOL_GROWTH[device]) + MORE_PAGES[device])
            self.resize(max(size + missing, min(ahead, self.limit)))
        slots, writable = [], self._writable_slots(sequence)
        for _ in range(count):
            if not writable:
                page, writable = self.free.pop(), self.page_size
                self.ref_counts[page], self.starts[page] = 1, sequence.length
                self.positions[page].fill_(NEVER)
                sequence.pages.append(page)
            slots.append((sequence.pages[-1] + 1) * self.page_size - writable)
            writable -= 1
            sequence.length += 1
        return slots

    def _writable_slots(self, sequence: Sequence) -> int:
        if not sequence.pages or self.ref_counts[sequence.pages[-1]] > 1:
            return 0
        return max(0, self.starts[sequence.pages[-1]] + self.page_size - sequence.length)

    def retain(self, pages: list[int]) -> None:
        for page in pages:
            self.ref_counts[page] += 1

    def release(self, pages: list[int]) -> None:
        for page in pages:
            self.ref_counts[page] -= 1
            if not self.ref_counts[page]:
                self.free.append(page)

    def evict(self, sequence: Sequence, evicted: range) -> None:
        """Hide these positions from the sequence's next token, and release the pages that lie wholly among them."""
        if evicted != sequence.evicted:
            sequence.evicted = evicted
            for page in list(sequence.pages):
                if evicted.start <= self.starts[page] <= evicted.stop - self.page_size:
                    sequence.pages.remove(page)
                    self.release([page])

    @torch.inference_mode()
    def resize(self, pages: int) -> None:
        """Grow, or shrink an empty cache to RESERVED_PAGES. One tensor moves at a time, so little is held twice."""

        def resized(x: Tensor, size: int) -> Tensor:
            if len(x) == size:
                return x
            new = x.new_zeros(size, *x.shape[1:])  # zeros, because a mask does not hide NaN
            new[: len(x)] = x[:size]
            return new

        self.generation += 1
        self.positions = resized(self.positions, pages)
        for pair in self.keys_values.values():
            for index, x in enumerate(pair):
                pair[index] = resized(x, pages)
            torch.cuda.empty_cache()  # torch would keep the old tensors' room, which a trainer may be counting on
        rows = self.batch_size + 1 if pages > RESERVED_PAGES else 1
        for mixer, state in self.states.items():
            self.states[mixer] = tuple(resized(x, rows) for x in state)
        self.ref_counts = (self.ref_counts + [0] * pages)[:pages]
        self.free = [page for page in reversed(range(pages)) if not self.ref_counts[page]]


class PrefixCache:
    """Sequences whose pages any new sequence can start from, found by their tokens.

    Each has an owner, which decides only how long it stays: a prompt until its requests have finished, and a session's
    last call until the session's next one. They are kept sorted by their tokens, so the longest common prefix with a
    new sequence is found next to where that one would go.
    """

    def __init__(self, cache: KVCache, compacts: bool) -> None:
        self.cache = cache
        self.compacts = compacts
        self.by_owner: dict[Hashable, Sequence] = {}  # the oldest first
        self.sorted: list[Sequence] = []

    def store(self, owner: Hashable, sequence: Sequence) -> None:
        self.drop(owner)
        prefix = replace(sequence, tokens=sequence.tokens[: sequence.length], pages=list(sequence.pages))
        self.cache.retain(prefix.pages)
        self.by_owner[owner] = prefix
        bisect.insort(self.sorted, prefix, key=Sequence.sort_key)

    def drop(self, owner: Hashable) -> None:
        if owner in self.by_owner:
            prefix = self.by_owner.pop(owner)
            self.sorted.remove(prefix)
            self.cache.release(prefix.pages)

    def drop_newest(self, sparing: Container[Hashable]) -> bool:
        """Returns False if there is none to drop."""
        for owner in reversed(self.by_owner):
            if owner not in sparing:
                self.drop(owner)
                return True
        return False

    def match(self, sequence: Sequence, prompt_key: Hashable) -> Sequence:
        """A new sequence, moved on as far as the cache takes it. Its pages are not retained yet."""
        index = bisect.bisect(self.sorted, sequence.sort_key(), key=Sequence.sort_key)
        # A neighbour may share more tokens and yet serve fewer, so its session's and its prompt's are tried too.
        session, prompt = self.by_owner.get(sequence.request.session), self.by_owner.get(prompt_key)
        candidates = filter(None, [session, prompt, *self.sorted[max(0, index - 1) : index + 1]])
        forks = [self._fork(prefix, sequence, has_hidden=prefix is prompt) for prefix in candidates]
        return max([sequence, *forks], key=lambda fork: fork.length)

    def _fork(self, prefix: Sequence, sequence: Sequence, has_hidden: bool) -> Sequence:
        if prefix.sort_key()[:2] != sequence.sort_key()[:2]:
            return sequence
        # Unless the prefix has the output of the last token, that token must run to give the logits.
        most = min(prefix.length, len(sequence.tokens) - (0 if has_hidden else 1))
        length = next((index for index in range(most) if prefix.tokens[index] != sequence.tokens[index]), most)
        protected = prefix.request.protected, sequence.request.protected
        if self.compacts and (length < prefix.length or protected[0] != protected[1]):
            length = min(length, *protected)  # later tokens saw other evictions, or may be gone

        pages = list(prefix.pages)
        if length < prefix.length:  # only whole pages can be shared
            pages = [page for page in pages if self.cache.starts[page] <= length]
            length = self.cache.starts[pages.pop()]
            cuts_image = prefix.picture and length < (prefix.picture.length or NEVER)
            # A recurrent state cannot be wound back. And a prefill that follows cached tokens needs a mask, which makes
            # it slower than a few such tokens save.
            if self.cache.states or cuts_image or length < len(sequence.tokens) / 8:
                return sequence
        prompt_pages = min(prefix.prompt_pages, len(pages))
        return replace(
            sequence,
            length=length,
            pages=pages,
            prompt_pages=prompt_pages,
            picture=prefix.picture,
            output=prefix.output,
        )
