"""What a run reports, and the timing that all systems share."""

import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

BATCH_SIZES = (1, 8, 64)
UNEVEN_BATCH_SIZE = 8


@dataclass
class Result:
    # By the wall clock: when the process began, and when its model was loaded.
    started: float = 0
    ready: float = 0
    # When each step ended, and the examples' own tokens up to then, or GRPO's completions.
    steps: list[tuple[float, int]] = field(default_factory=list)
    # The share of those tokens that the system computes.
    computed: float = 1
    # For each of `BATCH_SIZES` and for uneven replies, the seconds of a call and its new tokens.
    seconds: list[float] = field(default_factory=list)
    replies: list[list[list[int]]] = field(default_factory=list)
    peak_gib: float = 0
    loss: float = 0
    flops: float = 0


def time_decoding(generate: Callable[..., list[list[int]]], job: dict[str, Any]) -> Result:
    """A call reads the prompts too. The first of each kind, which may compile, is not timed.

    `generate` takes the prompts, the batch size, and whether a reply stops at its end token.
    """
    result, calls = Result(), [(job["prompts"][:size], size, False) for size in BATCH_SIZES]
    for call in *calls, (job["uneven"], UNEVEN_BATCH_SIZE, True):
        generate(*call)
        start = time.perf_counter()
        result.replies.append(generate(*call))
        result.seconds.append(time.perf_counter() - start)
    return result


def time_products(product_of: Callable[[Any, Any], Callable[[], Any]]) -> Result:
    """The best rate of a large float32 matrix product."""
    size = 2048
    product = product_of(*np.random.default_rng(0).standard_normal((2, size, size), np.float32))
    return Result(flops=2 * size**3 / min(timeit.repeat(product, number=1, repeat=10)))
