"""vLLM in place of our scheduler, for `infer.engine = "vllm"`. See docs/vllm.md.

vLLM only draws tokens. It has no tokenizer, and rows.py says when a row is finished and why.
"""

import logging
import os
import tempfile
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import GenerationConfig, PreTrainedConfig

from flatgrpo.config import Config, truncates
from flatgrpo.engine import rows
from flatgrpo.engine.rows import Answers, Row, Rules
from flatgrpo.errors import UserError, brief
from flatgrpo.model import lineage, loading as models
from flatgrpo.runs import versions
from flatgrpo.runs.versions import Version

ENVIRONMENT = {  # each yields to the user's own
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the engine steps when we say so, and dies with the sampler
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # eval.py's standard output is for its JSON
}
MEMORY_SHARE = 0.3  # of the device, for weights and cache. vLLM's own default leaves no room for a trainer.
LOWEST_TEMPERATURE = 0.01  # vLLM raises a lower one to this, other than 0
OURS = ("model", "dtype", "logprobs_mode")  # arguments that the trainer's log-probabilities must agree with
OR_HF = 'or set infer.engine to "hf".'


@dataclass
class Vllm:
    llm: Any
    config: PreTrainedConfig
    generation_config: GenerationConfig


def load(config: Config, in_run: bool) -> Vllm:
    _check(config, in_run)
    os.environ.update(ENVIRONMENT | os.environ)
    try:
        from vllm import LLM
    except ImportError as error:
        raise UserError(
            f'Cannot import vLLM ({brief(error)}). Install the extra with pip install ".[vllm]", {OR_HF}'
        ) from None
    # Without a tokenizer, its warm-up of a chat template fails harmlessly, and prints a traceback.
    logging.getLogger("vllm.renderers.base").addFilter(lambda record: record.levelno > logging.WARNING)
    infer, name = config.infer, config.model.name
    model_config, device = models.load_model_config(name), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype, context = models.compute_dtype(config.model.dtype, device), models.context_length(model_config)
    settings = {
        "dtype": dtype,
        "logprobs_mode": "processed_logprobs",  # after the temperature, as the trainer computes them
        "generation_config": "vllm",  # not the model's own top-k or top-p
        "skip_tokenizer_init": True,
        "seed": config.seed,
        "max_num_seqs": infer.batch_size,
        "max_model_len": min(config.chat.max_tokens, context or config.chat.max_tokens) or -1,  # -1 is what fits
        "gpu_memory_utilization": MEMORY_SHARE,
        "kv_cache_memory_bytes": int(infer.cache_gb * 1e9) or None,
        "enforce_eager": not (device.type == "cuda" if infer.compile == "auto" else infer.compile),
    }
    with _whole(name, dtype) as start:
        try:
            llm = LLM(start, **settings | infer.engine_kwargs)
        except (TypeError, ValueError) as error:
            raise UserError(
                f'vLLM cannot start with "{name}": {error}\nChange infer.cache_gb or infer.engine_kwargs, {OR_HF}'
            ) from None
    base = lineage.trace(name)[0]
    if lineage.find(base, "generation_config.json"):
        return Vllm(llm, model_config, models.from_pretrained(GenerationConfig, base.name, revision=base.revision))
    return Vllm(llm, model_config, GenerationConfig())


def _check(config: Config, in_run: bool) -> None:
    if in_run and config.lora.rank:
        raise UserError(f"vLLM cannot take up a LoRA run's adapters exactly. Set lora.rank to 0, {OR_HF}")
    if in_run and truncates(config.infer):
        raise UserError(rows.NO_COUNTS)
    if not in_run and "TORCHELASTIC_RUN_ID" in os.environ:  # vLLM sets up torch.distributed for itself
        raise UserError(f"vLLM cannot run under torchrun. Start the script with python, {OR_HF}")
    for key, value in {"infer": config.infer.temperature, "eval": config.eval.temperature}.items():
        if value and value < LOWEST_TEMPERATURE:
            raise UserError(f"{key}.temperature is {value}, below vLLM's {LOWEST_TEMPERATURE}. Raise it, {OR_HF}")
    if taken := [key for key in OURS if key in config.infer.engine_kwargs]:
        raise UserError(f'infer.engine_kwargs has "{taken[0]}", which must agree with the trainer. Remove it.')


@contextmanager
def _whole(name: str, dtype: torch.dtype) -> Iterator[str]:
    """A name that vLLM can load meanwhile. Adapters are merged into their base, as they are for our engine."""
    if not lineage.trace(name)[1]:
        yield name
        return
    with tempfile.TemporaryDirectory(prefix="flatgrpo-merged-") as folder:
        model = models.load_weights(name, dtype)
        model.generation_config = GenerationConfig()  # `save_pretrained` refuses some that `from_pretrained` takes
        model.save_pretrained(folder)
        del model
        yield folder


def load_weights(model: Vllm, version: Version, config: Config) -> bool:
    """See `weights.load`."""
    folder = versions.folder(config.output_dir, version.number)
    if not model.llm.reset_prefix_cache():  # its keys and values come from the old weights
        raise RuntimeError("vLLM did not empty its prefix cache")
    if version.number == 0:
        with _whole(config.model.name, model.llm.model_config.dtype) as start:
            model.llm.collective_rpc(_reload, args=(start, False))
        return True
    try:
        model.llm.collective_rpc(_reload, args=(str(folder), True))
    except Exception:
        if versions.read(folder) == version:
            raise
        return False
    return versions.read(folder) == version


def _reload(worker: Any, name: str, published: bool) -> None:
    """Runs in each of vLLM's workers."""
    network = worker.get_model()
    heads = [layer for path, layer in network.named_modules(remove_duplicate=False) if path.endswith("lm_head")]
    if published:
        # Map every file before vLLM takes its layers apart, so that pruning cannot stop it half way.
        tensors = {key: x for path in Path(name).glob("*.safetensors") for key, x in load_file(path).items()}
        if not versions.read(Path(name)) or not tensors:
            raise FileNotFoundError(f"{name} has no weights")
        uses = [x for _, x in network.named_parameters(remove_duplicate=False) if heads and x is heads[0].weight]
        if len(uses) > 1 and any(key.endswith("lm_head.weight") for key in tensors):
            raise UserError(
                "vLLM has tied the output layer to the embedding, and the trainer has not. "
                "Set infer.engine_kwargs.hf_overrides to { tie_word_embeddings = false }."
            )
        worker.reload_weights(weights_iterator=iter(tensors.items()))
    else:
        worker.reload_weights(weights_path=name)
    # On a CPU the output layer keeps a packed copy of its weights. If they are tied, a reload leaves it stale.
    for head in heads if worker.device.type == "cpu" else ():
        head.quant_method.process_weights_after_loading(head)


def run(model: Vllm, first: list[Row], rules: Rules, answers: Answers) -> None:
    engine, waiting, started, unanswered = model.llm.llm_engine, deque(first), 0, 0
    flying: dict[str, Row] = {}
    try:
        while waiting or flying or unanswered:
            while waiting and len(flying) < rules.places:
                row, started = waiting.popleft(), started + 1
                prompt = {"type": "token", "prompt_token_ids": row.context}
                engine.add_request(str(started), prompt, _request(model, row, rules))
                flying[str(started)] = row
            finished = _step(engine, flying, rules) if flying else []
            if unanswered := unanswered + len(finished):
                answered = answers(finished, not (waiting or flying))
                unanswered -= len(answered)
                # A next turn goes first, while the cache still holds its context.
                waiting.extendleft(following for _, following in reversed(answered) if following is not None)
    finally:
        engine.abort_request(list(flying))


def _request(model: Vllm, row: Row, rules: Rules) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    if (needed := len(row.context) + len(row.noise)) > (most := model.llm.model_config.max_model_len):
        raise UserError(
            f"A row may reach {needed} tokens, and vLLM has room for {most}. "
            f"Raise infer.cache_gb or infer.engine_kwargs.max_model_len, or set chat.max_tokens to {most}."
        )
    return SamplingParams(
        temperature=rules.temperature,
        top_k=rules.top_k,
        top_p=rules.top_p,
        seed=zlib.crc32(row.noise[:2].tobytes()),
        max_tokens=len(row.noise),
        ignore_eos=True,  # the end tokens that vLLM would find by itself
        stop_token_ids=sorted(rules.end_tokens),
        logprobs=0,  # only the drawn token's
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )


def _step(engine: Any, flying: dict[str, Row], rules: Rules) -> list[Row]:
    """One pass. Takes the rows that finish out of `flying`, and returns them."""
    finished = []
    for output in engine.step():
        row, (new,) = flying[output.request_id], output.outputs
        for token, entry in zip(new.token_ids, new.logprobs or (), strict=True):
            if rows.add_token(row, token, entry[token].logprob, token in rules.end_tokens, rules):
                break
        if row.completion.finish_reason:
            finished.append(flying.pop(output.request_id))
            if not output.finished:  # a stop string
                engine.abort_request([output.request_id])
        elif output.finished:
            raise RuntimeError(f"vLLM ended a row after {len(row.completion.ids)} tokens: {new.finish_reason}")
    return finished
