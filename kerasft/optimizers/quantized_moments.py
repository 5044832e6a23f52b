"""Moments as one byte a value, in blocks that each have a float32 scale."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from kerasft.distribution.shardings import sharding_like
from kerasft.optimizers.slots import Form

LEAST_BLOCK = 64


@dataclass(frozen=True)
class Blocks:
    """Runs of `size` values along one dimension. They follow from the shape, and not the mesh."""

    form: Form
    dimension: int
    size: int

    @classmethod
    def of(cls, form: Form) -> "Blocks | None":
        """`None` for a vector, or a matrix too small to hold a block."""
        long = [d for d in form.own_dimensions if form.shape[d] >= LEAST_BLOCK]
        if len(form.own_dimensions) < 2 or not long:
            return None
        # By halving, so that on most meshes no block lies on two devices.
        size = form.shape[long[-1]]
        while size % 2 == 0 and size // 2 >= LEAST_BLOCK:
            size //= 2
        return cls(form, long[-1], size)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of an array with a value for each block."""
        return self.form.resized(self.dimension, self.form.shape[self.dimension] // self.size)

    def largest(self, x: Array) -> Array:
        """Each block's largest magnitude."""
        by_part = self._placed(self._largest(jnp.abs(x), self._part))
        return self._largest(by_part, self.size // self._part)

    def spread(self, by_block: Array) -> Array:
        """Gives each value its block's."""
        by_part = self._placed(jnp.repeat(by_block, self.size // self._part, self.dimension))
        return jnp.repeat(by_part, self._part, self.dimension)

    @property
    def _part(self) -> int:
        """A length that divides both a block and a shard.

        To reshape into blocks that straddle shards, the compiler would gather the whole weight.
        """
        return math.gcd(self.size, self.form.shard_shape[self.dimension])

    def _largest(self, x: Array, size: int) -> Array:
        after = self.dimension + 1
        return x.reshape(*x.shape[: self.dimension], -1, size, *x.shape[after:]).max(after)

    def _placed(self, x: Array) -> Array:
        sharding = self.form.sharding
        return lax.with_sharding_constraint(x, sharding_like(sharding, x.shape)) if sharding else x


@dataclass(frozen=True)
class Code:
    """A code `c` stands for `(c / top) ** 2**roots` of its block's scale, with the sign of `c`.

    The levels so crowd towards zero, and a value far below its block's largest keeps its size.
    """

    dtype: DTypeLike
    roots: int
    # The least code for a value that is not zero.
    least: int

    def encode(self, x: Array, scales: Array, threshold: Array) -> Array:
        """Rounds away from zero where a value is over `threshold` of the way to the next level."""
        root = share = jnp.abs(x) / jnp.where(scales > 0, scales, 1)
        for _ in range(self.roots):
            root = jnp.sqrt(root)
        quantized = jnp.minimum(jnp.floor(root * self._top), self._top - 1)
        below, above = self._level(quantized), self._level(quantized + 1)
        quantized += share - below > threshold * (above - below)
        return (jnp.sign(x) * jnp.maximum(quantized, self.least)).astype(self.dtype)

    def decode(self, quantized: Array, scales: Array) -> Array:
        quantized = quantized.astype(jnp.float32)
        return jnp.sign(quantized) * self._level(quantized) * scales

    @property
    def _top(self) -> int:
        return int(jnp.iinfo(self.dtype).max)

    def _level(self, quantized: Array) -> Array:
        return (quantized / self._top) ** (2**self.roots)


MOMENTUM = Code(jnp.int8, roots=2, least=0)
# Squares span twice the orders of magnitude. Adam divides by their root, so none may become zero.
VELOCITY = Code(jnp.uint8, roots=3, least=1)
