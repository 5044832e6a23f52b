"""A run's folder, and the check that a command belongs to the run that is already in it."""

import contextlib
import dataclasses
import importlib.metadata
import platform
from collections.abc import Collection
from typing import Any

import yaml
from etils import epath

from kerasft._internal import files
from kerasft._internal.errors import InputError, differences, require_readable
from kerasft._internal.notices import notify
from kerasft._internal.version import __version__
from kerasft.formats import checkpoints, run_files
from kerasft.formats.run_files import CHOSEN, LOCK, RECORD
from kerasft.recipes.outcome import Outcome
from kerasft.recipes.settings import FIELDS, HARDWARE, HOSTS, LENGTHS, Settings

FORMAT_VERSION = 1
# Where the demo puts its data, before its run begins.
DEMO_DATA = "demo-data"
# These change nothing that is learned; the data is compared by its fingerprint, not its path.
_FREE_TO_CHANGE = {
    *("output_dir", "data", "eval_data", "split", "eval_split"),
    *("base_model", "chat_template", "skip_bad_rows", "encoding", "header"),
    *("mesh", "check_memory", "gradient_checkpointing", "share_prefixes"),
    *(name for name, field in FIELDS.items() if field.group in ("saving", "watching")),
} - {"checkpoint_dir"}


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = files.local_path(path)
        self.settings, self.model = self.path / run_files.SETTINGS, self.path / "model"
        self.report = self.path / "report.html"
        self._next: dict[str, Any] | None = None
        names = {path.name for path in self.path.glob("*")}
        before_a_run = {DEMO_DATA, LOCK, ".run.yaml.partial"}
        if not self.settings.is_file() and not (names and names <= before_a_run):
            files.require_empty(self.path)

    @property
    def finished(self) -> bool:
        return self.model.is_dir()

    def begun(self) -> dict[str, Any]:
        """The run.yaml of a run that has something to lose. For any other, nothing."""
        stored = run_files.read(self.settings) if self.settings.is_file() else {}
        version = stored.get(RECORD, {}).get("format_version", 0)
        require_readable(f"{self.settings} is", version, FORMAT_VERSION)
        return stored if self.finished or self._has_checkpoint(stored) else {}

    def _checkpoints(self, stored: dict[str, Any]) -> epath.Path:
        return checkpoints.location(stored.get("checkpoint_dir") or self.path) / checkpoints.FOLDER

    def _has_checkpoint(self, stored: dict[str, Any]) -> bool:
        return bool(checkpoints.saved_in(self._checkpoints(stored)))

    def saved(self) -> checkpoints.Record | None:
        """The record of the run's latest checkpoint, with the steps of those that are `kept`."""
        record = checkpoints.latest_record(folder := self._checkpoints(self.begun()))
        return record and record | {"kept": [int(p.name) for p in checkpoints.saved_in(folder)]}

    def claim(
        self,
        settings: Settings,
        record: dict[str, Any],
        held: contextlib.ExitStack,
        free: Collection[str],
    ) -> None:
        """Locks the folder, unless that would mix this run with another. `free` may have changed.

        A run that has begun keeps its run.yaml and its result until `go_on`.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        held.enter_context(files.sole_run(self.path / LOCK))
        packages = ("keras", "jax", "tokenizers")
        versions = {"kerasft": __version__, "python": platform.python_version()}
        versions |= {name: importlib.metadata.version(name) for name in packages}
        record = {"format_version": FORMAT_VERSION, **record, "versions": versions}
        self._next = own_settings(settings) | {RECORD: record}
        if stored := self.begun():
            self._require_same(stored, self._next, free)
        else:
            self.go_on()

    def _require_same(
        self, stored: dict[str, Any], content: dict[str, Any], free: Collection[str]
    ) -> None:
        before, now = (each[RECORD]["steps"] for each in (stored, content))
        free = {*free, *(LENGTHS if now >= before else ())}
        # A setting that is newer than the run was then at its default.
        defaults = own_settings(Settings()) | content[RECORD][CHOSEN]
        if changed := differences(_deciding(defaults | stored, free), _deciding(content, free)):
            raise InputError(
                f"{self.path} holds a run with other settings:\n{changed}\n"
                "To start afresh, choose another --output-dir."
            )
        if now != before and not self._has_checkpoint(stored):
            raise InputError(
                f"The run in {self.path} has no checkpoint left to extend. To train its result "
                f"further, give --model {self.path} and another --output-dir."
            )

    def go_on(self) -> None:
        """Sets an earlier result aside, and then writes the settings that were claimed."""
        if not self._next:
            return
        if self.finished:
            outcome = Outcome.of(self.saved())
            step = outcome.step if outcome.stopped_early else self.begun()[RECORD]["steps"]
            notify(f"Its earlier result is now {files.set_aside(self.model, f'step-{step}')}.")
        files.sweep_drafts(self.path)
        self._write(self._next)
        self._next = None

    def name_model(self, name: str, revision: str | None) -> None:
        """Notes where the model that a finished run began from is now."""
        stored = self.begun()
        self._write(stored | {"model": name, RECORD: stored[RECORD] | {"model_revision": revision}})

    def _write(self, content: dict[str, Any]) -> None:
        text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
        files.write_text(self.settings, text)


def own_settings(settings: Settings) -> dict[str, Any]:
    left_out = "command", *HOSTS, *HARDWARE
    return {k: v for k, v in dataclasses.asdict(settings).items() if k not in left_out}


def chosen(asked: Settings, resolved: Settings) -> dict[str, Any]:
    filled = own_settings(resolved).items()
    return {k: v for k, v in filled if v is not None and getattr(asked, k) is None}


def _deciding(content: dict[str, Any], free: Collection[str]) -> dict[str, Any]:
    record = content.get(RECORD, {})
    facts = content | {name: record.get(name) for name in ("model_revision", "data_fingerprint")}
    facts["command"] = record.get("command", "sft")
    return {k: v for k, v in facts.items() if k not in (RECORD, *_FREE_TO_CHANGE, *free)}
