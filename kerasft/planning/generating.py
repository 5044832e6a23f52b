"""The rows and the memory of a step that begins by writing its own examples."""

import math
from typing import NamedTuple

from kerasft.distribution.rules import MeshShape
from kerasft.planning.hardware import Hardware
from kerasft.planning.workload import Workload

# By whether it is an accelerator: the tokens that a row to train on is filled to, what its length
# is a multiple of, and the replies that a device decodes together.
_ROW, _UNIT, _REPLIES = {False: 512, True: 2048}, {False: 32, True: 128}, {False: 64, True: 256}
# Beside the cache is a copy that it is refilled from, or grows into.
_CACHES, _ARRAYS_OF_LOGITS = 2, 4


class Sizes(NamedTuple):
    """The most that a step has of each."""

    prompt: int
    completion: int
    completions: int
    # Of each prompt.
    group: int = 1

    def shape(self, hardware: Hardware) -> tuple[int, int, int]:
        """A row a device, as many micro-batches as may be needed, and the rows' length.

        A row holds a prompt once, and is long enough that this takes a small share of it.
        """
        longest, unit = self.prompt + self.completion, _UNIT[hardware.is_accelerator]
        shared = min(4 * self.prompt, self.prompt + self.group * self.completion)
        wanted = min(max(_ROW[hardware.is_accelerator], shared), self.completions * longest)
        length = unit * math.ceil(max(longest, wanted) / unit)
        rows = math.ceil(self.completions / (length // longest))
        return hardware.devices, math.ceil(rows / hardware.devices), length

    @property
    def cached(self) -> tuple[int, int]:
        """As `Workload.generated` has it."""
        return self.completions, self.prompt + self.completion


def at_once(work: Workload, mesh: MeshShape, hardware: Hardware, room: float) -> tuple[int, float]:
    """How many replies are decoded together within `room` bytes a device, and their bytes."""
    assert work.generated
    (replies, tokens), shards = work.generated, mesh.shards("rows")
    cache = sum(
        s.depth * m.cache_bytes(tokens, work.itemsize) for s in work.stacks for m in s.mixers()
    )
    heads = 1 if work.spec.kv_heads % mesh.tensor else mesh.tensor
    each = (
        _CACHES * cache / heads / mesh.sequence + _ARRAYS_OF_LOGITS * 4 * work.spec.vocabulary_size
    )
    rows = min(
        1 << (math.ceil(replies / shards) - 1).bit_length(), _REPLIES[hardware.is_accelerator]
    )
    while rows > 1 and rows * each > room:
        rows //= 2
    return rows * shards, rows * each
