"""From a tower's features to the encoder's states, and the vectors that tell modalities apart."""

import jax.numpy as jnp
from jax import Array

from kerasft.modeling.layer import Layer
from kerasft.modeling.norm import Norm, NormSettings
from kerasft.modeling.paths import LayerPath
from kerasft.modeling.projection import Projection
from kerasft.modeling.scope import Scope
from kerasft.modeling.unified_io import stacks
from kerasft.modeling.unified_io.settings import Resampling

_NORM = NormSettings("rms", 1e-6)


class Modality(Layer):
    """Adds one vector to every token of its modality."""

    def __init__(self, path: LayerPath, width: int) -> None:
        super().__init__(path)
        self.modality_embedding = self.new_weight("modality_embedding", {"embed": width})

    def marked(self, x: Array, scope: Scope) -> Array:
        return x + scope.read(self.modality_embedding)


class PatchEmbedding(Modality):
    """A token for each patch."""

    def __init__(self, path: LayerPath, width: int, features: int) -> None:
        super().__init__(path, width)
        inputs = "features", 2 * features
        self.projection = Projection(path / "projection", inputs, ("embed", width))

    def forward(self, last: Array, early: Array, mask: Array, scope: Scope) -> Array:
        both = jnp.concatenate([last, early], -1)
        return self.marked(self.projection.forward(both, scope), scope)


class HistoryEmbedding(Modality):
    """A token for each of a perceiver's latents."""

    def __init__(self, path: LayerPath, width: int, features: int, settings: Resampling) -> None:
        super().__init__(path, width)
        sizes, inner = settings.blocks, ("embed", settings.blocks.width)
        self.before = Projection(path / "before", ("features", features), inner)
        self.context_norm = Norm(path / "context_norm", inner, _NORM)
        self.latents = self.new_weight("latents", {"latents": settings.latents} | dict([inner]))
        self.blocks = stacks.stack(
            (path / "blocks").stacking(range(sizes.depth)),
            sizes,
            _NORM,
            "gelu",
            has_key_norm=settings.has_key_norm,
            is_cosine=settings.is_cosine,
        )
        self.final_norm = Norm(path / "final_norm", inner, _NORM)
        self.after = Projection(path / "after", ("features", sizes.width), ("embed", width))

    def forward(self, last: Array, early: Array, mask: Array, scope: Scope) -> Array:
        seen = self.context_norm.forward(self.before.forward(last, scope), scope)
        x = jnp.broadcast_to(scope.read(self.latents), (len(seen), *self.latents.shape))
        x = self.final_norm.forward(stacks.run(self.blocks, x, scope, mask, seen), scope)
        return self.marked(self.after.forward(x, scope), scope)
