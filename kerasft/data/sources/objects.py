"""Reads Python objects: lists, generators, pandas, `datasets`, `tf.data`, Grain and TFDS."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kerasft._internal.errors import InputError
from kerasft.data.sources import arrow_rows, classes, pipelines
from kerasft.data.sources.base import (
    DEEPEST_ROW,
    NOTHING_SAID,
    TOO_DEEP,
    BadRowError,
    Format,
    HeaderTest,
    Row,
    Shard,
)


@dataclass
class Items(Shard):
    items: Any
    _read: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        is_indexed = isinstance(self.items, Sized) and self.can_be_reread
        if isinstance(self.items, bytes) or not (is_indexed or isinstance(self.items, Iterable)):
            raise InputError(
                "The data must be a path, a name, or rows such as a list of dicts. "
                f"Received: {type(self.items).__name__}."
            )
        if pipelines.is_endless(self.items):
            raise InputError("The data repeats without end. Drop .repeat(): fit has epochs.")

    @property
    def length(self) -> int | None:
        is_counted = isinstance(self.items, Sized) and not pipelines.is_tf_data(self.items)
        return len(self.items) if is_counted else None

    @property
    def can_be_reread(self) -> bool:
        """A length alone does not show it: a progress bar around a generator has one."""
        return hasattr(self.items, "__getitem__")

    def share_read(self) -> float | None:
        return min(self._read / self.length, 1) if self.length else None

    def rows(self, is_header: HeaderTest, said: Format = NOTHING_SAID) -> Iterator[Row]:
        is_padded = _library(self.items) in ("datasets", "pandas")
        has_features = _library(self.items) in ("datasets", "tensorflow_datasets")
        names = classes.names_in_object(self.items) if has_features else None
        for index, value in enumerate(self._values()):
            self._read, place = index, f"{self.name}, row {index}"
            try:
                yield Row(place, classes.named(plain(value, is_padded), names))
            except BadRowError as error:
                yield Row(place, None, str(error))

    def _values(self) -> Iterable[Any]:
        items, library = self.items, _library(self.items)
        if library == "pandas" and items.ndim == 2:
            if not items.columns.is_unique:
                raise InputError(f"The DataFrame repeats a name in {[*items.columns]}. Rename one.")
            # One missing value turns a column of whole numbers into floats.
            gaps = [name for name, column in items.select_dtypes("float").items() if column.hasnans]
            items = items.astype(dict(items[gaps].convert_dtypes().dtypes))
            rows = zip(*(column.array for _, column in items.items()), strict=True)
            return (dict(zip(items.columns, row, strict=True)) for row in rows)
        if library == "pyarrow":
            return arrow_rows.values_in([items])
        if pipelines.is_tf_data(items):
            return (row for each in pipelines.elements(items) for row in pipelines.rows_in(each))
        if library == "polars":
            return items.iter_rows(named=True)
        return items if isinstance(items, Iterable) else map(items.__getitem__, range(len(items)))


def _library(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def plain(value: Any, is_padded: bool = False, depth: int = 0) -> Any:
    """As JSON would hold it, but for bytes that are not text, such as a picture's.

    `is_padded` says that nested nulls stand for missing keys.
    """
    if isinstance(value, str | int):
        return value
    if depth > DEEPEST_ROW:
        raise BadRowError(TOO_DEEP)
    if isinstance(value, Mapping):
        kept = (item for item in value.items() if item[1] is not None or not (is_padded and depth))
        return {key: plain(item, is_padded, depth + 1) for key, item in kept}
    if isinstance(value, list | tuple):
        return [plain(item, is_padded, depth + 1) for item in value]
    if isinstance(value, np.floating):
        value = float(str(value))
    if isinstance(value, np.ndarray | np.generic) or _library(value) in ("torch", "jaxlib"):
        is_numbers = isinstance(value, np.ndarray) and value.dtype != object
        return value.tolist() if is_numbers else plain(value.tolist(), is_padded, depth + 1)
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value if b"\0" in value else value.decode()
        return value
    is_missing = isinstance(value, float) and math.isnan(value)
    return None if is_missing or type(value).__name__ in ("NAType", "NaTType") else value
