"""The frozen ViT and audio spectrogram transformer, which turn patches into features."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from kerasft.modeling.layer import Layer
from kerasft.modeling.norm import Norm, NormSettings
from kerasft.modeling.paths import LayerPath
from kerasft.modeling.projection import Projection
from kerasft.modeling.scope import Scope
from kerasft.modeling.settings import Activation
from kerasft.modeling.unified_io import stacks
from kerasft.modeling.unified_io.settings import Transformer

# The features after this many blocks are used too.
EARLY_BLOCKS = 2
_PATCH = 16 * 16
_PICTURE_PLACES, _SOUND_PLACES = 14, 512


class Tower(Layer):
    def __init__(
        self, path: LayerPath, sizes: Transformer, epsilon: float, activation: Activation
    ) -> None:
        super().__init__(path)
        settings = sizes, NormSettings("layer", epsilon), activation
        self.blocks, self.blocks_2 = (
            stacks.stack((path / "blocks").stacking(numbers), *settings, attention_bias=True)
            for numbers in (range(EARLY_BLOCKS), range(EARLY_BLOCKS, sizes.depth))
        )

    def forward(
        self, patches: Array, mask: Array, grid: tuple[int, int], scope: Scope
    ) -> tuple[Array, Array]:
        """From `[views, patches, values]`, row by row, to their last and their early features."""
        x = self._embed(patches.astype(scope.dtype), grid, scope)
        leading = x.shape[1] - mask.shape[1]
        visible = jnp.pad(mask, [(0, 0), (leading, 0)], constant_values=True)
        early = stacks.run(self.blocks, x, scope, visible)
        last = stacks.run(self.blocks_2, early, scope, visible)
        return jax.lax.stop_gradient((last[:, leading:], early[:, leading:]))

    def _embed(self, patches: Array, grid: tuple[int, int], scope: Scope) -> Array:
        """With the class tokens first."""
        raise NotImplementedError


class PictureTower(Tower):
    """CLIP's ViT, whose positions are stretched to the grid."""

    def __init__(self, path: LayerPath, sizes: Transformer) -> None:
        super().__init__(path, sizes, 1e-5, "gelu")
        embed, places = ("embed", sizes.width), {"places": 1 + _PICTURE_PLACES**2}
        self.patches = Projection(path / "patches", ("pixels", 3 * _PATCH), embed)
        self.class_embedding = self.new_weight("class_embedding", dict([embed]))
        self.positional_embedding = self.new_weight("positional_embedding", places | dict([embed]))
        self.norm = Norm(path / "norm", embed, NormSettings("layer", 1e-5))

    def _embed(self, patches: Array, grid: tuple[int, int], scope: Scope) -> Array:
        table = scope.read(self.positional_embedding, "float32")
        square = table[1:].reshape(_PICTURE_PLACES, _PICTURE_PLACES, -1)
        places = jax.image.resize(square, (*grid, table.shape[1]), "bicubic")
        x = self.patches.forward(patches, scope) + places.reshape(math.prod(grid), -1)
        first = scope.read(self.class_embedding, "float32") + table[:1]
        return self.norm.forward(_after(first, x), scope).astype(scope.dtype)


class SoundTower(Tower):
    """Its grid is moments by bands, and its positions are numbered the other way round."""

    def __init__(self, path: LayerPath, sizes: Transformer) -> None:
        super().__init__(path, sizes, 1e-6, "gelu_tanh")
        embed, places = ("embed", sizes.width), {"places": 2 + _SOUND_PLACES}
        self.patches = Projection(path / "patches", ("pixels", _PATCH), embed, bias=True)
        self.cls_token = self.new_weight("cls_token", dict([embed]))
        self.dist_token = self.new_weight("dist_token", dict([embed]))
        self.positional_embedding = self.new_weight("positional_embedding", places | dict([embed]))

    def _embed(self, patches: Array, grid: tuple[int, int], scope: Scope) -> Array:
        table, count = scope.read(self.positional_embedding), math.prod(grid)
        places = table[2 : 2 + count].reshape(*grid[::-1], -1).swapaxes(0, 1).reshape(count, -1)
        first = jnp.stack([scope.read(self.cls_token), scope.read(self.dist_token)]) + table[:2]
        return _after(first, self.patches.forward(patches, scope) + places)


def _after(first: Array, x: Array) -> Array:
    return jnp.concatenate([jnp.broadcast_to(first, (len(x), *first.shape)), x], 1)
