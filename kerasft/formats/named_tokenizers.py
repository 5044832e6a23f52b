"""Finds a tokenizer by a name: a model's, a folder's, or that of a T5's SentencePiece file."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import processors

from kerasft._internal.errors import InputError
from kerasft.data.tokenizer import Tokenizer
from kerasft.families import family_of, unified_io
from kerasft.formats import unified_io_tokenizer, vocabularies
from kerasft.formats.keras_nlp import sentence_pieces
from kerasft.formats.source import ModelSource, open_source

_SENTINELS = 100


def load(name: str | os.PathLike[str], config: Mapping[str, Any]) -> Tokenizer:
    """`config` is that of the model which will use it."""
    path = Path(name).expanduser()
    if path.name == "tokenizer.json":
        path = path.parent
    if path.is_file() and unified_io.describes(config):
        return unified_io_tokenizer.from_pieces(path, config)
    if path.is_file() and config.get("is_encoder_decoder"):
        return _from_pieces(path, config)
    is_folder = path.is_dir() and not (path / "run.yaml").is_file()
    source = ModelSource(str(path.resolve())) if is_folder else open_source(name)
    if tokenizer := of_source(source, config) or vocabularies.rebuilt(source.find, config):
        return tokenizer
    raise InputError(f"{source.name} has no tokenizer.json. Name a model or a folder that has one.")


def of_source(source: ModelSource, config: Mapping[str, Any]) -> Tokenizer | None:
    if unified_io.describes(config):
        return unified_io_tokenizer.found_by(source.find, config)
    if tokenizer := Tokenizer.from_files(source.find, config):
        return tokenizer
    pieces = config.get("is_encoder_decoder") and source.find("spiece.model")
    return _from_pieces(pieces, config) if pieces else None


def _from_pieces(path: Path, config: Mapping[str, Any]) -> Tokenizer:
    backend, unknown = sentence_pieces.read(path)
    # T5X adds these after the file's pieces, the last first. mT5's file has its own.
    has_room = (
        backend.get_vocab_size() + _SENTINELS <= family_of(config).spec(config).vocabulary_size
    )
    if has_room and not any("<extra_id_" in piece for piece in backend.get_vocab()):
        backend.add_special_tokens([f"<extra_id_{n}>" for n in reversed(range(_SENTINELS))])
    special = {f"{n}_token": backend.id_to_token(config[f"{n}_token_id"]) for n in ("eos", "pad")}
    end = special["eos_token"], config["eos_token_id"]
    backend.post_processor = processors.TemplateProcessing(["$A", end[0]], special_tokens=[end])
    settings = json.dumps(special | {"unk_token": unknown})
    texts = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": settings}
    tokenizer = Tokenizer.from_texts(texts, config)
    assert tokenizer
    return tokenizer
