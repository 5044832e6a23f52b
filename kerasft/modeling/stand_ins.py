"""Sends a weight's gradient to another array than the one that its value is read from."""

from collections.abc import Sequence

import jax
from jax import Array

from kerasft.modeling.weights import Values, Weight


@jax.custom_jvp
def standing_for(value: Array, same: Array) -> Array:
    """`value`, with the gradient going to `same`, which is never read and so is never made."""
    return value


standing_for.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def with_stand_ins(weights: Sequence[Weight], values: Values, stand_ins: Values) -> Values:
    """The `values`, of which each that has a stand-in is float32 and gives that its gradient."""
    own = (weight for weight in weights if weight.key in stand_ins)
    return {**values, **{w.key: standing_for(w.decoded(values), stand_ins[w.key]) for w in own}}
