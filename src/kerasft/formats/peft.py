"""PEFT's `adapter_config.json`."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from kerasft.errors import InputError, require_readable
from kerasft.families.family import Family
from kerasft.files import read_json
from kerasft.formats.source import Source
from kerasft.layers.spec import Lora

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model"
# The folder inside an adapter's own that holds its base, if no other copy of that exists.
BASE = "base"
# How the base was quantized in training. PEFT would warn of another key in its own config.
QUANTIZATION = "base_quantization.json"
QUANTIZATION_VERSION = 1
_TOKENS = "trainable_token_indices"

# Options that are read, or that change nothing once an adapter is trained. Any other must be off.
_HARMLESS = {
    *("r", "lora_alpha", "lora_dropout", "target_modules", "exclude_modules", "fan_in_fan_out"),
    *("base_model_name_or_path", "revision", "task_type", "inference_mode", "auto_mapping"),
    *("peft_version", "megatron_core", "qalora_group_size", "layers_pattern", "runtime_config"),
    *("eva_config", "ensure_weight_tying", "trainable_token_indices"),
}
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other starts (PiSSA, OLoRA, LoftQ, ...) rewrite the base weights when they load.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


def check_options(config: Mapping[str, Any], source: Source) -> None:
    for name, value in config.items():
        if name not in _HARMLESS and (value not in _ALLOWED[name] if name in _ALLOWED else value):
            _refuse(source, name, value)
    if isinstance(ids := config.get(_TOKENS), dict) and len(set(map(tuple, ids.values()))) > 1:
        _refuse(source, _TOKENS, ids)
    if config.get("layers_to_transform") is not None:
        _refuse(source, "layers_to_transform", config["layers_to_transform"])


def _refuse(source: Source, name: str, value: object) -> None:
    raise InputError(
        f"{source.name}/{CONFIG} has {name} = {json.dumps(value)}, which kerasft does not "
        "implement. Merge the adapter with PEFT's merge_and_unload, and load the result."
    )


def read_quantization(source: Source) -> str | None:
    if not (found := source.find(QUANTIZATION)):
        return None
    content = read_json(found)
    version, name = content.get("format_version"), content.get("quantize")
    if type(version) is not int or not isinstance(name, str) or not name:
        raise InputError(
            f"{found} needs a format_version and a quantize. Fetch it again, or delete it and "
            "give the quantization yourself."
        )
    require_readable(f"{found} is", version, QUANTIZATION_VERSION)
    return name


def read_lora(config: Mapping[str, Any], tensor_names: Iterable[str]) -> Lora:
    """The targets come from the tensors, since the config may give them as a pattern."""
    found = (re.search(r"(\w+\.\w+)\.lora_A\.weight$", name) for name in tensor_names)
    targets = tuple(sorted({match[1] for match in found if match}))
    rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)
    ids = config.get(_TOKENS) or ()
    ids = next(iter(ids.values())) if isinstance(ids, dict) else ids
    return Lora(rank, alpha, config.get("lora_dropout") or 0.0, targets, tuple(ids))


def adapter_config(lora: Lora, family: Family, base: Source, tied: bool) -> dict[str, Any]:
    tables = (
        family.adapter_module(path).rpartition(".")[2] for path in ("token_embedding", "head")
    )
    ids = list(lora.token_ids)
    rows = {_TOKENS: ids if tied else dict.fromkeys(tables, ids)} if ids else {}
    return rows | {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": list(lora.target_modules),
        "fan_in_fan_out": family.stores_inputs_first,
        "bias": "none",
        "inference_mode": True,
    }
