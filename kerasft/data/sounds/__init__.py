"""From a sound as a row has it to spectrograms, and from a spectrogram back to a sound."""
