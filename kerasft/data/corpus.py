"""The tokenized rows of one or several sources, before they are fitted to a length."""

import datetime
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kerasft._internal.errors import InputError
from kerasft._internal.notices import count
from kerasft.data import fitting
from kerasft.data.batch import NO_PICTURES, PictureSizes
from kerasft.data.examples import Example
from kerasft.data.findings import Findings
from kerasft.data.framing import Framing
from kerasft.data.layouts import COMPARED, Kind
from kerasft.data.selection import Selection
from kerasft.data.sources.base import Row

_SPARE_CELLS = 1.25
_NAMES = {
    "demos": "examples to imitate",
    "pairs": "chosen and rejected replies",
    "labels": "replies that are labelled true or false",
    "prompts": "prompts, from kerasft.load_prompts",
    "classes": "labelled texts, from kerasft.load_labelled",
}
ONE_SIDE = "--columns prompt=prompt,completion=chosen, or messages=chosen if that holds its prompt"
_FIXES = {
    "demos": "Name the columns, as in --columns prompt=question,chosen=better,rejected=worse or "
    "prompt=question,completion=answer,label=good; or use `kerasft sft`.",
    "pairs": "Use `kerasft dpo` or a loss such as kerasft.losses.DPO(); or take one side, as in "
    f"{ONE_SIDE}.",
    "labels": "Use `kerasft dpo --loss-type kto` or kerasft.losses.KTO(); or ignore the labels, as "
    "in --columns prompt=prompt,completion=completion.",
    "prompts": "Use kerasft.losses.GRPO or Distillation, or load replies too with load_dataset.",
    "classes": "Use a kerasft.TextClassifier, with its default loss.",
}


@dataclass(frozen=True)
class Corpus:
    # These three have an item for each source.
    names: Sequence[str]
    findings: Sequence[Findings] = field(repr=False)
    weights: Sequence[float] | None
    records: Selection
    # The day that the chat template was told it is, if it asks; and the same rows for another.
    date: datetime.date | None
    on_date: Callable[[datetime.date], "Corpus"] = field(repr=False)
    framing: Framing
    is_held_out: bool = False
    # How many examples were left out because they are in the training data.
    also_trained: int = 0
    # From a source's number to its rows that could be used, each with its example.
    read_again: Callable[[int], Iterable[tuple[Row, Example]]] = field(
        default=lambda number: (), repr=False
    )

    @property
    def name(self) -> str:
        return " + ".join(self.names) + " (held out)" * self.is_held_out

    def whole_length(self, context_length: int | None) -> int:
        """The length that cuts no example. If the model's context is shorter, that is an error."""
        table = self.records.table
        examples = self.records.where(~table["is_text"] & (table["targets"] > 0))
        lengths = self.framing.sequence_lengths(examples).max(0)
        longest = int(lengths.max(initial=0))
        is_clipped = any(each.clipped for each in self.findings)
        if context_length is None or (longest <= context_length and not is_clipped):
            return longest
        too_long = int((lengths > context_length).sum())
        raise InputError(
            f"{self.name} has {count(too_long or 1, 'example')} of {len(self.records):,} longer "
            f"than the model's context of {context_length:,} tokens; the longest has "
            f"{'over ' * is_clipped}{longest:,}. Shorten or remove such rows, or choose a model "
            f"with a longer context. To cut them and lose what comes after, give --max-length "
            f"{context_length} (in Python, max_length=). A model without learned positions also "
            "takes a larger one."
        )

    def picture_sizes(self) -> PictureSizes:
        """A step's fullest row has more than the mean, and then is rounded up."""
        if not (largest := max(each.largest_view for each in self.findings)):
            return NO_PICTURES
        tokens = sum(len(store.tokens) for store in self.records.stores)
        share = sum(each.picture_tokens for each in self.findings) / tokens
        return PictureSizes(largest, _SPARE_CELLS * min(2 * share, 1))

    @property
    def kind(self) -> Kind:
        first, *others = dict.fromkeys(kind for each in self.findings for kind in each.kinds)
        if others:
            raise InputError(
                f"{self.name} mixes layouts that no one loss takes: {self.layout}. Train on each "
                "in a run of its own."
            )
        return first

    def require(self, kind: Kind) -> None:
        """Refuses data that a loss for examples of this kind cannot use."""
        if self.kind != kind:
            fix = _FIXES[self.kind]
            if kind in ("prompts", "classes") and self.kind == "demos":
                fix = "Load it with that."
            if (kind, self.kind) == ("classes", "pairs"):
                fix = "For a reward model, compile with loss=kerasft.losses.BradleyTerry()."
            raise InputError(
                f"{self.name} holds {self.layout}, but this loss takes {_NAMES[kind]}. {fix}"
            )

    @property
    def layout(self) -> str:
        return ", ".join(dict.fromkeys(name for each in self.findings for name in each.layouts))

    def split(self, fraction: float, seed: int, max_length: int) -> tuple["Corpus", "Corpus"]:
        """Holds records out by a hash of their tokens, so that copies fall on one side.

        Preferences go by their prompts, and the examples of one chat go together. If there are too
        few for the fraction, as with one book, pieces of texts are held out.
        """
        if not 0 < fraction < 1:
            raise InputError(f"eval_fraction must be between 0 and 1. Received: {fraction}.")
        records = self.records
        if len(records) * fraction < 1:
            records = fitting.split_texts(records, max_length)
        hashes = (records.prompts() if self.kind in COMPARED else records).hashes(seed)
        hashes = hashes[records.firsts_of_rows()]
        distinct = np.unique(hashes[records.table["targets"] > 0])
        if len(distinct) < 2:
            raise InputError(
                f"{self.name} has only one distinct example, so none can be held out. "
                "Add examples, or leave out --eval-fraction."
            )
        size = np.clip(round(fraction * len(distinct)), 1, len(distinct) - 1)
        is_held_out = (hashes <= distinct[size - 1]) & (records.table["targets"] > 0)

        def side(index: int) -> "Corpus":
            return replace(
                self,
                records=records.where(is_held_out == index),
                weights=None if index else self.weights,
                on_date=lambda date: self.on_date(date).split(fraction, seed, max_length)[index],
                is_held_out=bool(index),
            )

        return side(0), side(1)

    def without(self, trained: "Corpus") -> "Corpus":
        """Leaves out the records that are also there."""
        records = self.records
        is_known = np.isin(records.hashes(), trained.records.hashes())
        is_known &= records.table["targets"] > 0
        if not is_known.any():
            return self
        kept = records.where(~is_known)
        if not kept.table["targets"].any():
            raise InputError(
                f"Every example of {self.name} is also in the training data, so none is left to "
                "validate on. Give other examples, or hold some out with --eval-fraction (in "
                "Python, Dataset.split)."
            )
        return replace(
            self,
            records=kept,
            weights=None,
            on_date=lambda date: self.on_date(date).without(trained.on_date(date)),
            also_trained=self.also_trained + len(records) - len(kept),
        )
