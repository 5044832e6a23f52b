"""One host's Grain pipeline: from its shards to each step's packed rows.

Its state is JSON: where in the shards the window under way began, and how many of that window's
rows have been given. It holds none of the data.
"""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import grain

from kerasft._internal.errors import InputError
from kerasft.data.sources.base import Row
from kerasft.data.store import Tokens
from kerasft.data.streaming.shards import Pool, Position, Shard
from kerasft.data.streaming.windows import Packer, Sourced, Window

State = dict[str, Any]
# So many shards give rows in turn, if the stream is shuffled.
_OPEN_SHARDS = 8
# A window holds the tokens of so many steps, within that many tokens; but of two steps at least.
_STEPS, _MOST_TOKENS = 64, 2**22
_MOST_EMPTY_WINDOWS = 20


class Packed(NamedTuple):
    examples: list[Tokens]
    # How many passes over the shards had ended before it was read.
    passes: int
    # With a window's first row comes what it has to report.
    reports: Sequence[Window] = ()


class _Stage(grain.IterDataset):
    def __init__(self, make: Callable[..., Any], *parents: Any) -> None:
        super().__init__(parents)
        self._make = make

    def __iter__(self) -> Any:
        return self._make(*map(iter, self.parents))


class _Rows(grain.DatasetIterator):
    """A pool's rows, without end. With `marks_passes`, a `None` follows each pass."""

    def __init__(self, pool: Pool, own: Mapping[int, Shard], marks_passes: bool) -> None:
        super().__init__()
        self._pool, self._own, self._marks_passes = pool, own, marks_passes
        self.set_state({"pass": 0, "opened": 0, "open": [], "has_rows": False})

    def get_state(self) -> State:
        state = {"pass": self._pass, "opened": self._opened, "has_rows": self._has_rows}
        return state | {"open": [[number, *at] for number, at, _ in self._open]}

    def set_state(self, state: State) -> None:
        self._pass, self._opened, self._has_rows = state["pass"], state["opened"], state["has_rows"]
        self._order = [number for number in self._pool.order(self._pass) if number in self._own]
        self._open = collections.deque(self._reading(n, Position(*at)) for n, *at in state["open"])

    def _reading(
        self, number: int, at: Position
    ) -> tuple[int, Position, Iterator[tuple[Row | None, Position]]]:
        return number, at, self._own[number].rows(at)

    def __next__(self) -> Sourced | None:
        width = 1 if self._pool.seed is None else _OPEN_SHARDS
        while True:
            while len(self._open) < width and self._opened < len(self._order):
                self._open.append(self._reading(self._order[self._opened], Position()))
                self._opened += 1
            if not self._open:
                self._end_pass()
                if self._marks_passes:
                    return None
                continue
            number, _, rows = self._open.popleft()
            if found := next(rows, None):
                self._open.append((number, found[1], rows))
                if found[0]:
                    self._has_rows = True
                    return self._own[number].source, found[0]

    def _end_pass(self) -> None:
        if not self._has_rows:
            name = self._pool.shards[0].reader.source.name
            raise InputError(f"A host's share of {name} has no row. Use fewer hosts, or more data.")
        self.set_state({"pass": self._pass + 1, "opened": 0, "open": [], "has_rows": False})


class _Windows(grain.DatasetIterator):
    """Gives `limit` packed rows, and reads no window that those do not need."""

    def __init__(
        self, parent: Any, packer: Packer, size: int, seed: Sequence[int], limit: int
    ) -> None:
        super().__init__(parent)
        self._source = parent
        self._packer, self._size, self._seed, self._left = packer, size, seed, limit
        self._state: State = {"before": parent.get_state(), "window": 0, "passes": 0, "given": 0}
        self._window: Window | None = None
        self._ends_pass = False

    def get_state(self) -> State:
        return dict(self._state)

    def set_state(self, state: State) -> None:
        self._source.set_state(state["before"])
        self._state, self._window = dict(state), None

    def _rows(self) -> Iterator[Sourced | None]:
        yield from iter(self._source.__next__, None)
        self._ends_pass = True
        yield None

    def __next__(self) -> Packed:
        if not self._left:
            raise StopIteration
        state, reports = self._state, list[Window]()
        for _ in range(_MOST_EMPTY_WINDOWS):
            if self._window is None:
                self._ends_pass, seed = False, [*self._seed, state["window"]]
                self._window = self._packer.window(self._rows(), self._size, seed)
                reports += [self._window._replace(rows=[])] * (not state["given"])
            if (given := state["given"]) < len(self._window.rows):
                row = Packed(self._window.rows[given], state["passes"], reports)
                state["given"], self._left = given + 1, self._left - 1
                if state["given"] == len(self._window.rows):
                    self._move_on()
                return row
            self._move_on()
        fault = next((f" One is {each.faults[0]}" for each in reports if each.faults), "")
        raise InputError(f"The stream's rows give nothing to train on.{fault}")

    def _move_on(self) -> None:
        state, self._window = self._state, None
        state.update(before=self._source.get_state(), window=state["window"] + 1, given=0)
        state["passes"] += self._ends_pass


def steps(
    pools: Sequence[Pool],
    weights: Sequence[float] | None,
    packer: Packer,
    host: tuple[int, int],
    rows: int,
    limit: int,
) -> Any:
    """Gives `limit` steps of so many `rows`. `host` is a number, and how many there are."""

    def reading(pool: Pool) -> _Stage:
        return _Stage(lambda: _Rows(pool, pool.share(*host), marks_passes=not weights))

    mixed = reading(pools[0])
    if weights:
        mixed = grain.IterDataset.mix([*map(reading, pools)], list(weights))
    tokens, seed = rows * packer.row_length, [packer.batching.seed, 2, host[0]]
    ahead = max(min(_STEPS, _MOST_TOKENS // tokens), 2)
    packed = _Stage(lambda each: _Windows(each, packer, ahead * tokens, seed, limit * rows), mixed)
    # The next window is made while this one's steps are taken.
    batches = packed.batch(rows, batch_fn=list)
    return iter(grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=ahead))
