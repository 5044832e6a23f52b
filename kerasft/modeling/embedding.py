"""A table of vectors: the tokens, the learned positions, or an untied head."""

import math
import zlib

import jax.numpy as jnp
import numpy as np
from jax import Array

from kerasft.modeling.layer import HIDDEN, Layer
from kerasft.modeling.lora import Lora
from kerasft.modeling.paths import LayerPath, Role
from kerasft.modeling.scope import Scope
from kerasft.modeling.weights import Quantization, Weight


class Embedding(Layer):
    def __init__(self, path: LayerPath, entries: tuple[str, int], width: int) -> None:
        super().__init__(path)
        scheme = path.scheme if path.scheme and path.scheme.trains else None
        shape = dict([entries]) | {"embed": width}
        self.table = self.new_weight("table", shape, Role.TABLE, scheme.dtype if scheme else None)
        if scheme:
            shape[entries[0]] = scheme.rows(entries[1])[1]
            self.scales = self.new_weight("scales", shape, Role.SCALES, scheme.scales_dtype)
            self.table.hold_quantized(Quantization(scheme, self.scales, entries[1]))
        self.row_ids: tuple[int, ...] = ()
        # Zero without LoRA.
        self.lora_scale, self._lora_dropout = 0.0, 0.0

    def add_lora(self, lora: Lora, module: str, seed: int) -> None:
        """The table changes by `lora_a @ lora_b`. They start as PEFT's do, the first at zero."""
        (entries, width), rank = self.table.shape, lora.size_of(module)[0]
        self.lora_scale, self._lora_dropout = lora.scale_of(module), lora.dropout
        self.lora_a = self.new_weight("lora_a", {"vocabulary": entries, "rank": rank}, Role.ADAPTER)
        self.lora_b = self.new_weight("lora_b", {"rank": rank, "embed": width}, Role.ADAPTER)
        random = np.random.default_rng([seed, zlib.crc32(self.layer_path.key.encode())])
        bound, shape = 1 / math.sqrt(width), (rank, width)
        is_head = self.layer_path.key == "head"
        start = random.uniform(-bound, bound, shape) if is_head else random.normal(size=shape)
        self.lora_b.fill(start.astype(np.float32).__getitem__)

    def low_rank(self, hidden: Array, scope: Scope) -> Array:
        """As a head with LoRA: the features to which `lora_a` is a second head."""
        dropped = scope.dropout(hidden, self._lora_dropout, "head")
        return dropped @ scope.read(self.lora_b).T * self.lora_scale

    def train_rows(self, ids: tuple[int, ...]) -> None:
        """Gives more tokens float32 rows of their own, which stand in for the frozen table's."""
        rows = self.table.value[jnp.array(ids)].astype(jnp.float32)
        if self.row_ids:
            rows = jnp.concatenate([self.lora_rows.value, rows])
        else:
            shape = {"tokens": len(ids), "embed": self.table.shape[1]}
            self.lora_rows: Weight = self.new_weight("lora_rows", shape, Role.ADAPTER)
        self.lora_rows.become(rows)
        self.row_ids += ids

    def own_rows(self, scope: Scope) -> Array | None:
        return scope.read(self.lora_rows) if self.row_ids else None

    def forward(self, ids: Array, scope: Scope) -> Array:
        """The table is never gathered: each device looks up its own columns for all the ids."""
        constrain = scope.distribution.constrain
        table = scope.gathered(scope.values[self.table.key], (self.table.axes[0], "stored_embed"))
        # An id outside the table gives NaN, not a neighbour's vector.
        vectors = jnp.take(table, constrain(ids, ("pooled_rows", None)), axis=0, mode="fill")
        vectors = constrain(vectors.astype(scope.dtype), ("pooled_rows", None, "stored_embed"))
        # One mesh axis moves at a time, or the compiler gathers everything to move them.
        vectors = constrain(vectors, ("pooled_rows", "length", "half_gathered_embed"))
        if (rows := self.own_rows(scope)) is not None:
            is_row = ids[..., None] == jnp.array(self.row_ids)
            own, vectors = is_row.astype(scope.dtype) @ rows, constrain(vectors, HIDDEN)
            vectors = jnp.where(is_row.any(-1, keepdims=True), own, vectors)
        if self.lora_scale:
            low = jnp.take(scope.read(self.lora_a), ids, axis=0, mode="fill") * self.lora_scale
            vectors = constrain(vectors, HIDDEN) + low @ scope.read(self.lora_b)
        return constrain(vectors, HIDDEN)
