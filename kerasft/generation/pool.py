"""The rows that are decoded together, with their caches. A free row can take another prompt."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from kerasft.data.pictures import batching, views
from kerasft.data.unified_io import batching as scenes
from kerasft.generation.decoding import Chosen, Decoder, Draw, Rows
from kerasft.generation.sampling import Sampling, Stops

_SHORTEST = 64


class Job(NamedTuple):
    """One reply to make."""

    prompt: tuple[int, ...]
    limit: int
    number: int


class Read(NamedTuple):
    """The caches of some prompts, which were padded on the left to one length."""

    caches: Any
    length: int


class Sizes(NamedTuple):
    """Sizes are rounded up, so that few shapes are compiled."""

    # If a shape is quick to compile, they are rounded less, and a pool's follow its replies.
    are_fine: bool

    def prompt(self, tokens: int) -> int:
        """A decoder reads all but a prompt's last token at once."""
        return 1 + self._rounded(max(tokens - 1, 1), _SHORTEST // 2, 8)

    def cache(self, prompt: int, reply: int) -> int:
        if self.are_fine:
            return self._rounded(prompt + reply, _SHORTEST, 4)
        return prompt + self._rounded(reply, _SHORTEST, 1)

    def _rounded(self, size: int, unit: int, parts: int) -> int:
        if not self.are_fine:
            return max(power_of_two(size), _SHORTEST)
        unit = max(power_of_two(size) // parts, unit)
        return unit * math.ceil(size / unit)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Pool:
    """The host has the rows' few numbers, and the devices have the caches.

    Args:
        width: The longest that a padded prompt may be.
    """

    def __init__(
        self, decoder: Decoder, weights: Any, draw: Draw, size: int, width: int, capacity: int
    ) -> None:
        self._decoder, self._weights, self.draw, self.capacity = decoder, weights, draw, capacity
        tokens, slots, numbers, counts, limits = np.zeros((5, size), np.int32)
        has_penalty = draw.repetition_penalty is not None
        seen = np.zeros((size, len(draw.is_stop)), bool) if has_penalty else None
        tower, prompts = decoder.backbone.tower, np.zeros((size, width), bool)
        shifts = np.zeros(size, np.int32) if tower and tower.spec.rotary_axes else None
        self.rows = Rows(tokens, slots, prompts, numbers, counts, limits, seen, shifts)
        self._caches = decoder.empty(weights, self.rows, capacity)

    @property
    def is_busy(self) -> Any:
        return self.rows.counts < self.rows.limits

    def read(self, prompts: Sequence[Sequence[int]], rows: int, length: int) -> Read:
        ids, mask = np.zeros((rows, length), np.int32), np.zeros((rows, length), bool)
        for row, prompt in enumerate(prompts):
            ids[row, -len(prompt) :], mask[row, -len(prompt) :] = prompt, True
        pictures: Any = None
        if self._decoder.backbone.family.has_senses:
            ids, pictures = scenes.read(ids)
        elif (ids < 0).any():  # The last token, which is read later, is never a picture's.
            last = np.full((rows, length - 1), length - 2, np.int32)
            ids[:, :-1], pictures = batching.read(ids[:, :-1], last, batching.room_for(ids))
        return Read(self._decoder.read(self._weights, ids, mask, pictures), length)

    def admit(self, read: Read, jobs: Mapping[int, tuple[int, Job]]) -> None:
        """`jobs` has, for some free rows, the row of `read` that holds its prompt."""
        origins = np.full(len(self.rows.tokens), -1, np.int32)
        for row, (origin, job) in jobs.items():
            origins[row] = origin
            self.begin(row, job, read.length - len(job.prompt))
        self._caches = self._decoder.place(self._caches, read.caches, origins)

    def begin(self, row: int, job: Job, padding: int) -> None:
        """The row's cache must hold the prompt, after that much padding, before it advances."""
        rows, backbone = self.rows, self._decoder.backbone
        own = backbone.decoder_tokens([*[0] * padding, *job.prompt])
        rows.tokens[row], rows.slots[row] = own[-1], len(own) - 1
        rows.numbers[row], rows.counts[row], rows.limits[row] = job.number, 0, job.limit
        rows.prompts[row] = False
        rows.prompts[row, padding : padding + len(job.prompt)] = True
        if rows.seen is not None:
            rows.seen[row] = False
            rows.seen[row, backbone.decoder_tokens(views.as_tokens(job.prompt))] = True
        if rows.shifts is not None:
            rows.shifts[row] = sum(view.shift for _, _, view in views.runs(job.prompt) if view)

    def extend(self, ids: Sequence[int], slot: int) -> None:
        """Reads tokens into the cache of a pool of one row, from that slot on."""
        rows = self.rows._replace(slots=np.array([slot], np.int32))
        self._caches = self._decoder.extend(
            self._weights, self._caches, rows, np.array([ids], np.int32), self.capacity
        )

    def end(self, row: int) -> None:
        self.rows.limits[row] = self.rows.counts[row]

    def advance(self, steps: int, busy: int = 0) -> dict[int, Chosen]:
        """By row, what was chosen in up to `steps`, while more than `busy` rows were."""
        before, until = self.rows.counts, (steps, busy)
        self._caches, *found = self._decoder.advance(
            self._weights, self._caches, self.rows, self.draw, until, self.capacity
        )
        self.rows, (tokens, entropies) = jax.tree.map(np.array, found)
        gained = enumerate((self.rows.counts - before).tolist())
        return {
            r: Chosen(tokens[r, :n].tolist(), entropies[r, :n].tolist()) for r, n in gained if n
        }

    def resize(self, size: int, capacity: int) -> None:
        """Keeps the busy rows, which may move."""
        kept = np.argsort(~self.is_busy, kind="stable")[:size].astype(np.int32)
        self.rows, self.capacity = jax.tree.map(lambda x: x[kept], self.rows), capacity
        empty = self._decoder.empty(self._weights, self.rows, capacity)
        self._caches = self._decoder.place(empty, self._caches, np.where(self.is_busy, kept, -1))


def draw_of(sampling: Sampling, stops: Stops, seed: int, vocabulary: int) -> Draw:
    filters = sampling.top_k or vocabulary, sampling.top_p, sampling.min_p
    penalty = sampling.repetition_penalty
    settings = sampling.temperature or None, filters if sampling.filters else None
    floats = jax.tree.map(np.float32, (*settings, None if penalty == 1 else penalty))
    return Draw(np.uint32(seed % 2**32), np.isin(np.arange(vocabulary), stops.ids), *floats)
