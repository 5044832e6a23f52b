"""The sizes of Unified-IO 2's further parts, which its config reader gives. They need no Keras."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

# The codes that are written for a picture, and for a spectrogram: bands by moments.
CODE_GRIDS = {"picture": (32, 32), "sound": (16, 32)}
# Before the codes, each table has a start token and a mask token.
FIRST_CODE = 2


class Transformer(NamedTuple):
    width: int
    depth: int
    heads: int
    mlp_width: int


class Resampling(NamedTuple):
    """A perceiver, which turns each earlier picture or stretch of sound into a few tokens."""

    blocks: Transformer
    latents: int
    # Whether queries and keys have an RMS norm; and whether scores are cosines times a weight.
    has_key_norm: bool
    is_cosine: bool


class Stage(NamedTuple):
    """One of the picture decoder's, by its name in the authors' models."""

    name: str
    kind: Literal["block", "attn", "upsample"]
    inputs: int
    outputs: int

    @property
    def parts(self) -> tuple[str, ...]:
        shortcut = ("nin_shortcut",) * (self.inputs != self.outputs)
        return {
            "block": ("norm1", "conv1", "norm2", "conv2", *shortcut),
            "attn": ("norm", "q", "k", "v", "proj_out"),
            "upsample": ("conv",),
        }[self.kind]


class PictureCodes(NamedTuple):
    """A convolutional VQGAN's sizes."""

    # The rows of the language model's table, and of the codebook.
    tokens: int
    codes: int
    code_width: int
    latent_channels: int
    # For each level, from the coarsest: its channels, and whether it has attention.
    levels: tuple[tuple[int, bool], ...]
    blocks_per_level: int

    def stages(self) -> Iterator[Stage]:
        inputs = self.levels[0][0]
        yield Stage("mid_block_1", "block", inputs, inputs)
        yield Stage("mid_attn_1", "attn", inputs, inputs)
        yield Stage("mid_block_2", "block", inputs, inputs)
        for level, (channels, attends) in enumerate(self.levels):
            for block in range(self.blocks_per_level):
                yield Stage(f"up_{level}_block_{block}", "block", inputs, channels)
                inputs = channels
                if attends:
                    yield Stage(f"up_{level}_attn_{block}", "attn", inputs, inputs)
            if level + 1 < len(self.levels):
                yield Stage(f"up_{level}_upsample", "upsample", inputs, inputs)


class SoundCodes(NamedTuple):
    """A ViT-VQGAN's sizes."""

    tokens: int
    codes: int
    code_width: int
    blocks: Transformer
