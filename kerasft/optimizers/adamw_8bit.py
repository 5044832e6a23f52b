"""AdamW with its moments in 8 bits."""

import jax
import keras
from jax import Array

from kerasft.ops import rounding
from kerasft.optimizers import base, quantized_moments
from kerasft.optimizers.adam_rule import AdamRule
from kerasft.optimizers.base import Shapes, State
from kerasft.optimizers.quantized_moments import Blocks
from kerasft.optimizers.slots import Form

_MOMENTS = {"momentum": quantized_moments.MOMENTUM, "velocity": quantized_moments.VELOCITY}


@keras.saving.register_keras_serializable(package="kerasft")
class AdamW8bit(AdamRule):
    """`AdamW`, with the same settings, in a little over a quarter of the state.

    Between steps a matrix's moments are held as one byte a value, with a scale for each block of 64
    values or more. Each step is computed in float32. Vectors keep float32 moments.

    Example:
        model.compile(optimizer=kerasft.optimizers.AdamW8bit(2e-5, global_clipnorm=1.0))
    """

    def _shapes(self, form: Form) -> Shapes:
        if not (blocks := Blocks.of(form)):
            return super()._shapes(form)
        quantized = {
            name: jax.ShapeDtypeStruct(form.shape, c.dtype) for name, c in _MOMENTS.items()
        }
        return quantized | base.floats(**{f"{name}_scales": blocks.shape for name in _MOMENTS})

    def _direction(self, form: Form, gradient: Array, state: State) -> tuple[Array, State]:
        if not (blocks := Blocks.of(form)):
            return super()._direction(form, gradient, state)
        moments = {
            name: code.decode(state[name], blocks.spread(state[f"{name}_scales"]))
            for name, code in _MOMENTS.items()
        }
        direction, moments = super()._direction(form, gradient, moments)
        # A velocity changes by a thousandth in a step, which the nearest level would always undo.
        threshold, state = rounding.threshold(self._count), {}
        for name, code in _MOMENTS.items():
            state[f"{name}_scales"] = scales = blocks.largest(moments[name])
            state[name] = code.encode(moments[name], blocks.spread(scales), threshold)
        return direction, state
