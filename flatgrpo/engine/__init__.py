"""The inference engine, which samples tokens for requests. Start reading at engine.py, then hf.py, then scheduler.py.

This file chooses the engine, and settles how much memory it gets and when.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from flatgrpo import launch
from flatgrpo.config import CompactionConfig, Config, InferConfig
from flatgrpo.engine.engine import NO_SUPPORT_SIZES, Engine, Request, SamplingParams, draw_uniforms
from flatgrpo.engine.hf import HFEngine
from flatgrpo.engine.scheduler import PagedEngine, free_gigabytes
from flatgrpo.engine.vllm import VLLMEngine
from flatgrpo.errors import log
from flatgrpo.memory import facts, plan, turns
from flatgrpo.memory.estimate import Job
from flatgrpo.model import loading, lora
from flatgrpo.model.attention import on_fast_path
from flatgrpo.runs import resume

__all__ = ["NO_SUPPORT_SIZES", "Engine", "Request", "SamplingParams", "draw_uniforms"]

# On a CPU, compiling takes a minute or two, and saves some 20 ms for each token of a last row.
COMPILE_FROM_TOKENS, COMPILE_FROM_PARAMETERS = 50_000, 50e6


def load_engine(
    config: Config, tokenizer: PreTrainedTokenizerBase, in_run: bool = False, worker: int | None = None
) -> Engine:
    """An engine with the run's first weights.

    With `in_run` it can take what the trainer publishes. A sampler also passes its `worker` number, so that the run
    remembers the size of its cache.
    """
    launch.if_out_of_memory("while loading the model", plan.smaller_model(config, trains=False))
    infer = config.infer
    if infer.engine == "vllm":
        engine: HFEngine | VLLMEngine = VLLMEngine(config, tokenizer, in_run)
    else:
        model = loading.load_for_sampling(config.model)
        if in_run and config.lora.rank:
            lora.add(model, config, model.dtype)  # never merged, so that the base stays the same bit for bit
        if worker is not None:
            infer = _resolve_automatic(model, config, worker)
        engine = make_engine(model, tokenizer, infer, config.compaction)
        engine.model_name = config.model.name

    way_out = f"infer.batch_size (now {infer.batch_size})"
    if type(engine) is not HFEngine:
        now = f"{infer.cache_gb:g}" if infer.cache_gb else "0, which is automatic"
        way_out = f"infer.cache_gb (now {now}) or {way_out}"
    launch.if_out_of_memory("while sampling", f"Lower {way_out}.", only_gpu=torch.cuda.is_available())
    return engine


def make_engine(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, infer: InferConfig, window: CompactionConfig
) -> HFEngine:
    """The paged engine if our attention can drive the model, and otherwise HF's `generate`."""
    engine_class = PagedEngine if on_fast_path(model) else HFEngine
    return engine_class(model, tokenizer, infer, window)


def _resolve_automatic(model: PreTrainedModel, config: Config, worker: int) -> InferConfig:
    """Choose `infer.cache_gb` and `infer.compile`. Both affect rounding, so a resume must come to the same values."""
    infer, on_cpu, anew = config.infer.model_copy(), model.device.type == "cpu", False
    free = free_gigabytes(model.device) / (infer.workers if on_cpu else 1)
    # What is free of a shared GPU depends on how far the others have come, so there the plan decides.
    if not infer.cache_gb and (known := facts.of_run(config)).gpus and known.crowd(config) != (False, 1):
        divided = plan.make(job := Job(config, known))
        needed, there = next(iter(plan.totals(job, divided).values()))
        if launch.launched() or needed <= there:  # otherwise the trainer must be on another machine
            free = divided.cache_gb
            log(f"sampler: its GPU is shared, which leaves {free:.3g} GB for its cache.")
            anew = not resume.checkpointed_step(config.output_dir)  # any record may be of a start that did not fit
    infer.cache_gb = resume.cache_size(config, worker, free, anew)
    if on_cpu and infer.compile == "auto":
        long = config.steps * infer.max_new_tokens >= COMPILE_FROM_TOKENS
        infer.compile = long and model.num_parameters() >= COMPILE_FROM_PARAMETERS
    return infer


@contextmanager
def gpu_turn(engine: Engine, config: Config, worker: int) -> Iterator[None]:
    """Wrap a step's sampling, or an evaluation. On a GPU that the trainer shares, wait for it, and free it after.

    vLLM keeps its memory, and so takes no turns.
    """
    if isinstance(engine, VLLMEngine) or not facts.of_run(config).take_turns(config):
        yield
        return
    with turns.take(config, [worker], "sampler"):
        yield
        engine.release_memory()
