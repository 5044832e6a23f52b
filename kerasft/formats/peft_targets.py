"""Which modules an `adapter_config.json` adapts, and at what rank and alpha, by PEFT's rules."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from kerasft.families.adapting import TABLES, is_named
from kerasft.families.family import Family
from kerasft.formats import multimodal


def is_adapted(config: Mapping[str, Any], spellings: Sequence[str]) -> bool:
    """Whether the module that has these names is a target."""
    excluded, targets = config.get("exclude_modules"), config.get("target_modules")
    if excluded and all(_matches(excluded, name) for name in spellings):
        return False
    if any(is_named(f"{name}.weight", config.get("target_parameters") or ()) for name in spellings):
        return True
    if targets in (None, "all-linear") and not config.get("target_parameters"):
        return bool(_block(spellings[0]))
    return any(_matches(targets or (), name) and _is_chosen(config, name) for name in spellings)


def _matches(names: str | Sequence[str], module: str) -> bool:
    return bool(re.fullmatch(names, module)) if isinstance(names, str) else is_named(module, names)


def _block(module: str) -> list[int]:
    return [int(number) for number in re.findall(r"\.(\d+)\.", module)[:1]]


def _is_chosen(config: Mapping[str, Any], module: str) -> bool:
    """`layers_to_transform` narrows only the targets that are given by the end of their names."""
    chosen, targets = config.get("layers_to_transform"), config["target_modules"]
    if chosen in (None, []) or isinstance(targets, str) or module in targets:
        return True
    lists = config.get("layers_pattern") or r"[^.]*"
    pattern = lists if isinstance(lists, str) else "|".join(lists)
    found = re.search(rf"(?:^|\.)(?:{pattern})\.(?P<block>\d+)\.", module)
    return bool(found and int(found["block"]) in ([chosen] if type(chosen) is int else chosen))


def size_of(config: Mapping[str, Any], spellings: Sequence[str]) -> tuple[int, float]:
    """The module's rank and alpha. The first pattern that ends its name decides each."""

    def value(patterns: str, usual: str) -> Any:
        for pattern, found in (config.get(patterns) or {}).items():
            if any(
                re.search(rf"(^|\.)({pattern})(\.weight)?$", f"{name}.weight") for name in spellings
            ):
                return found
        return config.get(usual, 8)

    return value("rank_pattern", "r"), value("alpha_pattern", "lora_alpha")


def highest_rank(config: Mapping[str, Any]) -> Any:
    return max([config.get("r", 8), *(config.get("rank_pattern") or {}).values()])


def adapted_tables(config: Mapping[str, Any], family: Family) -> list[str]:
    modules = (family.adapter_module(path) for path in TABLES)
    return [m for m in modules if is_adapted(config, multimodal.spellings(m, family))]


def saved_modules(config: Mapping[str, Any], family: Family) -> tuple[str, ...]:
    """Those of `modules_to_save` that are in the text model, by its own names."""
    names = config.get("modules_to_save") or ()
    names = [name for name in names if not family.is_other_part(name)]
    own = (multimodal.text_name(name, family) for name in names)
    return tuple(dict.fromkeys(re.sub(r"^.*\.\d+\.", "", name) for name in own))


def unties(config: Mapping[str, Any], family: Family) -> bool:
    """For a tied base. PEFT trains the embedding and the head apart, unless it is told not to."""
    saved = saved_modules(config, family)
    is_saved = any(is_named(family.adapter_module(path), saved) for path in TABLES)
    trains_one = is_saved or bool(adapted_tables(config, family))
    return trains_one and not config.get("ensure_weight_tying")
