"""One rank's rows of a step as tensors.

Axes: N the scored tokens of the rows, row after row; K the terms of the loss, the primary first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flatgrpo.rollouts import Row


@dataclass
class Batch:
    rows: list[Row]
    targets: Tensor  # [N] token ids
    temperature: Tensor  # [N]
    advantages: Tensor  # [N]
    old_logprobs: Tensor  # [N] the sampler's; NaN where the file has none
    no_lag: Tensor  # [N] whether the token is known to come from the current weights
    row_index: Tensor  # [N] into `rows`
    weights: Tensor  # [K, N] 0 outside a term's mask
    shares: Tensor  # [K, N] a token's factor in a term's average over the whole step; 0 outside the term's mask
    step_tokens: int  # the primary term's tokens on all ranks, those of skipped rows too
    ref_logprobs: Tensor | None = None  # [N] set by backward.score_frozen
    teacher_logprobs: Tensor | None = None  # [N] likewise
    start_logprobs: Tensor | None = None  # [N] the policy's before the first update, which sets them
    start_entropy: Tensor | None = None  # [N] likewise
    # With top-k or top-p, the sampler's and the policy's log-probabilities are normalised over the tokens kept.
    kept: Tensor | None = None  # [N] their number, or 0 for all; None if no row has any
    full_start_logprobs: Tensor | None = None  # [N] `start_logprobs` over all tokens; None without `kept`


def make_batch(rows: list[Row], step_tokens: int, device: torch.device, term_count: int = 1) -> Batch:
    def per_token(values: Sequence[Any], dtype: type = np.float32, lead: tuple[int, ...] = ()) -> Tensor:
        arrays = [np.broadcast_to(value, (*lead, len(row.scored))) for row, value in zip(rows, values, strict=True)]
        return torch.from_numpy(np.concatenate([np.empty((*lead, 0), dtype), *arrays], -1, dtype=dtype)).to(device)

    kept = per_token([0 if row.kept is None else row.kept for row in rows], np.int64)
    return Batch(
        rows,
        targets=per_token([row.input_ids[row.scored] for row in rows], np.int64),
        temperature=per_token([row.temperature for row in rows]),
        advantages=per_token([row.advantages for row in rows]),
        old_logprobs=per_token([np.nan if row.logprobs is None else row.logprobs for row in rows]),
        no_lag=per_token([row.lag == 0 for row in rows], bool),
        row_index=per_token(range(len(rows)), np.int64),
        weights=per_token([row.advantages if row.weights is None else row.weights for row in rows], lead=(term_count,)),
        shares=per_token([1 / step_tokens if row.shares is None else row.shares for row in rows], lead=(term_count,)),
        step_tokens=step_tokens,
        kept=kept if any(row.kept is not None for row in rows) else None,
    )
