"""Reads and tokenizes whole sources into a corpus, and says what it found in them."""

import copy
import datetime
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from kerasft._internal.errors import InputError
from kerasft._internal.notices import count, inert, notify, warn
from kerasft.data import layouts, mixing
from kerasft.data.chats import advice
from kerasft.data.corpus import Corpus
from kerasft.data.examples import Example
from kerasft.data.findings import Findings
from kerasft.data.reading import Options, Reader
from kerasft.data.selection import Selection
from kerasft.data.sources.base import DataSource, Row
from kerasft.data.sources.objects import Items
from kerasft.data.tokenizer import Tokenizer
from kerasft.data.tokenizing import examples, tokenized

BAD_ROWS_SHOWN = 10


def readers_for(sources: Sequence[DataSource], options: Options) -> list[Reader]:
    if options.columns:
        layouts.check_columns(options.columns)
    if len(sources) > 1:
        options = replace(options, columns_are_optional=True)
    return [Reader(source, options) for source in sources]


def require_columns_used(columns: Mapping[str, str] | None, *corpora: Corpus | None) -> None:
    findings = (each for corpus in corpora if corpus for each in corpus.findings)
    if columns and not any(each.used_given_columns for each in findings):
        named = layouts.listed(columns.values())
        raise InputError(f"No source has the columns {named}. Check their spelling.")


def provide_template(readers: Sequence[Reader], tokenizer: Tokenizer) -> None:
    """Gives the default template to a model that has none, if any of the data is chats."""
    lacks_one = tokenizer.framing.has_turns and not tokenizer.chat_template
    if lacks_one and any(reader.wants_template() for reader in readers):
        give_default_template(tokenizer)


def give_default_template(tokenizer: Tokenizer) -> None:
    if tokenizer.framing.has_turns and not tokenizer.chat_template:
        tokenizer.use_default_template()
        notify(
            "This model has no chat template, so it gets kerasft's default, with turns headed "
            "'### User:' and '### Assistant:'. Generation and the export use it too."
        )


def read_corpus(
    readers: Sequence[Reader],
    tokenizer: Tokenizer,
    weights: Sequence[float] | None = None,
    max_length: int | None = None,
    is_sample: bool = False,
) -> Corpus:
    """The bad rows of a stream's sample are reported when the stream comes to them."""
    if weights is not None:
        mixing.check_weights(weights := tuple(weights), len(readers))
    read = (tokenized(reader, tokenizer, max_length) for reader in readers)
    stores, findings = zip(*read, strict=True)
    sources, options = [reader.source for reader in readers], readers[0].options
    for source, each in zip(sources, findings, strict=True):
        report(source.name, replace(each, faults=[], bad_rows=0) if is_sample else each, tokenizer)
    has_chats = any(each.chats for each in findings)
    for line in advice.about(tokenizer.chats(), tokenizer.end_of_text()) if has_chats else ():
        warn(line)
    then = copy.copy(tokenizer)

    parts = (part for source in sources for part in source.parts)
    is_spent = any(isinstance(part, Items) and not part.can_be_reread for part in parts)

    def read_again(number: int) -> Iterator[tuple[Row, Example]]:
        if is_spent:
            raise InputError(
                "A metric of replies needs the rows' other columns, and a generator cannot be read "
                "again. Give load_dataset a list, or use kerasft.load_prompts."
            )
        return examples(readers_for(sources, options)[number], then)

    def on_date(date: datetime.date) -> Corpus:
        if is_spent:
            raise InputError(
                f"This run's chats are dated {date}, and a generator cannot be read again. Before "
                f"load_dataset, set model.tokenizer.date = {date!r}."
            )
        then.date = date
        return read_corpus(readers_for(sources, options), then, weights, max_length)

    date = tokenizer.date if has_chats and tokenizer.shows_date else None
    names = [source.name for source in sources]
    records = Selection.of(stores)
    return Corpus(
        names, findings, weights, records, date, on_date, tokenizer.framing, read_again=read_again
    )


def read_corpora(
    sources: Sequence[DataSource],
    held_out: Sequence[DataSource],
    tokenizer: Tokenizer,
    options: Options,
    weights: Sequence[float] | None,
    max_length: int | None,
    provides_template: bool = True,
) -> tuple[Corpus, Corpus | None]:
    """Any held-out sources are read beside the others: either may need a template or columns."""
    readers = readers_for([*sources, *held_out], options)
    if provides_template:
        provide_template(readers, tokenizer)
    corpus = read_corpus(readers[: len(sources)], tokenizer, weights, max_length)
    other = read_corpus(readers[len(sources) :], tokenizer, None, max_length) if held_out else None
    require_columns_used(options.columns, corpus, other)
    return corpus, other


def report(name: str, findings: Findings, tokenizer: Tokenizer) -> None:
    for note in findings.notes[:BAD_ROWS_SHOWN]:
        warn(inert(note))
    for note, chats in findings.template_notes.items():
        warn(f"{tokenizer.template_name} {note} in {count(chats, 'chat')} of {inert(name)}.")
    for fault in findings.faults[:BAD_ROWS_SHOWN]:
        warn(f"Skipped {fault}")
    if (more := findings.bad_rows - BAD_ROWS_SHOWN) > 0:
        warn(f"Skipped {more:,} more. `kerasft inspect --skip-bad-rows` lists them.")
