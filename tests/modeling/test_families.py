"""The table of docs/models.md: each family as a tiny model, against its own plain forward."""

import copy
import json
import random
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import train
from flatgrpo import rollouts
from flatgrpo.config import Config, InferConfig
from flatgrpo.engine import attention as readers, decoding, engines, kv_cache as pages, model_runner as passes, sampling
from flatgrpo.engine.rows import Row
from flatgrpo.errors import UserError
from flatgrpo.model import attention, loading as models, lora, probe, processors, recurrent, vision
from flatgrpo.rollouts import Limits
from flatgrpo.runs import weights
from flatgrpo.runs.versions import Version
from flatgrpo.trainer import optimize
from flatgrpo.trainer.distributed import World

import pictured
import stepping
import textbook
import tiny

SEEING = [f"{family}+images" for family in pictured.FAMILIES]
ALL = [*tiny.FAMILIES, *SEEING]
LENGTHS = [(2, 9, 8), (1, 12), (3, 2), (7, 6)]  # of each prompt's completions
PLAIN_IMAGES = "gemma3+images"
TOKENIZER, plain = tiny.make_tokenizer(), cache(textbook.load)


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
    return processors.inputs(processors.load(folder, {}), ids, images) if images else None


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
    rollouts.write(path, [{name: x for name, x in record.items() if name != "pixels"} for record in records])
    return path


def configured(folder, tmp_path, **sections):
    train_settings = {"vision": vision.takes_images(plain(folder).config), "segment_len": 5} | sections.pop("train", {})
    settings = dict(model={"name": folder, "dtype": "float32"}, loss={"kl_coef": 0}, train=train_settings)
    return Config(output_dir=tmp_path / "out", **settings | sections)


def with_gradient(config, tmp_path, dtype=torch.float32, lag=0.1):
    policy = train.load_policies(config, dtype, World())[0]
    optimizer = optimize.make_optimizer(policy, config.train)
    files, limits = [write(records_of(config.model.name, lag), tmp_path / "part.parquet")], Limits(0, 0, 999, None, 1.0)
    stepping.add_gradient(policy, stepping.read_batch(files, limits, config, 0, 1, tiny.CPU)[0], config)
    return policy.model, optimizer


def gradient_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def paged(model, lag=0):
    """Small pages, and with a lag also padded passes that are run more than once, as on a GPU."""
    with torch.inference_mode():
        decoder = decoding.decoder_of(model)
        decoder.pool, decoder.lag, decoder.replays.readers = pages.make_pool(model, 4), lag, [readers.gathered] * lag
    return decoder


def sampled_rows(model, folder, **settings):
    """First turns, and later ones that extend or rewrite the end of those."""
    ids, images = zip(*prompts_of(folder), strict=True)
    settings = InferConfig(**{"group_size": 2, "max_new_tokens": 7, "batch_size": 5} | settings)
    rows = sampling.make_rows(ids, [[i] for i in range(len(ids))], settings, None, images)
    first, noise = list(rows), np.random.default_rng(0).random((len(rows), 3), np.float32)

    def following(row):
        if row not in first:
            return None
        index = first.index(row)
        said = row.completion.ids[: len(row.completion.ids) - 2 * (index % 2)] + [pictured.PLACEHOLDER] * bool(
            row.images
        )
        rows.append(Row([*row.context, *said, 5], noise[index], images=row.images))
        return rows[-1]

    def answers(finished, _):
        return [(row, following(row)) for row in finished]

    sampling.generate(model, TOKENIZER, list(rows), settings, sampling.NO_COMPACTION, answers)
    assert len(rows) == 2 * len(first)
    return rows


def check_rows(rows, twin, folder):
    for row in rows:
        ids = row.context + row.completion.ids
        with torch.no_grad():
            expected = textbook.logprobs(twin, ids, pixels=pixels_of(folder, ids, row.images))
        assert row.completion.logprobs == approx(expected[len(row.context) :].tolist(), abs=2e-4)


@pytest.mark.parametrize("family", ALL)
def test_it_is_on_the_fast_path(folder_of, family, capsys):
    for dtype in (torch.float32, torch.bfloat16):
        model = models.load_model(folder_of(family), dtype, tiny.CPU)
        assert attention.on_fast_path(model)
        assert family not in SEEING or probe.fast_with_images(model) == (family != PLAIN_IMAGES)
        assert ("plain forward" in capsys.readouterr().out) == (family == PLAIN_IMAGES)


@pytest.mark.parametrize("segment_len", [2048, 5])
@pytest.mark.parametrize("family", ALL)
def test_the_gradient_equals_the_textbooks(folder_of, tmp_path, family, segment_len):
    model, _ = with_gradient(configured(folder_of(family), tmp_path, train={"segment_len": segment_len}), tmp_path)
    found, expected = gradient_of(model), expected_gradient(folder_of(family))
    assert textbook.relative_error(found, expected) < 1e-4
    for name, right in expected.items():  # also for a sink or a decay, whose share of the norm is small
        assert (found[name] - right).norm() <= 2e-3 * right.norm() + 1e-6, name


@pytest.mark.parametrize("family", ["mamba2", "qwen3_5"])
def test_no_single_token_takes_a_state_in_training(folder_of, tmp_path, family, monkeypatch):
    config, run, calls = configured(folder_of(family), tmp_path, train={"segment_len": 1}), recurrent.run, []

    def watched(mixer, x, state=()):
        calls.append((x.shape[1], bool(state)))
        return run(mixer, x, state)

    monkeypatch.setattr(probe, "CUTS", [5, 5])
    monkeypatch.setattr(recurrent, "run", watched)
    model, _ = with_gradient(config, tmp_path)
    assert (2, True) in calls and (1, True) not in calls
    assert textbook.relative_error(gradient_of(model), expected_gradient(folder_of(family))) < 1e-4


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("family", ALL)
def test_the_sampler_equals_the_plain_forward(folder_of, family, lag):
    model = models.load_for_sampling(Config(model={"name": folder_of(family), "dtype": "float32"}).model)
    pool = paged(model, lag).pool
    check_rows(sampled_rows(model, folder_of(family), compile=bool(lag)), plain(folder_of(family)), folder_of(family))
    assert not any(pool.users[pages.RESERVED :]) and not pool.held_states


@pytest.mark.parametrize("family", ["qwen3_5", "mamba2", "phi3", "qwen3_5+images"])
def test_a_full_cache_and_short_prefills_change_no_token(folder_of, family, monkeypatch):
    model = models.load_model(folder := folder_of(family), torch.float32, tiny.CPU)
    pool = paged(model).pool
    roomy = sorted(row.completion.ids for row in sampled_rows(model, folder, max_new_tokens=14))
    counts = sampling.take_counts(model)
    monkeypatch.setattr(passes, "PREFILL_TOKENS", 3)
    rows = sampled_rows(model, folder, max_new_tokens=14, cache_gb=(8 * pool.state_bytes + 12 * pool.page_bytes) / 1e9)
    check_rows(rows, plain(folder), folder)
    assert sorted(row.completion.ids for row in rows) == roomy
    assert sampling.take_counts(model)["decode_passes"] > counts["decode_passes"] and not pool.held_states


@pytest.mark.parametrize("rank", [0, 2], ids=["whole", "lora"])
@pytest.mark.parametrize("family", ALL)
def test_trained_weights_reach_the_sampler_and_transformers(folder_of, tmp_path, family, rank):
    folder = folder_of(family)
    config = configured(folder, tmp_path, lora={"rank": rank}, train={"segment_len": 64, "lr": 0.02})
    model, optimizer = with_gradient(config, tmp_path)
    assert all(
        parameter.grad.any() for name, parameter in model.named_parameters() if "lora_B" in name and "vis" not in name
    )
    optimizer.step()
    version, files = Version().next(), weights.tokenizer_files(config)
    stepping.publish(model, version, torch.float32, files, config)
    stepping.finish(model, version, files, config)

    final, sampler = textbook.load(config.output_dir / "final"), engines.load(config, in_run=True)
    before, after = (load_file(Path(x) / "model.safetensors") for x in (folder, config.output_dir / "final"))
    assert type(final) is type(plain(folder)) and after.keys() == before.keys()
    assert any(not torch.equal(before[name], after[name]) for name in before)
    assert engines.load_weights(sampler, version, config) and lora.has_adapters(sampler) == bool(rank)
    check_rows(sampled_rows(sampler, folder, group_size=1, max_new_tokens=3), final, folder)


SHARDED = """
import json, sys, torch
sys.path.append("tests")
import stepping, train
from flatgrpo.config import Config
from flatgrpo.rollouts import Limits
from pathlib import Path
from flatgrpo.trainer import optimize; from flatgrpo.trainer import distributed as ranks

world = ranks.join()
for folder in map(Path, sys.argv[1:]):
    config = Config(**json.loads((folder / "config.json").read_text()))
    policy = train.load_policies(config, torch.float32, world)[0]
    optimize.make_optimizer(policy, config.train)
    # Rank 0 gets the images and rank 1 the text, so they need other passes.
    files, limits = [folder / f"{world.rank}.parquet"], Limits(0, 0, 999, None, 1.0)
    batch = stepping.read_batch(files, limits, config, 0, 1, world.device)[0]
    batch.shares *= batch.step_tokens / int((folder / "tokens").read_text())
    stepping.add_gradient(policy, batch, config)
    whole = {name: p.grad.full_tensor() * world.size for name, p in policy.model.named_parameters()}
    torch.save(whole, folder / f"{world.rank}.pt")
ranks.leave(world)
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
    runs, encode = [], vision.encode
    monkeypatch.setattr(probe, "_on_image", lambda _: None)
    monkeypatch.setattr(vision, "encode", lambda model, picture: runs.append(picture.images) or encode(model, picture))
    return runs


@pytest.mark.parametrize(("learns", "segment_len"), [(False, 2048), (False, 3), (True, 2048)])
def test_the_trainer_encodes_a_groups_images_once(folder_of, tmp_path, tower_runs, learns, segment_len):
    folder = folder_of("qwen3_vl+images")
    config = configured(folder, tmp_path, train={"vision": learns, "segment_len": segment_len})
    model, _ = with_gradient(config, tmp_path)
    assert sorted(tower_runs) == sorted(images for _, images in prompts_of(folder)[:3])
    found = {name: x for name, x in gradient_of(model).items() if x is not None}
    assert any("visual" in name for name in found) == learns
    assert textbook.relative_error(found, {name: expected_gradient(folder)[name] for name in found}) < 1e-4


def test_the_sampler_encodes_a_groups_images_once_for_all_turns(folder_of, tower_runs):
    model = models.load_model(folder := folder_of("qwen3_vl+images"), torch.float32, tiny.CPU)
    sampled_rows(model, folder, group_size=4, batch_size=3)
    assert tower_runs == [images for _, images in prompts_of(folder)[:3]]


@pytest.mark.parametrize("family", ["qwen3_5+images", "idefics3+images", "gpt_oss", "falcon_h1"])
def test_bfloat16_with_a_frozen_tower_is_as_close_as_in_transformers(folder_of, tmp_path, family):
    config = configured(folder := folder_of(family), tmp_path, train={"vision": False})
    found = gradient_of(with_gradient(config, tmp_path, torch.bfloat16, lag=0)[0])
    expected = {name: x for name, x in expected_gradient(folder, 0).items() if found[name] is not None}
    rounded = type(plain(folder)).from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="eager")
    theirs = textbook.relative_error(textbook.gradient(rounded, rounded, records_of(folder, 0), 0), expected)
    assert 1e-4 < textbook.relative_error(found, expected) < 1.25 * theirs


def test_mamba_keeps_its_step_sizes_within_their_limits_while_it_decodes(tmp_path, monkeypatch):
    kind, settings = tiny.FAMILIES["mamba2"]
    monkeypatch.setitem(tiny.FAMILIES, "limited", (kind, settings | dict(time_step_limit=(0.05, 0.3))))
    tiny.save_model("limited", tmp_path)
    model = models.load_model(str(tmp_path), torch.float32, tiny.CPU)
    assert attention.on_fast_path(model)
    check_rows(sampled_rows(model, str(tmp_path)), plain(str(tmp_path)), str(tmp_path))


def test_a_state_that_gets_no_gradient_is_noticed(model_folder, monkeypatch, capsys):
    run = recurrent.run
    monkeypatch.setattr(recurrent, "run", lambda mixer, x, state=(): run(mixer, x, tuple(s.detach() for s in state)))
    assert not attention.on_fast_path(models.load_model(model_folder("qwen3_5"), torch.float32, tiny.CPU))
    assert "a part of their state. The sampler then takes one prompt at a time" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["jamba", "mamba"])
def test_a_state_that_is_lost_is_noticed_however_coarse_the_rounding(tmp_path, monkeypatch, capsys, kind):
    """With small weights, the logits hardly depend on the state."""
    small = dict(
        initializer_range=0.02, attn_layer_period=2, attn_layer_offset=1, num_experts=1, use_mamba_kernels=False
    )
    monkeypatch.setitem(tiny.FAMILIES, "small", (kind, tiny.SHAPE | small))
    tiny.save_model("small", tmp_path)
    assert not attention.on_fast_path(models.load_model(str(tmp_path), torch.bfloat16, tiny.CPU))
    assert "tokens affect each other" in capsys.readouterr().out


def test_states_stay_within_the_cache_when_all_rows_end_at_once(model_folder, monkeypatch):
    model, held, unseat = models.load_model(model_folder("qwen3_5"), torch.float32, tiny.CPU), [], pages.unseat
    limit = 16 * paged(model).pool.state_bytes

    def watched(pool, *arguments):
        unseat(pool, *arguments)
        in_places = sum(x[:-1].nbytes for x in pages.by_place(pool))
        held.append(in_places + pool.held_states * pool.state_bytes + len(pool.positions) * pool.page_bytes)

    monkeypatch.setattr(pages, "unseat", watched)
    monkeypatch.setattr(sampling, "end_tokens", lambda *_: set())
    sampling.sample(model, TOKENIZER, [[3]], [[0]], InferConfig(group_size=32, max_new_tokens=9, cache_gb=limit / 1e9))
    assert len(held) == 32 and max(held) <= limit


def test_a_sampled_placeholder_is_embedded_as_the_model_itself_would(tmp_path):
    """Gemma 4 takes it for padding."""
    text = tiny.COMMON | tiny.SHAPE | dict(pad_token_id=0, head_dim=8, global_head_dim=8, hidden_size_per_layer_input=0)
    config = AutoConfig.for_model("gemma4", text_config=text, image_token_id=7)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model = models.load_model(str(tmp_path), torch.float32, tiny.CPU)
    (found,) = sampling.sample(model, TOKENIZER, [[3, 7, 4]], [[0]], InferConfig(group_size=1, max_new_tokens=3))
    expected = textbook.logprobs(plain(str(tmp_path)), [3, 7, 4, *found.ids])[3:]
    assert attention.on_fast_path(model) and found.logprobs == approx(expected.tolist(), abs=1e-4)


def test_a_model_that_sees_later_tokens_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, "bert", ("bert", tiny.SHAPE))
    tiny.save_model("bert", tmp_path)
    with pytest.raises(UserError, match="depend on the tokens after them"):
        models.load_model(str(tmp_path), torch.float32, tiny.CPU)


def test_a_cache_that_gives_other_logits_is_given_up(tmp_path, monkeypatch, capsys):
    """RoBERTa counts its positions from its padding token, and `generate` from 0."""
    monkeypatch.setitem(tiny.FAMILIES, "roberta", ("roberta", tiny.SHAPE | dict(is_decoder=True, pad_token_id=0)))
    tiny.save_model("roberta", tmp_path)
    model = models.load_model(str(tmp_path), torch.float32, tiny.CPU)
    check_rows(sampled_rows(model, str(tmp_path)), plain(str(tmp_path)), str(tmp_path))
    assert capsys.readouterr().out.count("cannot use its cache") == 1


def test_images_for_a_text_model_are_refused(model_folder):
    model = models.load_model(model_folder(), torch.float32, tiny.CPU)
    with pytest.raises(UserError, match="takes none"):
        sampling.sample(model, TOKENIZER, [[3]], [[0]], InferConfig(), images=[(pictured.picture(0),)])


@pytest.mark.parametrize("family", ["lfm2", "gpt_oss", "llama4", "phi3"])
def test_a_program_for_the_first_release_still_calls_these_models_itself(model_folder, family):
    model, tokens = models.load_model(model_folder(family), torch.float32, tiny.CPU), torch.arange(20)[None]
    for call in (model, model.forward, copy.deepcopy(model), lambda x: [model.lm_head(model.model(x)[0])]):
        torch.testing.assert_close(call(tokens)[0], plain(model_folder(family))(tokens)[0], atol=1e-4, rtol=1e-4)
    assert attention.on_fast_path(model)
