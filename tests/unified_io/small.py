"""A small generated Unified-IO 2, as T5X and as the authors' PyTorch port store one.

It has the releases' pictures, spectrograms and grids of codes. No file is written with kerasft.

`tensors.npz` lists the tensors of this model and of the large one, as the authors' JAX code
(allenai/unified-io-2, 502ac4d) and their port (allenai/unified-io-2.pytorch, 6e487be) make them.
`port.npz` has what the port gave in float32 on a CPU, for these weights and the `CASES` below,
through its own converter, tokenizer, preprocessor and `generate`.
"""

import functools
import itertools
import json
import string
import zlib
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import PIL.Image
from sentencepiece import sentencepiece_model_pb2

from tests import tiny, tiny_t5

HERE = Path(__file__).parent
_TOWER = {"emb_dim": 128, "num_heads": 2, "num_layers": 3, "mlp_dim": 16}
_RESAMPLER = {"emb_dim": 32, "num_heads": 2, "head_dim": 16, "mlp_dim": 16}
_VIT = {"hidden_size": 128, "num_heads": 2, "num_layers": 2, "mlp_dim": 16}
CONFIG = {
    "t5_config": {"vocab_size": 1600, "image_vocab_size": 72, "audio_vocab_size": 40}
    | {"emb_dim": 32, "num_heads": 4, "head_dim": 8, "mlp_dim": 48}
    | {"num_encoder_layers": 2, "num_decoder_layers": 3},
    "image_vit_cfg": _TOWER,
    "audio_vit_cfg": _TOWER,
    "image_history_cfg": _RESAMPLER,
    # As XXL's are.
    "audio_history_cfg": _RESAMPLER | {"xattn_qk_norm": False, "xattn_scaled_cosine": True},
    "image_vqgan": {"n_embed": 64, "ch": 32, "ch_mult": [1, 1, 1, 2], "num_res_blocks": 1},
    "audio_vqgan": {"vocab_size": 32, "proj_dim": 16}
    | {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _VIT.items()},
}
QUESTION, ANSWER = "what is in <image_input> and <audio_input> ?", "the cat sat"


class Case(NamedTuple):
    # Heights and widths; and seconds.
    pictures: tuple = ()
    seconds: float = 0

    def messages(self, text=QUESTION):
        parts = [{"type": "image", "image": picture(*size)} for size in self.pictures]
        if self.seconds:
            samples = {"array": sound(self.seconds), "sampling_rate": 16_000}
            parts.append({"type": "audio", "audio": samples})
        return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


CASES = {
    "text": Case(),
    "small picture": Case(((50, 70),)),
    "large picture": Case(((701, 333),)),
    "earlier pictures": Case(((300, 200), (40, 90), (64, 64))),
    "short sound": Case(seconds=2.5),
    "long sound": Case(seconds=19.3),
    "everything": Case(((90, 40), (50, 70)), 7.1),
}


def picture(height, width):
    draw = np.random.default_rng([height, width])
    blotches = draw.integers(0, 200, (5, 5, 3))[np.arange(height) * 5 // height]
    noise = draw.integers(0, 56, (height, width, 3))
    return PIL.Image.fromarray((blotches[:, np.arange(width) * 5 // width] + noise).astype("uint8"))


def sound(seconds):
    """A rising tone in noise, at 16 kHz."""
    times = np.arange(int(seconds * 16_000)) / 16_000
    noise = np.random.default_rng(len(times)).normal(0, 0.05, len(times))
    return (0.4 * np.sin(2 * np.pi * (200 + 150 * times) * times) + noise).astype(np.float32)


def codes(count, size):
    return np.random.default_rng(count).integers(0, size, count)


def listed(name):
    """For `small` and `large`, each tensor's name and shape in T5X, and then in the port."""
    with np.load(HERE / "tensors.npz") as file:
        return json.loads(file[name].item())


def released(size):
    """The config of large, XL or XXL."""
    names = "emb_dim", "num_heads", "head_dim", "mlp_dim"
    body = {
        "large": (1024, 16, 64, 2816),
        "XL": (2048, 16, 128, 5120),
        "XXL": (3072, 24, 128, 8192),
    }
    history = {} if size == "large" else dict(zip(names, (1024, 16, 64, 4096), strict=True))
    history |= {"xattn_qk_norm": size != "XXL", "xattn_scaled_cosine": size == "XXL"}
    config = listed("large_config")
    config["t5_config"] |= zip(names, body[size], strict=True)
    config["image_history_cfg"] |= history
    config["audio_history_cfg"] |= history
    return config


@functools.cache
def port():
    with np.load(HERE / "port.npz") as file:
        return dict(file)


@functools.cache
def parameters():
    """By T5X's names. They are bfloat16, so that a checkpoint of either type holds them."""
    values = {}
    for name, shape, _, _ in listed("small"):
        x = np.random.default_rng(zlib.crc32(name.encode())).normal(size=shape)
        if name.endswith("logit_scale"):
            x = np.array([2.0, 5.0])  # The second is past the limit.
        elif name.endswith("/kernel"):
            x /= np.prod(shape[:-1]) ** 0.5
        elif name == "decoder/decoder_norm/scale":
            x *= 3  # With either sign, so that a token does not predict itself.
        else:
            x = 0.3 * x + name.endswith("/scale")
        values[name] = x.astype(ml_dtypes.bfloat16)
    return values


def tensors():
    """By the port's names."""
    found = {}
    for name, _, theirs, _ in listed("small"):
        x = parameters()[name].astype(np.float32)
        if "ConvTranspose" in name:
            x = x[::-1, ::-1].transpose(2, 3, 0, 1)
        elif name.endswith("/kernel"):
            x = x.transpose(3, 2, 0, 1) if x.ndim == 4 else x.T
        found[theirs] = x.copy()
    return found


def write_pieces(file):
    """A SentencePiece model that is laid out as Llama's is."""
    proto = sentencepiece_model_pb2.ModelProto()
    kinds, trainer, rules = proto.SentencePiece, proto.trainer_spec, proto.normalizer_spec
    trainer.model_type, trainer.byte_fallback = trainer.BPE, True
    rules.name, rules.add_dummy_prefix, rules.remove_extra_whitespaces = "identity", True, False
    for piece, kind in ("<unk>", kinds.UNKNOWN), ("<s>", kinds.CONTROL), ("</s>", kinds.CONTROL):
        proto.pieces.add(piece=piece, type=kind)
    for byte in range(256):
        proto.pieces.add(piece=f"<0x{byte:02X}>", type=kinds.BYTE)
    words = "what is in and the cat sat a red blue low high".split()  # noqa: SIM905
    starts = (start for word in words for start in itertools.accumulate(f"▁{word}"))
    for rank, piece in enumerate(dict.fromkeys([*starts, *string.ascii_lowercase])):
        proto.pieces.add(piece=piece, score=-rank)
    file.write_bytes(proto.SerializeToString())
    return file


def write(folder):
    """As the port saves a model, with Llama's tokenizer beside it."""
    folder.mkdir(exist_ok=True)
    tiny.write_tensors(folder, tensors())
    (folder / "config.json").write_text(json.dumps(CONFIG))
    write_pieces(folder / "tokenizer.model")
    return folder


def write_t5x(folder):
    return tiny_t5.write_t5x_folder(folder, parameters())
