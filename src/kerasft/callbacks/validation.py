"""Validation by step, where Keras's own is by epoch."""

from typing import Any

from kerasft.data.dataset import Dataset
from kerasft.models.loop import Managed
from kerasft.notices import notify


class Validation(Managed):
    """Adds `val_*` to the logs of every `every`th step and the last, for the callbacks after it."""

    def __init__(self, data: Dataset, every: int) -> None:
        super().__init__()
        self._data, self._every = data, every
        self.before: float | None = None
        self._latest: float | None = None

    def evaluates(self) -> list[Dataset]:
        return [self._data]

    def losses(self) -> dict[str, float]:
        found = {"before": self.before, "after": self._latest}
        return {when: loss for when, loss in found.items() if loss is not None}

    def get_state(self) -> dict[str, Any]:
        return self.losses()

    def set_state(self, state: dict[str, Any]) -> None:
        self.before, self._latest = state.get("before"), state.get("after")

    def _evaluate(self) -> dict[str, float]:
        return dict(self.model.evaluate(self._data, verbose=0, return_dict=True))

    def on_train_begin(self, logs: Any = None) -> None:
        if not self.cursor.step:
            self.before = self._evaluate()["loss"]
            notify(f"The held-out loss before training is {self.before:.4f}.")

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.cursor.step % self._every and self.cursor.step != self.cursor.last_step:
            return
        # `evaluate` resets the metrics, which hold the epoch's running means.
        running = [(variable, variable.value.copy()) for variable in self.model.metrics_variables]
        logs.update({f"val_{name}": value for name, value in self._evaluate().items()})
        self._latest = logs["val_loss"]
        for variable, value in running:
            variable.assign(value)
