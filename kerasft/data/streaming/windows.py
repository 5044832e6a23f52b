"""Tokenizes some thousands of rows at a time, and shuffles and packs them among themselves."""

import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerasft._internal.errors import InputError
from kerasft.data import packing, tokenizing
from kerasft.data.dataset import Batching
from kerasft.data.encoding import Rendered
from kerasft.data.examples import example_of
from kerasft.data.pictures.placing import Gallery
from kerasft.data.selection import Selection
from kerasft.data.sources.base import BadRowError, Row
from kerasft.data.store import Store, Tokens
from kerasft.data.survey import Survey
from kerasft.data.tokenizer import Tokenizer

# Fewer than most tokens have, so that a window is seldom much too large.
_CHARACTERS_PER_TOKEN = 3
_CHUNK_CHARACTERS = 2**20
# A stream that gives so many rows and nothing to train on would never give anything.
_MOST_IDLE_ROWS = 100_000
# A source's number, and one of its rows.
Sourced = tuple[int, Row]


class Window(NamedTuple):
    rows: list[list[Tokens]]
    # For the user: each bad row that was left out, and what else was lost, by kind.
    faults: list[str]
    losses: collections.Counter[str]


@dataclass
class Packer:
    tokenizer: Tokenizer
    # Each source's.
    surveys: Sequence[Survey]
    batching: Batching
    row_length: int
    skips_bad_rows: bool
    gallery: Gallery | None
    # The hashes of the examples that are not to be trained on.
    held_out: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))

    def window(self, rows: Iterator[Sourced | None], size: int, seed: Sequence[int]) -> Window:
        """Of about `size` tokens, or fewer if a `None` ends it."""
        faults, losses = list[str](), collections.Counter[str]()
        examples, is_text = self._examples(iter(rows.__next__, None), size, faults)
        if not examples:
            return Window([], faults, losses)
        store = Store.of(examples, ())
        store.records["is_text"] = is_text
        records, framing = Selection.of([store]), self.tokenizer.framing
        is_held_out = np.isin(records.hashes(), self.held_out)
        limit = self.batching.max_length or max(self.row_length, int(records.lengths.max()))
        fitted, cuts = framing.fit(records.where(~is_held_out), limit, self.row_length)
        losses["that the held-out data also has, and that were left out"] = int(is_held_out.sum())
        losses["cut at max_length"] = cuts.cut_examples
        losses["dropped, with nothing to train on"] = cuts.dropped_by_cut + cuts.without_target
        laid = self._packed(fitted, np.random.default_rng(seed)) if len(fitted) else []
        return Window([[fitted[number] for number in row] for row in laid], faults, +losses)

    def _packed(self, examples: Selection, draw: np.random.Generator) -> list[list[int]]:
        asked = self.batching
        sizes = np.minimum(self.tokenizer.framing.side_lengths(examples), self.row_length)
        rows = packing.one_each(examples.lengths)
        if asked.packing:
            rows = packing.pack(sizes, self.row_length, asked.shuffle, int(draw.integers(2**31)))
        return [rows[n] for n in (draw.permutation if asked.shuffle else range)(len(rows))]

    def _examples(
        self, rows: Iterator[Sourced], size: int, faults: list[str]
    ) -> tuple[list[Tokens], list[bool]]:
        limit, context = self.batching.max_length, self.tokenizer.context_length
        encoder, framing = tokenizing.encoder_for(self.tokenizer, limit), self.tokenizer.framing
        rendered = self._rendered(rows, encoder.render, faults)
        examples, is_text, tokens = list[Tokens](), list[bool](), 0
        while tokens < size and (chunk := _take(rendered, size - tokens)):
            encodings = encoder.encode([example for _, example in chunk])
            for (place, example), encoding in zip(chunk, encodings, strict=True):
                own = encoder.mark(example, encoding)
                tokens += max(len(own), 1)
                longest = max(framing.lengths_of(own))
                if not (limit or example.is_text) and context and longest > context:
                    fault = (
                        f"this example is longer than the model's context of {context:,} tokens."
                    )
                    self._bad(place, fault, faults)
                else:
                    examples.append(own)
                    is_text.append(example.is_text)
        return examples, is_text

    def _rendered(
        self, rows: Iterator[Sourced], render: Callable[..., list[Rendered]], faults: list[str]
    ) -> Iterator[list[tuple[str, Rendered]]]:
        for source, row in rows:
            place, value, fault = row
            try:
                if fault:
                    raise BadRowError(fault)
                layout = self.surveys[source].layout_beyond(row)
                first, *rest = render(example_of(value, layout, self.gallery))
            except BadRowError as error:
                self._bad(place, str(error), faults)
            else:
                # The passage before a text file's next one may be in another window.
                yield [(place, each) for each in (first._replace(continues=False), *rest)]

    def _bad(self, place: str, fault: str, faults: list[str]) -> None:
        if not self.skips_bad_rows:
            raise InputError(
                f"{place}: {fault} To go on without such rows, add --skip-bad-rows (in Python, "
                "skip_bad_rows=True). A shard that is changed would make it another run."
            )
        faults.append(f"{place}: {fault.splitlines()[0]}")
        if len(faults) >= _MOST_IDLE_ROWS:
            raise InputError(f"{len(faults):,} rows close together are bad. One is {faults[0]}")


def _take(
    rendered: Iterator[list[tuple[str, Rendered]]], tokens: int
) -> list[tuple[str, Rendered]]:
    chunk, room = [], min(tokens * _CHARACTERS_PER_TOKEN, _CHUNK_CHARACTERS)
    while room > 0 and (examples := next(rendered, None)):
        chunk += examples
        for _, each in examples:
            room -= len(each.text) or len(each.tokens or "x") * _CHARACTERS_PER_TOKEN
    return chunk
