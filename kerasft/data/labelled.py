"""Texts with their labels, for a classifier."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kerasft._internal.notices import notify
from kerasft.data import annotated, fields, layouts, loading
from kerasft.data.chats.messages import Chat, holds_chat
from kerasft.data.columns import Columns, conversation
from kerasft.data.completions import Pair
from kerasft.data.dataset import Batching, Dataset
from kerasft.data.encoding import encode_text
from kerasft.data.findings import Findings
from kerasft.data.reading import Options
from kerasft.data.sources.base import Row
from kerasft.data.tokenizer import Tokenizer

_TEXTS = ("text", "sentence", "content", "body", "message", "review", "comment", "document")
_SPELLINGS = {
    "text": (*_TEXTS, *layouts.MESSAGES),
    "label": ("label", "labels", "class", "category", "intent", "sentiment", "score", "rating"),
    # In place of a text: a prompt, perhaps with a reply.
    "prompt": layouts.PROMPTS,
    "completion": ("completion", "response", "reply", "answer", "output"),
}


class Labelled(NamedTuple):
    place: str
    text: str | Chat | Pair
    # A name or a number as it is written, or a tuple of them. `None` if it was not asked for.
    label: Any


def reading(
    given: Mapping[str, str] | None, max_length: int | None, has_labels: bool = True
) -> annotated.Reading:
    columns = Columns(_SPELLINGS, given or {})
    annotated.require_named(columns.given, list(_SPELLINGS))

    def annotate(row: Row, findings: Findings, _: object) -> Labelled:
        values = row.value
        column, reply = None if "prompt" in columns.given else columns.find(values, "text"), None
        if column is None and (column := columns.find(values, "prompt")) is not None:
            reply = columns.find(values, "completion")
        column = columns.require(values, "text") if column is None else column
        label = columns.require(values, "label") if has_labels else None
        is_plain = not reply and isinstance(values[column], str) and not holds_chat(values[column])
        whole = conversation({column: values[column]} if is_plain else values, column, reply)
        text = whole.prompt if isinstance(whole, Pair) and not reply else whole
        findings.add_unused([str(each) for each in values if each not in (column, reply, label)])
        return Labelled(row.place, text, label and _label(values[label], label))

    def encode(tokenizer: Tokenizer, row: Labelled, findings: Findings) -> list[int]:
        ids = encode_text(tokenizer, row.text)
        findings.cut_texts += len(ids) > (max_length or len(ids))
        return ids[:max_length]

    return annotated.Reading("classes", "labelled texts", columns, annotate, encode)


def _label(value: Any, column: str) -> Any:
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        value = fields.structure(value, column, list, "a list of labels")
    if isinstance(value, list | tuple):
        return tuple(_one_label(each, column) for each in value)
    return _one_label(value, column)


def _one_label(value: Any, column: str) -> str:
    if fields.is_blank(value.strip() if isinstance(value, str) else value):
        fields.refuse(column, value, "a label: a name, a number, or a list of names")
    return str(value).lower() if isinstance(value, bool) else fields.text(value, column)


def load_labelled(
    source: Any,
    tokenizer: Tokenizer | None,
    *,
    batch_size: int | None = None,
    gradient_accumulation_steps: int = 1,
    max_length: int | None = None,
    packing: bool = True,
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
    """Reads, tokenizes and packs texts with their labels, for a `TextClassifier`.

    A `text` is a string or a list of messages. A `label` is a class's name or its number, a list
    of those, or a number to predict. The arguments are `load_dataset`'s.

    Example:
        data = kerasft.load_labelled("tickets.csv", model.tokenizer, columns={"label": "queue"})
    """
    tokenizer = loading.checked_tokenizer(tokenizer)
    batching = Batching(batch_size, gradient_accumulation_steps, max_length, packing, shuffle, seed)
    options = Options(columns, skip_bad_rows, formatting_func, encoding=encoding, header=header)
    sources, how = loading.sources_of(source, weights, split), reading(columns, batching.max_length)
    corpus = annotated.read(sources, tokenizer, options, how, weights)
    notify((data := Dataset(corpus, batching, tokenizer.context_length)).summary())
    return data
