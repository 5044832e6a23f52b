"""Reads a source's rows as examples, and keeps count of the rows that cannot be used."""

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from kerasft.data import fields, layouts
from kerasft.data.chats.messages import Chat, unused_keys
from kerasft.data.chats.template import OTHER_TEMPLATE
from kerasft.data.examples import Example, example_of
from kerasft.data.layouts import Kind, Layout
from kerasft.data.preferences import Preference
from kerasft.data.sources.objects import Items, plain
from kerasft.data.sources.parts import BadRowError, Part, Passage, Row, Source
from kerasft.errors import InputError
from kerasft.notices import inert

_ROWS_TO_RECOGNISE = 100
_BAD_ROWS_KEPT = 10_000
_COLUMNS_KEPT = 100

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    columns: Mapping[str, str] | None = None
    skip_bad_rows: bool = False
    formatting_func: Callable[[Any], Any] | None = None
    # In a mixture, a source without those columns may have a layout of its own.
    columns_are_optional: bool = False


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
    # What the template did, with the number of chats that it did it to.
    template_notes: dict[str, int] = field(default_factory=collections.Counter)
    largest_id: int = 0
    # The tokenizer's added tokens that occur, such as a template's markers, and that are targets.
    added_ids: list[int] = field(default_factory=list)
    added_targets: list[int] = field(default_factory=list)
    # What the notes and the faults call the parts.
    names: list[str] = field(default_factory=list)


class Reader:
    """Goes through a source once, so that it may be a generator."""

    def __init__(self, source: Source, options: Options) -> None:
        self.source, self.options = source, options
        self.findings = Findings(names=[part.name for part in source.parts])
        self._opened: tuple[Layout | None, list[Row], Iterator[Row]] | None = None
        self._done = 0

    def wants_template(self) -> bool:
        """Whether the first example is a chat, or in a layout that stands for one."""
        self._opened = self._opened or self._open(self.source.parts[0])
        layout, first, _ = self._opened
        try:
            example = layout and example_of(first[-1].value, layout)
        except BadRowError:
            example = None
        if isinstance(example, Preference):
            example = example.sides[0]
        if isinstance(example, Chat) or not layout:
            return bool(layout)
        for_chats = (layout.optional.get(name) in first[-1].value for name in ("system", "tools"))
        return layout.is_alpaca or "messages" in layout.needed or any(for_chats)

    def share_read(self) -> float | None:
        parts = self.source.parts
        share = parts[min(self._done, len(parts) - 1)].share_read()
        return None if share is None else min((self._done + share) / len(parts), 1)

    def each(self, use: Callable[[Example], T]) -> Iterator[T]:
        """What `use` makes of each example. If it raises `BadRowError`, the row is a bad one."""
        for part in self.source.parts:
            layout, first, rest = self._opened or self._open(part)
            self._opened = None
            if layout:
                yield from self._each_of(itertools.chain(first, rest), layout, use)
            else:
                part.notes.append(f"{part.name} is empty.")
            self.findings.notes += part.notes
            self._done += 1

    def _each_of(
        self, rows: Iterator[Row], layout: Layout, use: Callable[[Example], T]
    ) -> Iterator[T]:
        self.findings.layouts = list(dict.fromkeys([*self.findings.layouts, layout.name]))
        self.findings.kinds = list(dict.fromkeys([*self.findings.kinds, layout.kind]))
        seen = {*layout.needed.values(), *layout.optional.values()}
        for number, (place, value, fault) in enumerate(rows):
            try:
                if fault:
                    raise BadRowError(fault)
                if not seen.issuperset(value):
                    self._unused(str(key) for key in value if key not in seen)
                    seen.update(value)
                for column in layout.needed.values() if number < _ROWS_TO_RECOGNISE else ():
                    self._unused(f"{column}[].{key}" for key in unused_keys(value.get(column)))
                result = use(example_of(value, layout))
            except BadRowError as error:
                self._bad(place, str(error))
            else:
                yield result

    def _unused(self, names: Iterator[str]) -> None:
        known = dict.fromkeys([*self.findings.unused_columns, *names])
        self.findings.unused_columns = list(known)[:_COLUMNS_KEPT]

    def _bad(self, place: str, fault: str) -> None:
        if not self.options.skip_bad_rows:
            fix = "Fix the row, or pass --skip-bad-rows to leave it out."
            if fault.endswith(OTHER_TEMPLATE):
                fix = "Or pass --skip-bad-rows to leave such rows out."
            raise InputError(inert(f"{place}: {fault} {fix}")) from None
        self.findings.bad_rows += 1
        if len(self.findings.faults) < _BAD_ROWS_KEPT:
            self.findings.faults.append(inert(f"{place}: {fault.splitlines()[0]}"))

    def _open(self, part: Part) -> tuple[Layout | None, list[Row], Iterator[Row]]:
        """The layout, the rows that were read to find it, and the rest."""
        part.notes.clear()
        rows: Iterator[Row] = map(self._formatted, part.rows(self._columns_used))
        first = list[Row]()
        for row in itertools.islice(rows, _ROWS_TO_RECOGNISE):
            first.append(row)
            if row.fault and not self.options.skip_bad_rows:
                self._bad(row.place, row.fault)
            if not row.fault and (found := self._candidates(row.value)):
                if found[0].kind == "demos" and layouts.lacks_verdict(row.value):
                    more, rows = self._up_to_verdict(rows)
                    first += more
                    row, found = first[-1], self._candidates(first[-1].value)
                if len(found) > 1:
                    raise layouts.ambiguous(row.place, row.value, found)
                columns = self.options.columns
                self.findings.used_given_columns |= bool(
                    columns and layouts.candidates(row.value, columns)
                )
                return found[0], first, rows
        if readable := next((row for row in first if not row.fault), None):
            raise layouts.unrecognised(readable.place, readable.value, self.options.columns)
        if first:
            raise InputError(inert(f"{first[0].place}: {first[0].fault}"))
        return None, first, rows

    def _up_to_verdict(self, rows: Iterator[Row]) -> tuple[list[Row], Iterator[Row]]:
        """The rows through the next preference, or none if that is not near; and the rest."""
        ahead = list[Row]()
        for row in itertools.islice(rows, _ROWS_TO_RECOGNISE):
            ahead.append(row)
            if not row.fault and any(each.kind != "demos" for each in self._candidates(row.value)):
                return ahead, rows
        return [], itertools.chain(ahead, rows)

    def _candidates(self, row: Mapping[Any, Any]) -> list[Layout]:
        found = layouts.candidates(row, self.options.columns)
        return found or (layouts.candidates(row, None) if self.options.columns_are_optional else [])

    def _columns_used(self, names: Sequence[str]) -> int:
        found = self._candidates(dict.fromkeys(names, ""))
        return max((len(layout.needed) for layout in found), default=0)

    def _formatted(self, row: Row) -> Row:
        """The row as a mapping of columns, after the user's function."""
        place, value, fault = row
        function = self.options.formatting_func
        if fault or (type(value) is dict and not function):
            return row
        try:
            if function:
                value = plain(_call(function, row))
            if isinstance(value, str) and (function or isinstance(self.source.parts[0], Items)):
                value = {"text": value}
            elif isinstance(value, list) and value and isinstance(value[0], Mapping):
                value = {"messages": value}
            elif not isinstance(value, Mapping):
                what = "the result of formatting_func" if function else "this row"
                fields.refuse(what, value, "an object with columns, or a list of messages")
        except BadRowError as error:
            return Row(place, None, str(error))
        return Row(place, value)


def _call(function: Callable[[Any], Any], row: Row) -> Any:
    value = row.value
    if isinstance(value, dict) and isinstance(passage := value.get("text"), Passage):
        if not (passage.is_first and passage.is_last):
            raise InputError(f"{row.place}: this text is too long for a formatting_func.")
        value = {"text": passage.text}
    try:
        return function(value)
    except Exception as error:
        error.add_note(f"formatting_func raised this for {row.place}.")
        raise
