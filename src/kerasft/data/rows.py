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
        for example in (side for each in examples for side in each.sides()):
            stop = start + len(example)
            batch["token_ids"][row, start:stop] = example.ids
            batch["positions"][row, start:stop] = np.arange(len(example))
            batch["last_query"][row, start:stop] = stop - 1
            batch["target_ids"][row, start : stop - 1] = example.ids[1:]
            batch["target_weights"][row, start : stop - 1] = example.trained[1:]
            batch["padding_mask"][row, start:stop] = True
            start = stop
    return batch


def describe_pairs(
    rows: Sequence[Sequence[Tokens]], numbers: Sequence[Sequence[int]], length: int
) -> Batch:
    """More arrays `[rows, length]`, for examples of two sequences. `numbers` are the examples'.

    Returns:
        slots: Which of its row's examples each token is in.
        is_second: True in an example's second sequence.
        examples, labels: By slot, the example's number; and -1 if it is labelled bad, 0 if there
            is none, and otherwise 1.
    """
    names = ("slots", "is_second", "examples", "labels")
    batch: Batch = {name: np.zeros((len(rows), length), np.int32) for name in names}
    for row, (examples, own) in enumerate(zip(rows, numbers, strict=True)):
        start = 0
        for slot, (example, number) in enumerate(zip(examples, own, strict=True)):
            stop = start + len(example)
            batch["slots"][row, start:stop] = slot
            batch["is_second"][row, start + example.second : stop] = 1
            batch["examples"][row, slot], batch["labels"][row, slot] = number, example.label or 1
            start = stop
    return batch


def grouped(batch: Batch, batch_size: int) -> Batch:
    """The same rows as `[batch_size, accumulation steps, length]`."""
    return {name: array.reshape(batch_size, -1, array.shape[-1]) for name, array in batch.items()}
