"""What a GPU does differently: CUDA graphs, FlexAttention, large pages, bfloat16 and a pass ahead.

The CPU's variants run all but the capture and FlexAttention. The truth is HF's forward in float32 on the CPU.
"""

import copy
import os
from functools import cache

import pytest
import torch
from pytest import approx
from transformers import AutoConfig, AutoModelForCausalLM

from flatgrpo.config import CompactionConfig
from flatgrpo.engine import attention
from flatgrpo.memory import PAGE_TOKENS
from flatgrpo.model import loading, vision

import decode
import pictured
import textbook
import tiny

WIDE = dict(head_dim=64, hidden_size=128, initializer_range=0.08, max_position_embeddings=4096)  # for fused kernels
TOLERANCE = {"cpu": 1e-4, "cuda": 1e-2}


@pytest.fixture(autouse=True)
def short_simulated_pages(monkeypatch):
    """Rows are measured in pages, and the simulated GPU is slow."""
    if os.getenv("FAKE_CUDA"):
        monkeypatch.setitem(PAGE_TOKENS, "cuda", 32)


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory):
    @cache
    def folder(architecture="qwen3", **changes):
        kind, settings = copy.deepcopy((tiny.ARCHITECTURES | tiny.FAMILIES)[architecture])
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **tiny.COMMON | settings | WIDE | changes))
        model.bfloat16().save_pretrained(path := tmp_path_factory.mktemp(architecture))
        return str(path)

    return folder


def load(folder, device, dtype=torch.float32, backend="best", **options):
    """With graphs of that backend alone, so that no other can stand in for it."""
    engine = decode.engine(
        loading.load_model(folder, dtype, device), None, like_gpu=True, **{"batch_size": 7} | options
    )
    best = engine.runner.graph_backends[:1]
    engine.runner.graph_backends = {"best": best, "gathered": [attention.gathered], "eager": []}[backend]
    engine.end_tokens = set()
    return engine


def tokens(pages, device):
    return [3 + index * 7 % 29 for index in range(int(pages * PAGE_TOKENS[device.type]))]


def ragged(device):
    """Rows that cross pages, more of them than batch slots."""
    room = [len(tokens(pages, device)) for pages in (1.2, 1.3, 0.1, 0.6)]
    prompts = [tokens(1.6, device), tokens(1, device)[::-1], [5]]
    return decode.requests(prompts, [[0], [1], [2]], room=[room] * 3, group_size=4, max_new_tokens=max(room))


def has_graphs(engine):
    return bool(engine.cache.graphs) and engine.runner.forward not in engine.cache.graphs.values()


@pytest.mark.parametrize(
    "backend", ["best", pytest.param("gathered", marks=pytest.mark.cuda), pytest.param("eager", marks=pytest.mark.cuda)]
)
@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "gpt_oss", "qwen3_5"])
@torch.no_grad()
def test_bfloat16_is_as_close_to_float32_as_the_plain_forward_is(wide_folder, device, architecture, backend):
    # All experts run. Otherwise rounding picks one of two that nearly tie, and that one token outweighs all others.
    folder = wide_folder(architecture, **({"num_experts_per_tok": 4} if architecture == "gpt_oss" else {}))
    engine = load(folder, device, torch.bfloat16, backend)
    rounded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="eager").to(device)
    ours, theirs = [], []
    for request in decode.run(engine, ragged(device)):
        ids, new = request.prompt_ids + request.ids, slice(-len(request.ids), None)
        truth = textbook.logprobs(decode.plain(folder), ids)[new]
        logits = rounded(torch.tensor([ids], device=device), use_cache=False).logits[0].float().cpu()
        ours.append(truth - torch.tensor(request.logprobs))
        theirs.append(truth - logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]][new])
    our_kl, their_kl = ((gaps.exp() - gaps - 1).mean() for gaps in (torch.cat(x).double() for x in (ours, theirs)))
    assert our_kl < 3 * their_kl and has_graphs(engine) == (backend != "eager")


def test_graphs_go_on_in_a_cache_that_makes_rows_give_up_their_pages(wide_folder, device):
    engine = load(wide_folder(), device, pages=5)
    decode.check(wide_folder(), requests := decode.run(engine, ragged(device)), TOLERANCE[device.type])
    assert len(engine.cache.positions) <= 5 + decode.RESERVED_PAGES and has_graphs(engine)
    assert engine.take_metrics()["prefill_tokens"] > sum(len(request.prompt_ids) for request in requests[::4])


def test_graphs_evict_over_turns_with_answers_longer_than_the_window(wide_folder, device):
    page = PAGE_TOKENS[device.type]
    window = CompactionConfig(window_size=page * 5 // 4, stride=page // 2)
    engine = load(wide_folder(), device, pages=12, window=window, batch_size=3)
    requests = decode.converse(engine, ragged(device)[::4], [(page * 5, page // 2, 0)] * 2)
    decode.check(wide_folder(), requests, TOLERANCE[device.type])
    assert requests[-1].evictions and has_graphs(engine)


def test_new_weights_keep_the_graphs_and_released_memory_comes_back(wide_folder, device, tmp_path):
    textbook.nudged(wide_folder()).save_pretrained(tmp_path)
    engine = load(wide_folder(), device)
    decode.run(engine, ragged(device))
    graphs = dict(engine.cache.graphs)
    engine.load_weights(tmp_path)
    decode.check(str(tmp_path), decode.run(engine, ragged(device)), TOLERANCE[device.type])
    assert graphs and engine.cache.graphs == graphs
    engine.release_memory()
    decode.check(str(tmp_path), decode.run(engine, ragged(device)), TOLERANCE[device.type])
    assert has_graphs(engine)


@torch.no_grad()
def test_graphs_go_on_from_an_image_whose_positions_have_three_axes(device, tmp_path):
    folder, images = str(pictured.save("qwen3_vl", tmp_path)), (pictured.picture(0),)
    engine, prompt = load(folder, device, backend="gathered"), pictured.prompt(folder, images)
    pixels = vision.load_processor(folder, {}).inputs(prompt, images)
    for request in decode.sample(engine, [prompt], images=[images], group_size=3, max_new_tokens=12):
        expected = textbook.logprobs(decode.plain(folder), prompt + request.ids, pixels=pixels)[len(prompt) :]
        assert request.logprobs == approx(expected.tolist(), abs=TOLERANCE[device.type])
    assert has_graphs(engine)
