"""From a run's settings to its callbacks."""

import time
from typing import Any

import numpy as np

from kerasft import callbacks, durations
from kerasft.callbacks.result import Result
from kerasft.callbacks.validation import Validation
from kerasft.data.dataset import Dataset
from kerasft.runs.folder import RunFolder
from kerasft.runs.settings import Settings

_LOGGERS = {"tensorboard": callbacks.TensorBoard, "wandb": callbacks.WandB}
# Longer examples would make sampling slow, and the report hard to read.
_LONGEST_SAMPLE = 256
_START_OF_TEXT = 12
_SHORTEST_LIMIT = 0.001


def for_run(
    settings: Settings, folder: RunFolder, data: Dataset, held_out: Dataset | None
) -> list[Any]:
    """Making them checks their settings, so it comes before any weight is read."""
    path, found = folder.path, list[Any]()
    if held_out:
        found.append(Validation(held_out, settings.eval_steps or len(data)))
    found += [callbacks.MetricsLog(path), callbacks.Progress()]
    found += [_LOGGERS[name](path) for name in settings.report_to or ()]
    if settings.profile_steps:
        found.append(callbacks.Profile(path, steps=settings.profile_steps))
    if prompts := _prompts(held_out or data, settings.samples):
        found.append(callbacks.SampleReplies(prompts, every_steps=settings.sample_steps))
    found += [Result(folder.model), callbacks.Report(path)]
    if settings.push_to_hub:
        options = {"private": settings.hub_private, "checkpoints": settings.hub_checkpoints}
        found.append(callbacks.PushToHub(settings.push_to_hub, **options))
    checkpoint = callbacks.Checkpoint(
        settings.checkpoint_dir or path,
        every_steps=settings.save_steps,
        every_minutes=settings.save_minutes or (None if settings.save_steps else 10),
        keep=settings.keep_checkpoints,
    )
    return [*found, checkpoint]


def time_limit(settings: Settings, began: float) -> list[Any]:
    """The limit counts from the command's start."""
    if not settings.time_limit:
        return []
    left = durations.seconds(settings.time_limit) - (time.monotonic() - began)
    return [callbacks.TimeLimit(max(left, _SHORTEST_LIMIT))]


def _prompts(data: Dataset, count: int) -> list[list[int]]:
    """What comes before the first reply of the first short examples; of a text, its beginning."""
    table, limit = data.unmixed.table, min(_LONGEST_SAMPLE, data.max_length)
    is_long_text = (table["length"] > _START_OF_TEXT) & (limit >= 128)
    usable = np.where(table["is_text"], is_long_text, table["first_target"] < limit)
    prompts: list[list[int]] = []
    for index in np.flatnonzero(usable)[: 100 * count]:
        length = _START_OF_TEXT if table["is_text"][index] else table["first_target"][index]
        if (prompt := data.unmixed[index].ids[:length].tolist()) not in prompts:
            prompts.append(prompt)
    return prompts[:count]
