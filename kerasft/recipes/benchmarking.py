"""`evaluate --tasks`: scores a model with lm-evaluation-harness, and keeps a run's scores."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kerasft._internal.errors import InputError, brief
from kerasft._internal.notices import notify, warn
from kerasft.formats import run_files, scores
from kerasft.formats.scores import Score
from kerasft.harness.evaluation import Tasks, require_text
from kerasft.recipes import launch, preparation
from kerasft.recipes.settings import QUANTIZING, Settings
from kerasft.reports import history

# With any of these, a score is not that of the run as it is.
_CHANGING = ("max_length", "dtype", "chat_template", "base_model", *QUANTIZING)


def score(
    settings: Settings, tasks: Tasks, limit: int | None, apply_chat_template: bool
) -> list[Score]:
    launch.start(settings)
    preset = preparation.open_preset(settings)
    if preset.classes:
        raise InputError(f"{settings.model} is a classifier, and the tasks need a language model.")
    require_text(preset.tokenizer, apply_chat_template)
    model = preparation.load_model(settings, preset)
    found = tasks.run(model, limit, apply_chat_template, settings.max_length, settings.batch_size)
    if run := run_files.run_of(settings.model):
        from kerasft.distribution import hosts

        given = {name: getattr(settings, name) for name in _CHANGING}
        given = {name: value for name, value in given.items() if value is not None}
        given |= {"limit": limit} if limit else {}
        given |= {"apply_chat_template": True} if apply_chat_template else {}
        hosts.on_first(lambda: _keep(run, Path(preset.source.name), given, found))
    return found


def _keep(run: Path, weights: Path, given: Mapping[str, Any], found: list[Score]) -> None:
    """`weights` is a checkpoint, or a result that a later one may have set aside."""
    try:
        named = re.fullmatch(r"(?:model-step-)?(\d+)(-\d+)?", weights.name)
        step = int(named[1] if named else history.read_run(str(run)).results()["steps"] or 0)
        scores.add(run, scores.Evaluation(step, given, found))
    except (InputError, OSError) as error:
        warn(f"The scores are not kept in {run}: {brief(error)}")
    else:
        notify(f"The scores are in {run / scores.FILE}, for `kerasft compare`.")
