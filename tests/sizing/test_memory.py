"""The estimate against real tensors, the division of a device, the turns on it, and running out of it."""

import json
import re
import weakref
from functools import cache

import pytest
import torch
from pytest import approx
from transformers import AutoConfig, AutoModelForCausalLM

import run
from flatgrpo.config import Config, InferConfig, load_config
from flatgrpo.engine import (
    attention as readers,
    decoding,
    engines,
    kv_cache as pages,
    model_runner as passes,
    sampling,
    vllm as vllm_engine,
)
from flatgrpo.errors import UserError
from flatgrpo.files import write_json
from flatgrpo.memory import estimate, facts, footprint, plan
from flatgrpo.memory.estimate import Job
from flatgrpo.memory.facts import Facts
from flatgrpo.model import attention, loading as models
from flatgrpo.rollouts import Limits
from flatgrpo.runs import storage
from flatgrpo.trainer import attention as context, backward, forward_backward as segments, loading, optimize, room
from flatgrpo.trainer.distributed import World

import forks
import stepping
import tiny

# Qwen3-0.6B, with a seventh of its layers
SHAPE = dict(vocab_size=151936, hidden_size=1024, intermediate_size=3072, num_hidden_layers=4, head_dim=128)
SHAPE |= dict(num_attention_heads=16, num_key_value_heads=8, tie_word_embeddings=True)
ONE_GPU = {"gpus": 1, "gpu_gb": 8, "host_gb": 64}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Of a model that has no weights to load."""
    folder = tmp_path_factory.mktemp("shape")
    AutoConfig.for_model("qwen3", **SHAPE).save_pretrained(folder)
    measured = cache(lambda dtype: footprint.measure(str(folder), dtype, Config(model={"name": str(folder)})))

    def make(gpu_gb, gpus=1, host_gb=64, output_dir="unused", **sections):
        sections = {"train": {"segment_len": "auto"}} | sections
        config = Config(model={"name": str(folder)}, output_dir=output_dir, **sections)
        made = Job(config, Facts(gpus=gpus, gpu_gb=gpu_gb, host_gb=host_gb, bfloat16=gpus > 0))
        made.model = measured(made.facts.dtype(config))
        return made

    return make


@pytest.mark.parametrize(
    ("architecture", "rank"), [("gpt2", 0), ("qwen3", 4), ("qwen3_moe", 0), ("qwen3_5", 0), ("gemma2", 0)]
)
def test_the_meta_device_tells_what_real_tensors_take(model_folder, architecture, rank):
    config = Config(model={"name": model_folder(architecture)}, lora={"rank": rank})
    made = Job(config, Facts())
    policy, reference, _ = loading.load_policies(config, torch.float32, World())
    optimizer = optimize.make_optimizer(policy, config.train)
    optimizer.step()
    weights, held = {*policy.parameters()}, estimate.trainer(made, 256).held
    assert held["weights"] == sum(x.nbytes for x in weights)
    assert held["reference"] == sum(x.nbytes for x in {*reference.parameters()} - weights)
    assert held["gradients"] == sum(x.grad.nbytes for x in weights if x.grad is not None)
    assert held["optimizer"] == sum(x.nbytes for state in optimizer.state.values() for x in state.values() if x.ndim)
    pool = pages.make_pool(policy.model, 1)
    assert (made.model.keys_values, made.model.state) == (pool.page_bytes, pool.state_bytes)

    kept, tokens = set(), torch.arange(length := 512)[None]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.add(x.untyped_storage()), lambda _: None):
        attention.hidden_states(policy.model, tokens % tiny.VOCAB, tokens, attention.attention)
    real = sum(x.nbytes() for x in kept - {x.untyped_storage() for x in weights})
    assert length * (made.model.activations + length * made.model.scores) == approx(real, rel=0.15)


def test_the_cache_counts_a_recurrent_state_for_empty_places_too(model_folder, monkeypatch):
    infer = {"prompts_per_step": 1, "group_size": 3, "max_new_tokens": 4}
    made = Job(Config(model={"name": model_folder("qwen3_5")}, infer=infer), Facts(prompt_tokens=2, longest_prompt=2))
    model = models.load_model(made.config.model.name, torch.float32, tiny.CPU)
    monkeypatch.setattr(pages, "shrink", lambda _: None)  # as on a GPU
    pool, settings = decoding.decoder_of(model).pool, InferConfig(**infer, cache_gb=estimate.full_cache(made) / 1e9)
    sampling.sample(model, tiny.make_tokenizer(), [[5, 6]], [[0]], settings)
    assert len(pages.by_place(pool)[0]) > 3  # a place for each row, and a spare
    sampling.sample(model, tiny.make_tokenizer(), [[5, 6]], [[0]], InferConfig(**infer))
    real = len(pool.positions) * pool.page_bytes + sum(x.nbytes for x in pages.by_place(pool))
    assert real == approx(estimate.full_cache(made, grown=True), rel=0.15)


def test_the_estimate_knows_the_sides_constants():
    theirs = passes.PREFILL_TOKENS, context.BLOCK_TOKENS, vllm_engine.MEMORY_SHARE
    assert theirs == (estimate.PREFILL_TOKENS, estimate.BLOCK_TOKENS, estimate.VLLM_SHARE)


@pytest.mark.parametrize(("gpus", "ranks", "workers"), [(1, 1, 1), (1, 1, 3), (2, 2, 3), (2, 1, 1), (8, 6, 5)])
def test_the_sides_know_how_the_launcher_divides_the_gpus(gpus, ranks, workers):
    config = Config(model={"name": "m"}, train={"ranks": ranks}, infer={"workers": workers})
    trainer, samplers = run.divide_hardware(config, 8, [*map(str, range(gpus))])
    used = [sampler["CUDA_VISIBLE_DEVICES"] for sampler in samplers]
    expected = bool({*used} & {*trainer["CUDA_VISIBLE_DEVICES"].split(",")}), max(map(used.count, used))
    assert Facts(gpus=gpus).crowd(config) == expected


@pytest.mark.parametrize("workers", [1, 2])
def test_pass_and_caches_fit_together_and_taking_turns_leaves_each_more(job, workers):
    found = {}
    for staleness in (0, 1):
        made = job(13 + 2 * workers, infer={"max_staleness": staleness, "workers": workers, "max_new_tokens": 1024})
        found[staleness] = chosen = plan.make(made)
        longer = estimate.trainer(made, chosen.segment_len + plan.SHORTEST_PASS)
        cache = chosen.cache_gb * 1e9 + chosen.sampler.working["passes"]
        held = sum(chosen.trainer.held.values()) + workers * sum(chosen.sampler.held.values())
        work = [sum(chosen.trainer.working.values()), workers * cache]
        assert held + (sum(work) if staleness else max(work)) <= 0.9e9 * made.facts.gpu_gb
        assert staleness or held + sum(longer.working.values()) > 0.9e9 * made.facts.gpu_gb
        assert "Warning" not in plan.report(made)
    assert found[0].segment_len > found[1].segment_len > 1000 and found[0].cache_gb > found[1].cache_gb > 0.5


def test_an_automatic_pass_is_no_longer_than_is_of_use(job):
    assert plan.make(job(1000)).segment_len == 8 * (512 + 8 * 256)  # the whole step
    assert plan.make(job(0, gpus=0)).segment_len == 2048
    assert plan.make(job(0, gpus=0, infer={"max_new_tokens": 4096})).segment_len == 4096
    assert plan.make(job(0, gpus=0, host_gb=1)).segment_len == 128


def test_a_run_that_will_not_fit_is_told_what_would_help(job):
    assert re.search(
        r"a shared GPU. Lower train.segment_len \(now 16000\)", plan.report(job(14, train={"segment_len": 16000}))
    )
    assert re.search(r"a rank's GPU. Set lora.rank \(now 0\)", plan.report(job(4, gpus=2)))
    assert "will not fit in host memory" in plan.report(job(80, host_gb=2))


def test_a_pass_that_seems_to_fill_the_gpu_leaves_the_cache_more_than_one_row(job):
    made = job(14, train={"segment_len": 16000})
    assert plan.make(made).cache_gb * 1e9 > estimate.full_cache(made) / 2


def test_the_host_holds_a_checkpoint_whole_and_of_a_sharded_start_nothing(job):
    one, sharded = job(80), job(80, gpus=5, train={"ranks": 4, "shard": True})
    for made, processes in ((one, 2), (sharded, 5)):
        needed = plan.totals(made, plan.make(made))["host memory"][0] - processes * estimate.CUDA_ON_HOST
        assert needed >= 12 * made.model.weights  # the weights and AdamW's two moments
    assert estimate.trainer(sharded, 128).on_host["loading"] == 0


def test_top_p_counts_for_its_sort_also_in_an_evaluation(job):
    def passes(**sections):
        return estimate.sampler(job(80, **sections), 0).working["passes"]

    held_out = {"path": "x", "max_prompts": 64, "top_p": 0.9}
    sorted_with_indices = 64 * SHAPE["vocab_size"] * (2 + 8)
    assert passes() == passes(eval=held_out) < passes(infer={"top_k": 20, "top_p": 0.9})  # greedy sorts nothing
    assert passes(infer={"top_p": 0.9}) == passes(eval=held_out | {"temperature": 1}) > passes() + sorted_with_indices


@pytest.mark.parametrize("architecture", ["gpt2", "falcon"])  # whose layers are a subclass, and stay as they are
def test_quantised_weights_count_as_they_are_held(model_folder, tmp_path, architecture):
    if architecture == "falcon":
        shape = AutoConfig.for_model(
            "falcon", hidden_size=32, num_hidden_layers=1, num_attention_heads=4, vocab_size=40
        )
        AutoModelForCausalLM.from_config(shape).save_pretrained(tmp_path)
    name = str(tmp_path) if architecture == "falcon" else model_folder(architecture)
    config = Config(model={"name": name, "quantize": "nf4", "dtype": "float32"})
    held = models.load_model(name, torch.float32, tiny.CPU, "nf4")
    real = sum(x.nbytes for x in (*held.parameters(), *held.buffers()))
    assert Job(config, Facts()).frozen_bytes == approx(real, rel=0.01)


def test_a_resume_keeps_its_pass_while_that_fits(job, tmp_path, capsys):
    assert room.segment_len(job(4, output_dir=tmp_path)) == plan.SHORTEST_PASS  # a start that does not fit
    assert room.segment_len(job(14, output_dir=tmp_path)) == plan.make(job(14)).segment_len
    (tmp_path / "checkpoints/step_000001").mkdir(parents=True)
    first, more, a_little_less, less = (room.segment_len(job(gb, output_dir=tmp_path)) for gb in (14, 30, 13.8, 12))
    assert first == more == a_little_less > less == plan.make(job(12)).segment_len
    assert capsys.readouterr().out.count("no longer fit") == 1
    assert room.segment_len(job(14, output_dir=tmp_path, train={"segment_len": 7})) == 7
    assert room.segment_len(job(14, output_dir=tmp_path)) == first


def test_a_loop_of_ones_own_gets_the_default_pass_or_an_error(model_folder, tmp_path):
    config = Config(model={"name": model_folder()}, train={"segment_len": "auto"})
    policy, reference, _ = loading.load_policies(config, torch.float32, World())
    files = tiny.write_rollouts(tmp_path, [{"input_ids": [3, 4, 5], "advantages": 1.0}])
    batch, _ = stepping.read_batch(files, Limits(0, 0, tiny.VOCAB, 512, 1.0, 0), config, 0, 1, tiny.CPU)
    backward.score_frozen(reference, None, batch, config)
    assert stepping.add_gradient(policy, batch, config)["loss"] == approx(-1)
    with pytest.raises(UserError, match='segment_len is "auto"'):
        segments.forward(policy, batch, config.train.segment_len)


@pytest.mark.parametrize(
    ("listing", "folder", "limit", "use"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("4:memory:/not/seen", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_host_memory_is_within_the_limit_of_any_cgroup_above(tmp_path, listing, folder, limit, use):
    files = {"proc/self/cgroup": f"3:cpu:/\n{listing}\n", "sys/fs/cgroup/job/step/memory.max": "max\n"}
    files |= {
        f"sys/fs/cgroup/{folder}/{limit}": "5000\n",
        f"sys/fs/cgroup/{folder}/memory.stat": f"file 9\n{use} 1000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert facts.host_memory(tmp_path) == (5000, 4000)


def test_the_check_prints_the_whole_runs_memory_before_it_needs_weights(model_folder, tmp_path, capsys, monkeypatch):
    AutoConfig.from_pretrained(model_folder()).save_pretrained(tmp_path / "model")
    tiny.make_tokenizer().save_pretrained(tmp_path / "model")
    config = load_config([tiny.write_config(tmp_path, tmp_path / "model", ["cd", "cdefgh"]), "--infer.workers", "2"])
    monkeypatch.setenv(facts.VARIABLE, '{"host_gb": 0.1}')
    with pytest.raises(UserError, match="Cannot load"):
        run.check_one_group(config)
    assert re.search(
        r"prompts of 5 tokens.*trainer: .*sampler \(each\): .*not fit in host", capsys.readouterr().out, re.S
    )
    monkeypatch.setenv(facts.VARIABLE, '{"gpu": 1}')
    with pytest.raises(UserError, match="FLATGRPO_SIZING is"):
        run.check_one_group(config)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_after_its_turn_a_sampler_has_no_cache_or_graph_and_then_samples_the_same(
    model_folder, tmp_path, monkeypatch, architecture
):
    config = Config(model={"name": model_folder(architecture)}, output_dir=tmp_path, infer={"max_staleness": 0})
    model, tokenizer = models.load_model(config.model.name, torch.float32, tiny.CPU), tiny.make_tokenizer()
    decoder = decoding.decoder_of(model)
    decoder.replays.readers = [readers.gathered]
    monkeypatch.setenv(facts.VARIABLE, json.dumps(ONE_GPU))
    found, settings = [], InferConfig(group_size=3, max_new_tokens=8, compile=True)
    for _ in range(2):
        with engines.turn(model, config, 0):
            with monkeypatch.context() as as_on_a_gpu:
                as_on_a_gpu.setattr(pages, "shrink", lambda _: None)
                found.append(sampling.sample(model, tokenizer, [[3] * 20, [5, 6]], [[0], [1]], settings))
            tensors = [weakref.ref(x) for pair in decoder.pool.keys_values.values() for x in pair]
            size = len(decoder.pool.positions)
            assert size > pages.RESERVED and decoder.replays.graphs and not storage.try_lock(tmp_path, "turn-0")
        assert all(tensor() is None for tensor in tensors) and not decoder.replays.graphs
    assert found[0] == found[1]
    pages.reset(decoder.pool, 1.0)
    assert len(decoder.pool.positions) == size  # at once, so that graphs are captured for one size only


def test_ranks_wait_for_their_turn_and_share_one_automatic_pass(model_folder, tmp_path, monkeypatch):
    config, out = tiny.write_config(tmp_path, model_folder()), tmp_path / "out"
    monkeypatch.setenv(facts.VARIABLE, json.dumps(ONE_GPU))
    flags = [config, "--steps=2", "--infer.max_staleness=0", "--infer.workers=2", "--train.segment_len=auto"]
    flags += ["--eval.path", tmp_path / "prompts.jsonl"]
    write_json(out / "cache/sampler-0.json", {"cache_gb": 0.001, "automatic": True})  # of a start that did not fit
    samplers = [forks.start("infer.py", *flags, f"--worker={worker}") for worker in range(2)]
    try:
        tiny.until(lambda: len([*out.glob("rollouts/step_000000/part-*")]) == 2)
        with storage.claim(out, "turn-1"):  # as a sampler that evaluates after a resume
            trainers = forks.start_ranks(2, "train.py", *flags)

            def has_the_first():
                if lock := storage.try_lock(out, "turn-0"):
                    lock.lock.release()
                return lock is None

            tiny.until(has_the_first)
            assert not (out / "weights").exists() or not [*out.glob("weights/step_*")]
    finally:
        printed = forks.finish([*samplers, *trainers]).stdout
    # A rank has 6 rows of 6 tokens on 2 prompts, which count as 512 each.
    assert json.loads((out / "cache/trainer.json").read_text()) == {"segment_len": 1152, "automatic": True}
    assert json.loads((out / "config.json").read_text())["train"]["segment_len"] == "auto"
    assert printed.count("a pass has up to") == 1 and len([*out.glob("evals/step_*")]) == 2
    assert printed.count("its GPU is shared") == 2
    assert (out / "cache/sampler-0.json").read_text() == (out / "cache/sampler-1.json").read_text()
    assert all(line["mismatch_kl"] < 1e-9 for line in tiny.read_metrics(out))


HUGE = "torch.empty(2**60, dtype=torch.uint8)"


@pytest.mark.parametrize(
    ("script", "where", "fault", "message"),
    [
        (
            "train.py",
            "flatgrpo.model.loading.load_whole",
            "bytearray(2**60)",
            "memory while loading the models. Set lora.rank",
        ),
        (
            "train.py",
            "flatgrpo.model.lm_head.token_scores",
            HUGE,
            "memory in a pass. Lower train.segment_len (now 77).",
        ),
        ("train.py", "torch.optim.AdamW._init_group", "raise torch.OutOfMemoryError", "GPU memory for the optimizer's"),
        ("train.py", "flatgrpo.runs.weights.finish", HUGE, "memory while writing the final model."),
        (
            "infer.py",
            "flatgrpo.engine.kv_cache._resize",
            HUGE,
            "memory while sampling. Lower infer.cache_gb (now 0.5) or",
        ),
    ],
)
def test_running_out_of_memory_gives_one_message(model_folder, tmp_path, script, where, fault, message):
    (tmp_path / "faulty.py").write_text(
        f"import pkgutil, runpy, torch\ndef fail(*_, **__):\n    {fault}\n"
        f"owner, _, name = {where!r}.rpartition('.')\nsetattr(pkgutil.resolve_name(owner), name, fail)\n"
        f"runpy.run_path({script!r}, run_name='__main__')\n"
    )
    flags = ["--steps=1", "--train.segment_len=77", "--infer.cache_gb=0.5", *["--data.fake"] * (script == "train.py")]
    result = tiny.script(tmp_path / "faulty.py", tiny.write_config(tmp_path, model_folder()), *flags, check=False)
    assert result.returncode == 1 and "Traceback" not in result.stdout
    assert f" ran out of {message}" in result.stdout.splitlines()[-1]
