"""Finds lm-eval's tasks, and runs them as its own command does."""

import contextlib
import math
import os
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from kerasft._internal import extras
from kerasft._internal.errors import InputError, as_whole, brief, suggest
from kerasft._internal.files import require_file
from kerasft.data.tokenizer import Tokenizer
from kerasft.formats.scores import Score

if TYPE_CHECKING:
    from kerasft.tasks.language_model import LanguageModel

BATCH_SIZE = 64
# lm-eval's own, which decide the examples that a prompt shows.
_PYTHON_SEED, _SEED = 0, 1234
# For the standard errors that have no formula. lm-eval's 100,000 would take minutes on one core.
_RESAMPLINGS = 1000


class Tasks:
    """Making it reads the tasks and their data, and needs no model."""

    def __init__(
        self, names: Sequence[str], include_path: str | None, num_fewshot: int | None
    ) -> None:
        with _as_in_lm_eval():
            self._loaded = _load([os.path.expanduser(name) for name in names], include_path)
        for name, task in self._loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):
                raise InputError(
                    f"The task {name} runs the code that the model writes, which kerasft never "
                    "does. Export the model, and run lm-eval itself in a sandbox."
                )
            if getattr(task, "MULTIMODAL", False):
                raise InputError(f"The task {name} has pictures or sound. Choose a task of text.")
            # A task that says it takes no examples keeps none.
            own = task.get_config("num_fewshot")
            task.set_config(
                "num_fewshot", (own or 0) if num_fewshot is None or own == 0 else num_fewshot
            )
            task.set_fewshot_seed(seed=_SEED)

    def run(
        self,
        model: "LanguageModel",
        limit: int | None,
        apply_chat_template: bool,
        max_length: int | None,
        batch_size: int | None,
    ) -> list[Score]:
        from lm_eval import evaluator

        from kerasft.harness.backend import Backend

        require_text(model.tokenizer, apply_chat_template)
        size = BATCH_SIZE if batch_size is None else as_whole("batch_size", batch_size, 1)
        backend = Backend(model, max_length and as_whole("max_length", max_length, 2), size)
        with _as_in_lm_eval(), _explained():
            found = evaluator.evaluate(
                backend,
                self._loaded,
                limit=limit,
                bootstrap_iters=_RESAMPLINGS,
                log_samples=False,
                apply_chat_template=apply_chat_template,
                fewshot_as_multiturn=True,
            )
        scores = []
        for task, results in found["results"].items():
            for key, value in results.items():
                metric, comma, way = key.partition(",")
                if comma and not metric.endswith("_stderr"):
                    error = _number(results.get(f"{metric}_stderr,{way}"))
                    name, shots = key.removesuffix(",none"), found["n-shot"].get(task)
                    scores.append(Score(task, name, _number(value), error, shots))
        return scores


def require_text(tokenizer: Tokenizer | None, apply_chat_template: bool) -> None:
    if not tokenizer:
        raise InputError("This model has no tokenizer.json, so it cannot take a task's text.")
    if apply_chat_template and not tokenizer.chat_template:
        raise InputError("This model has no chat template. Drop --apply-chat-template.")


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def _load(names: list[str], include_path: str | None) -> Any:
    manager_class = extras.imported("lm_eval.tasks", "lm-eval", "Scoring on tasks").TaskManager
    folder = include_path and Path(include_path).expanduser()
    if folder and not folder.is_dir():
        raise InputError(f"--include-path must be a folder of tasks. Received: {include_path}.")
    files = [name for name in names if name.lower().endswith((".yaml", ".yml"))]
    for name in files:
        require_file(Path(name))
    # The index of lm-eval's own tasks takes seconds to make.
    needs_own = (
        bool(folder) or files != names or any("group:" in Path(n).read_text() for n in files)
    )
    manager = manager_class(include_path=folder or None, include_defaults=needs_own)
    found: list[str] = []
    for name in names:
        if not (own := [name] if name in files else manager.match_tasks([name])):
            hint = suggest(name, manager.all_tasks) or " `lm-eval ls tasks` lists them."
            raise InputError(f"{name} is not a task of lm-eval, nor a task's YAML file.{hint}")
        found += own
    try:
        return manager.load(list(dict.fromkeys(found)))
    except Exception as error:  # A task runs its own code, and `datasets` fetches its rows.
        raise InputError(
            f"lm-eval could not load {', '.join(names)} ({type(error).__name__}: {brief(error)}). "
            "Check the task, and that its data set can be reached."
        ) from None


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, LookupError, AssertionError, jinja2.TemplateError) as error:
        raise InputError(
            f"lm-eval could not run the tasks ({type(error).__name__}: {brief(error)}). Check "
            "their YAML, and that each has rows enough for --num-fewshot."
        ) from error


@contextlib.contextmanager
def _as_in_lm_eval() -> Iterator[None]:
    """With its seeds. What it prints is no result; and it would fork, which is unsafe under JAX."""
    states, forks = (random.getstate(), np.random.get_state()), os.environ.get("DISABLE_MULTIPROC")
    random.seed(_PYTHON_SEED)
    np.random.seed(_SEED)
    os.environ["DISABLE_MULTIPROC"] = "1"
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if forks is None:
            del os.environ["DISABLE_MULTIPROC"]


def by_task(scores: Sequence[Score]) -> dict[str, dict[str, float | None]]:
    found: dict[str, dict[str, float | None]] = {}
    for task, metric, value, stderr, _ in scores:
        name, comma, way = metric.partition(",")
        error = {} if stderr is None else {f"{name}_stderr{comma}{way}": stderr}
        found.setdefault(task, {}).update({metric: value} | error)
    return found


def evaluate_tasks(
    model: "LanguageModel",
    tasks: Sequence[str] | str,
    *,
    num_fewshot: int | None = None,
    limit: int | None = None,
    apply_chat_template: bool = False,
    include_path: str | os.PathLike[str] | None = None,
    max_length: int | None = None,
    batch_size: int | None = None,
) -> dict[str, dict[str, float | None]]:
    """Scores a model with lm-evaluation-harness, and gives each task's metrics.

    It needs the `lm-eval` extra.

    Args:
        tasks: The names of tasks or groups, or the paths of their YAML files.
        num_fewshot: Solved examples in each prompt. By default, as many as the task says.
        limit: Scores only so many of each task's first examples.
        apply_chat_template: Whether a prompt is written as a chat.
        include_path: A folder of more tasks, which are then known by name.
        max_length: The most tokens that the model sees at once; by default its context length.
        batch_size: The most replies decoded at once; 64 by default.

    Example:
        kerasft.evaluate_tasks(model, ["arc_easy"], limit=100)["arc_easy"]["acc_norm"]
    """
    from kerasft.tasks.language_model import LanguageModel

    if not isinstance(model, LanguageModel):
        raise InputError(
            f"model must be a CausalLM or a Seq2SeqLM. Received: {type(model).__name__}."
        )
    names = [*map(str, [tasks] if isinstance(tasks, str | os.PathLike) else tasks)]
    shots = None if num_fewshot is None else as_whole("num_fewshot", num_fewshot, 0)
    limit = None if limit is None else as_whole("limit", limit, 1)
    loaded = Tasks(names, str(include_path) if include_path else None, shots)
    return by_task(loaded.run(model, limit, apply_chat_template, max_length, batch_size))
