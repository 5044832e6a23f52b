"""Measure loss, perplexity and token accuracy on the trained tokens."""

import argparse
import json
import math

from kerasft.cli.parsing import READING, RUNNING, add_settings, checked, settings_from
from kerasft.errors import InputError
from kerasft.notices import notify
from kerasft.runs import values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, ("model", "data", *READING, *RUNNING), config=True)
    parser.add_argument(
        "--generate", action="store_true", help="also score greedy replies by exact match"
    )
    parser.add_argument(
        "--max-new-tokens",
        type=checked(values.whole(1)),
        metavar="N",
        help="the longest reply to generate (default: past the longest answer)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    settings = settings_from(arguments)
    if arguments.max_new_tokens and not arguments.generate:
        raise InputError("--max-new-tokens has no effect without --generate. Add that, or drop it.")
    from kerasft.data.corpus import ONE_SIDE
    from kerasft.runs import launch, preparation, scoring

    launch.start(settings)
    preset = preparation.open_preset(settings)
    data, _ = preparation.load_data(settings, preset)
    if data.corpus.kind != "demos":
        raise InputError(
            f"{data.corpus.name} holds {data.corpus.layout}, which are scored against a run's "
            "start. Give them to `kerasft dpo` as --eval-data; or take one side, as in "
            f"{ONE_SIDE}."
        )
    preparation.check_data(settings, data, preset)
    notify(data.summary())
    questions = scoring.questions_in(data) if arguments.generate else None
    from kerasft.runs import plan

    plan.arrange(settings, preset, data, training=False)
    model = preparation.load_model(settings, preset)
    means = model.evaluate(data, verbose=0, return_dict=True)
    results = {
        "loss": means["loss"],
        "perplexity": math.inf if means["loss"] > 700 else math.exp(means["loss"]),
        "mean_token_accuracy": means["mean_token_accuracy"],
        "trained_tokens": data.trained_tokens,
    }
    if questions:
        results["exact_match"] = scoring.exact_match(model, questions, arguments.max_new_tokens)[0]
    if arguments.json:
        print(json.dumps({k: v if math.isfinite(v) else None for k, v in results.items()}))
        return
    for name, value in results.items():
        print(f"{name:<21}{value:{',' if isinstance(value, int) else '.4f'}}")
