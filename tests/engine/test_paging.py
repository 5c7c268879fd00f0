"""The paged engine: scheduler, caches and decoding pass. The slow twin is a plain forward of each row on its own."""

import shutil
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import example, given, strategies as st
from pytest import approx
from torch.overrides import TorchFunctionMode

from flatgrpo.config import CompactionConfig, Config
from flatgrpo.engine import Request, attention, kv_cache, model_runner, scheduler
from flatgrpo.model import loading, vision

import chatty
import decode
import pictured
import textbook
import tiny
from decode import RESERVED_PAGES

PROMPTS = [[5, 2, 6], [1, *range(3, 30)], [*range(10, 26)], [7]]
SETTINGS = {"group_size": 3, "max_new_tokens": 20, "stop": ["e"]}
FAMILIES = [*tiny.FAMILIES, *(f"{family}+images" for family in pictured.FAMILIES)]
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")


@cache
def model_of(folder):
    return loading.load_model(folder, torch.float32, tiny.CPU)


def load(folder, endless=False, runs_ahead=False, **options):
    engine = decode.engine(model_of(folder), **options)
    engine.on_gpu |= runs_ahead
    resize = engine.cache.resize
    engine.cache.resize = lambda pages: pages and resize(pages)  # it never shrinks, so that it can be measured
    if endless:
        engine.end_tokens = set()
    return engine


def sample(engine, prompts=PROMPTS, **settings):
    return decode.sample(engine, prompts, **SETTINGS | settings)


def pages_allocated(engine):
    return max(0, len(engine.cache.positions) - RESERVED_PAGES)


def pages_in_use(engine):
    return pages_allocated(engine) - len(engine.cache.free)


def chunks_of(monkeypatch, tokens):
    monkeypatch.setattr(model_runner, "PREFILL_TOKENS", tokens)
    monkeypatch.setattr(scheduler, "CHUNK_TOKENS", tokens)


@pytest.mark.parametrize("way", ["shared_prompts", "buckets"])
@pytest.mark.parametrize("architecture", tiny.SHARED)
def test_each_way_to_read_the_pages_equals_the_plain_forward(model_folder, monkeypatch, architecture, way):
    """test_sampling.py has the usual way."""
    monkeypatch.setattr(model_runner, "WORTH_SHARING", 0)
    engine = load(model_folder(architecture), like_gpu=way == "buckets", batch_size=10)
    decode.check(model_folder(architecture), sample(engine))
    if way == "buckets":
        assert set() < set(engine.cache.graphs) <= {(rows, pages) for rows in (4, 8, 16) for pages in (8, 16)}


@given(
    architecture=st.sampled_from(["gpt2", "mistral"]),
    batch_size=st.integers(1, 13),
    pages=st.integers(1, 40),
    page_size=st.sampled_from([1, 4, 16]),
    runs_ahead=st.booleans(),
    window=st.sampled_from([(0, 0), (0, 0), (4, 2), (9, 9)]),
)
def test_tokens_depend_on_neither_batch_nor_pages(
    model_folder, architecture, batch_size, pages, page_size, runs_ahead, window
):
    folder, window = model_folder(architecture), CompactionConfig(window_size=window[0], stride=window[1])
    engine = load(folder, runs_ahead=runs_ahead, page_size=page_size, pages=pages, window=window, batch_size=batch_size)
    decode.check(folder, found := sample(engine))
    assert [x.ids for x in found] == [x.ids for x in sample(load(folder, window=window))]
    one_row = -(-28 // page_size) + -(-20 // page_size)
    assert pages_in_use(engine) == 0 and pages_allocated(engine) <= max(pages, one_row)


TURNS = st.lists(
    st.tuples(st.integers(0, 30), st.integers(1, 8), st.sampled_from([0, 0, 0, 2, 15])), min_size=1, max_size=3
)


@given(
    architecture=st.sampled_from(["gemma2", "gemma2", "lfm2"]),
    later=TURNS,
    batch_size=st.integers(1, 8),
    pages=st.sampled_from([3, 20, 30, 999]),
    runs_ahead=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_later_turns_that_extend_or_rewrite_and_come_late_equal_the_plain_forward(
    model_folder, architecture, later, batch_size, pages, runs_ahead, seed
):
    engine = load(folder := model_folder(architecture), runs_ahead=runs_ahead, pages=pages, batch_size=batch_size)
    prompts = [*PROMPTS[:2], PROMPTS[1][:13], [*PROMPTS[0], 9]]  # which begin alike
    decode.check(folder, decode.converse(engine, decode.requests(prompts, group_size=2, max_new_tokens=6), later, seed))
    assert pages_in_use(engine) == 0


def test_a_long_prefill_runs_in_chunks(model_folder, monkeypatch):
    chunks_of(monkeypatch, 3)
    engine = load(model_folder(), pages=16)
    decode.check(model_folder(), sample(engine))
    assert engine.take_metrics()["prefill_tokens"] > sum(map(len, PROMPTS))  # some rows were computed again


def test_requests_come_at_any_time_each_with_its_own_settings(model_folder):
    engine, settings = load(model_folder(), endless=True, like_gpu=True), [{}, {"temperature": 0.3}, {"top_k": 2}]
    requests = [decode.requests(PROMPTS[1:2], group_size=1, max_new_tokens=9, **own)[0] for own in settings]
    for request in requests:
        engine.submit(request)
        engine.step(), engine.step()
    decode.run(engine, [])
    assert engine.take_metrics()["prefill_tokens"] == len(PROMPTS[1])
    assert [set(request.support_sizes) for request in requests] == [set(), set(), {2}]
    for request, own in zip(requests, settings, strict=True):
        (alone,) = decode.sample(engine, PROMPTS[1:2], group_size=1, max_new_tokens=9, **own)
        assert request.ids == alone.ids and request.logprobs == approx(alone.logprobs, abs=1e-4)


def test_a_prefix_is_found_by_its_tokens_whoever_left_it(model_folder):
    engine, system = load(model_folder(), endless=True), [*range(3, 23)]  # five pages
    first = decode.requests([[*system, 5, 6], [*system, 7], [8, *system]], group_size=1, max_new_tokens=5)
    first[0].session = "kept"
    decode.run(engine, first)
    assert engine.take_metrics()["prefill_tokens"] == 22 + 1 + 21
    later = sample(engine, [first[0].prompt_ids + first[0].ids + [9]])
    assert engine.take_metrics()["prefill_tokens"] == 2
    decode.check(model_folder(), first + later)


def test_no_prefix_outlives_its_weights_though_a_running_request_does(model_folder, tmp_path):
    textbook.nudged(model_folder()).save_pretrained(tmp_path)
    engine = decode.engine(loading.load_model(model_folder(), torch.float32, tiny.CPU))
    engine.end_tokens = set()
    resting, running = decode.requests(PROMPTS[1:2], room=[[2, 9]], group_size=2)
    resting.session, running.session = "resting", "running"
    engine.submit(resting), engine.submit(running)
    while not resting.finish_reason:
        engine.step()
    engine.load_weights(tmp_path)
    later = sample(engine, PROMPTS[1:2], room=[12])
    assert len(running.ids) == 9
    later += decode.run(
        engine, [Request([*x.prompt_ids, *x.ids, 5], x.params, x.uniforms, (), x.session) for x in (running, resting)]
    )
    decode.check(str(tmp_path), later)
    engine.load_weights(None)
    decode.check(model_folder(), sample(engine, [later[-1].prompt_ids]))


def evictions_by_hand(request, window):
    """Put the row's tokens into a list, one at a time."""
    cached, evictions = [], []
    for position in range(request.protected, len(request.prompt_ids) + len(request.ids) - 1):
        if len(cached) == window.window_size:
            evictions.append({"at": position, "start": cached[0], "count": window.stride})
            del cached[: window.stride]
        cached.append(position)
    return evictions


@given(
    architecture=st.sampled_from(["llama", "gemma2"]),
    later=TURNS,
    window=st.integers(1, 12).flatmap(lambda size: st.tuples(st.just(size), st.integers(1, size))),
    pages=st.sampled_from([1, 10, 14, 20, 999]),
    page_size=st.sampled_from([1, 4, 16]),
    like_gpu=st.booleans(),
    past_window=st.sampled_from([3, 8, 11, 512]),
    seed=st.integers(0, 1000),
)
@example("gemma2", [(30, 1, 0), (0, 1, 0), (3, 8, 0)], (5, 5), 999, 4, True, 5, 0)  # no page is ever lost
@example("llama", [(0, 6, 0), (1, 6, 0), (2, 8, 0)], (3, 1), 999, 1, True, 5, 0)  # a pass ahead frees what a turn needs
@example("llama", [(20, 4, 0), (9, 8, 2), (20, 4, 15)], (4, 3), 999, 4, False, 512, 0)  # rewritten after evictions
def test_compacted_episodes_equal_the_masked_forward_whatever_the_cache(
    model_folder, monkeypatch, architecture, later, window, pages, page_size, like_gpu, past_window, seed
):
    monkeypatch.setattr(model_runner, "WORTH_SHARING", 0 if seed % 2 else np.inf)
    chunks_of(monkeypatch, past_window)
    folder, window = model_folder(architecture), CompactionConfig(window_size=window[0], stride=window[1])
    engine = load(folder, page_size=page_size, pages=pages, like_gpu=like_gpu, window=window, batch_size=2 + seed % 3)
    first = decode.requests([[*range(10, 11 + seed % 9)]], group_size=3, max_new_tokens=9, stop=[*"abcde"])
    decode.check(folder, requests := decode.converse(engine, first, later, seed))
    assert all(request.evictions == evictions_by_hand(request, window) for request in requests)
    one_row = max(request.protected for request in requests) + window.window_size + past_window
    assert pages_in_use(engine) == 0 and pages_allocated(engine) <= max(pages, one_row // page_size + 4)


@pytest.mark.parametrize(("episodes", "runs_ahead"), [(1, False), (1, True), (2, True)])
def test_an_episode_holds_only_its_prompt_and_window_at_rest_and_when_rebuilt(
    model_folder, monkeypatch, episodes, runs_ahead
):
    monkeypatch.setattr(scheduler, "CHUNK_TOKENS", 12)
    # Pages have 4 tokens, and a window may lie across one more. The cache grows past its limit if a row needs it to.
    resting, most, in_use = (12 + 8) // 4 + 1, (12 + 8 + 12) // 4 + 1, []
    window = CompactionConfig(window_size=8, stride=4)
    engine = load(model_folder(), endless=True, runs_ahead=runs_ahead, pages=most, window=window)
    first, later = decode.requests([[3] * 12], group_size=episodes, max_new_tokens=9), [(150, 1, 0), (100, 9, 0)]
    requests = decode.converse(engine, first, [*later, (150, 1, 0)], 0, lambda: in_use.append(pages_in_use(engine)))
    decode.check(model_folder(), requests[-1:])
    assert max(in_use) <= episodes * resting and pages_allocated(engine) <= most
    each_token_once = 12 + episodes * (400 + 3)  # a turn's last token enters the cache with the answer
    prefilled = engine.take_metrics()["prefill_tokens"]
    assert prefilled == each_token_once if episodes == 1 else prefilled > each_token_once + 150


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_requests_that_are_preempted_after_evictions_go_on_as_if_they_were_not(model_folder, monkeypatch, runs_ahead):
    monkeypatch.setattr(scheduler, "CHUNK_TOKENS", 2)
    window, preempted = CompactionConfig(window_size=8, stride=8), set()
    engine = load(model_folder(), endless=True, runs_ahead=runs_ahead, page_size=1, pages=43, window=window)

    def watch():
        preempted.update(x.window_start for x in engine.waiting if x.ids and evictions_by_hand(x, window))

    first = decode.requests([[5, 2, 6]], group_size=8, max_new_tokens=20)
    decode.check(model_folder(), decode.converse(engine, first, [(3, 14, 0)], 0, watch))
    assert preempted == {None, 3} and pages_allocated(engine) <= 43  # in first turns and in later ones


def test_waiting_requests_are_admitted_once_an_eighth_of_the_batch_is_free(model_folder):
    lengths, engine = [1, 2, 3, 5, 6, 9, 16, 50], load(model_folder(), endless=True, batch_size=16)
    sample(
        engine, [[3 + group] * 5 for group in range(8)], room=[lengths] * 8, group_size=8, max_new_tokens=50, stop=[]
    )
    waiting, left, passes = [length - 1 for length in lengths * 8], [], 0  # the first token comes with the prefill
    while waiting or left:
        if waiting and len(left) <= 14:
            left, waiting = left + waiting[: 16 - len(left)], waiting[16 - len(left) :]
        else:
            left, passes = [tokens - 1 for tokens in left], passes + 1
        left = [tokens for tokens in left if tokens]
    used = 8 * (sum(lengths) - 8) / (16 * passes)
    assert engine.take_metrics() == {"decode_passes": passes, "prefill_tokens": 40, "slot_use": used}


def test_the_cache_holds_a_prompt_once_and_grows_with_what_is_held(model_folder):
    def pages_after(room, **options):
        engine = load(model_folder(), endless=True, **options)
        sample(engine, [[3] * 200], room=[room], group_size=8, max_new_tokens=300, stop=[])
        return pages_allocated(engine) + RESERVED_PAGES

    assert 50 + 8 <= pages_after([5] * 8) < 80
    assert 50 + 75 <= pages_after([5] * 7 + [300]) < 175
    assert pages_after([300] * 8, window=CompactionConfig(window_size=8, stride=4)) < 110


def test_on_a_cpu_the_memory_goes_back_once_the_last_session_has_ended(model_folder):
    engine, (request,) = decode.engine(model_of(model_folder())), decode.requests(PROMPTS[:1], group_size=1)
    request.session = "open"
    decode.run(engine, [request])
    assert pages_allocated(engine) > 0
    engine.end_session("open")
    assert pages_allocated(engine) == 0
    assert sample(engine) and pages_allocated(engine) == 0


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_released_memory_leaves_no_cache_or_graph_and_comes_back_at_once(model_folder, architecture):
    engine, found = decode.engine(model_of(model_folder(architecture)), like_gpu=True), []
    for _ in range(2):
        found.append([(x.ids, x.logprobs) for x in sample(engine, [[3] * 20, [5, 6]])])
        size = pages_allocated(engine)
        assert size and engine.cache.graphs
        engine.release_memory()
        tensors = engine.cache.page_tensors + engine.cache.state_tensors
        assert not any(x.untyped_storage().nbytes() for x in tensors) and not engine.cache.graphs
    assert found[0] == found[1]
    sample(engine, [[5]], group_size=1, max_new_tokens=1)
    assert pages_allocated(engine) == size  # so that graphs are captured for one size only


def test_a_row_that_is_larger_than_the_cache_runs_alone_with_one_warning(model_folder, capsys):
    decode.check(model_folder(), sample(load(model_folder(), cache_gb=1e-9)))
    assert capsys.readouterr().out.count("needs more than infer.cache_gb") == 1


@pytest.fixture(scope="module")
def folder_of(model_folder, tmp_path_factory):
    @cache
    def folder(family):
        if family.endswith("+images"):
            return str(pictured.save(family.removesuffix("+images"), tmp_path_factory.mktemp("seeing")))
        return model_folder(family)

    return folder


def two_turns(engine, family, folder, max_new_tokens=7):
    """Second turns extend or rewrite the first. Two prompts differ in nothing but the image. Checks them all."""
    prompts, images = [[*range(3, 14)], [*range(29, 8, -1)], [7], [5, 9, 20] * 5], ()
    if family.endswith("+images"):
        one, other, tall = pictured.picture(1), pictured.picture(2), pictured.picture(3, (16, 24))
        images = [(one,), (other,), (tall, one), ()]
        prompts = [pictured.prompt(folder, own, "so?") for own in images]
    first = decode.requests(prompts, [[0], [1], [2], [3]], images, group_size=2, max_new_tokens=max_new_tokens)
    for session, request in enumerate(first):
        request.session = session
    later = []
    for x in decode.run(engine, first):
        said = x.ids[:-2] if x.session % 2 else x.ids
        answer = [pictured.PLACEHOLDER, 5] if x.images else [5]
        later.append(Request(x.prompt_ids + said + answer, x.params, x.uniforms[:3], x.images, x.session))
    for request in first + decode.run(engine, later):
        engine.end_session(request.session)
        ids = request.prompt_ids + request.ids
        pixels = vision.load_processor(folder, {}).inputs(ids, request.images) if request.images else None
        with torch.no_grad():
            expected = textbook.logprobs(decode.plain(folder), ids, pixels=pixels)
        assert request.logprobs == approx(expected[len(request.prompt_ids) :].tolist(), abs=2e-4)
    assert pages_in_use(engine) == 0 and not engine.prefixes.by_owner
    return [request.ids for request in first + later]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_equals_the_plain_forward(folder_of, family):
    model = loading.load_for_sampling(Config(model={"name": folder_of(family), "dtype": "float32"}).model)
    for like_gpu in (False, True):
        two_turns(decode.engine(model, like_gpu=like_gpu, batch_size=5), family, folder_of(family))


@pytest.mark.parametrize("family", ["qwen3_5", "mamba2", "phi3", "qwen3_5+images"])
def test_a_full_cache_and_short_prefills_change_no_token(folder_of, family, monkeypatch):
    roomy = load(folder := folder_of(family), batch_size=5)
    expected = two_turns(roomy, family, folder, 14)
    chunks_of(monkeypatch, 3)
    full = load(folder, batch_size=5, cache_gb=(8 * roomy.cache.state_bytes + 12 * roomy.cache.page_bytes) / 1e9)
    assert two_turns(full, family, folder, 14) == expected
    assert full.take_metrics()["decode_passes"] > roomy.take_metrics()["decode_passes"]


def test_states_stay_within_the_cache_when_all_rows_end_at_once(model_folder):
    state_bytes, held = load(model_folder("qwen3_5")).cache.state_bytes, []
    engine = load(model_folder("qwen3_5"), endless=True, cache_gb=16 * state_bytes / 1e9)

    def measure():
        states = engine.cache.batch_size + len(engine.prefixes.by_owner)
        held.append(states * state_bytes + len(engine.cache.positions) * engine.cache.page_bytes)

    requests = decode.requests([[3]], group_size=32, max_new_tokens=9)
    for session, request in enumerate(requests):
        request.session = session
        engine.submit(request)
    while engine.busy:
        engine.step()
        measure()
    assert 8 * state_bytes < max(held) <= 16 * state_bytes


class HostReads(TorchFunctionMode):
    """Counts what would make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        names = ("tolist", "item", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__")
        self.count += getattr(func, "__name__", "") in names
        return func(*args, **kwargs or {})


def test_the_host_reads_once_a_pass_and_on_a_gpu_only_after_launching_the_next(model_folder):
    engine, counts = load(model_folder(), endless=True, runs_ahead=True), []
    for tokens in (10, 30):
        with HostReads() as reads:
            sample(engine, max_new_tokens=tokens, stop=[])
        counts.append(reads.count)
    assert counts[1] - counts[0] == 20

    (request,), progress = decode.requests([[5]], group_size=1, max_new_tokens=4), []
    engine.submit(request), engine.take_metrics()
    while engine.busy:
        engine.step()
        progress.append((engine.take_metrics()["decode_passes"], len(request.ids)))
    assert progress == [(0, 0), (1, 1), (1, 2), (1, 3), (0, 4)]


def one_pass(model):
    """The function of a decoding pass, and its arguments."""
    pages = kv_cache.KVCache(model, CompactionConfig(), 1, batch_size=2)
    pages.resize(4)
    numbers = torch.tensor([[0, 1], [0, 0], [0, 0], [32, 48]], device=model.device)
    batch = attention.DecodeBatch(*numbers, torch.tensor([[2, 0], [3, 0]], device=model.device))
    return model_runner.ModelRunner(model, pages, False).forward, (batch, attention.gathered)


@pytest.mark.parametrize("architecture", [name for name in tiny.SHARED if name != "qwen3_moe"])
@torch.inference_mode()
def test_a_pass_runs_on_tensors_that_have_no_values(model_folder, monkeypatch, architecture):
    monkeypatch.setitem(kv_cache.PAGE_TOKENS, "meta", 16)
    forward, arguments = one_pass(loading.load_model(model_folder(architecture), torch.float32, tiny.CPU).to("meta"))
    assert forward(*arguments).shape == (2, tiny.VOCAB)


@pytest.mark.parametrize("architecture", ["gpt2", "qwen3", "gemma2", "lfm2"])
def test_all_layers_of_a_kind_share_their_compiled_code(model_folder, monkeypatch, capsys, architecture):
    """Without the C++ compiler, which the next test has."""
    graphs, real = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, fullgraph=True, backend=backend))
    model = loading.load_for_sampling(Config(model={"name": model_folder(architecture), "dtype": "float32"}).model)
    decode.check(
        model_folder(architecture), sample(decode.engine(model, batch_size=5, compile=True), room=[3, 4, 5, 9])
    )
    kinds = 2 if architecture == "gemma2" else 1  # with and without a window
    assert 0 < len(graphs) <= 2 * kinds and "failed" not in capsys.readouterr().out  # for one row, and for several


@needs_compiler
def test_one_compilation_serves_any_rows_of_any_length_and_new_weights(model_folder, tmp_path, capsys):
    torch._dynamo.reset()
    model = loading.load_for_sampling(Config(model={"name": model_folder(), "dtype": "float32"}).model)
    engine = decode.engine(model, page_size=None, batch_size=5, compile=True)
    decode.check(model_folder(), sample(engine, group_size=1) + sample(engine, [[3]], group_size=1))
    textbook.nudged(model_folder()).save_pretrained(tmp_path)
    engine.load_weights(tmp_path)
    with torch.compiler.set_stance("fail_on_recompile"):
        decode.check(str(tmp_path), sample(engine) + sample(engine, [[3] * 300], group_size=1, max_new_tokens=3))
    assert engine.runner.compiled and "failed" not in capsys.readouterr().out


@needs_compiler
def test_flex_attention_reads_the_pages_in_place(model_folder, monkeypatch, capsys):
    monkeypatch.setitem(kv_cache.MORE_PAGES, "cpu", 64)  # one size of cache, so one compilation
    window = CompactionConfig(window_size=4, stride=2)
    engine = load(model_folder("mistral"), page_size=16, like_gpu=True, window=window, batch_size=7)
    engine.runner.graph_backends = [attention.flex]
    decode.check(model_folder("mistral"), sample(engine))
    assert engine.cache.graphs and not capsys.readouterr().out


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])  # whose state must not move on with each try
def test_a_graph_that_differs_from_the_eager_pass_is_dropped_with_a_line(model_folder, capsys, architecture):
    def blind(cache, batch):
        return lambda layer, query: torch.zeros_like(query)

    engine = load(model_folder(architecture), like_gpu=True)
    engine.runner.graph_backends = [blind]
    decode.check(model_folder(architecture), sample(engine, stop=[], room=[3] * 4))
    assert set(engine.cache.graphs.values()) == {engine.runner.forward}
    lines = capsys.readouterr().out.splitlines()
    assert 0 < len(lines) <= len(engine.cache.graphs) and all("KL from the eager pass" in line for line in lines)


def test_six_turns_prefill_each_token_once_and_no_episode_waits_for_a_turn_to_end(tmp_path):
    flags = [chatty.write_config(tmp_path), "--chat.preserve_all_thinking", "--chat.max_turns", 6]
    flags += ["--infer.prompts_per_step", 1, "--infer.group_size", 24]  # several prompts would share their first pages
    engine, task, _ = chatty.load(*flags)
    records = chatty.sample(engine, task, timings=(metrics := {}))
    turns = [[len(run) for run in "".join(".x"[m] for m in row["loss_mask"]).split(".") if run] for row in records]
    # A turn's last token enters the cache with what follows it.
    later = sum(r["loss_mask"].count(False) - r["prompt_len"] + len(t) - 1 for r, t in zip(records, turns, strict=True))
    assert max(map(len, turns)) == 6 and metrics["prefill_tokens"] == records[0]["prompt_len"] + later
    assert metrics["decode_passes"] == max(sum(lengths) - len(lengths) for lengths in turns)
    assert pages_allocated(engine) == 0  # every session was ended


@pytest.mark.parametrize("kind", ["", "async "])
def test_with_threads_a_slow_answer_holds_up_only_its_own_episode(tmp_path, kind):
    config, pause = chatty.write_config(tmp_path), "await asyncio.sleep" if kind else "time.sleep"
    (tmp_path / "slow.py").write_text(
        f"import asyncio, itertools, time\n{chatty.FUNCTIONS}\ncalls, ended = itertools.count(), []\n"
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
