"""Batched decoding with a key and value cache, from token ids to token ids."""

import functools
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kerasft.distribution import hosts
from kerasft.distribution.weights import Values
from kerasft.errors import InputError, require_at_least
from kerasft.layers.part import Scope
from kerasft.models import inputs
from kerasft.models.backbone import Backbone
from kerasft.ops.attention.cached import attend_to_cache
from kerasft.ops.sampling import sample

# The keys and the values, each `[depth, rows, kv_heads, capacity, head_dim]`.
Cache = tuple[Array, Array]
_CACHE_AXES = ("layers", "rows", "heads", "length", None)
_SHORTEST_BUCKET = 64


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        require_at_least("temperature", self.temperature, 0)
        require_at_least("top_k", self.top_k, 1)
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1. Received: {self.top_p}.")
        if not self.temperature and (self.top_k or self.top_p < 1):
            raise InputError("top_k and top_p apply to sampling. Give a temperature above 0 too.")


class _Request(NamedTuple):
    token_ids: Array  # [rows, length], padded on the left
    padding_mask: Array
    limits: Array  # [rows]: the most new tokens
    keys: Array  # [rows]
    is_stop: Array  # [vocabulary]
    settings: tuple[Array, Array, Array] | None  # temperature, top_k and top_p, unless greedy


class Generator:
    """Sizes are rounded up to powers of two, so that few shapes are ever compiled."""

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        self._run = jax.jit(functools.partial(_generate, backbone), static_argnames="room")

    def __call__(
        self,
        prompts: Sequence[Sequence[int]],
        limits: Sequence[int],
        stop_ids: Sequence[int],
        sampling: Sampling,
        batch_size: int,
    ) -> list[list[int]]:
        """The new tokens for each prompt, with the stop token if one was reached."""
        seed = hosts.gather(secrets.randbits(31) if sampling.seed is None else sampling.seed)[0]
        decode = functools.partial(self._decode, stop_ids, sampling, batch_size)
        # Past this length every position is encoded anew, so the cache must be filled again.
        edge = self._backbone.spec.long_after
        first = [
            min(limit, edge + 1 - len(prompt)) if len(prompt) <= edge else limit
            for prompt, limit in zip(prompts, limits, strict=True)
        ]
        replies = decode(prompts, first, seed)
        if cut := [
            i for i, n in enumerate(first) if n < limits[i] and replies[i][-1] not in stop_ids
        ]:
            longer = [[*prompts[i], *replies[i]] for i in cut]
            rests = decode(longer, [limits[i] - first[i] for i in cut], seed + 1)
            for index, rest in zip(cut, rests, strict=True):
                replies[index] += rest
        return replies

    def _decode(
        self,
        stop_ids: Sequence[int],
        sampling: Sampling,
        batch_size: int,
        prompts: Sequence[Sequence[int]],
        limits: Sequence[int],
        seed: int,
    ) -> list[list[int]]:
        vocabulary = self._backbone.spec.vocabulary_size
        settings = sampling.temperature, sampling.top_k or vocabulary, sampling.top_p
        hosts.require_same({"the prompts' checksum": hash(tuple(map(tuple, prompts)))})
        rows = min(batch_size, _bucket(len(prompts), 1))
        by_length = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        replies: list[list[int]] = [[] for _ in prompts]
        for start in range(0, len(prompts), rows):
            chosen = by_length[start : start + rows]
            length = _bucket(len(prompts[chosen[0]]), _SHORTEST_BUCKET)
            token_ids, mask = np.zeros((rows, length), np.int32), np.zeros((rows, length), bool)
            for row, index in enumerate(chosen):
                token_ids[row, -len(prompts[index]) :] = prompts[index]
                mask[row, -len(prompts[index]) :] = True
            spare = [0] * (rows - len(chosen))
            request = _Request(
                jnp.asarray(token_ids),
                jnp.asarray(mask),
                jnp.array([limits[index] for index in chosen] + spare),
                _keys(seed, jnp.array(chosen + spare)),
                jnp.asarray(np.isin(np.arange(vocabulary), stop_ids)),
                jax.tree.map(np.float32, settings) if sampling.temperature else None,
            )
            room = _bucket(max(limits), _SHORTEST_BUCKET)
            new, counts = map(hosts.fetch, self._run(self._backbone.values(), request, room=room))
            for row, index in enumerate(chosen):
                replies[index] = new[row, : counts[row]].tolist()
        return replies


def _bucket(size: int, smallest: int) -> int:
    return max(smallest, 1 << (size - 1).bit_length())


def _keys(seed: int, indices: Array) -> Array:
    """A key per prompt, so that the batch size does not change what is drawn."""
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), indices)


class _State(NamedTuple):
    step: Array
    hidden: Array  # [rows, width], of the latest token
    cache: Cache
    new: Array  # [rows, room]
    counts: Array
    live: Array


def _generate(
    backbone: Backbone, values: Values, request: _Request, room: int
) -> tuple[Array, Array]:
    scope, (rows, length) = backbone.scope(values), request.token_ids.shape
    lengths, spec = request.padding_mask.sum(1), backbone.spec
    windows = jnp.array([window or length + room for window in spec.windows])

    def choose(state: _State) -> _State:
        logits = backbone.logits(scope, state.hidden)
        if request.settings is None:
            token = logits.argmax(-1)
        else:
            keys = jax.vmap(jax.random.fold_in, (0, None))(request.keys, state.step)
            token = sample(keys, logits, *request.settings)
        counts = state.counts + state.live
        live = state.live & ~request.is_stop[token] & (counts < request.limits)
        return state._replace(new=state.new.at[:, state.step].set(token), counts=counts, live=live)

    def advance(state: _State) -> _State:
        slot, slots = length + state.step, jnp.arange(length + room)
        visible = (slots >= length - lengths[:, None]) & (slots <= slot)

        def attend(cache: Cache, index: Array, q: Array, k: Array, v: Array) -> tuple[Cache, Array]:
            cache = _write(cache, index, slot, k, v)
            seen = visible & (slots > slot - windows[index]) if any(spec.windows) else visible
            return cache, attend_to_cache(q, cache[0][index], cache[1][index], seen, spec.score_cap)

        # A finished row idles at position 0, which every model has.
        positions = jnp.where(state.live, lengths + state.step, 0)[:, None]
        token = state.new[:, state.step, None]
        hidden, cache = backbone.decode(
            scope, token, positions, lengths[:, None], attend, state.cache
        )
        return choose(state._replace(step=state.step + 1, hidden=hidden[:, 0], cache=cache))

    with backbone.precision():
        hidden, cache = _prefill(backbone, scope, request, length + room)
        new, counts = jnp.zeros((rows, room), jnp.int32), jnp.zeros(rows, jnp.int32)
        first = choose(_State(jnp.array(0), hidden, cache, new, counts, request.limits > 0))
        last = lax.while_loop(lambda state: state.live.any(), advance, first)
    return last.new, last.counts


def _prefill(
    backbone: Backbone, scope: Scope, request: _Request, capacity: int
) -> tuple[Array, Cache]:
    spec, distribution = backbone.spec, backbone.distribution
    rows = inputs.padded_rows(request.token_ids, request.padding_mask)
    shape = (spec.depth, len(request.token_ids), spec.kv_heads, capacity, spec.head_dim)
    empty = distribution.constrain(jnp.zeros(shape, scope.dtype), _CACHE_AXES)

    def attend(cache: Cache, index: Array, q: Array, k: Array, v: Array) -> tuple[Cache, Array]:
        output = backbone.attend((q, k, v), rows["last_query"], index)
        return _write(cache, index, 0, k, v), output

    ids, positions = rows["token_ids"], rows["positions"]
    lengths = request.padding_mask.sum(1, keepdims=True)
    hidden, cache = backbone.decode(scope, ids, positions, lengths, attend, (empty, empty))
    return hidden[:, -1], cache


def _write(cache: Cache, index: Array, slot: Array | int, key: Array, value: Array) -> Cache:
    keys, values = (
        lax.dynamic_update_slice(stored, new.swapaxes(1, 2)[None], (index, 0, 0, slot, 0))
        for stored, new in zip(cache, (key, value), strict=True)
    )
    return keys, values
