"""Writes the trained model with its card, once training has really ended."""

import os
from pathlib import Path
from typing import Any

from kerasft._internal import files
from kerasft._internal.errors import InputError
from kerasft._internal.notices import notify
from kerasft.data.sources.locating import is_remote
from kerasft.data.streaming.stream import Stream
from kerasft.distribution import hosts
from kerasft.formats import publishing
from kerasft.reports.card import write_card
from kerasft.training import description
from kerasft.training.run import Managed, Run

_LEFT_OUT = ("config's ", "trainable weights", "starting weights", "data (", "optimizer's ema_")


class Export(Managed):
    """Writes the adapter for PEFT, or else the model for transformers, once training has ended.

    The folder gets a model card, and must be new or empty. A run that is stopped writes nothing.

    Example:
        model.fit(data, callbacks=[checkpoint, kerasft.callbacks.Export("runs/first/model")])
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__()
        self.folder = files.local_path(folder)

    def join(self, run: Run) -> None:
        require_exportable(self)
        run.result_folder = self.folder

    def on_train_begin(self, logs: Any = None) -> None:
        self._first_step = self.cursor.step
        if not self._first_step:
            hosts.on_first(lambda: files.require_empty(self.folder))

    def on_train_end(self, logs: Any = None) -> None:
        # A resumed run may have finished before, or may have been given more steps since.
        is_there = hosts.on_first(lambda: self.folder.is_dir() and any(self.folder.iterdir()))
        if self.cursor.paused_by or (is_there and self.cursor.step == self._first_step):
            return
        if is_there:
            earlier = hosts.on_first(
                lambda: str(files.set_aside(self.folder, f"step-{self._first_step}"))
            )
            notify(f"Its earlier result is now {earlier}.")
        write(self, self.folder)


def require_exportable(callback: Managed) -> None:
    if not hasattr(callback.model, "exporter"):
        raise InputError(
            f"{type(callback).__name__} writes for transformers, and would lose this one's head. "
            "Use a Checkpoint, or model.save."
        )


def _method(callback: Managed) -> str:
    data, loss = callback.cursor.data, callback.model.learning_settings()["loss"]
    is_text = data and data.examples.table["is_text"].all()
    return str(next(iter(loss))) if loss else "pretrain" if is_text else "sft"


def write(callback: Managed, folder: Path) -> None:
    model, cursor = callback.model, callback.cursor
    source = model.origin.source
    facts: dict[str, Any] = {"steps": cursor.step, "tokens": cursor.tokens}
    if cursor.data:
        sources = cursor.data.corpus.names
        names = " + ".join(name if is_remote(name) else "local data" for name in sources)
        is_whole = not isinstance(cursor.data, Stream)
        facts |= {"data": names, "examples": len(cursor.data.unmixed) if is_whole else "streamed"}
        described = description.of_run(model, cursor.data)
        run = publishing.without_paths(described).items()
        facts |= {k: v for k, v in run if not k.startswith(_LEFT_OUT) and v not in (None, False)}
    if losses := callback.run.held_out_losses():
        name = callback.run.watched.name.removeprefix("val_")
        facts[f"held-out {name}"] = {when: round(value, 4) for when, value in losses.items()}
    with hosts.new_folder(folder) as draft:
        model.exporter().result(draft, folder)
        sees_pictures = bool(model.tokenizer and model.tokenizer.sees_pictures)
        task = model.backbone.family.task
        write_card(draft, source, _method(callback), facts, task, sees_pictures)
