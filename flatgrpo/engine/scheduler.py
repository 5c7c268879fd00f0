"""Rows in flight over the paged cache: who gets a place and pages, and who gives them up when the cache is full.

A row goes from waiting to flying, and between its episode's turns it rests with its pages. Nothing here depends on the
clock, so the same rows, answers and cache size give the same passes.
"""

from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from flatgrpo import compaction
from flatgrpo.engine import decoding, kv_cache as pages, model_runner as passes, rows
from flatgrpo.engine.decoding import Decoder, Flight
from flatgrpo.engine.kv_cache import Held
from flatgrpo.engine.model_runner import Span
from flatgrpo.engine.rows import Answers, Row, Rules
from flatgrpo.errors import log
from flatgrpo.files import common_length
from flatgrpo.model import lm_head as head, longrope
from flatgrpo.model.vision import Picture

PAST_WINDOW = 512  # the tokens that a prefill may hold beyond the prompt and compaction's window


@dataclass
class State:
    decoder: Decoder
    rules: Rules
    waiting: deque[Row]
    unfinished: Counter[Hashable]  # rows of each group
    flying: dict[int, Flight] = field(default_factory=dict)  # by place, the oldest first
    resting: dict[Row, tuple[Held, list[int]]] = field(default_factory=dict)  # pages, and the tokens in them
    prompts: dict[Hashable, Span] = field(default_factory=dict)  # by group
    unread: deque[tuple[list[Flight], Callable[[], list[list[float]]]]] = field(default_factory=deque)  # passes
    finished: list[Row] = field(default_factory=list)  # still to be told
    unanswered: int = 0


def run(decoder: Decoder, first: list[Row], rules: Rules, answers: Answers) -> None:
    """Sample the rows, and the turns that follow them."""
    state, stalled = State(decoder, rules, deque(first), Counter(row.group for row in first)), False
    while state.waiting or state.flying or state.unanswered:
        if state.unanswered:
            _take_answers(state, answers, wait=stalled)
        launched = _admit(state) or _decode(state)
        stalled = not (launched or state.unread)
        # On a GPU the host stays a pass ahead, and learns late that a row has ended.
        while len(state.unread) > (decoder.lag if launched else 0):
            _read(state)


def _take_answers(state: State, answers: Answers, wait: bool) -> None:
    finished, state.finished = state.finished, []
    for row, following in reversed(answers(finished, wait)):
        state.unanswered -= 1
        kept = state.resting.pop(row, None)
        if following is not None:
            state.waiting.appendleft(following)  # before new episodes, since it holds pages
            state.resting |= {following: _still_true(state, row, following, *kept)} if kept else {}
        elif kept:
            pages.release(state.decoder.pool, kept[0])


def _still_true(state: State, row: Row, following: Row, held: Held, before: list[int]) -> tuple[Held, list[int]]:
    """Under compaction, what came after a turn's prompt serves only a next turn that goes on with the same window."""
    pool, gone = state.decoder.pool, pages.forgotten(state.decoder.pool, held)
    goes_on = following.window_start == row.window_start and following.context[:-1][: len(before)] == before
    misses = gone and gone.stop > _evicted(state, row.window_start, len(before)).stop  # freed for a pass ahead
    if not state.rules.window.window_size or (goes_on and not misses):
        return held, before
    return held, before[: pages.cut(pool, held, min(row.window_start, following.window_start))]


def _evicted(state: State, window_start: int, position: int) -> range:
    return compaction.evicted(window_start, position, state.rules.window.window_size, state.rules.window.stride)


def _admit(state: State) -> bool:
    """Give free places to waiting rows, prefill what the cache lacks of them, and draw their next tokens."""
    queued: list[Span] = []  # to be prefilled together
    admitted: dict[Flight, Span] = {}  # each draws from its span's output
    for place in [place for place in range(state.rules.places) if place not in state.flying]:
        if not (state.waiting and _make_room(state, state.waiting[0])):
            break
        row = state.waiting.popleft()
        span = _catch_up(state, _lacking(state, row, queued), queued)
        drawn = len(row.completion.ids)
        pages.extend(state.decoder.pool, span.held, span.end + (drawn + 1 < len(row.noise)))  # and for the next token
        flight = state.flying[place] = Flight(row, span.held, place, drawn)
        admitted[flight] = span if span.tokens else state.prompts[row.group]
        queued += [span] if span.tokens else []
    if admitted:
        _prefill(state, queued)
        _take_off(state, admitted)
    return bool(admitted)


def _lacking(state: State, row: Row, queued: list[Span]) -> Span:
    """The row's tokens that the cache lacks, with the pages of the others. Queues its group's prompt if that is new."""
    pool, tokens = state.decoder.pool, row.context + row.completion.ids  # some, if it had to give up its pages
    shift = longrope.shift(len(tokens), longrope.short_length(state.decoder.model))
    if not _shares(state, row):
        held, start = _resume(state, row, tokens, shift)
        return Span(held, start, tokens[start:], row.window_start)
    if row.group not in state.prompts:
        prompt = state.prompts[row.group] = Span(_fresh(row, shift), 0, row.context, row.window_start)
        pages.extend(pool, prompt.held, prompt.end)
        queued.append(prompt)
    start = len(row.context)
    return Span(pages.share(pool, state.prompts[row.group].held, start), start, tokens[start:], row.window_start)


def _catch_up(state: State, span: Span, queued: list[Span]) -> Span:
    """Prefill a span that runs far past the window in parts, each freeing pages for the next. Returns the last part."""
    window = state.rules.window.window_size
    while window and (end := max(span.start, span.window_start + window) + PAST_WINDOW) < span.end:
        pages.extend(state.decoder.pool, span.held, end)
        _prefill(state, [*queued, span.part(span.start, end)])  # its prompt may be among those
        queued.clear()
        span = span.part(end, span.end)
    return span


def _prefill(state: State, spans: list[Span]) -> None:
    state.decoder.counts["prefill_tokens"] += sum(len(span.tokens) for span in spans)
    passes.prefill(state.decoder.model, state.decoder.pool, spans, state.rules.window)
    for span in spans:
        pages.forget(state.decoder.pool, span.held, _evicted(state, span.window_start, span.end))


def _take_off(state: State, admitted: dict[Flight, Span]) -> None:
    """Seat the rows, and draw each one's next token from the output of its span."""
    pool, flights = state.decoder.pool, list(admitted)
    for flight in flights:
        pages.seat(pool, flight.held, flight.place)
    order = {span: index for index, span in enumerate(dict.fromkeys(admitted.values()))}  # a group's rows have one
    logits = head.logits(state.decoder.model, torch.stack([cast(Tensor, span.output) for span in order]))
    logits = logits[passes.send([order[span] for span in admitted.values()], pool)]
    _launched(state, flights, decoding.first_tokens(state.decoder, flights, logits, state.rules))


def _shares(state: State, row: Row) -> bool:
    """Whether the row starts from its group's prompt. It cannot once it has outgrown its rotary frequencies."""
    short = longrope.short_length(state.decoder.model) or 0
    return row.group is not None and not len(row.context) <= short < len(row.context) + len(row.completion.ids)


def _fresh(row: Row, shift: int) -> Held:
    return Held(picture=Picture(row.context, row.images) if row.images else None, shift=shift)


def _resume(state: State, row: Row, tokens: list[int], shift: int) -> tuple[Held, int]:
    """What an episode's earlier turn left for this one, and how many tokens of that still hold."""
    pool, (held, before) = state.decoder.pool, state.resting.pop(row, (Held(), []))
    common = common_length(before, tokens[:-1])
    # A state cannot be wound back, and images are encoded with all the tokens before them.
    least = len(before) if pool.states else held.picture and held.picture.length
    same = held.shift == shift and row.images == (held.picture.images if held.picture else ())
    if before and same and common >= (least or 0):
        return held, pages.cut(pool, held, common)
    pages.release(pool, held)
    return _fresh(row, shift), 0


def _make_room(state: State, row: Row) -> bool:
    """Whether the row can start now. A page is left for each row in flight, or the newcomer would soon be put out."""

    def fits() -> bool:
        return _pages_needed(state, row) + len(state.flying) <= state.decoder.pool.room

    if fits():
        return True
    if state.flying or (state.unanswered and row.group is not None):  # pages will come free, or an episode come back
        return False
    while not fits() and _relieve(state, row):
        pass
    return True


def _pages_needed(state: State, row: Row) -> int:
    """The most that the row takes beyond what it has, for its prefill and its next token, or to fill its window."""
    pool, window = state.decoder.pool, state.rules.window.window_size
    if _shares(state, row):
        held, before = Held(own_start=len(row.context)), row.context
        more = 0 if row.group in state.prompts else pages.missing(pool, Held(), len(row.context)) + pool.state_pages
    else:
        held, before = state.resting.get(row, (Held(), []))
        more = bool(held.shared)
    length = len(row.context) + len(row.completion.ids)
    end = length + 1 + min(window, len(row.noise))
    if window:  # freed pages make up for the rest. The window may start and end inside a page.
        most = row.window_start + window + min(PAST_WINDOW, length - len(before)) + 2 * pool.slots
        end = min(end, most + len(pages.forgotten(pool, held)))
    return pages.missing(pool, held, end) + more


def _relieve(state: State, sparing: Row | None = None) -> bool:
    """Free some pages that no row in flight reads: a resting row's, or a prompt's. False if there are none."""
    pool, needed = state.decoder.pool, [flight.row.group for flight in state.flying.values()]
    if (row := next((row for row in reversed(state.resting) if row is not sparing), None)) is not None:
        pages.release(pool, state.resting.pop(row)[0])
    elif idle := [group for group in state.prompts if group not in [*needed, sparing and sparing.group]]:
        pages.release(pool, state.prompts.pop(idle[-1]).held)
    else:
        return False
    return True


def _decode(state: State) -> bool:
    """Launch a pass over the rows in flight. If their next tokens do not fit, the youngest goes back to waiting."""
    pool, short = state.decoder.pool, longrope.short_length(state.decoder.model)
    while flights := [flight for flight in state.flying.values() if flight.drawn < len(flight.row.noise)]:
        if outgrown := [flight for flight in flights if flight.position == short and not flight.held.shift]:
            if state.unread:  # its last token is needed
                return False
            for flight in reversed(outgrown):  # all its tokens run again, with the long rotary frequencies
                _put_back(state, flight)
            return _admit(state) or _decode(state)
        for flight in flights if state.rules.window.window_size else ():
            flight.evicted = _evicted(state, flight.row.window_start, flight.position)
            pages.forget(pool, flight.held, flight.evicted)
        if sum(pages.missing(pool, flight.held, flight.position + 1) for flight in flights) <= max(0, pool.room):
            break
        if state.unread:  # some row may have ended
            return False
        if not _relieve(state):
            if len(flights) == 1:
                break
            _put_back(state, flights[-1])
    if not flights:
        return False
    for flight in flights:
        pages.extend(pool, flight.held, flight.position + 1)
    if len(pool.users) > pool.limit and not state.decoder.warned:
        state.decoder.warned = True
        log("warning: one row alone needs more than infer.cache_gb, and gets it. Raise that, or shorten the rows.")
    state.decoder.counts["decode_passes"] += 1
    state.decoder.counts["places"] += state.rules.places
    _launched(state, flights, decoding.next_tokens(state.decoder, flights, state.rules))
    return True


def _put_back(state: State, flight: Flight) -> None:
    pages.release(state.decoder.pool, state.flying.pop(flight.place).held)
    state.waiting.appendleft(flight.row)


def _launched(state: State, flights: list[Flight], result: Tensor) -> None:
    for flight in flights:
        flight.drawn += 1
    state.unread.append((flights, decoding.fetch(result)))


def _read(state: State) -> None:
    """Take in the oldest pass's tokens. This is the only place where the host waits for the device."""
    flights, fetched = state.unread.popleft()
    for flight, (token, logprob, is_end, *kept) in zip(flights, fetched(), strict=False):  # padding rows come last
        if (row := flight.row).completion.finish_reason:
            continue
        state.decoder.counts["places_used"] += flight.decoded
        flight.decoded = True  # its first token came from a prefill
        if rows.add_token(row, int(token), logprob, bool(is_end), state.rules, *kept):
            pool = state.decoder.pool
            pages.unseat(pool, flight.held, flight.place)
            seen = flight.position if pool.states else -1  # a pass ahead, the state has taken in the last token too
            state.resting[row] = state.flying.pop(flight.place).held, (row.context + row.completion.ids)[:seen]
            state.finished.append(row)
            state.unanswered += 1
            state.unfinished[row.group] -= 1
            if not state.unfinished[row.group] and row.group in state.prompts:
                pages.release(pool, state.prompts.pop(row.group).held)
