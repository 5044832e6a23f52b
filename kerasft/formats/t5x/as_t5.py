"""Shows a T5X checkpoint of a T5 as transformers' config and tensors."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from kerasft._internal.errors import InputError
from kerasft._internal.notices import notify
from kerasft.families import family_of
from kerasft.formats.t5x.arrays import Array
from kerasft.formats.tensor_files import Stored

_TABLE, _HEAD = "token_embedder/embedding", "decoder/logits_dense/kernel"
_BIAS, _FIRST = "encoder/relpos_bias/rel_embedding", "encoder/layers_0/"
# From T5X's names to the layers' paths here: those outside the blocks, and those inside.
_OUTER = {
    _TABLE: "token_embedding",
    _HEAD: "head",
    _BIAS: "encoder_bias",
    "decoder/relpos_bias/rel_embedding": "decoder_bias",
    "encoder/encoder_norm/scale": "encoder_norm",
    "decoder/decoder_norm/scale": "final_norm",
}
_INNER = {
    "self_attention": "attention",
    "encoder_decoder_attention": "cross_attention",
    "pre_attention_layer_norm": "attention_norm",
    "pre_self_attention_layer_norm": "attention_norm",
    "pre_cross_attention_layer_norm": "cross_attention_norm",
    "pre_mlp_layer_norm": "mlp_norm",
    "wi": "up",
    "wi_0": "gate",
    "wi_1": "up",
    "wo": "down",
}
_IN_BLOCK = re.compile(r"(encoder|decoder)/layers_(\d+)/(.+)/(?:kernel|scale)")


@dataclass(frozen=True)
class Translated(Stored):
    array: Array
    transposed: bool

    def map(self) -> Any:
        """Itself, which slices as an array does, and reads no more than the slice."""
        return self

    @property
    def T(self) -> "Translated":
        return replace(self, transposed=not self.transposed)

    def __getitem__(self, part: tuple[slice, ...]) -> NDArray[Any]:
        return self.array.read(part[::-1]).T if self.transposed else self.array.read(part)


def config(arrays: dict[str, Array], checkpoint: Path) -> dict[str, Any]:
    """The sizes follow from the shapes. The rest is as in every released T5, which it says."""
    found = _config(arrays, checkpoint)
    notify(
        f"A T5X checkpoint has no config. Its shapes give the sizes; {found['feed_forward_proj']}, "
        "a farthest relative distance of 128 and dropout of 0.1 are T5's usual settings."
    )
    return found


def _config(arrays: dict[str, Array], checkpoint: Path) -> dict[str, Any]:
    def sizes(name: str) -> tuple[int, ...]:
        if name not in arrays or len(arrays[name].shape) != 2 or not all(arrays[name].shape):
            raise InputError(
                f"{checkpoint} has no matrix {name}, so it is not a T5 as T5X lays one out. "
                "kerasft.formats.read_t5x and `kerasft export --format safetensors` read any "
                "architecture."
            )
        return arrays[name].shape

    (vocabulary, width), (heads, buckets) = sizes(_TABLE), sizes(_BIAS)
    blocks = {found.group(1, 2) for found in map(_IN_BLOCK.fullmatch, arrays) if found}
    depth = sum(side == "encoder" for side, _ in blocks)
    return {
        "model_type": "t5",
        "vocab_size": vocabulary,
        "d_model": width,
        "d_kv": sizes(_FIRST + "attention/query/kernel")[1] // heads,
        "d_ff": sizes(_FIRST + "mlp/wo/kernel")[0],
        "num_heads": heads,
        "num_layers": depth,
        "num_decoder_layers": max(len(blocks) - depth, 1),
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu" if _FIRST + "mlp/wi_0/kernel" in arrays else "relu",
        "tie_word_embeddings": _HEAD not in arrays,
    }


def tensors(arrays: dict[str, Array], checkpoint: Path) -> dict[str, Stored]:
    """A parameter that a T5 does not have keeps its name, and so is refused by it."""
    modules, found = family_of(_config(arrays, checkpoint)).modules, dict[str, Stored]()
    for name, array in arrays.items():
        array.require_whole()
        path, block = _OUTER.get(name, ""), ""
        if inside := _IN_BLOCK.fullmatch(name):
            side, block, parts = inside.groups()
            own = (_INNER.get(part, part) for part in parts.split("/"))
            path = "/".join([side.replace("decoder", "blocks"), *own])
        theirs = f"{modules[path].format(block)}.weight" if path in modules else name
        turned = name != _TABLE
        shape, dtype = array.shape[:: -1 if turned else 1], array.dtype.name.replace("bfloat", "BF")
        found[name if theirs in found else theirs] = Translated(
            name, checkpoint, dtype, shape, 0, array, turned
        )
    return found
