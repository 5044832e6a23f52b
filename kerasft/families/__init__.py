"""Model families. Each is a reader for its config, and the names of its tensors."""

import contextlib
import difflib
import importlib.metadata
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kerasft._internal.errors import InputError
from kerasft.families import (
    classifying,
    deepseek,
    falcon,
    gemma,
    gemma4,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    mixtures,
    nemotron_h,
    olmo,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
    t5,
    unified_io,
)
from kerasft.families.config import Config
from kerasft.families.family import Family

_ALL = (
    *(falcon.FALCON, gemma.GEMMA, gemma.GEMMA2, gemma.GEMMA3, gpt_neox.GPT_NEOX, gpt2.GPT2),
    *(llama.LLAMA, mistral.MISTRAL, olmo.OLMO2, phi3.PHI3, qwen.QWEN2, qwen.QWEN3),
    *(smollm3.SMOLLM3, mixtures.MIXTRAL, mixtures.QWEN3_MOE),
    *(qwen3_5.QWEN3_5, qwen3_5.QWEN3_5_MOE, qwen3_5.QWEN3_NEXT, gemma4.GEMMA4, gpt_oss.GPT_OSS),
    *(lfm2.LFM2, mistral.MINISTRAL3, olmo.OLMO3, granite.GRANITE),
    *(deepseek.DEEPSEEK_V3, deepseek.GLM4_MOE, nemotron_h.NEMOTRON_H),
)
FAMILIES = {family.model_type: family for family in _ALL}
ENCODER_DECODERS = {family.model_type: family for family in (t5.T5, t5.MT5)}
# These describe the text model, but a multimodal config keeps them at its top.
_OUTER = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings")


def family_of(config: Mapping[str, Any]) -> Family:
    model_type = config.get("model_type")
    if isinstance(model_type, str) and model_type not in FAMILIES:
        for entry in importlib.metadata.entry_points(group="kerasft.families", name=model_type):
            entry.load()  # An installed package's module, which calls `register_family`.
    known = ENCODER_DECODERS | {unified_io.MODEL_TYPE: unified_io.UNIFIED_IO} | FAMILIES
    if not isinstance(model_type, str) or model_type not in known:
        raise InputError(
            f"config.json has model_type {model_type!r}, which kerasft does not implement."
            f"{_nearest(model_type)} Choose a model of one of these types: "
            f"{', '.join(sorted(known))}; or add it with kerasft.register_family."
        )
    family = known[model_type]
    family = classifying.as_classifier(family) if classifying.is_classifier(config) else family
    if not (family.other_modules or family.other_buffers):
        return family
    spec = family.spec(config)
    modules = {**family.modules, **(family.other_modules(spec) if family.other_modules else {})}
    buffers = [family.buffers, *([family.other_buffers(spec)] if family.other_buffers else [])]
    return replace(family, modules=modules, buffers="|".join(buffers))


def _nearest(model_type: object) -> str:
    """By name, which is how a maker's models are related."""
    names = {n: name for name, family in FAMILIES.items() for n in (*family.inside, name)}
    found = difflib.get_close_matches(str(model_type), names, n=1, cutoff=0.5)
    return f" The nearest by name is {names[found[0]]}." if found else ""


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config itself, or that of the text model inside a multimodal one."""
    if not (family := next((f for f in _ALL if config.get("model_type") in f.inside), None)):
        return config
    names = *_OUTER, "quantization_config", *classifying.FIELDS * classifying.is_classifier(config)
    outer = {name: config[name] for name in names if config.get(name) is not None}
    inner = {**family.inner_defaults, **Config(config).section("text_config").fields}
    with contextlib.suppress(KeyError, TypeError):
        if outer["pad_token_id"] >= inner["vocab_size"]:  # SmolVLM's is left from a larger model.
            del outer["pad_token_id"]
    # Some multimodal models can hold any text model. Qwen3-VL's is Qwen3 under another name.
    own = inner.get("model_type")
    own = family.model_type if own in (None, "", f"{config['model_type']}_text") else own
    return {**inner, **outer, "model_type": own}
