"""The mixers that carry a state in place of keys and values: Gated DeltaNet, and Mamba-2."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from kerasft.distribution.rules import MeshShape
from kerasft.modeling.convolution import Convolution
from kerasft.modeling.cost import Conditions, Cost
from kerasft.modeling.layer import Layer
from kerasft.modeling.mixer import Cache, Context, Mixer
from kerasft.modeling.norm import Norm, NormSettings, Scale, normalised
from kerasft.modeling.paths import LayerPath, Role
from kerasft.modeling.projection import Projection
from kerasft.modeling.scope import Scope
from kerasft.modeling.settings import DeltaNetSettings, MambaSettings, RecurrenceSettings
from kerasft.ops import recurrence
from kerasft.ops.recurrence import Tokens


class Decay(Layer):
    """Each head's `A_log` and `dt_bias`. They stay float32, as their effect compounds."""

    def __init__(self, path: LayerPath, heads: int) -> None:
        super().__init__(path)
        self.scale = self.new_weight("scale", {"decays": heads}, dtype="float32")
        self.bias = self.new_weight("bias", {"decays": heads}, Role.BIAS, "float32")
        self.scale.start = lambda key, shape: jnp.log(jax.random.uniform(key, shape, float, 1, 16))
        self.bias.start = _first_steps

    def forward(self, x: Array, scope: Scope) -> tuple[Array, Array]:
        """Each token's step in time, and the logarithm of what a step of 1 leaves of the state."""
        steps = jax.nn.softplus(x.astype(jnp.float32) + scope.read(self.bias, "float32"))
        return steps, -jnp.exp(scope.read(self.scale, "float32"))


def _first_steps(key: Array, shape: tuple[int, ...]) -> Array:
    """As Mamba's authors start them: what softplus turns into steps from 0.001 to 0.1."""
    return jnp.log(jnp.expm1(10 ** jax.random.uniform(key, shape, float, -3, -1)))


class _Recurrent(Mixer):
    """What both have: a convolution over queries, keys and values, and then the recurrence."""

    has_delta_rule: bool

    def __init__(self, path: LayerPath, width: int, sizes: RecurrenceSettings) -> None:
        super().__init__(path, width)
        self.sizes = sizes
        self._keys, self._values = sizes.groups * sizes.key_dim, sizes.heads * sizes.value_dim
        self._channels = 2 * self._keys + self._values
        self.convolution = Convolution(path / "convolution", self._channels, sizes.convolution)
        self.decay = Decay(path / "decay", sizes.heads)

    def init_cache(self, scope: Scope, context: Context, capacity: int) -> dict[str, Array]:
        s = self.sizes
        shape = len(context.positions), s.groups, s.heads // s.groups, s.key_dim, s.value_dim
        state = scope.distribution.constrain(jnp.zeros(shape), ("rows", "heads", None, None, None))
        return {"state": state} | self.convolution.init_cache(scope, context)

    def cache_bytes(self, capacity: int, itemsize: int) -> int:
        return 4 * self._values * self.sizes.key_dim

    def _grouped(self, x: Array, *features: int) -> Array:
        return x.reshape(*x.shape[:2], self.sizes.groups, -1, *features)

    def _splitting(self, mesh: MeshShape) -> tuple[str, ...]:
        """A state passes along the whole row, so the axes that split rows split the heads here."""
        ways = ("tensor", "sequence"), ("tensor",), ("sequence",), ()
        return max((way for way in ways if self.sizes.groups % mesh.size(way) == 0), key=mesh.size)

    def _recur(
        self, tokens: Tokens, scope: Scope, context: Context, cache: Cache | None
    ) -> tuple[Array, Cache | None]:
        if cache and context.decoding:
            mixed, state = recurrence.step(tokens, cache.read("state"))
            return mixed, cache.write("state", state)
        distribution = scope.distribution
        (by_row,) = distribution.spec(["rows"], tokens.starts.shape[:1])
        by_head = self._splitting(distribution.shape) or None
        split = PartitionSpec(by_row, None, by_head)
        mixed, state = jax.shard_map(
            functools.partial(recurrence.chunked, span=context.recurrent_span),
            mesh=distribution.mesh,
            in_specs=(jax.tree.map(lambda x: PartitionSpec(*split[: x.ndim]), tokens),),
            out_specs=(split, PartitionSpec(by_row, by_head)),
            check_vma=False,
        )(tokens)
        return mixed, cache and cache.write("state", state)

    def cost(self, conditions: Conditions) -> Cost:
        s, mesh, delta = self.sizes, conditions.mesh, self.has_delta_rule
        # A device has whole rows of some heads. That is this share of its own tokens' heads.
        share = mesh.sequence / mesh.size(self._splitting(mesh))
        state = s.heads * s.key_dim * s.value_dim
        chunk = recurrence.chunk_for(conditions.recurrent_span)
        operations = (2 + delta) * state + chunk * (1 + delta) * (self._keys + self._values)
        operations += delta * chunk * s.heads * (s.key_dim + 2 * (chunk.bit_length() - 2) * chunk)
        span = min(conditions.length * mesh.sequence, conditions.recurrent_span)
        widths = (3 + 3 * delta) * (s.key_dim + s.value_dim + chunk)
        at_once = span * (2 * state / chunk + s.heads * widths) * share / mesh.sequence
        projected = (self._channels + self._values) / mesh.tensor
        return Cost(
            kept=projected + share * (self._values + 2 * state / span),
            live=projected + 3 * share * self._channels,
            operations=share * operations,
            sent=conditions.passes * projected * (mesh.sequence > 1),
            scratch=at_once,
        )


class GatedDeltaNet(_Recurrent):
    has_delta_rule = True

    def __init__(self, path: LayerPath, width: int, settings: DeltaNetSettings) -> None:
        super().__init__(path, width, sizes := settings.sizes)
        self.settings, embed, values = settings, ("embed", width), ("heads", self._values)

        def by_head(name: str, count: int) -> Projection:
            """It is small, and its errors would compound along a row."""
            return Projection((path / name).in_floats(), embed, ("decays", count * sizes.heads))

        if settings.fused:
            self.qkvz = Projection(path / "qkvz", embed, ("heads", self._channels + self._values))
            self.rate_and_step = by_head("rate_and_step", 2)
        else:
            self.qkv = Projection(path / "qkv", embed, ("heads", self._channels))
            self.gate = Projection(path / "gate", embed, values)
            self.rate, self.step = by_head("rate", 1), by_head("step", 1)
        norm = NormSettings("rms", sizes.norm_epsilon)
        self.output_norm = Norm(path / "output_norm", ("head_dim", sizes.value_dim), norm)
        self.out = Projection(path / "out", values, embed)

    def _project(self, x: Array, scope: Scope) -> list[Array]:
        """What is convolved, the output's gate, and what gives each head's rate and step."""
        if not self.settings.fused:
            return [part.forward(x, scope) for part in (self.qkv, self.gate, self.rate, self.step)]
        key, values = self.sizes.key_dim, self._values // self.sizes.groups
        ends = [key, 2 * key, 2 * key + values]
        parts = jnp.split(self._grouped(self.qkvz.forward(x, scope)), ends, axis=-1)
        parts += jnp.split(self._grouped(self.rate_and_step.forward(x, scope)), 2, axis=-1)
        flat = [part.reshape(*x.shape[:2], -1) for part in parts]
        return [jnp.concatenate(flat[:3], axis=-1), *flat[3:]]

    def forward(
        self, x: Array, scope: Scope, context: Context, cache: Cache | None
    ) -> tuple[Array, Cache | None]:
        s, (qkv, gate, rate, step) = self.sizes, self._project(x, scope)
        qkv, cache = self.convolution.forward(qkv, scope, context, cache)
        query, key, value = jnp.split(jax.nn.silu(qkv), [self._keys, 2 * self._keys], axis=-1)
        steps, log_decay = self.decay.forward(step, scope)
        tokens = Tokens(
            (_unit(self._grouped(query)) * s.key_dim**-0.5).astype(x.dtype),
            _unit(self._grouped(key)).astype(x.dtype),
            self._grouped(value, s.value_dim),
            self._grouped(steps * log_decay),
            self._grouped(jax.nn.sigmoid(rate.astype(jnp.float32))),
            context.positions == 0,
        )
        mixed, cache = self._recur(tokens, scope, context, cache)
        mixed = self.output_norm.forward(mixed, scope).reshape(gate.shape)
        return self.out.forward(mixed * jax.nn.silu(gate), scope), cache


def _unit(x: Array) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)


class Mamba(_Recurrent):
    """Its `B` is the key here, and its `C` the query."""

    has_delta_rule = False

    def __init__(self, path: LayerPath, width: int, settings: MambaSettings) -> None:
        super().__init__(path, width, sizes := settings.sizes)
        self.settings, embed, values = settings, ("embed", width), ("heads", self._values)
        outputs = "heads", self._values + self._channels + sizes.heads
        self.inputs = Projection(path / "inputs", embed, outputs, settings.bias)
        self.skip = Scale(path / "skip", ("decays", sizes.heads))
        self.output_norm = Scale(path / "output_norm", values)
        self.out = Projection(path / "out", values, embed, settings.bias)
        if settings.depth:
            bound = (self._values * settings.depth) ** -0.5
            start = functools.partial(jax.random.uniform, minval=-bound, maxval=bound)
            self.out.kernel.start = start

    def forward(
        self, x: Array, scope: Scope, context: Context, cache: Cache | None
    ) -> tuple[Array, Cache | None]:
        s, values = self.sizes, self._values
        ends = [values, values + self._channels]
        gate, convolved, step = jnp.split(self.inputs.forward(x, scope), ends, axis=-1)
        convolved, cache = self.convolution.forward(convolved, scope, context, cache)
        value, key, query = jnp.split(jax.nn.silu(convolved), [values, values + self._keys], -1)
        steps, log_decay = self.decay.forward(step, scope)
        steps, value = (
            jnp.clip(steps, *self.settings.step_limits),
            self._grouped(value, s.value_dim),
        )
        tokens = Tokens(
            self._grouped(query),
            self._grouped(key),
            (value * self._grouped(steps, 1)).astype(x.dtype),
            self._grouped(steps * log_decay),
            None,
            context.positions == 0,
        )
        mixed, cache = self._recur(tokens, scope, context, cache)
        mixed += value * scope.read(self.skip.scale, "float32").reshape(s.groups, -1, 1)
        gated = self._grouped(mixed) * self._grouped(jax.nn.silu(gate))
        normed = normalised(gated, s.norm_epsilon).reshape(gate.shape)
        return self.out.forward(
            self.output_norm.forward(normed, scope).astype(x.dtype), scope
        ), cache
