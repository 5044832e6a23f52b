"""Decides whether a step computes its examples' common starts once, and in rows of what length."""

import math
from dataclasses import replace

import numpy as np

from kerasft.data.dataset import Dataset
from kerasft.data.rows import Sharing
from kerasft.data.trees import Forest, Trees
from kerasft.models.step import Step
from kerasft.notices import notify
from kerasft.planning import search

# The choice is made on up to this many steps, or fewer if they hold this many examples.
_STEPS, _EXAMPLES = 12, 400
_LENGTHS = 12
# A gain that is smaller than this is within the error of the expected times.
_WORTHWHILE = 0.97
# Without sharing, this much more work is worth a notice.
_NOTEWORTHY = 0.8


def choose(step: Step, data: Dataset, training: bool) -> Trees | None:
    """`None` keeps the data's own rows."""
    if not step.share_prefixes:
        return None
    sharing = Sharing.WITHIN_EXAMPLES if step.objective.trains_prompts else Sharing.ALL
    steps = _sample(data)
    forests = [Forest([data.examples[n] for n in numbers], sharing) for numbers in steps]
    tokens = sum(int(data.examples.lengths[numbers].sum()) for numbers in steps)
    if (computed := sum(forest.tokens for forest in forests) / tokens) > _WORTHWHILE:
        return None
    if obstacle := _obstacle(step, data, training):
        if training and computed < _NOTEWORTHY:
            notify(
                f"Each example is computed whole, though {1 - computed:.0%} of a step's tokens "
                f"repeat another's start: {obstacle}."
            )
        return None
    plain = step.make_plan(data.shape, training)
    best, seconds = None, plain.seconds * _WORTHWHILE
    width = plain.split.mesh.shards("rows")
    room = max(plain.memory.total, search.comfortable(plain.hardware))
    for length in _lengths(plain, data):
        # No two rows' examples would fit in one, which bounds the rows of any step.
        most = math.ceil((2 * math.prod(data.shape) // length + 1) / width)
        work = replace(plain.work, batch_size=width, accumulation_steps=most, length=length)
        plan = search.choose(replace(work, reach=data.shape[2]), plain.hardware)
        used = np.mean([math.ceil(len(forest.rows(length)) / width) for forest in forests])
        expected = plan.seconds * used / most
        if expected < seconds and plan.memory.total <= room:
            # A longer row takes more memory, so it must gain something too.
            best, seconds = Trees(width, most, length, sharing, computed), expected * 0.99
    if best and training:
        notify(
            f"Starts that a step's examples share are computed once, in rows of {best.length:,} "
            f"tokens. That saves up to {1 - computed:.0%} of the tokens."
        )
    return best


def _sample(data: Dataset) -> list[list[int]]:
    """The examples of some steps from all over the first epoch, but for its short last one."""
    whole = max(len(data) - 1, 1)
    count = min(_STEPS, whole, math.ceil(_EXAMPLES * len(data) / len(data.examples)))
    return [data.numbers(index * whole // count) for index in range(count)]


def _lengths(plain: search.Plan, data: Dataset) -> list[int]:
    """From what holds any example, to the tokens that a device may take at a time."""
    split, unit = plain.split, 32 if plain.hardware.platform == "cpu" else 128
    most = search.most_tokens(plain.work, split.mesh, plain.hardware)
    least = int(data.examples.lengths.max())
    lengths = np.geomspace(least, max(most, least), _LENGTHS)
    return sorted({unit * math.ceil(round(length) / unit) for length in lengths})


def _obstacle(step: Step, data: Dataset, training: bool) -> str | None:
    backbone, longest = step.backbone, data.longest_example
    spec, lora = backbone.spec, backbone.lora
    if training and step.objective.kind == "demos":
        if spec.embedding_dropout or spec.residual_dropout or (lora and lora.dropout):
            return "dropout differs from one example to the next"
        if step.neftune_noise_alpha:
            return "NEFTune's noise differs from one example to the next"
    if not backbone.kernel.takes_trees:
        return f"{backbone.kernel.name} attention cannot show one token to two examples"
    if (window := min(filter(None, spec.windows), default=longest)) < longest:
        return f"the longest example is longer than the sliding window of {window:,}"
    if 0 < spec.long_after < longest:
        return f"positions are encoded otherwise in examples of over {spec.long_after:,} tokens"
    return None
