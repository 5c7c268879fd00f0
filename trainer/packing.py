"""Plan a step's forward passes: which tokens run together, and which pass needs the keys and values of which.

A segment is a run of one sequence's tokens. A piece is the segments of one forward pass, packed without padding,
and holds at most `segment_len` tokens. Rows with equal prompts share the prompt's segment. A group that fits goes
into one piece whole. A larger one becomes a tree of pieces, each attending to its ancestors:

    prompt ─┬─ completions 1, 2 and 3
            └─ start of completion 4 ── rest of completion 4

The output at position p scores token p + 1. So the prompt's last position scores the first token of every
completion, and a row's last token never runs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from runfolder.compaction import NEVER
from runfolder.rollouts import Row

Ints = NDArray[np.int64]


@dataclass(eq=False)
class Segment:
    tokens: Ints  # [length]
    start: int  # the position of tokens[0] in its sequence
    scoring: Ints  # [n] the positions whose output scores a token
    slots: Ints  # [n] where those tokens stand among all the scored tokens of the rows, in order
    expires: Ints | None = None  # of its sequence from position 0, see compaction.py; a row's segments share the array
    prompt: "Segment | None" = None  # set if the prompt is in the same piece


@dataclass(eq=False)
class Piece:
    segments: list[Segment]
    children: list["Piece"] = field(default_factory=list)  # a piece with children has one segment


def plan(rows: Sequence[Row], segment_len: int, always_cut: bool = False) -> list[Piece]:
    """The root pieces that score every masked-in token of `rows` exactly once.

    `always_cut` gives every prompt pieces of its own, so that where a row is cut does not depend on the other rows.
    """
    groups: dict[tuple[bytes, bytes], list[tuple[Row, Ints]]] = {}
    for row, slots in _with_slots(rows):
        expires = _prompt_expiry(row)
        key = (row.prompt.tobytes(), b"" if expires is None else expires.tobytes())
        groups.setdefault(key, []).append((row, slots))

    whole, trees = [], []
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
        if not always_cut and _size([prompt, *completions]) <= segment_len:
            for completion in completions:
                completion.prompt = prompt
            whole.append([prompt, *completions])
        else:
            chain = _chain(prompt, segment_len)
            chain[-1].children = _pack([[c] for c in completions if len(c.tokens) <= segment_len], segment_len)
            chain[-1].children += [_chain(c, segment_len)[0] for c in completions if len(c.tokens) > segment_len]
            trees.append(chain[0])
    return _pack(whole, segment_len) + trees


def plan_plain(rows: Sequence[Row]) -> list[Piece]:
    """One whole row a piece, for models that only their own forward can drive."""
    return [Piece([Segment(row.input_ids, 0, row.scored - 1, slots)]) for row, slots in _with_slots(rows)]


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


def _with_slots(rows: Sequence[Row]) -> Iterator[tuple[Row, Ints]]:
    first = 0
    for row in rows:
        yield row, np.arange(first, first + len(row.scored))
        first += len(row.scored)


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


def _chain(segment: Segment, length: int) -> list[Piece]:
    """Cut a segment every `length` tokens, into pieces that are each the child of the one before."""
    chain: list[Piece] = []
    for offset in range(0, len(segment.tokens), length):
        start = segment.start + offset
        inside = slice(*np.searchsorted(segment.scoring, [start, start + length]))
        scoring, slots, tokens = segment.scoring[inside], segment.slots[inside], segment.tokens[offset:][:length]
        piece = Piece([replace(segment, tokens=tokens, start=start, scoring=scoring, slots=slots)])
        if chain:
            chain[-1].children.append(piece)
        chain.append(piece)
    return chain
