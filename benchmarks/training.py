"""Peak memory and time of one forward and backward against sequence length.

    python benchmarks/long_sequences.py [--lengths 1024 8192] [--repeats 3]
    python benchmarks/long_sequences.py --hybrid --lengths 8192 --methods plain exact [--segment-len 2048]

With no flags it also draws docs/long-sequences.png.
Each measurement has its own process, under a memory cap. Memory is peak resident size above what the process holds
after a short warm-up step: libraries, weights, gradients and optimizer state. Linux and CPU only.
"""

import argparse
import ctypes
import multiprocessing
import re
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))
from flatgrpo import compaction
from flatgrpo.config import TrainConfig
from flatgrpo.model import lm_head as head, probe
from flatgrpo.rollouts import Row
from flatgrpo.runs.resume import Progress
from flatgrpo.runs.versions import Version
from flatgrpo.trainer import forward_backward as segments, optimize
from flatgrpo.trainer.batch import make_batch

LENGTHS = [1024, 2048, 4096, 8192, 16384, 32768]
METHODS = ["plain", "checkpointing", "exact", "detached", "exact + compaction", "detached + compaction"]
PROMPT, SEGMENT, WINDOW, STRIDE = 64, 512, 1024, 256
CAP_BYTES = 12 * 2**30
# SmolLM2-135M's proportions at a third of its width.
SHAPE = dict(hidden_size=192, intermediate_size=512, num_attention_heads=3, num_key_value_heads=1, num_hidden_layers=6)
# Qwen3.5-0.8B's at a quarter of its width: three gated-delta layers to one of attention.
HYBRID = dict(hidden_size=256, intermediate_size=896, num_attention_heads=2, num_key_value_heads=1, head_dim=256)
HYBRID |= dict(linear_num_key_heads=4, linear_num_value_heads=4, num_hidden_layers=8)
VOCAB = 8192


def step(policy, method, length, segment_len):
    ids = np.random.default_rng(0).integers(VOCAB, size=length)
    row = Row(ids, np.arange(PROMPT, length), advantages=np.ones(1))
    if "compaction" in method:
        row.expires = compaction.expiry(compaction.schedule(PROMPT, length - PROMPT, WINDOW, STRIDE), length)
    batch = make_batch([row], length - PROMPT, torch.device("cpu"))
    if method not in ("plain", "checkpointing"):
        segments.forward_backward(policy, batch, segment_len, lambda x, *_: -x.sum() / length, "detached" in method)
        return

    def chunk_loss(logits, rows):
        return -head.token_scores(logits, batch.targets[rows], batch.temperature[rows])[0].sum() / length

    hidden = policy.model.base_model(torch.from_numpy(ids)[None], use_cache=False)[0][0]
    head.chunked_loss(policy.model, hidden[PROMPT - 1 : -1], chunk_loss).backward()


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(method, length, flags):
    resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
    torch.manual_seed(0)
    kind, shape = ("qwen3_5_text", HYBRID) if flags.hybrid else ("llama", SHAPE)
    config = AutoConfig.for_model(kind, vocab_size=VOCAB, max_position_embeddings=length, **shape)
    model = AutoModelForCausalLM.from_config(config).eval()
    if method == "checkpointing":
        model.train().activation_checkpointing_enable()
    elif method != "plain":
        probe.choose_path(model, kind)
    policy = segments.Policy(model, torch.float32)
    optimizer = optimize.make_optimizer(policy, TrainConfig())
    step(policy, method, 2 * PROMPT, flags.segment_len)
    optimize.update(policy, optimizer, TrainConfig(), Progress(Version()))

    ctypes.CDLL(None).malloc_trim(0)  # or the warm-up's freed memory would hide part of the step's
    Path("/proc/self/clear_refs").write_text("5")  # restart the peak
    before, start = megabytes("VmRSS"), time.perf_counter()
    step(policy, method, length, flags.segment_len)
    return megabytes("VmHWM") - before, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--repeats", type=int, default=1, help="report the median")
    parser.add_argument("--segment-len", type=int, default=SEGMENT)
    parser.add_argument("--hybrid", action="store_true", help="a model with recurrent layers")
    flags = parser.parse_args()
    results = {method: [] for method in flags.methods}
    for length in flags.lengths:
        for method in flags.methods:
            runs = []
            for _ in range(flags.repeats):
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                    runs.append(process.submit(measure, method, length, flags).result())
            results[method].append([statistics.median(column) for column in zip(*runs, strict=True)])
            print(
                f"{length:6} {method:22}",
                *(f"{memory:6.0f} MB {seconds:6.1f} s" for memory, seconds in runs),
                flush=True,
            )
    if sys.argv[1:]:
        return

    figure, both = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    for column, (axes, title) in enumerate(zip(both, ("Peak memory of the step (MB)", "Time (s)"), strict=True)):
        for method, rows in results.items():
            axes.loglog(LENGTHS, [row[column] for row in rows], marker="o", markersize=3, label=method)
        axes.set(title=title, xlabel="tokens")
        axes.set_xticks(LENGTHS, [f"{length // 1024}k" for length in LENGTHS])
        axes.set_xticks([], minor=True)
        axes.spines[["top", "right"]].set_visible(False)
    both[1].legend(frameon=False, fontsize=8)
    figure.savefig(ROOT / "docs" / "long-sequences.png", dpi=110)


if __name__ == "__main__":
    main()
