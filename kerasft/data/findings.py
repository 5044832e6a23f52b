"""What reading a source has shown, as plain JSON values."""

import collections
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kerasft._internal.errors import InputError
from kerasft._internal.notices import inert
from kerasft.data.chats.template import OTHER_TEMPLATE
from kerasft.data.layouts import Kind
from kerasft.data.pictures import views

_BAD_ROWS_KEPT = 10_000
COLUMNS_KEPT = 100


@dataclass
class Findings:
    layouts: list[str] = field(default_factory=list)
    kinds: list[Kind] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)
    used_given_columns: bool = False
    notes: list[str] = field(default_factory=list)
    bad_rows: int = 0
    faults: list[str] = field(default_factory=list)
    chats: int = 0
    # Examples so long that only their start was tokenized.
    clipped: int = 0
    # What the template did, with the number of chats that it did it to.
    template_notes: dict[str, int] = field(default_factory=collections.Counter)
    largest_id: int = 0
    # The tokenizer's added tokens that occur, such as a template's markers, and that are targets.
    added_ids: list[int] = field(default_factory=list)
    added_targets: list[int] = field(default_factory=list)
    # What the notes and the faults call the parts.
    names: list[str] = field(default_factory=list)
    # A classifier's texts that were cut to the most tokens.
    cut_texts: int = 0
    # The tokens that stand for pictures, and the most of them in one view.
    picture_tokens: int = 0
    largest_view: int = 0

    def add_views(self, ids: NDArray[np.int32]) -> None:
        for start, stop, _ in views.runs(ids):
            self.picture_tokens += stop - start
            self.largest_view = max(self.largest_view, stop - start)

    def require_rows(self, name: str, rows: int) -> None:
        if self.faults and not rows:
            raise InputError(f"Every row of {name} is bad. The first is {self.faults[0]}")
        if not rows:
            raise InputError(f"{name} is empty. Expected at least one row of data.")

    def add_unused(self, columns: list[str]) -> None:
        if columns:
            known = dict.fromkeys([*self.unused_columns, *columns])
            self.unused_columns = list(known)[:COLUMNS_KEPT]

    def add(self, later: "Findings") -> None:
        """Takes in those of the rows that come next."""
        for name in "layouts", "kinds":
            setattr(self, name, list(dict.fromkeys([*getattr(self, name), *getattr(later, name)])))
        for name in "added_ids", "added_targets":
            setattr(self, name, sorted({*getattr(self, name), *getattr(later, name)}))
        for name in "notes", "bad_rows", "chats", "clipped":
            setattr(self, name, getattr(self, name) + getattr(later, name))
        for note, chats in later.template_notes.items():
            self.template_notes[note] += chats
        self.add_unused(later.unused_columns)
        self.used_given_columns |= later.used_given_columns
        self.faults = (self.faults + later.faults)[:_BAD_ROWS_KEPT]
        self.largest_id = max(self.largest_id, later.largest_id)

    def add_fault(self, place: str, fault: str, skips: bool) -> None:
        if not skips:
            fix = "Fix the row, or pass --skip-bad-rows to leave it out."
            if fault.endswith(OTHER_TEMPLATE):
                fix = "Or pass --skip-bad-rows to leave such rows out."
            raise InputError(f"{place}: {fault} {fix}") from None
        self.bad_rows += 1
        if len(self.faults) < _BAD_ROWS_KEPT:
            self.faults.append(inert(f"{place}: {fault.splitlines()[0]}"))
