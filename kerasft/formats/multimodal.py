"""Where the text model sits in a multimodal one: in its config, and in its modules' names."""

import re
from collections.abc import Mapping
from typing import Any

from kerasft.families.family import Family

_TEXT = "language_model."


def holds(config: Mapping[str, Any], family: Family) -> bool:
    return config.get("model_type") in family.inside


def other_modules(family: Family) -> str:
    """As PEFT's `exclude_modules`, which keeps a name such as `q_proj` from matching in a tower."""
    return rf"(?!(.*\.)?({re.escape(family.inner_name)}|lm_head$)).*"


def text_name(name: str, family: Family) -> str:
    """What the text model alone would call a module or a tensor."""
    for pattern, replacement in family.renames.items() if family.inside else ():
        name = re.sub(pattern, replacement, name)
    if family.live_body and name.startswith(family.body):
        return family.live_body + name.removeprefix(family.body)
    return name


def live_name(name: str, family: Family) -> str:
    """What transformers calls a text model's module, once it has loaded the whole model."""
    inside = name.removeprefix(family.body)
    return name if inside == name else f"{family.body}{family.inner_name}{inside}"


def spellings(name: str, family: Family) -> list[str]:
    """Those that an adapter may use. Before version 4.52, transformers' were the files'."""
    return [name, live_name(name, family), _TEXT + name] if family.inside else [name]


def without_prefix(name: str) -> str:
    return name.replace(_TEXT, "")


def for_either(config: Mapping[str, Any]) -> dict[str, Any]:
    """An adapter's config with names that PEFT finds in the whole model and in the text model."""

    def shortened(names: Any) -> Any:
        if isinstance(names, dict):
            return dict(zip(shortened(list(names)), names.values(), strict=True))
        return [name.rpartition(_TEXT)[2] for name in names]

    lists = (
        "target_modules",
        "target_parameters",
        "modules_to_save",
        "rank_pattern",
        "alpha_pattern",
    )
    return {name: shortened(value) if name in lists else value for name, value in config.items()}


def stored_head(stored_embedding: str) -> str:
    return _TEXT * stored_embedding.startswith(_TEXT) + "lm_head.weight"


def trained_config(source: Mapping[str, Any], size: int, tied: bool, dtype: str) -> dict[str, Any]:
    """The source's config, with all that training may change."""
    typed, tying = {"dtype": dtype, "torch_dtype": dtype}, {"tie_word_embeddings": tied}
    parts = {k: v | typed for k, v in source.items() if k.endswith("_config") and type(v) is dict}
    parts["text_config"] = parts.get("text_config", typed) | tying | {"vocab_size": size}
    repeated = {"vocab_size": size} if "vocab_size" in source else {}
    return {**source, **parts, **typed, **tying, **repeated}
