"""`kerasft distill`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from kerasft._internal import defaults
from kerasft._internal.errors import InputError
from kerasft.data import annotated, prompts
from kerasft.data.dataset import Dataset
from kerasft.data.reading import Options
from kerasft.data.sources.base import DataSource
from kerasft.formats.preset import Preset
from kerasft.recipes.jobs.base import Job, Load
from kerasft.recipes.settings import Settings

if TYPE_CHECKING:
    from kerasft.objectives.objective import Objective
    from kerasft.planning.generating import Sizes


class Distilling(Job):
    def require_model(self, preset: Preset) -> None:
        super().require_model(preset)
        if not self.settings.teacher:
            raise InputError("This command needs --teacher.")
        super().require_model(teacher := Preset(self.settings.teacher))
        if preset.tokenizer and teacher.tokenizer:
            preset.tokenizer.require_within(teacher.tokenizer, "the teacher")

    def reading(self, sources: Sequence[DataSource], options: Options) -> annotated.Reading | None:
        has_replies = prompts.has_replies(sources[0], options)
        return None if has_replies else prompts.reading(self.settings.columns)

    def resolved(self, preset: Preset, datasets: Sequence[Dataset]) -> Settings:
        from kerasft.objectives.distillation import Distillation, require_replies

        settings = self._with_defaults(Distillation)
        super().resolved(preset, datasets)
        is_bare = bool(datasets) and datasets[0].corpus.kind == "prompts"
        require_replies(not is_bare, fraction := settings.on_policy_fraction)
        if (settings.beta or 0) > 1:
            raise InputError(f"--beta must be from 0 to 1. Received: {settings.beta}.")
        return replace(
            settings, on_policy_fraction=float(is_bare) if fraction is None else fraction
        )

    def objective(self, load: Load) -> "Objective":
        from kerasft.objectives.distillation import Distillation

        return Distillation(load(self.settings.teacher or ""), **self._given("teacher"))

    def other_models(self) -> list[str]:
        return [*super().other_models(), self.settings.teacher or ""]

    def written(self, preset: Preset, data: Dataset | None, shape: Sequence[int]) -> "Sizes | None":
        from kerasft.planning.generating import Sizes

        limit = self.settings.max_completion_length or defaults.MAX_COMPLETION_LENGTH
        own = (
            (data.longest_example, data.most_examples) if data else (shape[2], shape[0] * shape[1])
        )
        return Sizes(own[0], limit, own[1]) if self.settings.on_policy_fraction else None

    def describe(self) -> str:
        s = self.settings
        return (
            f", from {s.teacher} at beta {s.beta:g}, with the student's own replies in "
            f"{s.on_policy_fraction:.0%} of the steps"
        )
