import json
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import models
import weights
from utils import UserError

import textbook
import tiny


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3", "qwen3_moe"])
def test_a_version_opens_with_from_pretrained_and_loads_in_place(model_folder, tmp_path, architecture, dtype):
    folder = model_folder(architecture)
    trainer, sampler = models.load_model(folder, torch.float32, tiny.CPU), models.load_model(folder, dtype, tiny.CPU)
    trainer.load_state_dict(textbook.nudged(folder).state_dict())
    addresses = [parameter.data_ptr() for parameter in sampler.parameters()]
    weights.publish(trainer, tmp_path, 1, dtype, weights.tokenizer_files(folder))

    assert weights.update(sampler, tmp_path, weights.Version()).number == 1
    assert addresses == [parameter.data_ptr() for parameter in sampler.parameters()]
    opened = AutoModelForCausalLM.from_pretrained(tmp_path / "weights" / "latest")
    assert (opened.dtype, trainer.dtype, opened.config._attn_implementation) == (dtype, torch.float32, "sdpa")
    for model in (opened, sampler):
        assert (model.lm_head.weight is model.get_input_embeddings().weight) == (architecture in ("gpt2", "qwen3"))
        assert all(torch.equal(p, trainer.get_parameter(name).to(dtype)) for name, p in model.named_parameters())
        assert all(torch.equal(b, trainer.get_buffer(name)) for name, b in model.named_buffers())
    assert AutoTokenizer.from_pretrained(tmp_path / "weights" / "latest").chat_template == tiny.TEMPLATE


def test_generation_defaults_that_hf_refuses_to_save_are_kept(model_folder, tmp_path):
    shutil.copytree(model_folder(), tmp_path / "in")
    (tmp_path / "in" / "generation_config.json").write_text('{"top_k": 1, "temperature": 0.1, "eos_token_id": [2, 9]}')
    weights.save(models.load_model(str(tmp_path / "in"), torch.float32, tiny.CPU), tmp_path / "out", torch.float32, {})
    saved = json.loads((tmp_path / "out" / "generation_config.json").read_text())
    assert (saved["top_k"], saved["eos_token_id"]) == (1, [2, 9])


def test_a_failed_publication_leaves_nothing(model_folder, tmp_path):
    model = models.load_model(model_folder(), torch.float32, tiny.CPU)
    with pytest.raises(OSError):
        weights.publish(model, tmp_path, 1, torch.float32, {Path("config.json/under-a-file"): b""})
    assert os.listdir(tmp_path / "weights") == [] and weights.newest(tmp_path) == 0


def test_the_last_versions_stay_and_a_failed_delete_is_only_logged(tmp_path, capsys):
    root = tmp_path / "weights"
    for number in (2, 3, 999_999, 1_000_000):
        (root / f"step_{number:06d}").mkdir(parents=True)
    (root / "step_000001").touch()  # not a folder, so deleting it as one fails, for root too
    weights.prune(tmp_path, keep_last=2)
    assert {path.name for path in root.glob("step_*")} == {"step_999999", "step_1000000"}
    assert "could not delete" in capsys.readouterr().out


def test_a_sampler_sees_only_whole_versions_while_they_come_and_go(model_folder, tmp_path):
    publisher = (
        "import sys, pathlib, torch, models, weights\n"
        "model, out = models.load_model(sys.argv[1], torch.float32, torch.device('cpu')), pathlib.Path(sys.argv[2])\n"
        "for number in range(1, 101):\n"
        "    for parameter in model.parameters(): parameter.data.fill_(number)\n"
        "    weights.publish(model, out, number, torch.float32, {}); weights.prune(out, 1)\n"
    )
    thread = threading.Thread(target=tiny.python, args=["-c", publisher, model_folder(), tmp_path])
    sampler, version = models.load_model(model_folder(), torch.float32, tiny.CPU), weights.Version()
    thread.start()
    while thread.is_alive():
        version = weights.update(sampler, tmp_path, version)
        assert version.number == 0 or all((parameter == version.number).all() for parameter in sampler.parameters())
        thread.join(0.001)
    assert weights.update(sampler, tmp_path, version).number == 100


def test_a_model_with_missing_weights_is_refused(model_folder, tmp_path):
    textbook.load(model_folder()).model.save_pretrained(tmp_path)  # no output layer
    with pytest.raises(UserError, match=r"lacks weights \(lm_head.weight\)"):
        models.load_model(str(tmp_path), torch.float32, tiny.CPU)
