"""Qwen2 and 2.5, with biases before attention; and Qwen3, with norms on its queries and keys."""

from dataclasses import replace

from kerasft.families.common import MODULES, Defaults, read_decoder, read_windows
from kerasft.families.config import Config
from kerasft.families.family import Family
from kerasft.families.spec import Spec

_DEFAULTS = Defaults(vocabulary_size=151936, mlp_width=22016, kv_heads=32, context_length=32768)


def _read(config: Config, defaults: Defaults) -> Spec:
    spec, slides = read_decoder(config, defaults), config.get("use_sliding_window", False)
    window = config.optional_size("sliding_window", 4096) if slides else None
    first = config.get("max_window_layers", 28)
    usual = [bool(window) and block >= first for block in range(spec.depth)]
    return replace(spec, windows=read_windows(config, window, usual))


def _read_2(config: Config) -> Spec:
    return replace(_read(config, _DEFAULTS), attention_bias=True, unbiased_output=True)


def _read_3(config: Config) -> Spec:
    spec = _read(config, _DEFAULTS._replace(head_dim=128))
    return replace(spec, attention_bias=config.get("attention_bias", False), key_norm="head")


QWEN2 = Family("qwen2", "Qwen2ForCausalLM", _read_2, "model.", MODULES)
QWEN3 = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    _read_3,
    "model.",
    MODULES,
    buffers=r"rotary_emb\.inv_freq$|(^|\.)visual\.",
    renames={r"^model\.language_model\.": "model."},
    inside=("qwen3_vl",),
    inner_defaults={"rope_theta": 5e5, "max_position_embeddings": 128000},
)
