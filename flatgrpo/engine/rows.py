"""What every engine works on: rows, each of which is one turn to sample, and the rules that they share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from flatgrpo.config import CompactionConfig
from flatgrpo.errors import UserError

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


@dataclass(frozen=True)
class Rules:
    temperature: float  # 0 is greedy
    end_tokens: frozenset[int]
    has_stop_string: Callable[[list[int]], bool]  # whether a completion's last token completes one
    places: int  # rows in flight
    window: CompactionConfig
    top_k: int = 0
    top_p: float = 1.0

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1)


# An engine calls this with the rows that have finished since its last call. It gets back some finished rows, each with
# its episode's next turn or None; every finished row comes back once. If the flag is true, the engine has nothing else
# to do, and the call waits until it has at least one to give.
Answers = Callable[[list[Row], bool], list[tuple[Row, Row | None]]]


def add_token(row: Row, token: int, logprob: float, is_end: bool, rules: Rules, kept: float = 0) -> bool:
    """Record a drawn token, and return whether the row is finished."""
    if not logprob > -np.inf:
        raise UserError(
            "The model's logits are not finite. If training diverged, move the newest checkpoint away, "
            "to go back to the one before, and lower train.lr."
        )
    completion = row.completion
    completion.ids.append(token)
    completion.logprobs.append(logprob)
    if kept:
        completion.kept.append(int(kept))
    if is_end or rules.has_stop_string(completion.ids):
        completion.finish_reason = "stop"
    elif len(completion.ids) == len(row.noise):
        completion.finish_reason = "length"
    return bool(completion.finish_reason)
