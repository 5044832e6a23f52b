"""Reads rotary settings, in the spelling of transformers 4 or 5, into frequencies."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerasft.families.config import Config
from kerasft.modeling.settings import Rotary, RotarySource

Frequencies = NDArray[np.float32]
LAYER_TYPES = ("full_attention", "sliding_attention")


def rope_section(config: Config) -> Config:
    """As in transformers, the older key wins when a config has both."""
    return config.section(
        "rope_scaling" if config.fields.get("rope_scaling") else "rope_parameters"
    )


def with_default_rope(config: Config, rope: Mapping[str, Any]) -> Config:
    return config if rope_section(config).fields else config.replacing(rope_parameters=rope)


def ropes_by_type(config: Config) -> list[Mapping[str, Any]]:
    """The settings of the blocks without a window, and of those with one."""
    ropes = config.section("rope_parameters")
    if ropes.fields.keys() - set(LAYER_TYPES):
        config.refuse("rope_parameters", f"Expected an object for each of {', '.join(LAYER_TYPES)}")
    return [ropes.section(name).fields for name in LAYER_TYPES]


def score_growth(config: Config) -> float:
    """What DeepSeek multiplies all attention's scores by, under YaRN."""
    rope = rope_section(config)
    weight = rope.get("mscale_all_dim", 0.0)
    return _sharpening(rope.positive("factor"), weight) ** 2 if weight else 1.0


def _sharpening(factor: float, weight: float) -> float:
    return 1 + weight * math.log(max(factor, 1)) / 10


def read_rotary(
    config: Config, head_dim: int, context_length: int, theta: float, may_be_partial: bool = False
) -> Rotary:
    """`theta` is the default base. Only some families can rotate a part of each head."""
    rope = rope_section(config)
    config.require_default("rope_interleaved", False)
    for name, value in rope.fields.items():
        if isinstance(value, dict):
            rope.require_default(name)
    key = "rope_type" if "rope_type" in rope.fields else "type"
    kind = rope.get(key, "default")
    for section in () if may_be_partial or kind == "proportional" else (config, rope):
        section.require_default("partial_rotary_factor", 1)
    share = rope.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 1.0))
    size = head_dim if kind == "proportional" else int(head_dim * share)
    if size % 2 or not 0 < size <= head_dim:
        config.refuse("head_dim", f"Rotary positions need an even part of it, and have {size}")

    theta = rope.positive("rope_theta", config.positive("rope_theta", theta))
    # Rounded as transformers rounds, since an error here grows with the position.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    periods = (theta ** exponents.astype(np.float64)).astype(np.float32)
    name = "original_max_position_embeddings"
    original, plain = config.size(name, rope.size(name, context_length)), np.reciprocal(periods)
    rotary = Rotary(_floats(plain))
    match kind:
        case "proportional":  # Only the fastest pairs of a whole head turn.
            turns = np.arange(len(plain)) < share * head_dim // 2
            rotary = Rotary(_floats(plain * turns / np.float32(rope.positive("factor", 1.0))))
        case "linear":
            rotary = Rotary(_floats(plain / rope.positive("factor")))
        case "llama3":
            rotary = Rotary(_floats(_llama3(plain, rope, original)))
        case "yarn":
            rotary = _yarn(periods, rope, theta, original, context_length)
        case "longrope":
            rotary = _longrope(periods, rope, original, context_length)
        case _ if kind != "default":
            known = "default, linear, llama3, yarn, longrope and proportional"
            rope.refuse(key, f"kerasft implements {known}")
    factor = 1.0 if kind == "default" else rope.positive("factor", context_length / original)
    return replace(rotary, source=RotarySource(kind, float(theta), float(factor), original))


def _floats(frequencies: NDArray[np.floating]) -> tuple[float, ...]:
    return tuple(frequencies.astype(np.float32).tolist())


def _llama3(frequencies: Frequencies, rope: Config, original: int) -> Frequencies:
    """Slows the features that turned rarely within the original context, and blends between."""
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    turns = original * frequencies / (2 * np.pi)
    unscaled = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns > low
    share = unscaled + (1 - unscaled) / rope.positive("factor")
    return np.asarray(frequencies * share, np.float32)


def _yarn(periods: Frequencies, rope: Config, theta: float, original: int, context: int) -> Rotary:
    """As `_llama3`, but it blends by the feature's index, and sharpens the attention."""
    factor, pairs = rope.positive("factor", context / original), len(periods)

    def index_with(turns: float) -> float:
        return pairs * math.log(original / (2 * math.pi * turns), theta)

    sharpening = functools.partial(_sharpening, factor)
    low = index_with(rope.get("beta_fast", 0.0) or 32)
    high = index_with(rope.get("beta_slow", 0.0) or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
    own, shared = rope.get("mscale", 0.0), rope.get("mscale_all_dim", 0.0)
    scale = sharpening(own) / sharpening(shared) if own and shared else sharpening(1)
    frequencies = slowed / (factor * periods) + (1 - slowed) / periods
    return Rotary(_floats(frequencies), rope.positive("attention_factor", scale))


def _longrope(periods: Frequencies, rope: Config, original: int, context: int) -> Rotary:
    """Each feature has its own factor: one for short examples, and another for long ones."""

    def frequencies(name: str) -> tuple[float, ...]:
        factors = np.array(rope.items(name, [0.0] * len(periods)), np.float32)
        if not (factors > 0).all():
            rope.refuse(name, f"Expected {len(periods)} numbers above 0")
        return _floats(1 / (factors * periods))

    factor = max(rope.positive("factor", context / original), 1)
    scale = rope.positive("attention_factor", math.sqrt(1 + math.log(factor, original)))
    return Rotary(frequencies("short_factor"), scale, frequencies("long_factor"), original)
