"""Unified-IO 2's attention, in which a token has a place in a text or else one on a grid."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from kerasft.distribution.rules import MeshShape
from kerasft.modeling.attention import Attention, CrossAttention, Heads
from kerasft.modeling.mixer import Context
from kerasft.modeling.rotation import Rotation, rotate
from kerasft.modeling.scope import Scope

_BASE = 10_000.0


def in_text(positions: Array) -> Array:
    """Coordinates `[..., 3]`: the place in a text, and the row and the column on a grid."""
    return jnp.stack([positions, 0 * positions, 0 * positions], -1).astype(jnp.float32)


def on_grid(rows: Array, columns: Array) -> Array:
    return jnp.stack([0 * rows, rows, columns], -1).astype(jnp.float32)


def rotation_at(positions: Array, head_dim: int) -> Rotation:
    """A text turns all of a head's pairs. A row turns the first half, and a column the rest."""
    coordinates = positions if positions.ndim == 3 else in_text(positions)
    whole, half = (_BASE ** -(np.arange(0, n, 2) / n) for n in (head_dim, head_dim // 2))
    frequencies = np.array([whole, [*half, *0 * half], [*0 * half, *half]], np.float32)
    angles = (coordinates[..., None] * frequencies).sum(-2, keepdims=True)
    return jnp.cos(angles), jnp.sin(angles)


class DecoderAttention(Attention):
    """The context's positions are places in a text, or else coordinates."""

    def prepare(self, context: Context) -> Callable[[Array], Rotation]:
        rotation = rotation_at(context.positions, self.settings.head_dim)
        return lambda block: rotation

    def _project(self, x: Array, seen: Array, scope: Scope) -> Heads:
        """Neighbouring features turn together. Reordering both sides alike changes no score."""
        heads = super()._project(x, seen, scope)
        return heads._replace(query=_in_halves(heads.query), key=_in_halves(heads.key))


class EncoderAttention(DecoderAttention):
    def _ring(self, mesh: MeshShape) -> tuple[str, ...]:
        """A ring is causal, so each device along the sequence axis attends over whole rows."""
        return ()


class AttentionToEncoder(DecoderAttention, CrossAttention):
    def _placed(self, key: Array, context: Context) -> Array:
        assert context.encoder
        if (positions := context.encoder.positions) is None:
            return key
        return rotate(key, rotation_at(positions, self.settings.head_dim)).astype(key.dtype)


def _in_halves(x: Array) -> Array:
    return x.reshape(*x.shape[:-1], -1, 2).swapaxes(-1, -2).reshape(x.shape)
