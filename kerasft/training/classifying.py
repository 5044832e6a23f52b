"""A classifier's logits for any number of examples, which are packed into rows of a few lengths."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from kerasft.backbones.backbone import Backbone
from kerasft.data import packing
from kerasft.data.batch import Batch
from kerasft.data.rows import build_batch
from kerasft.data.store import Tokens
from kerasft.distribution import hosts
from kerasft.modeling.classifier import ClassifierHead
from kerasft.modeling.weights import Values
from kerasft.ops import compiling
from kerasft.planning import budget

# By whether it is an accelerator, the tokens that a device takes at a time.
_ROW = {False: 512, True: 4096}
_SHORTEST = 64


class Classifier:
    def __init__(self, backbone: Backbone, head: ClassifierHead) -> None:
        self._backbone, self._head = backbone, head
        self._run = jax.jit(self._logits, compiler_options=compiling.options())

    def __call__(self, examples: Sequence[Tokens]) -> NDArray[np.float32]:
        backbone, lengths = self._backbone, np.array([len(each) for each in examples])
        backbone.spec.require_length(int(lengths.max()))
        backbone.spec.require_token(max(int(each.ids.max()) for each in examples))
        values = {weight.key: weight.value for weight in (*backbone.weights, *self._head.weights)}
        usual = min(_ROW[backbone.hardware.is_accelerator], max(int(lengths.sum()), _SHORTEST))
        # A long example gets a longer row, and the others do not.
        needed = 2 ** np.ceil(np.log2(np.maximum(lengths, usual))).astype(int)
        logits = np.zeros((len(examples), self._head.outputs), np.float32)
        width = backbone.distribution.shape.shards("rows")
        for length in np.unique(needed).tolist():
            own = np.flatnonzero(needed == length)
            packed = packing.pack_tightly(lengths[own], length, seed=0)
            for first in range(0, len(packed), width):
                rows = [
                    own[packed[n]] if n < len(packed) else own[:0]
                    for n in range(first, first + width)
                ]
                batch = build_batch([[examples[number] for number in row] for row in rows], length)
                with budget.explaining(lambda: None, "Shorten the longest text."):
                    logits[np.concatenate(rows)] = hosts.fetch(self._run(values, batch))[
                        batch.is_last()
                    ]
        return logits

    def _logits(self, values: Values, batch: Batch) -> Array:
        scope = self._backbone.scope(values)
        with self._backbone.precision():
            return self._head.at_ends(self._backbone.hidden(scope, batch)[0], scope, batch)
