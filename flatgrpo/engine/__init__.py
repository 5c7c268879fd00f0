"""The inference engine, which samples tokens for requests. Start reading at engine.py, then hf.py, then scheduler.py.

This file chooses the engine, and settles how much memory it gets and when.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from flatgrpo import launch, memory
from flatgrpo.config import CompactionConfig, Config, InferConfig
from flatgrpo.engine.async_engine import AsyncEngine
from flatgrpo.engine.engine import NO_SUPPORT_SIZES, Engine, Request, SamplingParams, draw_uniforms
from flatgrpo.engine.hf import HFEngine
from flatgrpo.engine.scheduler import PagedEngine
from flatgrpo.engine.vllm import VLLMEngine
from flatgrpo.model import loading, lora
from flatgrpo.model.attention import on_fast_path, require_fast_path

__all__ = ["NO_SUPPORT_SIZES", "AsyncEngine", "Engine", "Request", "SamplingParams", "draw_uniforms"]

# On a CPU, compiling takes half a minute. It saves SmolLM2-135M some 10 ms of each pass, and distilgpt2 nothing.
COMPILE_FROM_TOKENS, COMPILE_FROM_PARAMETERS = 10_000, 100e6


def load_engine(
    config: Config, tokenizer: PreTrainedTokenizerBase, in_run: bool = False, worker: int | None = None
) -> Engine:
    """An engine with the run's first weights.

    With `in_run` it can take what the trainer publishes. A sampler also passes its `worker` number, so that the run
    remembers the size of its cache.
    """
    launch.if_out_of_memory("while loading the model", memory.smaller_model(config, trains=False))
    infer, plan = config.infer, None
    if infer.engine == "vllm":
        engine: HFEngine | VLLMEngine = VLLMEngine(config, tokenizer, in_run)
    else:
        model = loading.load_for_sampling(config.model)
        if in_run and config.lora.rank:
            lora.add(model, config, model.dtype)  # never merged, so that the base stays the same bit for bit
        elif in_run:
            loading.unmap(model)
        if worker is not None:
            # The automatic choices both affect rounding, so a resume must come to the same values.
            plan = memory.sampler_plan(config, worker)
            infer = infer.model_copy(update={"cache_gb": plan.cache_gb})
            if model.device.type == "cpu" and infer.compile == "auto":
                long = config.steps * infer.max_new_tokens >= COMPILE_FROM_TOKENS
                infer.compile = long and model.num_parameters() >= COMPILE_FROM_PARAMETERS
        engine = make_engine(model, tokenizer, infer, config.compaction)
        engine.model_name, engine.plan = config.model.name, plan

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
    if window.window_size:
        require_fast_path(model, "compaction.window_size is set")
    if on_fast_path(model):
        return PagedEngine(model, tokenizer, infer, window)
    return HFEngine(model, tokenizer, infer.batch_size)


@contextmanager
def gpu_turn(engine: Engine, config: Config, worker: int) -> Iterator[None]:
    """Wrap a step's sampling, or an evaluation. On a GPU that the trainer shares, wait for it, and free it after."""
    if engine.plan and engine.plan.take_turns:
        with engine.plan.gpu_turn(config, worker):
            yield
            engine.release_memory()
    else:
        yield
