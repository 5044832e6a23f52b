"""The config of a task in a `.keras` file."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras

from kerasft._internal.errors import InputError, require_readable
from kerasft.backbones import adapters, placement
from kerasft.saving.origin import Origin
from kerasft.training import description

FORMAT_VERSION = 1


def config_of(
    model: keras.Model, head: Callable[..., Any] | None, data_steps: Mapping[str, int]
) -> dict[str, Any]:
    kind, options = (
        (head.func, head.keywords) if isinstance(head, functools.partial) else (head, {})
    )
    return {
        "format_version": FORMAT_VERSION,
        "name": model.name,
        **description.of_backbone(model),
        "head": kind and {"class": keras.saving.get_registered_name(kind), "options": options},
        "frozen": [weight.key for weight in model.non_trainable_weights],
        "float32": [weight.key for weight in model.weights if weight.dtype == "float32"],
        "data_steps": data_steps,
    }


def arguments_from(config: dict[str, Any]) -> dict[str, Any]:
    """Those of a task's constructor. Its weights are zero until Keras sets them."""
    require_readable("This model was saved", config["format_version"], FORMAT_VERSION)
    # Keras marks tuples when it serialises a config.
    head, config = config.get("head"), keras.saving.deserialize_keras_object(config)
    origin = Origin.from_json(config["origin"])
    stored = (config.get("quantize"), config.get("frozen_blocks", 0))
    backbone = placement.new_backbone(origin.config, config["dtype"], True, *stored)
    if whole := config.get("tower"):
        backbone.add_tower(whole)
    if config["lora"]:
        adapters.restore(backbone, config["lora"])
    arguments = {"backbone": backbone, "origin": origin, "name": config["name"]}
    if head:
        if not (kind := keras.saving.get_registered_object(head["class"])):
            raise InputError(
                f"This model's head is a {head['class']}, which is not known here. Give that class "
                "to load_model in custom_objects."
            )
        options = keras.saving.deserialize_keras_object(head["options"])
        arguments["head"] = functools.partial(kind, **options)
    return arguments


def restore_weights(model: keras.Model, config: Mapping[str, Any]) -> None:
    """Gives each its type, and says whether it trains."""
    for weight in model.weights:
        weight.trainable = weight.key not in config["frozen"]
        if weight.key in config["float32"]:
            weight.become(weight.value.astype("float32"))
