"""Cuts a picture or a spectrogram into patches, and tells which of them are only padding."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kerasft.data.sounds import spectrograms
from kerasft.data.sounds.sound import RATE

SIDE = 16
# Sound is heard in stretches of this many seconds, which make 256 frames.
STRETCH = 4.08
# CLIP's, for each channel; and the audio tower's, for the logarithm of the power.
_PIXEL_MEAN, _PIXEL_SPREAD = (
    (0.48145466, 0.4578275, 0.40821073),
    (0.26862954, 0.26130258, 0.27577711),
)
_SOUND_MEAN, _SOUND_SPREAD = -4.26, 9.14


class Patches(NamedTuple):
    """Row by row. A patch counts as padding if its middle is."""

    values: NDArray[np.float32]  # [patches, height * width * channels]
    mask: NDArray[np.bool]


def picture_mask(height: int, width: int, size: int) -> NDArray[np.bool]:
    is_inside = np.zeros((size, size), bool)
    is_inside[_box(height, width, size)] = True
    return _middles(is_inside)


def of_picture(image: Image.Image, size: int) -> Patches:
    """It keeps its shape, in the middle of a black square of that size."""
    box, square = _box(image.height, image.width, size), np.zeros((size, size, 3), np.float32)
    inside = square[box]
    for channel, own in enumerate(image.split()):
        # As floats, since 8 bits would be rounded between the two directions.
        resized = own.convert("F").resize(inside.shape[1::-1], Image.Resampling.BILINEAR)
        inside[..., channel] = np.asarray(resized)
    values = _cut((square / 255 - _PIXEL_MEAN) / _PIXEL_SPREAD)
    return Patches(values, picture_mask(image.height, image.width, size))


def stretches(seconds: float) -> int:
    """As the authors count them: after the first, one that is little over half full is dropped."""
    whole, rest = divmod(seconds, STRETCH)
    return max(int(whole) + (rest - 0.1 > STRETCH / 2), 1)


def of_sound(samples: NDArray[np.float32], count: int) -> list[Patches]:
    """Those of each of its first stretches. Exact silence is padding, wherever it is."""
    size, found = int(STRETCH * RATE), []
    padded = np.pad(samples, (0, max(size * count - len(samples), 0)))
    for own in padded[: size * count].reshape(count, size):
        power = spectrograms.mel_power(own).astype(np.float32)
        logarithms = np.where(power != 0, np.log(power.clip(1e-5, 1e5)), 0)
        values = _cut((logarithms[..., None] - _SOUND_MEAN) / _SOUND_SPREAD)
        found.append(Patches(values, _middles(power != 0)))
    return found


def _box(height: int, width: int, size: int) -> tuple[slice, ...]:
    """In float32 as the authors have it, whose rounding makes some sides a pixel shorter."""
    sides = np.array([height, width], np.float32)
    scaled = (sides * (np.float32(size) / sides).min()).astype(int).clip(min=1)
    return tuple(slice((size - side) // 2, (size + side) // 2) for side in scaled)


def _middles(mask: NDArray[np.bool]) -> NDArray[np.bool]:
    return mask[SIDE // 2 :: SIDE, SIDE // 2 :: SIDE].ravel()


def _cut(x: NDArray[Any]) -> NDArray[np.float32]:
    grid = x.reshape(len(x) // SIDE, SIDE, -1, SIDE * x.shape[2]).swapaxes(1, 2)
    return grid.reshape(-1, SIDE * SIDE * x.shape[2]).astype(np.float32)
