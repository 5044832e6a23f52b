"""SigLIP, with Gemma 3's projector or with SmolVLM's."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from kerasft.modeling.blocks import BlockSettings
from kerasft.modeling.mlp import MLPSettings
from kerasft.modeling.norm import Norm, NormSettings
from kerasft.modeling.paths import LayerPath
from kerasft.modeling.projection import Projection
from kerasft.modeling.scope import Scope
from kerasft.modeling.towers.settings import TowerSpec
from kerasft.modeling.towers.tower import Parameter, PatchConvolution, Patches, Tower


class Siglip(Tower):
    def __init__(self, path: LayerPath, spec: TowerSpec) -> None:
        super().__init__(path, spec)
        norm, side = NormSettings("layer", spec.norm_epsilon), spec.patch
        self.patches = PatchConvolution(path / "patches", spec.width, {"y": side, "x": side})
        shape = {"positions": spec.positions**2, "embed": spec.width}
        self.positions = Parameter(path / "positions", shape)
        mlp = MLPSettings(spec.mlp_width, spec.activation, gated=False, bias=True)
        self.add_blocks(BlockSettings(norm), mlp, bias=True, output_bias=True)
        self.final_norm = Norm(path / "final_norm", ("embed", spec.width), norm)

    def embed(self, pixels: Array, patches: Patches, scope: Scope) -> Array:
        y, x = self.position(patches.y, patches.height), self.position(patches.x, patches.width)
        places = self.positions.read(scope)[y * self.spec.positions + x]
        return self.patches.forward(pixels, scope) + places

    def position(self, place: Array, size: Array) -> Array:
        return place


class Gemma3Tower(Siglip):
    """A cell is the mean of its patches."""

    def __init__(self, path: LayerPath, spec: TowerSpec) -> None:
        super().__init__(path, spec)
        norm = NormSettings("rms", spec.norm_epsilon, 1.0)
        self.projector_norm = Norm(path / "projector_norm", ("embed", spec.width), norm)
        shape = {"features": spec.width, "embed": spec.output_width}
        self.projector = Parameter(path / "projector", shape)

    def project(self, states: Sequence[Array], scope: Scope) -> list[Array]:
        pooled = self.final_norm.forward(states[-1], scope).mean(2)
        return [self.projector_norm.forward(pooled, scope) @ self.projector.read(scope)]


class SmolVLMTower(Siglip):
    """A cell is its patches, end to end."""

    def __init__(self, path: LayerPath, spec: TowerSpec) -> None:
        super().__init__(path, spec)
        inputs = "features", spec.width * spec.merge**2
        self.projector = Projection(path / "projector", inputs, ("embed", spec.output_width))

    def position(self, place: Array, size: Array) -> Array:
        """A tile of any size spans all the positions. This rounds as transformers does."""
        step = 1 / self.spec.positions
        edges = (step + step * np.arange(self.spec.positions - 1)).astype(np.float32)
        # As a table, since the compiler would turn a product with a reciprocal into a division.
        steps = 1 / np.arange(math.isqrt(place.shape[1]) + 1, dtype=np.float32).clip(1)
        return ((place * jnp.asarray(steps)[size])[..., None] >= edges).sum(-1)

    def project(self, states: Sequence[Array], scope: Scope) -> list[Array]:
        x = self.final_norm.forward(states[-1], scope)
        return [self.projector.forward(x.reshape(*x.shape[:2], -1), scope)]
