"""What the engines sample: the distribution, the log-probabilities, and where a completion ends."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from pytest import approx

from flatgrpo.engine import Request, SamplingParams
from flatgrpo.engine.sampling import sample_tokens
from flatgrpo.errors import UserError
from flatgrpo.model import layers, loading
from flatgrpo.rollouts import Sample
from flatgrpo.trainer.batch import Batch
from flatgrpo.trainer.policy import Policy

import decode
import stepping
import textbook
import tiny

# Lengths on both sides of the sliding window of 8, and an end token (also the pad token) inside a prompt.
PROMPTS = [[5, 2, 6], [1, *range(3, 9)], [*range(10, 18)], [*range(20, 29)], [7]]


def sample(folder, prompts=PROMPTS, seed=0, model=None, **settings):
    model = model or loading.load_model(folder, torch.float32, tiny.CPU)
    if model.device == tiny.CPU:
        layers.for_decoding(model)
    seeds = [(seed, *prompt) for prompt in prompts]
    return decode.sample(model, prompts, seeds, **{"group_size": 4, "max_new_tokens": 20} | settings)


def with_defaults(folder, tmp_path, **defaults):
    shutil.copytree(folder, tmp_path / "model")
    (tmp_path / "model" / "generation_config.json").write_text(json.dumps(defaults))
    return str(tmp_path / "model")


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_sampler_trainer_and_plain_forward_agree_at_every_token(model_folder, architecture):
    folder, temperature = model_folder(architecture), 0.7
    completions = sample(folder, temperature=temperature, stop=["e", "q", "3"])
    assert len({len(completion.ids) for completion in completions}) > 2  # rows left the batch at different times
    plain, rows = textbook.load(folder), []
    for index, completion in enumerate(completions):
        prompt = PROMPTS[index // 4]
        ids = prompt + completion.ids
        assert completion.logprobs == approx(
            textbook.logprobs(plain, ids, temperature)[len(prompt) :].tolist(), abs=1e-4
        )
        rows.append(Sample(ids, prompt_len=len(prompt), temperature=temperature))
    trainer = Policy(stepping.loaded(folder, "base"), torch.float32).score(Batch(rows), 2048).logprobs
    assert trainer.tolist() == approx([x for completion in completions for x in completion.logprobs], abs=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("architecture", tiny.SHARED)
def test_sampler_on_cuda_agrees_with_the_plain_forward(model_folder, architecture):
    folder = model_folder(architecture)
    model, plain = loading.load_model(folder, torch.float32, torch.device("cuda")), textbook.load(folder)
    for index, completion in enumerate(sample(folder, model=model, stop=["e", "q"])):
        expected = textbook.logprobs(plain, PROMPTS[index // 4] + completion.ids)[-len(completion.ids) :]
        assert completion.logprobs == approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2"])
def test_sampler_in_bfloat16_is_as_close_to_float32_as_the_plain_forward_is(model_folder, architecture, device):
    """How far bfloat16 strays depends on the processor's kernels, so HF's own forward in it sets the bound."""
    folder = model_folder(architecture)
    model, plain, ours, theirs = loading.load_model(folder, torch.bfloat16, device), textbook.load(folder), [], []
    rounded = type(plain).from_pretrained(folder, dtype=torch.bfloat16)
    for index, completion in enumerate(sample(folder, model=model, stop=["e", "q"])):
        ids, new = PROMPTS[index // 4] + completion.ids, slice(-len(completion.ids), None)
        expected = textbook.logprobs(plain, ids)[new]
        found = rounded(torch.tensor([ids])).logits[0].float().log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        ours += (expected - torch.tensor(completion.logprobs)).abs().tolist()
        theirs += (expected - found[new]).abs().tolist()
    assert np.mean(ours) < min(0.03, 1.3 * np.mean(theirs)) and max(ours) < 2 * max(theirs)


@pytest.mark.parametrize("rows", [0, 1, 2, 4, 5, 64, 65])
@pytest.mark.parametrize("shape", [(6, 5), (7, 5), (1024, 1024), (101, 4)])
def test_the_fast_linear_layer_equals_torchs(rows, shape):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, 1, shape[1]), torch.randn(shape) / shape[1] ** 0.5
    for bias in (None, torch.randn(shape[0])):
        torch.testing.assert_close(layers.linear(x, weight, bias), torch.nn.functional.linear(x, weight, bias))


def test_each_prompt_runs_once_and_finished_rows_stop_running(model_folder):
    model, seen = loading.load_model(model_folder(), torch.float32, tiny.CPU), []
    engine = decode.engine(model)  # which looks at the layers with one token
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numel()))
    completions = decode.sample(engine, PROMPTS, group_size=4, max_new_tokens=20, stop=["e"])
    assert sum(seen) == sum(map(len, PROMPTS)) + sum(len(completion.ids) - 1 for completion in completions)


def test_a_completion_depends_on_its_seed_and_not_on_its_batch(model_folder):
    def ids(**options):
        return [completion.ids for completion in sample(model_folder("gpt2"), **options)]

    assert ids() == ids(batch_size=1) == ids(batch_size=9)
    assert ids()[:4] == ids(prompts=PROMPTS[:1])
    assert ids() != ids(seed=1)


def test_draw_follows_the_tempered_distribution():
    uniforms = np.arange(1000, dtype=np.float32) / 1000
    logits = torch.tensor([-math.inf, 0, -math.inf, math.log(2), -math.inf]).expand(1000, -1)
    tokens, logprobs = sample_tokens(logits, uniforms, [SamplingParams(0.5)] * 1000).T[:2]
    assert tokens.long().bincount(minlength=5).tolist() == approx([0, 200, 0, 800, 0], rel=0.01)
    assert logprobs[tokens == 3][0].item() == approx(-0.2231, abs=1e-4)
    assert sample_tokens(logits, uniforms, [SamplingParams(0)] * 1000)[:, 0].unique().tolist() == [3]


def test_first_tokens_are_distributed_as_the_model_says(model_folder):
    drawn = [completion.ids[0] for completion in sample(model_folder(), [[5, 6]], group_size=4000, max_new_tokens=1)]
    expected = textbook.distributions(textbook.load(model_folder()), [5, 6, 0])[-1].exp()
    assert (np.bincount(drawn, minlength=tiny.VOCAB) / 4000).tolist() == approx(expected.tolist(), abs=0.025)


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
def test_the_models_own_generation_defaults_do_not_leak(model_folder, tmp_path, architecture):
    defaults = dict(do_sample=True, top_k=1, top_p=0.1, temperature=0.1, repetition_penalty=5.0, num_beams=2)
    defaults |= dict(suppress_tokens=[*range(3, 20)], min_new_tokens=9, max_length=4, no_repeat_ngram_size=1)
    folders = with_defaults(model_folder(architecture), tmp_path, **defaults), model_folder(architecture)
    found, expected = ([(x.ids, x.logprobs) for x in sample(folder)] for folder in folders)
    assert found == expected


def test_every_end_token_stops_a_row_even_in_the_last_slot(model_folder, tmp_path):
    ends = [2, *range(9, 20)]
    completions = sample(with_defaults(model_folder(), tmp_path, eos_token_id=ends), group_size=16, max_new_tokens=3)
    for completion in completions:
        assert not set(completion.ids[:-1]) & set(ends)
        assert completion.finish_reason == ("stop" if completion.ids[-1] in ends else "length")
    assert {(3, "stop"), (3, "length"), (1, "stop")} <= {(len(c.ids), c.finish_reason) for c in completions}


def test_a_request_may_bring_stop_tokens_of_its_own(model_folder):
    engine = decode.engine(stepping.loaded(model_folder(), "base"))
    free = max(decode.sample(engine, PROMPTS, max_new_tokens=20), key=lambda request: len(request.ids))
    params = SamplingParams(stop_token_ids=frozenset(free.ids[4:5]))
    (stopped,) = decode.run(engine, [Request(free.prompt_ids, params, free.uniforms)])
    assert (stopped.ids, stopped.finish_reason) == (free.ids[: free.ids.index(free.ids[4]) + 1], "stop")


def test_a_stop_string_may_span_tokens_and_stays_in_the_text(model_folder):
    tokenizer = decode.default_tokenizer()
    free = [tokenizer.decode(request.ids, skip_special_tokens=True) for request in sample(model_folder())]
    longest = max(free, key=len)
    stop = longest[4:7]
    stopped = sample(model_folder(), stop=[stop])[free.index(longest)]
    assert tokenizer.decode(stopped.ids, skip_special_tokens=True) == longest[: longest.index(stop) + 3]
    assert stopped.finish_reason == "stop"


def test_a_model_with_nan_weights_is_refused(model_folder):
    model = loading.load_model(model_folder(), torch.float32, tiny.CPU)
    model.lm_head.weight.data[3] = math.nan
    with pytest.raises(UserError, match="not finite"):
        sample(model_folder(), model=model)
