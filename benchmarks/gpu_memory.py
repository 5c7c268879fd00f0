"""Checks for gpu_check.py: each side frees the GPU after its turn, and the estimate holds there."""

import json
import os
import subprocess
import sys
from functools import partial
from unittest import SkipTest

import memory_estimate
import numpy as np
import torch
from gpu_paths import BFLOAT16, ROOT, judge_samples, load_sampler, require, sample, save_model, within

from flatgrpo.config import Config
from flatgrpo.engine import decoding
from flatgrpo.memory import facts
from flatgrpo.rollouts import Row
from flatgrpo.runs.resume import Progress
from flatgrpo.runs.versions import Version
from flatgrpo.trainer import batch as batches, forward_backward as segments, loading, optimize, room
from flatgrpo.trainer.distributed import World


def on_gpu(bench):
    if not bench.gpu:
        raise SkipTest("tests/sizing has what a CPU can show")


def spare():
    """GB that torch has taken of the GPU, and no tensor uses."""
    return (torch.cuda.memory_reserved() - torch.cuda.memory_allocated()) / 1e9


def check_samplers_turn(bench):
    on_gpu(bench)
    name = save_model(bench)
    model, _ = load_sampler(bench, name, "best")
    before = torch.cuda.memory_reserved()
    for _ in range(2):  # the second time, the graphs must be of the new pool
        found = sample(bench, model, name, True)
        working = torch.cuda.memory_reserved()
        decoding.release(model)
    left = (torch.cuda.memory_reserved() - before) / 1e9
    require(torch.cuda.memory_reserved() < working, "nothing was freed")
    return f"{within('GB left', left, 0.4)}, {judge_samples(bench, name, BFLOAT16, *found)}"  # cuBLAS keeps some


def check_trainers_turn(bench):
    on_gpu(bench)
    os.environ[facts.VARIABLE] = json.dumps({"gpus": 1})
    config = Config(model={"name": save_model(bench)}, output_dir=bench.folder, infer={"max_staleness": 0})
    world = World(device=bench.device)
    policy = loading.load_policies(config, BFLOAT16, world)[0]
    rows = [Row(np.arange(i, i + 1000), np.arange(1, 1000), None, np.zeros(1), 1.0) for i in range(4)]
    optimizer, batch = optimize.make_optimizer(policy, config.train), batches.make_batch(rows, 1, bench.device)
    for _ in range(2):
        end_turn = room.take_turn(config, world)
        segments.forward_backward(policy, batch, 4096, lambda logprobs, *_: logprobs.sum())
        optimize.update(policy, optimizer, config.train, Progress(Version()))
        working = spare()
        end_turn()
    return within(f"GB left of {working:.1f}", spare(), 0.25 * working)


def arguments(bench, flags):
    config = memory_estimate.write_run(bench.folder, save_model(bench), 128)
    return [str(config), *f"--steps 2 --infer.prompts_per_step 16 --infer.max_new_tokens 128 {flags}".split()]


def check_estimate(bench, staleness):
    """It measures the whole GPU, so it must run alone."""
    on_gpu(bench)
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ[facts.VARIABLE] = json.dumps({"gpus": 1})
    flags = f"--train.segment_len auto --infer.max_staleness {staleness}"
    expected, peak = memory_estimate.compare(arguments(bench, flags))["GPU"]
    return within(f"{expected / 1e9:.1f} GB against {peak / 1e9:.1f}: error", abs(expected / peak - 1), 0.25)


def check_message(bench):
    """A pass that exceeds 8 GB, in a process that may take no more."""
    on_gpu(bench)
    share = 8e9 / torch.cuda.get_device_properties(0).total_memory
    start = f"import runpy, torch; torch.cuda.set_per_process_memory_fraction({share}); "
    start += "runpy.run_path('train.py', run_name='__main__')"
    flags = "--data.fake --infer.max_new_tokens 1024 --loss.kl_coef 0 --train.segment_len 100000"
    ended = subprocess.run(
        [sys.executable, "-c", start, *arguments(bench, flags)], cwd=ROOT, capture_output=True, text=True
    )
    wanted = "ran out of GPU memory in a pass. Lower train.segment_len (now 100000)."
    require(wanted in ended.stderr and "Traceback" not in ended.stderr, f"it said: {ended.stderr[-300:]}")
    return wanted


CHECKS = {
    "turn_sampler": check_samplers_turn,
    "turn_trainer": check_trainers_turn,
    "out_of_memory": check_message,
    # Those with this prefix run alone.
    "speed_memory_turns": partial(check_estimate, staleness=0),
    "speed_memory_at_once": partial(check_estimate, staleness=1),
}
