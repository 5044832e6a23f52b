"""What turns a backbone's final states into a task's outputs."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kerasft.data.batch import Batch
from kerasft.distribution.rules import Axes
from kerasft.modeling.embedding import Embedding
from kerasft.modeling.layer import Layer
from kerasft.modeling.paths import LayerPath
from kerasft.modeling.scope import Scope
from kerasft.ops.capping import capped
from kerasft.ops.cross_entropy import Chunking, cross_entropy, token_losses


class LossLayout(NamedTuple):
    """How the plan has a loss over the vocabulary computed."""

    # The tokens in a chunk.
    chunk: int
    # Whether the tokens go to the table's shards, or the table is gathered.
    spread: bool
    # The most targets in a row, on a device that must know before the step how many chunks it has.
    most_targets: int | None = None


class Head(Layer):
    """Subclass this for outputs other than logits, and give the class to `Task.from_preset`.

    It is made as `Head(path, width)`. Its weights start at random, in float32, and always train.

    Example:
        class Score(kerasft.layers.Head):
            def __init__(self, path, width):
                super().__init__(path, width)
                self.score = kerasft.layers.Projection(path / "score", ("embed", width), ("one", 1))

            def forward(self, hidden, scope, batch):
                return self.score.forward(hidden, scope)[..., 0]
    """

    def __init__(self, path: LayerPath, width: int) -> None:
        super().__init__(path)
        self.width = width

    def forward(self, hidden: Array, scope: Scope, batch: Batch) -> Array:
        """From states `[rows, length, width]` to an array whose first axis is the rows."""
        raise NotImplementedError

    def for_loss(self, hidden: Array, scope: Scope, batch: Batch, layout: LossLayout) -> Any:
        """What an objective is given."""
        return self.forward(hidden, scope, batch)


class LanguageModelHead(Head):
    """Logits over the vocabulary. Its table is the backbone's, since that may be the embedding."""

    def __init__(self, path: LayerPath, table: Embedding, logit_cap: float | None) -> None:
        super().__init__(path, table.table.shape[1])
        # Behind a function, so that Keras does not list and save it twice.
        self.table, self.logit_cap = lambda: table, logit_cap

    def forward(self, hidden: Array, scope: Scope, batch: Batch | None = None) -> Array:
        def against(table: Array, states: Array = hidden) -> Array:
            return jnp.einsum("...w,vw->...v", states, table, preferred_element_type=jnp.float32)

        layer = self.table()
        logits, rows = against(scope.read(layer.table)), layer.own_rows(scope)
        if rows is not None:
            logits = logits.at[..., jnp.array(layer.row_ids)].set(against(rows))
        if layer.lora_scale:
            logits += against(scope.read(layer.lora_a), layer.low_rank(hidden, scope))
        return capped(logits, self.logit_cap)

    def for_loss(self, hidden: Array, scope: Scope, batch: Batch, layout: LossLayout) -> "Logits":
        return Logits(self, hidden, scope, batch.target_ids, layout)


@dataclass(frozen=True)
class Logits:
    """A language model's outputs as an objective gets them: never more than a chunk at a time.

    Example:
        entropy = logits.map(lambda z: -(jax.nn.softmax(z) * jax.nn.log_softmax(z)).sum(-1))
    """

    head: LanguageModelHead
    hidden: Array
    scope: Scope
    targets: Array
    layout: LossLayout
    # For the two cross-entropies.
    temperature: float = 1.0

    def cross_entropy(self, weights: Array) -> tuple[Array, Array]:
        """The weighted sums of the targets' cross-entropy, and of those that had the top logit."""
        return cross_entropy(*self._inputs, weights)

    def token_losses(self, weights: Array) -> tuple[Array, Array]:
        """The terms of those two sums, each `[rows, length]`. Places of weight 0 take no work."""
        return token_losses(*self._inputs, weights)

    def map(
        self, function: Callable[..., Any], *others: "Logits | Array", where: Array | None = None
    ) -> Any:
        """Gives `function` each chunk `[rows, places, vocabulary]`, and joins what it gives.

        It also gets the same places of the `others`: more logits, or arrays `[rows, length]`.
        Given the batch's `target_weights` as `where`, it may skip other places, and give zeros.
        """
        (rows, length), (found, order) = (
            self.hidden.shape[:2],
            self._chunks(function, others, where),
        )

        def joined(x: Array) -> Array:
            x = x.swapaxes(0, 1).reshape(rows, -1, *x.shape[3:])[:, :length]
            if order is None:
                return x
            return _along_rows(_padded(x, length - x.shape[1]), jnp.argsort(order, axis=1))

        return jax.tree.map(joined, found)

    def total(
        self, function: Callable[..., Any], *others: "Logits | Array", where: Array | None = None
    ) -> Any:
        """As `map`, for a function that gives sums. They are added up, and pass no gradient."""
        values, hidden = jax.lax.stop_gradient((self.scope.values, self.hidden))
        fixed = replace(self, hidden=hidden, scope=replace(self.scope, values=values))
        return jax.tree.map(lambda x: x.sum(0), fixed._chunks(function, others, where)[0])

    def _chunks(
        self, function: Callable[..., Any], others: Sequence[Any], where: Array | None
    ) -> tuple[Any, Array | None]:
        """Its results, stacked; and the order of each row's places, if the targets came first."""
        given, (rows, length), most = (
            (self, *others),
            self.hidden.shape[:2],
            self.layout.most_targets,
        )
        size = max(self.layout.chunk * self.scope.distribution.shape.shards("rows") // rows, 1)
        is_sorted = where is not None and (most is None or most < length)
        order = jnp.argsort(jnp.asarray(where) == 0, axis=1, stable=True) if is_sorted else None

        def cut(x: Array) -> Array:
            x = x if order is None else _along_rows(x, order[:, :most])
            return (
                _padded(x, -x.shape[1] % size).reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1)
            )

        def of_chunk(parts: list[Array]) -> Any:
            pairs = zip(given, parts, strict=False)
            return function(
                *(g.head.forward(x, g.scope) if isinstance(g, Logits) else x for g, x in pairs)
            )

        def if_wanted(parts: list[Array]) -> Any:
            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_chunk, parts))
            return jax.lax.cond(parts[-1].any(), of_chunk, lambda _: zeros, parts)

        parts = [cut(g.hidden if isinstance(g, Logits) else g) for g in given]
        # An accelerator would wait at a branch.
        branches = where is not None and most is None
        work = jax.checkpoint(if_wanted if branches else of_chunk, prevent_cse=False)
        return jax.lax.map(work, [*parts, cut(jnp.asarray(where))] if branches else parts), order

    @functools.cached_property
    def _inputs(self) -> tuple[Chunking, Array, Array, Array | None, Array]:
        layer, scope, hidden, layout = self.head.table(), self.scope, self.hidden, self.layout
        # Dividing the states divides the logits, and any cap with them.
        cap = self.head.logit_cap and self.head.logit_cap / self.temperature
        hidden = hidden if self.temperature == 1 else hidden / self.temperature
        by_token: Axes
        if layout.spread:
            by_token, by_entry = ("pooled_rows", None), "spread_vocabulary"
            table = scope.values[layer.table.key].astype(scope.dtype)
        else:
            by_token, by_entry, table = ("rows", "length"), "vocabulary", scope.read(layer.table)
        if layer.lora_scale:  # The adapter's features join the states, and its factor the table.
            hidden = jnp.concatenate([hidden, layer.low_rank(hidden, scope)], -1)
            table = jnp.concatenate([table, scope.read(layer.lora_a)], -1)
        trains = layer.table.trainable or bool(layer.lora_scale and layer.lora_a.trainable)
        chunking = Chunking(
            scope.distribution.mesh,
            scope.distribution.spec(by_token, hidden.shape[:2]),
            scope.distribution.shape.mesh_axes(by_entry),
            layout.chunk,
            trains,
            layer.row_ids,
            cap,
            layout.most_targets,
        )
        return chunking, hidden, table, layer.own_rows(scope), self.targets


def _padded(x: Array, extra: int) -> Array:
    return jnp.pad(x, [(0, 0), (0, extra)] + [(0, 0)] * (x.ndim - 2))


def _along_rows(x: Array, places: Array) -> Array:
    return jax.vmap(lambda row, own: row[own])(x, places)
