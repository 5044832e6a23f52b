"""Fits examples to a row's length, and counts everything that is cut or left out on the way."""

from dataclasses import dataclass

import numpy as np

from kerasft.data.selection import Selection
from kerasft.notices import count


@dataclass(frozen=True)
class Losses:
    cut_examples: int
    cut_tokens: int
    split_texts: int
    # Examples whose every target lay past the cut, and those that never had one.
    dropped_by_cut: int
    without_target: int

    def describe(self, max_length: int) -> list[str]:
        limit = f"max_length ({max_length:,} tokens)"
        lines = [
            (self.cut_examples, f"at {limit}, losing {count(self.cut_tokens, 'token')}", "Cut"),
            (self.dropped_by_cut, f"whose reply starts past {limit}", "Dropped"),
            (self.without_target, "with nothing to train on", "Dropped"),
            (self.split_texts, f"into pieces of {limit}, losing nothing", "Split"),
        ]
        return [f"{verb} {count(n, 'example')} {rest}." for n, rest, verb in lines if n]


def split_texts(records: Selection, max_length: int) -> Selection:
    """Pieces overlap by one token, so that each token is still a target exactly once."""
    table, stride = records.table, max_length - 1
    is_long = table["is_text"] & (table["length"] > max_length) & (table["targets"] > 0)
    if not is_long.any():
        return records
    pieces = np.where(is_long, (table["length"] - 2) // stride + 1, 1)
    table, is_piece = np.repeat(table, pieces), np.repeat(is_long, pieces)
    skipped = (np.arange(len(table)) - np.repeat(pieces.cumsum() - pieces, pieces)) * stride
    table["start"] += skipped
    table["length"][is_piece] = np.minimum(table["length"] - skipped, max_length)[is_piece]
    table["targets"][is_piece], table["first_target"][is_piece] = table["length"][is_piece] - 1, 1
    return Selection(records.stores, table)


def fit(records: Selection, max_length: int) -> tuple[Selection, Losses]:
    """Splits long texts, cuts long chats, and drops what has no target left."""
    usable = records.where(records.table["targets"] > 0)
    is_long, is_text = usable.lengths > max_length, usable.table["is_text"]
    is_dropped = is_long & ~is_text & (usable.table["first_target"] >= max_length)
    examples = split_texts(usable.where(~is_dropped), max_length)
    cut = np.flatnonzero(examples.lengths > max_length)
    cut_tokens = int((examples.lengths[cut] - max_length).sum())
    examples.table["length"][cut] = max_length
    examples.table["targets"][cut] = [each.trained.sum() for each in examples.where(cut)]
    split, dropped = int((is_long & is_text).sum()), int(is_dropped.sum())
    return examples, Losses(len(cut), cut_tokens, split, dropped, len(records) - len(usable))
