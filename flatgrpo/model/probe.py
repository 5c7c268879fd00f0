"""Find out, by numbers, whether the fast path gives a model's own results."""

import io
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedModel

from flatgrpo.errors import UserError, brief, log
from flatgrpo.model import attention, lm_head as head, longrope, processors, recurrent, vision
from flatgrpo.model.attention import KeysValues, Layer
from flatgrpo.model.recurrent import Mixer, State
from flatgrpo.model.vision import Picture

# Any other may differ only past the probe's few tokens, as sparse attention does.
KINDS = {"full_attention", "sliding_attention", "chunked_attention", "linear_attention", "conv", "hybrid", "mlp", "moe"}
COST = (
    "The sampler then takes one prompt at a time, and the trainer runs a prompt again for each completion and holds "
    "the activations of a whole row. With long prompts, expect steps several times as long."
)
CUTS = [5, 1, 3, 1]  # one token with a state takes a path of its own
Verdict = tuple[bool, dict[str, Any]]  # whether text takes the fast path, and what else the probe noted on the model


def choose_path(model: PreTrainedModel, name: str) -> None:
    take_over(model)
    _choose(model, name)


def take_over(model: PreTrainedModel) -> None:
    recurrent.take_over(model)
    longrope.take_over(model)
    attention.keep_own_forward(model)


def verdict(model: PreTrainedModel, name: str) -> Verdict:
    """After `take_over`: the whole probe at once, images too, for copies of the model that cannot run it."""
    _choose(model, name)
    with suppress(UserError):  # it takes no images, or has no processor
        fast_with_images(model)
    noted = {key: x for key, x in vars(model).items() if key in ("flatgrpo_stand_ins", "flatgrpo_fast_with_images")}
    return attention.on_fast_path(model), noted


def adopt(model: PreTrainedModel, found: Verdict) -> None:
    attention.switch(model, ours=found[0])
    vars(model).update(found[1])


def run_alone(model: PreTrainedModel) -> list[Mixer]:
    """The recurrent layers that the probe calls by themselves: one of each kind."""
    return list({type(mixer.module): mixer for mixer in recurrent.mixers(model)}.values())


def _choose(model: PreTrainedModel, name: str) -> None:
    if obstacle := by_config(model) or _caught(_on_text, model):
        attention.switch(model, ours=False)
        _require_causal(model, name)
        log(f"{name} runs on the plain forward, without shared prompts or segments: {obstacle}. {COST}")


def fast_with_images(model: PreTrainedModel) -> bool:
    """Whether rows with images take the fast path too. Asked when the first comes, since it runs the tower."""
    vision.processor_of(model)
    if "flatgrpo_fast_with_images" not in vars(model):
        if obstacle := attention.on_fast_path(model) and _caught(_on_image, model):
            log(f"{model.name_or_path} runs prompts with images on the plain forward: {obstacle}. {COST}")
        vars(model)["flatgrpo_fast_with_images"] = attention.on_fast_path(model) and not obstacle
    return vars(model)["flatgrpo_fast_with_images"]


@torch.no_grad()
def _require_causal(model: PreTrainedModel, name: str) -> None:
    tokens = _some_tokens(model)
    with _rounding(model):
        start, whole = (model(input_ids=x, use_cache=False).logits[0, :4] for x in (tokens[:, :4], tokens))
    if _error(start, whole) > max(1e-3, _limit(model)):
        raise UserError(
            f'The logits of "{name}" depend on the tokens after them, so it would be trained on other probabilities '
            "than it samples with. Set model.name to a causal language model."
        )


def _some_tokens(model: PreTrainedModel) -> Tensor:
    size, generator = model.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    return torch.randint(size, (1, sum(CUTS)), generator=generator).to(model.device)


def _caught(check: Callable[[PreTrainedModel], str | None], model: PreTrainedModel) -> str | None:
    try:
        with torch.no_grad(), _rounding(model):
            return check(model)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # whatever the architecture trips over, its own forward still works
        return f"it fails on our attention ({brief(failure)})"


def by_config(model: PreTrainedModel) -> str | None:
    config = model.config.get_text_config()
    if other := set(getattr(config, "layer_types", None) or ()) - KINDS:
        return f"it has {' and '.join(sorted(other))} layers"
    if not attention.language_model(model).is_backend_compatible() and not recurrent.mixers(model):
        return "its attention cannot be replaced"
    rope = getattr(config, "rope_parameters", None) or {}
    changing = ("dynamic",) if longrope.short_length(model) else ("dynamic", "longrope")
    if any(isinstance(r, dict) and r.get("rope_type") in changing for r in (rope, *rope.values())):
        return "its rotary scaling depends on the sequence length"
    return None


def _on_text(model: PreTrainedModel) -> str | None:
    """Switch to our attention, and say why it cannot drive this model exactly, if it cannot.

    One sequence in segments must give the logits of the model's own forward. That fails if state passes between tokens
    in layers that we do not know, if positions are ignored, or if the output layer does more than head.py does.
    """
    config, tokens = model.config.get_text_config(), _some_tokens(model)
    named = (getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    for place, token in enumerate(named, 1):  # these may be sampled too
        tokens[0, place] = token if isinstance(token, int) and 0 <= token < config.vocab_size else tokens[0, place]
    embedded: list[Tensor] = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, arguments: embedded.extend(arguments)):
        expected = model(input_ids=tokens, use_cache=False).logits[0]
    if config is not model.config:
        pairs = zip(tokens[0].tolist(), embedded[0][0].tolist(), strict=True)
        vars(model)["flatgrpo_stand_ins"] = [(token, other) for token, other in pairs if token != other]
    attention.switch(model, ours=True)
    shift = longrope.shift(sum(CUTS), longrope.short_length(model))
    found, layers = _in_segments(model, tokens, CUTS, shift, None)
    if fault := _differs(found, expected, model, "logits"):
        return fault
    if _leaks(model, tokens[:, :3]):
        return "tokens affect each other outside the layers that we drive"
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    slides = getattr(config, "sliding_window", None) and "sliding_attention" in kinds
    if slides and layers and all(layer.window is None for layer in layers):
        return "its layers do not state their sliding window"
    if "chunked_attention" in kinds and all(layer.chunk is None for layer in layers):
        return "its layers do not state their chunks"
    return next(filter(None, (_gradient_differs(mixer, model) for mixer in run_alone(model))), None)


def _on_image(model: PreTrainedModel) -> str | None:
    """The same with an image that is wider than high, a cut among its placeholders, and text after it."""
    Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), 20).convert("RGB").save(file := io.BytesIO(), "PNG")
    processor, images = vision.processor_of(model), [file.getvalue()]
    ids = processors.expand(processor, f"a b {processor.marker} c d e f", images)
    tokens, picture = torch.tensor([ids], device=model.device), Picture(ids, images)
    with vision.whole_inputs(model, tokens, picture) as inputs:
        expected = model(**inputs, use_cache=False).logits[0, -2:]
    first, shift = ids.index(processor.placeholder) + 1, longrope.shift(len(ids), longrope.short_length(model))
    found, _ = _in_segments(model, tokens, [first, len(ids) - first - 2, 2], shift, picture)
    return _differs(found[-2:], expected, model, "logits")


def _in_segments(
    model: PreTrainedModel, tokens: Tensor, cuts: list[int], shift: int, picture: Picture | None
) -> tuple[Tensor, list[Layer]]:
    """tokens [1, T] -> the logits of at most the last `sum(CUTS)`, and the attention layers."""
    positions, past = torch.arange(tokens.shape[1], device=model.device), KeysValues()
    states: dict[Mixer, State] = {}

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer in past:
            key, value = torch.cat([past[layer][0], key], 2), torch.cat([past[layer][1], value], 2)
        past[layer] = key, value
        seen = positions[: key.shape[2]]
        mask = attention.visible(layer, seen[-query.shape[2] :], seen)
        return attention.attention(layer, query, key, value, attention.as_bias(mask, query.dtype))

    def recur(mixer: Mixer, x: Tensor) -> Tensor:
        output, states[mixer] = recurrent.run(mixer, x, states.get(mixer, ()))
        return output

    hidden = []
    for ids, at in zip(tokens.split(cuts, 1), positions[None].split(cuts, 1), strict=True):
        given = vision.given(model, ids, at + shift, [(picture, int(at[0, 0]), at.shape[1])])
        hidden.append(attention.hidden_states(model, ids, at + shift, attend, recur, given)[0])
    return head.logits(model, torch.cat(hidden)[-sum(CUTS) :]), list(past)


@torch.enable_grad()
def _leaks(model: PreTrainedModel, tokens: Tensor) -> bool:
    """With attention and states cut out, no gradient may reach an earlier token. Rounding cannot hide that."""
    embedded: list[Tensor] = []

    def keep(_: object, __: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    def attend(_: Layer, query: Tensor, __: Tensor, value: Tensor) -> Tensor:
        return value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)

    positions = torch.arange(tokens.shape[1], device=model.device)[None]
    with model.get_input_embeddings().register_forward_hook(keep):
        last = attention.hidden_states(model, tokens, positions, attend, lambda _, x: x)[0, -1]
    return bool(torch.autograd.grad(last.float() @ last.detach().float().sin(), embedded[0])[0][0, :-1].any())


@torch.enable_grad()
def _gradient_differs(mixer: Mixer, model: PreTrainedModel) -> str | None:
    """A kernel may take a state and give it no gradient."""
    size, generator = model.config.get_text_config().hidden_size, torch.Generator().manual_seed(0)
    x = torch.randn(1, 8, size, generator=generator).to(model.device, model.dtype).requires_grad_()
    whole, (_, state) = recurrent.run(mixer, x)[0][:, 4:], recurrent.run(mixer, x[:, :4])
    upstream = torch.randn(whole.shape, generator=generator).to(whole)
    cut = torch.autograd.grad(recurrent.run(mixer, x[:, 4:], state)[0], (x, *state), upstream, allow_unused=True)
    if any(part is None or not part.any() for part in cut):
        return "its recurrent layers ignore a part of their state"
    return _differs(cut[0][:, :4], torch.autograd.grad(whole, x, upstream)[0][:, :4], model, "gradients")


def _differs(found: Tensor, expected: Tensor, model: PreTrainedModel, what: str) -> str | None:
    error = _error(found, expected)
    return None if error <= _limit(model) else f"in segments its {what} are off by {error:.2%}"


def _limit(model: PreTrainedModel) -> float:
    return 1e-4 if model.dtype == torch.float32 and not _has_kernels(model) else 0.1


def _has_kernels(model: PreTrainedModel) -> bool:
    """On a GPU, recurrent layers may run on kernels that refuse float32 or round it."""
    return model.device.type == "cuda" and bool(recurrent.mixers(model))


def _rounding(model: PreTrainedModel) -> torch.autocast:
    return torch.autocast(model.device.type, torch.bfloat16, _has_kernels(model) and model.dtype == torch.float32)


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm())
