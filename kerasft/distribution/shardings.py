"""Shardings for arrays that go with a weight, such as its scales or its optimizer's state."""

import math
from collections.abc import Sequence

import jax
from jax.sharding import NamedSharding


def mesh_axes(sharding: NamedSharding, rank: int) -> list[tuple[str, ...]]:
    """For each dimension, the mesh axes that split it."""
    named = [tuple(jax.tree.leaves(names)) for names in sharding.spec]
    return named + [()] * (rank - len(named))


def sharding_like(sharding: NamedSharding, shape: Sequence[int]) -> NamedSharding:
    """For an array that is shorter than the weight: each dimension is split as far as it goes."""
    placed = mesh_axes(sharding, len(shape))
    for dimension, size in enumerate(shape):
        while size % math.prod(sharding.mesh.shape[name] for name in placed[dimension]):
            placed[dimension] = placed[dimension][:-1]
    return sharding.update(spec=jax.P(*(names or None for names in placed)))
