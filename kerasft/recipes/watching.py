"""From a run's settings to its callbacks."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from kerasft import callbacks
from kerasft._internal import defaults, durations
from kerasft.callbacks.divergence import Divergence
from kerasft.data.dataset import Dataset
from kerasft.data.store import Tokens
from kerasft.distribution import hosts
from kerasft.recipes.folder import RunFolder
from kerasft.recipes.settings import FOREIGN, Settings
from kerasft.rewards.built_in import text_of
from kerasft.training.run import Managed

_LOGGERS = {"tensorboard": callbacks.TensorBoard, "wandb": callbacks.WandB}
# Longer examples would make sampling slow, and the report hard to read.
_LONGEST_SAMPLE = 256
_START_OF_TEXT, _REST_OF_TEXT = 12, 48
_SHORTEST_LIMIT = 0.001


class _GoingOn(Managed):
    """Tells the folder once the run has shown that it can go on."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self._folder, self._has_told = folder, False

    def acts_after(self, step: int) -> bool:
        return not self._has_told

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.on_train_end()

    def on_train_end(self, logs: Any = None) -> None:
        if not self._has_told:
            hosts.on_first(self._folder.go_on)
            self._has_told = True


def for_run(
    settings: Settings, folder: RunFolder, data: Dataset, held_out: Dataset | None
) -> list[Any]:
    """Making them checks their settings, so it comes before any weight is read."""
    path, found = folder.path, list[Any]()
    if held_out:
        steps, patience = settings.eval_steps, settings.early_stopping_patience
        best = settings.metric_for_best_model
        found.append(
            callbacks.Validation(held_out, every_steps=steps, patience=patience, monitor=best)
        )
    found += [callbacks.MetricsLog(path), callbacks.Progress()]
    found += [_LOGGERS[name](path) for name in settings.report_to or ()]
    if settings.profile_steps:
        found.append(callbacks.Profile(path, steps=settings.profile_steps))
    has_samples = "samples" not in FOREIGN[settings.command] and not settings.tools
    if samples := _samples(held_out or data, settings.samples * has_samples):
        prompts, expected = zip(*samples, strict=True)
        steps = settings.sample_steps
        found.append(callbacks.SampleReplies(prompts, every_steps=steps, expected=expected))
    found += [
        Divergence(),
        _GoingOn(folder),
        callbacks.Export(folder.model),
        callbacks.Report(path),
    ]
    if settings.push_to_hub:
        options = {"private": settings.hub_private, "checkpoints": settings.hub_checkpoints}
        found.append(callbacks.PushToHub(settings.push_to_hub, **options))
    checkpoint = callbacks.Checkpoint(
        settings.checkpoint_dir or path,
        every_steps=settings.save_steps,
        every_minutes=settings.save_minutes
        or (None if settings.save_steps else defaults.SAVE_MINUTES),
        keep=settings.keep_checkpoints,
    )
    return [*found, checkpoint]


def time_limit(settings: Settings, began: float) -> list[Any]:
    """The limit counts from the command's start."""
    if not settings.time_limit:
        return []
    left = durations.seconds(settings.time_limit) - (time.monotonic() - began)
    return [callbacks.TimeLimit(max(left, _SHORTEST_LIMIT))]


def _samples(data: Dataset, count: int) -> Sequence[tuple[list[int], Any]]:
    """The first short examples, as a prompt and its reply; a text, as its start and its sequel."""
    if data.corpus.kind == "prompts":
        first = data.unmixed[:count]
        answers = (each.columns.get("answer") or "" for each in first.annotations())
        return [(p.ids.tolist(), text_of(answer)) for p, answer in zip(first, answers, strict=True)]
    table, limit = data.unmixed.table, min(_LONGEST_SAMPLE, data.max_length)
    limit = data.max_length if data.pictures.largest_view else limit
    is_long_text = (table["length"] > _START_OF_TEXT) & (limit >= 128)
    usable = np.where(table["is_text"], is_long_text, table["first_target"] < limit)
    samples: list[tuple[list[int], list[int]]] = []
    for index in np.flatnonzero(usable)[: 100 * count]:
        example, start = data.unmixed[index], int(table["first_target"][index])
        if table["is_text"][index]:
            start, stop = _START_OF_TEXT, _START_OF_TEXT + _REST_OF_TEXT
        else:
            stop = _end_of_reply(example, start)
        prompt = example.ids[:start].tolist()
        if all(prompt != earlier for earlier, _ in samples):
            samples.append((prompt, example.ids[start:stop].tolist()))
    return samples[:count]


def _end_of_reply(example: Tokens, start: int) -> int:
    """A reply that is labelled bad is not expected, so it counts as empty."""
    if example.label < 0:
        return start
    return start + int(np.append(example.trained[start:], False).argmin())
