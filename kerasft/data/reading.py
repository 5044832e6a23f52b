"""Reads a source's rows as examples, and keeps count of the rows that cannot be used."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from kerasft._internal.errors import InputError
from kerasft._internal.notices import count, inert, notify
from kerasft.data import cache, fields, layouts, media
from kerasft.data.attachments import BadAttachmentError
from kerasft.data.chats.messages import unused_keys
from kerasft.data.examples import Example, example_of
from kerasft.data.findings import COLUMNS_KEPT, Findings
from kerasft.data.pictures.placing import NONE, Gallery
from kerasft.data.shapes import Cell
from kerasft.data.sounds import placing as sounds
from kerasft.data.sources.base import (
    BadRowError,
    DataSource,
    Format,
    HeaderTest,
    Passage,
    Row,
    Shard,
)
from kerasft.data.sources.decoding import require_encoding
from kerasft.data.sources.files import File
from kerasft.data.sources.objects import Items, plain
from kerasft.data.sources.spool import Spool
from kerasft.data.survey import Survey
from kerasft.data.workers import dividing, processes

# Files of fewer bytes are looked through in a moment.
_WORTH_REMEMBERING = 2**24
_SECONDS_BETWEEN_LINES = 15
# The time that finding the layout takes, beside tokenizing's.
_SLOWNESS = 0.125

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    columns: Mapping[str, str] | None = None
    skip_bad_rows: bool = False
    formatting_func: Callable[[Any], Any] | None = None
    # In a mixture, a source without those columns may have a layout of its own.
    columns_are_optional: bool = False
    encoding: str | None = None
    header: bool = True
    # It comes among the `columns`, as `image`. `none` leaves the pictures out.
    picture_column: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.columns, Mapping) and (named := self.columns.keys() & media.NAMED):
            object.__setattr__(self, "picture_column", self.columns[min(named)])
            object.__setattr__(self, "columns", media.other_columns(self.columns))
        if self.encoding is not None:
            require_encoding(self.encoding)


class _Surveyed(NamedTuple):
    survey: Survey
    # How many of its rows wait in the spool, if the part is not read again.
    spooled: int | None


class Reader:
    """Goes through a source twice: for its layout, and then for its examples.

    A generator and a `formatting_func` run once, and their rows wait in a temporary file.

    Attributes:
        row: The one that the latest example came from.
        sees_pictures: Whether the model does. Whoever has its tokenizer sets this.
        gallery: Where the latest row's pictures are, if it does.
        has_pictures: Whether an example has had one, or a row was skipped for its own.
    """

    row: Row

    def __init__(self, source: DataSource, options: Options) -> None:
        self.source, self.options = source, options
        self.findings = Findings(names=[part.name for part in source.parts])
        self._surveyed, self._spool = list[_Surveyed](), Spool()
        self._done, self._share_of_spool, self._shown = 0, 0.0, 0.0
        self.sees_pictures = self.hears = self.has_pictures = False
        self.gallery: Gallery | None = None

    def _enter(self, part: Shard) -> None:
        column = self.options.picture_column
        if column not in (None, NONE) and not self.sees_pictures:
            raise InputError(
                f'columns names the pictures in "{column}", and this model is given only text. '
                "Choose a vision-language model, or leave that out."
            )
        sees = self.sees_pictures or column == NONE
        self.gallery = Gallery(part.folder, column, self.hears) if sees else None

    def require_pictures(self, findings: Findings) -> None:
        """Once all is read: a column that was named for them must have given some."""
        column, is_optional = self.options.picture_column, self.options.columns_are_optional
        if column not in (None, NONE) and not findings.largest_view and not is_optional:
            raise InputError(
                f'No chat or prompt of {self.source.name} has a picture in "{column}". Check that '
                "name. Rows of plain text take no pictures."
            )

    def wants_template(self) -> bool:
        """Whether any example is a chat, or in a layout that stands for one."""

        def find() -> bool:
            return any(survey.wants_template() for survey, _ in self.surveys())

        files = [part for part in self.source.parts if isinstance(part, File)]
        if self.options.formatting_func or sum(file.size for file in files) < _WORTH_REMEMBERING:
            return find()
        # Or a run whose tokens are in the cache would still read all of its data.
        content = [(file.path.name, cache.file_digest(file.path), file.sheet) for file in files]
        key = "wants template", content, dataclasses.asdict(self.options), cache.code_version()
        return cache.remembered(key, find)

    def has_given_columns(self) -> bool:
        return any(survey.uses_given_columns for survey, _ in self.surveys())

    def share_read(self) -> float | None:
        parts = self.source.parts
        index = min(self._done, len(parts) - 1)
        is_spooled = self._surveyed and self._surveyed[index].spooled is not None
        share = self._share_of_spool if is_spooled else parts[index].share_read()
        return None if share is None else min((self._done + share) / len(parts), 1)

    def each(self, use: Callable[[Example], T]) -> Iterator[T]:
        """What `use` makes of each example. If it raises `BadRowError`, the row is a bad one."""
        for part, (survey, spooled) in zip(self.source.parts, self.surveys(), strict=True):
            self._enter(part)
            if survey:
                rows = self.rows(part) if spooled is None else self._from_spool(spooled)
                yield from self._each_of(rows, survey, use)
            else:
                part.notes.append(f"{part.name} is empty.")
            self.findings.notes += part.notes
            self._done += 1

    def _each_of(
        self, rows: Iterator[Row], survey: Survey, use: Callable[[Example], T]
    ) -> Iterator[T]:
        findings, found = self.findings, survey.found()
        findings.layouts = list(dict.fromkeys([*findings.layouts, *(each.name for each in found)]))
        findings.kinds = list(dict.fromkeys([*findings.kinds, found[0].kind]))
        findings.used_given_columns |= survey.uses_given_columns
        for row in rows:
            self.row, (place, value, fault) = row, row
            try:
                if fault:
                    raise BadRowError(fault)
                layout = survey.layout_of(value)
                used = list(layout.columns.values())
                if self.gallery and layout.needed.keys().isdisjoint(("text", "input_ids")):
                    used.append(self.gallery.column_of(value) or "")
                    used += sounds.columns_of(value) if self.hears else []
                if len(findings.unused_columns) < COLUMNS_KEPT:
                    unused = [str(column) for column in value if column not in used]
                    for column in layout.needed.values():
                        unused += [f"{column}[].{key}" for key in unused_keys(value.get(column))]
                    findings.add_unused(unused)
                result = use(example_of(value, layout, self.gallery))
            except BadRowError as error:
                self.has_pictures |= isinstance(error, BadAttachmentError)
                self._bad(place, str(error))
            else:
                yield result

    def each_row(self, use: Callable[[Row, Findings], T], is_header: HeaderTest) -> Iterator[T]:
        """As `each`, in one reading, for rows that have no layout."""
        for part in self.source.parts:
            self._enter(part)
            for row in self.rows(part, is_header):
                try:
                    if row.fault:
                        raise BadRowError(row.fault)
                    yield use(row, self.findings)
                except BadRowError as error:
                    self._bad(row.place, str(error))
            self.findings.notes += part.notes

    def _bad(self, place: str, fault: str) -> None:
        self.findings.add_fault(place, fault, self.options.skip_bad_rows)

    def surveys(self) -> list[_Surveyed]:
        self._shown = time.monotonic()
        if not self._surveyed and (workers := self.workers(_SLOWNESS)):
            with contextlib.suppress(processes.WorkerError, InputError):
                self._survey_in(workers)
        self._surveyed = self._surveyed or [self._survey(part) for part in self.source.parts]
        return self._surveyed

    def workers(self, slowness: float = 1) -> int:
        """How many processes should read it, or 0. A user's function runs only in this one."""
        if self.options.formatting_func:
            return 0
        return dividing.workers_for(self.source.parts, not self.options.encoding, slowness)

    def ask(
        self, workers: int, setup: Mapping[str, Any], more: Sequence[Mapping[str, Any]]
    ) -> Iterator[processes.Message]:
        """The workers' replies, for each piece in order. Each part's requests have its `more`."""
        options = dataclasses.asdict(
            replace(self.options, columns=dict(self.options.columns or {}))
        )
        requests = dividing.requests(self.source.parts, not self.options.encoding, more)
        return processes.replies({"options": options, **setup}, requests, workers)

    def _survey_in(self, workers: int) -> None:
        tallies: list[list[Any]] = [[] for _ in self.source.parts]
        for reply, _ in self.ask(workers, {}, [{}] * len(tallies)):
            tallies[reply["part"]] += reply["survey"]
        if all(tallies):
            self.adopt(tallies)

    def tally(self) -> list[Any]:
        """What its one part has to add to a survey."""
        survey = self._new_survey()
        for row in self.rows(self.source.parts[0]):
            if not row.fault:
                survey.add(row)
            elif not self.options.skip_bad_rows:
                self._bad(row.place, row.fault)
        return survey.tally()

    def adopt(self, tallies: Sequence[Sequence[Any]]) -> None:
        """Takes each part's survey as it was made elsewhere."""
        surveys = [self._new_survey() for _ in tallies]
        for survey, tally in zip(surveys, tallies, strict=True):
            survey.add_tally(tally)
            if survey:
                survey.settle(has_header=False)
        self._surveyed = [_Surveyed(survey, None) for survey in surveys]

    def _new_survey(self) -> Survey:
        return Survey(self.options.columns, self.options.columns_are_optional)

    def _survey(self, part: Shard) -> _Surveyed:
        survey = self._new_survey()
        is_stream = isinstance(part, Items) and not (part.can_be_reread and part.length)
        spools, rows, first = is_stream or self.options.formatting_func, 0, None
        for row in self.rows(part):
            rows, first = rows + 1, first or row
            if spools:
                self._spool.add(row)
            if not row.fault:
                survey.add(row)
            elif not self.options.skip_bad_rows:
                self._bad(row.place, row.fault)
            if time.monotonic() - self._shown >= _SECONDS_BETWEEN_LINES:
                self._shown = time.monotonic()
                notify(f"Finding the layout of {part.name}: {count(rows, 'row')}.")
        if survey:
            survey.settle(part.has_header and not self.options.formatting_func)
        elif first:
            raise InputError(f"{first.place}: {first.fault}")
        return _Surveyed(survey, rows if spools else None)

    def rows(self, part: Shard, is_header: HeaderTest | None = None) -> Iterator[Row]:
        part.notes.clear()
        said = Format(self.options.encoding, self.options.header)
        return map(self.formatted, part.rows(is_header or self._columns_used, said))

    def _from_spool(self, total: int) -> Iterator[Row]:
        for number, row in enumerate(self._spool.take(total)):
            self._share_of_spool = number / total
            yield row

    def _columns_used(self, names: Sequence[str]) -> int:
        shape = dict.fromkeys(names, Cell.OTHER)
        found = layouts.candidates(shape, self.options.columns)
        if not found and self.options.columns_are_optional:
            found = layouts.candidates(shape, None)
        return max((len(layout.needed) for layout in found), default=0)

    def formatted(self, row: Row) -> Row:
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
        error.add_note(inert(f"formatting_func raised this for {row.place}."))
        raise
