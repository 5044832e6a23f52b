"""A table of vectors: the tokens, the learned positions, or an untied head."""

import jax.numpy as jnp
from jax import Array

from kerasft.distribution.weights import Weight
from kerasft.layers.part import HIDDEN, Part, Place, Scope


class Embedding(Part):
    def __init__(self, place: Place, entries: tuple[str, int], width: int) -> None:
        super().__init__(place)
        self.table = self.new_weight("table", dict([entries]) | {"embed": width})
        self.row_ids: tuple[int, ...] = ()

    def train_rows(self, ids: tuple[int, ...]) -> None:
        """Gives more tokens float32 rows of their own, which stand in for the frozen table's."""
        rows = self.table.value[jnp.array(ids)].astype(jnp.float32)
        if self.row_ids:
            rows = jnp.concatenate([self.lora_rows.value, rows])
        else:
            shape = {"tokens": len(ids), "embed": self.table.shape[1]}
            self.lora_rows: Weight = self.new_weight("lora_rows", shape, "float32")
        self.lora_rows.become(rows)
        self.row_ids += ids

    def own_rows(self, scope: Scope) -> Array | None:
        return scope.read(self.lora_rows) if self.row_ids else None

    def forward(self, ids: Array, scope: Scope) -> Array:
        """The table is never gathered: each device looks up its own columns for all the ids."""
        constrain = scope.distribution.constrain
        table = constrain(scope.values[self.table.key], (self.table.axes[0], "stored_embed"))
        # An id outside the table gives NaN, not a neighbour's vector.
        vectors = jnp.take(table, constrain(ids, ("pooled_rows", None)), axis=0, mode="fill")
        vectors = constrain(vectors.astype(scope.dtype), ("pooled_rows", None, "stored_embed"))
        # One mesh axis moves at a time, or the compiler gathers everything to move them.
        vectors = constrain(vectors, ("pooled_rows", "length", "half_gathered_embed"))
        if (rows := self.own_rows(scope)) is not None:
            is_row = ids[..., None] == jnp.array(self.row_ids)
            own, vectors = is_row.astype(scope.dtype) @ rows, constrain(vectors, HIDDEN)
            vectors = jnp.where(is_row.any(-1, keepdims=True), own, vectors)
        return constrain(vectors, HIDDEN)
