"""A model's own processor: the tokens that stand for an image, and the tensors that go with them.

A chat template writes one marker for each image. The processor replaces it by many placeholders, whose embeddings the
vision tower gives, and often by some ordinary tokens around and between them.
"""

import inspect
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, ProcessorMixin
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING, processor_class_from_name

from flatgrpo.errors import UserError, brief
from flatgrpo.images import decoded
from flatgrpo.model import lineage
from flatgrpo.model.lineage import Source

SETTINGS, IMAGE_SETTINGS = "processor_config.json", "preprocessor_config.json"
FILES = (SETTINGS, IMAGE_SETTINGS, "video_preprocessor_config.json", "chat_template.json")
CALL_KEYS = "flatgrpo_call_keys"  # in a saved image processor's settings: those that the call must be given too
TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")


@dataclass(frozen=True, eq=False)
class Processor:
    hf: Any  # transformers' processor
    marker: str
    placeholder: int
    call_kwargs: dict[str, Any]
    special: frozenset[int]  # the tokens that never merge with the text beside them


def load(name: str, kwargs: dict[str, Any]) -> Processor:
    """With the PIL back end and no part for video or sound. `kwargs` is `model.processor_kwargs`."""
    return _load(name, json.dumps(kwargs, sort_keys=True))


@lru_cache(maxsize=4)
def _load(name: str, spelled_kwargs: str) -> Processor:
    source = _source(name)
    if source is None:
        raise UserError(f'"{name}" has no {IMAGE_SETTINGS}, which images need. Save its processor into that folder.')
    try:
        return _build(name, source, json.loads(spelled_kwargs))
    except UserError:
        raise
    except Exception as error:  # each processor checks its settings in its own way
        way_out = "Check its processor's files and model.processor_kwargs."
        raise UserError(f'Cannot load the processor of "{name}" ({brief(error)}). {way_out}') from None


def _source(name: str) -> Source | None:
    """The last adapter that has a processor's files, or else the whole model."""
    base, adapters = lineage.trace(name)
    has_files = (s for s in [*adapters[::-1], base] if lineage.find(s, IMAGE_SETTINGS) or lineage.find(s, SETTINGS))
    return next(has_files, None)


def _open(auto_class: Any, source: Source, **kwargs: Any) -> Any:
    return auto_class.from_pretrained(source.name, revision=source.revision, trust_remote_code=False, **kwargs)


def _build(name: str, source: Source, kwargs: dict[str, Any]) -> Processor:
    config = _open(AutoConfig, lineage.trace(name)[0])
    settings, _ = ProcessorMixin.get_processor_dict(source.name, revision=source.revision)
    kind: Any = processor_class_from_name(settings.get("processor_class", "")) or PROCESSOR_MAPPING[type(config)]
    kind = _pixtral() if kind.__name__ == "PixtralProcessor" else kind
    for_images = _image_processor(kind, source).valid_kwargs.__annotations__.keys()
    own = inspect.signature(kind).parameters.keys() - {*kind.get_attributes(), "kwargs"}
    known = (for_images | own) - {"chat_template", "return_tensors", "device"}
    if unknown := sorted(kwargs.keys() - known):
        raise UserError(f"model.processor_kwargs has no key {unknown[0]}. Its keys: {', '.join(sorted(known))}.")
    image_kwargs = {key: value for key, value in kwargs.items() if key in for_images}
    tokenizer = _open(AutoTokenizer, lineage.tokenizer_source(name))
    parts = dict.fromkeys(kind.get_attributes()) | {"tokenizer": tokenizer}
    parts["image_processor"] = _image_processor(
        kind, source, **dict.fromkeys(_displaced(kwargs) & for_images) | image_kwargs
    )
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})  # takes None as a part
    hf = lenient(**parts, **{key: value for key, value in (settings | kwargs).items() if key in own})
    # Some processors have defaults that go before the image processor's settings, unless the call has these too.
    defaults = getattr(hf.valid_processor_kwargs, "_defaults", {}).get("images_kwargs", {})
    overruled = {*defaults, *getattr(hf, "images_kwargs", {})}
    saved = {key: getattr(hf.image_processor, key) for key in getattr(hf.image_processor, CALL_KEYS, ())}
    call_kwargs = saved | {key: value for key, value in image_kwargs.items() if key in overruled}
    special = frozenset(i for i, token in tokenizer.added_tokens_decoder.items() if token.special)
    return Processor(hf, str(hf.image_token), config.image_token_id, call_kwargs, special)


def _displaced(kwargs: dict[str, Any]) -> set[str]:
    """The settings in a file that would go before these."""
    return {"min_pixels", "max_pixels"} - kwargs.keys() if "size" in kwargs else set()


def _image_processor(kind: Any, source: Source, **kwargs: Any) -> Any:
    if kind.__name__ == "Idefics3Processor":  # transformers 5.17 takes its PIL back end for one that needs torchvision
        module = import_module("transformers.models.idefics3.image_processing_pil_idefics3")
        return _open(module.Idefics3ImageProcessorPil, source, **kwargs)
    return _open(AutoImageProcessor, source, backend="pil", **kwargs)


def _pixtral() -> Any:
    """Its module imports torchvision's back end for the sake of one function, which PIL's has too."""
    package = "transformers.models.pixtral"
    wanted, stand_in = f"{package}.image_processing_pixtral", import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules.setdefault(wanted, stand_in)
    try:
        return import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        if sys.modules[wanted] is stand_in:
            del sys.modules[wanted]


def files(name: str, kwargs: dict[str, Any]) -> dict[str, bytes]:
    """The processor's files, to be saved beside the weights. They are copies, but for the settings in `kwargs`."""
    if (source := _source(name)) is None:
        return {}
    found = {file: path.read_bytes() for file in FILES if (path := lineage.find(source, file))}
    if not kwargs:
        return found
    processor = load(name, kwargs)
    hf = processor.hf
    settings = {file: json.loads(found[file]) for file in (SETTINGS, IMAGE_SETTINGS) if file in found}
    for_images = {key: value for key, value in kwargs.items() if key in hf.image_processor.valid_kwargs.__annotations__}
    for written in (settings.get(IMAGE_SETTINGS, {}), settings.get(SETTINGS, {}).get("image_processor", {})):
        written |= for_images | ({CALL_KEYS: sorted(processor.call_kwargs)} if processor.call_kwargs else {})
        for key in _displaced(kwargs):
            written.pop(key, None)
    for key, value in kwargs.items():
        if key in inspect.signature(type(hf)).parameters:
            settings.setdefault(SETTINGS, {})[key] = value
    return found | {file: (json.dumps(value, indent=2) + "\n").encode() for file, value in settings.items()}


def expand(processor: Processor, text: str, images: Sequence[bytes]) -> list[int]:
    """The tokens of a text that has one marker for each image. No start token is added."""
    return _call(processor, text, images)["input_ids"][0].tolist()


def inputs(processor: Processor, ids: Sequence[int], images: Sequence[bytes]) -> dict[str, Tensor]:
    """The arguments of the model's forward, for a batch of one.

    `input_ids` [1, length] ends one token after the last image's last placeholder. A later placeholder was sampled,
    and is a token like any other.
    """
    made = _call(processor, processor.hf.tokenizer.eos_token.join([processor.marker] * len(images)), images)
    tokens = np.asarray(ids, np.int64)
    end = _end_of_images(processor, tokens, made["input_ids"][0].numpy())
    start = torch.tensor(tokens[None, : end + 1])
    types = {name: (start == processor.placeholder).long() for name in TOKEN_TYPES if name in made}
    tensors = {name: value for name, value in made.items() if isinstance(value, Tensor) and name != "attention_mask"}
    return tensors | types | {"input_ids": start}


def _call(processor: Processor, text: str, images: Sequence[bytes]) -> dict[str, Any]:
    try:
        pictures = [[decoded(image) for image in images]]
        kwargs = processor.call_kwargs | {"add_special_tokens": False, "return_tensors": "pt"}
        return dict(processor.hf(text=[text], images=pictures, **kwargs))
    except Exception as error:  # as in `_load`
        way_out = "Check the image and model.processor_kwargs."
        raise UserError(f"The processor cannot take an image ({brief(error)}). {way_out}") from None


def _end_of_images(processor: Processor, ids: np.ndarray, made: np.ndarray) -> int:
    """Find each image's tokens in `ids`. In `made`, which is what they should be, end tokens stand between them."""
    places, seen = np.flatnonzero(ids == processor.placeholder), 0
    between = np.flatnonzero(made == processor.hf.tokenizer.eos_token_id)
    misfit = UserError(
        f"The tokens do not fit the images, of which the processor makes {(made == processor.placeholder).sum()} "
        f"placeholders; the tokens have {len(places)}. Use the model.processor_kwargs with which they were made."
    )
    for after, before in zip([-1, *between], [*between, len(made)], strict=True):
        own = made[after + 1 : before]
        firm = np.flatnonzero(np.isin(own, [*processor.special, processor.placeholder]))
        own = own[firm[0] : firm[-1] + 1]
        inside = np.flatnonzero(own == processor.placeholder)
        if seen + len(inside) > len(places) or (first := places[seen] - inside[0]) < 0:
            raise misfit
        found = ids[first : first + len(own)]
        if not np.array_equal(found, own[: len(found)]):
            raise misfit
        seen += len(inside)
    end = int(places[seen - 1]) + 1
    if end in places:
        raise misfit
    return end
