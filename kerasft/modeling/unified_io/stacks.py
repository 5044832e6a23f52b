"""The short stacks of blocks that the towers, the resamplers and the sound decoder are made of."""

import math

import jax.numpy as jnp
from jax import Array

from kerasft.modeling import scans
from kerasft.modeling.attention import Attention, AttentionSettings
from kerasft.modeling.blocks import Block, BlockSettings, Carry
from kerasft.modeling.mixer import Cache, Context, EncoderOutputs
from kerasft.modeling.mlp import MLP, MLPSettings
from kerasft.modeling.norm import NormSettings
from kerasft.modeling.paths import LayerPath
from kerasft.modeling.scope import Scope
from kerasft.modeling.settings import Activation
from kerasft.modeling.unified_io.settings import Transformer
from kerasft.ops.attention.cached import attend_to_cache

_LARGEST_SCALE = math.log(100)


class WholeAttention(Attention):
    """Over a few hundred tokens that all see each other, or that all see the same others."""

    def __init__(
        self, path: LayerPath, width: int, settings: AttentionSettings, is_cosine: bool = False
    ) -> None:
        super().__init__(path, width, settings)
        self.logit_scale = None
        if is_cosine:
            self.logit_scale = self.new_weight("logit_scale", {"scales": settings.heads})
            self.logit_scale.start = lambda _, shape: jnp.full(shape, math.log(10))

    def forward(
        self, x: Array, scope: Scope, context: Context, cache: Cache | None
    ) -> tuple[Array, None]:
        assert context.encoder
        others, visible = context.encoder[:2]
        query, key, value, _ = self._project(x, x if others is None else others, scope)
        scale: Array | float = self.settings.query_scale
        if self.logit_scale is not None:
            query, key = unit_length(query), unit_length(key)
            logarithm = scope.read(self.logit_scale, "float32")
            scale = jnp.exp(jnp.minimum(logarithm, _LARGEST_SCALE))[:, None]
        query, keys = (query * scale).astype(x.dtype), key.astype(x.dtype).transpose(0, 2, 3, 1)
        mixed = attend_to_cache(query, keys, value.swapaxes(1, 2), visible[:, None])
        return self._combine(mixed, scope), None


def unit_length(x: Array) -> Array:
    """In float32. Zeros stay so, and pass a finite gradient."""
    x = x.astype(jnp.float32)
    return x / jnp.sqrt(jnp.maximum(jnp.square(x).sum(-1, keepdims=True), 1e-24))


def stack(
    path: LayerPath,
    sizes: Transformer,
    norm: NormSettings,
    activation: Activation,
    *,
    attention_bias: bool = False,
    has_key_norm: bool = False,
    is_cosine: bool = False,
) -> Block:
    """Its MLP has biases if its norms have."""
    width, head_dim = sizes.width, sizes.width // sizes.heads
    attention = AttentionSettings(
        sizes.heads,
        sizes.heads,
        head_dim,
        head_dim**-0.5,
        bias=attention_bias,
        output_bias=attention_bias,
        key_norm=norm if has_key_norm else None,
    )
    mlp = MLPSettings(sizes.mlp_width, activation, gated=False, bias=norm.kind == "layer")
    return Block(
        path,
        width,
        BlockSettings(norm),
        lambda block: WholeAttention(block / "attention", width, attention, is_cosine),
        lambda block: MLP(block / "mlp", width, mlp),
    )


def run(block: Block, x: Array, scope: Scope, visible: Array, others: Array | None = None) -> Array:
    """`visible` is true at those that are attended to: of the `others`, or else of `x`."""
    zeros = jnp.zeros(x.shape[:2], int)
    context = Context(zeros, zeros == 0, zeros, (), encoder=EncoderOutputs(others, visible))
    return scans.scan([block], Carry(x), scope, context, keep_products=False).x
