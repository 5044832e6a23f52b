"""Decides whether a step computes its examples' common prefixes once, and in how long rows."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kerasft._internal.notices import notify
from kerasft.backbones.backbone import Backbone
from kerasft.data.dataset import Dataset
from kerasft.data.rows import Sharing
from kerasft.data.trees import Forest, Trees
from kerasft.planning import memory, search
from kerasft.training.planner import Planner
from kerasft.training.step import Step

# The choice is made on up to this many steps, or fewer if they hold this many examples.
_STEPS, _EXAMPLES = 12, 400
_LENGTHS = 12
# A gain that is smaller than this is within the error of the expected times.
_WORTHWHILE = 0.97
# Without sharing, this much more work is worth a notice.
_NOTEWORTHY = 0.8
# Each length is compiled apart, and must save this many seconds in an epoch.
_MOST_SHAPES, _COMPILING = 3, {"cpu": 15, "gpu": 120, "tpu": 120}

# For each length, the expected seconds of each sampled step.
_Seconds = dict[int, NDArray[np.float64]]


def choose(planner: Planner, data: Dataset, training: bool) -> Trees | None:
    """`None` keeps the data's own rows."""
    step = planner.step
    if not is_allowed(step):
        return None
    sharing = Sharing.WITHIN_EXAMPLES if step.objective.trains_prompts else Sharing.ALL
    sample = _sample(data)
    steps = [data.numbers(index) for index in sample]
    forests = [Forest([data.examples[n] for n in numbers], sharing) for numbers in steps]
    tokens = sum(int(data.examples.lengths[numbers].sum()) for numbers in steps)
    if (computed := sum(forest.tokens for forest in forests) / tokens) > _WORTHWHILE:
        return None
    if cause := obstacle(step, data.longest_example, training):
        if training and computed < _NOTEWORTHY:
            notify(
                f"Each example is computed whole, though {1 - computed:.0%} of a step's tokens "
                f"repeat another's prefix: {cause}."
            )
        return None
    plain = planner.plan(planner.workload(data.shape, 0, training, pictures=data.pictures))
    width, least = plain.split.mesh.shards("rows"), _longest_tree(data)
    offered = _lengths(plain, step.backbone, least, min(forest.longest for forest in forests))
    costs = _costs(plain, data, offered)
    seconds = {n: np.array([f.turns(n, width) for f in forests]) * costs[n] for n in costs}
    lengths, expected = _pick(seconds, least, _COMPILING[plain.hardware.platform] / len(data))
    share = np.mean([*map(data.share_of_shape, sample)]) if data.has_long_rows else 1
    if expected >= plain.seconds * share * _WORTHWHILE:
        return None
    if training:
        notify(
            "Prefixes that a step's examples share are computed once, in rows of "
            f"{' or '.join(f'{n:,}' for n in lengths)} tokens. That saves up to "
            f"{1 - computed:.0%} of the tokens."
        )
    most = _most_micro_batches(data, lengths[0], width)
    return Trees(width, most, {n: costs[n] for n in lengths}, sharing, computed)


def _pick(seconds: _Seconds, least: int, price: float) -> tuple[list[int], float]:
    """A length that holds any example, and shorter ones that save a step `price` seconds or more.

    Returns:
        The lengths in order, and a step's expected seconds.
    """
    chosen, expected = list[int](), math.inf
    for length in (length for length in seconds if length >= least):
        # A longer row takes more memory, so it must gain something too.
        if seconds[length].mean() < expected * _WORTHWHILE:
            chosen, expected = [length], seconds[length].mean()
    while 0 < len(chosen) < _MOST_SHAPES:
        so_far = np.min([seconds[length] for length in chosen], axis=0)
        shorter = (length for length in seconds if length <= chosen[0])
        mean, length = min((np.minimum(so_far, seconds[n]).mean(), n) for n in shorter)
        if mean > min(expected * _WORTHWHILE, expected - price):
            break
        chosen, expected = [*chosen, length], mean
    return sorted(chosen), expected


def _costs(plain: search.Plan, data: Dataset, lengths: list[int]) -> dict[int, float]:
    """A micro-batch's expected seconds, for the lengths that there is room for."""
    costs, width = {}, plain.split.mesh.shards("rows")
    room = max(plain.memory.total, memory.comfortable(plain.hardware))
    for length in lengths:
        most = _most_micro_batches(data, length, width)
        work = replace(plain.work, batch_size=width, accumulation_steps=most, length=length)
        plan = search.choose(replace(work, reach=data.shape[2]), plain.hardware)
        if plan.memory.total <= room:
            costs[length] = plan.seconds / most
    return costs


def _most_micro_batches(data: Dataset, length: int, width: int) -> int:
    """No two rows' examples would fit in one, which bounds the rows of any step."""
    return math.ceil((2 * math.prod(data.shape) // length + 1) / width)


def _longest_tree(data: Dataset) -> int:
    """A bound on the tokens that one example takes, when its two sides share their prefix."""
    lengths = data.examples.lengths
    looked_at, rest = np.split(np.argsort(lengths)[::-1], [_EXAMPLES])
    forest = Forest([data.examples[number] for number in looked_at], Sharing.WITHIN_EXAMPLES)
    return int(lengths[rest].max(initial=forest.longest))


def _sample(data: Dataset) -> list[int]:
    """Some steps from all over the first epoch, but for its short last one."""
    whole = max(len(data) - 1, 1)
    count = min(_STEPS, whole, math.ceil(_EXAMPLES * len(data) / len(data.examples)))
    return [index * whole // count for index in range(count)]


def _lengths(plain: search.Plan, backbone: Backbone, *least: int) -> list[int]:
    """From each of `least` to the tokens that a device may take at a time."""
    mesh, is_cpu = plain.split.mesh, plain.hardware.platform == "cpu"
    most, unit = search.most_tokens(plain.work, mesh, plain.hardware), 32 if is_cpu else 128
    if is_cpu:  # Past these, a row takes more memory and is no faster.
        most = min(most, max(search.CPU_TOKENS * mesh.sequence, 3 * max(least) // 2))
    spaced = np.geomspace(least, max(most, *least), _LENGTHS).ravel()
    lengths = {unit * math.ceil(round(length) / unit) for length in spaced}
    if is_cpu:
        # Attention's tiles are equal, and fill the processor's vectors only if they are whole.
        tile = plain.hardware.attention_tile
        return sorted({n + -n % tile * (n > 4 * tile) for n in lengths})
    # The kernel pads each device's stretch to whole tiles, which examples may as well fill.
    ring = mesh.size(mesh.ring(backbone.spec.kv_heads))
    return sorted({ring * backbone.kernel.padded_length(math.ceil(n / ring)) for n in lengths})


def _backbones(step: Step) -> list[Backbone]:
    return [step.backbone, *(model.backbone for model in step.objective.frozen_models())]


def is_allowed(step: Step) -> bool:
    stacks = (stack for backbone in _backbones(step) for stack in backbone.stacks())
    can = all(mixer.supports_prefix_sharing for stack in stacks for mixer in stack.mixers())
    return can and step.options.share_prefixes and step.objective.takes_trees


def obstacle(step: Step, longest: int, training: bool) -> str | None:
    """Why examples of up to `longest` tokens could not share without changing the loss."""
    spec, lora = step.backbone.spec, step.backbone.lora
    if training and step.objective.applies_dropout:
        if spec.has_dropout or (lora and lora.dropout):
            return "dropout differs from one example to the next"
        if step.options.neftune_noise_alpha:
            return "NEFTune's noise differs from one example to the next"
    for spec in (backbone.spec for backbone in _backbones(step)):
        if (window := min(filter(None, spec.windows), default=longest)) < longest:
            return f"the longest example is longer than the sliding window of {window:,}"
        if 0 < spec.long_after < longest:
            return f"positions are encoded otherwise in examples of over {spec.long_after:,} tokens"
    return None
