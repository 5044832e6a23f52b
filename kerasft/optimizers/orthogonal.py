"""Brings each matrix of a sharded stack near to an orthogonal one."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding

from kerasft.distribution.shardings import mesh_axes

# Keller Jordan's quintic. Five rounds take all but the least singular values to about 0.7 to 1.2.
_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_ROUNDS = 5
_LEAST_NORM = 1e-7


@functools.partial(jax.jit, static_argnums=1)
def orthogonalise(stack: Array, sharding: NamedSharding | None) -> Array:
    """`stack` is `[..., rows, columns]`. No device holds more than one whole matrix at a time."""
    if sharding is None:
        return _in_turns((), (), stack)
    *_, row_axes, column_axes = mesh_axes(sharding, stack.ndim)
    return jax.shard_map(
        functools.partial(_in_turns, row_axes, column_axes),
        mesh=sharding.mesh,
        in_specs=sharding.spec,
        out_specs=sharding.spec,
    )(stack)


def _in_turns(row_axes: tuple[str, ...], column_axes: tuple[str, ...], pieces: Array) -> Array:
    """In each turn, the devices that share matrices trade pieces so that each has one whole."""
    cuts = [(axes, side) for axes, side in ((row_axes, 1), (column_axes, 2)) if axes]
    devices = lax.axis_size(row_axes + column_axes) if cuts else 1

    def turn(group: Array) -> Array:
        for axes, side in cuts:
            group = lax.all_to_all(group, axes, 0, side, tiled=True)
        group = _newton_schulz(group[0])[None]
        for axes, side in reversed(cuts):
            group = lax.all_to_all(group, axes, side, 0, tiled=True)
        return group

    flat = pieces.reshape(-1, *pieces.shape[-2:])
    padded = jnp.pad(flat, [(0, -len(flat) % devices), (0, 0), (0, 0)])
    done = lax.map(turn, padded.reshape(-1, devices, *flat.shape[1:]))
    return done.reshape(padded.shape)[: len(flat)].reshape(pieces.shape)


def _newton_schulz(matrix: Array) -> Array:
    if matrix.shape[0] > matrix.shape[1]:
        return _newton_schulz(matrix.T).T  # The smaller Gram matrix.
    a, b, c = _COEFFICIENTS

    def refine(_: Array, x: Array) -> Array:
        gram = x @ x.T
        return a * x + (b * gram + c * (gram @ gram)) @ x

    start = matrix / jnp.maximum(jnp.linalg.norm(matrix), _LEAST_NORM)
    return lax.fori_loop(0, _ROUNDS, refine, start)
