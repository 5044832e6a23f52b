"""Unified-IO 2's tokenizer, which is made from Llama's `tokenizer.model`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import processors

from kerasft._internal import disk
from kerasft._internal.errors import InputError
from kerasft.data.tokenizer import Tokenizer
from kerasft.data.tokenizer_files import Find
from kerasft.formats.keras_nlp import sentence_pieces

_LLAMAS, _OURS = ["<unk>", "<s>", "</s>"], ["<s>", "</s>", "<unk>"]
_SENSES = ("image", "audio")
# After Llama's pieces: 200 sentinels and 1,000 places, the inputs' names, and the kinds of task.
_ADDED = (
    *(f"<extra_id_{number}>" for number in reversed(range(1200))),
    *(f"<{name}_history_{number}>" for number in range(1, 9) for name in _SENSES),
    *(f"<{name}_input>" for name in _SENSES),
    *(f"[Text] [{kind}]" for kind in "SRX"),
    *(f"[{name.title()}] [{kind}]" for name in _SENSES for kind in "SR"),
)
_PIECES = [f" {text}".replace(" ", sentence_pieces.SPACE) for text in _ADDED]
_FIX = "Give the tokenizer.model of Llama or Llama 2, or a folder or a hub name that has it."


def found_by(find: Find, config: Mapping[str, Any]) -> Tokenizer | None:
    """A `tokenizer.json` must be one that was saved with such a model: Llama's has other ids."""
    saved = Tokenizer.from_files(find, config)
    if saved and saved.backend.token_to_id(_PIECES[-1]) is not None:
        return saved
    if pieces := find("tokenizer.model"):
        return from_pieces(pieces, config)
    if saved:
        raise InputError(f"{find('tokenizer.json')} lacks Unified-IO 2's own tokens. {_FIX}")
    return None


def from_pieces(path: Path, config: Mapping[str, Any]) -> Tokenizer:
    proto = sentence_pieces.parse(path)
    if (first := [each.piece for each in proto.pieces[:3]]) != _LLAMAS:
        raise InputError(f"{path} begins with {', '.join(first)}, so it is not Llama's. {_FIX}")
    kinds = proto.SentencePiece
    for each, piece in zip(proto.pieces, _OURS, strict=False):
        each.piece, each.type = piece, kinds.UNKNOWN if piece == "<unk>" else kinds.CONTROL
    for piece in _PIECES:
        proto.pieces.add(piece=piece, type=kinds.USER_DEFINED)
    with disk.temporary_folder() as folder:
        (changed := folder / path.name).write_bytes(proto.SerializeToString())
        backend, unknown = sentence_pieces.read(changed)
    start, end, _ = _OURS
    backend.post_processor = processors.TemplateProcessing(["$A", end], special_tokens=[(end, 1)])
    settings = json.dumps({"pad_token": start, "eos_token": end, "unk_token": unknown})
    texts = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": settings}
    tokenizer = Tokenizer.from_texts(texts, config)
    assert tokenizer
    return tokenizer
