"""Where each segment of a piece starts from in a recurrent layer: its parent's state, its prompt's, or none.

Segments that start from states of the same kind run side by side as a batch. One whose last state nobody needs is
padded on the right, which no earlier token can see.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from flatgrpo.model import recurrent
from flatgrpo.model.recurrent import Mixer, Recur, State
from flatgrpo.trainer.attention import Handed, Past
from flatgrpo.trainer.prefix_tree import Piece, Segment

MOST_PADDING = 0.25  # of a batch's tokens


def carrier(piece: Piece, past: list[Past], own: Handed) -> Recur:
    """The piece's `recur`. If the piece has children, that puts its last state into `own`."""
    hands_on = {segment.prompt for segment in piece.segments} | {piece.segments[0] if piece.children else None}
    batches = _batches(piece.segments, hands_on)

    def recur(mixer: Mixer, x: Tensor) -> Tensor:  # [1, T, hidden]
        inputs = dict(zip(piece.segments, x[0].split([len(s.tokens) for s in piece.segments]), strict=True))
        outputs: dict[Segment, Tensor] = {}
        ends: dict[Segment | None, State] = {None: past[-1].keys_values[mixer] if past else ()}
        for batch in batches:
            length = len(batch[0].tokens) if batch[0] in hands_on else max(2, len(batch[0].tokens))  # see recurrent.run
            padded = torch.stack([F.pad(inputs[s], (0, 0, 0, length - len(s.tokens))) for s in batch])
            before = tuple(map(torch.cat, zip(*(ends[s.prompt] for s in batch), strict=True)))
            output, after = recurrent.run(mixer, padded, before)
            outputs |= {s: y[: len(s.tokens)] for s, y in zip(batch, output.unbind(), strict=True)}
            if batch[0] in hands_on:
                ends |= dict(zip(batch, zip(*(part.split(1) for part in after), strict=True), strict=True))
        if piece.children:
            own[mixer] = ends[piece.segments[0]]
        return torch.cat([outputs[segment] for segment in piece.segments])[None]

    return recur


def _batches(segments: list[Segment], hands_on: set[Segment | None]) -> list[list[Segment]]:
    """Prompts come before their completions, and in a batch the longest is first."""

    def kind(segment: Segment) -> tuple[bool, bool]:
        return segment.prompt is not None, segment in hands_on

    batches: list[list[Segment]] = []
    for segment in sorted(segments, key=lambda s: (kind(s), -len(s.tokens))):
        lengths = [len(s.tokens) for s in [*(batches[-1] if batches else []), segment]]
        allowed = 0 if segment in hands_on else MOST_PADDING
        if (
            batches
            and kind(batches[-1][0]) == kind(segment)
            and sum(lengths) >= (1 - allowed) * lengths[0] * len(lengths)
        ):
            batches[-1].append(segment)
        else:
            batches.append([segment])
    return batches
