"""How near the CPU's limit are training and decoding, on versus_trl.py's balanced work?

    python benchmarks/limits.py

Training: the FLOP/s of a step's forward, backward and update, against one large matmul. It counts 6 FLOP for each
weight and token that is run, and no attention. Decoding: the time of a pass of 1, 8 and 32 rows, against its
matmuls alone, and against reading their weights once.
"""

import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D
from versus_trl import WORK, make_model

ROOT = Path(__file__).parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
from flatgrpo import rollouts
from flatgrpo.config import Config
from flatgrpo.engine import decoding, kv_cache as pages
from flatgrpo.engine.kv_cache import Held
from flatgrpo.engine.rows import Row, Rules
from flatgrpo.model import loading as models
from flatgrpo.runs.resume import Progress
from flatgrpo.runs.versions import Version
from flatgrpo.trainer import optimize
from flatgrpo.trainer.batch import make_batch
from flatgrpo.trainer.forward_backward import Policy

import stepping

CPU, (PROMPT, LENGTHS) = torch.device("cpu"), WORK["balanced"]


def medians(works, repeats):
    """Seconds for each. They take turns, so that a change in the machine's speed reaches all of them."""
    seconds = [[timeit.timeit(work, number=1) for work in works] for _ in range(repeats + 2)]
    return np.median(seconds[2:], axis=0)


def linear_layers(model):
    return [module for module in model.modules() if type(module) in (torch.nn.Linear, Conv1D)]


def training(config):
    policy = Policy(models.load_model(config.model.name, torch.float32, CPU), torch.float32)
    optimizer, random = optimize.make_optimizer(policy, config.train), np.random.default_rng(0)
    prompt = random.integers(40000, size=PROMPT)
    ids = [np.append(prompt, random.integers(40000, size=length)) for length in LENGTHS]
    rows = [rollouts.Row(row, np.arange(PROMPT, len(row)), advantages=np.ones(1)) for row in ids]

    def step():
        stepping.add_gradient(policy, make_batch(rows, sum(LENGTHS), CPU), config)
        optimize.update(policy, optimizer, config.train, Progress(Version()))

    head = policy.model.get_output_embeddings().weight.numel()
    body = sum(layer.weight.numel() for layer in linear_layers(policy.model)) - head
    square = torch.randn(3072, 3072)
    flop = [6 * (body * (PROMPT + sum(LENGTHS) - len(LENGTHS)) + head * sum(LENGTHS)), 4 * 2 * 3072**3]
    return flop / medians([step, lambda: [square @ square for _ in range(4)]], 3) / 1e9


@torch.inference_mode()
def passes(config, rows):
    """Milliseconds for a pass in the middle of a completion, in groups of up to 8, and for the bare operations."""
    model = models.load_for_sampling(config.model)
    rules, decoder = Rules(1.0, frozenset(), lambda _: False, rows, config.compaction), decoding.decoder_of(model)
    decoding.prepare(decoder, rules, 0, fast=False)
    flights, prompts = [], [Held() for _ in range(0, rows, 8)]
    for prompt in prompts:
        pages.extend(decoder.pool, prompt, PROMPT)
    for place in range(rows):
        row, held = (
            Row([0] * PROMPT, np.zeros(LENGTHS[0], np.float32)),
            pages.share(decoder.pool, prompts[place // 8], PROMPT),
        )
        pages.extend(decoder.pool, held, PROMPT + LENGTHS[0] // 2)
        flights.append(decoding.Flight(row, held, place, LENGTHS[0] // 2))
    inputs = [(m, torch.randn(rows, m.nx if type(m) is Conv1D else m.in_features)) for m in linear_layers(model)]

    def token(fast=False):
        decoder.fast = fast
        decoding.next_tokens(decoder, flights, rules).tolist()

    works = [token, lambda: [layer(x) for layer, x in inputs], lambda: [layer.weight.sum() for layer, _ in inputs]]
    return medians(works + [lambda: token(fast=True)] * (rows == 1), 20) * 1000


if __name__ == "__main__":
    for name in ("distilgpt2", "llama"):
        with tempfile.TemporaryDirectory() as folder:
            make_model(name, folder)
            config = Config(model={"name": folder, "dtype": "float32"}, loss={"kl_coef": 0})
            rate, peak = training(config)
            print(f"{name}: trains at {rate:.0f} GFLOP/s, {rate / peak:.0%} of a large matmul's {peak:.0f}")
            for rows in (1, 8, 32):
                labels = f"a pass of {rows} rows", "its matmuls alone", "reading their weights", "compiled"
                timed = zip(labels, passes(config, rows), strict=False)
                print("  " + "; ".join(f"{label}: {ms:.0f} ms" for label, ms in timed), flush=True)
