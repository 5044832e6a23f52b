"""Where a model came from, and which of its weights could be read from there again."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kerasft.backbones.backbone import Backbone
from kerasft.data.tokenizer import Tokenizer, as_ids
from kerasft.formats import dealing, naming
from kerasft.formats.naming import Named
from kerasft.formats.originals import Original
from kerasft.formats.preset import open_weights
from kerasft.formats.source import ModelSource
from kerasft.formats.tensor_files import Stored
from kerasft.modeling.paths import TOWER, Role
from kerasft.modeling.weights import Checksum, Weight

# Fields that describe the source's files or code, and would be untrue of any copy that is saved.
STALE: tuple[str, ...] = (
    "_name_or_path",
    "auto_map",
    "transformers_version",
    "transformers.js_config",
)
STALE += ("quantization_config",)


@dataclass(frozen=True)
class Origin:
    """The transformers files that a model began as."""

    config: dict[str, Any]
    generation_config: dict[str, Any] = field(default_factory=dict)
    # Where an adapter or a checkpoint can say that its base is, if anywhere.
    source: ModelSource | None = None
    # Of each weight as it was loaded, by its key.
    checksums: dict[str, Checksum] = field(default_factory=dict)
    # Whether it is the text model of a multimodal one.
    is_part: bool = False
    # Set if this process read the source. It is never stored.
    original: Original | None = field(default=None, compare=False)
    # Whether an adapter learns the base's stop token. A file without the key trains on without it.
    learns_stop_token: bool = True

    @property
    def fingerprint(self) -> str:
        """A vision tower is left out, since it is read only once a picture needs it."""
        sums = self.checksums.items()
        rough = sorted((key, each.rough) for key, each in sums if not key.startswith(f"{TOWER}/"))
        return hashlib.sha256(repr(rough).encode()).hexdigest()[:16]

    def config_of(self, backbone: Backbone) -> dict[str, Any]:
        """The config of the model as it is now, whose vocabulary may have grown."""
        config = {key: value for key, value in self.config.items() if key not in STALE}
        return config | {
            "architectures": [backbone.family.architecture],
            "vocab_size": backbone.spec.vocabulary_size,
        }

    def stop_ids(self, tokenizer: Tokenizer | None) -> list[int]:
        """Every token that ends a reply, whether the source said so or the training data did."""
        name = "eos_token_id"
        listed = as_ids(self.generation_config.get(name, self.config.get(name)))
        return list(dict.fromkeys(listed + (tokenizer.end_ids() if tokenizer else [])))

    def not_in_source(self, weights: Sequence[Weight]) -> list[Weight]:
        """Those that could not be read again from where they came. Scales follow kernels."""

        def is_same(weight: Weight) -> bool:
            loaded = self.checksums.get(weight.key) if self.source else None
            return loaded is not None and loaded.exact == weight.checksum().exact

        found = []
        for weight in (weight for weight in weights if weight.role is not Role.SCALES):
            if weight.role is Role.ADAPTER or not all(map(is_same, weight.with_scales())):
                found += weight.with_scales()
        return found

    def rounded(self, backbone: Backbone) -> list[Weight]:
        """The kernels with fewer bits than in their source, which would quantize otherwise."""
        kernels = [w for w in backbone.weights if w.is_quantizable and w.dtype != "float32"]
        if not kernels or not self.source:
            return []
        stored = by_full_name(open_weights(self.source, dealing.open_tensors), backbone)
        names = (name for w in kernels for name in Named.of(w, backbone.family).names.flat)
        return [] if all(stored[name].dtype == "BF16" for name in names) else kernels

    def quantized(self, backbone: Backbone, changed: Sequence[Weight]) -> "Origin":
        """The source can be quantized again, but for the weights that had `changed`."""
        skipped = {weight.key for weight in changed}
        kernels = (w for w in backbone.weights if w.quantization and w.key not in skipped)
        sums = checksums_of([each for w in kernels for each in w.with_scales()])
        return dataclasses.replace(self, checksums=self.checksums | sums)

    def as_json(self) -> dict[str, Any]:
        sums = {key: list(checksum) for key, checksum in self.checksums.items()}
        content = dataclasses.asdict(dataclasses.replace(self, original=None))
        del content["original"]
        return content | {"checksums": sums}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Origin":
        source = content["source"] and ModelSource(**content["source"])
        sums = {key: Checksum(*pair) for key, pair in content["checksums"].items()}
        flags = {name: content.get(name, False) for name in ("is_part", "learns_stop_token")}
        return cls(content["config"], content["generation_config"], source, sums, **flags)


def checksums_of(weights: Sequence[Weight]) -> dict[str, Checksum]:
    return {weight.key: weight.checksum() for weight in weights}


def by_full_name(stored: Mapping[str, Stored], backbone: Backbone) -> dict[str, Stored]:
    return naming.by_full_name(stored, backbone.family, backbone.spec.tied_head)
