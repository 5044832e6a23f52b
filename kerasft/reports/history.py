"""What a run's folder says of its settings and its steps."""

import datetime
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kerasft._internal import files
from kerasft._internal.errors import InputError
from kerasft.formats import checkpoints, scores

# What a step's line has besides the metrics of the model.
BOOKKEEPING = {"step", "epoch", "num_tokens", "elapsed_seconds", "peak_memory_bytes", "mfu"}
BOOKKEEPING |= {"tokens_per_second", "learning_rate", "grad_norm"}
_NOT_HEADLINES = ("val_loss", "val_mean_token_accuracy", "val_aux_loss", "val_reward_std")


@dataclass(frozen=True)
class History:
    name: str
    settings: dict[str, Any]
    lines: Sequence[dict[str, Any]]
    evaluations: Sequence[scores.Evaluation] = ()

    def series(self, metric: str) -> list[tuple[int, float]]:
        pairs = ((line["step"], line.get(metric)) for line in self.lines)
        return [(s, v) for s, v in pairs if isinstance(v, int | float) and math.isfinite(v)]

    def metrics(self) -> list[str]:
        names = dict.fromkeys(name for line in self.lines[::-1] for name in line)
        return [name for name in names if name not in BOOKKEEPING]

    def results(self) -> dict[str, float | None]:
        """`loss` is the mean over the last tenth of the steps, since one step's is noisy."""
        loss, held_out, speed, seconds = (
            [value for step, value in self.series(name) if step]
            for name in ("loss", "val_loss", "tokens_per_second", "elapsed_seconds")
        )
        return {
            "steps": self.lines[-1]["step"] if self.lines else 0,
            "loss": statistics.fmean(loss[-math.ceil(len(loss) / 10) :]) if loss else None,
            "val_loss": held_out[-1] if held_out else None,
            "best_val_loss": min(held_out, default=None),
            "tokens_per_second": statistics.median(speed) if speed else None,
            "elapsed_seconds": seconds[-1] if seconds else None,
        }

    def task_scores(self) -> dict[str, float | None]:
        """The latest of each. Its name says all that it depends on, so only like meets like."""
        found = {}
        for step, settings, own in self.evaluations:
            ways = [k if v is True else f"{k}={shown(v)}" for k, v in settings.items()]
            ways += [f"step {step:,}"] * (step != self.results()["steps"])
            for score in own:
                said = ", ".join([f"{score.num_fewshot}-shot"] * bool(score.num_fewshot) + ways)
                found[f"{score.task} {score.metric}" + f" ({said})" * bool(said)] = score.value
        return found

    def results_in_words(self) -> dict[str, str]:
        forms = {
            "steps": ("steps", "{:,}".format),
            "loss": ("loss, last tenth", "{:.4f}".format),
            "val_loss": ("held-out loss", "{:.4f}".format),
            "best_val_loss": ("best held-out loss", "{:.4f}".format),
            "tokens_per_second": ("tokens/s", "{:,.0f}".format),
            "elapsed_seconds": ("time", _clock),
        }
        found = ((*forms[name], value) for name, value in self.results().items())
        words = {label: "" if value is None else form(value) for label, form, value in found}
        for name in self.metrics():
            # TRL's names with a slash are details.
            is_new = name.startswith("val_") and name not in _NOT_HEADLINES and "/" not in name
            if is_new and (series := self.series(name)):
                words[name.replace("val_", "held-out ", 1)] = f"{series[-1][1]:.4f}"
        return words | {k: f"{v:.4f}" for k, v in self.task_scores().items() if v is not None}


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def read_run(name: str) -> History:
    folder = files.local_path(name)
    if not (folder / "metrics.jsonl").is_file():
        hint = "" if folder.exists() else files.suggest_path(folder)
        raise InputError(f"{name} has no metrics.jsonl.{hint or ' Give the folder of a run.'}")
    settings = read_settings(folder)
    if not settings and (saved := checkpoints.named_by(folder)):
        settings = checkpoints.first_whole(saved, checkpoints.read_record)[1]["run"]
    return History(name, settings, read_metrics(folder / "metrics.jsonl"), scores.read(folder))


def read_settings(folder: Path) -> dict[str, Any]:
    """Those of a run of the command line; for any other, none."""
    if not (folder / "run.yaml").is_file():
        return {}
    return {str(k): v for k, v in files.read_yaml(folder / "run.yaml").items() if k != "record"}


def read_metrics(path: Path) -> list[dict[str, Any]]:
    lines, texts = [], files.read_text(path).split("\n")
    for number, text in enumerate(texts, 1):
        try:
            line = json.loads(text)
        except ValueError:
            line = None
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            lines.append(line)
        # A live or killed run may have written half of its last line.
        elif text.strip() and number < len(texts):
            raise InputError(f"{path}, line {number}: not a step's metrics. Remove that line.")
    return lines


def differing(histories: Sequence[History]) -> dict[str, list[Any]]:
    """Each setting that is not the same in all the runs, with each run's value."""
    names = dict.fromkeys(name for each in histories for name in each.settings)
    values = {name: [each.settings.get(name) for each in histories] for name in names}
    values.pop("output_dir", None)
    return {name: row for name, row in values.items() if any(value != row[0] for value in row)}


def shown(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}={shown(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(shown, value))
    return "" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
