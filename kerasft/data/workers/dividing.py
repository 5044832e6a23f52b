"""Divides a source's files among the workers."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kerasft.data.sources import pieces
from kerasft.data.sources.base import Shard
from kerasft.data.sources.files import File
from kerasft.data.workers import processes
from kerasft.data.workers.processes import Message

# A worker takes about a second to start, and as long to tokenize so many bytes.
BYTES_FOR_A_WORKER = 2**22
PIECE = 2**19
# With a piece of more than this share, one worker would take longer than all the threads of one.
_LARGEST_SHARE = 0.25


def workers_for(parts: Sequence[Shard], is_plain: bool, slowness: float = 1) -> int:
    """How many are worth starting, or 0. `is_plain` says that no other encoding is named."""
    files = [part for part in parts if type(part) is File]
    if len(files) < len(parts) or not all(file.path.is_file() for file in files):
        return 0
    total = sum(file.size for file in files)
    count = min(processes.cores(), int(total * slowness) // BYTES_FOR_A_WORKER)
    large = (file for file in files if file.size > total * _LARGEST_SHARE)
    is_even = count > 1 and all(_largest(f, is_plain) <= total * _LARGEST_SHARE for f in large)
    return count * is_even


def _largest(file: File, is_plain: bool) -> float:
    """The bytes of the file that its largest piece stands for."""
    with file.unpacked() as stream:
        found = pieces.pieces(file, stream, PIECE) if is_plain else None
        if not (found and (first := next(found, None))):
            return file.size
        if isinstance(first.content, bytes):
            return 0
        sizes = [first.size, *(piece.size for piece in found)]
    return file.size * max(sizes) / max(sum(sizes), 1)


def requests(
    parts: Sequence[Shard], is_plain: bool, more: Sequence[Mapping[str, Any]]
) -> Iterator[Message]:
    """One for each piece, or for all of a file that has none. Each file's have its `more`."""
    for number, (file, own) in enumerate(zip(parts, more, strict=True)):
        assert isinstance(file, File)
        about = {"part": number, "name": file.name, "path": str(file.path), **own}
        about |= {"class_names": json.dumps(file.class_names), "sheet": file.sheet}
        with file.unpacked() as stream:
            found = pieces.pieces(file, stream, PIECE) if is_plain else None
            for start, first, content in found or ():
                lines = [content] if isinstance(content, bytes) else []
                yield about | {"piece": [start, first], "share": file.share_read()}, lines
        if found is None:
            yield about | {"piece": None, "share": 1}, ()
