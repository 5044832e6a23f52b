"""Puts an adapter on a backbone: LoRA's factors, token rows, and layers that train whole."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from kerasft._internal.errors import InputError
from kerasft.backbones import tower_adapters
from kerasft.backbones.peft_names import modules_of
from kerasft.distribution.mesh import Distribution
from kerasft.families import adapting
from kerasft.families.family import Family
from kerasft.families.spec import Spec
from kerasft.families.towers import Vision
from kerasft.modeling.embedding import Embedding
from kerasft.modeling.lora import ALL_TRAIN_IN_8BIT, Lora
from kerasft.modeling.projection import Projection
from kerasft.modeling.scope import Scope
from kerasft.modeling.towers.tower import Tower
from kerasft.modeling.unloaded import Unloaded
from kerasft.modeling.weights import Values, Weight
from kerasft.ops.quantization import Scheme


class Adaptable(Protocol):
    """What is needed of a backbone."""

    family: Family
    spec: Spec
    distribution: Distribution
    scheme: Scheme | None
    lora: Lora | None
    unloaded: Unloaded | None
    tower: Tower | None
    vision: Vision | None
    added_ids: tuple[int, ...]

    def base_weights(self) -> list[Weight]: ...
    def projections(self) -> list[Projection]: ...
    def table_layers(self) -> list[Embedding]: ...
    def is_frozen(self, weight: Weight) -> bool: ...
    def scope(self, values: Values) -> Scope: ...
    def precision(self) -> contextlib.AbstractContextManager[Any]: ...


def enable(
    backbone: Adaptable,
    rank: int,
    *,
    trainable_token_indices: Sequence[int] = (),
    seed: int = 0,
    **options: Any,
) -> None:
    ids = _token_ids(trainable_token_indices, backbone.spec)
    if ids or backbone.added_ids:
        adapting.require_trainable_embedding(backbone.family, adapting.TOKEN_ROWS)
    lora = adapting.new_lora(backbone.family, rank, **options)
    if backbone.scheme and backbone.scheme.trains:
        raise InputError(ALL_TRAIN_IN_8BIT)
    if backbone.lora:
        raise InputError(
            f"This model already has an adapter of rank {backbone.lora.rank}, and fit goes on "
            "training it. For a new one, export the model merged and load that."
            + " On a quantized model, call enable_lora before compile."
            * bool(backbone.scheme)
        )
    tower, names = backbone.tower, backbone.vision and backbone.vision.family
    if tower and names:
        tower_adapters.require_named(tower, names, lora)
    elif lora.names_tower:
        raise InputError("The vision tower is not loaded. Call the model's own enable_lora.")
    family, saved = backbone.family, saved_weights(backbone, lora)
    paths = adapting.adapted_layers(family, lora, backbone.spec.tied_head)
    adapting.require_floats(family, (w.layer_path.layer for w in saved if w.quantization))
    projections = [p for p in backbone.projections() if p.layer_path.layer in paths]
    # PEFT knows a block that is left out as one whose modules have no rank.
    left_out = (
        m for p in projections if backbone.is_frozen(p.kernel) for m in modules_of(p.kernel, family)
    )
    sizes = {module: (own, alpha) for module, own, alpha in lora.exceptions}
    sizes |= dict.fromkeys(left_out, (0, 0))
    lora = replace(lora, exceptions=tuple((module, *size) for module, size in sizes.items()))
    whole = {weight.key for weight in saved if not backbone.is_frozen(weight)}
    for weight in backbone.base_weights():
        weight.trainable = weight.key in whole
    scope = backbone.scope({})
    with backbone.distribution.scope(), backbone.precision():
        for projection in projections:
            projection.add_lora(lora, modules_of(projection.kernel, family), seed, scope)
        for layer in backbone.table_layers():
            module = family.adapter_module(layer.layer_path.layer)
            if layer.layer_path.layer in paths and lora.size_of(module)[0]:
                layer.add_lora(lora, module, seed)
        if tower and names:
            tower_adapters.enable(tower, names, lora, seed, scope)
        if lora.unloaded:
            backbone.unloaded = Unloaded(dict(lora.unloaded))
    backbone.lora = lora
    train_tokens(backbone, (*backbone.added_ids, *ids))


def _token_ids(given: Any, spec: Spec) -> list[int]:
    ids = np.array(() if given is None else given)
    if ids.ndim != 1 or (ids.size and not np.issubdtype(ids.dtype, np.integer)):
        raise InputError(f"trainable_token_indices must be a list of ids. Received: {given!r}.")
    for token_id in ids.tolist():
        spec.require_token(token_id)
    return ids.tolist()


def restore(backbone: Adaptable, stored: Mapping[str, Any]) -> None:
    """Takes what `Lora.as_json` gave."""
    enable(backbone, **{name: value for name, value in stored.items() if name != "token_ids"})
    train_tokens(backbone, stored.get("token_ids", ()))


def train_tokens(backbone: Adaptable, ids: Sequence[int]) -> None:
    """Keeps LoRA from freezing these tokens' rows."""
    for token_id in ids:
        backbone.spec.require_token(token_id)
    if not (lora := backbone.lora):
        backbone.added_ids += tuple(ids)
        return
    whole = {weight.key for weight in saved_weights(backbone, lora)}
    layers = backbone.table_layers()
    frozen = [layer for layer in layers if layer.table.key not in whole and not layer.lora_scale]
    if frozen and (new := tuple(i for i in dict.fromkeys(ids) if i not in lora.token_ids)):
        with backbone.distribution.scope():
            for layer in frozen:
                layer.train_rows(new)
        backbone.lora = replace(lora, token_ids=lora.token_ids + new)


def saved_weights(backbone: Adaptable, lora: Lora | None) -> list[Weight]:
    """The base weights that train whole beside the adapter, and are saved in it."""
    layers = [(weight, weight.layer_path.layer) for weight in backbone.base_weights()]
    paths = adapting.saved_layers(backbone.family, lora, [p for _, p in layers]) if lora else ()
    return [weight for weight, path in layers if path in paths]
