"""How pictures stand among token ids.

Each view of a picture is a run of negative ids, made from a hash of the picture and of its
processor's settings. So whatever compares ids tells pictures apart, with no code of its own: a
split, a fingerprint, prefix sharing and a chat's cache. Pixels are read only once a batch is final.
"""

import hashlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kerasft.data.pictures.picture import Picture
from kerasft.data.pictures.processor import Processor, Size

# The run repeats this many ids, by which its view is found.
_KEY = 3


@dataclass(eq=False)
class View:
    picture: Picture
    processor: Processor
    # Among its picture's.
    number: int
    grid: Size
    # The tokenizer's for a cell, which the model is given in the end.
    token_id: int
    ids: NDArray[np.int32] = field(repr=False)

    @property
    def pictures(self) -> list[Picture]:
        """Those that begin with it."""
        return [] if self.number else [self.picture]

    @property
    def shift(self) -> int:
        """How it moves later tokens, where a view takes as many positions as its longer side."""
        return max(self.grid) - len(self.ids)


# A view lasts as long as its picture, which a dataset or a prompt holds.
_VIEWS = weakref.WeakValueDictionary[bytes, View]()
_V = TypeVar("_V", bound=View)


def ids_for(name: bytes, length: int) -> NDArray[np.int32]:
    words = np.frombuffer(hashlib.sha256(name).digest(), "<u4", _KEY)
    return np.resize(~(words >> 1).astype(np.int32), length)


def kept(view: _V) -> _V:
    """It, or an earlier one with its ids, which `runs` now finds."""
    return cast(_V, _VIEWS.setdefault(view.ids[:_KEY].tobytes(), view))


def views_of(picture: Picture, processor: Processor, token_id: int) -> list[View]:
    if (key := (processor.digest, token_id)) not in picture.views:
        made = []
        for number, grid in enumerate(processor.layout(picture.height, picture.width).grids):
            named = b"%b%b%d:%d" % (picture.digest, processor.digest, token_id, number)
            ids = ids_for(named, grid[0] * grid[1])
            made.append(view := kept(View(picture, processor, number, grid, token_id, ids)))
            view.picture.add_copy(picture)
        picture.views[key] = made
    return list(picture.views[key])


def runs(ids: ArrayLike) -> Iterator[tuple[int, int, View | None]]:
    """Where each run starts and stops, and its view, unless it is unknown or was cut short."""
    ids = np.asarray(ids, np.int32)
    edges = np.flatnonzero(np.diff(ids < 0, prepend=False, append=False))
    for start, stop in edges.reshape(-1, 2).tolist():
        view = _VIEWS.get(ids[start:stop][:_KEY].tobytes())
        yield start, stop, view if view and len(view.ids) == stop - start else None


def pictures_in(ids: ArrayLike) -> list[Picture]:
    return [picture for _, _, view in runs(ids) if view for picture in view.pictures]


def as_tokens(ids: Sequence[int] | NDArray[np.int32]) -> list[int]:
    """As transformers has them, with the picture token for each cell. Unknown runs are kept."""
    found = [int(token_id) for token_id in ids]
    for start, stop, view in runs(found) if -(2**31) <= min(found, default=0) < 0 else ():
        found[start:stop] = [view.token_id] * (stop - start) if view else found[start:stop]
    return found
