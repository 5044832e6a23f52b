"""Lays examples out in the rows of a batch."""

import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerasft.data.batch import Batch, Comparisons
from kerasft.data.store import Tokens
from kerasft.ops.mask import Mask


class Sharing(enum.IntEnum):
    """Which sequences of a row hold a common prefix only once."""

    NONE = 0
    WITHIN_EXAMPLES = 1
    ALL = 2


def stem(sequence: Tokens) -> NDArray[np.int32]:
    """The prefix that may be shared. A position has one target, so those that have any are not."""
    return sequence.ids[: max(int(sequence.trained.argmax()) - 1, 0)]


def in_common(one: Sequence[int] | NDArray[Any], other: Sequence[int] | NDArray[Any]) -> int:
    size = min(len(one), len(other))
    return int(np.append(np.not_equal(one[:size], other[:size]), True).argmax())


class _Placed(NamedTuple):
    row: int
    slot: int
    side: int
    sequence: Tokens
    # Where all its tokens are. The first `shared` are those of the sequence before it.
    places: NDArray[np.int64]
    shared: int


def _place(rows: Sequence[Sequence[Tokens]], sharing: Sharing) -> Iterator[_Placed]:
    for row, examples in enumerate(rows):
        places, before, start = np.arange(0), None, 0
        for slot, example in enumerate(examples):
            for side, sequence in enumerate(example.sides()):
                shares = sharing >= (Sharing.WITHIN_EXAMPLES if side else Sharing.ALL)
                shared = in_common(stem(before), stem(sequence)) if shares and before else 0
                before, stop = sequence, start + len(sequence) - shared
                places, start = np.append(places[:shared], np.arange(start, stop)), stop
                yield _Placed(row, slot, side, sequence, places, shared)


def build_batch(
    rows: Sequence[Sequence[Tokens]], length: int, sharing: Sharing = Sharing.NONE
) -> Batch:
    """Lays examples end to end.

    With `sharing`, a sequence leaves out the prefix that it has in common with the one before, and
    sees that one's instead. A row is then a tree in depth-first order.
    """
    ids, positions, last, targets, copies = np.zeros((5, len(rows), length), np.int32)
    weights = np.zeros(ids.shape, np.float32)
    for row, _, _, sequence, places, shared in _place(rows, sharing):
        ids[row, places], positions[row, places] = sequence.ids, np.arange(len(sequence))
        last[row, places] = places[-1]
        targets[row, places[shared:-1]] = sequence.ids[shared + 1 :]
        weights[row, places[shared:-1]] = sequence.trained[shared + 1 :]
        copies[row, places] += 1
    seeds = np.arange(len(rows), dtype=np.int32)[:, None]
    batch = Batch(ids, positions, Mask(last), copies > 0, targets, weights, seeds)
    return batch._replace(copies=copies) if sharing else batch


def places_of(rows: Sequence[Sequence[Tokens]], sharing: Sharing) -> Iterator[NDArray[np.int64]]:
    """For each sequence, `[3, targets]`: the row and position that predict each, and its slot."""
    for row, slot, _, sequence, places, _ in _place(rows, sharing):
        yield np.array(np.broadcast_arrays(row, places[:-1][sequence.trained[1:]], slot))


def build_comparisons(
    rows: Sequence[Sequence[Tokens]],
    numbers: Sequence[Sequence[int]],
    length: int,
    sharing: Sharing = Sharing.NONE,
) -> Comparisons:
    """`numbers` are the examples'. A shared token is in the slot of the first that has it."""
    found = Comparisons(*np.zeros((4, len(rows), length), np.int32))
    for row, slot, side, _, places, shared in _place(rows, sharing):
        found.slots[row, places[shared:]], found.is_second[row, places[shared:]] = slot, side
        found.numbers[row, slot] = numbers[row][slot]
        found.labels[row, slot] = rows[row][slot].label or 1
    return found
