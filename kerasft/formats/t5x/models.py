"""Tells which model a T5X checkpoint holds, and shows it as that model's config and tensors."""

from pathlib import Path
from typing import Any

from kerasft.formats.t5x import as_t5, as_unified_io, index
from kerasft.formats.tensor_files import Stored


def config(checkpoint: Path) -> dict[str, Any]:
    arrays = index.read(checkpoint)
    return (as_unified_io if as_unified_io.holds_one(arrays) else as_t5).config(arrays, checkpoint)


def tensors(checkpoint: Path) -> dict[str, Stored]:
    arrays = index.read(checkpoint)
    return (as_unified_io if as_unified_io.holds_one(arrays) else as_t5).tensors(arrays, checkpoint)
