"""Load what `infer.engine` samples with, give it new weights, and settle its part of the memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from flatgrpo import launch as processes, nfs
from flatgrpo.config import Config, InferConfig
from flatgrpo.engine import decoding, vllm as vllm_engine
from flatgrpo.engine.sampling import Model
from flatgrpo.engine.vllm import Vllm
from flatgrpo.errors import log
from flatgrpo.memory import facts, plan, turns
from flatgrpo.memory.estimate import Job
from flatgrpo.model import attention, loading as models, lora
from flatgrpo.runs import resume, versions, weights
from flatgrpo.runs.versions import Version

# On a CPU, compiling takes a minute or two, and saves some 20 ms for each token of a last row.
COMPILE_FROM_TOKENS, COMPILE_FROM_PARAMETERS = 50_000, 50e6


def load(config: Config, in_run: bool = False) -> Model:
    """The start of the run, or with `in_run` also room for the adapters that the trainer will publish."""
    processes.if_out_of_memory("while loading the model", plan.smaller_model(config, trains=False))
    if config.infer.engine == "vllm":
        return vllm_engine.load(config, in_run)
    model = models.load_for_sampling(config.model)
    if in_run and config.lora.rank:
        lora.add(model, config, model.dtype)
    _advise(model, config.infer)
    return model


@nfs.retried
def load_weights(model: Model, version: Version, config: Config) -> bool:
    """See `weights.load`."""
    nfs.refresh(versions.folder(config.output_dir, version.number))  # a rank here may have seen it half written
    if isinstance(model, Vllm):
        return vllm_engine.load_weights(model, version, config)
    return weights.load(model, version, config)


def settled(model: Model, config: Config, worker: int) -> InferConfig:
    """The settings with a value for those that were left to us. A resume comes to the same, as its rounding must."""
    if isinstance(model, Vllm):
        _advise(model, config.infer)
        return config.infer
    on_cpu, infer, anew = model.device.type == "cpu", config.infer, False
    free = decoding.free_gigabytes(model.device) / (infer.workers if on_cpu else 1)
    # What is free of a shared GPU depends on how far the others have come, so there the plan decides.
    if not infer.cache_gb and (known := facts.of_run(config)).gpus and known.crowd(config) != (False, 1):
        divided = plan.make(job := Job(config, known))
        needed, there = next(iter(plan.totals(job, divided).values()))
        if processes.launched() or needed <= there:  # otherwise the trainer must be on another machine
            free = divided.cache_gb
            log(f"sampler: its GPU is shared, which leaves {free:.3g} GB for its cache.")
            anew = not resume.checkpointed_step(config.output_dir)  # any record may be of a start that did not fit
    chosen: dict[str, object] = {"cache_gb": resume.cache_size(config, worker, free, anew)}
    if on_cpu and infer.compile == "auto":
        long = config.steps * infer.max_new_tokens >= COMPILE_FROM_TOKENS
        chosen["compile"] = long and model.num_parameters() >= COMPILE_FROM_PARAMETERS
    _advise(model, infer := infer.model_copy(update=chosen))
    return infer


@contextmanager
def turn(model: Model, config: Config, worker: int) -> Iterator[None]:
    """Around sampling a step, or an evaluation. vLLM keeps its memory, and so takes no turns."""
    if isinstance(model, Vllm) or not facts.of_run(config).take_turns(config):
        yield
        return
    with turns.take(config, [worker], "sampler"):
        yield
        decoding.release(model)


def _advise(model: Model, infer: InferConfig) -> None:
    way_out = f"Lower infer.batch_size (now {infer.batch_size})."
    if isinstance(model, Vllm) or attention.on_fast_path(model):
        now = f"{infer.cache_gb:g}" if infer.cache_gb else "0, which is automatic"
        way_out = f"Lower infer.cache_gb (now {now}) or infer.batch_size (now {infer.batch_size})."
    processes.if_out_of_memory("while sampling", way_out, only_gpu=torch.cuda.is_available())
