"""Peak memory and time of one forward and backward pass, against the length of the rows.

    python benchmarks/training.py [--lengths 1024 8192] [--repeats 3]
    python benchmarks/training.py --hybrid --lengths 8192 --methods plain exact [--segment-len 2048]
    python benchmarks/training.py --rows 8 --prompt 512 --lengths 576 --methods plain exact    # a shared prefix

Each measurement has its own process, under a memory cap. Memory is the peak above what the process holds after a
short warm-up step: libraries, weights, gradients and optimizer state. It is resident size on a CPU, which needs Linux,
and allocated memory on a GPU.
"""

import argparse
import ctypes
import multiprocessing
import re
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))
from flatgrpo import compaction
from flatgrpo.model import lm_head, probe
from flatgrpo.rollouts import Sample
from flatgrpo.trainer.batch import Batch
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.gradients import Gradients
from flatgrpo.trainer.policy import Policy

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


def step(policy, method, prompt_len, length, flags):
    """`flags.rows` rows of `length` tokens, which have the same prompt."""
    random, samples = np.random.default_rng(0), []
    prompt = random.integers(VOCAB, size=prompt_len)
    evictions = compaction.schedule(prompt_len, length - prompt_len, WINDOW, STRIDE) if "compaction" in method else None
    for _ in range(flags.rows):
        ids = np.append(prompt, random.integers(VOCAB, size=length - prompt_len))
        samples.append(Sample(ids, prompt_len, temperature=1.0, advantages=1.0, evictions=evictions))
    if method in ("plain", "checkpointing"):
        for sample in samples:
            plain_backward(policy.model, sample)
    else:
        batch = Batch(samples, World(device=policy.model.device))
        policy.backward(batch, flags.segment_len, lambda x, _: -x.logprobs.sum() / length, "detached" in method)


def plain_backward(model, sample):
    """HF's own forward on a whole row. Like ours, it never holds all the logits."""
    ids = torch.as_tensor(sample.input_ids, device=model.device)
    targets = ids[sample.prompt_len :]

    def chunk_loss(logits, rows):
        return -lm_head.token_scores(logits, targets[rows], torch.ones_like(logits[:, 0]))[0].sum() / len(ids)

    hidden = model.base_model(ids[None], use_cache=False)[0][0]
    lm_head.chunked_loss(model, hidden[sample.prompt_len - 1 : -1], chunk_loss).backward()


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(method, length, flags):
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
    torch.manual_seed(0)
    kind, shape = ("qwen3_5_text", HYBRID) if flags.hybrid else ("llama", SHAPE)
    config = AutoConfig.for_model(kind, vocab_size=VOCAB, max_position_embeddings=length, **shape)
    model = AutoModelForCausalLM.from_config(config).eval().to("cuda" if on_gpu else "cpu")
    if method == "checkpointing":
        model.train().activation_checkpointing_enable()
    elif method != "plain":
        probe.choose_path(model, kind)
    policy = Policy(model, torch.float32)
    Gradients(policy)
    step(policy, method, PROMPT, 2 * PROMPT, flags)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-6, fused=True)
    optimizer.step()

    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    ctypes.CDLL(None).malloc_trim(0)  # or the warm-up's freed memory would hide part of the step's
    Path("/proc/self/clear_refs").write_text("5")  # restart the peak
    before, start = torch.cuda.memory_allocated() / 2**20 if on_gpu else megabytes("VmRSS"), time.perf_counter()
    step(policy, method, flags.prompt, length, flags)
    if on_gpu:
        torch.cuda.synchronize()
    peak = torch.cuda.max_memory_allocated() / 2**20 if on_gpu else megabytes("VmHWM")
    return peak - before, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--prompt", type=int, default=PROMPT, help="tokens that the rows share")
    parser.add_argument("--segment-len", type=int, default=SEGMENT)
    parser.add_argument("--hybrid", action="store_true", help="a model with recurrent layers")
    flags = parser.parse_args()
    for length in flags.lengths:
        for method in flags.methods:
            runs = []
            for _ in range(flags.repeats):
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                    runs.append(process.submit(measure, method, length, flags).result())
            print(
                f"{length:6} {method:22}",
                *(f"{memory:6.0f} MB {seconds:6.1f} s" for memory, seconds in runs),
                flush=True,
            )


if __name__ == "__main__":
    main()
