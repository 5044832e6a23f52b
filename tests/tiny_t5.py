"""A small generated T5, as transformers and as T5X store one. No file is written with kerasft."""

import gzip
import itertools
import json
import string

import ml_dtypes
import msgpack
import numpy as np
import tokenizers

from tests import tiny

VOCABULARY, WIDTH, HEADS, INNER, BUCKETS = 101, 16, 4, 24, 8
DEPTHS = {"encoder": 2, "decoder": 3}
CONFIG = {"model_type": "t5", "vocab_size": VOCABULARY, "d_model": WIDTH, "d_kv": 6, "d_ff": 40}
CONFIG |= {"num_heads": HEADS, "num_layers": 2, "num_decoder_layers": 3}
CONFIG |= {"relative_attention_num_buckets": BUCKETS, "decoder_start_token_id": 0}


def write_tokenizer(folder):
    pieces = ["<pad>", "</s>", "<unk>", "▁", *(f"▁{w}" for w in tiny.WORDS), *string.ascii_letters]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(p, -1.0) for p in pieces], 2))
    tokenizer.add_special_tokens(pieces[:3])
    split = tokenizers.pre_tokenizers
    tokenizer.pre_tokenizer = split.Sequence([split.WhitespaceSplit(), split.Metaspace()])
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _names(gated):
    """T5X's name and shape, and transformers' module."""
    yield "token_embedder/embedding", (VOCABULARY, WIDTH), "shared"
    if gated:
        yield "decoder/logits_dense/kernel", (WIDTH, VOCABULARY), "lm_head"
    for side, depth in DEPTHS.items():
        yield f"{side}/{side}_norm/scale", (WIDTH,), f"{side}.final_layer_norm"
        bias = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias"
        yield f"{side}/relpos_bias/rel_embedding", (HEADS, BUCKETS), bias
        layers = [("attention", "attention", "SelfAttention")]
        if side == "decoder":
            layers = [("self_attention", "self_attention", "SelfAttention")]
            layers += [("cross_attention", "encoder_decoder_attention", "EncDecAttention")]
        layers += [("mlp", "mlp", "DenseReluDense")]
        for block, (n, (norm, part, module)) in itertools.product(range(depth), enumerate(layers)):
            ours, theirs = f"{side}/layers_{block}", f"{side}.block.{block}.layer.{n}"
            yield f"{ours}/pre_{norm}_layer_norm/scale", (WIDTH,), f"{theirs}.layer_norm"
            mlp = ("wi_0", "wi_1", "wo") if gated else ("wi", "wo")
            for name in mlp if part == "mlp" else ("query", "key", "value", "out"):
                shape = (WIDTH, 40 if part == "mlp" else INNER)[
                    :: -1 if name in ("wo", "out") else 1
                ]
                short = name if part == "mlp" else name[0]
                yield f"{ours}/{part}/{name}/kernel", shape, f"{theirs}.{module}.{short}"


def parameters(gated=True):
    """At the sizes that T5X starts from. Larger ones magnify float32's rounding, on any side."""
    draw, values = np.random.default_rng(0), {}
    for name, shape, _ in _names(gated):
        inputs = 1 if name.endswith("/embedding") else shape[0] * (6 if "query" in name else 1)
        spread = inputs**-0.5
        values[name] = (draw.normal(0, spread, shape) + (len(shape) == 1)).astype(np.float32)
    return values


def write(folder, gated=True, **changes):
    """T5 1.1 if it is gated, and else the first T5."""
    folder.mkdir(exist_ok=True)
    values, tensors = parameters(gated), {}
    for name, _, module in _names(gated):
        tensors[f"{module}.weight"] = values[name] if module == "shared" else values[name].T.copy()
    tiny.write_tensors(folder, tensors)
    kind = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False} if gated else {}
    (folder / "config.json").write_text(json.dumps(CONFIG | kind | changes))
    write_tokenizer(folder)
    return folder


def inputs(rows=2, encoder_length=70, length=9):
    draw = np.random.default_rng(1)
    sizes = {"encoder_token_ids": encoder_length, "decoder_token_ids": length}
    return {name: draw.integers(0, VOCABULARY, (rows, size)) for name, size in sizes.items()}


def packed(array):
    return msgpack.ExtType(1, msgpack.packb((array.shape, array.dtype.name, array.tobytes())))


def write_even(folder, gated=True):
    """With no more blocks in its decoder than in its encoder, as llama.cpp and caches need."""
    tensors = tiny.read_tensors(write(folder, gated, num_decoder_layers=2))
    tiny.write_tensors(folder, {k: v for k, v in tensors.items() if "decoder.block.2" not in k})
    return folder


def write_tree(file, leaves, version=3):
    target = {}
    for name, leaf in leaves.items():
        *parents, last = name.split("/")
        node = target
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = leaf
    state = {"step": packed(np.array(7, np.int32)), "param_states": {"frozen": None}}
    tree = {"version": version, "optimizer": {"state": state, "target": target}}
    file.write_bytes(msgpack.packb(tree))
    return file


def write_t5x_file(file, values):
    return write_tree(file, {name: packed(array) for name, array in values.items()})


def write_t5x_folder(folder, values, version=3, zarray=True):
    """Matrices go in gzipped chunks, of which the last ones overhang."""
    leaves = {name: packed(array) for name, array in values.items()}
    folder.mkdir()
    for name, array in ((name, array) for name, array in values.items() if array.ndim > 1):
        (own := folder / f"target.{name.replace('/', '.')}").mkdir()
        array = array.view(np.uint16) if version < 3 else array
        chunks = [size // 3 + 1 for size in array.shape]
        whole = np.pad(array, [(0, -n % size) for n, size in zip(array.shape, chunks, strict=True)])
        for place in np.ndindex(*np.floor_divide(whole.shape, chunks)):
            part = tuple(slice(i * n, (i + 1) * n) for i, n in zip(place, chunks, strict=True))
            (own / ".".join(map(str, place))).write_bytes(gzip.compress(whole[part].tobytes()))
        metadata = {
            "chunks": chunks,
            "compressor": {"id": "gzip", "level": 1},
            "shape": array.shape,
        }
        if zarray:
            dtype = "bfloat16" if array.dtype == ml_dtypes.bfloat16 else array.dtype.str
            more = {"dtype": dtype, "fill_value": None, "filters": None, "order": "C"}
            (own / ".zarray").write_text(json.dumps(metadata | more | {"zarr_format": 2}))
        store = {"driver": "gfile", "path": f"{own.name}/"}
        leaves[name] = {"driver": "zarr", "dtype": array.dtype.name, "kvstore": store}
        leaves[name]["metadata"] = metadata
    write_tree(folder / "checkpoint", leaves, version)
    return folder
