"""What a step gives the model. Named tuples are pytrees to JAX and Keras, and import neither."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kerasft.ops.bounds import Bounds
from kerasft.ops.mask import Mask

# NumPy's on the host, and JAX's in a step.
Array = Any


class EncoderInputs(NamedTuple):
    """The rows that an encoder reads, which have a length of their own."""

    token_ids: Array
    positions: Array
    mask: Mask
    padding_mask: Array
    # Which of the decoder's positions see each of these.
    cross_mask: Mask
    # Unified-IO 2's pictures and sound, as `unified_io.senses.Senses`.
    senses: Any = None


class Comparisons(NamedTuple):
    """For examples of two sequences, such as a chosen and a rejected reply.

    A row's examples are numbered from 0 by slot. Values by slot are at the start of their row.
    """

    # For each token, its example's slot, and whether it is in the second sequence.
    slots: Array
    is_second: Array
    # By slot: the example's number in the data; and -1 if it is labelled bad, 0 if there is none,
    # and otherwise 1.
    numbers: Array
    labels: Array
    # By slot, the reference's log-probability of each sequence.
    references: tuple[Array, Array] | None = None


class Rewarded(NamedTuple):
    """For the model's own completions. Each array has a value at the positions with a target."""

    # The completion's number within its row.
    slots: Array
    advantages: Array
    # Each token's share of the loss, times the step's tokens; and how many of those it stands for.
    weights: Array
    counts: Array
    # The target's log-probability as it was drawn, and under the reference, where those are needed.
    old: Array = None
    reference: Array = None


class Cells(NamedTuple):
    """Each is `[rows, strips * cells]`: for a cell, its place in its view, and that view's size."""

    y: Array
    x: Array
    height: Array
    width: Array
    # Where the view stops in its strip.
    stop: Array


class Pictures(NamedTuple):
    """A row's views are in strips of one length. The tower makes a token of each of their cells."""

    # `[rows, strips * cells * 3 * side * side]`, with each cell's channels first.
    pixels: Array
    cells: Cells
    # `[rows, strips]`.
    is_filled: Array
    # For each token: its cell's number in the row, from 1, or 0 for text; how many of its view's
    # come before it; and what its position gains along time, height and width, if it has all three.
    sources: Array
    earlier: Array
    shifts: tuple[Array, ...]


class PictureSizes(NamedTuple):
    """What a plan needs to know of some data's pictures."""

    # The most tokens in one view, which is 0 without pictures; and a row's cells for each token.
    largest_view: int = 0
    share: float = 0


NO_PICTURES = PictureSizes()


class Batch(NamedTuple):
    """Rows of examples, end to end. Arrays are `[rows, length]`, and zero in the padding.

    Attributes:
        token_ids: The input.
        positions: Each token's place in its own example.
        mask: Its `last_query` is the last position that may attend to each: the example's end.
        padding_mask: True at the examples' own tokens.
        target_ids: What each position should predict.
        target_weights: How much that counts.
        comparisons: For preferences: tokens' `slots` and `is_second`, and each slot's `labels`.

    Example:
        trained_tokens = batch.target_weights.sum()
    """

    token_ids: Array
    positions: Array
    mask: Mask
    padding_mask: Array
    target_ids: Array = None
    target_weights: Array = None
    # `[rows, 1]`, for dropout.
    row_seeds: Array = None
    # If rows share prefixes, how many sequences each token is in.
    copies: Array = None
    encoder: EncoderInputs | None = None
    comparisons: Comparisons | None = None
    bounds: Bounds | None = None
    rewarded: Rewarded | None = None
    # At each example's last token: its classes, and then -1; or its numbers.
    labels: tuple[Array, ...] | None = None
    pictures: Pictures | None = None

    def map(self, function: Callable[[Array], Array]) -> "Batch":
        """Applies a function to every array."""
        return _mapped(function, self)

    def grouped(self, batch_size: int) -> "Batch":
        """The same rows as `[batch_size, accumulation steps, length]`."""
        return self.map(lambda x: x.reshape(batch_size, -1, x.shape[-1]))

    def flattened(self) -> "Batch":
        return self.map(lambda x: x.reshape(-1, x.shape[-1]))

    @property
    def encoder_length(self) -> int:
        return int(self.encoder.token_ids.shape[-1]) if self.encoder else 0

    @property
    def picture_sizes(self) -> PictureSizes:
        if not self.pictures:
            return NO_PICTURES
        cells, strips = self.pictures.cells.y.shape[-1], self.pictures.is_filled.shape[-1]
        return PictureSizes(cells // strips, cells / self.token_ids.shape[-1])

    def is_last(self) -> Array:
        """True at each sequence's last token."""
        return self.padding_mask & (self.mask.last_query == np.arange(self.token_ids.shape[-1]))

    def count_tokens(self) -> Array:
        """The examples' own, whether or not they are shared."""
        own = self.padding_mask if self.copies is None else self.copies
        return own.sum() + (self.encoder.padding_mask.sum() if self.encoder else 0)


def _mapped(function: Callable[[Array], Array], part: Any) -> Any:
    if not isinstance(part, tuple):
        return part if part is None or isinstance(part, Bounds) else function(part)
    return getattr(part, "_make", tuple)(_mapped(function, each) for each in part)
