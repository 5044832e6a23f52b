"""Examples as a table of stretches of the stores' tokens. Choosing among them copies no token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from kerasft.data.store import RECORD, Store, Tokens

# A second sequence is the first's `shared` tokens, and then the rest of `length` from its tail.
_STRETCH = np.dtype(
    [
        *RECORD.descr,
        *(("start", "<i8"), ("store", "<i2"), ("record", "<i4")),
        *(("shared", "<i4"), ("tail", "<i8"), ("tail_store", "<i2")),
    ]
)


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
            own["tail"], own["tail_store"] = own["start"] + own["second"], number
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
        length, _, _, second, _, label, start, store, _, shared, *tail = self.table[index].item()
        own = self.stores[store].tokens
        if not 0 < second < length:
            return replace(own.part(start, start + length), label=label)
        first, other = own.part(start, start + second), self.stores[tail[1]].tokens
        rest = slice(tail[0], tail[0] + length - second - shared)
        ids = np.concatenate([first.ids, first.ids[:shared], other.ids[rest]])
        trained = np.concatenate([first.trained, first.trained[:shared], other.trained[rest]])
        return Tokens(ids, trained, second, label)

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

    def annotations(self) -> list[Any]:
        """Each example's, if its store is in memory and has them."""
        if not all(store.annotations for store in self.stores):
            return []
        places = self.table[["store", "record"]].tolist()
        return [self.stores[store].annotations[record] for store, record in places]

    def firsts_of_rows(self) -> NDArray[np.int64]:
        """For each example, the first of those that come from the same row of its source."""
        follows = np.zeros(len(self), bool)
        for number, store in enumerate(self.stores):
            own = self.table["store"] == number
            follows[own] = store.follows[self.table["record"][own]]
        return np.maximum.accumulate(np.arange(len(self)) * ~follows)

    def prompts(self) -> "Selection":
        """All that comes before each example's first reply."""
        table = self.table.copy()
        table["length"], table["label"] = table["first_target"], 0
        return Selection(self.stores, table)

    def hashes(self, seed: int = 0) -> NDArray[np.uint64]:
        """A number for each, in the order of the digests."""
        return self.digests(seed)[:, :8].copy().view(">u8")[:, 0].astype(np.uint64)
