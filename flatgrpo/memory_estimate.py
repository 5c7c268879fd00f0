"""The bytes that one process of each side needs at its peak, if every completion is as long as it may be.

No weights are read. The model is built on the meta device and run there on a few tokens, which shows what its layers
keep of each. The constants for a CPU come from measured runs. Those for a GPU are guesses.

Axes: T tokens, H query heads, Hkv key/value heads, D head size.
"""

import inspect
import math
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from flatgrpo.config import Config, EvalConfig, InferConfig, truncates
from flatgrpo.model import attention, export, layers, lm_head, loading, lora, probe, quantize, vision
from flatgrpo.model.recurrent import RecurrentLayer
from flatgrpo.model.source import ModelSource

# How the two sides allocate. They import these, so that the estimate cannot drift from them and imports neither.
PAGE_TOKENS = {"cpu": 16, "cuda": 128}  # in a page of the KV cache. FlexAttention wants large blocks.
POOL_GROWTH = {"cpu": 1.25, "cuda": 2.0}  # of that cache. A GPU must make its kernels and graphs again each time.
MORE_PAGES = {"cpu": 8, "cuda": 128}  # on top of each growth
PREFILL_TOKENS = 2048  # in one prefill pass of the engine
VLLM_SHARE = 0.3  # of its device, unless infer.engine_kwargs says otherwise
BLOCK_TOKENS = 256  # on a CPU, the trainer joins short completions into attention calls of about this size

PROCESS_BYTES = {"cpu": 0.55e9, "cuda": 0.8e9}  # Python and the libraries; on a GPU, the context and the kernels
ONE_DNN_BYTES = {"trainer": 0.5e9, "sampler": 0.1e9}  # a CPU keeps code for the last 1,024 shapes of bfloat16 matmul
FRAGMENTATION = {"cpu": 1.2, "cuda": 1.1}  # what the allocator holds for each byte of short-lived tensors
FRAGMENTATION_WITH_LORA = {"cpu": 1.7, "cuda": 1.1}  # each adapter makes and drops three more tensors
QUANTIZED_BYTES = {"nf4": 0.5625, "int8": 1.0}  # of a weight
SORT_BYTES = {"cpu": 16, "cuda": 28}  # of a logit, where top-p has no top-k. CUDA's sort carries indices, twice over.
KEPT_PER_CHANNEL = 1.3  # values that a gated MLP keeps for backward, for each channel into and out of its matrices
TRACED_TOKENS = 256  # recurrent layers pad to chunks of up to this many
MERGING = "merging the adapters"

Parts = dict[str, float]  # bytes, by the name that `run.py --check` shows


class Footprint:
    """What a model weighs, and what it keeps of each token, when it computes in `dtype`.

    It is frozen, unless `config` says what is trained.
    """

    def __init__(self, name: str, dtype: torch.dtype, config: Config | None = None) -> None:
        hf_config = loading.load_model_config(name)
        text = hf_config.get_text_config()
        self.stored_width: int = getattr(hf_config.dtype, "itemsize", 4)  # bytes of a weight in its files
        self.layers, self.vocabulary = getattr(text, "num_hidden_layers", 1), text.vocab_size
        self.context = loading.context_length(hf_config)
        # A sharded rank cannot read just its own slices of adapters, or of a quantised checkpoint.
        self.loads_whole = len(ModelSource(name).chain()) > 1 or bool(getattr(hf_config, "quantization_config", None))

        with torch.device("meta"), torch.random.fork_rng([]):
            model = loading.auto_class(hf_config).from_config(hf_config, dtype=dtype, trust_remote_code=False).eval()
            probe.take_over(model)
            tower, output = vision.tower_parameters(model), model.get_output_embeddings().weight
            outside = tower | {output, model.get_input_embeddings().weight}
            linear = {layer.weight for layer in model.modules() if isinstance(layer, nn.Linear | Conv1D)} - outside
            # Counts of weights:
            self.weights: int = model.num_parameters()  # without adapters
            self.quantizable = sum(layer.weight.numel() for layer in quantize.chosen(model))
            self.output: int = output.numel()  # in the output layer
            self.outside = sum(weight.numel() for weight in outside)  # in that, the embeddings and a vision tower
            for parameter in model.parameters():
                parameter.requires_grad_(config is not None and (config.train.vision or parameter not in tower))
            if config and config.lora.rank:
                lora.add(model, config, dtype)
            self.trained: int = model.num_parameters(only_trainable=True)
        self.has_experts = bool(layers.fused_experts(model))
        self.plain = probe.obstacle_in_config(model) is not None  # it runs on the plain forward

        # Bytes. These are an ordinary transformer's, for a model that cannot be traced.
        self.activations = KEPT_PER_CHANNEL * dtype.itemsize * sum(sum(weight.shape) for weight in linear)  # a token
        self.keys_values: float = 2 * dtype.itemsize * self.layers * output.shape[1]  # a token
        self.scores = 0  # a pair of tokens, where attention cannot be fused
        self.state = 0  # a sequence, in recurrent layers
        if not self.plain:
            with suppress(Exception):  # code that reads a tensor's values cannot run on the meta device
                self._trace(model)
        elif model.config._attn_implementation == "eager":
            self.scores = 8 * self.layers * getattr(text, "num_attention_heads", 0)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _trace(self, model: PreTrainedModel) -> None:
        """Run the layers, and add up what autograd keeps."""
        saved: set[torch.UntypedStorage] = set()
        keys_values = scores = state = 0

        def save(*tensors: Tensor) -> None:
            saved.update(x.untyped_storage() for x in tensors)

        def attend(layer: attention.Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:  # [1, H or Hkv, T, D]
            nonlocal keys_values, scores
            keys_values += key.nbytes + value.nbytes
            if layer.softcap:
                scores += query.shape[1] * (8 + query.itemsize % 4)  # the capped scores, their softmax, and its cast
            output = value.new_empty(1, TRACED_TOKENS, query.shape[1], value.shape[3]).requires_grad_().transpose(1, 2)
            save(query, key, value, output)  # as a fused kernel does. The meta device has none.
            return output

        def recur(layer: RecurrentLayer, x: Tensor) -> Tensor:
            nonlocal state
            output, after = layer.run(x)
            state += sum(part.nbytes for part in after)
            return output

        def route(experts: nn.Module, x: Tensor, chosen: Tensor, *_: Tensor) -> Tensor:  # [T, hidden], [T, top k]
            channels = sum(sum(weight.shape[1:]) for weight in experts.parameters(recurse=False) if weight.ndim == 3)
            save(x.new_empty(chosen.numel(), round(KEPT_PER_CHANNEL * channels)))
            return x.clone()

        for name in layers.fused_experts(model):  # where a token goes depends on its values
            experts = model.get_submodule(name.rpartition(".")[0])
            if len(inspect.signature(experts.forward).parameters) > 1:  # Llama 4's take every token, and so can run
                experts.forward = partial(route, experts)
        tokens = torch.zeros(1, TRACED_TOKENS, dtype=torch.long, device="meta")
        layers.fuse_gelu(model)
        attention.switch(model, ours=True)
        with torch.autograd.graph.saved_tensors_hooks(save, lambda _: tokens):
            save(attention.hidden_states(model, tokens, tokens, attend, recur))
        saved -= {parameter.untyped_storage() for parameter in model.parameters()}
        self.activations = sum(storage.nbytes() for storage in saved) / TRACED_TOKENS
        self.keys_values, self.scores, self.state = keys_values / TRACED_TOKENS, scores, state


class Need:
    """The bytes of one process."""

    def __init__(self, held: Parts, working: Parts, on_host: Parts) -> None:
        self.held_parts, self.working_parts = held, working
        self.held = sum(held.values())  # on its device, all the time
        self.working = sum(working.values())  # on its device, while it trains or samples
        self.on_host = on_host  # in host memory at other moments, one at a time
        self.total = self.held + self.working


class Estimate:
    """What the trainer and a sampler need for one config, on a "cpu" or "cuda" device of `device_bytes`."""

    def __init__(
        self, config: Config, device: str, device_bytes: float, dtype: torch.dtype, prompt: int, longest_prompt: int
    ) -> None:
        self.config, self.device, self.device_bytes, self.on_gpu = config, device, device_bytes, device == "cuda"
        self.width = dtype.itemsize
        self.model = model = Footprint(config.model.name, dtype, config)
        self.teacher_weights = Footprint(config.loss.teacher, dtype).weights if config.loss.teacher else 0

        # The model as a sampler or a reference holds it.
        saved_width = self.width - QUANTIZED_BYTES.get(config.model.quantize, self.width)
        self.frozen_bytes = self.width * model.weights - saved_width * model.quantizable
        # Loading that makes a copy on the host, unless it stays as stored and so is only mapped from its files.
        self.copied_bytes = self.frozen_bytes if config.model.quantize or self.width != model.stored_width else 0

        # Lengths in tokens. `completion` is all that follows a prompt, and a supervised conversation is all prompt.
        infer, chat = config.infer, config.chat
        self.prompt, self.longest_prompt = prompt, max(prompt, longest_prompt)
        self.group_size, self.completion = infer.group_size, infer.max_new_tokens
        if config.data.messages_column:
            self.group_size = self.completion = 1
        elif chat.tools or chat.environment or config.environment.name:
            episode = chat.max_tokens or prompt + chat.max_turns * infer.max_new_tokens
            self.completion = max(infer.max_new_tokens, min(episode, model.context or episode) - prompt)
        self.attended = min(self.completion, config.compaction.window_size or self.completion)  # of a completion
        self.context = self.longest_prompt + self.attended  # the most keys that a token sees
        rows = math.ceil(infer.prompts_per_step * self.group_size / config.train.ranks)
        other_prompts = math.ceil(rows / self.group_size) - 1
        self.step_tokens = self.longest_prompt + other_prompts * prompt + rows * self.completion  # of one rank

    def trainer(self, segment_len: int) -> Need:
        """One rank, with passes of `segment_len` tokens."""
        config, model, width = self.config, self.model, self.width
        shards = config.train.ranks if config.train.shard else 1
        sharded, adapters = shards > 1, model.trained if config.lora.rank else 0
        float32_base = sharded or not adapters  # otherwise the base is frozen, and is its own reference
        unsharded = {
            "weights": (4 * model.weights if float32_base else self.frozen_bytes) + 4 * adapters,
            "gradients": 4 * model.trained,
            "optimizer": 8 * model.trained if config.train.optimizer == "adamw" else 0,
            "reference": self.frozen_bytes if config.loss.kl_coef and float32_base else 0,
            "teacher": width * self.teacher_weights,
        }
        held = {name: size / shards for name, size in unsharded.items()} | self._process("trainer")

        fragmentation = (FRAGMENTATION_WITH_LORA if adapters else FRAGMENTATION)[self.device]
        working = {name: fragmentation * size for name, size in self._trainer_pass(segment_len).items()}
        # On a CPU in float32 and unsharded, this gradient goes straight into its place.
        if not adapters and (width < 4 or sharded or self.on_gpu):
            working["output layer's gradient"] = (4 + width % 4) * model.output
        layer = (model.weights - model.outside) / model.layers
        if sharded:
            gathered = width * (model.outside + 2 * layer)  # what is outside the layers, this layer and the next
            if not adapters:
                # A layer's gradients on their way out. At the end all that is outside the layers is reduced at once,
                # in the room that the activations had.
                gathered += 8 * layer + max(0, (4 + width) * model.outside - working["activations"])
            working["gathered weights"] = gathered
        elif width < 4:
            working["cast weights"] = width * model.trained
        if config.infer.max_staleness and not self.on_gpu and (sharded or width < 4):
            # One file of cast or gathered weights, beside the next step's passes. A rank also sends its own slices.
            by_layers = not adapters and (sharded or width * model.weights > export.LARGE)
            in_file = max(model.output, layer) if by_layers else model.trained
            working["publishing"] = width * in_file * (2 if sharded else 1)

        on_host = {"loading": 0.0, MERGING: 0.0}
        if sharded:  # a rank reads only its own slices, if it can
            on_host["loading"] = 4 * model.weights if model.loads_whole else 0
        elif self.on_gpu and adapters:
            on_host["loading"] = self.copied_bytes
        elif self.on_gpu and model.stored_width != 4:
            on_host["loading"] = 4 * model.weights
        if self.on_gpu:  # torch keeps its copy of every tensor until the rank's file is whole
            on_host["a checkpoint"] = (4 * model.trained + unsharded["optimizer"]) / config.train.ranks
        if adapters and config.lora.merge:
            on_host[MERGING] = (4 + model.stored_width % 4) * model.weights
        return Need(held, working, on_host)

    def _trainer_pass(self, segment_len: int) -> Parts:
        """What grows with the tokens of a pass."""
        model, prompt, completion = self.model, self.longest_prompt, self.completion
        if model.plain:  # a whole row, with all its logits
            tokens = with_logits = prompt + completion
        else:
            tokens = min(segment_len, self.step_tokens)
            with_logits = min(tokens, lm_head.CHUNK_LOGITS[self.device] // model.vocabulary)
        # The backward pass works on one layer more. The mask, and scores that no kernel hides, are quadratic.
        per_token = model.activations * (1 + 1 / model.layers) + self.context * (model.scores + self.width)
        parts = {"activations": tokens * per_token, "logits": with_logits * model.vocabulary * (8 + 2 * self.width)}
        if model.plain:
            return parts

        # Each attention call keeps a copy of the keys and values before it. These counts are in tokens.
        group_tokens = self.group_size * completion
        call_tokens = completion if self.on_gpu else max(completion, BLOCK_TOKENS)
        calls = math.ceil(group_tokens / call_tokens)
        copies = calls * self.prompt * tokens / (self.prompt + group_tokens)
        if prompt + group_tokens > tokens:  # the group is cut, so a segment hands its keys and values on
            earlier = max(0, self.attended - tokens)
            copies = max(copies, min(calls, math.ceil(tokens / call_tokens)) * prompt + earlier)
            exact = self.config.train.segment_mode == "exact"  # all of them then stay, and get a gradient
            copies += 2 * (prompt + max(0, completion - tokens)) if exact else prompt + earlier
        return parts | {"keys and values": copies * model.keys_values}

    def sampler(self, cache_limit: float) -> Need:
        """One sampler, whose cache may grow to `cache_limit` bytes."""
        config, model, infer = self.config, self.model, self.config.infer
        trained_bytes = self.width * model.trained
        held = {"weights": self.frozen_bytes + (trained_bytes if config.lora.rank else 0)} | self._process("sampler")
        # On a CPU, new weights are mapped while they are copied in.
        on_host: Parts = {"loading": self.copied_bytes} if self.on_gpu else {"new weights": trained_bytes}
        if infer.engine == "vllm":  # it keeps what it takes
            taken = infer.engine_kwargs.get("gpu_memory_utilization", VLLM_SHARE) * self.device_bytes
            return Need(held | {"cache": infer.cache_gb * 1e9 or max(0, taken - held["weights"])}, {}, on_host)
        if config.data.messages_column and not config.eval.on:  # it samples nothing
            return Need(held, {}, on_host)

        # A pass works on one layer at a time: in a prefill its activations, and in decoding the rows' gathered pages.
        rows, prompts = self._in_flight()
        prefill = (
            max(self.longest_prompt, min(PREFILL_TOKENS, prompts * self.prompt)) * model.activations / model.layers
        )
        sorts = _sorts_logits(infer) or (config.eval.on and _sorts_logits(config.eval))
        per_logit = 8 + 2 * self.width + (SORT_BYTES[self.device] if sorts else 0)
        decode = rows * (self.context * model.keys_values / model.layers + model.vocabulary * per_logit)
        passes = prefill + 2 * decode if self.on_gpu else max(prefill, decode)  # CUDA graphs keep theirs apart
        working = {"cache": min(cache_limit, self.unlimited_cache()), "passes": FRAGMENTATION[self.device] * passes}
        return Need(held, working, on_host)

    def sufficient_cache(self) -> float:
        """The least limit on the cache with which no sequence waits for pages."""
        rows, pages = self._pages()
        paged, state = pages * PAGE_TOKENS[self.device] * self.model.keys_values, self.model.state
        # The engine gives recurrent states up to half of the limit.
        return max(paged + min(paged, 2 * self.config.infer.batch_size * state), 4 * rows * state)

    def unlimited_cache(self) -> float:
        """The size that the cache reaches with no limit. It is larger, since the cache grows in jumps."""
        (rows, needed), pages = self._pages(), 0
        while pages < needed:
            pages = math.ceil(pages * POOL_GROWTH[self.device]) + MORE_PAGES[self.device]
        # Every batch slot has a recurrent state, filled or not, and a pass makes new ones for its rows.
        states = self.config.infer.batch_size + rows
        return pages * PAGE_TOKENS[self.device] * self.model.keys_values + states * self.model.state

    def _pages(self) -> tuple[int, int]:
        """The most sequences at once, and their pages."""
        own, shared, longest = (
            math.ceil(tokens / PAGE_TOKENS[self.device]) for tokens in (self.attended, self.prompt, self.longest_prompt)
        )
        rows, prompts = self._in_flight()
        return rows, rows * (own + shared) if self.model.plain else rows * own + prompts * shared + longest

    def _in_flight(self) -> tuple[int, int]:
        """The most sequences and the most prompts that a sampler has at once, in a step or in an evaluation."""
        infer, evaluation = self.config.infer, self.config.eval
        jobs = [(infer.prompts_per_step, self.group_size)]
        if evaluation.on:
            jobs.append((evaluation.max_prompts or infer.batch_size * infer.workers, evaluation.samples))
        found = []
        for prompts, group_size in jobs:
            groups = 1 if self.model.plain else math.ceil(prompts / infer.workers)
            rows = min(infer.batch_size, groups * group_size)
            found.append((rows, math.ceil(rows / group_size)))
        return max(found)

    def _process(self, side: str) -> Parts:
        many_shapes = not self.on_gpu and self.width < 4 and self.model.has_experts  # a new one in almost every matmul
        return {"process": PROCESS_BYTES[self.device] + (ONE_DNN_BYTES[side] if many_shapes else 0)}


def _sorts_logits(settings: InferConfig | EvalConfig) -> bool:
    return settings.temperature > 0 and truncates(settings) and not settings.top_k
