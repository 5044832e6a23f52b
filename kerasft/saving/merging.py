"""A model's tensors by transformers' names, with its adapter added in, a block at a time."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerasft.backbones.backbone import Backbone
from kerasft.backbones.peft_names import modules_of
from kerasft.families.family import other_name
from kerasft.formats.naming import Named, fetch
from kerasft.modeling.lora import Lora
from kerasft.modeling.paths import Role


class Block(NamedTuple):
    """One block's part of a base weight, or all of one that is outside the blocks."""

    # Its number in the model, and its place in its stack.
    number: int | None
    named: Named
    place: int
    module: str

    def values(self, backbone: Backbone, merge: bool) -> NDArray[Any]:
        """Quantized weights come out as the floats that they stand for."""
        weight, lora = self.named.weight, backbone.lora if merge else None
        values, key = fetch(weight, self.place), weight.layer_path.key
        beside = [w for w in backbone.weights if w.role is Role.ADAPTER and w.layer_path.key == key]
        if lora and beside and weight.role is not Role.BIAS and lora.size_of(self.module)[0]:
            own = {each.name: fetch(each, self.place) for each in beside}
            return _merged(values.astype(np.float32), own, self.module, lora)
        return values


def blocks(backbone: Backbone) -> list[Block]:
    """A block's experts come one after another, so that they can be stacked."""
    found = []
    for weight in backbone.base_weights():
        named = Named.of(weight, backbone.family)
        modules = np.reshape(modules_of(weight, backbone.family), (named.blocks, -1))[:, 0]
        numbered = zip(weight.layer_path.blocks or [None], modules, strict=True)
        found += [Block(number, named, at, module) for at, (number, module) in enumerate(numbered)]
    return sorted(found, key=lambda block: -1 if block.number is None else block.number)


def tensors(backbone: Backbone, merge: bool) -> Iterator[tuple[str, NDArray[Any]]]:
    for block in blocks(backbone):
        yield from block.named.stored(block.place, block.values(backbone, merge))


def unloaded(
    name: str, values: NDArray[Any], adapter: Mapping[str, NDArray[Any]], lora: Lora | None
) -> NDArray[Any]:
    """A tensor of a part that was not loaded, as the `adapter`'s tensors for that part make it."""
    name = other_name(name)
    values, module = adapter.get(name, values), name.removesuffix(".weight")
    if not lora or f"{module}.lora_A.weight" not in adapter:
        return values
    first, second = (adapter[f"{module}.lora_{factor}.weight"] for factor in "AB")
    if not second.any() and not lora.use_dora:
        return values
    # A convolution's factors have its further axes.
    first, second = first.reshape(len(first), -1), second.reshape(len(second), -1)
    own: dict[str, NDArray[Any]] = {"lora_a": first.T, "lora_b": second.T}
    if lora.use_dora:
        own["lora_magnitude"] = adapter[f"{module}.lora_magnitude_vector"].ravel()
    matrix = values.astype(np.float32).reshape(len(values), -1).T
    return _merged(matrix, own, module, lora).T.reshape(values.shape)


def _merged(
    values: NDArray[Any], own: Mapping[str, NDArray[Any]], module: str, lora: Lora
) -> NDArray[Any]:
    if "lora_rows" in own:
        values[list(lora.token_ids)] = own["lora_rows"]
        return values
    rank = lora.size_of(module)[0]
    change = own["lora_a"][..., :rank] @ own["lora_b"][..., :rank, :]
    values += change * np.float32(lora.scale_of(module))
    if lora.use_dora:
        values *= own["lora_magnitude"] / np.linalg.norm(values, axis=0)
    return values
