"""Cuts a file into pieces that can each be read alone: runs of JSON lines, or row groups.

A stream resumes at a piece, and several processes tokenize one file by them.
"""

import io
import itertools
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from kerasft.data.sources import arrow_rows, json_rows
from kerasft.data.sources.base import LONGEST_ROW, Row
from kerasft.data.sources.files import File, kind_of

# Nothing inside a JSON value has two objects with only white space between them.
_SEAM = re.compile(rb"\}[ \t\r]*\n\s*?(?<=\n)(?=\{)")
_OF_LINES = re.compile(rb"(\xef\xbb\xbf)?\s*\{")
_FIRST_SEAM_WITHIN, _LONGEST_PIECE, _LOOK_AHEAD = 2**22, 8 * LONGEST_ROW, 2**12


class Piece(NamedTuple):
    # Its first byte, once the file is unpacked; or its row group.
    start: int
    # The number of its first line or row.
    number: int
    # Its JSON; or for a row group, how many bytes that unpacks to.
    content: bytes | int

    @property
    def size(self) -> int:
        return self.content if isinstance(self.content, int) else len(self.content)


def pieces(
    file: File, stream: BinaryIO, size: int, start: int = 0, number: int = 1
) -> Iterator[Piece] | None:
    """From that piece on, or `None` if the file has none. Lines come in runs of about `size`."""
    if kind_of(file.path) == "Parquet":
        groups = arrow_rows.row_groups(stream, file)
        firsts = itertools.accumulate((rows for rows, _ in groups), initial=1)
        return iter([Piece(n, next(firsts), each) for n, (_, each) in enumerate(groups)][start:])
    if kind_of(file.path) != "JSON":
        return None
    stream.seek(start)
    text = stream.read(_LOOK_AHEAD)
    while not start and not _SEAM.search(text):
        more = stream.read(len(text))
        if not more or len(text) > _FIRST_SEAM_WITHIN or not _OF_LINES.match(text):
            return None
        text += more
    return _runs(stream, text, size, start, number) if start or _OF_LINES.match(text) else None


def _runs(stream: BinaryIO, text: bytes, size: int, start: int, number: int) -> Iterator[Piece]:
    while text := text + stream.read(max(size + _LOOK_AHEAD - len(text), 0)):
        while not (seam := _SEAM.search(text, size)) and len(text) < _LONGEST_PIECE:
            if not (more := stream.read(max(len(text) - size, _LOOK_AHEAD))):
                break
            text += more
        end = seam.end() if seam else len(text)
        yield Piece(start, number, text[:end])
        start, number, text = start + end, number + text.count(b"\n", 0, end), text[end:]


def rows_of(
    piece: Piece, file: File, stream: BinaryIO | None, errors: str = "strict"
) -> Iterator[Row]:
    """A row group is read from the `stream`. `errors` is what becomes of a stray byte."""
    if isinstance(piece.content, bytes):
        text = io.TextIOWrapper(io.BytesIO(piece.content), "utf-8", errors)
        return file.with_class_names(json_rows.from_line(text, file, piece.number))
    assert stream
    return file.with_class_names(arrow_rows.read(stream, file, "Parquet", *piece[:2]))
