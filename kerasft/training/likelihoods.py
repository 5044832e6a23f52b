"""The log-probabilities of continuations. Those with a context in common compute it once."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from kerasft.data import packing
from kerasft.data.batch import Batch
from kerasft.data.framing import Framing
from kerasft.data.rows import Sharing, stem
from kerasft.data.store import Tokens
from kerasft.data.trees import Forest
from kerasft.distribution import hosts
from kerasft.modeling.heads import Logits
from kerasft.modeling.weights import Values
from kerasft.ops import compiling
from kerasft.planning.workload import Split
from kerasft.training import prefixes
from kerasft.training.planner import Planner
from kerasft.training.step import Step

# The tokens in a row, unless an example needs more; and those on each device at a time.
_ROW, _ON_A_DEVICE, _UNIT = 1024, 4096, 128
# How many examples are fitted into rows together. The time for that grows with their square.
_NEIGHBOURS = 512


class Likelihood(NamedTuple):
    log_probability: float
    # Whether greedy decoding would give that continuation.
    is_greedy: bool


class Scorer:
    """Keeps its compiled programs from one call to the next."""

    def __init__(self, step: Step, framing: Framing) -> None:
        self._step, self._framing = step, framing
        self._run = jax.jit(self._sums, static_argnums=2, compiler_options=compiling.options())

    def __call__(
        self,
        pairs: Sequence[tuple[Sequence[int], Sequence[int]]],
        advance: Callable[[int], object] = int,
    ) -> list[Likelihood]:
        """Takes the ids of contexts and continuations. `advance` counts those that are done."""
        given = [(tuple(context), tuple(continuation)) for context, continuation in pairs]
        distinct = [pair for pair in dict.fromkeys(given) if pair[1]]
        examples = [self._framing.example(*pair) for pair in distinct]
        hosts.require_same({"the examples' checksum": hash(tuple(distinct))})
        advance(len(given) - len(distinct))
        found = {}
        for numbers, (losses, hits) in self._score(examples) if examples else ():
            for number, loss, hit in zip(numbers, losses.tolist(), hits.tolist(), strict=False):
                found[distinct[number]] = Likelihood(-loss, hit == len(distinct[number][1]))
            advance(len(numbers))
        return [found.get(pair, Likelihood(0.0, True)) for pair in given]

    def _score(self, examples: list[Tokens]) -> Iterator[tuple[list[int], NDArray[np.float32]]]:
        step, distribution = self._step, self._step.backbone.distribution
        sizes = np.array([self._framing.lengths_of(example) for example in examples]).T
        may_share = len(sizes) == 1 and prefixes.is_allowed(step)
        shares = may_share and not prefixes.obstacle(step, int(sizes.max()), training=False)
        shards, longest = distribution.shape.shards("rows"), sizes.max(1)
        # Room beside the longest context, for its other continuations.
        wanted = np.maximum(np.minimum(_ROW, sizes.sum(1) / shards), longest * (1 + shares / 4))
        lengths = [_UNIT * math.ceil(each / _UNIT) for each in wanted]
        rows = _as_trees(examples, lengths[0]) if shares else _packed(sizes, max(lengths))
        lengths = lengths if shares else [max(lengths)] * len(lengths)
        width = shards * max(min(_ON_A_DEVICE // lengths[-1], math.ceil(len(rows) / shards)), 1)
        values, split = {weight.key: weight.value for weight in step.weights()}, None
        whole = distribution.replicated().backend_layout
        for start in range(0, len(rows), width):
            own = [*rows[start : start + width], *[[]] * width][:width]
            laid = [[examples[number] for number in row] for row in own]
            batch = self._framing.batch(laid, lengths, Sharing.ALL if shares else Sharing.NONE)
            batch = _numbered(batch, [int(each.trained.sum()) for row in laid for each in row])
            split = split or Planner(step).for_batch(batch, training=False).split
            batch = batch.map(lambda x: jax.make_array_from_callback(x.shape, whole, x.__getitem__))
            yield [n for row in own for n in row], hosts.fetch(self._run(values, batch, split))

    def _sums(self, values: Values, batch: Batch, split: Split) -> Array:
        """`[2, places]`: for each of the batch's examples, its loss and its greedy tokens."""

        def by_example(logits: Logits, micro: Batch) -> Array:
            assert micro.labels
            terms = jnp.stack(logits.token_losses(micro.target_weights)).reshape(2, -1)
            return jnp.zeros((2, batch.token_ids.size)).at[:, micro.labels[0].ravel()].add(terms)

        return self._step.forward(values, batch, split, by_example)


def _numbered(batch: Batch, targets: list[int]) -> Batch:
    """Labels each target with its example's number. Even in a tree, they lie in that order."""
    numbers = np.zeros_like(batch.token_ids)
    numbers[batch.target_weights > 0] = np.repeat(np.arange(len(targets)), targets)
    return batch._replace(labels=(numbers,))


def _packed(sizes: NDArray[np.int64], length: int) -> list[list[int]]:
    rows = packing.pack(sizes, length, shuffle=True, seed=0)
    return [rows[row] for row in range(len(rows))]


def _as_trees(examples: list[Tokens], length: int) -> list[list[int]]:
    order, rows = sorted(range(len(examples)), key=lambda n: stem(examples[n]).tobytes()), []
    for start in range(0, len(order), _NEIGHBOURS):
        own = order[start : start + _NEIGHBOURS]
        forest = Forest([examples[number] for number in own], Sharing.ALL)
        rows += [[own[index] for index in row] for row in forest.rows(length)]
    return rows
