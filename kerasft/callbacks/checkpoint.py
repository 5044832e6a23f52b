"""Decides when a run is saved, and puts it back as it was."""

import contextlib
import datetime
import math
import os
from collections.abc import Iterator
from typing import Any

import keras
from etils import epath

from kerasft._internal import defaults
from kerasft._internal.errors import InputError, require_at_least
from kerasft._internal.notices import notify, warn
from kerasft.callbacks.store import Store
from kerasft.distribution import hosts
from kerasft.formats import checkpoints
from kerasft.planning import budget
from kerasft.training import callback_states, description
from kerasft.training.run import Managed, Run, SavedRun


class Checkpoint(Managed):
    """Saves to `<folder>/checkpoints`, and makes the same `fit` call go on from the latest save.

    A checkpoint holds the weights that train, the optimizer, the step and the state of the other
    callbacks. Frozen weights are not copied. If the model, the data or the optimizer differ from
    the saved run's, `fit` refuses. Training goes on while a checkpoint is written.

    Args:
        folder: The run's folder: a local path, or `gs://bucket/path`.
        every_steps, every_minutes: When to save, besides when training ends or is stopped.
        keep: How many of the latest checkpoints to keep.
        monitor: Each new best value of this is saved too, and the best is kept. `None` for no best.
            By default it is what a `Validation` watches: `val_loss`, or under GRPO `val_reward`.
        mode: `min` or `max`. By default a loss or an error is best when lowest, and an accuracy, a
            reward or a margin when highest.

    Attributes:
        best: The path of the best checkpoint so far, for `from_preset`; or `None`.

    Example:
        model.fit(data, epochs=2, callbacks=[kerasft.callbacks.Checkpoint("runs/first")])
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        every_steps: int | None = None,
        every_minutes: float | None = defaults.SAVE_MINUTES,
        keep: int = defaults.KEEP_CHECKPOINTS,
        monitor: str | None = "auto",
        mode: str | None = None,
    ) -> None:
        super().__init__()
        require_at_least("every_steps", every_steps, 1)
        require_at_least("every_minutes", every_minutes, 0)
        require_at_least("keep", keep, 1)
        if mode not in (None, "min", "max"):
            raise InputError(f'mode must be "min" or "max". Received: {mode!r}.')
        self.store = Store(checkpoints.location(folder), keep)
        self._every_steps, self._every_minutes = every_steps, every_minutes
        self._asked, self._mode = monitor, mode
        self._best: dict[str, Any] | None = None
        # The callbacks' states, and the metrics and single numbers among the variables.
        self._restored: tuple[callback_states.States, list[tuple[keras.Variable, Any]]] | None = (
            None
        )

    @property
    def best(self) -> str | None:
        return str(self.store.folder / str(self._best["step"])) if self._best else None

    def join(self, run: Run) -> None:
        if run.checkpoints:
            raise InputError("fit has two Checkpoints, and can resume from only one. Remove one.")
        run.checkpoints = self

    def saved_run(self) -> SavedRun:
        names = hosts.on_first(lambda: [*map(self._latest("model").get, ("reference", "quantize"))])
        return SavedRun(self.store.folder.parent / "references", *names)

    def template_date(self) -> datetime.date | None:
        date = self._latest("run").get(description.DATE)
        return datetime.date.fromisoformat(date) if date else None

    def _latest(self, part: str) -> dict[str, Any]:
        record = checkpoints.latest_record(self.store.folder)
        return record[part] if record else {}

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self._describe()
        usual = self.run.watched if self._asked == "auto" else self.model.watched(self._asked)
        self._monitor = self._asked and usual.name
        self._sign = {"min": 1, "max": -1}.get(self._mode or "", usual.sign)
        self._best, self._restored, self._monitored, self._due = None, None, False, False
        log, mirror = self.run.metrics_log, self.run.mirror
        with self.store.opened(log, mirror, self._fixed, self._check) as saved:
            if saved:
                damaged, _ = checkpoints.first_whole(saved, self._restore)
                self.store.set_aside(saved[:damaged])
            hosts.on_first(self._require_room)
            if (backbone := self.model.backbone).check_memory:
                budget.require_room_to_save(self._size() // backbone.hardware.hosts)
            self.store.catch_up(self.cursor.step)
            self._saved_at, self._last_saved = self.cursor.seconds, self.cursor.step
            yield

    def _require_room(self) -> None:
        # By the clock, a save may come at any step.
        every = self._every_steps if self._every_minutes is None else 1
        self.store.require_room(self._size(), self.cursor.last_step, [every] if every else [])

    def _size(self) -> int:
        return sum(variable.value.nbytes for variable in self._variables.values())

    def _describe(self) -> None:
        model, cursor, place = self.model, self.cursor, self.store.folder
        if cursor.source is None:
            raise InputError(
                "Checkpoint can resume only data from kerasft.load_dataset, or a BatchSource. "
                "For other data, use keras.callbacks.ModelCheckpoint."
            )
        self._run = description.of_run(model, cursor.source)
        optimizer, run = model.cursor.notes.get(place, (None, {}))
        if optimizer is model.optimizer:
            # A callback may have changed the rate since this same run began.
            self._run[description.RATE] = run[description.RATE]
        cursor.notes[place] = model.optimizer, self._run
        self._files = model.tokenizer.texts() if model.tokenizer else {}
        self._fixed: checkpoints.Record = {
            "run": self._run,
            "model": description.of_model(model),
            "files": checkpoints.digest(self._files),
        }
        frozen = [weight for weight in model.weights if not weight.trainable]
        weights = [*model.trainable_weights, *model.origin.not_in_source(frozen)]
        self._variables: dict[str, keras.Variable] = {f"weights/{w.key}": w for w in weights}
        self._variables |= {f"optimizer/{v.name}": v for v in model.optimizer.variables}
        self._variables |= {
            f"metrics/{m.name}/{v.name}": v for m in model.metrics for v in m.variables
        }

    def _check(self, record: checkpoints.Record, where: str) -> None:
        if changed := description.changes(record["run"], self._run):
            raise InputError(
                f"{where} is from another run:\n{changed}\n"
                "To start afresh, save somewhere else: choose another folder or repository."
            )

    def _restore(self, path: epath.Path) -> None:
        from kerasft.formats.checkpoint_tensors import read

        record, model, cursor = checkpoints.read_record(path), self.model, self.cursor
        self._check(record, str(path.parent))
        if model.cursor.tokens and self.store.folder not in model.cursor.notes:
            raise InputError(
                f"This model has been trained outside the run in {path.parent}, and resuming "
                "would undo that. Choose another folder, or load the model afresh."
            )
        frozen = {f"weights/{w.key}": w for w in model.weights if not w.trainable}
        self._variables |= {name: w for name, w in frozen.items() if name in record["tensors"]}
        for name, variable in self._variables.items():
            variable.assign(read(path, record, name, variable.value.sharding))
        arrays = {
            n: read(path, record, n, None) for n in record["tensors"] if callback_states.owns(n)
        }
        scalars = [
            (v, hosts.fetch(v.value).copy())
            for name, v in self._variables.items()
            if not v.shape or name.startswith("metrics/")
        ]
        self._restored = callback_states.join(record["callbacks"], arrays), scalars
        cursor.step, cursor.tokens, cursor.seconds = (
            record[k] for k in ("step", "tokens", "seconds")
        )
        cursor.saved_step = cursor.step
        best = record["best"]
        if best and all(best.get(key, now) == now for key, now in self._measure().items()):
            self._best = best
        notify(f"Resuming after step {cursor.step:,}, from {path.parent}.")
        if (steps := self._run[description.SCHEDULE_STEPS]) != record["run"][
            description.SCHEDULE_STEPS
        ]:
            notify(f"From here on, the learning rate is that of a schedule of {steps:,} steps.")
        callback_states.prepare(self.run, self._restored[0])

    def on_train_begin(self, logs: Any = None) -> None:
        self._put_back()
        # A state that cannot be saved is refused before any step.
        callback_states.collect(self.run)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # This epoch's beginning has had its effects, such as on the rate, before the save.
        if not self.cursor.at_epoch_end:
            self._put_back()
        self._restored = None

    def _put_back(self) -> None:
        """Callbacks reset themselves when training begins, and Keras resets the metrics."""
        if self._restored:
            callback_states.apply(self.run, self._restored[0])
            for variable, value in self._restored[1]:
                variable.assign(value)

    def acts_after(self, step: int) -> bool:
        # Any step may set a record in its own logs. One that is validated is waited for anyway.
        monitors_steps = bool(self._monitor and not self._monitor.startswith("val_"))
        return monitors_steps or self._is_due(step)

    def _is_due(self, step: int) -> bool:
        minutes = self._every_minutes
        timed = minutes is not None and self.cursor.seconds - self._saved_at >= 60 * minutes
        return timed or bool(self._every_steps and step % self._every_steps == 0)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if (cursor := self.cursor).is_ahead:
            return
        # The hosts' clocks differ, and all must save together.
        self._due = bool(hosts.highest(self._is_due(cursor.step)))
        if cursor.at_epoch_end:
            self._step_logs = logs  # The save waits for what the epoch's end does to callbacks.
        else:
            self._save_if_due(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.cursor.at_epoch_end:
            self._save_if_due(self._step_logs | logs)

    def _save_if_due(self, logs: dict[str, Any]) -> None:
        cursor = self.cursor
        is_last = self.model.stop_training or cursor.step == cursor.last_step
        if self._improved(logs) or self._due or is_last:
            self._save(is_last)

    def save_now(self) -> None:
        if (step := self.cursor.step) != self._last_saved:
            self._save(is_last=True)
        notify(f"Step {step:,} is saved. The same command or fit call goes on from there.")

    def _save(self, is_last: bool) -> None:
        cursor = self.cursor
        plain, arrays = callback_states.split(callback_states.collect(self.run))
        record = self._fixed | {"best": self._best, "callbacks": plain}
        record |= {"step": cursor.step, "tokens": cursor.tokens, "seconds": cursor.seconds}
        tensors = {name: variable.value for name, variable in self._variables.items()}
        self._saved_at, self._last_saved = cursor.seconds, cursor.step
        self.store.save(record, tensors | arrays, self._files, is_last)
        if is_last:
            cursor.saved_step = cursor.step

    def _improved(self, logs: dict[str, Any]) -> bool:
        self._monitored |= self._monitor in logs
        value = float(logs.get(self._monitor or "", math.nan))
        to_beat = self._sign * self._best["value"] if self._best else math.inf
        if not self._sign * value < to_beat:
            return False
        self._best = self._measure() | {"step": self.cursor.step, "value": value}
        return True

    def _measure(self) -> dict[str, Any]:
        """Two values compare only if this is the same for both."""
        held_out = [data.content for data in self.run.held_out()]
        return {"name": self._monitor, "sign": self._sign, "held_out": held_out}

    def on_train_end(self, logs: Any = None) -> None:
        if logs and not self._monitored and self._asked not in (None, "auto", "val_loss"):
            warn(f"No best checkpoint is kept: {self._monitor} is not among {', '.join(logs)}.")

    def seconds_to_save(self) -> float:
        return self.store.seconds_to_save(self._size())
