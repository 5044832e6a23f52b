"""What a training command must say of itself. The defaults are those of `sft`."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from kerasft._internal.errors import InputError
from kerasft.data import annotated, prompts
from kerasft.data.dataset import Dataset
from kerasft.data.reading import Options
from kerasft.data.sources.base import DataSource
from kerasft.formats.preset import Preset
from kerasft.recipes import judges
from kerasft.recipes.settings import OWN_SETTINGS, Settings

if TYPE_CHECKING:
    from kerasft.objectives.objective import Objective
    from kerasft.planning.generating import Sizes

SFT_INSTEAD = "Use `kerasft sft`, on prompts and completions."
# From the name of a teacher or of a reward model to that model.
Load = Callable[[str], Any]


@dataclass(frozen=True)
class Job:
    settings: Settings
    # As its objective has them.
    moves_gently: ClassVar[bool] = False
    applies_dropout: ClassVar[bool] = True
    # Whether a row holds two sequences of each example.
    compares: ClassVar[bool] = False

    def require_model(self, preset: Preset) -> None:
        if preset.classes:
            raise InputError(
                f"{preset.source.name} is a classifier, and `kerasft {self.settings.command}` "
                "trains a language model. Use `kerasft classify` or `kerasft reward`."
            )

    def reading(self, sources: Sequence[DataSource], options: Options) -> annotated.Reading | None:
        """How rows are read, if not by their layout. `evaluate` may be given bare prompts."""
        s = self.settings
        is_bare = s.metric and not s.output_dir and not prompts.has_replies(sources[0], options)
        return prompts.reading(s.columns) if is_bare else None

    def resolved(self, preset: Preset, datasets: Sequence[Dataset]) -> Settings:
        """Checks all that it can without any weights, and fills in its own settings."""
        for data in (data for data in datasets if data.corpus.kind != "prompts"):
            data.corpus.require("demos")
        return self.settings

    def objective(self, load: Load) -> "Objective":
        from kerasft import losses

        return losses.NextToken()

    def other_models(self) -> list[str]:
        """Those that are loaded beside the one that trains."""
        return judges.models_among(self.settings.metric)

    def written(self, preset: Preset, data: Dataset | None, shape: Sequence[int]) -> "Sizes | None":
        """Set if a step writes its own examples. Without `data`, `shape` stands for its own."""
        return None

    def describe(self) -> str:
        """What ends the sentence that says what is trained."""
        return ""

    def _given(self, *left_out: str) -> dict[str, Any]:
        names = (name for name in OWN_SETTINGS[self.settings.command] if name not in left_out)
        return {n: value for n in names if (value := getattr(self.settings, n)) is not None}

    def _with_defaults(self, kind: type) -> Settings:
        """Those that the loss's class has for the settings that are not given."""
        parameters, given = inspect.signature(kind).parameters, self._given()
        names = [
            n for n in OWN_SETTINGS[self.settings.command] if n in parameters and n not in given
        ]
        pairs = ((name, parameters[name].default) for name in names)
        usual: dict[str, Any] = {
            name: value for name, value in pairs if value or type(value) is float
        }
        return replace(self.settings, **usual)


class Pretraining(Job):
    def require_model(self, preset: Preset) -> None:
        super().require_model(preset)
        preset.spec.require("plain text", "`kerasft pretrain`", SFT_INSTEAD)

    def resolved(self, preset: Preset, datasets: Sequence[Dataset]) -> Settings:
        for corpus in (data.corpus for data in datasets):
            if not corpus.records.table["is_text"].all():
                raise InputError(
                    f"pretrain takes text, and {corpus.name} holds {corpus.layout}. Name one "
                    "column, as in --columns text=body; or use `kerasft sft` or `kerasft dpo`."
                )
        return self.settings
