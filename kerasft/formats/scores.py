"""A run's scores on benchmarks: a line of `scores.jsonl` for each evaluation."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kerasft._internal import files
from kerasft._internal.errors import InputError, require_readable

FORMAT_VERSION = 1
FILE = "scores.jsonl"


class Score(NamedTuple):
    task: str
    # With its filter after a comma, if it has one.
    metric: str
    value: float | None
    stderr: float | None
    num_fewshot: int | None


class Evaluation(NamedTuple):
    # That of the weights which were scored.
    step: int
    # The flags that were given and that change a score.
    settings: Mapping[str, Any]
    scores: Sequence[Score]


def add(run: Path, evaluation: Evaluation) -> None:
    line = evaluation._asdict() | {"scores": [score._asdict() for score in evaluation.scores]}
    files.append_line(run / FILE, json.dumps({"format_version": FORMAT_VERSION} | line))


def read(run: Path) -> list[Evaluation]:
    path, found = run / FILE, []
    for number, text in enumerate(files.read_text(path).split("\n") if path.exists() else (), 1):
        try:
            if line := text.strip() and json.loads(text):
                require_readable(str(path), line["format_version"], FORMAT_VERSION)
                scores = [Score(**score) for score in line["scores"]]
                found.append(Evaluation(int(line["step"]), dict(line["settings"]), scores))
        except InputError:
            raise
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path}, line {number}: not an evaluation. Remove it.") from None
    return found
