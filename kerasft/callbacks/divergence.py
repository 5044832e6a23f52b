"""Fails a run that ends with nothing to show, which `fit` alone stops only after several steps."""

import math
from typing import Any

from kerasft._internal.errors import DivergedError
from kerasft.training.run import Managed

_FIX = "No model is written. Lower --learning-rate, or give --dtype float32."


class Divergence(Managed):
    """Raises before the last step is saved, so that the same command does not take it for done."""

    _has_learned = False

    def get_state(self) -> dict[str, Any]:
        return {"has_learned": self._has_learned}

    def set_state(self, state: dict[str, Any]) -> None:
        self._has_learned = state["has_learned"]

    def on_train_begin(self, logs: Any = None) -> None:
        self._has_learned = bool(self.cursor.step)

    def acts_after(self, step: int) -> bool:
        return step == self.cursor.last_step

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        cursor = self.cursor
        is_finite = math.isfinite(logs["loss"]) and math.isfinite(logs["grad_norm"])
        self._has_learned = self._has_learned or is_finite
        stops_early = self.model.stop_training and not (cursor.paused_by or cursor.is_ahead)
        if cursor.step != cursor.last_step and not stops_early:
            return
        if not self._has_learned:
            raise DivergedError(f"No step of this run was finite, so nothing was learned. {_FIX}")
        # One bad batch is no fault of the weights, but an update that was too large is.
        if not (is_finite and math.isfinite(logs.get("val_loss", 0))) and self._is_ruined():
            raise DivergedError(
                f"After step {cursor.step:,}, the last, the model's loss is not finite. {_FIX}"
            )

    def _is_ruined(self) -> bool:
        assert self.cursor.data
        loss = self.model.evaluate(self.cursor.data.sample(), steps=1, verbose=0, return_dict=True)[
            "loss"
        ]
        return not math.isfinite(loss)
