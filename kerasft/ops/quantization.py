"""Matrices `[..., inputs, outputs]` quantized to 8 or 4 bits, and their scales."""

import math
import re
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kerasft._internal.errors import InputError

# QLoRA's sixteen levels (Dettmers et al., 2023): quantiles of a normal, and zero.
_LEVELS = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
# Those of a float32, below its exponent.
_FRACTION_BITS = 23


class Scheme(Protocol):
    # The types of the quantized values, and of the scales.
    dtype: str
    scales_dtype: str
    # Whether other projections than the experts' stay in floats.
    experts_only: bool

    @property
    def name(self) -> str: ...

    @property
    def trains(self) -> bool:
        """Whether its weights can learn. Then the tables are held in it too."""

    @property
    def block(self) -> int:
        """The inputs can be cut apart at multiples of this."""

    def rows(self, inputs: int) -> tuple[int, int]:
        """How many rows the quantized values have, and the scales."""

    def encode(self, matrix: Array) -> tuple[Array, Array]:
        """The quantized values and the scales of a float32 matrix."""

    def decode(self, quantized: Array, scales: Array, inputs: int, parts: int = 1) -> Array:
        """The float32 matrix that they stand for. Devices may hold its inputs in equal `parts`."""


@dataclass(frozen=True)
class Int8:
    """Whole numbers from -127 to 127, and what 127 stands for in each `block` inputs."""

    block: int
    trains: bool = False
    dtype, scales_dtype, experts_only = "int8", "float32", False

    @property
    def name(self) -> str:
        return f"int8-g{self.block}" + "-trainable" * self.trains

    def rows(self, inputs: int) -> tuple[int, int]:
        return inputs, math.ceil(inputs / self.block)

    def encode(self, matrix: Array) -> tuple[Array, Array]:
        units, scales = _normalised(_grouped(matrix, self.block))
        return _joined(jnp.round(units * 127).astype(jnp.int8), matrix.shape[-2]), scales[..., 0, :]

    def decode(self, quantized: Array, scales: Array, inputs: int, parts: int = 1) -> Array:
        codes, scales = _by_group(quantized, scales, self.block, parts)
        return _joined(codes.astype(jnp.float32) * (scales / 127), inputs)

    def add(
        self, quantized: Array, scales: Array, change: Array, thresholds: Array
    ) -> tuple[Array, Array]:
        """Each sum goes up to the next level if it is over its threshold of the way there.

        With thresholds that are spread evenly, a change far smaller than a level is made on
        average. A new scale rounds all of its group again, so a group keeps its scale until it
        outgrows that, or has shrunk to half.
        """
        old = scales[..., None, :]
        unit = jnp.where(old > 0, old / 127, 1)
        levels = _grouped(quantized, self.block) + _grouped(change, self.block) / unit
        top = jnp.abs(levels).max(-2, keepdims=True)
        is_outgrown = (top > 127) | (top < 127 / 2) | (old == 0)
        levels = _joined(
            levels * jnp.where(is_outgrown & (top > 0), 127 / top, 1), quantized.shape[-2]
        )
        below = jnp.floor(levels)
        codes = jnp.clip(below + (levels - below > thresholds), -127, 127).astype(jnp.int8)
        return codes, jnp.where(is_outgrown, top * unit, old)[..., 0, :]


@dataclass(frozen=True)
class Int8ByOutput:
    """As bitsandbytes has it: from -127 to 127, and the largest magnitude of each output."""

    name, dtype, block = "int8", "int8", 1
    scales_dtype, experts_only, trains = "float32", False, False

    def rows(self, inputs: int) -> tuple[int, int]:
        return inputs, 1

    def encode(self, matrix: Array) -> tuple[Array, Array]:
        units, scales = _normalised(matrix)
        return jnp.round(units * 127).astype(jnp.int8), scales

    def decode(self, quantized: Array, scales: Array, inputs: int, parts: int = 1) -> Array:
        return quantized.astype(jnp.float32) * (scales / 127)


@dataclass(frozen=True)
class NF4:
    """The nearest level, two to a byte, and the largest magnitude of each 64 inputs."""

    name, dtype, block = "nf4", "uint8", 64
    scales_dtype, experts_only, trains = "float32", False, False

    def rows(self, inputs: int) -> tuple[int, int]:
        return math.ceil(inputs / 2), math.ceil(inputs / self.block)

    def encode(self, matrix: Array) -> tuple[Array, Array]:
        units, scales = _normalised(_grouped(matrix, self.block))
        middles = (_LEVELS[1:] + _LEVELS[:-1]) / 2
        levels = jnp.asarray(sum((units > middle).astype(jnp.uint8) for middle in middles))
        return _paired(_joined(levels, matrix.shape[-2])), scales[..., 0, :]

    def decode(self, quantized: Array, scales: Array, inputs: int, parts: int = 1) -> Array:
        levels, scales = _by_group(_unpaired(quantized, inputs), scales, self.block, parts)
        return _joined(_looked_up(levels, _LEVELS) * scales, inputs)


@dataclass(frozen=True)
class Grouped:
    """As releases have it: a scale for each `block` inputs, and for whole numbers a zero point.

    Attributes:
        kind: That of the codes: `uint4`, `uint8`, `fp4` (E2M1) or `fp8` (E4M3).
    """

    kind: str
    block: int
    dtype, scales_dtype, experts_only, trains = "uint8", "float32", False, False

    @property
    def name(self) -> str:
        return f"{self.kind}-g{self.block}"

    @property
    def _has_zeros(self) -> bool:
        """Then each group's zero point is in the row after its scale."""
        return self.kind.startswith("uint")

    @property
    def _bits(self) -> int:
        return int(self.kind[-1])

    def rows(self, inputs: int) -> tuple[int, int]:
        groups = math.ceil(inputs / self.block)
        return math.ceil(inputs * self._bits / 8), groups * (1 + self._has_zeros)

    def pack(self, codes: Any, scales: Any, zeros: Any, xp: Any = jnp) -> tuple[Any, Any]:
        """What is held, from a byte for each value. `xp` is NumPy or JAX's."""
        if self._has_zeros:
            scales = _joined(xp.stack([scales, zeros], -2), 2 * scales.shape[-2])
        return _paired(codes, xp) if self._bits == 4 else codes, scales

    def encode(self, matrix: Array) -> tuple[Array, Array]:
        groups, zero = _grouped(matrix, self.block), 1 << self._bits - 1
        scales = self._scales_for(jnp.abs(groups).max(-2, keepdims=True))
        levels = _joined(groups / jnp.where(scales > 0, scales, 1), matrix.shape[-2])
        if self._has_zeros:
            codes = jnp.round(levels + zero).astype(jnp.uint8)
        elif self.kind == "fp8":
            codes = levels.astype(jnp.float8_e4m3fn).view(jnp.uint8)
        else:
            middles = (_FP4[1:8] + _FP4[:7]) / 2
            codes = sum((abs(levels) > m for m in middles), 8 * (levels < 0)).astype(jnp.uint8)
        return self.pack(codes, scales[..., 0, :], jnp.full_like(scales[..., 0, :], zero))

    def _scales_for(self, largest: Array) -> Array:
        return largest / {"uint4": 7, "uint8": 127, "fp4": 6, "fp8": 448}[self.kind]

    def decode(self, quantized: Array, scales: Array, inputs: int, parts: int = 1) -> Array:
        codes = _unpaired(quantized, inputs) & 15 if self._bits == 4 else quantized
        if self._has_zeros:
            both = _grouped(scales, 2)
            zeros = _by_group(codes, both[..., 1, :], self.block, parts)[1]
            codes, scales = _by_group(codes, both[..., 0, :], self.block, parts)
            return _joined((codes - zeros) * scales, inputs)
        codes, scales = _by_group(codes, scales, self.block, parts)
        levels = _looked_up(codes, _FP4) if self._bits == 4 else codes.view(jnp.float8_e4m3fn)
        return _joined(levels.astype(jnp.float32) * scales, inputs)


class MXFP4(Grouped):
    """gpt-oss's experts. A scale is a power of two, and only its exponent is held."""

    name, scales_dtype, experts_only = "mxfp4", "uint8", True

    def pack(self, codes: Any, scales: Any, zeros: Any, xp: Any = jnp) -> tuple[Any, Any]:
        return _paired(codes, xp), (scales.view(np.uint32) >> _FRACTION_BITS).astype(np.uint8)

    def _scales_for(self, largest: Array) -> Array:
        """This puts the largest between 4 and 8, as the format's standard does."""
        return ((largest / 4).view(jnp.uint32) >> _FRACTION_BITS << _FRACTION_BITS).view("float32")

    def decode(self, quantized: Array, scales: Array, inputs: int, parts: int = 1) -> Array:
        powers = (scales.astype(jnp.uint32) << _FRACTION_BITS).view(jnp.float32)
        return super().decode(quantized, powers, inputs, parts)


def bytes_per_value(scheme: Scheme, inputs: int) -> float:
    rows, scales = scheme.rows(inputs)
    return (rows + np.dtype(scheme.scales_dtype).itemsize * scales) / inputs


def _normalised(matrix: Array) -> tuple[Array, Array]:
    scales = jnp.abs(matrix).max(-2, keepdims=True)
    return matrix * (1 / jnp.where(scales > 0, scales, 1)), scales


def _grouped(matrix: Array, size: int, xp: Any = jnp) -> Array:
    """`[..., groups, size, outputs]`, padded with zeros."""
    *leading, inputs, outputs = matrix.shape
    padding = [(0, 0)] * len(leading) + [(0, -inputs % size), (0, 0)]
    return xp.pad(matrix, padding).reshape(*leading, -1, size, outputs)


def _joined(groups: Array, inputs: int) -> Array:
    return groups.reshape(*groups.shape[:-3], -1, groups.shape[-1])[..., :inputs, :]


def _paired(codes: Array, xp: Any = jnp) -> Array:
    pairs = _grouped(codes, 2, xp)
    return pairs[..., 0, :] << 4 | pairs[..., 1, :]


def _unpaired(pairs: Array, inputs: int) -> Array:
    """Each code is in the low four bits."""
    return _joined(pairs[..., None, :] >> np.array([[4], [0]], np.uint8), inputs)


def _by_group(codes: Array, scales: Array, block: int, parts: int) -> tuple[Array, Array]:
    """`[..., groups, size, outputs]`, and the scales to multiply that by."""
    inputs, size = codes.shape[-2], block
    if parts > 1:  # A group that lay across two devices would have to be gathered.
        size = math.gcd(block, inputs // parts)
        scales = scales.repeat(block // size, -2)[..., : math.ceil(inputs / size), :]
    return _grouped(codes, size), scales[..., None, :]


def _looked_up(index: Array, levels: np.ndarray) -> Array:
    """The level that the index's low four bits name.

    Masks vectorise on every kind of device, as a gather does not. With `where`, JAX would spread
    each level to a whole matrix, and keep all of those outside the scan.
    """
    choices: list[Any] = levels.view(np.int32).tolist()
    for bit in range(4):
        mask = -(index.astype(jnp.int32) >> bit & 1)
        pairs = zip(choices[::2], choices[1::2], strict=True)
        choices = [low ^ (mask & (low ^ high)) for low, high in pairs]
    return jax.lax.bitcast_convert_type(choices[0], jnp.float32)


def named(name: object) -> Scheme:
    """By the name that it is stored under."""
    if name == MXFP4.name:
        return MXFP4("fp4", 32)
    if name == Int8ByOutput.name:
        return Int8ByOutput()
    if own := re.fullmatch(r"int8-g([1-9]\d*)(-trainable)?", str(name)):
        return Int8(int(own[1]), bool(own[2]))
    if grouped := re.fullmatch(r"((?:uint|fp)[48])-g([1-9]\d*)", str(name)):
        return Grouped(grouped[1], int(grouped[2]))
    if name != NF4.name:
        raise InputError(f"The quantization must be int8 or nf4. Received: {name!r}.")
    return NF4()
