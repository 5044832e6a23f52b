"""Writes an adapter as PEFT reads it, with whatever else it needs to go on its original base."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerasft._internal.files import write_json
from kerasft.backbones.backbone import Backbone
from kerasft.distribution import hosts
from kerasft.families import adapting, classifying, text_config
from kerasft.families.family import other_name
from kerasft.formats import bases, multimodal, naming, peft, peft_parameters, tensor_files
from kerasft.formats.naming import ADAPTER_PREFIX, Named
from kerasft.formats.source import ModelSource
from kerasft.modeling.embedding import Embedding
from kerasft.modeling.lora import Lora
from kerasft.modeling.paths import Role
from kerasft.modeling.weights import checksums
from kerasft.saving import towers
from kerasft.saving.origin import Origin


@dataclass(frozen=True)
class Base:
    """The model that an adapter is to name, and how ours differs from it."""

    source: ModelSource
    is_multimodal: bool
    vocabulary_size: int
    # The keys of the frozen tables that must be saved whole.
    other_tables: tuple[str, ...] = ()
    # Tokens beyond its vocabulary that have no trained rows, and whose rows are saved as if so.
    more_ids: tuple[int, ...] = ()
    checksums: dict[str, int] = field(default_factory=dict)


def original_base(backbone: Backbone, origin: Origin, config: Mapping[str, Any]) -> Base | None:
    """The source, whose config that is, unless no adapter could turn it into this model."""
    family, lora, spec = backbone.family, backbone.lora, backbone.spec
    assert lora
    assert origin.source
    theirs = family.spec(text_config(dict(config)) if family.adapts_tables else origin.config)
    held = {weight.key for weight in backbone.adapter_weights()}
    tables = [layer for layer in backbone.table_layers() if layer.table.key not in held]
    rest = [w for w in backbone.base_weights() if w.key not in held and w.axes[0] != "vocabulary"]
    if origin.not_in_source([*rest, *(w for w in backbone.tower_weights() if w.key not in held)]):
        return None
    sums, size = {w.key: origin.checksums[w.key].rough for w in rest}, theirs.vocabulary_size
    for layer in tables:
        sums |= _if_the_sources(layer, size, origin)
    others = tuple(layer.table.key for layer in tables if layer.table.key not in sums)
    if others and not family.adapts_tables:
        return None
    if theirs.tied_head and not spec.tied_head:
        # PEFT would still share any rows, and any tensor that is frozen, between the two.
        if lora.token_ids or len({layer.table.checksum() for layer in tables}) > 1:
            return None
        sums.pop("head/table", None)
    new = range(size, spec.vocabulary_size) if len(others) < len(tables) else ()
    more = tuple(token_id for token_id in new if token_id not in lora.token_ids)
    return Base(origin.source, multimodal.holds(config, family), size, others, more, sums)


def _if_the_sources(layer: Embedding, size: int, origin: Origin) -> dict[str, int]:
    """The table's checksum, if the source's is all of it but for rows that the adapter can hold."""
    table = layer.table
    if table.shape[0] < size or (table.shape[0] > size and not layer.row_ids):
        return {}
    found = checksums({table.key: table.value[:size]})[table.key]
    return {table.key: found.rough} if found.exact == origin.checksums[table.key].exact else {}


def write(folder: Path, backbone: Backbone, base: Base, head: Mapping[str, NDArray[Any]]) -> None:
    """`head` has a classifier's tensors."""
    lora, family = backbone.lora, backbone.family
    assert lora
    lora = replace(lora, token_ids=lora.token_ids + base.more_ids)

    def live(name: str) -> str:
        return multimodal.live_name(name, family) if base.is_multimodal else name

    tensors = {live(name): values for name, values in _tensors(backbone, lora, base)}
    others = towers.adapter_tensors(backbone)
    tensors |= {f"model.{name}": values for name, values in others.items() if base.is_multimodal}
    of_parameters: dict[str, NDArray[Any]] = {}
    sizes: dict[str, peft_parameters.Size] = {}
    # PEFT can stack the experts of some families itself, if their adapters are all alike.
    if family.stacks_adapters or lora.exceptions:
        tensors, of_parameters, sizes = peft_parameters.together(tensors, lora, family)
    stored = {ADAPTER_PREFIX + name: values for name, values in (tensors | of_parameters).items()}
    stored |= {ADAPTER_PREFIX + name: values for name, values in head.items()}
    if family.opens_alone:
        # PEFT would leave the adapter at zero in whichever class its tensors were not named for.
        stored |= {multimodal.without_prefix(name): values for name, values in stored.items()}
    tensor_files.write_file(folder / f"{peft.WEIGHTS}.safetensors", stored)
    keys = [weight.key for weight in backbone.adapter_weights()]
    config = peft.adapter_config(
        lora, family, base.source, backbone.spec.tied_head and not head, keys
    )
    if lora.exceptions or lora.unloaded_targets() or lora.tower_targets or sizes:
        config |= _module_by_module(list(tensors), backbone, lora, sizes)
    elif base.is_multimodal and not family.opens_alone:
        config["exclude_modules"] = multimodal.other_modules(family)
    if base.is_multimodal and lora.modules_to_save:
        # By its end alone, a name might be that of a layer in another part too.
        modules = (name.removesuffix(".weight") for name in tensors if name.endswith(".weight"))
        saved = [name for name in modules if adapting.is_named(name, lora.modules_to_save)]
        config["modules_to_save"] = [n for n in saved if not family.is_other_part(n)]
    if base.is_multimodal and (whole := _saved_modules(others)):
        config["modules_to_save"] = [*config.get("modules_to_save", ()), *whole]
    if head:
        config["modules_to_save"] = [*config.get("modules_to_save", ()), classifying.SCORE]
    write_json(
        folder / peft.CONFIG, multimodal.for_either(config) if family.opens_alone else config
    )
    if base.checksums:
        bases.write_checksums(folder, base.checksums, backbone.frozen_blocks)
    if scheme := backbone.scheme:
        peft.write_quantization(folder, scheme.name)


def _saved_modules(names: Iterable[str]) -> list[str]:
    """The outermost that hold those tensors whole. PEFT cannot wrap one inside another."""
    modules = dict.fromkeys(name.rpartition(".")[0] for name in names if ".lora_" not in name)
    return [name for name in modules if not name.startswith(tuple(f"{m}." for m in modules))]


def _tensors(backbone: Backbone, lora: Lora, base: Base) -> Iterator[tuple[str, NDArray[Any]]]:
    """By the text model's names."""
    family, found = backbone.family, {}
    for weight in backbone.stored_adapter_weights():
        named = Named.of(weight, family, in_adapter=True)
        for name, values in named.tensors():
            if rank := lora.size_of(naming.module_of(name))[0] or weight.role is not Role.ADAPTER:
                part = tuple(map(slice, named.shape_at(rank)))
                found[weight.key] = values[part]
                if weight.name != "lora_rows":
                    yield name.removeprefix(ADAPTER_PREFIX), values[part]
    for layer in backbone.table_layers():
        module, table = family.adapter_module(layer.layer_path.layer), layer.table
        if layer.row_ids:
            more = hosts.fetch(table.value[np.array(base.more_ids, int)])
            rows = np.concatenate([found[layer.lora_rows.key], more])
            yield f"{module}.{naming.ROWS}", rows
        if table.key in base.other_tables:
            wrapper = ".token_adapter" * bool(layer.row_ids)
            wrapper += ".base_layer" * bool(layer.row_ids or layer.lora_scale)
            yield f"{module}{wrapper}.weight", naming.fetch(table, 0)
    if backbone.spec.tied_head and not family.classifies:
        repeats = {"table": "weight", "lora_a": "lora_B.weight", "lora_b": "lora_A.weight"}
        for kind, suffix in repeats.items():
            if (own := found.get(f"token_embedding/{kind}")) is not None:
                yield f"lm_head.{suffix}", own if kind == "table" else own.T


def _module_by_module(
    names: list[str], backbone: Backbone, lora: Lora, parameters: dict[str, peft_parameters.Size]
) -> dict[str, Any]:
    """The config's targets, ranks and alphas, for modules that are not all alike."""
    family, sizes = backbone.family, {}
    for module in dict.fromkeys(naming.module_of(n) for n in names if ".lora_" in n):
        if family.is_other_part(module):
            # Versions of transformers differ in what comes before the tower's own modules.
            own = other_name(module)
            sizes[own.removeprefix("vision_tower.")] = lora.size_of(own)
        else:
            is_repeat = module == "lm_head" and backbone.spec.tied_head
            own = family.module("token_embedding") if is_repeat else module
            sizes[module] = lora.size_of(multimodal.text_name(own, family))
    targets = {"target_modules": list(sizes)}
    targets |= {"target_parameters": list(parameters)} if parameters else {}
    sizes |= parameters
    return targets | {
        "rank_pattern": {name: rank for name, (rank, _) in sizes.items() if rank != lora.rank},
        "alpha_pattern": {name: alpha for name, (_, alpha) in sizes.items() if alpha != lora.alpha},
    }
