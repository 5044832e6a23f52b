"""A linear layer in floats or quantized, with PEFT's LoRA or DoRA beside it."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from kerasft._internal import private_keras
from kerasft.modeling.layer import Layer
from kerasft.modeling.lora import Lora
from kerasft.modeling.paths import LayerPath, Role
from kerasft.modeling.scope import Scope
from kerasft.modeling.weights import Quantization, Values, Weight
from kerasft.ops.quantization import Scheme
from kerasft.ops.widening import widen

# The name under which matrix products can be kept from rematerialisation.
PRODUCT = "projection_product"
_ORDER = ("kernel", "scales", "bias", "lora_a", "lora_b", "lora_magnitude")


class Projection(private_keras.OwnQuantize, Layer):
    """A linear layer that LoRA can adapt and `quantize` can quantize. Call `forward(x, scope)`.

    Args:
        inputs, outputs: Each an axis name and its size. `embed` is the hidden state's, and the
            mesh's tensor axis splits `mlp` and `heads`.

    Example:
        self.up = kerasft.layers.Projection(path / "up", ("embed", width), ("mlp", 2 * width))
    """

    def __init__(
        self, path: LayerPath, inputs: tuple[str, int], outputs: tuple[str, int], bias: bool = False
    ) -> None:
        super().__init__(path)
        self._inputs, self._outputs = inputs, dict([outputs])
        scheme = path.scheme if path.takes(path.scheme) else None
        shape = self._quantized_shapes(scheme)[0] if scheme else dict([inputs, outputs])
        is_narrow = not scheme and path.is_narrow and path.is_quantizable
        dtype = scheme.dtype if scheme else "bfloat16" if is_narrow else None
        self.kernel = self.new_weight("kernel", shape, Role.KERNEL, dtype)
        self.kernel.is_narrow = is_narrow
        if scheme:
            self._add_scales(scheme)
        self.bias = self.new_weight("bias", self._outputs, Role.BIAS) if bias else None
        self.lora: Lora | None = None

    @property
    def weights(self) -> list[Weight]:
        """`set_weights` goes by position, so that must not depend on what was added first."""
        return sorted(super().weights, key=lambda weight: _ORDER.index(weight.name))

    def _quantized_shapes(self, scheme: Scheme) -> list[dict[str, int]]:
        """The kernel's and the scales'."""
        axis, size = self._inputs
        axis = "quantized_embed" if axis == "embed" else axis
        return [{axis: rows} | self._outputs for rows in scheme.rows(size)]

    def _add_scales(self, scheme: Scheme) -> None:
        shape = self._quantized_shapes(scheme)[1]
        self.scales = self.new_weight("scales", shape, Role.SCALES, scheme.scales_dtype)
        self.kernel.axes = self.scales.axes
        self.kernel.hold_quantized(Quantization(scheme, self.scales, self._inputs[1]))

    def quantize(self, scheme: Scheme) -> None:
        floats = self.kernel.value
        self._add_scales(scheme)
        self.kernel.encode(floats.__getitem__)

    def load_own_variables(self, store: Any) -> None:
        """One scale for each output is the same as that scale for each group of its inputs."""
        given = {name: store[name] for name in list(store.keys())}
        if self.kernel.quantization and "scales" in given and given["scales"].shape[-2] == 1:
            given["scales"] = np.repeat(given["scales"][...], self.scales.shape[-2], -2)
        super().load_own_variables(given)

    def add_lora(self, lora: Lora, modules: Sequence[str], seed: int, scope: Scope) -> None:
        """Starts as PEFT does: A uniform within one over the root of the inputs, and B zero.

        `modules` names this layer in each block. Their factors are stacked at the highest rank.
        """
        ranks = np.array([lora.size_of(module)[0] for module in modules])
        if not ranks.any():
            return
        self.lora, rank = lora, {"rank": int(ranks.max())}
        scales = np.array([lora.scale_of(module) / lora.scale for module in modules], np.float32)
        shares = scales[:, None, None] * (np.arange(ranks.max()) < ranks[:, None, None])
        self._shares = (
            None if (shares == 1).all() else shares.reshape(*self.kernel.shape[:-2], 1, -1)
        )
        self.lora_a = self.new_weight("lora_a", dict([self._inputs]) | rank, Role.ADAPTER)
        self.lora_b = self.new_weight("lora_b", rank | self._outputs, Role.ADAPTER)
        bound = 1 / math.sqrt(self._inputs[1])
        random = np.random.default_rng([seed, zlib.crc32(self.layer_path.key.encode())])
        start = np.asarray(random.uniform(-bound, bound, self.lora_a.shape), np.float32)
        self.lora_a.fill(start.__getitem__)
        if lora.use_dora:
            norms = jax.jit(lambda values: self._norms(scope, values | self._shared_out(values)))
            found = norms({weight.key: weight.value for weight in self.weights})
            self.lora_magnitude = self.new_weight("lora_magnitude", self._outputs, Role.ADAPTER)
            self.lora_magnitude.become(found)

    def gains(self, scope: Scope) -> Values:
        """What stands in for weights in `forward`, such as DoRA's magnitudes over its norms."""
        if not self.lora:
            return {}
        found = self._shared_out(scope.values)
        if self.lora.use_dora:
            key = self.lora_magnitude.key
            found[key] = scope.values[key] / self._norms(scope, {**scope.values, **found})
            if self._shares is not None:
                found[key] = jnp.where(self._shares.any(-1), found[key], 1)
        return found

    def _shared_out(self, values: Values) -> dict[str, Array]:
        """A, with each block's own scale, and with zeros past its own rank."""
        key = self.lora_a.key
        return {} if self._shares is None else {key: values[key] * self._shares}

    def _norms(self, scope: Scope, values: Values) -> Array:
        """Of each output's adapted weights, block by block. As in PEFT, they pass no gradient."""

        def of_block(values: Values) -> Array:
            assert self.lora
            own = replace(scope, values=values, dtype="float32")
            change = own.read(self.lora_a) @ own.read(self.lora_b) * self.lora.scale
            return jnp.linalg.norm(self._matrix(own) + change, axis=0)

        values = {weight.key: values[weight.key] for weight in self.weights}
        values = jax.lax.stop_gradient(values)
        return jax.lax.map(of_block, values) if self.layer_path.blocks else of_block(values)

    def _matrix(self, scope: Scope) -> Array:
        """It is gathered, and then dequantized. The backward pass does that again."""
        read = {weight.key: scope.read(weight) for weight in self.kernel.with_scales()}
        return self.kernel.decoded(read, scope.is_local).astype(scope.dtype)

    def forward(self, x: Array, scope: Scope) -> Array:
        matrix = self._matrix(scope)
        y = _product(x, matrix, self.kernel, scope, matrix.shape[1] > matrix.shape[0])
        if lora := self.lora:
            dropped = scope.dropout(x, lora.dropout, self.layer_path.key)
            low = _product(dropped, scope.read(self.lora_a), self.lora_a, scope, widens=False)
            low = checkpoint_name(low * lora.scale, PRODUCT)
            change = _product(low, scope.read(self.lora_b), self.lora_b, scope, widens=True)
            if lora.use_dora:
                adapted = checkpoint_name(
                    (y if dropped is x else dropped @ matrix) + change, PRODUCT
                )
                # In bfloat16 a gain near one would round to it.
                change += (scope.read(self.lora_magnitude, "float32") - 1).astype(x.dtype) * adapted
        if self.bias is not None:
            y += scope.read(self.bias)
        return checkpoint_name(y + change if lora else y, PRODUCT)


def _product(x: Array, matrix: Array, weight: Weight, scope: Scope, widens: bool) -> Array:
    if scope.is_host_driven and x.size == len(matrix) and x.size % 2 == 0:
        # XLA multiplies one vector on one core, and two halves of it on as many as it has.
        halves = x.reshape(2, 1, -1), matrix.reshape(2, -1, matrix.shape[1])
        y = jnp.matmul(*halves, preferred_element_type=jnp.float32).sum(0)
        return y.astype(x.dtype).reshape(*x.shape[:-1], -1)
    x = scope.beside(x, weight, -2)
    return scope.beside(widen(x, matrix) if widens else x @ matrix, weight, -1)
