"""How near the CPU's limit are training and decoding, on versus_trl.py's balanced work?

    python benchmarks/limits.py

Training: the FLOP/s of a step's forward, backward and update, against one large matmul. It counts 6 FLOP for each
weight and token that is run, and no attention. Decoding: the time of a token for 8 rows, against its matmuls.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D
from versus_trl import WORK, make_model

sys.path.insert(0, str(Path(__file__).parent.parent))
import data
import kvcache
import models
import objective
import optimize
import sampling
from config import Config
from resume import Progress
from rollouts import Row
from segments import Policy
from versions import Version

CPU, (PROMPT, LENGTHS) = torch.device("cpu"), WORK["balanced"]


def best(work, repeats):
    work()
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def linear_layers(model):
    return [module for module in model.modules() if type(module) in (torch.nn.Linear, Conv1D)]


def training(config):
    policy = Policy(models.load_model(config.model.name, torch.float32, CPU), torch.float32)
    optimizer, random = optimize.make_optimizer(policy, config.train), np.random.default_rng(0)
    prompt = random.integers(40000, size=PROMPT)
    ids = [np.append(prompt, random.integers(40000, size=length)) for length in LENGTHS]
    rows = [Row(row, np.arange(PROMPT, len(row)), advantages=np.ones(1)) for row in ids]

    def step():
        objective.accumulate_gradient(policy, data.make_batch(rows, sum(LENGTHS), CPU), config)
        optimize.update(policy, optimizer, config.train, Progress(Version()))

    head = policy.model.get_output_embeddings().weight.numel()
    body = sum(layer.weight.numel() for layer in linear_layers(policy.model)) - head
    return 6 * (body * (PROMPT + sum(LENGTHS) - len(LENGTHS)) + head * sum(LENGTHS)) / best(step, 2)


@torch.inference_mode()
def decoding(config):
    model, rows = models.load_for_sampling(config.model), len(LENGTHS)
    cache, _ = kvcache.prefill(model, [torch.arange(PROMPT)], rows, 128)
    inputs = [(m, torch.randn(rows, m.nx if type(m) is Conv1D else m.in_features)) for m in linear_layers(model)]

    def token():
        sampling.draw(kvcache.decode(model, cache, torch.arange(rows)), torch.rand(rows), 1.0)[0].tolist()

    for _ in range(LENGTHS[0] // 2 - 10):  # to the middle of a completion
        token()
    return best(token, 20), best(lambda: [layer(x) for layer, x in inputs], 20)


if __name__ == "__main__":
    square = torch.randn(3072, 3072)
    peak = 2 * 3072**3 / best(lambda: square @ square, 5)
    print(f"a large matmul: {peak / 1e9:.0f} GFLOP/s")
    for name in ("distilgpt2", "llama"):
        with tempfile.TemporaryDirectory() as folder:
            make_model(name, folder)
            config = Config(model={"name": folder, "dtype": "float32"}, loss={"kl_coef": 0})
            rate, (token, matmuls) = training(config), decoding(config)
        print(f"{name}: trains at {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of that;", end=" ")
        print(f"a token takes {token * 1000:.0f} ms, of which {matmuls * 1000:.0f} ms are matmuls")
