"""SmolVLM and Idefics3 cut a picture into square tiles, and add the whole as one more."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, ClassVar

from PIL import Image

from kerasft.data.pictures.processor import Layout, Processor, Size

_LONGEST = 4096


class SmolVLM(Processor):
    defaults: ClassVar = {
        "resample": Image.Resampling.LANCZOS,
        "size": {"longest_edge": 4 * 364},
        "max_image_size": {"longest_edge": 364},
        "do_image_splitting": True,
        "image_seq_len": 169,
    }
    tokens: ClassVar = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}

    def __init__(self, settings: Mapping[str, Any], spellings: Mapping[str, str]) -> None:
        super().__init__(settings, spellings)
        self._edge = self.whole("size", "longest_edge")
        self._tile = self.whole("max_image_size", "longest_edge")
        self.most_cells = self.whole("image_seq_len")
        self._side = math.isqrt(self.most_cells)
        if self._side**2 != self.most_cells or self._side > self._tile:
            self.refuse("image_seq_len", "Expected a square number")
        self.cell = self._tile // self._side

    def layout(self, height: int, width: int) -> Layout:
        rows, columns = self._tiles(self._scaled((height, width)))
        edge, token, text = self.spelled["fake_image_token"], self.token, ""
        for row in range(rows * (rows * columns > 1)):
            tiles = (f"{edge}<row_{row + 1}_col_{n + 1}>{token}" for n in range(columns))
            text += "".join(tiles) + "\n"
        text += "\n" * bool(text) + f"{edge}<global-img>{token}{edge}"
        return Layout(text, [(self._side, self._side)] * text.count(token))

    def images(self, image: Image.Image) -> list[Image.Image]:
        size, tile = self._scaled((image.height, image.width)), self._tile
        rows, columns = self._tiles(size)
        image = self.resized(self.resized(image, size), (rows * tile, columns * tile))
        if rows * columns == 1:
            return [image]
        corners = itertools.product(range(0, image.height, tile), range(0, image.width, tile))
        tiles = [image.crop((x, y, x + tile, y + tile)) for y, x in corners]
        return [*tiles, self.resized(image, (tile, tile))]

    def _scaled(self, size: Size) -> Size:
        """To the longest edge, with the other side even."""
        if not self.settings["do_resize"]:
            return size
        height, width = _with_longest(size, self._edge)
        if size[1] >= size[0]:
            size = max(height + height % 2, 1), width
        else:
            size = height, max(width + width % 2, 1)
        height, width = _with_longest(size, _LONGEST) if max(size) > _LONGEST else size
        return max(height, 1), max(width, 1)

    def _tiles(self, size: Size) -> Size:
        if not self.settings["do_image_splitting"]:
            return 1, 1
        height, width = _with_longest(size, self._tile * math.ceil(max(size) / self._tile))
        return max(math.ceil(height / self._tile), 1), max(math.ceil(width / self._tile), 1)


def _with_longest(size: Size, edge: int) -> Size:
    """Rounded as transformers rounds."""
    ratio = size[1] / size[0]
    return (int(edge / ratio), edge) if ratio >= 1 else (edge, int(edge * ratio))
