"""Thresholds for stochastic rounding. They need no random state, and are the same on any mesh."""

import functools

import jax.numpy as jnp
from jax import Array, lax

# The golden ratio's fraction, in 32 bits. Its multiples are evenly spread over any run of them.
_GOLDEN = 0x9E3779B9


def threshold(step: Array) -> Array:
    """Between 0 and 1, and evenly spread over any run of steps."""
    turns = step.astype(jnp.uint32) * jnp.uint32(_GOLDEN)
    return ((turns >> 16) + 0.5) / 2**16


def thresholds(shape: tuple[int, ...], step: Array, seed: Array | int = 0) -> Array:
    """As `threshold`, from a start of its own for each place, so that they do not move as one."""
    places = (lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in range(len(shape)))
    start = jnp.asarray(seed).astype(jnp.uint32)
    word = functools.reduce(lambda mixed, place: _mixed(mixed + place), places, _mixed(start))
    turns = word + step.astype(jnp.uint32) * jnp.uint32(_GOLDEN)
    return ((turns >> 9).astype(jnp.int32) + 0.5) / 2**23


def _mixed(word: Array) -> Array:
    """A hash, in which each bit depends on all the bits that are given."""
    word = (word ^ word >> 16) * jnp.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * jnp.uint32(0xC2B2AE35)
    return word ^ word >> 16
