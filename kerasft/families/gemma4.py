"""Gemma 4's text model, whose blocks differ in their heads, and may share keys and values."""

from dataclasses import replace
from typing import Any

from kerasft.families.common import (
    BLOCK,
    MODULES,
    OUTPUT_NORMS,
    Defaults,
    read_decoder,
    read_windows,
)
from kerasft.families.config import Config
from kerasft.families.family import Family
from kerasft.families.mixtures import mlp_modules
from kerasft.families.rotary import LAYER_TYPES, read_rotary, ropes_by_type
from kerasft.families.spec import Spec
from kerasft.modeling.settings import Mixture, PerLayer

_DEFAULTS = Defaults(262144, 2304, 9216, 30, 8, 4, 256, 131072, tied_head=True)
_ROPES: tuple[dict[str, object], ...] = (
    {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    {},
)


def _read(config: Config) -> Spec:
    config.require_default("use_bidirectional_attention", "vision")  # Text is causal under that.
    ropes, plain = ropes_by_type(config), config.replacing(rope_parameters=None)
    spec = read_decoder(plain, _DEFAULTS)
    usual = [bool((block + 1) % 6) for block in range(spec.depth)]
    # transformers takes any window from the last block.
    windows = (*read_windows(config, config.size("sliding_window", 512), usual)[:-1], None)
    activation = config.activation("hidden_activation", "gelu_pytorch_tanh")
    size = config.get("hidden_size_per_layer_input", 256)
    per_layer = PerLayer(config.size("vocab_size_per_layer_input", 262144), size, activation)
    if size and per_layer.entries < spec.vocabulary_size:
        config.refuse("vocab_size_per_layer_input", f"Expected {spec.vocabulary_size} or more")
    differences = [_heads(config, spec, block, w) for block, w in enumerate(windows)]
    _share_keys(config, spec, windows, differences)
    rotaries = []
    for window, own in zip(windows, differences, strict=True):
        rope = plain.replacing(rope_parameters=ropes[bool(window)] or _ROPES[bool(window)])
        sizes = own.get("head_dim", spec.head_dim), spec.context_length
        rotaries.append(read_rotary(rope, *sizes, 1e4 if window else 1e6))
    return replace(
        spec,
        activation=activation,
        rotaries=tuple(rotaries),
        windows=windows,
        differences=dict(enumerate(differences)),
        query_scale=1.0,
        attention_bias=config.get("attention_bias", False),
        key_norm="head",
        value_norm=True,
        output_norms=True,
        embedding_scale=spec.width**0.5,
        logit_cap=config.optional_positive("final_logit_softcapping", None),
        per_layer=per_layer if size else None,
        scales_blocks=True,
        mixture=_mixture(config) if config.get("enable_moe_block", False) else None,
    )


def _heads(config: Config, spec: Spec, block: int, window: int | None) -> dict[str, Any]:
    """Releases give the heads of the blocks without a window; transformers saves each block's."""
    from_keys = not window and config.get("attention_k_eq_v", False)
    if "per_layer_config" in config.fields:
        listed = config.section("per_layer_config")
        name = next((n for n in listed.fields if str(n).zfill(9) == f"{block:09}"), "")
        own = listed.section(name)
        for field in own.fields.keys() - {"head_dim", "num_key_value_heads"}:
            own.require_default(field)
        head_dim, name = own.size("head_dim", spec.head_dim), "num_key_value_heads"
    else:
        head_dim = spec.head_dim if window else config.size("global_head_dim", 512)
        own, name = config if from_keys else Config({}), "num_global_key_value_heads"
    kv_heads = own.divisor(name, spec.kv_heads, spec.heads, "attention heads")
    return {"head_dim": head_dim, "kv_heads": kv_heads, "values_from_keys": from_keys}


def _share_keys(
    config: Config, spec: Spec, windows: tuple[int | None, ...], differences: list[dict[str, Any]]
) -> None:
    """Each of the last blocks uses the keys and values of the last one of its type before them."""
    first = spec.depth - config.get("num_kv_shared_layers", 0)
    lenders = {window: block for block, window in enumerate(windows[: max(first, 0)])}
    if lenders.keys() != set(windows):
        config.refuse("num_kv_shared_layers", f"Each of {', '.join(LAYER_TYPES)} must come before")
    width = spec.mlp_width * (1 + config.get("use_double_wide_mlp", False))
    for block in range(first, spec.depth):
        differences[block] |= {"lender": (lender := lenders[windows[block]]), "mlp_width": width}
        differences[lender]["lends_cache"] = True


def _mixture(config: Config) -> Mixture:
    names = "num_experts", "top_k_experts", "moe_intermediate_size"
    experts, chosen, width = (config.size(name, 0) for name in names)
    if chosen > experts:
        config.refuse("top_k_experts", f"It must not be above the {experts} experts")
    return Mixture(experts, chosen, True, width, 0.0, beside_mlp=True)


_PER_LAYER = {
    "per_layer_embedding/vectors": "model.embed_tokens_per_layer",
    "per_layer_embedding/projection": "model.per_layer_model_projection",
    "per_layer_embedding/projection_norm": "model.per_layer_projection_norm",
    "blocks/per_layer/gate": BLOCK + "per_layer_input_gate",
    "blocks/per_layer/out": BLOCK + "per_layer_projection",
    "blocks/per_layer/output_norm": BLOCK + "post_per_layer_input_norm",
}
_EXPERTS = mlp_modules("experts", "experts.{}") | {
    "blocks/router": BLOCK + "router.proj",
    "blocks/router_scale": BLOCK + "router",
    "blocks/gate_scale": BLOCK + "router",
    "blocks/dense_output_norm": BLOCK + "post_feedforward_layernorm_1",
    "blocks/experts_norm": BLOCK + "pre_feedforward_layernorm_2",
    "blocks/experts_output_norm": BLOCK + "post_feedforward_layernorm_2",
}


def _other_modules(spec: Spec) -> dict[str, str]:
    return (_PER_LAYER if spec.per_layer else {}) | (_EXPERTS if spec.mixture else {})


def _unused_keys(spec: Spec) -> str:
    """Releases hold these for the blocks that borrow keys and values too."""
    blocks = "|".join(str(block) for block, own in spec.differences.items() if "lender" in own)
    return rf"^model\.layers\.({blocks})\.self_attn\.[kv]_(proj|norm)\."


GEMMA4 = Family(
    "gemma4_text",
    "Gemma4ForCausalLM",
    _read,
    "model.",
    MODULES | OUTPUT_NORMS | {"blocks/output_scale": BLOCK.removesuffix(".")},
    tensors={
        "blocks/output_scale": {"scale": "layer_scalar"},
        "blocks/router_scale": {"scale": "scale"},
        "blocks/gate_scale": {"scale": "per_expert_scale"},
    },
    other_modules=_other_modules,
    buffers=r"(^|\.)((vision|audio)_tower|embed_(vision|audio))\.",
    other_buffers=_unused_keys,
    renames={r"^model\.language_model\.": "model."},
    inside=("gemma4",),
    stacks_experts=True,
    stacks_adapters=True,
    fits_float16=False,
)
