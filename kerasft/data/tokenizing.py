"""Takes a source through the tokenizer into a store, or finds that store in the cache."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from kerasft._internal.errors import InputError
from kerasft._internal.notices import count, inert, notify
from kerasft.data import cache, store
from kerasft.data.encoding import Encoder, Rendered
from kerasft.data.examples import Example
from kerasft.data.findings import Findings
from kerasft.data.framing import Framing, Seq2SeqFraming, UnifiedIOFraming
from kerasft.data.reading import Reader
from kerasft.data.seq2seq_encoding import Seq2SeqEncoder
from kerasft.data.sources.base import Row
from kerasft.data.sources.files import File, kind_of
from kerasft.data.sources.objects import Items
from kerasft.data.store import Store
from kerasft.data.tokenizer import Tokenizer
from kerasft.data.workers.processes import WorkerError

# Less than this is tokenized in about a second, and is not worth a place in the cache.
SMALLEST_FILES, FEWEST_ITEMS = 2**20, 2000
_CHUNK_ROWS, _CHUNK_CHARACTERS = 1024, 2**20
_SECONDS_BETWEEN_LINES = 15
# Whatever the cut, so that the usual lengths share one entry of the cache.
_ALWAYS_TOKENIZED = 2**15
_ENCODERS = {Framing: Encoder, Seq2SeqFraming: Seq2SeqEncoder, UnifiedIOFraming: Seq2SeqEncoder}
# Is told of the rows so far, and of the share of the source that they are, if that is known.
_Show = Callable[[int, float | None], None]


class _HasPicturesError(Exception):
    """Its ids mean nothing to another process, so that store is not kept."""


def tokenized(
    reader: Reader, tokenizer: Tokenizer, max_length: int | None = None
) -> tuple[Store, Findings]:
    most_tokens = _most_tokens(tokenizer, max_length)
    files = [part.path for part in reader.source.parts if isinstance(part, File)]
    states = [cache.file_state(path) for path in files]

    encoder = encoder_for(tokenizer, max_length)

    def build(folder: Path, durable: bool) -> None:
        if workers := reader.workers():
            with contextlib.suppress(WorkerError):
                return write(folder, durable, workers)
        return write(folder, durable, 0)

    def write(folder: Path, durable: bool, workers: int) -> None:
        with store.writing(folder) as writer:
            if workers:
                rows = _fill_in(workers, writer, reader, tokenizer, max_length)
            else:
                with _progress(reader.source.name) as show:
                    rows = fill(writer, reader, tokenizer, encoder, show)
            reader.findings.require_rows(reader.source.name, rows)
            if states != [cache.file_state(path) for path in files]:
                raise InputError(f"{reader.source.name} changed while it was read. Try again.")
            writer.finish(folder, vars(reader.findings), durable)
        if reader.has_pictures:
            raise _HasPicturesError(Store.open(folder))

    try:
        if content := _content(reader, files):
            key = content, dataclasses.asdict(reader.options), tokenizer.identity(), most_tokens
            found = cache.kept(key, build, reader.source.name)
        else:
            found = cache.passing(build)
    except _HasPicturesError as unkept:
        found = dataclasses.replace(unkept.args[0], pictures=encoder.pictures)
    reader.require_pictures(findings := Findings(**found.findings))
    for then, now in zip(findings.names, reader.findings.names, strict=True):
        if then != now:  # The same content was first read under another name.
            findings.notes = [note.replace(then, now, 1) for note in findings.notes]
            findings.faults = [fault.replace(then, now, 1) for fault in findings.faults]
    return found, findings


def _content(reader: Reader, paths: list[Path]) -> list[Any] | None:
    """What the cache knows the source by. A generator, or a function's results, have no name."""
    if reader.options.formatting_func:
        return None
    if isinstance(items := reader.source.parts[0], Items):
        if (items.length or 0) < FEWEST_ITEMS or not items.can_be_reread:
            return None
        digest = hashlib.sha256()
        for row in Items(items.name, items.items).rows(len):
            digest.update(ascii(row[1:]).encode())
        return [digest.hexdigest()]
    if sum(path.stat().st_size for path in paths) < SMALLEST_FILES:
        return None
    files = (part for part in reader.source.parts if isinstance(part, File))
    return [(kind_of(f.path), cache.file_digest(f.path), f.class_names, f.sheet) for f in files]


def _most_tokens(tokenizer: Tokenizer, max_length: int | None) -> int | None:
    limit = max_length or tokenizer.context_length
    return limit and max(limit, _ALWAYS_TOKENIZED)


def encoder_for(tokenizer: Tokenizer, max_length: int | None) -> Encoder:
    return _ENCODERS[type(tokenizer.framing)](tokenizer, _most_tokens(tokenizer, max_length))


def _fill_in(
    workers: int, writer: store.Writer, reader: Reader, tokenizer: Tokenizer, max_length: int | None
) -> int:
    """As `fill`, by pieces of the files, in that many other processes."""
    setup = {"tokenizer": tokenizer.as_json(), "max_length": max_length}
    surveys = [{"survey": survey.tally()} for survey, _ in reader.surveys()]
    findings, rows = Findings(names=reader.findings.names), 0
    with _progress(reader.source.name) as show:
        for reply, arrays in reader.ask(workers, setup, surveys):
            writer.extend(arrays)
            findings.add(Findings(**reply["findings"]))
            show(rows := rows + reply["rows"], (reply["part"] + reply["share"]) / len(surveys))
    reader.findings = findings
    return rows


def fill(
    writer: store.Writer,
    reader: Reader,
    tokenizer: Tokenizer,
    encoder: Encoder,
    show: _Show = lambda rows, share: None,
) -> int:
    """Gives the number of rows. A chunk is tokenized while the next is rendered."""
    findings, rows, encoder.clipped = reader.findings, 0, 0
    added, reader.sees_pictures = sorted(tokenizer.added_ids()), tokenizer.sees_pictures
    reader.hears = tokenizer.framing.has_senses
    waiting: collections.deque[tuple[list[Rendered], Future[list[Any]]]] = collections.deque()

    def write() -> None:
        chunk, encodings = waiting.popleft()
        examples: list[store.Tokens] = []
        for example, encoding in zip(chunk, encodings.result(), strict=True):
            own = encoder.mark(example, encoding)
            examples.append(examples.pop().against(own) if example.is_rejected else own)
        firsts = [each for each in chunk if not each.is_rejected]
        tokens = writer.add(examples, [e.is_text for e in firsts], [e.follows for e in firsts])
        findings.largest_id = int(tokens.ids.max(initial=findings.largest_id))
        findings.add_views(tokens.ids)
        reader.has_pictures |= bool(findings.largest_view)
        is_added = np.isin(tokens.ids, added)
        findings.added_ids = sorted({*findings.added_ids, *tokens.ids[is_added].tolist()})
        targets = tokens.ids[is_added & tokens.trained].tolist()
        findings.added_targets = sorted({*findings.added_targets, *targets})

    with ThreadPoolExecutor(1) as pool:
        for chunk in _chunks(reader.each(encoder.render)):
            waiting.append((chunk, pool.submit(encoder.encode, chunk)))
            for example in chunk:
                findings.chats += example.is_chat
                for note in example.notes:
                    findings.template_notes[note] += 1
            if len(waiting) > 2:
                write()
            show(rows := rows + len(chunk), reader.share_read())
        while waiting:
            write()
    findings.clipped = encoder.clipped
    return rows


def examples(reader: Reader, tokenizer: Tokenizer) -> Iterator[tuple[Row, Example]]:
    """The rows that a store of this source was made from."""
    encoder, reader.sees_pictures = encoder_for(tokenizer, None), tokenizer.sees_pictures
    reader.hears = tokenizer.framing.has_senses

    def rendered(example: Example) -> tuple[Row, Example]:
        encoder.render(example)
        return reader.row, example

    return reader.each(rendered)


def _chunks(rendered: Iterator[list[Rendered]]) -> Iterator[list[Rendered]]:
    chunk, size = list[Rendered](), 0
    for examples in rendered:
        for example in examples:
            chunk.append(example)
            size += len(example.text or example.tokens or ())
            is_full = len(chunk) >= _CHUNK_ROWS or size >= _CHUNK_CHARACTERS
            if is_full and (example.is_text or example is examples[-1]):
                yield chunk
                chunk, size = [], 0
    if chunk:
        yield chunk


@contextlib.contextmanager
def _progress(name: str) -> Iterator[_Show]:
    """A bar on a terminal, and in a log a line now and then."""
    title, shown = f"Tokenizing {inert(name)}", time.monotonic()

    def write_line(rows: int, share: float | None) -> None:
        nonlocal shown
        if time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            notify(f"{title}: {count(rows, 'row')}{'' if share is None else f', {share:.0%}'}.")

    if not sys.stderr.isatty():
        yield write_line
        return
    from rich import console, progress

    text = functools.partial(progress.TextColumn, markup=False)
    columns = text("{task.description}"), progress.BarColumn(), text("{task.fields[rows]:,} rows")
    with progress.Progress(
        *columns,
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(title, total=None, rows=0)

        def advance(rows: int, share: float | None) -> None:
            bar.update(task, total=None if share is None else 1, completed=share, rows=rows)

        yield advance
