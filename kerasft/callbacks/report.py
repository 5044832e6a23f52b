"""Writes `report.html` when training ends or is stopped."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from kerasft._internal import files
from kerasft._internal.errors import InputError
from kerasft.callbacks.logger import Guarded
from kerasft.distribution import hosts
from kerasft.reports import pages
from kerasft.reports.history import History, read_metrics, read_settings
from kerasft.training import description


class Report(Guarded):
    """Writes `<folder>/report.html`: one page with the curves, the settings and the data's summary.

    It needs a `MetricsLog` beside it. With `SampleReplies`, it shows the replies before and after.
    It has GRPO's best and worst completions, and a classifier's confusion matrix.

    Example:
        log, report = kerasft.callbacks.MetricsLog(folder), kerasft.callbacks.Report(folder)
        model.fit(data, callbacks=[log, report])
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__()
        self._folder = files.local_path(folder)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        if not (log := self.run.metrics_log):
            raise InputError(
                "Report has no curves to draw. Give fit a kerasft.callbacks.MetricsLog too."
            )
        try:
            yield
        finally:
            # A run that diverged is the one whose curves are most wanted.
            if hosts.is_first() and self.cursor.step:
                with self.guard():
                    self._write(log)

    def _write(self, log: Path) -> None:
        cursor, source, lines = self.cursor, self.cursor.source, read_metrics(log)
        settings = read_settings(self._folder) or (
            source and description.of_run(self.model, source)
        )
        before = self.run.held_out_before()
        if any(value is not None for value in before.values()):
            lines.insert(0, {"step": 0, **before})
        history = History(self._folder.name, settings or {}, lines)
        page = pages.report(
            history, cursor.last_step, cursor.data, self.run.table(), *self.run.samples()
        )
        self._folder.mkdir(parents=True, exist_ok=True)
        files.write_text(self._folder / "report.html", page)
