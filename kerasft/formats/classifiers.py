"""A classifier's config: its classes and its padding token, in a model's or an adapter's folder."""

from collections.abc import Mapping
from typing import Any

from kerasft._internal.errors import InputError
from kerasft._internal.files import read_json
from kerasft.data.class_labels import Classes
from kerasft.families import classifying, family_of
from kerasft.formats import peft
from kerasft.formats.source import ModelSource
from kerasft.formats.tensor_files import Stored, open_tensors

# Beside an adapter, a `config.json` would make transformers look for a whole model's weights.
CONFIG = "classifier_config.json"


def config_for(
    config: Mapping[str, Any], classes: Classes, padding_id: int | None
) -> dict[str, Any]:
    family = classifying.as_classifier(family_of(config))
    if not family.classifies:
        raise InputError(
            f"A classifier needs a decoder, and this is a {family.model_type}. Choose another "
            "model, or train this one with `kerasft sft` to write the labels."
        )
    own = {"architectures": [family.architecture], "pad_token_id": padding_id}
    return {k: v for k, v in config.items() if k != "num_labels"} | own | classes.as_config()


def scores_of_adapter(source: ModelSource) -> Stored:
    tensors = open_tensors(source, peft.WEIGHTS)
    if (name := peft.PREFIX + classifying.SCORES) not in tensors:
        raise InputError(
            f"{source.name} is a classifier's adapter, and lacks {name}. Save it again, with "
            f'"{classifying.SCORE}" in modules_to_save.'
        )
    return tensors[name]


def config_of_adapter(source: ModelSource, base: Mapping[str, Any]) -> dict[str, Any]:
    """PEFT keeps no names. An export of ours has them in `CONFIG`."""
    own = read_json(found) if (found := source.find(CONFIG)) else base
    outputs, classes = scores_of_adapter(source).shape[0], Classes.of_config(own)
    if not classifying.is_classifier(own) or len(classes.names) != outputs:
        classes = Classes.named(outputs)
    return config_for(base, classes, own.get("pad_token_id", base.get("pad_token_id")))


def without_head(adapter_config: Mapping[str, Any]) -> dict[str, Any]:
    """PEFT lists all these names, whichever the model has."""
    listed = adapter_config.get("modules_to_save") or ()
    saved = [
        name for name in listed if name not in (classifying.SCORE, "classifier", "pre_classifier")
    ]
    return {**adapter_config, "modules_to_save": saved}
