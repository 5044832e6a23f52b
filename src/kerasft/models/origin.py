"""Loads a preset's weights, and remembers where they came from."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from etils import epath

from kerasft.distribution.weights import Checksum, Weight, checksums
from kerasft.errors import InputError
from kerasft.formats import checkpoints, naming, peft
from kerasft.formats.preset import Preset, open_weights
from kerasft.formats.source import Source
from kerasft.formats.tensor_files import Stored, open_tensors
from kerasft.models.backbone import Backbone
from kerasft.notices import notify


@dataclass(frozen=True)
class Origin:
    """The transformers files that a model began as."""

    config: dict[str, Any]
    generation_config: dict[str, Any] = field(default_factory=dict)
    # Where an adapter or a checkpoint can say that its base is, if anywhere.
    source: Source | None = None
    # Of each weight as it was loaded, by its key.
    checksums: dict[str, Checksum] = field(default_factory=dict)

    @property
    def fingerprint(self) -> str:
        rough = sorted((key, checksum.rough) for key, checksum in self.checksums.items())
        return hashlib.sha256(repr(rough).encode()).hexdigest()[:16]

    def not_in_source(self, weights: Sequence[Weight]) -> list[Weight]:
        """Those whose values could not be read again from where they came."""
        now = _checksums(weights)
        in_source = {
            key for key in now if self.source and "/lora_" not in key and key in self.checksums
        }
        return [w for w in weights if w.key not in in_source or now[w.key] != self.checksums[w.key]]

    def as_json(self) -> dict[str, Any]:
        sums = {key: list(checksum) for key, checksum in self.checksums.items()}
        return dataclasses.asdict(self) | {"checksums": sums}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Origin":
        source = content["source"] and Source(**content["source"])
        sums = {key: Checksum(*pair) for key, pair in content["checksums"].items()}
        return cls(content["config"], content["generation_config"], source, sums)


def _checksums(weights: Sequence[Weight]) -> dict[str, Checksum]:
    return checksums({weight.key: weight.value for weight in weights})


def _by_full_name(stored: Mapping[str, Stored], backbone: Backbone) -> dict[str, Stored]:
    return naming.by_full_name(stored, backbone.family, backbone.spec.tied_head)


def load(preset: Preset, backbone: Backbone, load_weights: bool) -> Origin:
    family = preset.family
    if not load_weights:
        backbone.randomize()
        return Origin(preset.config, preset.generation_config())
    if preset.checkpoints:
        return checkpoints.first_whole(preset.checkpoints, lambda p: _load_saved(p, backbone))[1]
    stored = _by_full_name(preset.weights(), backbone)
    fix = "Use the config that was saved with these weights, or fetch the model again."
    naming.load_weights(backbone.weights, stored, family, fix)
    if preset.adapter_config is not None:
        stored = open_tensors(preset.source, peft.WEIGHTS)
        lora = peft.read_lora(preset.adapter_config, stored)
        if not lora.target_modules:
            raise InputError(f"{preset.source.name} holds no LoRA tensors. Save the adapter again.")
        for token_id in lora.token_ids:
            backbone.spec.require_token(token_id)
        backbone.restore_lora(lora.as_json())
        fix = "The adapter must cover all blocks of this base, and hold LoRA tensors alone."
        weights, stored = naming.with_token_rows(backbone.adapter_weights(), stored, family)
        naming.load_weights(weights, stored, family, fix)
    sums = _checksums(backbone.weights)
    return Origin(preset.config, preset.generation_config(), preset.lasting_base, sums)


def _load_saved(path: epath.Path, backbone: Backbone) -> Origin:
    from kerasft.formats import checkpoint_tensors  # Orbax is slow to import.

    record = checkpoints.read_record(path)
    saved, origin = record["model"], Origin.from_json(record["model"]["origin"])
    if saved["lora"] and not backbone.lora:
        backbone.restore_lora(saved["lora"])
    from_source = []
    for weight in backbone.weights:
        weight.trainable = weight.key in saved["trainable"]
        if (name := f"weights/{weight.key}") in record["tensors"]:
            # What has been trained stays float32, so that it is not rounded.
            value = checkpoint_tensors.read(path, record, name, weight.sharding)
            weight.become(value if weight.trainable else value.astype(weight.dtype))
        else:
            from_source.append(weight)
    if from_source:
        assert origin.source
        fix = f"{path} was trained on other weights. Put that base model back where it was."
        names = {
            n for weight in from_source for n in naming.Named.of(weight, backbone.family).names
        }
        stored = _by_full_name(open_weights(origin.source), backbone)
        stored = {name: tensor for name, tensor in stored.items() if name in names}
        naming.load_weights(from_source, stored, backbone.family, fix)
        for key, checksum in _checksums(from_source).items():
            if checksum.rough != origin.checksums[key].rough:
                raise InputError(f"{key} in {origin.source.name} has changed. {fix}")
            origin.checksums[key] = checksum
    notify(f"Loaded the checkpoint of step {record['step']:,}, {path}.")
    return origin
