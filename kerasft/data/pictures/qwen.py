"""Qwen keeps a picture near its own size, between a least and a most number of pixels."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from PIL import Image

from kerasft.data.pictures.processor import Layout, Processor
from kerasft.data.sources.base import BadRowError

_NARROWEST = 200


class Qwen(Processor):
    defaults: ClassVar = {
        "resample": Image.Resampling.BICUBIC,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
        "min_pixels": None,
        "max_pixels": None,
        "patch_size": 14,
        "merge_size": 2,
    }
    tokens: ClassVar = {
        "image_token": "<|image_pad|>",
        "vision_bos_token": "<|vision_start|>",
        "vision_eos_token": "<|vision_end|>",
    }

    def __init__(self, settings: Mapping[str, Any], spellings: Mapping[str, str]) -> None:
        super().__init__(settings, spellings)
        self.require("do_resize", True)
        start, end = self.spelled["vision_bos_token"], self.spelled["vision_eos_token"]
        self.marker = start + self.token + end
        self.cell = self.whole("patch_size") * self.whole("merge_size")
        self._least, self._most = (
            self.whole("size", edge) if self.settings[name] is None else self.whole(name)
            for name, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))
        )

    def layout(self, height: int, width: int) -> Layout:
        sides, cell = (height, width), self.cell
        if max(sides) > _NARROWEST * min(sides):
            raise BadRowError(
                f"a picture is {width:,} by {height:,} pixels.\nExpected one side to be at most "
                f"{_NARROWEST} times the other."
            )
        rows, columns = (round(side / cell) for side in sides)
        if rows * columns * cell**2 > self._most:
            shrink = math.sqrt(height * width / self._most)
            rows, columns = (max(math.floor(side / shrink / cell), 1) for side in sides)
        elif rows * columns * cell**2 < self._least:
            grow = math.sqrt(self._least / (height * width))
            rows, columns = (math.ceil(side * grow / cell) for side in sides)
        return Layout(self.token, [(rows, columns)])
