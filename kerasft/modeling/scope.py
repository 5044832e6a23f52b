"""What a layer is given, besides its input, each time that it runs."""

import functools
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from kerasft.distribution.mesh import Distribution
from kerasft.distribution.rules import Axes
from kerasft.modeling.paths import Role
from kerasft.modeling.weights import Values, Weight
from kerasft.ops.attention.dropout import Dropout, draw


@dataclass(frozen=True)
class Scope:
    """The weights' values and the random keys of one pass. A layer's `forward` is given one.

    Example:
        taps = scope.read(self.taps)
    """

    values: Values
    dtype: str
    distribution: Distribution
    # A random key for each row while training, so that no mesh or micro-batch changes dropout.
    row_keys: Array | None = None
    # NEFTune's.
    noise_alpha: float | None = None
    # Whether the values are one device's own, inside a `shard_map`.
    is_local: bool = False
    # The number of the block that is running.
    block: Array | None = None
    # Whether that block is a program of its own, as it is while one CPU decodes.
    is_host_driven: bool = False
    # For the stacks whose gradients are summed in place: what takes that of the block at a turn.
    stand_ins: Mapping[str, Callable[[Array], Array]] = field(default_factory=dict)
    # In how many parts an MLP takes each device's stretch of a row.
    mlp_tiles: int = 1
    # Whether the blocks' inputs wait for the backward pass in the host's memory.
    offloads: bool = False
    # Whether the compiler, if it were let, would widen a whole bfloat16 stack before its scan.
    widens_stacks: bool = False

    def read(self, weight: Weight, dtype: str | None = None) -> Array:
        """The weight as it is used: cast, and gathered from its FSDP shards unless decoding."""
        value = self.values[weight.key]
        if weight.role is not Role.SCALES and jnp.issubdtype(value.dtype, jnp.floating):
            value = value.astype(dtype or self.dtype)
        if self.is_local:
            return value
        # Left to itself, the compiler gathers before it casts, and reorders the whole stack for it.
        value = self._split(value, *_at_rest(weight)[-value.ndim :])
        if (
            self.distribution.is_on_gpus
            and weight.axes[0] == "layers"
            and not self.distribution.is_stationary
        ):
            value = self._with_columns(value, weight)
        return self.gathered(value, weight.axes[-value.ndim :])

    def _with_columns(self, value: Array, weight: Weight) -> Array:
        """Gathers a matrix's last dimension, by way of a new first one.

        A GPU gathers along the slowest dimension, and would reorder a copy of the stack for that.
        """
        *leading, stored = _at_rest(weight)[-value.ndim :]
        kept = jax.tree.leaves(self.distribution.spec(weight.axes[-1:], value.shape[-1:])[0])
        stored, size = jax.tree.leaves(stored), self.distribution.shape.size
        if stored[: len(kept)] != kept or size(extra := stored[len(kept) :]) == 1 or not leading:
            return value
        parts = jnp.moveaxis(value.reshape(*value.shape[:-1], size(kept), size(extra), -1), -2, 0)
        for first in tuple(extra), None:
            parts = self._split(parts, first, *leading, tuple(kept) or None, None)
        return jnp.moveaxis(parts, 0, -2).reshape(value.shape)

    def gathered(self, value: Array, axes: Axes) -> Array:
        """A weight's value as those axes are split in use. Decoding leaves it where it is."""
        return (
            value if self.distribution.is_stationary else self.distribution.constrain(value, axes)
        )

    def beside(self, x: Array, weight: Weight, axis: int) -> Array:
        """While decoding, splits the features of `x` as that axis of the weight is split.

        With a product's input and output both beside its matrix, only they move between devices.
        """
        if self.is_local or not self.distribution.is_stationary:
            return x
        stored, (rows,) = _at_rest(weight), self.distribution.spec(["rows"], x.shape[:1])
        rows = None if rows in jax.tree.leaves(stored) else rows
        leading = [rows, *[None] * x.ndim][: x.ndim - 1]
        return self._split(x, *leading, stored[axis])

    def _split(self, x: Array, *spec: Any) -> Array:
        sharding = NamedSharding(self.distribution.mesh, PartitionSpec(*spec))
        return jax.lax.with_sharding_constraint(x, sharding)

    def apart(self, name: str) -> "Scope":
        """With random keys of its own."""
        return (
            self if self.row_keys is None else replace(self, row_keys=_named(self.row_keys, name))
        )

    def for_tile(self, number: Array) -> "Scope":
        """With random keys of its own."""
        keys = self.row_keys
        return self if keys is None else replace(self, row_keys=_fold(_named(keys, "tile"), number))

    def dropout(self, x: Array, rate: float, name: str) -> Array:
        if self.row_keys is None or rate == 0:
            return x
        keys = self._keys_for(name)
        kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x.shape[1:]))(keys)
        return jnp.where(kept, x / (1 - rate), 0)

    def attention_dropout(self, rate: float, query: Array, key: Array) -> Dropout | None:
        if self.row_keys is None or rate == 0:
            return None
        return draw(_fold(_named(self.row_keys, "probabilities"), self.block), rate, query, key)

    def noisy(self, x: Array, lengths: Array) -> Array:
        """NEFTune (Jain et al., 2023), by the length of each position's own example."""
        if self.row_keys is None or not self.noise_alpha:
            return x
        draw = functools.partial(jax.random.uniform, shape=x.shape[1:], minval=-1, maxval=1)
        bounds = self.noise_alpha * jax.lax.rsqrt(lengths * float(x.shape[-1]))
        return (x + jax.vmap(draw)(self._keys_for("noise")) * bounds[..., None]).astype(x.dtype)

    def _keys_for(self, name: str) -> Array:
        assert self.row_keys is not None
        return _named(_fold(self.row_keys, self.block), name)


def _at_rest(weight: Weight) -> list[Any]:
    """The mesh axes of each dimension. A user's layout may leave out the last ones."""
    spec = weight.sharding.spec
    return [*spec, *[None] * (len(weight.shape) - len(spec))]


def _named(keys: Array, name: str) -> Array:
    return _fold(keys, zlib.crc32(name.encode()) >> 1)


def _fold(keys: Array, data: Array | int | None) -> Array:
    return keys if data is None else jax.vmap(jax.random.fold_in, (0, None))(keys, data)
