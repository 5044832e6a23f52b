"""Shows a T5X checkpoint of a Unified-IO 2 as its PyTorch port's config and tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerasft._internal.errors import InputError
from kerasft.families.unified_io_names import UNUSED
from kerasft.formats.t5x.arrays import Array
from kerasft.formats.t5x.as_t5 import Translated
from kerasft.formats.tensor_files import Stored

_TABLE = "text_token_embedder/embedding"
# The shapes do not show how the towers and the sound's VQGAN divide into heads.
_HEAD_DIM = 64
_TYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64"}
# Applied in turn to T5X's name.
_RENAMES = {
    r"^input_(text|image|audio)_encoder/": r"input_embedders/\1/",
    r"^input_encoders_": "input_embedders/",
    r"^target_encoders_": "target_embedders/",
    r"/discrete_vae/": "/vqgan/",
    r"/PerceiverResampler_0/": "/perceiver/",
    r"/resampler_latents$": "/latents",
    r"_layer_norm/": "_norm/",
    r"/Transformer_0/": "/transformer/",
    r"/ResidualAttentionBlock_(\d+)/norm": r"/ResidualAttentionBlock_\1/ln_",
    r"/ResidualAttentionBlock_": "/resblocks/",
    r"/MultiHeadDotProductAttention_0/": "/attn/",
    r"/(MLP_0/(c_fc|fc1)|MlpBlock_0/DenseGeneral_0)/": "/mlp/fc1/",
    r"/(MLP_0/(c_proj|fc2)|MlpBlock_0/DenseGeneral_1)/": "/mlp/fc2/",
    r"/LayerNormWithBias_0/": "/ln_1/",
    r"/LayerNormWithBias_1/": "/ln_2/",
    r"/ConvTranspose_0/": "/conv_transpose/",
    r"/pos_embed$": "/positional_embedding",
    r"/quantize/embedding$": "/quantize/embedding/weight",
    r"/(kernel|embedding)$": "/weight",
    r"(/(vision_transformer|vqgan)/.*)/scale$": r"\1/weight",
    r"(/resblocks/\d+/attn/(query|key|value))/": r"\1_in_proj_",
    r"(/resblocks/\d+/attn/out)/": r"\1_proj/",
    "/": ".",
}


@dataclass(frozen=True)
class _Whole(Stored):
    """One that is small, or that only an export reads."""

    array: Array

    def map(self) -> NDArray[Any]:
        values = self.array.read(...).transpose(_order(self.name, len(self.shape)))
        # PyTorch's transposed convolution mirrors its kernel, and Flax's does not.
        return np.flip(values, (2, 3)) if "/ConvTranspose_0/" in self.name else values


def holds_one(arrays: Mapping[str, Array]) -> bool:
    return _TABLE in arrays


def tensors(arrays: Mapping[str, Array], checkpoint: Path) -> dict[str, Stored]:
    found = dict[str, Stored]()
    for name, array in arrays.items():
        array.require_whole()
        theirs, order = name, _order(name, len(array.shape))
        for pattern, replacement in _RENAMES.items():
            theirs = re.sub(pattern, replacement, theirs)
        dtype, shape = _TYPES.get(array.dtype.name, ""), tuple(array.shape[n] for n in order)
        place = name, checkpoint, dtype or array.dtype.name, shape, 0
        is_sliced = len(shape) == 2 and not re.search(UNUSED, theirs)
        found[name if theirs in found else theirs] = (
            Translated(*place, array, order == (1, 0)) if is_sliced else _Whole(*place, array)
        )
    return found


def _order(name: str, axes: int) -> tuple[int, ...]:
    """Of T5X's axes, in PyTorch."""
    if not name.endswith("/kernel") or axes not in (2, 4):
        return tuple(range(axes))
    return (1, 0) if axes == 2 else (2, 3, 0, 1) if "/ConvTranspose_0/" in name else (3, 2, 0, 1)


class _Shapes:
    """Of the parameters whose names have one beginning."""

    def __init__(self, arrays: Mapping[str, Array], checkpoint: Path, start: str) -> None:
        self._checkpoint, self._start = checkpoint, start
        own = (name for name in arrays if name.startswith(start))
        self._shapes = {name.removeprefix(start): arrays[name].shape for name in own}

    def has(self, name: str) -> bool:
        return name in self._shapes

    def size(self, name: str, axis: int = -1) -> int:
        if not (shape := self._shapes.get(name)) or not all(shape):
            raise InputError(
                f"{self._checkpoint} has no {self._start}{name}, which a Unified-IO 2 has. Give a "
                "checkpoint with every modality, as the released ones are."
            )
        return shape[axis]

    def count(self, numbered: str) -> int:
        found = (re.match(rf"{numbered}_(\d+)/", name) for name in self._shapes)
        return len({each[1] for each in found if each})


def config(arrays: Mapping[str, Array], checkpoint: Path) -> dict[str, Any]:
    """The sizes follow from the shapes. The rest is as in every release."""

    def under(start: str) -> _Shapes:
        return _Shapes(arrays, checkpoint, start)

    found = {"t5_config": _body(under(""))}
    for name, first in ("image", "c_fc"), ("audio", "fc1"):
        tower = under(f"input_{name}_encoder/image_encoder/vision_transformer/Transformer_0/")
        found[f"{name}_vit_cfg"] = _vit(tower, "ResidualAttentionBlock", f"MLP_0/{first}")
        history = under(f"input_encoders_{name}_history/resampler/PerceiverResampler_0/")
        found[f"{name}_history_cfg"] = _resampler(history)
    found["image_vqgan"] = _picture_codes(under("target_encoders_image/discrete_vae/"))
    start = "target_encoders_audio/discrete_vae/"
    codes, width = (under(start).size("quantize/embedding", axis) for axis in (0, -1))
    found["audio_vqgan"] = {"vocab_size": codes, "proj_dim": width}
    for side in "encoder", "decoder":
        sizes = _vit(
            under(f"{start}{side}/Transformer_0/"), "encoderblock", "MlpBlock_0/DenseGeneral_0"
        )
        sizes["hidden_size"] = sizes.pop("emb_dim")
        found["audio_vqgan"] |= {f"{side}_{name}": size for name, size in sizes.items()}
    return found


def _body(shapes: _Shapes) -> dict[str, Any]:
    head_dim = shapes.size("encoder/layers_0/attention/key_norm/scale")
    return {
        "vocab_size": shapes.size(_TABLE, 0),
        "image_vocab_size": shapes.size("image_token_embedder/embedding", 0),
        "audio_vocab_size": shapes.size("audio_token_embedder/embedding", 0),
        "emb_dim": shapes.size(_TABLE),
        "head_dim": head_dim,
        "num_heads": shapes.size("encoder/layers_0/attention/key/kernel") // head_dim,
        "mlp_dim": shapes.size("encoder/layers_0/mlp/wi_0/kernel"),
        "num_encoder_layers": shapes.count("encoder/layers"),
        "num_decoder_layers": shapes.count("decoder/layers"),
    }


def _vit(shapes: _Shapes, block: str, first: str) -> dict[str, Any]:
    width, inner = (shapes.size(f"{block}_0/{first}/kernel", axis) for axis in (0, -1))
    heads = {"head_dim": _HEAD_DIM, "num_heads": width // _HEAD_DIM}
    return heads | {"emb_dim": width, "mlp_dim": inner, "num_layers": shapes.count(block)}


def _resampler(shapes: _Shapes) -> dict[str, Any]:
    norm, scale = "layers_0/xattention/key_norm/scale", "layers_0/xattention/logit_scale"
    width, depth = shapes.size("resampler_latents"), shapes.count("layers")
    heads = shapes.size(scale) if shapes.has(scale) else max(width // shapes.size(norm), 1)
    return {
        "emb_dim": width,
        "num_heads": heads,
        "head_dim": width // heads,
        "mlp_dim": shapes.size("layers_0/mlp/wi/kernel"),
        "num_layers": depth,
        "xattention_index": list(range(depth)),
        "latents_size": shapes.size("resampler_latents", 0),
        "xattn_qk_norm": shapes.has(norm),
        "xattn_scaled_cosine": shapes.has(scale),
    }


def _picture_codes(shapes: _Shapes) -> dict[str, Any]:
    unit, levels = shapes.size("encoder/conv_in/kernel"), range(4)
    channels = [shapes.size(f"decoder/up_{level}_block_0/conv2/kernel") for level in levels]
    return {
        "n_embed": shapes.size("quantize/embedding", 0),
        "embed_dim": shapes.size("quantize/embedding"),
        "z_channels": shapes.size("post_quant_conv/kernel"),
        "ch": unit,
        "ch_mult": [each // unit for each in reversed(channels)],
        "num_res_blocks": shapes.count("decoder/up_0_block") - 1,
        "attn_resolutions": [32 << n for n in levels if shapes.count(f"decoder/up_{n}_attn")],
    }
