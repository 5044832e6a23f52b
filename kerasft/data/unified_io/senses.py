"""The four kinds of input besides text, and the arrays in which a batch has them."""

import math
from typing import Literal, NamedTuple

from kerasft.data.batch import Array
from kerasft.data.unified_io.patches import SIDE


class Kind(NamedTuple):
    modality: Literal["picture", "sound"]
    # Its patches: rows by columns, or moments by bands.
    grid: tuple[int, int]
    # The tokens that one of the history is resampled to. Any other has a token for each patch.
    latents: int = 0

    @property
    def patches(self) -> int:
        return math.prod(self.grid)

    @property
    def values(self) -> int:
        """Of one patch."""
        return SIDE * SIDE * (3 if self.modality == "picture" else 1)

    @property
    def tokens(self) -> int:
        return self.latents or self.patches


PICTURE, EARLIER_PICTURE = Kind("picture", (24, 24)), Kind("picture", (16, 16), 32)
SOUND, EARLIER_SOUND = Kind("sound", (16, 8)), Kind("sound", (16, 8), 16)
KINDS = PICTURE, EARLIER_PICTURE, SOUND, EARLIER_SOUND


class Frames(NamedTuple):
    """A row's pictures, or its stretches of sound, of one kind."""

    values: Array  # [rows, frames * patches * values]
    mask: Array  # [rows, frames * patches]


class Senses(NamedTuple):
    # For each of the `KINDS`, unless there is none.
    frames: tuple[Frames | None, ...]
    # For each of the encoder's tokens: its number among all that its row's frames give, from 1, or
    # 0 for text; and its coordinates, if it is not text.
    sources: Array
    rows: Array
    columns: Array
