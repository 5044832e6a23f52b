"""Puts an adapter on a backbone: LoRA's factors, token rows, and layers that train whole."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kerasft.distribution.weights import Weight
from kerasft.errors import InputError
from kerasft.families import adapting
from kerasft.layers.spec import Lora, layer_of

if TYPE_CHECKING:
    from kerasft.models.backbone import Backbone


def enable(backbone: "Backbone", lora: Lora, seed: int) -> None:
    if backbone.lora:
        raise InputError(
            f"This model already has an adapter of rank {backbone.lora.rank}, and fit goes on "
            "training it. For a new one, export the model merged and load that."
            + " On a quantized model, call enable_lora before compile."
            * bool(backbone.scheme)
        )
    saved, paths = saved_weights(backbone, lora), adapting.adapted_layers(backbone.family, lora)
    adapting.require_floats(backbone.family, (weight.key for weight in saved if weight.coding))
    whole = {weight.key for weight in saved}
    for weight in backbone.weights:
        weight.trainable = weight.key in whole
    scope = backbone.scope({})
    with backbone.distribution.scope(), backbone.precision():
        for projection in backbone.projections():
            if layer_of(projection.kernel.key)[0] in paths:
                projection.add_lora(lora, seed, scope)
    backbone.lora = lora
    train_tokens(backbone, backbone.added_ids)


def restore(backbone: "Backbone", stored: Mapping[str, Any]) -> None:
    """Takes what `Lora.as_json` gave."""
    backbone.enable_lora(**{name: value for name, value in stored.items() if name != "token_ids"})
    train_tokens(backbone, stored.get("token_ids", ()))


def train_tokens(backbone: "Backbone", ids: Sequence[int]) -> None:
    """Keeps LoRA from freezing these tokens' rows."""
    for token_id in ids:
        backbone.spec.require_token(token_id)
    if not (lora := backbone.lora):
        backbone.added_ids += tuple(ids)
        return
    whole = {weight.key for weight in saved_weights(backbone, lora)}
    layers = dict.fromkeys([backbone.token_embedding, backbone.head_layer()])
    frozen = [layer for layer in layers if layer.table.key not in whole]
    if frozen and (new := tuple(i for i in dict.fromkeys(ids) if i not in lora.token_ids)):
        with backbone.distribution.scope():
            for layer in frozen:
                layer.train_rows(new)
        backbone.lora = replace(lora, token_ids=lora.token_ids + new)


def saved_weights(backbone: "Backbone", lora: Lora | None) -> list[Weight]:
    """The base weights that train whole beside the adapter, and are saved in it."""
    layers = [(weight, layer_of(weight.key)[0]) for weight in backbone.base_weights()]
    paths = adapting.saved_layers(backbone.family, lora, [p for _, p in layers]) if lora else ()
    return [weight for weight, path in layers if path in paths]
