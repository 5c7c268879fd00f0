"""For gpu_check.py: weights and checkpoints that a thread copies from the GPU, on a stream of its own."""

import time
from functools import partial
from unittest import SkipTest

import torch
import torch.distributed as dist
from gpu_paths import BFLOAT16, FLOAT32, load_ours, require, save_model

from flatgrpo.config import Config
from flatgrpo.model import loading as models
from flatgrpo.runs import resume, versions
from flatgrpo.trainer import checkpoint, distributed as ranks, forward_backward as segments, optimize, sharding
from flatgrpo.trainer.weight_sync import Handover


def check_handover(bench, shard):
    """The update is still queued behind other work when the thread starts, so a copy that does not wait is stale."""
    if not bench.gpu:
        raise SkipTest("tests/trainer/test_handover.py covers the CPU")
    dist.init_process_group("nccl", init_method=(bench.folder / "store").as_uri(), rank=0, world_size=1)
    world, name = ranks.World(0, 1, bench.device, ranks.message_group()), save_model(bench)
    config = Config(model={"name": name}, output_dir=bench.folder / "out", train={"optimizer": "sgd", "lr": 1})
    policy = segments.Policy(load_ours(name, FLOAT32, torch.device("cpu") if shard else bench.device), BFLOAT16)
    if shard:
        sharding.shard(policy, world)
    model, optimizer = policy.model, optimize.make_optimizer(policy, config.train)
    handover = Handover(model, optimizer, progress := resume.Progress(versions.Version(1)), BFLOAT16, config, world)
    config.output_dir.mkdir()
    (config.output_dir / "metrics.jsonl").touch()
    for parameter in model.parameters():
        parameter.grad.fill_(0.5)

    busy = torch.zeros(8192, 8192, device=bench.device)
    for _ in range(100):
        busy = busy @ busy
    optimizer.step()
    start = time.perf_counter()
    handover.publish()
    handover.start_checkpoint()
    blocked = time.perf_counter() - start
    handover.wait()

    def same():
        whole = {key: (x.full_tensor() if shard else x).detach().cpu() for key, x in model.named_parameters()}
        return all(torch.equal(whole[key].to(BFLOAT16), x) for key, x in published.named_parameters())

    published = models.load_weights(str(config.output_dir / "weights" / "latest"), BFLOAT16)
    require(same(), "the published weights are not those after the update")
    optimizer.step()
    require(not same(), "the update changed no weight")
    checkpoint.load(model, optimizer, progress, config, world)
    require(same(), "the checkpoint gave other weights")
    ranks.leave(world)
    return f"blocked for {blocked * 1000:.0f} ms of the thread's {handover.times['time_write']:.1f} s"


CHECKS = {"handover": partial(check_handover, shard=False), "handover_fsdp": partial(check_handover, shard=True)}
