"""The scheduler, the pages and the decoding pass. The slow twin is a plain forward of each row on its own."""

import heapq
import json
import random
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import example, given, strategies as st
from pytest import approx
from torch.overrides import TorchFunctionMode

import infer
from flatgrpo.config import CompactionConfig, Config, InferConfig
from flatgrpo.engine import (
    attention as readers,
    decoding,
    kv_cache as pages,
    model_runner as passes,
    sampling,
    scheduler,
)
from flatgrpo.engine.rows import Row, Rules
from flatgrpo.model import layers, loading as models
from flatgrpo.runs import resume

import chatty
import textbook
import tiny

PROMPTS = [[5, 2, 6], [1, *range(3, 30)], [*range(10, 26)], [7]]
TOKENIZER, plain = tiny.make_tokenizer(), cache(textbook.load)
RULES = Rules(0.7, frozenset(), bool, 2, sampling.NO_COMPACTION)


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


@torch.no_grad()
def check(folder, context, noise, completion):
    """Each token is the one that its random number picks from the plain forward's distribution."""
    whole = textbook.distributions(plain(folder), context + completion.ids, 1.0, completion.evictions)
    whole, picked = whole[len(context) - 1 :], (range(len(completion.ids)), completion.ids)
    found, upper = whole[picked], whole.exp().cumsum(-1)[picked].numpy()
    assert completion.logprobs == approx(found.tolist(), abs=1e-4)
    drawn = 1 - noise[: len(found)]
    assert (upper - found.exp().numpy() - 1e-4 < drawn).all() and (drawn < upper + 1e-4).all()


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


def converse(model, prompts, later, window, seed=0, images=(), resting=lambda: None, **settings):
    """Each episode has the `later` turns: (tokens of the answer, most tokens to draw, last tokens that are rewritten).

    Answers come late and out of order. Returns the rows of all turns.
    """
    settings, rng, out = InferConfig(**{"group_size": 2, "max_new_tokens": 9} | settings), random.Random(seed), []
    turn = dict.fromkeys(sampling.make_rows(prompts, prompts, settings, None, images), 0)

    def following(row):
        if turn[row] == len(later):
            return None
        (answer, most, rewritten), whole = later[turn[row]], row.context + row.completion.ids
        context = whole[: max(1, len(whole) - rewritten)] + rng.choices(range(3, 30), k=answer)
        prompt_len = len(context) if rewritten else row.prompt_len or len(row.context)
        new = Row(context, np.float32([rng.random() for _ in range(most)]), images=row.images, prompt_len=prompt_len)
        turn[new] = turn[row] + 1
        return new

    def answers(finished, wait):
        out.extend(finished)
        rng.shuffle(out)
        resting()
        return [(row := out.pop(), following(row)) for _ in range(rng.randint(wait, len(out)))]

    sampling.generate(model, TOKENIZER, list(turn), settings, window, answers)
    assert len(turn) == len(prompts) * settings.group_size * (1 + len(later))
    return list(turn)


def evictions_by_hand(row, window):
    """Put the row's tokens into a list, one at a time."""
    cached, evictions = [], []
    for position in range(row.prompt_len or len(row.context), len(row.context) + len(row.completion.ids) - 1):
        if len(cached) == window.window_size:
            evictions.append({"at": position, "start": cached[0], "count": window.stride})
            del cached[: window.stride]
        cached.append(position)
    return evictions


@given(
    architecture=st.sampled_from(["llama", "gemma2"]),
    later=st.lists(
        st.tuples(st.integers(0, 30), st.integers(1, 8), st.sampled_from([0, 0, 0, 2, 15])), min_size=1, max_size=3
    ),
    window=st.integers(1, 12).flatmap(lambda size: st.tuples(st.just(size), st.integers(1, size))),
    count=st.sampled_from([1, 10, 14, 20, 999]),
    slots=st.sampled_from([1, 4, 16]),
    lag=st.integers(0, 2),
    past_window=st.sampled_from([3, 8, 512]),
    seed=st.integers(0, 1000),
)
@example("gemma2", [(30, 1, 0), (0, 1, 0), (3, 8, 0)], (5, 5), 999, 4, 1, 5, 0)  # no page is ever lost
@example("llama", [(0, 6, 0), (1, 6, 0), (2, 8, 0)], (3, 1), 999, 1, 2, 5, 0)  # a pass ahead frees what a turn needs
@example("llama", [(20, 4, 0), (9, 8, 2), (20, 4, 15)], (4, 3), 999, 4, 0, 512, 0)  # rewritten after evictions
def test_compacted_episodes_equal_the_masked_forward_whatever_the_cache(
    model_folder, monkeypatch, architecture, later, window, count, slots, lag, past_window, seed
):
    monkeypatch.setattr(scheduler, "PAST_WINDOW", past_window)
    monkeypatch.setattr(passes, "PREFILL_TOKENS", 11)
    monkeypatch.setattr(decoding, "WORTH_SHARING", 0 if seed % 2 else np.inf)
    window = CompactionConfig(window_size=window[0], stride=window[1])
    model, decoder = load(folder := model_folder(architecture), slots, lag, [readers.gathered])
    settings = dict(group_size=3, batch_size=2 + seed % 3, cache_gb=gigabytes(decoder, count), compile=lag == 1)
    rows = converse(model, [prompt := [*range(10, 11 + seed % 9)]], later, window, seed, stop=[*"abcde"], **settings)
    for row in rows:
        assert row.completion.evictions == evictions_by_hand(row, window)
        check(folder, row.context, row.noise, row.completion)
    assert not any(decoder.pool.users[pages.RESERVED :])
    one_row = max(row.prompt_len or len(prompt) for row in rows) + window.window_size + past_window
    assert len(decoder.pool.users) - pages.RESERVED <= max(count, one_row // slots + 4)


@pytest.mark.parametrize(("episodes", "lag"), [(1, 0), (1, 1), (2, 1)])
def test_an_episode_holds_only_its_prompt_and_window_at_rest_and_when_rebuilt(
    model_folder, endless, monkeypatch, episodes, lag
):
    monkeypatch.setattr(scheduler, "PAST_WINDOW", 12)
    (model, decoder), window, at_rest = load(model_folder(), lag=lag), CompactionConfig(window_size=8, stride=4), []

    def count_pages():
        at_rest.append(sum(map(bool, decoder.pool.users[pages.RESERVED :])))

    # Pages have 4 tokens, and a window may lie across one more. The pool grows past its limit if a row needs it to.
    resting, most = (12 + 8) // 4 + 1, (12 + 8 + 12) // 4 + 1
    later, limit = [(150, 1, 0), (100, 9, 0), (150, 1, 0)], gigabytes(decoder, most)
    rows = converse(model, [[3] * 12], later, window, resting=count_pages, group_size=episodes, cache_gb=limit)
    check(model_folder(), rows[-1].context, rows[-1].noise, rows[-1].completion)
    assert max(at_rest) <= episodes * resting and len(decoder.pool.users) - pages.RESERVED <= most
    each_token_once = 12 + episodes * (400 + 3)  # a turn's last token enters the cache with the answer
    prefilled = sampling.take_counts(model)["prefill_tokens"]
    assert prefilled == each_token_once if episodes == 1 else prefilled > each_token_once + 150


@pytest.mark.parametrize("lag", [0, 1])
def test_rows_that_are_put_back_after_evictions_go_on_as_if_they_were_not(model_folder, endless, monkeypatch, lag):
    (model, decoder), put_back, turns = load(model_folder(), slots=1, lag=lag), scheduler._put_back, set()

    def watched(state, flight):
        turns.update(["later" if flight.row.prompt_len else "first"] if flight.evicted else [])
        put_back(state, flight)

    monkeypatch.setattr(scheduler, "_put_back", watched)
    monkeypatch.setattr(scheduler, "PAST_WINDOW", 2)
    settings = dict(group_size=5, max_new_tokens=20, cache_gb=gigabytes(decoder, 33))
    for row in converse(model, [[5, 2, 6]], [(3, 14, 0)], CompactionConfig(window_size=8, stride=8), **settings):
        check(model_folder(), row.context, row.noise, row.completion)
    assert turns == {"first", "later"} and len(decoder.pool.users) - pages.RESERVED <= 33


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
    return passes.choose(logits, plan.noise, RULES, is_end, last, plan.places)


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
