"""LoRA against peft's own model and plain autograd."""

import json

import peft
import pyarrow.parquet as pq
import pytest
import torch
from pytest import approx

from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.model import export, loading, lora
from flatgrpo.runs.run_dir import Version

import saved
import textbook
import tiny


def with_adapters(base, folder):
    return peft.PeftModel.from_pretrained(textbook.load(base), folder, is_trainable=True).eval()


@pytest.mark.parametrize(
    ("architecture", "ranks", "targets"), [("gpt2", 1, []), ("qwen3", 2, []), ("llama", 1, ["q_proj", "down_proj"])]
)
def test_the_adapters_update_is_the_textbooks_with_the_base_as_reference(
    model_folder, tmp_path, architecture, ranks, targets
):
    folder, out = model_folder(architecture), tmp_path / "out"
    records = textbook.make_records(base := textbook.load(folder), [(7, [1, 5, 22, 3]), (3, [4, 2])])
    for step in range(2):  # the second, since at first one half of each adapter is zero
        tiny.write_rollouts(out, records, step)
    flags = "--steps 2 --train.optimizer sgd --train.lr 0.02 --train.max_grad_norm 0 --train.segment_len 12"
    flags += " --loss.kl_coef 0.5 --lora.rank 3 --train.shard"
    config = tiny.write_config(tmp_path, folder)
    tiny.script("train.py", config, *flags.split(), "--lora.targets", json.dumps(targets), ranks=ranks)

    before, after = (with_adapters(folder, out / "weights" / f"step_00000{n}") for n in (1, 2))
    expected = {name: g for name, g in textbook.gradient(before, base, records, kl_coef=0.5).items() if "lora" in name}
    found = {name: (before.get_parameter(name) - after.get_parameter(name)).detach() / 0.02 for name in expected}
    assert textbook.relative_error(found, expected) < 1e-3 and tiny.read_metrics(out)[1]["kl"] > 1e-4
    assert not list((out / "weights" / "latest").glob("model*"))

    ids = records[0]["input_ids"]
    for merged in (textbook.load(out / "final"), loading.load_weights(str(out / "weights" / "latest"), torch.float32)):
        assert not any("lora" in name for name in merged.state_dict())
        assert textbook.logprobs(merged, ids).tolist() == approx(textbook.logprobs(after, ids).tolist(), abs=1e-4)


def test_an_error_in_the_references_pass_leaves_a_checkpoint_that_resumes(model_folder, tmp_path):
    out, record = tmp_path / "out", {"input_ids": [*range(1, 9)], "prompt_len": 2, "advantages": 1.0}
    flags = [tiny.write_config(tmp_path, model_folder("dynamic_rope")), "--lora.rank=2", "--steps=2"]
    tiny.write_rollouts(out, [record])
    tiny.write_rollouts(out, [record | {"evictions": [{"at": 6, "start": 2, "count": 2}]}], step=1)
    assert "cannot leave out evicted tokens" in tiny.script("train.py", *flags, check=False).stdout
    tiny.write_rollouts(out, [record], step=1)
    assert "resuming after step 1" in tiny.script("train.py", *flags).stdout


def test_a_lora_run_in_bfloat16_learns_on_policy(model_folder, tmp_path):
    """test_quantize.py has a run in float32, and evaluates its adapters."""
    flags = [tiny.write_config(tmp_path, model_folder()), "--lora.rank", 4, "--lora.merge", False, "--steps", 15]
    tiny.run(*flags, "--infer.max_staleness", 0, "--infer.group_size", 8, "--model.dtype", "bfloat16")
    metrics = tiny.read_metrics(out := tmp_path / "out")
    assert metrics[-1]["reward"] > metrics[0]["reward"] + 0.2 and metrics[0]["kl"] == 0
    assert max(m["mismatch_kl"] for m in metrics) < 1e-2
    assert pq.read_table(out / "rollouts" / "step_000014")["policy_version"][0].as_py() == 14


def test_hand_overs_leave_the_samplers_base_unchanged(model_folder, tmp_path):
    config = Config(model={"name": model_folder("qwen3_moe")}, output_dir=tmp_path, lora={"rank": 2})
    trainer, sampler = (loading.load_model(config.model.name, torch.bfloat16, tiny.CPU) for _ in range(2))
    base = {parameter: parameter.clone() for parameter in sampler.parameters()}
    lora.add(trainer, config, torch.float32)
    lora.add(sampler, config, torch.bfloat16)
    writer = saved.writer(trainer, Version(), config, torch.bfloat16)
    for _ in range(100):
        for parameter in saved.trained(trainer):
            parameter.data.normal_()
        writer.progress.version = writer.progress.version.next()
        writer.publish(now=True)
        assert saved.load(sampler, writer.progress.version, config)
    assert all(torch.equal(parameter, old) for parameter, old in base.items())
    assert all(torch.equal(p, trainer.get_parameter(name).bfloat16()) for name, p in sampler.named_parameters())


@pytest.mark.parametrize(
    "other", [{"targets": ["q_proj"]}, {"targets": ["k_proj", "v_proj"]}, {"targets": []}, {"rank": 2}]
)
def test_a_sampler_with_other_adapters_refuses_the_trainers(model_folder, tmp_path, other):
    trainer, sampler = textbook.load(model_folder()), textbook.load(model_folder())
    settings = {"rank": 1, "targets": ["q_proj", "v_proj"]}
    for model, chosen in ((trainer, settings), (sampler, settings | other)):
        lora.add(model, Config(model={"name": "x"}, lora=chosen), torch.float32)
    for parameter in saved.trained(trainer):
        parameter.data.normal_()
    export.export(trainer, tmp_path)
    with pytest.raises(UserError, match="holds other weights"):
        loading.load_in_place(sampler, tmp_path)


def test_a_target_that_is_no_inner_linear_layer_is_refused(model_folder):
    config = Config(model={"name": model_folder()}, lora={"rank": 2, "targets": ["q_proj", "lm_head"]})
    with pytest.raises(UserError, match=r'"lm_head".*Choose from: down_proj, gate_proj'):
        lora.add(textbook.load(model_folder()), config, torch.float32)
