"""Reads one sheet of a workbook as the table that a spreadsheet would save it as."""

import datetime
from collections.abc import Iterator
from typing import BinaryIO

from kerasft._internal.errors import InputError, brief
from kerasft.data.sources import table_rows
from kerasft.data.sources.base import HeaderTest, Row, Shard

_Cells = list[list[str]]


def read(
    stream: BinaryIO, part: Shard, is_header: HeaderTest | None, wanted: str | None
) -> Iterator[Row]:
    sheets = _sheets(stream, part.name, wanted)
    if not sheets:
        return
    fitting = [
        n for n, rows in sheets.items() if is_header and table_rows.is_known(rows, is_header)
    ]
    fitting = fitting or list(sheets)
    named = [name for name in fitting if name.strip().lower() in ("train", "training")]
    name, *others = named or fitting
    if others:
        raise InputError(
            f"{part.name} has rows in the sheets {', '.join(map(repr, fitting))}. Choose one, as "
            f"in --split {name!r}."
        )
    if passed := ", ".join(repr(other) for other in sheets if other != name):
        part.notes.append(f"Reading the sheet {name!r} of {part.name}, and not: {passed}.")
    yield from table_rows.of_cells(sheets[name], part, is_header)


def _sheets(stream: BinaryIO, name: str, wanted: str | None) -> dict[str, _Cells]:
    """The one that is wanted, or else all that are shown and are not empty."""
    import python_calamine as calamine

    try:
        book = calamine.CalamineWorkbook.from_filelike(stream)
        tables = [s for s in book.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
        names = [s.name for s in tables if s.visible == calamine.SheetVisibleEnum.Visible]
        if wanted:
            names = [s.name for s in tables if s.name.strip().lower() == wanted.strip().lower()]
        found = {n: book.get_sheet_by_name(n).to_python(skip_empty_area=False) for n in names}
    except calamine.CalamineError as error:
        raise InputError(
            f"{name} is not a workbook that can be read ({brief(error)}). If it is a zip archive, "
            "unpack it; if it has a password, save it without one."
        ) from None
    if wanted and not found:
        raise InputError(
            f"{name} has no sheet named {wanted!r}. It has: {', '.join(s.name for s in tables)}."
        )
    texts = {sheet: [[*map(_text, row)] for row in rows] for sheet, rows in found.items()}
    return {
        sheet: rows for sheet, rows in texts.items() if any("".join(row).strip() for row in rows)
    }


def _text(value: object) -> str:
    """As a cell with no format of its own shows it. A workbook holds every number as a float."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e21 else f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return str(value).replace("\r\n", "\n").replace("\r", "\n")
