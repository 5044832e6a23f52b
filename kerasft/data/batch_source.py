"""Where `fit` gets each step's batch."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kerasft._internal.errors import InputError
from kerasft.data.batch import NO_PICTURES, Batch
from kerasft.data.rows import build_batch
from kerasft.data.store import Tokens


class BatchSource:
    """Subclass this to make each step's batch yourself, from the model as it is then.

    Define `batch`, and `__len__` for the steps in an epoch. Every host must make the same batch.
    With `get_state` and `set_state`, as a callback has them, a `Checkpoint` resumes it.

    Attributes:
        shape: Set this to the batch size, the accumulation steps and the rows' length.

    Example:
        class OwnReplies(kerasft.BatchSource):
            shape = (2, 1, 64)

            def __len__(self):
                return 100

            def batch(self, step, model):
                replies = model.generate(prompts, temperature=1, seed=step, max_new_tokens=32)
                return self.batch_of(zip(prompts, replies))
    """

    shape: tuple[int, int, int]
    # The length of the encoder's longest rows, if there is an encoder.
    encoder_length = 0
    pictures = NO_PICTURES

    def __len__(self) -> int:
        raise NotImplementedError

    def batch(self, step: int, model: Any) -> Batch:
        """The batch of a step, counted from 0 across epochs. It is asked for once, just before."""
        raise NotImplementedError

    def batch_of(self, examples: Iterable[tuple[Sequence[int], Sequence[int]]]) -> Batch:
        """A row for each prompt and completion, as token ids. The completions are trained."""
        (size, steps, length), rows = self.shape, []
        for prompt, completion in examples:
            ids = np.array([*prompt, *completion], np.int32)
            rows.append([Tokens(ids, np.arange(len(ids)) >= max(len(prompt), 1))])
        longest = max((len(example) for (example,) in rows), default=0)
        if len(rows) > size * steps or longest > length:
            raise InputError(
                f"{type(self).__name__}.shape has room for {size * steps} examples of {length:,} "
                f"tokens. Received: {len(rows)}, of up to {longest:,}. Raise it, or give fewer."
            )
        batch = build_batch(rows + [[]] * (size * steps - len(rows)), length)
        return batch.grouped(size) if steps > 1 else batch

    @property
    def fingerprint(self) -> str:
        """A checkpoint resumes only from a source that has the same."""
        return hashlib.sha256(repr((type(self).__name__, self.shape)).encode()).hexdigest()[:16]
