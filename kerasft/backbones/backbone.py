"""A decoder's layers, and the way from token ids through them to final states."""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax import Array

from kerasft._internal import private_keras
from kerasft._internal.defaults import INT8
from kerasft._internal.errors import InputError
from kerasft.backbones import adapters, building, inputs, sight, tower_adapters
from kerasft.data.batch import Batch, EncoderInputs
from kerasft.distribution import mesh
from kerasft.families import adapting, family_of
from kerasft.families.towers import Vision, vision_of
from kerasft.modeling import scans, summary
from kerasft.modeling.blocks import Block, Caches, Carry
from kerasft.modeling.embedding import Embedding
from kerasft.modeling.heads import Head, LanguageModelHead
from kerasft.modeling.lora import Lora
from kerasft.modeling.mixer import Context, Decoding
from kerasft.modeling.norm import Norm
from kerasft.modeling.paths import LayerPath, Role
from kerasft.modeling.per_layer import PerLayerEmbedding
from kerasft.modeling.projection import Projection
from kerasft.modeling.scope import Scope
from kerasft.modeling.towers.tower import Tower
from kerasft.modeling.unloaded import Unloaded
from kerasft.modeling.weights import Values, Weight
from kerasft.ops import quantization
from kerasft.ops.attention.banded import Banded
from kerasft.ops.attention.blockwise import Blockwise
from kerasft.ops.attention.kernel import Kernel
from kerasft.ops.quantization import Scheme
from kerasft.planning.hardware import Hardware

# What frozen weights are held in. bfloat16 keeps a released model's smallest values.
DTYPES = {
    "float32": "float32",
    "bfloat16": "bfloat16",
    "mixed_bfloat16": "float32",
    "float16": "bfloat16",
    "mixed_float16": "float32",
}


class Backbone(private_keras.OwnQuantize, keras.Model):
    """A model without its head, built from a transformers config. It gives the final states.

    Example:
        hidden = model.backbone(token_ids)  # [rows, length, width]
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        dtype: str,
        hardware: Hardware,
        scheme: Scheme | None = None,
        frozen_blocks: int = 0,
        is_narrow: bool = False,
    ) -> None:
        if dtype not in DTYPES:
            raise InputError(f"dtype must be one of {', '.join(DTYPES)}. Received: {dtype!r}.")
        super().__init__(name="backbone", dtype=dtype)
        self.family = family_of(config)
        self.spec = spec = self.family.spec(config)
        if frozen_blocks not in range(spec.depth + 1):
            raise InputError(
                f"frozen_blocks must be from 0 to this model's {spec.depth} blocks. "
                f"Received: {frozen_blocks!r}."
            )
        self.distribution, self.hardware = mesh.current(), hardware
        spec.require_sequence_axis(self.distribution.shape.sequence)
        self.kernel = self._plain_kernel()
        # Whether `fit` may change the mesh, and whether it refuses a step that will not fit.
        self.mesh_is_automatic, self.check_memory = False, True
        # Whether other devices would have had the same program choose another type.
        self.dtype_is_automatic = False
        self.lora: Lora | None = None
        self.unloaded: Unloaded | None = None
        # A vision-language model has these from when a picture first needs them.
        self.tower: Tower | None = None
        self.vision: Vision | None = None
        # A compiled step then depends on which weights there are.
        self.is_fitting = False
        self.scheme, self.frozen_blocks = scheme, frozen_blocks
        # Tokens whose rows an adapter is to train, once there is one.
        self.added_ids: tuple[int, ...] = ()
        with self.distribution.scope():
            self._add_layers(LayerPath("", "", DTYPES[dtype], scheme=scheme, is_narrow=is_narrow))
        for weight in filter(self.is_frozen, self.weights):
            weight.trainable = False
        self._infer = jax.jit(self.outputs)
        self.built = True

    @property
    def trains_in_8bit(self) -> bool:
        return bool(self.scheme and self.scheme.trains)

    @property
    def needs_adapter(self) -> bool:
        """Whether its projections are quantized, and so frozen."""
        return bool(self.scheme and not self.scheme.trains)

    def _plain_kernel(self) -> Kernel:
        kind = Banded if self.hardware.static_loops else Blockwise
        return kind(self.hardware.attention_tile, score_cap=self.spec.score_cap)

    def _add_layers(self, root: LayerPath) -> None:
        spec, tokens = self.spec, ("vocabulary", self.spec.vocabulary_size)
        self.token_embedding = Embedding(root / "token_embedding", tokens, spec.width)
        if spec.position_limit:
            positions = ("positions", spec.position_limit)
            self.position_embedding = Embedding(root / "position_embedding", positions, spec.width)
        if spec.per_layer:
            sizes = spec.width, spec.depth, spec.per_layer, building.norm_settings(spec)
            self.per_layer_embedding = PerLayerEmbedding(root / "per_layer_embedding", *sizes)
        self._scans = self._adopt(self._new_blocks(root / "blocks"))
        self.final_norm = self._new_norm(root / "final_norm")
        if not spec.tied_head:
            self.head = Embedding(root / "head", tokens, spec.width)

    def _new_blocks(self, path: LayerPath) -> list[list[Block]]:
        return building.stacks(path, self.spec, self.spec.depth, self.frozen_blocks)

    def _new_norm(self, path: LayerPath) -> Norm:
        return Norm(path, ("embed", self.spec.width), building.norm_settings(self.spec))

    def _adopt(self, periods: list[list[Block]]) -> list[list[str]]:
        """Makes each stack an attribute, as in `blocks` and `blocks_2`. Gives their names."""
        for block in (block for period in periods for block in period):
            setattr(self, block.name, block)
        return [[block.name for block in period] for period in periods]

    def add_tower(self, config: Mapping[str, Any] | None) -> None:
        """From the whole model's config. Its weights are zero until they are read."""
        vision = vision_of(config, self.family, self.spec)
        with self.distribution.scope():
            self.tower = sight.new_tower(vision.spec, DTYPES[self.dtype_policy.name])
        self.vision = vision

    def drop_tower(self) -> None:
        private_keras.remove_layer(self, "tower")
        self.vision = None

    def is_frozen(self, weight: Weight) -> bool:
        """Whether it is in the `frozen_blocks`, or comes before them."""
        path = weight.layer_path
        if path.blocks:
            return path.blocks.start < self.frozen_blocks
        is_before = weight.role is Role.TABLE or path.key.startswith("per_layer_embedding/")
        return bool(self.frozen_blocks) and is_before and path.key != "head"

    def stacks(self) -> list[Block]:
        return [layer for layer in self.layers if isinstance(layer, Block)]

    def periods(self, names: list[list[str]] | None = None) -> list[list[Block]]:
        """Each scan's stacks: the decoder's, unless others are named."""
        return [[getattr(self, name) for name in period] for period in names or self._scans]

    def head_layer(self) -> Embedding:
        return self.token_embedding if self.spec.tied_head else self.head

    def new_language_head(self) -> LanguageModelHead:
        path = LayerPath("logits", "logits", self.variable_dtype)
        return LanguageModelHead(path, self.head_layer(), self.spec.logit_cap)

    def table_layers(self) -> list[Embedding]:
        """Those with a row for each token: the embedding, and any head of its own."""
        return list(dict.fromkeys([self.token_embedding, self.head_layer()]))

    def projections(self) -> list[Projection]:
        paths = (w.layer_path.key.split("/") for w in self.weights if w.role is Role.KERNEL)
        return [functools.reduce(getattr, path, self) for path in paths]

    def base_weights(self) -> list[Weight]:
        """Those that transformers' text model has. Scales count as part of their kernel."""
        own = (weight for weight in self.weights if not weight.layer_path.is_in_tower)
        return [weight for weight in own if weight.role not in (Role.ADAPTER, Role.SCALES)]

    def tower_weights(self) -> list[Weight]:
        """As `base_weights`, of any tower and its projector."""
        return [w for w in self.tower.weights if w.role is not Role.ADAPTER] if self.tower else []

    def adapter_weights(self) -> list[Weight]:
        own = [weight for weight in self.weights if weight.role is Role.ADAPTER]
        if self.tower and self.vision and self.lora:
            own += tower_adapters.saved_weights(self.tower, self.vision.family, self.lora)
        return own + adapters.saved_weights(self, self.lora)

    def stored_adapter_weights(self) -> list[Weight]:
        """Those that belong to a layer of the text model."""
        unloaded = self.unloaded and self.unloaded.lora_values
        own = (weight for weight in self.adapter_weights() if weight is not unloaded)
        return [weight for weight in own if not weight.layer_path.is_in_tower]

    def values(self) -> dict[str, Array]:
        return {weight.key: weight.value for weight in self.weights}

    def count_params(self) -> int:
        return summary.count(self.weights)

    def summary(
        self, line_length: int | None = None, *_: Any, print_fn: Any = None, **__: Any
    ) -> None:
        summary.show(self.name, self.weights, line_length, print_fn)

    def randomize(self, seed: int = 0, weights: Sequence[Weight] | None = None) -> None:
        """Biases start at zero, and the rest from a narrow normal unless their layer says."""

        def drawn(index: int, shape: tuple[int, ...]) -> Array:
            key, weight = jax.random.fold_in(jax.random.key(seed), index), ordered[index]
            if weight.start:
                return weight.start(key, shape)
            return jax.random.normal(key, shape) * self._spread(weight)

        ordered = sorted(self.base_weights() if weights is None else weights, key=lambda w: w.key)
        for index, weight in enumerate(ordered):
            if weight.start or weight.role not in (Role.BIAS, Role.BUFFER):
                weight.generate(functools.partial(drawn, index))

    def _spread(self, weight: Weight) -> float:
        spec = self.spec
        is_narrow = (
            spec.narrow_outputs and weight.role is Role.KERNEL and weight.axes[-1] == "embed"
        )
        return spec.initializer_range / (math.sqrt(2 * spec.depth) if is_narrow else 1)

    def enable_lora(self, rank: int, **options: Any) -> None:
        """The same as `CausalLM.enable_lora`."""
        adapters.enable(self, rank, **options)

    def quantize(self, mode: str) -> None:
        """Use `CausalLM.quantize`, which also keeps the quantized weights out of checkpoints."""
        scheme = quantization.named(INT8 if mode == "int8" else mode)
        if scheme.trains:
            raise InputError("To train in 8 bits, load the model with train_in_8bit=True.")
        if self.scheme:
            raise InputError(
                f"This model is in {self.scheme.name} already. Load it again for {mode}."
            )
        saved = (w for w in adapters.saved_weights(self, self.lora) if w.is_quantizable)
        adapting.require_floats(self.family, (weight.layer_path.layer for weight in saved))
        with self.distribution.scope():
            for layer in self.projections():
                if layer.layer_path.takes(scheme):
                    layer.quantize(scheme)
        self.scheme = scheme

    def resize_vocabulary(self, size: int) -> None:
        """New rows are at the mean of the old ones, which disturbs the old predictions least."""
        self.spec.require_room(size)
        for table in (w for w in self.weights if w.axes[0] == "vocabulary"):
            if table.role is Role.SCALES:
                continue
            old = table.floats()
            mean = old.mean(0, dtype=jnp.float32).astype(old.dtype)
            new = jnp.concatenate([old[:size], jnp.tile(mean, (max(size - len(old), 0), 1))])
            if table.quantization:
                table.encode(new.__getitem__)
            else:
                table.become(new)
        self.spec = replace(self.spec, vocabulary_size=size)

    def scope(self, values: Values, row_keys: Array | None = None) -> Scope:
        scope = Scope(values, self.compute_dtype, self.distribution, row_keys)
        scope = replace(scope, widens_stacks=self.hardware.widens)
        gains = {k: v for layer in self.projections() for k, v in layer.gains(scope).items()}
        tables = (w for w in self.weights if w.role is Role.TABLE and w.key in values)
        floats = {table.key: table.decoded(values) for table in tables}
        return replace(scope, values={**values, **gains, **floats})

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """Makes float32 mean it: accelerators otherwise round the inputs of a product."""
        if self.compute_dtype == "float32":
            return jax.default_matmul_precision("float32")
        return contextlib.nullcontext()

    def hidden(
        self, scope: Scope, batch: Batch, keep_products: bool = False
    ) -> tuple[Array, Array | None]:
        """The final states, and the mean routing if there are experts."""
        mixture, start = self.spec.mixture, Carry(batch.token_ids)
        if mixture:
            start = start._replace(routing=jnp.zeros((*batch.token_ids.shape, 2, mixture.experts)))
        x, _, routing = self._run(
            scope, start, self._context(scope, batch, keep_products), keep_products
        )
        if mixture and routing is not None:
            routing /= self.spec.depth - len(mixture.dense_blocks)
        return x, routing

    def decoder_tokens(self, prompt: Sequence[int]) -> list[int]:
        """Those that a reply follows. The last is read with the first step, as a new token is."""
        return list(prompt)

    def prompt_context(
        self, scope: Scope, ids: Array, mask: Array, pictures: Any = None
    ) -> tuple[Array, Context]:
        """For prompts that are padded on the left: what is read before that step."""
        batch = inputs.padded(ids[:, :-1], mask[:, :-1])
        context = replace(self._whole_rows(batch), lengths=mask.sum(1, keepdims=True))
        return batch.token_ids, replace(context, pictures=pictures)

    def token_context(
        self, scope: Scope, prompts: Array, slots: Array, capacity: int, is_busy: Array
    ) -> Context:
        """For new tokens at those `slots` of the caches. `prompts` is true at the prompts'."""
        first, places = prompts.argmax(1, keepdims=True), jnp.arange(capacity)
        decoding = Decoding(slots, (first[..., None] <= places) & (places <= slots[..., None]))
        is_real = jnp.broadcast_to(is_busy[:, None], slots.shape)
        # A free row idles at position 0, and padding stays at a position that the model has.
        positions = jnp.where(is_real, slots - first, 0)
        positions = positions.clip(max=self.spec.position_limit and self.spec.position_limit - 1)
        return Context(positions, is_real, prompts.sum(1, keepdims=True), (), decoding=decoding)

    def new_caches(self, scope: Scope, context: Context, capacity: int) -> Caches:
        stacks = (stack for period in self.periods() for stack in period)
        return {k: v for b in stacks for k, v in b.init_caches(scope, context, capacity).items()}

    def decode(
        self, scope: Scope, ids: Array, context: Context, caches: Caches
    ) -> tuple[Array, Caches]:
        """The final states, and the caches with these tokens in them."""
        x, written, _ = self._run(scope, Carry(ids, caches), context, False)
        assert written
        return x, written

    def _context(self, scope: Scope, batch: Batch, keep_products: bool) -> Context:
        reach = batch.bounds.reach if batch.bounds else None
        context = replace(self._whole_rows(batch), reach=reach, pictures=batch.pictures)
        return replace(context, is_tree=batch.copies is not None)

    def _whole_rows(self, rows: Batch | EncoderInputs) -> Context:
        lengths = jnp.take_along_axis(rows.positions, rows.mask.last_query, axis=1) + 1
        kernels = self.kernel, self._plain_kernel()
        return Context(rows.positions, rows.padding_mask, lengths, kernels, rows.mask)

    def _run(self, scope: Scope, start: Carry, context: Context, keep_products: bool) -> Carry:
        """`start` holds token ids."""
        carry = self._through(self.periods(), scope, start, context, keep_products)
        return carry._replace(x=self.finish(carry.x, scope))

    def _through(
        self, periods: list[list[Block]], scope: Scope, start: Carry, context: Context, keep: bool
    ) -> Carry:
        x, given, context = self.enter(scope, start.x, context)
        carry, scope = start._replace(x=x), replace(scope, values={**scope.values, **given})
        for period in periods:
            carry, lent = scans.scan_lending(period, carry, scope, context, keep)
            context = replace(context, lent={**context.lent, **lent})
        return carry

    def enter(self, scope: Scope, ids: Array, context: Context) -> tuple[Array, Values, Context]:
        """What the blocks are given: the tokens' states, each stack's own inputs, and a context."""
        static, span = self.hardware.static_loops, self.hardware.recurrent_span
        context = replace(context, static_loops=static, recurrent_span=span)
        if context.pictures:
            assert self.tower
            ids = sight.table_ids(self.tower, ids, context)
            x = self._embed(scope, ids, context)
            x, context = sight.with_pictures(self.tower, x, scope, context, self.hardware)
        else:
            x = self._embed(scope, ids, context)
        given = {}
        if self.spec.per_layer:
            every = self.per_layer_embedding.forward(ids, x, scope)
            for block in self.stacks():
                assert block.per_layer
                given[block.per_layer.layer_path.key] = scans.every(block.numbers, every)
        return x, given, context

    def _embed(self, scope: Scope, ids: Array, context: Context) -> Array:
        x = self.token_embedding.forward(ids, scope)
        if self.spec.embedding_scale != 1:
            x *= self.spec.embedding_scale
        x = scope.noisy(x, context.lengths)
        if self.spec.position_limit:
            x += self.position_embedding.forward(context.positions, scope)
        return scope.dropout(x, self.spec.embedding_dropout, "embedding")

    def finish(self, x: Array, scope: Scope) -> Array:
        x, scale = self.final_norm.forward(x, scope), self.spec.output_scale
        return x if scale == 1 else x * scale

    def outputs(self, values: Values, x: Any, head: Head | None = None) -> Array:
        """For any inputs that a model takes: the head's outputs, or else the final states."""
        batch, scope = inputs.as_batch(x, self.spec), self.scope(values)
        with self.precision():
            found = self.hidden(scope, flat := batch.flattened())[0]
            found = head.forward(found, scope, flat) if head else found
        return found.reshape(*batch.token_ids.shape[:-1], *found.shape[1:])

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(inputs.checked(x, self.spec), *args, **kwargs)

    def call(self, x: Any) -> Array:
        return self._infer(self.values(), x)
