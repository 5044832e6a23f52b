"""Print a line for each row of a file, in order: its label, its score, or the model's reply."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kerasft._internal import defaults
from kerasft._internal.notices import inert
from kerasft.cli import parsing
from kerasft.cli.parsing import OWN, RUNNING
from kerasft.recipes.values import Count, Switch, setting

if TYPE_CHECKING:
    from kerasft.data.class_labels import Classes


@dataclass(frozen=True)
class Arguments(parsing.Arguments):
    takes = (
        *("model", "data", "split", "columns", "encoding", "header", "chat_template"),
        *("image_processor", "max_length", *RUNNING),
    )
    max_new_tokens: int = setting(OWN, Count, "N", "the longest reply", defaults.MAX_NEW_TOKENS)
    json: bool = setting(OWN, Switch, "", "print JSON lines, with every class's score", False)


def run(arguments: Arguments) -> None:
    settings = arguments.settings()
    from kerasft.data import annotated, labelled, loading, prompts
    from kerasft.data.reading import Options
    from kerasft.recipes import launch, preparation
    from kerasft.recipes.settings import as_list

    launch.start(settings)
    preset = preparation.open_preset(settings)
    tokenizer, classes, columns = preset.require_tokenizer(), preset.classes, settings.columns
    how = (
        labelled.reading(columns, settings.max_length, False)
        if classes
        else prompts.reading(columns)
    )
    options = Options(columns, encoding=settings.encoding, header=settings.header)
    sources = loading.open_sources(as_list(settings.data), settings.split)
    corpus = annotated.read(sources, tokenizer, options, how, provides_template=False)
    corpus.whole_length(tokenizer.context_length)
    model = preparation.load_model(settings, preset)
    if classes:
        lines = _labels(classes, model.classify(list(corpus.records)))
    else:
        from kerasft.generation.prompts import Prompt

        given = [Prompt(example.ids.tolist(), tokenizer) for example in corpus.records]
        replies = model.generate(given, max_new_tokens=arguments.max_new_tokens, batch_size=64)
        lines = ({"reply": reply} for reply in replies)
    for line in lines:
        print(json.dumps(line) if arguments.json else _plain(next(iter(line.values()))))


def _labels(classes: "Classes", logits: Any) -> Iterator[dict[str, Any]]:
    import jax

    from kerasft.data.class_labels import REGRESSION, SINGLE

    if classes.problem_type == REGRESSION:
        yield from ({"score": row if len(row) > 1 else row[0]} for row in logits.tolist())
        return
    is_single = classes.problem_type == SINGLE
    for row in (jax.nn.softmax if is_single else jax.nn.sigmoid)(logits).tolist():
        scores = dict(zip(classes.names, row, strict=True))
        likely = [name for name, score in scores.items() if score > 0.5]
        yield {
            "label": classes.names[row.index(max(row))] if is_single else likely,
            "scores": scores,
        }


def _plain(value: Any) -> str:
    """On one line."""
    if isinstance(value, list):
        return ", ".join(map(_plain, value))
    return f"{value:.6g}" if isinstance(value, float) else inert(" ".join(value.split()))
