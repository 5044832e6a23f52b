"""Opens any kind of model, without JAX: its config, its tokenizer, and where its tensors are."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etils import epath

from kerasft._internal.errors import InputError
from kerasft._internal.files import read_json
from kerasft._internal.notices import notify
from kerasft.data.class_labels import Classes
from kerasft.data.framing import framing_of
from kerasft.data.tokenizer import Tokenizer
from kerasft.families import ENCODER_DECODERS, family_of, t5, text_config, unified_io
from kerasft.families.config import Config
from kerasft.families.family import Family
from kerasft.families.spec import Spec
from kerasft.families.towers import Vision, vision_of
from kerasft.formats import (
    bases,
    checkpoints,
    classifiers,
    named_tokenizers,
    peft,
    quantized,
    vocabularies,
)
from kerasft.formats.keras_nlp import KerasPreset, is_preset
from kerasft.formats.originals import whole_config
from kerasft.formats.source import ModelSource, open_source
from kerasft.formats.t5x import index
from kerasft.formats.t5x import models as t5x_models
from kerasft.formats.tensor_files import Stored, open_tensors
from kerasft.planning.hardware import Hardware

if TYPE_CHECKING:
    import keras

# An embedding may be padded past its tokenizer, to a round size.
_MOST_SPARE_ROWS = 1024

Opener = Callable[[ModelSource, str], dict[str, Stored]]


def open_weights(source: ModelSource, opener: Opener = open_tensors) -> dict[str, Stored]:
    """A model's tensors, unread, by transformers' names. `opener` is for safetensors files."""
    if source.is_folder and (t5x := index.find_model(source.name)):
        return t5x_models.tensors(t5x)
    config = read_json(found) if (found := source.find("config.json")) else {}
    if is_preset(config):
        return KerasPreset(source).weights()
    return quantized.dequantized(opener(source, "model"), text_config(config))


def is_held_narrow(config: Mapping[str, Any], dtype: str, hardware: Hardware) -> bool:
    """Whether such a model's frozen projections are bfloat16 while it trains, though it is not."""
    declared = config.get("dtype") or config.get("torch_dtype")
    return dtype == "float32" and declared == "bfloat16" and not hardware.is_accelerator


class Preset:
    """A transformers or KerasNLP model, a PEFT adapter with its base, or our or T5X's checkpoint.

    Args:
        base_model: Where an adapter's or a checkpoint's base is, in place of the one that it names.

    Attributes:
        checkpoints: Those to try in turn, if the weights are a checkpoint's.
        is_part: Whether this is the text model of a multimodal one.
        is_untied: Whether the adapter gives a head of its own to a base that has none.
        has_new_head: Whether it is a classifier whose head is not in its files.
        is_frozen: Set by a command that will train an adapter on it, and hardly generate.
    """

    def __init__(
        self,
        preset: "str | os.PathLike[str] | keras.Model",
        base_model: str | os.PathLike[str] | None = None,
    ) -> None:
        self._given_base = None if base_model is None else bases.open_given(base_model)
        self._open(preset)
        if self._given_base and not self.checkpoints and self.adapter_config is None:
            raise bases.refuse_given(self.source.name, "is a whole model")

    def _open(self, preset: "str | os.PathLike[str] | keras.Model") -> None:
        self.adapter_config: dict[str, Any] | None = None
        self.is_part = self.is_untied = self.has_new_head = self.is_frozen = False
        self.saved_dtype: str | None = None
        self.saved_quantize: str | None = None
        self.frozen_blocks = 0
        self._text_settings: Preset | None = None
        self.checkpoints: list[epath.Path] = []
        self._keras: KerasPreset | None = None
        if not isinstance(preset, str | os.PathLike):
            self._keras = KerasPreset.of_model(preset)
            self.source = self.base = self._keras.source
            self.config = self._keras.config
            return
        self.checkpoints = checkpoints.named_by(preset)
        if self.checkpoints:
            damaged, _ = checkpoints.first_whole(self.checkpoints, self._open_checkpoint)
            del self.checkpoints[:damaged]
            return
        if t5x := index.find_model(preset):
            self.source = self.base = ModelSource(str(t5x))
            self.config = self._completed(t5x_models.config(t5x))
            return
        self.source = self.base = open_source(preset)
        if found := self.source.find(peft.CONFIG):
            self.adapter_config = read_json(found)
            peft.check_options(self.adapter_config, self.source)
            self.base = bases.of_adapter(self.source, self.adapter_config, self._given_base)
            self.saved_quantize = peft.read_quantization(self.source)
            self.frozen_blocks = bases.read_frozen_blocks(self.source)
        config = read_json(self.base.require("config.json"))
        self._keras = KerasPreset(self.base) if is_preset(config) else None
        self.config = self._keras.config if self._keras else text_config(config)
        self.is_part = not self._keras and self.config is not config
        self.config = self._completed(self.config)
        if method := quantized.method_of(self.config):
            own = quantized.own_scheme(method, self.config, self.family.spec(self.config))
            self.saved_quantize = self.saved_quantize or own
        if self.adapter_config and self.adapter_config.get("task_type") == peft.CLASSIFYING:
            self.config = classifiers.config_of_adapter(self.source, self.config)
            self.adapter_config = classifiers.without_head(self.adapter_config)
        if self.adapter_config and self.family.spec(self.config).tied_head:
            self.is_untied = peft.unties(self.adapter_config, self.source, self.family)
            self.config = self.config | ({"tie_word_embeddings": False} if self.is_untied else {})

    def _completed(self, config: dict[str, Any]) -> dict[str, Any]:
        if config.get("model_type") in list(ENCODER_DECODERS):
            return t5.completed(config, self._has_head)
        return unified_io.completed(config) if unified_io.describes(config) else config

    def _has_head(self) -> bool:
        """A hub's weights are not fetched to tell: every released T5 that may have one does."""
        on_disk = self.base.is_folder and any(Path(self.base.name).glob("model*.safetensors"))
        return not on_disk or "lm_head.weight" in self.weights()

    def _open_checkpoint(self, path: epath.Path) -> None:
        record = checkpoints.read_record(path)
        self._files, saved = checkpoints.read_files(path, record), record["model"]
        base = saved["origin"]["source"]
        self.source = ModelSource(str(path))
        self.base = self._given_base or (ModelSource(**base) if base else self.source)
        if any(f"weights/{key}" not in record["tensors"] for key in saved["origin"]["checksums"]):
            bases.require_present(f"The checkpoint {path}", self.base)
        self.config, self.saved_dtype = saved["origin"]["config"], saved["dtype"]
        self.adapter_config = saved["lora"] and {"r": saved["lora"]["rank"]} | saved["lora"]
        self.saved_quantize = saved.get("quantize")
        self.frozen_blocks = saved.get("frozen_blocks", 0)

    def freeze(self, blocks: int | None) -> None:
        """A checkpoint and an adapter are stacked as they were trained."""
        if blocks in (None, self.frozen_blocks):
            return
        if self.checkpoints or self.adapter_config:
            raise InputError(
                f"{self.source.name} was trained with {self.frozen_blocks} frozen blocks, and goes "
                f"on so. Received: {blocks}. Leave that out, or export the model and load that."
            )
        self.frozen_blocks = blocks or 0

    @property
    def classes(self) -> Classes | None:
        return Classes.of_config(self.config) if self.family.classifies else None

    def classify(self, names: Sequence[str] | int | None, problem_type: Any = None) -> None:
        """Makes it a classifier. One that is already keeps its head, if the classes are its own."""
        if not (own := self.classes) and names is None:
            raise InputError(
                f"{self.source.name} is a language model, so its new head needs class_names, or "
                "num_classes. For a number or a reward, that is 1."
            )
        if own and names in (None, len(own.names), list(own.names)):
            asked = Classes(own.names, problem_type or own.problem_type)
        else:
            asked = Classes.named(names or 0, problem_type)
        if own and own.names not in (asked.names, Classes.named(len(asked.names)).names):
            if set(own.names) == set(asked.names):
                raise InputError(
                    f"{self.source.name} has these classes in another order: "
                    f"{', '.join(own.names)}. Leave out class_names."
                )
            notify(f"{self.source.name} gives {own.describe()}, so it gets a new head.")
            own = None
        padding_id = self.config.get("pad_token_id")
        if not own:
            self.has_new_head = True
            padding_id = self.tokenizer.padding_id() if self.tokenizer else padding_id
        self.config = classifiers.config_for(self.config, asked, padding_id)
        vars(self).pop("spec", None)

    def dtype(self, asked: str | None, hardware: Hardware) -> str:
        """What it is loaded in. A live model could not be read again for the weights that train."""
        usual = hardware.default_dtype(self.family.fits_float16)
        usual = usual if self.has_files or usual == "float32" else f"mixed_{usual}"
        return asked or self.saved_dtype or usual

    def is_narrow(self, dtype: str, hardware: Hardware) -> bool:
        """Whether its projections are never widened, not even as they are loaded."""
        is_released = self.is_frozen and not self.checkpoints
        return is_released and is_held_narrow(self.config, dtype, hardware)

    def weights(self, opener: Opener = open_tensors) -> dict[str, Stored]:
        return self._keras.weights() if self._keras else open_weights(self.base, opener)

    def vision(self) -> Vision:
        """Refuses a model that cannot take pictures."""
        return vision_of(whole_config(self.base, self.family), self.family, self.spec)

    @property
    def has_files(self) -> bool:
        return not self._keras or self._keras.model is None

    @property
    def lasting_base(self) -> ModelSource | None:
        """Where an adapter or a checkpoint can say that its base is, if anywhere."""
        if not self.has_files:
            return None
        # Another adapter cannot name a folder that has one: PEFT would apply both.
        return None if self.adapter_config and self.base == self.source else self.base

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @functools.cached_property
    def spec(self) -> Spec:
        return self.family.spec(self.config)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        if self.own_tokenizer or self.checkpoints or self._keras:
            return self.own_tokenizer
        return vocabularies.rebuilt(self.base.find, self.config)

    @functools.cached_property
    def own_tokenizer(self) -> Tokenizer | None:
        """One that is rebuilt from a bare vocabulary is not this: another may take its place."""
        if self.checkpoints:
            return Tokenizer.from_texts(self._files, self.config)
        if (found := self._stored_tokenizer()) and self.is_part:
            found.read_processor(self.source.find)
            if not found.sees_pictures:
                found.read_processor(self.base.find)
        return found

    def _stored_tokenizer(self) -> Tokenizer | None:
        if self.base != self.source and (
            own := Tokenizer.from_files(self.source.find, self.config)
        ):
            return own
        if self._keras:
            return self._keras.tokenizer
        return named_tokenizers.of_source(self.base, self.config)

    def take_tokenizer(self, name: str | os.PathLike[str]) -> None:
        if self.own_tokenizer:
            raise InputError(
                f"{self.source.name} has its own tokenizer, which its weights were trained with. "
                "Drop --tokenizer, which is for a model without one, or for --from-scratch."
            )
        tokenizer = named_tokenizers.load(name, self.config)
        if not 0 <= self.spec.vocabulary_size - tokenizer.vocabulary_size <= _MOST_SPARE_ROWS:
            raise InputError(
                f"The tokenizer of {name} has {tokenizer.vocabulary_size:,} tokens, and the model "
                f"{self.spec.vocabulary_size:,}. Name the one that it was trained with."
            )
        self.tokenizer = tokenizer

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None and self._keras:
            raise InputError(
                f"{self.source.name} has no tokenizer, so it cannot take text. Add one with "
                "KerasNLP: preprocessor.save_to_preset(folder)."
            )
        if self.tokenizer is None:
            raise InputError(
                f"{self.source.name} has no tokenizer.json, so it cannot take text. Name the "
                "model that has its tokenizer, with --tokenizer."
            )
        return self.tokenizer

    def use_tokenizer_of(self, other: "Preset") -> None:
        """For random weights. The config takes its special ids, and a vocabulary that holds it."""
        tokenizer = other.require_tokenizer()
        ids = {f"{n}_token_id": other.config.get(f"{n}_token_id") for n in ("bos", "eos", "pad")}
        size = max(Config(self.config).size("vocab_size", 1), tokenizer.vocabulary_size)
        self.config = self.config | ids | {"vocab_size": size}
        tokenizer.context_length = self.spec.context_length
        tokenizer.framing = framing_of(self.config)
        self.tokenizer, self._text_settings = tokenizer, other

    def generation_config(self) -> dict[str, Any]:
        if self._text_settings:
            return self._text_settings.generation_config()
        name = "generation_config.json"
        if found := self.source.find(name) or self.base.find(name):
            return read_json(found)
        return self._keras.generation_config() if self._keras else {}
