"""The scheduler, the pages and the decoding pass. The slow twin is a plain forward of each row on its own."""

import heapq
import json
import random
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch.overrides import TorchFunctionMode

import infer
from config import CompactionConfig, Config, InferConfig
from modeling import layers, models
from runfolder import resume
from sampler import decoding, pages, passes, readers, sampling
from sampler.rows import Row

import chatty
import textbook
import tiny

PROMPTS = [[5, 2, 6], [1, *range(3, 30)], [*range(10, 26)], [7]]
TOKENIZER, plain = tiny.make_tokenizer(), cache(textbook.load)


def load(folder, slots=4, lag=0, graphs=()):
    """Small pages, so that short rows cross them. `lag` and `graphs` are as on a GPU, short of the capture itself."""
    model = models.load_model(folder, torch.float32, tiny.CPU)
    with torch.inference_mode():
        decoder = decoding.decoder_of(model)
        decoder.pool, decoder.lag, decoder.replays.readers = pages.make_pool(model, slots), lag, list(graphs)
    return model, decoder


def gigabytes(decoder, count):
    return (count + pages.RESERVED + 0.5) * decoder.pool.page_bytes / 1e9


def sample(model, prompts=PROMPTS, window=sampling.NO_COMPACTION, room=None, **settings):
    settings = InferConfig(**{"group_size": 3, "max_new_tokens": 20, "stop": ["e"]} | settings)
    return sampling.sample(model, TOKENIZER, prompts, prompts, settings, window, room)


def check(folder, context, noise, completion):
    """Each token is the one that its random number picks from the plain forward's distribution."""
    found = textbook.logprobs(plain(folder), context + completion.ids, 1.0, completion.evictions)[len(context) :]
    assert completion.logprobs == approx(found.tolist(), abs=1e-4)
    if not completion.evictions:
        below = textbook.distributions(plain(folder), context + completion.ids)[-len(found) :].exp().cumsum(-1)
        upper = below[range(len(found)), completion.ids].detach().numpy()
        drawn = 1 - noise[: len(found)]
        assert (upper - found.exp().detach().numpy() - 1e-4 < drawn).all() and (drawn < upper + 1e-4).all()


def check_all(folder, completions):
    rows = sampling.make_rows(PROMPTS, PROMPTS, InferConfig(group_size=3, max_new_tokens=20), None)
    for row, completion in zip(rows, completions, strict=True):
        check(folder, row.context, row.noise, completion)


@pytest.mark.parametrize("way", ["gathered", "by_group", "buckets"])
@pytest.mark.parametrize("architecture", tiny.SHARED)
def test_each_way_to_read_the_pages_equals_the_plain_forward(model_folder, monkeypatch, architecture, way):
    monkeypatch.setattr(decoding, "WORTH_SHARING", 0 if way == "by_group" else np.inf)
    model, decoder = load(model_folder(architecture), lag=way == "buckets", graphs=[readers.gathered])
    check_all(model_folder(architecture), sample(model, batch_size=10, compile=way == "buckets"))
    if way == "buckets":
        assert {key[:2] for key in decoder.replays.graphs} <= {(8, 8), (8, 16), (16, 8), (16, 16)}
        assert decoder.replays.graphs


@given(
    architecture=st.sampled_from(["gpt2", "mistral"]),
    places=st.integers(1, 13),
    count=st.integers(1, 40),
    slots=st.sampled_from([1, 4, 16]),
    lag=st.integers(0, 2),
    window=st.sampled_from([(0, 0), (0, 0), (4, 2), (9, 9)]),
)
def test_a_rows_tokens_depend_on_neither_places_nor_pages(
    model_folder, architecture, places, count, slots, lag, window
):
    window = CompactionConfig(window_size=window[0], stride=window[1])
    model, decoder = load(folder := model_folder(architecture), slots, lag)
    found = sample(model, window=window, batch_size=places, cache_gb=gigabytes(decoder, count))
    check_all(folder, found)
    assert [c.ids for c in found] == [c.ids for c in sample(load(folder)[0], window=window)]
    assert not any(decoder.pool.users[pages.RESERVED :])  # every page came back
    one_row = -(-28 // slots) + -(-20 // slots)
    assert len(decoder.pool.users) - pages.RESERVED <= max(count, one_row)


@given(seed=st.integers(0, 1000), places=st.integers(1, 8), count=st.sampled_from([3, 20, 30, 999]), lag=st.booleans())
def test_later_turns_that_extend_or_rewrite_and_come_late_equal_the_plain_forward(
    model_folder, seed, places, count, lag
):
    (model, decoder), rng = load(model_folder("gemma2"), lag=lag), random.Random(seed)
    settings = InferConfig(group_size=2, max_new_tokens=6, batch_size=places, cache_gb=gigabytes(decoder, count))
    rows, out = sampling.make_rows(PROMPTS, PROMPTS, settings, None), []

    def following(row):
        if len(rows) > 20:
            return None
        whole = row.context + row.completion.ids
        kept = whole[: rng.choice([len(whole), rng.randint(1, len(whole))])]
        rows.append(
            Row(kept + rng.choices(range(3, 30), k=rng.randrange(7)), np.float32([rng.random() for _ in "abcde"]))
        )
        return rows[-1]

    def answers(finished, wait):
        out.extend(finished)
        rng.shuffle(out)
        return [(row := out.pop(), following(row)) for _ in range(rng.randint(wait, len(out)))]

    sampling.generate(model, TOKENIZER, list(rows), settings, sampling.NO_COMPACTION, answers)
    for row in rows:
        check(model_folder("gemma2"), row.context, row.noise, row.completion)
    assert len(rows) == 21 and all(row.completion.finish_reason for row in rows)
    assert not any(decoder.pool.users[pages.RESERVED :])


def test_a_long_span_is_prefilled_in_pieces(model_folder, monkeypatch):
    monkeypatch.setattr(passes, "PREFILL_TOKENS", 3)
    model, decoder = load(model_folder())
    check_all(model_folder(), sample(model, cache_gb=gigabytes(decoder, 16)))
    assert sampling.take_counts(model)["prefill_tokens"] > sum(map(len, PROMPTS))  # some rows were computed again


@pytest.fixture
def endless(monkeypatch):
    monkeypatch.setattr(sampling, "end_tokens", lambda *_: set())


def test_no_place_idles_while_a_row_waits(model_folder, endless):
    lengths, (model, _) = [1, 2, 3, 5, 6, 9, 16, 50], load(model_folder())
    prompts = [[3 + group] * 5 for group in range(8)]
    sample(model, prompts, room=[lengths] * 8, group_size=8, max_new_tokens=50, batch_size=16, stop=[])
    free_at = [0] * 16  # a row's first token comes with its prefill, and each other takes a pass
    for length in lengths * 8:
        heapq.heappush(free_at, heapq.heappop(free_at) + length - 1)
    used = 8 * (sum(lengths) - 8) / (16 * max(free_at))
    assert sampling.take_counts(model) == {"decode_passes": max(free_at), "prefill_tokens": 40, "slot_use": used}


def test_the_cache_holds_a_prompt_once_and_grows_with_what_is_held(model_folder, endless):
    def pages_after(room, **options):
        model, decoder = load(model_folder())
        sample(model, [[3] * 200], room=[room], group_size=8, max_new_tokens=300, stop=[], **options)
        return len(decoder.pool.users)

    assert 50 + 8 <= pages_after([5] * 8) < 80
    assert 50 + 75 <= pages_after([5] * 7 + [300]) < 175
    assert pages_after([300] * 8, window=CompactionConfig(window_size=8, stride=4)) < 110


def test_a_row_that_is_larger_than_the_cache_runs_alone_with_one_warning(model_folder, capsys):
    check_all(model_folder(), sample(load(model_folder())[0], cache_gb=1e-9))
    assert capsys.readouterr().out.count("needs more than infer.cache_gb") == 1


class HostReads(TorchFunctionMode):
    """Counts what would make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        names = ("tolist", "item", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__")
        self.count += getattr(func, "__name__", "") in names
        return func(*args, **kwargs or {})


def test_the_host_reads_once_a_pass_and_with_a_lag_only_after_launching_the_next(model_folder, endless, monkeypatch):
    model, _ = load(model_folder(), lag=1)
    counts, events, fetch = [], [], decoding.fetch
    for tokens in (10, 30):
        with HostReads() as reads:
            sample(model, max_new_tokens=tokens, stop=[])
        counts.append(reads.count)
    assert counts[1] - counts[0] == 20

    def watched(result):
        events.append("launch")
        return lambda: events.append("read") or fetch(result)()

    monkeypatch.setattr(decoding, "fetch", watched)
    sample(model, max_new_tokens=4, stop=[])
    assert events == ["launch", *["launch", "read"] * 3, "read"]


def some_plan(device):
    numbers = torch.tensor([[0, 1], [0, 0], [8, 12], [0, 0], [0, 0]], device=device)
    return passes.Plan(*numbers, torch.tensor([[2, 0], [3, 0]], device=device), torch.tensor([0.2, 0.7], device=device))


def step(model, pool, plan, last, is_end):
    logits = passes.decode(model, pool, plan, last, readers.gathered)
    return passes.choose(logits, plan.noise, 0.7, is_end, last, plan.places)


@pytest.mark.parametrize("architecture", [name for name in tiny.SHARED if name != "qwen3_moe"])
@torch.inference_mode()
def test_a_pass_runs_on_tensors_that_have_no_values(model_folder, architecture):
    model = models.load_model(model_folder(architecture), torch.float32, tiny.CPU).to("meta")
    pool, last = pages.make_pool(model, 4), torch.zeros(2, dtype=torch.long, device="meta")
    assert step(model, pool, some_plan("meta"), last, torch.zeros(tiny.VOCAB, device="meta")).shape == (2, 3)


@pytest.mark.parametrize("architecture", ["gpt2", "qwen3"])
@torch.inference_mode()
def test_a_pass_is_one_graph(model_folder, architecture):
    model, decoder = load(model_folder(architecture))
    layers.for_cpu_decoding(model)
    decoder.pool.limit = 9
    pages.extend(decoder.pool, pages.Held(), 8)
    found = [
        function(model, decoder.pool, some_plan("cpu"), torch.tensor([4, 5]), decoder.is_end)
        for function in (torch.compile(step, fullgraph=True, backend="eager"), step)
    ]
    assert torch.equal(*found)


needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")


@needs_compiler
def test_one_compilation_serves_a_last_row_of_any_length_and_new_weights(model_folder, tmp_path, capsys):
    torch._dynamo.reset()
    model = models.load_for_sampling(Config(model={"name": model_folder(), "dtype": "float32"}).model)
    check_all(model_folder(), sample(model, batch_size=1, compile=True))
    textbook.nudged(model_folder()).save_pretrained(tmp_path)
    model.load_state_dict(plain(str(tmp_path)).state_dict())
    with torch.compiler.set_stance("fail_on_recompile"):
        check_all(str(tmp_path), sample(model, batch_size=2, compile=True))
        (long,) = sample(model, [[3] * 300], group_size=1, compile=True, max_new_tokens=3)
    assert long.ids and "failed" not in capsys.readouterr().out


@needs_compiler
def test_flex_attention_reads_the_pages_in_place(model_folder, monkeypatch, capsys):
    monkeypatch.setitem(pages.GROWTH, "cpu", 30)  # one size of pool, so one compilation
    model, decoder = load(folder := model_folder("mistral"), slots=16, lag=1, graphs=[readers.in_place])
    check_all(folder, sample(model, window=CompactionConfig(window_size=4, stride=2), batch_size=7, compile=True))
    assert decoder.replays.graphs and not capsys.readouterr().out


def test_a_graph_that_differs_from_the_eager_pass_is_dropped_with_one_line(model_folder, capsys):
    def blind(pool, plan):
        return lambda layer, query: torch.zeros_like(query)

    model, decoder = load(model_folder(), graphs=[blind])
    check_all(model_folder(), sample(model, batch_size=12, compile=False))
    assert decoder.replays.readers == [blind]
    check_all(model_folder(), sample(model, stop=[], room=[3] * 4, compile=True))
    (line,) = capsys.readouterr().out.splitlines()
    assert "KL from the eager pass" in line and line.endswith("so decoding is eager.")


def test_six_turns_prefill_each_token_once_and_no_episode_waits_for_a_turn_to_end(tmp_path):
    flags = [chatty.write_config(tmp_path), "--chat.preserve_all_thinking", "--chat.max_turns", 6]
    records = infer.roll_out(*chatty.load(*flags), 0, 0, metrics := {})
    turns = [[len(run) for run in "".join(".x"[m] for m in row["loss_mask"]).split(".") if run] for row in records]
    prompts = sum({row["group_id"]: row["prompt_len"] for row in records}.values())
    # A turn's last token enters the cache with what follows it.
    later = sum(r["loss_mask"].count(False) - r["prompt_len"] + len(t) - 1 for r, t in zip(records, turns, strict=True))
    assert max(map(len, turns)) == 6 and metrics["prefill_tokens"] == prompts + later
    assert metrics["decode_passes"] == max(sum(lengths) - len(lengths) for lengths in turns)


@pytest.mark.parametrize("kind", ["", "async "])
def test_with_threads_a_slow_answer_holds_up_only_its_own_episode(tmp_path, kind):
    config, pause = chatty.write_config(tmp_path), "await asyncio.sleep" if kind else "time.sleep"
    (tmp_path / "slow.py").write_text(
        "import asyncio, itertools, time\nfrom functions import user\ncalls, ended = itertools.count(), []\n"
        f"{kind}def slow(messages, answer):\n"
        "    if next(calls) == 0:\n"
        "        for _ in range(2000):\n"
        f"            {pause}(0.01)\n"
        "            if ended: break\n"
        "        assert ended\n"
        "    ended.extend([1] * (user(messages, answer) is None))\n"
        "    return user(messages, answer)\n"
    )
    found = chatty.roll_out(config, "--chat.environment", f"{tmp_path}/slow.py:slow", "--chat.concurrency", 8)
    assert [row["input_ids"] for row in found] == [row["input_ids"] for row in chatty.roll_out(config)]


def test_a_run_keeps_the_cache_size_that_it_first_found(tmp_path, capsys):
    config = Config(model={"name": "x"}, output_dir=tmp_path)
    assert [resume.cache_size(config, 0, free) for free in (10, 12, 9, 4)] == [10, 10, 10, 4]
    assert "may take 4 GB now, and not 10" in capsys.readouterr().out
    config.infer.cache_gb = 0.5
    assert (
        resume.cache_size(config, 0, 9)
        == 0.5
        == json.loads((tmp_path / "cache/sampler-0.json").read_text())["cache_gb"]
    )
