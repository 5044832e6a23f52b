"""What the batch sources of generated examples share: one shape of batch, filled as needed."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from numpy.typing import NDArray

from kerasft.data.batch import Batch
from kerasft.data.dataset import Dataset, Derived
from kerasft.data.pictures import batching
from kerasft.data.rows import Sharing, build_batch, places_of
from kerasft.data.store import Tokens
from kerasft.data.trees import Forest
from kerasft.generation.sampling import Sampling
from kerasft.ops.bounds import Bounds
from kerasft.planning import generating
from kerasft.training import bounding, prefixes
from kerasft.training.planner import Planner


class LaidOut(NamedTuple):
    """A step's filled rows come first. A row's number is its seed, wherever it is then dealt."""

    batch: Batch
    # For each target, in the order of the examples: its row and position, and its example's slot.
    targets: tuple[NDArray[np.int64], NDArray[np.int64]]
    slots: NDArray[np.int64]

    def spread(self, values: Any, dtype: Any = np.float32) -> NDArray[Any]:
        """From a value for each target to an array of the batch's shape."""
        spread = np.zeros(self.batch.token_ids.shape, dtype)
        spread[self.targets] = values
        return spread


class Rollouts(Derived):
    """Its `shape` follows the devices. What is learned does not."""

    def __init__(
        self, model: keras.Model, planner: Planner, data: Dataset, sizes: generating.Sizes
    ) -> None:
        super().__init__(data)
        self._model, self._planner, self._sizes = model, planner, sizes
        self.shape, planner.generated = sizes.shape(model.backbone.hardware), sizes.cached

    def sampling(self, step: int, temperature: float) -> Sampling:
        draw = np.random.default_rng([self.dataset.seed, step, 2])
        return Sampling(temperature, seed=int(draw.integers(2**31)))

    def laid_out(self, examples: Sequence[Tokens]) -> LaidOut:
        (width, steps, length), step = self.shape, self._planner.step
        shares = prefixes.is_allowed(step) and not prefixes.obstacle(
            step, sum(self._sizes[:2]), True
        )
        sharing = Sharing.ALL if shares else Sharing.NONE
        numbers = Forest(examples, sharing).rows(length)
        rows = [[examples[number] for number in row] for row in numbers]
        found = zip(itertools.chain(*numbers), places_of(rows, sharing), strict=True)
        by_example = [own for _, own in sorted(found, key=lambda pair: pair[0])]
        row, position, slot = np.concatenate(by_example, axis=1)
        batch = build_batch(rows + [[]] * (width * steps - len(rows)), length, sharing)
        return LaidOut(batch, (row, position), slot)

    def dealt(self, batch: Batch) -> Batch:
        """Devices take the rows in turn, so that the empty ones are in the last micro-batches."""
        backbone, rows = self._model.backbone, math.prod(self.shape[:2])
        shards = backbone.distribution.shape.shards("rows")
        batch = batch.map(lambda x: x[np.arange(rows).reshape(-1, shards).T.ravel()])
        batch = batching.attached(batch)
        if backbone.hardware.is_accelerator:
            batch = batch._replace(bounds=Bounds(rows=bounding.filled_rows(batch, shards, True)))
        return batch.grouped(self.shape[0])
