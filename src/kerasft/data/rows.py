"""The arrays that describe rows of examples to the model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerasft.data.store import Tokens

Batch = dict[str, NDArray[Any]]


def build_rows(rows: Sequence[Sequence[Tokens]], length: int) -> Batch:
    """Lays examples end to end. Every array is `[rows, length]`, and zero in the padding.

    Returns:
        token_ids: The input.
        positions: Each token's place in its own example.
        last_query: The last position in the row that may attend to this one.
        target_ids, target_weights: What this position should predict, and how much that counts.
        padding_mask: True at the examples' own tokens.
    """
    types = {"target_weights": np.float32, "padding_mask": np.bool_}
    names = ("token_ids", "positions", "last_query", "target_ids", *types)
    batch: Batch = {
        name: np.zeros((len(rows), length), types.get(name, np.int32)) for name in names
    }
    for row, examples in enumerate(rows):
        start = 0
        for example in examples:
            stop = start + len(example)
            batch["token_ids"][row, start:stop] = example.ids
            batch["positions"][row, start:stop] = np.arange(len(example))
            batch["last_query"][row, start:stop] = stop - 1
            batch["target_ids"][row, start : stop - 1] = example.ids[1:]
            batch["target_weights"][row, start : stop - 1] = example.trained[1:]
            batch["padding_mask"][row, start:stop] = True
            start = stop
    return batch


def grouped(batch: Batch, batch_size: int) -> Batch:
    """The same rows as `[batch_size, accumulation steps, length]`."""
    return {name: array.reshape(batch_size, -1, array.shape[-1]) for name, array in batch.items()}
