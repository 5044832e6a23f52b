"""Which model a preference loss compares with: the model as its run began, unless given another."""

import functools
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from etils import epath

from kerasft._internal.errors import InputError, OutOfMemoryError, brief
from kerasft._internal.notices import count, notify, warn
from kerasft.backbones.backbone import Backbone
from kerasft.data.dataset import Dataset
from kerasft.distribution import hosts
from kerasft.formats import reference as stored
from kerasft.formats.preset import Preset
from kerasft.formats.reference import Reference
from kerasft.modeling.weights import Values
from kerasft.saving.origin import Origin
from kerasft.training import reference_scores, reference_weights
from kerasft.training.reference_scores import Scores
from kerasft.training.run import SavedRun
from kerasft.training.step import Step

# In a `.keras` file's assets, beside the reference.
_STATE = "scores.json"


class References:
    """A loss object keeps its reference. Until it has one, a loaded model has its run's.

    Attributes:
        trained: What the weights were last trained against, which an export keeps.
    """

    def __init__(self, loaded: Reference | None = None, folder: epath.Path | None = None) -> None:
        """`loaded` came with the weights, and `folder` is where its run kept scores."""
        self.trained = self._loaded = loaded
        self._folder = folder
        self._pinned: Reference | None = None
        # Whether `compile` named it, and whether it was noted from this very model.
        self._is_given = self._is_own = False
        # By the reference's name, and the data's content.
        self._scores: dict[tuple[str, str], Scores] = {}

    @property
    def name(self) -> str | None:
        """A digest of the reference of a `fit` call, which its checkpoints keep."""
        return self._pinned.name if self._pinned else None

    def begin(self, given: Preset | None = None) -> None:
        """For another loss object."""
        self._pinned = Reference(source=given.source) if given else None
        self._is_given, self._is_own, self._scores = bool(given), False, {}

    def leave(self) -> None:
        """The model trains on, by a loss that has no reference."""
        self.trained = self._loaded = None

    def of(self, data: object) -> Scores | None:
        reference = self._pinned or self._loaded
        if reference and isinstance(data, Dataset):
            return self._scores.get((reference.name, data.content))
        return None

    def prepare(
        self,
        step: Step,
        origin: Origin,
        datasets: Sequence[Dataset],
        training: bool,
        run: SavedRun | None = None,
    ) -> Callable[[], tuple[Step, Values]]:
        """Must come before training, or a checkpoint, changes the model. So must what it gives.

        Returns:
            What gets hold of the reference's weights, for examples that are yet to be written.
        """
        if training or self._pinned or not self._loaded:
            reference, folder = self._for_run(step.backbone, origin, run), run and run.folder
        else:
            reference, folder = self._loaded, self._folder
        scorer = _Scorer(step, reference, self._is_given)
        if not reference.name:
            scorer.open()
        if run and run.reference not in (None, scorer.reference.name):
            raise InputError(
                f"The run in {run.folder.parent} has another reference than this ref_model. Give "
                "the one that it began with, or save somewhere else."
            )
        for data in datasets:
            key, paths = (scorer.reference.name, data.content), scorer.paths(data, folder)
            if key not in self._scores:
                self._scores[key] = scorer.find(data, paths)
            # A model that is only loaded leaves its run's folder as it is.
            paths = paths if run else paths[-1:]
            hosts.on_first(functools.partial(reference_scores.write, paths, self._scores[key]))
        if training:
            self._train_against(scorer.reference, step.backbone, run)
        elif reference is self._loaded:
            self.trained = self._loaded = scorer.reference
        else:
            self._pinned = scorer.reference
        return scorer.open

    def _for_run(self, backbone: Backbone, origin: Origin, run: SavedRun | None) -> Reference:
        pinned = self._pinned
        if not pinned or (self._is_own and reference_weights.is_unchanged(backbone, pinned)):
            pinned, self._is_own = reference_weights.noted(backbone, origin), True
        if not run or not run.reference or run.reference == pinned.name or self._is_given:
            return pinned
        # The model that is given to resume a run may already have been trained in it.
        self._is_own = False
        if self.trained and self.trained.name == run.reference:
            return self.trained
        return stored.in_run(run.folder, run.reference)

    def _train_against(
        self, reference: Reference, backbone: Backbone, run: SavedRun | None
    ) -> None:
        if self._loaded and not self._is_given and self._loaded.name != reference.name:
            notify(
                "The reference is the model that this run begins from, and not the one that it was "
                "trained against before."
            )
        moving = {weight.key for weight in backbone.trainable_weights}
        frozen = tuple(key for key in reference.frozen if key not in moving)
        self.trained = self._pinned = reference = replace(reference, frozen=frozen)
        self._loaded = None
        if run and reference.checksums:
            hosts.on_first(functools.partial(_keep, reference, run.folder))

    def save(self, assets: Path) -> None:
        """With its scores, so that the file trains on where the reference's weights are not."""
        if reference := self._pinned or self.trained:
            reference.write(folder := assets / stored.FOLDER)
            scores = {c: x.tolist() for (n, c), x in self._scores.items() if n == reference.name}
            state = {"is_pinned": reference is self._pinned, "scores": scores}
            (folder / _STATE).write_text(json.dumps(state))

    def load(self, assets: Path) -> None:
        if reference := stored.read(folder := assets / stored.FOLDER):
            state = json.loads((folder / _STATE).read_text())
            self.trained = self._loaded = reference
            self._pinned = reference if state["is_pinned"] else None
            for content, scores in state["scores"].items():
                self._scores[reference.name, content] = np.array(scores, np.float32)


def given(ref_model: str | os.PathLike[str] | None, step: Step) -> Preset | None:
    if ref_model is None:
        return None
    if not step.objective.uses_reference:
        raise InputError(f"{type(step.objective).__name__} has no reference. Drop ref_model.")
    if not isinstance(ref_model, str | os.PathLike):
        raise InputError(
            "ref_model must be a model's folder or its name on the hub. "
            f"Received: {type(ref_model).__name__}."
        )
    return Preset(ref_model)


def _keep(reference: Reference, folder: epath.Path) -> None:
    try:
        kept = stored.in_run(folder, reference.name)
        if not kept.checksums or (kept.frozen, kept.source) != (reference.frozen, reference.source):
            reference.write(folder / reference.name)
    except OSError as error:
        warn(f"The reference is not kept in {folder}: {brief(error)}.")


class _Scorer:
    """Gets hold of a reference's weights only if some data needs them, and then once."""

    def __init__(self, step: Step, reference: Reference, is_given: bool) -> None:
        self._step, self.reference, self._is_given = step, reference, is_given
        self._model: tuple[Step, Values] | None = None

    def paths(self, data: Dataset, folder: epath.Path | None) -> list[epath.Path]:
        """A model that is loaded in another type gives other scores under the same name."""
        backbone, reference = self._step.backbone, self.reference
        now = backbone.compute_dtype, backbone.scheme and backbone.scheme.name
        is_same = not reference.checksums or now == (reference.dtype, reference.quantize)
        return reference_scores.paths(reference.name + str(now) * (not is_same), data, folder)

    def find(self, data: Dataset, paths: Sequence[epath.Path]) -> Scores:
        if found := hosts.on_first(lambda: reference_scores.read(paths, len(data.examples))):
            notify(f"The reference has scored {data.corpus.name} before.")
            return np.array(found, np.float32)
        step, values = self.open()
        is_same = step is self._step and reference_weights.is_unchanged(
            step.backbone, self.reference
        )
        which = "as it is now" if is_same else "as its run began"
        which = "that is given" if self._is_given else which
        examples = count(len(data.examples), "example")
        notify(f"Scoring {examples} with the model {which}, which is the reference.")
        return reference_scores.score(step, values, data)

    def open(self) -> tuple[Step, Values]:
        step = self._step
        if not self._model and (values := reference_weights.within(step.backbone, self.reference)):
            self._model = step, values
        elif not self._model:
            try:
                backbone, self.reference = reference_weights.load(self.reference, step.backbone)
            except InputError as error:
                if self._is_given or isinstance(error, OutOfMemoryError):
                    raise
                raise InputError(
                    "The reference is the model as its run began, and it never scored this data. "
                    f"{error} Put that model back where it was, or name it: "
                    "model.compile(loss=..., ref_model=FOLDER). If it was never saved, give this "
                    "data to the run's first fit as validation_data."
                ) from None
            other = replace(step, backbone=backbone, head=backbone.new_language_head())
            self._model = other, backbone.values()
        return self._model
