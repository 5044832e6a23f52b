"""The feed-forward layer, gated or plain."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from kerasft.modeling.cost import Conditions, Cost
from kerasft.modeling.layer import HIDDEN, Layer
from kerasft.modeling.paths import LayerPath
from kerasft.modeling.projection import Projection
from kerasft.modeling.scope import Scope
from kerasft.modeling.settings import Activation, Clamp

ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}


class FeedForward(Protocol):
    """What a block does to each token alone."""

    # Whether it normalises its input itself, so that the block must not.
    has_input_norm: bool

    def parts(self) -> list[Layer]:
        """The layers that hold its weights, which the block takes as its own."""

    def routed(self, x: Array, scope: Scope, static_loops: bool) -> tuple[Array, Array | None]:
        """The output; and with experts, each token's choices and shares, `[..., 2, experts]`."""

    def cost(self, conditions: Conditions) -> Cost: ...


@dataclass(frozen=True)
class MLPSettings:
    inner_width: int
    activation: Activation
    gated: bool = True
    # Whether one projection gives both the gate and what it gates.
    fused: bool = False
    bias: bool = False
    dropout: float = 0.0
    # Makes it gpt-oss's SwiGLU, whose one projection gives a gate and what it gates in turn.
    clamp: Clamp | None = None


class MLP(Layer):
    has_input_norm = False
    linear: ClassVar[type[Projection]] = Projection

    def __init__(self, path: LayerPath, width: int, settings: MLPSettings) -> None:
        super().__init__(path)
        self.settings = s = settings
        outer, inner = ("embed", width), ("mlp", s.inner_width)
        if s.fused:
            self.gate_up = self.linear(path / "gate_up", outer, ("mlp", 2 * s.inner_width), s.bias)
        else:
            if s.gated:
                self.gate = self.linear(path / "gate", outer, inner, s.bias)
            self.up = self.linear(path / "up", outer, inner, s.bias)
        self.down = self.linear(path / "down", inner, outer, s.bias)

    def forward(self, x: Array, scope: Scope) -> Array:
        inner = scope.dropout(self._inner(x, scope), self.settings.dropout, "inner")
        return self.down.forward(inner, scope)

    def _inner(self, x: Array, scope: Scope) -> Array:
        activation = ACTIVATIONS[self.settings.activation]
        if not self.settings.gated:
            return activation(self.up.forward(x, scope))
        if clamp := self.settings.clamp:
            both = self.gate_up.forward(x, scope).reshape(*x.shape[:-1], -1, 2)
            gate, up = jnp.minimum(both[..., 0], clamp.limit), both[..., 1]
            up = jnp.clip(up, -clamp.limit, clamp.limit)
            return gate * jax.nn.sigmoid(gate * clamp.sharpness) * (up + 1)
        if self.settings.fused:
            gate, up = jnp.split(self.gate_up.forward(x, scope), 2, axis=-1)
        else:
            up, gate = self.up.forward(x, scope), self.gate.forward(x, scope)
        return activation(gate) * up

    def parts(self) -> list[Layer]:
        return [self]

    def routed(self, x: Array, scope: Scope, static_loops: bool) -> tuple[Array, None]:
        return self._by_tiles(x, scope) if scope.mlp_tiles > 1 else self.forward(x, scope), None

    def _by_tiles(self, x: Array, scope: Scope) -> Array:
        """A part of each device's stretch of the rows at a time, in the backward pass too."""
        (rows, length, width), count = x.shape, scope.mlp_tiles
        constrain, stretches = scope.distribution.constrain, scope.distribution.shape.sequence
        parts = x.reshape(rows, math.gcd(length, stretches), -1, width)
        padded = jnp.pad(parts, [(0, 0), (0, 0), (0, -parts.shape[2] % count), (0, 0)])

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def of_tile(given: tuple[Array, Array]) -> Array:
            number, tile = given
            return constrain(self.forward(constrain(tile, HIDDEN), scope.for_tile(number)), HIDDEN)

        tiles = jnp.moveaxis(padded.reshape(*parts.shape[:2], count, -1, width), 2, 0)
        found = jax.lax.map(of_tile, (jnp.arange(count), tiles.reshape(count, rows, -1, width)))
        found = jnp.moveaxis(found.reshape(tiles.shape), 0, 2).reshape(padded.shape)
        return found[:, :, : parts.shape[2]].reshape(x.shape)

    def cost(self, conditions: Conditions) -> Cost:
        inner, gated = self.settings.inner_width / conditions.mesh.tensor, self.settings.gated
        live = (5 + 2 * gated + conditions.has_lora) * inner / conditions.mlp_tiles
        return Cost(kept=(1 + gated) * inner, live=live)
