"""Gemma 4's tower, whose blocks are like its decoder's."""

from collections.abc import Sequence
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from kerasft.modeling.attention import Attention, Heads
from kerasft.modeling.blocks import BlockSettings
from kerasft.modeling.layer import Layer
from kerasft.modeling.mlp import MLP, MLPSettings
from kerasft.modeling.norm import NormSettings, normalised
from kerasft.modeling.paths import LayerPath, Role
from kerasft.modeling.projection import Projection
from kerasft.modeling.scope import Scope
from kerasft.modeling.towers.settings import TowerSpec
from kerasft.modeling.towers.tower import Parameter, PatchAttention, Patches, Tower
from kerasft.modeling.weights import Weight


class Limits(Layer):
    """The least and the most that a value may be."""

    def __init__(self, path: LayerPath) -> None:
        super().__init__(path)
        self.least = self.new_weight("least", {}, Role.BUFFER)
        self.most = self.new_weight("most", {}, Role.BUFFER)

    def forward(self, x: Array, scope: Scope) -> Array:
        return jnp.clip(x, *(scope.values[w.key].astype(x.dtype) for w in (self.least, self.most)))


class ClippedProjection(Projection):
    def __init__(
        self, path: LayerPath, inputs: tuple[str, int], outputs: tuple[str, int], bias: bool = False
    ) -> None:
        super().__init__(path, inputs, outputs, bias)
        self.before, self.after = Limits(path / "before"), Limits(path / "after")

    def forward(self, x: Array, scope: Scope) -> Array:
        return self.after.forward(super().forward(self.before.forward(x, scope), scope), scope)

    @property
    def weights(self) -> list[Weight]:
        return sorted(super(Projection, self).weights, key=lambda weight: weight.key)


class _Attention(PatchAttention):
    """Each half of a head turns by one axis. Reordered alike, queries and keys turn as usual."""

    def _project(self, x: Array, seen: Array, scope: Scope) -> Heads:
        heads = super()._project(x, seen, scope)
        query, key = (
            each.reshape(*each.shape[:3], 2, 2, -1).swapaxes(3, 4).reshape(each.shape)
            for each in (heads.query, heads.key)
        )
        return heads._replace(query=query, key=key)


class _ClippedAttention(_Attention):
    linear = ClippedProjection


class _ClippedMLP(MLP):
    linear = ClippedProjection


class Gemma4Tower(Tower):
    attention: ClassVar[type[Attention]] = _Attention

    def __init__(self, path: LayerPath, spec: TowerSpec) -> None:
        super().__init__(path, spec)
        embed, norm = ("embed", spec.width), NormSettings("rms", spec.norm_epsilon)
        self.patches = Projection(path / "patches", ("pixels", 3 * spec.patch**2), embed)
        shape = {"axes": 2, "positions": spec.positions, "embed": spec.width}
        self.positions = Parameter(path / "positions", shape)
        block, mlp = (
            BlockSettings(norm, output_norms=True),
            MLPSettings(spec.mlp_width, spec.activation),
        )
        self.add_blocks(block, mlp, query_scale=1.0, key_norm=norm, value_norm=True)
        if spec.standardizes:
            self.shift = Parameter(path / "shift", dict([embed]), Role.BUFFER)
            self.scale = Parameter(path / "scale", dict([embed]), Role.BUFFER)
        inputs = "features", spec.width
        self.projector = Projection(path / "projector", inputs, ("embed", spec.output_width))

    def embed(self, pixels: Array, patches: Patches, scope: Scope) -> Array:
        pixels = jnp.moveaxis(2 * pixels - 1, 2, -1).reshape(*pixels.shape[:2], -1)
        across, down = self.positions.read(scope)
        return self.patches.forward(pixels, scope) + across[patches.x] + down[patches.y]

    def rotary_positions(self, patches: Patches) -> tuple[Array, Array]:
        return patches.x, patches.y

    def project(self, states: Sequence[Array], scope: Scope) -> list[Array]:
        x = states[-1].mean(2, dtype=jnp.float32) * self.spec.width**0.5
        if self.spec.standardizes:
            x = (x - self.shift.read(scope, "float32")) * self.scale.read(scope, "float32")
        x = normalised(x, self.spec.norm_epsilon).astype(scope.dtype)
        return [self.projector.forward(x, scope)]


class ClippedGemma4Tower(Gemma4Tower):
    attention, mlp = _ClippedAttention, _ClippedMLP
