"""Works through many replies: reads each prompt once, and refills the rows that have finished."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kerasft.generation.decoding import MOST_STEPS, Decoder, Draw
from kerasft.generation.pool import Job, Pool, Read, Sizes, power_of_two
from kerasft.generation.sampling import Stops

# The tokens of the prompts that are read together, by whether sizes are fine.
_READ_AT_ONCE = {True: 1024, False: 8192}
# The host finds stop strings, so a device takes only a few steps without it.
_STEPS_WITH_STRINGS = 8
# A CPU takes about as long for any number of rows up to this, unless there is only one.
_FEW_ROWS = 8


@dataclass
class Reply:
    # With the token that ended it, if one did.
    ids: list[int] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    has_ended: bool = False


class Scheduler:
    """The longest prompts go first. What is drawn does not depend on the order, or on `size`."""

    def __init__(
        self, decoder: Decoder, sizes: Sizes, jobs: Sequence[Job], draw: Draw, size: int
    ) -> None:
        self._sizes, self._waiting = sizes, len(jobs)
        self._groups = collections.defaultdict[tuple[int, ...], list[Job]](list)
        for job in sorted(jobs, key=lambda job: -len(job.prompt)):
            self._groups[job.prompt].append(job)
        self._width = sizes.prompt(max(map(len, self._groups)))
        start = len(decoder.backbone.decoder_tokens([0] * self._width)) - 1
        capacity = sizes.cache(start, 1 if sizes.are_fine else max(job.limit for job in jobs))
        self._size = min(size, self._rows_for(len(jobs)))
        self._shards = decoder.backbone.distribution.shape.shards("rows")
        self._pool = Pool(decoder, decoder.weights(), draw, self._size, self._width, capacity)

    def run(self, stops: Stops) -> dict[int, Reply]:
        """By their numbers."""
        pool, replies = self._pool, collections.defaultdict[int, Reply](Reply)
        queue = self._read_in_turn()
        while self._waiting or pool.is_busy.any():
            self._refill(queue)
            if self._sizes.are_fine:
                self._fit_pool()
            # Refilling stops the devices, so it waits for an eighth of the rows.
            busy = self._size - max(self._size // 8, 1) if self._waiting else 0
            steps = _STEPS_WITH_STRINGS if stops.strings else MOST_STEPS
            for row, chosen in pool.advance(steps, busy).items():
                reply = replies[int(pool.rows.numbers[row])]
                for token, entropy in zip(*chosen, strict=True):
                    reply.ids.append(token)
                    reply.entropies.append(entropy)
                    if stops.end(reply.ids):
                        reply.has_ended = True
                        pool.end(row)
                        break
        return replies

    def _refill(self, queue: Iterator[tuple[Read, int, Job]]) -> None:
        free = np.flatnonzero(~self._pool.is_busy)[: self._waiting].tolist()
        self._waiting -= len(free)
        taken: Iterator[tuple[int, Any]] = zip(free, queue, strict=False)
        for _, alike in itertools.groupby(taken, lambda pair: id(pair[1][0])):
            rows, entries = zip(*alike, strict=True)
            self._pool.admit(entries[0][0], {r: e[1:] for r, e in zip(rows, entries, strict=True)})

    def _read_in_turn(self) -> Iterator[tuple[Read, int, Job]]:
        """Each job, with where its prompt's cache is. A prompt is read when its turn has come."""
        for prompts, rows, length in self._batches():
            read = self._pool.read(prompts, rows, length)
            for row, prompt in enumerate(prompts):
                yield from ((read, row, job) for job in self._groups[prompt])

    def _batches(self) -> Iterator[tuple[list[tuple[int, ...]], int, int]]:
        """Prompts to read together, and the shape that they are padded to."""
        are_fine = self._sizes.are_fine
        lengths = itertools.groupby(
            self._groups,
            lambda prompt: self._sizes.prompt(len(prompt)) if are_fine else self._width,
        )
        for length, alike in lengths:
            prompts, within = list(alike), _READ_AT_ONCE[are_fine] // (length - 1)
            rows = max(power_of_two(within + 1) // 2, self._shards)
            rows = min(rows, power_of_two(min(len(prompts), self._size)))
            while prompts:
                while are_fine and rows > len(prompts):
                    rows //= 2
                yield prompts[:rows], rows, length
                prompts = prompts[rows:]

    def _fit_pool(self) -> None:
        """A CPU's work grows with the rows and with their room, whether or not those are used."""
        pool, is_busy = self._pool, self._pool.is_busy
        needed = self._sizes.cache(int(pool.rows.slots[is_busy].max()), 1)
        size, fewer = len(is_busy), self._rows_for(int(is_busy.sum()))
        left = int((pool.rows.limits - pool.rows.counts).max())
        shrinks = fewer < size and not self._waiting and left >= MOST_STEPS // 2
        if shrinks or needed > pool.capacity:
            pool.resize(fewer if shrinks else size, max(needed, pool.capacity))

    def _rows_for(self, replies: int) -> int:
        rows = power_of_two(replies)
        return max(rows, _FEW_ROWS) if self._sizes.are_fine and replies > 2 else rows
