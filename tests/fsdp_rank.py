"""One of two ranks that shard a Policy with FSDP2 and print how far their gradient is from the textbook's.

Both ranks get groups of one shape, since FSDP2 needs the same number of passes on each.
"""

import sys

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import data
import models
import objective
from config import Config
from loss import group_advantages
from rollouts import Row
from segments import Policy

import textbook
import tiny

dist.init_process_group("gloo")
folder, mesh = sys.argv[1], init_device_mesh("cpu", (2,))
plain = textbook.load(folder)
records = textbook.make_records(plain, [(9, [1, 5, 12, 3])] * 2)
expected = textbook.gradient(plain, plain, records, kl_coef=0)
advantages = group_advantages([r["reward"] for r in records], [r["group_id"] for r in records])
rows = [
    Row(np.array(r["input_ids"]), np.flatnonzero(r["loss_mask"]), np.array(r["logprobs"][9:]), advantage.numpy(), 0.7)
    for r, advantage in zip(records, advantages, strict=True)
    if r["group_id"] == dist.get_rank()
]

for segment_len in (2048, 6):
    policy = Policy(models.load_model(folder, torch.float32, tiny.CPU), torch.float32)
    for module in [*policy.model.model.layers, policy]:
        fully_shard(module, mesh=mesh)
    config = Config(model={"name": folder}, train={"segment_len": segment_len})
    objective.accumulate_gradient(policy, data.make_batch(rows, 2 * 21, tiny.CPU), config)
    found = {name: 2 * p.grad.full_tensor() for name, p in policy.model.named_parameters()}  # FSDP2 averages
    if dist.get_rank() == 0:
        print("error", textbook.relative_error(found, expected), flush=True)
dist.destroy_process_group()
