"""The optimizers by the names that the command line gives them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import keras

from kerasft._internal.errors import InputError, suggest
from kerasft.optimizers import Adafactor, AdamW, AdamW8bit, Lion, Muon, base
from kerasft.optimizers.slots import Form
from kerasft.planning.advice import ADAMW_8BIT_SLOTS
from kerasft.planning.workload import Tensor


class _Entry(NamedTuple):
    kind: type[keras.optimizers.Optimizer]
    usual_slots: float
    rate_factor: float = 1.0


_ENTRIES = {
    "adamw": _Entry(AdamW, 2.0),
    "adamw_8bit": _Entry(AdamW8bit, ADAMW_8BIT_SLOTS),
    # Lion moves each value by a whole rate, and AdamW by about a fifth of one.
    "lion": _Entry(Lion, 1.0, rate_factor=0.2),
    "adafactor": _Entry(Adafactor, 0.01),
    # Two for the embeddings and the head, taken as a quarter of the weights, and one for the rest.
    "muon": _Entry(Muon, 1.25),
}
NAMES = tuple(_ENTRIES)


def build(
    name: str, rate: Any, weight_decay: float, clip: float | None
) -> keras.optimizers.Optimizer:
    """`rate` is a number or a schedule. `clip` bounds the gradient's norm, unless 0 or `None`."""
    return _entry(name).kind(rate, weight_decay, global_clipnorm=clip or None)


def slots(name: str, tensors: Sequence[Tensor] = ()) -> float:
    """The state's size over the float32 size of the weights that train.

    It is exact for the `tensors`, if they are given, and else what is usual when all weights train.
    """
    entry = _entry(name)
    forms = [Form(tensor.key, tensor.shape, tensor.axes) for tensor in tensors if tensor.trains]
    if forms and issubclass(entry.kind, base.Optimizer):
        return base.slots_per_weight(build(name, 0.0, 0.0, None), forms)
    return entry.usual_slots


def rate_factor(name: str) -> float:
    """What to multiply AdamW's default learning rate by."""
    return _entry(name).rate_factor


def _entry(name: str) -> _Entry:
    if name not in _ENTRIES:
        raise InputError(
            f"The optimizer must be one of {', '.join(NAMES)}. Received: {name!r}."
            f"{suggest(name, NAMES)}"
        )
    return _ENTRIES[name]


def slots_per_weight(
    optimizer: keras.optimizers.Optimizer | None, weights: Sequence[keras.Variable]
) -> float:
    """Its state's bytes over the weights' in float32. Until built, Keras's own go by kind."""
    if optimizer is None:
        return 0
    weights = [weight for weight in weights if not base.is_scales(weight)]
    if optimizer.built and weights:
        state = sum(_size(slot) * jnp.dtype(slot.dtype).itemsize for slot in optimizer.variables)
        return state / sum(4 * _size(weight) for weight in weights)
    if isinstance(optimizer, base.Optimizer) and weights:
        return base.slots_per_weight(optimizer, [Form.of(weight) for weight in weights])
    if isinstance(optimizer, keras.optimizers.SGD):
        return bool(optimizer.momentum)
    kinds = keras.optimizers.Lion, keras.optimizers.RMSprop, keras.optimizers.Adagrad
    return 1 if isinstance(optimizer, (*kinds, keras.optimizers.Adafactor)) else 2


def _size(variable: keras.Variable) -> int:
    """The step count and the rate are left out."""
    return math.prod(variable.shape) if variable.shape else 0
