"""Groups examples into rows, from their lengths alone."""

import bisect
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.integer]


@dataclass(frozen=True)
class Packing:
    """Indexing gives a row's examples."""

    # The examples' indices, row after row, and where in them each row starts; then their count.
    examples: Integers
    starts: Integers

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, row: int) -> list[int]:
        return self.examples[self.starts[row] : self.starts[row + 1]].tolist()

    def fills(self, lengths: Integers) -> Integers:
        return np.add.reduceat(lengths[self.examples], self.starts[:-1])


def _packing(order: Integers, rows: list[int]) -> Packing:
    """Example `order[i]` went into `rows[i]`."""
    places = np.array(rows)
    starts = np.concatenate([[0], np.bincount(places).cumsum()])
    return Packing(order[np.argsort(places, kind="stable")], starts)


def one_each(lengths: Integers) -> Packing:
    return Packing(np.arange(len(lengths)), np.arange(len(lengths) + 1))


def pack_tightly(lengths: Integers, capacity: int, seed: int) -> Packing:
    """Best fit, longest first. Ties are shuffled, so that a sorted file gives mixed rows."""
    order = np.random.default_rng(seed).permutation(len(lengths))
    order = order[np.argsort(-lengths[order], kind="stable")]
    rows, opened = list[int](), 0
    rows_by_space: dict[int, list[int]] = {}
    spaces: list[int] = []
    for length in lengths[order].tolist():
        at = bisect.bisect_left(spaces, length)
        if at == len(spaces):
            space, row, opened = capacity, opened, opened + 1
        else:
            space = spaces[at]
            row = (alike := rows_by_space[space]).pop()
            if not alike:
                del rows_by_space[space], spaces[at]
        rows.append(row)
        if (space := space - length) in rows_by_space:
            rows_by_space[space].append(row)
        else:
            rows_by_space[space] = [row]
            bisect.insort(spaces, space)
    return _packing(order, rows)


def pack_in_order(lengths: Integers, capacity: int) -> Packing:
    rows, row, space = list[int](), -1, 0
    for length in lengths.tolist():
        if length > space:
            row, space = row + 1, capacity
        rows.append(row)
        space -= length
    return _packing(np.arange(len(lengths)), rows)
