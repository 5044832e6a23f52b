"""Decides what `evaluate` scores: which model, on which rows, read in which way."""

import datetime
import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from kerasft._internal.errors import InputError
from kerasft._internal.notices import count, inert, notify, warn
from kerasft.data import loading
from kerasft.data.dataset import Batching, Dataset
from kerasft.data.layouts import COMPARED
from kerasft.data.prompts import first_layout
from kerasft.data.reading import Options, Reader
from kerasft.data.selection import Selection
from kerasft.data.sources import locating
from kerasft.formats import run_files
from kerasft.formats.preset import Preset
from kerasft.formats.run_files import RECORD
from kerasft.recipes import preparation
from kerasft.recipes.choosing import command_for, parse, read_config, read_settings
from kerasft.recipes.settings import FIELDS, HOLDING_OUT, OF_LOSSES, OWN_SETTINGS, Settings, as_list
from kerasft.rewards.functions import place_of

# These decide which examples a run has, and which of them it holds out.
_READING = {"data", "seed", "batch_size", "gradient_accumulation_steps", *OF_LOSSES} | {
    name for name, field in FIELDS.items() if field.group == "data"
}
_BATCHING = {"batch_size", "max_length", "packing"}
# These choose rows among a run's data, and do not say how a file is read.
_CHOOSING = {"data", "split", "streaming", "data_weights", *HOLDING_OUT}


@dataclass(frozen=True)
class _Recipe:
    """How a run, or a config, reads its data."""

    values: dict[str, Any]
    record: dict[str, Any]

    @classmethod
    def of(cls, config: Path | None, is_own: bool) -> "_Recipe":
        """`is_own` says that the model came from it, and so has its template and its tokens."""
        if not config:
            return cls({}, {})
        values = {k: v for k, v in read_config(str(config)).items() if k in _READING}
        if not is_own:
            values.pop("add_tokens", None)
        if is_own and values.get("chat_template") != "none":
            values.pop("chat_template", None)
        return cls(values, run_files.read(config).get(RECORD) or {})

    @property
    def sources(self) -> list[str]:
        return as_list(self.values.get("data")) + as_list(self.values.get("eval_data"))

    def gave(self, data: Dataset) -> bool:
        """Whether this is the very data that the run trained on."""
        return data.fingerprint == self.record.get("data_fingerprint")


class Evaluation:
    """Takes the flags that are given, a config, and the names of the settings that apply.

    Attributes:
        trained_examples: How many of the rows the model's run trained on, where that is known.
    """

    def __init__(
        self, given: Mapping[str, Any], config: str | None, names: Collection[str]
    ) -> None:
        asked, path = read_settings(given, config), Path(config).expanduser() if config else None
        described = path and (run_files.run_beside(path) or _run_of(asked.output_dir))
        model = given.get("model") or str(described or asked.model)
        self._run, self._given = _run_of(model), parse(given)
        is_own = bool(self._run) and self._run == described
        self._own = _Recipe.of(self._run and self._run / run_files.SETTINGS, is_own=True)
        self._recipe = _Recipe.of(path, is_own) if path else self._own
        if not (model and (given.get("data") or self._recipe.sources)):
            missing = "--data" if model else "--model, and --data unless that is a run"
            raise InputError(f"This command needs {missing}.")
        # A config's tokenizer and base are those of the model that its run began from.
        of_its_start = {"tokenizer", "base_model"} - given.keys() if is_own else set()
        names = set(names) - _READING - of_its_start
        self.settings = replace(Settings(**{n: getattr(asked, n) for n in names}), model=model)
        self.trained_examples = 0
        self._is_vouched_for = bool(path and run_files.run_beside(path) == self._run)

    def load(self) -> tuple[Preset, Dataset]:
        """Also fills in `settings` with the loss that suits the run."""
        flags = {name: value for name, value in self._given.items() if name in _READING}
        values, is_named = self._recipe.values, bool(flags.keys() & {"data", "split"})
        template = (values | flags).get("chat_template")
        tokens = self._own.values.get("add_tokens")
        reading = replace(self.settings, chat_template=template, add_tokens=tokens)
        reading = replace(reading, image_processor=(values | flags).get("image_processor"))
        self._preset = preparation.open_preset(reading)
        if date := (self._own.record or self._recipe.record).get("template_date"):
            self._preset.require_tokenizer().date = datetime.date.fromisoformat(str(date))
        self.settings = self._with_loss(values | flags)
        self._read: dict[str, tuple[Dataset, Dataset | None]] = {}
        named = as_list(flags.get("data"))
        trained = self._training_data(self._own, named, fetch=not is_named)
        if values.get("streaming") and not (is_named or values.keys() & HOLDING_OUT):
            raise InputError(
                "That run streamed its data, and held none out. Name rows with --data."
            )
        if is_named or not values.keys() & HOLDING_OUT:
            data = self._load(self._for_whole_sources(flags) | flags)[0]
        else:
            data = self._held_out(flags)
        earlier = (self._training_data(run, named, fetch=False) for run in _before(self._run))
        data = self._without_trained(data, trained, [*filter(None, earlier)] * is_named, is_named)
        if data.corpus.kind in COMPARED and self.settings.command not in ("dpo", "reward"):
            self.settings = _without_a_reference(self.settings, data)
        elif data.corpus.kind not in COMPARED and self.settings.command == "dpo":
            self.settings = replace(self.settings, command="sft")
        return self._preset, data

    def _with_loss(self, reading: Mapping[str, Any]) -> Settings:
        """That of the model's run, or of the config. A classifier's is that of the data."""
        recipe = self._own if self._own.values.keys() & OF_LOSSES else self._recipe
        own: dict[str, Any] = {name: recipe.values.get(name) for name in OF_LOSSES}
        if self._preset.classes:
            asked = replace(self.settings, **reading)
            options = Options(asked.columns, encoding=asked.encoding, header=asked.header)
            named = next(filter(_is_found, as_list(asked.data) + as_list(asked.eval_data)), None)
            split = asked.split if named in as_list(asked.data) else asked.eval_split
            found = named and first_layout(loading.open_sources([named], split)[0], options)
            if not found or found[0].kind != "pairs":
                return replace(self.settings, command="classify")
            return replace(
                self.settings, command="reward", **{n: own[n] for n in OWN_SETTINGS["reward"]}
            )
        if own["teacher"] and self._given.get("data"):
            return replace(self.settings, command="sft")
        settings = replace(self.settings, **own)
        if recipe is self._own and not self._is_vouched_for:
            self._require_no_file(as_list(settings.reward) + as_list(settings.tools))
        return replace(settings, command=command_for(settings, None))

    def _require_no_file(self, names: list[str]) -> None:
        """A folder that came from elsewhere must not be able to have a file run."""
        files = [place[0].resolve() for name in names if (place := place_of(name))]
        if files and self._run:
            raise InputError(
                f"The run in {self._run} would run {files[0]}. If you "
                f"trust that file, give --config {self._run}/{run_files.SETTINGS}."
            )

    def _load(self, values: Mapping[str, Any]) -> tuple[Dataset, Dataset | None]:
        reading = {name: value for name, value in values.items() if name not in OF_LOSSES}
        settings = replace(self.settings, **reading)
        if (key := repr(settings)) not in self._read:
            self._read[key] = preparation.load_data(settings, self._preset)
        return self._read[key]

    def _training_data(self, run: _Recipe, named: list[str], fetch: bool) -> Dataset | None:
        """That of a run, if it is still as it was. A download is not made just for it."""
        remote = [s for s in run.sources if locating.is_remote(s) and s not in named]
        if (
            not run.sources
            or run.values.get("streaming")
            or (remote and not (fetch and self._recipe == run))
        ):
            return None
        try:
            data = self._load(run.values)[0]
        except InputError:
            return None  # If the rows to score depend on it, they give the cause.
        return data if run.gave(data) else None

    def _for_whole_sources(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        values, named = self._recipe.values, as_list(flags.get("data"))
        reading = {k: v for k, v in values.items() if k not in _CHOOSING}
        reading.pop("gradient_accumulation_steps", None)
        if not named or set(map(_place, named)) == set(map(_place, as_list(values.get("data")))):
            return reading | {name: values[name] for name in ("data", "split") if name in values}
        if self._recipe is not self._own or {*map(_place, named)} <= {*self._own.sources}:
            return reading
        # Another file may be in another encoding, and its rows longer. Its columns can be seen.
        columns = values.get("columns")
        return {"columns": columns} if columns and _has_columns(columns, flags) else {}

    def _held_out(self, flags: dict[str, Any]) -> Dataset:
        recipe = self._recipe
        values = recipe.values | {k: v for k, v in flags.items() if k not in _BATCHING}
        is_lost = values.get("eval_data") and not all(map(_is_found, as_list(values.get("data"))))
        if values.pop("streaming", None) or is_lost:
            values["data"] = values.pop("eval_data", None) or values["data"]
            values["split"] = values.pop("eval_split", None)
            return self._load(values | flags | {"data_weights": None})[0]
        data, held_out = self._load(values)
        assert held_out is not None
        if values.get("eval_fraction") and recipe.record and not recipe.gave(data):
            raise InputError(
                f"{data.corpus.name} no longer gives the examples that the run had, so the rows "
                "that it held out cannot be found. Its rows, or the tokenizer or the flags that "
                "read them, have changed. Put them back, or name the rows to score with --data."
            )
        if not flags.keys() & _BATCHING:
            return held_out
        asked = replace(self.settings, **values | flags)
        batching = Batching(asked.batch_size, 1, asked.max_length, asked.packing)
        return Dataset(held_out.corpus, batching, self._preset.require_tokenizer().context_length)

    def _without_trained(
        self, data: Dataset, trained: Dataset | None, earlier: list[Dataset], is_named: bool
    ) -> Dataset:
        """If all of it was trained on, that is what was asked for."""
        size, model, run = len(data.corpus.records), self.settings.model, self._run
        seen = [*filter(None, [trained]), *earlier]
        self.trained_examples = shared = _shared(data, seen)
        is_training_data = self._recipe == self._own and not self._own.values.keys() & HOLDING_OUT
        if run and not is_named and (shared == size or is_training_data):
            raise InputError(
                f"The run in {run} held none of {data.corpus.name} out. Name the rows to score "
                "with --data, or train with --eval-fraction or --eval-data."
            )
        if 0 < shared < size:
            data = functools.reduce(Dataset.without, seen, data)
            size, shared = len(data.corpus.records), _shared(data, seen)
        notify(inert(f"Scoring {model} on {count(size, 'example')} of {data.corpus.name}."))
        if shared:
            warn(f"It was trained on {shared:,} of them, so this is not a held-out score.")
        elif run and self._own.values.get("streaming"):
            if is_named:
                warn(f"{run} streamed its data, so it is not known whether that held any of them.")
        elif run and not trained:
            warn(
                f"The training data of {run} has changed, or is not on this machine, so it is not "
                "known whether it holds any of them."
            )
        return data


def _without_a_reference(settings: Settings, data: Dataset) -> Settings:
    """For preferences, and a model that was not trained on any."""
    if data.corpus.kind == "labels":
        raise InputError(
            f"{data.corpus.name} holds {data.corpus.layout}, which are scored against a run's "
            "start. Give --model a run of `kerasft dpo`; or ignore the labels, as in --columns "
            "prompt=prompt,completion=completion."
        )
    notify("With no run's start to compare with, a reply's reward is SimPO's: by its likelihood.")
    unset: dict[str, Any] = dict.fromkeys(OF_LOSSES) | {"loss_type": "simpo"}
    return replace(settings, command="dpo", **unset)


def _run_of(model: str) -> Path | None:
    run = run_files.run_of(model)
    return run if run and RECORD in run_files.read(run / run_files.SETTINGS) else None


def _before(run: Path | None) -> Iterator[_Recipe]:
    """Those of the runs whose results this one went on from, the latest first."""
    seen = {run}
    while run and (run := _run_of(run_files.read(run / run_files.SETTINGS)["model"])):
        if run in seen:
            return
        seen.add(run)
        yield _Recipe.of(run / run_files.SETTINGS, is_own=True)


def _place(source: str) -> str:
    return source if locating.is_remote(source) else str(Path(source).expanduser().resolve())


def _is_found(source: str) -> bool:
    try:
        locating.require_found(source)
    except InputError:
        return False
    return True


def _has_columns(columns: Mapping[str, str], flags: Mapping[str, Any]) -> bool:
    said = {name: flags[name] for name in ("skip_bad_rows", "encoding", "header") if name in flags}
    options = Options(columns, columns_are_optional=True, **said)
    sources = loading.open_sources(as_list(flags["data"]), flags.get("split"))
    return any(Reader(source, options).has_given_columns() for source in sources)


def _shared(data: Dataset, trained: list[Dataset]) -> int:
    hashes = data.corpus.records.hashes()
    is_known = np.zeros(len(hashes), bool)
    for records in (each.corpus.records for each in trained):
        # A text counts as trained if any piece of it was.
        starts = np.cumsum([0, *(len(store.records) for store in records.stores)])
        numbers = starts[records.table["store"]] + records.table["record"]
        whole = Selection.of(records.stores).where(numbers)
        is_known |= np.isin(hashes, np.concatenate([records.hashes(), whole.hashes()]))
    return int(is_known.sum())
