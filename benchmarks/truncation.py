"""What top-k and top-p cost the sampler and the trainer, on a vocabulary of Qwen's size. No model runs.

python benchmarks/truncation.py [--device cuda]

A row's probabilities fall as a power of their rank. The power differs by row, so that top-p keeps one token in some
rows and thousands in others. Nearly flat logits, as of random weights, are the worst case.
"""

import argparse
import sys
import timeit
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from flatgrpo.engine import model_runner as passes
from flatgrpo.engine.rows import Rules
from flatgrpo.engine.sampling import NO_COMPACTION
from flatgrpo.model import lm_head as head

VOCAB = 151_936
CASES = {
    "neither": (0, 1.0),
    "top-k 50": (50, 1.0),
    "top-k 50, top-p 0.95": (50, 0.95),
    "top-p 0.95": (0, 0.95),
    "top-p 0.95, nearly flat logits": (0, 0.95),
}


def measure(logits, top_k, top_p):
    """The mean number kept, and each side's milliseconds a token."""
    rules = Rules(1.0, frozenset(), bool, len(logits), NO_COMPACTION, top_k, top_p)
    noise, ones = torch.rand(len(logits), device=logits.device), torch.ones(len(logits), device=logits.device)
    tokens, _, *kept = passes.draw_by_rules(logits, noise, rules)

    def sampler():
        return passes.draw_by_rules(logits, noise, rules)[1][0].item()

    def trainer():
        logprobs, _, *full = head.token_scores(x := logits.detach().requires_grad_(), tokens, ones, *counts)
        return torch.autograd.grad(sum(full, logprobs).sum(), x)[0][0, 0].item()

    counts = [x.long() for x in kept]
    times = [min(timeit.repeat(side, number=1, repeat=4)) * 1000 / len(logits) for side in (sampler, trainer)]
    return f"{kept[0].mean():,.0f}" if kept else "all", *(f"{x:.2g}" for x in times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = torch.device(parser.parse_args().device)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    rows, dtype = (128, torch.bfloat16) if device.type == "cuda" else (32, torch.float32)
    ranks = torch.stack([torch.randperm(VOCAB) + 1 for _ in range(rows)])
    peaked, flat = -torch.logspace(0.1, 0.8, rows)[:, None] * ranks.log(), torch.randn(rows, VOCAB)
    print("| setting | mean kept | sampler | trainer |\n|---|---|---|---|")
    for name, setting in CASES.items():
        print("|", " | ".join([name, *measure((flat if "flat" in name else peaked).to(device, dtype), *setting)]), "|")
