"""TRANSITION: use Request from flatgrpo.engine."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

NO_COUNTS = (
    "Training with infer.top_k or infer.top_p needs the number of tokens that each draw kept, which only our own "
    'engine reports. Set infer.engine to "hf", or remove both. eval.top_k and eval.top_p may stay.'
)


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)  # as sampled, the stop token included
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str = ""  # "stop" or "length"; empty until then
    text: str = ""  # all but end and padding tokens, as it follows the prompt
    evictions: list[dict[str, int]] = field(default_factory=list)  # those within its context too
    kept: list[int] = field(default_factory=list)  # how many tokens each was drawn from; empty without top-k and top-p


@dataclass(eq=False)
class Row:
    context: list[int]
    noise: NDArray[np.float32]  # in [0, 1), one for each token that it may draw
    group: Hashable = None  # rows with the same one have the same context, which is then held once
    completion: Completion = field(default_factory=Completion)
    images: tuple[bytes, ...] = ()  # the files of those in its context. A group's rows have the same ones.
    prompt_len: int | None = None  # in a later turn, the tokens before the first that was sampled; None is the context

    @property
    def window_start(self) -> int:
        """Compaction keeps the tokens before this position, and may evict any other."""
        return len(self.context) if self.prompt_len is None else self.prompt_len
