"""Keeps the bytes of pictures and sounds that have no file of their own, out of memory."""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable

from kerasft._internal import disk

# A file is deleted only when nothing in it is left, so a full one is not added to.
_FULL = 2**28


class _Shelf:
    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)


_shelves, _lock = weakref.WeakSet[_Shelf](), threading.Lock()


def put(content: bytes) -> Callable[[], bytes]:
    """Gives what reads them again."""
    with _lock, disk.writing(tempfile.gettempdir(), disk.ANOTHER_TMPDIR):
        shelf = next((each for each in _shelves if each.file.tell() < _FULL), None) or _Shelf()
        _shelves.add(shelf)
        start, size = shelf.file.tell(), shelf.file.write(content)
        shelf.file.flush()
    return lambda: os.pread(shelf.file.fileno(), size, start)
