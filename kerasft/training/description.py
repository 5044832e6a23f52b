"""A model and its training as plain JSON: to load it again, and to tell one run from another."""

import json
from collections.abc import Mapping
from typing import Any

import keras

from kerasft._internal.errors import differences
from kerasft.data.batch_source import BatchSource
from kerasft.data.dataset import dataset_of

DATE = "tokenizer.date"
# Only in a run that began partway through its data. It is the saved run's, whatever came since.
DATA_START = "data's first step"
RATE = "optimizer's learning_rate"
SCHEDULE_STEPS = "schedule's steps"


def of_backbone(model: keras.Model) -> dict[str, Any]:
    """What builds it again, from a checkpoint or from a `.keras` file."""
    lora, vision = model.backbone.lora, model.backbone.vision
    return ({"tower": vision.config} if vision else {}) | {
        "origin": model.origin.as_json() | {"config": _config(model)},
        "dtype": model.dtype_policy.name,
        "quantize": _scheme(model),
        "lora": lora and lora.as_json(),
        "frozen_blocks": model.backbone.frozen_blocks,
    }


def of_model(model: keras.Model) -> dict[str, Any]:
    """What a checkpoint holds of it, besides the tensors."""
    return of_backbone(model) | {
        "reference": model.references.name,
        "trainable": [weight.key for weight in model.trainable_weights],
    }


def of_run(model: keras.Model, source: BatchSource) -> dict[str, Any]:
    """What must be the same for a checkpoint to be this run's."""
    lora, data = model.backbone.lora, dataset_of(source)
    source = data or source
    optimizer = json.loads(json.dumps(model.optimizer.get_config()))
    del optimizer["name"]
    rate = optimizer["learning_rate"]
    schedule = rate["config"] if isinstance(rate, dict) and isinstance(rate["config"], dict) else {}
    steps = schedule.pop("total_steps", None) or schedule.pop("decay_steps", None)
    if schedule:
        optimizer["learning_rate"] = rate["class_name"]
    run = {
        "data (examples, batches and seed)": source.fingerprint,
        DATE: data and data.corpus.date and str(data.corpus.date),
        "rows per step": source.shape[0] * source.shape[1],
        "max_length": data.max_length if data else source.shape[2],
        "starting weights": model.origin.fingerprint,
        **{f"config's {name}": value for name, value in _config(model).items()},
        "dtype": model.dtype_policy.name,
        "quantize": _scheme(model),
        **model.learning_settings(),
        "lora": lora and lora.as_json(),
        "trainable weights": sorted(weight.key for weight in model.trainable_weights),
        "optimizer": type(model.optimizer).__name__,
        **{f"optimizer's {name}": value for name, value in optimizer.items()},
        **{f"schedule's {name}": value for name, value in schedule.items()},
        SCHEDULE_STEPS: steps,
    }
    return json.loads(json.dumps(run))


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """A line for each difference that alters the run. A longer schedule only extends it."""
    # A later Keras may give an optimizer more settings.
    keys = {key for key in {**before, **now} if not key.startswith("optimizer's ")}
    keys |= before.keys() & now.keys()
    keys.discard(DATA_START)
    if before["dtype"].removeprefix("mixed_") == now["dtype"].removeprefix("mixed_"):
        keys.remove("dtype")  # Both compute in the same type, and train in float32.
    if 0 < (before[SCHEDULE_STEPS] or 0) < (now[SCHEDULE_STEPS] or 0):
        keys.remove(SCHEDULE_STEPS)
    before, now = ({k: v for k, v in run.items() if k in keys} for run in (before, now))
    return differences(before, now)


def _scheme(model: keras.Model) -> str | None:
    return model.backbone.scheme and model.backbone.scheme.name


def _config(model: keras.Model) -> dict[str, Any]:
    return model.origin.config_of(model.backbone)
