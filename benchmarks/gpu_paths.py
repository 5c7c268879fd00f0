"""The checks that gpu_check.py runs. Each returns what it saw, or raises.

The truth is transformers' own forward in float32. A bfloat16 path may be only a few times as far from it as
transformers' own bfloat16 is.
"""

import importlib.util
import json
import multiprocessing
import os
import runpy
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import SkipTest

import numpy as np
import torch
import torch.distributed as dist
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from versus_trl import SHAPES

from flatgrpo.config import CompactionConfig, Config, InferConfig, TrainConfig
from flatgrpo.engine import attention as readers, decoding, engines, sampling
from flatgrpo.engine.rows import Row as Turn
from flatgrpo.model import attention, loading as models, processors
from flatgrpo.rollouts import Row
from flatgrpo.runs import resume, versions
from flatgrpo.trainer import (
    batch as batches,
    checkpoint,
    distributed as ranks,
    flash,
    forward_backward as segments,
    optimize,
    publishing,
    sharding,
)

ROOT = Path(__file__).resolve().parent.parent
BFLOAT16, FLOAT32 = torch.bfloat16, torch.float32
WIDTHS = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
CAPPED = dict(sliding_window=160, attn_logit_softcapping=0.5, initializer_range=0.012)
REAL = SHAPES | {  # Qwen2.5-0.5B, and Gemma 2 2B with a window and a cap that these rows reach
    "qwen2": dict(zip(WIDTHS, (151936, 896, 4864, 14, 2, 64), strict=True), rope_parameters={"rope_theta": 1e6}),
    "gemma2": dict(zip(WIDTHS, (256000, 2304, 9216, 8, 4, 256), strict=True), **CAPPED),
    # gpt-oss-20b, with narrower and fewer experts
    "gpt_oss": dict(zip(WIDTHS, (201088, 2880, 256, 64, 8, 64), strict=True), num_local_experts=4),
}
TINY = dict(zip(WIDTHS, (128, 64, 64, 4, 2, 16), strict=True), num_hidden_layers=2, initializer_range=0.15)
SMALL = {"gemma2": {"sliding_window": 20}, "gpt_oss": {"sliding_window": 20}}
SMALL["qwen3_5_text"] = dict(
    linear_num_key_heads=2,
    linear_num_value_heads=2,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    layer_types=["linear_attention", "full_attention"],
)
OVER_EAGER, OF_VLLM = 5.0, 0.7  # the targets


@dataclass
class Bench:
    device: torch.device
    folder: Path  # this check's own, beside the others'

    @property
    def gpu(self):
        return self.device.type == "cuda"

    def size(self, real):
        """Of tokens. Pages too are an eighth as long on a CPU."""
        return real if self.gpu else max(1, real // 8)


def require(condition, message):
    if not condition:
        raise AssertionError(message)


def save_model(bench, kind="qwen3", whole=False, seed=0, large_biases=False):
    """Random weights in a real model's widths. Only a `whole` one has all its layers."""
    small = TINY | SMALL.get(kind, {})
    shape = REAL[kind] | (small if not bench.gpu else {} if whole else {"num_hidden_layers": 4})
    torch.manual_seed(seed)
    with bench.device:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape))
    for layer in model.model.layers if large_biases else ():  # as in a trained Qwen2's most slowly rotating dimension
        slowest = slice(shape["head_dim"] // 2 - 1, None, shape["head_dim"])
        for projection, size in ((layer.self_attn.k_proj, 300), (layer.self_attn.q_proj, 20)):
            projection.weight.data[slowest], projection.bias.data[slowest] = 0, size
    end = model.config.eos_token_id = model.generation_config.eos_token_id = shape["vocab_size"] - 1
    model.bfloat16().save_pretrained(path := bench.folder / f"{kind}-{seed}")
    words = Tokenizer(WordLevel({f"w{i}": i for i in range(end + 1)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=f"w{end}", pad_token=f"w{end}").save_pretrained(path)
    return str(path)


def load_plain(bench, name, dtype):
    capped = getattr(AutoConfig.from_pretrained(name), "attn_logit_softcapping", None)  # which SDPA leaves out
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="eager" if capped else None)
    return model.to(bench.device).eval()


def load_ours(name, dtype, device):
    model = models.load_model(name, dtype, device)
    require(attention.on_fast_path(model), "fell back to the plain forward")
    return model


def random_tokens(bench, lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(40000 if bench.gpu else 100, size=bench.size(length)).tolist() for length in lengths]


def plain_logprobs(model, sequences, backward=False, **inputs):
    """Of the completions' tokens, end to end, one whole sequence at a time."""
    found = []
    for prompt, completion in sequences:
        with torch.set_grad_enabled(backward):
            tokens = torch.tensor([prompt + completion], device=model.device)
            logits = model(tokens[:, :-1], use_cache=False, logits_to_keep=len(completion), **inputs).logits[0]
            logprobs = logits.float().log_softmax(-1).gather(1, tokens[0, len(prompt) :, None])[:, 0]
            if backward:
                logprobs.sum().backward()
        found.append(logprobs.detach().cpu())
    return torch.cat(found)


def kl(found, truth):
    gap = (truth - found.cpu()).double()
    return float((gap.exp() - gap - 1).mean())


def within(what, error, limit):
    require(error <= limit, f"{what} is {error:.2g}, above the limit of {limit:.2g}")
    return f"{what} {error:.1e} (limit {limit:.1e})"


def load_sampler(bench, name, reader, dtype=BFLOAT16, lag=1):
    """With graphs of that reader alone, so that none can stand in for it. "best" is the device's first choice."""
    if reader == "in_place" and not bench.gpu:
        raise SkipTest("FlexAttention reads pages only on a GPU")
    model = load_ours(name, dtype, bench.device)
    decoder, best = decoding.decoder_of(model), "in_place" if bench.gpu else "gathered"
    decoder.replays.readers = [getattr(readers, best if reader == "best" else reader)] if reader else []
    decoder.lag = lag
    return model, decoder


def sample(bench, model, name, graphs, window=sampling.NO_COMPACTION, **settings):
    """Ragged rows that cross pages, more of them than places. Returns the sequences and their log-probabilities."""
    prompts, room = random_tokens(bench, (200, 128, 9)), [[bench.size(n) for n in (150, 160, 8, 70)]] * 3
    settings = InferConfig(group_size=4, batch_size=7, compile=graphs, **{"cache_gb": 2.0} | settings)
    rows = sampling.sample(model, models.load_tokenizer(name), prompts, [(0,), (1,), (2,)], settings, window, room)
    require_graphs(model, graphs)
    sequences = [(prompts[index // 4], row.ids) for index, row in enumerate(rows)]
    return sequences, torch.tensor([x for row in rows for x in row.logprobs])


def require_graphs(model, wanted):
    if wanted:
        replays = decoding.decoder_of(model).replays
        require(replays.readers and replays.graphs, "fell back to eager decoding")


def judge_samples(bench, name, dtype, sequences, found):
    truth = plain_logprobs(load_plain(bench, name, FLOAT32), sequences)
    yardstick = kl(plain_logprobs(load_plain(bench, name, dtype), sequences), truth)
    return within("KL", kl(found, truth), 3 * yardstick + 1e-8)


def check_sampler(bench, reader, kind="qwen3", dtype=BFLOAT16, lag=1, large_biases=False):
    name = save_model(bench, kind, large_biases=large_biases)
    model, decoder = load_sampler(bench, name, reader, dtype, lag)
    seen = judge_samples(bench, name, dtype, *sample(bench, model, name, bool(reader)))
    return ", ".join([seen, *(f"{len(decoder.replays.graphs)} x {r.__name__}" for r in decoder.replays.readers)])


def check_small_cache(bench):
    name = save_model(bench)
    model, decoder = load_sampler(bench, name, "best")
    sequences, found = sample(bench, model, name, True, cache_gb=7.5 * decoder.pool.page_bytes / 1e9)
    require(len(decoder.pool.users) <= 7, f"the cache grew to {len(decoder.pool.users)} pages of 7")
    prompts = {tuple(prompt) for prompt, _ in sequences}
    require(decoder.counts["prefill_tokens"] > sum(map(len, prompts)), "no row had to give up its pages")
    return f"{judge_samples(bench, name, BFLOAT16, sequences, found)}, {decoder.counts['prefill_tokens']} prefilled"


def check_compaction(bench):
    """transformers cannot evict, so the twin is our eager pass, in float32."""
    name, window = save_model(bench), CompactionConfig(window_size=bench.size(48), stride=bench.size(16))
    (sequences, found), (twins, truth) = (
        sample(bench, load_sampler(bench, name, reader, FLOAT32)[0], name, bool(reader), window, temperature=0.02)
        for reader in ("best", None)
    )
    ours, theirs = (x.split([len(ids) for _, ids in rows]) for x, rows in ((found, sequences), (truth, twins)))
    gaps = [float((x - y).abs().max()) for x, y, a, b in zip(ours, theirs, sequences, twins, strict=True) if a == b]
    require(len(gaps) >= 9, f"only {len(gaps)} of 12 rows have the eager pass's tokens")  # rounding may flip a draw
    return within("log-probability gap", max(gaps), 1e-2)


def check_compacted_turns(bench):
    """Three turns, with answers longer than the window, in a cache that cannot keep every resting episode."""
    name, window = save_model(bench), CompactionConfig(window_size=bench.size(160), stride=bench.size(64))
    model, decoder = load_sampler(bench, name, "best", FLOAT32)
    settings = InferConfig(group_size=2, max_new_tokens=bench.size(80), batch_size=3, compile=True)
    settings.cache_gb = 14.5 * decoder.pool.page_bytes / 1e9
    *prompts, answer = random_tokens(bench, (200, 128, 9, 700))
    turns = dict.fromkeys(sampling.make_rows(prompts, [(0,), (1,), (2,)], settings, None), 1)

    def following(row):
        if turns[row] < 3:
            later = Turn(row.context + row.completion.ids + answer, row.noise, prompt_len=row.window_start)
            turns[later] = turns[row] + 1
            return later

    tokenizer = models.load_tokenizer(name)
    sampling.generate(
        model, tokenizer, list(turns), settings, window, lambda rows, _: [(r, following(r)) for r in rows]
    )
    require_graphs(model, True)
    plain, gaps = load_plain(bench, name, FLOAT32), []
    for row in turns:
        length = len(row.context) + len(row.completion.ids) - 1
        mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=bench.device).tril()
        for eviction in row.completion.evictions:
            mask[..., eviction["at"] :, eviction["start"] : eviction["start"] + eviction["count"]] = False
        truth = plain_logprobs(plain, [(row.context, row.completion.ids)], attention_mask=mask)
        gaps.append(float((truth - torch.tensor(row.completion.logprobs)).abs().max()))
    return f"{within('log-probability gap', max(gaps), 1e-2)}, {decoder.counts['prefill_tokens']} prefilled"


def check_new_weights(bench):
    old, new = save_model(bench), save_model(bench, seed=1)
    model, decoder = load_sampler(bench, old, "best")
    sample(bench, model, old, True)
    graphs = dict(decoder.replays.graphs)
    config, version = Config(model={"name": old}, output_dir=bench.folder / "out"), versions.Version().next()
    source = models.load_weights(new, BFLOAT16)
    publishing.publish(publishing.layout(source, BFLOAT16), version, {}, config, ranks.World())
    require(engines.load_weights(model, version, config), "the published weights were not loaded")
    seen = judge_samples(bench, new, BFLOAT16, *sample(bench, model, new, True))
    kept = all(decoder.replays.graphs.get(key) is graph for key, graph in graphs.items())
    require(kept or not bench.gpu, "the graphs were captured again")  # a CPU gives its pool back after each call
    return seen


def gradient(model):
    whole = {name: getattr(p.grad, "full_tensor", lambda p=p: p.grad)() for name, p in model.named_parameters()}
    return {name: x.float() for name, x in whole.items()}


def distance(found, truth):
    squares = [(float((found[name] - x).square().sum()), float(x.square().sum())) for name, x in truth.items()]
    return (sum(gap for gap, _ in squares) / sum(size for _, size in squares)) ** 0.5


def judge_gradient(bench, name, policy):
    """Shared prompts, rows cut into segments, and siblings of one token, against autograd over whole sequences."""
    prompts, completions = random_tokens(bench, (300, 40)), random_tokens(bench, (400, 90, 17, 2, 1, 130), seed=1)
    sequences = [(prompts[index // 3], completion) for index, completion in enumerate(completions)]
    rows = [Row(np.array(p + c), np.arange(len(p), len(p + c)), None, np.zeros(1), 1.0) for p, c in sequences]
    batch = batches.make_batch(rows, 1, bench.device)
    for _ in range(2):  # the second is timed
        policy.zero_grad(set_to_none=False)
        start = time.monotonic()
        found = segments.forward_backward(policy, batch, bench.size(256), lambda x, *_: x.sum()).logprobs.cpu()
        speed = len(found) / (time.monotonic() - start)
    exact, rounded = load_plain(bench, name, FLOAT32), load_plain(bench, name, policy.dtype)
    truth, yardstick = (plain_logprobs(model, sequences, backward=True) for model in (exact, rounded))
    limit = 2 * distance(gradient(rounded), gradient(exact)) + 1e-4
    seen = within("gradient error", distance(gradient(policy.model), gradient(exact)), limit)
    return f"{seen}, {within('KL', kl(found, truth), 3 * kl(yardstick, truth) + 1e-8)}, {speed:.0f} tokens/s"


def check_trainer(bench, kernel=None, kind="qwen3", dtype=BFLOAT16, large_biases=False):
    """With that one of `flash.MODULES`, or with SDPA."""
    if kernel and not bench.gpu:
        raise SkipTest("needs a GPU")
    function, calls = kernel and flash.load(kernel), []
    if kernel and not function:
        raise SkipTest("not installed")
    flash.kernel_for = lambda *_: calls.append(1) or function
    name = save_model(bench, kind, whole=kind == "qwen3", large_biases=large_biases)
    policy = segments.Policy(load_ours(name, FLOAT32, bench.device), dtype)
    optimize.make_optimizer(policy, TrainConfig())
    seen = judge_gradient(bench, name, policy)
    require(calls, "the trainer never asked for a kernel")
    for slides in (False, True) if kernel else ():  # or a run would not use it
        flash.check(function, bench.device, dtype, flash.Case(16, 8, 128, slides, capped=False))
    return seen


def check_images(bench):
    """A tiny Qwen3-VL, whose positions have three axes: the sampler and then the trainer, against its own forward."""
    sys.path.append(str(ROOT / "tests"))
    import pictured
    import textbook

    name, images = str(pictured.save("qwen3_vl", bench.folder / "model")), (pictured.picture(0),)
    (model, _), prompt = load_sampler(bench, name, "best", FLOAT32), pictured.prompt(name, images)
    settings = InferConfig(group_size=3, max_new_tokens=12, compile=True, cache_gb=0.1)
    drawn = sampling.sample(model, models.load_tokenizer(name), [prompt], [(0,)], settings, images=[images])
    require_graphs(model, True)
    twin, pixels = textbook.load(name), processors.inputs(processors.load(name, {}), prompt, images)
    truth = torch.cat([textbook.logprobs(twin, prompt + x.ids, pixels=pixels)[len(prompt) :] for x in drawn])
    truth.sum().backward()
    seen = within("KL", kl(torch.tensor([value for x in drawn for value in x.logprobs]), truth.detach()), 1e-4)
    policy = segments.Policy(load_ours(name, FLOAT32, bench.device), FLOAT32)
    optimize.make_optimizer(policy, TrainConfig())
    rows = [
        Row(np.array(prompt + x.ids), len(prompt) + np.arange(len(x.ids)), None, np.zeros(1), images=images)
        for x in drawn
    ]
    segments.forward_backward(policy, batches.make_batch(rows, 1, bench.device), 8, lambda x, *_: x.sum())
    error = distance(gradient(policy.model), gradient(twin.to(bench.device)))
    return f"{seen}, {within('gradient error', error, 1e-2)}"  # on a GPU, the tower's convolution runs in TF32


def check_ranks(bench, shard):
    """One rank's collectives, with the kernel that a run would choose: a gradient, an update and a checkpoint."""
    backend, store = "nccl" if bench.gpu else "gloo", (bench.folder / "store").as_uri()
    dist.init_process_group(backend, init_method=store, rank=0, world_size=1)
    world, name = ranks.World(0, 1, bench.device, dist.new_group(backend="gloo")), save_model(bench)
    config = Config(model={"name": name}, output_dir=bench.folder / "out", train={"lr": 1e-3})

    def start():
        policy = segments.Policy(load_ours(name, FLOAT32, torch.device("cpu") if shard else bench.device), BFLOAT16)
        if shard:
            sharding.shard(policy, world)
        return policy, optimize.make_optimizer(policy, config.train)

    def values(policy):
        return dict(enumerate((x.full_tensor() if shard else x).detach().cpu().clone() for x in policy.parameters()))

    (policy, optimizer), progress = start(), resume.Progress(versions.Version().next())
    before, seen = values(policy), judge_gradient(bench, name, policy)
    norm = sum(float(x.double().square().sum()) for x in gradient(policy.model).values()) ** 0.5
    reported = optimize.update(policy, optimizer, config.train, progress)["grad_norm"]
    within("the error of the reduced norm", abs(reported / norm - 1), 1e-3)
    require(distance(after := values(policy), before) > 0, "the update changed no weight")
    require(ranks.add_up({"mean": [(6.0, 2)]}) == {"mean": 3.0}, "the metrics were gathered wrongly")
    config.output_dir.mkdir()
    (config.output_dir / "metrics.jsonl").touch()
    checkpoint.save(policy.model, optimizer, progress, config, world)
    policy, optimizer = start()
    checkpoint.load(policy.model, optimizer, progress, config, world)
    require(distance(values(policy), after) == 0, "the checkpoint gave other weights")
    ranks.leave(world)
    return f"{backend}, {seen}"


def launch(*arguments):
    sys.argv = [str(ROOT / "run.py"), *map(str, arguments)]
    runpy.run_path(sys.argv[0], run_name="__main__")


def check_run(bench):
    """run.py, stopped by SIGTERM after a step and then resumed."""
    out, config, prompts, reward = (bench.folder / file for file in ("out", "run.toml", "prompts.jsonl", "reward.py"))
    texts = [" ".join(f"w{token}" for token in prompt) for prompt in random_tokens(bench, [100] * 8)]
    prompts.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    reward.write_text("def place(completions, **_):\n    return [float(i % 4) for i in range(len(completions))]\n")
    config.write_text(
        f'output_dir = "{out}"\nmodel.name = "{save_model(bench)}"\ndata.path = "{prompts}"\n'
        f'rewards = [{{ name = "{reward}:place" }}]\n[infer]\nprompts_per_step = 2\ngroup_size = 4\n'
        f"max_new_tokens = {bench.size(48)}\nmax_staleness = 0\n"
    )
    os.environ["HF_DATASETS_CACHE"] = str(bench.folder / "cache")

    def lines():
        text = (out / "metrics.jsonl").read_text() if (out / "metrics.jsonl").exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    context = multiprocessing.get_context("spawn" if bench.gpu else "fork")
    (first := context.Process(target=launch, args=(config, "--steps", 10000))).start()
    while first.is_alive() and not lines():
        time.sleep(0.05)
    require(first.is_alive(), f"run.py ended with status {first.exitcode}")
    first.terminate()
    first.join()
    require(stopped := resume.checkpointed_step(out), "the stop left no checkpoint")
    (second := context.Process(target=launch, args=(config, "--steps", stopped + 2))).start()
    second.join()
    require(second.exitcode == 0, f"the resumed run.py ended with status {second.exitcode}")
    said, steps = (bench.folder / "log").read_text(), [line["step"] for line in lines()]
    require(f"x {bench.device.type}, resuming after step {stopped}" in said, "it did not resume on this device")
    require(steps == list(range(steps[0], steps[0] + stopped + 2)), f"the metrics have steps {steps}")
    require(all(0 < line["grad_norm"] < np.inf for line in lines()), "a gradient was zero or not finite")
    models.load_weights(str(out / "final"), FLOAT32)
    mismatch = within("the sampler's KL from the trainer", max(line["mismatch_kl"] for line in lines()), 2e-3)
    return f"resumed after step {stopped}, {mismatch}, last step {lines()[-1]['time_step']:.1f} s"


def check_speed(bench, engine):
    """256 rows of Qwen3-0.6B's shape, prefill included. `engine` is "eager", "vllm" or a reader for graphs."""
    if engine == "vllm" and not (bench.gpu and importlib.util.find_spec("vllm")):
        raise SkipTest("needs vLLM and a GPU")
    name, graphs = save_model(bench, whole=True), engine not in ("eager", "vllm")
    settings = InferConfig(batch_size=256, max_new_tokens=bench.size(256), compile=graphs)
    if engine == "vllm":
        settings.engine = "vllm"
        model = engines.load(Config(model={"name": name}, infer=settings, output_dir=bench.folder / "out"))
    else:
        model = load_sampler(bench, name, engine if graphs else None)[0]
    tokenizer, seconds = models.load_tokenizer(name), []
    for seed in range(2):  # the first compiles and captures. New prompts keep vLLM's prefix cache out of it.
        prompts, start = random_tokens(bench, [128] * bench.size(32), seed), time.monotonic()
        rows = sampling.sample(model, tokenizer, prompts, [(seed, i) for i in range(len(prompts))], settings)
        seconds.append(time.monotonic() - start)
    require_graphs(model, graphs)
    speed = sum(len(row.ids) for row in rows) / seconds[1]
    (bench.folder.parent / f"{engine}.speed").write_text(str(speed))
    speeds = {path.stem: float(path.read_text()) for path in bench.folder.parent.glob("*.speed")}
    seen, met = f"{speed:.0f} tokens/s, first call {seconds[0]:.1f} s, second {seconds[1]:.1f} s", True
    if graphs and "eager" in speeds:
        seen += f", {speed / speeds['eager']:.1f}x eager"
        if engine == "in_place":
            seen, met = f"{seen} (target {OVER_EAGER:.0f}x)", speed >= OVER_EAGER * speeds["eager"]
    if engine == "vllm" and (ours := speeds.get("in_place")):
        seen, met = f"{seen}, ours is {ours / speed:.0%} of it (target {OF_VLLM:.0%})", ours >= OF_VLLM * speed
    require(met, f"below the target: {seen}")
    return seen


CHECKS = {
    "run": check_run,
    "eager": partial(check_sampler, reader=None, lag=0),
    "eager_lag": partial(check_sampler, reader=None, dtype=FLOAT32),
    "graphs_in_place": partial(check_sampler, reader="in_place"),
    "graphs_gathered": partial(check_sampler, reader="gathered"),
    "graphs_capped": partial(check_sampler, reader="best", kind="gemma2"),
    "graphs_large_biases": partial(check_sampler, reader="best", kind="qwen2", large_biases=True),
    "gathered_capped": partial(check_sampler, reader="gathered", kind="gemma2"),
    "gathered_large_biases": partial(check_sampler, reader="gathered", kind="qwen2", large_biases=True),
    "graphs_recurrent": partial(check_sampler, reader="best", kind="qwen3_5_text"),
    "graphs_sinks": partial(check_sampler, reader="best", kind="gpt_oss"),
    "small_cache": check_small_cache,
    "compaction": check_compaction,
    "compaction_turns": check_compacted_turns,
    "new_weights": check_new_weights,
    "trainer_float32": partial(check_trainer, dtype=FLOAT32),
    "trainer_sdpa": check_trainer,
    "trainer_capped": partial(check_trainer, kind="gemma2"),
    "trainer_large_biases": partial(check_trainer, kind="qwen2", large_biases=True),
    "trainer_recurrent": partial(check_trainer, kind="qwen3_5_text"),
    "trainer_sinks": partial(check_trainer, kind="gpt_oss"),
    "images": check_images,
    "trainer_varlen": partial(check_trainer, kernel="torch"),
    **{f"trainer_flash{n}": partial(check_trainer, kernel=f"flash-attn {n}") for n in (2, 3, 4)},
    "nccl": partial(check_ranks, shard=False),
    "fsdp": partial(check_ranks, shard=True),
    **{f"speed_{name}": partial(check_speed, engine=name) for name in ("eager", "in_place", "gathered", "vllm")},
}
