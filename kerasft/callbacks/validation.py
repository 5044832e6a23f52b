"""Validation by step, where Keras's own is by epoch, and early stopping by it."""

import functools
import math
from typing import Any

from kerasft._internal.errors import InputError, RewardError, require_at_least
from kerasft._internal.notices import notify
from kerasft.data.dataset import Dataset
from kerasft.training import loop
from kerasft.training.run import Managed, Run


class Validation(Managed):
    """Evaluates before training, every so many steps and after the last, as the commands do.

    It adds `val_*` to those steps' logs, so put it before the callbacks that read them. Examples
    that are also in the training data are left out.

    Args:
        data: From `kerasft.load_dataset`, `load_prompts` or `load_labelled`.
        every_steps: By default, an epoch's.
        patience: Ends the run after this many validations in a row with no new best.
        monitor: What is to be best, as in `val_accuracy`: by default `val_loss`, or under GRPO
            `val_reward`. A `Checkpoint` keeps the best by it too.

    Example:
        model.fit(train, callbacks=[kerasft.callbacks.Validation(held_out, every_steps=50)])
    """

    def __init__(
        self,
        data: Dataset,
        *,
        every_steps: int | None = None,
        patience: int | None = None,
        monitor: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(data, Dataset):
            raise InputError(
                f"data must come from kerasft.load_dataset. Received: {type(data).__name__}."
            )
        require_at_least("every_steps", every_steps, 1)
        require_at_least("patience", patience, 1)
        self._data, self._every, self._patience = data, every_steps, patience or math.inf
        self._monitor = monitor and f"val_{monitor.removeprefix('val_')}"

    def join(self, run: Run) -> None:
        # Leaving out what is trained reads all the training data, so it is done once in a `fit`.
        run.held_out, run.held_out_losses = functools.cache(self._held_out), self.losses
        run.held_out_before = lambda: self._all_before
        run.watched = self._watched = self.model.watched(self._monitor, self._data)
        self._made_up: float | None = None
        self.set_state({})

    def _held_out(self) -> list[Dataset]:
        if (trained := self.cursor.data) and trained is not self._data:
            self._data = self._data.without(trained)
        return [self._data]

    def losses(self) -> dict[str, float]:
        found = {"before": self.before, "after": self._latest}
        return {when: loss for when, loss in found.items() if loss is not None}

    def get_state(self) -> dict[str, Any]:
        waiting = {"best": self._best, "waited": self._waited, "stopped": self._stopped}
        more = {"monitor": self._watched.name, "all_before": self._all_before}
        more |= {"owed": True} if self._is_owed else {}
        return self.losses() | waiting | {"data": self._data.content} | more

    def set_state(self, state: dict[str, Any]) -> None:
        if state.get("data", self._data.content) != self._data.content:
            state = {}  # Losses on other examples do not compare.
        self._all_before: dict[str, Any] = state.get(
            "all_before", {"val_loss": state.get("before")}
        )
        if state.get("monitor", "val_loss") != self._watched.name:
            state = {"before": self._all_before.get(self._watched.name)}
        self.before: float | None = state.get("before")
        self._latest: float | None = state.get("after")
        self._best: float | None = state.get("best")
        self._waited: int = state.get("waited", 0)
        self._stopped: bool = state.get("stopped", False)
        self._is_owed: bool = state.get("owed", False)
        # A resumed run's state is set both before and after `on_train_begin`.
        if self._is_owed and self._made_up is not None:
            self._note(self._made_up)
        self.has_ended_run = self._stopped and self._waited >= self._patience

    def _evaluate(self) -> dict[str, float]:
        found = self.model.evaluate(self._data, verbose=0, return_dict=True)
        if (name := self._watched.name.removeprefix("val_")) not in found:
            raise InputError(
                f"The held-out data gives no {name} to choose the best by. It gives: "
                f"{', '.join(found)}."
            )
        return {f"val_{name}": value for name, value in found.items()}

    def on_train_begin(self, logs: Any = None) -> None:
        if not self.cursor.step:
            self._all_before = found = self._evaluate()
            self.before, name = found[self._watched.name], self._watched.name.removeprefix("val_")
            notify(f"The held-out {name} before training is {self.before:.4f}.")
        elif self._is_owed:
            self._made_up = value = self._evaluate()[self._watched.name]
            self._note(value)
            notify(f"After step {self.cursor.step:,}, {self._watched.name} is {value:.4f}.")

    def acts_after(self, step: int) -> bool:
        every = self._every or len(self.cursor.source or ()) or self.params["steps"] or 1
        return step % every == 0 or step == self.cursor.last_step

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._stopped = False
        if not self.acts_after(self.cursor.step):
            return
        # `evaluate` resets the metrics, which hold the epoch's running means.
        running = [(variable, variable.value.copy()) for variable in self.model.metrics_variables]
        try:
            logs.update(self._evaluate())
        except RewardError as error:
            self.cursor.failure, self._is_owed, self._latest = error, True, None
            loop.pause(self.model, self.cursor, "a reward's failure")
            return
        finally:
            for variable, value in running:
                variable.assign(value)
        self._note(logs[self._watched.name])

    def _note(self, value: float) -> None:
        self._is_owed = False
        self._latest, self._waited, sign = value, self._waited + 1, self._watched.sign
        if sign * value < (math.inf if self._best is None else sign * self._best):
            self._best, self._waited = value, 0
        if self._waited >= self._patience and self.cursor.step != self.cursor.last_step:
            self._stopped = self.model.stop_training = True
