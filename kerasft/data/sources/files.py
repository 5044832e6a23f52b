"""Tells a file's format, and hands it to that format's reader."""

import bz2
import contextlib
import gzip
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, BinaryIO

from backports import zstd

from kerasft._internal.errors import InputError, brief
from kerasft.data.sources import arrow_rows, classes, json_rows, table_rows, text_rows, workbooks
from kerasft.data.sources.base import NOTHING_SAID, Format, HeaderTest, Row, Shard
from kerasft.data.sources.decoding import decoded

_KINDS = {
    **dict.fromkeys([".jsonl", ".json", ".ndjson"], "JSON"),
    **dict.fromkeys([".arrow", ".feather", ".ipc"], "Arrow file"),
    ".csv": "CSV",
    ".tsv": "TSV",
    ".parquet": "Parquet",
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], "workbook"),
}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
# Some public corpora were packed with the longest window that there is.
_ANY_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_UNPACKERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: zstd.open(file, options=_ANY_WINDOW),
}
_WORKBOOKS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_BINARY = {b"PAR1": "Parquet", b"ARROW1": "Arrow file", b"\xff\xff\xff\xff": "Arrow stream"}
_REFUSED = {
    b"%PDF-": "a PDF. Save its text as a .txt file",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_JSON_START = re.compile(r'\s*(\[\s*)*\{\s*"[^"]*"\s*:')


def kind_of(path: PurePath) -> str | None:
    """The format that a file's name gives, whether or not it is compressed."""
    suffix = path.suffix.lower()
    return _KINDS.get(path.with_suffix("").suffix.lower() if suffix in _COMPRESSED else suffix)


@dataclass
class File(Shard):
    path: Path
    # Those of its `ClassLabel` columns, if its data set's card gives them.
    class_names: classes.Names = None
    # Of a workbook, the one to read.
    sheet: str | None = None
    is_downloaded: bool = False
    _file: BinaryIO | None = field(default=None, init=False)

    @property
    def folder(self) -> Path | None:
        return None if self.is_downloaded else self.path.parent

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def open(self) -> BinaryIO:
        return self.path.open("rb")

    def share_read(self) -> float | None:
        if self._file is None or self._file.closed:
            return float(self._file is not None)
        return self._file.tell() / max(os.fstat(self._file.fileno()).st_size, 1)

    def rows(self, is_header: HeaderTest, said: Format = NOTHING_SAID) -> Iterator[Row]:
        return self.with_class_names(self._stored_rows(is_header, said))

    def with_class_names(self, rows: Iterator[Row]) -> Iterator[Row]:
        if not self.class_names:
            return rows
        return (row._replace(value=classes.named(row.value, self.class_names)) for row in rows)

    def _stored_rows(self, is_header: HeaderTest, said: Format) -> Iterator[Row]:
        with self.unpacked() as stream:
            start = stream.read(32)
            stream.seek(0)
            for magic, what in _REFUSED.items():
                if start.startswith(magic):
                    raise InputError(f"{self.name} is {what}.")
            kind = next((k for m, k in _BINARY.items() if start.startswith(m)), kind_of(self.path))
            if start.startswith(_WORKBOOKS):
                yield from workbooks.read(
                    stream, self, is_header if said.header else None, self.sheet
                )
            elif kind and kind in _BINARY.values():
                yield from arrow_rows.read(stream, self, kind)
            else:
                yield from self._read_text(stream, kind, is_header, said)

    def _read_text(
        self, stream: BinaryIO, kind: str | None, test: HeaderTest, said: Format
    ) -> Iterator[Row]:
        with decoded(stream, self.name, said.encoding) as text:
            start, header = text.read(4096), test if said.header else None
            text.seek(0)
            if kind == "JSON" or _JSON_START.match(start):
                yield from json_rows.read(text, self)
            elif kind in ("CSV", "TSV", "workbook") or table_rows.is_tabbed(
                start.partition("\n")[0], header
            ):
                yield from table_rows.read(
                    text, self, header, "," if kind in ("CSV", "workbook") else "\t"
                )
            elif kind == "text" or not start.strip():
                yield from text_rows.read(text, self)
            else:
                raise InputError(
                    f"{self.name} does not start with a JSON object, and its name does not say "
                    "what it is. Make the name end in .jsonl, .csv, .tsv or .txt."
                )

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[BinaryIO]:
        with self.open() as file:
            self._file, start = file, file.read(8)
            file.seek(0)
            unpack = next(
                (each for magic, each in _UNPACKERS.items() if re.match(magic, start)), None
            )
            if unpack is None:
                yield file
                return
            try:
                with unpack(file) as stream:
                    yield stream
            except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
                raise InputError(
                    f"{self.name} cannot be unpacked ({brief(error)}). Fetch it again."
                ) from None
