"""Self-contained pages: no script, nothing fetched, and every value escaped."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import numpy as np

from kerasft._internal.tables import Table
from kerasft._internal.version import __version__
from kerasft.data.dataset import Dataset
from kerasft.data.pictures.picture import Picture
from kerasft.reports import charts
from kerasft.reports.charts import Chart, Curve
from kerasft.reports.history import History, differing, shown

# By this a page is known to be ours, and so free to be replaced.
MARK = '<meta name="generator" content="kerasft">'
# Any other metric follows these, under its own name.
_CURVES = {
    "reward": "Reward",
    "val_reward": "Held-out reward",
    "completions/mean_length": "Tokens in a completion",
    "loss": "Loss",
    "val_loss": "Held-out loss",
    "mean_token_accuracy": "Token accuracy",
    "rewards/margins": "Reward margin",
    "rewards/accuracies": "Reward accuracy",
    "val_rewards/accuracies": "Held-out reward accuracy",
    "kl": "Drift from the reference",
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens a second",
}


def report(
    history: History,
    last_step: int | None,
    data: Dataset | None,
    table: Table | None,
    prompts: Sequence[str],
    expected: Sequence[str],
    replies: Mapping[int, Sequence[str]],
    pictures: Sequence[Sequence[Picture]] = (),
) -> str:
    steps = sorted({min(replies), max(replies)}) if replies else []
    given = {"Prompt": prompts} | ({"Expected": expected} if any(expected) else {})
    return _render(
        "report.html",
        title=history.name,
        results=history.results_in_words(),
        done=history.results()["steps"],
        last_step=last_step,
        charts=_charts([history]),
        settings={name: value for name, value in history.settings.items() if value is not None},
        summary=data and [line.strip() for line in data.summary().splitlines()],
        lengths=data and _lengths(data),
        table=table,
        steps=steps,
        headings=list(given),
        samples=list(zip(*given.values(), *(replies[step] for step in steps), strict=True)),
        pictures=[[*map(_thumbnail, own)] for own in pictures],
    )


def _thumbnail(picture: Picture) -> str:
    picture.thumbnail().save(content := io.BytesIO(), "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def comparison(histories: Sequence[History]) -> str:
    return _render(
        "comparison.html",
        title=f"{len(histories)} runs compared",
        names=[each.name for each in histories],
        rows=comparison_rows(histories),
        charts=_charts(histories),
    )


def comparison_rows(histories: Sequence[History]) -> list[dict[str, list[str]]]:
    """The settings that differ, and then the results, each with a cell for every run."""
    results = [each.results_in_words() for each in histories]
    labels = dict.fromkeys(label for each in results for label in each)
    rows = {label: [each.get(label, "") for each in results] for label in labels}
    return [
        {name: [shown(value) for value in row] for name, row in differing(histories).items()},
        {label: row for label, row in rows.items() if any(row)},
    ]


def _charts(histories: Sequence[History]) -> list[Chart]:
    others = {name: name for each in histories for name in each.metrics() if name not in _CURVES}
    found = (
        charts.chart(
            title,
            [
                Curve(each.series(name), i, name.startswith("val_"))
                for i, each in enumerate(histories)
            ],
        )
        for name, title in (_CURVES | others).items()
    )
    return [chart for chart in found if chart]


def _lengths(data: Dataset) -> Chart | None:
    lengths = data.corpus.framing.sequence_lengths(data.examples)
    sizes = np.sort(lengths[lengths > 0])
    shares = np.linspace(0, 100, len(sizes) + 1)[1:]
    points = [(sizes[0], 0), *zip(sizes, shares, strict=True)]
    return charts.chart("Examples up to this length, %", [Curve(points)], "tokens")


def _render(name: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kerasft.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"plot": charts, "shown": shown, "version": __version__}
    page = environment.get_template(name).render(values)
    # A file's name may hold bytes that are not text.
    return page.encode(errors="backslashreplace").decode()
