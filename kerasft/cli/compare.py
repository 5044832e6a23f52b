"""Show runs side by side: the settings that differ, the results, and overlaid curves."""

import json
from dataclasses import dataclass
from pathlib import Path

from kerasft._internal.errors import InputError
from kerasft._internal.files import write_text
from kerasft._internal.notices import inert, notify
from kerasft.cli import parsing
from kerasft.cli.parsing import OWN, POSITIONAL
from kerasft.recipes.values import Switch, Text, Texts, setting


@dataclass(frozen=True)
class Arguments(parsing.Arguments):
    runs: list[str] = setting(POSITIONAL, Texts, "RUN", "a run's folder, finished or not")
    html: str | None = setting(
        OWN, Text, "FILE", "where the curves go (default: compare.html, unless --json)"
    )
    json: bool = setting(OWN, Switch, "", "print a JSON line for each run", False)


def run(arguments: Arguments) -> None:
    from kerasft.reports import history, pages

    runs = [history.read_run(name) for name in arguments.runs]
    if arguments.json:
        differing = history.differing(runs)
        for index, each in enumerate(runs):
            settings = {name: values[index] for name, values in differing.items()}
            line = {"run": each.name, "settings": settings, **each.results()}
            line |= {"scores": each.task_scores()} if each.evaluations else {}
            print(json.dumps(line, default=str))
    else:
        settings, results = pages.comparison_rows(runs)
        rows = [["", *arguments.runs], *([k, *v] for k, v in (settings | results).items())]
        cells = [
            [" ".join(inert(cell).split()) or "-" * bool(i) for i, cell in enumerate(row)]
            for row in rows
        ]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
    if arguments.html or not arguments.json:
        path = Path(arguments.html or "compare.html").expanduser()
        if path.exists() and pages.MARK.encode() not in path.read_bytes():
            raise InputError(f"{path} exists, and kerasft did not write it. Give another --html.")
        write_text(path, pages.comparison(runs))
        notify(f"The curves are in {path}.")
