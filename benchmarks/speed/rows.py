"""A job's examples and reward. This imports nothing that a system's start would be timed on."""

import json
from pathlib import Path
from typing import Any

Rows = list[dict[str, Any]]


def read(path: str | Path) -> Rows:
    return list(map(json.loads, Path(path).read_text().splitlines()))


def trained_rows(job: dict[str, Any]) -> Rows:
    """Those of the job's steps, in order."""
    rows = read(job["data"])
    return [rows[number] for step in job["steps"] for number in step]


def varied_words(completions: list[Any], **columns: Any) -> list[float]:
    """A reward that differs within every group, so that no completion can be left untrained."""
    texts = (completion[-1]["content"] for completion in completions)
    return [len(set(text.split())) + len(text) / 1000 for text in texts]
