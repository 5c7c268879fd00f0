"""The paged engine: continuous batching over a paged cache. It decides which requests run, and which give up pages.

A step either admits waiting requests and prefills what the prefix cache lacks of them, or decodes one token for every
running sequence. When the cache is full, new requests wait. If a running sequence needs a page, cached prefixes are
dropped, and then the youngest sequence is preempted, to be prefilled again later. Nothing depends on the clock, so the
same calls give the same passes.

Speculative decoding, with drafts from a group's other sequences, was measured on a CPU and did not pay.
"""

import math
from collections import Counter, deque
from collections.abc import Hashable
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from flatgrpo.config import CompactionConfig, InferConfig
from flatgrpo.engine.engine import Request
from flatgrpo.engine.hf import HFEngine
from flatgrpo.engine.kv_cache import RESERVED_PAGES, KVCache, PrefixCache, Sequence
from flatgrpo.engine.model_runner import ModelRunner, Result
from flatgrpo.errors import log
from flatgrpo.memory import PAGE_TOKENS, PREFILL_TOKENS, free_cache_gb
from flatgrpo.model import attention, layers, probe
from flatgrpo.model.vision import ImageInputs

PAST_WINDOW = 512  # under compaction, the tokens that a prefill may hold beyond the prompt and the window


class PagedEngine(HFEngine):
    """It falls back on `HFEngine.step` for requests with images, if our attention cannot run this model's images."""

    running: dict[int, Sequence]  # by batch slot, the oldest first

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, infer: InferConfig, window: CompactionConfig
    ) -> None:
        super().__init__(model, tokenizer, infer, window)
        self.on_gpu = model.device.type == "cuda"
        gigabytes = infer.cache_gb or free_cache_gb(model.device)
        self.cache = KVCache(model, PAGE_TOKENS[model.device.type], gigabytes, infer.batch_size)
        self.prefixes = PrefixCache(self.cache, compacts=bool(window.window_size))
        self.runner = ModelRunner(model, self.cache, window, self.on_gpu if infer.compile == "auto" else infer.compile)
        self.runs_ahead = self.on_gpu  # launch the next pass before reading this one's tokens, so the GPU never idles
        self.unread: deque[tuple[list[Sequence], Result]] = deque()
        self.unfinished: Counter[Hashable] = Counter()  # requests, by their prompt
        self.counts: Counter[str] = Counter()
        self.warned = False

    def submit(self, request: Request) -> None:
        if not self._needs_fallback(request):
            self.unfinished[_prompt_key(request)] += 1
        elif self.window.window_size:
            attention.require_fast_path(self.model, "compaction.window_size is set", plain_rows=True)
        super().submit(request)

    @torch.inference_mode()
    def step(self) -> list[Request]:
        if self.waiting and self._needs_fallback(self.waiting[0]):
            return super().step()
        launched = self._admit() or self._decode()
        finished = []
        while len(self.unread) > (1 if self.runs_ahead and launched and self.running else 0):
            finished += self._read()
        self._shrink_if_empty()
        return finished

    def load_weights(self, folder: Path | None) -> None:
        """Running sequences keep their keys and values, but no other sequence will get them."""
        for owner in list(self.prefixes.by_owner):
            self.prefixes.drop(owner)
        for sequence in self.running.values():
            sequence.stale = True
        addresses = [parameter.data_ptr() for parameter in self.model.parameters()]
        try:
            super().load_weights(folder)
        finally:
            if addresses != [parameter.data_ptr() for parameter in self.model.parameters()]:
                self.runner.fast.forget_graphs()

    def end_session(self, session: Hashable) -> None:
        super().end_session(session)
        self.prefixes.drop(session)
        self._shrink_if_empty()

    def take_metrics(self) -> dict[str, float]:
        counts, self.counts = self.counts, Counter()
        metrics: dict[str, float] = {name: counts[name] for name in ("decode_passes", "prefill_tokens")}
        if counts["decode_passes"]:
            metrics["slot_use"] = counts["decoded_tokens"] / (counts["decode_passes"] * self.cache.batch_size)
        return metrics

    def release_memory(self) -> None:
        self.runner.fast.forget_graphs()
        self.cache.regrow_to = len(self.cache.positions)  # in one go, so that graphs are captured for one size only
        # The old tensors go last: a small new one that is cut from a freed block would keep all of that block taken.
        old_tensors = self.cache.page_tensors() + self.cache.state_tensors()
        super().release_memory()
        self._shrink_if_empty(on_gpu_too=True)
        del old_tensors
        super().release_memory()

    def _shrink_if_empty(self, on_gpu_too: bool = False) -> None:
        """On a CPU the trainer may need the memory now. On a GPU, shrinking would cost us the graphs."""
        if (on_gpu_too or not self.on_gpu) and not self.busy and not self.prefixes.by_owner:
            self.cache.resize(RESERVED_PAGES)

    def _needs_fallback(self, request: Request) -> bool:
        return bool(request.images) and not probe.fast_with_images(self.model)

    def _free_pages(self) -> int:
        """How many more the limit allows."""
        cache = self.cache
        return cache.limit - len(cache.ref_counts) + len(cache.free) - len(self.prefixes.by_owner) * cache.state_pages

    def _admit(self) -> bool:
        """Give free batch slots to waiting requests, prefill them, and sample their next tokens."""
        admitted: list[Sequence] = []
        for slot in sorted(set(range(self.cache.batch_size)) - set(self.running)):
            if not self.waiting or self._needs_fallback(self.waiting[0]):
                break
            request = self.waiting[0]
            key, tokens = _prompt_key(request), request.prompt_ids + request.ids  # it has ids if it was preempted
            rope_shift = layers.rope_shift(len(tokens), attention.traits(self.model).short_rope_length)
            picture = ImageInputs(request.prompt_ids, request.images) if request.images else None
            sequence = self.prefixes.match(Sequence(request, tokens, rope_shift, picture, slot, len(request.ids)), key)

            # The prompt of a first call is cached for its group. A later turn's prompt is hardly anyone else's.
            is_new = key not in self.prefixes.by_owner and sequence.length < len(request.prompt_ids)
            caches_prompt = is_new and request.session not in self.sessions
            needed = self._pages_to_start(sequence) + (1 + self.cache.state_pages if caches_prompt else 0)
            # Each running sequence is left a page to grow into, or the newcomer would soon be preempted.
            if self.running and needed + len(self.running) + len(admitted) > self._free_pages():
                break
            self.waiting.popleft()
            self.running[slot] = sequence
            admitted.append(sequence)
            self.cache.retain(sequence.pages)
            self.prefixes.drop(request.session)  # the sequence now holds what it needs of the last turn
            while needed > self._free_pages() and self.prefixes.drop_newest(sparing=[key]):
                pass

            if caches_prompt:
                self._prefill(sequence, len(request.prompt_ids))
                sequence.prompt_pages = len(sequence.pages)
                self.prefixes.store(key, sequence)
            self._prefill(sequence, len(tokens))
        if admitted:
            self._launch(admitted, self.runner.start(admitted))
        return bool(admitted)

    def _pages_to_start(self, sequence: Sequence) -> int:
        """The most new pages that it takes for its prefill and its next token, or to fill compaction's window."""
        request, window, page_size = sequence.request, self.window.window_size, self.cache.page_size
        uncached = len(sequence.tokens) - sequence.length
        pages = math.ceil((uncached + 1 + min(window, len(request.uniforms))) / page_size)
        if not window:
            return pages
        # Evicted pages make up for the rest. The window may start and end inside a page.
        most_held = math.ceil((request.protected + window + min(uncached, PAST_WINDOW)) / page_size) + 2
        return min(pages, most_held - len(sequence.pages))

    def _prefill(self, sequence: Sequence, end: int) -> None:
        """Queue the tokens up to `end` in chunks, which bound the size of a mask. A first chunk needs no mask."""
        self.counts["prefill_tokens"] += end - sequence.length
        window = self.window.window_size
        first_eviction = sequence.request.protected + window if window else end
        while sequence.length < end:
            start, stop = sequence.length, first_eviction
            if start:
                stop = min(start + PREFILL_TOKENS, max(start, first_eviction) + PAST_WINDOW)
            self.runner.queue_prefill(sequence, min(stop, end))
            if window and stop < end:  # run it now, so that the next chunk can reuse its evicted pages
                self.runner.prefill()
                self.cache.evict(sequence, self.runner.evicted(sequence, stop))

    def _decode(self) -> bool:
        """Launch a pass over the running sequences, once their next tokens fit. False if none was launched."""
        short_length = attention.traits(self.model).short_rope_length
        while batch := [seq for seq in self.running.values() if seq.num_sampled < len(seq.request.uniforms)]:
            # A sequence that outgrows the short rotary frequencies runs again from its start, with the long ones.
            outgrown = [seq for seq in batch if seq.length == short_length and not seq.rope_shift]
            needed = sum(self.cache.pages_needed(sequence, 1) for sequence in batch)
            if not outgrown and needed <= max(0, self._free_pages()):
                break
            if self.unread:  # some sequence may have finished, and a preempted one needs its last token
                return False
            if outgrown:
                self._preempt(outgrown[-1])
            elif not self.prefixes.drop_newest(sparing={_prompt_key(seq.request) for seq in batch}):
                if len(batch) == 1:
                    break
                self._preempt(batch[-1])
        if not batch:
            return False
        self.counts["decode_passes"] += 1
        self._launch(batch, self.runner.decode(batch))
        if len(self.cache.ref_counts) > self.cache.limit and not self.warned:
            self.warned = True
            log("warning: one row alone needs more than infer.cache_gb, and gets it. Raise that, or shorten the rows.")
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.cache.release(self.running.pop(sequence.slot).pages)
        self.waiting.appendleft(sequence.request)

    def _launch(self, batch: list[Sequence], logits: Tensor) -> None:
        """Sample the next tokens on the device. `_read` takes them in later."""
        self.unread.append((batch, self.runner.sample(batch, logits)))
        for sequence in batch:
            sequence.num_sampled += 1
            if self.window.window_size:
                self.cache.evict(sequence, self.runner.evicted(sequence, sequence.length))

    def _read(self) -> list[Request]:
        """Take in the oldest pass's tokens. This is the only place where the host waits for the device."""
        batch, result = self.unread.popleft()
        finished = []
        for sequence, (token, logprob, support_size) in zip(batch, result(), strict=True):
            request = sequence.request
            if request.finish_reason:  # this pass was launched before we knew
                continue
            if len(request.prompt_ids) + len(request.ids) > len(sequence.tokens):  # its first came from the prefill
                self.counts["decoded_tokens"] += 1
            if self.add_token(request, int(token), logprob, support_size):
                self._finish(sequence)
                finished.append(request)
        return finished

    def _finish(self, sequence: Sequence) -> None:
        request = sequence.request
        if request.session is not None and not sequence.stale:
            # A pass ahead may have taken in the last token too. `length` counts it then, as the recurrent state does.
            sequence.tokens = request.prompt_ids + request.ids
            self.runner.save_state(sequence)
            self.prefixes.store(request.session, sequence)
        self.cache.release(self.running.pop(sequence.slot).pages)
        key = _prompt_key(request)
        self.unfinished[key] -= 1
        if not self.unfinished[key]:
            del self.unfinished[key]
            self.prefixes.drop(key)


def _prompt_key(request: Request) -> Hashable:
    """The owner of its prompt in the prefix cache. A collision would do no harm, since matches compare the tokens."""
    return "prompt", hash((*request.prompt_ids, request.images))
