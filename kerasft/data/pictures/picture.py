"""A picture that has been checked once, and is read again whenever a step needs its pixels."""

import io
import struct
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from kerasft._internal.errors import brief
from kerasft.data.attachments import Attachment
from kerasft.data.sources.base import BadRowError

# Pillow knows more, and opens some of those by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
MOST_PIXELS = 2**26
_FAULTS = OSError, ValueError, SyntaxError, EOFError, struct.error
# The values of EXIF's orientation that turn a picture on its side.
_SIDEWAYS = (5, 6, 7, 8)
_THUMBNAIL = 192


@dataclass(frozen=True, eq=False)
class Picture(Attachment):
    kind, forms = "picture", "a path, its bytes, a data URL or a PIL image"
    # Upright.
    height: int
    width: int

    @classmethod
    def of(cls, value: Any, name: str, folder: Path | None) -> "Picture":
        """`name` is the field's. Paths start from `folder`, and without one are refused."""
        if isinstance(value, Picture):
            return value
        value = _encoded(value, name) if isinstance(value, Image.Image) else value
        with cls._opened(value, name, folder) as ((name, digest, readers), content):
            return cls(name, digest, readers, *_checked_size(content, name))

    def pixels(self) -> Image.Image:
        """Upright, in 8-bit RGB."""
        return _as_rgb(Image.open(io.BytesIO(self.content()), formats=_FORMATS))

    def thumbnail(self) -> Image.Image:
        (image := self.pixels()).thumbnail((_THUMBNAIL, _THUMBNAIL))
        return image


def _encoded(image: Image.Image, name: str) -> bytes:
    _require_usable(image, name)
    try:
        _as_rgb(image).save(content := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
    except AssertionError:
        raise BadRowError(
            f"{name} was closed before it was read.\nExpected an open picture, or its path."
        ) from None
    except _FAULTS as error:
        raise _broken(name, error) from None
    return content.getvalue()


def _checked_size(content: bytes, name: str) -> tuple[int, int]:
    """It is decoded, so that a broken one shows before training does."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        _require_usable(image, name)
        is_sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
        # Pillow reports a TIFF's size as it will be once it is turned.
        size = image.size if is_sideways and image.format != "TIFF" else image.size[::-1]
        image.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
        image.load()
    except Image.DecompressionBombError:
        raise _enormous(name, "far too many") from None
    except UnidentifiedImageError:
        raise BadRowError(
            f"{name} is not a picture that kerasft reads.\nExpected one of {', '.join(_FORMATS)}."
        ) from None
    except BadRowError:
        raise
    except _FAULTS as error:
        raise _broken(name, error) from None
    return size


def _require_usable(image: Image.Image, name: str) -> None:
    if not 0 < image.width * image.height <= MOST_PIXELS:
        raise _enormous(name, f"{image.width:,} by {image.height:,}")
    if image.mode == "F":
        raise BadRowError(
            f"{name} has floating-point pixels, of no known range.\nExpected 8 or 16 bits."
        )


def _enormous(name: str, size: str) -> BadRowError:
    return BadRowError(f"{name} has {size} pixels.\nExpected from 1 to {MOST_PIXELS:,}: resize it.")


def _broken(name: str, error: Exception) -> BadRowError:
    return BadRowError(f"{name} is a broken picture ({brief(error)}).\nExpected a whole one.")


def _as_rgb(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip 16 bits, and show what is behind transparent pixels."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
