"""Unified-IO 2, from the config that the authors' PyTorch port saves."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kerasft.families import unified_io_names as names
from kerasft.families.config import Config
from kerasft.families.family import Family
from kerasft.families.spec import Encoder, Limits, Spec
from kerasft.modeling.unified_io.settings import (
    FIRST_CODE,
    PictureCodes,
    Resampling,
    SoundCodes,
    Transformer,
)

MODEL_TYPE = "unified_io_2"
# 512 of text, a picture, a stretch of sound, and four earlier ones of each.
_CONTEXT = 512 + 576 + 128 + 4 * (32 + 16)
_ADDED = {"model_type": MODEL_TYPE, "is_encoder_decoder": True, "n_positions": _CONTEXT}
_ADDED |= {"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 1}
_LIMITS = Limits("Unified-IO 2", ("chats", "preferences", "plain text"))
_ROPE = ("text", "image", "audio", "image_history", "audio_history")
_UNDROPPED = {"dropout_rate": 0, "droppath_rate": 0}
_RESAMPLER = _UNDROPPED | {"resampler_type": "perceiver", "mlp_activations": ["gelu"]}
# By section, the fields that have one value in every release. No other is implemented.
_FIXED: dict[str, dict[str, Any]] = {
    "t5_config": {
        **{f"{modality}_pos_emb": "llama_rope" for modality in _ROPE},
        "mlp_activations": ["silu", "linear"],
        "qk_norm": True,
        "logits_via_embedding": True,
        "decoder_xattention_internval": 1,
        "image_tokenizer_type": "vqgan",
        "encoder_max_image_length": 576,
        "decoder_max_image_length": 1024,
        "image_vit_patch_size": 16,
        "audio_vit_patch_size": 16,
        "default_image_vit_size": [384, 384],
        "default_image_history_vit_size": [256, 256],
        "default_audio_vit_size": [256, 128],
        "default_audio_history_vit_size": [256, 128],
    },
    "image_vit_cfg": {"patch_size": 16, "num_pos": 197, "dropout_rate": 0},
    "audio_vit_cfg": {"patch_size": 16, "transpose_input": True, "dropout_rate": 0}
    | {"default_input_size": [256, 128]},
    "image_history_cfg": _RESAMPLER | {"clip_attn_logit": None, "latents_size": 32},
    "audio_history_cfg": _RESAMPLER | {"clip_attn_logit": None, "latents_size": 16},
    "image_vqgan": {"resolution": 256, "out_ch": 3, "patch_size": [8, 8]}
    | {"default_input_size": [256, 256]},
    "audio_vqgan": {"use_bias": False, "act_fn": "relu", "output_channel": 1, "patch_size": [8, 8]}
    | {"default_input_size": [128, 256]},
}


@dataclass(frozen=True)
class Parts(Encoder):
    """The encoder has no bias by distance. Each pair is for pictures, and then for sound."""

    towers: tuple[Transformer, Transformer]
    resamplers: tuple[Resampling, Resampling]
    picture_codes: PictureCodes
    sound_codes: SoundCodes


def parts_of(spec: Spec) -> Parts:
    assert isinstance(spec.encoder, Parts)
    return spec.encoder


def describes(fields: Mapping[str, Any]) -> bool:
    """The port's config names no type."""
    return fields.get("model_type", MODEL_TYPE) == MODEL_TYPE and "t5_config" in fields


def completed(fields: Mapping[str, Any]) -> dict[str, Any]:
    """With what the tokenizer and the data must know."""
    return {**fields, **_ADDED}


def _as_stored(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The port refuses any field that it does not know."""
    others = {*_ADDED, "vocab_size", "architectures", "dtype", "torch_dtype"}
    own: dict[str, Any] = {name: {} for name in _FIXED} | dict(fields)
    own["t5_config"] = {**own["t5_config"], "vocab_size": fields["vocab_size"]}
    return {name: value for name, value in own.items() if name not in others}


def _transformer(
    config: Config, usual: Transformer, prefix: str = "", width_name: str = "emb_dim"
) -> Transformer:
    width = config.size(prefix + width_name, usual.width)
    heads = config.size(f"{prefix}num_heads", usual.heads)
    if heads * config.size(f"{prefix}head_dim", 64) != width:
        config.refuse(f"{prefix}head_dim", f"Its {heads} heads must make up the width of {width}")
    depth = config.size(f"{prefix}num_layers", usual.depth)
    return Transformer(width, depth, heads, config.size(f"{prefix}mlp_dim", usual.mlp_width))


def _tower(config: Config) -> Transformer:
    sizes = _transformer(config, Transformer(768, 11, 12, 3072))
    if sizes.depth < 3:
        config.refuse("num_layers", "Expected 3 or more")
    return sizes


def _resampler(config: Config, latents: int) -> Resampling:
    sizes = _transformer(config, Transformer(768, 2, 12, 2048))
    if not set(range(sizes.depth)) <= set(config.block_numbers("xattention_index", (0, 1))):
        config.refuse("xattention_index", "kerasft implements only blocks of cross-attention here")
    kinds = config.get("xattn_qk_norm", True), config.get("xattn_scaled_cosine", False)
    return Resampling(sizes, latents, *kinds)


def _picture_codes(config: Config, tokens: int) -> PictureCodes:
    unit, attended = config.size("ch", 128), config.block_numbers("attn_resolutions", (32,))
    if unit % 32:
        config.refuse("ch", "Expected a multiple of its norms' 32 groups")
    factors = enumerate(reversed(config.items("ch_mult", [1, 2, 2, 4])))
    return PictureCodes(
        tokens,
        _codes(config, "n_embed", 16384, tokens),
        config.size("embed_dim", 4),
        config.size("z_channels", 4),
        tuple((unit * factor, 32 << level in attended) for level, factor in factors),
        config.size("num_res_blocks", 2) + 1,
    )


def _sound_codes(config: Config, tokens: int) -> SoundCodes:
    sizes = _transformer(config, Transformer(512, 8, 8, 2048), "decoder_", "hidden_size")
    codes = _codes(config, "vocab_size", 8192, tokens)
    return SoundCodes(tokens, codes, config.size("proj_dim", 32), sizes)


def _codes(config: Config, name: str, default: int, tokens: int) -> int:
    if FIRST_CODE + (codes := config.size(name, default)) > tokens:
        config.refuse(name, f"The model's table has room for {tokens - FIRST_CODE} codes")
    return codes


def _read(config: Config) -> Spec:
    for part, fixed in _FIXED.items():
        for name, value in fixed.items():
            config.section(part).require_default(name, value)
    for name in "image", "audio", "image_history", "audio_history":
        config.require_default(f"use_{name}_vit", True)
    config.require_default(
        "input_modalities", ["text", "image", "image_history", "audio", "audio_history"]
    )
    config.require_default("target_modalities", ["text", "image", "audio"])
    own, section = config.section("t5_config"), config.section
    own.require_default("dropout_rate", 0)
    width, heads, head_dim = (
        own.size("emb_dim", 512),
        own.size("num_heads", 8),
        own.size("head_dim", 64),
    )
    if head_dim % 4:
        own.refuse("head_dim", "Rows and columns each turn pairs, so expected a multiple of 4")
    parts = Parts(
        depth=own.size("num_encoder_layers", 6),
        buckets=0,
        max_distance=0,
        start_id=0,
        output_scale=width**-0.5,
        towers=(_tower(section("image_vit_cfg")), _tower(section("audio_vit_cfg"))),
        resamplers=(
            _resampler(section("image_history_cfg"), 32),
            _resampler(section("audio_history_cfg"), 16),
        ),
        picture_codes=_picture_codes(section("image_vqgan"), own.size("image_vocab_size", 16512)),
        sound_codes=_sound_codes(section("audio_vqgan"), own.size("audio_vocab_size", 8320)),
    )
    depth = own.size("num_decoder_layers", 6)
    return Spec(
        vocabulary_size=config.size("vocab_size", own.size("vocab_size", 33280)),
        width=width,
        depth=depth,
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        mlp_width=own.size("mlp_dim", 2048),
        context_length=_CONTEXT,
        norm="rms",
        norm_epsilon=1e-6,
        activation="silu",
        gated_mlp=True,
        tied_head=True,
        query_scale=head_dim**-0.5,
        rotaries=(None,) * depth,
        key_norm="head",
        initializer_range=1.0,
        encoder=parts,
        limits=_LIMITS,
    )


UNIFIED_IO = Family(
    model_type=MODEL_TYPE,
    architecture="UnifiedIOModel",
    read=_read,
    body="",
    modules=names.MODULES,
    buffers=names.UNUSED,
    other_modules=lambda spec: names.picture_stages(parts_of(spec).picture_codes),
    task="Seq2SeqLM",
    adapts_tables=False,
    fits_float16=False,
    tensors=names.TENSORS,
    unadapted=names.UNADAPTED,
    has_senses=True,
    as_stored=_as_stored,
)
