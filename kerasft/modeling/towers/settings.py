"""What a family reads from a vision-language model's config. It needs no Keras."""

from dataclasses import dataclass
from typing import Literal

from kerasft.modeling.settings import Activation


@dataclass(frozen=True)
class TowerSpec:
    kind: Literal["gemma3", "gemma4", "qwen", "smolvlm"]
    width: int
    depth: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    activation: Activation
    norm_epsilon: float
    # The pixels along a patch's side, and the patches along a cell's.
    patch: int
    merge: int
    # The learned positions along a side.
    positions: int
    output_width: int
    rope_theta: float = 0.0
    # How many frames a patch has. A picture is the same in each.
    frames: int = 1
    # The blocks whose states are also projected, and added after the decoder's first blocks.
    deepstack: tuple[int, ...] = ()
    # Whether each projection has stored bounds; and the output, a stored shift and scale.
    clips: bool = False
    standardizes: bool = False
    # The decoder's blocks in which a view's tokens see the later ones too.
    bidirectional: Literal["all", "sliding"] | None = None
    # For each of the decoder's rotary pairs, its axis: time, height or width.
    rotary_axes: tuple[int, ...] = ()
    # What the decoder's tables are given for a cell.
    padding_id: int = 0

    @property
    def cell(self) -> int:
        """The pixels along its side."""
        return self.patch * self.merge
