"""bfloat16 with the outliers of trained models. The truth is HF's float32 forward, and the yardstick its SDPA."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from flatgrpo.model import attention, loading
from flatgrpo.rollouts import Sample
from flatgrpo.trainer.batch import Batch
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.policy import Policy

import decode
import textbook
import tiny

PROMPTS = [[*range(3, 30)], [5, 9, 6, 20, 11]]
# The cap is far above the scores, so that SDPA, which has none, is a yardstick for it too.
CAPPED = dict(attention_bias=True, attn_logit_softcapping=1e5, query_pre_attn_scalar=16, sliding_window=16)
ROPE = dict(rope_type="default", rope_theta=1e6)
KINDS = {
    "qwen2": ("qwen2", dict(rope_parameters=ROPE)),
    "capped": ("gemma2", CAPPED | dict(rope_parameters=ROPE)),
    "capped_plain": ("gemma2", CAPPED | dict(rope_parameters=ROPE | dict(rope_type="dynamic", factor=2.0))),
}


@pytest.fixture(scope="module", params=KINDS)
def folder(request, tmp_path_factory):
    """As in a trained Qwen2, the dimension that rotates most slowly holds a large constant in queries and keys."""
    kind, settings = KINDS[request.param]
    settings = tiny.COMMON | tiny.SHAPE | settings | dict(head_dim=16, initializer_range=0.15)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))
    for layer in model.model.layers:
        for projection, size in ((layer.self_attn.k_proj, 300), (layer.self_attn.q_proj, 20)):
            projection.weight.data[7::16], projection.bias.data[7::16] = 0, size
    model.bfloat16().save_pretrained(path := tmp_path_factory.mktemp(request.param))
    return str(path)


def with_sdpa(folder):
    config = AutoConfig.from_pretrained(folder)
    config.attn_logit_softcapping = None
    model = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.bfloat16)
    model.config._attn_implementation = "sdpa"  # which `from_pretrained` refuses for Gemma 2
    return model


def logprobs(model, sequences):
    """Those of the completions' tokens, end to end."""
    found = []
    for prompt, completion in sequences:
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        found.append(logits.float().log_softmax(-1)[range(len(completion)), completion])
    return torch.cat(found)


def kl(found, truth):
    gap = (truth - found.cpu()).detach().double()
    return float((gap.exp() - gap - 1).mean())


@pytest.mark.parametrize("size", [8, 2])  # rows that share their prompt, and rows with copies of it
def test_the_sampler_is_as_close_to_float32_as_sdpa(folder, size, device):
    model = loading.load_model(folder, torch.bfloat16, device)
    completions = decode.sample(model, PROMPTS, [(0,), (1,)], group_size=size, max_new_tokens=24)
    sequences = [(PROMPTS[index // size], completion.ids) for index, completion in enumerate(completions)]
    found = torch.tensor([x for completion in completions for x in completion.logprobs])
    truth = logprobs(textbook.load(folder), sequences)
    yardstick = kl(logprobs(with_sdpa(folder), sequences), truth)
    assert attention.on_fast_path(model) != (model.config.rope_parameters["rope_type"] == "dynamic")
    assert kl(found, truth) < 2 * yardstick < 1e-3


def test_the_trainers_scores_and_gradient_are_as_close_to_float32_as_sdpas(folder, device):
    rng = np.random.default_rng(0)
    sequences = [(prompt, rng.integers(tiny.VOCAB, size=12).tolist()) for prompt in PROMPTS for _ in range(4)]
    batch = Batch([Sample(p + c, prompt_len=len(p), temperature=1.0) for p, c in sequences], World(device=device))
    policy = Policy(loading.load_model(folder, torch.float32, device), torch.bfloat16)
    scores = policy.backward(batch, 16, lambda scores, _: scores.logprobs.sum())

    exact, sdpa = textbook.load(folder), with_sdpa(folder)
    truth, yardstick = logprobs(exact, sequences), logprobs(sdpa, sequences)
    (truth.sum() + yardstick.sum()).backward()
    ours, exact, sdpa = ({n: p.grad.float() for n, p in m.named_parameters()} for m in (policy.model, exact, sdpa))
    assert kl(scores.logprobs, truth) < 2 * kl(yardstick, truth)
    assert textbook.relative_error(ours, exact) < 1.5 * textbook.relative_error(sdpa, exact)
