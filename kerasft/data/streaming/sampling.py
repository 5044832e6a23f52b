"""Reads the start of one shard of each source, to find its layout before any training.

It is the shard that the first pass comes to last, so a resumed run has seldom trained on it.
"""

import base64
import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kerasft.data.reading import Reader
from kerasft.data.sources.base import NOTHING_SAID, Format, HeaderTest, Row, Shard
from kerasft.data.sources.remote import RemoteFile
from kerasft.data.streaming import shards
from kerasft.data.streaming.shards import Pool, Position

_ROWS, _CHARACTERS = 256, 2**18


@dataclass
class _Sample(Shard):
    found: list[Row]
    file: Shard

    @property
    def folder(self) -> Path | None:
        return self.file.folder

    def rows(self, is_header: HeaderTest, said: Format = NOTHING_SAID) -> Iterator[Row]:
        return iter(self.found)

    def share_read(self) -> None:
        return None


def reader_of(pool: Pool, source: int) -> Reader:
    """One whose source is the sample. Every host must call it, and only the first downloads."""
    candidates = [pool.shards[number] for number in pool.from_last(source)]
    if has_other_hosts():
        _share(candidates)
    shard, rows = _first_with_rows(candidates)
    sample = _Sample(shard.file.name, rows, shard.file)
    sample.has_header = shard.file.has_header and not shard.reader.options.formatting_func
    # Its rows have been through the user's function already.
    options = replace(shard.reader.options, formatting_func=None)
    return Reader(replace(shard.reader.source, parts=[sample]), options)


def has_other_hosts() -> bool:
    jax = sys.modules.get("jax")
    return bool(jax and jax.process_count() > 1)


def _share(candidates: list[shards.Shard]) -> None:
    from kerasft.distribution import hosts

    files = [shard.file for shard in candidates if isinstance(shard.file, RemoteFile)]

    def download() -> list[Any]:
        _first_with_rows(candidates)
        chunks = ((n, *chunk) for n, file in enumerate(files) for chunk in file.kept)
        return [(number, start, base64.b64encode(own).decode()) for number, start, own in chunks]

    for number, start, content in hosts.on_first(download):
        if not hosts.is_first():
            files[number].kept.append((start, base64.b64decode(content)))


def _first_with_rows(candidates: list[shards.Shard]) -> tuple[shards.Shard, list[Row]]:
    found = ((shard, _start_of(shard)) for shard in candidates if shard.file.size)
    return next((pair for pair in found if pair[1]), (candidates[0], []))


def _start_of(shard: shards.Shard) -> list[Row]:
    rows, characters = list[Row](), 0
    with _keeping(shard.file), contextlib.closing(shard.rows(Position())) as found:
        for row, _ in found:
            assert row
            rows.append(row)
            characters += len(str(row.value))
            if len(rows) == _ROWS or characters >= _CHARACTERS:
                break
    return rows


@contextlib.contextmanager
def _keeping(file: Shard) -> Iterator[None]:
    """So that the stream does not download the same bytes again."""
    if isinstance(file, RemoteFile):
        file.keeps = True
    try:
        yield
    finally:
        if isinstance(file, RemoteFile):
            file.keeps = False
