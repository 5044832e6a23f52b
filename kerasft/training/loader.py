"""Gives a batch source to Keras's loop, step by step."""

import math
from typing import Any, NamedTuple

import jax
import keras
import numpy as np
from numpy.typing import NDArray

from kerasft._internal.errors import InputError
from kerasft.backbones.backbone import Backbone
from kerasft.data.batch import Batch
from kerasft.data.batch_source import BatchSource
from kerasft.data.dataset import Dataset
from kerasft.data.pictures import batching
from kerasft.data.trees import Trees
from kerasft.training.bounding import Bounder
from kerasft.training.stopping import Stop
from kerasft.training.streaming import StreamedSteps

_SAMPLED_STEPS = 16


class Loader(keras.utils.PyDataset):
    """The steps from `start` to `stop`, in order."""

    trees: Trees | None = None

    def __init__(self, source: BatchSource) -> None:
        super().__init__()
        self.source, self.start, self.stop = source, 0, len(source)

    def __len__(self) -> int:
        return self.stop - self.start


class DatasetLoader(Loader):
    """For a backbone's mesh, its batches are padded, and hold this host's rows alone."""

    def __init__(
        self,
        data: Dataset,
        backbone: Backbone | None = None,
        references: NDArray[np.float32] | None = None,
        trees: Trees | None = None,
        stop: Stop | None = None,
        labels: NDArray[np.float32] | None = None,
    ) -> None:
        super().__init__(data)
        self.data, self._labels = data, labels
        self._references, self.trees, self._stop = references, trees, stop
        self._width, self._steps, self._first = *data.shape[:2], 0
        # Without a mesh, the steps' results are joined in one array.
        self._shards, self._is_joined = 1, backbone is None
        self._bounder: Bounder | None = None
        self._all_rows = self._width * self._steps
        if backbone:
            distribution = backbone.distribution
            shape = (trees.width, trees.micro_batches) if trees else data.shape[:2]
            width, self._steps = distribution.shape.padded_batch(*shape)
            self._width = width // distribution.num_model_replicas
            self._first = distribution.data_shard_id * self._width * self._steps
            if data.has_long_rows and not trees:
                self._shards = distribution.shape.shards("rows")
            self._all_rows = width * self._steps
            if backbone.hardware.is_accelerator:
                steps = range(0, len(data), math.ceil(len(data) / _SAMPLED_STEPS))
                sample = (self._rows(step, np.arange(self._all_rows)) for step in steps)
                shards = distribution.shape.shards("rows")
                self._bounder = Bounder(sample, data.longest_example, shards)

    def __getitem__(self, index: int) -> tuple[Batch]:
        step, own = self.start + index, self._first + np.arange(self._width * self._steps)
        if self._bounder or self.data.pictures.largest_view:
            # All the hosts must find the same bounds, and the same room for pictures.
            whole = self._rows(step, np.arange(self._all_rows))
            batch = batching.attached(
                whole.map(lambda x: x[own]), batching.room_for(whole.token_ids)
            )
            if self._bounder:
                has_empty_rows = bool(self.trees) or self.data.has_long_rows
                batch = batch._replace(bounds=self._bounder.of(whole, has_empty_rows))
        else:
            batch = self._rows(step, own)
        if self._references is not None and (compared := batch.comparisons):
            first, second = self._references[:, compared.numbers]
            batch = batch._replace(comparisons=compared._replace(references=(first, second)))
        return (batch.grouped(self._width) if self._steps > 1 else batch,)

    def _rows(self, step: int, places: NDArray[np.int64]) -> Batch:
        if self._shards > 1:
            # Devices take the rows in turn, so that the empty ones are in the last micro-batches.
            shard, turn = np.divmod(places, self._all_rows // self._shards)
            places = turn * self._shards + shard
        batch = self.data.rows(step, places.tolist(), self.trees, self._is_joined)
        if self._labels is not None:
            return _with_labels(batch, self._labels)
        return self._stop.added_to(batch) if self._stop else batch


def _with_labels(batch: Batch, labels: NDArray[np.float32]) -> Batch:
    """`labels` are `[examples, some]`. Each example's are put at its last token, its one target."""
    assert batch.comparisons
    numbers = np.take_along_axis(batch.comparisons.numbers, batch.comparisons.slots, axis=1)
    own, weights = tuple(labels.T[:, numbers]), batch.is_last().astype(np.float32)
    return batch._replace(target_weights=weights, labels=own, comparisons=None)


class Ticket(NamedTuple):
    """A step's number, once for each shard of a batch's rows."""

    steps: Any

    def number(self) -> int:
        own = self.steps.addressable_data(0) if isinstance(self.steps, jax.Array) else self.steps
        return int(own[0])


class TicketLoader(Loader):
    """Keras reads ahead, so it gets tickets. Each becomes its batch when its step is due."""

    def __init__(self, source: BatchSource, model: keras.Model) -> None:
        super().__init__(source)
        self._model, self._distribution = model, model.backbone.distribution

    def __getitem__(self, index: int) -> tuple[Ticket]:
        return (Ticket(np.full(self._distribution.shape.shards("rows"), self.start + index)),)

    def redeem(self, step: int) -> Batch:
        batch = self.source.batch(step, self._model)
        if not isinstance(batch, Batch) or batch.target_ids is None:
            raise InputError(
                f"{type(self.source).__name__}.batch must give a kerasft.Batch with targets, as "
                f"batch_of does. Received: {type(batch).__name__}."
            )
        if isinstance(self.source, StreamedSteps):  # Each host has placed its own rows.
            return batch
        whole = self._distribution.replicated().backend_layout
        return batch.map(lambda x: jax.make_array_from_callback(x.shape, whole, x.__getitem__))
