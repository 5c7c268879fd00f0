"""A sharded start against the unsharded one: the same weights, bit for bit, and the same verdict of the probe."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoConfig, AutoModelForCausalLM

from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.model import attention, export, loading, lora, probe, vision
from flatgrpo.model.source import WeightFiles, is_tied
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.loading import MetaModel, load_policies
from flatgrpo.trainer.policy import Policy

import pictured
import saved
import stepping
import textbook
import tiny

# One of each way to store, tie or probe. tests/model/test_families.py trains on sharded ranks.
TEXT = ["gpt2", "gemma2", "phi", "qwen3_moe", "mamba", "qwen3_next", "falcon_h1", "gpt_oss", "llama4", "phi3"]
SEEING = [f"{family}+images" for family in ("qwen3_5", "qwen2_5_vl", "llava", "idefics3", "gemma3")]


def same(found, expected):
    return found.dtype == expected.dtype and torch.equal(found, expected)


def check_opened(folder, dtype):
    """Returns the model and its unsharded twin."""
    meta = MetaModel(folder, dtype, {}, World())
    model, whole = meta.model, loading.load_model(folder, dtype, tiny.CPU)
    assert all(parameter.untyped_storage().nbytes() <= 4 for parameter in model.parameters())
    found = {name: meta.read(parameter) for name, parameter in model.named_parameters()}
    found, expected = found | dict(model.named_buffers()), dict(whole.named_parameters()) | dict(whole.named_buffers())
    assert found.keys() == expected.keys() and not [name for name in found if not same(found[name], expected[name])]
    assert model.config.to_dict() == whole.config.to_dict() and model.generation_config == whole.generation_config
    assert model.all_tied_weights_keys == whole.all_tied_weights_keys
    assert attention.on_fast_path(model) == attention.on_fast_path(whole)
    return model, whole


def changed(original, folder, change):
    """A copy of a model's folder, with `change` applied to its tensors."""
    path = shutil.copytree(original, folder) / "model.safetensors"
    save_file({name: x.clone() for name, x in change(load_file(path)).items()}, path)
    return str(folder)


def save(folder, kind, file_size="1GB", **settings):
    """In bfloat16, as published models are."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **tiny.COMMON | tiny.SHAPE | settings)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder, max_shard_size=file_size)
    return str(folder)


@pytest.mark.parametrize("family", TEXT + SEEING)
def test_a_model_read_from_its_files_has_the_weights_and_the_path_of_a_loaded_one(
    model_folder, tmp_path, capsys, family
):
    folder = str(pictured.save(family.removesuffix("+images"), tmp_path)) if family in SEEING else model_folder(family)
    model, whole = check_opened(folder, torch.float32)
    assert "CPU memory" not in capsys.readouterr().out
    if family in SEEING:
        assert attention.traits(model).fast_with_images == probe.fast_with_images(whole)
        assert attention.traits(model).substitutes == attention.traits(whole).substitutes
        assert vision.tower_parameters(model)


@pytest.mark.parametrize(
    ("offset", "dtype", "tied"), [(0, torch.float32, True), (1e-7, torch.float32, False), (0, torch.bfloat16, True)]
)
def test_two_stored_matrices_are_tied_only_if_they_are_equal(model_folder, tmp_path, offset, dtype, tied):
    def add_head(tensors):
        head = tensors["model.embed_tokens.weight"].clone()
        head[-1] += offset
        return tensors | {"lm_head.weight": head}

    assert is_tied(check_opened(changed(model_folder("qwen3"), tmp_path / "m", add_head), dtype)[0]) == tied


@pytest.mark.parametrize(
    ("architecture", "old", "new"), [("gpt2", "transformer.", ""), ("qwen3", "model.embed_tokens", "lm_head")]
)
def test_weights_are_found_under_other_names(model_folder, tmp_path, capsys, architecture, old, new):
    def rename(tensors):
        return {name.replace(old, new): x for name, x in tensors.items()}

    check_opened(changed(model_folder(architecture), tmp_path / "m", rename), torch.float32)
    assert "CPU memory" not in capsys.readouterr().out


def test_a_stored_buffer_that_stays_in_float32_is_not_rounded(tmp_path):
    save(tmp_path / "first", "glm4_moe", n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=8, head_dim=8)
    key, value = "model.layers.1.mlp.gate.e_score_correction_bias", torch.rand(4)
    folder = changed(tmp_path / "first", tmp_path / "m", lambda tensors: tensors | {key: value})
    assert same(check_opened(folder, torch.bfloat16)[0].get_buffer(key), value)


def test_rwkv_is_read_from_its_files_although_its_config_asks_to_rescale_them(tmp_path, capsys):
    check_opened(save(tmp_path, "rwkv", rescale_every=1), torch.float32)
    assert "CPU memory" not in capsys.readouterr().out


def test_missing_weights_are_refused(model_folder, tmp_path):
    folder = changed(model_folder(), tmp_path / "m", lambda tensors: dict(sorted(tensors.items())[1:]))
    with pytest.raises(UserError, match=r"lacks weights \(lm_head.weight\)"):
        MetaModel(folder, torch.float32, {}, World())


def test_the_probe_holds_the_embeddings_and_one_layer_at_a_time(tmp_path, monkeypatch):
    folder, read, alive, sizes = save(tmp_path, "llama", num_hidden_layers=4), WeightFiles.read, [], []

    def watched(*arguments):
        tensor = read(*arguments).clone()
        alive[:] = [pair for pair in alive if not pair[0].expired()]
        alive.append((StorageWeakRef(tensor.untyped_storage()), tensor.numel()))
        sizes.append(sum(size for _, size in alive))
        return tensor

    monkeypatch.setattr(WeightFiles, "read", watched)
    model = MetaModel(folder, torch.bfloat16, {}, World()).model
    others = sum(parameter.numel() for parameter in model.model.layers[1:].parameters())
    assert attention.on_fast_path(model) and max(sizes) == model.num_parameters() - others


@pytest.mark.parametrize("architecture", ["qwen3_moe", "qwen3_5"])  # experts are fused on the device; a hybrid
def test_a_sharded_start_on_the_device_has_the_weights_and_the_textbooks_gradient(
    model_folder, tmp_path, device, architecture
):
    whole, config = (
        textbook.load(folder := model_folder(architecture)),
        Config(model={"name": "m"}, loss={"kl_coef": 0}),
    )
    config.train.segment_len, records = 12, textbook.make_records(whole, [(7, [1, 22, 3])])
    with saved.one_rank(device, tmp_path) as world:
        meta = MetaModel(folder, torch.float32, {}, world)
        assert attention.on_fast_path(meta.model)
        meta.shard(policy := Policy(meta.model, torch.float32).requires_grad_())
        parameters = dict(meta.model.named_parameters())
        assert all(same(x.full_tensor().cpu(), whole.get_parameter(name)) for name, x in parameters.items())
        assert all(same(x.cpu(), whole.get_buffer(name)) for name, x in meta.model.named_buffers())
        stepping.add_gradient(policy, stepping.read(records, config, world.device), config)
        found = {name: x.grad.full_tensor() for name, x in parameters.items()}
    rounding = 0.05 if device.type == "cuda" and architecture == "qwen3_5" else 1e-4  # its kernels round float32
    assert textbook.relative_error(found, textbook.gradient(whole, whole, records, kl_coef=0)) < rounding


RANKS = """
import json, sys, torch
from flatgrpo.config import Config
from flatgrpo.model import attention
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.loading import load_policies

world, found = World.join(), []
for settings in json.loads(sys.argv[2]):
    for policy in filter(None, load_policies(Config(**settings), torch.bfloat16, world)):
        slices = {name: (p.detach().to_local(), p.requires_grad) for name, p in policy.named_parameters()}
        found.append((attention.on_fast_path(policy.model), slices))
torch.save(found, f"{sys.argv[1]}/{world.rank}.pt")
world.barrier()
torch.distributed.destroy_process_group()
"""


def test_two_ranks_hold_the_halves_of_an_unsharded_start(model_folder, tmp_path):
    # Over ten experts, whose names sort otherwise than their numbers. The shared one's gate has a single row.
    experts = save(tmp_path / "experts", "qwen2_moe", "20KB", **tiny.EXPERTS | dict(num_experts=11))
    assert len(list((tmp_path / "experts").glob("*.safetensors"))) > 2
    adapted = loading.load_weights(plain := model_folder("dynamic_rope"), torch.float32)
    lora.add(adapted, Config(model={"name": plain}, lora={"rank": 2}), torch.float32)
    for parameter in saved.trained(adapted):
        parameter.data.normal_()
    export.export(adapted, adapters := tmp_path / "adapters")

    common = dict(model={"name": experts}, train={"shard": True})
    full = common | dict(loss={"teacher": str(adapters)})
    low_rank = common | dict(loss={"kl_coef": 0}, lora={"rank": 2, "targets": ["experts", "q_proj"]})
    (tmp_path / "start.py").write_text(RANKS)
    output = tiny.script(tmp_path / "start.py", tmp_path, json.dumps([full, low_rank]), ranks=2).stdout
    assert output.count("into CPU memory") == output.count(f"all of {adapters} into CPU memory") == 1

    expected = [*load_policies(Config(**full), torch.bfloat16, World())]
    expected.append(load_policies(Config(**low_rank), torch.float32, World())[0])  # as a sharded base is held
    for policy, *by_rank in zip(expected, *(torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)), strict=True):
        assert [fast for fast, _ in by_rank] == [attention.on_fast_path(policy.model)] * 2
        for name, parameter in policy.named_parameters():
            halves, learns = zip(*(slices.pop(name) for _, slices in by_rank), strict=True)
            assert same(torch.cat(halves), parameter) and learns == (parameter.requires_grad,) * 2, name
        assert not any(slices for _, slices in by_rank)
