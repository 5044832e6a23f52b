"""The gradient of a weight that trains in 8 bits, which is held in 8 bits too."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kerasft.optimizers.quantized_moments import Blocks, Code
from kerasft.optimizers.slots import Form

# Its blocks are the moments'. The root keeps a value a hundredth of its block's largest to a tenth.
_CODE = Code(jnp.int8, roots=1, least=0)


class Rounded(NamedTuple):
    """Codes in the weight's shape, and a scale for each block of them."""

    codes: Array
    scales: Array

    @classmethod
    def of(cls, form: Form, gradient: Array, thresholds: Array) -> "Rounded":
        """`gradient` is the weight's, or that of some of its layers."""
        blocks = _blocks(form, gradient)
        scales = blocks.largest(gradient)
        return cls(_CODE.encode(gradient, blocks.spread(scales), thresholds), scales)

    def floats(self, form: Form) -> Array:
        return _CODE.decode(self.codes, _blocks(form, self.codes).spread(self.scales))


class QuantizedGradient(NamedTuple):
    """What an optimizer is given in place of an array."""

    rounded: Rounded
    squared_norm: Array

    @classmethod
    def of(cls, form: Form, rounded: Rounded) -> "QuantizedGradient":
        def squares(part: Rounded) -> Array:
            return jnp.square(part.floats(form)).sum()

        def of_layer(layer: Rounded) -> Array:
            return squares(jax.tree.map(lambda x: x[None], layer))

        # Given a whole stack, a CPU's compiler writes all its floats out before it adds them.
        is_stack = form.has_whole_layers_axis
        return cls(rounded, lax.map(of_layer, rounded).sum() if is_stack else squares(rounded))


def squared_norm(gradient: Array | QuantizedGradient) -> Array:
    if isinstance(gradient, QuantizedGradient):
        return gradient.squared_norm
    return jnp.square(gradient.astype(jnp.float32)).sum()


def _blocks(form: Form, part: Array) -> Blocks:
    blocks = Blocks.of(replace(form, shape=part.shape))
    assert blocks
    return blocks
