"""Takes the rows out of a `tf.data` or Grain dataset, whose elements may be batches."""

from collections.abc import Iterator, Mapping
from typing import Any

# What `tf.data` gives as such a length. Grain's is the largest integer, divided by any batching.
_ENDLESS, _COUNTLESS = -1, 2**40


def is_tf_data(given: Any) -> bool:
    return hasattr(given, "as_numpy_iterator") and hasattr(given, "cardinality")


def is_pipeline(given: Any) -> bool:
    kinds = type(given).__mro__
    return is_tf_data(given) or any(kind.__module__.startswith("grain.") for kind in kinds)


def is_endless(given: Any) -> bool:
    if is_tf_data(given):
        return int(given.cardinality()) == _ENDLESS
    return hasattr(given, "__len__") and len(given) > _COUNTLESS


def is_finite(given: Any) -> bool:
    """Whether that is known."""
    if is_tf_data(given):
        return int(given.cardinality()) >= 0
    return hasattr(given, "__len__") and not is_endless(given)


def elements(given: Any) -> Iterator[Any]:
    if is_tf_data(given):
        return given.as_numpy_iterator()
    return iter(given) if hasattr(given, "__iter__") else map(given.__getitem__, range(len(given)))


def is_batch(element: Any) -> bool:
    """Whether it is several strings; or a dict of sequences of one length, some of strings."""
    columns = list(element.values()) if isinstance(element, Mapping) else [element]
    if not all(isinstance(each, list) or getattr(each, "ndim", 0) for each in columns):
        return False
    is_even = len(set(map(len, columns))) == 1
    return is_even and any(isinstance(x, str | bytes) for each in columns for x in each[:1])


def rows_in(element: Any) -> list[Any]:
    if not is_batch(element):
        return [element]
    if not isinstance(element, Mapping):
        return list(element)
    return [dict(zip(element, row, strict=True)) for row in zip(*element.values(), strict=True)]
