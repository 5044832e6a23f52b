"""Attention for a few new tokens in each row, while generating."""

import jax
import jax.numpy as jnp
from jax import Array

from kerasft.ops.attention.kernel import HIDDEN, dot
from kerasft.ops.capping import capped


def attend_to_cache(
    query: Array,
    keys: Array,
    values: Array,
    visible: Array,
    cap: float | None = None,
    bias: Array | None = None,
    sinks: Array | None = None,
) -> Array:
    """The query comes already scaled.

    Args:
        query: `[rows, tokens, heads, head_dim]`.
        keys: `[rows, kv_heads, head_dim, capacity]`, which a CPU multiplies without reordering.
        values: `[rows, kv_heads, capacity, head_dim]`.
        visible: `[rows, tokens, capacity]`.
        bias: `[rows, heads, tokens, capacity]`, to add to the scores.
        sinks: `[heads]`, the score of a key whose value is zero.
    """
    by_head = query.swapaxes(1, 2)
    grouped = by_head.reshape(*keys.shape[:2], -1, query.shape[-1])
    scores = capped(dot("rhqd,rhdk->rhqk", grouped, keys), cap)
    scores = scores.reshape(*by_head.shape[:3], -1)
    scores = jnp.where(visible[:, None], scores if bias is None else scores + bias, HIDDEN)
    weights = jax.nn.softmax(scores)
    if sinks is not None:
        log_total = jax.nn.logsumexp(scores, -1, keepdims=True)
        weights *= jax.nn.sigmoid(log_total - sinks[:, None, None])
    weights = weights.astype(values.dtype).reshape(*grouped.shape[:3], -1)
    mixed = dot("rhqk,rhkd->rhqd", weights, values).astype(query.dtype)
    return mixed.reshape(by_head.shape).swapaxes(1, 2)
