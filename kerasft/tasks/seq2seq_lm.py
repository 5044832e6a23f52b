"""The public encoder-decoder model."""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from kerasft._internal.errors import InputError
from kerasft.backbones.unified_io import UnifiedIO
from kerasft.data.sounds import spectrograms
from kerasft.generation.codes import CodeWriter, asking_for
from kerasft.generation.prompts import read_prompts
from kerasft.generation.sampling import Sampling
from kerasft.planning import budget
from kerasft.tasks.language_model import LanguageModel

# As the authors sample, unless a temperature is given.
_USUAL_SAMPLING = {"temperature": 1.0, "top_p": 0.9}


@keras.saving.register_keras_serializable(package="kerasft")
class Seq2SeqLM(LanguageModel):
    """A T5 or a Unified-IO 2, whose encoder reads the prompt and whose decoder writes the reply.

    It has the methods of `CausalLM`. Called on `{"encoder_token_ids", "decoder_token_ids"}`, with
    `encoder_padding_mask` and `decoder_padding_mask` if wished, it gives float32 logits
    `[rows, decoder's length, vocabulary]`. The decoder's ids begin with its start token.

    Example:
        model = kerasft.Seq2SeqLM.from_preset("hf://google/flan-t5-small")
        print(model.generate("Translate to German: Good morning."))
    """

    task, default_name = "Seq2SeqLM", "seq2seq_lm"

    def generate_image(
        self,
        prompt: Any,
        *,
        guidance_scale: float = 10.0,
        negative_prompt: Any = "An image of a random picture.",
        **sampling: Any,
    ) -> Image.Image:
        """Has a Unified-IO 2 draw a picture of 256 by 256 pixels.

        Args:
            prompt: One, as `generate` takes it.
            guidance_scale: How far each code's odds are pushed away from those that
                `negative_prompt` gives. At 0 that is not read.
            sampling: `temperature`, `top_k`, `top_p`, `min_p` and `seed`, as for `generate`.
                Without a temperature, that is 1 and `top_p` is 0.9.

        Example:
            model.generate_image("A red cat.", seed=0).save("cat.png")
        """
        pixels = self._made("picture", prompt, negative_prompt, guidance_scale, sampling)
        return Image.fromarray(np.rint(pixels * 255).astype(np.uint8))

    def generate_audio(
        self,
        prompt: Any,
        *,
        guidance_scale: float = 0.0,
        negative_prompt: Any = "A video of a random audio.",
        vocoder: Callable[[NDArray[np.float32]], ArrayLike] | None = None,
        **sampling: Any,
    ) -> NDArray[np.float32]:
        """Has a Unified-IO 2 make 4.08 seconds of sound, as samples at 16 kHz.

        Args:
            prompt, guidance_scale, negative_prompt, sampling: As for `generate_image`.
            vocoder: From the natural logarithm of the mel spectrogram's power, `[128, 256]`, to
                samples. By default that is done by Griffin-Lim, which needs no weights.

        Example:
            soundfile.write("dogs.wav", model.generate_audio("Dogs bark."), 16_000)
        """
        logarithms = self._made("sound", prompt, negative_prompt, guidance_scale, sampling)
        if vocoder:
            return np.asarray(vocoder(logarithms), np.float32)
        return spectrograms.as_samples(np.exp(logarithms.T.astype(float)))

    def _made(
        self, modality: str, prompt: Any, negative: Any, guidance: float, asked: dict[str, Any]
    ) -> NDArray[np.float32]:
        if not isinstance(self.backbone, UnifiedIO):
            raise InputError(
                f"A {self.backbone.family.model_type} model writes only text. For a {modality}, "
                "load a Unified-IO 2."
            )
        if unknown := asked.keys() - {"temperature", "top_k", "top_p", "min_p", "seed"}:
            raise InputError(
                f"{min(unknown)} does not apply to a {modality}. Give only temperature, top_k, "
                "top_p, min_p and seed."
            )
        if not 0 <= guidance < math.inf:
            raise InputError(f"guidance_scale must be a number from 0 up. Received: {guidance}.")
        sampling = Sampling(**asked if "temperature" in asked else _USUAL_SAMPLING | asked)
        prompts = []
        for each in [prompt, negative] if guidance else [prompt]:
            read, is_batch = read_prompts(each, self.tokenizer, self.backbone.spec)
            if is_batch:
                raise InputError(f"A {modality} is made from one prompt. Received: {len(read)}.")
            prompts += read
        ids = [asking_for(modality, each) for each in prompts]
        with budget.explaining(lambda: None, "Use more devices, or guidance_scale=0."):
            tokens = self._writer.write(modality, ids, sampling, guidance)
            return self._writer.decode(modality, tokens)

    @functools.cached_property
    def _writer(self) -> CodeWriter:
        return CodeWriter(self.backbone)
