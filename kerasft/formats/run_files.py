"""Finds a run's folder, and reads its `run.yaml` wherever that folder has been moved."""

import glob
import os
from pathlib import Path
from typing import Any

from kerasft._internal.files import read_yaml

SETTINGS = "run.yaml"
# The key of run.yaml that describes the run, and sets nothing.
RECORD = "record"
# In the record: the settings that the user left open, with the values that were chosen for them.
CHOSEN = "chosen"
# After a run's folder, it names the best checkpoint.
BEST = ":best"
LOCK = ".run.lock"
# The settings that may name a file or a folder.
PATHS = (
    *("model", "base_model", "tokenizer", "chat_template", "teacher"),
    *("data", "eval_data", "output_dir", "checkpoint_dir"),
)


def run_of(model: str) -> Path | None:
    """The folder of the command's run that made this result or checkpoint, if any did."""
    if not model or "://" in model:
        return None
    path = Path(model).expanduser().resolve()
    if not path.exists():
        path = Path(model.removesuffix(BEST)).expanduser().resolve()
    if not path.is_dir():
        return None
    if path.parent.name == "checkpoints":
        path = path.parent
    if path.name.partition("-step-")[0] in ("model", "checkpoints") and not _has_settings(path):
        path = path.parent
    return path if _has_settings(path) else None


def _has_settings(folder: Path) -> bool:
    return (folder / SETTINGS).is_file()


def run_beside(config: Path) -> Path | None:
    """The run whose own settings this file is. A copy of it, on its own, has none."""
    folder, written = config.resolve().parent, (LOCK, "metrics.jsonl", "checkpoints", "model")
    is_own = config.resolve().name == SETTINGS and any((folder / n).exists() for n in written)
    return folder if is_own else None


def read(config: Path) -> dict[Any, Any]:
    """Any config file. In a run's own, the paths follow what has moved along with the run."""
    content = read_yaml(config)
    was, now = content.get("output_dir"), run_beside(config)
    if not (now and isinstance(was, str) and RECORD in content) or Path(was) == now:
        return content
    paths = {name: _followed(content[name], was, now) for name in PATHS if name in content}
    return content | paths | {"output_dir": str(now)}


def _followed(path: Any, was: str, now: Path) -> Any:
    if isinstance(path, list):
        return [_followed(each, was, now) for each in path]
    if not isinstance(path, str) or not os.path.isabs(path):
        return path
    moved = os.path.normpath(now / os.path.relpath(path, was))
    is_inside = Path(path).is_relative_to(was)
    return moved if is_inside or (_exists(moved) and not _exists(path)) else path


def _exists(path: str) -> bool:
    return os.path.exists(path.removesuffix(BEST)) or any(glob.iglob(path, recursive=True))
