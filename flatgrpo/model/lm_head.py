"""The output layer, a chunk of tokens at a time, so that a [tokens, vocabulary] matrix never exists whole.

Axes: N scored tokens, V vocabulary.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from flatgrpo.model import layers
from flatgrpo.model.attention import cap

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}  # logits alive at once, by device type
SORTED_LOGITS = {"cpu": 2**15, "cuda": 2**22}  # of those, the most that one top-k returns

ChunkLoss = Callable[[Tensor, slice], Tensor]  # logits [n, V], and which of the N tokens they are -> scalar


def _finish(model: PreTrainedModel, raw: Tensor) -> Tensor:
    """What architectures do after the output layer. probe.py checks it against the model's own forward."""
    config = model.config.get_text_config()
    if getattr(config, "logit_scale", None):  # Cohere
        raw = raw * config.logit_scale
    if getattr(config, "lm_head_multiplier", None):  # Falcon-H1
        raw = raw * config.lm_head_multiplier
    if getattr(config, "logits_scaling", None):  # Granite
        raw = raw / config.logits_scaling
    return cap(raw, getattr(config, "final_logit_softcapping", None))  # Gemma


def logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """[N, hidden] -> [N, V], with no gradient."""
    layer = model.get_output_embeddings()
    return _finish(model, layers.linear(hidden, layer.weight, layer.bias))


def chunked_loss(model: PreTrainedModel, hidden: Tensor, chunk_loss: ChunkLoss) -> Tensor:
    """The sum of `chunk_loss` over chunks of hidden [N, hidden], differentiable.

    Backpropagate it once, and unscaled: if the weight has a float32 `.grad`, its gradient is added there at once.
    """
    layer = model.get_output_embeddings()
    size = max(1, CHUNK_LOGITS[hidden.device.type] // layer.weight.shape[0])
    size = size // 32 * 32 or size  # matmul kernels like round sizes
    chunks = [slice(start, start + size) for start in range(0, len(hidden), size)]
    if not torch.is_grad_enabled():
        return sum((chunk_loss(logits(model, hidden[rows]), rows) for rows in chunks), hidden.new_zeros(()).float())
    weight, bias = layer.weight, layer.bias
    return _GradientInForward.apply(hidden, weight, bias, chunks, lambda x, rows: chunk_loss(_finish(model, x), rows))


def token_scores(
    logits: Tensor, targets: Tensor, temperature: Tensor, kept: Tensor | None = None
) -> tuple[Tensor, ...]:
    """logits [n, V], targets [n], temperature [n] -> log-probabilities [n] and entropies [n], all differentiable.

    With `kept` [n], a log-probability is normalised over that many of the likeliest tokens and its target, or over all
    where that is 0. The entropy stays that of the full distribution, whose log-probabilities come as a third result.
    """
    return _TokenScores.apply(logits, targets[:, None], temperature[:, None], kept)


def _support(scores: Tensor, targets: Tensor, kept: Tensor) -> Tensor:
    """[n, V] each row's `kept` highest scores, and its target. The target wins a tie, so that it adds no token then."""
    kept = kept.where(kept < scores.shape[1], 0)
    support = (kept == 0)[:, None].repeat(1, scores.shape[1])
    counts, order = kept.sort(descending=True)
    widths, first = [count for count in counts.tolist() if count], 0
    # Top-p keeps a few tokens at most positions and thousands at some. Only rows of like counts are sorted together.
    while first < len(widths):
        width = widths[first]
        rows = order[first : len(widths)][: max(1, SORTED_LOGITS[scores.device.type] // width)]
        first += len(rows)
        own, last, place = targets[rows], kept[rows, None] - 1, torch.arange(width, device=scores.device)
        others = scores[rows].scatter_(1, own, -torch.inf).topk(width)
        beats = others.values > scores[rows[:, None], own]
        support[rows[:, None], others.indices] = (place < last) | ((place == last) & beats)
    return support.scatter_(1, targets, True)


class _TokenScores(torch.autograd.Function):
    """log_softmax and gather, with a backward that reuses one [n, V] buffer where autograd would make three more."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: Tensor, kept: Tensor | None) -> Any:
        distribution = (logits.float() / temperature).log_softmax(-1)
        support = None if kept is None else _support(distribution, targets, kept)
        logprobs, probabilities = distribution.gather(1, targets)[:, 0], distribution.exp()
        entropy = -distribution.mul_(probabilities).nansum(-1)  # 0 * -inf counts as 0
        ctx.set_materialize_grads(False)  # a loss that leaves the entropy out then pays nothing for it
        if support is None or kept is None:
            ctx.save_for_backward(probabilities, targets, temperature)
            return logprobs, entropy
        mass = distribution.copy_(support).mul_(probabilities).sum(-1).where(kept > 0, 1)  # at least 1 / V
        ctx.save_for_backward(probabilities, targets, temperature, support, mass[:, None])
        return logprobs - mass.log(), entropy, logprobs

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        probabilities, targets, temperature, *truncated = ctx.saved_tensors
        d_logprobs, d_entropy, *d_full = d_outputs
        if d_entropy is not None:  # d entropy / d logits = (-p log p - p * entropy) / temperature
            slope = torch.special.entr(probabilities)
            slope.addcmul_(probabilities, -slope.sum(-1, keepdim=True)).mul_(d_entropy[:, None] / temperature)
        # d logprob / d logits = (one-hot - probabilities) / temperature
        scale, *full = ((0 if d is None else d[:, None]) / temperature for d in (d_logprobs, *d_full))
        factor = -scale
        if truncated:  # whose probabilities are the full ones over `mass` in the support, and 0 outside it
            support, mass = truncated
            factor, scale = torch.where(support, -full[0] - scale / mass, -full[0]), scale + full[0]
        d_logits = probabilities.mul_(factor).scatter_add_(1, targets, scale)
        return d_logits if d_entropy is None else d_logits.add_(slope), None, None, None


class _GradientInForward(torch.autograd.Function):
    """Differentiates each chunk while its logits exist, so that they are neither stored nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, chunks: list[slice], chunk_loss: ChunkLoss
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        d_hidden = torch.empty_like(hidden)
        d_weight = weight.grad if weight.is_leaf and weight.requires_grad and weight.dtype == torch.float32 else None
        added = d_weight is not None
        if ctx.needs_input_grad[1] and not added:  # LoRA needs none
            d_weight = torch.zeros_like(weight, dtype=torch.float32)
        d_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        for rows in chunks:
            raw = layers.linear(hidden[rows], weight, bias).requires_grad_()
            with torch.enable_grad():
                loss = chunk_loss(raw, rows)
            (d_raw,) = torch.autograd.grad(loss, raw)
            total += loss
            d_hidden[rows] = (weight.T @ d_raw.T).T  # on CPU, faster than d_raw @ weight
            if d_weight is not None and weight.dtype == torch.float32:
                d_weight.addmm_(d_raw.T, hidden[rows])
            elif d_weight is not None:
                d_weight += d_raw.T @ hidden[rows]
            if d_bias is not None:
                d_bias += d_raw.sum(0, dtype=torch.float32)
        ctx.gradients = d_hidden, None if added else d_weight, d_bias
        return total

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        torch._assert_async(d_outputs[0] == 1, "Scale the loss inside chunk_loss, not after chunked_loss.")
        gradients, ctx.gradients = ctx.gradients, None  # let go, so that autograd can add to them in place
        return *gradients, None, None
