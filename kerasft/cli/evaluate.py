"""Score a model: on --data, on the rows that its run held out, or on benchmark --tasks."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kerasft._internal.errors import InputError
from kerasft._internal.notices import inert, notify
from kerasft.cli import parsing
from kerasft.cli.parsing import OWN, READING, RUNNING
from kerasft.recipes.settings import flag
from kerasft.recipes.values import Count, Switch, Text, Texts, Whole, setting

if TYPE_CHECKING:
    from kerasft.data.dataset import Dataset

_TASKS = "benchmarks"
# What only rows of data have; and only tasks.
_OF_DATA = {"data", "metric", "generate", "output", "max_new_tokens", *READING}
_OF_DATA -= {"chat_template", "max_length", "batch_size"}
_OF_TASKS = "num_fewshot", "limit", "apply_chat_template", "include_path"


@dataclass(frozen=True)
class Arguments(parsing.Arguments):
    takes = ("model", "data", "metric", *READING, *RUNNING)
    optional, takes_config = ("data",), True
    generate: bool = setting(OWN, Switch, "", "also score greedy replies by exact match", False)
    output: str | None = setting(
        OWN, Text, "FILE", "as --generate, and write a JSON line for each reply"
    )
    max_new_tokens: int | None = setting(
        OWN, Count, "N", "the longest reply to generate (default: past the longest answer)"
    )
    json: bool = setting(OWN, Switch, "", "print one JSON object", False)
    tasks: list[str] | None = setting(
        _TASKS, Texts, "TASK", "lm-evaluation-harness's, by name or YAML file, in place of --data"
    )
    num_fewshot: int | None = setting(
        _TASKS, Whole, "N", "solved examples in each prompt (default: the task's)"
    )
    limit: int | None = setting(_TASKS, Count, "N", "score only each task's first examples")
    apply_chat_template: bool | None = setting(_TASKS, Switch, "", "write each prompt as a chat")
    include_path: str | None = setting(_TASKS, Text, "FOLDER", "more tasks, to be known by name")


def run(arguments: Arguments) -> None:
    given = {
        name for name, value in vars(arguments).items() if value is not None and value is not False
    }
    given |= arguments.given.keys()
    if unused := sorted(given.intersection(_OF_DATA if arguments.tasks else _OF_TASKS)):
        way = "with" if arguments.tasks else "without"
        raise InputError(f"{flag(unused[0])} has no effect {way} --tasks. Drop it.")
    (_on_tasks if arguments.tasks else _on_data)(arguments)


def _on_tasks(arguments: Arguments) -> None:
    if arguments.config:
        raise InputError("--tasks takes no --config. Name the model or the run with --model.")
    settings = arguments.settings()
    from kerasft.harness import evaluation
    from kerasft.recipes import benchmarking

    names = [name for each in arguments.tasks or () for name in each.split(",") if name]
    tasks = evaluation.Tasks(names, arguments.include_path, arguments.num_fewshot)
    scores = benchmarking.score(
        settings, tasks, arguments.limit, bool(arguments.apply_chat_template)
    )
    if arguments.json:
        print(json.dumps(evaluation.by_task(scores)))
        return
    labels = [inert(f"{score.task} {score.metric}") for score in scores]
    for label, score in zip(labels, scores, strict=True):
        value = "-" if score.value is None else f"{score.value:.4f}"
        error = "" if score.stderr is None else f" +- {score.stderr:.4f}"
        print(f"{label:<{max(map(len, labels))}}  {value}{error}")


def _on_data(arguments: Arguments) -> None:
    generates = arguments.generate or arguments.output
    from kerasft.recipes import launch, preparation, replies, scoring
    from kerasft.recipes.evaluation import Evaluation

    evaluation = Evaluation(arguments.given, arguments.config, arguments.takes)
    if output := arguments.output and Path(arguments.output).expanduser():
        replies.require_free(output)
    launch.start(evaluation.settings)
    preset, data = evaluation.load()
    settings = preparation.resolved(evaluation.settings, preset, [data])
    if arguments.max_new_tokens and not (generates or settings.metric or settings.reward):
        raise InputError(
            "--max-new-tokens has no effect without --generate or --metric. Add one, or drop it."
        )
    notify(data.summary())
    questions = scoring.questions_in(data) if generates else None
    from kerasft.distribution import hosts
    from kerasft.recipes import plan

    plan.arrange(settings, preset, data, training=False)
    model = preparation.load_model(settings, preset)
    model.compile(None, **preparation.compile_arguments(settings))
    results = _means(model, data, arguments.max_new_tokens)
    if evaluation.trained_examples:
        results["trained_examples"] = evaluation.trained_examples
    if questions:
        lines = scoring.answers(model, questions, arguments.max_new_tokens)
        results["exact_match"] = sum(line["exact_match"] for line in lines) / len(lines)
        if output:
            hosts.on_first(lambda: replies.write(output, lines))
            notify(f"The replies are in {output}.")
    if arguments.json:
        print(json.dumps({k: v if math.isfinite(v) else None for k, v in results.items()}))
        return
    width = max(20, *map(len, results))
    for name, value in results.items():
        print(f"{name:<{width}} {value:{',' if isinstance(value, int) else '.4f'}}")


def _means(model: Any, data: "Dataset", limit: int | None) -> dict[str, float]:
    means = dict(model.evaluate(data, verbose=0, return_dict=True, max_new_tokens=limit))
    if data.corpus.kind != "demos" or "mean_token_accuracy" not in means:
        return means
    means.pop("aux_loss", None)
    perplexity = math.inf if means["loss"] > 700 else math.exp(means["loss"])
    first = {"loss": means["loss"], "perplexity": perplexity}
    return first | means | {"trained_tokens": data.trained_tokens}
