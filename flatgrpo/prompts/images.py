"""A row's images: from what the dataset holds to files, to places in the messages, and to tokens.

An image may be given as a path, bytes, a `data:` URI or a PIL image, in a column or as a part of a message. In every
case the message ends up with a part {"type": "image"}, and the prompt with the bytes of the image's file.
"""

import base64
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import datasets
from datasets import Dataset
from PIL import Image

from flatgrpo.config import ModelConfig
from flatgrpo.errors import UserError, log
from flatgrpo.images import BadImage, Unopened, encoded, pixels
from flatgrpo.model import loading, vision
from flatgrpo.prompts import tables
from flatgrpo.prompts.messages import IMAGE, BadPrompt, Content, Message, as_chat, as_list, data, is_blank
from flatgrpo.prompts.tables import Row, get_cell

if TYPE_CHECKING:
    from flatgrpo.prompts.source import Source

FEW_ROWS = 50  # to read at a time, where they may hold images
CHECK_PIXELS = 300_000_000  # the most that is decoded before a run
TAG = "<image>"  # where verl's prompts have one
IMAGE_KEYS = ("bytes", "image", "image_url", "url", "path")  # under which a part or a struct holds its image
MESSAGE_KEYS = {"image", "images", "videos"}  # beside a message's content, as in Ollama
URL = re.compile(r"[a-zA-Z][\w+.-]+://")
# A quoted text, and the gap between it and the next one
QUOTED = re.compile(r"""('[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?)(\s+(?=['"]))?""")
OR_IGNORE = 'if the column is not for the model, set data.image_column to ""'


class SourceImages:
    """Knows which column of a source holds the images, and finds those of each row."""

    def __init__(self, source: "Source") -> None:
        self.source = source
        self.model_sees = source.encoder.sees_images
        self.why_blind = f'"{source.encoder.model.name}" takes no images, or lacks its processor\'s files'
        path = tables.expanded(source.path)
        self.folder = path.parent if os.path.isfile(path) else path if os.path.isdir(path) else Path()
        self.watched: set[str] = set()  # signs of images that the model does not get, each to be logged once
        self.pixels_counted = 0

        # A column that data.prompt_template writes into the prompt is text.
        self.usual_columns = self._find(*(name for name in ("images", "image") if name not in source.fields))
        self.column = self._choose_column(source.settings.image_column)  # the one whose images the model gets
        self.used_columns = self._find(self.column, source.settings.prompt_column, source.settings.messages_column)
        if self.model_sees:
            for column in self.used_columns:
                source.dataset = _undecoded(source.dataset, column)

    def _find(self, *names: str) -> list[str]:
        return list(filter(None, (self.source.find(name) for name in names if name)))

    def _choose_column(self, wanted: str) -> str:
        """Under "auto", a column without images is left to the rewards, as every column is for a text model."""
        if wanted == "auto":
            found = [name for name in self.usual_columns if self.model_sees and self._holds_images(name)]
            if len(found) > 1:
                raise UserError(
                    f"{self.source.path} has the columns {' and '.join(found)}. Set data.image_column to one."
                )
            return found[0] if found else ""
        column = wanted and self.source.find(wanted, "data.image_column")
        if column and not self.model_sees:
            raise UserError(f"data.image_column is set, but {self.why_blind}. Choose another model.")
        return column or ""

    def _holds_images(self, column: str) -> bool:
        """Judging by the first few rows in which it holds anything."""
        dataset = _undecoded(self.source.dataset, column)
        for first in range(0, len(dataset), FEW_ROWS):
            cells = enumerate(dataset[first : first + FEW_ROWS].get(column, ()), first)
            found = [image for index, cell in cells for image in _listed(cell, self.source.where(index))]
            if found:
                return any(map(self._is_meant_as_image, found))
        return False

    def _is_meant_as_image(self, given: Any) -> bool:
        """A missing file "cat.png" is meant as one. "python:3.11" and 7 are not."""
        if not isinstance(given, str):
            return not isinstance(given, int | float | dict)
        has_extension = os.path.splitext(given.strip())[1].lower() in Image.registered_extensions()
        return has_extension or bool(given.startswith("data:") or URL.match(given.strip()) or self._path(given))

    def log_unused(self) -> None:
        """Log the columns of images that the model does not get. From now on, log signs of others in the rows too."""
        dataset, unused, why = self.source.dataset, list(self.usual_columns), self.why_blind
        if self.model_sees:
            self.watched = {TAG, "<video>"} | MESSAGE_KEYS
            with suppress(UserError):  # text prompts need no processor
                self.watched.add(_processor(self.source.encoder.model).marker)
            for name, cells in dataset[:FEW_ROWS].items():
                is_video = name.strip().lower() in ("video", "videos")
                if is_video or _image_features(dataset, name) or _within(cells, Image.Image | Unopened):
                    unused.append(name)
            unused = [name for name in unused if not any(f"{x}.".startswith(f"{name}.") for x in self.used_columns)]
            used = f'"{self.column}"' if self.column else "no column"
            why = f"it gets no videos, and the images of {used} (see data.image_column)"
        elif self.source.settings.image_column != "auto":
            return
        for name in dict.fromkeys(unused):
            log(f'{self.source.path}: the model does not get the column "{name}", since {why}.')

    def count_pixels(self, content: Content, row: Row, where: str) -> int:
        """Of a row's images, for the check before a run. It decodes the first ones, and reads headers after that."""
        total = 0
        for file in self._locate_all(content, row, where)[1]:
            total += self._pixels(file, decode=self.pixels_counted < CHECK_PIXELS)
        self.pixels_counted += total
        return total

    def read(self, content: Content, row: Row, where: str) -> tuple[Content, tuple[bytes, ...]]:
        """The content with a part for each image, and the images' files, which are whole and within the limit."""
        content, files = self._locate_all(content, row, where)
        for file in files:
            self._pixels(file, decode=True)
        return content, tuple(file if isinstance(file, bytes) else file.read_bytes() for file in files)

    def for_rewards(self, files: Sequence[bytes], row: Row) -> Any:
        """The image column as the user's functions get it: one image or None, unless the column holds lists."""
        opened = list(map(Unopened, files))
        if len(opened) > 1 or isinstance(get_cell(row, self.column), list) or self.column.strip().lower() == "images":
            return opened
        return opened[0] if opened else None

    def _pixels(self, file: bytes | Path, decode: bool) -> int:
        try:
            return pixels(file, self.source.settings.max_image_pixels, decode)
        except BadImage as error:
            raise BadPrompt(str(error)) from None

    def _locate_all(self, content: Content, row: Row, where: str) -> tuple[Content, list[bytes | Path]]:
        found: list[Any] = []
        if self.column or parts(content):
            if not self.model_sees:
                raise UserError(
                    f"{where} has content that is not text: {parts(content)[0]!r:.80}, and {self.why_blind}. "
                    "Remove that part, or choose another model."
                )
            in_column = _listed(get_cell(row, self.column), where) if self.column else None
            content, found = _place(as_chat(content), in_column)
        if self.watched:
            self._log_unplaced(content, where)
        return content, list(map(self._locate, found))

    def _log_unplaced(self, content: Content, where: str) -> None:
        """Log the markers and message keys that still stand for an image or a video once the images are placed."""
        asked = [message for message in as_chat(content) if message["role"] != "assistant"]
        text = "\n".join([str(message["content"]) for message in asked])
        keys = [key for message in asked for key in message if message[key]]
        for sign in sorted(self.watched):
            if sign in (keys if sign in MESSAGE_KEYS else text):
                self.watched.remove(sign)
                what = f'a message with the key "{sign}"' if sign in MESSAGE_KEYS else f"{sign} in its text"
                log(
                    f"{where} is the first with {what}, for which the model gets no image or video. "
                    "Give images in data.image_column, or as parts of the content."
                )

    def _locate(self, given: Any) -> bytes | Path:
        """An image's file. Nothing is fetched."""
        try:
            if isinstance(given, Image.Image):
                return encoded(given)
            if isinstance(given, str) and given.startswith("data:"):
                return base64.b64decode(given.partition(";base64,")[2])
        except (OSError, ValueError) as error:
            raise BadPrompt(f"has an image that cannot be read ({error})") from None
        if isinstance(given, bytes | Unopened):
            return given if isinstance(given, bytes) else given.file
        if not isinstance(given, str):
            raise BadPrompt(f"has {given!r:.80} as an image. Give a path, bytes or a PIL image; {OR_IGNORE}")
        if path := self._path(given):
            return path
        name = given.strip()
        if URL.match(name) and not name.startswith("file://"):
            raise BadPrompt(f"has a URL as an image, {name:.80}. Download it, and give its path; {OR_IGNORE}")
        raise BadPrompt(f"has the image {name!r:.200}, which is no file in {self.folder.absolute()}; {OR_IGNORE}")

    def _path(self, given: str) -> Path | None:
        """A path is relative to the data's folder, or else to the working one."""
        name = unquote(given.removeprefix("file://")) if given.startswith("file://") else given.strip()
        paths = self.folder / tables.expanded(name), self.folder / name.replace("\\", "/"), Path(name)
        return next(filter(os.path.isfile, paths), None)


def _undecoded(dataset: Dataset, column: str) -> Dataset:
    """With the images' files in that column. `datasets` would decode each image whenever its row is read."""
    if dataset.format["type"] == "custom" or not _image_features(dataset, column):  # a transform expects PIL images
        return dataset
    dataset = dataset.with_format(**dataset.format)  # a copy. `cast` would write all the rows again.
    for feature in _image_features(dataset, column):
        feature.decode = False
    return dataset


def _image_features(dataset: Dataset, column: str) -> list[Any]:
    """Those in a column, at any depth. "a.b" may be a key of the dicts in column a."""
    features = dataset.info.features or {}
    outer, _, key = column.partition(".")
    feature = features.get(column, features.get(outer))
    if column not in features and isinstance(feature, dict):
        feature = feature.get(key)
    return _within(feature, datasets.Image)


def _within(value: Any, kind: Any) -> list[Any]:
    """All of this kind in a cell or a feature."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [found for item in value for found in _within(item, kind)]
    if hasattr(value, "feature"):
        return _within(value.feature, kind)
    return [value] if isinstance(value, kind) else []


def _listed(cell: Any, where: str) -> list[Any]:
    """The images in a cell of the image column, each as the dataset gives it."""
    if isinstance(cell, str) and re.match(r"""\s*\[\s*['"{\]]""", cell):  # a list in a CSV file
        with_commas = QUOTED.sub(lambda match: f"{match[1]}," if match[2] else match[1], cell)  # numpy writes none
        cell = data(with_commas, where, "images")
    return [image for image in map(_unwrap, as_list(cell)) if image is not None]


def _unwrap(item: Any) -> Any:
    """The image in a part or a struct, or None if it holds nothing."""
    if isinstance(item, dict) and item.keys() & {*IMAGE_KEYS, "type"}:
        inner = (_unwrap(item.get(key)) for key in IMAGE_KEYS)
        return next((image for image in inner if image is not None), None)
    return None if is_blank(item) else item


def parts(content: Content) -> list[dict[str, Any]]:
    """The image parts that `messages.parse` has set aside."""
    return [] if isinstance(content, str) else [part for message in content for part in message.get(IMAGE, ())]


def _place(conversation: list[Message], column: list[Any] | None) -> tuple[list[Message], list[Any]]:
    """The messages with {"type": "image"} for each image, as templates take them, and the images in that order.

    The column's go to the parts that hold none, or else to the tags in the text, or else before the first question.
    """
    own, texts = parts(conversation), [message["content"] for message in conversation]
    if not own and column is not None:
        roles = [message["role"] for message in conversation]
        texts = [x if role == "assistant" else x.replace(TAG, IMAGE) for x, role in zip(texts, roles, strict=True)]
        if IMAGE not in "".join(texts):
            first = roles.index("user") if "user" in roles else 0
            texts[first] = IMAGE * len(column) + texts[first]
        own = [{"type": "image"}] * "".join(texts).count(IMAGE)

    # An empty part takes the image that its "index" names, or else the one that matches its own position.
    given, empty = column or [], [part for part in own if _unwrap(part) is None]
    order = [position if part.get("index") is None else part["index"] for position, part in enumerate(empty)]
    if not all(type(index) is int for index in order) or set(order) != set(range(len(given))):
        in_order = order == list(range(len(order)))
        places = f"places for {len(order)} images" if in_order else f"parts with the index {order!r:.80}"
        raise BadPrompt(f"has {places}, and data.image_column gives it {len(given)}")
    found = [given[order.pop(0)] if image is None else image for image in map(_unwrap, own)]
    return list(map(_with_parts, conversation, texts)), found


def _with_parts(message: Message, text: str) -> Message:
    if IMAGE not in text:
        return message
    pieces = filter(None, re.split(f"({IMAGE})", text))
    content = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return {key: value for key, value in message.items() if key != IMAGE} | {"content": content}


def count(conversation: list[Message]) -> int:
    """Of the images in messages that a `Source` has read."""
    return sum(x["content"].count({"type": "image"}) for x in conversation if isinstance(x["content"], list))


def sees_images(name: str) -> bool:
    """Whether the model has a vision tower, and a processor for it."""
    return bool(vision.processor_files(name, {})) and vision.takes_images(loading.load_model_config(name))


def _processor(model: ModelConfig) -> vision.Processor:
    return vision.load_processor(model.name, model.processor_kwargs)


def encode(model: ModelConfig, text: str, files: Sequence[bytes], where: str, exact: bool) -> list[int]:
    """The tokens of a text in which the template has marked the images.

    Unless `exact`, more markers may follow those: the model or a tool wrote them, and they are ordinary tokens.
    """
    processor = _processor(model)
    tokenizer, marker = processor.hf.tokenizer, processor.marker
    if text.count(marker) < len(files):
        raise UserError(
            f"{where}: the chat template writes {marker} {text.count(marker)} times for {len(files)} images. "
            'Set chat.template to one that reads the parts of a message, and writes it for {"type": "image"}.'
        )
    others = filter(None, (getattr(processor.hf, name, None) for name in ("video_token", "audio_token")))
    reserved = sorted({marker, tokenizer.convert_ids_to_tokens(processor.placeholder), *map(str, others)})

    # The processor gets the text up to the first reserved token after the last image.
    cut = len(text)
    if not exact:
        after_images = text.split(marker, len(files))[-1]
        cut -= len(after_images) - len(re.split("|".join(map(re.escape, reserved)), after_images)[0])
    for token in reserved:
        if text[:cut].count(token) > (len(files) if token == marker else 0):
            raise BadPrompt(f"has {token} in its text, which the model keeps for its images")
    try:
        ids = processor.expand(text[:cut], files)
    except UserError as error:
        raise BadPrompt(f"cannot be used. {str(error).rstrip('.')}") from None
    if ids[-1] == processor.placeholder:  # one that follows could not be told from the image's
        raise BadPrompt("ends with an image. Put some text after it")
    return ids + tokenizer.encode(text[cut:], add_special_tokens=False)
