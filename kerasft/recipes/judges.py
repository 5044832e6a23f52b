"""What `--reward` and `--metric` name: built-in rewards, functions in files, and reward models."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kerasft._internal.errors import InputError
from kerasft.data.dataset import Dataset
from kerasft.data.prompts import prompts_of
from kerasft.formats.preset import Preset
from kerasft.rewards import functions
from kerasft.rewards.scoring import Rewards, is_reward


def models_among(names: Sequence[str] | None) -> list[str]:
    """A bare word that is no folder is a built-in's name, spelled right or not."""
    others = (name for name in names or () if not is_reward(name))
    return [name for name in others if "/" in name or Path(name).expanduser().exists()]


def loaded(names: Sequence[str] | None, load: Callable[[str], Any]) -> list[Any]:
    models = models_among(names)
    return [load(name) if name in models else name for name in names or ()]


def try_out(names: Sequence[str] | None, data: Dataset, preset: Preset) -> None:
    """Calls each function on the first rows, and looks at each model's config."""
    models, tokenizer = models_among(names), preset.require_tokenizer()
    for name in models:
        if not (classes := Preset(name).classes) or len(classes.names) != 1:
            raise InputError(
                f"{name} is not a reward model, which is a classifier with one output. Train one "
                "with `kerasft reward`."
            )
    if rewards := Rewards([name for name in names or () if name not in models]):
        rewards.try_out(prompts_of(data, tokenizer).annotations(), tokenizer)


def located(names: Sequence[str] | None) -> list[str] | None:
    """With absolute paths, for run.yaml."""

    def whole(name: str) -> str:
        if place := functions.place_of(name):
            return f"{place[0].resolve()}:{place[1]}"
        is_folder = not is_reward(name) and Path(name).expanduser().exists()
        return str(Path(name).expanduser().resolve()) if is_folder else name

    return [*map(whole, names)] if names else None
