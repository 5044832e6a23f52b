"""Writes a model as transformers, PEFT or KerasNLP reads it, one tensor at a time."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from kerasft._internal import disk
from kerasft._internal.errors import InputError
from kerasft._internal.files import read_json, write_json
from kerasft._internal.notices import notify
from kerasft.backbones.backbone import Backbone
from kerasft.data.tokenizer import Tokenizer, as_ids
from kerasft.distribution import hosts
from kerasft.families import classifying, unified_io
from kerasft.formats import classifiers, keras_nlp, multimodal, naming, peft, reference
from kerasft.formats.source import ModelSource
from kerasft.modeling.weights import Weight
from kerasft.saving import adapter_files, merging, model_files, vllm_adapters
from kerasft.saving.origin import Origin


def bytes_per_value(dtype: str | None, declared: object, has_changed: bool) -> int:
    """In an export of that `dtype`, from a source whose config has `declared` its type."""
    stored = dtype or ("float32" if has_changed else declared)
    return 2 if stored in ("bfloat16", "float16") else 4


@dataclass(frozen=True)
class Exporter:
    """Methods write into `draft`, a folder that will be renamed to `final` when it is whole."""

    backbone: Backbone
    origin: Origin
    tokenizer: Tokenizer | None
    trained_against: reference.Reference | None = None
    # A classifier's head.
    scores: Weight | None = None

    def transformers(self, draft: Path, final: Path, merge: bool, dtype: str | None) -> None:
        if dtype not in (None, "float32", "bfloat16"):
            raise InputError(f"dtype must be float32 or bfloat16. Received: {dtype!r}.")
        base = self._write_model(draft, final, merge, dtype)
        if self.backbone.lora and not merge:
            adapter_files.write(draft, self.backbone, base, self._head())
        self._write_reference(draft)

    def peft(self, draft: Path, final: Path, for_vllm: bool = False) -> None:
        if not self.backbone.lora:
            raise InputError(
                "This model has no LoRA adapter to export. Use the transformers format instead."
            )
        if for_vllm and self.scores is not None:
            raise InputError("vLLM serves a classifier merged. Use the transformers format.")
        config = hosts.on_first(self._config_for_peft)
        base = adapter_files.original_base(self.backbone, self.origin, config) if config else None
        if for_vllm:
            base = vllm_adapters.require_servable(self.backbone, base)
        if base:
            self._say_what_peft_needs(base)
        else:
            (draft / peft.BASE).mkdir()
            base = self._write_model(draft / peft.BASE, final / peft.BASE, merge=False, dtype=None)
            notify(f"PEFT could find this base nowhere else, so it is saved in {base.source.name}.")
        adapter_files.write(draft, self.backbone, base, self._head())
        if self.scores is not None:
            write_json(draft / classifiers.CONFIG, self.origin.config_of(self.backbone))
        if for_vllm:
            vllm_adapters.rewrite(draft, self.backbone)
        self._write_text_settings(draft)
        self._write_reference(draft)

    def _head(self) -> dict[str, NDArray[Any]]:
        return {} if self.scores is None else {classifying.SCORES: naming.fetch(self.scores, 0).T}

    def _write_reference(self, folder: Path) -> None:
        if self.trained_against:
            self.trained_against.published().write(folder / reference.FOLDER)

    def _config_for_peft(self) -> dict[str, Any] | None:
        """The source's, if that is still as it was loaded, and is no preset or T5X checkpoint."""
        original, family = self.origin.original, self.backbone.family
        source = self.origin.source if not original or original.is_intact else None
        config = read_json(found) if source and (found := source.find("config.json")) else {}
        is_ours = config.get("model_type") == family.model_type or multimodal.holds(config, family)
        return config if is_ours or unified_io.describes(config) else None

    def _say_what_peft_needs(self, base: adapter_files.Base) -> None:
        size, tokenizer = self.backbone.spec.vocabulary_size, self.tokenizer
        # PEFT's automatic classes grow a model to its tokenizer's size, and never shrink one.
        automatic = max(base.vocabulary_size, tokenizer.vocabulary_size if tokenizer else 0)
        if size not in (base.vocabulary_size, automatic):
            notify(
                f"In PEFT, call resize_token_embeddings({size}) on the base, and then "
                "PeftModel.from_pretrained."
            )

    def keras_nlp(self, draft: Path) -> None:
        self._require_room(draft, merge=True, dtype="float32")
        tensors = merging.tensors(self.backbone, merge=True)
        keras_nlp.write(draft, self.origin.config_of(self.backbone), tensors, self.tokenizer)

    def result(self, draft: Path, final: Path) -> None:
        if self.backbone.lora:
            self.peft(draft, final)
        else:
            self.transformers(draft, final, merge=True, dtype=None)

    def _write_model(
        self, folder: Path, final: Path, merge: bool, dtype: str | None
    ) -> adapter_files.Base:
        self._require_room(final, merge, dtype)
        is_multimodal = model_files.write(
            folder, self.backbone, self.origin, merge, dtype, self._head()
        )
        self._write_text_settings(folder)
        size = self.backbone.spec.vocabulary_size
        return adapter_files.Base(ModelSource(str(final.resolve())), is_multimodal, size)

    def _require_room(self, folder: Path, merge: bool, dtype: str | None) -> None:
        config, weights = self.origin.config, self.backbone.base_weights()
        declared = config.get("dtype") or config.get("torch_dtype")
        changed = {w.key for w in self.origin.not_in_source(weights)}
        if merge:
            changed |= {w.key.replace("lora_a", "kernel") for w in self.backbone.adapter_weights()}
        size = sum(
            math.prod(w.full_shape)
            * bytes_per_value(dtype, declared, w.key in changed or bool(w.quantization))
            for w in weights
        )
        hosts.on_first(lambda: disk.require(disk.Need("the export", folder, size)))

    def _write_text_settings(self, folder: Path) -> None:
        names = ("bos_token_id", "pad_token_id", "decoder_start_token_id")
        ids = {name: self.origin.config.get(name) for name in names}
        settings = {name: value for name, value in ids.items() if as_ids(value)}
        stop_ids = self.origin.stop_ids(self.tokenizer)
        settings |= self.origin.generation_config | {"eos_token_id": stop_ids or None}
        for name in ("_from_model_config", "transformers_version"):
            settings.pop(name, None)
        if self.scores is None:
            write_json(folder / "generation_config.json", settings)
        if self.tokenizer:
            self.tokenizer.save(folder)
