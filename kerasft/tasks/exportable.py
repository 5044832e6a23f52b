"""The exports of a task that transformers has a class for."""

import os
from pathlib import Path

from kerasft.distribution import hosts
from kerasft.saving.export import Exporter
from kerasft.tasks.task import Task


class Exportable(Task):
    def export_to_transformers(
        self, path: str | os.PathLike[str], *, merge: bool = True, dtype: str | None = None
    ) -> None:
        """Writes a folder that transformers loads, with the tokenizer. It must be new or empty.

        Args:
            merge: Whether an adapter is added into the weights, which is done in float32. If not,
                both are written side by side, and transformers needs PEFT to apply the adapter.
            dtype: `float32` or `bfloat16`. By default each tensor keeps its source's type, unless
                that would round what was trained.

        Example:
            model.export_to_transformers("tuned")
        """
        with hosts.new_folder(folder := Path(path).expanduser()) as draft:
            self.exporter().transformers(draft, folder, merge, dtype)

    def export_to_peft(self, path: str | os.PathLike[str], for_vllm: bool = False) -> None:
        """Writes the adapter for PEFT, with the tokenizer. The folder must be new or empty.

        It names the model that was loaded. Only if that is gone, is in another library's format,
        or no longer has this model's blocks, does the base go in `base/` inside it.

        Args:
            for_vllm: Writes trained token rows as LoRA factors, the only form that vLLM loads.

        Example:
            model.export_to_peft("adapter")
        """
        with hosts.new_folder(folder := Path(path).expanduser()) as draft:
            self.exporter().peft(draft, folder, for_vllm)

    def exporter(self) -> Exporter:
        scores = next(iter(self.head.weights), None)
        return Exporter(self.backbone, self.origin, self.tokenizer, self.references.trained, scores)
