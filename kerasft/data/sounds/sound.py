"""A sound that has been checked once, and is read again whenever a step needs its samples."""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kerasft.data import fields
from kerasft.data.attachments import Attachment
from kerasft.data.sources.base import BadRowError

# Samples a second.
RATE = 16_000
_RATES, _MOST_VALUES = range(1_000, 384_001), 2**27


@dataclass(frozen=True, eq=False)
class Sound(Attachment):
    kind, forms = "sound", 'a path, its bytes, a data URL, or {"array", "sampling_rate"}'
    seconds: float

    @classmethod
    def of(cls, value: Any, name: str, folder: Path | None) -> "Sound":
        """`name` is the field's. Paths start from `folder`, and without one are refused."""
        if isinstance(value, Sound):
            return value
        if isinstance(value, Mapping) and value.get("array") is not None:
            value = _encoded(value, name)  # As `datasets` decodes one.
        with cls._opened(value, name, folder) as ((name, digest, readers), content):
            samples, rate = _decoded(content, name)
        return cls(name, digest, readers, len(samples) / rate)

    def thumbnail(self) -> Image.Image:
        """Its loudness over time, where a report shows a prompt's pictures."""
        peaks = [abs(part).max(initial=0) for part in np.array_split(self.samples(), 192)]
        return Image.fromarray(abs(np.linspace(-1, 1, 49))[:, None] > np.array(peaks)).convert(
            "RGB"
        )

    def samples(self) -> NDArray[np.float32]:
        """The mean of its channels, at `RATE`."""
        samples, rate = _decoded(self.content(), self.name)
        if rate == RATE:
            return samples
        from scipy import signal  # Slow to import.

        common = math.gcd(rate, RATE)
        return np.asarray(signal.resample_poly(samples, RATE // common, rate // common), np.float32)


def as_wav(samples: NDArray[Any], rate: int = RATE, subtype: str = "PCM_16") -> bytes:
    import soundfile

    soundfile.write(content := io.BytesIO(), samples, rate, subtype, format="WAV")
    return content.getvalue()


def _encoded(value: Mapping[str, Any], name: str) -> bytes:
    if (rate := value.get("sampling_rate")) not in _RATES:
        fields.refuse(f"{name}.sampling_rate", rate, "the samples in a second, such as 16000")
    try:
        samples = np.asarray(value["array"])
    except ValueError:
        samples = np.empty(())
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise BadRowError(
            f"{name}.array is {samples.dtype} {list(samples.shape)}.\nExpected one channel, as "
            "floats from -1 to 1."
        )
    return as_wav(samples.astype(np.float32), int(value["sampling_rate"]), "FLOAT")


def _decoded(content: bytes, name: str) -> tuple[NDArray[np.float32], int]:
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            rate, count = file.samplerate, file.frames * file.channels
            if rate not in _RATES or not 0 < count <= _MOST_VALUES:
                raise BadRowError(
                    f"{name} has {count:,} samples, at {rate:,} a second.\nExpected from 1 to "
                    f"{_MOST_VALUES:,}, at {_RATES[0]:,} to {_RATES[-1]:,} a second."
                )
            samples = file.read(dtype="float32", always_2d=True).mean(1)
    except soundfile.SoundFileError:
        raise BadRowError(
            f"{name} is not a sound that kerasft reads.\nExpected a whole WAV, FLAC, Ogg or MP3."
        ) from None
    if not np.isfinite(samples).all():
        raise BadRowError(f"{name} has samples that are not numbers.\nExpected from -1 to 1.")
    return samples, rate
