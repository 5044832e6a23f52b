"""Reads CSV and TSV as spreadsheets save them, and the cells of a sheet. Every cell is text."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TextIO

from kerasft._internal.errors import InputError
from kerasft._internal.notices import count
from kerasft.data.sources.base import (
    LONGEST_ROW,
    TOO_LONG,
    EmptyCell,
    HeaderTest,
    MessagesCell,
    Row,
    Shard,
)

_DELIMITERS = ",;\t|"
_SAMPLE_CHARACTERS, _SAMPLE_ROWS = 2**20, 50
_EMPTY = EmptyCell()
_BAD_QUOTES = (
    'a quoted cell does not end properly.\nExpected "" for a quote inside it, and one " at its end.'
)
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|parts|from|value)["']\s*:""")


class _Header(NamedTuple):
    # The fields up to `above` rank the ways to read one file.
    is_known: bool
    earliness: int
    width: int
    fitting_rows: int
    above: list[list[str]]
    cells: list[str]
    delimiter: str


def read(file: TextIO, part: Shard, is_header: HeaderTest | None, usual: str) -> Iterator[Row]:
    """Without `is_header`, the table has no header, and its columns are named 1, 2 and so on."""
    # The limit is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    header = _find_header(file.read(_SAMPLE_CHARACTERS), is_header, usual)
    if header is None:
        return
    names = _names(header, part, is_header)
    lines = _Lines(file, part)
    reader, line = csv.reader(lines, strict=True, **_dialect(lines, header, usual)), 0
    for number in itertools.count((is_header is None) - len(header.above)):
        place = f"{part.name}, line {line + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            fault = TOO_LONG if "field limit" in str(error) else _BAD_QUOTES
            if reader.line_num > line + 1:
                raise InputError(
                    f"{place}: {fault} It runs to line {reader.line_num}, and the rows up to there "
                    "cannot be told from it."
                ) from None
            cells = _with_bare_quotes(lines.latest, header.delimiter)
            if number > 0 and len(cells) == len(names):
                part.notes.append(f"{place}: quotes inside a cell are not doubled, and were kept.")
                yield _row(place, names, cells)
            elif number > 0:
                yield Row(place, None, fault)
        else:
            # Files that were joined end to end repeat their header.
            stripped = [cell.strip().lstrip("\ufeff") for cell in cells]
            if number > 0 and any(stripped) and (stripped != names or not is_header):
                yield _row(place, names, cells)
        line = reader.line_num


def of_cells(rows: list[list[str]], part: Shard, is_header: HeaderTest | None) -> Iterator[Row]:
    """For a sheet, which is not empty. A cell beyond the header is in a column of no name."""
    width = max(map(len, rows))
    header = _Header(True, 0, width, 0, [], [str(number + 1) for number in range(width)], "")
    header = _header_of_sheet(rows, is_header) if is_header else header
    names, first = _names(header, part, is_header), len(header.above) + bool(is_header)
    for number, cells in enumerate(rows[first:], first + 1):
        stripped = [cell.strip() for cell in cells]
        if any(stripped) and (stripped != names or not is_header):
            yield Row(f"{part.name}, row {number}", _by_name(names, cells))


def is_known(rows: list[list[str]], is_header: HeaderTest) -> bool:
    """Whether the table has a header that names a layout's columns."""
    return _header_of_sheet(rows, is_header).is_known


def _header_of_sheet(rows: list[list[str]], is_header: HeaderTest) -> _Header:
    first = next(index for index, row in enumerate(rows) if any(map(str.strip, row)))
    header = _header_among(rows[: first + _SAMPLE_ROWS], "", is_header)
    assert header
    return header


def _names(header: _Header, part: Shard, is_header: HeaderTest | None) -> list[str]:
    part.has_header = is_header is not None
    names = [cell.strip().lstrip("\ufeff") for cell in header.cells]
    name, times = collections.Counter(filter(None, names)).most_common(1)[0]
    if times > 1:
        raise InputError(
            f'{part.name} has two columns named "{name}". Rename one; or, if the first line is a '
            "row of data, pass --no-header."
        )
    if titles := [row for row in header.above if any(row) and not row[0].startswith("sep=")]:
        part.notes.append(
            f"Passed over {count(len(titles), 'row')} above the header of {part.name}, from "
            f"{' '.join(titles[0]).strip()[:40]!r}."
        )
    return names


def _row(place: str, names: list[str], cells: list[str]) -> Row:
    named = len(names) - next(i for i, name in enumerate(reversed(names)) if name)
    if any(cell.strip() for cell in cells[named:]):
        fault = f"this row has {len(cells)} cells, and the table has {count(named, 'column')}.\n"
        return Row(place, None, f"{fault}Expected quotes around a cell that holds the separator.")
    return Row(place, _by_name(names, cells))


def _by_name(names: list[str], cells: list[str]) -> dict[str, str]:
    padded = itertools.chain(cells, itertools.repeat(_EMPTY))
    return {
        name or f"column {number}": MessagesCell(cell) if _MESSAGES.match(cell) else cell or _EMPTY
        for number, (name, cell) in enumerate(zip(names, padded, strict=False), 1)
        if name or cell.strip()
    }


def _with_bare_quotes(line: str, delimiter: str) -> list[str]:
    """The cells of a line such as `a,"say "hi""`, if the quotes inside each come in pairs."""
    edge = re.escape(delimiter)
    cell = re.compile(rf'(?:"((?:[^"]*+"[^"]*+")*?[^"]*+)"|([^"{edge}]*+)){edge}')
    cells, at, text = [], 0, line.rstrip("\n") + delimiter
    while found := cell.match(text, at):
        cells.append(found[1] or found[2] or "")
        at = found.end()
    return cells if at == len(text) else []


@dataclass
class _Lines:
    """Each iteration starts from the top."""

    file: TextIO
    part: Shard
    latest: str = ""

    def __iter__(self) -> Iterator[str]:
        self.file.seek(0)
        for number, line in enumerate(iter(lambda: self.file.readline(LONGEST_ROW + 1), ""), 1):
            if len(line) > LONGEST_ROW:
                raise InputError(f"{self.part.name}, line {number}: {TOO_LONG}")
            self.latest = line
            yield line


def _dialect(lines: _Lines, header: _Header, usual: str) -> dict[str, Any]:
    spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    options: dict[str, Any] = {"delimiter": header.delimiter, "skipinitialspace": spaced}
    if header.delimiter == "\t" and _quotes_are_text(lines, header, is_csv=usual != "\t"):
        options["quoting"] = csv.QUOTE_NONE
    return options


def _quotes_are_text(lines: _Lines, header: _Header, is_csv: bool) -> bool:
    """Many programs write TSV without quoting. That shows if quoting fails and all lines fit."""
    rows = itertools.islice(lines, len(header.above), None)
    if any(row.count("\t") != len(header.cells) - 1 for row in rows if row.strip()):
        return False
    reader = csv.reader(lines, delimiter="\t", strict=True)
    try:
        merged = next((n for n, _ in enumerate(reader, 1) if reader.line_num > n), None)
        collections.deque(reader, 0)
    except csv.Error:
        return True
    if merged and len(header.cells) > 1 and not is_csv:
        raise InputError(
            f"{lines.part.name}, line {merged}: quotes join several lines into one row, although "
            "each would fit the header. If that is meant, make the file's name end in .csv. If the "
            "quotes are only text, save the rows as JSON or with commas."
        )
    return False


def is_tabbed(line: str, is_header: HeaderTest | None) -> bool:
    """Whether a `.txt` file that starts with this line is a spreadsheet's tab-separated text."""
    return "\t" in line and bool(is_header(line.split("\t"))) if is_header else "\t" in line.strip()


def _find_header(sample: str, is_header: HeaderTest | None, usual: str) -> _Header | None:
    stated = re.match(r'"?sep=(.)"?\W*\n', sample)
    delimiters = stated[1] if stated else usual + _DELIMITERS
    if is_header is None:
        return _numbered(sample, "\t" if usual == "\t" and not stated else delimiters, bool(stated))
    found = (_header_among(_sample_rows(sample, each), each, is_header) for each in delimiters)
    return max(filter(None, found), key=lambda header: header[:4], default=None)


def _numbered(sample: str, delimiters: str, is_stated: bool) -> _Header | None:
    """By the delimiter that cuts the most rows evenly. A comma in prose has a space after it."""
    ways = []
    for delimiter in delimiters:
        rows = _sample_rows(sample, delimiter)[is_stated:]
        if widths := collections.Counter(len(row) for row in rows if any(row)):
            width = max(sorted(widths), key=widths.__getitem__)
            spaced = sum(cell.startswith(" ") for row in rows for cell in row[1:])
            ways.append(((widths[width], -spaced) if width > 1 else (0, 0), width, delimiter))
    if not ways:
        return None
    _, width, delimiter = max(ways, key=lambda way: way[0])
    names = [str(number + 1) for number in range(width)]
    return _Header(True, 0, width, 0, [[f"sep={delimiter}"]] * is_stated, names, delimiter)


def _sample_rows(sample: str, delimiter: str) -> list[list[str]]:
    return [*itertools.islice(csv.reader(io.StringIO(sample), delimiter=delimiter), _SAMPLE_ROWS)]


def _header_among(rows: list[list[str]], delimiter: str, is_header: HeaderTest) -> _Header | None:
    """The first row that names a layout's columns, or else the first of the usual width."""
    widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if not any(widths):
        return None

    def names_columns(index: int) -> bool:
        # One name alone may be a cell of data, unless all above it looks like a title.
        used = is_header([cell.strip().strip('"') for cell in rows[index]])
        under_title = index == 0 or not widths[index - 1] or max(widths[:index]) < widths[index]
        return used > 1 or (used == 1 and under_title)

    known = next(filter(names_columns, range(len(rows))), None)
    usual = collections.Counter(filter(None, widths)).most_common(1)[0][0]
    index = next(i for i, width in enumerate(widths) if width >= usual) if known is None else known
    fitting = sum(width <= widths[index] for width in widths[index:])
    rank = known is not None, -(known or 0), widths[index], fitting
    return _Header(*rank, rows[:index], rows[index], delimiter)
