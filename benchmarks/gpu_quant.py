"""gpu_check.py's checks of a quantised base. The truth is a plain model that has the dequantised weights."""

import shutil
from functools import partial
from unittest import SkipTest

import numpy as np
from gpu_paths import (
    BFLOAT16,
    FLOAT32,
    distance,
    judge_samples,
    load_plain,
    plain_logprobs,
    random_tokens,
    require,
    sample,
    save_model,
    within,
)

from flatgrpo.config import Config
from flatgrpo.engine import attention as readers, decoding
from flatgrpo.model import attention, loading as models, lora
from flatgrpo.rollouts import Row
from flatgrpo.trainer import batch as batches, forward_backward as segments


def load(bench, kind):
    """The quantised model, and the folder of its twin."""
    if not bench.gpu:
        raise SkipTest("tests/modeling/test_quantized.py does this on a CPU")
    name = save_model(bench)
    twin = shutil.copytree(name, bench.folder / "twin", ignore=shutil.ignore_patterns("*.safetensors*"))
    models.load_weights(name, FLOAT32, kind).save_pretrained(twin)
    model = models.load_model(name, BFLOAT16, bench.device, kind)
    require(attention.on_fast_path(model), "fell back to the plain forward")
    return model, str(twin)


def check_sampler(bench, kind):
    """In graphs. On so few rows, nf4 takes bitsandbytes' fused kernel."""
    model, twin = load(bench, kind)
    decoding.decoder_of(model).replays.readers = [readers.gathered]
    return judge_samples(bench, twin, BFLOAT16, *sample(bench, model, twin, True))


def check_trainer(bench, kind):
    """The adapters' gradient in segments, against autograd over whole sequences."""
    model, twin = load(bench, kind)
    exact, rounded = load_plain(bench, twin, FLOAT32), load_plain(bench, twin, BFLOAT16)
    for each in (model, exact, rounded):
        lora.add(each, Config(model={"name": twin}, lora={"rank": 8}), FLOAT32)
    for first, *others in zip(*map(lora.trained, (model, exact, rounded)), strict=True):
        first.data.normal_(std=0.01)
        for other in others:
            other.data.copy_(first)
    for parameter in lora.trained(rounded):
        parameter.data = parameter.data.bfloat16()
    prompt, *completions = random_tokens(bench, (300, 400, 90, 2))
    rows = [Row(np.array(prompt + c), len(prompt) + np.arange(len(c)), None, np.zeros(1), 1.0) for c in completions]
    batch = batches.make_batch(rows, 1, bench.device)
    segments.forward_backward(segments.Policy(model, BFLOAT16), batch, bench.size(256), lambda x, *_: x.sum())
    for each in (exact, rounded):
        plain_logprobs(each, [(prompt, completion) for completion in completions], backward=True)
    found, truth, yardstick = (
        dict(enumerate(p.grad.float() for p in lora.trained(x))) for x in (model, exact, rounded)
    )
    return within("gradient error", distance(found, truth), 2 * distance(yardstick, truth) + 1e-4)


CHECKS = {
    f"{kind}_{side}": partial(check, kind=kind)
    for kind in ("nf4", "int8")
    for side, check in (("sampler", check_sampler), ("trainer", check_trainer))
}
