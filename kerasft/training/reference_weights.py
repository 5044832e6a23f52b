"""A reference's weights: noted as a run begins, and had again from the model or from its source."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from kerasft._internal.errors import InputError
from kerasft._internal.notices import notify
from kerasft.backbones import adapters, placement
from kerasft.backbones.backbone import Backbone
from kerasft.distribution import hosts
from kerasft.formats.naming import Named
from kerasft.formats.preset import Preset
from kerasft.formats.reference import Reference, name_of
from kerasft.formats.source import ModelSource
from kerasft.modeling.paths import Role
from kerasft.modeling.weights import Values, Weight
from kerasft.saving import loading, towers
from kerasft.saving.origin import Origin


def _compared(backbone: Backbone) -> list[Weight]:
    """A frozen tower is left out, since it is read only once a picture needs it."""
    frozen = {weight.key for weight in backbone.tower_weights() if not weight.trainable}
    return [weight for weight in backbone.weights if weight.key not in frozen]


def noted(backbone: Backbone, origin: Origin) -> Reference:
    """The model as it is now."""
    sums = {weight.key: weight.checksum() for weight in backbone.weights}
    exact = sorted((key, checksum.exact) for key, checksum in sums.items())
    own = backbone.adapter_weights()
    adapter = {w.key: hosts.fetch(w.value).astype(np.float32, order="C") for w in own}
    for key in [key for key, x in adapter.items() if key.endswith("/lora_b") and not x.any()]:
        del adapter[key], adapter[key.removesuffix("b") + "a"]
    only_here = {weight.key for weight in origin.not_in_source(own)}
    return Reference(
        name=name_of(backbone.spec, backbone.compute_dtype, backbone.lora, exact),
        source=origin.source,
        checksums={weight.key: list(sums[weight.key]) for weight in _compared(backbone)},
        frozen=tuple(weight.key for weight in _compared(backbone) if not weight.trainable),
        dtype=backbone.compute_dtype,
        quantize=backbone.scheme.name if backbone.scheme else None,
        lora=backbone.lora.as_json() if backbone.lora else None,
        frozen_blocks=backbone.frozen_blocks,
        adapter=adapter,
        in_source=tuple(key for key in adapter if key not in only_here),
    )


def is_unchanged(backbone: Backbone, reference: Reference) -> bool:
    """Whether the model still has all the reference's weights. It may have gained an adapter."""
    weights = (weight for weight in backbone.weights if weight.key in reference.checksums)
    return all(weight.checksum().exact == reference.checksums[weight.key][0] for weight in weights)


def within(backbone: Backbone, reference: Reference) -> Values | None:
    """The values that make the model its reference, if only its adapter sets the two apart."""
    weights = {
        weight.key: weight for weight in _compared(backbone) if weight.role is not Role.SCALES
    }
    if weights.keys() != {key for key in reference.checksums if not key.endswith("/scales")}:
        return None
    lora, theirs = backbone.lora and backbone.lora.as_json(), reference.lora
    if lora and theirs and any(lora.get(k) != theirs.get(k) for k in ("alpha", "use_rslora")):
        return None
    values = backbone.values()
    for key, weight in weights.items():
        if (kept := reference.adapter.get(key)) is not None:
            if kept.shape != weight.shape:
                return None
            values[key] = jax.make_array_from_callback(
                kept.shape, weight.sharding, kept.__getitem__
            )
        elif weight.name in ("lora_a", "lora_b"):
            values[key] = jnp.zeros_like(weight.value)
        else:
            now, (exact, rough) = weight.checksum(), reference.checksums[key]
            # Added tokens' places in a frozen table are filled anew on loading, and never read.
            has_rows = weight.name == "table" and key.replace("table", "lora_rows") in weights
            is_alike = now.rough == rough or has_rows
            if now.exact != exact and not (is_alike and key in reference.frozen):
                return None
    return values


def _shapes(backbone: Backbone) -> dict[str, tuple[int, ...]]:
    """By transformers' names, which do not depend on how the blocks are stacked."""
    named = (Named.of(weight, backbone.family) for weight in backbone.base_weights())
    return {name: each.stored_shape for each in named for name in each.names.flat}


def open_source(source: ModelSource) -> Preset:
    return Preset(f"{source.name}@{source.revision}" if source.revision else source.name)


def load(reference: Reference, like: Backbone) -> tuple[Backbone, Reference]:
    """A second model on the same mesh, and all that is then known of the reference."""
    if not reference.source:
        raise InputError("It is not known where its weights are.")
    preset, name = open_source(reference.source), reference.source.name
    notify(f"Loading the reference from {name}.")
    quantize = reference.quantize or (like.scheme.name if like.scheme else preset.saved_quantize)
    frozen = reference.frozen_blocks if reference.checksums else preset.frozen_blocks
    backbone = placement.new_backbone(
        preset.config, like.dtype_policy.name, like.check_memory, quantize, frozen
    )
    origin = loading.load(preset, backbone, load_weights=True, seed=0)
    if like.tower:
        towers.load(backbone, origin)
    if backbone.spec.vocabulary_size < like.spec.vocabulary_size:
        backbone.resize_vocabulary(like.spec.vocabulary_size)
    if _shapes(backbone) != _shapes(like):
        raise InputError(f"{name} holds a model of another shape.")
    for key, (_, now) in origin.checksums.items():
        if not key.endswith("/scales") and reference.began_as.get(key, now) != now:
            raise InputError(f"{name} holds other weights: {key} differs.")
    if not reference.checksums:
        found = replace(noted(backbone, origin), source=reference.source, frozen=(), in_source=())
        return backbone, replace(found, name=reference.name or found.name)
    if reference.lora and not backbone.lora:
        adapters.restore(backbone, reference.lora)
    elif reference.lora:
        adapters.train_tokens(backbone, reference.lora.get("token_ids", ()))
    for weight in _compared(backbone):
        _, rough = reference.checksums.get(weight.key, (None, None))
        if (kept := reference.adapter.get(weight.key)) is not None:
            weight.fill(kept.astype(weight.dtype).__getitem__)
        elif weight.name not in ("lora_a", "scales") and weight.checksum().rough != rough:
            raise InputError(f"{name} holds other weights: {weight.key} differs.")
    return backbone, reference
