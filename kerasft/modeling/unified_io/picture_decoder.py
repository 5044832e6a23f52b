"""The decoder of a convolutional VQGAN (Esser et al., 2021): from codes to pixels."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from kerasft.modeling.layer import Layer
from kerasft.modeling.paths import LayerPath, Role
from kerasft.modeling.scope import Scope
from kerasft.modeling.unified_io.settings import CODE_GRIDS, PictureCodes, Stage

_GROUPS = 32


class Convolution(Layer):
    """Its kernel is as PyTorch stores one. Pictures are `[pictures, height, width, channels]`."""

    def __init__(self, path: LayerPath, inputs: int, outputs: int, size: int) -> None:
        super().__init__(path)
        shape = {"outputs": outputs, "inputs": inputs, "height": size, "width": size}
        self.weight = self.new_weight("weight", shape)
        self.bias = self.new_weight("bias", {"outputs": outputs}, Role.BIAS)

    def forward(self, x: Array, scope: Scope) -> Array:
        layouts, kernel = ("NHWC", "OIHW", "NHWC"), scope.read(self.weight)
        y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layouts)
        return y + scope.read(self.bias)


class GroupNorm(Layer):
    def __init__(self, path: LayerPath, channels: int) -> None:
        super().__init__(path)
        self.scale = self.new_weight("scale", {"channels": channels}, Role.NORM)
        self.scale.start = lambda _, shape: jnp.ones(shape)
        self.bias = self.new_weight("bias", {"channels": channels}, Role.BIAS)

    def forward(self, x: Array, scope: Scope) -> Array:
        y = x.reshape(len(x), -1, _GROUPS, x.shape[-1] // _GROUPS)
        y -= y.mean((1, 3), keepdims=True)
        y *= lax.rsqrt(jnp.square(y).mean((1, 3), keepdims=True) + 1e-6)
        return y.reshape(x.shape) * scope.read(self.scale) + scope.read(self.bias)


class PictureDecoder(Layer):
    def __init__(self, path: LayerPath, settings: PictureCodes) -> None:
        super().__init__(path)
        self._stages = tuple(settings.stages())
        first, last, latent = self._stages[0], self._stages[-1], settings.latent_channels
        shape = {"codes": settings.codes, "features": settings.code_width}
        self.codebook = self.new_weight("codebook", shape)
        self.from_codes = Convolution(path / "from_codes", settings.code_width, latent, 1)
        self.conv_in = Convolution(path / "conv_in", latent, first.inputs, 3)
        for stage in self._stages:
            for part in stage.parts:
                name = f"{stage.name}_{part}"
                setattr(self, name, _new_part(path / name, stage, part))
        self.norm_out = GroupNorm(path / "norm_out", last.outputs)
        self.conv_out = Convolution(path / "conv_out", last.outputs, 3, 3)

    def forward(self, codes: Array, scope: Scope) -> Array:
        """From `[pictures, codes]` to `[pictures, 256, 256, 3]`, from 0 to 1."""
        x = scope.read(self.codebook)[codes.reshape(-1, *CODE_GRIDS["picture"])]
        x = self.conv_in.forward(self.from_codes.forward(x, scope), scope)
        for stage in self._stages:
            x = self._through(stage, x, scope)
        x = self.conv_out.forward(jax.nn.silu(self.norm_out.forward(x, scope)), scope)
        return jnp.clip((x + 1) / 2, 0, 1)

    def _through(self, stage: Stage, x: Array, scope: Scope) -> Array:
        def part(name: str, y: Array) -> Array:
            layer: Convolution | GroupNorm = getattr(self, f"{stage.name}_{name}")
            return layer.forward(y, scope)

        if stage.kind == "upsample":
            return part("conv", x.repeat(2, 1).repeat(2, 2))
        if stage.kind == "attn":
            normed, channels = part("norm", x), x.shape[-1]
            query, key, value = (part(name, normed).reshape(len(x), -1, channels) for name in "qkv")
            shares = jax.nn.softmax(query @ key.swapaxes(1, 2) * channels**-0.5)
            return x + part("proj_out", (shares @ value).reshape(x.shape))
        y = part("conv1", jax.nn.silu(part("norm1", x)))
        y = part("conv2", jax.nn.silu(part("norm2", y)))
        return y + (x if stage.inputs == stage.outputs else part("nin_shortcut", x))


def _new_part(path: LayerPath, stage: Stage, part: str) -> Layer:
    inputs = stage.outputs if part.endswith("2") else stage.inputs
    if part.startswith("norm"):
        return GroupNorm(path, inputs)
    return Convolution(path, inputs, stage.outputs, 3 if part.startswith("conv") else 1)
