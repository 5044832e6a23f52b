"""The programs that read prompts into a cache, and then choose one token after another.

A prompt has many tokens, so weights are gathered for it as in training. A step after that has one
token a row, so the weights stay where they rest and the tokens' states go to them.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from kerasft.backbones.backbone import Backbone
from kerasft.data.batch import Pictures
from kerasft.modeling.blocks import Caches
from kerasft.modeling.heads import LanguageModelHead
from kerasft.modeling.mixer import Context
from kerasft.modeling.scope import Scope
from kerasft.modeling.weights import Values
from kerasft.ops import compiling, sampling

# The most tokens of each reply that are chosen before the host looks at them.
MOST_STEPS = 32


class Rows(NamedTuple):
    """The replies that are under way. Each array has the rows first."""

    # The token that is read next, and its place in the cache.
    tokens: Any
    slots: Any
    # `[rows, width]`: true at the places of the prompt.
    prompts: Any
    # With a token's count, a reply's number decides what is drawn. So its row does not.
    numbers: Any
    counts: Any
    # A row is free once its count has reached this.
    limits: Any
    # `[rows, vocabulary]`: the tokens so far, if repeating one has a penalty.
    seen: Any = None
    # What a prompt's pictures add to later positions, if the model's have several axes.
    shifts: Any = None


class Draw(NamedTuple):
    """Settings are arrays, so that changing one compiles nothing. `None` leaves its work out."""

    seed: Any
    is_stop: Any  # [vocabulary]
    temperature: Any
    # top_k, top_p and min_p.
    filters: Any
    repetition_penalty: Any


class Chosen(NamedTuple):
    """Each is `[rows, steps]`."""

    tokens: Any
    # Of the distributions that they were drawn from, before any filter.
    entropies: Any


class Decoder:
    """Each method is one program. Those that take `caches` use them up."""

    def __init__(self, backbone: Backbone, head: LanguageModelHead) -> None:
        self.backbone, self._head = backbone, head
        options = compiling.options()
        self._gains = jax.jit(self._gains_of)
        self._read = jax.jit(self._read_prompts, compiler_options=options)
        self._empty = jax.jit(self._new_caches, static_argnames="capacity")
        self._place = jax.jit(_placed, donate_argnums=0)
        in_place: dict[str, Any] = {"static_argnames": "capacity", "donate_argnames": "caches"}
        self._extend = jax.jit(self._read_more, **in_place)
        self._advance = jax.jit(self._steps, **in_place)

    def weights(self) -> Any:
        """As the other methods take them. They are the model's own arrays, and not copies."""
        values = self.backbone.values()
        return values | self._gains(values)

    def read(
        self, weights: Any, ids: ArrayLike, mask: ArrayLike, pictures: Pictures | None = None
    ) -> Any:
        """The caches of prompts that are padded on the left, with no room to spare."""
        return self._read(weights, ids, mask, pictures)

    def empty(self, weights: Any, rows: Rows, capacity: int) -> Any:
        return self._empty(weights, rows, capacity)

    def place(self, caches: Any, source: Any, origins: ArrayLike) -> Any:
        """Gives each row that row of the `source`, unless its origin is -1."""
        return self._place(caches, source, origins)

    def extend(self, weights: Any, caches: Any, rows: Rows, ids: ArrayLike, capacity: int) -> Any:
        """Reads more of the prompts, from the rows' slots on."""
        return self._extend(weights, caches, rows, ids, capacity)

    def advance(
        self,
        weights: Any,
        caches: Any,
        rows: Rows,
        draw: Draw,
        until: tuple[int, int],
        capacity: int,
    ) -> tuple[Any, Rows, Chosen]:
        """Takes up to `until[0]` steps, while more than `until[1]` rows are busy."""
        found: tuple[Any, Rows, Chosen] = self._advance(
            weights, caches, rows, draw, until, capacity
        )
        return found

    def trace(self, rows: int, length: int, room: int) -> jax.stages.Traced:
        """`advance` after prompts of that length, from shapes alone. Weights need no values."""
        replicated = self.backbone.distribution.replicated().backend_layout
        shaped: Any = functools.partial(jax.ShapeDtypeStruct, sharding=replicated)
        whole, setting, each = shaped((), jnp.int32), shaped((), float), shaped((rows,), jnp.int32)
        vocabulary = self.backbone.spec.vocabulary_size
        masks = shaped((rows, length), bool), shaped((rows, vocabulary), bool)
        state = Rows(each, each, masks[0], each, each, each, masks[1])
        draw = Draw(whole, shaped((vocabulary,), bool), setting, (setting,) * 3, setting)
        values = {
            w.key: shaped(w.shape, w.dtype, sharding=w.sharding) for w in self.backbone.weights
        }

        def run(values: Values, rows: Rows, draw: Draw, until: Any) -> Any:
            caches = self._new_caches(values, rows, length + room)
            return self._steps(values, caches, rows, draw, until, length + room)[1:]

        return jax.jit(run).trace(values, state, draw, (whole, whole))

    def _gains_of(self, values: Values) -> Values:
        """What stands in for some weights. DoRA's take a pass over the whole model."""
        given = self.backbone.scope(values).values
        return {key: value for key, value in given.items() if value is not values[key]}

    def scope(self, values: Values, stationary: bool = True) -> Scope:
        mesh = self.backbone.distribution
        return Scope(values, self.backbone.compute_dtype, mesh.stationary() if stationary else mesh)

    def context(self, scope: Scope, rows: Rows, tokens: int, capacity: int) -> Context:
        slots = rows.slots[:, None] + jnp.arange(tokens)
        is_busy = rows.counts < rows.limits
        context = self.backbone.token_context(scope, rows.prompts, slots, capacity, is_busy)
        if rows.shifts is None:
            return context
        return replace(context, rotary_positions=context.positions + rows.shifts[:, None])

    def _read_prompts(
        self, values: Values, ids: Array, mask: Array, pictures: Pictures | None = None
    ) -> Caches:
        backbone, scope = self.backbone, self.scope(values, stationary=False)
        with backbone.precision():
            ids, context = backbone.prompt_context(scope, ids, mask, pictures)
            caches = backbone.new_caches(scope, context, ids.shape[1])
            return backbone.decode(scope, ids, context, caches)[1]

    def _new_caches(self, values: Values, rows: Rows, capacity: int) -> Caches:
        scope = self.scope(values, stationary=False)
        return self.backbone.new_caches(scope, self.context(scope, rows, 1, capacity), capacity)

    def _read_more(
        self, values: Values, caches: Caches, rows: Rows, ids: Array, capacity: int
    ) -> Caches:
        return self._through(values, caches, rows, ids, capacity)[1]

    def _through(
        self, values: Values, caches: Caches, rows: Rows, ids: Array, capacity: int
    ) -> tuple[Array, Caches]:
        scope = self.scope(values)
        with self.backbone.precision():
            context = self.context(scope, rows, ids.shape[1], capacity)
            return self.backbone.decode(scope, ids, context, caches)

    def _steps(
        self, values: Values, caches: Caches, rows: Rows, draw: Draw, until: Any, capacity: int
    ) -> tuple[Caches, Rows, Chosen]:
        def goes_on(state: Any) -> Array:
            step, _, rows, _ = state
            return jnp.asarray((step < until[0]) & ((rows.counts < rows.limits).sum() > until[1]))

        @jax.named_scope("next_token")
        def advance(state: Any) -> Any:
            step, caches, rows, chosen = state
            hidden, caches = self._through(values, caches, rows, rows.tokens[:, None], capacity)
            rows, new = self.choose(values, hidden, rows, draw)
            chosen = jax.tree.map(lambda x, y: x.at[:, step].set(y[:, 0]), chosen, new)
            return step + 1, caches, rows, chosen

        shape = len(rows.tokens), MOST_STEPS
        start = 0, caches, rows, Chosen(jnp.zeros(shape, jnp.int32), jnp.zeros(shape))
        _, caches, *found = lax.while_loop(goes_on, advance, start)
        everywhere = self.backbone.distribution.replicated().backend_layout
        rows, chosen = lax.with_sharding_constraint(found, everywhere)
        return caches, rows, chosen

    def choose(self, values: Values, hidden: Array, rows: Rows, draw: Draw) -> tuple[Rows, Chosen]:
        """From the final states, `[rows, 1, width]`."""
        scope, table = self.scope(values), self._head.table().table
        with self.backbone.precision():
            logits = self._head.forward(scope.beside(hidden[:, 0], table, -1), scope)
        logits = scope.beside(logits, table, -2)
        if rows.seen is not None:
            logits = sampling.penalised(logits, rows.seen, draw.repetition_penalty)
        if draw.temperature is None:
            tokens, entropies = logits.argmax(-1), jnp.zeros(len(logits))
        else:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(draw.seed), rows.numbers)
            keys, logits = (
                jax.vmap(jax.random.fold_in)(keys, rows.counts),
                logits / draw.temperature,
            )
            tokens, entropies = (
                sampling.sample(keys, logits, draw.filters),
                sampling.entropy(logits),
            )
        is_busy = rows.counts < rows.limits
        counts = rows.counts + is_busy
        rows = rows._replace(
            tokens=tokens,
            slots=rows.slots + is_busy,
            counts=counts,
            limits=jnp.where(draw.is_stop[tokens], counts, rows.limits),
        )
        if rows.seen is not None:
            is_new = jnp.arange(logits.shape[1]) == tokens[:, None]
            rows = rows._replace(seen=rows.seen | is_new)
        return rows, Chosen(tokens[:, None], entropies[:, None])


def _placed(caches: Caches, source: Caches, origins: Array) -> Caches:
    def place(old: Array, new: Array) -> Array:
        sizes = zip(old.shape[2:], new.shape[2:], strict=True)
        new = jnp.pad(new[:, origins], [(0, 0), (0, 0), *((0, a - b) for a, b in sizes)])
        return jnp.where((origins >= 0).reshape(-1, *[1] * (old.ndim - 2)), new, old)

    placed: Caches = jax.tree.map(place, caches, source)
    return placed
