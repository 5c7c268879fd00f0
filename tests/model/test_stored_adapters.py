"""Models and adapters as people publish them, against peft's own unmerged model and plain `from_pretrained`."""

import copy
import itertools
import json
import shutil
from pathlib import Path

import huggingface_hub
import peft
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.model import attention, export, lm_head, loading, lora
from flatgrpo.model.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from flatgrpo.runs.run_dir import Version

import saved
import textbook
import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, on the very things that are tested
MORE, BOTH = tiny.VOCAB + 2, ["embed_tokens", "lm_head"]


def settings(*targets, **more):
    targets = ["q_proj", "down_proj", *targets]
    return peft.LoraConfig(task_type="CAUSAL_LM", **dict(r=2, lora_alpha=3, target_modules=targets) | more)


# name: the architecture (qwen3, gemma2 and gpt2 are tied), peft's settings, and the rows that the embedding is given
ADAPTERS = {
    "plain": ("qwen3", settings(), None),
    "conv1d": ("gpt2", settings(target_modules=["c_attn"], modules_to_save=["lm_head"]), MORE),
    "ranks": ("llama", settings(use_rslora=True, rank_pattern={"q_proj": 5}, alpha_pattern={"down_proj": 1}), None),
    "dora": ("llama", settings(use_dora=True), None),
    "pissa": ("llama", settings(init_lora_weights="pissa"), None),
    "experts": ("qwen3_moe", settings(target_modules=["q_proj"], target_parameters=["experts.down_proj"]), None),
    "biases": ("phi", settings(target_modules=["q_proj", "lm_head"], bias="all"), None),
    "norms": ("llama", settings(modules_to_save=["norm", "v_proj"]), None),
    "added": ("phi", settings(), MORE),
    "added_tied": ("qwen3", settings(), MORE),
    "added_tokens": ("llama", settings(trainable_token_indices=[MORE - 2, MORE - 1]), MORE),
    "added_tokens_tied": ("qwen3", settings(trainable_token_indices=[MORE - 2, MORE - 1]), MORE),
    "padded": ("qwen3", settings(modules_to_save=BOTH), 64),
    "shrunk": ("qwen3", settings(), tiny.VOCAB - 4),
    "saved_output": ("qwen3", settings(modules_to_save=["lm_head"]), None),
    "saved_embedding": ("qwen3", settings(modules_to_save=["embed_tokens"]), None),
    "saved_as_one": ("qwen3", settings(modules_to_save=BOTH, ensure_weight_tying=True), None),
    "lora_output": ("qwen3", settings("lm_head"), None),
    "lora_embedding": ("gemma2", settings("embed_tokens"), None),
    "lora_both": ("qwen3", settings(*BOTH), MORE),
}
STILL_TIED = ("plain", "added_tied", "added_tokens_tied", "shrunk", "saved_as_one")


def shake(model):
    for parameter in saved.trained(model):
        parameter.data += 0.1 * torch.randn_like(parameter)


def with_rows(base, rows):
    model = textbook.load(base)
    model.resize_token_embeddings(rows, mean_resizing=False)
    return model


def warm_up(base, adapter, rows, folder, **saving):
    """Save a trained adapter, and return peft's model of it."""
    torch.manual_seed(0)
    shake(model := peft.get_peft_model(with_rows(base, rows), copy.deepcopy(adapter)).eval())
    model.save_pretrained(folder, **saving)
    if rows and rows > tiny.VOCAB:
        tokenizer = tiny.make_tokenizer()
        tokenizer.add_tokens(["<x>", "<y>"])
        tokenizer.save_pretrained(folder)
    return model


@torch.no_grad()
def logits(model):
    """Of a sequence with every token in it, by the path that the model is on."""
    tokens = torch.arange(model.config.vocab_size)[None]
    if attention.on_fast_path(model):
        return lm_head.logits(model, attention.hidden_states(model, tokens, tokens, attention.attention)[0])
    return model(tokens).logits[0]


def assert_same(expected, *others):
    for other in others:
        torch.testing.assert_close(logits(other), logits(expected), atol=1e-3, rtol=0)


def train(name, out, **lora_settings):
    """Change what a run would train, and hand it to a sampler and to final/. Returns the trainer's model."""
    config = Config(model={"name": str(name), "dtype": "float32"}, output_dir=out, lora=lora_settings)
    trainer, sampler = loading.load_model(str(name), torch.float32, tiny.CPU), saved.sampler(config)
    if config.lora.rank:
        lora.add(trainer, config, torch.float32)
    shake(trainer)
    writer = saved.writer(trainer, Version().next(), config)
    writer.publish(now=True)
    writer.write_final()
    assert saved.load(sampler, Version().next(), config)
    assert_same(trainer, sampler)
    return trainer


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_loads_as_pefts_model_and_peft_opens_what_is_trained_on_it(model_folder, tmp_path, kind):
    architecture, adapter, rows = ADAPTERS[kind]
    expected = warm_up(base := model_folder(architecture), adapter, rows, warm := str(tmp_path / "warm"))
    assert loading.load_model_config(warm).vocab_size == (rows or tiny.VOCAB)
    assert len(loading.load_tokenizer(warm)) == min(MORE, max(rows or 0, tiny.VOCAB))
    assert_same(expected, model := loading.load_model(warm, torch.float32, tiny.CPU))
    assert model.config.tie_word_embeddings == (model.lm_head.weight is model.get_input_embeddings().weight)
    assert model.config.tie_word_embeddings or kind not in STILL_TIED

    lora.add(model, Config(model={"name": warm}, lora={"rank": 3, "alpha": 2}), torch.float32)
    shake(model)
    export.export(model, tmp_path / "step")
    assert_same(model, peft.PeftModel.from_pretrained(with_rows(base, rows), tmp_path / "step"))


@pytest.mark.parametrize(("kind", "rank"), [("shrunk", 0), ("lora_output", 0), ("padded", 2), ("lora_both", 2)])
def test_sampler_trainer_and_saved_models_agree_after_an_adapter(model_folder, tmp_path, kind, rank):
    architecture, adapter, rows = ADAPTERS[kind]
    warm_up(model_folder(architecture), adapter, rows, tmp_path / "warm")
    trainer, step = train(tmp_path / "warm", tmp_path, rank=rank), str(tmp_path / "weights" / "latest")
    assert_same(trainer, textbook.load(tmp_path / "final"), loading.load_weights(step, torch.float32))


def test_trained_tokens_are_enough_to_grow_the_base_alike_in_every_process(model_folder, tmp_path, capfd):
    expected = warm_up(model_folder("qwen3"), *ADAPTERS["added_tokens_tied"][1:], tmp_path, save_embedding_layers=False)
    assert_same(expected, loading.load_weights(str(tmp_path), torch.float32))
    assert "lacks rows" not in "".join(capfd.readouterr())
    warm_up(model_folder(), *ADAPTERS["added_tokens"][1:], tmp_path, save_embedding_layers=False)
    added = loading.load_weights(str(tmp_path), torch.float32).lm_head.weight[tiny.VOCAB :]  # saved nowhere
    torch.testing.assert_close(added, textbook.load(model_folder()).lm_head.weight.mean(0).expand(2, -1))
    assert "lacks rows for its added tokens" in "".join(capfd.readouterr())


@pytest.mark.parametrize("flags", ["--model.dtype float32", "--lora.rank 2 --lora.merge false"])
def test_a_run_from_added_tokens_and_a_saved_output_layer_is_on_policy(model_folder, tmp_path, flags):
    warm = warm_up(model_folder("qwen3"), settings(modules_to_save=["lm_head"]), MORE, tmp_path / "warm")
    config, out = tiny.write_config(tmp_path, tmp_path / "warm", prompts=("a <x>", "<y>b", "c")), tmp_path / "out"
    tiny.run(config, "--infer.max_staleness", 0, *flags.split())
    assert max(m["mismatch_kl"] for m in tiny.read_metrics(out)) < 1e-8
    opener = peft.AutoPeftModelForCausalLM.from_pretrained if "lora" in flags else textbook.load
    for step, model in ((0, warm), (2, opener(out / "weights" / "step_000002"))):
        for row in pq.read_table(out / "rollouts" / f"step_{step:06d}").to_pylist():
            expected = textbook.logprobs(model, row["input_ids"]).tolist()
            assert row["logprobs"][row["prompt_len"] :] == pytest.approx(expected[row["prompt_len"] :], abs=1e-3)
    assert_same(opener(out / "weights" / "step_000003"), opener(out / "final"))


def test_adapters_on_adapters_with_relative_names_open_from_any_folder(model_folder, tmp_path, monkeypatch):
    shutil.copytree(model_folder(), tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    names = ["base", "first/final", "second/final", "third/final"]
    trainers = [train(base, Path(name).parent, rank=2, merge=False) for base, name in itertools.pairwise(names)]
    monkeypatch.chdir(tmp_path / "first")
    for trainer, name in zip(trainers, names[1:], strict=True):
        assert_same(trainer, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / name))
        assert_same(trainer, peft.PeftModel.from_pretrained(textbook.load(model_folder()), tmp_path / name))
    assert all("lora_" in key for key in load_file(tmp_path / names[-1] / ADAPTER_WEIGHTS))


def test_a_stored_adapter_whose_base_is_an_adapter_still_opens(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    warm_up(model_folder(), settings(), None, "warm").merge_and_unload().save_pretrained("merged")
    expected = warm_up("merged", settings(), None, "stored")
    edit(Path("stored", ADAPTER_CONFIG), base_model_name_or_path="warm")
    assert_same(expected, loading.load_weights("stored", torch.float32))
    trainer = train("stored", Path("out"), rank=2, merge=False)
    assert_same(trainer, peft.AutoPeftModelForCausalLM.from_pretrained("out/final"))


def test_an_adapter_on_the_hub_finds_the_revision_of_its_base(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    base, warm = (tmp_path / f"models--someone--{name}" for name in ("base", "warm"))
    for repository, branch, commit in ((base, "old", "a" * 40), (warm, "main", "b" * 40)):
        (repository / "refs").mkdir(parents=True)
        (repository / "refs" / branch).write_text(commit)
    shutil.copytree(model_folder(), base / "snapshots" / ("a" * 40))
    expected = warm_up(model_folder(), settings(), None, folder := warm / "snapshots" / ("b" * 40))
    edit(folder / ADAPTER_CONFIG, base_model_name_or_path="someone/base", revision="old")

    assert_same(expected, loading.load_weights("someone/warm", torch.float32))
    assert loading.revision("someone/warm") == f"{'a' * 40}+{'b' * 40}"
    trainer = train("someone/warm", tmp_path / "out", rank=2, merge=False)
    assert peft.PeftConfig.from_pretrained(tmp_path / "out" / "final").base_model_name_or_path == "someone/base"
    assert_same(trainer, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out" / "final"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": None}, "adapter_config.json names no base"),
        ({"base_model_name_or_path": "warm"}, "adapter_config.json is its own base"),
        ({"base_model_name_or_path": "./gone"}, "Set base_model_name_or_path in warm/adapter_config.json"),
        ({"target_modules": ["q_proj"]}, "adapter_model.safetensors does not fit .*down_proj"),
        ({"target_modules": ["q_proj", "down_proj", "k_proj"]}, "adapter_model.safetensors does not fit .*k_proj"),
        ({"r": 3}, "Cannot load warm .*size mismatch"),
        ({"alora_invocation_tokens": [3]}, "peft cannot merge warm"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(model_folder, tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    warm_up(model_folder(), settings(), None, "warm")
    edit(Path("warm", ADAPTER_CONFIG), **changes)
    with pytest.raises(UserError, match=message):
        loading.load_weights("warm", torch.float32)


def test_an_adapter_that_is_a_prompt_or_is_damaged_or_a_pickle_is_refused(model_folder, tmp_path):
    warm_up(model_folder(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), None, tmp_path)
    with pytest.raises(UserError, match="peft cannot merge"):
        loading.load_weights(str(tmp_path), torch.float32)
    (tmp_path / ADAPTER_WEIGHTS).write_text("cut short")
    with pytest.raises(UserError, match=r"Cannot read .*adapter_model.safetensors"):
        loading.load_model_config(str(tmp_path))
    (tmp_path / ADAPTER_WEIGHTS).rename(tmp_path / "adapter_model.bin")
    with pytest.raises(UserError, match="Save the adapters as safetensors"):
        loading.load_weights(str(tmp_path), torch.float32)


@pytest.mark.parametrize("gap", [0.1, 1e-7])  # the small one is lost in bfloat16
def test_two_matrices_under_a_tied_config_stay_two(model_folder, tmp_path, gap):
    path = shutil.copytree(model_folder("qwen3"), folder := tmp_path / "in") / "model.safetensors"
    matrix = (tensors := load_file(path))["model.embed_tokens.weight"].bfloat16().float()
    save_file(tensors | {"model.embed_tokens.weight": matrix, "lm_head.weight": matrix * (1 + gap)}, path)
    assert_same(textbook.load(folder), loading.load_model(str(folder), torch.float32, tiny.CPU))
    for rank in (2, 0):
        trainer = train(folder, tmp_path, rank=rank)
        assert_same(trainer, final := textbook.load(tmp_path / "final"))
        assert not final.config.tie_word_embeddings
    sampler = loading.load_model(str(folder), torch.bfloat16, tiny.CPU)
    assert saved.load(sampler, Version().next(), Config(model={"name": str(folder)}, output_dir=tmp_path))
    assert all(torch.equal(x, trainer.get_parameter(name).bfloat16()) for name, x in sampler.state_dict().items())


@pytest.mark.parametrize(("file", "rank"), [("generation_config.json", 2), ("config.json", 0)])
def test_generation_defaults_that_hf_refuses_to_save_reach_the_final_model(model_folder, tmp_path, file, rank):
    shutil.copytree(model_folder(), folder := tmp_path / "in")
    edit(folder / file, temperature=0.1, top_p=0.5, length_penalty=2.0, max_length=77, output_attentions=True)
    edit(folder / "generation_config.json", eos_token_id=[2, 9])
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    assert_same(train(folder, tmp_path, rank=rank), final := textbook.load(tmp_path / "final"))
    for stored in (final.generation_config, GenerationConfig.from_pretrained(tmp_path / "final")):
        assert (stored.temperature, stored.top_p, stored.max_length) == (0.1, 0.5, 77)
        assert stored.eos_token_id == (2 if file == "config.json" else [2, 9])


@pytest.mark.parametrize(("rows", "rank"), [(64, 0), (tiny.VOCAB - 2, 2)])
def test_an_embedding_of_another_size_than_the_tokenizer_keeps_its_size(model_folder, tmp_path, rows, rank):
    with_rows(model_folder("qwen3"), rows).save_pretrained(tmp_path / "in")
    tiny.make_tokenizer().save_pretrained(tmp_path / "in")
    tiny.run(tiny.write_config(tmp_path, tmp_path / "in"), "--infer.max_staleness", 0, "--lora.rank", rank)
    assert max(m["mismatch_kl"] for m in tiny.read_metrics(tmp_path / "out")) < 1e-8
    final = tmp_path / "out" / "final"
    assert (len(textbook.load(final).lm_head.weight), len(AutoTokenizer.from_pretrained(final))) == (rows, tiny.VOCAB)
