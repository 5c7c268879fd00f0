"""Plan a step's forward passes: which tokens run together, and which pass needs what another hands on.

A segment is a run of one sequence's tokens. A piece is the segments of one forward pass, packed without padding,
and holds at most `segment_len` tokens. Rows with equal prompts share the prompt's segment. A group that fits goes
into one piece whole. A larger one becomes a tree of pieces, each attending to its ancestors:

    prompt ─┬─ completions 1, 2 and 3
            └─ start of completion 4 ── rest of completion 4

The output at position p scores token p + 1. So the prompt's last position scores the first token of every
completion, and a row's last token never runs.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from flatgrpo.compaction import NEVER
from flatgrpo.errors import UserError
from flatgrpo.model import longrope
from flatgrpo.model.vision import Picture
from flatgrpo.rollouts import Row

Ints = NDArray[np.int64]


@dataclass(eq=False)
class Segment:
    tokens: Ints  # [length]
    start: int  # the position of tokens[0] in its sequence
    scoring: Ints  # [n] the positions whose output scores a token
    slots: Ints  # [n] where those tokens stand among all the scored tokens of the rows, in order
    expires: Ints | None = None  # of its sequence from position 0, see compaction.py; a row's segments share the array
    prompt: "Segment | None" = None  # set if the prompt is in the same piece
    picture: Picture | None = None  # its sequence's images
    shift: int = 0  # see longrope.py


@dataclass(eq=False)
class Piece:
    segments: list[Segment]
    children: list["Piece"] = field(default_factory=list)  # a piece with children has one segment
    plain: bool = False  # one whole row, for the model's own forward


@dataclass(frozen=True)
class Needs:
    """What a model asks of the plan."""

    recurrent: bool = False  # then no single token both takes a state and hands one on: see recurrent.run
    short_length: int | None = None  # see longrope.py
    plain_images: bool = False  # rows with images need the model's own forward


def plan(rows: Sequence[Row], segment_len: int, always_cut: bool = False, needs: Needs | None = None) -> list[Piece]:
    """The root pieces that score every masked-in token of `rows` exactly once.

    `always_cut` gives every prompt pieces of its own, so that where a row is cut does not depend on the other rows.
    """
    if isinstance(segment_len, str):
        raise UserError(f'segment_len is "{segment_len}". Give a number, such as that of trainer.room.settled.')
    needs, plain = needs or Needs(), []
    groups: dict[Hashable, list[tuple[Row, Ints]]] = {}
    for row, slots in _with_slots(rows, needs.short_length):
        if row.images and needs.plain_images:
            plain.append(_whole(row, slots, needs.short_length))
            continue
        expires = _prompt_expiry(row)
        key = (row.prompt.tobytes(), b"" if expires is None else expires.tobytes(), row.images)
        groups.setdefault(key, []).append((row, slots))

    whole, trees, segment_len = [], [], max(segment_len, 2) if needs.recurrent else segment_len
    for members in groups.values():
        tokens = members[0][0].prompt
        first_slots = np.array([slots[0] for _, slots in members])
        prompt = Segment(tokens, 0, np.full(len(members), len(tokens) - 1), first_slots, _prompt_expiry(members[0][0]))
        completions = [
            Segment(
                row.input_ids[len(tokens) : row.scored[-1]], len(tokens), row.scored[1:] - 1, slots[1:], row.expires
            )
            for row, slots in members
            if len(slots) > 1
        ]
        picture, shift = _picture(members[0][0]), longrope.shift(len(tokens), needs.short_length)
        for segment in [prompt, *completions]:
            segment.picture, segment.shift = picture, shift
        if not always_cut and _size([prompt, *completions]) <= segment_len:
            for completion in completions:
                completion.prompt = prompt
            whole.append([prompt, *completions])
        else:
            chain = _chain(prompt, segment_len, needs.recurrent and len(tokens) % segment_len == 1)
            chain[-1].children = _pack([[c] for c in completions if len(c.tokens) <= segment_len], segment_len)
            chain[-1].children += [_chain(c, segment_len)[0] for c in completions if len(c.tokens) > segment_len]
            trees.append(chain[0])
    return _pack(whole, segment_len) + trees + plain


def plan_plain(rows: Sequence[Row], short_length: int | None = None) -> list[Piece]:
    """One whole row a piece, for models that only their own forward can drive."""
    return [_whole(row, slots, short_length) for row, slots in _with_slots(rows, short_length)]


def _whole(row: Row, slots: Ints, short_length: int | None) -> Piece:
    tokens = row.input_ids[: row.scored[-1]] if short_length else row.input_ids
    return Piece([Segment(tokens, 0, row.scored - 1, slots, picture=_picture(row))], plain=True)


def _picture(row: Row) -> Picture | None:
    return Picture(row.input_ids.tolist(), row.images) if row.images else None


def walk(roots: Sequence[Piece]) -> Iterator[tuple[Piece, bool]]:
    """Depth first: (piece, True) on the way down, and (piece, False) once all its children are done."""
    stack = [(piece, True) for piece in reversed(roots)]
    while stack:
        piece, down = stack.pop()
        yield piece, down
        if down:
            stack += [(piece, False), *((child, True) for child in reversed(piece.children))]


def _prompt_expiry(row: Row) -> Ints | None:
    """The evictions that came before the first scored token. Rows share a prompt only if these are equal too."""
    length = len(row.prompt)
    if row.expires is None or row.expires[:length].min() >= length:
        return None
    return np.where(row.expires[:length] < length, row.expires[:length], NEVER)


def _with_slots(rows: Sequence[Row], short_length: int | None = None) -> Iterator[tuple[Row, Ints]]:
    """A row whose rotary frequencies change on the way comes twice, each time with the tokens that one set scores."""
    first = 0
    for row in rows:
        slots, first = np.arange(first, first + len(row.scored)), first + len(row.scored)
        if short_length and row.scored[0] <= short_length < row.scored[-1]:
            short = row.scored <= short_length
            yield from ((replace(row, scored=row.scored[part]), slots[part]) for part in (short, ~short))
        else:
            yield row, slots


def _size(segments: list[Segment]) -> int:
    return sum(len(segment.tokens) for segment in segments)


def _pack(bundles: list[list[Segment]], budget: int) -> list[Piece]:
    """First fit, largest first. A bundle stays in one piece."""
    pieces: list[Piece] = []
    room = np.full(len(bundles), budget)
    for bundle in sorted(bundles, key=_size, reverse=True):
        index = int(np.argmax(room >= _size(bundle)))
        if index == len(pieces):
            pieces.append(Piece([]))
        pieces[index].segments += bundle
        room[index] -= _size(bundle)
    return pieces


def _chain(segment: Segment, length: int, rest_first: bool = False) -> list[Piece]:
    """Cut a segment every `length` tokens, into pieces that are each the child of the one before."""
    chain: list[Piece] = []
    size = len(segment.tokens)
    for offset, end in pairwise([0, *range((rest_first and size % length) or length, size, length), size]):
        start, tokens = segment.start + offset, segment.tokens[offset:end]
        inside = slice(*np.searchsorted(segment.scoring, [start, segment.start + end]))
        scoring, slots = segment.scoring[inside], segment.slots[inside]
        piece = Piece([replace(segment, tokens=tokens, start=start, scoring=scoring, slots=slots)])
        if chain:
            chain[-1].children.append(piece)
        chain.append(piece)
    return chain
