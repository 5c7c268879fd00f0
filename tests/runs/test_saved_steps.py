"""eval.py --step and --export."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from flatgrpo.config import Config, load_config
from flatgrpo.errors import UserError
from flatgrpo.model.source import untie
from flatgrpo.runs import evaluation
from flatgrpo.runs.resume import Progress
from flatgrpo.runs.run_dir import Version
from flatgrpo.runs.weights import SavedStep, check_fits_run
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.loading import load_policies

import pictured
import saved
import textbook
import tiny


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The config of a run of release 34b1397, whose checkpoint is from two sharded ranks."""
    shutil.copytree(tiny.ROOT / "tests" / "format1", tmp_path, dirs_exist_ok=True, symlinks=True)
    monkeypatch.chdir(tmp_path)
    return load_config(["run.toml"])


def printed(*arguments, **options):
    return json.loads(tiny.script("eval.py", *arguments, **options).stdout)


def loaded(config, step):
    """The model that eval.py --step samples from."""
    engine = saved.Holder(saved.sampler(config))
    SavedStep.find(config, step).load_into(engine)
    return engine.model


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def same_tensors(one, other):
    (one,), (other,) = ([load_file(path) for path in folder.glob("*.safetensors")] for folder in (one, other))
    return one.keys() == other.keys() and all(x.dtype == other[k].dtype and x.equal(other[k]) for k, x in one.items())


def test_a_released_checkpoint_scores_and_exports_as_the_weights_that_it_published(released, tmp_path):
    published = (tmp_path / "out/weights/step_000002").rename(tmp_path / "published")
    before = files(tmp_path / "out")
    result = printed("run.toml", "--step", 2, "--export", "copy", "--records", "two.parquet", cwd=tmp_path)
    assert json.loads((tmp_path / "out/evals/step_000002.json").read_text()).items() < result.items()
    assert (result["model"], result["model_revision"]) == ("model", "3eac1e4eded7454b")
    assert same_tensors(tmp_path / "copy", published) and files(tmp_path / "out") == before
    assert files(tmp_path / "copy").keys() == files(published).keys()
    recorded = evaluation.read_about(tmp_path / "two.parquet")["result"]
    assert recorded | {"records": "two.parquet", "export": "copy"} == result
    for step, folder in {0: "model", 1: "out/weights/step_000001", 2: "published"}.items():
        found, expected = loaded(released, step).state_dict(), textbook.load(folder).state_dict()
        assert all(found[name].equal(value) for name, value in expected.items())
    with pytest.raises(UserError, match=r"no records.*--step"):
        evaluation.find_records(tmp_path / "out/evals/step_000002.json")


def test_a_lora_checkpoint_in_bfloat16_answers_as_the_runs_sampler_did(model_folder, tmp_path):
    base = shutil.copytree(model_folder("gpt2"), tmp_path / "base")
    flags = [tiny.write_config(tmp_path, base), "--lora.rank", "2", "--model.dtype", "bfloat16"]
    held_out = ["--eval.path", tmp_path / "prompts.jsonl", "--eval.samples", 4, "--eval.temperature", 1]
    tiny.run(*flags, *held_out, "--steps", 1, "--train.lr", 0.05)
    flags += ["--model.name", str(base.rename(tmp_path / "moved"))]
    shutil.copytree(model_folder("llama"), base)  # which the run's adapters now name as their base
    out, config = tmp_path / "out", load_config(flags)
    SavedStep.find(config, 1).export(tmp_path / "from weights")
    published = (out / "weights/step_000001").rename(tmp_path / "published")

    result = printed(*flags, *held_out, "--step", 1, "--export", tmp_path / "adapters", "--lora.merge", "false")
    assert (json.loads((out / "evals/step_000001.json").read_text()) | {"model": flags[-1]}).items() < result.items()
    (again,) = (out / "extra_evals").iterdir()
    start, end = (evaluation.records_path(out, step) for step in (0, 1))
    assert pq.read_table(again).to_pylist() == pq.read_table(end).to_pylist() != pq.read_table(start).to_pylist()
    assert same_tensors(tmp_path / "adapters", published)
    SavedStep.find(config, 1).export(merged := tmp_path / "merged")
    assert same_tensors(merged, tmp_path / "from weights") and not list(tmp_path.glob(".*"))
    torch.testing.assert_close(tiny.flat(merged), tiny.flat(out / "final"), atol=0.01, rtol=0)  # bfloat16's rounding
    assert AutoTokenizer.from_pretrained(merged).chat_template == tiny.TEMPLATE


def test_tied_weights_in_bfloat16_are_exported_as_published_with_no_held_out_prompts(model_folder, tmp_path):
    flags = [tiny.write_config(tmp_path, model_folder("qwen3")), "--model.dtype", "bfloat16"]
    tiny.script("train.py", *flags, "--data.fake", "true", "--steps", 1)
    published = (tmp_path / "out/weights/step_000001").rename(tmp_path / "published")
    result = printed(*flags, "--step", 1, "--export", tmp_path / "copy")
    assert result["weights_id"] == json.loads((published / "version.json").read_text())["id"]
    assert same_tensors(tmp_path / "copy", published)
    assert (tmp_path / "copy/config.json").read_text() == (published / "config.json").read_text()

    config, expected = load_config(flags[:1]), textbook.load(published).state_dict()  # now in float32
    assert all(value.equal(expected[name]) for name, value in loaded(config, 1).state_dict().items())
    untie(model := textbook.load(config.model.name))  # as adapters under it do, and the release did not
    SavedStep.find(config, 1).load_into(saved.Holder(model))
    assert model.lm_head.weight.equal(expected["model.embed_tokens.weight"])


def test_a_frozen_vision_tower_is_exported_from_a_checkpoint_as_it_was_published(tmp_path):
    name = str(pictured.save("llava", tmp_path / "base"))
    config, version = Config(model={"name": name}, loss={"kl_coef": 0}, output_dir=tmp_path), Version().next()
    model = load_policies(config, torch.bfloat16, World())[0].model
    saved.checkpoint(model, torch.optim.SGD(saved.trained(model)), Progress(version), config)
    published = saved.publish(model, version, config, torch.bfloat16).rename(tmp_path / "published")
    (tmp_path / "config.json").write_text('{"compute_dtype": "torch.bfloat16"}')
    SavedStep.find(config, 1).export(tmp_path / "copy")
    assert same_tensors(tmp_path / "copy", published)


def test_a_checkpoints_index_is_never_executed(released):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    shutil.rmtree("out/weights")
    Path("out/checkpoints/step_000002/.metadata").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(UserError, match=r"step_000002.*mkdir, which is no part of a checkpoint"):
        loaded(released, 2)
    with pytest.raises(UserError, match=r"step_000002.*mkdir, which is no part of a checkpoint"):
        saved.restore(textbook.load("model"), None, Progress(Version(2)), released)  # as a resume does
    assert not Path("ran").exists()


def test_a_checkpoint_from_when_the_output_layer_was_tied_fills_both_matrices(model_folder, tmp_path):
    config = Config(model={"name": model_folder("qwen3")}, output_dir=tmp_path)
    old, new = (textbook.load(config.model.name) for _ in "ab")
    untie(new)
    before, after = (torch.optim.AdamW(model.parameters()) for model in (old, new))
    old.lm_head.weight.grad = torch.ones_like(old.lm_head.weight)
    before.step()
    saved.checkpoint(old, before, Progress(Version().next()), config)
    saved.restore(new, after, Progress(Version().next()), config)
    for weight in (new.lm_head.weight, new.get_input_embeddings().weight):
        assert torch.equal(weight, old.lm_head.weight) and after.state[weight]["exp_avg"].mean() == pytest.approx(0.1)


def test_what_cannot_be_loaded_or_written_is_refused_with_its_cause(released, model_folder):
    with pytest.raises(UserError, match=r"after 7 steps. It keeps: 0, 1, 2\."):
        SavedStep.find(released, 7)
    for flags, message in {
        ("--lora.rank", "2"): "lora.rank is 2 and the run's is 0",
        ("--model.name", model_folder("gpt2")): "the run's model at 3eac1e4eded7454b",
        ("--output_dir", "nowhere"): "nowhere has no config.json",
    }.items():
        with pytest.raises(UserError, match=message):
            check_fits_run(load_config(["run.toml", *flags]))
    assert check_fits_run(load_config(["run.toml", "--model.name", str(shutil.copytree("model", "moved"))]))
    for target, message in {"model": "already there", "out/weights/step_000003": "the run's own"}.items():
        with pytest.raises(UserError, match=message):
            SavedStep.find(released, 1).export(Path(target))
    found = SavedStep.find(released, 1)
    shutil.rmtree("out/weights")
    with pytest.raises(UserError, match="while it was read"):
        found.export(Path("copy"))
    assert not Path("copy").exists()
    os.truncate("out/checkpoints/step_000002/__1_0.distcp", 100)
    with pytest.raises(UserError, match="Cannot load out/checkpoints/step_000002"):
        loaded(released, 2)
    shutil.rmtree("out/checkpoints")
    assert SavedStep.find(released, 2).folder == Path("out/final")
