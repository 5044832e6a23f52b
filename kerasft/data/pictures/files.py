"""A processor's files, which are kept with the tokenizer's."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kerasft._internal.errors import InputError, suggest
from kerasft._internal.files import read_json, read_text
from kerasft.data.pictures import gemma, qwen, smolvlm
from kerasft.data.pictures.processor import Processor

# transformers 5 nests the first in the second.
NAMES = _PICTURES, _WHOLE = "preprocessor_config.json", "processor_config.json"
_NESTED = "image_processor"
_OF_WHOLE = ("image_seq_len", "image_seq_length")
_KINDS: dict[str, type[Processor]] = {
    "Gemma3": gemma.Gemma3,
    "Gemma4": gemma.Gemma4,
    "Qwen2VL": qwen.Qwen,
    "Idefics3": smolvlm.SmolVLM,
    "SmolVLM": smolvlm.SmolVLM,
}


@dataclass(frozen=True)
class ProcessorFiles:
    # By their names.
    texts: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, find: Callable[[str], Path | None]) -> "ProcessorFiles":
        paths = [*filter(None, map(find, NAMES))]
        for path in paths:
            read_json(path)  # Its error names the file.
        return cls({path.name: read_text(path) for path in paths})

    @property
    def settings(self) -> dict[str, Any]:
        own, whole = self._contents()
        return (whole.get(_NESTED) or own) | {k: whole[k] for k in _OF_WHOLE if k in whole}

    @property
    def kind(self) -> type[Processor] | None:
        name = str(self.settings.get("image_processor_type"))
        return _KINDS.get(re.sub(r"ImageProcessor(Fast|Pil)?$", "", name))

    def changed(self, changes: Mapping[str, Any]) -> "ProcessorFiles":
        """With those settings where transformers looks for them."""
        assert self.kind
        known, (own, whole) = self.kind({**self.settings, **changes}, {}).settings, self._contents()
        for name, value in changes.items():
            if name not in known:
                raise InputError(
                    f"This model's picture processor has no setting {name!r}. It has "
                    f"{', '.join(known)}.{suggest(name, known)}"
                )
            for content in (
                [whole] if name in _OF_WHOLE else filter(None, (own, whole.get(_NESTED)))
            ):
                content[name] = value
        contents = zip(NAMES, (own, whole), strict=True)
        return ProcessorFiles({n: json.dumps(c, indent=2) + "\n" for n, c in contents if c})

    def _contents(self) -> list[dict[str, Any]]:
        return [json.loads(self.texts.get(name, "{}")) for name in NAMES]
