"""Turns the inputs that a model accepts into rows, as `kerasft.data.rows` describes them."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import keras
import numpy as np
from jax import Array

from kerasft.data.dataset import Dataset
from kerasft.errors import InputError
from kerasft.layers.spec import Spec

Rows = Mapping[str, Array]
_KERAS_BATCH_SIZE = 32


def as_rows(x: Any, spec: Spec) -> Rows:
    """Takes token ids, `{"token_ids", "padding_mask"}`, or a batch from `load_dataset`."""
    if isinstance(x, Mapping) and "last_query" in x:
        return dict(x)
    fields = dict(x) if isinstance(x, Mapping) else {"token_ids": x}
    if "token_ids" not in fields or fields.keys() - {"token_ids", "padding_mask"}:
        raise InputError(
            "Inputs must have the key token_ids, and may have padding_mask. "
            f"Received: {', '.join(fields)}."
        )
    ids = jnp.asarray(fields["token_ids"])
    mask = jnp.asarray(fields.get("padding_mask", jnp.ones_like(ids)), bool)
    if ids.ndim != 2 or mask.shape != ids.shape or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise InputError(
            "token_ids must be integers of shape [rows, length], and padding_mask of that shape. "
            f"Received: {ids.dtype} {list(ids.shape)} and {list(mask.shape)}."
        )
    spec.require_length(ids.shape[1])
    return padded_rows(ids, mask)


def padded_rows(ids: Array, mask: Array) -> Rows:
    """One example a row. Padding on either side is unseen, and takes up no position."""
    return {
        "token_ids": jnp.where(mask, ids, 0),
        "positions": jnp.maximum(mask.cumsum(1) - 1, 0),
        "last_query": jnp.where(mask, ids.shape[1] - 1, 0),
        "padding_mask": mask,
    }


def as_training_rows(data: Any, spec: Spec) -> Rows:
    """Adds targets: `y` and `sample_weight` as KerasNLP gives them, or else the next tokens."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    rows = as_rows(x, spec)
    if "target_ids" in rows:
        return rows
    ids, mask = rows["token_ids"], rows["padding_mask"]
    if y is None:
        y, mask = jnp.roll(ids, -1, 1), mask & jnp.roll(mask, -1, 1).at[:, -1].set(False)
    if y.shape != ids.shape:
        raise InputError(
            f"y must hold each position's next token, in the shape of token_ids, {list(ids.shape)}."
            f" Received: {list(y.shape)}."
        )
    weights = (mask & (y >= 0)).astype(jnp.float32)
    if sample_weight is not None:
        weights *= sample_weight.reshape(len(ids), -1)
    return {
        **rows,
        "target_ids": y.astype(jnp.int32),
        "target_weights": weights,
        "row_seeds": jnp.arange(len(ids))[:, None],
    }


def batch_shape(x: Any, batch_size: int | None) -> tuple[int, ...] | None:
    """The shape of a step's token ids, if that can be told without reading from `x`."""
    if isinstance(x, Dataset):
        return x.shape
    ids = x.get("token_ids") if isinstance(x, Mapping) else x
    if isinstance(ids, np.ndarray | Array) and ids.ndim == 2 and ids.size:
        return min(len(ids), batch_size or _KERAS_BATCH_SIZE), ids.shape[1]
    return None


def are_trees(rows: Rows) -> bool:
    return "copies" in rows


def flatten(x: Array) -> Array:
    """Folds the accumulation axis, if there is one, into the rows."""
    return x.reshape(-1, x.shape[-1])
