"""Blockwise attention, one key head at a time, for a CPU and a mask that hides little.

One head's scores stay in the cache even in a large tile, whose products use all the cores.
"""

import functools
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from kerasft.ops.attention.blockwise import Blockwise
from kerasft.ops.attention.kernel import Scoring


@dataclass(frozen=True)
class ByHead(Blockwise):
    takes_bias: ClassVar[bool] = False
    takes_dropout: ClassVar[bool] = False

    def forward(
        self, query: Array, key: Array, value: Array, scoring: Scoring
    ) -> tuple[Array, Array]:
        run = functools.partial(super().forward, scoring=scoring)
        output, log_total = lax.map(
            lambda own: run(*own), _apart((query, key, value), key.shape[2])
        )
        return _together(output), _together(log_total)

    def backward(
        self,
        qkv: tuple[Array, ...],
        scoring: Scoring,
        output: Array,
        log_total: Array,
        d_output: Array,
    ) -> tuple[Array, ...]:
        arrays = _apart((*qkv, output, log_total, d_output), qkv[1].shape[2])
        found = lax.map(lambda own: Blockwise.backward(self, own[:3], scoring, *own[3:]), arrays)
        return tuple(map(_together, found))


def _apart(arrays: tuple[Array, ...], kv_heads: int) -> tuple[Array, ...]:
    """Each with a new first axis, for the key heads."""
    split = (x.reshape(*x.shape[:2], kv_heads, -1, *x.shape[3:]) for x in arrays)
    return tuple(jnp.moveaxis(x, 2, 0) for x in split)


def _together(x: Array) -> Array:
    return jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], -1, *x.shape[4:])
