"""Images travel as the bytes of their files. Here they become pixels, in the same way for all who read them."""

import io
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from flatgrpo.errors import brief

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")  # not EPS, for which Pillow runs a program
LOSSLESS = dict.fromkeys(("1", "L", "LA", "P", "RGB", "RGBA", "I;16"), "PNG")  # a format for each of Pillow's modes
LOSSLESS |= dict.fromkeys(("I", "I;16B", "F", "CMYK"), "TIFF")


class BadImage(Exception):
    """Its message goes on from "The prompt of row 7"."""


@dataclass(frozen=True)
class Unopened:
    """An image in a column. The user's functions get deep copies of what they ask for, and its copy is a PIL image."""

    file: bytes = field(repr=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> Image.Image:
        return upright(self.file)


def pixels(file: bytes | Path, limit: int, decode: bool = False) -> int:
    """How many an image has, by its header. If they are within the limit, `decode` tries the rest of the file too."""
    try:
        with _opened(file) as image:
            (width, height), unscaled = image.size, image.mode == "F"
            if decode and width * height <= limit:
                image.load()
                unscaled |= image.mode == "I" and bool((np.asarray(image) >> 16).any())
    except Exception as error:  # Pillow's readers share no error type
        formats = ", ".join(FORMATS)
        raise BadImage(f"has an image that is broken, or in none of the formats {formats} ({brief(error)})") from None
    if width * height > limit:
        raise BadImage(f"has an image of {width} x {height} pixels, more than data.max_image_pixels ({limit:,})")
    if unscaled:
        raise BadImage("has an image of floats, or of values outside 0 to 65,535. Save it with 8 or 16 bits a channel")
    return width * height


def decoded(file: bytes) -> Image.Image:
    return _plain(_opened(file))


def upright(file: bytes) -> Image.Image:
    """In the file's own mode. Unless it may need turning, it is decoded only once its pixels are used."""
    image = _opened(file)
    return _turned(image) if "exif" in image.info else image


def encoded(image: Image.Image) -> bytes:
    """As a file in the image's own mode, which decodes to the same pixels as the file that the image came from."""
    file = io.BytesIO()
    with suppress(OSError):  # Pillow reads its file only now. If that is broken, ours is empty, which `pixels` reports.
        image = _turned(image) if image.mode in LOSSLESS else _plain(image)
        image.save(file, LOSSLESS[image.mode], compress_level=1)
    return file.getvalue()


def _opened(file: bytes | Path) -> Image.Image:
    return Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=FORMATS)


def _turned(image: Image.Image) -> Image.Image:
    """As its EXIF block says. If that cannot be read, as it is stored."""
    image.load()  # so that broken pixels still raise
    try:
        return ImageOps.exif_transpose(image)
    except Exception:  # Pillow has no one type for these
        image.info.pop("exif", None)
        return image


def _plain(image: Image.Image) -> Image.Image:
    """Upright and in RGB, with white behind what is transparent. Of an animation, the first frame."""
    image = _turned(image)
    if image.mode.startswith("I"):  # `convert` would turn all above 255 white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
