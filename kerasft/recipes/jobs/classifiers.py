"""`kerasft classify` and `kerasft reward`."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from kerasft._internal.errors import InputError
from kerasft.data import annotated, labelled
from kerasft.data.class_labels import REGRESSION, Classes
from kerasft.data.dataset import Dataset
from kerasft.data.reading import Options
from kerasft.data.sources.base import DataSource
from kerasft.formats.preset import Preset
from kerasft.recipes.jobs.base import Job, Load
from kerasft.recipes.settings import Settings

if TYPE_CHECKING:
    from kerasft.objectives.objective import Objective


class _OfClassifier(Job):
    def require_model(self, preset: Preset) -> None:
        fix = "Choose a decoder, or train this one with `kerasft sft` to write the labels."
        preset.spec.require("preferences", f"`kerasft {self.settings.command}`", fix)


class Classifying(_OfClassifier):
    def reading(self, sources: Sequence[DataSource], options: Options) -> annotated.Reading:
        return labelled.reading(self.settings.columns, self.settings.max_length)

    def resolved(self, preset: Preset, datasets: Sequence[Dataset]) -> Settings:
        rows = [row for data in datasets for row in data.corpus.records.annotations()]
        names, problem = self.settings.class_names, self.settings.problem_type
        if names or not rows:
            preset.classify(names or (None if preset.classes else 2), problem)
        elif self._suits(preset.classes, rows):
            preset.classify(None, problem)
        else:
            found = Classes.of_labels([row.label for row in rows], problem)
            preset.classify(list(found.names), found.problem_type)
        classes = Classes.of_config(preset.config)
        if rows:
            classes.targets(rows)
        return replace(
            self.settings, class_names=[*classes.names], problem_type=classes.problem_type
        )

    def _suits(self, own: Classes | None, rows: Sequence[labelled.Labelled]) -> bool:
        """Whether a classifier goes on with its own classes. One that is only scored must."""
        with contextlib.suppress(InputError):
            return bool(own and (not self.settings.output_dir or own.targets(rows).size))
        return False

    def objective(self, load: Load) -> "Objective":
        from kerasft.objectives.classification import Classification

        classes = Classes.named(self.settings.class_names or 2, self.settings.problem_type)
        return Classification(classes.problem_type, len(classes.names))

    def describe(self) -> str:
        classes = Classes.named(self.settings.class_names or 2, self.settings.problem_type)
        return f", to give {classes.describe()}"


class RewardModelling(_OfClassifier):
    applies_dropout, compares = False, True

    def reading(self, sources: Sequence[DataSource], options: Options) -> None:
        return None

    def resolved(self, preset: Preset, datasets: Sequence[Dataset]) -> Settings:
        for data in datasets:
            data.corpus.require("pairs")
        if self.settings.output_dir or not preset.classes:
            preset.classify(1, REGRESSION)
        return self.settings

    def objective(self, load: Load) -> "Objective":
        from kerasft.objectives.classification import BradleyTerry

        return BradleyTerry(**self._given())

    def describe(self) -> str:
        return ", to score chosen replies above rejected ones"
