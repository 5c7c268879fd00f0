"""The calls that train.py makes for a step, for tests that run in one process, and their check against the textbook."""

import tempfile
from functools import cache

import pytest
import torch

import data
import loss
from flatgrpo import rollouts
from flatgrpo.config import Config
from flatgrpo.model import loading
from flatgrpo.rollouts import Limits, Sample
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.policy import Policy

import textbook
import tiny


def write_records(path, records, metadata=None):
    rollouts.write(path, [Sample.from_columns(record) for record in records], metadata)
    return path


def read_batch(files, limits, config, rank, ranks, device):
    samples = data.read(files, limits, config, rank)
    data.add_advantages(samples, loss, config.loss, config.infer.max_new_tokens)
    batch = data.shard(samples, World(rank, ranks, device), config.loss, config.infer.max_new_tokens)
    return batch, data.step_metrics(samples, config)


def score_frozen(reference, teacher, batch, config):
    if reference:
        batch.ref_logprobs = reference.logprobs(batch, config.train.segment_len)
    if teacher:
        batch.teacher_logprobs = teacher.teacher_logprobs(batch, config.train.segment_len)


def add_gradient(policy, batch, config):
    return policy.forward_backward(batch, loss.grpo_loss, loss.penalties, config.loss, config.train)


@cache
def twins(folder):
    """The textbook's policy, and its base model."""
    return textbook.nudged(folder), textbook.load(folder)


def loaded(folder, role, dtype=torch.float32, device=tiny.CPU):
    """A model as the trainer loads it. Tests share it, since its probe takes longer than most of them.

    Leave the weights of the role "base" as they are. Those of "policy" may have been changed by any test.
    """
    return _loaded(folder, role, dtype, device)


@cache
def _loaded(folder, role, dtype, device):
    return loading.load_model(folder, dtype, device)


def read(records, config, device=tiny.CPU):
    with tempfile.TemporaryDirectory() as folder:
        files = tiny.write_rollouts(folder, records, parts=2)
        return read_batch(files, Limits(0, 0, tiny.VOCAB), config, 0, 1, device)[0]


def trained(folder, records, segment_len, kl_coef=0.04, dtype=torch.float32, device=tiny.CPU, mode="exact"):
    """The gradient and the metrics of one update of the nudged model."""
    config = Config(
        model={"name": folder}, train={"segment_len": segment_len, "segment_mode": mode}, loss={"kl_coef": kl_coef}
    )
    policy = Policy(loaded(folder, "policy", torch.float32, device), dtype)
    policy.model.load_state_dict(twins(folder)[0].state_dict())
    tiny.zero_gradients(policy)
    batch = read(records, config, device)
    score_frozen(Policy(loaded(folder, "base", dtype, device), dtype) if kl_coef else None, None, batch, config)
    metrics = add_gradient(policy, batch, config)
    return {name: parameter.grad.clone() for name, parameter in policy.model.named_parameters()}, metrics


def check(folder, records, segment_len, kl_coef=0.04, **options):
    gradient, metrics = trained(folder, records, segment_len, kl_coef, **options)
    assert textbook.relative_error(gradient, textbook.gradient(*twins(folder), records, kl_coef)) < 1e-4
    assert metrics["loss"] == pytest.approx(textbook.loss(*twins(folder), records, kl_coef).item(), abs=1e-5, rel=1e-4)
    return metrics
