"""Finds the shards at a gs:// or s3:// address, which are read only as a stream."""

import functools
import re
from pathlib import Path
from typing import Any

from kerasft._internal.errors import InputError, brief
from kerasft.data.sources import remote, splits
from kerasft.data.sources.base import DataSource

ADDRESS = re.compile(r"(gs|s3)://.")
_PACKAGES = {"gs": 'kerasft with its gcs extra: pip install ".[gcs]"', "s3": "s3fs"}
_TRIES = 5


def open_shards(address: str, split: str | None) -> DataSource:
    """It names a file, a folder or a pattern."""
    import fsspec

    scheme, _, path = address.rstrip("/").partition("://")
    try:
        system = fsspec.filesystem(scheme)
    except ImportError:
        raise InputError(f"{address} is in a bucket. Install {_PACKAGES[scheme]}.") from None
    is_pattern = bool(re.search(r"[*?[]", path))
    listing = functools.partial(system.glob if is_pattern else system.find, path, detail=True)
    try:
        found = remote.retried(listing, address, _TRIES)
    except Exception as error:  # Each file system has errors of its own.
        raise InputError(
            f"{address} could not be listed ({brief(error)}). Check the address and your access."
        ) from None
    sizes = {name: int(each["size"]) for name, each in found.items() if each["type"] == "file"}
    if not sizes:
        raise InputError(f"{address} matches no file. Check the address.")
    if is_pattern or path in sizes:
        names, split = splits.in_order(sizes), None
    else:
        names, split = splits.choose_below(address, sizes, f"{path}/", split)
    files = [
        remote.RemoteFile(
            f"{scheme}://{name}",
            Path(name),
            length=sizes[name],
            fetch=functools.partial(_fetch, system, name),
        )
        for name in names
    ]
    return DataSource(address, files, split)


def _fetch(system: Any, name: str, start: int, stop: int) -> remote.Chunk:
    return start, system.cat_file(name, start, stop)
