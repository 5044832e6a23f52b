"""The tower of Qwen3-VL and Qwen3.5, which takes a picture of any size."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from kerasft.modeling.blocks import BlockSettings
from kerasft.modeling.layer import Layer
from kerasft.modeling.mlp import ACTIVATIONS, MLPSettings
from kerasft.modeling.norm import Norm, NormSettings
from kerasft.modeling.paths import LayerPath
from kerasft.modeling.projection import Projection
from kerasft.modeling.scope import Scope
from kerasft.modeling.towers.settings import TowerSpec
from kerasft.modeling.towers.tower import Parameter, PatchConvolution, Patches, Tower


class Merger(Layer):
    """An MLP on a cell's patches, end to end. They are normalised apart, or else together."""

    def __init__(self, path: LayerPath, spec: TowerSpec, norms_together: bool) -> None:
        super().__init__(path)
        joined, settings = spec.width * spec.merge**2, NormSettings("layer", spec.norm_epsilon)
        normed = "embed", joined if norms_together else spec.width
        self.norm = Norm(path / "norm", normed, settings)
        self.up = Projection(path / "up", ("embed", joined), ("mlp", joined), True)
        self.down = Projection(path / "down", ("mlp", joined), ("embed", spec.output_width), True)

    def forward(self, x: Array, scope: Scope) -> Array:
        x = self.norm.forward(x.reshape(*x.shape[:2], -1, self.norm.scale.shape[0]), scope)
        inner = self.up.forward(x.reshape(*x.shape[:2], -1), scope)
        return self.down.forward(ACTIVATIONS["gelu"](inner), scope)


class QwenTower(Tower):
    def __init__(self, path: LayerPath, spec: TowerSpec) -> None:
        super().__init__(path, spec)
        extent = {"frames": spec.frames, "y": spec.patch, "x": spec.patch}
        self.patches = PatchConvolution(path / "patches", spec.width, extent)
        shape = {"positions": spec.positions**2, "embed": spec.width}
        self.positions = Parameter(path / "positions", shape)
        block = BlockSettings(NormSettings("layer", spec.norm_epsilon))
        mlp = MLPSettings(spec.mlp_width, spec.activation, gated=False, bias=True)
        self.add_blocks(block, mlp, bias=True, output_bias=True, fused="queries first")
        self.merger = Merger(path / "merger", spec, norms_together=False)
        for name in (f"merger_{number}" for number in spec.deepstack):
            setattr(self, name, Merger(path / name, spec, norms_together=True))

    def embed(self, pixels: Array, patches: Patches, scope: Scope) -> Array:
        """The learned positions are stretched over the view, from corner to corner."""
        table, side = self.positions.read(scope, "float32"), self.spec.positions
        taps = self._taps(patches.y, patches.height), self._taps(patches.x, patches.width)
        places = sum(
            table[y * side + x] * (down * across)[..., None]
            for (y, down), (x, across) in itertools.product(*taps)
        )
        return self.patches.forward(pixels, scope) + jnp.asarray(places, scope.dtype)

    def _taps(self, place: Array, size: Array) -> list[tuple[Array, Array]]:
        """The two nearest positions along one axis, each with its share."""
        last, gaps = self.spec.positions - 1, jnp.maximum(size - 1, 1)
        before, rest = jnp.divmod(place * last, gaps)
        return [
            (before.clip(max=last), 1 - rest / gaps),
            ((before + 1).clip(max=last), rest / gaps),
        ]

    def rotary_positions(self, patches: Patches) -> tuple[Array, Array]:
        return patches.y, patches.x

    def project(self, states: Sequence[Array], scope: Scope) -> list[Array]:
        taken = zip(sorted(self.spec.deepstack), states, strict=False)
        earlier = [getattr(self, f"merger_{number}").forward(x, scope) for number, x in taken]
        return [self.merger.forward(states[-1], scope), *earlier]
