"""Reads the pictures that a batch's ids stand for, and lays their cells out for the tower.

A row's views go into strips of one length, which the tower takes a few at a time.
"""

import collections
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerasft._internal.errors import InputError
from kerasft.data.batch import Batch, Cells, Pictures
from kerasft.data.pictures.views import View, runs


class Room(NamedTuple):
    """In each row. Any other is another program, so sizes are rounded up."""

    strips: int
    length: int
    # Of one cell.
    values: int


class _Placed(NamedTuple):
    view: View
    row: int
    # Its first token, its strip, and its first cell there.
    start: int
    strip: int
    offset: int


def room_for(ids: NDArray[np.int32]) -> Room | None:
    """All the hosts must find the same, so this takes a whole step's rows."""
    if not (views := [view for row in ids for _, _, view in runs(row) if view]):
        return None
    processor = views[0].processor
    length = processor.most_cells or _rounded(max(len(view.ids) for view in views))
    strips = 1 + max(each.strip for each in _placed(ids, length))
    return Room(_rounded(strips), length, 3 * processor.cell**2)


def _rounded(size: int) -> int:
    """To one of 1, 2, 3, 4, 6, 8, 12 and so on."""
    unit = 1 << max((size - 1).bit_length() - 2, 0)
    return -(-size // unit) * unit


def _placed(ids: NDArray[np.int32], length: int) -> list[_Placed]:
    """The largest go first, each into the first strip that has room."""
    found = []
    for row, own in enumerate(ids):
        used = list[int]()
        for start, stop, view in sorted(runs(own), key=lambda run: run[0] - run[1]):
            if view:
                size = stop - start
                strip = next((n for n, at in enumerate(used) if at + size <= length), len(used))
                used += [0] * (strip == len(used))
                found.append(_Placed(view, row, start, strip, used[strip]))
                used[strip] += size
    return found


def empty(rows: int, length: int, room: Room) -> Pictures:
    cells = room.strips * room.length
    sources, earlier, *shifts = np.zeros((5, rows, length), np.int32)
    return Pictures(
        np.zeros((rows, cells * room.values), np.float32),
        Cells(*np.zeros((len(Cells._fields), rows, cells), np.int32)),
        np.zeros((rows, room.strips), bool),
        sources,
        earlier,
        tuple(shifts),
    )


def attached(batch: Batch, room: Room | None = None) -> Batch:
    """A batch of `[rows, length]` with its pictures, and with the tokenizer's own ids."""
    if not room and not (batch.token_ids < 0).any():
        return batch
    ids, pictures = read(batch.token_ids, batch.mask.last_query, room or room_for(batch.token_ids))
    # No cell is trained, and in a tree the next place may be another sequence's.
    targets = np.where(batch.target_ids < 0, np.roll(ids, -1, axis=1), batch.target_ids)
    return batch._replace(token_ids=ids, target_ids=targets, pictures=pictures)


def read(
    ids: NDArray[np.int32], last_query: NDArray[np.int32], room: Room | None
) -> tuple[NDArray[np.int32], Pictures | None]:
    """A view that an example's end cuts short is left out: no target comes after it."""
    for row, own in enumerate(ids):
        if any(not view and last_query[row, stop - 1] >= stop for _, stop, view in runs(own)):
            raise InputError(
                "These token ids stand for a picture that is no longer loaded. Keep the dataset "
                "that they came from."
            )
    plain = ids.clip(min=0)
    if not room:
        return plain, None
    found, by_picture = empty(len(ids), ids.shape[1], room), collections.defaultdict(list)
    for each in _placed(ids, room.length):
        plain[each.row, each.start : each.start + len(each.view.ids)] = each.view.token_id
        _describe(found, each, room, last_query[each.row, each.start])
        by_picture[each.view.picture, each.view.processor].append(each)
    pixels = found.pixels.reshape(len(ids), room.strips, room.length, room.values)

    def fill(own: list[_Placed]) -> None:
        processor = own[0].view.processor
        images = processor.images(own[0].view.picture.pixels())
        for view, row, _, strip, at in own:
            pixels[row, strip, at : at + len(view.ids)] = processor.cells(images[view.number])

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, by_picture.values()))
    return plain, found


def _describe(found: Pictures, placed: _Placed, room: Room, last_query: int) -> None:
    view, row, start, strip, offset = placed
    order = np.arange(size := len(view.ids))
    tokens, cells = start + order, strip * room.length + offset + order
    y, x = np.divmod(order, view.grid[1])
    for array, values in zip(found.cells, (y, x, *view.grid, offset + size), strict=True):
        array[row, cells] = values
    found.is_filled[row, strip] = True
    found.sources[row, tokens], found.earlier[row, tokens] = cells + 1, order
    for shifts, own in zip(found.shifts, (0 * y, y, x), strict=True):
        shifts[row, tokens] += own - order
        shifts[row, start + size : last_query + 1] += view.shift
