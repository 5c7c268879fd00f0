"""A multimodal checkpoint comes out as it went in, and what was stored of its language model alone still opens."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import utils
from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.model import export, loading, lora
from flatgrpo.model.source import ModelSource
from flatgrpo.runs import weights
from flatgrpo.runs.resume import Progress
from flatgrpo.runs.run_dir import Version
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.loading import choose_trained, load_policies
from flatgrpo.trainer.policy import Policy

import pictured
import saved
import tiny

FIRST = Version().next()
EXTRA = {"mtp.fc.weight": torch.arange(6.0).bfloat16(), "mtp.layers.0.mlp.experts.0.up_proj.weight": torch.ones(2, 2)}


def save_llama4(folder):
    text = tiny.COMMON | tiny.SHAPE | dict(head_dim=8, intermediate_size_mlp=48, num_local_experts=4)
    tower = pictured.TOWER | dict(intermediate_size=64, projector_input_dim=8, projector_output_dim=8)
    config = AutoConfig.for_model("llama4", text_config=text, vision_config=tower | dict(vision_output_dim=8))
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    root = tmp_path_factory.mktemp("whole")

    def folder(family):
        if not (path := root / family).exists():
            save_llama4(path) if family == "llama4" else pictured.save(family, path)
            save_file(tensors(path) | EXTRA, path / "model.safetensors", {"format": "pt"})
        return path

    return folder


def tensors(folder):
    return {key: x.clone() for path in folder.glob("model*.safetensors") for key, x in load_file(path).items()}


def in_tower(name):
    return any(word in name for word in ("visual", "vision", "projector", "connector"))


def settings(name, out, **sections):
    return Config(model={"name": str(name), "dtype": "float32"}, output_dir=out, **sections)


def whole(folder):
    return AutoModelForImageTextToText.from_pretrained(folder).eval()


def step(policy, config):
    """One update, on made-up gradients. Returns the optimizer."""
    optimizer = utils.make_optimizer(policy, config.train.model_copy(update={"lr": 0.05}))
    for parameter in saved.trained(policy.model):
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return optimizer


def run(config):
    """Update, publish and finish. Returns the trainer's model, after checking a sampler against it."""
    policy = load_policies(config, torch.float32, World())[0]
    step(policy, config)
    writer = saved.writer(policy.model, FIRST, config)
    writer.publish(now=True)
    writer.write_final()
    sampler = saved.sampler(config)
    assert saved.load(sampler, FIRST, config)
    assert all(torch.equal(p, policy.model.get_parameter(name)) for name, p in sampler.named_parameters())
    return policy.model


@torch.no_grad()
def assert_same(*compared):
    found = []
    for model in compared:
        (model.get_base_model() if isinstance(model, peft.PeftModel) else model).set_attn_implementation("eager")
        found.append(model(input_ids=torch.arange(3, 20)[None], use_cache=False).logits)
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "rank"),
    [(family, 0) for family in ("qwen3_5", "qwen2_5_vl", "llava", "llama4")] + [("qwen3_5", 2), ("idefics3", 2)],
)
def test_final_has_the_class_every_tensor_and_the_processor_files(base, tmp_path, family, rank):
    folder, final = base(family), tmp_path / "final"
    trainer = run(settings(folder, tmp_path, lora={"rank": rank}, loss={"kl_coef": 0}))
    before, after = tensors(folder), tensors(final)
    assert before.keys() == after.keys() and any(map(in_tower, before))
    for name in before:
        if in_tower(name) or name in EXTRA:
            assert torch.equal(before[name], after[name])
        elif not rank or "q_proj" in name:
            assert not torch.equal(before[name], after[name])
    assert AutoConfig.from_pretrained(final).architectures == AutoConfig.from_pretrained(folder).architectures
    assert all((final / path.name).read_bytes() == path.read_bytes() for path in folder.glob("*processor*"))
    opened = [peft.AutoPeftModel.from_pretrained(tmp_path / "weights" / "latest")] if rank else []
    assert_same(trainer, whole(final), *opened)


@pytest.mark.parametrize("rank", [0, 2])
def test_train_vision_trains_the_tower(base, tmp_path, rank):
    run(settings(base("llava"), tmp_path, lora={"rank": rank}, train={"vision": True}, loss={"kl_coef": 0}))
    before, after = tensors(base("llava")), tensors(tmp_path / "final")
    linear = [name for name in before if in_tower(name) and name.endswith(("fc1.weight", "linear_1.weight"))]
    assert len(linear) == 3 and not any(torch.equal(before[name], after[name]) for name in linear)


def test_asking_for_a_tower_that_is_missing_or_frozen_is_refused(base, model_folder, tmp_path):
    with pytest.raises(UserError, match="has no vision tower"):
        load_policies(settings(model_folder(), tmp_path, train={"vision": True}), torch.float32, World())
    with pytest.raises(UserError, match=r'"fc1".*need train.vision'):
        lora.add(whole(base("llava")), settings("x", tmp_path, lora={"rank": 2, "targets": ["fc1"]}), torch.float32)


def test_a_tied_matrix_that_came_under_two_names_has_its_trained_values_under_both(model_folder, tmp_path):
    stored = tensors(folder := shutil.copytree(model_folder("qwen3"), tmp_path / "model"))
    save_file(stored | {"lm_head.weight": stored["model.embed_tokens.weight"].clone()}, folder / "model.safetensors")
    trained, final = run(settings(folder, tmp_path)).lm_head.weight, tensors(tmp_path / "final")
    assert torch.equal(final["lm_head.weight"], trained) and torch.equal(final["model.embed_tokens.weight"], trained)


def test_tensors_that_were_loaded_under_other_names_do_not_come_back_untrained(model_folder, tmp_path):
    stored = tensors(folder := shutil.copytree(model_folder("gpt2"), tmp_path / "model"))
    save_file({name.removeprefix("transformer."): x for name, x in stored.items()}, folder / "model.safetensors")
    run(settings(folder, tmp_path))
    assert len(tensors(tmp_path / "final")) == len(stored)


def test_dropped_tensors_get_into_the_index_of_a_model_in_several_files(base, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "LARGE", 0)
    original = base("qwen3_5")
    for folder in (tmp_path / "first", tmp_path / "second"):
        export.export(whole(original), folder, ModelSource(str(original)))
        original = folder
    index = json.loads((original / "model.safetensors.index.json").read_text())["weight_map"]
    assert index.keys() == tensors(base("qwen3_5")).keys()
    assert all(torch.equal(load_file(original / index[name])[name], x) for name, x in EXTRA.items())


@pytest.mark.parametrize("own", [None, tiny.TEMPLATE])
def test_the_processors_template_serves_where_the_tokenizers_cannot(base, tmp_path, own):
    folder = shutil.copytree(base("idefics3"), tmp_path / "model")
    template = (path := folder / "chat_template.jinja").read_text()
    path.unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    stored = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(stored | {"chat_template": own}))
    assert loading.load_chat_tokenizer(settings(folder, tmp_path)).chat_template == template

    (tmp_path / "mine.jinja").write_text("mine")
    files = weights.tokenizer_files(settings(folder, tmp_path, chat={"template": str(tmp_path / "mine.jinja")}))
    assert json.loads(files["chat_template.json"]) == {"chat_template": "mine"}


def test_a_vision_config_without_a_class_for_images_loads_as_a_causal_model():
    assert loading.auto_class(AutoConfig.for_model("phi4_multimodal")) is AutoModelForCausalLM


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("family", ["qwen3_5", "llama4", "gemma3"])
def test_a_run_that_the_release_began_through_the_causal_class_goes_on(base, tmp_path, family, rank):
    config = settings(base(family), tmp_path, lora={"rank": rank}, loss={"kl_coef": 0})
    old = AutoModelForCausalLM.from_pretrained(base(family)).eval()  # Gemma 3 keeps its tower, and nothing froze it
    if rank:
        linear = [name for name, m in old.named_modules() if type(m) is torch.nn.Linear and name != "lm_head"]
        old.add_adapter(peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=32, target_modules=linear))
    optimizer = torch.optim.AdamW(saved.trained(old), lr=0.01, weight_decay=0)
    for name, parameter in old.named_parameters():
        parameter.grad = torch.randn_like(parameter) * (not in_tower(name))
    optimizer.step()
    saved.checkpoint(old, optimizer, Progress(FIRST), config)
    published = saved.publish(old, FIRST, config)

    policy = load_policies(config, torch.float32, World())[0]
    resumed = utils.make_optimizer(policy, config.train)
    saved.restore(policy.model, resumed, Progress(FIRST), config)
    kept = [
        optimizer.state[p]["exp_avg"] for name, p in old.named_parameters() if p.requires_grad and not in_tower(name)
    ]
    torch.testing.assert_close([resumed.state[p]["exp_avg"] for p in saved.trained(policy.model)], kept)
    sampler = saved.sampler(config)
    assert saved.load(sampler, FIRST, config)
    started = loading.load_weights(str(published), torch.float32)
    assert_same(old.eval(), policy.model, sampler, started)


def test_a_checkpoint_of_a_partly_frozen_model_holds_what_is_trained(base, tmp_path):
    config = settings(base("idefics3"), tmp_path, loss={"kl_coef": 0})
    first, second = (Policy(whole(base("idefics3")), torch.float32) for _ in range(2))
    for policy in (first, second):
        choose_trained(policy.model, config, World())
    saved.checkpoint(first.model, step(first, config), Progress(FIRST), config)
    saved.restore(second.model, utils.make_optimizer(second, config.train), Progress(FIRST), config)
    torch.testing.assert_close(second.state_dict(), first.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "auto"),
    [("qwen3_5", AutoModelForCausalLM), ("llava", AutoModelForImageTextToText)],
)
def test_training_starts_from_adapters_of_either_class_and_peft_opens_the_result(base, tmp_path, family, auto):
    (model := auto.from_pretrained(base(family))).resize_token_embeddings(64, mean_resizing=False)
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head", "embed_tokens"])
    warm = peft.get_peft_model(model, adapter).eval()
    for parameter in saved.trained(warm):
        parameter.data += 0.1 * torch.randn_like(parameter)
    warm.save_pretrained(folder := str(tmp_path / "warm"))
    assert loading.load_model_config(folder).text_config.vocab_size == 64
    assert_same(warm, loading.load_weights(folder, torch.float32))

    trainer = run(settings(folder, tmp_path, lora={"rank": 3}, loss={"kl_coef": 0}))
    (underneath := whole(base(family))).resize_token_embeddings(64, mean_resizing=False)
    stacked = peft.PeftModel.from_pretrained(underneath, tmp_path / "weights" / "latest")
    assert_same(trainer, stacked, whole(tmp_path / "final"))
    assert tensors(tmp_path / "final").keys() == tensors(base(family)).keys()
