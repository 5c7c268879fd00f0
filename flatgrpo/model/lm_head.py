"""The output layer, a chunk of tokens at a time, so that a [tokens, vocabulary] matrix never exists whole.

Axes: N scored tokens, V vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from flatgrpo import rollouts
from flatgrpo.devices import to_device
from flatgrpo.model import layers
from flatgrpo.model.attention import cap

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}  # logits alive at once, by device type
SORTED_LOGITS = {"cpu": 2**15, "cuda": 2**22}  # of those, the most that one top-k returns

ChunkLoss = Callable[[Tensor, slice], Tensor]  # logits [n, V], and which of the N tokens they are -> scalar


def _scale_and_cap(model: PreTrainedModel, raw: Tensor) -> Tensor:
    """What architectures do after the output layer. probe.py checks it against the model's own forward."""
    config = model.config.get_text_config()
    for name in ("logit_scale", "lm_head_multiplier"):  # Cohere, Falcon-H1
        if getattr(config, name, None):
            raw = raw * getattr(config, name)
    if getattr(config, "logits_scaling", None):  # Granite
        raw = raw / config.logits_scaling
    return cap(raw, getattr(config, "final_logit_softcapping", None))  # Gemma


def logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """[N, hidden] -> [N, V], with no gradient."""
    layer = model.get_output_embeddings()
    return _scale_and_cap(model, layers.linear(hidden, layer.weight, layer.bias))


def restrict(logits: Tensor, allowed_sets: Sequence[bytes]) -> Tensor:
    """Structured output, for the sampler and the trainer alike: logits [n, V] with -inf outside each row's set."""
    if not any(allowed_sets):
        return logits
    distinct: dict[bytes, int] = {}
    rows = [distinct.setdefault(allowed, len(distinct)) for allowed in allowed_sets]
    banned = ~np.stack([rollouts.unpack_allowed(allowed, logits.shape[1]) for allowed in distinct])
    return logits.masked_fill(to_device(banned, logits.device)[to_device(rows, logits.device)], -torch.inf)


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
    return _GradientInForward.apply(
        hidden, layer.weight, layer.bias, chunks, lambda raw, rows: chunk_loss(_scale_and_cap(model, raw), rows)
    )


def token_scores(
    logits: Tensor, targets: Tensor, temperature: Tensor, support_sizes: Tensor | None = None
) -> tuple[Tensor, ...]:
    """logits [n, V], targets [n], temperature [n] -> log-probabilities [n] and entropies [n], all differentiable.

    `support_sizes` [n] is for tokens sampled with top-k or top-p. A log-probability is then normalised over that many
    of the likeliest tokens and its target, or over all where the size is 0. The entropy stays that of the full
    distribution, whose log-probabilities come as a third result.
    """
    return _TokenScores.apply(logits, targets[:, None], temperature[:, None], support_sizes)


def _support(logprobs: Tensor, targets: Tensor, sizes: Tensor) -> Tensor:
    """[n, V] true for each row's `sizes` likeliest tokens and its target. The target wins a tie for the last place."""
    sizes = sizes.where(sizes < logprobs.shape[1], 0)
    support = (sizes == 0)[:, None].repeat(1, logprobs.shape[1])
    # Top-p keeps a few tokens at most positions and thousands at some. Only rows of like sizes are sorted together.
    descending, order = sizes.sort(descending=True)
    widths, first = [size for size in descending.tolist() if size], 0
    while first < len(widths):
        width = widths[first]
        rows = order[first : len(widths)][: max(1, SORTED_LOGITS[logprobs.device.type] // width)]
        first += len(rows)
        others = logprobs[rows].scatter_(1, targets[rows], -torch.inf).topk(width)
        beats_target = others.values > logprobs[rows[:, None], targets[rows]]
        rank = torch.arange(1, width + 1, device=logprobs.device)
        support[rows[:, None], others.indices] = rank < sizes[rows, None] + beats_target
    return support.scatter_(1, targets, True)


class _TokenScores(torch.autograd.Function):
    """log_softmax and gather, with a backward that reuses one [n, V] buffer where autograd would make three more."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: Tensor, sizes: Tensor | None) -> Any:
        distribution = (logits.float() / temperature).log_softmax(-1)
        support = None if sizes is None else _support(distribution, targets, sizes)
        logprobs, probabilities = distribution.gather(1, targets)[:, 0], distribution.exp()
        entropy = -distribution.mul_(probabilities).nansum(-1)  # 0 * -inf counts as 0
        ctx.set_materialize_grads(False)  # a loss that leaves the entropy out then pays nothing for it
        if support is None or sizes is None:
            ctx.save_for_backward(probabilities, targets, temperature)
            return logprobs, entropy
        mass = distribution.copy_(support).mul_(probabilities).sum(-1).where(sizes > 0, 1)  # at least 1 / V
        ctx.save_for_backward(probabilities, targets, temperature, support, mass[:, None])
        return logprobs - mass.log(), entropy, logprobs

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        probabilities, targets, temperature, *truncated = ctx.saved_tensors
        d_logprobs, d_entropy, *d_full_logprobs = d_outputs

        def over_temperature(gradient: Tensor | None) -> Tensor:  # [n] -> [n, 1]
            return (0 if gradient is None else gradient[:, None]) / temperature

        if d_entropy is not None:  # d entropy / d logits = (-p log p - p * entropy) / temperature
            from_entropy = torch.special.entr(probabilities)
            from_entropy.addcmul_(probabilities, -from_entropy.sum(-1, keepdim=True)).mul_(over_temperature(d_entropy))
        # d logprob / d logits = (one-hot - probabilities) / temperature
        at_target = over_temperature(d_logprobs)
        factor = -at_target
        if truncated:  # whose probabilities are the full ones over `mass` in the support, and 0 outside it
            support, mass = truncated
            full = over_temperature(*d_full_logprobs)
            factor = torch.where(support, factor / mass - full, -full)
            at_target += full
        d_logits = probabilities.mul_(factor).scatter_add_(1, targets, at_target)
        return d_logits if d_entropy is None else d_logits.add_(from_entropy), None, None, None


class _GradientInForward(torch.autograd.Function):
    """Differentiates each chunk while its logits exist, so that they are neither stored nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, chunks: list[slice], chunk_loss: ChunkLoss
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        d_hidden = torch.empty_like(hidden)
        d_weight = weight.grad if weight.is_leaf and weight.requires_grad and weight.dtype == torch.float32 else None
        in_place = d_weight is not None  # straight into `.grad`, with no second [V, hidden] matrix
        if ctx.needs_input_grad[1] and not in_place:  # LoRA needs none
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
        ctx.gradients = d_hidden, None if in_place else d_weight, d_bias
        return total

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        torch._assert_async(d_outputs[0] == 1, "Scale the loss inside chunk_loss, not after chunked_loss.")
        gradients, ctx.gradients = ctx.gradients, None  # let go, so that autograd can add to them in place
        return *gradients, None, None
