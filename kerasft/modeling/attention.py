"""Attention: its projections, its cache, and its kernel placed on the mesh."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from kerasft.distribution.rules import Axes, MeshShape
from kerasft.modeling.cost import Conditions, Cost
from kerasft.modeling.mixer import Cache, Context, Mixer
from kerasft.modeling.norm import Norm, NormSettings, normalised
from kerasft.modeling.paths import LayerPath, Role
from kerasft.modeling.projection import Projection
from kerasft.modeling.rotation import Rotation, rotate, rotations
from kerasft.modeling.scope import Scope
from kerasft.modeling.settings import Rotary
from kerasft.ops.attention.cached import attend_to_cache
from kerasft.ops.attention.ring import Ring, attention
from kerasft.ops.mask import Mask

_CACHE_AXES = ("rows", "heads", "length", None)


@dataclass(frozen=True)
class AttentionSettings:
    heads: int
    kv_heads: int
    head_dim: int
    query_scale: float
    # By block: its rotary positions, if it has any; and how many positions a query sees.
    rotaries: tuple[Rotary | None, ...] = ()
    windows: tuple[int | None, ...] = ()
    bias: bool = False
    output_bias: bool = False
    # Whether one projection gives all three: the queries first, or each key head's in turn.
    fused: Literal["queries first", "by key head"] | None = None
    # On queries and keys: over each head, or over them all.
    key_norm: NormSettings | None = None
    norm_by_head: bool = True
    # Whether block `n`, counted from 1, also divides its scores by `n`.
    scale_by_depth: bool = False
    score_cap: float | None = None
    dropout: float = 0.0
    # Whether it is given a bias by distance, which a ring and a tree would both disturb.
    has_distance_bias: bool = False
    # Whether each head's query comes with a gate for its output.
    gated: bool = False
    # Whether each head has a learned score for attending to nothing.
    sinks: bool = False
    # Queries grow by the first number times the logarithm of how many of the second have passed.
    query_growth: tuple[float, int] | None = None
    # Whether values are normalised too; and whether they are the keys, before norm and rotation.
    value_norm: bool = False
    values_from_keys: bool = False
    lends_cache: bool = False
    # A fused kernel is tried on heads of one size, and is not trusted with any other.
    may_fuse: bool = True


class Heads(NamedTuple):
    """Each `[rows, length, heads, head_dim]`."""

    query: Array
    key: Array
    value: Array
    gate: Array | None = None


class Attention(Mixer):
    caches_by_slot = True
    linear: ClassVar[type[Projection]] = Projection

    def __init__(
        self, path: LayerPath, width: int, settings: AttentionSettings, has_projections: bool = True
    ) -> None:
        super().__init__(path, width)
        self.settings = s = settings
        self.supports_prefix_sharing, self.lends_cache = not s.has_distance_bias, s.lends_cache
        # The sinks, which weight decay leaves alone under this name.
        self.bias = self.new_weight("bias", {"heads": s.heads}, Role.BIAS) if s.sinks else None
        if has_projections:
            self._add_projections(path)

    def _add_projections(self, path: LayerPath) -> None:
        s, embed = self.settings, ("embed", self.width)
        queries, keys = s.heads * s.head_dim, s.kv_heads * s.head_dim
        if s.fused:
            self.qkv = self.linear(path / "qkv", embed, ("heads", queries + 2 * keys), s.bias)
        else:
            with_gates = "heads", queries * (1 + s.gated)
            self.query = self.linear(path / "query", embed, with_gates, s.bias)
            self.key = self.linear(self._of_keys(path / "key"), embed, ("heads", keys), s.bias)
        if not (s.fused or s.values_from_keys):
            self.value = self.linear(self._of_keys(path / "value"), embed, ("heads", keys), s.bias)
        self.out = self.linear(path / "out", ("heads", queries), embed, s.output_bias)
        if s.key_norm:
            by_head = s.norm_by_head and ("head_dim", s.head_dim)
            self.query_norm = Norm(path / "query_norm", by_head or ("heads", queries), s.key_norm)
            self.key_norm = Norm(path / "key_norm", by_head or ("heads", keys), s.key_norm)

    def _of_keys(self, path: LayerPath) -> LayerPath:
        return path

    def prepare(self, context: Context) -> Callable[[Array], Rotation | None]:
        own = context.positions if context.rotary_positions is None else context.rotary_positions
        return rotations(own, context.lengths, self.settings.rotaries)

    def init_cache(self, scope: Scope, context: Context, capacity: int) -> dict[str, Array]:
        """As `attend_to_cache` takes them."""
        shape = len(context.positions), self.settings.kv_heads, capacity, self.settings.head_dim
        zeros = scope.distribution.constrain(jnp.zeros(shape, scope.dtype), _CACHE_AXES)
        return {"keys": zeros.swapaxes(2, 3), "values": zeros}

    def cache_bytes(self, capacity: int, itemsize: int) -> int:
        return 2 * self.settings.kv_heads * self.settings.head_dim * capacity * itemsize

    def forward(
        self, x: Array, scope: Scope, context: Context, cache: Cache | None
    ) -> tuple[Array, Cache | None]:
        query, key, value, gate = self._project(x, x, scope)
        query, key = self._positioned(query, scope, context), _turned(key, scope, context)
        key = key.astype(x.dtype)
        if cache and context.decoding:
            cache = _write_at(cache, context.decoding.slots, key, value)
            mixed = self._attend_to_cache(query, scope, context, cache)
        else:
            cache = cache and _write(cache, key, value)
            mixed = self._attend((query, key, value), scope, context, context.mask)
        return self._combine(mixed if gate is None else mixed * jax.nn.sigmoid(gate), scope), cache

    def _project(self, x: Array, seen: Array, scope: Scope) -> Heads:
        s = self.settings
        if s.fused:
            groups = s.kv_heads if s.fused == "by key head" else 1
            ends = [heads * s.head_dim // groups for heads in (s.heads, s.heads + s.kv_heads)]
            fused = self.qkv.forward(x, scope).reshape(*x.shape[:2], groups, -1)
            flat = [y.reshape(*x.shape[:2], -1) for y in jnp.split(fused, ends, axis=-1)]
        else:
            flat = [self.query.forward(x, scope), self.key.forward(seen, scope)]
            flat.append(flat[1] if s.values_from_keys else self.value.forward(seen, scope))
        query, key, value = (self._by_head(y, scope, s.head_dim) for y in flat)
        query, gate = (query[:, :, ::2], query[:, :, 1::2]) if s.gated else (query, None)
        if s.key_norm:
            query, key = _normed(query, self.query_norm, scope), _normed(key, self.key_norm, scope)
            value = normalised(value, s.key_norm.epsilon).astype(x.dtype) if s.value_norm else value
        return Heads(query, key, value, gate)

    def _by_head(self, flat: Array, scope: Scope, size: int) -> Array:
        flat = scope.distribution.constrain(flat, self._axes(scope))
        return flat.reshape(*flat.shape[:2], -1, size)

    def _positioned(self, query: Array, scope: Scope, context: Context) -> Array:
        """Turned and scaled, as the kernels take it."""
        s = self.settings
        assert scope.block is not None
        scale = s.query_scale / (scope.block + 1) if s.scale_by_depth else s.query_scale
        if s.query_growth:
            rate, period = s.query_growth
            scale *= 1 + rate * jnp.log1p(context.positions // period)[..., None, None]
        return (_turned(query, scope, context).astype(jnp.float32) * scale).astype(query.dtype)

    def _combine(self, mixed: Array, scope: Scope) -> Array:
        flat = mixed.reshape(*mixed.shape[:2], -1)
        return self.out.forward(scope.distribution.constrain(flat, self._axes(scope)), scope)

    def _axes(self, scope: Scope) -> Axes:
        """The tensor axis splits the heads only where it cuts none of them in two."""
        whole = self.settings.kv_heads % scope.distribution.shape.tensor
        return "rows", "length", None if whole else "heads"

    def _ring(self, mesh: MeshShape) -> tuple[str, ...]:
        return () if self.settings.has_distance_bias else mesh.ring(self.settings.kv_heads)

    def length_multiple(self, mesh: MeshShape) -> int:
        """Each device of the ring deals an equal part of its stretch to every other."""
        return mesh.size(self._ring(mesh)) ** 2

    def _attend(
        self, qkv: tuple[Array, ...], scope: Scope, context: Context, mask: Mask | None
    ) -> Array:
        """A kernel is compiled for each window that hides anything."""
        dropout = scope.attention_dropout(self.settings.dropout, *qkv[:2])
        needs = context.bias is not None, dropout is not None
        kernels = context.kernels if self.settings.may_fuse else context.kernels[-1:]
        kernel = next(kernel for kernel in kernels if kernel.takes(*needs))
        kernel = replace(kernel, score_cap=self.settings.score_cap)
        has_window = any(self.settings.windows)
        if mask and context.seen_early is not None and has_window >= context.early_needs_window:
            inputs = *qkv, self._both_ways(mask, scope, context), dropout
            return self._on_mesh(scope, Ring(kernel), inputs, (context.bias, self._sinks(scope)))
        if context.static_loops:
            windows: list[Any] = [context.variant]
        else:
            windows = [self.variant(context, n) for n in range(len(self.settings.windows) or 1)]
        kinds, axes = list(dict.fromkeys(windows)), self._ring(scope.distribution.shape)
        branches = [functools.partial(self._on_mesh, scope, Ring(kernel, axes, w)) for w in kinds]
        kind = jnp.array([*map(kinds.index, windows)])[scope.block] if len(kinds) > 1 else 0
        return jax.lax.switch(
            kind, branches, (*qkv, mask, dropout), (context.bias, self._sinks(scope))
        )

    def _both_ways(self, mask: Mask, scope: Scope, context: Context) -> Mask:
        """A causal mask with this block's window, in which a picture's tokens see each other."""
        assert context.seen_early is not None
        places = jnp.arange(length := context.positions.shape[1])
        first, last = places - context.seen_early, jnp.maximum(mask.last_query, places)
        if any(windows := self.settings.windows):
            window = jnp.array([each or 0 for each in windows])[scope.block]
            first = jnp.where(window > 0, first, places) if context.early_needs_window else first
            reach = length if context.is_tree else jnp.where(window > 0, window, length)
            last = jnp.minimum(last, places + reach - 1)
        return Mask(last, last - first + 1)

    def _sinks(self, scope: Scope) -> Array | None:
        return None if self.bias is None else scope.read(self.bias, "float32")

    def variant(self, context: Context, block: int) -> int | None:
        """How many places in the row a query sees, if that hides anything or saves work."""
        # A window counts places in the row. Examples share prefixes only if it hides nothing.
        windows = () if context.is_tree else self.settings.windows[block : block + 1]
        limits = (n for n in (*windows, context.reach) if n and n < context.positions.shape[1])
        return min(limits, default=None)

    def _on_mesh(self, scope: Scope, ring: Ring, inputs: Any, of_heads: Any) -> Array:
        """Runs the kernel on each device's own rows and heads, in a ring over the length."""
        (rows, length), distribution = inputs[0].shape[:2], scope.distribution
        by_row, by_head = distribution.spec(("rows", "heads"), (rows, self.settings.kv_heads))
        split = PartitionSpec(by_row, ring.axes or None, by_head)
        extra = -length % self.length_multiple(distribution.shape)
        inputs = jax.tree.map(
            lambda x: jnp.pad(x, [(0, 0), (0, extra)] + [(0, 0)] * (x.ndim - 2)), inputs
        )
        specs = jax.tree.map(lambda x: PartitionSpec(*split[: x.ndim]), inputs)
        output: Array = jax.shard_map(
            lambda *given: attention(ring, *given),
            mesh=distribution.mesh,
            in_specs=(*specs, *jax.tree.map(lambda _: PartitionSpec(by_head), of_heads)),
            out_specs=split,
            check_vma=False,
        )(*inputs, *of_heads)
        return output[:, :length]

    def _attend_to_cache(self, query: Array, scope: Scope, context: Context, cache: Cache) -> Array:
        assert context.decoding
        (slots, seen), bias = context.decoding, context.bias
        distances = jnp.arange(seen.shape[2]) - slots[..., None]
        if any(windows := self.settings.windows):
            seen &= -distances < jnp.array([w or seen.shape[2] for w in windows])[scope.block]
        if bias is not None:
            far = bias.shape[1] // 2
            bias = bias[:, jnp.clip(distances, -far, far) + far].swapaxes(0, 1)
        keys, values = cache.read("keys"), cache.read("values")
        cap, sinks = self.settings.score_cap, self._sinks(scope)
        return attend_to_cache(query, keys, values, seen, cap, bias, sinks)

    def cost(self, conditions: Conditions) -> Cost:
        s, mesh, passes = self.settings, conditions.mesh, conditions.passes
        queries, keys = (heads * s.head_dim / mesh.tensor for heads in (s.heads, s.kv_heads))
        sent = 0.0
        if (ring := mesh.size(self._ring(mesh))) > 1:
            sent = (passes + 2 * (passes > 1)) * 2 * keys * ring + passes * 2 * (queries + keys)
        tile = 0 if conditions.is_fused and s.may_fuse else conditions.tile
        arrays = 3 + bool(s.dropout and conditions.applies_dropout)
        scores = arrays * s.heads / mesh.tensor * min(tile, conditions.length) ** 2
        kept, live = (2 + s.gated) * queries + 2 * keys, (4 + 2 * s.gated) * queries
        return Cost(kept, live, 2 * queries * conditions.keys_seen, sent, scores)


class CrossAttention(Attention):
    """A decoder's attention to an encoder, whose keys and values are cached once."""

    def __init__(self, path: LayerPath, width: int, settings: AttentionSettings) -> None:
        super().__init__(path, width, settings)
        self.supports_prefix_sharing = False

    def _of_keys(self, path: LayerPath) -> LayerPath:
        return replace(path, reads_encoder=True)

    def _ring(self, mesh: MeshShape) -> tuple[str, ...]:
        return ()

    def _placed(self, key: Array, context: Context) -> Array:
        return key

    def init_cache(self, scope: Scope, context: Context, capacity: int) -> dict[str, Array]:
        assert context.encoder
        return super().init_cache(scope, context, context.encoder.padding_mask.shape[1])

    def forward(
        self, x: Array, scope: Scope, context: Context, cache: Cache | None
    ) -> tuple[Array, Cache | None]:
        assert context.encoder
        states, visible, mask, _ = context.encoder
        query, key, value, _ = self._project(x, x if states is None else states, scope)
        query, key = self._positioned(query, scope, context), self._placed(key, context)
        if cache:
            cache = cache if states is None else _write(cache, key, value)
            keys, values = cache.read("keys"), cache.read("values")
            mixed = attend_to_cache(query, keys, values, visible[:, None])
        else:
            own = scope.apart("cross_attention"), replace(context, bias=None)
            mixed = self._attend((query, key, value), *own, mask)
        return self._combine(mixed, scope), cache

    def cost(self, conditions: Conditions) -> Cost:
        ratio = conditions.encoder_ratio
        cost = super().cost(conditions._replace(keys_seen=conditions.keys_seen * ratio))
        # It runs after the block's own attention, and so needs no more at once than that.
        return Cost(kept=cost.kept * (1 + ratio) / 2 + self.width, operations=cost.operations)


def _turned(x: Array, scope: Scope, context: Context) -> Array:
    rotation = context.prepared(scope.block)
    return rotate(x, rotation) if rotation else x


def _normed(x: Array, norm: Norm, scope: Scope) -> Array:
    """Over each head or over them all, as the norm's size has it."""
    return norm.forward(x.reshape(*x.shape[:2], -1, norm.scale.shape[-1]), scope).reshape(x.shape)


def _write(cache: Cache, key: Array, value: Array) -> Cache:
    return cache.write("keys", key.transpose(0, 2, 3, 1)).write("values", value.swapaxes(1, 2))


def _write_at(cache: Cache, slots: Array, key: Array, value: Array) -> Cache:
    """A slot past the end is not written."""
    if slots.size == 1:  # For a scatter of one, XLA's CPU compiler would copy the cache.
        slots, key, value = (jnp.repeat(x, 2, axis=1) for x in (slots, key, value))
    turn, rows = cache.turn, jax.lax.broadcasted_iota(int, slots.shape, 0)
    keys = cache.stacked["keys"].at[turn, rows, :, :, slots].set(key, mode="drop")
    values = cache.stacked["values"].at[turn, rows, :, slots].set(value, mode="drop")
    return cache._replace(stacked={"keys": keys, "values": values})
