"""A corpus in memory, whose examples each carry more than their tokens: a label, or columns."""

import copy
import datetime
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kerasft._internal.errors import InputError
from kerasft.data import corpora, mixing
from kerasft.data.chats.messages import Chat
from kerasft.data.columns import Columns
from kerasft.data.corpus import Corpus
from kerasft.data.findings import Findings
from kerasft.data.framing import Framing
from kerasft.data.layouts import Kind
from kerasft.data.pictures.placing import Gallery
from kerasft.data.reading import Options, Reader
from kerasft.data.selection import Selection
from kerasft.data.sources.base import BadRowError, DataSource, Row
from kerasft.data.store import Store, Tokens
from kerasft.data.tokenizer import Tokenizer


class Reading(NamedTuple):
    """How rows of one kind are read."""

    kind: Kind
    # What the summary calls them.
    name: str
    columns: Columns
    # From a row to its annotation, which has a `place` and a `text`; and from that to its ids.
    annotate: Callable[[Row, Findings, Gallery | None], Any]
    encode: Callable[[Tokenizer, Any, Findings], list[int]]


def read(
    sources: Sequence[DataSource],
    tokenizer: Tokenizer,
    options: Options,
    reading: Reading,
    weights: Sequence[float] | None = None,
    provides_template: bool = True,
) -> Corpus:
    if weights is not None:
        mixing.check_weights(weights := tuple(weights), len(sources))
    readers = [Reader(source, options) for source in sources]
    rows = [_annotated(reader, tokenizer, reading) for reader in readers]
    has_chats = any(isinstance(row.text, Chat) for own in rows for row in own)
    if has_chats and provides_template:
        corpora.give_default_template(tokenizer)
    then = copy.copy(tokenizer)

    def on_date(date: datetime.date) -> Corpus:
        then.date, again = date, copy.deepcopy([reader.findings for reader in readers])
        parts = [_encoded(*each, then, reading, options) for each in zip(rows, again, strict=True)]
        for source, (examples, _), findings in zip(sources, parts, again, strict=True):
            findings.require_rows(source.name, len(examples))
            findings.kinds, findings.layouts = [reading.kind], [reading.name]
        names, shown = [source.name for source in sources], date if then.shows_date else None
        return corpus_of(names, again, parts, weights, shown, on_date)

    corpus = on_date(tokenizer.date)
    for reader, findings in zip(readers, corpus.findings, strict=True):
        reader.require_pictures(findings)
        corpora.report(reader.source.name, findings, tokenizer)
    return corpus


def _annotated(reader: Reader, tokenizer: Tokenizer, reading: Reading) -> list[Any]:
    def annotate(row: Row, findings: Findings) -> Any:
        return reading.annotate(row, findings, reader.gallery)

    reader.sees_pictures = tokenizer.sees_pictures and reading.kind == "prompts"
    reader.hears = tokenizer.framing.has_senses
    return list(reader.each_row(annotate, reading.columns.count))


def _encoded(
    rows: Sequence[Any],
    findings: Findings,
    tokenizer: Tokenizer,
    reading: Reading,
    options: Options,
) -> tuple[list[Tokens], list[Any]]:
    examples, kept = [], []
    for row in rows:
        try:
            examples.append(ending_in_a_target(reading.encode(tokenizer, row, findings)))
            kept.append(row)
            findings.add_views(examples[-1].ids)
        except BadRowError as error:
            findings.add_fault(row.place, str(error), options.skip_bad_rows)
    used = {int(token) for example in examples for token in np.unique(example.ids)}
    findings.largest_id = max(used, default=0)
    findings.added_ids = sorted(used & tokenizer.added_ids())
    return examples, kept


def ending_in_a_target(ids: Sequence[int]) -> Tokens:
    """The rest of the pipeline keeps only examples that have one."""
    return Tokens(np.array(ids, np.int32), np.arange(len(ids)) == len(ids) - 1)


def corpus_of(
    names: Sequence[str],
    findings: Sequence[Findings],
    parts: Sequence[tuple[Sequence[Tokens], Sequence[Any]]],
    weights: Sequence[float] | None = None,
    date: datetime.date | None = None,
    on_date: Callable[[datetime.date], Corpus] | None = None,
) -> Corpus:
    """`parts` has each source's examples, and their annotations."""
    records = Selection.of([Store.of(*part) for part in parts])
    corpus = Corpus(
        names, findings, weights, records, date, on_date or (lambda _: corpus), Framing()
    )
    return corpus


def require_named(columns: Mapping[str, str], known: Sequence[str]) -> None:
    if unknown := [name for name in columns if name not in known]:
        raise InputError(
            f"columns must name {' or '.join(known)}. Received: {unknown[0]}. Our name goes before "
            "the =, and the file's after it."
        )
