"""Models that take images: run the vision tower once, and give the language model any part of what it made.

The model's own forward turns a prompt and its images into the arguments of its language model. We stop it there and
keep those. A segment then gets its slice of them, and later tokens are plain text at shifted positions.

Axes: L a prompt's tokens up to the end of its images, T tokens of a pass, A axes of the rotary positions.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from flatgrpo.errors import UserError
from flatgrpo.model import attention, processors

DEEP, DEEP_MASK = "deepstack_visual_embeds", "visual_pos_masks"  # Qwen3-VL adds features to its first layers too


@dataclass
class Features:
    is_image: Tensor  # [L]
    embeddings: Tensor  # [L, hidden]
    positions: Tensor | None  # [A, 1, L]; None if they just count the tokens
    deep: list[Tensor]  # each [placeholders, hidden]


@dataclass(eq=False)
class Picture:
    """A prompt's images, for all the rows and segments that share them."""

    ids: Sequence[int]  # from position 0 to the end of the images, or further
    images: Sequence[bytes]
    length: int | None = None  # L, known once it has been encoded
    shift: int = 0  # of the rotary positions after that: an image takes fewer positions than tokens
    features: Features | None = None  # without gradient; whoever made the picture lets them go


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
    vars(model)["flatgrpo_processor"] = name, kwargs


def processor_of(model: PreTrainedModel) -> processors.Processor:
    if not takes_images(model.config):
        raise UserError(f'There are images, but "{model.name_or_path}" takes none. Use a model that does.')
    return processors.load(*vars(model).get("flatgrpo_processor", (model.name_or_path, {})))


def forward_inputs(model: PreTrainedModel, picture: Picture) -> dict[str, Tensor]:
    """For the model's own forward on the first L tokens."""
    made, dtype = processors.inputs(processor_of(model), picture.ids, picture.images), _dtype(model)
    return {name: x.to(model.device, dtype if x.is_floating_point() else None) for name, x in made.items()}


def _dtype(model: PreTrainedModel) -> torch.dtype:
    return next(model.get_input_embeddings().parameters()).dtype


@contextmanager
def whole_inputs(model: PreTrainedModel, tokens: Tensor, picture: Picture | None) -> Iterator[dict[str, Tensor]]:
    """For the model's own forward on tokens [1, T]. Only the embedding gets to see a sampled placeholder."""
    if picture is None:
        yield {"input_ids": tokens}
        return
    inputs = forward_inputs(model, picture)
    length, placeholder = inputs["input_ids"].shape[1], processor_of(model).placeholder
    later = torch.arange(tokens.shape[1], device=tokens.device) >= length
    tokens = torch.where(later, attention.as_embedded(model, tokens), tokens)
    sampled = later & (tokens == placeholder)
    inputs |= {
        name: F.pad(inputs[name], (0, tokens.shape[1] - length)) for name in processors.TOKEN_TYPES if name in inputs
    }

    def put_back(_: nn.Module, arguments: tuple[Tensor]) -> Tensor | None:
        return arguments[0].masked_fill(sampled, placeholder) if arguments[0].shape[1:] == tokens.shape[1:] else None

    with model.get_input_embeddings().register_forward_pre_hook(put_back):
        yield inputs | {"input_ids": tokens.masked_fill(sampled, 0 if placeholder else 1)}


class _Reached(Exception):
    pass


def encode(model: PreTrainedModel, picture: Picture) -> Features:
    inputs, found = forward_inputs(model, picture), {}

    def stop(_: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        found.update(kwargs)
        raise _Reached

    hook = attention.language_model(model).register_forward_pre_hook(stop, with_kwargs=True)
    with hook, suppress(_Reached):
        model(**inputs, use_cache=False)
    known = ("inputs_embeds", "position_ids", DEEP, DEEP_MASK)
    if other := [
        name for name, x in found.items() if name not in known and isinstance(x, Tensor | dict | list | tuple)
    ]:
        raise NotImplementedError(f"its language model gets {other[0]} with them")
    positions, picture.length = found.get("position_ids"), inputs["input_ids"].shape[1]
    picture.shift = 0 if positions is None else int(positions.max()) + 1 - picture.length
    is_image = inputs["input_ids"][0] == processor_of(model).placeholder
    return Features(is_image, found["inputs_embeds"][0], positions, found.get(DEEP) or [])


def given(
    model: PreTrainedModel, tokens: Tensor, positions: Tensor, runs: Sequence[tuple[Picture | None, int, int]]
) -> dict[str, Any] | None:
    """What the language model needs for tokens and positions [1, T], which are runs of (picture, start, length)."""
    if not any(picture for picture, _, _ in runs):
        return None
    learns = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in tower_parameters(model))
    embeddings, positions = model.get_input_embeddings()(tokens).clone(), positions.clone()
    is_image, deep, at = torch.zeros_like(tokens, dtype=torch.bool), [], 0
    for picture, start, size in runs:
        if picture and (picture.length is None or start < picture.length):
            if not learns and picture.features is None:
                with torch.no_grad():
                    picture.features = encode(model, picture)
            features = encode(model, picture) if learns else picture.features
            assert features is not None and picture.length is not None
            inside = slice(start, min(start + size, picture.length))
            here, mask = slice(at, at + inside.stop - start), features.is_image[inside]
            is_image[0, here] = mask
            embeddings[0, here][mask] = features.embeddings[inside][mask].to(embeddings.dtype)
            first = int(features.is_image[:start].sum())
            deep.append([x[first : first + int(mask.sum())] for x in features.deep])
        else:
            features = None
        positions[..., at : at + size] += picture.shift if picture else 0
        if features and features.positions is not None:
            positions = positions.expand(*features.positions.shape[:-1], -1).clone()
            positions[..., here] = features.positions[..., inside]
        at += size
    extra = {DEEP: list(map(torch.cat, zip(*deep, strict=True))), DEEP_MASK: is_image} if any(deep) else {}
    return {"input_ids": None, "inputs_embeds": embeddings, "position_ids": positions} | extra
