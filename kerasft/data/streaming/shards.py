"""Which host reads which shards, in which order; and reading one on from a given row."""

import heapq
import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kerasft.data.reading import Reader
from kerasft.data.sources import pieces
from kerasft.data.sources.base import Row
from kerasft.data.sources.files import File

_PIECE = 2**15


class Position(NamedTuple):
    """Of a row: its piece, as `Piece` places that, and the piece's rows that come before it."""

    start: int = 0
    number: int = 1
    skipped: int = 0


@dataclass(frozen=True)
class Shard:
    # The number of its source, and that source's reader.
    source: int
    reader: Reader
    file: File
    # With fewer shards than hosts, a host takes one row in every so many.
    turn: int = 0
    turns: int = 1

    def rows(self, at: Position) -> Generator[tuple[Row | None, Position], None, None]:
        """Each with the position after it. Another host's row comes as `None`."""
        for start, number, rows in self._pieces(at):
            skipped = at.skipped * (start == at.start)
            for index, row in itertools.islice(enumerate(rows), skipped, None):
                is_own = (number + index) % self.turns == self.turn
                yield row if is_own else None, Position(start, number, index + 1)

    def _pieces(self, at: Position) -> Iterator[tuple[int, int, Iterator[Row]]]:
        file, reader = self.file, self.reader
        if not reader.options.encoding:
            with file.unpacked() as stream:
                if found := pieces.pieces(file, stream, _PIECE, at.start, at.number):
                    for piece in found:
                        rows = pieces.rows_of(piece, file, stream, "surrogateescape")
                        yield piece.start, piece.number, map(reader.formatted, rows)
                    return
        yield 0, 1, reader.rows(file)


@dataclass(frozen=True)
class Pool:
    """Shards that are gone through together, one pass after another."""

    shards: Sequence[Shard]
    # Decides each pass's order. Without one, it is the shards' own.
    seed: Sequence[int] | None

    def order(self, number: int) -> list[int]:
        """That of a pass, counted from 0."""
        if self.seed is None:
            return list(range(len(self.shards)))
        return np.random.default_rng([*self.seed, number]).permutation(len(self.shards)).tolist()

    def from_last(self, source: int) -> list[int]:
        """A source's shards, from the one that the first pass ends with."""
        return [n for n in self.order(0)[::-1] if self.shards[n].source == source]

    def share(self, host: int, hosts: int) -> dict[int, Shard]:
        """Each source's bytes are divided evenly. Its last shard is the first host's."""
        own: dict[int, Shard] = {}
        for source in {shard.source for shard in self.shards}:
            numbers = [n for n in self.from_last(source) if self.shards[n].file.size]
            if len(numbers) < hosts:
                own |= {n: replace(self.shards[n], turn=host, turns=hosts) for n in numbers}
                continue
            loads = [(0, each) for each in range(hosts)]
            for number in numbers:
                load, taker = loads[0]
                heapq.heapreplace(loads, (load + self.shards[number].file.size, taker))
                if taker == host:
                    own[number] = self.shards[number]
        return own
