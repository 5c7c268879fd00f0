"""Keys and values in pages of a few tokens, and the prefix cache through which sequences share those pages.

Each slot of a page records its token's position and its expiry: the first position that no longer sees the token. An
unused slot has expired at 0. So attention needs only a sequence's list of pages, and the list may have half-empty pages
and gaps anywhere. That spares us copy-on-write: nobody writes into a shared page, and the next token starts a new one.

A recurrent layer has a state of fixed size in place of keys and values. A running sequence has it in its batch slot,
and each cached prefix has a copy, which counts against the limit as so many pages.

Axes: B sequences, W pages a sequence, S slots a page, T tokens, K keys (W * S), Hkv key/value heads, D head size.
"""

import bisect
import math
from collections import Counter
from collections.abc import Container, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from flatgrpo.compaction import NEVER
from flatgrpo.config import CompactionConfig
from flatgrpo.engine.engine import Request
from flatgrpo.memory import MORE_PAGES, PAGE_TOKENS, POOL_GROWTH
from flatgrpo.model import attention
from flatgrpo.model.attention import Layer, Reach
from flatgrpo.model.recurrent import RecurrentLayer, State
from flatgrpo.model.vision import ImageInputs

EMPTY_PAGE = 0  # pads a block table
SCRATCH_PAGE = 1  # takes what a CUDA graph's padding rows write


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
    images: ImageInputs | None
    slot: int  # in the batch
    pages: list[int]  # its block table
    output: Output
    length: int = 0  # tokens in the cache, and so the position of the next
    prompt_pages: int = 0  # how many of its pages the whole group reads
    stale: bool = False  # it has keys and values of older weights, so it must not be cached

    @property
    def completion_length(self) -> int:
        """How many of its sampled tokens are in the cache."""
        return self.length - len(self.request.prompt_ids)

    def sort_key(self) -> tuple:
        return self.request.images, self.rope_shift, self.tokens


class KVCache:
    """The tensors and their page allocator. It grows as pages are needed; the scheduler keeps it within `limit`."""

    def __init__(self, model: PreTrainedModel, window: CompactionConfig, gigabytes: float, batch_size: int) -> None:
        self.window = window
        self.dtype = model.dtype
        self.page_size = PAGE_TOKENS[model.device.type]
        self.positions = torch.zeros(0, self.page_size, dtype=torch.long, device=model.device)  # [pages, S]
        self.expiries = self.positions.clone()  # [pages, S]
        self.keys_values: dict[nn.Module, list[Tensor]] = {}  # by attention layer, 2 x [pages, S, Hkv, D]
        self.states: dict[RecurrentLayer, State] = {}  # each [batch slots + 1, ...]; the last slot is for padding rows
        self.page_tensors = [self.positions, self.expiries]
        self.state_tensors: list[Tensor] = []
        self.layers: list[Layer] = []  # in the order of a pass
        self.reaches: dict[Reach, Layer] = {}  # one layer for each mask that a pass needs
        self.plain_attention = True  # no soft cap or sinks, and values of the keys' size
        self.graphs: dict = {}  # the model runner's CUDA graphs, which hold these tensors' addresses

        self.ref_counts = Counter([EMPTY_PAGE, SCRATCH_PAGE])  # of the pages in use
        self.free: list[int] = []
        self.page_starts: dict[int, int] = {}  # the position of each page's first token
        self.page_expiries: dict[int, int] = {}  # the last expiry of the tokens that fit into it
        self.regrow_to = 0  # the least number of pages to grow to

        # A forward pass on one token shows which layers there are, and what each keeps.
        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            pages = [x.new_zeros(0, self.page_size, x.shape[1], x.shape[3]) for x in (key, value)]
            self.keys_values[layer.module] = pages
            self.page_tensors += pages
            self.layers.append(layer)
            self.reaches[layer.reach] = layer
            self.plain_attention &= layer.softcap is None and layer.sinks is None and key.shape == value.shape
            return attention.attention(layer, query, key, value)

        def recur(layer: RecurrentLayer, x: Tensor) -> Tensor:
            output, self.states[layer] = layer.run(x)
            self.state_tensors += self.states[layer]
            return output

        token = self.positions.new_zeros(1, 1)
        attention.hidden_states(model, token, token, attend, recur)
        self.page_bytes = sum(x.stride(0) * x.itemsize for x in self.page_tensors)
        self.state_bytes = sum(x.nbytes for x in self.state_tensors)
        self.state_pages = math.ceil(self.state_bytes / self.page_bytes)

        # The batch's recurrent states may take half of the memory. Each counts twice, because all sequences may end in
        # one pass, and each then leaves a copy in the prefix cache.
        budget = int(gigabytes * 1e9)
        if self.states:
            batch_size = min(batch_size, max(1, budget // (4 * self.state_bytes)))
        self.batch_size = batch_size
        self.limit = (budget - 2 * batch_size * self.state_bytes) // self.page_bytes

    def write(self, layer: Layer, slots: Tensor, key: Tensor, value: Tensor) -> None:
        """Store key and value [B, Hkv, T, D] in the slots [B * T] that `append` gave."""
        for stored, new in zip(self.keys_values[layer.module], (key, value), strict=True):
            stored.flatten(0, 1).index_copy_(0, slots, new.transpose(1, 2).flatten(0, 1))

    def read(self, layer: Layer, table: Tensor, buffers: dict) -> list[Tensor]:
        """Copy the pages of a block table [B, W] together. Returns keys and values, 2 x [B, Hkv, K, D].

        Pass the same `buffers` for each layer, or a CPU has to fault in new memory every time.
        """
        found = []
        for which, stored in enumerate(self.keys_values[layer.module]):
            kind = which, stored.shape[1:]
            buffers[kind] = torch.index_select(stored, 0, table.flatten(), out=buffers.get(kind))
            found.append(buffers[kind].view(table.shape[0], -1, *stored.shape[2:]).transpose(1, 2))
        return found

    def visible(self, layer: Layer, index: Any, position: Tensor) -> Tensor:
        """Whether a token at `position` sees the slots that `index` selects of [pages, S]. The two are broadcast."""
        keys = self.positions[index]
        in_reach = (attention.first_visible(layer, position) <= keys) & (keys <= position)
        return in_reach & (position < self.expiries[index])

    def biases(self, table: Tensor, positions: Tensor) -> dict[Reach, Tensor]:
        """The attention biases [B, 1, T, K] of tokens at positions [B, T], over the pages of a block table [B, W].

        A hidden key gets a very low score and not -inf, so that all of a token's keys may be hidden.
        """
        biases = {}
        for reach, layer in self.reaches.items():
            hidden = ~self.visible(layer, table[:, None, None], positions[:, None, :, None, None])
            biases[reach] = hidden.flatten(3).to(self.dtype).mul_(max(-1e30, torch.finfo(self.dtype).min / 2))
        return biases

    def pages_needed(self, sequence: Sequence, count: int) -> int:
        """How many new pages `count` more tokens take."""
        return math.ceil((count - self._writable_slots(sequence)) / self.page_size)

    def append(self, sequence: Sequence, count: int) -> list[tuple[int, int, int]]:
        """Make room for `count` more tokens. Returns each one's position, expiry, and slot in the flattened pages."""
        size, needed = len(self.positions), len(self.ref_counts) + self.pages_needed(sequence, count)
        if needed > size:
            device = self.positions.device.type
            ahead = max(self.regrow_to, math.ceil(size * POOL_GROWTH[device]) + MORE_PAGES[device])
            self.resize(max(needed, min(ahead, self.limit)))
        tokens, writable = [], self._writable_slots(sequence)
        for position in range(sequence.length, sequence.length + count):
            expiry = self._expiry(sequence, position)
            if not writable:
                page, writable = self.free.pop(), self.page_size
                self.ref_counts[page], self.page_starts[page] = 1, position
                self.page_expiries[page] = max(expiry, self._expiry(sequence, position + writable - 1))
                self.expiries[page].zero_()
                sequence.pages.append(page)
            tokens.append((position, expiry, (sequence.pages[-1] + 1) * self.page_size - writable))
            writable -= 1
        sequence.length += count
        return tokens

    def _writable_slots(self, sequence: Sequence) -> int:
        if not sequence.pages or self.ref_counts[sequence.pages[-1]] > 1:
            return 0
        return max(0, self.page_starts[sequence.pages[-1]] + self.page_size - sequence.length)

    def _expiry(self, sequence: Sequence, position: int) -> int:
        """When `compaction.schedule` evicts this token: once the window is full from the start of its stride."""
        if not self.window.window_size or position < sequence.request.protected:
            return NEVER
        return position - (position - sequence.request.protected) % self.window.stride + self.window.window_size

    def release(self, pages: list[int]) -> None:
        for page in pages:
            self.ref_counts[page] -= 1
            if not self.ref_counts[page]:
                del self.ref_counts[page]
                self.free.append(page)

    def release_expired(self, sequence: Sequence) -> None:
        """Release the pages that compaction hides from the sequence's next token."""
        for page in [page for page in sequence.pages if self.page_expiries[page] <= sequence.length]:
            sequence.pages.remove(page)
            self.release([page])

    @torch.inference_mode()
    def resize(self, pages: int) -> None:
        """Grow, or shrink an unused cache to 0."""
        self.graphs.clear()
        for x in self.page_tensors:
            _resize(x, pages)
        for x in self.state_tensors:
            _resize(x, self.batch_size + 1 if pages else 0)
        self.free = [page for page in reversed(range(pages)) if page not in self.ref_counts]


def _resize(x: Tensor, size: int) -> None:
    """In place, and so one tensor at a time: little is held twice."""
    if len(x) != size:
        new = x.new_zeros(size, *x.shape[1:])  # zeros, because a mask does not hide NaN
        new[: len(x)] = x[:size]
        x.set_(new)  # type: ignore[call-overload]
        torch.cuda.empty_cache()  # torch would keep the old tensor's room, which a trainer may be counting on


class PrefixCache:
    """Sequences whose pages any new sequence can start from, found by their tokens.

    Each has an owner, which decides only how long it stays: a prompt until its requests have finished, and a session's
    last call until the session's next one. They are kept sorted by their tokens, so the longest common prefix with a
    new sequence is found next to where that one would go.
    """

    def __init__(self, cache: KVCache) -> None:
        self.cache = cache
        self.by_owner: dict[Hashable, Sequence] = {}  # the oldest first
        self.sorted: list[Sequence] = []

    def store(self, owner: Hashable, sequence: Sequence) -> None:
        self.drop(owner)
        prefix = replace(sequence, tokens=sequence.tokens[: sequence.length], pages=list(sequence.pages))
        self.cache.ref_counts.update(prefix.pages)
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

    def match(self, sequence: Sequence) -> Sequence:
        """A new sequence, moved on as far as the cache takes it. It does not count as a user of its pages yet."""
        index = bisect.bisect(self.sorted, sequence.sort_key(), key=Sequence.sort_key)
        # A neighbour may share more tokens and yet serve fewer, so its session's and its prompt's are tried too.
        session, prompt = map(self.by_owner.get, (sequence.request.session, sequence.request.prompt_key))
        candidates = filter(None, [session, prompt, *self.sorted[max(0, index - 1) : index + 1]])
        forks = [self._fork(prefix, sequence, has_hidden=prefix is prompt) for prefix in candidates]
        return max([sequence, *forks], key=lambda fork: fork.length)

    def _fork(self, prefix: Sequence, sequence: Sequence, has_hidden: bool) -> Sequence:
        if prefix.sort_key()[:2] != sequence.sort_key()[:2]:  # other images, or other rotary frequencies
            return sequence
        # Unless the prefix has the output of the last token, that token must run to give the logits.
        most = min(prefix.length, len(sequence.tokens) - (0 if has_hidden else 1))
        length = next((index for index in range(most) if prefix.tokens[index] != sequence.tokens[index]), most)
        protected = {prefix.request.protected, sequence.request.protected}
        if self.cache.window.window_size and (length < prefix.length or len(protected) > 1):
            length = min(length, *protected)  # later tokens saw other evictions, or may be gone

        pages = list(prefix.pages)
        if length < prefix.length:  # only whole pages can be shared
            pages = [page for page in pages if self.cache.page_starts[page] <= length]
            length = self.cache.page_starts[pages.pop()]
            cuts_image = prefix.images and length < (prefix.images.length or NEVER)
            # A recurrent state cannot be wound back. And a prefill that follows cached tokens needs a mask, which makes
            # it slower than a few such tokens save.
            if self.cache.states or cuts_image or length < len(sequence.tokens) / 8:
                return sequence
        return replace(
            sequence,
            length=length,
            pages=pages,
            prompt_pages=min(prefix.prompt_pages, len(pages)),
            images=prefix.images,
            output=prefix.output,
        )
