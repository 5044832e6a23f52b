"""Draws the next token. Every setting is an array, so that changing one compiles nothing.

The cutoffs are found by bisection. It needs only sums over the vocabulary, which may stay split
between devices, and not a sort.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

_BLOCK = 128


def sample(keys: Array, logits: Array, filters: tuple[Array, ...] | None = None) -> Array:
    """Draws a block of the vocabulary, and then a token in it, which takes few random numbers.

    Args:
        keys: `[rows]`.
        logits: `[rows, vocabulary]`.
        filters: As `kept` takes them.
    """
    if filters:
        logits = jnp.where(kept(logits, *filters), logits, -jnp.inf)
    blocks = jnp.pad(logits, [(0, 0), (0, -logits.shape[1] % _BLOCK)], constant_values=-jnp.inf)
    blocks, keys = blocks.reshape(len(logits), -1, _BLOCK), jax.vmap(jax.random.split)(keys)
    block = jax.vmap(jax.random.categorical)(keys[:, 0], jax.nn.logsumexp(blocks, -1))
    is_drawn = jnp.arange(blocks.shape[1])[:, None] == block[:, None, None]
    own = jnp.where(is_drawn, blocks, -jnp.inf).max(1)
    return block * _BLOCK + jax.vmap(jax.random.categorical)(keys[:, 1], own)


def entropy(logits: Array) -> Array:
    logits = logits - logits.max(-1, keepdims=True)
    odds = jnp.exp(logits)
    return jnp.log(odds.sum(-1)) - (odds * logits).sum(-1) / odds.sum(-1)


def penalised(logits: Array, seen: Array, penalty: Array) -> Array:
    """As in CTRL (Keskar et al., 2019) and transformers: a token that was seen is less likely."""
    return jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)


def kept(logits: Array, top_k: Array, top_p: Array, min_p: Array | float = 0) -> Array:
    """The `top_k` likeliest, then the fewest of those that reach `top_p`, and any that tie.

    Of those, it keeps the ones that are at least `min_p` times as likely as the likeliest.
    """
    order, odds = _ordered(logits), jnp.exp(logits - logits.max(-1, keepdims=True))
    top_k = jnp.minimum(top_k, logits.shape[-1])
    kth = _cutoff(order, 1.0, top_k)
    # Of the tokens that tie for place k, the total counts only as many as there are places left.
    places_left = top_k - _total(order > kth, 1.0)
    tied_odds = jnp.where(order == kth, odds, 0).max(-1, keepdims=True)
    total = _total(order > kth, odds) + places_left * tied_odds
    nucleus = jnp.where(top_p < 1, _cutoff(order, odds, top_p * total), 0)
    return (order >= jnp.maximum(kth, nucleus)) & (odds >= min_p)


def _ordered(x: Array) -> Array:
    """Unsigned integers that compare as the floats do."""
    magnitude = lax.bitcast_convert_type(jnp.abs(x).astype(jnp.float32), jnp.uint32)
    zero = jnp.uint32(1 << 31)
    return jnp.where(x < 0, zero - magnitude, zero + magnitude)


def _total(chosen: Array, weights: Array | float) -> Array:
    return jnp.where(chosen, weights, 0).sum(-1, keepdims=True, dtype=jnp.float32)


def _cutoff(order: Array, weights: Array | float, goal: Array) -> Array:
    """For each row, the highest `order` from which up the `weights` reach the `goal`, or zero."""

    def try_bit(cutoff: Array, bit: Array) -> tuple[Array, None]:
        total = _total(order >= cutoff | bit, weights)
        return jnp.where((total >= goal) & (total > 0), cutoff | bit, cutoff), None

    bits = 1 << jnp.arange(32, dtype=jnp.uint32)
    return lax.scan(try_bit, jnp.zeros_like(order[..., :1]), bits, reverse=True)[0]
