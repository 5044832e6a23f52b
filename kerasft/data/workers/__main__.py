"""A worker. It ends at any fault, which the process that started it then finds for itself."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kerasft.data import store, tokenizing
from kerasft.data.reading import Options, Reader
from kerasft.data.sources import pieces
from kerasft.data.sources.base import NOTHING_SAID, DataSource, Format, HeaderTest, Row
from kerasft.data.sources.files import File
from kerasft.data.tokenizer import Tokenizer
from kerasft.data.workers import processes
from kerasft.data.workers.processes import Message


@dataclass
class _Part(File):
    piece: pieces.Piece | None = None

    def rows(self, is_header: HeaderTest, said: Format = NOTHING_SAID) -> Iterator[Row]:
        if not self.piece:
            yield from super().rows(is_header, said)
            return
        has_lines = isinstance(self.piece.content, bytes)
        with contextlib.nullcontext() if has_lines else self.unpacked() as stream:
            yield from pieces.rows_of(self.piece, self, stream)


def _as_names(names: Any) -> Any:
    if isinstance(names, dict):
        return {key: _as_names(each) for key, each in names.items()}
    return tuple(names) if names else None


def _reader(asked: Mapping[str, Any], lines: Sequence[bytes], options: Options) -> Reader:
    names = _as_names(json.loads(asked["class_names"]))
    part = _Part(asked["name"], Path(asked["path"]), names, asked["sheet"])
    if asked["piece"]:
        part.piece = pieces.Piece._make([*asked["piece"], lines[0] if lines else 0])
    return Reader(DataSource(part.name, [part]), options)


def main() -> None:
    # Nothing that a library prints may come among the replies.
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    setup, _ = processes.receive(requests)
    options = Options(**setup["options"])
    tokenizer = Tokenizer.from_json(setup["tokenizer"]) if "tokenizer" in setup else None
    encoder = tokenizer and tokenizing.encoder_for(tokenizer, setup["max_length"])

    def reply(asked: Mapping[str, Any], reader: Reader) -> Message:
        if not tokenizer:
            return {"part": asked["part"], "survey": reader.tally()}, ()
        reader.adopt([asked["survey"]])
        assert encoder
        files = [io.BytesIO() for _ in store.ARRAYS]
        rows = tokenizing.fill(store.Writer(files), reader, tokenizer, encoder)
        if reader.has_pictures:
            raise SystemExit("Only the process that trains can hold a picture.")
        found = {"rows": rows, "findings": vars(reader.findings)}
        return found | {k: asked[k] for k in ("part", "share")}, [f.getvalue() for f in files]

    while True:
        asked, lines = processes.receive(requests)
        processes.send(replies, reply(asked, _reader(asked, lines, options)))


if __name__ == "__main__":
    main()
