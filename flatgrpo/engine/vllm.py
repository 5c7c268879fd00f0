"""vLLM in place of our scheduler, for `infer.engine = "vllm"`.

vLLM only samples tokens. It has no tokenizer, and `Engine.add_token` says when a request is finished and why.
"""

import logging
import os
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import GenerationConfig, PreTrainedTokenizerBase

from flatgrpo.config import Config, truncates
from flatgrpo.engine.engine import NO_SUPPORT_SIZES, Engine, Request, eos_token_ids
from flatgrpo.errors import UserError, brief
from flatgrpo.memory import VLLM_SHARE
from flatgrpo.model import export, loading
from flatgrpo.model.source import ModelSource

ENVIRONMENT = {  # each yields to the user's own
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the engine steps when we say so, and dies with the sampler
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # eval.py's standard output is for its JSON
}
LOWEST_TEMPERATURE = 0.01  # vLLM raises a lower one to this, other than 0
FIXED_ARGUMENTS = ("model", "dtype", "logprobs_mode")  # the trainer's log-probabilities must agree with these
OR_HF = 'or set infer.engine to "hf".'


class VLLMEngine(Engine):
    loads_in_flight = False  # it cannot empty its prefix cache then
    running: dict[str, Request]  # by vLLM's request id

    def __init__(self, config: Config, tokenizer: PreTrainedTokenizerBase, in_run: bool) -> None:
        _check_settings(config, in_run)
        os.environ.update(ENVIRONMENT | os.environ)
        try:
            from vllm import LLM
        except ImportError as error:
            raise UserError(
                f'Cannot import vLLM ({brief(error)}). Install the extra with pip install ".[vllm]", {OR_HF}'
            ) from None
        # Without a tokenizer, its warm-up of a chat template fails harmlessly, and prints a traceback.
        logging.getLogger("vllm.renderers.base").addFilter(lambda record: record.levelno > logging.WARNING)

        infer, name, on_gpu = config.infer, config.model.name, torch.cuda.is_available()
        model_config, base = loading.load_model_config(name), ModelSource(name).base()
        end_tokens = eos_token_ids(tokenizer, model_config.get_text_config())
        if base.find("generation_config.json"):
            end_tokens |= eos_token_ids(base.load(GenerationConfig))
        super().__init__(tokenizer, end_tokens)
        self.model_name = name
        self.batch_size = infer.batch_size
        self.dtype = loading.compute_dtype(config.model.dtype, torch.device("cuda" if on_gpu else "cpu"))
        max_tokens = min(config.chat.max_tokens, loading.context_length(model_config) or config.chat.max_tokens)
        arguments = {
            "dtype": self.dtype,
            "logprobs_mode": "processed_logprobs",  # after the temperature, as the trainer computes them
            "generation_config": "vllm",  # not the model's own top-k or top-p
            "skip_tokenizer_init": True,
            "seed": config.seed,
            "max_num_seqs": infer.batch_size,
            "max_model_len": max_tokens or -1,  # -1 is what fits
            "gpu_memory_utilization": VLLM_SHARE,  # vLLM's own default leaves no room for a trainer
            "kv_cache_memory_bytes": int(infer.cache_gb * 1e9) or None,
            "enforce_eager": not (on_gpu if infer.compile == "auto" else infer.compile),
        }
        with self._start_weights() as start:
            try:
                self.llm = LLM(start, **arguments | infer.engine_kwargs)
            except (TypeError, ValueError) as error:
                raise UserError(
                    f'vLLM cannot start with "{name}": {error}\nChange infer.cache_gb or infer.engine_kwargs, {OR_HF}'
                ) from None

    def check(self, request: Request) -> None:
        if request.images:
            raise UserError('A prompt has images, which are not passed to vLLM. Remove infer.engine = "vllm".')
        if request.matcher:
            raise UserError('Structured output is trained exactly only on our own engine. Set infer.engine to "hf".')
        needed, most = len(request.prompt_ids) + len(request.uniforms), self.llm.model_config.max_model_len
        if needed > most:
            raise UserError(
                f"A row may reach {needed} tokens, and vLLM has room for {most}. "
                f"Raise infer.cache_gb or infer.engine_kwargs.max_model_len, or set chat.max_tokens to {most}."
            )

    def step(self) -> list[Request]:
        while self.waiting and len(self.running) < self.batch_size:
            self._start(self.waiting.popleft())
        finished = []
        for output in self.llm.llm_engine.step():
            request, (new,) = self.running[output.request_id], output.outputs
            for token, logprobs in zip(new.token_ids, new.logprobs or (), strict=True):
                if self.add_token(request, token, logprobs[token].logprob):
                    break
            if request.finish_reason:
                finished.append(self.running.pop(output.request_id))
                if not output.finished:  # a stop string
                    self.llm.llm_engine.abort_request([output.request_id])
            elif output.finished:
                raise RuntimeError(f"vLLM ended a row after {len(request.ids)} tokens: {new.finish_reason}")
        return finished

    def _start(self, request: Request) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        params = SamplingParams(
            temperature=request.params.temperature,
            top_k=request.params.top_k,
            top_p=request.params.top_p,
            seed=zlib.crc32(request.uniforms[:2].tobytes()),
            max_tokens=len(request.uniforms),
            ignore_eos=True,  # the end tokens that vLLM would find by itself
            stop_token_ids=sorted(self.end_tokens | request.params.stop_token_ids),
            logprobs=0,  # only the sampled token's
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        request_id = uuid.uuid4().hex
        self.running[request_id] = request
        prompt = {"type": "token", "prompt_token_ids": request.prompt_ids}
        self.llm.llm_engine.add_request(request_id, prompt, params)

    def load_weights(self, folder: Path | None) -> None:
        if not self.llm.reset_prefix_cache():  # its keys and values come from the old weights
            raise RuntimeError("vLLM did not empty its prefix cache")
        if folder:
            self.llm.collective_rpc(_reload, args=(str(folder), True))
        else:
            with self._start_weights() as start:
                self.llm.collective_rpc(_reload, args=(start, False))

    @contextmanager
    def _start_weights(self) -> Iterator[str]:
        """A name that vLLM can load meanwhile. Adapters are merged into their base, as they are for our engine."""
        if len(ModelSource(self.model_name).chain()) == 1:
            yield self.model_name
            return
        with tempfile.TemporaryDirectory(prefix="flatgrpo-merged-") as folder:
            export.export(loading.load_weights(self.model_name, self.dtype), Path(folder))
            yield folder


def _check_settings(config: Config, in_run: bool) -> None:
    if in_run and config.lora.rank:
        raise UserError(f"vLLM cannot take up a LoRA run's adapters exactly. Set lora.rank to 0, {OR_HF}")
    if in_run and truncates(config.infer):
        # vLLM's `return_sampling_mask` could give them, but it rules out greedy evaluation and top-p alone.
        raise UserError(NO_SUPPORT_SIZES)
    if not in_run and "TORCHELASTIC_RUN_ID" in os.environ:  # vLLM sets up torch.distributed for itself
        raise UserError(f"vLLM cannot run under torchrun. Start the script with python, {OR_HF}")
    for key, value in {"infer": config.infer.temperature, "eval": config.eval.temperature}.items():
        if value and value < LOWEST_TEMPERATURE:
            raise UserError(f"{key}.temperature is {value}, below vLLM's {LOWEST_TEMPERATURE}. Raise it, {OR_HF}")
    for key in FIXED_ARGUMENTS:
        if key in config.infer.engine_kwargs:
            raise UserError(f'infer.engine_kwargs has "{key}", which must agree with the trainer. Remove it.')


def _reload(worker: Any, name: str, published: bool) -> None:
    """Runs in each of vLLM's workers."""
    network = worker.get_model()
    heads = [layer for path, layer in network.named_modules(remove_duplicate=False) if path.endswith("lm_head")]
    if published:
        # Map every file before vLLM takes its layers apart, so that pruning cannot stop it half way.
        tensors = {key: x for path in Path(name).glob("*.safetensors") for key, x in load_file(path).items()}
        if not (tensors and Path(name, "version.json").exists()):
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
    if worker.device.type == "cpu":
        for head in heads:
            head.quant_method.process_weights_after_loading(head)
