"""Shows an example's pictures in a terminal."""

from collections.abc import Iterator

import numpy as np
from rich.color import Color
from rich.style import Style
from rich.text import Text

from kerasft._internal.notices import count, inert
from kerasft.data.pictures import views
from kerasft.data.pictures.picture import Picture
from kerasft.data.store import Tokens

_COLUMNS = 32


def describe(example: Tokens, in_colour: bool) -> Iterator[Text]:
    """A line for each picture, and then a small copy of it."""
    for _, _, view in views.runs(example.ids):
        if view and not view.number:
            picture = view.picture
            grids = view.processor.layout(picture.height, picture.width).grids
            tokens = count(sum(rows * columns for rows, columns in grids), "token")
            tiles = f" in {len(grids)} tiles" * (len(grids) > 1)
            size = f"{picture.width:,} by {picture.height:,}"
            yield Text(f"Picture {inert(picture.name)}: {size}, {tokens}{tiles}")
            yield from _drawn(picture) if in_colour else ()


def _drawn(picture: Picture) -> Iterator[Text]:
    """A character is two pixels, one above the other."""
    (image := picture.thumbnail()).thumbnail((_COLUMNS, _COLUMNS))
    rows = np.asarray(image).tolist()
    for upper, lower in zip(rows[::2], [*rows[1::2], rows[-1]], strict=False):
        colours = (
            [Color.from_rgb(*pixel) for pixel in pair] for pair in zip(upper, lower, strict=True)
        )
        yield Text.assemble(*(("▀", Style(color=top, bgcolor=bottom)) for top, bottom in colours))
