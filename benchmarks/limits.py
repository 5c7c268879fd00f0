"""How near decoding and training come to what this CPU can do, and how long compiling takes with an empty cache.

    python benchmarks/limits.py [--models llama distilgpt2]

A decoding pass is held against the longer of reading its weights once and running its matmuls bare, each matmul with
the fastest of four kernels. Training is held against one large matmul. It counts 6 operations for each weight and
token, and none for attention. All figures are medians, in float32.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ["TORCHINDUCTOR_CACHE_DIR"] = (CACHE := tempfile.TemporaryDirectory()).name
sys.path.insert(0, str(Path(__file__).parent.parent))
import numpy as np
import torch
import torch.nn.functional as F
from versus_trl import make_model

import data
import loss
from flatgrpo.config import Config
from flatgrpo.engine import Request, SamplingParams, draw_uniforms, make_engine
from flatgrpo.model import layers, loading
from flatgrpo.rollouts import Limits, Sample
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.gradients import Gradients
from flatgrpo.trainer.policy import Policy

KERNELS = [
    F.linear,
    lambda x, weight: torch.mm(weight, x.T),
    lambda x, weight: layers._onednn(x, weight, None),
    lambda x, weight: layers._onednn(weight, x, None),
]


def seconds(work, repeats=3):
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def matrices(model):
    """Each [out, in], by shape."""
    found = {}
    for module in model.modules():
        if type(module) in (torch.nn.Linear, layers.Conv1D):
            weight = module.weight.data.T if type(module) is layers.Conv1D else module.weight.data
            found.setdefault(weight.shape, []).append(weight)
    return found


def bare_matmuls(by_shape, rows):
    """They are timed all together, since the weights of one shape might stay in the CPU's cache."""
    calls = []
    for weights in by_shape:
        x = torch.randn(rows, weights[0].shape[1])
        timed = {kernel: seconds(lambda: [kernel(x, weight) for weight in weights], 1) for kernel in KERNELS}  # noqa: B023
        calls += [(min(timed, key=timed.get), x, weight) for weight in weights]
    return seconds(lambda: [kernel(x, weight) for kernel, x, weight in calls])


def decoding(config):
    model, tokenizer = loading.load_for_sampling(config.model), loading.load_tokenizer(config.model.name)
    eager, compiled = (
        make_engine(model, tokenizer, config.infer.model_copy(update={"compile": on}), config.compaction)
        for on in (False, True)
    )

    def passes(engine, rows):
        engine.end_tokens, times = set(), []
        for uniforms in draw_uniforms([0], rows, 20):
            engine.submit(Request(list(range(128)), SamplingParams(), uniforms))
        while engine.busy:
            start = time.perf_counter()
            engine.step()
            times.append(time.perf_counter() - start)
        return times[1:]

    print(f"compiling: {passes(compiled, 2)[0]:.0f} s, and {passes(compiled, 1)[0]:.0f} s more for a single row")
    by_shape = matrices(model).values()
    for rows in (1, 2, 4, 8):
        read = seconds(lambda: [weight.sum() for weights in by_shape for weight in weights])
        bare = bare_matmuls(by_shape, rows)
        slow, fast = (statistics.median(passes(engine, rows)) for engine in (eager, compiled))
        times = f"read {read * 1e3:.0f} ms, matmuls {bare * 1e3:.0f}, eager {slow * 1e3:.0f}, compiled {fast * 1e3:.0f}"
        print(f"{rows} rows: {times}: {fast / max(read, bare):.2f}x the limit", flush=True)


def training(config):
    """One group of 8 completions of 128 tokens, on a prompt of 128."""
    policy, random = (
        Policy(loading.load_model(config.model.name, torch.float32, World().device), torch.float32),
        np.random.default_rng(0),
    )
    Gradients(policy)
    samples = [
        Sample(np.append(np.arange(128), random.integers(40000, size=128)), 128, advantages=1.0) for _ in range(8)
    ]
    for sample in samples:
        sample.check(Limits(0, 0))
    batch = data.shard(samples, World(), config.loss, 128)
    head = policy.model.get_output_embeddings().weight.numel()
    body = sum(weight.numel() for weights in matrices(policy.model).values() for weight in weights) - head
    operations, square = 6 * (body * (128 + 8 * 127) + head * 8 * 128), torch.randn(3072, 3072)
    best = 2 * 3072**3 / seconds(lambda: square @ square)
    ours = operations / seconds(
        lambda: policy.forward_backward(batch, loss.grpo_loss, loss.penalties, config.loss, config.train)
    )
    print(f"training: {ours / 1e9:.0f} of {best / 1e9:.0f} GFLOP/s, {ours / best:.0%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=["llama", "distilgpt2"], default=["llama", "distilgpt2"])
    for name in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as folder:
            print(f"\n{name}")
            make_model(name, folder)
            config = Config(model={"name": folder, "dtype": "float32"})
            decoding(config)
            training(config)


if __name__ == "__main__":
    main()
