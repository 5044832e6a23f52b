"""Takes text as KerasNLP's `fit` does: strings, or prompts and responses, in batches or not."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from kerasft._internal.errors import InputError
from kerasft._internal.notices import notify
from kerasft.data import loading
from kerasft.data.dataset import Dataset
from kerasft.data.sources import pipelines
from kerasft.data.sources.objects import plain
from kerasft.data.tokenizer import Tokenizer

# KerasNLP's names for the two sides.
_SIDES = {"prompts": "prompt", "responses": "completion"}
_SIDES |= {"encoder_text": "prompt", "decoder_text": "completion"}
# Of a dataset that does not tell whether it ends.
_MOST_ROWS = 2_000_000


def _has_text(element: Any) -> bool:
    if isinstance(element, Mapping):
        return any(map(_has_text, element.values()))
    if isinstance(element, list) or (isinstance(element, np.ndarray) and element.ndim):
        return any(map(_has_text, element[:1]))
    return isinstance(element, str | bytes)


def holds_text(x: Any) -> bool:
    """Whether it is a list, an array, a dict of those, or a `tf.data` or Grain dataset, of text."""
    if pipelines.is_pipeline(x):
        return not hasattr(x, "__next__") and _has_text(next(pipelines.elements(x), None))
    if isinstance(x, Mapping | np.ndarray):
        return pipelines.is_batch(x)
    return isinstance(x, list) and _has_text(x)


def for_fit(
    x: Any,
    tokenizer: Tokenizer | None,
    batch_size: int | None,
    epochs: int,
    options: dict[str, Any],
) -> Dataset:
    """Takes from `fit`'s `options` those that the dataset now decides."""
    steps = (options.get("steps_per_epoch") or 0) * epochs
    data = as_dataset(x, tokenizer, batch_size, options.pop("shuffle", True), steps)
    if (fraction := options.pop("validation_split", 0)) and options.get("validation_data") is None:
        data, options["validation_data"] = data.split(fraction)
    return data


def as_dataset(
    x: Any,
    tokenizer: Tokenizer | None,
    batch_size: int | None,
    shuffle: bool = False,
    most_steps: int | None = None,
) -> Dataset:
    """An example a row, so that an epoch has the steps that Keras would take."""
    if pipelines.is_pipeline(x):
        if pipelines.is_batch(first := next(pipelines.elements(x))):
            batch_size = len(pipelines.rows_in(first))
        batch_size = batch_size or (1 if most_steps else None)
        given = _rows_of(x, (most_steps or 0) * (batch_size or 1))
    else:
        given = x if isinstance(x, list) else pipelines.rows_in(x)
    rows = [_as_row(plain(row)) for row in given]
    if shuffle:  # Whatever order they came in, so that a run can be resumed.
        rows.sort(key=ascii)
        notify("The text is read once, and shuffled in each epoch. shuffle=False keeps its order.")
    return loading.load_dataset(
        rows, tokenizer, batch_size=batch_size, packing=False, shuffle=shuffle
    )


def _rows_of(pipeline: Any, needed: int) -> Iterable[Any]:
    """If it may have no end, only as many as are `needed`, where that is known."""
    rows = (row for element in pipelines.elements(pipeline) for row in pipelines.rows_in(element))
    if pipelines.is_finite(pipeline):
        return rows
    if needed:
        return itertools.islice(rows, needed)
    if not pipelines.is_endless(pipeline):
        found = list(itertools.islice(rows, _MOST_ROWS + 1))
        if len(found) <= _MOST_ROWS:
            return found
    raise InputError(
        f"The data repeats without end, or has no length and over {_MOST_ROWS:,} rows. Drop "
        ".repeat(), since fit has epochs; give steps_per_epoch; or use kerasft.load_dataset."
    )


def _as_row(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_SIDES.get(name, name): each for name, each in value.items()}
    return {"text": value} if isinstance(value, str) else {"messages": value}
