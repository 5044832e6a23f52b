"""A classifier's confusion matrix, as a table for the report."""

from collections.abc import Sequence

import numpy as np
from keras.metrics import Metric

from kerasft._internal.tables import Table
from kerasft.distribution import hosts
from kerasft.objectives.classification import MacroF1

_MOST_CLASSES = 30


def table(metrics: Sequence[Metric], names: Sequence[str], examples: str) -> Table | None:
    """Of what the metrics have seen since they were reset."""
    if not (metric := next((each for each in metrics if isinstance(each, MacroF1)), None)):
        return None
    counts = hosts.fetch(metric.counts.value).round().astype(int)
    shown = np.sort(np.argsort(-counts.sum(1), kind="stable")[:_MOST_CLASSES])
    title = f"Confusion matrix of the {examples}"
    title += f", for the {_MOST_CLASSES} commonest classes" * (len(names) > _MOST_CLASSES)
    headings = ["Class", "True positives", "False positives", "False negatives"]
    if metric.is_single:
        headings, counts = ["True \\ predicted", *(names[n] for n in shown)], counts[:, shown]
    rows = [[names[n], *(f"{count:,}" for count in counts[n])] for n in shown]
    return Table(title, headings, rows, has_texts=False)
