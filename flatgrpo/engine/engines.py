"""TRANSITION: use load_engine and gpu_turn from flatgrpo.engine."""

from contextlib import nullcontext

from flatgrpo import engine as new
from flatgrpo.model import loading, lora
from flatgrpo.runs import weights


def load(config, in_run=False):
    if config.infer.engine == "vllm":
        return new.load_engine(config, None, in_run)
    model = loading.load_for_sampling(config.model)
    if in_run and config.lora.rank:
        lora.add(model, config, model.dtype)
    return model


def load_weights(model, version, config):
    return weights.load(model, version, config)


def settled(model, config, worker):
    return new._resolve_automatic(model, config, worker)


def turn(model, config, worker):
    return nullcontext()
