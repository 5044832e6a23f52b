"""The decoder: from token ids to final hidden states."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax import Array

from kerasft.distribution import mesh
from kerasft.distribution.weights import Values, Weight
from kerasft.errors import InputError
from kerasft.families import family_of
from kerasft.layers import attention
from kerasft.layers.blocks import Attend, Blocks
from kerasft.layers.embedding import Embedding
from kerasft.layers.norm import Norm
from kerasft.layers.part import Place, Scope
from kerasft.layers.spec import Lora
from kerasft.models import arguments, inputs
from kerasft.ops.attention.blockwise import Blockwise
from kerasft.ops.attention.kernel import Kernel
from kerasft.ops.capping import capped
from kerasft.planning.hardware import Hardware
from kerasft.planning.work import Tensor

DTYPES = ("float32", "bfloat16", "mixed_bfloat16")


class Backbone(keras.Model):
    """A decoder built from a transformers config, with all its weights at zero.

    Example:
        hidden = model.backbone(token_ids)  # [rows, length, width]
    """

    def __init__(self, config: Mapping[str, Any], dtype: str, hardware: Hardware) -> None:
        if dtype not in DTYPES:
            raise InputError(f"dtype must be one of {', '.join(DTYPES)}. Received: {dtype!r}.")
        super().__init__(name="backbone", dtype=dtype)
        self.family = family_of(config)
        self.spec = spec = self.family.spec(config)
        self.distribution, self.hardware = mesh.current(), hardware
        self.kernel: Kernel = Blockwise(hardware.attention_tile, spec.score_cap)
        # Whether `fit` may change the mesh, and whether it refuses a step that will not fit.
        self.mesh_is_automatic, self.check_memory = False, True
        self.lora: Lora | None = None
        # Tokens whose rows an adapter is to train, once there is one.
        self._added_ids: tuple[int, ...] = ()
        root, tokens = Place("", self.variable_dtype), ("vocabulary", spec.vocabulary_size)
        with self.distribution.scope():
            self.token_embedding = Embedding(root / "token_embedding", tokens, spec.width)
            if spec.position_limit:
                positions = ("positions", spec.position_limit)
                self.position_embedding = Embedding(
                    root / "position_embedding", positions, spec.width
                )
            self.blocks = Blocks(root / "blocks", spec)
            self.final_norm = Norm(root / "final_norm", spec)
            if not spec.tied_head:
                self.head = Embedding(root / "head", tokens, spec.width)
        self._infer = jax.jit(self._outputs, static_argnames="logits")
        self.built = True

    def head_layer(self) -> Embedding:
        return self.token_embedding if self.spec.tied_head else self.head

    def base_weights(self) -> list[Weight]:
        return [weight for weight in self.weights if not weight.name.startswith("lora_")]

    def adapter_weights(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.name.startswith("lora_")]

    def values(self) -> dict[str, Array]:
        return {weight.key: weight.value for weight in self.weights}

    def tensors(self) -> tuple[Tensor, ...]:
        pieces = self.distribution.pieces
        return tuple(
            Tensor(w.key, w.axes, w.shape, size, w.trainable, pieces(w.key, w.shape))
            for w in self.weights
            for size in [jnp.dtype(w.dtype).itemsize]
        )

    def randomize(self, seed: int = 0) -> None:
        """Norm scales start at one, biases at zero, and the rest from a narrow normal."""

        def normal(index: int, shape: tuple[int, ...]) -> Array:
            key = jax.random.fold_in(jax.random.key(seed), index)
            return jax.random.normal(key, shape) * self.spec.initializer_range

        one = functools.partial(jnp.full, fill_value=1 - self.spec.norm_offset)
        for index, weight in enumerate(sorted(self.base_weights(), key=lambda w: w.key)):
            if weight.name != "bias":
                weight.generate(one if weight.name == "scale" else functools.partial(normal, index))

    def enable_lora(
        self,
        rank: int,
        *,
        alpha: float | None = None,
        dropout: float = 0.0,
        target_modules: Sequence[str] | str = "all-linear",
        seed: int = 0,
    ) -> None:
        """The same as `CausalLM.enable_lora`."""
        if self.lora:
            raise InputError(
                f"This model already has an adapter of rank {self.lora.rank}, and fit goes on "
                "training it. For a new one, export the model merged and load that."
            )
        lora = self.family.lora(rank, alpha, dropout, target_modules)
        for weight in self.weights:
            weight.trainable = False
        with self.distribution.scope():
            for path in self.family.lora_paths(lora.target_modules):
                functools.reduce(getattr, path.split("/"), self).add_lora(lora, seed)
        self.lora = lora
        self.train_tokens(self._added_ids)

    def restore_lora(self, stored: Mapping[str, Any]) -> None:
        """Takes what `Lora.as_json` gave."""
        self.enable_lora(**{name: value for name, value in stored.items() if name != "token_ids"})
        self.train_tokens(stored.get("token_ids", ()))

    def train_tokens(self, ids: Sequence[int]) -> None:
        """Keeps LoRA from freezing these tokens' rows."""
        if not self.lora:
            self._added_ids += tuple(ids)
        elif new := tuple(i for i in dict.fromkeys(ids) if i not in self.lora.token_ids):
            with self.distribution.scope():
                for layer in dict.fromkeys([self.token_embedding, self.head_layer()]):
                    layer.train_rows(new)
            self.lora = replace(self.lora, token_ids=self.lora.token_ids + new)

    def grow_vocabulary(self, size: int) -> None:
        """Adds rows at the mean of the old ones, which disturbs the old predictions least."""
        for table in (w for w in self.weights if w.axes[0] == "vocabulary"):
            mean = table.value.mean(0, dtype=jnp.float32).astype(table.dtype)
            table.become(jnp.concatenate([table.value, jnp.tile(mean, (size - table.shape[0], 1))]))
        self.spec = replace(self.spec, vocabulary_size=size)

    def scope(self, values: Values, row_keys: Array | None = None) -> Scope:
        return Scope(values, self.compute_dtype, self.distribution, row_keys)

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """Makes float32 mean it: accelerators otherwise round the inputs of a product."""
        if self.compute_dtype == "float32":
            return jax.default_matmul_precision("float32")
        return contextlib.nullcontext()

    def decode(
        self,
        scope: Scope,
        token_ids: Array,
        positions: Array,
        lengths: Array,
        attend: Attend,
        cache: Any = None,
        keep_products: bool = False,
    ) -> tuple[Array, Any]:
        x = self.token_embedding.forward(token_ids, scope)
        if self.spec.embedding_scale != 1:
            x *= self.spec.embedding_scale
        if self.spec.position_limit:
            x += self.position_embedding.forward(positions, scope)
        x = scope.dropout(x, self.spec.embedding_dropout, "embedding")
        x, cache = self.blocks.forward(x, scope, positions, lengths, attend, cache, keep_products)
        return self.final_norm.forward(x, scope), cache

    def hidden(self, scope: Scope, rows: Mapping[str, Array], keep_products: bool = False) -> Array:
        def attend(cache: None, index: Array, *qkv: Array) -> tuple[None, Array]:
            return cache, self.attend(qkv, last_query, index)

        ids, positions, last_query = rows["token_ids"], rows["positions"], rows["last_query"]
        lengths = jnp.take_along_axis(positions, last_query, axis=1) + 1
        return self.decode(scope, ids, positions, lengths, attend, keep_products=keep_products)[0]

    def attend(self, qkv: tuple[Array, ...], last_query: Array, index: Array) -> Array:
        windows = self.spec.windows
        return attention.attend(qkv, last_query, self.distribution, self.kernel, windows, index)

    def logits(self, scope: Scope, hidden: Array) -> Array:
        def against(table: Array) -> Array:
            return jnp.einsum("...w,vw->...v", hidden, table, preferred_element_type=jnp.float32)

        head = self.head_layer()
        logits, rows = against(scope.read(head.table)), head.own_rows(scope)
        if rows is not None:
            logits = logits.at[..., jnp.array(head.row_ids)].set(against(rows))
        return capped(logits, self.spec.logit_cap)

    def _outputs(self, values: Values, x: Any, logits: bool) -> Array:
        rows, scope = inputs.as_rows(x, self.spec), self.scope(values)
        with self.precision():
            hidden = self.hidden(scope, jax.tree.map(inputs.flatten, rows))
            outputs = self.logits(scope, hidden) if logits else hidden
        return outputs.reshape(*rows["token_ids"].shape, -1)

    def infer(self, x: Any, logits: bool) -> Array:
        outputs: Array = self._infer(self.values(), x, logits=logits)
        return outputs

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(arguments.checked_arrays(x, self.spec), *args, **kwargs)

    def call(self, x: Any) -> Array:
        return self.infer(x, logits=False)
