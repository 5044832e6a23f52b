"""Builds a decoder's vision tower, and puts what that sees among the decoder's tokens."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from kerasft.modeling.layer import HIDDEN
from kerasft.modeling.mixer import Context
from kerasft.modeling.paths import TOWER, LayerPath
from kerasft.modeling.scope import Scope
from kerasft.modeling.towers import gemma4, qwen, siglip
from kerasft.modeling.towers.settings import TowerSpec
from kerasft.modeling.towers.tower import Tower
from kerasft.ops.attention.by_head import ByHead
from kerasft.planning.hardware import Hardware

_TOWERS: dict[str, type[Tower]] = {
    "gemma3": siglip.Gemma3Tower,
    "gemma4": gemma4.Gemma4Tower,
    "qwen": qwen.QwenTower,
    "smolvlm": siglip.SmolVLMTower,
}


def new_tower(spec: TowerSpec, dtype: str) -> Tower:
    """It is frozen, and no scheme quantizes it."""
    kind = gemma4.ClippedGemma4Tower if spec.clips else _TOWERS[spec.kind]
    tower = kind(LayerPath(TOWER, TOWER, dtype).in_floats(), spec)
    for weight in tower.weights:
        weight.trainable = False
    return tower


def table_ids(tower: Tower, ids: Array, context: Context) -> Array:
    """Those that the decoder looks up. The picture token may be past the end of its tables."""
    assert context.pictures
    return jnp.where(_as_long(context.pictures.sources, ids) > 0, tower.spec.padding_id, ids)


def with_pictures(
    tower: Tower, x: Array, scope: Scope, context: Context, hardware: Hardware
) -> tuple[Array, Context]:
    """The tokens' states with the tower's for each cell, and what the blocks must know of them."""
    pictures, spec = context.pictures, tower.spec
    assert pictures
    sources = _as_long(pictures.sources, x)[..., None]

    def among(tokens: Array, text: Array | int) -> Array:
        own = jnp.take_along_axis(tokens, jnp.maximum(sources - 1, 0), axis=1)
        return scope.distribution.constrain(jnp.where(sources > 0, own, text), HIDDEN)

    at_once = hardware.patches_at_once
    kernels = context.kernels if hardware.is_accelerator else (ByHead(at_once),)
    tokens, *deepstack = tower.forward(pictures, scope, replace(context, kernels=kernels), at_once)
    context = replace(context, pictures=None)
    if deepstack:
        context = replace(context, additions=jnp.stack([among(each, 0) for each in deepstack]))
    if spec.bidirectional:
        earlier, needs_window = _as_long(pictures.earlier, x), spec.bidirectional == "sliding"
        context = replace(context, seen_early=earlier, early_needs_window=needs_window)
    if spec.rotary_axes:
        shifts = jnp.stack([_as_long(each, x) for each in pictures.shifts], -1)
        pairs = context.positions[..., None] + shifts[..., jnp.array(spec.rotary_axes)]
        context = replace(context, rotary_positions=pairs)
    return among(tokens, x), context


def _as_long(values: Array, like: Array) -> Array:
    """A step may have padded the rows."""
    return jnp.pad(values, [(0, 0), (0, like.shape[1] - values.shape[1])])
