"""`kerasft grpo`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kerasft._internal.errors import InputError
from kerasft.data import annotated, prompts
from kerasft.data.chats.calls import CallForm
from kerasft.data.dataset import Dataset
from kerasft.data.reading import Options
from kerasft.data.sources.base import DataSource
from kerasft.data.tokenizer import as_ids
from kerasft.formats.preset import Preset
from kerasft.recipes import judges
from kerasft.recipes.jobs.base import SFT_INSTEAD, Job, Load
from kerasft.recipes.settings import Settings

if TYPE_CHECKING:
    from kerasft.objectives.grpo import GRPO
    from kerasft.planning.generating import Sizes


class Reinforcing(Job):
    moves_gently, applies_dropout = True, False

    def require_model(self, preset: Preset) -> None:
        super().require_model(preset)
        preset.spec.require("preferences", "`kerasft grpo`", SFT_INSTEAD)

    def reading(self, sources: Sequence[DataSource], options: Options) -> annotated.Reading:
        return prompts.reading(self.settings.columns)

    def resolved(self, preset: Preset, datasets: Sequence[Dataset]) -> Settings:
        if not self.settings.reward and self.settings.output_dir:
            raise InputError("This command needs --reward, as in --reward rewards.py:correct.")
        for data in datasets:
            judges.try_out(self.settings.reward, data, preset)
        loss = self._without_models()
        if loss.tools:
            tokenizer, listed = (
                preset.require_tokenizer(),
                preset.generation_config() or preset.config,
            )
            stop_ids = [*as_ids(listed.get("eos_token_id")), *tokenizer.end_ids()]
            CallForm(tokenizer, loss.tools.schemas, stop_ids)
        return self._with_defaults(type(loss))

    def objective(self, load: Load) -> "GRPO":
        from kerasft.objectives.grpo import GRPO

        return GRPO(judges.loaded(self.settings.reward or ["json"], load), **self._given("reward"))

    def _without_models(self) -> "GRPO":
        return self.objective(lambda name: "json")

    def other_models(self) -> list[str]:
        return super().other_models() + judges.models_among(self.settings.reward)

    def written(self, preset: Preset, data: Dataset | None, shape: Sequence[int]) -> "Sizes | None":
        from kerasft.training.rollouts import choosing

        loss = self._without_models()
        if data:
            return choosing.sizes_of(loss, data, preset.tokenizer)
        return choosing.sizes_for(loss, shape[0] * shape[1], shape[2])

    def describe(self) -> str:
        s = self.settings
        return (
            f", by {s.loss_type} at beta {s.beta:g}, on {s.num_generations} completions of each "
            f"prompt, of up to {s.max_completion_length:,} tokens"
        )
