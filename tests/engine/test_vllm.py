"""`infer.engine = "vllm"`, against HF's own forward. Most of these need vLLM, and skip without it."""

import importlib.util
import json
import shutil

import numpy as np
import peft
import pyarrow.parquet as pq
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, TopKLogitsWarper, TopPLogitsWarper

from flatgrpo.config import load_config
from flatgrpo.engine import load_engine
from flatgrpo.errors import UserError
from flatgrpo.runs.run_dir import RunDir, Version
from flatgrpo.runs.weights import load_version
from flatgrpo.task import Task

import chatty
import decode
import forks
import saved
import textbook
import tiny

INSTALLED = importlib.util.find_spec("vllm") is not None
needs_vllm = pytest.mark.skipif(not INSTALLED, reason="needs the vllm extra")
SMALL = ["--infer.cache_gb", "0.05"]
VLLM = ["--infer.engine", "vllm", *SMALL]
WIDE = dict(hidden_size=128, initializer_range=0.1)  # vLLM needs a head size of 32 or more
PROMPTS = [[1, 5, 6], [1, *range(3, 33)] * 10]  # the second is long enough for the prefix cache
SECOND_END = 7


def random_model(seed):
    torch.manual_seed(seed)
    settings = tiny.COMMON | tiny.SHAPE | WIDE | dict(head_dim=32, tie_word_embeddings=True)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **settings))


def save_model(folder):
    model = random_model(0)
    model.generation_config = GenerationConfig(do_sample=True, top_k=2, eos_token_id=[tiny.EOS, SECOND_END])
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


def load(config, in_run=False):
    return load_engine(config, tiny.make_tokenizer(), in_run)


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """The engine and its config, at the base weights whenever a test starts."""
    folder = tmp_path_factory.mktemp("vllm")
    config = load_config([tiny.write_config(folder, save_model(folder / "model")), *VLLM, "--infer.batch_size", "5"])
    return load(config, in_run=True), config


def sample(engine, config, prompts=PROMPTS, room=None, **settings):
    settings = dict(group_size=config.infer.group_size, max_new_tokens=12, temperature=0.7) | settings
    return decode.sample(engine, prompts, [(len(prompt),) for prompt in prompts], room=room, **settings)


def assert_samples_from(reference, engine, config):
    for index, completion in enumerate(sample(engine, config)):
        prompt = PROMPTS[index // config.infer.group_size]
        expected = textbook.logprobs(reference, prompt + completion.ids, 0.7)[len(prompt) :]
        assert completion.logprobs == approx(expected.tolist(), abs=1e-3)


def publish(model, config, version):
    saved.publish(model, version, config)
    return version


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lora.rank", "2"], "Set lora.rank to 0"),
        (["--infer.top_k", "5"], "Training with infer.top_k or infer.top_p"),
        (["--infer.top_p", "0.9"], "Training with infer.top_k or infer.top_p"),
        (["--infer.temperature", "0.001"], "infer.temperature is 0.001"),
        (["--eval.temperature", "0.001"], "eval.temperature is 0.001"),
        (["--infer.engine_kwargs", '{"logprobs_mode": "raw_logprobs"}'], '"logprobs_mode"'),
    ],
)
def test_what_vllm_would_get_wrong_is_refused(tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        load(load_config([tiny.write_config(tmp_path, "unread"), *VLLM, *flags]), in_run=True)


def test_evaluation_under_torchrun_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    with pytest.raises(UserError, match="Start the script with python"):
        load(load_config([tiny.write_config(tmp_path, "unread"), *VLLM]))


@pytest.mark.skipif(INSTALLED, reason="needs an environment without vLLM")
def test_without_vllm_the_sampler_names_the_extra(model_folder, tmp_path):
    result = tiny.script("infer.py", tiny.write_config(tmp_path, model_folder()), *VLLM, check=False)
    assert result.returncode == 1 and ".[vllm]" in result.stdout and "Traceback" not in result.stdout


@needs_vllm
def test_top_k_and_top_p_reach_vllm_but_its_rows_are_not_written_for_training(loaded):
    engine, config = loaded
    for completion in sample(engine, config, prompts=PROMPTS[:1], top_k=6, top_p=0.8):
        whole = textbook.distributions(random_model(0).eval(), PROMPTS[0] + completion.ids, 0.7)[len(PROMPTS[0]) - 1 :]
        expected = TopPLogitsWarper(0.8)(None, TopKLogitsWarper(6)(None, whole)).log_softmax(-1)
        assert completion.logprobs == approx(expected[range(len(whole)), completion.ids].tolist(), abs=1e-3)
    config = config.model_copy(update={"infer": config.infer.model_copy(update={"top_k": 6})})
    with pytest.raises(UserError, match=r"Training with infer\.top_k"):
        chatty.sample(engine, Task(config, check_prompts=False))


@needs_vllm
def test_rows_end_at_end_tokens_stop_strings_and_their_own_limits(loaded):
    completions = sample(*loaded, prompts=PROMPTS[:1], room=[[1, 3, 12, 12] * 25], group_size=100, stop=["c", "ba"])
    seen = set()
    for completion, limit in zip(completions, [1, 3, 12, 12] * 25, strict=True):
        *before, last = completion.ids
        earlier, whole = ("".join(tiny.PIECES[i] for i in ids) for ids in (before, completion.ids))
        assert not {tiny.EOS, SECOND_END} & set(before) and "c" not in earlier and "ba" not in earlier
        why = last if last in (tiny.EOS, SECOND_END) else "string" if "c" in whole or "ba" in whole else "length"
        assert completion.finish_reason == ("length" if why == "length" else "stop")
        assert len(completion.ids) == limit if why == "length" else len(completion.ids) <= limit
        seen.add(why)
    assert seen == {tiny.EOS, SECOND_END, "string", "length"}


@needs_vllm
def test_draws_follow_the_whole_softmax_and_their_own_seeds(loaded):
    reference = textbook.load(loaded[1].model.name)
    expected = (reference(torch.tensor(PROMPTS[:1])).logits[0, -1] / 0.7).softmax(-1).detach().numpy()
    drawn = [x.ids[0] for x in sample(*loaded, prompts=PROMPTS[:1], group_size=2000, max_new_tokens=1)]
    assert np.bincount(drawn, minlength=tiny.VOCAB) / 2000 == approx(expected, abs=0.035)
    together, alone = sample(*loaded), sample(*loaded, prompts=PROMPTS[1:])
    assert [x.ids for x in together[4:]] == [x.ids for x in alone] and len({tuple(x.ids) for x in alone}) > 1


@needs_vllm
def test_temperature_zero_is_greedy(loaded):
    (completion,) = sample(*loaded, prompts=PROMPTS[:1], group_size=1, temperature=0.0)
    logits = textbook.load(loaded[1].model.name)(torch.tensor([PROMPTS[0] + completion.ids])).logits
    assert completion.ids == logits[0, 2:-1].argmax(-1).tolist()


@needs_vllm
def test_a_row_that_vllm_would_cut_short_is_refused(loaded):
    with pytest.raises(UserError, match="may reach 522 tokens, and vLLM has room for 512"):
        sample(*loaded, prompts=[[3] * 510])
    assert not loaded[0].busy and not loaded[0].llm.llm_engine.has_unfinished_requests()


@needs_vllm
def test_new_weights_arrive_whole_and_pruned_ones_do_not(loaded):
    engine, config = loaded
    assert_samples_from(base := textbook.load(config.model.name), engine, config)
    first = publish(random_model(1), config, Version().next())
    assert load_version(engine, RunDir(config), first)
    assert_samples_from(textbook.load(RunDir(config).weights(1)), engine, config)

    assert not load_version(engine, RunDir(config), Version(1, "abandoned-1"))
    shutil.rmtree(RunDir(config).weights(1))
    assert not load_version(engine, RunDir(config), first)
    untied = random_model(2)
    untied.lm_head.weight = torch.nn.Parameter(torch.randn_like(untied.lm_head.weight))
    untied.config.tie_word_embeddings = False
    with pytest.raises(UserError, match="tie_word_embeddings"):
        load_version(engine, RunDir(config), publish(untied, config, first.next()))
    assert load_version(engine, RunDir(config), Version())
    assert_samples_from(base, engine, config)


@needs_vllm
def test_adapters_as_the_model_are_merged(tmp_path):
    settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    reference = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(save_model(tmp_path / "base")), settings)
    reference.eval().save_pretrained(tmp_path / "adapters")
    config = load_config([tiny.write_config(tmp_path, tmp_path / "adapters"), *VLLM])
    engine = load(config, in_run=True)
    assert engine.end_tokens == {tiny.EOS, SECOND_END}
    assert_samples_from(reference, engine, config)
    assert load_version(engine, RunDir(config), publish(random_model(1), config, Version().next()))
    assert load_version(engine, RunDir(config), Version())
    assert_samples_from(reference, engine, config)


@needs_vllm
def test_a_sampler_serves_a_trainer_that_knows_nothing_of_it(tmp_path):
    tensors = load_file(path := save_model(tmp_path / "model") / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()  # tied, and stored twice
    save_file(tensors, path, {"format": "pt"})
    flags = [tiny.write_config(tmp_path, tmp_path / "model"), *SMALL, "--infer.max_staleness", "0"]
    (tmp_path / "rewards.py").write_text("def count_a(completion_ids, **_): return list(map(sum, completion_ids))")
    forks.finish([*forks.start_ranks(1, "train.py", *flags), forks.start("infer.py", *flags, *VLLM)])
    metrics = tiny.read_metrics(tmp_path / "out")
    assert [m["grad_norm"] > 0 and m["mismatch_kl_no_lag"] < 1e-8 for m in metrics] == [True] * 3


@needs_vllm
def test_a_run_with_turns_evaluates_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny, "SHAPE", tiny.SHAPE | WIDE)
    flags = [chatty.write_config(tmp_path), *VLLM, "--chat.concurrency", "3", "--infer.batch_size", "7"]
    flags += ["--eval.path", tmp_path / "prompts.jsonl", "--eval.every", "2"]
    tiny.script("run.py", *flags)
    tiny.script("run.py", *flags, "--steps", "4")
    out = tmp_path / "out"
    assert [m["mismatch_kl_no_lag"] < 1e-8 for m in tiny.read_metrics(out)] == [True] * 4
    records = pq.read_table(next((out / "rollouts" / "step_000003").glob("part-*"))).to_pylist()
    assert max(len(chatty.turns(record)) for record in records) > 1
    evals = [json.loads(path.read_text()) for path in sorted((out / "evals").iterdir())]
    assert [e["step"] for e in evals] == [0, 2, 4]
    alone = tiny.script("eval.py", *flags, "--model.name", out / "final").stdout
    assert json.loads(alone[alone.index("{\n") :])["reward"] == evals[-1]["reward"]
