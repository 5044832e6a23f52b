"""Prompts for the model to reply to, each with the other columns of its row."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kerasft._internal.errors import InputError
from kerasft._internal.notices import notify
from kerasft.data import annotated, fields, layouts, loading, media
from kerasft.data.chats.messages import Chat, as_dict, holds_chat
from kerasft.data.columns import Columns, conversation
from kerasft.data.completions import Pair
from kerasft.data.dataset import Batching, Dataset
from kerasft.data.encoding import encode_prompt
from kerasft.data.examples import Example, example_of
from kerasft.data.findings import Findings
from kerasft.data.layouts import Layout
from kerasft.data.pictures.placing import Gallery
from kerasft.data.preferences import Preference
from kerasft.data.reading import Options, Reader
from kerasft.data.selection import Selection
from kerasft.data.shapes import cell_of
from kerasft.data.sources.base import BadRowError, DataSource, MessagesCell, Row
from kerasft.data.store import Store
from kerasft.data.tokenizer import Tokenizer

_SPELLINGS = {
    "prompt": (*layouts.PROMPTS, *layouts.MESSAGES, "text"),
    "answer": ("answer", "ground_truth", "solution", *layouts.COMPLETIONS, "chosen"),
}


class Question(NamedTuple):
    place: str
    text: str | Chat
    # The prompt as a reward function gets it: a string, or messages.
    shown: Any
    # With an `answer`, if the row has the right reply under any name.
    columns: Mapping[str, Any]


def reading(given: Mapping[str, str] | None) -> annotated.Reading:
    given = media.other_columns(given) if isinstance(given, Mapping) else given
    columns = Columns(_SPELLINGS, given or {})

    def annotate(row: Row, findings: Findings, gallery: Gallery | None) -> Question:
        values, name = row.value, "messages" if "messages" in columns.given else "prompt"
        column = (
            _prompt_column(columns, values) if name == "prompt" else columns.require(values, name)
        )
        others = {str(k): _plain(value) for k, value in values.items() if k != column}
        for own in sorted({"answer", *columns.given} - {name}):
            if (found := columns.find(values, own, in_order=True)) is not None:
                others[own] = _plain(values[found])
        is_text = isinstance(value := values[column], str | int | float)
        is_text &= not isinstance(value, MessagesCell) and not holds_chat(value)
        if gallery and (held := gallery.column_of(values)) and not _are_paths(values[held]):
            del others[held]  # The pixels of all the rows would stay in memory.
        return _question(row.place, conversation(values, column, None, gallery), others, is_text)

    def encode(tokenizer: Tokenizer, question: Question, findings: Findings) -> list[int]:
        return encode_prompt(tokenizer, question.text)

    return annotated.Reading("prompts", "prompts", columns, annotate, encode)


def _prompt_column(columns: Columns, row: Mapping[Any, Any]) -> str:
    """Beside another prompt, `input` is Alpaca's, and `text` is the row written out."""
    others = {k: v for k, v in row.items() if layouts.simple(k) not in ("input", "text")}
    found = None if "prompt" in columns.given else columns.find(others, "prompt")
    return found or columns.require(row, "prompt")


def _are_paths(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(type(each) is str and not each.startswith("data:") for each in items)


def _plain(value: Any) -> Any:
    return None if fields.is_missing(value) else value


def _question(place: str, whole: Chat | Pair, columns: dict[str, Any], is_text: bool) -> Question:
    """A chat's last reply is taken off, and is the answer if the row has no other."""
    if isinstance(whole, Pair):
        return Question(place, whole.prompt, whole.prompt, columns)
    *before, last = whole.messages
    if last.role == "assistant":
        if not before:
            fields.refuse("the chat", last.content, "a turn to reply to")
        whole, columns = whole._replace(messages=tuple(before)), {"answer": last.content} | columns
    shown = "".join(whole.messages[-1].texts) if is_text else [*map(as_dict, whole.messages)]
    return Question(place, whole, shown, columns)


def load_prompts(
    source: Any,
    tokenizer: Tokenizer | None,
    *,
    batch_size: int | None = None,
    max_length: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    skip_bad_rows: bool = False,
    split: str | None = None,
    weights: Sequence[float] | None = None,
    formatting_func: Callable[[Any], Any] | None = None,
    encoding: str | None = None,
    header: bool = True,
) -> Dataset:
    """Reads prompts, for `GRPO`, for `Distillation`, or for `evaluate` to score replies to.

    A prompt is a string or a list of messages. Reward functions get the row's other columns by
    name. The arguments are `load_dataset`'s, but for these.

    Args:
        batch_size: The prompts in a step.
        max_length: Prompts of more tokens are left out, and counted.
        columns: Other names, as in `{"prompt": "question", "answer": "result"}`.

    Example:
        prompts = kerasft.load_prompts("maths.jsonl", model.tokenizer, batch_size=4)
    """
    tokenizer = loading.checked_tokenizer(tokenizer)
    batching = Batching(batch_size, 1, max_length, False, shuffle, seed)
    options = Options(columns, skip_bad_rows, formatting_func, encoding=encoding, header=header)
    sources = loading.sources_of(source, weights, split)
    corpus = annotated.read(sources, tokenizer, options, reading(columns), weights)
    notify((data := Dataset(corpus, batching, tokenizer.context_length)).summary())
    return data


def first_layout(source: DataSource, options: Options) -> tuple[Layout, Row] | None:
    """That of a source's first row that can be read, if it has one."""
    columns, known = options.columns, layouts.known_columns(options.columns)
    reader = Reader(source, replace(options, skip_bad_rows=True, picture_column=None))
    rows = reader.each_row(
        lambda row, _: row, lambda names: len(known & {*map(layouts.simple, names)})
    )
    if not (row := next(rows, None)) or (columns and not layouts.names_a_layout(columns)):
        return None
    found = layouts.candidates({name: cell_of(value) for name, value in row.value.items()}, columns)
    return (found[0], row) if found else None


def has_replies(source: DataSource, options: Options) -> bool:
    if not (found := first_layout(source, options)):
        return False
    with contextlib.suppress(BadRowError):
        example = example_of(found[1].value, found[0], Gallery(source.parts[0].folder, hears=True))
        return not isinstance(example, Chat) or example.messages[-1].role == "assistant"
    return True


class Exchange(NamedTuple):
    """An example's last trained reply, with the very tokens that come before it in training."""

    prompt: list[int]
    reply: list[int]
    # Its source's number, and its row's among those that were read from there.
    row: tuple[int, int]


def exchanges(data: Dataset, fix: str) -> list[Exchange]:
    """Of preferences, the replies that are chosen or labelled good."""
    corpus, table, found = data.corpus, data.corpus.records.table, []
    if table["is_text"].any():
        raise InputError(f"{corpus.name} holds plain text, which has no reply to match. {fix}")
    rows = [np.cumsum(~store.follows) - 1 for store in corpus.records.stores]
    good = corpus.records.where((table["targets"] > 0) & (table["label"] >= 0))
    for example, (store, record) in zip(
        good, good.table[["store", "record"]].tolist(), strict=True
    ):
        own = example if corpus.kind == "demos" else example.sides()[0]
        start, stop = own.last_reply()
        prompt = corpus.framing.cut_prompt(own.ids[:start].tolist(), data.max_length)
        found.append(Exchange(prompt, own.ids[start:stop].tolist(), (store, rows[store][record])))
    if not found:
        raise InputError(f"{corpus.name} has no good reply to match. {fix}")
    return found


def prompts_of(data: Dataset, tokenizer: Tokenizer) -> Selection:
    """Those of examples that have replies. Their sources are read again, for the other columns."""
    if data.corpus.kind == "prompts":
        return data.unmixed
    wanted = {each.row: each for each in exchanges(data, "Drop the metrics that score replies.")}
    examples, questions, ends = [], [], tokenizer.end_ids()
    for number in sorted({store for store, _ in wanted}):
        for index, (row, example) in enumerate(data.corpus.read_again(number)):
            if exchange := wanted.get((number, index)):
                answer = tokenizer.decode(i for i in exchange.reply if i not in ends)
                examples.append(annotated.ending_in_a_target(exchange.prompt))
                questions.append(
                    _of_example(row, example, tokenizer.decode(exchange.prompt), answer)
                )
    return Selection.of([Store.of(examples, questions)])


def _of_example(row: Row, example: Example, prompt: str, answer: str) -> Question:
    own = example.sides[0] if isinstance(example, Preference) else example
    columns = {"answer": answer} | {str(k): _plain(value) for k, value in row.value.items()}
    whole = own if isinstance(own, Chat | Pair) else Pair(prompt, answer)
    return _question(row.place, whole, columns, is_text=False)
