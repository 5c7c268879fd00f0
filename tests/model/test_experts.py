"""Mixtures of experts and hybrids: what LoRA reaches, the balance loss, and experts that get no token."""

import json

import peft
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from flatgrpo import rollouts
from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.model import loading, lora
from flatgrpo.model.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from flatgrpo.runs.run_dir import Version
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.loading import load_policies

import saved
import stepping
import textbook
import tiny

ROUTED = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
LOCAL = dict(num_local_experts=4, num_experts_per_tok=2, head_dim=8)
DELTA = dict(layer_types=["linear_attention", "full_attention"], head_dim=16, linear_key_head_dim=8)
DELTA |= dict(linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=4)
SHARED = ROUTED | DELTA | dict(shared_expert_intermediate_size=16)
MAMBA = dict(mamba_n_heads=4, mamba_d_head=16, mamba_d_state=4, mamba_chunk_size=8)
MIXTURES = {
    "qwen3_moe": ROUTED | dict(output_router_logits=True),
    "qwen3_next": SHARED | dict(num_hidden_layers=3, layer_types=["linear_attention", *DELTA["layer_types"]]),
    "qwen3_5_moe_text": SHARED,
    "gpt_oss": LOCAL | dict(output_router_logits=True),
    "llama4_text": LOCAL | dict(intermediate_size_mlp=48),
    "mixtral": LOCAL,
}
HYBRIDS = {
    "mamba": dict(state_size=4),
    "mamba2": dict(state_size=4, num_heads=4, head_dim=16, n_groups=1, chunk_size=8),
    "bamba": MAMBA | dict(attn_layer_indices=[1]),
    "falcon_h1": MAMBA | dict(mamba_d_ssm=64),
    "nemotron_h": dict(layers_block_type=["mamba", "attention", "moe"], num_hidden_layers=3, head_dim=8, n_groups=1)
    | dict(mamba_num_heads=4, mamba_head_dim=16, ssm_state_size=4, chunk_size=8, n_routed_experts=4)
    | dict(moe_intermediate_size=16, moe_shared_expert_intermediate_size=16),
    "lfm2": dict(layer_types=["conv", "full_attention"]),
    "qwen3_5_text": DELTA,
}
GROUPS = [(7, [1, 8]), (3, [2, 2])]


def build(kind, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **tiny.COMMON | tiny.SHAPE | (MIXTURES | HYBRIDS)[kind] | changes)
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    root = tmp_path_factory.mktemp("experts")

    def folder(kind):
        if not (root / kind).exists():
            build(kind).save_pretrained(root / kind)
            tiny.make_tokenizer().save_pretrained(root / kind)
        return str(root / kind)

    return folder


def settings(name, out, **sections):
    return Config(model={"name": str(name), "dtype": "float32"}, output_dir=out, **sections)


def batch_of(records, config):
    files = tiny.write_rollouts(config.output_dir, records)
    return stepping.read_batch(files, rollouts.Limits(0, 1, tiny.VOCAB, 512, 0.7, 0), config, 0, 1, tiny.CPU)[0]


def shake(model):
    for parameter in saved.trained(model):
        parameter.data += 0.02 * torch.randn_like(parameter)


@torch.no_grad()
def assert_same(*compared):
    found = []
    for model in compared:
        found.append(textbook.logprobs(model, list(range(3, 20))))
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], atol=1e-3, rtol=0)


def publish_and_finish(model, config):
    saved.publish(model, version := Version().next(), config)
    saved.finish(model, version, config)
    return version


def balance_loss(model, records):
    """transformers' formula, on the positions that score a token."""
    routed = []
    for record in records:
        decoder = model.get_base_model().model if isinstance(model, peft.PeftModel) else model.model
        logits = decoder(torch.tensor([record["input_ids"]]), use_cache=False, output_router_logits=True).router_logits
        routed.append(torch.stack(logits)[:, :-1][:, record["loss_mask"][1:]])
    layers = tuple(torch.cat(routed, 1))
    return load_balancing_loss_func(layers, layers[0].shape[1], model.config.num_experts_per_tok)


def expected_gradient(model, reference, records, coef):
    textbook.gradient(model, reference, records)
    (coef * (value := balance_loss(model, records))).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}, value.item()


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_gradient_reaches_every_default_adapter(kind):
    lora.add(model := build(kind), settings("x", ".", lora={"rank": 2}), torch.float32)
    textbook.logprobs(model, list(range(3, 9))).sum().backward()
    halves = {name: p.grad for name, p in model.named_parameters() if "lora_B" in name}
    assert halves and not [name for name, gradient in halves.items() if gradient is None or not gradient.any()]


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_5_moe_text", "gpt_oss", "llama4_text"])
def test_adapters_on_fused_experts_reach_the_sampler_peft_and_the_merged_model(base, tmp_path, kind):
    config = settings(base(kind), tmp_path, lora={"rank": 2, "targets": ["q_proj", "experts"]})
    policy, reference, _ = load_policies(config, torch.float32, World())
    shake(policy.model)
    records = textbook.make_records(original := textbook.load(base(kind)), [(3, [4, 2])])
    batch = batch_of(records, config)
    rows = zip(batch.samples, batch.scored, strict=True)
    expected = torch.cat([textbook.logprobs(original, x.input_ids.tolist(), 0.7)[scored] for x, scored in rows])
    torch.testing.assert_close(reference.logprobs(batch, 64), expected.detach(), atol=1e-4, rtol=0)

    version, sampler = publish_and_finish(policy.model, config), saved.sampler(config)
    assert saved.load(sampler, version, config)
    merged = textbook.load(tmp_path / "final")
    for name, before in original.named_parameters():
        assert torch.equal(before, merged.get_parameter(name)) != name.endswith(("_proj", "q_proj.weight"))
    assert_same(
        policy.model, sampler, merged, peft.PeftModel.from_pretrained(original, tmp_path / "weights" / "latest")
    )


def test_default_adapters_leave_out_the_experts_and_a_line_says_how_to_reach_them(base, tmp_path, capfd):
    config = settings(base("qwen3_next"), tmp_path, lora={"rank": 2})
    shake(model := load_policies(config, torch.float32, World())[0].model)
    publish_and_finish(model, config)
    assert not any(".experts." in name for name in load_file(tmp_path / "weights" / "latest" / ADAPTER_WEIGHTS))
    assert_same(model, textbook.load(tmp_path / "final"))

    (line,) = [line for line in "".join(capfd.readouterr()).splitlines() if "does not reach the fused experts" in line]
    config.lora.targets = json.loads(line.partition("lora.targets = ")[2].rstrip("."))
    wider = load_policies(config, torch.float32, World())[0].model
    assert len(saved.trained(wider)) == len(saved.trained(model)) + 3 * 2 * 2  # layers, weights and halves
    assert "does not reach" not in "".join(capfd.readouterr())


def test_adapters_that_name_the_shared_experts_layers_in_short_still_load(base, tmp_path):
    model = textbook.load(base("qwen3_next"))
    linear = [name for name, m in model.named_modules() if type(m) is torch.nn.Linear and name != "lm_head"]
    model.add_adapter(peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=linear))  # as release 34b1397 did
    shake(model.eval())
    model.save_pretrained(tmp_path)
    assert "down_proj" in json.loads((tmp_path / ADAPTER_CONFIG).read_text())["target_modules"]
    assert_same(model, loading.load_weights(str(tmp_path), torch.float32))


def test_linear_adapters_stack_on_those_of_experts_and_the_reverse_is_refused(base, tmp_path):
    first = settings(base("mixtral"), tmp_path, lora={"rank": 2, "targets": ["experts.down_proj"], "merge": False})
    shake(model := load_policies(first, torch.float32, World())[0].model)
    publish_and_finish(model, first)
    second = settings(tmp_path / "final", tmp_path / "second", lora={"rank": 2, "merge": False})
    assert_same(model, stacked := loading.load_weights(second.model.name, torch.float32))
    lora.add(stacked, second, torch.float32)
    shake(stacked)
    publish_and_finish(stacked, second)
    assert_same(stacked, peft.PeftModel.from_pretrained(textbook.load(base("mixtral")), tmp_path / "second" / "final"))
    second.lora.targets = ["experts"]
    with pytest.raises(UserError, match="cannot be stacked"):
        load_policies(second, torch.float32, World())


@pytest.mark.parametrize(
    ("kind", "segment_len"),
    [("qwen3_moe", 2048), *((kind, 6) for kind in ("qwen3_moe", "qwen3_5_moe_text", "gpt_oss", "llama4_text"))],
)
def test_the_balance_loss_and_its_gradient_are_those_of_transformers_formula(base, tmp_path, kind, segment_len):
    config = settings(base(kind), tmp_path, train={"segment_len": segment_len}, loss={"balance_coef": 5, "kl_coef": 0})
    policy, model = load_policies(config, torch.float32, World())[0], textbook.load(base(kind))
    records = textbook.make_records(model, GROUPS, holes=True)
    metrics = stepping.add_gradient(policy, batch_of(records, config), config)
    expected, value = expected_gradient(model, model, records, 5)
    found = {name: parameter.grad for name, parameter in policy.model.named_parameters()}
    assert textbook.relative_error(found, expected) < 1e-4 and metrics["balance_loss"] == approx(value, rel=1e-5)
    assert metrics["loss"] == approx(textbook.loss(model, model, records).item() + 5 * value, rel=1e-4)


def test_a_balance_loss_without_routers_is_refused(model_folder, tmp_path):
    with pytest.raises(UserError, match=r"loss\.balance_coef is set, but .* no routers"):
        load_policies(settings(model_folder(), tmp_path, loss={"balance_coef": 0.1}), torch.float32, World())


@pytest.mark.parametrize(
    "flags",
    ["--train.shard false", '--train.shard true --lora.rank 2 --lora.targets ["experts"]'],
)
def test_two_ranks_with_idle_experts_take_the_textbooks_step(tmp_path, flags):
    build("qwen3_moe", num_experts=64).save_pretrained(folder := tmp_path / "model")
    out, reference = tmp_path / "out", textbook.load(folder)
    records = textbook.make_records(reference, [(2, [1, 5]), (1, [1, 2])])  # too few tokens for 64 experts
    for step in range(2):
        tiny.write_rollouts(out, records, step)
    flags += " --steps 2 --train.optimizer sgd --train.lr 0.002 --train.max_grad_norm 0 --train.segment_len 3"
    tiny.script("train.py", tiny.write_config(tmp_path, folder), *flags.split(), "--loss.balance_coef", 2, ranks=2)

    def load(path):
        if "lora" not in flags:
            return textbook.load(path)
        return peft.PeftModel.from_pretrained(textbook.load(folder), path, is_trainable=True).eval()

    before, after = (load(out / "weights" / f"step_00000{n}") for n in (1, 2))
    expected, value = expected_gradient(before, reference, records, 2)
    found = {name: (before.get_parameter(name) - after.get_parameter(name)).detach() / 0.002 for name in expected}
    assert textbook.relative_error(found, expected) < 1e-3
    assert tiny.read_metrics(out)[1]["balance_loss"] == approx(value, rel=1e-4)
    assert AutoConfig.from_pretrained(out / "final").output_router_logits
