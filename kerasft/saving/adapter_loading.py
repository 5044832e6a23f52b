"""Puts the adapter of a PEFT folder on a backbone that holds its base."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerasft._internal.errors import InputError
from kerasft.backbones import adapters
from kerasft.backbones.backbone import Backbone
from kerasft.backbones.peft_names import modules_of
from kerasft.families import adapting, classifying
from kerasft.families.family import Family, other_name
from kerasft.formats import multimodal, naming, peft, peft_parameters, peft_targets
from kerasft.formats.naming import ADAPTER_PREFIX, Named
from kerasft.formats.peft_parameters import Size
from kerasft.formats.preset import Preset
from kerasft.formats.source import ModelSource
from kerasft.formats.tensor_files import Stored, open_tensors
from kerasft.modeling.lora import Lora
from kerasft.modeling.paths import Role
from kerasft.modeling.weights import Weight

_FIX = "Use the base that the adapter was trained on, and the config that was saved with it."


@dataclass(frozen=True)
class _Padded(Stored):
    """A factor with zeros up to its stack's rank; or all zeros, for a block that is not adapted."""

    inner: Stored | None

    def map(self) -> NDArray[Any]:
        values = np.zeros(self.shape, np.float32)
        if self.inner:
            values[tuple(map(slice, self.inner.shape))] = self.inner.map()
        return values


def load(preset: Preset, config: Mapping[str, Any], backbone: Backbone) -> list[Weight]:
    """Gives the weights that it has added or set."""
    family, source = backbone.family, preset.source
    found, mixture = open_tensors(source, peft.WEIGHTS), backbone.spec.mixture
    found, of_experts = peft_parameters.apart(
        found, config, family, mixture.experts if mixture else 0
    )
    stored, others = _tensors(found, family)
    lora = peft.read_lora(config, stored, family)
    shapes = tuple((name, tensor.shape) for name, tensor in sorted(others.items()))
    lora = replace(lora, unloaded=shapes)
    if not lora.target_modules and not lora.unloaded_targets():
        raise InputError(f"{source.name} holds no LoRA tensors. Save the adapter again.")
    lora = replace(lora, exceptions=_exceptions(config, lora, backbone, of_experts))
    tables = [Named.of(each.table, family, True).names.item() for each in backbone.table_layers()]
    _resize(backbone, [stored[name] for name in tables if name in stored], lora)
    adapters.restore(backbone, lora.as_json())
    if backbone.head_layer().lora_scale and f"{ADAPTER_PREFIX}lm_head.lora_A.weight" not in stored:
        raise InputError(f"{source.name} lacks the adapter of lm_head that it describes. {_FIX}")
    if backbone.unloaded:
        backbone.unloaded.take({name: tensor.map() for name, tensor in others.items()})
    if preset.is_untied:
        _share_frozen_table(backbone, tables, stored)
    own = backbone.stored_adapter_weights()
    wanted, stored = naming.of_adapter(own, backbone.base_weights(), stored, family)
    for named in wanted:
        if named.weight.trainable:  # What trains is not rounded on its way in.
            named.weight.become(named.weight.value.astype("float32"))
        stored |= _padded(named, stored, lora, config, source)
    naming.load_weights(wanted, stored, family, _FIX)
    head = backbone.head_layer()
    if head.row_ids and not any(named.weight is head.lora_rows for named in wanted):
        head.lora_rows.become(head.table.value[np.array(head.row_ids)].astype("float32"))
    return [*backbone.adapter_weights(), *(n.weight for n in wanted if not n.weight.trainable)]


def _tensors(
    found: Mapping[str, Stored], family: Family
) -> tuple[dict[str, Stored], dict[str, Stored]]:
    """The text model's, by its own names and without PEFT's wrappers; and any other part's."""
    own, others = {}, {}
    for name, tensor in found.items():
        if ".original_module." in name:  # The base's copy of a layer that trains whole.
            continue
        if family.classifies and name == ADAPTER_PREFIX + classifying.SCORES:
            continue
        name = re.sub(r"\.((token_adapter\.)?base_layer|modules_to_save)\.", ".", name)
        inside = name.removeprefix(ADAPTER_PREFIX)
        if family.is_other_part(inside):
            others[other_name(inside)] = tensor
        else:
            own[name.removesuffix(inside) + multimodal.text_name(inside, family)] = tensor
    return own, others


def _exceptions(
    config: Mapping[str, Any], lora: Lora, backbone: Backbone, of_experts: Mapping[str, Size]
) -> tuple[tuple[str, int, float], ...]:
    """`of_experts` has the sizes of the experts' modules, if PEFT adapted them as parameters."""
    family = backbone.family
    sizes: dict[str, tuple[int, float]] = {}
    paths = adapting.adapted_layers(family, lora, backbone.spec.tied_head)
    for weight in backbone.base_weights():
        if weight.role in (Role.KERNEL, Role.TABLE) and weight.layer_path.layer in paths:
            for module in modules_of(weight, family):
                if config.get("target_parameters") and weight.layer_path.experts:
                    sizes[module] = of_experts.get(module, (0, 0))
                    continue
                names = peft_parameters.spellings(module, family)
                is_adapted = peft_targets.is_adapted(config, names)
                sizes[module] = peft_targets.size_of(config, names) if is_adapted else (0, 0)
    peft_parameters.require_alike(sizes, family)
    for module in lora.unloaded_targets():
        names = [f"model.{module}", "model." + module.replace(".", ".vision_model.", 1)]
        sizes[module] = peft_targets.size_of(config, names)
    usual = lora.rank, lora.alpha
    return tuple((module, *size) for module, size in sizes.items() if size != usual)


def _resize(backbone: Backbone, tables: list[Stored], lora: Lora) -> None:
    """PEFT saves a table that was resized. Rows of their own stand for the tokens that we add."""
    size = backbone.spec.vocabulary_size
    if tables and tables[0].shape:
        size = tables[0].shape[0]
    else:
        size += len({i for i in lora.token_ids if i >= size})
    if size != backbone.spec.vocabulary_size:
        backbone.resize_vocabulary(size)


def _share_frozen_table(backbone: Backbone, names: list[str], stored: dict[str, Stored]) -> None:
    """Under their own adapters, PEFT's embedding and head are still one tensor."""
    found = [stored[name] for name in names if name in stored]
    if found and not any(layer.table.trainable for layer in backbone.table_layers()):
        for name in names:
            stored.setdefault(name, found[0])


def _padded(
    named: Named,
    stored: Mapping[str, Stored],
    lora: Lora,
    config: Mapping[str, Any],
    source: ModelSource,
) -> dict[str, Stored]:
    """Stand-ins for the tensors of those blocks whose rank is below their stack's."""
    found: dict[str, Stored] = {}
    for name in named.names.flat if named.weight.role is Role.ADAPTER else ():
        rank, tensor = lora.size_of(naming.module_of(name))[0], stored.get(name)
        shape = named.shape_at(rank)
        if tensor and not rank:
            options = _shown(config, "layers_to_transform", "exclude_modules", "target_modules")
            raise InputError(
                f"{tensor.name} in {tensor.file} adapts a module that is no target, since "
                f"{peft.CONFIG} has {options}. {_FIX}"
            )
        if tensor and tensor.shape != shape:
            raise InputError(
                f"{tensor.name} in {tensor.file} has shape {list(tensor.shape)}, but this base "
                f"needs {list(shape)} where {peft.CONFIG} has "
                f"{_shown(config, 'rank_pattern', 'r')}. {_FIX}"
            )
        if not rank or (tensor and shape != named.stored_shape):
            file = tensor.file if tensor else source.require(f"{peft.WEIGHTS}.safetensors")
            found[name] = _Padded(name, file, "F32", named.stored_shape, 0, tensor)
    return found


def _shown(config: Mapping[str, Any], *options: str) -> str:
    given = (name for name in options if config.get(name) not in (None, [], {}))
    return " and ".join(f"{name} = {json.dumps(config[name])}" for name in given) or "the defaults"
