"""Save and load a model as a run does, in one process."""

from contextlib import contextmanager

import torch
import torch.distributed as dist

from flatgrpo.model import loading, lora
from flatgrpo.runs import weights
from flatgrpo.runs.resume import Progress
from flatgrpo.runs.run_dir import RunDir
from flatgrpo.trainer.checkpoint import WeightWriter
from flatgrpo.trainer.distributed import World


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@contextmanager
def one_rank(device, folder):
    """A world of this process alone, which is enough for FSDP2, and for NCCL on a GPU."""
    on_gpu = device.type == "cuda"
    dist.init_process_group("nccl" if on_gpu else "gloo", (folder / "store").as_uri(), rank=0, world_size=1)
    try:
        yield World(0, 1, torch.device("cuda", 0) if on_gpu else device, dist.new_group(backend="gloo"))
    finally:
        dist.destroy_process_group()


def writer(model, version, config, dtype=torch.float32):
    return WeightWriter(model, None, Progress(version), dtype, config, World())


def publish(model, version, config, dtype=torch.float32):
    """Returns weights/step_N."""
    writer(model, version, config, dtype).publish(now=True)
    return RunDir(config).weights(version.number)


def finish(model, version, config):
    """Returns final/."""
    writer(model, version, config).write_final()
    return config.output_dir / "final"


def checkpoint(model, optimizer, progress, config):
    config.output_dir.mkdir(exist_ok=True)
    (config.output_dir / "metrics.jsonl").touch()
    WeightWriter(model, optimizer, progress, torch.float32, config, World()).checkpoint()


def restore(model, optimizer, progress, config):
    WeightWriter(model, optimizer, progress, torch.float32, config, World()).restore()


def sampler(config):
    """The model that a run's sampler starts with."""
    model = loading.load_for_sampling(config.model)
    if config.lora.rank:
        lora.add(model, config, model.dtype)
    return model


class Holder:
    """An engine that only takes weights."""

    def __init__(self, model):
        self.model = model

    def load_weights(self, folder):
        loading.load_in_place(self.model, folder)


def load(model, version, config):
    return weights.load_version(Holder(model), RunDir(config), version)
