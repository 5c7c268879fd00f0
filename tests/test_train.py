"""train.py as real processes, on files that another program wrote."""

import json
import shutil

import pytest
import torch
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import models
import train
from config import TrainConfig
from segments import Policy
from utils import UserError

import textbook
import tiny

STEPS = [[(7, [1, 5, 12, 3]), (1, [4, 2]), (13, [20, 1, 9])], [(5, [3, 8]), (4, [2])], [(6, [4])]]
LR = 0.2


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3"])
def test_each_update_is_the_textbooks(model_folder, tmp_path, architecture, ranks):
    """With SGD, the difference of two versions is the gradient. The last step leaves the second rank no row."""
    folder, out = model_folder(architecture), tmp_path / "out"
    base = textbook.load(folder)
    records = [textbook.make_records(base, groups, seed) for seed, groups in enumerate(STEPS)]
    for step, rows in enumerate(records):
        tiny.write_rollouts(out, rows, step, parts=2)
    flags = f"--train.optimizer sgd --train.lr {LR} --train.max_grad_norm 0 --train.segment_len 24 --loss.kl_coef 0.1"
    tiny.script("train.py", tiny.write_config(tmp_path, folder), *flags.split(), "--weights.keep_last", 3, ranks=ranks)

    before = textbook.load(folder)
    for step, (rows, metrics) in enumerate(zip(records, tiny.read_metrics(out), strict=True)):
        after = textbook.load(out / "weights" / f"step_{step + 1:06d}")
        found = {name: (p - after.get_parameter(name)).detach() / LR for name, p in before.named_parameters()}
        expected = textbook.gradient(before, base, rows, kl_coef=0.1)
        assert textbook.relative_error(found, expected) < 1e-4
        assert metrics["loss"] == approx(textbook.loss(before, base, rows, kl_coef=0.1).item(), rel=1e-4, abs=1e-6)
        assert metrics["grad_norm"] == approx(sum(g.square().sum() for g in expected.values()).sqrt().item(), rel=1e-4)
        assert (metrics["kl"] > 1e-9) == (step > 0)
        before = after


def test_the_shared_prompt_backward_is_exact_under_fsdp2(model_folder):
    output = tiny.torchrun(2, "tests/fsdp_rank.py", model_folder("qwen3"), PYTHONPATH=str(tiny.ROOT)).stdout
    errors = [float(line.split()[1]) for line in output.splitlines() if line.startswith("error")]
    assert len(errors) == 2 and max(errors) < 1e-4


def test_fake_data_trains_under_accelerate_with_no_sampler_or_tokenizer(model_folder, tmp_path):
    shutil.copytree(model_folder(), tmp_path / "model", ignore=shutil.ignore_patterns("token*", "*.jinja"))
    (tmp_path / "run.toml").write_text(f'model.name = "{tmp_path / "model"}"\ninfer.max_new_tokens = 5')
    out = tmp_path / "out"
    flags = ["--data.fake", "--steps", "3", "--output_dir", out, "--model.dtype", "bfloat16"]
    launch = ["-m", "accelerate.commands.launch", "--num_processes", "1", "train.py", tmp_path / "run.toml", *flags]
    assert "step 3/3" in tiny.python(*launch).stdout

    metrics = tiny.read_metrics(out)
    assert [(m["step"], m["tokens"]) for m in metrics] == [(step, 8 * 8 * 5) for step in range(3)]
    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("grad_norm")
    assert [event.value for event in events] == approx([m["grad_norm"] for m in metrics])
    assert json.loads((out / "config.json").read_text())["versions"]["torch"] == torch.__version__
    # Three steps of 1e-6 are far below what bfloat16 resolves. The master weights keep them.
    moved = textbook.load(out / "final").model.norm.weight - 1
    assert 1e-6 < moved.abs().max() < 4e-6

    again = tiny.python("train.py", tmp_path / "run.toml", *flags, check=False)
    assert again.returncode == 1 and "already holds a run" in again.stdout and tiny.read_metrics(out) == metrics


def test_a_step_with_nothing_to_learn_from_moves_nothing(model_folder, tmp_path):
    tiny.write_rollouts(tmp_path / "out", [{"input_ids": [1, 2], "group_id": 0, "reward": r} for r in (1.0, 1.0, None)])
    tiny.torchrun(2, "train.py", tiny.write_config(tmp_path, model_folder()), "--steps", "1", "--loss.kl_coef", "0")
    (metrics,) = tiny.read_metrics(tmp_path / "out")
    assert [metrics[name] for name in ("loss", "grad_norm", "no_signal_frac", "entropy", "kl")] == [0, 0, 1, None, None]
    before, after = (dict(textbook.load(f).named_parameters()) for f in (model_folder(), tmp_path / "out" / "final"))
    assert all(torch.equal(before[name], after[name]) for name in before)


def test_the_gradient_is_clipped_and_a_non_finite_one_is_not_applied(model_folder):
    policy = Policy(models.load_model(model_folder(), torch.float32, tiny.CPU), torch.float32)
    settings = TrainConfig(optimizer="sgd", lr=1, max_grad_norm=0.5)
    optimizer, weight = train.make_optimizer(policy, settings), policy.model.model.norm.weight
    weight.grad[:2] = torch.tensor([3.0, 4.0])
    assert train.update(policy, optimizer, settings, 0) == approx(5)
    weight.grad[0] = torch.nan
    with pytest.raises(UserError, match="step 1 is not finite"):
        train.update(policy, optimizer, settings, 1)
    assert weight[:3].tolist() == approx([0.7, 0.6, 1])
