"""RWKV against transformers' own, which divides some of its weights at its first call."""

import pytest
import torch
from pytest import approx
from transformers import AutoConfig, AutoModelForCausalLM

import utils
from flatgrpo.config import Config
from flatgrpo.model.source import trained_parameters
from flatgrpo.runs.resume import Progress
from flatgrpo.runs.run_dir import Version
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.loading import choose_trained, load_policies
from flatgrpo.trainer.policy import Policy

import saved
import textbook
import tiny

IDS = [1, 7, 3, 22, 9, 9, 30, 4]


def save(folder):
    torch.manual_seed(0)
    shape = dict(hidden_size=32, num_hidden_layers=3, rescale_every=1, layer_norm_epsilon=1e-12)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("rwkv", **tiny.COMMON | shape)).save_pretrained(folder)
    return str(folder)


def scores(model):
    return textbook.logprobs(model, IDS).tolist()


@pytest.mark.parametrize("rank", [0, 2])
def test_an_old_checkpoint_a_new_one_and_the_final_model_all_give_the_trained_policy(tmp_path, rank):
    config = Config(model={"name": save(tmp_path)}, lora={"rank": rank}, train={"lr": 0.01}, output_dir=tmp_path)
    old = Policy(textbook.load(config.model.name), torch.float32)
    scores(old.model)
    choose_trained(old.model, config, World())
    optimizer = utils.make_optimizer(old, config.train)
    textbook.logprobs(old.model, IDS).sum().backward()
    optimizer.step()
    saved.checkpoint(old.model, optimizer, progress := Progress(Version().next()), config)
    (tmp_path / "checkpoints" / "step_000001" / "undivided").unlink()

    start = load_policies(config, torch.float32, World())[0].model
    textbook.logprobs(start, IDS).sum().backward()
    for _ in ("old", "new"):
        policy = load_policies(config, torch.float32, World())[0]
        optimizer = utils.make_optimizer(policy, config.train)
        saved.restore(policy.model, optimizer, progress, config)
        assert scores(policy.model) == approx(scores(old.model), abs=1e-3)
        found = {name: 10 * optimizer.state[p]["exp_avg"] for name, p in trained_parameters(policy.model).items()}
        assert textbook.relative_error(found, {name: start.get_parameter(name).grad for name in found}) < 1e-3
        progress.version = progress.version.next()
        saved.checkpoint(policy.model, optimizer, progress, config)
    saved.finish(policy.model, progress.version, config)
    final = textbook.load(tmp_path / "final")
    assert final.config.rescale_every == 1 and scores(final) == approx(scores(old.model), abs=1e-3)


def test_a_sharded_rank_with_no_rows_reduces_the_decay_too(tmp_path):
    """A single token would not reach it."""
    tiny.write_rollouts(tmp_path / "out", [{"input_ids": IDS, "advantages": 1.0}])
    flags = [tiny.write_config(tmp_path, folder := save(tmp_path / "base")), "--steps=1", "--loss.kl_coef=0"]
    tiny.script("train.py", *flags, "--train.shard", ranks=2)
    name = "rwkv.blocks.0.attention.time_decay"
    assert not torch.equal(tiny.stored(tmp_path / "out" / "final")[name], tiny.stored(folder)[name])
