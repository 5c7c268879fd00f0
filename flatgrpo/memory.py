"""Estimate the memory that a run needs, and divide a device between the trainer's pass and the samplers' caches.

    Sizing      the machine, and how long the prompts are
    Footprint   the model, traced on the meta device, so that no weights are read
    Estimate    the bytes of one rank and of one sampler, if every completion is as long as it may be
    Budget      one device divided between them, and the report of `run.py --check`
    Plan        the numbers that both sides go by

run.py plans once, before anything starts, and passes the plan down in the environment. So it does not matter which side
allocates first. A script that is started by hand plans for itself. It goes by the total memory and not by what is free,
so that both sides still come to the same numbers.

The constants for a CPU come from measured runs. Those for a GPU are guesses.

Axes: T tokens, H query heads, Hkv key/value heads, D head size.
"""

import gc
import inspect
import json
import os
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from flatgrpo.config import Config, EvalConfig, InferConfig, Section
from flatgrpo.errors import UserError, log
from flatgrpo.files import read_json, retried, write_json
from flatgrpo.model import attention, layers, lm_head, loading, lora, probe, quantize, vision
from flatgrpo.model.recurrent import RecurrentLayer
from flatgrpo.model.source import ModelSource
from flatgrpo.runs.run_dir import RunDir

SIZING = "FLATGRPO_SIZING"  # in the environment: the user's word on the machine, as JSON
PLAN = "FLATGRPO_PLAN"  # in the environment: the launcher's plan, as JSON

# How the engine allocates. It imports these, so that the estimate cannot drift from it.
PAGE_TOKENS = {"cpu": 16, "cuda": 128}  # in a page of the KV cache. FlexAttention wants large blocks.
POOL_GROWTH = {"cpu": 1.25, "cuda": 2.0}  # of that cache. A GPU must make its kernels and graphs again each time.
MORE_PAGES = {"cpu": 8, "cuda": 128}  # on top of each growth
PREFILL_TOKENS = 2048  # in one prefill pass of the engine
VLLM_SHARE = 0.3  # of its device, unless infer.engine_kwargs says otherwise

KEPT_PER_CHANNEL = 1.3  # values that a gated MLP keeps for backward, for each channel into and out of its matrices
TRACED_TOKENS = 256  # recurrent layers pad to chunks of up to this many
USABLE = 0.9  # of a device, since the estimate may be low
USABLE_ON_RESUME = 0.95  # so that a little less free memory changes nothing
CACHE_SHARE = 0.8  # of what is left for a cache. The rest lets a resume keep a cache that is a fifth larger.
LEAST_CACHE = 0.04  # of a device. Short answers leave more than the estimate says, and one row at a time would be slow.
SHORTEST_PASS = 128  # and the step from one automatic length to the next
FASTEST_CPU_PASS = 2048  # a CPU's matmuls gain nothing from more rows
CUDA_HOST_BYTES = 2e9  # of each process that uses a GPU

Parts = dict[str, float]  # bytes, by a name that `run.py --check` shows


def total(parts: Parts) -> float:
    return sum(parts.values())


class Sizing(Section):
    """What the settings do not say: the memory that a run has, and how long its prompts are."""

    gpus: NonNegativeInt = 0  # of the whole run
    gpu_gb: NonNegativeFloat = 0  # of each
    nodes: PositiveInt = 1
    host_gb: NonNegativeFloat = 0  # of each
    bfloat16: bool = False  # whether the device has it
    prompt_tokens: PositiveInt = 512  # on average
    longest_prompt: PositiveInt = 512

    @staticmethod
    def find(config: Config, prompt_lengths: list[int] | None = None) -> "Sizing":
        """Of this machine, unless FLATGRPO_SIZING says otherwise. Only the launcher has `prompt_lengths`."""
        found, by_hand, device = Sizing(), prompt_lengths is None, torch.device("cpu")
        host_total, host_free = host_memory()
        found.host_gb = (host_total if by_hand else host_free) / 1e9
        if torch.cuda.is_available():
            device, processes = torch.device("cuda"), config.train.ranks + _workers(config)
            if by_hand:  # a script has a GPU to itself if CUDA_VISIBLE_DEVICES chose one for it
                found.gpus = processes if "CUDA_VISIBLE_DEVICES" in os.environ else config.train.ranks
                found.gpu_gb = torch.cuda.get_device_properties().total_memory / 1e9
            else:
                found.gpus = min(processes, torch.cuda.device_count())
                found.gpu_gb = min(torch.cuda.mem_get_info(index)[0] for index in range(found.gpus)) / 1e9
        found.bfloat16 = loading.compute_dtype("auto", device) == torch.bfloat16
        lengths = [config.data.fake_prompt_len] if config.data.fake else prompt_lengths
        if lengths and any(lengths):
            found.prompt_tokens, found.longest_prompt = ceil(sum(lengths) / len(lengths)), max(lengths)
        try:
            return Sizing(**dict(found) | json.loads(os.environ.get(SIZING) or "{}"))
        except (ValueError, TypeError):
            raise UserError(
                f"{SIZING} is {os.environ[SIZING]}. Set it to a JSON object with numbers for some of "
                f"{', '.join(Sizing.model_fields)}, or unset it."
            ) from None


class Footprint:
    """What a model weighs, and what it keeps of each token, when it computes in `dtype`."""

    def __init__(self, config: Config, dtype: torch.dtype) -> None:
        hf_config = loading.load_model_config(config.model.name)
        text = hf_config.get_text_config()
        self.stored_width = getattr(hf_config.dtype, "itemsize", 4)  # bytes of a weight in its files
        self.layers, self.vocabulary = getattr(text, "num_hidden_layers", 1), text.vocab_size
        self.context = loading.context_length(hf_config)
        # A sharded rank cannot read just its own slices of adapters, or of a quantised checkpoint.
        self.loads_whole = len(ModelSource(config.model.name).chain()) > 1 or hasattr(hf_config, "quantization_config")

        model = _on_meta_device(hf_config, dtype)
        layers.choose_kernels(model.eval())
        probe.take_over(model)
        tower, output = vision.tower_parameters(model), model.get_output_embeddings().weight
        in_layers = set(model.parameters()) - tower - {output, model.get_input_embeddings().weight}
        # Counts of weights:
        self.weights = model.num_parameters()  # without adapters
        self.in_layers = sum(weight.numel() for weight in in_layers)
        self.output = output.numel()
        self.quantizable = sum(layer.weight.numel() for layer in quantize.chosen(model))
        for parameter in tower:
            parameter.requires_grad_(config.train.vision)
        if config.lora.rank:
            with torch.device("meta"), torch.random.fork_rng([]):
                lora.add(model, config, dtype)
        self.trained = model.num_parameters(only_trainable=True)
        self.has_experts = bool(layers.fused_experts(model))
        self.plain = probe.obstacle_in_config(model)  # it runs on the plain forward

        # Bytes of activations, and of keys and values, for a token; of attention scores for a pair of tokens, where
        # no fused kernel hides them; and of a sequence's recurrent state.
        self.activations = self.keys_values = self.scores = self.state = 0.0
        if not self.plain:
            with suppress(Exception):  # code that reads a tensor's values cannot run on the meta device
                self._trace(model)
        elif "eager" in attention.traits(model).own_attention:
            self.scores = 8 * self.layers * getattr(text, "num_attention_heads", 0)
        if not self.activations:  # take it for an ordinary transformer
            channels = sum(sum(weight.shape) for weight in in_layers if weight.ndim == 2)
            self.activations = KEPT_PER_CHANNEL * dtype.itemsize * channels
            self.keys_values = 2 * dtype.itemsize * self.layers * output.shape[1]

    @torch.inference_mode(False)  # which also turns gradients on
    def _trace(self, model: Any) -> None:
        """Run the layers, and add up what autograd keeps."""
        saved = set[Any]()

        def save(*tensors: Tensor) -> None:
            saved.update(x.untyped_storage() for x in tensors)

        def attend(layer: attention.Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:  # [1, H or Hkv, T, D]
            heads = query.shape[1]
            self.keys_values += (key.nbytes + value.nbytes) / TRACED_TOKENS
            if layer.softcap:
                self.scores += heads * (8 + query.itemsize % 4)  # the capped scores, their softmax, and its cast
            output = value.new_empty(1, TRACED_TOKENS, heads, value.shape[3]).requires_grad_().transpose(1, 2)
            save(query, key, value, output)  # as a fused kernel does. The meta device has none.
            return output

        def recur(layer: RecurrentLayer, x: Tensor) -> Tensor:
            output, state = layer.run(x)
            self.state += sum(part.nbytes for part in state)
            return output

        def route(experts: nn.Module, x: Tensor, chosen: Tensor, *_: Tensor) -> Tensor:  # [T, hidden], [T, top k]
            channels = sum(sum(weight.shape[1:]) for weight in experts.parameters() if weight.ndim == 3)
            save(x.new_empty(chosen.numel(), round(KEPT_PER_CHANNEL * channels)))
            return x.clone()

        for name in layers.fused_experts(model):  # where a token goes depends on its values
            experts = model.get_submodule(name.rpartition(".")[0])
            if len(inspect.signature(experts.forward).parameters) > 1:  # Llama 4's take every token, and so can run
                experts.forward = partial(route, experts)
        tokens = torch.zeros(1, TRACED_TOKENS, dtype=torch.long, device="meta")
        attention.switch(model, ours=True)
        with torch.autograd.graph.saved_tensors_hooks(save, lambda _: tokens):
            save(attention.hidden_states(model, tokens, tokens, attend, recur))
        saved -= {parameter.untyped_storage() for parameter in model.parameters()}
        self.activations = sum(storage.nbytes() for storage in saved) / TRACED_TOKENS


def _on_meta_device(hf_config: Any, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        return loading.auto_class(hf_config).from_config(hf_config, dtype=dtype, trust_remote_code=False)


def check_compaction(config: Config) -> None:
    """Refuse a policy or a teacher whose architecture cannot evict tokens, before any weights are loaded."""
    for key, name in (("model.name", config.model.name), ("loss.teacher", config.loss.teacher)):
        if name and config.compaction.window_size:
            model = _on_meta_device(loading.load_model_config(name), torch.float32)
            probe.take_over(model)
            attention.switch(model, ours=not probe.obstacle_in_config(model))
            attention.require_fast_path(model, f"compaction.window_size is set for {key}")


class Estimate:
    """The bytes that each process needs. It holds some all the time, and some only while it trains or samples."""

    def __init__(self, config: Config, sizing: Sizing) -> None:
        self.config, self.on_gpu = config, sizing.gpus > 0
        self.device = "cuda" if self.on_gpu else "cpu"
        self.device_bytes = 1e9 * (sizing.gpu_gb if self.on_gpu else sizing.host_gb)
        self.dtype_name: str = config.model.dtype
        if self.dtype_name == "auto":
            self.dtype_name = "bfloat16" if sizing.bfloat16 else "float32"
        dtype = getattr(torch, self.dtype_name)
        self.model = model = Footprint(config, dtype)
        self.width = width = dtype.itemsize
        self.sharded = config.train.shard and config.train.ranks > 1

        # Lengths in tokens. `completion` is all that follows a prompt, and a supervised conversation is all prompt.
        infer, chat, prompt = config.infer, config.chat, sizing.prompt_tokens
        group_size, completion = infer.group_size, infer.max_new_tokens
        if config.data.messages_column:
            group_size = completion = 1
        elif chat.tools or chat.environment or config.environment.name or config.agent.on:
            episode = chat.max_tokens or prompt + chat.max_turns * completion  # for an agent, that is only a guess
            completion = max(completion, min(episode, model.context or episode) - prompt)
        self.prompt, self.longest_prompt = prompt, max(prompt, sizing.longest_prompt)
        self.group_size, self.completion = group_size, completion
        self.attended = min(completion, config.compaction.window_size or completion)  # of a completion
        self.context = self.longest_prompt + self.attended  # the most keys that a token sees
        rows = ceil(infer.prompts_per_step * group_size / config.train.ranks)
        self.step_tokens = self.longest_prompt + (rows - 1) // group_size * prompt + rows * completion  # of one rank

        # The model as a sampler or a reference holds it.
        quantized_width = {"nf4": 0.5625, "int8": 1}.get(config.model.quantize, width)
        frozen = width * model.weights - (width - quantized_width) * model.quantizable
        adapters = model.trained if config.lora.rank else 0
        float32_base = self.sharded or not adapters  # otherwise the base is frozen, and is its own reference
        optimizer = 8 * model.trained if config.train.optimizer == "adamw" else 0
        unsharded = {
            "weights": (4 * model.weights if float32_base else frozen) + 4 * adapters,
            "gradients": 4 * model.trained,
            "optimizer": optimizer,
            "reference": frozen if config.loss.kl_coef and float32_base else 0,
        }
        if config.loss.teacher:
            teacher = _on_meta_device(loading.load_model_config(config.loss.teacher), dtype)
            unsharded["teacher"] = width * teacher.num_parameters()
        shards = config.train.ranks if self.sharded else 1
        process = 0.8e9 if self.on_gpu else 0.55e9  # Python and the libraries; on a GPU, the context and the kernels
        if model.has_experts and width < 4 and not self.on_gpu:
            process += 0.3e9  # oneDNN keeps code for each shape of their matmuls
        self.trainer_held = {name: size / shards for name, size in unsharded.items()} | {"process": process}
        self.sampler_held = {"weights": frozen + width * adapters, "process": process}

        # Host memory. Loading beside a GPU makes a copy there, unless the weights stay as stored, mapped from files.
        self.sampler_host = loading_copy = frozen if config.model.quantize or width != model.stored_width else 0
        if float32_base:
            copies = model.loads_whole if self.sharded else model.stored_width != 4
            loading_copy = 4 * model.weights if copies else 0
        checkpoint = (4 * model.trained + optimizer) / config.train.ranks
        self.trainer_host = max(loading_copy, checkpoint)
        self.merging = (4 + model.stored_width % 4) * model.weights if adapters and config.lora.merge else 0

        self.sampler_passes = self.sufficient_cache = self.unlimited_cache = 0.0
        if infer.engine == "vllm":  # it keeps what it takes
            taken = infer.engine_kwargs.get("gpu_memory_utilization", VLLM_SHARE) * self.device_bytes
            self.sampler_held["vLLM's cache"] = infer.cache_gb * 1e9 or max(0, taken - frozen)
        elif config.eval.on or not config.data.messages_column:  # otherwise it samples nothing
            self._estimate_sampling()

    def _estimate_sampling(self) -> None:
        """Set `sampler_passes`, and two sizes of the cache: with which no sequence waits, and to which it can grow."""
        model, infer, evaluation, device = self.model, self.config.infer, self.config.eval, self.device
        rows, group_size = ceil(infer.prompts_per_step / infer.workers) * self.group_size, self.group_size
        if evaluation.on:  # it may have more sequences, and fewer for each prompt
            rows = max(rows, (evaluation.max_prompts or infer.batch_size) * evaluation.samples)
            group_size = min(group_size, evaluation.samples)
        rows = min(infer.batch_size, self.group_size if model.plain else rows)  # in flight
        prompts = rows if model.plain else ceil(rows / group_size)  # the plain forward has a copy for each row
        per_logit = 8 + 2 * self.width
        if _sorts_logits(infer) or (evaluation.on and _sorts_logits(evaluation)):
            per_logit += 28 if self.on_gpu else 16  # CUDA's sort carries indices, twice over

        # A pass works on one layer at a time: in a prefill its activations, and in decoding the rows' gathered pages.
        prefill_tokens = max(self.longest_prompt, min(PREFILL_TOKENS, prompts * self.prompt))
        prefill = prefill_tokens * model.activations / model.layers
        decode = rows * (self.context * model.keys_values / model.layers + model.vocabulary * per_logit)
        # CUDA graphs keep their memory apart. The factors are for the gaps that the allocator leaves.
        self.sampler_passes = 1.1 * (prefill + 2 * decode) if self.on_gpu else 1.2 * max(prefill, decode)

        page = PAGE_TOKENS[device]
        needed = rows * ceil(self.attended / page) + prompts * ceil(self.prompt / page) + self.longest_prompt / page
        grown = 0.0
        while grown < needed:
            grown = grown * POOL_GROWTH[device] + MORE_PAGES[device]
        # The engine gives recurrent states up to half of its limit. Every batch slot has one, filled or not, and a pass
        # makes new ones for its rows.
        self.sufficient_cache = needed * page * model.keys_values + 4 * rows * model.state
        self.unlimited_cache = grown * page * model.keys_values + (infer.batch_size + rows) * model.state

    def sampler_working(self, cache_limit: float) -> Parts:
        parts = {"cache": min(cache_limit, self.unlimited_cache), "passes": self.sampler_passes}
        new_weights = 0 if self.on_gpu else self.width * self.model.trained  # mapped while they are copied in
        return parts if total(parts) >= new_weights else {"new weights": new_weights}

    def trainer_working(self, segment_len: int) -> Parts:
        """What a rank needs for passes of `segment_len` tokens."""
        model, width, prompt, lora_rank = self.model, self.width, self.longest_prompt, self.config.lora.rank
        tokens = with_logits = prompt + self.completion  # the plain forward takes a whole row, with all its logits
        if not model.plain:
            tokens = min(segment_len, self.step_tokens)
            with_logits = min(tokens, lm_head.CHUNK_LOGITS[self.device] // model.vocabulary)
        # Each attention call keeps a copy of its prompt's keys and values. On a CPU, a call joins short completions.
        completions = self.group_size * self.completion  # of one prompt
        in_calls = min(tokens, completions * ceil(tokens / (prompt + completions)))
        calls = ceil(in_calls / max(self.completion, 1 if self.on_gpu else 256))
        # A segment also gets those before it, with their gradient. For an exact one, even evicted tokens' stay.
        kept = self.completion if self.config.train.segment_mode == "exact" else self.attended
        copies = (calls + 2) * prompt + 3 * max(0, kept - tokens)
        # The backward pass works on one layer more. The mask, and scores that no kernel hides, are quadratic.
        per_token = model.activations * (1 + 1 / model.layers) + self.context * (model.scores + width)
        # The allocator leaves gaps between short-lived tensors, and each adapter makes three more of those.
        gaps = 1.1 if self.on_gpu else 1.7 if lora_rank else 1.2
        parts = {
            "activations": gaps * tokens * per_token,
            "logits": gaps * with_logits * model.vocabulary * (8 + 2 * width),
            "keys and values": gaps * copies * model.keys_values,
        }
        if not lora_rank and (width < 4 or self.sharded or self.on_gpu):  # otherwise it goes straight into its place
            parts["output layer's gradient"] = (4 + width % 4) * model.output
        if self.sharded:
            layer, outside = model.in_layers / model.layers, model.weights - model.in_layers
            parts["gathered weights"] = width * (outside + 2 * layer)  # this layer and the next
            if not lora_rank:
                # A layer's gradients on their way out. At the end all that is outside the layers is reduced at once,
                # in the room that the activations had.
                parts["gathered weights"] += 8 * layer + max(0, (4 + width) * outside - parts["activations"])
        elif width < 4:
            parts["cast weights"] = width * model.trained
        return parts


def _sorts_logits(settings: InferConfig | EvalConfig) -> bool:
    return settings.temperature > 0 and settings.top_p < 1 and not settings.top_k


class Plan(Section):
    """Who shares a device, and the sizes that the trainer and the samplers go by."""

    shares_device: bool  # samplers are on the ranks' GPUs, or all are on CPUs
    shares_gpu: bool
    take_turns: bool  # on-policy on a shared GPU: a side has its working memory only during its turn
    samplers: int  # the most on one device
    segment_len: int = 0
    max_segment_len: int = 0  # a resume keeps its automatic length if that is no more than this
    cache_gb: float = 0  # each sampler's limit. With 0 the GPU is its own, or there is none, and it measures.

    @staticmethod
    def without_sizes(config: Config, sizing: Sizing) -> "Plan":
        """This follows how run.py deals the GPUs."""
        workers, spare = _workers(config), max(0, sizing.gpus - config.train.ranks)
        shared = workers > 0 and not spare
        shares_gpu = shared and sizing.gpus > 0
        return Plan(
            shares_device=shared,
            shares_gpu=shares_gpu,
            take_turns=shares_gpu and config.infer.max_staleness == 0,
            samplers=ceil(workers / (spare or sizing.gpus or sizing.nodes)),
        )

    @contextmanager
    def gpu_turn(self, config: Config, worker: int | None = None) -> Iterator[None]:
        """If the sides take turns, hold a sampler's lock. The trainer gives no `worker`, and holds all of them.

        Free the working memory before the block ends. The run's files mostly keep the sides apart already. The locks
        also cover an evaluation after a resume, which may be due while the trainer finds its rollouts waiting.
        """
        side, workers = ("trainer", range(config.infer.workers)) if worker is None else ("sampler", [worker])
        with ExitStack() as locks:
            if self.take_turns:
                for number in workers:
                    message = f"{side}: waiting for the other side to free the GPU"
                    locks.enter_context(RunDir(config).lock(f"turn-{number}", message))
            yield


class Place(NamedTuple):
    """A GPU, or a node's host memory."""

    needed: float
    available: float
    savings: Parts  # the most that each change of a setting would save here, at no cost but time


class Budget:
    """One device, divided. Each side always holds its weights, and the pass and the caches get what is left."""

    def __init__(self, config: Config, sizing: Sizing) -> None:
        self.config, self.sizing = config, sizing
        self.plan = plan = Plan.without_sizes(config, sizing)
        self.estimate = estimate = Estimate(config, sizing)
        size, samplers = estimate.device_bytes, plan.samplers
        ranks = 1 if estimate.on_gpu else ceil(config.train.ranks / sizing.nodes)  # on the device
        not_for_pass = ranks * total(estimate.trainer_held)
        samplers_hold, samplers_work = samplers * total(estimate.sampler_held), samplers * estimate.sampler_passes
        for_caches = USABLE * size - samplers_hold - samplers_work
        if plan.shares_device:
            for_caches -= not_for_pass
            not_for_pass += samplers_hold

        def pass_bytes(length: int) -> float:
            return ranks * total(estimate.trainer_working(length))

        def longest_pass(usable: float, most: int) -> int:
            lengths = range(SHORTEST_PASS, most + SHORTEST_PASS, SHORTEST_PASS)
            return SHORTEST_PASS * max(1, bisect_right(lengths, usable * size - not_for_pass, key=pass_bytes))

        at_once = plan.shares_device and samplers_work and not plan.take_turns  # both sides work on the device
        if at_once:  # the caches come first, but get no more than half
            half = max(0, for_caches - pass_bytes(SHORTEST_PASS)) / 2
            automatic = min(samplers * estimate.sufficient_cache / CACHE_SHARE, half)
            not_for_pass += samplers_work + (samplers * config.infer.cache_gb * 1e9 or automatic)
        useful = estimate.step_tokens
        if not estimate.on_gpu:  # where a longer pass gains only by not running a cut row twice
            useful = min(useful, max(FASTEST_CPU_PASS, estimate.longest_prompt, estimate.completion))
        setting = config.train.segment_len
        plan.segment_len = longest_pass(USABLE, useful) if setting == "auto" else setting
        plan.max_segment_len = longest_pass(USABLE_ON_RESUME, 2**24)
        if at_once:
            for_caches -= pass_bytes(plan.segment_len)
        automatic = max(CACHE_SHARE * for_caches, LEAST_CACHE * size) / max(1, samplers)
        plan.cache_gb = config.infer.cache_gb or automatic / 1e9

        self.trainer_working = estimate.trainer_working(plan.segment_len)
        self.sampler_working = estimate.sampler_working(plan.cache_gb * 1e9)
        self.trainer = estimate.trainer_held | self.trainer_working
        self.sampler = estimate.sampler_held | self.sampler_working

    def places(self) -> dict[str, Place]:
        """Where the run could run out of memory, GPUs first."""
        config, estimate, plan, nodes = self.config, self.estimate, self.plan, self.sizing.nodes
        size, ranks = estimate.device_bytes, ceil(config.train.ranks / nodes)  # on a node
        trainer, samplers = total(self.trainer), plan.samplers * total(self.sampler)
        trainer_works, samplers_work = total(self.trainer_working), plan.samplers * total(self.sampler_working)
        shorter_pass = trainer_works - total(estimate.trainer_working(SHORTEST_PASS))
        of_trainer = {f'Lower train.segment_len (now {plan.segment_len}) or set it to "auto"': shorter_pass}
        of_samplers = {f"Lower infer.batch_size (now {config.infer.batch_size}) or infer.cache_gb": samplers_work}

        # The first rank merges the adapters at the end, in the room that it needed before.
        merging = max(0, estimate.merging - (estimate.trainer_host if estimate.on_gpu else trainer_works))
        of_host = {"Set lora.merge to false": merging}
        if not estimate.on_gpu:
            return {
                "host memory": Place(ranks * trainer + samplers + merging, size, of_trainer | of_samplers | of_host)
            }

        places = {}
        if plan.shares_gpu:
            overlap = min(trainer_works, samplers_work)
            idle = overlap if plan.take_turns else 0
            savings = of_trainer | of_samplers | {"Set infer.max_staleness to 0": overlap - idle}
            if plan.take_turns:  # only the side that needs more counts, and only down to what the other needs
                larger = of_trainer if trainer_works > samplers_work else of_samplers
                savings = {way: min(saved, abs(trainer_works - samplers_work)) for way, saved in larger.items()}
            places["a shared GPU"] = Place(trainer + samplers - idle, size, savings)
        else:
            places["a rank's GPU"] = Place(trainer, size, of_trainer)
            if samplers:
                places["a sampler's GPU"] = Place(samplers, size, of_samplers)
        host = ranks * (estimate.trainer_host + CUDA_HOST_BYTES) + merging
        host += ceil(_workers(config) / nodes) * (estimate.sampler_host + CUDA_HOST_BYTES)
        return places | {"host memory": Place(host, self.sizing.host_gb * 1e9, of_host)}

    def report(self) -> str:
        """The table of `run.py --check`, and any warnings."""
        lines = [
            f"Memory in GB, estimated for {self.estimate.dtype_name}, prompts of {self.estimate.prompt} tokens and "
            f"completions of {self.estimate.completion}, with passes of {self.plan.segment_len}:"
        ]
        sides = {"trainer, each rank": self.trainer}
        if self.plan.samplers:
            sides["sampler, each worker"] = self.sampler
        for side, parts in sides.items():
            listed = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items() if size >= 0.05e9)
            lines.append(f"  {side}: {total(parts) / 1e9:.1f} ({listed})")
        for name, place in self.places().items():
            lines.append(f"  {name}: {place.needed / 1e9:.1f} of {place.available / 1e9:.1f}")
        if self.plan.take_turns:
            lines.append("  The sides take turns on the GPU.")
        return "\n".join(lines + self.warnings())

    def warnings(self) -> list[str]:
        """Each names the settings that cost only time, if they can save enough, or else how to shrink the model."""
        warnings = []
        for name, (needed, available, savings) in self.places().items():
            if needed > available:
                ways = " ".join(f"{way} to save up to {n / 1e9:.2g} GB." for way, n in savings.items() if n > 0)
                if needed - total(savings) > available:
                    ways = smaller_model(self.config, trains=name != "a sampler's GPU")
                warnings.append(
                    f"Warning: the run will not fit in {name}, by {(needed - available) / 1e9:.2g} GB. {ways}"
                )
        return warnings


def make_plan(config: Config, prompt_lengths: list[int] | None = None) -> Plan:
    """Only the launcher has `prompt_lengths`."""
    sizing, by_hand = Sizing.find(config, prompt_lengths), prompt_lengths is None
    plan, automatic_pass = Plan.without_sizes(config, sizing), config.train.segment_len == "auto"
    # What is free of a GPU with several processes depends on how far the others have come, so we must divide it.
    divides_gpu = sizing.gpus and (plan.shares_gpu or plan.samplers > 1) and not config.infer.cache_gb
    if not (automatic_pass or divides_gpu):
        return plan
    budget = Budget(config, sizing)
    gpu, *_ = budget.places().values()
    if not divides_gpu or (by_hand and gpu.needed > gpu.available):  # then the trainer must be on another machine
        budget.plan.cache_gb = 0
    if automatic_pass and not by_hand:
        for warning in budget.warnings():
            log(warning)
    return budget.plan


def plan_run(config: Config, prompt_lengths: list[int]) -> dict[str, str]:
    """For run.py: the environment variable that passes the plan to both sides."""
    return {PLAN: make_plan(config, prompt_lengths).model_dump_json()}


def report(config: Config, prompt_lengths: list[int]) -> str:
    """For `run.py --check`."""
    return Budget(config, Sizing.find(config, prompt_lengths)).report()


def load_plan(config: Config) -> Plan:
    return Plan.model_validate_json(os.environ[PLAN]) if PLAN in os.environ else make_plan(config)


def trainer_plan(config: Config, ranks: int) -> Plan:
    """With a number for `train.segment_len`. Call it on one rank."""
    plan = load_plan(config.model_copy(update={"train": config.train.model_copy(update={"ranks": ranks})}))
    setting = config.train.segment_len
    plan.segment_len = _choose_size(config, "trainer", "segment_len", setting, plan.segment_len, plan.max_segment_len)
    if setting == "auto":
        log(f"trainer: a pass has up to {plan.segment_len} tokens.")
    return plan


def sampler_plan(config: Config, worker: int) -> Plan:
    """With a number for `infer.cache_gb`. Call it once the model is loaded."""
    plan = load_plan(config)
    if plan.cache_gb:
        log(f"sampler: its GPU is shared, which leaves {plan.cache_gb:.3g} GB for its cache.")
    on_gpu = torch.cuda.is_available()
    free = plan.cache_gb or free_cache_gb(torch.device("cuda" if on_gpu else "cpu"), config.infer.workers)
    setting = config.infer.cache_gb or "auto"
    plan.cache_gb = _choose_size(config, f"sampler-{worker}", "cache_gb", setting, round(free, 3), 1.2 * free)
    return plan


@retried
def _choose_size(config: Config, name: str, key: str, setting: float | str, planned: float, most: float) -> Any:
    """The setting, or for "auto" the planned size. A resume keeps its automatic size, if that is no more than `most`.

    The length of a pass changes the rounding, and a detached gradient. A full cache changes the sampler's batches, and
    so its rounding. A resumed run must come out as an uninterrupted one would, so cache/NAME.json records the size.
    """
    path, automatic = config.output_dir / "cache" / f"{name}.json", setting == "auto"
    # With no checkpoint, the record may be of a start that did not fit, with other settings or even another model.
    if automatic and path.exists() and RunDir(config).checkpointed_step():
        stored = read_json(path, "Delete it.")
        if stored["automatic"]:
            if stored[key] <= most:
                return stored[key]
            log(f"{name}: {key} is now {planned:g}. The {stored[key]:g} of before would no longer fit.")
    size = planned if automatic else setting
    write_json(path, {key: size, "automatic": automatic})
    return size


def smaller_model(config: Config, trains: bool) -> str:
    """What to do if the weights, and what training keeps for each, are too much."""
    adapters, sharded = config.lora.rank, config.train.shard and config.train.ranks > 1
    helps = {
        "set lora.rank (now 0) to train adapters": trains and not adapters,
        'set model.quantize to "nf4"': adapters and config.model.quantize != "nf4" and not sharded,
        f"use train.shard with more train.ranks (now {config.train.ranks})": trains and not config.model.quantize,
        "set loss.kl_coef to 0": trains and config.loss.kl_coef and (sharded or not adapters),
        "choose a smaller loss.teacher": trains and config.loss.teacher,
        f"lower infer.workers (now {config.infer.workers})": not trains and config.infer.workers > 1,
        "choose a smaller model.name.": True,
    }
    return ", or ".join(way for way in helps if helps[way]).capitalize()


def _workers(config: Config) -> int:
    return 0 if config.data.fake else config.infer.workers


def free_cache_gb(device: torch.device, workers: int = 1) -> float:
    """What a cache may take of the memory that is free now.

    The rest is for passes. On a CPU it is also for the trainer, and `workers` samplers share the host.
    """
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return CACHE_SHARE * (torch.cuda.mem_get_info(device)[0] + unused) / 1e9
    return 0.5 * host_memory()[1] / workers / 1e9


def empty_cache() -> None:
    """Return to the driver the GPU memory that torch keeps for tensors to come."""
    gc.collect()
    torch.cuda.empty_cache()


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Total and free bytes, within the limits of this process's cgroup and of those above it (Docker, Slurm)."""
    # For cgroups v2 and v1, by controller: the file with the limit, and the line of memory.stat with the use.
    files = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
    size, free, *_ = psutil.virtual_memory()
    with suppress(FileNotFoundError):  # not Linux
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            own = Path(name.lstrip("/"))
            for group in (own, *own.parents):  # a container sees its own group at the root, and not under its name
                folder = root / "sys/fs/cgroup" / controller / group
                with suppress(KeyError, OSError, ValueError):  # another controller, no such file, or a limit of "max"
                    limit_file, used = files[controller]
                    limit = int((folder / limit_file).read_text())
                    size = min(size, limit)
                    counts = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                    free = min(free, max(0, limit - int(counts[used])))
    return size, min(size, free)
