"""Models that take images: from an image to its tokens, and from those to the language model's input embeddings.

A chat template writes one marker for each image. The model's own processor replaces it by many placeholder tokens, and
often by some ordinary tokens around and between them. The vision tower gives the placeholders' embeddings.

To get those, we run the model's own forward on the prompt, stop it at the call of its language model, and keep the
arguments. So the tower runs once for a prompt. Each pass then takes its slice of the embeddings, and later tokens are
plain text at shifted positions.

Axes: L a prompt's tokens up to the end of its images, T tokens of a pass, A axes of the rotary positions.
"""

import inspect
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, ProcessorMixin
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING, processor_class_from_name

from flatgrpo.errors import UserError, brief
from flatgrpo.images import decoded
from flatgrpo.model import attention
from flatgrpo.model.source import ModelSource

SETTINGS, IMAGE_SETTINGS = "processor_config.json", "preprocessor_config.json"
PROCESSOR_FILES = (SETTINGS, IMAGE_SETTINGS, "video_preprocessor_config.json", "chat_template.json")
CALL_KEYS = "flatgrpo_call_keys"  # in a saved image processor's settings: those that each call must be given too
TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
DEEPSTACK, DEEPSTACK_MASK = "deepstack_visual_embeds", "visual_pos_masks"  # Qwen3-VL feeds its first layers too


class Processor:
    """A model's own processor, with the PIL back end and no part for video or sound: it needs no torchvision."""

    def __init__(self, name: str, kwargs: dict[str, Any]) -> None:
        """`kwargs` is `model.processor_kwargs`."""
        model = ModelSource(name)
        source = model.last_with(IMAGE_SETTINGS, SETTINGS)
        if source is None:
            raise UserError(f'"{name}" has no {IMAGE_SETTINGS}, which images need. Save its processor in that folder.')
        config, tokenizer = model.base().load(AutoConfig), model.tokenizer_source().load(AutoTokenizer)
        settings, _ = ProcessorMixin.get_processor_dict(source.name, revision=source.revision)
        kind: Any = processor_class_from_name(settings.get("processor_class", "")) or PROCESSOR_MAPPING[type(config)]
        if kind.__name__ == "PixtralProcessor":
            kind = _import_pixtral()
        if kind.__name__ == "Idefics3Processor":  # transformers 5.17 thinks that its PIL back end needs torchvision
            module = import_module("transformers.models.idefics3.image_processing_pil_idefics3")
            image_kind = module.Idefics3ImageProcessorPil
        else:
            image_kind = type(source.load(AutoImageProcessor, backend="pil"))

        image_keys = image_kind.valid_kwargs.__annotations__.keys()
        own_keys = inspect.signature(kind).parameters.keys() - {*kind.get_attributes(), "kwargs"}
        known = (image_keys | own_keys) - {"chat_template", "return_tensors", "device"}
        if unknown := kwargs.keys() - known:
            raise UserError(f"model.processor_kwargs has no key {min(unknown)}. Its keys: {', '.join(sorted(known))}.")
        self.own_kwargs, image_kwargs = _pick(kwargs, own_keys), _pick(kwargs, image_keys)
        stored, _ = image_kind.get_image_processor_dict(source.name, revision=source.revision)
        if "size" in kwargs:  # the file's limits on pixels would go before it
            stored = _pick(stored, stored.keys() - {"min_pixels", "max_pixels"})
        self.image_settings = stored | image_kwargs

        images = image_kind.from_dict(self.image_settings)
        parts = dict.fromkeys(kind.get_attributes()) | {"tokenizer": tokenizer, "image_processor": images}
        takes_none = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})  # for a part
        self.hf = takes_none(**parts, **_pick(settings | kwargs, own_keys))
        self.marker = str(self.hf.image_token)
        self.placeholder: int = config.image_token_id
        self.special = {self.placeholder, *(i for i, token in tokenizer.added_tokens_decoder.items() if token.special)}

        # Some processors have defaults that go before the image processor's settings, unless the call has these too.
        defaults = getattr(self.hf.valid_processor_kwargs, "_defaults", {}).get("images_kwargs", {})
        overruled = image_kwargs.keys() & {*defaults, *getattr(self.hf, "images_kwargs", {})}
        self.call_kwargs = _pick(self.image_settings, overruled.union(stored.get(CALL_KEYS, ())))
        if self.call_kwargs:
            self.image_settings[CALL_KEYS] = sorted(self.call_kwargs)

    def expand(self, text: str, images: Sequence[bytes]) -> list[int]:
        """The tokens of a text that has one marker for each image. No start token is added."""
        return self._call(text, images)["input_ids"][0].tolist()

    def inputs(self, ids: Sequence[int], images: Sequence[bytes]) -> dict[str, Tensor]:
        """The arguments of the model's forward, for a batch of one.

        `input_ids` [1, L] ends one token after the last image's last placeholder. A later placeholder was sampled, and
        is a token like any other.
        """
        made = self._call(self.hf.tokenizer.eos_token.join([self.marker] * len(images)), images)
        input_ids = torch.tensor(ids[: self._end_of_images(ids, made["input_ids"][0].tolist()) + 1])[None].long()
        tensors = {name: x for name, x in made.items() if isinstance(x, Tensor) and name != "attention_mask"}
        types = {name: (input_ids == self.placeholder).long() for name in TOKEN_TYPES if name in made}
        return tensors | types | {"input_ids": input_ids}

    def _call(self, text: str, images: Sequence[bytes]) -> Any:
        try:
            kwargs = self.call_kwargs | {"add_special_tokens": False, "return_tensors": "pt"}
            return self.hf(text=[text], images=[[decoded(image) for image in images]], **kwargs)
        except Exception as error:  # each processor fails in its own way
            raise UserError(
                f"The processor cannot take an image ({brief(error)}). Check the image and model.processor_kwargs."
            ) from None

    def _end_of_images(self, ids: Sequence[int], expected: list[int]) -> int:
        """Check that `ids` has each image's tokens. `expected` has those tokens, with an end token between images."""
        misfit = UserError(
            f"The tokens do not fit the images, of which the processor makes {expected.count(self.placeholder)} "
            "placeholders. Use the model.processor_kwargs with which they were made."
        )
        # One character for each token, since strings can be split and searched.
        prompt, images, placeholder = "".join(map(chr, ids)), "".join(map(chr, expected)), chr(self.placeholder)
        ordinary = "".join(map(chr, set(expected) - self.special))  # at an edge, these may merge with the prompt's
        end = 0
        for padded in images.split(chr(self.hf.tokenizer.eos_token_id)):
            image = padded.strip(ordinary)
            start = prompt.find(placeholder, end) - image.index(placeholder)
            end = start + image.rindex(placeholder) + 1
            # `ids` may stop anywhere after the last placeholder.
            if start < 0 or end > len(prompt) or not image.startswith(prompt[start : start + len(image)]):
                raise misfit
        if prompt.startswith(placeholder, end):
            raise misfit
        return end


def load_processor(name: str, kwargs: dict[str, Any]) -> Processor:
    return _load_once(name, json.dumps(kwargs, sort_keys=True))


@lru_cache(maxsize=4)
def _load_once(name: str, kwargs_json: str) -> Processor:
    try:
        return Processor(name, json.loads(kwargs_json))
    except UserError:
        raise
    except Exception as error:  # each processor checks its settings in its own way
        raise UserError(
            f'Cannot load the processor of "{name}" ({brief(error)}). '
            "Check its processor's files and model.processor_kwargs."
        ) from None


def _pick(settings: dict[str, Any], keys: Any) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key in keys}


def _import_pixtral() -> Any:
    """Its module imports torchvision's back end for the sake of one function, which PIL's has too."""
    wanted = "transformers.models.pixtral.image_processing_pixtral"
    stand_in = import_module("transformers.models.pixtral.image_processing_pil_pixtral")
    sys.modules.setdefault(wanted, stand_in)
    try:
        return import_module("transformers.models.pixtral.processing_pixtral").PixtralProcessor
    finally:
        if sys.modules[wanted] is stand_in:
            del sys.modules[wanted]


def processor_files(name: str, kwargs: dict[str, Any]) -> dict[str, bytes]:
    """The processor's files, to be saved beside the weights, with `kwargs` written into them."""
    source = ModelSource(name).last_with(IMAGE_SETTINGS, SETTINGS)
    if source is None:
        return {}
    files = {file: path.read_bytes() for file in PROCESSOR_FILES if (path := source.find(file))}
    if kwargs:
        processor = load_processor(name, kwargs)
        settings = json.loads(files.get(SETTINGS, "{}")) | processor.own_kwargs
        if "image_processor" in settings:  # nested there, they go before those in a file of their own
            settings["image_processor"] = processor.image_settings
        for file, content in ((SETTINGS, settings), (IMAGE_SETTINGS, processor.image_settings)):
            if content:
                files[file] = json.dumps(content, indent=2).encode()
    return files


def takes_images(config: PreTrainedConfig) -> bool:
    return getattr(config, "vision_config", None) is not None


def tower_parameters(model: PreTrainedModel) -> set[nn.Parameter]:
    """All that is not the language model: encoders and their projectors."""
    if not takes_images(model.config):
        return set()
    language = (attention.language_model(model), model.get_input_embeddings(), model.get_output_embeddings())
    return set(model.parameters()) - {parameter for module in language for parameter in module.parameters()}


def use_processor(model: PreTrainedModel, name: str, kwargs: dict[str, Any]) -> None:
    """Name the processor that prepares this model's images. It is loaded for the first of them."""
    attention.traits(model).processor = name, kwargs


def processor_of(model: PreTrainedModel) -> Processor:
    if not takes_images(model.config):
        raise UserError(f'There are images, but "{model.name_or_path}" takes none. Use a model that does.')
    return load_processor(*attention.traits(model).processor or (str(model.name_or_path), {}))


@dataclass
class Features:
    """What the language model gets for a prompt with images."""

    is_image: Tensor  # [L]
    embeddings: Tensor  # [L, hidden]
    positions: Tensor | None  # [A, 1, L]; None if they just count the tokens
    deepstack: list[Tensor]  # each [placeholders, hidden]


class _ReachedLanguageModel(Exception):
    """Stops the model's forward."""


@dataclass(eq=False)
class ImageInputs:
    """A prompt's images, for all the sequences and passes that share them."""

    ids: Sequence[int]  # from position 0 to the end of the images, or further
    images: Sequence[bytes]
    length: int | None = None  # L, known once it has been encoded
    shift: int = 0  # of the rotary positions after that: an image takes fewer positions than tokens
    features: Features | None = None  # without gradient. The owner sets it to None to free them.

    def forward_inputs(self, model: PreTrainedModel) -> dict[str, Tensor]:
        """The arguments of the model's own forward, for the first L tokens."""
        inputs = processor_of(model).inputs(self.ids, self.images)
        dtype = next(model.get_input_embeddings().parameters()).dtype
        return {name: x.to(model.device, dtype if x.is_floating_point() else None) for name, x in inputs.items()}

    def encode(self, model: PreTrainedModel) -> Features:
        """Run the vision tower, and note `length` and `shift`."""
        inputs, arguments = self.forward_inputs(model), {}

        def stop(_: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
            arguments.update(kwargs)
            raise _ReachedLanguageModel

        hook = attention.language_model(model).register_forward_pre_hook(stop, with_kwargs=True)
        with hook, suppress(_ReachedLanguageModel):
            model(**inputs, use_cache=False)
        for name in arguments.keys() - {"inputs_embeds", "position_ids", DEEPSTACK, DEEPSTACK_MASK}:
            if isinstance(arguments[name], Tensor | dict | list | tuple):  # such as Gemma 3's two-way mask
                raise NotImplementedError(f"its language model gets {name} with them")
        ids, positions = inputs["input_ids"][0], arguments.get("position_ids")
        self.length = len(ids)
        self.shift = 0 if positions is None else int(positions.max()) + 1 - len(ids)
        is_image = ids == processor_of(model).placeholder
        return Features(is_image, arguments["inputs_embeds"][0], positions, arguments.get(DEEPSTACK) or [])

    def features_from(self, start: int, model: PreTrainedModel) -> Features | None:
        """For a pass that begins at token `start`: None if that is after the images."""
        if self.length is not None and start >= self.length:
            return None
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in tower_parameters(model)):
            return self.encode(model)  # each pass has a backward of its own
        if self.features is None:
            with torch.no_grad():
                self.features = self.encode(model)
        return self.features


def input_embeds(
    model: PreTrainedModel, tokens: Tensor, positions: Tensor, spans: Sequence[tuple[ImageInputs | None, int, int]]
) -> dict[str, Any] | None:
    """The last argument of `attention.hidden_states`, for tokens and positions [1, T]. None if there are no images.

    The tokens are `spans` of sequences, end to end. A span is its sequence's images, its start there, and its length.
    """
    if not any(images for images, _, _ in spans):
        return None
    embeddings, positions = model.get_input_embeddings()(tokens).clone(), positions.clone()
    is_image, deepstack, end = torch.zeros_like(tokens, dtype=torch.bool), [], 0
    for images, start, size in spans:
        begin, end = end, end + size
        if images is None:
            continue
        features = images.features_from(start, model)  # before `shift` is read, since it may find that out
        positions[..., begin:end] += images.shift
        if features is None:
            continue
        in_prompt = slice(start, start + size)
        mask = features.is_image[in_prompt]  # shorter than the span, if that goes on after the images
        in_pass = slice(begin, begin + len(mask))
        is_image[0, in_pass] = mask
        embeddings[0, in_pass][mask] = features.embeddings[in_prompt][mask].to(embeddings.dtype)
        first = int(features.is_image[:start].sum())
        deepstack.append([x[first : first + int(mask.sum())] for x in features.deepstack])
        if features.positions is not None:
            positions = positions.expand(*features.positions.shape[:-1], -1).clone()
            positions[..., in_pass] = features.positions[..., in_prompt]
    inputs: dict[str, Any] = {"input_ids": None, "inputs_embeds": embeddings, "position_ids": positions}
    if any(deepstack):
        inputs |= {DEEPSTACK: [torch.cat(layer) for layer in zip(*deepstack, strict=True)], DEEPSTACK_MASK: is_image}
    return inputs


@contextmanager
def whole_inputs(model: PreTrainedModel, tokens: Tensor, images: ImageInputs | None) -> Iterator[dict[str, Tensor]]:
    """The arguments of the plain forward for tokens [1, T]. Call the model inside the `with` block.

    The model would look for an image behind a placeholder that it has sampled. So it gets another token there, and a
    hook puts the placeholder back for the embedding layer alone.
    """
    if images is None:
        yield {"input_ids": tokens}
        return
    inputs = images.forward_inputs(model)
    length, placeholder = inputs["input_ids"].shape[1], processor_of(model).placeholder
    after_images = torch.arange(tokens.shape[1], device=tokens.device) >= length
    tokens = torch.where(after_images, attention.as_embedded(model, tokens), tokens)
    sampled = after_images & (tokens == placeholder)
    inputs |= {name: F.pad(inputs[name], (0, tokens.shape[1] - length)) for name in TOKEN_TYPES if name in inputs}

    def put_back(_: nn.Module, arguments: tuple[Tensor]) -> Tensor | None:
        return arguments[0].masked_fill(sampled, placeholder) if arguments[0].shape[1:] == tokens.shape[1:] else None

    with model.get_input_embeddings().register_forward_pre_hook(put_back):
        yield inputs | {"input_ids": tokens.masked_fill(sampled, 0 if placeholder else 1)}
