"""Decoding on one CPU, where the host runs the blocks one after another.

In a scan, XLA's CPU runtime copies each block's weights and cache out of their stacks before it
multiplies by them, which takes longer than the products do. Here a block gets a view of its weights
and a cache of its own. One small program serves a whole stack, so a new shape is quick to compile.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from kerasft.backbones.backbone import Backbone
from kerasft.data.batch import Pictures
from kerasft.generation.decoding import Chosen, Decoder, Draw, Rows
from kerasft.modeling.blocks import Block, Caches, Carry
from kerasft.modeling.heads import LanguageModelHead
from kerasft.modeling.mixer import Cache, Context
from kerasft.modeling.weights import Values
from kerasft.ops import compiling

# A block's part of a weight that has fewer bytes is copied sooner than a view of it is made.
SMALLEST_VIEW = 2**17


class _Turn(NamedTuple):
    """One block of a stack."""

    stack: Block
    turn: Array
    is_last: bool
    # Its own parts of the large weights, and the whole stacks of the others.
    views: Values
    stacked: Values


class _Weights(NamedTuple):
    values: Values
    turns: list[_Turn]


class BlockByBlock(Decoder):
    """Its caches are a list, with a stack of one for each block."""

    def __init__(self, backbone: Backbone, head: LanguageModelHead) -> None:
        super().__init__(backbone, head)
        options = compiling.options()
        self._begin_prompts = jax.jit(self._prompts_entered, compiler_options=options)
        self._begin_tokens = jax.jit(self._tokens_entered, static_argnames="capacity")
        self._new = jax.jit(self._own_caches, static_argnums=(0, 3))
        self._block = jax.jit(
            self._one_block, static_argnums=0, donate_argnums=1, compiler_options=options
        )
        self._end = jax.jit(self._finished, compiler_options=options)

    def weights(self) -> _Weights:
        values = super().weights()
        return _Weights(values, list(self._turns(values)))

    def _turns(self, values: Values) -> Iterator[_Turn]:
        sharding = self.backbone.distribution.replicated().backend_layout
        for period in self.backbone.periods():
            owned = [{weight.key: values[weight.key] for weight in s.weights} for s in period]
            for turn in range(depth := period[0].depth):
                for stack, own in zip(period, owned, strict=True):
                    large = (key for key, x in own.items() if x.nbytes >= depth * SMALLEST_VIEW)
                    parts = {key: np.asarray(own[key])[turn] for key in large}
                    views, number = jax.device_put(
                        (parts, np.int32(turn)), sharding, may_alias=True
                    )
                    small = {key: x for key, x in own.items() if key not in views}
                    yield _Turn(stack, number, turn == depth - 1, views, small)

    def read(
        self, weights: _Weights, ids: ArrayLike, mask: ArrayLike, pictures: Pictures | None = None
    ) -> list[Caches]:
        x, inputs, context = self._begin_prompts(weights.values, ids, mask, pictures)
        caches = self._caches_for(weights, context, x.shape[1])
        return self._blocks(weights, caches, x, inputs, context)[1]

    def empty(self, weights: _Weights, rows: Rows, capacity: int) -> list[Caches]:
        context = self._begin_tokens(weights.values, rows, rows.tokens[:, None], capacity)[2]
        return self._caches_for(weights, context, capacity)

    def place(self, caches: Any, source: Any, origins: ArrayLike) -> list[Caches]:
        return [_copy_rows(*pair, origins) for pair in zip(caches, source, strict=True)]

    def extend(self, weights: Any, caches: Any, rows: Rows, ids: ArrayLike, capacity: int) -> Any:
        entered = self._begin_tokens(weights.values, rows, ids, capacity)
        return self._blocks(weights, caches, *entered)[1]

    def advance(
        self,
        weights: Any,
        caches: Any,
        rows: Rows,
        draw: Draw,
        until: tuple[int, int],
        capacity: int,
    ) -> tuple[Any, Rows, Chosen]:
        """One step only, since the host is the device."""
        entered = self._begin_tokens(weights.values, rows, rows.tokens[:, None], capacity)
        x, caches = self._blocks(weights, caches, *entered)
        return caches, *self._end(weights.values, x, rows, draw)

    def _caches_for(self, weights: _Weights, context: Context, capacity: int) -> list[Caches]:
        return [self._new(each.stack, weights.values, context, capacity) for each in weights.turns]

    def _blocks(
        self, weights: _Weights, caches: list[Caches], x: Array, inputs: Values, context: Context
    ) -> tuple[Array, list[Caches]]:
        written = []
        for (stack, turn, is_last, views, stacked), own in zip(weights.turns, caches, strict=True):
            given = {k: v for k, v in inputs.items() if k.startswith(f"{stack.name}/")}
            x, own = self._block(stack, own, x, turn, views, {**stacked, **given}, context)
            written.append(own)
            for mixer in stack.mixers() if is_last else ():
                if mixer.lends_cache:
                    lent = {
                        stack.numbers[-1]: Cache(own[mixer.layer_path.key], weights.turns[0].turn)
                    }
                    context = replace(context, lent={**context.lent, **lent})
        return x, written

    def _prompts_entered(
        self, values: Values, ids: Array, mask: Array, pictures: Pictures | None
    ) -> Any:
        scope = self.scope(values, stationary=False)
        with self.backbone.precision():
            ids, context = self.backbone.prompt_context(scope, ids, mask, pictures)
            return self.backbone.enter(scope, ids, context)

    def _tokens_entered(self, values: Values, rows: Rows, ids: Array, capacity: int) -> Any:
        scope = self.scope(values)
        return self.backbone.enter(scope, ids, self.context(scope, rows, ids.shape[1], capacity))

    def _own_caches(self, stack: Block, values: Values, context: Context, capacity: int) -> Any:
        caches = stack.init_caches(self.scope(values), context, capacity)
        return jax.tree.map(lambda x: x[:1], caches)

    def _one_block(
        self,
        stack: Block,
        caches: Caches,
        x: Array,
        turn: Array,
        views: Values,
        stacked: Values,
        context: Context,
    ) -> tuple[Array, Caches]:
        values = {key: value[turn] for key, value in stacked.items()} | dict(views)
        scope = replace(self.scope(values), block=stack.number_at(turn), is_host_driven=True)
        with self.backbone.precision():
            contexts = stack.contexts(context)
            x, written, _ = stack.forward(Carry(x, caches), scope, contexts, jnp.array(0), False)
        return x, written or {}

    def _finished(self, values: Values, x: Array, rows: Rows, draw: Draw) -> tuple[Rows, Chosen]:
        return self.choose(values, self.backbone.finish(x, self.scope(values)), rows, draw)


def _copied_rows(caches: Caches, source: Caches, origins: Array) -> Caches:
    """It touches only the rows that change."""
    targets = jnp.argsort(origins < 0, stable=True)

    def copy(index: Array, caches: Caches) -> Any:
        def into(old: Array, new: Array) -> Array:
            row = lax.dynamic_slice_in_dim(new, origins[targets[index]], 1, axis=1)
            return lax.dynamic_update_slice_in_dim(old, row, targets[index], axis=1)

        return jax.tree.map(into, caches, source)

    copied: Caches = lax.fori_loop(0, (origins >= 0).sum(), copy, caches)
    return copied


_copy_rows = jax.jit(_copied_rows, donate_argnums=0)
