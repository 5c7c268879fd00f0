"""LoRA on a quantised base, against a plain model with the rounded weights, peft's own layers and plain autograd."""

import copy
import json
import shutil
import sys

import peft
import pytest
import torch
from pytest import approx
from torch import nn
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from flatgrpo import rollouts
from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.model import attention, export, loading, lora, quantize, vision
from flatgrpo.model.source import ADAPTER_CONFIG, PEFT_PREFIX
from flatgrpo.runs.run_dir import Version
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.loading import load_policies

import decode
import pictured
import saved
import stepping
import textbook
import tiny

IDS = [1, 7, 3, 22, 9, 9, 30, 4, 12, 5]


def rounded(weight, kind):
    """[out, in], each entry moved to the nearest level."""
    from bitsandbytes.functional import get_4bit_type

    levels = get_4bit_type("nf4", device="cpu") if kind == "nf4" else torch.arange(-127, 128) / 127
    groups = weight.flatten().split(64) if kind == "nf4" else weight
    nearest = [levels[(x[:, None] / x.abs().max() - levels).abs().argmin(1)] * x.abs().max() for x in groups]
    return torch.cat(nearest).view(weight.shape)


def twin(folder, kind):
    model = textbook.load(folder)
    for name, layer in model.named_modules():
        if type(layer) is nn.Linear and name != "lm_head" and "vis" not in name:
            layer.weight.data = rounded(layer.weight.data, kind)
        elif type(layer) is Conv1D:
            layer.weight.data = rounded(layer.weight.data.T, kind).T.contiguous()
    return model


@torch.no_grad()
def scores(model):
    return textbook.logprobs(model, IDS).tolist()


def learnt(config, device=tiny.CPU):
    """The trainer's policy and reference, with adapters that are far from their start."""
    policy, reference, _ = load_policies(config, torch.float32, World(device=device))
    for parameter in saved.trained(policy.model):
        parameter.data.normal_(std=0.05)
    return policy, reference


def settings(name, kind, out, **changes):
    sections = {"model": {"name": str(name), "quantize": kind, "dtype": "float32"}, "lora": {"rank": 2} | changes}
    return Config(**sections, output_dir=out, train={"segment_len": 12}, loss={"kl_coef": 0.5})


def published(model, config):
    return saved.publish(model, Version().next(), config)


@pytest.mark.parametrize(
    ("architecture", "kind", "device"),
    [
        ("gpt2", "nf4", "cpu"),
        ("qwen3", "int8", "cpu"),
        ("qwen3_next", "nf4", "cpu"),
        ("mamba", "int8", "cpu"),  # it reads a weight itself
        pytest.param("gpt2", "nf4", "cuda", marks=pytest.mark.cuda),
        pytest.param("qwen3", "int8", "cuda", marks=pytest.mark.cuda),
    ],
    indirect=["device"],
)
def test_the_gradient_and_the_samples_are_those_of_the_rounded_model(
    model_folder, tmp_path, architecture, kind, device
):
    config = settings(folder := model_folder(architecture), kind, tmp_path)
    policy, reference = learnt(config, device)
    assert attention.on_fast_path(policy.model) == (architecture != "mamba")
    path = published(policy.model, config)
    assert json.loads((path / ADAPTER_CONFIG).read_text())["fan_in_fan_out"] == (architecture == "gpt2")
    plain = peft.PeftModel.from_pretrained(twin(folder, kind), path, is_trainable=True).eval()

    records = textbook.make_records(plain, [(7, [1, 22, 3]), (3, [4, 2])])
    limits = rollouts.Limits(0, 0, tiny.VOCAB, 512, 0.7, 0)
    batch = stepping.read_batch(tiny.write_rollouts(tmp_path, records), limits, config, 0, 1, device)[0]
    stepping.score_frozen(reference, None, batch, config)
    stepping.add_gradient(policy, batch, config)
    found = {PEFT_PREFIX + name: p.grad for name, p in policy.model.named_parameters() if p.requires_grad}
    expected = textbook.gradient(plain, twin(folder, kind), records, kl_coef=0.5)
    assert textbook.relative_error(found, {name: expected[name] for name in found}) < 1e-4

    sampler = saved.sampler(config)
    loading.load_in_place(sampler, path)
    for row in decode.sample(sampler, [IDS], group_size=2, max_new_tokens=5, compile=device.type == "cuda"):
        assert row.logprobs == approx(textbook.logprobs(plain, IDS + row.ids)[len(IDS) :].tolist(), abs=1e-4)


def test_nf4_weights_are_those_that_transformers_quantises_to(model_folder):
    bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = AutoModelForCausalLM.from_pretrained(model_folder(), quantization_config=bits, device_map="cpu")
    ours = loading.load_weights(model_folder(), torch.float32, "nf4")
    quantize.dequantize(ours)
    assert textbook.relative_error(ours.state_dict(), theirs.dequantize(torch.float32).state_dict()) < 1e-6


@pytest.mark.parametrize(("stored", "kind"), [(torch.float32, "nf4"), (torch.bfloat16, "int8")])
def test_the_codes_ignore_the_compute_type_and_the_rest_is_as_loaded_in_it(model_folder, tmp_path, stored, kind):
    textbook.load(model_folder("gemma2")).to(stored).save_pretrained(tmp_path)  # its embedding has a scale, in a buffer
    codes = []
    for dtype in (torch.float32, torch.bfloat16):
        model, plain = (loading.load_model(str(tmp_path), dtype, tiny.CPU, x) for x in (kind, ""))
        ours, theirs = (dict([*x.named_parameters(), *x.named_buffers()]) for x in (model, plain))
        assert all(ours[n].dtype == x.dtype and ours[n].equal(x) for n, x in theirs.items() if "_proj" not in n)
        assert model.dtype == model.config.dtype == dtype and attention.on_fast_path(model)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        codes.append([x for name, x in ours.items() if "_proj" in name])
    assert all(map(torch.equal, *codes))
    size, rows = (sum(f(x) for name, x in theirs.items() if "_proj" in name) for f in (torch.numel, len))
    assert sum(x.nbytes for x in codes[0]) == (size * 0.5625 if kind == "nf4" else size + 4 * rows)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_layer_of_odd_size_with_a_zero_row_keeps_nothing_for_backward_and_compiles(model_folder, kind):
    model = textbook.load(model_folder("phi"))
    model.extra = layer = nn.Linear(67, 3)
    layer.weight.data[1] = 0
    expected = rounded(layer.weight.data, kind).nan_to_num()
    quantize.quantize(model, kind, copy.deepcopy(model))
    x, kept = torch.randn(2, 5, 67, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        y = layer(x)
    assert not kept and not any(map(torch.is_tensor, vars(y.grad_fn).values()))
    assert torch.allclose(y, x @ expected.T + layer.bias, atol=1e-6)
    assert torch.allclose(torch.autograd.grad(y.sum(), x)[0], expected.sum(0), atol=1e-6)
    with torch.inference_mode():
        assert torch.compile(layer, fullgraph=True, backend="eager")(x.detach()).equal(y)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_layer_in_bfloat16_is_its_rounded_matrix_on_few_rows_and_on_many(model_folder, device, kind):
    """On a GPU, few rows of nf4 take bitsandbytes' fused kernel."""
    layer = loading.load_weights(model_folder("qwen3"), torch.bfloat16, kind).model.layers[0].self_attn.o_proj
    weight = twin(model_folder("qwen3"), kind).model.layers[0].self_attn.o_proj.weight.detach()
    for rows in (1, 4, 8, 300):
        x = torch.randn(rows, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
        y = layer.to(device)(x)
        found = {"output": y.detach().float(), "gradient": torch.autograd.grad(y.sum(), x)[0].float()}
        expected = {"output": x.detach().float().cpu() @ weight.T, "gradient": weight.sum(0).expand(rows, -1)}
        assert textbook.relative_error(found, expected) < 1e-2


def test_a_tower_and_fused_experts_stay_as_they_are(model_folder, tmp_path, capfd):
    pictured.save("qwen3_vl", tmp_path)
    model, plain = (loading.load_model(str(tmp_path), torch.float32, tiny.CPU, kind) for kind in ("nf4", ""))
    assert len(vision.tower_parameters(model)) == len(vision.tower_parameters(plain))
    assert scores(model) == approx(scores(twin(tmp_path, "nf4")), abs=1e-4)
    loading.load_weights(model_folder("qwen3_moe"), torch.float32, "nf4")
    assert "does not reach fused experts" in "".join(capfd.readouterr())


@pytest.mark.parametrize(("architecture", "second"), [("gpt2", "nf4"), ("llama", "")])
def test_what_is_saved_is_the_trained_policy_also_on_earlier_adapters(model_folder, tmp_path, architecture, second):
    name = folder = model_folder(architecture)
    trained = scores(twin(folder, "nf4"))
    for number, kind in enumerate(["nf4", second]):
        config = settings(name, kind, out := tmp_path / str(number))
        policy, reference = learnt(config)
        model, name = policy.model, published(policy.model, config)
        with lora.switched_off(reference.model):
            assert scores(model) == approx(trained, abs=1e-4)
        trained = scores(model)
        saved.finish(model, Version(), config)
        export.merge_adapters(shutil.copytree(name, out / "best"))
        same = [textbook.load(out / "final"), textbook.load(out / "best")]
        same += [loading.load_model(str(name), torch.float32, tiny.CPU, x) for x in ("nf4", "")]
        same += [peft.PeftModel.from_pretrained(twin(folder, "nf4"), name).eval()]
        assert all(scores(other) == approx(trained, abs=1e-4) for other in same)
    with pytest.raises(UserError, match=r"Quantising it again would round away"):
        loading.load_model(str(out / "final"), torch.float32, tiny.CPU, "nf4")
    with pytest.raises(UserError, match=r'trained on nf4 weights.*Set model.quantize to "nf4"'):
        loading.load_model(str(name), torch.float32, tiny.CPU, "int8")


def test_peft_adapters_go_beside_the_quantised_weights_unless_they_change_those(model_folder, tmp_path):
    def stored(config):
        peft.get_peft_model(textbook.load(model_folder()), config).save_pretrained(tmp_path)
        return str(tmp_path)

    name = stored(peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], init_lora_weights=False, use_rslora=True))
    expected = scores(peft.PeftModel.from_pretrained(twin(model_folder(), "int8"), name).eval())
    assert scores(loading.load_model(name, torch.float32, tiny.CPU, "int8")) == approx(expected, abs=1e-4)
    for config in (peft.LoraConfig(use_dora=True), peft.LoraConfig(init_lora_weights="pissa"), peft.IA3Config()):
        with pytest.raises(UserError, match="no plain LoRA"):
            loading.load_model(stored(config), torch.float32, tiny.CPU, "int8")


def test_a_stored_quantisation_sharding_and_a_missing_extra_are_refused(model_folder, tmp_path, monkeypatch):
    path = shutil.copytree(model_folder(), tmp_path / "stored") / "config.json"
    stored = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True).to_dict()}
    path.write_text(json.dumps(json.loads(path.read_text()) | stored))
    for kind in ("", "nf4"):
        with pytest.raises(UserError, match="stored quantised, by bitsandbytes"):
            loading.load_model(str(path.parent), torch.float32, tiny.CPU, kind)
    config = settings(model_folder(), "nf4", tmp_path)
    config.train.shard = True
    with pytest.raises(UserError, match="cannot be sharded"):
        load_policies(config, torch.float32, World(0, 2))
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(UserError, match=r"\[quantize\]"):
        loading.load_model(model_folder(), torch.float32, tiny.CPU, "nf4")


def test_a_run_stays_on_policy_and_eval_finds_its_result(model_folder, tmp_path):
    flags = [tiny.write_config(tmp_path, model_folder()), "--lora.rank", 4, "--model.quantize", "nf4"]
    flags += ["--infer.max_staleness", 0, "--eval.path", tmp_path / "prompts.jsonl"]
    tiny.run(*flags)
    metrics = tiny.read_metrics(out := tmp_path / "out")
    assert len(metrics) == 3 and max(m["mismatch_kl"] for m in metrics) < 1e-9
    assert metrics[0]["kl"] == 0 and metrics[2]["kl"] > 1e-4
    in_run = json.loads((out / "evals" / "step_000003.json").read_text())
    for name, kind in {"final": "", "weights/latest": "nf4"}.items():
        alone = tiny.script("eval.py", *flags, "--model.name", out / name, "--model.quantize", kind)
        assert json.loads(alone.stdout)["reward"] == in_run["reward"]
