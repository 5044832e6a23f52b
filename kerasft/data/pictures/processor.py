"""What every family's picture processor does, with the settings of `preprocessor_config.json`.

A picture becomes one or several views: itself resized, or its tiles. A view is a grid of square
cells, and the tower makes one token of each cell.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kerasft._internal.errors import InputError

# A height and a width.
Size = tuple[int, int]


class Layout(NamedTuple):
    """What a picture of some size becomes."""

    # It takes the placeholder's place, and has the picture token once for each view.
    text: str
    # Each view's rows and columns of cells.
    grids: Sequence[Size]


class Processor:
    """`spellings` are the tokenizer's own for the tokens that `tokens` names.

    Attributes:
        cell: The pixels along a cell's side.
        most_cells: In a view, if there is a limit that most views come near.
        token: Stands for a cell.
        placeholder: What a chat template writes for a picture.
        marker: The same with any tokens around it, for a template that knows no pictures.
    """

    # transformers' defaults: this family's settings, and its tokens.
    defaults: ClassVar[Mapping[str, Any]]
    tokens: ClassVar[Mapping[str, str]]
    cell: int
    most_cells: int | None = None

    def __init__(self, settings: Mapping[str, Any], spellings: Mapping[str, str]) -> None:
        usual: dict[str, Any] = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255}
        usual |= {"do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        usual |= self.defaults
        self.settings = {
            k: usual[k] if settings.get(k) is None else settings[k] for k in sorted(usual)
        }
        self.spelled = {name: spellings.get(name, token) for name, token in self.tokens.items()}
        self.token = self.placeholder = self.marker = self.spelled["image_token"]
        described = json.dumps([type(self).__name__, self.settings], sort_keys=True)
        self.digest = hashlib.sha256(described.encode()).digest()
        for name, default in usual.items():
            if isinstance(default, bool) and not isinstance(self.settings[name], bool):
                self.refuse(name, "Expected true or false")
        if self.settings["resample"] not in list(Image.Resampling):
            self.refuse("resample", "Expected one of Pillow's filters, from 0 to 5")
        self._scale = self._numbers("rescale_factor", "do_rescale", 1)
        self._mean = self._numbers("image_mean", "do_normalize", 0).astype(np.float32)
        self._spread = self._numbers("image_std", "do_normalize", 1).astype(np.float32)

    def layout(self, height: int, width: int) -> Layout:
        raise NotImplementedError

    def images(self, image: Image.Image) -> list[Image.Image]:
        """Each view's pixels."""
        grids = self.layout(image.height, image.width).grids
        return [self.resized(image, (rows * self.cell, n * self.cell)) for rows, n in grids]

    def cells(self, image: Image.Image) -> NDArray[np.float32]:
        """A view's, row by row, as `[cells, 3 * cell * cell]`. Any pixels left over are dropped."""
        (rows, columns), side = (image.height // self.cell, image.width // self.cell), self.cell
        pixels = np.asarray(image)[: rows * side, : columns * side]
        pixels = pixels.reshape(rows, side, columns, side, 3).transpose(4, 0, 2, 1, 3)
        levels = (np.arange(256) * self._scale[:, None]).astype(np.float32)
        levels = (levels - self._mean[:, None]) / self._spread[:, None]
        values = np.stack([own[channel] for own, channel in zip(levels, pixels, strict=True)], 2)
        return values.reshape(rows * columns, -1)

    def resized(self, image: Image.Image, size: Size) -> Image.Image:
        return image.resize(size[::-1], self.settings["resample"])

    def require_like(self, student: "Processor") -> None:
        """A teacher's tower is given the cells that were made for its student's."""
        own, theirs = ((p.cell, *p._scale, *p._mean, *p._spread) for p in (self, student))
        if type(self) is not type(student) or own != theirs:
            raise InputError(
                "The teacher's picture processor differs from the student's in its family, its "
                "patches, rescale_factor, image_mean or image_std. Choose two sizes of one model."
            )

    def whole(self, name: str, part: str | None = None) -> int:
        """A setting that is a whole number above 0, or that `part` of one."""
        value = self.settings[name]
        value = value.get(part) if part and isinstance(value, Mapping) else None if part else value
        if type(value) is not int or value < 1:
            self.refuse(name, f"Expected {f'{part} with ' if part else ''}a whole number above 0")
        return value

    def require(self, name: str, value: bool) -> None:
        if self.settings[name] != value:
            self.refuse(name, "kerasft does not implement that")

    def refuse(self, name: str, reason: str) -> NoReturn:
        raise InputError(
            f"The picture processor has {name} = {json.dumps(self.settings[name])[:80]}. {reason}. "
            "Change it with --image-processor, or in Python with tokenizer.configure_pictures."
        )

    def _numbers(self, name: str, switch: str, otherwise: float) -> NDArray[np.float64]:
        """One for each channel."""
        value = self.settings[name] if self.settings[switch] else otherwise
        values = value if isinstance(value, list | tuple) else [value] * 3
        if len(values) != 3 or not all(type(each) in (int, float) for each in values):
            self.refuse(name, "Expected a number, or one for each of three channels")
        return np.array(values, np.float64)
