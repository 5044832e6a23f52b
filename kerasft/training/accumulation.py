"""Sums of gradients, which the backward pass adds to in place, one block at a time.

`jax.grad` would give all of a micro-batch's gradients at once, in floats, beside their sum. So the
weight is not differentiated. A stand-in takes its gradient, and adds that to a mutable array.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kerasft.distribution.shardings import sharding_like
from kerasft.modeling.weights import Weight
from kerasft.ops import rounding
from kerasft.optimizers.quantized_gradients import QuantizedGradient, Rounded
from kerasft.optimizers.quantized_moments import Blocks
from kerasft.optimizers.slots import Form
from kerasft.training.means import per_count


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GradientSum:
    """One weight's, over a step's micro-batches. It is in 8 bits if the weight is."""

    form: Form = field(metadata={"static": True})
    # A `jax.Ref`, or a `Rounded` of two.
    total: Any

    @classmethod
    def of(cls, weight: Weight) -> "GradientSum":
        form = Form(weight.key, weight.full_shape, weight.axes, weight.full_sharding)

        def zeros(shape: tuple[int, ...], dtype: str) -> Any:
            return jax.new_ref(_placed(form, jnp.zeros(shape, dtype)))

        if weight.quantization and (blocks := Blocks.of(form)):
            return cls(form, Rounded(zeros(form.shape, "int8"), zeros(blocks.shape, "float32")))
        return cls(form, zeros(form.shape, "float32"))

    def stand_in(self, anchor: Array, seed: Array, turn: Array | None = None) -> Array:
        """Zeros in the shape of the weight, or of that block of it. Their gradient is added here.

        Args:
            anchor: Any number that is being differentiated by, so that the backward pass comes.
            seed: Sets this micro-batch's rounding apart from every other's.
        """
        return _stand_in(self.form.shape[turn is not None :], anchor, self, seed, turn)

    def add(self, gradient: Array, seed: Array, turn: Array | None) -> None:
        place = ... if turn is None else jax.ds(turn, 1)
        gradient = _placed(self.form, gradient if turn is None else gradient[None])
        old = jax.tree.map(lambda ref: ref[place], self.total)
        if isinstance(old, Rounded):
            # To the nearest level, a small micro-batch's part would be lost every time.
            thresholds = rounding.thresholds(gradient.shape, jnp.array(0), seed)
            new = Rounded.of(self.form, old.floats(self.form) + gradient, thresholds)
        else:
            new = old + gradient
        for ref, value in zip(jax.tree.leaves(self.total), jax.tree.leaves(new), strict=True):
            ref[place] = _placed(self.form, value)

    def mean(self, count: Array) -> Array | QuantizedGradient:
        """Nothing can be added after this."""
        total = jax.tree.map(lambda ref: _placed(self.form, jax.freeze(ref)), self.total)
        if not isinstance(total, Rounded):
            return per_count(total, count)
        return QuantizedGradient.of(self.form, Rounded(total.codes, per_count(total.scales, count)))


def _placed(form: Form, x: Array) -> Array:
    assert form.sharding
    return lax.with_sharding_constraint(x, sharding_like(form.sharding, x.shape))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _stand_in(shape: tuple[int, ...], anchor: Array, *destination: Any) -> Array:
    return jnp.zeros(shape, jnp.float32)


def _forward(shape: tuple[int, ...], anchor: Array, *destination: Any) -> tuple[Array, Any]:
    return jnp.zeros(shape, jnp.float32), destination


def _backward(shape: tuple[int, ...], destination: Any, gradient: Array) -> tuple[None, ...]:
    total, seed, turn = destination
    total.add(gradient, seed, turn)
    return None, None, None, None


_stand_in.defvjp(_forward, _backward)
