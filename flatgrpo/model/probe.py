"""Find out, by numbers, whether the fast path gives a model's own results. No model is known by its name.

A model that fails runs on the plain forward, which is slower but right. A log line says why.
"""

import io
from collections.abc import Callable
from contextlib import suppress

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedModel

from flatgrpo.errors import UserError, brief, lacking_memory, log
from flatgrpo.model import attention, layers, lm_head, recurrent, vision
from flatgrpo.model.attention import Layer, traits
from flatgrpo.model.recurrent import RecurrentLayer, State
from flatgrpo.model.vision import ImageInputs

# Any other kind of layer may differ only past the probe's few tokens, as sparse attention does.
KINDS = {"full_attention", "sliding_attention", "chunked_attention", "linear_attention", "conv", "hybrid", "mlp", "moe"}
COST = (
    "The sampler then takes one prompt at a time, and the trainer runs a prompt again for each completion and holds "
    "the activations of a whole row. With long prompts, expect steps several times as long."
)
CUTS = [5, 1, 3, 1]  # the probe's segments. A single token with a state takes a path of its own in recurrent layers.
Verdict = tuple[bool, bool | None, dict[int, int]]  # `fast`, `fast_with_images` and `substitutes` of the model's traits


def choose_path(model: PreTrainedModel, name: str) -> None:
    """Put a freshly loaded model on the fast path, if it passes."""
    take_over(model)
    Probe(model).choose_path(name)


def take_over(model: PreTrainedModel) -> None:
    """Patch the layers that the fast path drives. The plain forward gives the same results as before."""
    traits(model).recurrent_layers = recurrent.patch_layers(model)
    traits(model).short_rope_length = layers.patch_long_rope(model)
    attention.keep_plain_forward(model)


def fast_with_images(model: PreTrainedModel) -> bool:
    """Whether sequences with images take the fast path too. Ask when the first comes, since this runs the tower."""
    vision.processor_of(model)  # refuses a model that takes no images
    known = traits(model)
    if known.fast and known.fast_with_images is None:
        probe = Probe(model)
        obstacle = probe.run(probe.check_image)
        if obstacle:
            log(f"{model.name_or_path} runs prompts with images on the plain forward: {obstacle}. {COST}")
        known.fast_with_images = not obstacle
    return bool(known.fast_with_images)


def verdict(model: PreTrainedModel, name: str) -> Verdict:
    """After `take_over`, run the whole probe at once, images too. A sharded model cannot run it later."""
    Probe(model).choose_path(name)
    with suppress(UserError):  # it takes no images, or has no processor
        fast_with_images(model)
    known = traits(model)
    return known.fast, known.fast_with_images, known.substitutes


def adopt(model: PreTrainedModel, found: Verdict) -> None:
    """Take the verdict on another rank's copy of the model."""
    fast, traits(model).fast_with_images, traits(model).substitutes = found
    attention.switch(model, fast)


def run_alone(model: PreTrainedModel) -> list[RecurrentLayer]:
    """The recurrent layers that the probe calls by themselves: one of each class."""
    return list({type(layer.module): layer for layer in traits(model).recurrent_layers}.values())


def obstacle_in_config(model: PreTrainedModel) -> str | None:
    """Why the fast path is not even worth a try, if so."""
    config = model.config.get_text_config()
    if unknown := set(getattr(config, "layer_types", None) or ()) - KINDS:
        return f"it has {' and '.join(sorted(unknown))} layers"
    if not attention.language_model(model).is_backend_compatible() and not traits(model).recurrent_layers:
        return "its attention cannot be replaced"
    rope = getattr(config, "rope_parameters", None) or {}  # one set of settings, or one for each kind of layer
    kinds = {settings.get("rope_type") for settings in (rope, *rope.values()) if isinstance(settings, dict)}
    if "dynamic" in kinds or ("longrope" in kinds and not traits(model).short_rope_length):
        return "its rotary scaling depends on the sequence length"
    return None


class _Failed(Exception):
    """Its text says why the fast path cannot drive the model."""


class Probe:
    """The checks of one model. Each raises `_Failed`, or returns nothing."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.config = model, model.config.get_text_config()
        # On a GPU, recurrent layers may run on kernels that refuse float32 or round it.
        has_kernels = model.device.type == "cuda" and bool(traits(model).recurrent_layers)
        is_float32 = model.dtype == torch.float32
        self.autocast = torch.autocast(model.device.type, torch.bfloat16, has_kernels and is_float32)
        self.tolerance = 1e-4 if is_float32 and not has_kernels else 0.1
        self.random = torch.Generator().manual_seed(0)
        self.tokens = torch.randint(self.config.vocab_size, (1, sum(CUTS)), generator=self.random).to(model.device)

    def choose_path(self, name: str) -> None:
        obstacle = obstacle_in_config(self.model) or self.run(self.check_text)
        if not obstacle:
            return
        attention.switch(self.model, ours=False)
        with torch.no_grad(), self.autocast:
            alone, followed = (self._plain_logits(input_ids=self.tokens[:, :end])[:4] for end in (4, None))
        if _relative_error(alone, followed) > max(1e-3, self.tolerance):
            raise UserError(
                f'The logits of "{name}" depend on the tokens after them, so it would be trained on other '
                "probabilities than it samples with. Set model.name to a causal language model."
            )
        log(f"{name} runs on the plain forward, without shared prompts or segments: {obstacle}. {COST}")

    def run(self, check: Callable[[], None]) -> str | None:
        """Why the check fails, or None if it passes."""
        try:
            with torch.no_grad(), self.autocast:
                check()
        except _Failed as failure:
            return str(failure)
        except Exception as error:  # whatever the architecture trips over, its own forward still works
            if lacking_memory(error):
                raise
            return f"it fails on our attention ({brief(error)})"
        return None

    def check_text(self) -> None:
        """Switch to our attention. One sequence in segments must then give the logits of the plain forward.

        That fails if state passes between tokens in layers that we do not know, if positions are ignored, or if the
        output layer does more than lm_head.py does.
        """
        model, tokens = self.model, self.tokens.clone()
        for index, kind in enumerate(("image", "video", "audio"), 1):  # placeholders may be sampled too
            placeholder = getattr(model.config, f"{kind}_token_id", None)
            if isinstance(placeholder, int) and 0 <= placeholder < self.config.vocab_size:
                tokens[0, index] = placeholder
        embedded: list[Tensor] = []
        with model.get_input_embeddings().register_forward_pre_hook(lambda _, arguments: embedded.extend(arguments)):
            expected = self._plain_logits(input_ids=tokens)
        if self.config is not model.config:  # it is multimodal
            pairs = zip(tokens[0].tolist(), embedded[0][0].tolist(), strict=True)
            traits(model).substitutes = {token: other for token, other in pairs if token != other}

        attention.switch(model, ours=True)
        attention_layers = self._check_segments(tokens, CUTS, expected)
        self._check_no_leak()
        # The probe is shorter than a window or a chunk, so the logits cannot show that one is left out.
        kinds = getattr(self.config, "layer_types", None) or ["sliding_attention"]
        slides = getattr(self.config, "sliding_window", None) and "sliding_attention" in kinds
        if slides and attention_layers and all(layer.window is None for layer in attention_layers):
            raise _Failed("its layers do not state their sliding window")
        if "chunked_attention" in kinds and all(layer.chunk is None for layer in attention_layers):
            raise _Failed("its layers do not state their chunks")
        for layer in run_alone(model):
            self._check_state_gradient(layer)

    def check_image(self) -> None:
        """The same with an image that is wider than high, a cut among its placeholders, and text after it."""
        file = io.BytesIO()
        Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), 20).convert("RGB").save(file, "PNG")
        processor, files = vision.processor_of(self.model), [file.getvalue()]
        ids = processor.expand(f"a b {processor.marker} c d e f", files)
        tokens, images = torch.tensor([ids], device=self.model.device), ImageInputs(ids, files)
        with vision.whole_inputs(self.model, tokens, images) as inputs:
            expected = self._plain_logits(**inputs)[-2:]
        first = ids.index(processor.placeholder) + 1
        self._check_segments(tokens, [first, len(ids) - first - 2, 2], expected, images)

    def _plain_logits(self, **inputs: Tensor) -> Tensor:
        return self.model(**inputs, use_cache=False).logits[0]

    def _check_segments(
        self, tokens: Tensor, cuts: list[int], expected: Tensor, images: ImageInputs | None = None
    ) -> list[Layer]:
        """Run tokens [1, T] in segments, and compare the last logits with `expected`. Returns the attention layers."""
        model, positions = self.model, torch.arange(tokens.shape[1], device=tokens.device)
        shift = layers.rope_shift(len(positions), traits(model).short_rope_length)
        past: attention.KeysValues = {}
        states: dict[RecurrentLayer, State] = {}

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if layer in past:
                key, value = torch.cat([past[layer][0], key], 2), torch.cat([past[layer][1], value], 2)
            past[layer] = key, value
            seen = positions[: key.shape[2]]
            mask = attention.visible(layer, seen[-query.shape[2] :], seen)
            return attention.attention(layer, query, key, value, attention.as_bias(mask, query.dtype))

        def recur(layer: RecurrentLayer, x: Tensor) -> Tensor:
            output, states[layer] = layer.run(x, states.get(layer, ()))
            return output

        hidden = []
        for segment in positions.split(cuts):
            inputs = tokens[:, segment], segment[None] + shift
            embeds = vision.input_embeds(model, *inputs, [(images, int(segment[0]), len(segment))])
            hidden.append(attention.hidden_states(model, *inputs, attend, recur, embeds)[0])
        self._check_close(lm_head.logits(model, torch.cat(hidden)[-len(expected) :]), expected, "logits")
        return list(past)

    @torch.enable_grad()
    def _check_no_leak(self) -> None:
        """With attention and states cut out, no gradient may reach an earlier token. Rounding cannot hide that."""
        tokens, embedding = self.tokens[:, :3], self.model.get_input_embeddings()
        embedded, positions = embedding(tokens).detach().requires_grad_(), tokens.new_tensor([[0, 1, 2]])

        def own_value(_: Layer, query: Tensor, __: Tensor, value: Tensor) -> Tensor:
            return value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)

        with embedding.register_forward_hook(lambda *_: embedded.clone()):
            last = attention.hidden_states(self.model, tokens, positions, own_value, lambda _, x: x)[0, -1].float()
        (gradient,) = torch.autograd.grad(last @ last.detach().sin(), embedded)
        if gradient[0, :-1].any():
            raise _Failed("tokens affect each other outside the layers that we drive")

    @torch.enable_grad()
    def _check_state_gradient(self, layer: RecurrentLayer) -> None:
        """A kernel may take a state and give it no gradient. Run 8 tokens whole, and in two halves."""
        noise = torch.randn(1, 12, self.config.hidden_size, generator=self.random)
        x, upstream = noise.to(self.model.device, self.model.dtype).requires_grad_().split(8, dim=1)
        whole, state = layer.run(x)[0][:, 4:], layer.run(x[:, :4])[1]
        found = torch.autograd.grad(layer.run(x[:, 4:], state)[0], (x, *state), upstream, allow_unused=True)
        if any(gradient is None or not gradient.any() for gradient in found):
            raise _Failed("its recurrent layers ignore a part of their state")
        self._check_close(found[0][:, :4], torch.autograd.grad(whole, x, upstream)[0][:, :4], "gradients")

    def _check_close(self, found: Tensor, expected: Tensor, what: str) -> None:
        error = _relative_error(found, expected)
        if not error <= self.tolerance:  # NaN fails too
            raise _Failed(f"in segments its {what} are off by {error:.2%}")


def _relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm())
