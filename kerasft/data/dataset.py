"""Batches as a function of the data, the seed and the step."""

import datetime
import functools
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerasft._internal.errors import InputError, as_whole
from kerasft._internal.notices import count, inert, notify, row_lengths
from kerasft.data import defaults, mixing, packing
from kerasft.data.batch import Batch
from kerasft.data.batch_source import BatchSource
from kerasft.data.corpus import Corpus
from kerasft.data.layouts import COMPARED, listed
from kerasft.data.lengths import RowLengths
from kerasft.data.pictures import batching as picture_batching
from kerasft.data.rows import Sharing, build_comparisons
from kerasft.data.trees import Forest, Trees


@dataclass(frozen=True)
class Batching:
    """How examples become batches. `None` is chosen from the data."""

    batch_size: int | None = None
    gradient_accumulation_steps: int = 1
    max_length: int | None = None
    packing: bool = True
    shuffle: bool = True
    seed: int = 0
    # Without a `max_length`, what rows are packed to. A longer example is then kept whole.
    row_length: int | None = None

    def __post_init__(self) -> None:
        least = {"batch_size": 1, "gradient_accumulation_steps": 1, "max_length": 2, "seed": 0}
        for name, minimum in least.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, as_whole(name, value, minimum))


class Dataset(BatchSource):
    """Tokenized and packed examples, for `fit` and `evaluate`. `load_dataset` makes one.

    Its length is the steps in an epoch.

    Example:
        train, held_out = kerasft.load_dataset("chats.jsonl", model.tokenizer).split(0.1)
        model.fit(train, validation_data=held_out)
    """

    def __init__(self, corpus: Corpus, batching: Batching, context_length: int | None) -> None:
        self.corpus, self._asked, self._context_length = corpus, batching, context_length
        packed = batching.max_length or batching.row_length
        self._packed_length = packed = packed or defaults.row_length(corpus, context_length)
        self.max_length = batching.max_length or max(packed, corpus.whole_length(context_length))
        self.unmixed, self._cuts = corpus.framing.fit(corpus.records, self.max_length, packed)
        if not self.unmixed:
            fix = "Raise --max-length." if self._cuts.dropped_by_cut else "Each needs a reply."
            causes = " ".join(self._describe_cuts())
            raise InputError(f"{corpus.name} has no example left to train on. {causes} {fix}")
        self.examples = self.unmixed
        if corpus.weights:
            self.examples = mixing.mix(self.unmixed, corpus.names, corpus.weights, batching.seed)
        # Both sequences of a preference are in one row.
        lengths, room = self.examples.lengths, packed * (1 + (corpus.kind in COMPARED))
        sizes = corpus.framing.side_lengths(self.examples)
        # An example that is longer than a row has one to itself.
        taken = np.minimum(sizes, room)
        if batching.packing and corpus.kind != "prompts":
            self._rows = packing.pack(taken, room, batching.shuffle, batching.seed)
        else:
            self._rows = packing.one_each(lengths)
        self.batch_size = batching.batch_size or defaults.batch_size(
            len(self._rows), batching.gradient_accumulation_steps
        )
        self._rows_per_step = self.batch_size * batching.gradient_accumulation_steps
        self._lengths = RowLengths(self._rows, sizes, room)
        *encoder, length = self._lengths.longest
        self.shape = self.batch_size, batching.gradient_accumulation_steps, length
        self.encoder_length, self.encoder_tokens = sum(encoder), int(sizes[:-1].sum())
        self.longest_example = int(corpus.framing.sequence_lengths(self.examples).max())
        self.tokens = int(lengths.sum())
        self.trained_tokens = int(self.examples.table["targets"].sum())
        self.largest_id = max(each.largest_id for each in corpus.findings)
        self.pictures = corpus.picture_sizes()
        self.added_ids = sorted({i for each in corpus.findings for i in each.added_ids})
        self.added_targets = sorted({i for each in corpus.findings for i in each.added_targets})

    def __len__(self) -> int:
        return math.ceil(len(self._rows) / self._rows_per_step)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.batch, range(len(self)))

    def batch(self, step: int, model: Any = None) -> Batch:
        """The rows of a step, counted from 0 across epochs. A short last batch gets empty rows.

        Arrays are `[batch_size, length]`, or `[batch_size, accumulation steps, length]`.
        """
        batch, (size, steps, _) = self.rows(step, range(self._rows_per_step)), self.shape
        batch = picture_batching.attached(batch)
        return batch.grouped(size) if steps > 1 else batch

    def _rows_of(self, step: int) -> NDArray[np.int64]:
        epoch, index = divmod(step, len(self))
        size = self._rows_per_step
        order = _order(len(self._rows), self._asked.seed, epoch, self._asked.shuffle)
        return order[index * size : (index + 1) * size]

    def _packed(self, step: int) -> list[list[int]]:
        rows = self._rows_of(step)
        groups = self._lengths.joined(rows) if self._asked.packing else rows[:, None].tolist()
        return [[number for row in group for number in self._rows[row]] for group in groups]

    @property
    def has_long_rows(self) -> bool:
        """Whether some steps have longer rows, and leave some of them empty."""
        return bool(self._lengths.long_rows)

    def share_of_shape(self, step: int) -> float:
        """The places in a step's filled rows, as a share of those in `shape`."""
        length = self._lengths.of(self._rows_of(step))[-1]
        return len(self._packed(step)) * length / math.prod(self.shape)

    @property
    def most_examples(self) -> int:
        """In any one step."""
        most = self._rows_per_step * int(np.diff(self._rows.starts).max())
        return min(most, len(self.examples))

    def numbers(self, step: int) -> list[int]:
        """Those of a step's examples."""
        return [number for row in self._packed(step) for number in row]

    def _as_trees(self, step: int, trees: Trees) -> tuple[list[list[int]], int]:
        numbers = self.numbers(step)
        forest = Forest([self.examples[n] for n in numbers], trees.sharing)
        dealt: list[list[int]] = [[]] * (trees.width * trees.micro_batches)
        for index, row in enumerate(forest.rows(length := trees.length_for(forest))):
            micro_batch, place = divmod(index, trees.width)
            dealt[place * trees.micro_batches + micro_batch] = [numbers[i] for i in row]
        return dealt, length

    def rows(
        self, step: int, places: Sequence[int], trees: Trees | None = None, longest: bool = False
    ) -> Batch:
        """Only some rows of a step, as `[rows, length]`. Those past its end are empty.

        With `longest`, every step's rows have one length.
        """
        lengths = self._lengths.longest if longest else self._lengths.of(self._rows_of(step))
        every, length = self._as_trees(step, trees) if trees else (self._packed(step), lengths[-1])
        numbers = [every[place] if place < len(every) else [] for place in places]
        rows = [[self.examples[number] for number in row] for row in numbers]
        sharing = trees.sharing if trees else Sharing.NONE
        batch = self.corpus.framing.batch(rows, (*lengths[:-1], length), sharing)
        if self.corpus.kind != "demos":
            batch = batch._replace(comparisons=build_comparisons(rows, numbers, length, sharing))
        draw = np.random.default_rng([self._asked.seed, step, 1])
        seeds = draw.integers(2**31, size=(max(places) + 1, 1), dtype=np.int32)
        return batch._replace(row_seeds=seeds[list(places)])

    def steps_for(self, tokens: int) -> int:
        """The fewest steps whose examples have that many tokens."""
        epochs, rest = divmod(tokens - 1, self.tokens)
        order = _order(len(self._rows), self._asked.seed, epochs, self._asked.shuffle)
        last_row = self._rows.fills(self.examples.lengths)[order].cumsum().searchsorted(rest + 1)
        return epochs * len(self) + int(last_row) // self._rows_per_step + 1

    def split(self, fraction: float) -> tuple["Dataset", "Dataset"]:
        """Gives the examples to train on, and about `fraction` of them held out.

        The split depends on the examples and the seed alone, and copies fall on one side.
        """
        batching = replace(self._asked, row_length=self._packed_length)
        return split(self.corpus, batching, self._context_length, fraction)

    def sample(self) -> "Dataset":
        """The examples that are at hand, which here are all."""
        return self

    def like(self, corpus: Corpus) -> "Dataset":
        """Other examples in batches no larger than these, for validation."""
        asked, length = self._asked, self._packed_length
        batching = Batching(self.batch_size, 1, asked.max_length, asked.packing, row_length=length)
        return Dataset(corpus.without(self.corpus), batching, self._context_length)

    def without(self, trained: "Dataset") -> "Dataset":
        """Leaves out the examples that are also in the training data, and says how many.

        `fit` does this to its `validation_data`.

        Example:
            model.evaluate(held_out.without(train))
        """
        if (corpus := self.corpus.without(trained.corpus)) is self.corpus:
            return self
        notify(inert(f"{corpus.name}: {_left_out(corpus)}"))
        batching = replace(self._asked, batch_size=self.batch_size, row_length=self._packed_length)
        return Dataset(corpus, batching, self._context_length)

    def on_date(self, date: datetime.date) -> "Dataset":
        """The same data, as the chat template writes it on another day."""
        if self.corpus.date in (None, date):
            return self
        return Dataset(self.corpus.on_date(date), self._asked, self._context_length)

    @functools.cached_property
    def keys_seen(self) -> float:
        """How many tokens each attends to, on average."""
        lengths = self.corpus.framing.sequence_lengths(self.examples).astype(float)
        return float((lengths * (lengths + 1) / 2).sum()) / self.tokens

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes whenever any step's examples would."""
        asked = self._asked
        settings = (self._rows_per_step, self.max_length, asked.packing, asked.shuffle, asked.seed)
        digest = hashlib.sha256(repr(settings).encode())
        digest.update(self.corpus.records.digests().data)
        digest.update(self._annotations)
        if self._packed_length != self.max_length:
            digest.update(b"packed to %d" % self._packed_length)
        if not self._rows.is_best_fit:
            digest.update(b"exact sums")
        if self.corpus.weights:
            digest.update(self.examples.table["start"].astype("<i8").data)
        return digest.hexdigest()[:16]

    @functools.cached_property
    def content(self) -> str:
        """Changes whenever the examples would, whatever their batches."""
        parts = self.corpus.records.digests().tobytes(), self.examples.table.tobytes()
        return hashlib.sha256(b"".join(parts) + self._annotations).hexdigest()

    @property
    def _annotations(self) -> bytes:
        """What an example has besides its tokens. That does not include its place."""
        return "".join(ascii(each[-1]) for each in self.corpus.records.annotations()).encode()

    @property
    def seed(self) -> int:
        return self._asked.seed

    @property
    def fill(self) -> float:
        """The share of the rows' places that hold an example's token."""
        return self.tokens / self._lengths.places

    def summary(self) -> str:
        """The size of the data, its batches, and everything that was cut or left out."""
        corpus, are_prompts = self.corpus, self.corpus.kind == "prompts"
        trained = f", {self.trained_tokens:,} trained" * (corpus.kind in ("demos", *COMPARED))
        rows = f"{count(len(self._rows), 'row')} of {row_lengths(self._lengths.usual)} tokens"
        step = count(self._rows_per_step, "prompt" if are_prompts else "row")
        lines = [
            f"{corpus.name}: {count(len(self.examples), 'example')} ({corpus.layout}), "
            f"{count(self.tokens, 'token')}{trained}; the longest has {self.longest_example:,}.",
            f"{rows}, {self.fill:.1%} full; " * (not are_prompts)
            + f"{step} a step, {count(len(self), 'step')} an epoch.",
            *self._describe_cuts(),
        ]
        if self._lengths.usual != self._lengths.longest and not are_prompts:
            lines.append(
                f"Kept {count(self._lengths.long_rows, 'long example')} whole. A step that holds "
                f"one has rows of up to {row_lengths(self._lengths.longest)} tokens."
            )
        if self.corpus.kind == "labels":
            good = int((self.examples.table["label"] > 0).sum())
            lines.append(
                f"{good:,} are good and {len(self.examples) - good:,} bad. The tokens count each "
                "prompt again with another's reply."
            )
        if not self.corpus.is_held_out:
            lines += self._describe_sources()
        return inert("\n  ".join(lines))

    def _describe_cuts(self) -> Iterator[str]:
        yield from self._cuts.describe(self.max_length, self._packed_length)
        if clipped := sum(each.clipped for each in self.corpus.findings):
            yield (
                f"Only the start of {count(clipped, 'very long example')} was tokenized, so the "
                "cut loses more than is counted."
            )
        if cut := sum(each.cut_texts for each in self.corpus.findings):
            yield f"Cut {count(cut, 'text')} at max_length ({self.max_length:,} tokens)."
        if self.corpus.also_trained:
            yield _left_out(self.corpus)

    def _describe_sources(self) -> Iterator[str]:
        corpus = self.corpus
        for number, name in enumerate(corpus.names if len(corpus.names) > 1 else ()):
            own = self.examples.table[self.examples.table["store"] == number]
            distinct = int((self.unmixed.table["store"] == number).sum())
            repeats = f", each {len(own) / distinct:.3g} times" if len(own) > distinct else ""
            yield (
                f"{name}: {count(distinct, 'example')}{repeats}; "
                f"{len(own) / len(self.examples):.0%} of the examples, and "
                f"{own['targets'].sum() / self.trained_tokens:.0%} of the trained tokens."
            )
        if cells := sum(each.picture_tokens for each in corpus.findings):
            yield f"Pictures take {count(cells, 'token')} in all the rows that were read."
        if unused := dict.fromkeys(c for each in corpus.findings for c in each.unused_columns):
            yield f"Columns that are not used: {listed(unused)}."
        if bad_rows := sum(each.bad_rows for each in corpus.findings):
            yield f"Skipped {count(bad_rows, 'bad row')}."


class Derived(BatchSource):
    """A source whose batches are made from a dataset's, with the model's help."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self.pictures = dataset, dataset.pictures

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def fingerprint(self) -> str:
        return self.dataset.fingerprint

    def logs(self, whole_epoch: bool) -> dict[str, float]:
        """More for `fit` to log: of the latest batch, or of the epoch that has ended."""
        return {}


def dataset_of(source: BatchSource | None) -> Dataset | None:
    if isinstance(source, Derived):
        return source.dataset
    return source if isinstance(source, Dataset) else None


def _left_out(corpus: Corpus) -> str:
    return f"Left out {count(corpus.also_trained, 'example')} that the training data also has."


def split(
    corpus: Corpus, batching: Batching, context_length: int | None, fraction: float
) -> tuple[Dataset, Dataset]:
    length = (
        batching.max_length or batching.row_length or defaults.row_length(corpus, context_length)
    )
    batching = replace(batching, row_length=length)
    if not batching.max_length:
        corpus.whole_length(context_length)  # Its refusal counts the examples of both sides.
    train, held_out = corpus.split(fraction, batching.seed, length)
    first = Dataset(train, batching, context_length)
    return first, first.like(held_out)


@functools.lru_cache(maxsize=4)
def _order(rows: int, seed: int, epoch: int, shuffle: bool) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(rows) if shuffle else np.arange(rows)
