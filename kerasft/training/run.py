"""One `fit` call as its callbacks see it. They tell it what they offer, and not each other."""

import contextlib
import datetime
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import keras
from etils import epath

from kerasft._internal.errors import InputError
from kerasft._internal.tables import Table
from kerasft.data.batch_source import BatchSource
from kerasft.data.dataset import Dataset, dataset_of
from kerasft.data.pictures.picture import Picture
from kerasft.formats.mirror import Mirror
from kerasft.planning.workload import Workload
from kerasft.training.metrics import Watched

Callbacks = Sequence[keras.callbacks.Callback]


@dataclass
class Cursor:
    """Where `fit` is. Callbacks find it as `model.cursor`, already moved on when a step ends."""

    # These three are `None` for arrays and iterators.
    source: BatchSource | None = None
    steps_per_epoch: int | None = None
    last_step: int | None = None
    step: int = 0
    # The step of the data that is this run's first: earlier `fit` calls have read up to there.
    data_start: int = 0
    # The examples' own tokens so far, without padding.
    tokens: int = 0
    # The share of them that is computed, where examples share their prefixes.
    computed: float = 1
    # The time in `fit` over the whole run, and that of the latest step alone.
    seconds: float = 0
    step_seconds: float = 0
    # When this `fit` call began, by `time.monotonic`.
    called_at: float = field(default_factory=lambda: time.monotonic())
    # Whether the next step is under way, so that the model no longer has this step's state.
    is_ahead: bool = False
    # Why training stops short of its last step, to go on later.
    paused_by: str | None = None
    # What `fit` raises once this step is logged and saved.
    failure: Exception | None = None
    # Whether a callback ended this run for good, in an earlier `fit` call.
    ended: bool = False
    # The step of the latest whole checkpoint.
    saved_step: int | None = None
    # Whether the checkpoint of a stop was to be uploaded, and was not.
    upload_failed: bool = False
    # What callbacks want to know of this `fit` call during the next, by keys of their own.
    notes: dict[object, Any] = field(default_factory=dict)

    @property
    def data(self) -> Dataset | None:
        """The dataset that the source is, or that it draws on."""
        return dataset_of(self.source)

    @property
    def at_epoch_end(self) -> bool:
        return bool(self.steps_per_epoch) and self.step % (self.steps_per_epoch or 1) == 0


class SavedRun(NamedTuple):
    # Where the reference's scores are kept, and the reference's name if the run has begun.
    folder: epath.Path
    reference: str | None
    # The stored name of its base's quantization.
    quantize: str | None = None


class Checkpoints(Protocol):
    """What keeps a run, so that it can be resumed."""

    def saved_run(self) -> SavedRun: ...

    def template_date(self) -> datetime.date | None:
        """The day that the chat template was told it is, in the run that is resumed."""

    def seconds_to_save(self) -> float: ...

    def save_now(self) -> None:
        """Keeps the last step that has ended, before an error ends the run."""


class Samples(NamedTuple):
    prompts: Sequence[str] = ()
    expected: Sequence[str] = ()
    # By step.
    replies: dict[int, list[str]] = {}  # noqa: RUF012 (it is never written to)
    # Each prompt's.
    pictures: Sequence[Sequence[Picture]] = ()


@dataclass
class Run:
    # For the loop, and for the state that a checkpoint keeps.
    callbacks: Callbacks
    cursor: Cursor = field(default_factory=Cursor)
    # That of a step, if the data came from `load_dataset`.
    workload: Workload | None = None

    # What a run is judged by, unless a callback is told otherwise.
    watched: Watched = field(default=Watched("val_loss", 1))
    # What the loss has to show, as it is when this is called.
    table: Callable[[], Table | None] = lambda: None

    # The callbacks fill these in as they join.
    checkpoints: Checkpoints | None = None
    # Where checkpoints are uploaded to.
    mirror: Mirror | None = None
    metrics_log: Path | None = None
    result_folder: Path | None = None
    uploads_result: bool = False
    shows_progress: bool = False
    # The data that callbacks will have the model evaluate; the metric that they watch, `before`
    # and `after`; and all the metrics before.
    held_out: Callable[[], list[Dataset]] = list
    held_out_losses: Callable[[], dict[str, float]] = dict
    held_out_before: Callable[[], dict[str, float]] = dict
    samples: Callable[[], Samples] = Samples


class Managed(keras.callbacks.Callback):
    """A callback with something to set up and tear down. Keras skips `on_train_end` on an error."""

    takes_any_model: ClassVar[bool] = False
    # `fit` sets these before it calls `join`.
    run: Run
    in_our_fit = False
    # Whether its state, once restored, says that the run ended for good.
    has_ended_run = False

    @property
    def cursor(self) -> Cursor:
        return self.run.cursor

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        if not self.takes_any_model and not hasattr(model, "cursor"):
            raise InputError(
                f"{type(self).__name__} needs a kerasft model, and this is a "
                f"{type(model).__name__}. Use one of Keras's own callbacks, or convert a "
                "KerasNLP model with kerasft.CausalLM.from_preset(model)."
            )

    def join(self, run: Run) -> None:
        """Says what it offers the others. All have joined before any is opened."""

    def acts_after(self, step: int) -> bool:
        """Whether its batch hooks may use the weights, stop or wait for hosts when that step ends.

        It is asked a step or two before. If no callback does, the next step is dispatched early,
        and `cursor.is_ahead` says so. What has come up since must then wait for a later step.
        """
        return True

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Spans the `fit` call."""
        yield
