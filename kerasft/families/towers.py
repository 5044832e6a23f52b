"""The vision-language models: each one's tower, read from its config, and its tensors' names.

Names are those of `other_name`.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kerasft._internal.errors import InputError
from kerasft.families.config import Config
from kerasft.families.family import Family
from kerasft.families.rotary import rope_section
from kerasft.families.spec import Spec
from kerasft.modeling.towers.settings import TowerSpec

_PREFIX = "tower/"


@dataclass(frozen=True)
class Vision:
    spec: TowerSpec
    # It has only the tower's and the projector's names.
    family: Family
    config: Mapping[str, Any]


class _Read(NamedTuple):
    spec: TowerSpec
    modules: Mapping[str, str]
    tensors: Mapping[str, Mapping[str, str]] = {}


def vision_of(config: Mapping[str, Any] | None, family: Family, text: Spec) -> Vision:
    """`config` is the whole model's, if it is multimodal."""
    if family.classifies:
        raise InputError("A classifier takes no pictures. Give it rows of text alone.")
    if not config:
        raise InputError(
            "This model has no vision tower, so it takes no pictures. Load a vision-language "
            "model, with its weights."
        )
    if not (read := _READERS.get(str(config.get("model_type")))):
        raise InputError(
            f"kerasft does not implement the vision tower of {config.get('model_type')}. For "
            f"pictures, choose a model of one of these types: {', '.join(_READERS)}."
        )
    whole = Config(config)
    if not (own := whole.section("vision_config")).fields:
        whole.refuse("vision_config", "Pictures need a tower")
    for name, usual in ("num_channels", 3), ("in_channels", 3), ("attention_dropout", 0):
        own.require_default(name, usual)
    spec, modules, tensors = read(whole, own, text)
    names = replace(
        family,
        modules={_PREFIX + path: module for path, module in modules.items()},
        tensors={_PREFIX + path: named for path, named in tensors.items()},
        buffers="(?!)",
    )
    return Vision(spec, names, config)


def is_named(module: str, names: Iterable[str]) -> bool:
    """`PART` means all of that part, and `PART.NAME` those of its modules that have the name."""
    patterns = (r"\.(.+\.)?".join(map(re.escape, name.split("."))) for name in names)
    return any(re.match(rf"{pattern}(\.|$)", module) for pattern in patterns)


def _blocks(block: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"blocks/{path}": f"{block}.{{}}.{name}" for path, name in names.items()}


def _siglip(own: Config, text: Spec, tower: str, usual: tuple[int, int, int]) -> _Read:
    """`usual` are the default width, heads and patch size."""
    width, patch = own.size("hidden_size", usual[0]), own.size("patch_size", usual[2])
    heads = own.divisor("num_attention_heads", usual[1], width, "features")
    spec = TowerSpec(
        kind="gemma3",
        width=width,
        depth=own.size("num_hidden_layers", 12),
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        mlp_width=own.size("intermediate_size", 3072),
        activation=own.activation("hidden_act", "gelu_pytorch_tanh"),
        norm_epsilon=own.get("layer_norm_eps", 1e-6),
        patch=patch,
        merge=1,
        positions=own.size("image_size", 224) // patch,
        output_width=text.width,
    )
    names = {"attention_norm": "layer_norm1", "mlp_norm": "layer_norm2"}
    names |= {f"attention/{n}": f"self_attn.{n[0]}_proj" for n in ("query", "key", "value")}
    names |= {"attention/out": "self_attn.out_proj", "mlp/up": "mlp.fc1", "mlp/down": "mlp.fc2"}
    modules = _blocks(f"{tower}.encoder.layers", names) | {
        "patches": f"{tower}.embeddings.patch_embedding",
        "positions": f"{tower}.embeddings.position_embedding",
        "final_norm": f"{tower}.post_layernorm",
    }
    return _Read(spec, modules)


def _gemma3(whole: Config, own: Config, text: Spec) -> _Read:
    spec, modules, _ = _siglip(own, text, "vision_tower", (768, 12, 16))
    side = math.isqrt(whole.size("mm_tokens_per_image", 256))
    if spec.positions % side:
        whole.refuse("mm_tokens_per_image", f"Its root must divide the {spec.positions} patches")
    part = "multi_modal_projector"
    return _Read(
        replace(spec, merge=spec.positions // side, bidirectional="all"),
        {**modules, "projector": part, "projector_norm": f"{part}.mm_soft_emb_norm"},
        {"projector": {"weight": "mm_input_projection_weight"}},
    )


def _smolvlm(whole: Config, own: Config, text: Spec) -> _Read:
    spec, modules, _ = _siglip(own, text, "vision_model", (1152, 16, 32))
    return _Read(
        replace(spec, kind="smolvlm", merge=whole.size("scale_factor", 2)),
        {**modules, "projector": "connector.modality_projection.proj"},
    )


def _gemma4(whole: Config, own: Config, text: Spec) -> _Read:
    heads, decoder = own.size("num_attention_heads", 12), whole.section("text_config")
    spec = TowerSpec(
        kind="gemma4",
        width=own.size("hidden_size", 768),
        depth=own.size("num_hidden_layers", 16),
        heads=heads,
        kv_heads=own.divisor("num_key_value_heads", 12, heads, "attention heads"),
        head_dim=own.size("head_dim", 64),
        mlp_width=own.size("intermediate_size", 3072),
        activation=own.activation("hidden_activation", "gelu_pytorch_tanh"),
        norm_epsilon=own.get("rms_norm_eps", 1e-6),
        patch=own.size("patch_size", 16),
        merge=own.size("pooling_kernel_size", 3),
        positions=own.size("position_embedding_size", 10240),
        output_width=text.width,
        rope_theta=_theta(own, 100.0),
        clips=own.get("use_clipped_linears", False),
        standardizes=own.get("standardize", False),
        bidirectional="sliding" if decoder.fields.get("use_bidirectional_attention") else None,
        padding_id=decoder.get("pad_token_id", 0),
    )
    linear = {f"attention/{n}": f"self_attn.{n[0]}_proj" for n in ("query", "key", "value", "out")}
    linear |= {f"mlp/{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
    names = {path: f"{name}.linear" for path, name in linear.items()} | {
        "attention/query_norm": "self_attn.q_norm",
        "attention/key_norm": "self_attn.k_norm",
        "attention_norm": "input_layernorm",
        "attention_output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    }
    tensors = {"positions": {"weight": "position_embedding_table"}}
    tensors |= {"shift": {"weight": "std_bias"}, "scale": {"weight": "std_scale"}}
    for path, name in linear.items():
        for ours, side in ("before", "input"), ("after", "output"):
            names[f"{path}/{ours}"] = name
            tensors[f"blocks/{path}/{ours}"] = {"least": f"{side}_min", "most": f"{side}_max"}
    modules = _blocks("vision_tower.encoder.layers", names) | {
        "patches": "vision_tower.patch_embedder.input_proj",
        "positions": "vision_tower.patch_embedder",
        "projector": "embed_vision.embedding_projection",
        **dict.fromkeys(("shift", "scale"), "vision_tower"),
    }
    return _Read(spec, modules, tensors)


def _qwen(whole: Config, own: Config, text: Spec) -> _Read:
    is_vl, width = whole.fields["model_type"] == "qwen3_vl", own.size("hidden_size", 1152)
    heads, depth = own.divisor("num_heads", 16, width, "features"), own.size("depth", 27)
    listed = own.block_numbers("deepstack_visual_indexes", (8, 16, 24)) if is_vl else ()
    rope = rope_section(whole.section("text_config"))
    sections = rope.items("mrope_section", [24, 20, 20] if is_vl else [11, 11, 10])
    pairs = max(len(rotary.frequencies) for rotary in text.rotaries if rotary)
    spec = TowerSpec(
        kind="qwen",
        width=width,
        depth=depth,
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        mlp_width=own.size("intermediate_size", 4304),
        activation=own.activation("hidden_act", "gelu_pytorch_tanh"),
        norm_epsilon=1e-6,
        patch=own.size("patch_size", 16),
        merge=own.size("spatial_merge_size", 2),
        positions=math.isqrt(own.size("num_position_embeddings", 2304)),
        output_width=own.size("out_hidden_size", 3584),
        rope_theta=_theta(own, 10_000.0),
        frames=own.size("temporal_patch_size", 2),
        deepstack=tuple(number for number in listed if number < depth),
        # The axes take turns, until height's and width's pairs are used up.
        rotary_axes=tuple(n % 3 * (n < 3 * sections[n % 3]) for n in range(pairs)),
    )
    names = {"attention_norm": "norm1", "attention/qkv": "attn.qkv", "attention/out": "attn.proj"}
    names |= {"mlp_norm": "norm2", "mlp/up": "mlp.linear_fc1", "mlp/down": "mlp.linear_fc2"}
    modules = _blocks("visual.blocks", names)
    modules |= {"patches": "visual.patch_embed.proj", "positions": "visual.pos_embed"}
    mergers = {f"merger_{n}": f"deepstack_merger_list.{at}" for at, n in enumerate(listed)}
    for ours, merger in ({"merger": "merger"} | mergers).items():
        for path, name in ("norm", "norm"), ("up", "linear_fc1"), ("down", "linear_fc2"):
            modules[f"{ours}/{path}"] = f"visual.{merger}.{name}"
    return _Read(spec, modules)


def _theta(own: Config, usual: float) -> float:
    rope = rope_section(own)
    rope.require_default("rope_type", "axial", "default")
    return rope.positive("rope_theta", own.positive("rope_theta", usual))


_READERS: dict[str, Callable[[Config, Config, Spec], _Read]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    **dict.fromkeys(("idefics3", "smolvlm"), _smolvlm),
    **dict.fromkeys(("qwen3_vl", "qwen3_5", "qwen3_5_moe"), _qwen),
}
