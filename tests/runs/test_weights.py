import os

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.model import export, loading
from flatgrpo.runs import retention
from flatgrpo.runs.run_dir import RunDir, Version

import forks
import saved
import textbook
import tiny


def settings(model, output_dir, **more):
    return Config(model={"name": model}, output_dir=output_dir, **more)


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [("gpt2", torch.float32), ("llama", torch.bfloat16), ("qwen3", torch.bfloat16), ("qwen3_moe", torch.float32)],
)
def test_a_version_opens_with_from_pretrained_and_loads_in_place(model_folder, tmp_path, architecture, dtype):
    folder = model_folder(architecture)
    trainer, sampler = loading.load_model(folder, torch.float32, tiny.CPU), loading.load_model(folder, dtype, tiny.CPU)
    trainer.load_state_dict(textbook.nudged(folder).state_dict())
    addresses = [parameter.data_ptr() for parameter in sampler.parameters()]
    config = settings(folder, tmp_path)
    saved.publish(trainer, Version().next(), config, dtype)

    assert saved.load(sampler, RunDir(config).latest(), config)
    assert addresses == [parameter.data_ptr() for parameter in sampler.parameters()]
    opened = AutoModelForCausalLM.from_pretrained(tmp_path / "weights" / "latest")
    assert (opened.dtype, trainer.dtype, opened.config._attn_implementation) == (dtype, torch.float32, "sdpa")
    for model in (opened, sampler):
        assert (model.lm_head.weight is model.get_input_embeddings().weight) == (architecture in ("gpt2", "qwen3"))
        assert all(torch.equal(p, trainer.get_parameter(name).to(dtype)) for name, p in model.named_parameters())
        assert all(torch.equal(b, trainer.get_buffer(name)) for name, b in model.named_buffers())
    assert AutoTokenizer.from_pretrained(tmp_path / "weights" / "latest").chat_template == tiny.TEMPLATE


def test_a_failed_write_leaves_what_was_there(model_folder, tmp_path):
    model, config = loading.load_model(model_folder(), torch.float32, tiny.CPU), settings(model_folder(), tmp_path)
    saved.finish(model, first := Version().next(), config)
    writer = saved.writer(model, first.next(), config)
    writer.tokenizer_files["config.json/under-a-file"] = b""
    with pytest.raises(UserError, match=r"Cannot write .*final \(FileExistsError.*\)\.$"):
        writer.write_final()
    assert os.listdir(tmp_path) == ["final"] and Version.read(tmp_path / "final") == first


def test_pruning_spares_the_last_and_every_kth_and_finishes_what_was_cut_short(tmp_path):
    for number in (2, 3, 4, 7, 999_999, 1_000_000):
        (tmp_path / f"step_{number:06d}").mkdir()
    (tmp_path / "step_000001.json").touch()
    (tmp_path / ".step_000001.old" / "in-the-way").mkdir(parents=True)
    (tmp_path / "notes.txt").touch()
    retention.prune(tmp_path, before=999_999, keep_every=2)
    assert set(os.listdir(tmp_path)) == {"step_000002", "step_000004", "step_999999", "step_1000000", "notes.txt"}


def test_a_sampler_sees_only_whole_versions_while_they_come_and_go(model_folder, tmp_path):
    config = settings(model_folder(), tmp_path, weights={"keep_last": 1})
    (tmp_path / "publish.py").write_text(
        "import sys, torch, saved\nfrom flatgrpo import config\nfrom flatgrpo.model import export, loading\n"
        "from flatgrpo.runs.run_dir import Version\n"
        "settings = config.Config.model_validate_json(sys.argv[1])\n"
        "model = loading.load_weights(settings.model.name, torch.float32)\n"
        "writer = saved.writer(model, Version(), settings)\n"
        "for number in range(1, 101):\n"
        "    for parameter in model.parameters(): parameter.data.fill_(number)\n"
        "    writer.progress.version = writer.progress.version.next()\n"
        "    writer.publish(now=True)\n"
    )
    publisher = forks.start(tmp_path / "publish.py", config.model_dump_json())
    sampler = loading.load_model(model_folder(), torch.float32, tiny.CPU)
    while publisher.is_alive():
        if (version := RunDir(config).latest()) and version.number and saved.load(sampler, version, config):
            assert all((parameter == version.number).all() for parameter in sampler.parameters())
    forks.finish([publisher])
    last = RunDir(config).latest()
    assert last.number == 100 and saved.load(sampler, last, config)
    assert not saved.load(sampler, Version(99, "pruned"), config)
    assert not saved.load(sampler, Version(100, "abandoned"), config)


def test_a_version_that_lacks_one_of_its_files_is_refused(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "LARGE", 0)
    config, model = settings(model_folder(), tmp_path), textbook.load(model_folder())
    next(saved.publish(model, Version().next(), config).glob("model-00002-*")).unlink()
    with pytest.raises(UserError, match="holds other weights"):
        saved.load(model, Version().next(), config)


def test_a_model_with_missing_weights_is_refused(model_folder, tmp_path):
    textbook.load(model_folder()).model.save_pretrained(tmp_path)  # no output layer
    with pytest.raises(UserError, match=r"lacks weights \(lm_head.weight\)"):
        loading.load_model(str(tmp_path), torch.float32, tiny.CPU)
