"""Rotary positions. Blocks may differ in theirs, so each picks its own by its index."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from kerasft.modeling.settings import Rotary

# The cosines and sines of each position's angles, `[rows, length, 1, pairs]`.
Rotation = tuple[Array, Array]


def rotations(
    positions: Array, lengths: Array, rotaries: Sequence[Rotary | None]
) -> Callable[[Array], Rotation | None]:
    """From a block's index to its rotation. `lengths` are those of each position's example.

    `positions` may have a last axis, with one for each pair.
    """
    kinds = list(dict.fromkeys(rotaries))
    pairs = max((len(rotary.frequencies) for rotary in kinds if rotary), default=0)
    if not pairs:
        return lambda index: None
    tables = [_table(positions, lengths, rotary or Rotary((0.0,) * pairs)) for rotary in kinds]
    if len(tables) == 1:
        return lambda index: tables[0]
    cos, sin = map(jnp.stack, zip(*tables, strict=True))
    kind = jnp.array([kinds.index(rotary) for rotary in rotaries])
    return lambda index: (cos[kind[index]], sin[kind[index]])


def _table(positions: Array, lengths: Array, rotary: Rotary) -> Rotation:
    frequencies = jnp.array(rotary.frequencies, jnp.float32)
    if rotary.long_after:
        is_long = lengths[..., None, None] > rotary.long_after
        frequencies = jnp.where(is_long, jnp.array(rotary.long_frequencies), frequencies)
    angles = positions.reshape(*positions.shape[:2], 1, -1) * frequencies
    return jnp.cos(angles) * rotary.scale, jnp.sin(angles) * rotary.scale


def rotate(x: Array, rotation: Rotation) -> Array:
    cos, sin = rotation
    first, second, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
