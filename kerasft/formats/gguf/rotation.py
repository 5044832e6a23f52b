"""Rotary positions, in one of the forms that llama.cpp has for them."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerasft.families.config import Config
from kerasft.families.rotary import read_rotary
from kerasft.families.spec import Spec
from kerasft.formats.gguf.architectures import Architecture, Keys
from kerasft.modeling.settings import Rotary

# Divides the frequency of a pair of features that does not turn.
_STILL = 1e30


class Rotation(NamedTuple):
    keys: Keys
    # What divides each frequency, by the tensor's name.
    factors: dict[str, NDArray[Any]]
    is_held: bool = True


def rotation_of(spec: Spec, architecture: Architecture) -> Rotation:
    windows = spec.windows if architecture.has_windows and spec.windows else [None] * spec.depth
    kinds = {bool(w): rotary for w, rotary in zip(windows, spec.rotaries, strict=False) if rotary}
    if not kinds:
        return Rotation({}, {})
    found = _rotation(far := kinds.get(False) or kinds[True], architecture)
    if (near := kinds.get(True)) is None:
        return found
    keys = found.keys | {"rope.freq_base_swa": near.source.base}
    if architecture.name in ("gemma2", "gpt-oss"):  # All their blocks turn alike.
        return found._replace(keys=keys)
    is_plain = _is(near, "default") and math.isclose(
        keys["rope.scaling.attn_factor"], 1, abs_tol=1e-4
    )
    is_held = is_plain and (architecture.name != "olmo2" or near.source.base == far.source.base)
    return Rotation(keys, found.factors, found.is_held and is_held)


def _rotation(rotary: Rotary, architecture: Architecture) -> Rotation:
    kind, base, factor, original = rotary.source
    keys: Keys = {"rope.dimension_count": 2 * len(rotary.frequencies), "rope.freq_base": base}
    keys["rope.scaling.attn_factor"] = rotary.scale
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = original
    if _is(rotary, "default"):
        return Rotation(keys, {})
    # llama.cpp always rounds where YaRN's blend begins and ends, which gpt-oss does not.
    if kind in ("linear", "yarn") and (architecture.name == "gpt-oss" or _is(rotary, kind)):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
        if kind == "yarn":
            keys["rope.scaling.attn_factor"] /= 1 + math.log(max(factor, 1)) / 10
        return Rotation(keys, {})
    tensors = {"rope_freqs": rotary.frequencies}
    if kind == "longrope" or architecture.name == "phi3":
        keys["rope.scaling.type"] = "longrope"
        tensors = {"rope_factors_short": rotary.frequencies}
        tensors["rope_factors_long"] = rotary.long_frequencies or rotary.frequencies
    plain = np.array(_usual(rotary, "default"))
    factors = {
        f"{name}.weight": (plain / np.maximum(own, plain / _STILL)).astype(np.float32)
        for name, own in tensors.items()
    }
    return Rotation(keys, factors, architecture.frequency_factors)


def _usual(rotary: Rotary, kind: str) -> tuple[float, ...]:
    """The frequencies of that kind, with every setting at its default that GGUF has no key for."""
    _, base, factor, original = rotary.source
    config = Config({"rope_parameters": {"rope_type": kind, "factor": factor}})
    return read_rotary(config, 2 * len(rotary.frequencies), original, base).frequencies


def _is(rotary: Rotary, kind: str) -> bool:
    return not rotary.long_frequencies and rotary.frequencies == _usual(rotary, kind)
