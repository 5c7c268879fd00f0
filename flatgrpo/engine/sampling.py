"""From logits to tokens: temperature, then top-k and top-p as transformers defines them, then the draw.

Nothing here makes the host wait for a GPU. Tokens stay in the vocabulary's order, so that a random number picks the
same one when rounding reorders close logits.

Axes: R rows, V vocabulary, K the largest logits that are looked at.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from flatgrpo.devices import to_device
from flatgrpo.engine.engine import SamplingParams


def sample_tokens(logits: Tensor, uniforms: Any, params: list[SamplingParams]) -> Tensor:
    """Sample from logits [R, V], each row with its own number in [0, 1) and its own settings.

    Returns [R, 3]: the token, its log-probability, and the support size (0 without top-k and top-p). They share one
    tensor so that the host needs one copy; float32 holds token ids exactly up to 16 million.
    """
    uniforms = to_device(uniforms, logits.device)
    distinct = set(params)
    if len(distinct) == 1:
        return _sample(logits, uniforms, params[0])
    result = uniforms.new_empty(len(logits), 3)
    for shared in distinct:
        rows = to_device([row for row, own in enumerate(params) if own == shared], logits.device)
        result[rows] = _sample(logits[rows], uniforms[rows], shared)
    return result


def _sample(logits: Tensor, uniforms: Tensor, params: SamplingParams) -> Tensor:
    truncated = params.temperature and (params.top_k or params.top_p < 1)
    support_sizes = torch.zeros_like(uniforms)
    if truncated:
        logits = truncate(logits, params)
        support_sizes += (logits > -torch.inf).count_nonzero(-1)
    logprobs = (logits.float() / (params.temperature or 1.0)).log_softmax(-1)
    if params.temperature:
        # Inverting the cumulative distribution takes one random number a row, where `multinomial` takes V.
        # 1 - uniform is in (0, 1], so the search cannot land on a token of probability 0. NaN lands past the end.
        cumulative = logprobs.exp().cumsum_(-1)
        tokens = torch.searchsorted(cumulative, (1 - uniforms[:, None]) * cumulative[:, -1:])
        tokens.clamp_(max=logits.shape[1] - 1)
    else:
        tokens = logprobs.argmax(-1, keepdim=True)
    if truncated:  # CUDA sums a single row in a varying order, so rounding can give a dropped token a sliver
        tokens = tokens.where(logprobs.gather(1, tokens) != -torch.inf, logprobs.argmax(-1, keepdim=True))
    return torch.cat([tokens, logprobs.gather(1, tokens), support_sizes[:, None]], dim=1)


def truncate(logits: Tensor, params: SamplingParams) -> Tensor:
    """logits [R, V] -> the same with -inf for each token that is dropped. A NaN stays, to be reported.

    Top-k keeps all that tie with the k-th. Top-p keeps as few of a tie as it needs, those with the highest ids.
    """
    if params.top_k:
        top = logits.topk(min(params.top_k, logits.shape[1])).values  # [R, K], descending
    elif logits.is_cpu:  # numpy sorts with vector instructions, and carries no indices along
        top = torch.from_numpy(np.sort(logits.float().numpy())).flip(-1)
    else:
        top = logits.sort(descending=True).values
    if params.top_p == 1:
        return logits.masked_fill(logits < top[:, -1:], -torch.inf)

    def count_from(floor: Tensor) -> Tensor:
        return (logits >= floor).count_nonzero(-1)[:, None]

    weights = (top.float() - top[:, :1]).div_(params.temperature).exp_()
    cumulative, lightest = weights.cumsum(-1), weights[:, -1:]
    ties_beyond_top = count_from(top[:, -1:]) - top.shape[1]
    goal = params.top_p * (cumulative[:, -1:] + ties_beyond_top * lightest)
    last = torch.searchsorted(cumulative, goal).clamp_(max=top.shape[1] - 1)
    needed = last + 1 + ((goal - cumulative[:, -1:]) / lightest).ceil().clamp(min=0)
    floor = top.gather(1, last)
    tied = logits == floor
    surplus_ties = tied & (tied.cumsum(-1, dtype=torch.int32) <= count_from(floor) - needed)
    return logits.masked_fill((logits < floor) | surplus_ties, -torch.inf)
