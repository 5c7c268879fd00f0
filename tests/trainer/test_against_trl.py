"""Each objective's loss and gradient against TRL's, on one batch of a tiny Llama. Needs `pip install trl`.

TRL's trainer samples the batch, scores it and computes its own advantages. We get the same tokens and rewards as a
rollout file. Then both models get the same push, as from a first update, so that the ratios are not 1, and the second
update is compared.
"""

import tomllib
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM

from flatgrpo.config import Config
from flatgrpo.model import loading as models
from flatgrpo.rollouts import Limits
from flatgrpo.trainer.policy import Policy

import stepping
import tiny

trl = pytest.importorskip("trl")
get_soft_overlong_punishment = pytest.importorskip("trl.rewards").get_soft_overlong_punishment

PROMPTS, GROUP, LENGTH, TEMPERATURE = ["a cat", "the dog: ", "why? so."], 6, 24, 0.8
REWARD = 1000  # large, so that adding 1e-4 (TRL) or 1e-6 (ours) to the deviation makes no difference
TOLERANCE = 1e-4


def shipped(name):
    return tomllib.loads((tiny.ROOT / "configs" / f"{name}.toml").read_text())["loss"]


KL = dict(beta=0.04, use_bias_correction_kl=False)
CASES = {  # our [loss], and TRL's settings
    "GRPO": ({}, dict(loss_type="dapo", **KL)),
    "GRPO, mean of sequences": (dict(normalize="sequence"), dict(loss_type="grpo", **KL)),
    "GRPO, batch scale": (dict(scale="batch"), dict(loss_type="dapo", scale_rewards="batch", **KL)),
    "Dr. GRPO": (shipped("dr_grpo"), dict(loss_type="dr_grpo", scale_rewards="none")),
    "DAPO": (
        shipped("dapo") | dict(overlong_buffer=12, overlong_penalty=REWARD),
        dict(loss_type="dapo", epsilon_high=0.28, mask_truncated_completions=True, reward_weights=[1, REWARD]),
    ),
    "GSPO": (
        shipped("gspo"),
        dict(loss_type="grpo", importance_sampling_level="sequence", epsilon=3e-4, epsilon_high=4e-4),
    ),
    "CISPO": (shipped("cispo") | dict(clip_high=0.3), dict(loss_type="cispo", epsilon_high=1.3)),  # so that it acts
    "entropy bonus": (dict(kl_coef=0, entropy_coef=0.1), dict(loss_type="dapo", entropy_coef=0.1)),
    "importance correction": (
        dict(kl_coef=0, importance_cap=1.2),
        dict(loss_type="dapo", vllm_importance_sampling_mode="token_truncate", vllm_importance_sampling_clip_max=1.2),
    ),
    "RLOO, on-policy": (shipped("rloo"), {}),
}


def push(model):
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for _, parameter in sorted(model.named_parameters()):
            parameter += 0.01 * torch.randn(parameter.shape, generator=generator)


def gradient(model):
    return torch.cat([parameter.grad.flatten() for _, parameter in sorted(model.named_parameters())])


def theirs(folder, settings, rloo):
    """TRL's loss and gradient, and its batch as rollout records."""
    rewards = (REWARD * torch.rand(len(PROMPTS) * GROUP, generator=torch.Generator().manual_seed(0))).tolist()
    functions = [lambda **_: rewards] + [get_soft_overlong_punishment(LENGTH, 12)] * ("reward_weights" in settings)
    common = dict(per_device_train_batch_size=len(rewards), num_generations=GROUP, max_completion_length=LENGTH)
    common |= dict(temperature=TEMPERATURE, beta=0.0, num_iterations=2, bf16=False, gradient_checkpointing=False)
    trainer_class, config_class = (trl.RLOOTrainer, trl.RLOOConfig) if rloo else (trl.GRPOTrainer, trl.GRPOConfig)
    arguments = config_class(f"{folder}/trl", use_cpu=True, report_to="none", **common | settings)
    rows = [{"prompt": prompt} for prompt in PROMPTS for _ in range(GROUP)]
    trainer = trainer_class(folder, functions, arguments, Dataset.from_list(rows))
    trainer.current_gradient_accumulation_steps = 1  # its training loop sets this
    trainer.model.train()
    batch = trainer._generate_and_score_completions(rows)

    sampler = batch.get("old_per_token_logps")
    if "vllm_importance_sampling_mode" in settings:  # what TRL holds after a vLLM that computes slightly differently
        sampler = batch["sampling_per_token_logps"] = sampler + 0.2 * torch.randn_like(sampler)
        trainer.use_vllm = True
    if not rloo:
        push(trainer.model)
    loss = trainer.compute_loss(trainer.model, batch)
    loss.backward()

    records = []
    for i, reward in enumerate(rewards):
        prompt, ids = (
            batch["prompt_ids"][i][batch["prompt_mask"][i].bool()].tolist(),
            batch["completion_ids"][i].tolist(),
        )
        ids = ids[: ids.index(tiny.EOS) + 1] if tiny.EOS in ids else ids
        record = {"input_ids": prompt + ids, "prompt_len": len(prompt), "group_id": i // GROUP, "reward": reward}
        record["finish_reason"] = "stop" if ids[-1] == tiny.EOS else "length"
        records.append(record if rloo else record | {"logprobs": [0.0] * len(prompt) + sampler[i, : len(ids)].tolist()})
    return loss.item(), gradient(trainer.model), records


def ours(folder, settings, records, rloo):
    config = Config(model={"name": folder}, loss=settings, infer={"max_new_tokens": LENGTH}, train={"segment_len": 16})
    policy, reference = (Policy(models.load_model(folder, torch.float32, tiny.CPU), torch.float32) for _ in range(2))
    path = stepping.write_records(Path(folder) / "rollouts.parquet", records)
    batch, _ = stepping.read_batch([path], Limits(0, 0, tiny.VOCAB, None, TEMPERATURE), config, 0, 1, tiny.CPU)
    stepping.score_frozen(reference if config.loss.kl_coef else None, None, batch, config)
    metrics = stepping.add_gradient(policy, batch, config)
    if not rloo:
        policy.zero_grad()
        push(policy.model)
        metrics = stepping.add_gradient(policy, batch, config)
    return metrics, gradient(policy.model)


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_trls(name, tmp_path):
    torch.manual_seed(0)
    shape = tiny.COMMON | tiny.SHAPE | {"attention_dropout": 0.0}
    AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **shape)).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    (settings, their_settings), rloo = CASES[name], name.startswith("RLOO")
    loss, expected, records = theirs(str(tmp_path), their_settings, rloo)
    metrics, found = ours(str(tmp_path), settings, records, rloo)
    # TRL's RLOO has one loss a sequence, where we have one a token over a constant. Only the gradients agree.
    assert (found * (LENGTH if rloo else 1) - expected).norm() / expected.norm() < TOLERANCE
    assert rloo or metrics["loss"] == pytest.approx(loss, rel=TOLERANCE)
