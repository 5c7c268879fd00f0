"""The prefix tree of a batch, and the micro-batches that run it.

Samples that begin alike share that work. A node is a run of tokens that all the samples through it have in common,
with the same evictions and images. A micro-batch is one forward pass of at most `segment_len` tokens, with no padding.
It holds whole subtrees where they fit, and runs each of their distinct tokens once. A node whose subtree does not fit
is cut into segments, each a micro-batch that the later ones attend to:

    system prompt ─┬─ prompts 1 and 2, with all their completions
                   └─ prompt 3 ─┬─ completions 1, 2 and 3
                                └─ start of completion 4 ── rest of completion 4

The output at position p scores token p + 1. So a prompt's last position scores the first token of every completion,
and a sample's last scored token never runs.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np

from flatgrpo.model import layers
from flatgrpo.model.vision import ImageInputs
from flatgrpo.rollouts import Sample

Ints = np.ndarray
SHORT = 32  # tokens


@dataclass(eq=False)
class Row:
    """A sample as the model runs it: its tokens up to the last one that scores another."""

    sample: Sample
    scored: Ints  # [n] the indices of the tokens to score
    slots: Ints  # [n] where those stand in the batch
    keys: Ints  # see `_keys`
    expiry: Ints | None = None  # see compaction.py
    shift: int = 0  # of its rotary positions; see layers.rope_shift
    images: ImageInputs | None = None


@dataclass(eq=False)
class Node:
    """Positions `start` to `end` of its rows. The first row has all those tokens, and the others may end sooner."""

    rows: list[Row]
    start: int
    end: int
    children: list["Node"] = field(default_factory=list)
    below: int = 0  # tokens of its descendants

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def size(self) -> int:
        """Tokens of its subtree."""
        return self.length + self.below

    @property
    def images(self) -> ImageInputs | None:
        """None for the text before the images, which rows with other images may share."""
        row = self.rows[0]
        return row.images if self.end > row.sample.images_start else None

    def is_worth_sharing(self, length: int) -> bool:
        """Whether `length` tokens that end with this node deserve their own call, or each child should repeat them.

        Completions often share their first tokens by chance, which saves less than the small calls would cost. A prompt
        is always worth it, except that a single token never is: see `RecurrentLayer.run`.
        """
        return length >= SHORT or (length > 1 and any(self.start < row.scored[0] <= self.end for row in self.rows))

    def sees(self, ancestor: "Node") -> bool:
        """False if all of the ancestor's tokens were evicted before this node."""
        expiry = self.rows[0].expiry
        return expiry is None or expiry[ancestor.start : ancestor.end].max() > self.start


class MicroBatch:
    """The subtrees of one forward pass, laid end to end in depth-first order. They all start at one position."""

    def __init__(self, roots: list[Node], plain: bool = False) -> None:
        self.roots = roots
        self.plain = plain  # one whole sample, for the model's own forward
        self.children: list[MicroBatch] = []  # those that attend to this one, which then has a single node
        self.nodes = [node for node, down in walk(roots) if down]
        *offsets, self.length = accumulate((node.length for node in self.nodes), initial=0)
        self.offsets = dict(zip(self.nodes, offsets, strict=True))  # of each node's first token

    def scored(self) -> tuple[Ints, Ints]:
        """For each token that it scores, the index of the output that does so, and the token's slot in the batch."""
        indices, slots = [], []
        for node, offset in self.offsets.items():
            for row in node.rows:
                own = slice(*row.scored.searchsorted([node.start, node.end], side="right"))
                indices.append(row.scored[own] + offset - node.start - 1)
                slots.append(row.slots[own])
        return np.concatenate(indices), np.concatenate(slots)


def walk(roots: Sequence) -> Iterator[tuple]:
    """Nodes or micro-batches, depth first: (one, True) on the way down, and (one, False) after its children."""
    stack = [(root, True) for root in reversed(roots)]
    while stack:
        node, down = stack.pop()
        yield node, down
        if down:
            stack += [(node, False), *((child, True) for child in reversed(node.children))]


def make_rows(samples: Sequence[Sample], scored: Sequence[Ints], short_length: int | None) -> list[Row]:
    """A sample whose rotary frequencies change after `short_length` gives two rows, one for each set."""
    rows, slot = [], 0
    marks: dict[Hashable, int] = {}
    images: dict[int, ImageInputs] = {}  # by the key of their first token
    for sample, indices in zip(samples, scored, strict=True):
        parts = np.split(indices, [indices.searchsorted(short_length, side="right")]) if short_length else [indices]
        for part in filter(len, parts):
            shift = layers.rope_shift(part[0], short_length)
            keys = _keys(sample, marks, shift)[: part[-1]]
            row = Row(sample, part, slot + np.arange(len(part)), keys, sample.expiry(), shift)
            if sample.image_files:
                row.images = images.setdefault(
                    keys[sample.images_start], ImageInputs(sample.input_ids, sample.image_files)
                )
            rows.append(row)
            slot += len(part)
    return rows


def _keys(sample: Sample, marks: dict[Hashable, int], shift: int = 0) -> Ints:
    """The sample's tokens, such that two samples can share the work for as long as their keys are equal.

    Where something else changes the outputs from a token on, its key is a negative number that `marks` keeps for that.
    """
    events: list[tuple] = [(e["at"], e["start"], e["count"]) for e in sample.evictions or ()]
    if sample.image_files:
        events.append((sample.images_start, sample.input_ids[: sample.images_end].tobytes(), *sample.image_files))
    if shift:
        events.append((0, shift))
    keys = sample.input_ids.astype(np.int32)
    for position, *event in events:
        keys[position] = marks.setdefault((keys[position], *event), -1 - len(marks))
    return keys


def _tree_order(keys: Sequence[Ints]) -> tuple[list[int], list[int]]:
    """Indices in depth-first order, and for each how many keys it shares with the one before it."""
    order = sorted(range(len(keys)), key=lambda i: keys[i].tobytes())
    shared = [0]
    for i, j in pairwise(order):
        length = min(len(keys[i]), len(keys[j]))
        shared.append(int(np.append(keys[i][:length] != keys[j][:length], True).argmax()))
    return order, shared


def partition(samples: list[Sample], ranks: int) -> list[list[Sample]]:
    """Give each rank a run of neighbouring subtrees, such that the busiest rank has the fewest tokens to run."""
    if ranks == 1:
        return [samples]
    marks: dict[Hashable, int] = {}
    order, shared = _tree_order([_keys(sample, marks) for sample in samples])
    lengths = [len(samples[i].input_ids) + 1 for i in order]  # even a duplicate costs something

    def fill(capacity: int) -> list[list[Sample]]:
        parts: list[list[Sample]] = []
        room = 0
        for index, length, common in zip(order, lengths, shared, strict=False):
            room -= length - common
            if room < 0:  # the next rank has to run the shared prefix too
                parts.append([])
                room = capacity - length
            parts[-1].append(samples[index])
        return parts

    capacities = range(sum(lengths) + 1)
    parts = fill(bisect_left(capacities, True, max(lengths, default=0), key=lambda x: len(fill(x)) <= ranks))
    return parts + [[]] * (ranks - len(parts))


def _build(rows: list[Row]) -> list[Node]:
    """The prefix trees of the rows. A row that is the beginning of another ends inside that one's nodes."""
    order, shared = _tree_order([row.keys for row in rows])
    top = Node([], 0, 0)
    path = [top]  # the nodes down to the latest row. Each gets its start when it leaves.
    for index, shared_with_next in zip(order, [*shared[1:], 0], strict=False):
        if path[-1] is top or path[-1].children:  # otherwise this row goes on where the one before it ended
            path.append(Node([], 0, 0))
        path[-1].rows.insert(0, rows[index])
        path[-1].end = len(rows[index].keys)
        while path[-1].end > shared_with_next:  # no later row passes through this node
            node = path.pop()
            if path[-1].end < shared_with_next:  # the next row forks off inside it
                path.append(Node([], 0, shared_with_next))
            parent = path[-1]
            node.start = parent.end
            parent.children.append(node)
            parent.rows += node.rows
            parent.below += node.size
    return top.children


def _split_after_prompts(rows: list[Row]) -> list[Node]:
    """Trees in which the nodes of a row do not depend on the other rows: its prompt, and the rest."""
    prompts = defaultdict(list)
    for row in rows:
        prompts[row.keys[: row.scored[0]].tobytes()].append(row)
    roots = []
    for group in prompts.values():
        end = int(group[0].scored[0])
        roots.append(Node(group, 0, end, [Node([row], end, len(row.keys)) for row in group if len(row.keys) > end]))
    return roots


def plan(rows: list[Row], segment_len: int, detached: bool = False, recurrent: bool = False) -> list[MicroBatch]:
    """The top micro-batches, which with their descendants score each scored token of `rows` exactly once.

    The cuts decide a `detached` gradient, so there they must not depend on which rows happen to be on one rank.
    In a `recurrent` model, no single token may both take a state and hand one on: see `RecurrentLayer.run`.
    """
    if recurrent:
        segment_len = max(segment_len, 3)
    top = MicroBatch([])
    waiting = [(top, _split_after_prompts(rows) if detached else _build(rows))]
    while waiting:
        parent, subtrees = waiting.pop()
        whole = []
        while subtrees:
            node = subtrees.pop()
            if node.size <= segment_len and not (detached and node.children):
                whole.append(node)
            elif node.children and not detached and not node.is_worth_sharing(node.length):
                for child in node.children:
                    child.start = node.start
                subtrees += node.children
            else:
                cuts = [*range(node.start, node.end, segment_len), node.end]
                if recurrent and node.children and len(cuts) > 2 and node.end - cuts[-2] == 1:
                    cuts[-2] -= 1
                last = parent
                for start, end in pairwise(cuts):
                    last.children.append(MicroBatch([Node(node.rows, start, end)]))
                    last = last.children[-1]
                waiting.append((last, node.children))
        parent.children += _pack(whole, segment_len)
    return top.children


def _pack(subtrees: list[Node], segment_len: int) -> list[MicroBatch]:
    """First fit, largest first."""
    bins = defaultdict(list)
    room = np.full(len(subtrees), segment_len)
    for node in sorted(subtrees, key=lambda node: -node.size):
        index = np.argmax(room >= node.size)
        bins[index].append(node)
        room[index] -= node.size
    return list(map(MicroBatch, bins.values()))
