"""PEFT's `adapter_config.json`, and our file beside it that names the base's quantization."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from kerasft._internal.errors import InputError, require_readable
from kerasft._internal.files import read_json, write_json
from kerasft.families.family import Family
from kerasft.formats import peft_targets
from kerasft.formats.source import ModelSource
from kerasft.modeling.lora import Lora

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model"
# Of every tensor's name.
PREFIX = "base_model.model."
# The folder inside an adapter's own that holds its base, if no other copy of that exists.
BASE = "base"
# How the base was quantized in training. PEFT would warn of another key in its own config.
QUANTIZATION = "base_quantization.json"
QUANTIZATION_VERSION = 1
CLASSIFYING = "SEQ_CLS"
_TASK_TYPES = {"CausalLM": "CAUSAL_LM", "Seq2SeqLM": "SEQ_2_SEQ_LM", "TextClassifier": CLASSIFYING}
_TOKENS, _SAVED, _TYING = "trainable_token_indices", "modules_to_save", "ensure_weight_tying"

# Options that are read, or that change nothing once an adapter is trained. Any other must be off.
_HARMLESS = {
    *("r", "lora_alpha", "lora_dropout", "target_modules", "exclude_modules", "fan_in_fan_out"),
    *("base_model_name_or_path", "revision", "task_type", "inference_mode", "auto_mapping"),
    *("peft_version", "megatron_core", "qalora_group_size", "layers_pattern", "runtime_config"),
    *("eva_config", "ensure_weight_tying", "trainable_token_indices"),
    *("use_rslora", "use_dora", "modules_to_save"),
    *("layers_to_transform", "rank_pattern", "alpha_pattern", "target_parameters"),
}
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other starts (PiSSA, OLoRA, LoftQ, ...) rewrite the base weights when they load.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


def _is_list(value: object, kind: type) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)


def _are_ids(value: object) -> bool:
    lists = value.values() if isinstance(value, dict) else [value]
    return value is None or all(_is_list(each, int) for each in lists)


def _is_pattern(value: object) -> bool:
    try:
        return isinstance(value, str) and bool(re.compile(f"({value})"))
    except re.error:
        return False


def _are_modules(value: object) -> bool:
    return value is None or _is_pattern(value) or _is_list(value, str)


def _are_patterns(value: object) -> bool:
    return all(map(_is_pattern, value if isinstance(value, list) else [value or ""]))


def _is_table(value: object, *kinds: type) -> bool:
    return value is None or (
        isinstance(value, dict)
        and all(_is_pattern(key) and type(n) in kinds and n > 0 for key, n in value.items())
    )


_KINDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "r": ("a whole number", lambda value: type(value) is int),
    "target_modules": ("a list of names, or a regular expression", _are_modules),
    "exclude_modules": ("a list of names, or a regular expression", _are_modules),
    "layers_pattern": ("regular expressions", _are_patterns),
    "layers_to_transform": (
        "block numbers",
        lambda value: value is None or type(value) is int or _is_list(value, int),
    ),
    "rank_pattern": ("regular expressions with ranks", lambda value: _is_table(value, int)),
    "alpha_pattern": ("regular expressions with numbers", lambda v: _is_table(v, int, float)),
    "lora_alpha": ("a number", lambda value: type(value) in (int, float)),
    "lora_dropout": ("a number", lambda value: value is None or type(value) in (int, float)),
    "use_rslora": ("true or false", lambda value: value in (None, False, True)),
    "use_dora": ("true or false", lambda value: value in (None, False, True)),
    "target_parameters": ("a list of names", lambda value: value is None or _is_list(value, str)),
    _SAVED: ("a list of names", lambda value: value is None or _is_list(value, str)),
    _TOKENS: ("a list of token ids", _are_ids),
}


def check_options(config: Mapping[str, Any], source: ModelSource) -> None:
    for name, value in config.items():
        if name not in _HARMLESS and (value not in _ALLOWED[name] if name in _ALLOWED else value):
            _refuse(source, name, value)
    for name, (expected, is_valid) in _KINDS.items():
        if name in config and not is_valid(config[name]):
            raise InputError(
                f"{source.name}/{CONFIG} has {name} = {json.dumps(config[name])}. Expected "
                f"{expected}. Correct it, or save the adapter again."
            )
    if isinstance(ids := config.get(_TOKENS), dict) and len(set(map(tuple, ids.values()))) > 1:
        _refuse(source, _TOKENS, ids)


def unties(config: Mapping[str, Any], source: ModelSource, family: Family) -> bool:
    """Whether the adapter gives a tied base a head of its own."""
    if (found := peft_targets.unties(config, family)) and config.get(_TOKENS):
        _refuse(source, _TOKENS, config[_TOKENS], f" beside a table that trains without {_TYING}")
    return found and family.adapts_tables


def _refuse(source: ModelSource, name: str, value: object, where: str = "") -> None:
    raise InputError(
        f"{source.name}/{CONFIG} has {name} = {json.dumps(value)}, which kerasft does not "
        f"implement{where}. Merge the adapter with PEFT's merge_and_unload, and load the result."
    )


def read_quantization(source: ModelSource) -> str | None:
    if not (found := source.find(QUANTIZATION)):
        return None
    content = read_json(found)
    version, name = content.get("format_version"), content.get("quantize")
    if type(version) is not int or version < 1 or not isinstance(name, str):
        raise InputError(
            f"{found} needs a format_version and a quantize. Fetch it again, or delete it and "
            "give the quantization yourself."
        )
    require_readable(f"{found} is", version, QUANTIZATION_VERSION)
    if not re.fullmatch(r"int8|nf4|mxfp4|(int8|(uint|fp)[48])-g[1-9]\d*", name):
        raise InputError(f"{found} has quantize = {name!r}. Expected int8 or nf4. Correct it.")
    return name


def write_quantization(folder: Path, name: str) -> None:
    write_json(folder / QUANTIZATION, {"format_version": QUANTIZATION_VERSION, "quantize": name})


def read_lora(config: Mapping[str, Any], tensor_names: Iterable[str], family: Family) -> Lora:
    """The targets come from the tensors, since the config may give them as a pattern."""
    ending = re.compile(r"(([a-zA-Z]\w*\.)?\w+)\.lora_(A\.weight|embedding_A)$")
    found = (ending.search(name.removeprefix(PREFIX)) for name in tensor_names)
    targets = tuple(sorted({match[1] for match in found if match}))
    rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)
    ids = config.get(_TOKENS) or ()
    ids = next(iter(ids.values())) if isinstance(ids, dict) else ids
    kinds = bool(config.get("use_rslora")), bool(config.get("use_dora"))
    dropout = config.get("lora_dropout") or 0.0
    saved = peft_targets.saved_modules(config, family)
    return Lora(rank, alpha, dropout, targets, tuple(ids), *kinds, saved)


def adapter_config(
    lora: Lora, family: Family, base: ModelSource, tied: bool, keys: Collection[str]
) -> dict[str, Any]:
    """`keys` are those of the adapter's weights."""
    paths = (key.removesuffix("/lora_rows") for key in keys if key.endswith("/lora_rows"))
    tables, ids = (family.adapter_module(p).rpartition(".")[2] for p in paths), [*lora.token_ids]
    targets = list(lora.target_modules)
    if tied and "token_embedding/lora_a" in keys:
        targets += [family.module("token_embedding"), family.adapter_module("head")]
    options = {
        _TOKENS: ids if tied else dict.fromkeys(tables, ids),
        _SAVED: list(lora.modules_to_save),
        _TYING: tied and any(f"token_embedding/{kind}" in keys for kind in ("table", "lora_a")),
        "use_rslora": lora.use_rslora,
        "use_dora": lora.use_dora,
    }
    return {name: value for name, value in options.items() if value} | {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES[family.task],
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": list(dict.fromkeys(targets)),
        "fan_in_fan_out": family.stores_inputs_first,
        "bias": "none",
        "inference_mode": True,
    }
