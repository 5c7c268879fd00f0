"""Divide the memory between the trainer's pass and the samplers' caches, and say whether the run fits.

run.py plans once, before anything starts, and passes the numbers down in the environment. So it does not matter which
side allocates first. A script that is started by hand plans for itself in the same way. It goes by the total memory
and not by what is free, so that both sides still come to the same numbers.
"""

import gc
import json
import math
import os
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from flatgrpo.config import Config, Section, TrainConfig
from flatgrpo.errors import UserError, log
from flatgrpo.files import read_json, retried, write_json
from flatgrpo.memory_estimate import MERGING, PAGE_TOKENS, Estimate, Need, Parts
from flatgrpo.model.loading import compute_dtype
from flatgrpo.runs.run_dir import RunDir

SIZING = "FLATGRPO_SIZING"  # in the environment: the user's word on the machine, as JSON
PLAN = "FLATGRPO_PLAN"  # in the environment: the launcher's plan, as JSON

USABLE = 0.9  # of a device, since the estimate may be low
USABLE_ON_RESUME = 0.95  # so that a little less free memory changes nothing
CACHE_SHARE = 0.8  # of what is left for a cache. The rest lets a resume keep a cache that is a fifth larger.
LEAST_CACHE = 0.04  # of a device. Short answers leave more than the estimate says, and one row at a time would be slow.
SHORTEST_PASS = 128  # and the step from one automatic length to the next
DEFAULT_PASS: int = TrainConfig.model_fields["segment_len"].default
CUDA_HOST_BYTES = 2e9  # of each process that uses a GPU
# For cgroups v2 and v1, by the controller's name: the file with the limit, and the line of memory.stat with the use.
CGROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
HOST, SHARED_GPU, RANK_GPU, SAMPLER_GPU = "host memory", "a shared GPU", "a rank's GPU", "a sampler's GPU"


class Sizing(Section):
    """What the settings do not say: the memory that a run has, and how long its prompts are."""

    gpus: NonNegativeInt = 0  # of the whole run
    gpu_gb: NonNegativeFloat = 0.0  # of each
    nodes: PositiveInt = 1
    host_gb: NonNegativeFloat = 0.0  # of each
    bfloat16: bool = False  # whether the device has it
    prompt_tokens: PositiveInt = 512  # on average
    longest_prompt: PositiveInt = 512

    @staticmethod
    def find(config: Config, prompt_lengths: list[int] | None = None) -> "Sizing":
        """Of this machine, unless FLATGRPO_SIZING says otherwise. Only the launcher has `prompt_lengths`."""
        ranks, workers, (host_total, host_free) = config.train.ranks, _samplers(config), host_memory()
        gpus, gpu_bytes = torch.cuda.device_count() if torch.cuda.is_available() else 0, 0
        if gpus and prompt_lengths is not None:
            gpu_bytes = min(torch.cuda.mem_get_info(index)[0] for index in range(min(gpus, ranks + workers)))
        elif gpus:  # a script has a GPU to itself if CUDA_VISIBLE_DEVICES chose one for it
            gpus = ranks + workers if "CUDA_VISIBLE_DEVICES" in os.environ else ranks
            gpu_bytes = torch.cuda.get_device_properties().total_memory
        found = {
            "gpus": gpus,
            "gpu_gb": gpu_bytes / 1e9,
            "host_gb": (host_total if prompt_lengths is None else host_free) / 1e9,
            "bfloat16": compute_dtype("auto", torch.device("cuda" if gpus else "cpu")) == torch.bfloat16,
        }
        lengths = [config.data.fake_prompt_len] if config.data.fake else prompt_lengths
        if lengths:
            found |= {"prompt_tokens": math.ceil(sum(lengths) / len(lengths)) or 1, "longest_prompt": max(lengths) or 1}
        try:
            return Sizing.model_validate(found | json.loads(os.environ.get(SIZING) or "{}"))
        except (ValueError, TypeError):
            raise UserError(
                f"{SIZING} is {os.environ[SIZING]}. Set it to a JSON object with numbers for some of "
                f"{', '.join(Sizing.model_fields)}, or unset it."
            ) from None

    def sharing(self, config: Config) -> tuple[bool, int]:
        """Whether samplers are on the ranks' devices, and the most on one device. This is how run.py deals GPUs."""
        workers, spare = _samplers(config), max(0, self.gpus - config.train.ranks)
        return workers > 0 and not spare, math.ceil(workers / (spare or self.gpus or self.nodes))


@dataclass
class Plan:
    """The numbers that the trainer and the samplers go by."""

    shares_gpu: bool  # samplers are on the ranks' GPUs
    take_turns: bool  # on-policy on a shared GPU: a side has the working memory only during its turn
    segment_len: int = 0
    max_segment_len: int = 0  # a resume keeps its automatic length if that is no more than this
    cache_gb: float = 0  # each sampler's limit. With 0 the GPU is its own, or there is none, and it measures.

    @staticmethod
    def make(config: Config, prompt_lengths: list[int] | None = None) -> "Plan":
        """Only the launcher has `prompt_lengths`."""
        sizing, by_hand = Sizing.find(config, prompt_lengths), prompt_lengths is None
        shared, samplers = sizing.sharing(config)
        shares_gpu = shared and sizing.gpus > 0
        plan = Plan(shares_gpu, take_turns=shares_gpu and config.infer.max_staleness == 0)
        automatic_pass = config.train.segment_len == "auto"
        # What is free of a GPU with several processes depends on how far the others have come, so we must divide it.
        divides_gpu = sizing.gpus and (shared or samplers > 1) and not config.infer.cache_gb
        if not (automatic_pass or divides_gpu):
            return plan

        budget = Budget(config, sizing)
        plan.segment_len, plan.max_segment_len = budget.segment_len, budget.longest_pass(USABLE_ON_RESUME, 2**24)
        needed, available = next(iter(budget.totals().values()))
        if divides_gpu and not (by_hand and needed > available):  # or else the trainer must be on another machine
            plan.cache_gb = budget.cache_gb
        if automatic_pass and not by_hand:
            for warning in budget.warnings():
                log(warning)
        return plan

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


def plan_run(config: Config, prompt_lengths: list[int]) -> dict[str, str]:
    """For run.py: the environment variable that passes the plan to both sides."""
    return {PLAN: json.dumps(asdict(Plan.make(config, prompt_lengths)))}


def trainer_plan(config: Config, ranks: int) -> Plan:
    """With a number for `train.segment_len`. Call it on one rank."""
    plan = load_plan(config.model_copy(update={"train": config.train.model_copy(update={"ranks": ranks})}))
    if config.train.segment_len == "auto":
        plan.segment_len = _keep_size(config, "trainer", "segment_len", plan.segment_len, plan.max_segment_len)
        log(f"trainer: a pass has up to {plan.segment_len} tokens.")
    else:
        plan.segment_len = _keep_size(config, "trainer", "segment_len", config.train.segment_len)
    return plan


def sampler_plan(config: Config, worker: int) -> Plan:
    """With a number for `infer.cache_gb`. Call it once the model is loaded."""
    plan = load_plan(config)
    if plan.cache_gb:
        log(f"sampler: its GPU is shared, which leaves {plan.cache_gb:.3g} GB for its cache.")
        free = plan.cache_gb
    elif torch.cuda.is_available():
        free = free_cache_gb(torch.device("cuda"))
    else:
        free = free_cache_gb(torch.device("cpu")) / config.infer.workers
    size, most = (config.infer.cache_gb, None) if config.infer.cache_gb else (round(free, 3), 1.2 * free)
    plan.cache_gb = _keep_size(config, f"sampler-{worker}", "cache_gb", size, most)
    return plan


def load_plan(config: Config) -> Plan:
    return Plan(**json.loads(os.environ[PLAN])) if PLAN in os.environ else Plan.make(config)


@retried
def _keep_size(config: Config, name: str, key: str, size: Any, most: float | None = None) -> Any:
    """Record `size` in cache/NAME.json and return it. An automatic size, which comes with `most`, survives a resume:
    the one on record goes first, as long as it is no more than `most`.

    The length of a pass changes the rounding, and a detached gradient. A full cache changes the sampler's batches, and
    so its rounding. A resumed run must come out as an uninterrupted one would.
    """
    path = config.output_dir / "cache" / f"{name}.json"
    # With no checkpoint, the record may be of a start that did not fit, with other settings or even another model.
    if most is not None and path.exists() and RunDir(config).checkpointed_step():
        stored = read_json(path, "Delete it.")
        if stored["automatic"]:
            if stored[key] <= most:
                return stored[key]
            log(f"{name}: {key} is now {size:g}. The {stored[key]:g} of before would no longer fit.")
    write_json(path, {key: size, "automatic": most is not None})
    return size


class Budget:
    """One device, divided. Each side always holds its weights, and the pass and the caches get what is left."""

    def __init__(self, config: Config, sizing: Sizing) -> None:
        self.config, self.sizing, self.on_gpu = config, sizing, sizing.gpus > 0
        self.shared, self.samplers = sizing.sharing(config)
        self.ranks = 1 if self.on_gpu else math.ceil(config.train.ranks / sizing.nodes)  # on the device
        self.take_turns = self.on_gpu and self.shared and config.infer.max_staleness == 0
        self.overlap = self.shared and not self.take_turns  # both sides work on the device at once
        self.size = 1e9 * (sizing.gpu_gb if self.on_gpu else sizing.host_gb)
        native = "bfloat16" if sizing.bfloat16 else "float32"
        self.dtype = native if config.model.dtype == "auto" else config.model.dtype
        device, dtype = "cuda" if self.on_gpu else "cpu", getattr(torch, self.dtype)
        self.estimate = estimate = Estimate(
            config, device, self.size, dtype, sizing.prompt_tokens, sizing.longest_prompt
        )
        self.least_trainer, self.least_sampler = estimate.trainer(SHORTEST_PASS), estimate.sampler(0)

        if config.train.segment_len != "auto":
            self.segment_len = config.train.segment_len
        elif self.on_gpu:
            self.segment_len = self.longest_pass(USABLE, estimate.step_tokens)
        else:  # a CPU is as fast as it gets at the default. Beyond that, it gains only by not running a cut row twice.
            useful = max(DEFAULT_PASS, estimate.longest_prompt, estimate.completion)
            self.segment_len = self.longest_pass(USABLE, min(estimate.step_tokens, useful))
        self.trainer = estimate.trainer(self.segment_len)

        one_row = (estimate.context + 4 * PAGE_TOKENS[device]) * estimate.model.keys_values + 4 * estimate.model.state
        for_caches = max(CACHE_SHARE * self._left_for_caches(USABLE, self.trainer.working), LEAST_CACHE * self.size)
        self.cache_gb = config.infer.cache_gb or max(for_caches / max(1, self.samplers), one_row, 1e6) / 1e9
        self.sampler = estimate.sampler(self.cache_gb * 1e9)

    def _left_for_caches(self, usable: float, pass_bytes: float) -> float:
        left = usable * self.size - self.samplers * self.least_sampler.total
        if self.shared:
            left -= self.ranks * self.least_trainer.held
        return left - self.ranks * pass_bytes if self.overlap else left

    def longest_pass(self, usable: float, useful: int) -> int:
        """The longest pass that fits in the share `usable` of the device, up to about `useful` tokens."""
        left, sampler = usable * self.size - self.ranks * self.least_trainer.held, self.least_sampler
        if self.shared:
            left -= self.samplers * sampler.held
        if self.overlap and sampler.working:  # the caches come first, but get no more than half
            half = max(0, self._left_for_caches(usable, self.least_trainer.working)) / 2
            caches = min(self.samplers * self.estimate.sufficient_cache() / CACHE_SHARE, half)
            left -= self.samplers * sampler.working + (self.samplers * self.config.infer.cache_gb * 1e9 or caches)
        lengths = range(SHORTEST_PASS, useful + SHORTEST_PASS, SHORTEST_PASS)
        fitting = bisect_right(lengths, left / self.ranks, key=lambda length: self.estimate.trainer(length).working)
        return lengths[max(0, fitting - 1)]

    def totals(self) -> dict[str, tuple[float, float]]:
        """For each place that could run out, GPUs first: the bytes that the run needs there, and those available."""
        trainer, sampler, nodes = self.trainer, self.sampler, self.sizing.nodes
        ranks, workers = math.ceil(self.config.train.ranks / nodes), math.ceil(_samplers(self.config) / nodes)
        if not self.on_gpu:  # only the first rank merges adapters
            first, each_sampler = (sum(self._at_peak(need).values()) for need in (trainer, sampler))
            return {HOST: (first + (ranks - 1) * trainer.total + workers * each_sampler, self.size)}

        if self.shared:
            idle = min(trainer.working, self.samplers * sampler.working) if self.take_turns else 0
            on_gpus = {SHARED_GPU: trainer.total + self.samplers * sampler.total - idle}
        else:
            on_gpus = {RANK_GPU: trainer.total, SAMPLER_GPU: self.samplers * sampler.total}
        other_rank = max((trainer.on_host | {MERGING: 0}).values())
        host = max(trainer.on_host.values()) + (ranks - 1) * other_rank + workers * max(sampler.on_host.values())
        host += (ranks + workers) * CUDA_HOST_BYTES
        totals = {place: (needed, self.size) for place, needed in on_gpus.items() if needed}
        return totals | {HOST: (host, self.sizing.host_gb * 1e9)}

    def _at_peak(self, need: Need) -> Parts:
        """What a process has on its device when that is fullest. On a CPU, that may be outside its passes."""
        moment = max(need.on_host, key=need.on_host.__getitem__)
        if not self.on_gpu and need.on_host[moment] > need.working:
            return need.held_parts | {moment: need.on_host[moment]}
        return need.held_parts | need.working_parts

    def report(self) -> str:
        """The table of `run.py --check`, and any warnings."""
        lines = [
            f"Memory in GB, estimated for {self.dtype}, prompts of {self.sizing.prompt_tokens} tokens and completions "
            f"of {self.estimate.completion}, with passes of {self.segment_len}:"
        ]
        sides = {"trainer (each rank)" if self.config.train.ranks > 1 else "trainer": self.trainer}
        if self.samplers:
            sides["sampler (each)" if self.config.infer.workers > 1 else "sampler"] = self.sampler
        for side, need in sides.items():
            parts = self._at_peak(need)
            listed = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items() if size >= 0.05e9)
            lines.append(f"  {side}: {sum(parts.values()) / 1e9:.1f} ({listed})")
        for place, (needed, available) in self.totals().items():
            note = ", as the sides take turns" if place == SHARED_GPU and self.take_turns else ""
            lines.append(f"  {place}: {needed / 1e9:.1f} of {available / 1e9:.1f}{note}")
        return "\n".join(lines + self.warnings())

    def warnings(self) -> list[str]:
        return [
            f"Warning: the run will not fit in {place}. {self._way_out(place, needed - available)}"
            for place, (needed, available) in self.totals().items()
            if needed > available
        ]

    def _way_out(self, place: str, excess: float) -> str:
        """Settings that cost only time, if they save enough, and otherwise those that make the model smaller."""
        infer, trainer, sampler = self.config.infer, self.trainer, self.sampler
        trains, samples = place != SAMPLER_GPU, place != RANK_GPU and self.samplers
        savings: Parts = {}
        if place == HOST and trainer.on_host[MERGING] > (0 if self.on_gpu else trainer.working):
            savings["set lora.merge to false"] = trainer.on_host[MERGING]
        if place == HOST and self.on_gpu:
            fewer = "use fewer train.ranks or infer.workers on a machine"
            return _sentence([*savings, fewer, "choose a smaller model.name"])
        if trains and self.segment_len > SHORTEST_PASS and not self.estimate.model.plain:
            way = f'lower train.segment_len (now {self.segment_len}) or set it to "auto"'
            savings[way] = trainer.working - self.least_trainer.working
        if samples and infer.cache_gb:
            savings[f"lower infer.cache_gb (now {infer.cache_gb:g})"] = sampler.working - self.least_sampler.working
        if samples and infer.batch_size > 1:
            savings[f"lower infer.batch_size (now {infer.batch_size})"] = self.least_sampler.working / 2
        if place == SHARED_GPU and infer.max_staleness:
            savings["set infer.max_staleness to 0"] = min(trainer.working, sampler.working)
        if enough := [way for way, saved in savings.items() if saved >= excess]:
            return _sentence(enough)
        if sum(savings.values()) >= excess:
            return _sentence(list(savings), "and")
        return smaller_model(self.config, trains)


def report(config: Config, prompt_lengths: list[int]) -> str:
    """For `run.py --check`."""
    return Budget(config, Sizing.find(config, prompt_lengths)).report()


def smaller_model(config: Config, trains: bool) -> str:
    """What to do if the weights, and what training keeps for each, are too much."""
    lora, sharded = config.lora.rank > 0, config.train.shard and config.train.ranks > 1
    has_reference = config.loss.kl_coef and (sharded or not lora)
    helps = {
        "set lora.rank (now 0) to train adapters": trains and not lora,
        'set model.quantize to "nf4"': lora and config.model.quantize != "nf4" and not sharded,
        "set train.shard with more train.ranks": trains and not sharded and not config.model.quantize,
        f"raise train.ranks (now {config.train.ranks})": trains and sharded,
        f"set loss.kl_coef (now {config.loss.kl_coef:g}) to 0": trains and has_reference,
        "choose a smaller loss.teacher": trains and config.loss.teacher,
        f"lower infer.workers (now {config.infer.workers})": not trains and config.infer.workers > 1,
        "choose a smaller model.name": True,
    }
    return _sentence([way for way in helps if helps[way]])


def _sentence(ways: list[str], conjunction: str = "or") -> str:
    text = ", ".join([*ways[:-1], f"{conjunction} {ways[-1]}"]) if len(ways) > 1 else ways[0]
    return f"{text[0].upper()}{text[1:]}."


def _samplers(config: Config) -> int:
    return 0 if config.data.fake else config.infer.workers


def free_cache_gb(device: torch.device) -> float:
    """What a cache may take of the memory that is free now. The rest is for passes, and on a CPU for the trainer."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return CACHE_SHARE * (torch.cuda.mem_get_info(device)[0] + unused) / 1e9
    return 0.5 * host_memory()[1] / 1e9


def empty_cache() -> None:
    """Return to the driver the GPU memory that torch keeps for tensors to come."""
    gc.collect()
    torch.cuda.empty_cache()


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Total and free bytes, within the limits of this process's cgroup and of those above it (Docker, Slurm)."""
    memory, listing = psutil.virtual_memory(), root / "proc/self/cgroup"
    total, free = memory.total, memory.available
    if not listing.exists():
        return total, free
    for line in listing.read_text().splitlines():
        _, controller, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):  # a container sees its own group at the root, so the named one may be missing
            folder = root / "sys/fs/cgroup" / controller / group
            with suppress(KeyError, OSError, ValueError):  # another controller, no such file, or a limit of "max"
                limit_file, used = CGROUP_FILES[controller]
                limit = int((folder / limit_file).read_text())
                total = min(total, limit)
                counts = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                free = min(free, max(0, limit - int(counts[used])))
    return total, min(total, free)
