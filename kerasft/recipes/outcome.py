"""How a run has fared on its held-out data, by its latest checkpoint."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kerasft._internal.notices import count
from kerasft.formats.checkpoints import Record
from kerasft.formats.run_files import BEST


@dataclass(frozen=True)
class Outcome:
    step: int = 0
    # The metric that is watched: before training, at the latest validation, and at the best.
    before: float | None = None
    after: float | None = None
    best: float | None = None
    best_step: int | None = None
    # The validations since the best, and whether they have ended the run.
    waited: int = 0
    stopped_early: bool = False
    # A run that went on from the hub has only that checkpoint and its own.
    has_best: bool = False
    name: str = "loss"
    # 1 if lower is better, and else -1.
    sign: int = 1

    @classmethod
    def of(cls, record: Record | None) -> "Outcome":
        if not record:
            return cls()
        state, best = record["callbacks"].get("Validation-1", {}), record["best"] or {}
        losses = state.get("before"), state.get("after"), best.get("value")
        patience = state.get("waited", 0), state.get("stopped", False)
        has_best, name = best.get("step") in record["kept"], state.get("monitor", "loss")
        watched = name.removeprefix("val_"), best.get("sign", 1)
        return cls(record["step"], *losses, best.get("step"), *patience, has_best, *watched)

    def describe(self, run: Path) -> Iterator[str]:
        if self.after is None:
            return
        before = "" if self.before is None else f"{self.before:.4f} before, "
        yield f"Held-out {self.name}: {before}{self.after:.4f} after."
        if self.stopped_early:
            yield (
                f"It stopped early, after step {self.step:,}: the held-out {self.name} had not "
                f"improved in {count(self.waited, 'validation')}."
            )
        if self._is_worse(self.after, self.before):
            never = self._is_worse(self.after if self.best is None else self.best, self.before)
            fix = ", as it was at every validation. Lower --learning-rate, or check the data"
            yield f"It ended worse than the model that it began from{fix * never}."
        if self._is_worse(self.after, self.best):
            use = f" To use that, give --model {shlex.quote(f'{run}{BEST}')}"
            yield (
                f"It ended worse than its best, step {self.best_step:,}, where the held-out "
                f"{self.name} was {self.best:.4f}.{use * self.has_best}"
            )

    def _is_worse(self, value: float, other: float | None) -> bool:
        """By the digits that are printed. A value that is not finite is worse than any."""
        return other is not None and not self.sign * round(value, 4) <= self.sign * round(other, 4)
