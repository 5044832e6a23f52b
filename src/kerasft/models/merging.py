"""A model's tensors by transformers' names, with its adapter added in, a block at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerasft.distribution.weights import Weight
from kerasft.formats.naming import Named, fetch
from kerasft.layers.spec import Lora
from kerasft.models.backbone import Backbone


def tensors(backbone: Backbone, merge: bool) -> Iterator[tuple[str, NDArray[Any]]]:
    """Quantized weights come out as the floats that their codes stand for."""
    lora = backbone.lora if merge else None
    for weight in backbone.base_weights():
        named, prefix = Named.of(weight, backbone.family), weight.key.rpartition("/")[0] + "/lora_"
        beside = {w.name: w for w in backbone.weights if w.key.startswith(prefix)}
        for block in range(named.blocks):
            values = fetch(weight, block)
            if lora and beside and weight.name != "bias":
                values = _merged(values.astype(np.float32), beside, block, lora)
            yield from named.stored(block, values)


def _merged(
    values: NDArray[Any], adapter: Mapping[str, Weight], block: int, lora: Lora
) -> NDArray[Any]:
    own = {name: fetch(weight, block) for name, weight in adapter.items()}
    if "lora_rows" in own:
        values[list(lora.token_ids)] = own["lora_rows"]
        return values
    values += (own["lora_a"] @ own["lora_b"]) * np.float32(lora.scale)
    if lora.use_dora:
        values *= own["lora_magnitude"] / np.linalg.norm(values, axis=0)
    return values
