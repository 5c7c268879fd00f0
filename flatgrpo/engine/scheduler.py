"""The paged engine: continuous batching over a paged cache. It decides which requests run, and which give up pages.

A step either admits waiting requests and prefills what the prefix cache lacks of them, or decodes one token for every
running sequence. When the batch or the cache is full, new requests wait until an eighth of the batch has ended. If
a running sequence needs a page, cached prefixes are dropped, and then the youngest sequence is preempted, to be
prefilled again later. Nothing depends on the clock, so the same calls give the same passes.

On a GPU the engine runs one pass ahead: it launches the next pass before it reads this one's tokens, so that the GPU
never idles. A sequence that ends then keeps its batch slot for one more pass. With structured output it cannot
run ahead, since a token decides which ones may follow it.

Speculative decoding, with drafts from a group's other sequences, was measured on a CPU and did not pay.
"""

import math
from collections import Counter, deque
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from flatgrpo import compaction, memory
from flatgrpo.config import CompactionConfig, InferConfig
from flatgrpo.engine.engine import Request
from flatgrpo.engine.hf import HFEngine
from flatgrpo.engine.kv_cache import KVCache, Output, PrefixCache, Sequence
from flatgrpo.engine.model_runner import ModelRunner
from flatgrpo.errors import log
from flatgrpo.model import attention, layers, probe
from flatgrpo.model.vision import ImageInputs

CHUNK_TOKENS = 512  # of a prefill that follows cached tokens. It bounds the mask, and what compaction has yet to evict.
REFILL_AT = 7 / 8  # of a batch that was full. A prefill stops all decoding, so it should admit many requests at once.


class PagedEngine(HFEngine):
    """It falls back on `HFEngine.step` for requests with images, if our attention cannot run this model's images."""

    running: dict[int, Sequence]  # by batch slot, the oldest first

    @torch.inference_mode()
    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, infer: InferConfig, window: CompactionConfig
    ) -> None:
        super().__init__(model, tokenizer, infer.batch_size)
        self.window = window
        self.on_gpu = model.device.type == "cuda"
        self.short_rope_length = attention.traits(model).short_rope_length
        self.cache = KVCache(model, window, infer.cache_gb or memory.free_cache_gb(model.device), infer.batch_size)
        self.prefixes = PrefixCache(self.cache)
        self.runner = ModelRunner(model, self.cache, self.on_gpu if infer.compile == "auto" else infer.compile)
        self.unread: deque[tuple[list[Sequence], Tensor, Any]] = deque()  # passes: their batch, result and event
        self.unfinished: Counter[Hashable] = Counter()  # requests, by their prompt
        self.decode_passes = self.decoded_tokens = self.prefill_tokens = 0
        self.refill_at = math.inf  # requests wait until no more than so many sequences run
        self.warned = False

    def submit(self, request: Request) -> None:
        if not self._needs_fallback(request):
            self.unfinished[request.prompt_key] += 1
        elif self.window.window_size:
            attention.require_fast_path(self.model, "compaction.window_size is set", plain_rows=True)
        super().submit(request)

    @torch.inference_mode()
    def step(self) -> list[Request]:
        if self.waiting and self._needs_fallback(self.waiting[0]):
            return super().step()
        launched = self._admit() or self._decode()
        finished = []
        runs_ahead = self.on_gpu and launched and not any(seq.request.matcher for seq in self.running.values())
        while len(self.unread) > (1 if runs_ahead and self.running else 0):
            finished += self._read()
        self._shrink_if_unused()
        return finished

    def load_weights(self, folder: Path | None) -> None:
        """Running sequences keep their keys and values, but no other sequence will get them."""
        for owner in list(self.prefixes.by_owner):
            self.prefixes.drop(owner)
        for sequence in self.running.values():
            sequence.stale = True
        addresses = list(map(Tensor.data_ptr, self.model.parameters()))
        try:
            super().load_weights(folder)
        finally:
            if addresses != list(map(Tensor.data_ptr, self.model.parameters())):  # the output layer was untied
                self.cache.graphs.clear()

    def end_session(self, session: Hashable) -> None:
        super().end_session(session)
        self.prefixes.drop(session)
        self._shrink_if_unused()

    def take_metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {"decode_passes": self.decode_passes, "prefill_tokens": self.prefill_tokens}
        if self.decode_passes:
            metrics["slot_use"] = self.decoded_tokens / (self.decode_passes * self.cache.batch_size)
        self.decode_passes = self.decoded_tokens = self.prefill_tokens = 0
        return metrics

    def release_memory(self) -> None:
        # It grows back in one go, so that graphs are captured for one size only.
        self.cache.regrow_to = max(self.cache.regrow_to, len(self.cache.positions))
        self._shrink_if_unused(on_gpu_too=True)
        super().release_memory()

    def _shrink_if_unused(self, on_gpu_too: bool = False) -> None:
        """On a CPU the trainer may need the memory now. On a GPU, shrinking would cost us the graphs."""
        if (on_gpu_too or not self.on_gpu) and not self.busy and not self.prefixes.by_owner:
            self.cache.resize(0)

    def _needs_fallback(self, request: Request) -> bool:
        return bool(request.images) and not probe.fast_with_images(self.model)

    def _free_pages(self) -> int:
        """How many more the limit allows."""
        return self.cache.limit - len(self.cache.ref_counts) - len(self.prefixes.by_owner) * self.cache.state_pages

    def _admit(self) -> bool:
        """Give free batch slots to waiting requests, prefill them, and sample their next tokens."""
        if len(self.running) > self.refill_at:
            return False
        admitted: list[Sequence] = []
        for slot in sorted(set(range(self.cache.batch_size)) - set(self.running)):
            if not self.waiting or self._needs_fallback(self.waiting[0]):
                break
            request = self.waiting[0]
            key, tokens = request.prompt_key, request.prompt_ids + request.ids  # it has ids if it was preempted
            rope_shift = layers.rope_shift(len(tokens), self.short_rope_length)
            images = ImageInputs(request.prompt_ids, request.images) if request.images else None
            sequence = self.prefixes.match(Sequence(request, tokens, rope_shift, images, slot, [], Output()))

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
            self.cache.ref_counts.update(sequence.pages)
            self.prefixes.drop(request.session)  # the sequence now holds what it needs of the last turn
            while needed > self._free_pages() and self.prefixes.drop_newest(sparing=[key]):
                pass

            if caches_prompt:
                self._prefill(sequence, len(request.prompt_ids))
                sequence.prompt_pages = len(sequence.pages)
                self.prefixes.store(key, sequence)
            self._prefill(sequence, len(tokens))
        # If requests still wait, admit again once an eighth of the running ones have ended.
        if admitted or not self.waiting:
            self.refill_at = REFILL_AT * len(self.running) if self.waiting else math.inf
        if admitted:
            self._launch_sampling(admitted, self.runner.start(admitted))
        return bool(admitted)

    def _pages_to_start(self, sequence: Sequence) -> int:
        """The most new pages that it takes for its prefill and its next token, or to fill compaction's window."""
        request, window, page_size = sequence.request, self.window.window_size, self.cache.page_size
        uncached = len(sequence.tokens) - sequence.length
        pages = math.ceil((uncached + 1 + min(window, len(request.uniforms))) / page_size)
        if not window:
            return pages
        # Evicted pages make up for the rest. The window may start and end inside a page.
        most_held = math.ceil((request.protected + window + min(uncached, CHUNK_TOKENS)) / page_size) + 2
        return min(pages, most_held - len(sequence.pages))

    def _prefill(self, sequence: Sequence, end: int) -> None:
        """Queue the tokens up to `end` in chunks. The first chunk has no mask, so it ends before the first eviction."""
        self.prefill_tokens += end - sequence.length
        window = self.window.window_size
        first_stop = sequence.request.protected + window if window else end
        while sequence.length < end:
            stop = sequence.length + CHUNK_TOKENS if sequence.length else first_stop
            self.runner.queue_prefill(sequence, min(stop, end))
            if window and stop < end:  # run it now, so that the next chunk can reuse its evicted pages
                self.runner.prefill()
                self.cache.release_expired(sequence)

    def _decode(self) -> bool:
        """Launch a pass over the running sequences, once their next tokens fit. False if none was launched."""
        # A sequence whose last token is sampled already is only waiting for the host to read that.
        while batch := [seq for seq in self.running.values() if seq.completion_length + 1 < len(seq.request.uniforms)]:
            # A sequence that outgrows the short rotary frequencies runs again from its start, with the long ones.
            outgrown = [seq for seq in batch if seq.length == self.short_rope_length]
            needed = sum(self.cache.pages_needed(sequence, 1) for sequence in batch)
            if not outgrown and needed <= max(0, self._free_pages()):
                break
            if self.unread:  # some sequence may have finished, and a preempted one needs its last token
                return False
            if outgrown:
                self._preempt(outgrown[-1])
            elif not self.prefixes.drop_newest(sparing={seq.request.prompt_key for seq in batch}):
                if len(batch) == 1:
                    break
                self._preempt(batch[-1])
        if not batch:
            return False
        self.decode_passes += 1
        self.decoded_tokens += len(batch)
        self._launch_sampling(batch, self.runner.decode(batch))
        if len(self.cache.positions) > self.cache.limit and not self.warned:
            self.warned = True
            log("warning: one row alone needs more than infer.cache_gb, and gets it. Raise that, or shorten the rows.")
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.cache.release(self.running.pop(sequence.slot).pages)
        self.waiting.appendleft(sequence.request)

    def _launch_sampling(self, batch: list[Sequence], logits: Tensor) -> None:
        """Sample the next tokens on the device. `_read` takes them in later."""
        result, arrived = self.runner.sample(batch, logits), torch.get_device_module(logits.device).Event()
        arrived.record()
        self.unread.append((batch, result, arrived))
        if self.window.window_size:
            for sequence in batch:
                self.cache.release_expired(sequence)

    def _read(self) -> list[Request]:
        """Take in the oldest pass's tokens. This is the only place where the host waits for the device."""
        batch, result, arrived = self.unread.popleft()
        arrived.synchronize()
        finished = []
        for sequence, sampled in zip(batch, result.tolist(), strict=True):
            request = sequence.request
            # It has finished already if this pass was launched before we read the one that ended it.
            if not request.finish_reason and self.add_token(request, *sampled):
                self._finish(sequence)
                finished.append(request)
        return finished

    def _finish(self, sequence: Sequence) -> None:
        request, key = sequence.request, sequence.request.prompt_key
        sequence.tokens = request.prompt_ids + request.ids
        evictable = len(sequence.tokens) - request.protected
        request.evictions = compaction.schedule(
            request.protected, evictable, self.window.window_size, self.window.stride
        )
        if request.session is not None and not sequence.stale:
            # The pass ahead may have taken in the last token too. `length` counts it then, as the recurrent state does.
            for layer, state in self.cache.states.items():
                sequence.output.states[layer] = tuple(x[sequence.slot, None].clone() for x in state)
            self.prefixes.store(request.session, sequence)
            # The pool never shrinks, so the cached states have to fit beside all of it, used or not.
            room = self.cache.limit - len(self.cache.positions) + self.cache.batch_size * self.cache.state_pages
            while self.cache.states and len(self.prefixes.by_owner) * self.cache.state_pages > max(0, room):
                self.prefixes.drop_newest(sparing=())
        self.cache.release(self.running.pop(sequence.slot).pages)
        self.unfinished[key] -= 1
        if not self.unfinished[key]:
            del self.unfinished[key]
            self.prefixes.drop(key)
