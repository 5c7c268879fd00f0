"""Twins of the kernels that only CUDA has, and a count of which SDPA kernel it would take."""

from itertools import pairwise

import torch
import torch.nn.attention.flex_attention as flex
import torch.nn.attention.varlen as varlen
import torch.nn.functional as F

from fakecuda.backend import seen
from fakecuda.runtime import card

sdpa, real_compile = F.scaled_dot_product_attention, torch.compile


def counted_sdpa(q, k, v, attn_mask=None, *arguments, **options):
    """By the rules of ATen/native/transformers/cuda/sdp_utils.cpp."""
    if q.is_cuda:
        ampere = card().major >= 8
        flash = ampere and q.dtype != torch.float32 and attn_mask is None and q.shape[-1] == v.shape[-1] <= 256
        efficient = q.shape[1] == k.shape[1] and (ampere or q.dtype != torch.bfloat16)
        seen["sdpa " + ("flash" if flash else "efficient" if efficient else "math")] += 1
    return sdpa(q, k, v, attn_mask, *arguments, **options)


def varlen_attn(q, k, v, q_bounds, k_bounds, most_q, most_k, *, scale=None, window_size=(-1, -1), enable_gqa=False):
    assert card().major >= 8 and q.dtype != torch.float32, "FlashAttention needs Ampere, and a type of 16 bits"
    assert q_bounds.is_cuda and q_bounds.dtype == k_bounds.dtype == torch.int32
    assert q.shape[-1] % 8 == 0 and q.stride(-1) == 1
    seen["varlen"] += 1
    spans, outputs = (pairwise(x.to("cpu", non_blocking=True).tolist()) for x in (q_bounds, k_bounds)), []
    for (q_start, q_end), (k_start, k_end) in zip(*spans, strict=True):
        queries, keys = q_end - q_start, k_end - k_start
        assert queries <= most_q and keys <= most_k
        gap = torch.arange(keys - queries, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)
        mask = (gap >= 0) & (gap <= window_size[0]) if window_size[0] >= 0 else gap >= 0
        inputs = (x.transpose(0, 1) for x in (q[q_start:q_end], k[k_start:k_end], v[k_start:k_end]))
        outputs.append(sdpa(*inputs, mask, scale=scale, enable_gqa=enable_gqa).transpose(0, 1))
    return torch.cat(outputs)


def paged_flex(q, k, v, score_mod, block_mask, scale, return_aux=None):
    """It reads only the listed blocks, as the compiled kernel does, and no more than 8 of them."""
    seen["flex"] += 1
    size, table = block_mask.BLOCK_SIZE[1], block_mask.kv_indices[:, 0, 0, :8].long()
    slots = (table[:, :, None] * size + torch.arange(size, device=q.device)).flatten(1)
    listed = torch.arange(slots.shape[1], device=q.device) < block_mask.kv_num_blocks[:, 0] * size
    mask = listed & block_mask.mask_mod(torch.arange(len(q), device=q.device)[:, None], None, None, slots)
    scores = q.float() @ k[0][:, slots].transpose(0, 1).float().mT * scale
    scores = (score_mod(scores) if score_mod else scores).masked_fill(~mask[:, None, None], -torch.inf)
    output = (scores.softmax(-1) @ v[0][:, slots].transpose(0, 1).float()).to(q.dtype)
    return (output, flex.AuxOutput(lse=scores.logsumexp(-1))) if return_aux else output


def compile_without_triton(function=None, **options):
    """Compiled layers run as they are."""
    if function is flex.flex_attention:
        return paged_flex
    return function if function and torch.cuda.is_available() else real_compile(function, **options)


def install():
    F.scaled_dot_product_attention, varlen.varlen_attn = counted_sdpa, varlen_attn
    torch.compile = compile_without_triton
