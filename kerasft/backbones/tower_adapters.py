"""The part of an adapter that is on a vision tower, or on its projector."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from kerasft._internal.errors import InputError
from kerasft.backbones.peft_names import modules_of
from kerasft.families.family import Family
from kerasft.families.towers import is_named
from kerasft.modeling.lora import Lora
from kerasft.modeling.paths import Role
from kerasft.modeling.scope import Scope
from kerasft.modeling.towers.tower import Tower
from kerasft.modeling.weights import Weight


def _named(weights: Sequence[Weight], names: Family, wanted: Sequence[str]) -> list[Weight]:
    return [w for w in weights if any(is_named(m, wanted) for m in modules_of(w, names))]


def saved_weights(tower: Tower, names: Family, lora: Lora) -> list[Weight]:
    """Those that train whole."""
    weights = [w for w in tower.weights if w.role not in (Role.ADAPTER, Role.BUFFER)]
    return _named(weights, names, lora.tower_saved)


def require_named(tower: Tower, names: Family, lora: Lora) -> None:
    kernels = [weight for weight in tower.weights if weight.role is Role.KERNEL]
    parts = ", ".join(dict.fromkeys(name.partition(".")[0] for name in names.modules.values()))
    for name in lora.tower_targets:
        if not _named(kernels, names, [name]):
            last = (names.module(w.layer_path.layer).removesuffix(".linear") for w in kernels)
            known = ", ".join(dict.fromkeys(module.rpartition(".")[2] for module in last))
            raise InputError(
                f"The LoRA target {name!r} matches no projection of the vision tower. Give one of "
                f"{parts}, alone or with a dot and one of {known}. Other layers train by "
                "modules_to_save."
            )
    for name in lora.tower_saved:
        if not saved_weights(tower, names, replace(lora, tower_saved=(name,))):
            raise InputError(
                f"modules_to_save has {name!r}, which is no layer of the vision tower. Give one of "
                f"{parts}, alone or with a dot and a module's name."
            )
    for weight in saved_weights(tower, names, lora):
        if left := [m for m in modules_of(weight, names) if not is_named(m, lora.tower_saved)]:
            raise InputError(
                f"modules_to_save names only some of the tower's blocks, and not {left[0]}. Name "
                "a layer without its block's number, or make it a LoRA target; or, for an adapter "
                "that is trained already, export it merged and load that."
            )


def enable(tower: Tower, names: Family, lora: Lora, seed: int, scope: Scope) -> None:
    """A layer that trains whole gets no adapter."""
    whole = {weight.key for weight in saved_weights(tower, names, lora)}
    for weight in list(tower.weights):
        weight.trainable = weight.key in whole
        if weight.role is Role.KERNEL and weight.key not in whole:
            modules = modules_of(weight, names)
            left_out = ((m, 0, 0) for m in modules if not is_named(m, lora.tower_targets))
            own = replace(lora, exceptions=(*lora.exceptions, *left_out))
            layer = functools.reduce(getattr, weight.layer_path.key.split("/")[1:], tower)
            layer.add_lora(own, modules, seed, scope)
