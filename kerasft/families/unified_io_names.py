"""The names that Unified-IO 2's PyTorch port gives its tensors."""

from kerasft.modeling.unified_io.settings import PictureCodes

# Ours for each modality, and the port's.
MODALITIES = {"picture": "image", "sound": "audio"}
_PROJECTIONS = ("query", "key", "value", "out")
_PICTURES, _SOUNDS = (f"target_embedders.{name}.vqgan" for name in MODALITIES.values())


def _attention(path: str, module: str, norm: str) -> dict[str, str]:
    parts = *_PROJECTIONS, "query_norm", "key_norm"
    return {f"{path}_norm": norm} | {f"{path}/{part}": f"{module}.{part}" for part in parts}


def _mlp(path: str, block: str, **parts: str) -> dict[str, str]:
    own = {f"{path}/mlp/{ours}": f"{block}.mlp.{theirs}" for ours, theirs in parts.items()}
    return {f"{path}/mlp_norm": f"{block}.pre_mlp_norm"} | own


def _body() -> dict[str, str]:
    first, second = "encoder.layers_{}", "decoder.layers_{}"
    gated = {"gate": "wi_0", "up": "wi_1", "down": "wo"}
    crossing = f"{second}.encoder_decoder_attention", f"{second}.pre_cross_attention_norm"
    return {
        "token_embedding": "text_token_embedder",
        "prompt_embedding": "input_embedders.text",
        "reply_embedding": "target_embedders.text",
        **_attention("encoder/attention", f"{first}.attention", f"{first}.pre_attention_norm"),
        **_mlp("encoder", first, **gated),
        "encoder_norm": "encoder.encoder_norm",
        **_attention(
            "blocks/attention", f"{second}.self_attention", f"{second}.pre_self_attention_norm"
        ),
        **_attention("blocks/cross_attention", *crossing),
        **_mlp("blocks", second, **gated),
        "final_norm": "decoder.decoder_norm",
        "head": "lm_head",
    }


def _embedders(ours: str, theirs: str) -> dict[str, str]:
    path, history = f"{ours}_history_embedding", f"input_embedders.{theirs}_history"
    perceiver = f"{history}.resampler.perceiver"
    block = perceiver + ".layers_{}"
    attention = f"{block}.xattention", f"{block}.pre_xattention_norm"
    return {
        f"{ours}_embedding": f"input_embedders.{theirs}",
        f"{ours}_embedding/projection": f"input_embedders.{theirs}.projection",
        path: history,
        f"{path}/before": f"{history}.pre_projection",
        f"{path}/context_norm": f"{perceiver}.context_norm",
        f"{path}/blocks/attention": attention[0],
        **_attention(f"{path}/blocks/attention", *attention),
        **_mlp(f"{path}/blocks", block, up="wi", down="wo"),
        f"{path}/final_norm": f"{perceiver}.perceiver_norm",
        f"{path}/after": f"{history}.post_projection",
        f"{ours}_codes": f"{theirs}_token_embedder",
        f"{ours}_reply": f"target_embedders.{theirs}",
    }


def _vit_blocks(path: str, block: str, projections: tuple[str, ...]) -> dict[str, str]:
    parts = {f"attention/{a}": f"attn{b}" for a, b in zip(_PROJECTIONS, projections, strict=True)}
    parts |= {"attention_norm": "ln_1", "mlp_norm": "ln_2"}
    parts |= {"mlp/up": "mlp.fc1", "mlp/down": "mlp.fc2"}
    return {f"{path}/blocks/{ours}": f"{block}.{theirs}" for ours, theirs in parts.items()}


def _tower(ours: str, theirs: str) -> dict[str, str]:
    path, module = f"{ours}_tower", f"input_embedders.{theirs}.image_encoder.vision_transformer"
    blocks = _vit_blocks(path, module + ".transformer.resblocks.{}", ("", "", "", ".out_proj"))
    first = {path: module, f"{path}/patches": f"{module}.embedding"}
    return first | {f"{path}/norm": f"{module}.pre_ln"} | blocks


def picture_stages(settings: PictureCodes) -> dict[str, str]:
    parts = ((stage.name, part) for stage in settings.stages() for part in stage.parts)
    return {f"picture_decoder/{a}_{b}": f"{_PICTURES}.decoder.{a}.{b}" for a, b in parts}


_DECODERS = {
    "picture_decoder": _PICTURES,
    "picture_decoder/from_codes": f"{_PICTURES}.post_quant_conv",
    **{
        f"picture_decoder/{name}": f"{_PICTURES}.decoder.{name}"
        for name in ("conv_in", "norm_out", "conv_out")
    },
    "sound_decoder": _SOUNDS,
    "sound_decoder/from_codes": f"{_SOUNDS}.decoder.decoder_proj",
    **_vit_blocks(
        "sound_decoder",
        _SOUNDS + ".decoder.transformer.encoderblock_{}",
        tuple(f".{name}" for name in _PROJECTIONS),
    ),
    "sound_decoder/final_norm": f"{_SOUNDS}.decoder.transformer.encoder_norm",
}
_BODY = _body()
_EMBEDDERS = {k: v for pair in MODALITIES.items() for k, v in _embedders(*pair).items()}
_TOWERS = {k: v for pair in MODALITIES.items() for k, v in _tower(*pair).items()}

MODULES = _BODY | _EMBEDDERS | _TOWERS | _DECODERS
UNADAPTED = tuple(MODULES.keys() - _BODY.keys())
TENSORS: dict[str, dict[str, str]] = {
    **{path: {"scale": "scale"} for path in _BODY | _EMBEDDERS if path.endswith("_norm")},
    **{
        f"{ours}_tower/blocks/attention/{name}": {
            "kernel": f"{name}_in_proj_weight",
            "bias": f"{name}_in_proj_bias",
        }
        for ours in MODALITIES
        for name in _PROJECTIONS[:3]
    },
    **{
        f"{ours}_history_embedding": {"latents": "resampler.perceiver.latents"}
        for ours in MODALITIES
    },
    "picture_decoder": {"codebook": "quantize.embedding.weight"},
    "sound_decoder": {
        "codebook": "quantize.embedding.weight",
        "to_patches": "decoder.conv_transpose.weight",
    },
}
# The VQGANs' encoders, which only targets that are pictures or sound would need.
UNUSED = r"^target_embedders\.(image|audio)\.vqgan\.(encoder|quant_conv)\."
