"""Show exactly which tokens are trained, and the data's statistics. Loads no weights."""

import dataclasses
import itertools
import json
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kerasft._internal.notices import inert, notify
from kerasft.cli import parsing
from kerasft.cli.parsing import OWN, READING
from kerasft.recipes.settings import HOLDING_OUT
from kerasft.recipes.values import Switch, Whole, setting

if TYPE_CHECKING:
    from rich.text import Text

    from kerasft.data.store import Tokens
    from kerasft.data.tokenizer import Tokenizer

_CONTEXT = 8


@dataclass(frozen=True)
class Arguments(parsing.Arguments):
    takes = (
        *("model", "base_model", "data", *READING, *HOLDING_OUT, "data_weights", "add_tokens"),
        *("from_scratch", "tokenizer", "shuffle", "seed", "gradient_accumulation_steps"),
        "streaming",
    )
    takes_config = True
    examples: int = setting(OWN, Whole, "N", "how many to show of each source", 3)
    json: bool = setting(OWN, Switch, "", "print every example's ids and mask", False)


def run(arguments: Arguments) -> None:
    settings = arguments.settings()
    from rich.console import Console

    from kerasft.cli import pictures
    from kerasft.data import corpora, statistics
    from kerasft.recipes import preparation

    if arguments.json:  # It lists all of --data.
        settings = dataclasses.replace(settings, eval_fraction=None)
    preset = preparation.open_preset(settings)
    data, held_out = preparation.load_data(settings, preset)
    tokenizer, sides = preset.require_tokenizer(), [side for side in (data, held_out) if side]
    read = sides[:1] if settings.eval_fraction else sides
    for findings in (each for side in read for each in side.corpus.findings):
        for fault in findings.faults[corpora.BAD_ROWS_SHOWN :]:
            notify(f"Skipped {fault}")
    if arguments.json:
        notify(data.summary())
        for example in data.unmixed:
            parts = _sides(example, tokenizer)
            sides_of = {name: _as_json(side) for name, side in parts.items()}
            label = {"label": example.label > 0} if example.label else {}
            print(json.dumps(sides_of if len(sides_of) > 1 else sides_of.popitem()[1] | label))
        return
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for source, name in enumerate(data.corpus.names):
        own = data.unmixed.where(data.unmixed.table["store"] == source)
        where = f" of {inert(name)}" if len(data.corpus.names) > 1 else ""
        for number, example in enumerate(own[: arguments.examples], 1):
            for role, part in _sides(example, tokenizer).items():
                size = f"{len(part)} tokens, {part.trained.sum()} ⟦trained⟧"
                console.print(
                    f"Example {number}{where}{role and f', {role}'}: {size}", style="bold"
                )
                for picture in pictures.describe(part, console.color_system is not None):
                    console.print(picture)
                console.print(_shown(part, tokenizer), "", sep="\n")
    for side in sides:
        print(side.summary(), *statistics.describe(side), sep="\n  ")
    if held_out:
        print(statistics.describe_overlap(data, held_out))


def _sides(example: "Tokens", tokenizer: "Tokenizer") -> dict[str, "Tokens"]:
    first, *others = tokenizer.framing.sequences(example)
    if example.label:
        return {"good" if example.label > 0 else "bad": first}
    return {"chosen": first, "rejected": others[0]} if others else {"": first}


def _as_json(example: "Tokens") -> dict[str, object]:
    from kerasft.data.pictures import views

    found = {"token_ids": views.as_tokens(example.ids), "trained": [*map(int, example.trained)]}
    names = [picture.name for picture in views.pictures_in(example.ids)]
    return {**found, **({"pictures": names} if names else {})}


def _shown(example: "Tokens", tokenizer: "Tokenizer") -> "Text":
    from rich.text import Text

    text, stop = Text(), 0
    for is_trained, tokens in itertools.groupby(example.trained):
        # Each piece is the growth of a few tokens before it: alone, it might lose a leading space.
        start, stop = stop, stop + len(list(tokens))
        first = max(start - _CONTEXT, 0)
        before, whole = (tokenizer.decode(example.ids[first:end]) for end in (start, stop))
        piece = inert(whole[len(before) :])
        text.append(*((f"⟦{piece}⟧", "green") if is_trained else (piece, "dim")))
    return text
