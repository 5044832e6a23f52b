"""The bytes of a picture or a sound: found from a row's value, and read again for each step."""

import base64
import contextlib
import hashlib
import os
import re
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from kerasft._internal.errors import InputError
from kerasft.data import fields, shelf
from kerasft.data.sources.base import BadRowError

_MOST_BYTES = 2**29


class BadAttachmentError(BadRowError):
    """The same row may be a good one later, once its file is there."""


@dataclass(frozen=True, eq=False)
class Attachment:
    # What errors call one, and the forms that it may have.
    kind: ClassVar[str]
    forms: ClassVar[str]
    # Its file, or the field that held it.
    name: str
    digest: bytes
    # What reads it, and any equal one, by their names.
    _readers: dict[str, Callable[[], bytes]] = field(repr=False)
    # What was made of it, which lasts for as long as it does.
    views: dict[object, Any] = field(default_factory=dict, repr=False, kw_only=True)

    @classmethod
    @contextlib.contextmanager
    def _opened(cls, value: Any, name: str, folder: Path | None) -> Iterator[tuple[Any, bytes]]:
        """Its first three fields, and its bytes to check. Without a `folder`, paths are refused."""
        found = cls._located(value, name, folder)
        try:
            content = cls._file(found) if isinstance(found, Path) else found
            name = str(found) if isinstance(found, Path) else name
            read = found.read_bytes if isinstance(found, Path) else shelf.put(content)
            yield (name, hashlib.sha256(content).digest(), {name: read}), content
        except BadRowError as error:
            raise BadAttachmentError(str(error)) from None

    def add_copy(self, other: "Attachment") -> None:
        """Equal ones have the same ids, so either's file may be the one that is left."""
        self._readers.update(other._readers)

    def content(self) -> bytes:
        for read in list(self._readers.values()):
            with contextlib.suppress(OSError):
                if hashlib.sha256(content := read()).digest() == self.digest:
                    return content
        raise InputError(
            f"{next(reversed(self._readers))} has changed or gone since it was loaded. Put it "
            "back, or load the data again."
        )

    @classmethod
    def _located(cls, value: Any, name: str, folder: Path | None) -> bytes | Path:
        if isinstance(value, Mapping) and (stored := value.get("bytes")):  # As `datasets` has it.
            value = stored.encode() if isinstance(stored, str) else stored
        elif isinstance(value, Mapping):
            value = value.get("path") or value.get("url") or value
        if isinstance(value, bytes | bytearray):
            return bytes(value)
        if not isinstance(value, str | os.PathLike) or not (text := os.fspath(value).strip()):
            fields.refuse(name, value, f"a {cls.kind}: {cls.forms}")
        if found := re.match(r"data:[^,]*;base64,", text, re.IGNORECASE):
            try:
                return base64.b64decode(text[found.end() :])
            except ValueError:
                fields.refuse(name, text, "a whole data URL, in base64")
        if text.startswith("file://"):
            text = urllib.parse.unquote(text.removeprefix("file://"))
        if re.match(r"\w+://", text):
            fields.refuse(name, text, "a file, since kerasft fetches no URL: download it first")
        if folder is None:
            expected = f"the {cls.kind} itself: data from elsewhere cannot name a file here"
            fields.refuse(name, text, expected)
        return (folder / os.path.expanduser(text)).absolute()

    @classmethod
    def _file(cls, path: Path) -> bytes:
        try:
            if not path.is_file():
                raise BadRowError(
                    f"there is no {cls.kind} {str(path)[:300]}.\nExpected a path from the data's "
                    "folder, or a whole one."
                )
            if (size := path.stat().st_size) > _MOST_BYTES:
                raise BadRowError(f"{path} has {size:,} bytes.\nExpected {_MOST_BYTES:,} at most.")
            return path.read_bytes()
        except OSError as error:
            raise BadRowError(
                f"{str(path)[:300]} cannot be read ({error.strerror}).\nExpected a {cls.kind}."
            ) from None
