"""Finds each batch's `Bounds`, from a few values only, since each is compiled apart.

They depend on the data and the step alone. So all hosts, and a resumed run, choose alike.
"""

import math
from collections.abc import Iterable

import jax
import numpy as np

from kerasft._internal import private_keras
from kerasft.data.batch import Batch
from kerasft.ops.bounds import Bounds

jax.tree_util.register_static(Bounds)
private_keras.register_static(Bounds)

_REACH_UNIT = 512
# A bound on the targets that is above this share of a row saves less than it takes to compile.
_WORTHWHILE = 0.75


class Bounder:
    """Batches are a whole step's, `[rows, length]`, in the order of their `shards`.

    Args:
        sample: Some of the batches, from which the usual share of targets is taken.
        longest: The tokens of the data's longest example.
    """

    def __init__(self, sample: Iterable[Batch], longest: int, shards: int) -> None:
        share = max(_most_targets(batch) / batch.token_ids.shape[1] for batch in sample)
        self._share, self._shards = math.ceil(8 * share) / 8, shards
        self._reach = _REACH_UNIT * math.ceil(longest / _REACH_UNIT)

    def of(self, batch: Batch, has_empty_rows: bool) -> Bounds:
        """Without `has_empty_rows`, only an epoch's last step has any, which is not worth one."""
        length, is_tree = batch.token_ids.shape[1], batch.copies is not None
        targets = math.ceil(self._share * length)
        is_usual = self._share <= _WORTHWHILE and _most_targets(batch) <= targets
        return Bounds(
            targets if is_usual else None,
            self._reach if self._reach < length and not is_tree else None,
            filled_rows(batch, self._shards, is_tree) if has_empty_rows else None,
        )


def filled_rows(batch: Batch, shards: int, vary_little: bool) -> int:
    """A shard's most, rounded up: by under a quarter if they vary little, and else by doubling."""
    filled = batch.padding_mask.any(1).reshape(shards, -1)
    rows = int((filled * np.arange(1, filled.shape[1] + 1)).max(initial=1))
    unit = 1 << max((rows - 1).bit_length() - 3 * vary_little, 0)
    return min(unit * math.ceil(rows / unit), filled.shape[1])


def _most_targets(batch: Batch) -> int:
    return int(np.count_nonzero(batch.target_weights, axis=1).max(initial=1))
