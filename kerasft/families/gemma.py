"""Gemma 1 and 2, and the text model of Gemma 3."""

from dataclasses import replace

from kerasft.families.common import (
    MODULES,
    OUTPUT_NORMS,
    Defaults,
    read_decoder,
    read_windows,
)
from kerasft.families.config import Config
from kerasft.families.family import Family
from kerasft.families.rotary import read_rotary, ropes_by_type
from kerasft.families.spec import Spec

_FIRST = Defaults(256000, 3072, 24576, 28, 16, 16, 256, 8192, activation="gelu", tied_head=True)
_SECOND = _FIRST._replace(width=2304, mlp_width=9216, depth=26, heads=8, kv_heads=4)
_THIRD = _SECOND._replace(vocabulary_size=262208, context_length=131072)


def _read(config: Config, defaults: Defaults = _FIRST) -> Spec:
    config.require_default("use_bidirectional_attention", False)
    spec = read_decoder(config, defaults)
    return replace(
        spec,
        # The first releases say gelu, and were trained with its approximation.
        activation="gelu_tanh" if spec.activation == "gelu" else spec.activation,
        attention_bias=config.get("attention_bias", False),
        embedding_scale=spec.width**0.5,
        norm_offset=1.0,
    )


def _read_later(config: Config, defaults: Defaults, period: int) -> Spec:
    """Every `period`th block sees all its past."""
    spec = _read(config, defaults)
    usual = [bool((block + 1) % period) for block in range(spec.depth)]
    return replace(
        spec,
        activation=config.activation("hidden_activation", "gelu_pytorch_tanh"),
        query_scale=config.positive("query_pre_attn_scalar", 256.0) ** -0.5,
        windows=read_windows(config, config.optional_size("sliding_window", 4096), usual),
        output_norms=True,
    )


def _read_2(config: Config) -> Spec:
    return replace(
        _read_later(config, _SECOND, period=2),
        score_cap=config.optional_positive("attn_logit_softcapping", 50.0),
        logit_cap=config.optional_positive("final_logit_softcapping", 30.0),
    )


def _read_3(config: Config) -> Spec:
    config.require_default("attn_logit_softcapping")
    fields, (full, local) = config.fields, ropes_by_type(config)
    plain = config.replacing(rope_parameters=None, rope_scaling=None)
    spec = _read_later(plain, _THIRD, config.size("sliding_window_pattern", 6))
    # Blocks with a window have rotary settings of their own.
    wide = plain.replacing(rope_parameters={**full, **config.section("rope_scaling").fields})
    near = plain.replacing(rope_parameters=local, rope_theta=fields.get("rope_local_base_freq"))
    rotaries = [
        read_rotary(each, spec.head_dim, spec.context_length, theta)
        for each, theta in ((wide, 1e6), (near, 1e4))
    ]
    return replace(
        spec,
        rotaries=tuple(rotaries[bool(window)] for window in spec.windows),
        key_norm="head",
        logit_cap=config.optional_positive("final_logit_softcapping", None),
    )


GEMMA = Family("gemma", "GemmaForCausalLM", _read, "model.", MODULES)
GEMMA2 = Family(
    "gemma2", "Gemma2ForCausalLM", _read_2, "model.", MODULES | OUTPUT_NORMS, fits_float16=False
)
GEMMA3 = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    _read_3,
    "model.",
    MODULES | OUTPUT_NORMS,
    buffers=r"(^|\.)(vision_tower|multi_modal_projector)\.",
    renames={r"^language_model\.": "", r"^model\.language_model\.": "model."},
    inside=("gemma3",),
    fits_float16=False,
)
