"""Load what `infer.engine` samples with, and give it new weights."""

from config import Config, InferConfig
from modeling import lora, models
from runfolder import resume, weights
from runfolder.versions import Version
from sampler import decoding, vllm_engine
from sampler.sampling import Model
from sampler.vllm_engine import Vllm

# On a CPU, compiling takes a minute or two, and saves some 20 ms for each token of a last row.
COMPILE_FROM_TOKENS, COMPILE_FROM_PARAMETERS = 50_000, 50e6


def load(config: Config, in_run: bool = False) -> Model:
    """The start of the run, or with `in_run` also room for the adapters that the trainer will publish."""
    if config.infer.engine == "vllm":
        return vllm_engine.load(config, in_run)
    model = models.load_for_sampling(config.model)
    if in_run and config.lora.rank:
        lora.add(model, config, model.dtype)
    return model


def load_weights(model: Model, version: Version, config: Config) -> bool:
    """See `weights.load`."""
    if isinstance(model, Vllm):
        return vllm_engine.load_weights(model, version, config)
    return weights.load(model, version, config)


def settled(model: Model, config: Config, worker: int) -> InferConfig:
    """The settings with a value for those that were left to us. A resume comes to the same, as its rounding must."""
    if isinstance(model, Vllm):
        return config.infer
    on_cpu, infer = model.device.type == "cpu", config.infer
    free = decoding.free_gigabytes(model.device) / (infer.workers if on_cpu else 1)
    chosen: dict[str, object] = {"cache_gb": resume.cache_size(config, worker, free)}
    if on_cpu and infer.compile == "auto":
        long = config.steps * infer.max_new_tokens >= COMPILE_FROM_TOKENS
        chosen["compile"] = long and model.num_parameters() >= COMPILE_FROM_PARAMETERS
    return infer.model_copy(update=chosen)
