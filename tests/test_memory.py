"""The estimate against real tensors, the division of a device, the turns on it, and running out of it."""

import json
import re
from contextlib import suppress

import pytest
import torch
from pytest import approx
from transformers import AutoConfig, AutoModelForCausalLM

import infer
import run
import utils
from flatgrpo import memory, preview
from flatgrpo.config import Config, load_config
from flatgrpo.engine.kv_cache import KVCache
from flatgrpo.errors import UserError
from flatgrpo.files import write_json
from flatgrpo.memory import Budget, Estimate, Plan, Sizing, total
from flatgrpo.model import attention, loading
from flatgrpo.model.probe import Probe
from flatgrpo.runs.run_dir import RunDir
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.loading import load_policies

import decode
import forks
import textbook
import tiny

# Qwen3-0.6B, with a seventh of its layers
SHAPE = dict(vocab_size=151936, hidden_size=1024, intermediate_size=3072, num_hidden_layers=4, head_dim=128)
SHAPE |= dict(num_attention_heads=16, num_key_value_heads=8, tie_word_embeddings=True)
ONE_GPU = {"gpus": 1, "gpu_gb": 8, "host_gb": 64}


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    """The folder of a model that has no weights to load."""
    folder = str(tmp_path_factory.mktemp("shape"))
    AutoConfig.for_model("qwen3", **SHAPE).save_pretrained(folder)
    return folder


@pytest.fixture
def on_machine(weightless, monkeypatch, tmp_path):
    """Describe a machine in FLATGRPO_SIZING, and return a config for that model."""

    def make(gpu_gb, gpus=1, host_gb=64, **sections):
        sizing = dict(gpus=gpus, gpu_gb=gpu_gb, host_gb=host_gb, bfloat16=gpus > 0)
        monkeypatch.setenv("FLATGRPO_SIZING", json.dumps(sizing))
        return Config(model={"name": weightless}, output_dir=tmp_path, **{"train": {"segment_len": "auto"}} | sections)

    return make


@pytest.fixture
def budget(on_machine):
    def make(*arguments, **keywords):
        config = on_machine(*arguments, **keywords)
        return Budget(config, Sizing.find(config))

    return make


@pytest.mark.parametrize(
    ("architecture", "rank"), [("gpt2", 0), ("qwen3", 4), ("qwen3_moe", 0), ("qwen3_5", 0), ("gemma2", 0)]
)
def test_the_meta_device_tells_what_real_tensors_take(model_folder, architecture, rank):
    config = Config(model={"name": model_folder(architecture)}, lora={"rank": rank})
    made = Estimate(config, Sizing())
    policy, reference, _ = load_policies(config, torch.float32, World())
    tiny.zero_gradients(policy)
    optimizer = utils.make_optimizer(policy, config.train)
    optimizer.step()
    weights, held, footprint = {*policy.parameters()}, made.trainer_held, made.model
    assert held["weights"] == sum(x.nbytes for x in weights)
    assert held["reference"] == sum(x.nbytes for x in {*reference.parameters()} - weights)
    assert held["gradients"] == sum(x.grad.nbytes for x in weights if x.grad is not None)
    assert held["optimizer"] == sum(x.nbytes for state in optimizer.state.values() for x in state.values() if x.ndim)
    kv_cache = KVCache(policy.model, config.compaction, gigabytes=1, batch_size=1)
    keys_values = sum(x.stride(1) * x.itemsize for pages in kv_cache.keys_values.values() for x in pages)
    assert (footprint.keys_values, footprint.state) == (keys_values, kv_cache.state_bytes)

    kept, tokens = set(), torch.arange(length := 512)[None]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.add(x.untyped_storage()), lambda _: None):
        attention.hidden_states(policy.model, tokens % tiny.VOCAB, tokens, attention.attention)
    real = sum(x.nbytes() for x in kept - {x.untyped_storage() for x in weights})
    assert length * (footprint.activations + length * footprint.scores) == approx(real, rel=0.15)


def test_the_cache_counts_a_recurrent_state_for_empty_slots_too(model_folder):
    config = Config(
        model={"name": model_folder("qwen3_5")}, infer={"prompts_per_step": 1, "group_size": 3, "max_new_tokens": 4}
    )
    estimate = Estimate(config, Sizing(prompt_tokens=2, longest_prompt=2))
    model = loading.load_model(config.model.name, torch.float32, tiny.CPU)
    assert decode.engine(model, page_size=None, cache_gb=estimate.sufficient_cache / 1e9).cache.batch_size >= 3

    engine = decode.engine(model, page_size=None)
    for request in decode.requests([[5, 6]], group_size=3, max_new_tokens=4):
        engine.submit(request)
    engine.step()
    real = sum(x.nbytes for x in (*engine.cache.page_tensors, *engine.cache.state_tensors))
    assert real == approx(estimate.unlimited_cache, rel=0.15)


@pytest.mark.parametrize(("gpus", "ranks", "workers"), [(1, 1, 1), (1, 1, 3), (2, 2, 3), (2, 1, 1), (8, 6, 5)])
def test_the_plan_knows_how_the_launcher_divides_the_gpus(gpus, ranks, workers):
    config = Config(model={"name": "m"}, train={"ranks": ranks}, infer={"workers": workers})
    trainer, samplers = run.divide_hardware(config, 8, [*map(str, range(gpus))])
    used = [sampler["CUDA_VISIBLE_DEVICES"] for sampler in samplers]
    expected = bool({*used} & {*trainer["CUDA_VISIBLE_DEVICES"].split(",")}), max(map(used.count, used))
    plan = Plan.without_sizes(config, Sizing(gpus=gpus))
    assert (plan.shares_gpu, plan.samplers) == expected


@pytest.mark.parametrize("workers", [1, 2])
def test_pass_and_caches_fit_together_and_taking_turns_leaves_each_more(budget, workers):
    found, usable = {}, 0.9e9 * (gpu_gb := 13 + 2 * workers)
    for staleness in (0, 1):
        made = budget(gpu_gb, infer={"max_staleness": staleness, "workers": workers, "max_new_tokens": 1024})
        estimate, plan = made.estimate, made.plan
        held = total(estimate.trainer_held) + workers * total(estimate.sampler_held)
        work = [total(made.trainer_working), workers * (plan.cache_gb * 1e9 + made.sampler["passes"])]
        assert held + (sum(work) if staleness else max(work)) <= usable
        assert staleness or held + total(estimate.trainer_working(plan.segment_len + 128)) > usable
        assert "Warning" not in made.report()
        found[staleness] = plan
    assert found[0].segment_len > found[1].segment_len > 1000 and found[0].cache_gb > found[1].cache_gb > 0.5


def test_an_automatic_pass_is_no_longer_than_is_of_use(budget):
    assert budget(1000).plan.segment_len == 8 * (512 + 8 * 256)  # the whole step
    assert budget(0, gpus=0).plan.segment_len == 2048
    assert budget(0, gpus=0, infer={"max_new_tokens": 4096}).plan.segment_len == 4096
    assert budget(0, gpus=0, host_gb=1).plan.segment_len == 128


def test_a_run_that_will_not_fit_is_told_what_would_help(budget):
    too_long = budget(14, train={"segment_len": 16000}).report()
    assert re.search(r"a shared GPU, by \S+ GB\. Lower train.segment_len \(now 16000\).*max_staleness to 0", too_long)
    assert re.search(r"a rank's GPU, by \S+ GB\. Set lora.rank \(now 0\)", budget(4, gpus=2).report())
    assert "GB. Set lora.merge to false to save up to" in budget(80, host_gb=5.2, lora={"rank": 8}).report()
    assert "will not fit in host memory" in budget(80, host_gb=2).report()


def test_a_pass_that_seems_to_fill_the_gpu_leaves_the_cache_more_than_one_row(budget):
    made = budget(14, train={"segment_len": 16000})
    assert made.plan.cache_gb * 1e9 > made.estimate.sufficient_cache / 2


def test_the_host_holds_a_checkpoint_whole_and_of_a_sharded_start_nothing(budget):
    one, sharded = budget(80), budget(80, gpus=5, train={"ranks": 4, "shard": True})
    for made, processes in ((one, 2), (sharded, 5)):
        needed = made.places()["host memory"].needed - processes * memory.CUDA_HOST_BYTES
        assert needed >= 12 * made.estimate.model.weights  # the weights and AdamW's two moments
    assert sharded.estimate.trainer_host == 12 * sharded.estimate.model.weights / 4


def test_top_p_counts_for_its_sort_also_in_an_evaluation(budget):
    def passes(**sections):
        return budget(80, **sections).sampler["passes"]

    held_out = {"path": "x", "max_prompts": 64, "top_p": 0.9}
    sorted_with_indices = 64 * SHAPE["vocab_size"] * (2 + 8)
    assert passes() == passes(eval=held_out) == passes(infer={"top_k": 20, "top_p": 0.9})  # these sort no vocabulary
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
    held = loading.load_model(name, torch.float32, tiny.CPU, "nf4")
    real = sum(x.nbytes for x in (*held.parameters(), *held.buffers()))
    assert Estimate(config, Sizing()).sampler_held["weights"] == approx(real, rel=0.01)


def test_both_sides_go_by_the_launchers_numbers(on_machine, budget, monkeypatch, capsys):
    on_policy = {"max_staleness": 0}
    expected = budget(14, infer=on_policy).plan
    for name, value in memory.plan_run(on_machine(14, infer=on_policy), [512]).items():
        monkeypatch.setenv(name, value)
    config = on_machine(80, gpus=2, infer=on_policy)  # whatever they would find for themselves
    trainer, sampler = memory.trainer_plan(config, 1), memory.sampler_plan(config, 0)
    assert (trainer.segment_len, sampler.cache_gb) == (expected.segment_len, approx(expected.cache_gb, abs=1e-3))
    assert trainer.take_turns and sampler.take_turns and "Warning" not in capsys.readouterr().out

    memory.plan_run(on_machine(4), [512])
    assert "Warning: the run will not fit in a shared GPU" in capsys.readouterr().out


def test_a_sampler_started_by_hand_measures_where_the_trainer_cannot_be_beside_it(on_machine, monkeypatch):
    monkeypatch.setattr(memory, "free_cache_gb", lambda *_: 2.5)
    assert memory.sampler_plan(on_machine(4), 0).cache_gb == 2.5 != memory.sampler_plan(on_machine(14), 0).cache_gb


def test_a_resume_keeps_its_pass_while_that_fits(on_machine, budget, tmp_path, capsys):
    def start(gpu_gb, **sections):
        return memory.trainer_plan(on_machine(gpu_gb, **sections), 1).segment_len

    assert start(4) == 128  # a start that does not fit
    assert start(14) == budget(14).plan.segment_len
    (tmp_path / "checkpoints/step_000001").mkdir(parents=True)
    first, more, a_little_less, less = map(start, (14, 30, 13.8, 12))
    assert first == more == a_little_less > less == budget(12).plan.segment_len
    assert capsys.readouterr().out.count("no longer fit") == 1
    assert start(14, train={"segment_len": 7}) == 7
    assert start(14) == first


def test_a_resume_keeps_the_size_of_its_cache_while_that_fits(tmp_path, monkeypatch, capsys):
    def start(free, **settings):
        monkeypatch.setattr(memory, "free_cache_gb", lambda *_: free)
        return memory.sampler_plan(Config(model={"name": "m"}, output_dir=tmp_path, infer=settings), 0).cache_gb

    (tmp_path / "checkpoints/step_000001").mkdir(parents=True)
    assert [start(free) for free in (10, 12, 9, 4)] == [10, 10, 10, 4]
    assert capsys.readouterr().out.count("no longer fit") == 1
    assert start(9, cache_gb=2) == 2
    assert start(9) == 9 == json.loads((tmp_path / "cache/sampler-0.json").read_text())["cache_gb"]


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
    assert memory.host_memory(tmp_path) == (5000, 4000)


def test_the_check_prints_the_whole_runs_memory_before_it_needs_weights(model_folder, tmp_path, capsys, monkeypatch):
    AutoConfig.from_pretrained(model_folder()).save_pretrained(tmp_path / "model")
    tiny.make_tokenizer().save_pretrained(tmp_path / "model")
    config = load_config([tiny.write_config(tmp_path, tmp_path / "model", ["cd", "cdefgh"]), "--infer.workers", "2"])
    monkeypatch.setenv("FLATGRPO_SIZING", '{"host_gb": 0.1}')
    with pytest.raises(UserError, match="Cannot load"):
        preview.check(config, infer.run_episode, infer.sample_step)
    assert re.search(r"prompts of 5 tokens.*trainer, .*sampler, .*not fit in host", capsys.readouterr().out, re.S)
    monkeypatch.setenv("FLATGRPO_SIZING", '{"gpu": 1}')
    with pytest.raises(UserError, match="FLATGRPO_SIZING is"):
        preview.check(config, infer.run_episode, infer.sample_step)


def test_ranks_wait_for_their_turn_and_share_one_automatic_pass(model_folder, tmp_path, monkeypatch):
    config, out = tiny.write_config(tmp_path, model_folder()), tmp_path / "out"
    monkeypatch.setenv("FLATGRPO_SIZING", json.dumps(ONE_GPU))
    flags = [config, "--steps=2", "--infer.max_staleness=0", "--infer.workers=2", "--train.segment_len=auto"]
    flags += ["--eval.path", tmp_path / "prompts.jsonl"]
    write_json(out / "cache/sampler-0.json", {"cache_gb": 0.001, "automatic": True})  # of a start that did not fit
    run_dir, trainers = RunDir(load_config([config])), []
    samplers = [forks.start("infer.py", *flags, f"--worker={worker}") for worker in range(2)]
    try:
        tiny.until(lambda: len([*out.glob("rollouts/step_000000/part-*")]) == 2)
        with run_dir.claim("turn-1"):  # as a sampler that evaluates after a resume
            trainers = forks.start_ranks(2, "train.py", *flags)

            def has_the_first():
                with suppress(UserError), run_dir.claim("turn-0"):
                    return False
                return True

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
            "flatgrpo.model.loading.load_base",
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
        (
            "train.py",
            "flatgrpo.trainer.checkpoint.WeightWriter.write_final",
            HUGE,
            "memory while writing the final model.",
        ),
        (
            "infer.py",
            "flatgrpo.engine.kv_cache.KVCache.append",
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


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_the_probe_does_not_take_a_lack_of_memory_for_an_unsupported_model(model_folder, error):
    def check():
        raise error

    with pytest.raises(type(error)):
        Probe(textbook.load(model_folder())).run(check)


def test_compaction_with_a_hybrid_teacher_is_refused_by_the_settings_alone(model_folder):
    compaction = {"window_size": 4, "stride": 2}
    config = Config(model={"name": model_folder()}, loss={"teacher": model_folder("lfm2")}, compaction=compaction)
    with pytest.raises(UserError, match=r"loss\.teacher, but .*lfm2 has recurrent layers"):
        memory.check_compaction(config)


def test_importing_our_code_leaves_cudnn_attention_on():
    assert torch.backends.cuda.cudnn_sdp_enabled()
