"""gpu_check.py's checks of top-k and top-p. Each returns what it saw, or raises."""

from functools import partial
from unittest import SkipTest

import numpy as np
import torch
from gpu_paths import (
    BFLOAT16,
    FLOAT32,
    kl,
    load_ours,
    load_sampler,
    random_tokens,
    require,
    require_graphs,
    save_model,
    within,
)
from transformers import TopKLogitsWarper, TopPLogitsWarper

from flatgrpo.config import InferConfig
from flatgrpo.engine import model_runner as passes, sampling, truncation
from flatgrpo.model import lm_head as head, loading as models
from flatgrpo.rollouts import Row
from flatgrpo.runs.metrics import MISMATCH_LIMIT
from flatgrpo.trainer import batch as batches, forward_backward as segments


def check_kernels(bench, top_k, top_p):
    """On bfloat16 logits with many ties: what is kept against transformers, and the gradient against autograd."""
    if not bench.gpu:
        raise SkipTest("tests/test_truncation.py does this on a CPU")
    torch.manual_seed(0)
    spread, ones = torch.linspace(1, 8, 64, device=bench.device), torch.ones(64, device=bench.device)
    logits = (spread[:, None] * torch.randn(64, 151936, device=bench.device)).bfloat16()
    found, kept = truncation.truncate(logits, 1.0, top_k, top_p)
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 151936)(None, logits.double()))
    counts = expected.isfinite().sum(-1)
    off = ((kept - counts).abs() / counts).mean()  # a float32 sum may end a few tokens apart in a flat row
    seen = [within("the share of tokens miscounted", float(off), 1e-3)]
    tokens, logprobs = passes.draw(found, torch.rand_like(ones), 1.0)
    ours = head.token_scores(x := logits.float().requires_grad_(), tokens, ones, kept)[0]
    seen.append(within("log-probability gap", float((ours.detach() - logprobs).abs().max()), 1e-4))
    twin = x.masked_fill(found.isinf(), -torch.inf).log_softmax(-1).gather(1, tokens[:, None])
    # Sorted, since the two may keep other tokens of a tie.
    gradients = [torch.autograd.grad(y.sum(), x)[0].sort().values for y in (ours, twin)]
    return ", ".join([*seen, within("gradient gap", float((gradients[0] - gradients[1]).abs().max()), 1e-4)])


def check_ratio(bench, top_k, top_p, dtype):
    """The sampler's graphs, whose capture fails if the host waits, and then the trainer on the same weights."""
    name, prompts = save_model(bench), random_tokens(bench, (200, 9))
    model, _ = load_sampler(bench, name, "best", dtype)
    settings = InferConfig(group_size=4, batch_size=7, max_new_tokens=bench.size(64), compile=True, cache_gb=2.0)
    settings = settings.model_copy(update={"temperature": 0.5, "top_k": top_k, "top_p": top_p})
    drawn = sampling.sample(model, models.load_tokenizer(name), prompts, [(0,), (1,)], settings)
    require_graphs(model, True)
    rows = []
    for index, x in enumerate(drawn):
        ids = np.array(prompts[index // 4] + x.ids)
        scored = np.arange(len(ids) - len(x.ids), len(ids))
        rows.append(Row(ids, scored, np.array(x.logprobs), np.zeros(1), 0.5, kept=np.array(x.kept)))
    batch = batches.make_batch(rows, 1, bench.device)
    scores = segments.forward(segments.Policy(load_ours(name, FLOAT32, bench.device), dtype), batch, 2048)
    require(bool((scores.logprobs > scores.full_logprobs).all()), "some token was drawn from the whole vocabulary")
    mismatch = kl(batch.old_logprobs, scores.logprobs.cpu())
    return f"{within('mismatch_kl', mismatch, MISMATCH_LIMIT[dtype])}, {batch.kept.float().mean():.0f} kept"


CHECKS = {
    "top_k_kernels": partial(check_kernels, top_k=50, top_p=0.95),
    "top_p_kernels": partial(check_kernels, top_k=0, top_p=0.95),
    "top_k_graphs": partial(check_ratio, top_k=20, top_p=0.95, dtype=FLOAT32),
    "top_p_graphs": partial(check_ratio, top_k=0, top_p=0.9, dtype=BFLOAT16),
}
