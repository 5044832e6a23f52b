"""The settings that are chosen from the data. None of them depends on the devices."""

import math

from kerasft.data.corpus import Corpus

LONGEST_ROW = 2048
_PACKED_ROW = 512
LARGEST_BATCH = 8
_STEPS_PER_EPOCH = 32


def row_length(corpus: Corpus, context_length: int | None) -> int:
    """Holds the longest example, and several short ones if the data is plentiful.

    Past the longest usual row, a text is split, and any other example gets a longer row.
    """
    records = corpus.records
    lengths = corpus.framing.sequence_lengths(records)
    plentiful = min(_PACKED_ROW, _power_of_two_below(int(lengths.sum()) / _STEPS_PER_EPOCH))
    texts = records.lengths[records.table["is_text"]]
    longest = int(max(lengths[lengths <= LONGEST_ROW].max(initial=2), texts.max(initial=2)))
    # Accelerators work in blocks of 128; below that, short rows give a small file more steps.
    holds_all = 128 * math.ceil(longest / 128) if longest > 64 else 2 ** (longest - 1).bit_length()
    return min(max(holds_all, plentiful), LONGEST_ROW, context_length or LONGEST_ROW)


def streamed_row_length(sample: Corpus, context_length: int | None) -> int:
    """A stream is plentiful, however small its sample."""
    return max(row_length(sample, context_length), min(_PACKED_ROW, context_length or _PACKED_ROW))


def batch_size(rows: int, accumulation_steps: int) -> int:
    return min(LARGEST_BATCH, _power_of_two_below(rows / accumulation_steps / _STEPS_PER_EPOCH))


def epochs(steps_per_epoch: int) -> int:
    """Up to three epochs to reach 60 steps, and as many as it takes to reach 20."""
    return max(min(3, math.ceil(60 / steps_per_epoch)), math.ceil(20 / steps_per_epoch))


def _power_of_two_below(number: float) -> int:
    return int(2 ** math.floor(math.log2(max(number, 1))))
