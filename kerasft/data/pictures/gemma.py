"""Gemma 3 squeezes a picture into a square. Gemma 4 keeps its shape, within a number of tokens."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from PIL import Image

from kerasft.data.pictures.processor import Layout, Processor


class Gemma3(Processor):
    defaults: ClassVar = {
        "resample": Image.Resampling.BILINEAR,
        "size": {"height": 224, "width": 224},
        "image_seq_length": 256,
        "do_pan_and_scan": False,
    }
    tokens: ClassVar = {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    }

    def __init__(self, settings: Mapping[str, Any], spellings: Mapping[str, str]) -> None:
        super().__init__(settings, spellings)
        self.require("do_resize", True)
        self.require("do_pan_and_scan", False)
        self.placeholder = self.marker = self.spelled["boi_token"]
        self.most_cells, self._size = self.whole("image_seq_length"), self.whole("size", "height")
        self._side = math.isqrt(self.most_cells)
        if self.whole("size", "width") != self._size or self._size < self._side:
            self.refuse("size", "Expected the tower's square")
        self.cell = self._size // self._side

    def layout(self, height: int, width: int) -> Layout:
        text = f"\n\n{self.placeholder}{self.token}{self.spelled['eoi_token']}\n\n"
        return Layout(text, [(self._side, self._side)])

    def images(self, image: Image.Image) -> list[Image.Image]:
        return [self.resized(image, (self._size, self._size))]


class Gemma4(Processor):
    defaults: ClassVar = {
        "resample": Image.Resampling.BICUBIC,
        "do_normalize": False,
        "image_mean": [0.0] * 3,
        "image_std": [1.0] * 3,
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "max_soft_tokens": 280,
    }
    tokens: ClassVar = {
        "image_token": "<|image|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
    }
    most_cells: int

    def __init__(self, settings: Mapping[str, Any], spellings: Mapping[str, str]) -> None:
        super().__init__(settings, spellings)
        self.require("do_resize", True)
        self.cell = self.whole("patch_size") * self.whole("pooling_kernel_size")
        self.most_cells = self.whole("max_soft_tokens")
        if self.most_cells not in (70, 140, 280, 560, 1120):
            self.refuse("max_soft_tokens", "Expected 70, 140, 280, 560 or 1120")

    def layout(self, height: int, width: int) -> Layout:
        scale = math.sqrt(self.most_cells * self.cell**2 / (height * width))
        rows, columns = (math.floor(scale * side / self.cell) for side in (height, width))
        if not rows:
            rows, columns = 1, min(width // height, self.most_cells)
        elif not columns:
            rows, columns = min(height // width, self.most_cells), 1
        text = self.spelled["boi_token"] + self.token + self.spelled["eoi_token"]
        return Layout(text, [(rows, columns)])
