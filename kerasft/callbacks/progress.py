"""Loss, speed and time left: a bar on a terminal or in a notebook, and plain lines elsewhere."""

import collections
import contextlib
import datetime
import html
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import rich.console
import rich.progress

from kerasft._internal.notices import inert
from kerasft.callbacks.logger import Line, Logger
from kerasft.reports.history import BOOKKEEPING
from kerasft.training.run import Run

_SECONDS_BETWEEN_LINES = 10
# A notebook's browser falls behind if it is sent every step.
_SECONDS_BETWEEN_REDRAWS = 0.5
_WAITING = "compiling the first step"


class _Console(rich.console.Console):
    def on_broken_pipe(self) -> None:
        """Rich would end the program."""
        self.quiet = True


class Progress(Logger):
    """Shows the whole run's steps, speed, time left and metrics, in place of Keras's bar.

    In a notebook it redraws one line. It needs no widgets. For a model that is not kerasft's, it
    counts no tokens; give that model's `fit` `verbose=0`.

    Example:
        model.fit(data, callbacks=[kerasft.callbacks.Progress()])
    """

    def join(self, run: Run) -> None:
        run.shows_progress = True

    def start(self, stack: contextlib.ExitStack) -> None:
        self._console = _Console(stderr=True, markup=False, highlight=False, force_jupyter=False)
        # The tokens and seconds of the latest steps.
        self._recent: collections.deque[tuple[float, float]] = collections.deque(maxlen=20)
        self._shown_at, self._first = -math.inf, self.cursor.step + 1
        self._redraw: Callable[[str], None] | None = None
        if _in_notebook():
            self._redraw = self._notebook_bar()
        elif self._console.is_interactive:
            self._redraw = stack.enter_context(self._terminal_bar())

    def _notebook_bar(self) -> Callable[[str], None]:
        from IPython.display import display

        def content(text: str) -> dict[str, str]:
            bar = f'<progress value="{self.cursor.step}" max="{self.cursor.last_step or 0}">'
            return {
                "text/plain": text,
                "text/html": f"{bar}</progress> <code>{html.escape(text)}</code>",
            }

        handle = display(content(_WAITING), raw=True, display_id=True)
        return lambda text: handle.update(content(text), raw=True)

    @contextlib.contextmanager
    def _terminal_bar(self) -> Iterator[Callable[[str], None]]:
        columns = (
            rich.progress.BarColumn(bar_width=16),
            rich.progress.TextColumn("{task.description}", markup=False),
        )
        with rich.progress.Progress(*columns, console=self._console, transient=True) as bar:
            task = bar.add_task(_WAITING, total=self.cursor.last_step, completed=self.cursor.step)
            yield lambda text: bar.update(
                task, total=self.cursor.last_step, completed=self.cursor.step, description=text
            )

    def write(self, line: Line) -> None:
        cursor, now, text = self.cursor, time.monotonic(), self._describe(line)
        is_last = cursor.step == cursor.last_step or self.model.stop_training
        gap = _SECONDS_BETWEEN_REDRAWS if self._redraw else _SECONDS_BETWEEN_LINES
        due, validated = is_last or now - self._shown_at >= gap, _metrics(line, True)
        if due:
            self._shown_at = now
        if due and self._redraw:
            self._redraw(text)
        if validated:
            text += f"  held-out {validated}"
        if validated or (due and not self._redraw) or (is_last and not _in_notebook()):
            self._console.print(text, soft_wrap=True)

    def _describe(self, line: Line) -> str:
        step, last, seconds = self.cursor.step, self.cursor.last_step, self.cursor.step_seconds
        parts = [f"step {step}" + (f"/{last}" if last else ""), f"loss {_loss(line['loss'])}"]
        if step > self._first:
            self._recent.append((line.get("tokens_per_second", 0) * seconds, seconds))
            tokens, seconds = map(sum, zip(*self._recent, strict=True))
            rate = f"{tokens / seconds:,.0f} tokens/s"
            parts.append(f"{seconds / len(self._recent):.3g} s/step" if self.on_its_own else rate)
            if last:
                left = round((last - step) * seconds / len(self._recent))
                parts.append(f"{datetime.timedelta(0, left)} left")
        return "  ".join(filter(None, [*parts, _metrics(line, False)]))


def _metrics(line: Line, held_out: bool) -> str:
    """All that was logged of the held-out data; or else of the step, but for its loss."""
    own = (name for name in line if name.startswith("val_") == held_out)
    names = sorted((n for n in own if n not in BOOKKEEPING), key=lambda name: name != "val_loss")
    shown = (f"{name.removeprefix('val_')} {_loss(line[name])}" for name in names if name != "loss")
    return inert("  ".join(shown))


def _loss(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"


def _in_notebook() -> bool:
    ipython: Any = sys.modules.get("IPython")
    return bool(ipython) and hasattr(ipython.get_ipython(), "kernel")
