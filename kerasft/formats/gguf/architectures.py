"""Each family as llama.cpp knows it: its name there, its settings, and what it cannot vary.

llama.cpp writes much of a family into its code, and would run a model that differs without a word.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kerasft.families.spec import Spec
from kerasft.modeling.settings import (
    Clamp,
    ConvolutionSettings,
    DeltaNetSettings,
    MambaSettings,
    RecurrenceSettings,
)

# Keys without the architecture's name before them.
Keys = dict[str, Any]
_GELU = "gelu_tanh", "gelu"
_SIGMOID = 2
_EVERY_BIAS = "inputs", "output", "mlp"
_AFTER_ATTENTION = {"blocks/mlp_norm": "post_attention_norm"}


def _usual_scale(spec: Spec) -> float:
    return float(spec.head_dim**-0.5)


@dataclass(frozen=True)
class Architecture:
    name: str
    # Gives its own keys, and whether the model has each thing that llama.cpp lacks for it.
    own: Callable[[Spec], tuple[Keys, Mapping[str, object]]] = lambda spec: ({}, {})
    activations: tuple[str, ...] = ("silu",)
    # Where it may have them: on attention's inputs, on its output, and in the MLP.
    biases: tuple[str, ...] = ("inputs",)
    query_scale: Callable[[Spec], float] = _usual_scale
    # Whether the features that turn together are neighbours, and not half a head apart.
    adjacent_pairs: bool = False
    # Whether a tensor can give each rotary frequency.
    frequency_factors: bool = False
    # Whether the heads together must be as wide as the model.
    is_square: bool = False
    has_windows: bool = False
    # Whether it reads an output layer even from a model that ties it.
    needs_head: bool = False
    # The layers that it does not call by their usual names.
    names: Mapping[str, str] = field(default_factory=dict)


def _period(is_between: list[bool]) -> int | None:
    """That of blocks of which every so many is not marked, if they have one."""
    period = [*is_between, False].index(False) + 1
    usual = [bool((block + 1) % period) for block in range(len(is_between))]
    return period if is_between == usual else None


def _periodic_windows(spec: Spec) -> tuple[Keys, dict[str, object]]:
    period, window = _period([*map(bool, spec.windows)]), max(filter(None, spec.windows), default=0)
    keys = {"attention.sliding_window": window or spec.context_length}
    keys["attention.sliding_window_pattern"] = period or 0
    return keys if spec.windows else {}, {"layer_types that do not repeat": not period}


def _gemma_scale(depth_of_27b: int) -> Callable[[Spec], float]:
    return lambda s: (s.width // s.heads if s.depth == depth_of_27b else s.head_dim) ** -0.5


def _gemma(spec: Spec) -> tuple[Keys, dict[str, object]]:
    return {}, {"an output layer that is not the embedding": not spec.tied_head}


def _gemma2(spec: Spec) -> tuple[Keys, dict[str, object]]:
    keys, lacks = _periodic_windows(spec)
    keys |= {"attn_logit_softcapping": spec.score_cap, "final_logit_softcapping": spec.logit_cap}
    lacks["no soft caps"] = not (spec.score_cap and spec.logit_cap)
    return keys, lacks | _gemma(spec)[1]


def _gemma3(spec: Spec) -> tuple[Keys, dict[str, object]]:
    keys, lacks = _periodic_windows(spec)
    return keys | {"final_logit_softcapping": spec.logit_cap}, lacks


def _gemma4(spec: Spec) -> tuple[Keys, dict[str, object]]:
    blocks, slides = [spec.of_block(n) for n in range(spec.depth)], [*map(bool, spec.windows)]
    sizes = {(near, block.head_dim) for near, block in zip(slides, blocks, strict=True)}
    far, near = dict(sizes)[False], dict(sizes).get(True, spec.head_dim)
    first = next((n for n, block in enumerate(blocks) if block.lender is not None), spec.depth)
    keys = {
        **{f"attention.{name}_length": far for name in ("key", "value")},
        **{f"attention.{name}_length_swa": near for name in ("key", "value")},
        "rope.dimension_count_swa": near,
        "attention.head_count_kv": [block.kv_heads for block in blocks],
        "feed_forward_length": [block.mlp_width for block in blocks],
        "attention.sliding_window": max(filter(None, spec.windows), default=spec.context_length),
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": spec.depth - first,
        "embedding_length_per_layer_input": spec.per_layer.size if spec.per_layer else 0,
        "final_logit_softcapping": spec.logit_cap or 0.0,
    }
    lent = (blocks[n].lender != first - 1 - slides[n] for n in range(first, spec.depth))
    return keys, {
        "heads of several sizes in one type of layer": len(sizes) > len(set(slides)),
        "keys shared from other blocks than the last two that have any": any(lent),
    }


def _gpt2(spec: Spec) -> tuple[Keys, dict[str, object]]:
    return {}, {"scale_attn_by_inverse_layer_idx": spec.scale_by_depth}


def _gpt_neox(spec: Spec) -> tuple[Keys, dict[str, object]]:
    return {"use_parallel_residual": spec.parallel}, {"no attention_bias": not spec.attention_bias}


def _falcon(spec: Spec) -> tuple[Keys, dict[str, object]]:
    return {}, {"no parallel_attn": not spec.parallel}


def _granite(spec: Spec) -> tuple[Keys, dict[str, object]]:
    keys = {"embedding_scale": spec.embedding_scale, "residual_scale": spec.residual_scale}
    return keys | {"attention.scale": spec.query_scale, "logit_scale": 1 / spec.output_scale}, {}


def _smollm3(spec: Spec) -> tuple[Keys, dict[str, object]]:
    usual = [bool((block + 1) % 4) for block in range(spec.depth)]
    return {}, {"no_rope_layers other than every fourth": [*map(bool, spec.rotaries)] != usual}


def _ministral3(spec: Spec) -> tuple[Keys, dict[str, object]]:
    growth, period = spec.query_growth or (0.0, spec.context_length)
    keys = {"attention.temperature_scale": growth, "rope.scaling.original_context_length": period}
    return keys, {}


def _gpt_oss(spec: Spec) -> tuple[Keys, dict[str, object]]:
    keys, lacks = _periodic_windows(spec)
    lacks["another swiglu_limit or swiglu_alpha"] = spec.clamp != Clamp(7.0, 1.702)
    return keys, lacks | {"no attention_bias": not spec.attention_bias}


def _qwen_experts(spec: Spec) -> tuple[Keys, dict[str, object]]:
    mixture = spec.mixture
    return {}, {
        "blocks without experts": not mixture or mixture.dense_blocks,
        "no norm_topk_prob": mixture and not mixture.normalised,
    }


def _routed(spec: Spec) -> tuple[Keys, dict[str, object]]:
    """DeepSeek's router."""
    if not (mixture := spec.mixture):
        return {}, {"no experts": True}
    groups, chosen = mixture.groups or (1, 1)
    keys: Keys = {"expert_group_count": groups, "expert_group_used_count": chosen}
    return (keys if chosen < groups else {}) | {
        "leading_dense_block_count": len(mixture.dense_blocks),
        "expert_shared_count": max(mixture.shared_width // mixture.width, 1),
        "expert_weights_scale": mixture.scale,
        "expert_weights_norm": mixture.normalised,
        "expert_gating_func": _SIGMOID,
    }, {}


def _deepseek(spec: Spec) -> tuple[Keys, dict[str, object]]:
    """llama.cpp caches the short vector itself, as one head of keys and values."""
    (keys, lacks), latent, rotary = _routed(spec), spec.latent, spec.rotaries[0]
    assert latent
    assert rotary
    keys |= {
        "attention.head_count_kv": 1,
        "attention.key_length": latent.rank + latent.rotary_dim,
        "attention.value_length": latent.rank,
        "attention.key_length_mla": spec.head_dim,
        "attention.value_length_mla": latent.value_dim,
        "attention.q_lora_rank": latent.query_rank or 0,
        "attention.kv_lora_rank": latent.rank,
    }
    growth = math.sqrt(spec.query_scale / _usual_scale(spec)) - 1
    if rotary.source.kind == "yarn" and growth > 1e-9:
        keys["rope.scaling.yarn_log_multiplier"] = growth / math.log(rotary.source.factor)
        keys["rope.scaling.attn_factor"] = 1.0
    elif growth > 1e-9:
        lacks["mscale_all_dim without YaRN"] = True
    return keys, lacks | {"an mscale that is not mscale_all_dim": rotary.scale != 1}


def _lfm2(spec: Spec) -> tuple[Keys, dict[str, object]]:
    mixer = next(iter(spec.mixers.values()), ConvolutionSettings(3))
    assert isinstance(mixer, ConvolutionSettings)
    keys = {"attention.head_count_kv": _attending(spec), "shortconv.l_cache": mixer.size}
    return keys, {"conv_bias": mixer.bias}


def _attending(spec: Spec) -> list[int]:
    """Each block's heads of keys. llama.cpp knows the other kinds of block by their having none."""
    blocks = range(spec.depth)
    return [spec.kv_heads * (n not in spec.mixers and spec.of_block(n).has_mixer) for n in blocks]


def recurrence_of(spec: Spec) -> RecurrenceSettings | None:
    mixer = next(iter(spec.mixers.values()), None)
    return mixer.sizes if isinstance(mixer, DeltaNetSettings | MambaSettings) else None


def _recurrence(spec: Spec) -> tuple[Keys, dict[str, object]]:
    if not (sizes := recurrence_of(spec)):
        return {}, {"no recurrent block": True}
    return {
        "ssm.conv_kernel": sizes.convolution.size,
        "ssm.state_size": sizes.key_dim,
        "ssm.group_count": sizes.groups,
        "ssm.time_step_rank": sizes.heads,
        "ssm.inner_size": sizes.heads * sizes.value_dim,
    }, {}


def _delta_net(spec: Spec) -> tuple[Keys, dict[str, object]]:
    (keys, lacks), sizes, rotary = _recurrence(spec), recurrence_of(spec), spec.rotaries[0]
    assert rotary
    period, pairs = _period([n in spec.mixers for n in range(spec.depth)]), len(rotary.frequencies)
    # The axes of a picture's positions take the pairs in turn. For text they are all alike.
    sections = [len(range(axis, pairs, 3)) for axis in range(3)]
    keys |= {"full_attention_interval": period, "rope.dimension_sections": [*sections, 0]}
    lacks["layer_types that do not repeat"] = not period
    lacks["linear keys and values of two sizes"] = sizes and sizes.key_dim != sizes.value_dim
    return keys, lacks


def _sparse_delta_net(spec: Spec) -> tuple[Keys, dict[str, object]]:
    keys, lacks = _delta_net(spec)
    return keys, lacks | _qwen_experts(spec)[1]


def _nemotron(spec: Spec) -> tuple[Keys, dict[str, object]]:
    (keys, lacks), mixture = _recurrence(spec), spec.mixture
    has_mlp = [spec.of_block(block).has_mlp for block in range(spec.depth)]
    width = mixture.width if mixture else spec.mlp_width
    keys |= _routed(spec)[0] | {"attention.head_count_kv": _attending(spec)}
    keys |= {"feed_forward_length": [width * each for each in has_mlp]}
    mixers = [each for each in spec.mixers.values() if isinstance(each, MambaSettings)]
    return keys, lacks | {
        "use_bias": any(mixer.bias for mixer in mixers),
        "a time_step_limit": any(mixer.step_limits != (0, math.inf) for mixer in mixers),
        "both experts and plain MLPs": mixture and any(has_mlp[n] for n in mixture.dense_blocks),
    }


def _t5(spec: Spec) -> tuple[Keys, dict[str, object]]:
    encoder = spec.encoder
    assert encoder
    keys = {
        "block_count": encoder.depth,
        "decoder_block_count": spec.depth,
        "attention.relative_buckets_count": encoder.buckets,
        "decoder_start_token_id": encoder.start_id,
    }
    return keys, {
        "a relative_attention_max_distance other than 128": encoder.max_distance != 128,
        "a decoder that is deeper than its encoder": spec.depth > encoder.depth,
        "a gated ReLU, or a GELU with no gate": spec.gated_mlp == (spec.activation == "relu"),
    }


def _of_t5(path: str, name: str) -> dict[str, str]:
    parts = {"/query": "q", "/key": "k", "/value": "v", "/out": "o", "_norm": "norm"}
    return {path + ours: f"{name}_{theirs}" for ours, theirs in parts.items()}


_T5_NAMES = {
    **_of_t5("encoder/attention", "attn"),
    **_of_t5("blocks/attention", "attn"),
    **_of_t5("blocks/cross_attention", "cross_attn"),
    **{f"encoder/mlp{end}": f"ffn_{end[1:]}" for end in ("/gate", "/up", "/down", "_norm")},
    "encoder_bias": "enc.blk.0.attn_rel_b",
    "decoder_bias": "dec.blk.0.attn_rel_b",
    "encoder_norm": "enc.output_norm",
    "final_norm": "dec.output_norm",
}
_LLAMA = Architecture("llama", biases=_EVERY_BIAS, adjacent_pairs=True, frequency_factors=True)
_GEMMA = Architecture("gemma", _gemma, _GELU, biases=())
_OLMO = Architecture(
    "olmo2", _periodic_windows, biases=(), is_square=True, has_windows=True, needs_head=True
)
_QWEN35 = Architecture("qwen35", _delta_net, biases=(), names=_AFTER_ATTENTION)
_T5 = Architecture("t5", _t5, ("relu", *_GELU), query_scale=lambda spec: 1.0, names=_T5_NAMES)
_FALCON_NORMS = {"blocks/attention_norm": "attn_norm_2", "blocks/mlp_norm": "attn_norm"}
_LFM2_NAMES = {
    "final_norm": "token_embd_norm",
    "blocks/mixer/inputs": "shortconv.in_proj",
    "blocks/mixer/convolution": "shortconv.conv",
    "blocks/mixer/out": "shortconv.out_proj",
}

# By `model_type`.
ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), _LLAMA),
    "ministral3": replace(_LLAMA, name="mistral3", own=_ministral3),
    "granite": replace(_LLAMA, name="granite", own=_granite, query_scale=lambda s: s.query_scale),
    "smollm3": Architecture("smollm3", _smollm3, adjacent_pairs=True),
    "qwen2": Architecture("qwen2", is_square=True),
    "qwen3": Architecture("qwen3"),
    "qwen3_moe": Architecture("qwen3moe", _qwen_experts),
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": replace(_QWEN35, name="qwen35moe", own=_sparse_delta_net),
    "qwen3_next": replace(_QWEN35, name="qwen3next", own=_sparse_delta_net),
    "gemma": _GEMMA,
    "gemma2": replace(
        _GEMMA, name="gemma2", own=_gemma2, query_scale=_gemma_scale(46), has_windows=True
    ),
    "gemma3_text": replace(
        _GEMMA, name="gemma3", own=_gemma3, query_scale=_gemma_scale(62), has_windows=True
    ),
    "gemma4_text": Architecture(
        "gemma4", _gemma4, _GELU, (), lambda spec: 1.0, frequency_factors=True, has_windows=True
    ),
    "gpt2": Architecture("gpt2", _gpt2, _GELU, _EVERY_BIAS),
    "gpt_neox": Architecture("gptneox", _gpt_neox, _GELU, _EVERY_BIAS, needs_head=True),
    "falcon": Architecture("falcon", _falcon, _GELU, biases=()),
    **dict.fromkeys(("olmo2", "olmo3"), _OLMO),
    "phi3": Architecture("phi3", is_square=True, frequency_factors=True),
    "gpt_oss": Architecture(
        "gpt-oss",
        _gpt_oss,
        biases=_EVERY_BIAS,
        has_windows=True,
        needs_head=True,
        names=_AFTER_ATTENTION,
    ),
    "lfm2": Architecture("lfm2", _lfm2, is_square=True, names=_LFM2_NAMES),
    "deepseek_v3": Architecture(
        "deepseek2", _deepseek, biases=(), query_scale=lambda spec: spec.query_scale
    ),
    "glm4_moe": Architecture("glm4moe", _routed, names=_AFTER_ATTENTION),
    "nemotron_h": Architecture(
        "nemotron_h", _nemotron, ("relu2",), _EVERY_BIAS, names={"blocks/mlp_norm": "attn_norm"}
    ),
    **dict.fromkeys(("t5", "mt5"), _T5),
}


def architecture_of(model_type: str, spec: Spec) -> Architecture | None:
    found = ARCHITECTURES.get(model_type)
    if found and model_type == "falcon" and spec.input_norms == 2:
        return replace(found, names=_FALCON_NORMS)
    if found and model_type == "nemotron_h" and spec.mixture:
        return replace(found, name="nemotron_h_moe")
    return found
