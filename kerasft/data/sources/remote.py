"""Reads a file on a server by ranges of bytes, and asks again when a connection drops."""

import io
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, BinaryIO, TypeVar

from kerasft._internal.errors import InputError, brief
from kerasft._internal.notices import warn
from kerasft.data.sources.files import File

T = TypeVar("T")
# A run of bytes, after its place in the file.
Chunk = tuple[int, bytes]
# From a range's start and stop to a chunk that begins there, or before.
Fetch = Callable[[int, int], Chunk]

# Requests grow between these sizes while they succeed, and shrink when they fail.
_SMALLEST, _FIRST, _LARGEST = 2**10, 2**14, 2**23
# The pauses double. So many tries outlast an outage of five minutes.
TRIES, _FIRST_PAUSE, _LONGEST_PAUSE, _NOTEWORTHY_PAUSE = 20, 0.02, 30, 5


def _is_refusal(error: Exception) -> bool:
    """Whether the server has answered, and would answer the same again."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    is_final = isinstance(status, int) and 400 <= status < 500 and status not in (408, 429)
    return is_final or isinstance(error, InputError | FileNotFoundError | PermissionError)


def retried(action: Callable[[], T], name: str, tries: int = TRIES) -> T:
    """The last error is raised as it is."""
    for attempt in range(tries - 1):
        try:
            return action()
        except Exception as error:  # Each client passes on those of its HTTP library.
            if _is_refusal(error):
                raise
            if (pause := min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE)) >= _NOTEWORTHY_PAUSE:
                warn(f"{name} could not be read ({brief(error)}). Trying again in {pause:.0f} s.")
            time.sleep(pause)
    return action()


@dataclass(kw_only=True)
class RemoteFile(File):
    """Its `path` gives only its name.

    Attributes:
        kept: Chunks that are not asked for again. While `keeps` is set, each new one is added.
    """

    length: int
    fetch: Fetch
    kept: list[Chunk] = field(default_factory=list)
    keeps: bool = False

    @property
    def size(self) -> int:
        return self.length

    @property
    def folder(self) -> None:
        return None

    def share_read(self) -> None:
        return None

    def open(self) -> BinaryIO:
        return io.BufferedReader(_Ranges(self))


class _Ranges(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._at, self._size = file, 0, _FIRST
        self._latest: Chunk = 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._file.length)[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._file.length:
            return 0
        chunks = self._latest, *self._file.kept
        held = next((c for c in chunks if 0 <= self._at - c[0] < len(c[1])), None)
        start, content = held or self._fetched(len(buffer))
        part = memoryview(content)[self._at - start :][: len(buffer)]
        buffer[: len(part)] = part
        self._at += len(part)
        return len(part)

    def _fetched(self, wanted: int) -> Chunk:
        file, goes_on = self._file, self._at == self._latest[0] + len(self._latest[1])
        self._size = min(self._size, _LARGEST) if goes_on else min(self._size, max(wanted, _FIRST))

        def attempt() -> Chunk:
            ends = (start for start, _ in file.kept if start > self._at)
            stop = min(self._at + self._size, file.length, *ends)
            self._size = max(self._size // 2, _SMALLEST)  # In case this fails.
            start, content = file.fetch(self._at, stop)
            if not 0 <= self._at - start < len(content):
                raise EOFError("the server sent nothing")
            self._size *= 4
            return start, content

        try:
            self._latest = retried(attempt, file.name)
        except Exception as error:
            raise InputError(
                f"{file.name} could not be read from byte {self._at:,} ({brief(error)}). Check the "
                "connection, and that the file is still there."
            ) from None
        if file.keeps:
            file.kept.append(self._latest)
        return self._latest
