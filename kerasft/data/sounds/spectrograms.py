"""Mel spectrograms of 128 bands, with the settings that Unified-IO 2 was trained on."""

import functools

import numpy as np
from numpy.typing import NDArray

from kerasft.data.sounds.sound import RATE

BANDS, _WINDOW, _HOP = 128, 1024, 256
# Slaney's scale is linear up to this frequency and this many mels, and then logarithmic.
_KNEE, _KNEE_MELS, _MELS_PER_NEPER = 1000.0, 15.0, 27 / np.log(6.4)
_FITTING_STEPS, _PHASE_STEPS, _MOMENTUM = 100, 32, 0.99
Floats = NDArray[np.float64]


def mel_power(samples: NDArray[np.floating]) -> Floats:
    """`[frames, bands]`. It is exactly zero where the sound is."""
    return np.abs(_spectra(samples)) ** 2 @ _filters().T


def as_samples(power: NDArray[np.floating]) -> NDArray[np.float32]:
    """A sound with nearly that `mel_power`, by fast Griffin-Lim (Perraudin et al., 2013)."""
    filters = _filters()
    # Multiplicative updates, which keep the spectrum above zero (Lee and Seung, 2001).
    spectrum = power @ filters
    for _ in range(_FITTING_STEPS):
        ratios = power / np.maximum(spectrum @ filters.T, 1e-30)
        spectrum *= ratios @ filters / np.maximum(filters.sum(0), 1e-30)
    sizes = np.sqrt(spectrum)
    angles, before = np.random.default_rng(0).uniform(0, 2 * np.pi, sizes.shape), 0 * sizes
    for _ in range(_PHASE_STEPS):
        found = _spectra(_overlapped(sizes * np.exp(1j * angles)))
        angles, before = np.angle(found + _MOMENTUM * (found - before)), found
    return _overlapped(sizes * np.exp(1j * angles)).astype(np.float32)


def _spectra(samples: NDArray[np.floating]) -> NDArray[np.complex128]:
    padded = np.pad(samples, _WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW)[::_HOP]
    return np.fft.rfft(frames * np.hanning(_WINDOW))


def _overlapped(spectra: NDArray[np.complex128]) -> Floats:
    """The inverse of `_spectra`."""
    window, places = (
        np.hanning(_WINDOW),
        np.arange(len(spectra))[:, None] * _HOP + np.arange(_WINDOW),
    )
    total, weights = (
        np.bincount(places.ravel(), each.ravel())[_WINDOW // 2 : -_WINDOW // 2]
        for each in np.broadcast_arrays(np.fft.irfft(spectra) * window, window**2)
    )
    return total / weights


@functools.cache
def _filters() -> Floats:
    """`[bands, frequencies]`: triangles of equal area."""
    mels = np.linspace(0, _KNEE_MELS + np.log(RATE / 2 / _KNEE) * _MELS_PER_NEPER, BANDS + 2)
    above = np.exp((mels - _KNEE_MELS) / _MELS_PER_NEPER)
    edges = _KNEE * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above)
    frequencies = np.fft.rfftfreq(_WINDOW, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(frequencies, own, [0, 2 / np.ptp(own), 0]) for own in corners])
