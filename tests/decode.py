"""Sample from a model in tests, and check what was sampled against the plain forward."""

import random
from functools import cache, partial

import numpy as np
import pytest
import torch
from pytest import approx

from flatgrpo.config import CompactionConfig, InferConfig
from flatgrpo.engine import Engine, Request, SamplingParams, attention, draw_uniforms, make_engine
from flatgrpo.memory import PAGE_TOKENS

import textbook
import tiny

RESERVED_PAGES = 2  # the empty page and the scratch page
default_tokenizer, plain = cache(tiny.make_tokenizer), cache(textbook.load)


def engine(model, page_size=4, pages=None, like_gpu=False, window=None, tokenizer=None, **settings):
    """On a CPU pages are small, so that short rows cross them, and `pages` limits their number.

    There, `like_gpu` runs a pass ahead, with the padded shapes of CUDA graphs: all but the capture itself.
    """
    infer = InferConfig(**({"compile": True} if like_gpu else {}) | settings)
    with pytest.MonkeyPatch.context() as patch:
        if page_size and model.device.type == "cpu":
            patch.setitem(PAGE_TOKENS, "cpu", page_size)
        made = make_engine(model, tokenizer or default_tokenizer(), infer, window or CompactionConfig())
    if pages:
        made.cache.limit = RESERVED_PAGES + pages
    if like_gpu and model.device.type == "cpu":
        runner = made.runner
        made.on_gpu = runner.on_gpu = True
        runner.graph_backends, runner.compiled = [attention.gathered], None
        runner._capture = lambda _, backend: partial(runner.forward, backend=backend)
    return made


def run(engine, requests):
    for request in requests:
        engine.submit(request)
    while engine.busy:
        engine.step()
    return requests


def requests(prompts, seeds=None, images=(), room=None, **settings):
    """`group_size` for each prompt. `room` lowers `max_new_tokens` for each prompt, or for each of its requests."""
    infer = InferConfig().model_copy(update=settings)
    params = SamplingParams(infer.temperature, infer.top_k, infer.top_p, tuple(infer.stop))
    shape = len(prompts), infer.group_size
    limits = np.broadcast_to(np.reshape(room or [infer.max_new_tokens] * len(prompts), (len(prompts), -1)), shape)
    return [
        Request(list(prompt), params, uniforms[:limit], images[group] if images else ())
        for group, (prompt, seed) in enumerate(zip(prompts, seeds or prompts, strict=True))
        for uniforms, limit in zip(draw_uniforms(seed, shape[1], infer.max_new_tokens), limits[group], strict=True)
    ]


def sample(model, prompts, seeds=None, images=(), room=None, tokenizer=None, window=None, **settings):
    """Finished requests, prompt by prompt, from a model or an engine. A prompt is its own seed by default."""
    if not isinstance(model, Engine):
        own = {name: settings[name] for name in ("batch_size", "cache_gb", "compile") if name in settings}
        model = engine(model, page_size=None, window=window, tokenizer=tokenizer, **own)
    return run(model, requests(prompts, seeds, images, room, **settings))


def converse(engine, first, later, seed=0, between_steps=lambda: None):
    """Go on from each of the `first` requests with the `later` turns, which come late and out of order.

    A turn is (tokens of the answer, most tokens to sample, last tokens that are rewritten). Returns every request.
    """
    rng, turn, finished = random.Random(seed), dict.fromkeys(first, 0), []
    for request in first:
        request.session = object()
        engine.submit(request)
    while engine.busy or finished:
        finished += engine.step()
        between_steps()
        rng.shuffle(finished)
        for _ in range(rng.randint(0, len(finished))):
            last = finished.pop()
            if turn[last] == len(later):
                engine.end_session(last.session)
                continue
            (answer, most, rewritten), whole = later[turn[last]], last.prompt_ids + last.ids
            own = random.Random(str(whole))  # whatever the order in which turns finish
            prompt = whole[: max(1, len(whole) - rewritten)] + own.choices(range(3, 30), k=answer)
            uniforms = np.float32([own.random() for _ in range(most)])
            window_start = None if rewritten else last.protected
            request = Request(prompt, last.params, uniforms, last.images, last.session, window_start)
            turn[request] = turn[last] + 1
            engine.submit(request)
    assert len(turn) == len(first) * (1 + len(later))
    return list(turn)


@torch.no_grad()
def check(folder, finished, tolerance=1e-4):
    """Each token is the one that its random number picks from the plain forward's distribution."""
    for request in finished:
        ids, temperature = request.prompt_ids + request.ids, request.params.temperature
        whole = textbook.distributions(plain(folder), ids, temperature, request.evictions)
        whole, picked = whole[len(request.prompt_ids) - 1 :], (range(len(request.ids)), request.ids)
        found, upper = whole[picked], whole.exp().cumsum(-1)[picked].numpy()
        assert request.finish_reason and request.logprobs == approx(found.tolist(), abs=tolerance)
        drawn = 1 - request.uniforms[: len(found)]
        assert (upper - found.exp().numpy() - tolerance < drawn).all() and (drawn < upper + tolerance).all()
