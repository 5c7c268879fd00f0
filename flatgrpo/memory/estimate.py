"""The bytes that one process of each side needs at its peak, if every completion is as long as it may be.

benchmarks/memory_estimate.py compares this with real runs.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from flatgrpo.config import Config, EvalConfig, InferConfig, truncates
from flatgrpo.memory import footprint
from flatgrpo.memory.facts import Facts
from flatgrpo.memory.footprint import Footprint
from flatgrpo.model import export as saving, lm_head as head

PROCESS = {"cpu": 0.55e9, "cuda": 0.8e9}  # Python and the libraries; on a GPU, the context and the kernels
CUDA_ON_HOST = 2e9
ONE_DNN = {"trainer": 0.5e9, "sampler": 0.1e9}  # a CPU keeps code for the last 1,024 shapes of bfloat16 matmul
SCATTER = {"cpu": 1.2, "cuda": 1.1}  # what the allocator holds for each byte of short-lived tensors
SCATTER_WITH_LORA = {"cpu": 1.7, "cuda": 1.1}  # each adapter makes and drops three more
QUANTISED = {"nf4": 0.5625, "int8": 1.0}  # bytes a weight
SORTING = {"cpu": 16, "cuda": 28}  # bytes a logit, where top-p has no top-k. CUDA's sort carries indices, twice over.
PAGE_TOKENS = {"cpu": 16, "cuda": 128}  # FlexAttention wants large blocks
POOL_GROWTH = {"cpu": 1.25, "cuda": 2.0}  # on a GPU, the kernels and the graphs are made again each time
MORE_PAGES = {"cpu": 8, "cuda": 128}
PREFILL_TOKENS, BLOCK_TOKENS, VLLM_SHARE = 2048, 256, 0.3  # as in passes.py, context.py and vllm_engine.py
CACHE, MERGING, FINAL = "cache", "merging the adapters", "writing the model"
Parts = dict[str, float]


@dataclass
class Need:
    held: Parts  # all the time
    working: Parts  # while it trains or samples
    on_host: Parts  # at other moments, one at a time

    def peak(self, on_gpu: bool) -> float:
        """On its device."""
        return sum(self.held.values()) + max(sum(self.working.values()), 0 if on_gpu else max(self.on_host.values()))


@dataclass
class Job:
    """A run, as far as its memory goes."""

    config: Config
    facts: Facts

    @cached_property
    def model(self) -> Footprint:
        return footprint.measure(self.config.model.name, self.facts.dtype(self.config), self.config)

    @cached_property
    def teacher(self) -> Footprint | None:
        name = self.config.loss.teacher
        return footprint.measure(name, self.facts.dtype(self.config)) if name else None

    @property
    def device(self) -> str:
        return "cuda" if self.facts.gpus else "cpu"

    @property
    def width(self) -> int:
        """Of the compute type, in bytes."""
        return self.facts.dtype(self.config).itemsize

    def process_bytes(self, side: str) -> float:
        """Experts meet a new shape in almost every matmul."""
        return PROCESS[self.device] + ONE_DNN[side] * (self.device == "cpu" and self.width < 4 and self.model.experts)

    @property
    def group_size(self) -> int:
        return 1 if self.config.data.messages_column else self.config.infer.group_size

    @property
    def longest_prompt(self) -> int:
        return max(self.facts.longest_prompt, self.facts.prompt_tokens)

    @property
    def completion(self) -> int:
        """The most tokens after a prompt. A given conversation counts as a prompt."""
        config, chat = self.config, self.config.chat
        if config.data.messages_column:
            return 1
        if not (chat.tools or chat.environment or config.environment.name):
            return config.infer.max_new_tokens
        row = chat.max_tokens or self.facts.prompt_tokens + chat.max_turns * config.infer.max_new_tokens
        return max(config.infer.max_new_tokens, min(row, self.model.context or row) - self.facts.prompt_tokens)

    @property
    def seen(self) -> int:
        """The most of those that a token attends to."""
        return min(self.completion, self.config.compaction.window_size or self.completion)

    @property
    def step_tokens(self) -> int:
        """That one rank runs."""
        rows = math.ceil(self.config.infer.prompts_per_step * self.group_size / self.config.train.ranks)
        prompts = self.longest_prompt + (math.ceil(rows / self.group_size) - 1) * self.facts.prompt_tokens
        return prompts + rows * self.completion

    @property
    def frozen_bytes(self) -> float:
        """Of the model as a sampler or a reference holds it."""
        saved = self.width - QUANTISED.get(self.config.model.quantize, self.width)
        return self.width * self.model.weights - saved * self.model.linear

    @property
    def copied_bytes(self) -> float:
        """Of those, what loading makes on the host. Weights that stay as stored are only mapped from their files."""
        return self.frozen_bytes * bool(self.config.model.quantize or self.width != self.model.stored)

    @property
    def dequantised_bytes(self) -> int:
        """A pass holds one matrix at a time."""
        return self.width * self.model.largest * bool(self.config.model.quantize)


def trainer(job: Job, segment_len: int) -> Need:
    config, model, teacher, width, on_gpu = job.config, job.model, job.teacher, job.width, job.device == "cuda"
    shares, adapters = config.train.ranks if config.train.shard else 1, model.trained if config.lora.rank else 0
    masters = shares > 1 or not adapters
    own_reference = config.loss.kl_coef > 0 and masters
    whole = {
        "weights": (4 * model.weights if masters else job.frozen_bytes) + 4 * adapters,
        "gradients": 4 * model.trained,
        "optimizer": 8 * model.trained * (config.train.optimizer == "adamw"),
        "reference": job.frozen_bytes * own_reference,
        "teacher": width * teacher.weights if teacher else 0,
    }
    held = {name: size / shares for name, size in whole.items()} | {"process": job.process_bytes("trainer")}

    scatter = (SCATTER_WITH_LORA if adapters else SCATTER)[job.device]
    working = {name: scatter * size for name, size in _pass(job, segment_len).items()}
    # In float32 and unsharded, the output layer's gradient goes straight into its place.
    if not adapters and (width < 4 or shares > 1 or on_gpu):
        working["output layer's gradient"] = (4 + width % 4) * model.output
    layer = (model.weights - model.outside) / model.layers
    if shares > 1:  # what is outside the layers, this layer and the next, and the gradients on their way out
        working["gathered weights"] = width * (model.outside + 2 * layer) + (0 if adapters else 8 * layer)
        if not adapters:  # at the end, all outside the layers is reduced at once, in the room that activations had
            working["gathered weights"] += max(0, (4 + width) * model.outside - working["activations"])
    else:
        working["cast weights"] = width * model.trained * (width < 4) + job.dequantised_bytes

    def one_file(size: int) -> float:  # the copy that writing weights of `size` bytes takes on the host
        by_layers = not adapters and (shares > 1 or size * model.weights > saving.LARGE)
        entries = max(model.output, layer) if by_layers else model.trained
        return size * entries * (2 if shares > 1 else on_gpu or size < 4)  # a rank also sends its slices of the others

    if config.infer.max_staleness and not on_gpu:  # beside the next step's passes
        working["publishing"] = one_file(width)
    if shares > 1:  # a rank reads only its own rows
        on_host: Parts = {"loading": 4 * model.weights * model.loads_whole}
    else:
        on_host = {"loading": (4 * model.weights * (model.stored != 4) if masters else job.copied_bytes) * on_gpu}
    # torch keeps its copy of every tensor until the rank's file is whole. Unsharded ranks divide them too.
    on_host["a checkpoint"] = (4 * model.trained + whole["optimizer"]) / config.train.ranks * on_gpu
    on_host[FINAL] = one_file(4)
    on_host[MERGING] = (4 + model.stored % 4) * model.weights * (adapters > 0 and config.lora.merge)
    return Need(held, working, on_host)


def _pass(job: Job, segment_len: int) -> Parts:
    """What grows with the tokens of a pass."""
    model, prompt, completion, group = job.model, job.longest_prompt, job.completion, job.group_size
    tokens = prompt + completion if model.plain else min(segment_len, job.step_tokens)
    chunk = tokens if model.plain else min(tokens, head.CHUNK_LOGITS[job.device] // model.vocabulary)
    parts = {
        # The backward pass works on one layer more. A mask, and scores that no kernel hides, have a row for each token.
        "activations": tokens * model.activations * (1 + 1 / model.layers)
        + tokens * (prompt + job.seen) * (model.scores + job.width),
        "logits": chunk * model.vocabulary * (8 + 2 * job.width + truncates(job.config.infer)),  # and which are kept
    }
    if model.plain:
        return parts
    # Each attention call keeps a copy of the keys and values before it. On a CPU, short completions share a call.
    length = completion if job.device == "cuda" else max(completion, BLOCK_TOKENS)
    calls, usual = math.ceil(group * completion / length), job.facts.prompt_tokens
    copies = calls * usual * tokens / (usual + group * completion)
    handed = 0
    if prompt + group * completion > tokens:  # the group is cut, and what is handed on gets a gradient
        copies = max(copies, min(calls, math.ceil(tokens / length)) * prompt + max(0, job.seen - tokens))
        exact = job.config.train.segment_mode == "exact"
        handed = 2 * (prompt + max(0, completion - tokens)) if exact else prompt + max(0, job.seen - tokens)
    return parts | {"keys and values": (copies + handed) * model.keys_values}


def sampler(job: Job, cache_limit: float) -> Need:
    config, model, width, on_gpu = job.config, job.model, job.width, job.device == "cuda"
    held = {"weights": job.frozen_bytes + width * model.trained * (config.lora.rank > 0)}
    held["process"] = job.process_bytes("sampler")
    # New weights are mapped while they are copied in.
    on_host = {"loading": job.copied_bytes * on_gpu}
    on_host["new weights"] = width * model.trained * (not on_gpu)
    if config.infer.engine == "vllm":  # it keeps what it takes
        share = config.infer.engine_kwargs.get("gpu_memory_utilization", VLLM_SHARE)
        whole = 1e9 * (job.facts.gpu_gb if on_gpu else job.facts.host_gb)
        return Need(held | {CACHE: config.infer.cache_gb * 1e9 or max(0, share * whole - held["weights"])}, {}, on_host)
    if config.data.messages_column and not config.eval.on:
        return Need(held, {}, on_host)

    rows, groups = max(_in_flight(job))
    prefill = max(job.longest_prompt, min(PREFILL_TOKENS, groups * job.facts.prompt_tokens))
    # One layer at a time: its activations, or the rows' pages copied together. CUDA graphs keep theirs apart.
    decode = rows * (job.longest_prompt + job.seen) * model.keys_values / model.layers
    drawing = max(_truncating(job, config.infer), _truncating(job, config.eval) * config.eval.on)
    decode += rows * model.vocabulary * (8 + 2 * width + drawing)
    passes = [prefill * model.activations / model.layers, decode]
    working = {"passes": SCATTER[job.device] * (sum(passes) + decode if on_gpu else max(passes))}
    working["passes"] += job.dequantised_bytes
    return Need(held, {CACHE: min(cache_limit, full_cache(job, grown=True))} | working, on_host)


def _truncating(job: Job, settings: InferConfig | EvalConfig) -> int:
    """What top-k and top-p add to each logit of the sampler."""
    return (settings.temperature > 0 and truncates(settings)) * (job.width if settings.top_k else SORTING[job.device])


def full_cache(job: Job, grown: bool = False) -> float:
    """The cache in which no row waits for pages. The pool grows in jumps, so without a limit it has `grown` further."""
    slots, size = PAGE_TOKENS[job.device], 0
    own, shared = math.ceil(job.seen / slots), math.ceil(job.facts.prompt_tokens / slots)
    rows, pages = max((rows, rows * own + groups * shared) for rows, groups in _in_flight(job))
    pages = rows * (own + shared) if job.model.plain else pages + math.ceil(job.longest_prompt / slots)
    while size < pages:
        size = math.ceil(size * POOL_GROWTH[job.device]) + MORE_PAGES[job.device] if grown else pages
    paged, places, state = size * slots * job.model.keys_values, job.config.infer.batch_size, job.model.state
    if grown:  # every place has a recurrent state, filled or not, and a pass makes new ones for its rows
        return paged + (places + rows) * state
    return max(paged + min(paged, 2 * places * state), 4 * rows * state)  # decoding.py gives them up to half


def _in_flight(job: Job) -> list[tuple[int, int]]:
    """The most rows and the most prompts at once, in a step and in an evaluation."""
    infer, held_out = job.config.infer, job.config.eval
    work = [(infer.prompts_per_step, job.group_size)]
    work += [(held_out.max_prompts or infer.batch_size * infer.workers, held_out.samples)] * held_out.on
    found = []
    for prompts, size in work:
        rows = min(infer.batch_size, size * (1 if job.model.plain else math.ceil(prompts / infer.workers)))
        found.append((rows, math.ceil(rows / size)))
    return found
