"""Reads a vision tower when a picture first needs it, and gives its tensors to an export."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerasft._internal import private_keras
from kerasft._internal.errors import InputError
from kerasft.backbones import tower_adapters
from kerasft.backbones.backbone import Backbone
from kerasft.families.family import other_name
from kerasft.families.towers import is_named
from kerasft.formats import bases, dealing, naming
from kerasft.formats.naming import Named
from kerasft.formats.originals import whole_config
from kerasft.formats.preset import open_weights
from kerasft.formats.tensor_files import Stored
from kerasft.modeling.paths import Role
from kerasft.modeling.scope import Scope
from kerasft.modeling.unloaded import Unloaded
from kerasft.modeling.weights import Weight
from kerasft.saving.origin import Origin, checksums_of

Tensors = dict[str, NDArray[Any]]


def load(backbone: Backbone, origin: Origin) -> None:
    """Every host must call it. It does nothing if the tower is there."""
    if backbone.tower or backbone.family.has_senses:
        return
    if backbone.is_fitting:
        raise InputError(
            "The vision tower cannot be read during a fit on text. Before that fit, generate a "
            "reply to a prompt that has a picture."
        )
    config = origin.original.whole if origin.original else None
    if not config and origin.is_part and origin.source:
        config = whole_config(origin.source, backbone.family)
    if not config and origin.is_part:
        raise InputError(
            "This model's vision tower was never read, and its source is gone. Load a checkpoint "
            f"or the adapter with {bases.OPTION}."
        )
    backbone.add_tower(config)
    try:
        fill(backbone, origin, backbone.tower_weights())
        _adopt(backbone)
    except BaseException:
        backbone.drop_tower()  # Its zeros must not pass for a tower.
        raise


def by_tower_name(stored: Mapping[str, Stored]) -> dict[str, Stored]:
    return {other_name(tensor.name): tensor for tensor in stored.values()}


def fill(backbone: Backbone, origin: Origin, weights: Sequence[Weight]) -> None:
    """From the source. Those that were read before must be as they were then."""
    assert backbone.vision
    names, original, source = backbone.vision.family, origin.original, origin.source
    if original and not original.is_intact:
        raise InputError(
            "This model's files have moved or changed since it was loaded, so its vision tower "
            "cannot be read. Put them back, or load the model again."
        )
    if original:
        stored = by_tower_name(original.tensors)
    else:
        assert source
        stored = by_tower_name(open_weights(source, dealing.open_tensors))
    wanted = [Named.of(weight, names) for weight in weights]
    own = {name: stored[name] for each in wanted for name in each.names.flat if name in stored}
    fix = "Use the config that was saved with these weights, or fetch the model again."
    naming.load_weights(wanted, own, names, fix)
    found = checksums_of(weights)
    for key, checksum in found.items():
        if origin.checksums.get(key, checksum).rough != checksum.rough:
            raise InputError(
                f"{key} in the source has changed since this model was trained. Give that model "
                f"as {bases.OPTION}."
            )
    origin.checksums.update(found)


def _adopt(backbone: Backbone) -> None:
    """What a loaded adapter has for the tower becomes its weights, and trains with the rest."""
    lora, tower, vision = backbone.lora, backbone.tower, backbone.vision
    if not (lora and backbone.unloaded and tower and vision):
        return
    names, rest = vision.family, dict(backbone.unloaded.tensors())
    parts = tuple({module.partition(".")[0] + "." for module in names.modules.values()})
    own = {name: rest.pop(name) for name in list(rest) if name.startswith(parts)}
    if not own:
        return
    base = {n: w for w in tower.weights for n in Named.of(w, names).names.flat}
    for name in own.keys() - base.keys():
        kernel = base.get(f"{naming.module_of(name)}.weight")
        if kernel is None or kernel.role is not Role.KERNEL:
            raise InputError(
                f"The adapter has {name}, which kerasft cannot apply to pictures. Export the model "
                "merged, and load that."
            )
    saved = (n.rpartition(".")[0] for n in own if n in base and base[n].role is not Role.BUFFER)
    lora = replace(
        lora,
        tower_targets=tuple(name for name in lora.unloaded_targets() if name.startswith(parts)),
        tower_saved=tuple(dict.fromkeys(saved)),
        unloaded=tuple((name, values.shape) for name, values in rest.items()),
    )
    tower_adapters.require_named(tower, names, lora)
    scope = Scope({}, backbone.compute_dtype, backbone.distribution)
    with backbone.distribution.scope(), backbone.precision():
        tower_adapters.enable(tower, names, lora, 0, scope)
        for weight in tower.weights:
            _take(Named.of(weight, names), own)
        private_keras.remove_layer(backbone, "unloaded")
        backbone.unloaded, backbone.lora = Unloaded(dict(lora.unloaded)) if rest else None, lora
        if backbone.unloaded:
            backbone.unloaded.take(rest)


def _take(named: Named, tensors: Mapping[str, NDArray[Any]]) -> None:
    """A factor may have a lower rank than its stack. What trains is not rounded."""
    weight = named.weight
    if not weight.trainable:
        return
    values = np.stack([naming.fetch(weight, n) for n in range(named.blocks)]).astype(np.float32)
    for block, name in enumerate(named.names.flat):
        if name in tensors:
            own = tensors[name].T if named.transposed else tensors[name]
            values[block] = 0
            values[block][tuple(map(slice, own.shape))] = own
    weight.become(weight.value.astype("float32"))
    weight.fill(values.reshape(weight.shape).__getitem__)


def _tensors(backbone: Backbone, weights: Sequence[Weight]) -> Iterator[tuple[str, NDArray[Any]]]:
    """A factor only for a module that is a target, and at that module's rank."""
    for weight in weights:
        assert backbone.vision
        named, lora = Named.of(weight, backbone.vision.family), backbone.lora
        for name, values in named.tensors():
            if weight.role is not Role.ADAPTER:
                yield name, values
            elif lora and is_named(module := naming.module_of(name), lora.tower_targets):
                yield name, values[tuple(map(slice, named.shape_at(lora.size_of(module)[0])))]


def adapter_tensors(backbone: Backbone) -> Tensors:
    """All that the adapter has outside the text model, whether or not that part is loaded."""
    own = [weight for weight in backbone.adapter_weights() if weight.layer_path.is_in_tower]
    unloaded = backbone.unloaded.tensors() if backbone.unloaded else ()
    return dict(unloaded) | dict(_tensors(backbone, own))


def changed_tensors(backbone: Backbone, origin: Origin) -> Tensors:
    """The tower's own that are no longer the source's."""
    return dict(_tensors(backbone, origin.not_in_source(backbone.tower_weights())))
