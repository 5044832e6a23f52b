"""Tokenized examples in a folder of flat arrays, which are mapped into memory and not read."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from kerasft._internal.files import read_json, write_json

# One row of a source. `first_target` counts from its start, and is 0 if it has none.
RECORD = np.dtype(
    [
        *((name, "<i4") for name in ("length", "targets", "first_target", "second")),
        *(("is_text", "?"), ("label", "i1")),
    ]
)
_DIGEST = np.dtype(("u1", 32))
ARRAYS = {"ids": np.dtype("<i4"), "trained": np.dtype("?"), "records": RECORD, "digests": _DIGEST}
ARRAYS["follows"] = np.dtype("?")
_INDEX = "index.json"
# A mapping keeps a file open, so a small array is read instead.
_SMALL = 2**22


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: NDArray[np.int32]
    # True where that token is a target. The first never is: nothing predicts it.
    trained: NDArray[np.bool_]
    # Where a second sequence starts, if there is one: a pair's rejected side, or a mismatch.
    # `Seq2SeqFraming` says what it is for an encoder-decoder.
    second: int = 0
    # 1 for a reply that is labelled good, and -1 for a bad one.
    label: int = 0

    def __len__(self) -> int:
        return len(self.ids)

    def part(self, start: int, stop: int) -> "Tokens":
        trained = self.trained[start:stop].copy()
        trained[:1] = False
        return Tokens(self.ids[start:stop], trained)

    def sides(self) -> list["Tokens"]:
        if not self.second:
            return [self]
        return [self.part(0, self.second), self.part(self.second, len(self))]

    def last_reply(self) -> tuple[int, int]:
        """Where the last run of targets starts and stops."""
        start, stop = np.flatnonzero(np.diff(self.trained, append=False))[-2:] + 1
        return int(start), int(stop)

    def against(self, rejected: "Tokens") -> "Tokens":
        """Both as one example, which has no target if they give nothing to compare."""
        ids = np.concatenate([self.ids, rejected.ids])
        trained = np.concatenate([self.trained, rejected.trained])
        differ = not np.array_equal(self.ids, rejected.ids)
        usable = differ and self.trained.any() and rejected.trained.any()
        return Tokens(ids, trained & usable, len(self))

    def digest(self, seed: int = 0) -> bytes:
        """Stored runs depend on these very bytes, for their fingerprint and their split."""
        content = self.ids.tobytes() + self.trained.tobytes()
        if self.second or self.label:
            content += b":%d:%d" % (self.second, self.label)
        return hashlib.sha256(b"%d:%b" % (seed, content)).digest()


@dataclass(frozen=True)
class Store:
    # Every record's, end to end.
    tokens: Tokens
    records: NDArray[np.void]
    digests: NDArray[np.uint8]
    # Whether a record comes from the same chat as the one before it.
    follows: NDArray[np.bool_]
    # What reading the source showed, as JSON.
    findings: dict[str, Any]
    # For each record of a store in memory, what it has besides its tokens.
    annotations: Sequence[Any] = ()
    # The pictures that its negative ids stand for, unless the annotations hold them.
    pictures: Sequence[Any] = ()

    @classmethod
    def of(cls, examples: Sequence[Tokens], annotations: Sequence[Any]) -> "Store":
        tokens, records, digests = _joined(examples)
        sums, follows = (
            np.frombuffer(digests, np.uint8).reshape(-1, 32),
            np.zeros(len(examples), bool),
        )
        return cls(tokens, records, sums, follows, {}, annotations)

    @classmethod
    def open(cls, folder: Path) -> "Store":
        """Raises `ValueError` or `OSError` if a file is missing or has lost its end."""
        index, arrays = read_json(folder / _INDEX), {}
        for name, dtype in ARRAYS.items():
            path = folder / name
            if (size := path.stat().st_size) != index["bytes"][name]:
                raise ValueError(f"{path} has {size:,} bytes, not {index['bytes'][name]:,}")
            array = np.fromfile(path, dtype) if size < _SMALL else np.memmap(path, dtype, "r")
            arrays[name] = np.asarray(array)
        tokens = Tokens(arrays["ids"], arrays["trained"])
        return cls(
            tokens, arrays["records"], arrays["digests"], arrays["follows"], index["findings"]
        )


def _joined(examples: Sequence[Tokens]) -> tuple[Tokens, NDArray[np.void], bytes]:
    """Their tokens end to end, their records and their digests."""
    ids = np.concatenate([example.ids for example in examples])
    trained = np.concatenate([example.trained for example in examples])
    records = np.zeros(len(examples), RECORD)
    records["length"] = [len(each.ids) for each in examples]
    for name in "second", "label":
        records[name] = [getattr(example, name) for example in examples]
    stops, targets = records["length"].cumsum(), np.flatnonzero(trained)
    starts = stops - records["length"]
    first, last = targets.searchsorted(starts), targets.searchsorted(stops)
    records["targets"] = last - first
    records["first_target"] = np.where(last > first, np.append(targets, 0)[first] - starts, 0)
    digests = b"".join([example.digest() for example in examples])
    return Tokens(ids, trained), records, digests


class Writer:
    """Takes a file for each of the `ARRAYS`."""

    def __init__(self, files: Sequence[BinaryIO]) -> None:
        self._files = files

    def add(
        self, examples: Sequence[Tokens], is_text: Sequence[bool], follows: Sequence[bool]
    ) -> Tokens:
        """Gives them all, end to end."""
        tokens, records, digests = _joined(examples)
        records["is_text"], ids, trained = is_text, tokens.ids, tokens.trained
        self.extend([ids.tobytes(), trained.tobytes(), records.tobytes(), digests, bytes(follows)])
        return tokens

    def extend(self, contents: Sequence[bytes]) -> None:
        for file, content in zip(self._files, contents, strict=True):
            file.write(content)

    def finish(self, folder: Path, findings: dict[str, Any], durable: bool) -> None:
        for file in self._files:
            file.flush()
            if durable:
                os.fsync(file.fileno())
        sizes = {name: file.tell() for name, file in zip(ARRAYS, self._files, strict=True)}
        write_json(folder / _INDEX, {"bytes": sizes, "findings": findings})


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[Writer]:
    with contextlib.ExitStack() as stack:
        yield Writer([stack.enter_context((folder / name).open("wb")) for name in ARRAYS])
