"""From what the user gives as data to a dataset."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kerasft._internal.errors import InputError
from kerasft._internal.notices import notify
from kerasft.data.corpora import read_corpora
from kerasft.data.dataset import Batching, Dataset
from kerasft.data.reading import Options
from kerasft.data.sources.base import DataSource
from kerasft.data.sources.locating import locate, require_found
from kerasft.data.streaming.stream import Stream
from kerasft.data.tokenizer import Tokenizer


def open_sources(
    given: Sequence[Any], split: str | None, streaming: bool = False
) -> list[DataSource]:
    sources = [locate(each, split, streaming) for each in given]
    if split and not any(source.split for source in sources):
        raise InputError(
            f"{sources[0].name} has no splits, so there is no {split!r} to choose. Name a folder "
            "or a data set that has them, or leave the split out."
        )
    if len(sources) > 1:
        sources = [source.renamed(f"source {index}") for index, source in enumerate(sources)]
    return sources


def _require_path(first: str) -> None:
    try:
        require_found(first)
    except InputError as error:
        raise InputError(
            f'{error} A list of strings is read as paths; give each text as {{"text": ...}}.'
        ) from None


def checked_tokenizer(tokenizer: Any) -> Tokenizer:
    if not isinstance(tokenizer, Tokenizer):
        raise InputError(
            "tokenizer must be the .tokenizer of a kerasft model, which has one if its folder "
            f"holds tokenizer.json. Received: {type(tokenizer).__name__}."
        )
    return tokenizer


def sources_of(
    source: Any, weights: Any, split: str | None, streaming: bool = False
) -> list[DataSource]:
    items = source if isinstance(source, list | tuple) else ()
    is_several = items and (weights is not None or isinstance(items[0], str | os.PathLike))
    if is_several and isinstance(items[0], str) and "\n" not in items[0]:
        _require_path(items[0])
    return open_sources(source if is_several else [source], split, streaming)


def load_dataset(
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
    streaming: bool | None = None,
) -> Dataset:
    """Reads, tokenizes and packs examples, and prints a summary to standard error.

    Args:
        source: A file, a glob, a folder, a hub data set's name or `tfds://name`; or rows: a list,
            a generator, a DataFrame, or a `datasets`, `tf.data`, Grain or TFDS source. A list of
            paths is read as one, and so is a list of any sources if there are `weights`.
        tokenizer: The model's `.tokenizer`. For chats, it gets a template if it has none.
        batch_size: Rows per micro-batch, over all devices. Chosen from the data by default.
        gradient_accumulation_steps: Micro-batches per optimizer update.
        max_length: The most tokens in a row, on each side of an encoder-decoder. Longer chats
            are cut. By default none is cut, and one longer than the model's context is an error.
        packing: Whether a row may hold several examples, which never see each other.
        shuffle: Whether each epoch has its own order. If not, the source's order is kept.
        seed: Decides the order, the dropout and `Dataset.split`.
        columns: Other names for the columns, as in `{"prompt": "act", "completion": "prompt"}`.
        skip_bad_rows: Count the rows that cannot be used and go on, instead of failing.
        split: Which to read, of a source that has splits or sheets. By default, `train`.
        weights: Each source's share of an epoch's examples. Smaller sources are repeated.
        formatting_func: Turns one row into a text, a list of messages, or a dict in any layout.
        encoding: That of files with no byte order mark, such as `"cp1252"`. By default, UTF-8.
        header: Whether a table begins with its columns' names. If not, they are `"1"`, `"2"` and
            so on.
        streaming: Whether files, on the hub or in a bucket too, are read only as `fit` needs them.
            It then takes `steps_per_epoch`.

    Example:
        data = kerasft.load_dataset("chats.jsonl", model.tokenizer, batch_size=4)
    """
    tokenizer = checked_tokenizer(tokenizer)
    batching = Batching(batch_size, gradient_accumulation_steps, max_length, packing, shuffle, seed)
    options = Options(columns, skip_bad_rows, formatting_func, encoding=encoding, header=header)
    sources = sources_of(source, weights, split, bool(streaming))
    if streaming:
        data: Dataset = Stream(sources, tokenizer, options, weights, batching)
    else:
        corpus, _ = read_corpora(sources, [], tokenizer, options, weights, batching.max_length)
        data = Dataset(corpus, batching, tokenizer.context_length)
    notify(data.summary())
    return data
