"""Exports a model as a GGUF file, with a Modelfile beside it."""

import collections
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from kerasft._internal import defaults, disk, files
from kerasft._internal.errors import InputError, require_one_of
from kerasft._internal.notices import notify
from kerasft.backbones.backbone import Backbone
from kerasft.data.tokenizer import Tokenizer
from kerasft.distribution import hosts
from kerasft.formats.gguf import modelfile, writing
from kerasft.formats.gguf.description import describe
from kerasft.formats.gguf.tensors import Piece
from kerasft.saving import merging
from kerasft.saving.origin import Origin

MODELFILE = "Modelfile"


def write(
    path: Path, backbone: Backbone, origin: Origin, tokenizer: Tokenizer | None, quantization: str
) -> None:
    """Every host must call it."""
    require_one_of("quantization", quantization, defaults.GGUF_QUANTIZATIONS)
    outline = [*_pieces(backbone, with_values=False)]
    spec = replace(backbone.spec, tied_head=all(piece.layer != "head" for piece in outline))
    model = describe(backbone.family, spec, tokenizer, origin.stop_ids(tokenizer))
    file = writing.File(model, outline, quantization)
    beside = hosts.on_first(lambda: _free_modelfile(path, file.size))
    pieces = _pieces(backbone, with_values=True)
    with hosts.failing_together():
        try:
            if hosts.is_first() and tokenizer:
                for note in model.notes:
                    notify(note)
                if tokenizer.sees_pictures:
                    notify("The file has the text model alone, without the vision tower.")
                sampling = origin.generation_config
                settings = modelfile.text(path.name, tokenizer, model.vocabulary, sampling)
                _write_both(path, file, pieces, path.with_name(beside), settings)
        finally:
            if hosts.several():
                collections.deque(pieces, 0)  # Each is gathered from all the hosts.


def _write_both(
    path: Path, file: writing.File, pieces: Iterator[Piece], beside: Path, settings: str
) -> None:
    """The file gets its name only when it is whole."""
    draft = path.with_name(f".{path.name}.partial")
    with disk.writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            file.write(draft, pieces)
            files.write_text(beside, settings)
            draft.rename(path)
        finally:
            draft.unlink(missing_ok=True)


def _free_modelfile(path: Path, size: int) -> str:
    """Its name. Nothing is written over, so a second export to a folder gets its own."""
    if path.suffix.lower() != ".gguf" or not path.name.isprintable():
        raise InputError(f"The file's name must end in .gguf. Received: {str(path)!r}.")
    for parent in filter(Path.is_file, path.parents):
        raise InputError(f"{parent} is a file, so nothing can be written in it. Choose a folder.")
    name = f"{path.stem}.{MODELFILE}" if path.with_name(MODELFILE).exists() else MODELFILE
    for taken in filter(Path.exists, (path, path.with_name(name))):
        raise InputError(f"{taken} exists. Delete it, or choose another name.")
    disk.require(disk.Need("the export", path.parent, size))
    return name


def _pieces(backbone: Backbone, with_values: bool) -> Iterator[Piece]:
    for block in merging.blocks(backbone):
        weight = block.named.weight
        shape = weight.full_shape[bool(weight.layer_path.blocks) :]
        values = block.values(backbone, merge=True) if with_values else np.broadcast_to(0.0, shape)
        yield Piece(weight.layer_path.layer, weight.name, weight.role, block.number, values)
