"""Examples as a table of stretches of the stores' tokens. Choosing among them copies no token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from kerasft.data.store import RECORD, Store, Tokens

_STRETCH = np.dtype([*RECORD.descr, ("start", "<i8"), ("store", "<i2"), ("record", "<i4")])


@dataclass(frozen=True, eq=False)
class Selection(Sequence[Tokens]):
    stores: Sequence[Store] = field(repr=False)
    table: NDArray[np.void] = field(repr=False)

    @classmethod
    def of(cls, stores: Sequence[Store]) -> "Selection":
        """All their records."""
        table, at = np.zeros(sum(len(store.records) for store in stores), _STRETCH), 0
        for number, store in enumerate(stores):
            own = table[at : (at := at + len(store.records))]
            own[list(RECORD.names or ())] = store.records
            own["start"] = own["length"].cumsum(dtype=np.int64) - own["length"]
            own["store"], own["record"] = number, np.arange(len(own))
        return cls(stores, table)

    @property
    def lengths(self) -> NDArray[np.int32]:
        return self.table["length"]

    def where(self, chosen: Any) -> "Selection":
        """By a mask, indices or a slice."""
        return Selection(self.stores, self.table[chosen])

    def __len__(self) -> int:
        return len(self.table)

    @overload
    def __getitem__(self, index: int) -> Tokens: ...
    @overload
    def __getitem__(self, index: slice) -> "Selection": ...
    def __getitem__(self, index: int | slice) -> "Tokens | Selection":
        if isinstance(index, slice):
            return self.where(index)
        length, *_, start, store, _ = self.table[index].item()
        return self.stores[store].tokens.part(start, start + length)

    def __iter__(self) -> Iterator[Tokens]:
        return map(self.__getitem__, range(len(self)))

    def digests(self, seed: int = 0) -> NDArray[np.uint8]:
        """`[examples, 32]`. Those of whole records under seed 0 are already known."""
        found, known = np.zeros((len(self), 32), np.uint8), np.zeros(len(self), bool)
        for number, store in enumerate(self.stores if seed == 0 else ()):
            own = np.flatnonzero(self.table["store"] == number)
            records = self.table["record"][own]
            found[own] = store.digests[records]
            known[own] = store.records["length"][records] == self.lengths[own]
        for index in np.flatnonzero(~known).tolist():
            found[index] = np.frombuffer(self[index].digest(seed), np.uint8)
        return found

    def hashes(self, seed: int = 0) -> NDArray[np.uint64]:
        """A number for each, in the order of the digests."""
        return self.digests(seed)[:, :8].copy().view(">u8")[:, 0].astype(np.uint64)
