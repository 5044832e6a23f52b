"""Teaches an adapter to stop where its base does.

PEFT takes its stop tokens from the base, and never reads an adapter's. A base model often lacks
the token that ends its template's turns, so an adapter learns to write the base's own after that.
"""

from typing import NamedTuple

import numpy as np

from kerasft._internal.notices import notify, warn
from kerasft.data.batch import Batch
from kerasft.data.dataset import Dataset
from kerasft.data.tokenizer import Tokenizer
from kerasft.saving.origin import Origin


class Stop(NamedTuple):
    # The tokens that end a reply and do not stop the base, and one that does.
    end_ids: list[int]
    stop_id: int

    def added_to(self, batch: Batch) -> Batch:
        """Gives a reply's last token a target, where it has none. The inputs stay as they are."""
        targets, weights = batch.target_ids, batch.target_weights
        before_end = np.isin(targets, self.end_ids) & (weights > 0)
        at_end = np.roll(before_end, 1, axis=-1) & (weights == 0) & batch.padding_mask
        return batch._replace(
            target_ids=np.where(at_end, self.stop_id, targets),
            target_weights=np.where(at_end, 1, weights),
        )


def for_adapter(
    origin: Origin, tokenizer: Tokenizer | None, data: Dataset, learns_targets: bool
) -> Stop | None:
    if not tokenizer or not origin.learns_stop_token or data.corpus.kind != "demos":
        return None
    stops = [i for i in origin.stop_ids(None) if tokenizer.decode([i])]
    ends = [i for i in tokenizer.end_ids() if i in data.added_targets and i not in stops]
    if not (stops and ends):
        return None
    if not learns_targets:
        warn(
            f"The base model does not stop at {tokenizer.decode(ends[:1])}, and distillation "
            "cannot teach an adapter to. kerasft and a merged export stop there. With PEFT, give "
            f"generate eos_token_id={[*stops, *ends]}."
        )
        return None
    notify(
        f"The base model does not stop at {tokenizer.decode(ends[:1])}, so the adapter also "
        f"learns to write {tokenizer.decode(stops[:1])} after it."
    )
    return Stop(ends, stops[0])
