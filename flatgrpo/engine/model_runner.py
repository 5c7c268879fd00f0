"""The model's passes over the paged cache: a prefill of any spans of tokens, and one token for each row in flight.

`decode` is tensors in and tensors out. Its shapes follow from the plan's, and it reads nothing back from the device, so
that it can be compiled or captured.

Axes: R rows, W pages a row, S slots a page, H query heads, Hkv key/value heads, D head size, V vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from flatgrpo import compaction
from flatgrpo.compaction import NEVER
from flatgrpo.config import CompactionConfig
from flatgrpo.engine import kv_cache as pages, truncation
from flatgrpo.engine.kv_cache import Held, Pool
from flatgrpo.engine.rows import Rules
from flatgrpo.model import attention, lm_head as head, recurrent, vision
from flatgrpo.model.attention import Layer, Reach
from flatgrpo.model.recurrent import Mixer

PREFILL_TOKENS = 2048  # in one pass, unless a prompt is longer


@dataclass(eq=False)
class Span:
    """Tokens to put into a sequence's pages."""

    held: Held
    start: int
    tokens: list[int]
    window_start: int  # of its row
    output: Tensor | None = None  # [hidden] after its last token, once it has run

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def part(self, start: int, end: int) -> "Span":
        return replace(self, start=start, tokens=self.tokens[start - self.start : end - self.start])


class Plan(NamedTuple):
    """One decoding pass."""

    places: Tensor  # [R] where in `last` each row's token is
    positions: Tensor  # [R] of that token
    slots: Tensor  # [R] where its keys and values go
    evicted_from: Tensor  # [R] the positions from here
    evicted_to: Tensor  # [R] to here are hidden
    table: Tensor  # [R, W] the row's pages
    noise: Tensor  # [R]


Read = Callable[[Layer, Tensor], Tensor]  # queries [R, H, 1, D] -> their attention over the cache, [R, H, 1, D]
Reader = Callable[[Pool, Plan], Read]


def draw(logits: Tensor, noise: Tensor, temperature: float, truncated: bool = False) -> tuple[Tensor, Tensor]:
    """logits [R, V], noise [R] in [0, 1) -> tokens [R] and their log-probabilities [R].

    Inverts the cumulative distribution, which takes one random number a row where `multinomial` takes V.
    """
    distribution = (logits.float() / (temperature or 1.0)).log_softmax(-1)
    if temperature == 0:
        tokens = distribution.argmax(-1, keepdim=True)
    else:
        cumulative = distribution.exp().cumsum_(-1)
        # 1 - noise is in (0, 1], so the search cannot land on a token of probability 0. NaN lands past the end.
        tokens = torch.searchsorted(cumulative, (1 - noise[:, None]) * cumulative[:, -1:])
        tokens.clamp_(max=logits.shape[1] - 1)
    if truncated:  # CUDA sums a single row in a varying order, so rounding can give a dropped token a sliver
        tokens = tokens.where(distribution.gather(1, tokens) != -torch.inf, distribution.argmax(-1, keepdim=True))
    return tokens[:, 0], distribution.gather(1, tokens)[:, 0]


def draw_by_rules(logits: Tensor, noise: Tensor, rules: Rules) -> tuple[Tensor, ...]:
    """What `draw` returns. With top-k or top-p it draws from the tokens that they keep, and adds their count [R]."""
    if not rules.truncates:
        return draw(logits, noise, rules.temperature)
    logits, kept = truncation.truncate(logits, rules.temperature, rules.top_k, rules.top_p)
    return *draw(logits, noise, rules.temperature, truncated=True), kept.float()


def choose(logits: Tensor, noise: Tensor, rules: Rules, is_end: Tensor, last: Tensor, places: Tensor) -> Tensor:
    """Draw each row's token into `last`. For the host, [R, 3 or 4]: token, log-probability, is_end, any count kept."""
    tokens, logprobs, *kept = draw_by_rules(logits, noise, rules)
    last.index_copy_(0, places, tokens)
    return torch.stack([tokens.float(), logprobs, is_end[tokens].float(), *kept], dim=1)  # exact up to 16 million


def decode(model: PreTrainedModel, pool: Pool, plan: Plan, last: Tensor, reader: Reader) -> Tensor:
    """Put each row's last token into the cache, and return the logits that follow it, [R, V]."""
    first = plan.positions - plan.slots % pool.slots
    pool.positions.index_copy_(
        0, plan.slots // pool.slots, first[:, None] + torch.arange(pool.slots, device=first.device)
    )
    read = reader(pool, plan)

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        _write(pool, layer, plan.slots, key[:, :, 0], value[:, :, 0])
        return read(layer, query)

    def recur(mixer: Mixer, x: Tensor) -> Tensor:
        output, after = recurrent.run(mixer, x, tuple(part.index_select(0, plan.places) for part in pool.states[mixer]))
        for stored, new in zip(pool.states[mixer], after, strict=True):
            stored.index_copy_(0, plan.places, new.to(stored.dtype))
        return output

    positions = plan.positions if pool.shifts is None else plan.positions + pool.shifts[plan.places]
    hidden = attention.hidden_states(model, last[plan.places, None], positions[:, None], attend, recur)
    return head.logits(model, hidden[:, 0])


def prefill(model: PreTrainedModel, pool: Pool, spans: list[Span], window: CompactionConfig) -> None:
    """Run the spans, packed without padding, and fill in their outputs. One may follow another."""
    batches: list[list[tuple[Span, Span]]] = [[]]  # pieces, each with the span that it is of
    for span in spans:
        positions = pages.own_positions(pool, span.held)
        pool.positions[send(span.held.own, pool)] = send(np.where(positions < span.end, positions, NEVER), pool)
        for piece in _pieces(span, window):
            if batches[-1] and sum(len(p.tokens) for p, _ in batches[-1]) + len(piece.tokens) > PREFILL_TOKENS:
                batches.append([])
            batches[-1].append((piece, span))
    for batch in filter(None, batches):
        for (_, span), output in zip(batch, _run(model, pool, [piece for piece, _ in batch], window), strict=True):
            span.output = output
    for picture in filter(None, (span.held.picture for span in spans)):
        picture.features = None


def send(values: np.ndarray | list[int] | list[float], pool: Pool) -> Tensor:
    """To the device, without waiting for it."""
    tensor, device = torch.as_tensor(values), pool.positions.device
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _pieces(span: Span, window: CompactionConfig) -> list[Span]:
    """PREFILL_TOKENS bounds a mask. A sequence's first piece needs none, and may run on to the first eviction."""
    unmasked = span.window_start + window.window_size if window.window_size else span.end
    cuts = range(span.start + PREFILL_TOKENS if span.start else unmasked, span.end, PREFILL_TOKENS)
    return [span.part(start, end) for start, end in pairwise([span.start, *cuts, span.end])]


def _kept(pool: Pool, piece: Span, keys: Tensor, window: CompactionConfig) -> Tensor:
    """For keys at the positions [K], whether each is still there for each of the piece's tokens: [tokens, K]."""
    rule = window.window_size, window.stride
    stops = [compaction.evicted(piece.window_start, query, *rule).stop for query in range(piece.start, piece.end)]
    return (keys < piece.window_start) | (keys >= send(stops, pool)[:, None])


def _run(model: PreTrainedModel, pool: Pool, pieces: list[Span], window: CompactionConfig) -> Tensor:
    sizes = [len(piece.tokens) for piece in pieces]
    tokens = send([token for piece in pieces for token in piece.tokens], pool)
    positions = send(np.concatenate([piece.start + np.arange(len(piece.tokens)) for piece in pieces]), pool)
    slots = send([pages.slot_of(pool, p.held, p.start + i) for p in pieces for i in range(len(p.tokens))], pool)
    tables = [send(p.held.shared + p.held.own, pool) if p.start else None for p in pieces]
    biases: dict[tuple[int, Reach], Tensor] = {}

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:  # [1, heads, tokens, D]
        _write(pool, layer, slots, key[0].transpose(0, 1), value[0].transpose(0, 1))
        outputs = []
        for index, (q, k, v) in enumerate(zip(*(x.split(sizes, 2) for x in (query, key, value)), strict=True)):
            if (table := tables[index]) is not None:
                k, v = (x[table].flatten(0, 1).transpose(0, 1)[None] for x in pool.keys_values[layer.module])
                if (index, layer.reach) not in biases:
                    keys = pool.positions[table].flatten()
                    visible = attention.visible(layer, positions.split(sizes)[index], keys)
                    if window.window_size:
                        visible &= _kept(pool, pieces[index], keys, window)
                    biases[index, layer.reach] = attention.as_bias(visible, q.dtype)
            outputs.append(attention.attention(layer, q, k, v, biases.get((index, layer.reach))))
        return torch.cat(outputs, dim=2)

    def recur(mixer: Mixer, x: Tensor) -> Tensor:  # [1, tokens, hidden]
        outputs = []
        for piece, own in zip(pieces, x.split(sizes, 1), strict=True):
            held = piece.held
            before = held.states.get(mixer) or held.prompt_states[mixer] if piece.start else ()
            output, after = recurrent.run(mixer, own, tuple(part.clone() for part in before))
            pool.held_states += not held.states
            held.states[mixer] = tuple(part.clone() for part in after)  # a view would keep the whole span's alive
            outputs.append(output)
        return torch.cat(outputs, dim=1)

    rotary = (positions + send(np.repeat([piece.held.shift for piece in pieces], sizes), pool))[None]
    given = vision.given(model, tokens[None], rotary, [(p.held.picture, p.start, len(p.tokens)) for p in pieces])
    hidden = attention.hidden_states(model, tokens[None], rotary, attend, recur, given)
    return hidden[0, send(np.cumsum(sizes) - 1, pool)]


def _write(pool: Pool, layer: Layer, slots: Tensor, key: Tensor, value: Tensor) -> None:  # [tokens, Hkv, D]
    for stored, new in zip(pool.keys_values[layer.module], (key, value), strict=True):
        stored.flatten(0, 1).index_copy_(0, slots, new)
