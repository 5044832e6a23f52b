"""A job's examples. This imports nothing that a system's start would be timed on."""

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
