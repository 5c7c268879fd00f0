"""The table of docs/models.md: each family as a tiny model, against its own plain forward."""

import json
import random
from functools import cache
from pathlib import Path

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import utils
from flatgrpo.config import Config
from flatgrpo.engine import Request
from flatgrpo.errors import UserError
from flatgrpo.model import attention, loading, probe, vision
from flatgrpo.model.recurrent import RecurrentLayer
from flatgrpo.model.source import has_adapters
from flatgrpo.model.vision import ImageInputs
from flatgrpo.rollouts import Limits
from flatgrpo.runs.run_dir import Version
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.loading import load_policies

import decode
import pictured
import saved
import stepping
import textbook
import tiny

SEEING = [f"{family}+images" for family in pictured.FAMILIES]
ALL = [*tiny.FAMILIES, *SEEING]
LENGTHS = [(2, 9, 8), (1, 12), (3, 2), (7, 6)]  # of each prompt's completions
PLAIN_IMAGES = "gemma3+images"
plain = cache(textbook.load)


@pytest.fixture(scope="session")
def folder_of(model_folder, tmp_path_factory):
    @cache
    def folder(family):
        if family in SEEING:
            return str(pictured.save(family.removesuffix("+images"), tmp_path_factory.mktemp("seeing")))
        return model_folder(family)

    return folder


def prompts_of(folder):
    """(tokens, images). Two differ in nothing but the picture, and the last is text."""
    if not vision.takes_images(plain(folder).config):
        return [(random.Random(length).choices(range(3, 30), k=length), ()) for length in (11, 21, 1, 11 + 4)]
    one, other, tall = pictured.picture(1), pictured.picture(2), pictured.picture(3, (16, 24))
    return [(pictured.prompt(folder, images, "so?"), images) for images in [(one,), (other,), (tall, one), ()]]


def pixels_of(folder, ids, images):
    return vision.load_processor(folder, {}).inputs(ids, images) if images else None


@cache
def records_of(folder, lag=0.1):
    """With no lag, rounding moves no token across the edge of the clip."""
    rng, records = random.Random(0), []
    for group, ((prompt, images), lengths) in enumerate(zip(prompts_of(folder), LENGTHS, strict=True)):
        for length in lengths:
            ids = prompt + rng.choices(range(tiny.VOCAB), k=length)
            if images and length > 2:
                ids[-2] = pictured.PLACEHOLDER  # as if it were sampled
            pixels = pixels_of(folder, ids, images)
            logprobs = textbook.logprobs(plain(folder), ids, 0.7, pixels=pixels).tolist()
            records.append(
                dict(input_ids=ids, prompt_len=len(prompt), loss_mask=[i >= len(prompt) for i in range(len(ids))])
                | dict(logprobs=[x + rng.gauss(0, lag) for x in logprobs], temperature=0.7, reward=rng.random())
                | dict(group_id=group, image_files=images, pixels=pixels)
            )
    return records


@cache
def expected_gradient(folder, lag=0.1):
    return textbook.gradient(plain(folder), plain(folder), records_of(folder, lag), 0)


def write(records, path):
    return stepping.write_records(path, [{name: x for name, x in r.items() if name != "pixels"} for r in records])


def configured(folder, tmp_path, **sections):
    train_settings = {"vision": vision.takes_images(plain(folder).config), "segment_len": 5} | sections.pop("train", {})
    settings = dict(model={"name": folder, "dtype": "float32"}, loss={"kl_coef": 0}, train=train_settings)
    return Config(output_dir=tmp_path / "out", **settings | sections)


def add_gradient(policy, config, tmp_path, lag=0.1):
    tiny.zero_gradients(policy)
    files = [write(records_of(config.model.name, lag), tmp_path / "part.parquet")]
    batch, _ = stepping.read_batch(files, Limits(0, 0), config, 0, 1, policy.model.device)
    stepping.add_gradient(policy, batch, config)
    return {name: parameter.grad for name, parameter in policy.model.named_parameters()}


def load_policy(config, dtype=torch.float32):
    return load_policies(config, dtype, World())[0]


def two_turns(model, folder, batch_size=5, group_size=2, max_new_tokens=7):
    """First turns, and later ones that extend or rewrite the end of those."""
    engine, (ids, images) = decode.engine(model, batch_size=batch_size), zip(*prompts_of(folder), strict=True)
    first = decode.requests(ids, [[0], [1], [2], [3]], images, group_size=group_size, max_new_tokens=max_new_tokens)
    for session, request in enumerate(first):
        request.session = session
    later = []
    for x in decode.run(engine, first):
        said = x.ids[:-2] if x.session % 2 else x.ids
        answer = [pictured.PLACEHOLDER, 5] if x.images else [5]
        later.append(Request(x.prompt_ids + said + answer, x.params, x.uniforms[:3], x.images, x.session))
    return first + decode.run(engine, later)


@torch.no_grad()
def check_logprobs(requests, twin, folder, tolerance=2e-4):
    for request in requests:
        ids = request.prompt_ids + request.ids
        expected = textbook.logprobs(twin, ids, pixels=pixels_of(folder, ids, request.images))
        assert request.logprobs == approx(expected[len(request.prompt_ids) :].tolist(), abs=tolerance)


def check_fast_path(model, family, capsys):
    assert attention.on_fast_path(model)
    assert family not in SEEING or probe.fast_with_images(model) == (family != PLAIN_IMAGES)
    assert ("plain forward" in capsys.readouterr().out) == (family == PLAIN_IMAGES)


@pytest.mark.parametrize("family", ALL)
def test_it_is_on_the_fast_path_in_bfloat16(folder_of, family, capsys):
    check_fast_path(loading.load_model(folder_of(family), torch.bfloat16, tiny.CPU), family, capsys)


def check_update_reaches_the_sampler_and_transformers(policy, config):
    folder, version = config.model.name, Version().next()
    utils.make_optimizer(policy, config.train).step()
    saved.publish(policy.model, version, config)

    final, sampler = textbook.load(saved.finish(policy.model, version, config)), saved.sampler(config)
    before, after = (load_file(Path(x) / "model.safetensors") for x in (folder, config.output_dir / "final"))
    assert type(final) is type(plain(folder)) and after.keys() == before.keys()
    assert any(not torch.equal(before[name], after[name]) for name in before)
    assert saved.load(sampler, version, config) and has_adapters(sampler) == bool(config.lora.rank)
    check_logprobs(two_turns(sampler, folder, group_size=1, max_new_tokens=3), final, folder)


@pytest.mark.parametrize("family", ALL)
def test_the_gradient_equals_the_textbooks_and_its_update_reaches_the_sampler(folder_of, tmp_path, family, capsys):
    config, expected = configured(folder_of(family), tmp_path, train={"lr": 0.02}), expected_gradient(folder_of(family))
    policy = load_policy(config)
    check_fast_path(policy.model, family, capsys)
    for config.train.segment_len in (2048, 5):
        found = add_gradient(policy, config, tmp_path)
        assert textbook.relative_error(found, expected) < 1e-4
        for name, right in expected.items():  # also for a sink or a decay, whose share of the norm is small
            assert (found[name] - right).norm() <= 2e-3 * right.norm() + 1e-6, name
    check_update_reaches_the_sampler_and_transformers(policy, config)


@pytest.mark.parametrize("family", ["qwen3_vl+images", "qwen3_5"])
def test_the_sampler_and_the_trainer_agree_with_the_textbook_on_each_device(folder_of, tmp_path, family, device):
    """On a GPU, convolutions run in TF32."""
    config, on_gpu = configured(folder := folder_of(family), tmp_path), device.type == "cuda"
    policy = load_policies(config, torch.float32, World(0, 1, device))[0]
    assert attention.on_fast_path(policy.model)
    found, expected = add_gradient(policy, config, tmp_path, lag=0), expected_gradient(folder, 0)
    assert textbook.relative_error(found, expected) < (1e-2 if on_gpu else 1e-4)
    check_logprobs(two_turns(policy.model, folder, group_size=1), plain(folder), folder, 2e-2 if on_gpu else 2e-4)


@pytest.mark.parametrize("family", ["mamba2", "qwen3_5"])
def test_no_single_token_takes_a_state_in_training(folder_of, tmp_path, family, monkeypatch):
    config, run, calls = configured(folder_of(family), tmp_path, train={"segment_len": 1}), RecurrentLayer.run, []
    policy = load_policy(config)

    def watched(layer, x, state=()):
        calls.append((x.shape[1], bool(state)))
        return run(layer, x, state)

    monkeypatch.setattr(RecurrentLayer, "run", watched)
    found = add_gradient(policy, config, tmp_path)
    assert (2, True) in calls and (1, True) not in calls
    assert textbook.relative_error(found, expected_gradient(folder_of(family))) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_5+images", PLAIN_IMAGES, "idefics3+images", "falcon_h1", "lfm2", "phi3"])
def test_trained_adapters_reach_the_sampler_and_transformers(folder_of, tmp_path, family):
    config = configured(folder_of(family), tmp_path, lora={"rank": 2}, train={"segment_len": 2048, "lr": 0.02})
    gradient = add_gradient(policy := load_policy(config), config, tmp_path)
    assert all(x.any() for name, x in gradient.items() if "lora_B" in name and "vis" not in name)
    check_update_reaches_the_sampler_and_transformers(policy, config)


SHARDED = """
import json, sys, torch
from pathlib import Path
sys.path.append("tests")
import stepping, tiny
from flatgrpo.config import Config
from flatgrpo.rollouts import Limits
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.loading import load_policies

world = World.join()
for folder in map(Path, sys.argv[1:]):
    config = Config(**json.loads((folder / "config.json").read_text()))
    policy = load_policies(config, torch.float32, world)[0]
    tiny.zero_gradients(policy)
    # Rank 0 gets the images and rank 1 the text, so they need other passes.
    batch = stepping.read_batch([folder / f"{world.rank}.parquet"], Limits(0, 0), config, 0, 1, world.device)[0]
    batch.denominators[:] = int((folder / "tokens").read_text())
    stepping.add_gradient(policy, batch, config)
    whole = {name: p.grad.full_tensor() * world.size for name, p in policy.model.named_parameters()}
    torch.save(whole, folder / f"{world.rank}.pt")
world.barrier()
"""


def test_two_sharded_ranks_give_the_textbooks_gradient(folder_of, tmp_path):
    for family in ALL:
        (place := tmp_path / family).mkdir()
        config = configured(folder_of(family), place, train={"shard": True, "segment_len": 25})
        (place / "config.json").write_text(json.dumps(config.model_dump(mode="json", exclude_unset=True)))
        records = records_of(folder_of(family))
        (place / "tokens").write_text(str(sum(sum(record["loss_mask"]) for record in records)))
        for rank in (0, 1):
            write([record for record in records if (record["group_id"] == 3) == rank], place / f"{rank}.parquet")
    (tmp_path / "sharded.py").write_text(SHARDED)
    tiny.script(tmp_path / "sharded.py", *(tmp_path / family for family in ALL), ranks=2)
    for family in ALL:
        found = torch.load(tmp_path / family / "0.pt")
        assert textbook.relative_error(found, expected_gradient(folder_of(family))) < 1e-4, family


@pytest.fixture
def tower_runs(monkeypatch):
    """The images of each run of the vision tower, the probe's left out."""
    runs, encode = [], ImageInputs.encode
    monkeypatch.setattr(probe.Probe, "check_image", lambda _: None)
    monkeypatch.setattr(ImageInputs, "encode", lambda own, model: runs.append(own.images) or encode(own, model))
    return runs


@pytest.mark.parametrize(("learns", "segment_len"), [(False, 2048), (False, 3), (True, 2048)])
def test_the_trainer_encodes_a_groups_images_once(folder_of, tmp_path, tower_runs, learns, segment_len):
    folder = folder_of("qwen3_vl+images")
    config = configured(folder, tmp_path, train={"vision": learns, "segment_len": segment_len})
    gradient = add_gradient(load_policy(config), config, tmp_path)
    assert sorted(tower_runs) == sorted(images for _, images in prompts_of(folder)[:3])
    found = {name: x for name, x in gradient.items() if x is not None}
    assert any("visual" in name for name in found) == learns
    assert textbook.relative_error(found, {name: expected_gradient(folder)[name] for name in found}) < 1e-4


def test_the_sampler_encodes_a_groups_images_once_for_all_turns(folder_of, tower_runs):
    model = loading.load_model(folder := folder_of("qwen3_vl+images"), torch.float32, tiny.CPU)
    two_turns(model, folder, group_size=4, batch_size=3)
    assert tower_runs == [images for _, images in prompts_of(folder)[:3]]


@pytest.mark.parametrize("family", ["qwen3_5+images", "idefics3+images", "gpt_oss", "falcon_h1"])
def test_bfloat16_with_a_frozen_tower_is_as_close_as_in_transformers(folder_of, tmp_path, family):
    config = configured(folder := folder_of(family), tmp_path, train={"vision": False})
    found = add_gradient(load_policy(config, torch.bfloat16), config, tmp_path, lag=0)
    expected = {name: x for name, x in expected_gradient(folder, 0).items() if found[name] is not None}
    rounded = type(plain(folder)).from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="eager")
    theirs = textbook.relative_error(textbook.gradient(rounded, rounded, records_of(folder, 0), 0), expected)
    assert 1e-4 < textbook.relative_error(found, expected) < 1.25 * theirs


def test_mamba_keeps_its_step_sizes_within_their_limits_while_it_decodes(tmp_path, monkeypatch):
    kind, settings = tiny.FAMILIES["mamba2"]
    monkeypatch.setitem(tiny.FAMILIES, "limited", (kind, settings | dict(time_step_limit=(0.05, 0.3))))
    tiny.save_model("limited", tmp_path)
    model = loading.load_model(str(tmp_path), torch.float32, tiny.CPU)
    assert attention.on_fast_path(model)
    check_logprobs(two_turns(model, str(tmp_path)), plain(str(tmp_path)), str(tmp_path))


def test_a_state_that_gets_no_gradient_is_noticed(model_folder, monkeypatch, capsys):
    run = RecurrentLayer.run
    monkeypatch.setattr(RecurrentLayer, "run", lambda layer, x, state=(): run(layer, x, [s.detach() for s in state]))
    assert not attention.on_fast_path(loading.load_model(model_folder("qwen3_5"), torch.float32, tiny.CPU))
    assert "a part of their state. The sampler then takes one prompt at a time" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["jamba", "mamba"])
def test_a_state_that_is_lost_is_noticed_however_coarse_the_rounding(tmp_path, monkeypatch, capsys, kind):
    """With small weights, the logits hardly depend on the state."""
    small = dict(
        initializer_range=0.02, attn_layer_period=2, attn_layer_offset=1, num_experts=1, use_mamba_kernels=False
    )
    monkeypatch.setitem(tiny.FAMILIES, "small", (kind, tiny.SHAPE | small))
    tiny.save_model("small", tmp_path)
    assert not attention.on_fast_path(loading.load_model(str(tmp_path), torch.bfloat16, tiny.CPU))
    assert "tokens affect each other" in capsys.readouterr().out


def test_a_sampled_placeholder_is_embedded_as_the_model_itself_would(tmp_path):
    """Gemma 4 takes it for padding."""
    text = tiny.COMMON | tiny.SHAPE | dict(pad_token_id=0, head_dim=8, global_head_dim=8, hidden_size_per_layer_input=0)
    config = AutoConfig.for_model("gemma4", text_config=text, image_token_id=7)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model = loading.load_model(str(tmp_path), torch.float32, tiny.CPU)
    (found,) = decode.sample(model, [[3, 7, 4]], group_size=1, max_new_tokens=3)
    expected = textbook.logprobs(plain(str(tmp_path)), [3, 7, 4, *found.ids])[3:]
    assert attention.on_fast_path(model) and found.logprobs == approx(expected.tolist(), abs=1e-4)


def test_a_model_that_sees_later_tokens_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, "bert", ("bert", tiny.SHAPE))
    tiny.save_model("bert", tmp_path)
    with pytest.raises(UserError, match="depend on the tokens after them"):
        loading.load_model(str(tmp_path), torch.float32, tiny.CPU)


def test_a_cache_that_gives_other_logits_is_given_up(tmp_path, monkeypatch, capsys):
    """RoBERTa counts its positions from its padding token, and `generate` from 0."""
    monkeypatch.setitem(tiny.FAMILIES, "roberta", ("roberta", tiny.SHAPE | dict(is_decoder=True, pad_token_id=0)))
    tiny.save_model("roberta", tmp_path)
    model = loading.load_model(str(tmp_path), torch.float32, tiny.CPU)
    check_logprobs(two_turns(model, str(tmp_path)), plain(str(tmp_path)), str(tmp_path))
    assert capsys.readouterr().out.count("cannot use its cache") == 1


def test_images_for_a_text_model_are_refused(model_folder):
    model = loading.load_model(model_folder(), torch.float32, tiny.CPU)
    with pytest.raises(UserError, match="takes none"):
        decode.sample(model, [[3]], images=[(pictured.picture(0),)])


@pytest.mark.parametrize("family", ["lfm2", "gpt_oss", "llama4", "phi3"])
def test_calling_a_model_is_its_plain_forward_and_leaves_it_on_the_fast_path(model_folder, family):
    model, tokens = loading.load_model(model_folder(family), torch.float32, tiny.CPU), torch.arange(20)[None]
    torch.testing.assert_close(model(tokens)[0], plain(model_folder(family))(tokens)[0], atol=1e-4, rtol=1e-4)
    with pytest.raises(IndexError):
        model(tokens + 10**6)
    requests = decode.sample(model, [[3, 7, 4]], group_size=1, max_new_tokens=3)
    check_logprobs(requests, plain(model_folder(family)), model_folder(family))
    assert attention.on_fast_path(model)
