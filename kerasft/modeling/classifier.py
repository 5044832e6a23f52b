"""The head of a `TextClassifier`."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from kerasft.data.batch import Batch
from kerasft.modeling.heads import Head, LossLayout
from kerasft.modeling.paths import LayerPath
from kerasft.modeling.projection import Projection
from kerasft.modeling.scope import Scope


class ClassifierHead(Head):
    """As in transformers, it scores an example's last token that is not the padding token."""

    def __init__(self, path: LayerPath, width: int, outputs: int, padding_id: int | None) -> None:
        super().__init__(path, width)
        self.outputs, self._padding_id = outputs, padding_id
        self.score = Projection(path / "score", ("embed", width), ("classes", outputs))

    def forward(self, hidden: Array, scope: Scope, batch: Batch) -> Array:
        """`[rows, outputs]`, for one example a row."""
        ends = batch.mask.last_query.max(1)[:, None, None]
        return jnp.take_along_axis(self.at_ends(hidden, scope, batch), ends, axis=1)[:, 0]

    def for_loss(self, hidden: Array, scope: Scope, batch: Batch, layout: LossLayout) -> Array:
        return self.at_ends(hidden, scope, batch)

    def at_ends(self, hidden: Array, scope: Scope, batch: Batch) -> Array:
        """`[rows, length, outputs]` in float32, with each example's logits where it ends."""
        logits = hidden.astype(jnp.float32) @ scope.read(self.score.kernel, "float32")
        length, padding = hidden.shape[1], -1 if self._padding_id is None else self._padding_id
        is_read = batch.padding_mask & ((batch.token_ids != padding) | (batch.positions == 0))
        latest = functools.partial(jax.ops.segment_max, num_segments=length)
        read = jax.vmap(latest)(is_read * jnp.arange(length), batch.mask.last_query).clip(0)
        return jnp.take_along_axis(logits, read[..., None], axis=1)
