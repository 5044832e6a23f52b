"""What a layer tells the planner of its work, so that the planner need not know its insides."""

from typing import NamedTuple

from kerasft.distribution.rules import MeshShape


class Conditions(NamedTuple):
    """Those of the step that a cost is asked for."""

    mesh: MeshShape
    # The rows' length on one device, and the encoder's tokens for each of the decoder's.
    length: int
    encoder_ratio: float
    # How many tokens of its own side each sees, on average.
    keys_seen: float
    # How often the activations go through a block: 1 without a backward pass, 3 with recomputation.
    passes: int
    has_lora: bool = False
    applies_dropout: bool = False
    # The side of the tile of attention's scores that is held in memory, unless its kernel is fused.
    tile: int = 0
    is_fused: bool = False
    # Whether every loop's length is fixed as the step is compiled.
    static_loops: bool = False
    # The tokens of a row that a recurrent mixer works on together.
    recurrent_span: int = 1
    # In how many parts an MLP takes a row.
    mlp_tiles: int = 1


class Cost(NamedTuple):
    """One block's, on one device. The products with the weights are counted without being told.

    Attributes:
        kept: The values of each token that are kept for the backward pass, unless it recomputes.
        live: Those that exist at once while it runs.
        operations: Its other multiplications for each token, in the forward pass.
        sent: The values of each token that go to other devices, over all the passes.
        scratch: The float32 values that it holds for each row, whatever the row's length.

    Example:
        return kerasft.layers.Cost(kept=width, live=3 * width, operations=size * width)
    """

    kept: float = 0
    live: float = 0
    operations: float = 0
    sent: float = 0
    scratch: float = 0

    def plus(self, *others: "Cost") -> "Cost":
        return Cost(*map(sum, zip(self, *others, strict=True)))
