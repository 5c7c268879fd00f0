"""Evictions in the sampler, their replay in the trainer, and detached segments, against plain masked forwards."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings, strategies as st
from pytest import approx
from transformers import DynamicCache

from flatgrpo import compaction
from flatgrpo.config import CompactionConfig, Config
from flatgrpo.engine import scheduler
from flatgrpo.errors import UserError
from flatgrpo.model import attention, vision
from flatgrpo.rollouts import Limits
from flatgrpo.trainer.policy import Policy

import chatty
import decode
import pictured
import stepping
import textbook
import tiny
from stepping import check, loaded, read, trained, twins

PROMPTS = [[5, 2, 6], [1, *range(3, 9)], [*range(10, 18)], [*range(20, 29)], [7]]
FAMILIES = ["gpt2", "llama", "qwen3", "gemma2"]


def sampled(folder, window_size, stride):
    window, settings = CompactionConfig(window_size=window_size, stride=stride), dict(temperature=0.7, stop=["e"])
    completions = decode.sample(
        loaded(folder, "base"), PROMPTS, window=window, group_size=3, max_new_tokens=24, **settings
    )
    prompts = [prompt for prompt in PROMPTS for _ in range(3)]
    return [
        {
            "input_ids": prompt + completion.ids,
            "prompt_len": len(prompt),
            "logprobs": [0.0] * len(prompt) + completion.logprobs,
            "evictions": completion.evictions,
            "temperature": 0.7,
            "advantages": 1.0,
        }
        for prompt, completion in zip(prompts, completions, strict=True)
    ]


def trainer_gap(folder, records, segment_len):
    batch = read(records, Config(model={"name": folder}))
    policy = Policy(loaded(folder, "base"), torch.float32)
    return (policy.score(batch, segment_len).logprobs - batch.old_logprobs).abs().max()


def test_the_schedule_evicts_when_the_window_is_full_and_a_later_token_is_scored():
    first, second = {"at": 7, "start": 3, "count": 2}, {"at": 9, "start": 5, "count": 2}
    assert [compaction.schedule(3, n, 4, 2) for n in (5, 6, 7, 8)] == [[], [first], [first], [first, second]]


@pytest.mark.parametrize(("window_size", "stride"), [(4, 2), (1, 1), (5, 5), (11, 3)])
@pytest.mark.parametrize("architecture", FAMILIES)
def test_sampler_and_trainer_equal_the_masked_forward(model_folder, tmp_path, architecture, window_size, stride):
    folder = model_folder(architecture)
    records = sampled(folder, window_size, stride)
    for record in records:
        expected = textbook.logprobs(twins(folder)[1], record["input_ids"], 0.7, record["evictions"])
        assert record["logprobs"][record["prompt_len"] :] == approx(expected[record["prompt_len"] :].tolist(), abs=1e-4)
    assert trainer_gap(folder, records, 2048) < 1e-4 and trainer_gap(folder, records, 3) < 1e-4
    limits = Limits(0, 0, tiny.VOCAB, None, 1.0, window_size)
    metrics = stepping.read_batch(
        tiny.write_rollouts(tmp_path, records), limits, Config(model={"name": "x"}), 0, 1, tiny.CPU
    )[1]
    assert metrics["evictions"] == sum(len(record["evictions"]) for record in records) / 15 > 0


@pytest.mark.parametrize("flags", [["--chat.preserve_all_thinking"], []], ids=["one_row", "rewritten"])
def test_episodes_with_tools_train_with_the_textbooks_gradient(tmp_path, flags):
    flags = [*flags, "--compaction.window_size", 7, "--compaction.stride", 3, "--train.segment_len", 24]
    flags += ["--infer.prompts_per_step", 2, "--infer.group_size", 4, "--loss.kl_coef", 0, "--infer.cache_gb", 5e-5]
    engine, task, config = chatty.load(chatty.write_config(tmp_path), *flags)
    records, twin = chatty.sample(engine, task), textbook.load(config.model.name)
    assert any('"tool"' in record["messages"] for record in records)
    assert any(not record["loss_mask"][eviction["at"]] for record in records for eviction in record["evictions"])
    assert (len(records) == 8) == config.chat.preserve_all_thinking
    for index, record in enumerate(records):
        expected = textbook.logprobs(twin, record["input_ids"], 0.9, record["evictions"])
        assert record["logprobs"] == approx((expected * torch.tensor(record["loss_mask"])).tolist(), abs=1e-4)
        record["episode_id"] = index  # the textbook's advantages know only rows

    path = stepping.write_records(tmp_path / "part.parquet", records)
    batch = stepping.read_batch([path], Limits(0, 0, 999, None, 1.0, window_size=7), config, 0, 1, tiny.CPU)[0]
    policy = Policy(loaded(config.model.name, "policy"), torch.float32)
    tiny.zero_gradients(policy)
    stepping.add_gradient(policy, batch, config)
    found = {name: parameter.grad for name, parameter in policy.model.named_parameters()}
    assert textbook.relative_error(found, textbook.gradient(twin, twin, records, 0)) < 1e-4


def test_episodes_with_an_image_equal_the_masked_forward_also_when_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "CHUNK_TOKENS", 5)
    folder, images = str(pictured.save("qwen3_vl", tmp_path)), (pictured.picture(1),)
    twin, prompt = textbook.load(folder), pictured.prompt(folder, images)
    window, later = CompactionConfig(window_size=6, stride=4), [(20, 4, 0), (3, 5, 2), (12, 3, 0)]
    rows, prefilled = [], []
    for pages in (999, 14):
        engine = decode.engine(loaded(folder, "base"), pages=pages, like_gpu=True, window=window)
        rows += decode.converse(
            engine, decode.requests([prompt], images=[images], group_size=2, max_new_tokens=9), later
        )
        prefilled.append(engine.take_metrics()["prefill_tokens"])
    assert prefilled[1] > prefilled[0] + len(prompt)

    records, pixels = [], vision.load_processor(folder, {}).inputs(prompt, images)
    for row in rows:
        ids, evictions = row.prompt_ids + row.ids, row.evictions
        mask = {"attention_mask": textbook.attention_masks(twin, len(ids), evictions)}
        with attention.language_model(twin).register_forward_pre_hook(
            lambda _, arguments, named, mask=mask: (arguments, named | mask), with_kwargs=True
        ):
            expected = textbook.logprobs(twin, ids, pixels=pixels).tolist()
        assert row.logprobs == approx(expected[len(row.prompt_ids) :], abs=2e-4)
        records.append(
            dict(input_ids=ids, prompt_len=row.protected, logprobs=expected, evictions=evictions)
            | dict(image_files=images, advantages=1.0)
        )
    path = stepping.write_records(tmp_path / "part.parquet", records)
    limits, config = Limits(0, 0, 999, None, 1.0, window_size=6), Config(model={"name": folder})
    batch = stepping.read_batch([path], limits, config, 0, 1, tiny.CPU)[0]
    policy = Policy(loaded(folder, "base"), torch.float32)
    assert (policy.score(batch, 16).logprobs - batch.old_logprobs).abs().max() < 2e-4


@pytest.mark.parametrize("shift", [None, 1, -1])
def test_the_trainer_is_off_without_the_replay_or_with_at_moved_by_one(model_folder, shift):
    records = sampled(model_folder(), 4, 2)
    for record in records:
        moved = [e | {"at": e["at"] + shift} for e in record["evictions"]] if shift else []
        record["evictions"] = [e for e in moved if e["at"] <= len(record["input_ids"]) - 2]
    assert trainer_gap(model_folder(), records, 2048) > 0.1


@pytest.mark.parametrize("architecture", FAMILIES)
@given(
    groups=st.lists(
        st.tuples(st.integers(1, 10), st.lists(st.integers(1, 20), min_size=1, max_size=3)), min_size=1, max_size=2
    ),
    segment_len=st.sampled_from([1, 2, 3, 5, 8, 21, 2048]),
    seed=st.integers(0, 1000),
)
@settings(max_examples=10)
def test_any_evictions_give_the_masked_forwards_gradient(model_folder, architecture, groups, segment_len, seed):
    """Overlapping, out of order, inside the prompt, different for each row of a group."""
    folder, rng = model_folder(architecture), random.Random(seed)
    records = textbook.make_records(twins(folder)[0], groups, seed, holes=seed % 2)
    assume(any(any(record["loss_mask"]) for record in records))
    assume(any(len(rows) > 1 for _, rows in groups))  # the KL's gradient alone can be as small as float32's rounding
    for record in records:
        record["evictions"] = []
        for _ in range(rng.randrange(4) if len(record["input_ids"]) > 2 else 0):
            at = rng.randint(1, len(record["input_ids"]) - 2)
            start = rng.randrange(at)
            record["evictions"].append({"at": at, "start": start, "count": rng.randint(1, at - start)})
        right = textbook.logprobs(twins(folder)[0], record["input_ids"], 0.7, record["evictions"])
        record["logprobs"] = [x + rng.gauss(0, 0.2) for x in right.tolist()]
    exact = check(folder, records, segment_len)
    assert trained(folder, records, segment_len, mode="detached")[1] == approx(exact, abs=1e-5)


def test_a_lost_eviction_is_an_error(tmp_path):
    evictions = [{"at": 7, "start": 3, "count": 2}, {"at": 9, "start": 5, "count": 2}]
    limits, config = Limits(0, 0, 10, None, 1.0, window_size=4), Config(model={"name": "x"})

    def load(limits=limits, **columns):
        files = tiny.write_rollouts(tmp_path, [{"input_ids": [1] * 12, "prompt_len": 3, "advantages": 1.0} | columns])
        return stepping.read_batch(files, limits, config, 0, 1, tiny.CPU)[1]

    assert load(evictions=evictions)["evictions"] == 2
    for columns, token in [({}, 7), ({"evictions": evictions[:1]}, 9), ({"evictions": evictions[:1] * 2}, 9)]:
        with pytest.raises(UserError, match=f"row 0: token {token} sees 5 completion tokens.*window_size is 4"):
            load(**columns)
    assert load(prompt_len=None, loss_mask=[False] * 7 + [True] * 5)["evictions"] == 0
    assert load(replace(limits, window_size=8))["evictions"] == 0


@pytest.mark.parametrize(
    ("architecture", "why"), [("mamba", "cannot leave out"), ("lfm2", "cannot forget"), ("phi3", "cannot be run again")]
)
def test_a_model_that_cannot_evict_is_refused(model_folder, architecture, why):
    with pytest.raises(UserError, match=why):
        sampled(model_folder(architecture), 4, 2)
    with pytest.raises(UserError, match="The rollouts have evictions"):
        trainer_gap(model_folder(architecture), sampled(model_folder(), 4, 2), 2048)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3"])
def test_detached_segments_equal_hfs_cache_with_the_gradient_cut(model_folder, architecture):
    folder = model_folder(architecture)
    model, ids = twins(folder)[0], random.Random(0).choices(range(tiny.VOCAB), k=17)
    model.zero_grad()
    cache = DynamicCache()
    for start, end in [(0, 3), (3, 8), (8, 13), (13, 16)]:  # the prompt, then the completion in fives
        logits = model(torch.tensor([ids[start:end]]), past_key_values=cache).logits[0]
        losses = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[start + 1 : end + 1]), reduction="none")
        (losses[2 if start == 0 else 0 :].sum() / 14).backward()
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys.detach(), layer.values.detach()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}

    records = [{"input_ids": ids, "prompt_len": 3, "advantages": 1.0}]
    assert textbook.relative_error(trained(folder, records, 5, kl_coef=0, mode="detached")[0], expected) < 1e-4
    assert textbook.relative_error(trained(folder, records, 5, kl_coef=0)[0], expected) > 0.1


def test_a_rows_detached_gradient_does_not_depend_on_the_rows_beside_it(model_folder):
    records = [{"input_ids": [5, 6, 7, *[token] * 4], "prompt_len": 3, "advantages": 1.0} for token in (8, 9, 10)]
    together, *alone = (trained(model_folder(), r, 8, kl_coef=0, mode="detached")[0] for r in (records, *zip(records)))
    assert textbook.relative_error(together, {name: sum(g[name] for g in alone) / 3 for name in together}) < 1e-4
