"""The files that a model was read from, for an export to copy what training left alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kerasft._internal.files import read_json
from kerasft.data.pictures import files as processor_files
from kerasft.families.family import Family
from kerasft.formats import multimodal
from kerasft.formats.source import ModelSource
from kerasft.formats.tensor_files import Stored

Stamp = tuple[int, int] | None


@dataclass(frozen=True)
class Original:
    """What an export reads is on the first host, so a long run's end needs no network."""

    # By transformers' names for the text model, and unread.
    tensors: Mapping[str, Stored] = field(default_factory=dict, repr=False)
    # Of a multimodal model: its config, and its processor's files.
    whole: Mapping[str, Any] | None = None
    processor: tuple[Path, ...] = ()
    stamps: Mapping[Path, Stamp] = field(default_factory=dict)

    @classmethod
    def of(cls, source: ModelSource, tensors: Mapping[str, Stored], family: Family) -> "Original":
        whole = whole_config(source, family)
        names = processor_files.NAMES if whole else ()
        processor = tuple(filter(None, map(source.find, names)))
        paths = {*processor, *(tensor.file for tensor in tensors.values())}
        return cls(
            tensors, whole, processor, {path: _stamp(path) for path in paths if path.exists()}
        )

    @property
    def is_intact(self) -> bool:
        """Whether no file has been moved or written to since it was read."""
        return all(_stamp(path) == stamp for path, stamp in self.stamps.items())


def whole_config(source: ModelSource, family: Family) -> dict[str, Any] | None:
    """The source's, if it is multimodal."""
    config = read_json(found) if family.inside and (found := source.find("config.json")) else {}
    return config if multimodal.holds(config, family) else None


def _stamp(path: Path) -> Stamp:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None
