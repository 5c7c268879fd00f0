"""Divide a device between the trainer's pass and the samplers' caches, and say whether the run fits.

All of it follows from the settings and the facts, so each side comes to the same division on its own.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass

from flatgrpo.config import Config, TrainConfig
from flatgrpo.memory import estimate
from flatgrpo.memory.estimate import CACHE, FINAL, MERGING, Job, Need, Parts

USABLE = 0.9  # of a device, since the estimate may be low
CACHE_SHARE = 0.8  # of what is left for a cache. A resume may keep one that is a fifth larger.
LEAST_CACHE = 0.04  # of a device. Short answers leave more than the estimate says, and one row at a time would be slow.
SHORTEST_PASS = 128  # and the step from one automatic length to the next
DEFAULT_PASS: int = TrainConfig.model_fields["segment_len"].default


@dataclass
class Plan:
    segment_len: int
    cache_gb: float  # the limit of each sampler
    trainer: Need
    sampler: Need


def make(job: Job, usable: float = USABLE, longest_pass: int = 0) -> Plan:
    """An automatic pass is no longer than is of use, or than `longest_pass` if that is given."""
    config, facts, on_gpu = job.config, job.facts, job.facts.gpus > 0
    (shared, samplers), segment_len = facts.crowd(config), config.train.segment_len
    ranks = 1 if on_gpu else math.ceil(config.train.ranks / facts.nodes)
    trainer, sampler = estimate.trainer(job, SHORTEST_PASS), estimate.sampler(job, 0)
    device = 1e9 * (facts.gpu_gb if on_gpu else facts.host_gb)
    whole, at_once = usable * device, shared and not facts.take_turns(config)
    for_pass = whole - ranks * _sum(trainer.held) - shared * samplers * _sum(sampler.held)
    for_caches = whole - shared * ranks * _sum(trainer.held) - samplers * _sum(sampler.held | sampler.working)

    if segment_len == "auto":
        if at_once and sampler.working:  # the caches come first, but leave half
            half = max(0, for_caches - ranks * _sum(trainer.working)) / 2
            wanted = min(samplers * estimate.full_cache(job) / CACHE_SHARE, half)
            for_pass -= samplers * _sum(sampler.working) + (samplers * config.infer.cache_gb * 1e9 or wanted)
        # A CPU is as fast as it gets at the default. Beyond that, it gains only by not running a cut row twice.
        most = (
            job.step_tokens if on_gpu else min(job.step_tokens, max(DEFAULT_PASS, job.longest_prompt, job.completion))
        )
        lengths = range(SHORTEST_PASS, (longest_pass or most) + SHORTEST_PASS, SHORTEST_PASS)
        fitting = bisect_right(lengths, for_pass / ranks, key=lambda n: _sum(estimate.trainer(job, n).working))
        segment_len = lengths[max(0, fitting - 1)]
    trainer = estimate.trainer(job, segment_len)
    for_caches -= at_once * ranks * _sum(trainer.working)
    one_row = (job.longest_prompt + job.seen + 4 * estimate.PAGE_TOKENS[job.device]) * job.model.keys_values
    least = max(one_row + 4 * job.model.state, LEAST_CACHE * device / max(1, samplers), 1e6)
    cache_gb = config.infer.cache_gb or max(CACHE_SHARE * for_caches / max(1, samplers), least) / 1e9
    return Plan(segment_len, cache_gb, trainer, estimate.sampler(job, cache_gb * 1e9))


def totals(job: Job, plan: Plan) -> dict[str, tuple[float, float]]:
    """For each place that could run out, the bytes that the run needs there and those that there are."""
    config, facts, trainer, sampler = job.config, job.facts, plan.trainer, plan.sampler
    (shared, samplers), gpu, on_gpu = facts.crowd(config), facts.gpu_gb * 1e9, facts.gpus > 0
    ranks, workers = (math.ceil(n / facts.nodes) for n in (config.train.ranks, config.infer.workers * (samplers > 0)))
    rank_zeros = (MERGING,) if config.train.shard else (MERGING, FINAL)
    others = [size for moment, size in trainer.on_host.items() if moment not in rank_zeros]
    if on_gpu:
        host = max(trainer.on_host.values()) + (ranks - 1) * max(others) + workers * max(sampler.on_host.values())
        host += (ranks + workers) * estimate.CUDA_ON_HOST
    else:
        host = trainer.peak(False) + (ranks - 1) * trainer.peak(True) + workers * sampler.peak(False)
    found = {"host memory": (host, facts.host_gb * 1e9)}
    if on_gpu and shared:
        idle = min(_sum(trainer.working), samplers * _sum(sampler.working)) * facts.take_turns(config)
        return {"a shared GPU": (trainer.peak(True) + samplers * sampler.peak(True) - idle, gpu)} | found
    if on_gpu:
        own = {"a rank's GPU": trainer.peak(True), "a sampler's GPU": samplers * sampler.peak(True)}
        return {place: (need, gpu) for place, need in own.items() if need} | found
    return found


def report(job: Job) -> str:
    """For `run.py --check`."""
    config, plan, on_gpu = job.config, make(job), job.facts.gpus > 0
    kind = str(job.facts.dtype(config)).removeprefix("torch.")
    lines = [
        f"Memory in GB, estimated for {kind}, prompts of {job.facts.prompt_tokens} tokens and completions of "
        f"{job.completion}, with passes of {plan.segment_len}:"
    ]
    sides = {"trainer" + " (each rank)" * (config.train.ranks > 1): plan.trainer}
    sides |= {} if config.data.fake else {"sampler" + " (each)" * (config.infer.workers > 1): plan.sampler}
    for side, need in sides.items():
        moment = max(need.on_host, key=need.on_host.__getitem__)
        parts = need.held | (need.working if need.peak(True) == need.peak(on_gpu) else {moment: need.on_host[moment]})
        listed = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items() if size >= 0.05e9)
        lines.append(f"  {side}: {need.peak(on_gpu) / 1e9:.1f} ({listed})")
    for place, (needed, there) in totals(job, plan).items():
        turns = ", as the sides take turns" * (place == "a shared GPU" and job.facts.take_turns(config))
        lines.append(f"  {place}: {needed / 1e9:.1f} of {there / 1e9:.1f}{turns}")
    return "\n".join(lines + warnings(job, plan))


def warnings(job: Job, plan: Plan) -> list[str]:
    return [
        f"Warning: the run will not fit in {place}. {_way_out(job, plan, place, needed - there)}"
        for place, (needed, there) in totals(job, plan).items()
        if needed > there
    ]


def _way_out(job: Job, plan: Plan, place: str, excess: float) -> str:
    """Settings that cost only time, if they are enough, and otherwise those that make the model smaller too."""
    config, on_gpu, ways = job.config, job.facts.gpus > 0, {}
    trains, samples = place != "a sampler's GPU", place != "a rank's GPU" and not config.data.fake
    merging = plan.trainer.on_host[MERGING]
    if place == "host memory" and merging > (0 if on_gpu else _sum(plan.trainer.working)):
        ways["set lora.merge to false"] = merging
    if on_gpu and place == "host memory":
        return _sentence([*ways, "use fewer train.ranks or infer.workers on a machine", "choose a smaller model.name"])
    if trains and plan.segment_len > SHORTEST_PASS and not job.model.plain:
        saved = _sum(plan.trainer.working) - _sum(estimate.trainer(job, SHORTEST_PASS).working)
        ways[f'lower train.segment_len (now {plan.segment_len}) or set it to "auto"'] = saved
    if samples and config.infer.cache_gb:
        ways[f"lower infer.cache_gb (now {config.infer.cache_gb:g})"] = plan.sampler.working.get(CACHE, 0)
    if samples and config.infer.batch_size > 1:
        ways[f"lower infer.batch_size (now {config.infer.batch_size})"] = plan.sampler.working.get("passes", 0) / 2
    if place == "a shared GPU" and config.infer.max_staleness:
        ways["set infer.max_staleness to 0"] = min(_sum(plan.trainer.working), _sum(plan.sampler.working))
    enough = [way for way, saved in ways.items() if saved >= excess]
    if enough or sum(ways.values()) >= excess:
        return _sentence(enough) if enough else _sentence(list(ways), "and")
    return smaller_model(config, trains)


def smaller_model(config: Config, trains: bool) -> str:
    """What to do if the weights, and what training keeps for each, are too much."""
    lora, sharded = config.lora.rank > 0, config.train.shard and config.train.ranks > 1
    ways = {
        "set lora.rank (now 0) to train adapters": trains and not lora,
        'set model.quantize to "nf4"': lora and config.model.quantize != "nf4" and not sharded,
        "set train.shard with more train.ranks": trains and not sharded and not config.model.quantize,
        f"raise train.ranks (now {config.train.ranks})": trains and sharded,
        f"set loss.kl_coef (now {config.loss.kl_coef:g}) to 0": trains
        and config.loss.kl_coef
        and (sharded or not lora),
        "choose a smaller loss.teacher": trains and config.loss.teacher,
        f"lower infer.workers (now {config.infer.workers})": not trains and config.infer.workers > 1,
        "choose a smaller model.name": True,
    }
    return _sentence([way for way, helps in ways.items() if helps])


def _sentence(ways: list[str], word: str = "or") -> str:
    text = ", ".join([*ways[:-1], f"{word} {ways[-1]}"]) if len(ways) > 1 else ways[0]
    return f"{text[0].upper()}{text[1:]}."


def _sum(parts: Parts) -> float:
    return sum(parts.values())
