"""A row's images: from what the dataset holds to files, to places in the messages, and to tokens.

An image may be given as a path, bytes, base64, a `data:` URI or a PIL image, in a column or as a part of a message. In
every case the message ends up with a part {"type": "image"}, and the prompt with the bytes of the image's file.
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
from PIL import Image

from flatgrpo.errors import UserError, log
from flatgrpo.images import BadImage, Unopened, encoded, pixels
from flatgrpo.model.vision import Processor
from flatgrpo.prompts import tables
from flatgrpo.prompts.messages import IMAGE, BadPrompt, Content, Message, as_chat, as_list, data, is_blank
from flatgrpo.prompts.tables import Row, get_cell

if TYPE_CHECKING:
    from flatgrpo.prompts.source import Source

TAG = "<image>"  # where verl's prompts have one
IMAGE_KEYS = ("bytes", "image", "image_url", "url", "path")  # under which a part or a struct holds its image
SIZE_KEYS = ("max_pixels", "min_pixels", "resized_height", "resized_width")  # with which verl resizes one
MESSAGE_KEYS = {"image", "images", "videos"}  # beside a message's content, as in Ollama
# A quoted text, and the gap between it and the next one
QUOTED = re.compile(r"""('[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?)(\s+(?=['"]))?""")
# How a file of each of our formats begins in base64
BASE64_IMAGE = re.compile(r"\s*(?:iVBORw0K|/9j/|UklGR|R0lGOD|Qk[0-3]|SUkq|TU0A|UD[EIMQUY]K|AAAA..Z0eX)[\w+/]{24}")
File = bytes | Path


class SourceImages:
    """Knows which column of a source holds the images, and finds those of each row."""

    def __init__(self, source: "Source") -> None:
        self.source = source
        self.model_sees = source.encoder.sees_images
        self.why_blind = f'"{source.encoder.model.name}" takes no images, or lacks its processor\'s files'
        path = tables.expanded(source.path)
        self.folder = path.parent if os.path.isfile(path) else path  # what image paths are relative to
        self.watched: set[str] = set()  # signs of images that the model does not get, each to be logged once

        # A column that data.prompt_template writes into the prompt is text.
        usual = [source.find(name) for name in ("images", "image") if name not in source.fields]
        self.usual_columns = list(filter(None, usual))
        self.column = self._choose_column()  # the one whose images the model gets, or ""
        self.used_columns = self.column, source.find(source.column)
        if self.model_sees:
            source.dataset = undecoded(source.dataset, self.used_columns)

    def _choose_column(self) -> str:
        """Under "auto", a column without images is left to the rewards, as every column is for a text model."""
        source = self.source
        if source.settings.image_column == "auto":
            found = [name for name in self.usual_columns if self.model_sees and self._holds_images(name)]
            if len(found) > 1:
                raise UserError(f"{source.path} has the columns {' and '.join(found)}. Set data.image_column to one.")
            return found[0] if found else ""
        if source.settings.image_column and not self.model_sees:
            raise UserError(f"data.image_column is set, but {self.why_blind}. Choose another model.")
        return source.column_of("image_column")

    def _holds_images(self, column: str) -> bool:
        """Judging by the first few values in it."""
        dataset, found = undecoded(self.source.dataset, [column]), []
        for index, row in tables.rows(dataset, range(len(dataset))):
            found += _listed(row.get(column), self.source.where(index))
            if len(found) >= tables.FEW_ROWS:
                break
        return any(map(self._is_meant_as_image, found))

    def _is_meant_as_image(self, given: Any) -> bool:
        """A missing file "cat.png" is meant as one. "python:3.11" and 7 are not."""
        if not isinstance(given, str):
            return not isinstance(given, int | float | dict)
        has_extension = given.strip().lower().endswith(tuple(Image.registered_extensions()))
        is_encoded = re.match(r"\s*(data:|[\w+.-]+://)", given) or BASE64_IMAGE.match(given)
        return has_extension or bool(is_encoded or self._path(given))

    def log_unused(self) -> None:
        """Log the columns of images that the model does not get. From now on, log signs of others in the rows too."""
        dataset, unused, why = self.source.dataset, set(self.usual_columns), self.why_blind
        if self.model_sees:
            self.watched = {TAG, "<video>"} | MESSAGE_KEYS
            with suppress(UserError):  # text prompts need no processor
                self.watched.add(self.source.encoder.processor().marker)
            for name, cells in dataset[: tables.FEW_ROWS].items():
                if name.lower() in ("video", "videos") or _images_in([dataset.features.get(name), cells]):
                    unused.add(name)
            for name in self.used_columns:
                unused -= {name, name.partition(".")[0]}
            why = f"it gets no videos, and only the images of data.image_column ({self.column or 'none'})"
        elif self.source.settings.image_column != "auto":
            return
        for name in sorted(unused):
            log(f'{self.source.path}: the model does not get the column "{name}", since {why}.')

    def locate(self, content: Content, row: Row, where: str) -> tuple[Content, list[File]]:
        """The content with a part for each image, and the images' files."""
        found: list[Any] = []
        if self.column or parts(content):
            if not self.model_sees:
                raise UserError(
                    f"{where} has content that is not text: {parts(content)[0]!r:.80}, and {self.why_blind}. "
                    "Remove that part, or choose another model."
                )
            content = as_chat(content)
            if self.column:
                found = _listed(get_cell(row, self.column), where)
                if not parts(content):
                    _add_parts(content, len(found))
            found = _place(content, found)
        if self.watched:
            self._log_unplaced(content, where)
        return content, list(map(self._file, found))

    def count_pixels(self, files: list[File], decode: bool) -> int:
        """It raises `BadPrompt` for an image that is too large or broken. Without `decode`, only headers are read."""
        try:
            return sum([pixels(file, self.source.settings.max_image_pixels, decode) for file in files])
        except BadImage as error:
            raise BadPrompt(str(error)) from None

    def for_rewards(self, files: Sequence[bytes], row: Row) -> Any:
        """The image column as the user's functions get it: one image or None, unless the column holds lists."""
        opened = list(map(Unopened, files))
        if len(opened) > 1 or isinstance(get_cell(row, self.column), list) or self.column.lower() == "images":
            return opened
        return opened[0] if opened else None

    def _log_unplaced(self, content: Content, where: str) -> None:
        """Log the markers and message keys that still stand for an image or a video once the images are placed."""
        for message in as_chat(content):
            text = str(message["content"])
            for sign in sorted(self.watched):
                if message["role"] != "assistant" and (message.get(sign) if sign in MESSAGE_KEYS else sign in text):
                    self.watched.remove(sign)
                    log(
                        f'{where} is the first with "{sign}" in a message, for which the model gets no image or video. '
                        "Give images in data.image_column, or as parts of the content."
                    )

    def _file(self, given: Any) -> File:
        """Nothing is fetched."""
        if (file := _in_memory(given)) is not None:
            return file
        if isinstance(given, str) and (path := self._path(given)):
            return path
        raise BadPrompt(
            f"has {given!r:.200} as an image, which is no file in the data's folder or the working one, and no whole "
            "data: URI. Give a path, bytes or a PIL image, and download a URL first; if the column is not for the "
            'model, set data.image_column to ""'
        )

    def _path(self, given: str) -> Path | None:
        """A path is relative to the data's folder, or else to the working one."""
        name = unquote(given.removeprefix("file://")) if given.startswith("file://") else given.strip()
        paths = self.folder / tables.expanded(name), self.folder / name.replace("\\", "/"), Path(name)
        return next(filter(os.path.isfile, paths), None)


def undecoded(dataset: datasets.Dataset, columns: Sequence[str]) -> datasets.Dataset:
    """With the images' files in those columns. `datasets` would decode each image whenever its row is read."""
    if dataset.format["type"] != "custom":  # a transform expects PIL images
        dataset = dataset.with_format(**dataset.format)  # a copy. `cast` would write all the rows again.
        for feature in _images_in([get_cell(dataset.info.features, column) for column in columns]):
            feature.decode = False
    return dataset


def _images_in(value: Any) -> list[Any]:
    """The images in a cell, or the `datasets.Image` features in a feature, at any depth."""
    match value:
        case dict():
            return _images_in(list(value.values()))
        case list():
            return [found for item in value for found in _images_in(item)]
        case object(feature=inner):  # a feature for lists
            return _images_in(inner)
    return [value] if isinstance(value, Image.Image | Unopened | datasets.Image) else []


def _listed(cell: Any, where: str) -> list[Any]:
    """The images in a cell of the image column, each as the dataset gives it."""
    if isinstance(cell, str) and re.match(r"""\s*\[\s*['"{\]]""", cell):  # a list in a CSV file
        with_commas = QUOTED.sub(lambda match: f"{match[1]}," if match[2] else match[1], cell)  # numpy writes none
        cell = data(with_commas, where, "images")
    for item in as_list(cell):
        sizes = [key for key in SIZE_KEYS if isinstance(item, dict) and item.get(key) is not None]
        if sizes:
            raise UserError(
                f'{where} has an image with the key "{sizes[0]}". Remove it. '
                "Sizes are set for all images at once, in model.processor_kwargs."
            )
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


def _add_parts(conversation: list[Message], count: int) -> None:
    """Make an empty image part of each <image> in the text. If there is none, `count` open the first question."""
    asked = [message for message in conversation if message["role"] != "assistant"]
    if not any(TAG in message["content"] for message in asked):
        first = next((message for message in asked if message["role"] == "user"), conversation[0])
        first["content"] = TAG * count + first["content"]
    for message in asked:
        message[IMAGE] = [{"type": "image"}] * message["content"].count(TAG)
        message["content"] = message["content"].replace(TAG, IMAGE)


def _place(conversation: list[Message], in_column: list[Any]) -> list[Any]:
    """Put {"type": "image"} into the content for each image, as templates take them. Returns the images in order.

    An empty part takes the column's image that its "index" names, or else the one that matches its own position.
    """
    own = parts(conversation)
    empty = [part for part in own if _unwrap(part) is None]
    order = [part.get("index", position) for position, part in enumerate(empty)]
    if not all(isinstance(index, int) for index in order) or set(order) != set(range(len(in_column))):
        raise BadPrompt(
            f"has places for {len(order)} images, with the indices {order!r:.80}, and data.image_column gives it "
            f"{len(in_column)}"
        )
    for message in conversation:
        if message.pop(IMAGE, None):
            pieces = filter(None, re.split(f"({IMAGE})", message["content"]))
            message["content"] = [{"type": "image"} if x == IMAGE else {"type": "text", "text": x} for x in pieces]
    return [in_column[order.pop(0)] if image is None else image for image in map(_unwrap, own)]


def count(conversation: list[Message]) -> int:
    """Of the images in messages that a `Source` has read."""
    return sum(as_list(message["content"]).count({"type": "image"}) for message in conversation)


def take(conversation: list[Message], max_pixels: int) -> tuple[bytes, ...]:
    """Place the images of messages that come during an episode, and return their files. No path or URL is opened."""
    files = []
    for given in _place(conversation, []):
        file = _in_memory(given)
        if file is None:
            raise BadPrompt(f"has {given!r:.80} as an image. Give the image itself, such as in a data: URI")
        try:
            pixels(file, max_pixels, decode=True)
        except BadImage as error:
            raise BadPrompt(str(error)) from None
        files.append(file)
    return tuple(files)


def _in_memory(given: Any) -> bytes | None:
    match given:
        case bytes(file) | Unopened(file):
            return file
        case Image.Image():
            return encoded(given)
        case str() if given.startswith("data:") or BASE64_IMAGE.match(given):
            with suppress(ValueError):
                return base64.b64decode(given.rpartition(";base64,")[2])
    return None


def reserved(processor: Processor) -> str:
    """The pattern of the tokens that a processor takes for the place of an image, a video or a sound."""
    named = [getattr(processor.hf, name, None) for name in ("video_token", "audio_token")]
    placeholder = processor.hf.tokenizer.convert_ids_to_tokens(processor.placeholder)
    return "|".join(re.escape(str(token)) for token in [processor.marker, placeholder, *named] if token)


def encode(processor: Processor, text: str, files: Sequence[bytes], where: str, exact: bool) -> list[int]:
    """The tokens of a text in which the template has marked the images.

    Unless `exact`, more markers may follow those: the model or a tool wrote them, and they are ordinary tokens.
    """
    tokenizer, marker = processor.hf.tokenizer, processor.marker
    if text.count(marker) < len(files):
        raise UserError(
            f"{where}: the chat template writes {marker} {text.count(marker)} times for {len(files)} images. "
            'Set chat.template to one that reads the parts of a message, and writes it for {"type": "image"}.'
        )

    rest = ""  # from the first reserved token after the last image on. The processor does not get it.
    for position, token in enumerate(re.finditer(reserved(processor), text)):
        if position == len(files) and not exact:
            rest = text[token.start() :]
            break
        if position == len(files) or token[0] != marker:
            raise BadPrompt(f"has {token[0]} in its text, which the model keeps for its images")
    try:
        ids = processor.expand(text.removesuffix(rest), files)
    except UserError as error:
        raise BadPrompt(f"cannot be used. {str(error).rstrip('.')}") from None
    if ids[-1] == processor.placeholder:  # one that follows could not be told from the image's
        raise BadPrompt("ends with an image. Put some text after it")
    return ids + tokenizer.encode(rest, add_special_tokens=False)
