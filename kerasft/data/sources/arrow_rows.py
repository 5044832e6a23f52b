"""Reads Parquet, and Arrow's file and stream formats."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from kerasft._internal.errors import InputError, brief
from kerasft.data.sources import classes
from kerasft.data.sources.base import Row, Shard

_ROWS_AT_ONCE = 1024


def read(
    stream: BinaryIO, part: Shard, kind: str, group: int | None = None, first: int = 1
) -> Iterator[Row]:
    """All of the file, or one row group, whose `first` row has that number."""
    with _explained(part, kind):
        for number, value in enumerate(values_in(_batches(stream, kind, group)), first):
            yield Row(f"{part.name}, row {number}", value)


def row_groups(stream: BinaryIO, part: Shard) -> list[tuple[int, int]]:
    """Each one's rows and bytes."""
    import pyarrow.parquet

    with _explained(part, "Parquet"):
        about = pyarrow.parquet.read_metadata(stream)
    groups = map(about.row_group, range(about.num_row_groups))
    return [(group.num_rows, group.total_byte_size) for group in groups]


@contextlib.contextmanager
def _explained(part: Shard, kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(
            f"{part.name} is not a whole {kind.split()[0]} file ({brief(error)}). "
            "Fetch or write it again."
        ) from None


def _batches(stream: BinaryIO, kind: str, group: int | None) -> Iterable[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if kind == "Parquet":
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        groups = None if group is None else [group]
        return file.iter_batches(_ROWS_AT_ONCE, groups, use_threads=False)
    if kind == "Arrow stream":
        return pyarrow.ipc.open_stream(stream)
    file = pyarrow.ipc.open_file(stream)
    return map(file.get_batch, range(file.num_record_batches))


def values_in(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    import pyarrow

    for batch in batches:
        names = classes.names_in_schema(batch.schema)
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            columns = {}
            for name in batch.schema.names:
                column = batch[name][start : start + _ROWS_AT_ONCE]
                if pyarrow.types.is_temporal(column.type) or pyarrow.types.is_decimal(column.type):
                    column = column.cast("string")
                elif pyarrow.types.is_float32(column.type):  # Or 0.1 would gain a dozen digits.
                    column = column.cast("string").cast("float64")
                shape = _shape(column.type)
                columns[name] = [_as_written(value, shape) for value in column.to_pylist()]
            for values in zip(*columns.values(), strict=True):
                yield classes.named(dict(zip(columns, values, strict=True)), names)


def _shape(kind: Any) -> Any:
    """Where a column's values need `_as_written`: a dict for a struct, and a list for a list."""
    import pyarrow

    if getattr(kind, "extension_name", None) == "arrow.json":
        return json
    if pyarrow.types.is_struct(kind):
        return {field.name: _shape(field.type) for field in kind}
    if pyarrow.types.is_nested(kind) and hasattr(kind, "value_type"):
        return [shape] if (shape := _shape(kind.value_type)) else None
    return None


def _as_written(value: Any, shape: Any) -> Any:
    """Arrow gives each object of a column the keys of all the others, as nulls."""
    if value is None or shape is None:
        return value
    if shape is json:
        return json.loads(value)
    if isinstance(shape, list):
        return [_as_written(item, shape[0]) for item in value]
    return {key: _as_written(item, shape[key]) for key, item in value.items() if item is not None}
