"""The check of a sharded start, for gpu_check.py."""

from unittest import SkipTest

import torch
import torch.distributed as dist
from gpu_paths import BFLOAT16, FLOAT32, TINY, judge_gradient, require, save_model
from transformers import AutoConfig, AutoModelForCausalLM

from flatgrpo.config import TrainConfig
from flatgrpo.model import attention, loading as models
from flatgrpo.trainer import distributed as ranks, forward_backward as segments, optimize, sharding


def start(name, world):
    model, absent = sharding.open_model(name, FLOAT32, {}, world)
    require(attention.on_fast_path(model), "fell back to the plain forward")
    sharding.shard(policy := segments.Policy(model, BFLOAT16).requires_grad_(), world, absent)
    whole = models.load_weights(name, FLOAT32)
    for key, parameter in model.named_parameters():
        require(torch.equal(parameter.full_tensor().cpu(), whole.get_parameter(key)), f"{key} was read wrongly")
    for key, buffer in model.named_buffers():
        require(torch.equal(buffer.cpu(), whole.get_buffer(key)), f"{key} was made wrongly")
    return policy


def check_sharded_start(bench):
    """One rank reads experts, which it fuses on the GPU, and a hybrid, whose probe meets the installed kernels."""
    if not bench.gpu:
        raise SkipTest("on a CPU, tests/trainer/test_sharding.py does this")
    dist.init_process_group("nccl", init_method=(bench.folder / "store").as_uri(), rank=0, world_size=1)
    world = ranks.World(0, 1, bench.device, dist.new_group(backend="gloo"))
    config = AutoConfig.for_model("qwen3_moe", **TINY, num_experts=12, moe_intermediate_size=32)
    AutoModelForCausalLM.from_config(config, dtype=BFLOAT16).save_pretrained(bench.folder / "experts")
    start(str(bench.folder / "experts"), world)
    optimize.make_optimizer(policy := start(name := save_model(bench, "qwen3_5_text"), world), TrainConfig())
    seen = judge_gradient(bench, name, policy)
    ranks.leave(world)
    return seen


CHECKS = {"sharded_start": check_sharded_start}
