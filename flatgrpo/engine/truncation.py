"""Top-k and then top-p, as transformers' logits processors define them. Nothing here makes the host wait for a GPU.

Tokens stay in the vocabulary's order, so a random number picks the same one when rounding reorders close logits.

Axes: R rows, V vocabulary, K the largest logits that are looked at.
"""

import numpy as np
import torch
from torch import Tensor


def truncate(logits: Tensor, temperature: float, top_k: int, top_p: float) -> tuple[Tensor, Tensor]:
    """logits [R, V] -> the same with -inf for each token that is dropped, and how many are kept [R].

    Top-k keeps all that tie with the k-th. Top-p keeps as few of a tie as it needs, those with the highest ids.
    """
    top = logits.topk(min(top_k, logits.shape[1])).values if top_k else _descending(logits)  # [R, K]
    dropped = _outside_nucleus(logits, top, temperature, top_p) if top_p < 1 else logits < top[:, -1:]
    logits = logits.masked_fill(dropped, -torch.inf)  # a NaN stays, to be reported
    return logits, (logits > -torch.inf).count_nonzero(-1)


def _descending(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # numpy sorts with vector instructions, and carries no indices along
        return torch.from_numpy(np.sort(logits.float().numpy())).flip(-1)
    return logits.sort(descending=True).values


def _outside_nucleus(logits: Tensor, top: Tensor, temperature: float, top_p: float) -> Tensor:
    def from_up(floor: Tensor) -> Tensor:
        return (logits >= floor).count_nonzero(-1)[:, None]

    weights = (top.float() - top[:, :1]).div_(temperature).exp_()
    cumulative, lightest = weights.cumsum(-1), weights[:, -1:]
    goal = top_p * (cumulative[:, -1:] + (from_up(top[:, -1:]) - top.shape[1]) * lightest)  # with ties beyond the K
    last = torch.searchsorted(cumulative, goal).clamp_(max=top.shape[1] - 1)
    needed = last + 1 + ((goal - cumulative[:, -1:]) / lightest).ceil().clamp(min=0)
    floor = top.gather(1, last)
    tied = logits == floor
    return (logits < floor) | (tied & (tied.cumsum(-1, dtype=torch.int32) <= from_up(floor) - needed))
