"""The decoder of a ViT-VQGAN (Yu et al., 2022): from codes to a log-mel spectrogram."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from kerasft.modeling.layer import Layer
from kerasft.modeling.norm import Norm, NormSettings
from kerasft.modeling.paths import LayerPath
from kerasft.modeling.projection import Projection
from kerasft.modeling.scope import Scope
from kerasft.modeling.unified_io import stacks
from kerasft.modeling.unified_io.settings import CODE_GRIDS, SoundCodes

_NORM = NormSettings("layer", 1e-6)
_PATCH = 8
# Of the logarithm of the power in AudioSet, by which its targets were normalised.
_MEAN, _SPREAD = -5.0945, 3.8312


class SoundDecoder(Layer):
    def __init__(self, path: LayerPath, settings: SoundCodes) -> None:
        super().__init__(path)
        sizes, features = settings.blocks, ("features", settings.code_width)
        embed = "embed", sizes.width
        self.codebook = self.new_weight("codebook", {"codes": settings.codes} | dict([features]))
        self.from_codes = Projection(path / "from_codes", features, embed)
        numbers = range(sizes.depth)
        self.blocks = stacks.stack((path / "blocks").stacking(numbers), sizes, _NORM, "relu")
        self.final_norm = Norm(path / "final_norm", embed, _NORM)
        # A transposed convolution's kernel, as PyTorch stores one. Its patches do not overlap.
        patch = {"outputs": 1, "height": _PATCH, "width": _PATCH}
        self.to_patches = self.new_weight("to_patches", dict([embed]) | patch)

    def forward(self, codes: Array, scope: Scope) -> Array:
        """From `[sounds, codes]`, a moment's together, to `[sounds, 128 bands, 256 frames]`."""
        bands, moments = CODE_GRIDS["sound"]
        codes = codes.reshape(-1, moments, bands).swapaxes(1, 2).reshape(codes.shape)
        x = self.from_codes.forward(stacks.unit_length(scope.read(self.codebook)[codes]), scope)
        x += _positions(bands, moments, x.shape[-1])
        x = stacks.run(self.blocks, x, scope, jnp.ones(codes.shape, bool))
        x = self.final_norm.forward(x, scope).reshape(len(x), bands, moments, -1)
        patches = jnp.einsum("sbmw,wij->sbimj", x, scope.read(self.to_patches)[:, 0])
        return patches.reshape(len(x), bands * _PATCH, moments * _PATCH) * _SPREAD + _MEAN


def _positions(rows: int, columns: int, width: int) -> NDArray[np.float32]:
    """The sines and the cosines of each patch's column, and then those of its row."""
    frequencies = 10_000.0 ** -(np.arange(width // 4) / (width // 4))
    places = np.divmod(np.arange(rows * columns), columns)[::-1]
    waves = [wave(np.outer(own, frequencies)) for own in places for wave in (np.sin, np.cos)]
    return np.concatenate(waves, 1).astype(np.float32)
