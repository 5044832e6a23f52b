"""Reading a sound, and making one from its spectrogram."""

import base64

import numpy as np
import pytest
import soundfile

import kerasft
from kerasft.data.sounds import spectrograms
from kerasft.data.sounds.sound import Sound


def tone(rate, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)


def test_any_rate_and_channels_become_one_channel_at_16_khz(tmp_path):
    soundfile.write(file := tmp_path / "tone.flac", np.outer(tone(44_100), [1.5, 0.5]), 44_100)
    url = f"data:audio/flac;base64,{base64.b64encode(file.read_bytes()).decode()}"
    array = {"array": tone(8_000), "sampling_rate": 8_000}
    for value in "tone.flac", file.read_bytes(), {"bytes": None, "path": str(file)}, url, array:
        sound = Sound.of(value, "audio", tmp_path)
        assert sound.seconds == 1
        np.testing.assert_allclose(sound.samples()[50:-50], tone(16_000)[50:-50], atol=2e-3)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("none.wav", "there is no sound .*none.wav"),
        (b"RIFF and no more", "audio is not a sound that kerasft reads"),
        ("https://example.invalid/a.wav", "fetches no URL"),
        ({"array": [0.0]}, "audio.sampling_rate"),
        ({"array": [[0.0, 0.1]], "sampling_rate": 16_000}, r"float64 \[1, 2\]"),
        ({"array": [300, -200], "sampling_rate": 16_000}, r"int64 \[2\]"),
        ({"array": [float("nan")], "sampling_rate": 16_000}, "not numbers"),
        ({"array": [], "sampling_rate": 16_000}, "has 0 samples"),
        (7, "a sound: a path"),
    ],
)
def test_what_is_no_sound_is_refused(value, message, tmp_path):
    with pytest.raises(kerasft.InputError, match=message):
        Sound.of(value, "audio", tmp_path)


def test_a_file_that_has_changed_is_refused(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(16_000), 16_000)
    sound = Sound.of("a.wav", "audio", tmp_path)
    soundfile.write(tmp_path / "a.wav", tone(16_000, 880), 16_000)
    with pytest.raises(kerasft.InputError, match="a.wav has changed"):
        sound.samples()


def test_a_spectrogram_gives_back_its_tones_in_order_and_as_loud():
    samples = np.concatenate([tone(16_000, 440), tone(16_000, 2000) / 2])
    made = spectrograms.as_samples(spectrograms.mel_power(samples))
    assert made.shape == samples.shape
    for own, hertz, size in zip(made.reshape(2, -1), (440, 2000), (0.5, 0.25), strict=True):
        # The mel bands there are 23 and 48 Hz apart.
        assert np.abs(np.fft.rfft(own)).argmax() == pytest.approx(hertz, rel=0.025)
        assert own.std() == pytest.approx(size / 2**0.5, rel=0.1)
