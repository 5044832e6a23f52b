"""Gives a stream's steps to `fit`. Each host has only its own rows of a batch."""

import collections
import threading
from collections.abc import Sequence
from typing import Any

import jax
import keras
import numpy as np

from kerasft._internal.errors import InputError, SourceError
from kerasft._internal.notices import count, notify, warn
from kerasft.data.batch import Batch
from kerasft.data.corpora import BAD_ROWS_SHOWN
from kerasft.data.dataset import Dataset, Derived
from kerasft.data.rows import Sharing
from kerasft.data.streaming.stream import Stream
from kerasft.distribution import hosts
from kerasft.training.stopping import Stop

# In place of a row's length, among the hosts.
_FAILED = 2**30
_SECONDS_TO_CLOSE = 5


class StreamedSteps(Derived):
    """For one `fit` call, whose epochs have `length` steps.

    Attributes:
        last_step: That of the stream at which the call will end, so that no more is read.
        stop: As a `DatasetLoader` has it.
    """

    def __init__(self, stream: Stream, length: int, model: keras.Model) -> None:
        super().__init__(stream)
        self._stream, self._length, self._model = stream, length, model
        self.shape, self.encoder_length = stream.shape, stream.encoder_length
        self.last_step = 0
        self.stop: Stop | None = None
        self._steps: Any = None
        self._passes, self._bad_rows, self._losses = 0, 0, collections.Counter[str]()

    def __len__(self) -> int:
        return self._length

    @property
    def _host(self) -> tuple[int, int]:
        """Hosts whose devices share their rows count as one."""
        distribution = self._model.backbone.distribution
        return distribution.data_shard_id, distribution.num_model_replicas

    def leave_out(self, held_out: Sequence[Dataset]) -> None:
        hashes = [data.corpus.records.hashes() for data in held_out]
        self._stream.packer.held_out = np.concatenate([np.zeros(0, np.uint64), *hashes])

    def get_state(self) -> dict[str, Any]:
        step, own = self._stream.place
        states = dict(hosts.gather([self._host[0], own]))
        return {"step": step, "hosts": [states[number] for number in sorted(states)]}

    def set_state(self, state: dict[str, Any]) -> None:
        host, now = self._host
        if (then := len(state["hosts"])) != now:
            raise InputError(
                f"This run divided its shards among {count(then, 'host')}, and now there would be "
                f"{now}. Go on with as many, or start a new run from its checkpoint."
            )
        self._stream.place = state["step"], state["hosts"][host]

    def batch(self, step: int, model: Any) -> Batch:
        fault, rows = None, []
        try:
            rows = self._rows(step)
        except (InputError, OSError) as error:
            fault = str(error)
        framing, length = self._stream.corpus.framing, self.shape[2]
        longest = max((max(framing.lengths_of(each)) for row in rows for each in row), default=0)
        if (longest := hosts.highest(_FAILED if fault else longest)) == _FAILED:
            raise SourceError(next(filter(None, hosts.gather(fault))))
        self._stream.place = step + 1, self._steps.get_state()
        # A step with an example that is longer than a row has longer rows.
        return self._placed(rows, length << (max(longest - 1, 0) // length).bit_length(), step)

    def _rows(self, step: int) -> list[Any]:
        if self._steps is None:
            self._open(step)
        rows = next(self._steps)
        for row in rows:
            for report in row.reports:
                for fault in report.faults[: max(BAD_ROWS_SHOWN - self._bad_rows, 0)]:
                    warn(f"Skipped {fault}")
                self._bad_rows += len(report.faults)
                self._losses += report.losses
            if row.passes and not self._passes:
                warn(f"In step {step + 1:,} the shards have all been read, and come round again.")
            self._passes = max(self._passes, row.passes)
        return [row.examples for row in rows]

    def _open(self, step: int) -> None:
        from kerasft.data.streaming import pipeline

        stream, (host, all_hosts) = self._stream, self._host
        rows = self.shape[0] * self.shape[1]
        if rows < all_hosts:
            raise InputError(
                f"Each of {all_hosts} hosts reads its own rows, and a step has only {rows}. Raise "
                "the batch size."
            )
        sources = collections.Counter(shard.source for shard in stream.shards)
        if min(sources.values()) < all_hosts:
            notify("A source has fewer shards than there are hosts, so each reads all of it.")
        first, state = stream.place if stream.place[0] <= step else (0, None)
        own = len(range(host, rows, all_hosts))
        given = stream.pools, stream.weights, stream.packer, self._host, own
        self._steps = pipeline.steps(*given, self.last_step - first)
        if state:
            self._steps.set_state(state)
        if first < step:
            notify(f"Reading past {count(step - first, 'step')} of the stream.")
        for _ in range(first, step):
            next(self._steps)

    def _placed(self, rows: list[Any], length: int, step: int) -> Batch:
        distribution, (host, all_hosts) = self._model.backbone.distribution, self._host
        width, steps = distribution.shape.padded_batch(*self.shape[:2])
        own = width // all_hosts * steps
        lengths = length * bool(self.encoder_length), length
        framing = self._stream.corpus.framing
        batch = framing.batch([*rows, *[[]] * (own - len(rows))], lengths, Sharing.NONE)
        draw = np.random.default_rng([self._stream.seed, step, 1, host])
        batch = batch._replace(row_seeds=draw.integers(2**31, size=(own, 1), dtype=np.int32))
        batch = self.stop.added_to(batch) if self.stop else batch
        batch = batch.grouped(width // all_hosts) if steps > 1 else batch

        def placed(x: Any) -> jax.Array:
            layout = distribution.get_data_layout(x.shape).backend_layout
            return jax.make_array_from_process_local_data(layout, x)

        return batch.map(placed)

    def close(self) -> None:
        """Says what was lost on the way."""
        if self._steps is not None:
            # It may be waiting for a server.
            closing = threading.Thread(target=self._steps.close, daemon=True)
            closing.start()
            closing.join(_SECONDS_TO_CLOSE)
            self._steps = None  # Grain cannot finalize it once Python is exiting.
        lost = [f"{count(n, 'example')} {how}" for how, n in self._losses.items()]
        lost += [f"{count(self._bad_rows, 'bad row')}, skipped"] * bool(self._bad_rows)
        if lost:
            warn(f"What this host read of the stream had {'; '.join(lost)}.")
