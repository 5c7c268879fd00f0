"""Parts of train.py's loop, for tests and benchmarks that run in one process."""

import data
import loss
from flatgrpo.trainer import backward, publishing
from flatgrpo.trainer.distributed import World


def read_batch(files, limits, config, rank, ranks, device):
    rows = data.read_step(files, limits, config, rank)
    data.add_advantages(rows, config)
    return data.rank_batch(rows, files, limits, config, World(rank, ranks, device))


def add_gradient(policy, batch, config):
    return backward.loss_and_backward(policy, batch, loss.grpo_loss, config)


def publish(model, version, dtype, files, config):
    publishing.publish(publishing.layout(model, dtype), version, files, config, World())


def finish(model, version, files, config):
    publishing.finish(model, version, files, config, World())
