"""What `load_dataset(streaming=True)` gives."""

import copy
import datetime
import functools
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from kerasft._internal import disk
from kerasft._internal.errors import InputError
from kerasft._internal.notices import count, inert
from kerasft.data import corpora, defaults, mixing
from kerasft.data.batch import Batch
from kerasft.data.dataset import Batching, Dataset
from kerasft.data.pictures.placing import Gallery
from kerasft.data.reading import Options
from kerasft.data.sources.base import DataSource
from kerasft.data.sources.files import File
from kerasft.data.streaming import sampling
from kerasft.data.streaming.shards import Pool, Shard
from kerasft.data.streaming.windows import Packer
from kerasft.data.tokenizer import Tokenizer


class Stream(Dataset):
    """Shards that are read as `fit` goes. It has no length, so `fit` needs `steps_per_epoch`.

    What a dataset tells of its examples, this tells of the few that were read to find the layout.

    Example:
        stream = kerasft.load_dataset("shards/*.jsonl.zst", model.tokenizer, streaming=True)
        model.fit(stream, steps_per_epoch=10_000)
    """

    def __init__(
        self,
        sources: Sequence[DataSource],
        tokenizer: Tokenizer,
        options: Options,
        weights: Sequence[float] | None,
        batching: Batching,
        provides_template: bool = True,
    ) -> None:
        if weights is not None:
            mixing.check_weights(weights := tuple(weights), len(sources))
        self._again = functools.partial(
            Stream, sources, options=options, weights=weights, batching=batching
        )
        self.weights = weights if len(sources) > 1 else None
        self.pools = _pools(sources, options, bool(self.weights), batching)
        pools = self.pools if self.weights else self.pools * len(sources)
        readers = [sampling.reader_of(pool, source) for source, pool in enumerate(pools)]
        if provides_template:
            corpora.provide_template(readers, tokenizer)
        corpus = corpora.read_corpus(readers, tokenizer, None, batching.max_length, is_sample=True)
        corpora.require_columns_used(options.columns, corpus)
        if corpus.kind != "demos":
            raise InputError(
                f"{corpus.name} holds {corpus.layout}, whose reference is scored on all of them "
                "before the first step. Read it without streaming."
            )
        if corpus.picture_sizes().largest_view:
            raise InputError(f"{corpus.name} has pictures or sounds. Read it without streaming.")
        context, size = tokenizer.context_length, batching.batch_size or defaults.LARGEST_BATCH
        length = batching.max_length or defaults.streamed_row_length(corpus, context)
        batching = replace(batching, batch_size=size, row_length=length)
        super().__init__(corpus, batching, context)
        self.shape = size, batching.gradient_accumulation_steps, length
        self.encoder_length, self.max_length = length * bool(self.encoder_length), length
        surveys = [reader.surveys()[0].survey for reader in readers]
        gallery = None
        if tokenizer.sees_pictures or options.picture_column:
            refusal = (
                "this row has a picture or a sound.\nExpected none: read it without streaming."
            )
            gallery = Gallery(None, options.picture_column, tokenizer.framing.has_senses, refusal)
        self.packer = Packer(
            copy.copy(tokenizer), surveys, batching, length, options.skip_bad_rows, gallery
        )
        # The step that comes next, and each host's state before it.
        self.place: tuple[int, Any] = 0, None

    @property
    def shards(self) -> list[Shard]:
        return [shard for pool in self.pools for shard in pool.shards]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A shard is known by its name and its size."""
        shards = [(each.source, each.file.path.name, each.file.size) for each in self.shards]
        return hashlib.sha256(
            repr((super().fingerprint, self.weights, shards)).encode()
        ).hexdigest()[:16]

    def steps_for(self, tokens: int) -> int:
        """The fewest steps whose rows have room for that many."""
        return math.ceil(tokens / math.prod(self.shape))

    def sample(self) -> Dataset:
        return Dataset(self.corpus, self._asked, self._context_length)

    def on_date(self, date: datetime.date) -> Dataset:
        if self.corpus.date in (None, date):
            return self
        tokenizer = copy.copy(self.packer.tokenizer)
        tokenizer.date = date
        return self._again(tokenizer=tokenizer)

    def summary(self) -> str:
        corpus, size = self.corpus, disk.size(sum(shard.file.size for shard in self.shards))
        shares = [f"{weight / sum(self.weights or ()):.0%}" for weight in self.weights or ()]
        mixed = f", mixed as {' to '.join(shares)} of the examples" * bool(shares)
        return inert(
            f"{corpus.name}: streaming {count(len(self.shards), 'shard')}, {size} "
            f"({corpus.layout}){mixed}.\n  "
            f"{count(self.shape[0] * self.shape[1], 'row')} of {self.shape[2]:,} tokens a step. "
            f"The layout was found from {count(len(corpus.records), 'example')}, and any figure "
            "of the examples is theirs."
        )

    def __iter__(self) -> Iterator[Batch]:
        self._refuse("be gone through outside fit")

    def split(self, fraction: float) -> NoReturn:
        self._refuse("be split")

    def _refuse(self, what: str) -> NoReturn:
        raise InputError(
            f"{self.corpus.name} is streamed, so it cannot {what}. Load other rows without "
            "streaming for that: on the command line, with --eval-data or --eval-split."
        )


def _pools(
    sources: Sequence[DataSource], options: Options, are_apart: bool, batching: Batching
) -> list[Pool]:
    found = []
    for number, reader in enumerate(corpora.readers_for(sources, options)):
        files = [part for part in reader.source.parts if isinstance(part, File)]
        if len(files) < len(reader.source.parts):
            raise InputError(
                f"Only files can be streamed: on this machine, in a bucket or on the hub. Read "
                f"{reader.source.name} without streaming."
            )
        found.append([Shard(number, reader, file) for file in files])
    groups = found if are_apart else [[shard for shards in found for shard in shards]]
    return [
        Pool(shards, [batching.seed, 3, number] if batching.shuffle else None)
        for number, shards in enumerate(groups)
    ]
