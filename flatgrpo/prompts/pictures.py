"""A row's images: from what a dataset holds to files, to places in the messages, and to tokens. See docs/images.md."""

import base64
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import datasets
from datasets import Dataset
from PIL import Image

from flatgrpo import images
from flatgrpo.chat.parsing import Message
from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.images import BadImage, Unopened
from flatgrpo.model import loading as models, vision
from flatgrpo.prompts import messages
from flatgrpo.prompts.messages import IMAGE, is_blank

TAG = "<image>"  # where verl's prompts have one
SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path")
MESSAGE_KEYS = {"image", "images", "videos"}  # beside a message's content, as in Ollama
URL = re.compile(r"[a-zA-Z][\w+.-]+://")
QUOTED = re.compile(
    r"""('[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?)(\s+(?=['"]))?"""
)  # and a gap before the next
OR_IGNORE = 'if the column is not for the model, set data.image_column to ""'


@lru_cache(maxsize=4)
def sees(name: str) -> bool:
    """Whether the model has a vision tower, and a processor for it."""
    return bool(vision.processor_files(name, {})) and vision.takes_images(models.load_model_config(name))


def blind(config: Config) -> str:
    return f'"{config.model.name}" takes no images, or lacks its processor\'s files'


def undecoded(dataset: Dataset, column: str) -> Dataset:
    """With the images' files in that column. `datasets` would decode each image whenever its row is read."""
    if dataset.format["type"] == "custom" or not image_features(dataset, column):  # a transform expects PIL images
        return dataset
    dataset = dataset.with_format(**dataset.format)  # a copy. `cast` would write all the rows again.
    for feature in image_features(dataset, column):
        feature.decode = False
    return dataset


def image_features(dataset: Dataset, column: str) -> list[Any]:
    """Those in a column, at any depth. "a.b" may be a key of the dicts in column a."""
    features, (outer, _, key) = dataset.info.features or {}, column.partition(".")
    feature = features[column] if column in features else features.get(outer)
    return within(feature.get(key) if column not in features and isinstance(feature, dict) else feature, datasets.Image)


def within(value: Any, kind: Any) -> list[Any]:
    """All of this kind in a cell or a feature."""
    if isinstance(value, dict | list):
        return [x for each in (value.values() if isinstance(value, dict) else value) for x in within(each, kind)]
    return [value] if isinstance(value, kind) else within(value.feature, kind) if hasattr(value, "feature") else []


def listed(cell: Any, where: str) -> list[Any]:
    """The images in a cell of the image column, each as the dataset gives it."""
    if isinstance(cell, str) and re.match(r"""\s*\[\s*['"{\]]""", cell):  # a list in a CSV file
        cell = messages.data(QUOTED.sub(lambda x: x[1] + "," * bool(x[2]), cell), where, "images")  # numpy's has no ,
    return [source for item in (cell if isinstance(cell, list) else [cell]) if (source := _source(item)) is not None]


def is_meant(source: Any, data_path: str) -> bool:
    """Whether this is meant as an image, if perhaps a bad one. "python:3.11" and 7 are not."""
    if not isinstance(source, str):
        return not isinstance(source, int | float | dict)
    is_named = os.path.splitext(source.strip())[1].lower() in Image.registered_extensions()
    return is_named or bool(source.startswith("data:") or URL.match(source.strip()) or _file(source, data_path))


def marks(config: Config) -> set[str]:
    """What stands for an image or a video in a text."""
    with suppress(UserError):  # text prompts need no processor
        return {TAG, "<video>", vision.load_processor(config.model.name, config.model.processor_kwargs).marker}
    return {TAG, "<video>"}


def unplaced(content: str | list[Message], wanted: set[str]) -> set[str]:
    """Which of these marks and MESSAGE_KEYS a prompt still has after `place`."""
    if isinstance(content, str):
        return {mark for mark in wanted - MESSAGE_KEYS if mark in content}
    asked = [message for message in content if message["role"] != "assistant"]
    keys = {key for key in wanted & MESSAGE_KEYS if any(message.get(key) for message in asked)}
    return keys | unplaced("\n".join(str(message["content"]) for message in asked), wanted)


def _source(item: Any) -> Any:
    """What a part or a struct wraps, or None if it holds nothing."""
    if isinstance(item, dict) and item.keys() & {*SOURCE_KEYS, "type"}:
        return next((found for key in SOURCE_KEYS if (found := _source(item.get(key))) is not None), None)
    return None if is_blank(item) else item


def parts(conversation: list[Message]) -> list[dict[str, Any]]:
    """The image parts that `messages.checked` has set aside."""
    return [part for message in conversation for part in message.get(IMAGE, ())]


def place(conversation: list[Message], column: list[Any] | None) -> tuple[list[Message], list[Any]]:
    """The messages with {"type": "image"} for each image, as templates take them, and the images in that order.

    The column's go to the parts that hold none, or else to the tags in the text, or else before the first question.
    """
    own, texts = parts(conversation), [message["content"] for message in conversation]
    if not own and column is not None:
        roles = [message["role"] for message in conversation]
        texts = [x if role == "assistant" else x.replace(TAG, IMAGE) for x, role in zip(texts, roles, strict=True)]
        if not any(IMAGE in text for text in texts):
            first = roles.index("user") if "user" in roles else 0
            texts[first] = IMAGE * len(column) + texts[first]
        own = [{"type": "image"}] * sum(text.count(IMAGE) for text in texts)
    given, free = column or [], [part.get("index") for part in own if _source(part) is None]
    order = [place if index is None else index for place, index in enumerate(free)]
    if not all(type(index) is int for index in order) or set(order) != set(range(len(given))):
        places = (
            f"places for {len(free)} images" if order == [*range(len(free))] else f"parts with the index {order!r:.80}"
        )
        raise BadImage(f"has {places}, and data.image_column gives it {len(given)}")
    placed = [_with_parts(message, text) for message, text in zip(conversation, texts, strict=True)]
    return placed, [given[order.pop(0)] if source is None else source for source in map(_source, own)]


def _with_parts(message: Message, text: str) -> Message:
    if IMAGE not in text:
        return message
    pieces = filter(None, re.split(f"({IMAGE})", text))
    content = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return {key: value for key, value in message.items() if key != IMAGE} | {"content": content}


def count(conversation: list[Message]) -> int:
    """Of the images that `place` has put into these messages."""
    return sum(part["type"] == "image" for m in conversation if isinstance(m["content"], list) for part in m["content"])


def locate(source: Any, data_path: str) -> bytes | Path:
    """An image's file. A path is relative to the data's folder, or else to the working one. Nothing is fetched."""
    try:
        if isinstance(source, Image.Image):
            return images.encoded(source)
        if isinstance(source, str) and source.startswith("data:"):
            return base64.b64decode(source.partition(";base64,")[2])
    except (OSError, ValueError) as error:
        raise BadImage(f"has an image that cannot be read ({error})") from None
    if isinstance(source, bytes | Unopened):
        return source if isinstance(source, bytes) else source.file
    if not isinstance(source, str):
        raise BadImage(f"has {source!r:.80} as an image. Give a path, bytes or a PIL image; {OR_IGNORE}")
    if path := _file(source, data_path):
        return path
    if URL.match(name := source.strip()) and not name.startswith("file://"):
        raise BadImage(f"has a URL as an image, {name:.80}. Download it, and give its path; {OR_IGNORE}")
    raise BadImage(f"has the image {name!r:.200}, which is no file in {_folder(data_path).absolute()}; {OR_IGNORE}")


def _file(source: str, data_path: str) -> Path | None:
    name = unquote(source.removeprefix("file://")) if source.startswith("file://") else source.strip()
    folder = _folder(data_path)
    paths = (folder / os.path.expanduser(name), folder / name.replace("\\", "/"), Path(name))
    return next(filter(os.path.isfile, paths), None)


def _folder(data_path: str) -> Path:
    data = Path(os.path.expanduser(data_path))
    return data if os.path.isdir(data) else data.parent if os.path.isfile(data) else Path()


def read(sources: Sequence[Any], data_path: str, config: Config) -> tuple[bytes, ...]:
    """The images' files, each of which is whole and within the limit."""
    files = [locate(source, data_path) for source in sources]
    for file in files:
        images.pixels(file, config.data.max_image_pixels, decode=True)
    return tuple(file if isinstance(file, bytes) else file.read_bytes() for file in files)


def encode(text: str, files: Sequence[bytes], config: Config, where: str, exact: bool = True) -> list[int]:
    """The tokens of a text in which the template has marked the images.

    Unless `exact`, more markers may follow those: the model or a tool wrote them, and they are ordinary tokens.
    """
    processor = vision.load_processor(config.model.name, config.model.processor_kwargs)
    tokenizer, marker = processor.hf.tokenizer, processor.marker
    if text.count(marker) < len(files):
        raise UserError(
            f"{where}: the chat template writes {marker} {text.count(marker)} times for {len(files)} images. "
            'Set chat.template to one that reads the parts of a message, and writes it for {"type": "image"}.'
        )
    end = len(marker.join(text.split(marker)[: len(files)])) + len(marker)
    reserved = {marker, tokenizer.convert_ids_to_tokens(processor.placeholder)}
    reserved |= {str(token) for name in ("video_token", "audio_token") if (token := getattr(processor.hf, name, None))}
    cut = len(text) if exact else min([len(text), *(at for x in reserved if (at := text.find(x, end)) >= 0)])
    if stray := [token for token in sorted(reserved) if text[:cut].count(token) > len(files) * (token == marker)]:
        raise BadImage(f"has {stray[0]} in its text, which the model keeps for its images")
    try:
        ids = processor.expand(text[:cut], files)
    except UserError as error:
        raise BadImage(f"cannot be used. {str(error).rstrip('.')}") from None
    if ids[-1] == processor.placeholder:  # one that follows could not be told from the image's
        raise BadImage("ends with an image. Put some text after it")
    return ids + tokenizer.encode(text[cut:], add_special_tokens=False)
