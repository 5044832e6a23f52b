"""`kerasft dpo`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kerasft._internal.errors import InputError, require_one_of
from kerasft.data.dataset import Dataset
from kerasft.formats.preset import Preset
from kerasft.recipes.jobs.base import SFT_INSTEAD, Job, Load
from kerasft.recipes.settings import Settings, flag

if TYPE_CHECKING:
    from kerasft.objectives.objective import Objective

# For each --loss-type, its class and its settings with their defaults.
LOSSES: dict[str, tuple[str, dict[str, float]]] = {
    "dpo": ("DPO", {"beta": 0.1, "label_smoothing": 0.0}),
    "ipo": ("IPO", {"beta": 0.1}),
    "orpo": ("ORPO", {"beta": 0.1}),
    "simpo": ("SimPO", {"beta": 2.0, "simpo_gamma": 0.5, "label_smoothing": 0.0}),
    "kto": ("KTO", {"beta": 0.1, "desirable_weight": 1.0, "undesirable_weight": 1.0}),
}


class Preferring(Job):
    moves_gently, applies_dropout, compares = True, False, True

    def require_model(self, preset: Preset) -> None:
        super().require_model(preset)
        preset.spec.require("preferences", "`kerasft dpo`", SFT_INSTEAD)

    def resolved(self, preset: Preset, datasets: Sequence[Dataset]) -> Settings:
        """The loss is that which suits the data."""
        has_labels = bool(datasets) and datasets[0].corpus.kind == "labels"
        name = self.settings.loss_type or ("kto" if has_labels else "dpo")
        require_one_of("--loss-type", name := "dpo" if name == "sigmoid" else name, list(LOSSES))
        usual, given = LOSSES[name][1], self._given("loss_type")
        if extra := [flag(setting) for setting in given if setting not in usual]:
            raise InputError(f"{extra[0]} has no effect on --loss-type {name}. Drop it.")
        if given.get("beta") == 0:
            raise InputError("--beta must be a number above 0. Received: 0.")
        for data in datasets:
            data.corpus.require("labels" if name == "kto" else "pairs")
        values: dict[str, Any] = usual | given
        return replace(self.settings, loss_type=name, **values)

    def objective(self, load: Load) -> "Objective":
        from kerasft import losses

        options = {k.removeprefix("simpo_"): v for k, v in self._given("loss_type").items()}
        return getattr(losses, LOSSES[self.settings.loss_type or "dpo"][0])(**options)

    def describe(self) -> str:
        return f", by {self.settings.loss_type} at beta {self.settings.beta:g}"
