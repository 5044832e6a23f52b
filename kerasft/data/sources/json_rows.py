"""Reads JSON values one by one: on lines, in an array, pretty-printed or run together."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, TextIO

from kerasft._internal.errors import InputError
from kerasft.data.sources import frames
from kerasft.data.sources.base import LONGEST_ROW, TOO_DEEP, TOO_LONG, BadRowError, Row, Shard

_BLOCK = 2**18
# Files that were joined end to end have a byte order mark at each seam.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")
# Any other array is one row, such as a list of messages.
_FIRST_MESSAGE = r'\s*"(role|from)"\s*:\s*"(system|developer|user|human|assistant|gpt)"'
_ARRAY_OF_ROWS = re.compile(rf"\[\s*(\]|\[\s*\{{|\{{(?!{_FIRST_MESSAGE}))")
_ALONE_ON_LINE = re.compile(r"[{[] *\n")
_RUN_TOGETHER = re.compile(r'.*?\} *\{ *"')
_WRAPPERS = ("data", "rows", "examples", "records", "train")


class Number(float):
    """Remembers its spelling, so that an answer of 1.50 is not trained as 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> "Number":
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise BadRowError(f'the key "{key}" appears twice.\nExpected each key once.')
            seen.add(key)
    return fields


DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=Number)


def read(file: TextIO, part: Shard) -> Iterator[Row]:
    """A file that is one object such as `{"data": [...]}` gives the rows inside it."""
    rows = _rows(_Scanner(file), part.name)
    for first in rows:
        fields = first.value if isinstance(first.value, dict) else {}
        key = next((key for key in _WRAPPERS if _holds_rows(fields.get(key))), None)
        table = None if key else frames.rows_in(fields)
        if key is None and table is None:
            yield first
        elif second := next(rows, None):
            yield from (first, second)
        elif key is None:
            yield from (Row(f"{part.name}, row {label}", row) for label, row in table or ())
        else:
            part.notes.append(f'The rows of {part.name} are those under "{key}".')
            yield from (Row(f"{part.name}, {key}[{i}]", row) for i, row in enumerate(fields[key]))
        yield from rows


def from_line(file: TextIO, part: Shard, line: int) -> Iterator[Row]:
    """The rows of a stretch of a file, which begins with an object on that line."""
    return _rows(_Scanner(file, line), part.name)


def _holds_rows(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and not first.keys() & {"role", "from"}


def _rows(scanner: "_Scanner", name: str) -> Iterator[Row]:
    in_array, number = False, 0
    while character := scanner.peek():
        if character == "]" if in_array else character == "[" and scanner.opens(_ARRAY_OF_ROWS):
            in_array = not in_array
            scanner.move(scanner.at + 1)
            continue
        number, indent = number + 1, scanner.indent()
        place = f"{name}, line {scanner.line}"
        if indent is None:
            place += f", object {number}"
        try:
            is_table = number == 1 and not in_array and scanner.opens(frames.START)
            row = Row(place, scanner.value(math.inf if is_table else LONGEST_ROW))
        except BadRowError as error:
            if indent is None or scanner.has_more_on_line():
                raise InputError(
                    f"{place}: {error} Mend it: what follows it cannot be told from it."
                ) from None
            yield Row(place, None, str(error))
            scanner.skip_row(indent)
        else:
            yield row
    if in_array:
        fault = "the file ends inside its array.\nExpected a closing ]: it may have been cut short."
        yield Row(f"{name}, line {scanner.line}", None, fault)


class _Scanner:
    """A window onto the file that holds at least the present row."""

    def __init__(self, file: TextIO, line: int = 1) -> None:
        self._file, self._text = file, ""
        self.at, self.line, self._line_start = 0, line, 0
        # Whether only white space comes before this place on its line.
        self._starts_line = True

    def _read_more(self) -> bool:
        block = self._file.read(max(_BLOCK, len(self._text) - self.at))
        self._text, self._line_start = self._text[self.at :] + block, self._line_start - self.at
        self.at = 0
        return bool(block)

    def move(self, to: int) -> None:
        text, start = self._text, self.at
        if lines := text.count("\n", start, to):
            start = self._line_start = text.rindex("\n", start, to) + 1
            self.line, self._starts_line = self.line + lines, True
        if start < to and text[start:to].strip(" \t\ufeff"):
            self._starts_line = False
        self.at = to

    def peek(self) -> str:
        """Moves to the next character of a row, and gives it; at the end, nothing."""
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self.at)
            self.move(gap.end() if gap else self.at)
            if self.at < len(self._text) or not self._read_more():
                return self._text[self.at : self.at + 1]

    def indent(self) -> int | None:
        return self.at - self._line_start if self._starts_line else None

    def opens(self, pattern: re.Pattern[str]) -> bool:
        if len(self._text) - self.at < 1024:
            self._read_more()
        return bool(pattern.match(self._text, self.at))

    def value(self, longest: float) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self.at)
            except json.JSONDecodeError as error:
                # A value that the window cuts off fails within an escape's length of the edge.
                is_cut = error.pos > len(self._text) - 12 or error.msg.startswith("Unterminated")
                fault = self._describe(error)
                if is_cut and len(self._text) - self.at > longest:
                    raise BadRowError(TOO_LONG) from None
                if not is_cut or not self._read_more():
                    raise BadRowError(fault) from None
            except RecursionError:
                raise BadRowError(TOO_DEEP) from None
            except BadRowError:
                raise
            except ValueError:
                raise BadRowError("a number has thousands of digits.\nQuote it.") from None
            else:
                if end - self.at > longest:
                    raise BadRowError(TOO_LONG)
                self.move(end)
                return value

    def _describe(self, error: json.JSONDecodeError) -> str:
        lines = self._text.count("\n", self.at, error.pos)
        where = f"column {error.pos - self._line_start + 1}"
        if lines:
            where = f"line {self.line + lines}, column {error.colno}"
        return f"not valid JSON at {where} ({error.msg.removesuffix(' at')}).\nExpected an object."

    def has_more_on_line(self) -> bool:
        return bool(_RUN_TOGETHER.match(self._text, self.at))

    def skip_row(self, indent: int) -> None:
        """Moves past a bad row's line or, if it is pretty-printed, past all that is inside it."""
        is_pretty = _ALONE_ON_LINE.match(self._text, self.at)
        next_row = re.compile(rf"\n[ \t\ufeff]{{0,{indent}}}[^\s}}]" if is_pretty else "\n")
        while not (found := next_row.search(self._text, self.at)):
            self.move(max(self.at, len(self._text) - indent - 1))
            if not self._read_more():
                return self.move(len(self._text))
        return self.move(found.start() + 1)
