"""What surrounds Keras's loop in `fit`: it opens the callbacks, moves the cursor, and stops."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

import keras

from kerasft._internal.errors import DivergedError, SourceError
from kerasft._internal.notices import notify, warn
from kerasft.data.dataset import Dataset, Derived
from kerasft.distribution import hosts
from kerasft.ops.quantization import Int8ByOutput
from kerasft.saving import loading
from kerasft.training import ahead, signals
from kerasft.training.loader import Loader
from kerasft.training.run import Callbacks as Callbacks
from kerasft.training.run import Cursor, Managed, Run

_BAD_STEPS_IN_A_ROW = 5


def gather(model: keras.Model, run: Run) -> None:
    for callback in run.callbacks:
        if isinstance(callback, Managed):
            callback.set_model(model)
            callback.run = run
            callback.join(run)


def as_first_dated(data: Dataset, run: Run, options: dict[str, Any]) -> Dataset:
    """A run that goes on another day keeps its first day's tokens, in `validation_data` too."""
    if not (data.corpus.date and run.checkpoints and (date := run.checkpoints.template_date())):
        return data
    if isinstance(held_out := options.get("validation_data"), Dataset):
        options["validation_data"] = held_out.on_date(date)
    return data.on_date(date)


def quantize_as_begun(model: keras.Model, run: Run) -> None:
    """`int8` is one word for scales of any fineness, and a run goes on with its own."""
    if model.quantization == "int8" and model.backbone.needs_adapter and run.checkpoints:
        name = run.checkpoints.saved_run().quantize
        if name == Int8ByOutput.name != model.backbone.scheme.name:
            loading.quantize_by_output(model.backbone, model.origin)


def pause(model: keras.Model, cursor: Cursor, reason: str) -> None:
    """Makes this step the last, unless it is anyway. Every host must call it at the same step."""
    if cursor.step != cursor.last_step:
        cursor.paused_by, model.stop_training = reason, True


def run(
    model: keras.Model,
    run: Run,
    loader: Loader | None,
    keras_fit: Callable[[Callbacks], keras.callbacks.History],
) -> keras.callbacks.History:
    """What keeps the checkpoints is opened first, and hears of each event last."""
    cursor, keeper = run.cursor, run.checkpoints
    callbacks = sorted(run.callbacks, key=lambda callback: callback is keeper)
    history = next((c for c in callbacks if isinstance(c, keras.callbacks.History)), None)
    if history is None:
        callbacks.append(history := keras.callbacks.History())
    managed = [callback for callback in callbacks if isinstance(callback, Managed)]
    with signals.held() as held:
        with contextlib.ExitStack() as stack:
            for callback in sorted(managed, key=lambda callback: callback is not keeper):
                callback.in_our_fit = True
                stack.callback(setattr, callback, "in_our_fit", False)
                stack.enter_context(callback.opened())
            model.cursor = cursor
            tracker = _Tracker(cursor, loader, held)
            last: list[keras.callbacks.Callback] = [_Leaver(cursor)]
            # Other sources may read the model, or end at a step that is not known before.
            if isinstance(cursor.source, Dataset) and ahead.suits_devices():
                last.append(early := ahead.RunAhead(run, tracker.may_stop_after))
                stack.callback(early.close)
            try:
                keras_fit([tracker, *callbacks, *last])
            except _LeftMidEpoch:
                for callback in callbacks:
                    callback.on_train_end({})
            except SourceError:
                if keeper and cursor.step:
                    keeper.save_now()
                raise
        if cursor.paused_by:
            notify(f"Stopped by {cursor.paused_by} after step {cursor.step:,}. {_way_on(cursor)}")
    if cursor.failure:
        raise cursor.failure
    return history


def _way_on(cursor: Cursor) -> str:
    if cursor.upload_failed:
        return (
            "Its upload failed, so that step's checkpoint is only on this machine. The same "
            "command or fit call here uploads it and goes on."
        )
    if cursor.saved_step == cursor.step:
        return "It is saved: the same command or fit call goes on from there."
    return (
        "The model has that step's weights, but nothing is saved. To be able to go on from a "
        "stop, give fit a kerasft.callbacks.Checkpoint."
    )


class _Tracker(keras.callbacks.Callback):
    """Moves the cursor and the loader, and stops at a signal or when steps keep failing."""

    def __init__(self, cursor: Cursor, loader: Loader | None, held: signals.Held) -> None:
        super().__init__()
        self._cursor, self._loader, self._held = cursor, loader, held
        self._bad_steps = 0
        self._run_began = time.monotonic() - cursor.seconds

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._loader is not None and self._cursor.steps_per_epoch:
            # A callback such as BackupAndRestore may have moved Keras to a later epoch.
            self._cursor.step = max(self._cursor.step, epoch * self._cursor.steps_per_epoch)
            self._loader.start = self._cursor.data_start + self._cursor.step
            self._loader.stop = self._cursor.data_start + (epoch + 1) * self._cursor.steps_per_epoch

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if isinstance(self._cursor.source, Derived):
            logs.update(self._cursor.source.logs(whole_epoch=True))

    def may_stop_after(self, step: int) -> bool:
        bad_steps = self._bad_steps + step - self._cursor.step
        return bool(self._held.number) or bad_steps >= _BAD_STEPS_IN_A_ROW

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # A step that was dispatched early began when the last one ended.
        if not self._cursor.is_ahead:
            self._step_began = time.monotonic()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # Reading this makes Keras write the step's results back to the variables, so that a
        # callback can use the model under any name.
        model, cursor, now = self.model, self._cursor, time.monotonic()
        if isinstance(cursor.source, Derived):
            logs.update(cursor.source.logs(whole_epoch=False))
        cursor.step += 1
        cursor.tokens += int(logs["tokens"])
        cursor.seconds, cursor.step_seconds = now - self._run_began, now - self._step_began
        self._step_began = now
        if not cursor.is_ahead and (number := hosts.highest(self._held.number)):
            self._held.number = number
            pause(model, cursor, signals.name(number))
        if math.isfinite(logs["loss"]) and math.isfinite(logs["grad_norm"]):
            self._bad_steps = 0
            return
        self._bad_steps += 1
        warn(
            f"Step {cursor.step} was skipped and changed nothing: its loss is "
            f"{logs['loss']:.4g} and its gradient norm {logs['grad_norm']:.4g}."
        )
        if self._bad_steps >= _BAD_STEPS_IN_A_ROW:
            raise DivergedError(
                f"{self._bad_steps} steps in a row were not finite, so training stopped at step "
                f"{cursor.step}. The weights are those of the last finite step. Lower the "
                "learning rate, clip the gradients, or use float32."
            )


class _LeftMidEpoch(Exception):
    pass


class _Leaver(keras.callbacks.Callback):
    """After `stop_training` Keras would validate, and tell callbacks that the epoch had ended."""

    def __init__(self, cursor: Cursor) -> None:
        super().__init__()
        self._cursor = cursor

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._cursor.paused_by and not self._cursor.at_epoch_end:
            raise _LeftMidEpoch
