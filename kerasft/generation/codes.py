"""Writes the codes of a picture or a sound, one after another, and has a VQGAN decode them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from kerasft.backbones.unified_io import UnifiedIO
from kerasft.data.framing import TASKS
from kerasft.data.unified_io import batching
from kerasft.distribution import hosts
from kerasft.generation.decoding import Draw
from kerasft.generation.generator import seed_of
from kerasft.generation.pool import draw_of, power_of_two
from kerasft.generation.prompts import Prompt
from kerasft.generation.sampling import Sampling, Stops
from kerasft.modeling.blocks import Caches
from kerasft.modeling.scope import Scope
from kerasft.modeling.unified_io.settings import CODE_GRIDS, FIRST_CODE
from kerasft.modeling.weights import Values
from kerasft.ops import sampling

_SHORTEST = 64


def asking_for(modality: str, prompt: Prompt) -> list[int]:
    """A prompt's ids, which ask for that in place of text. Those that a user gave are kept."""
    if not prompt.tokenizer:
        return prompt.ids
    text, own = (prompt.tokenizer.encode(TASKS[name])[0] for name in ("text", modality))
    first = next(place for place, token in enumerate(prompt.ids) if token >= 0)
    return [own if (n, token) == (first, text) else token for n, token in enumerate(prompt.ids)]


def padded(prompts: Sequence[Sequence[int]]) -> tuple[Any, ...]:
    """As `prompt_context` takes them."""
    shape = len(prompts), max(power_of_two(max(map(len, prompts))), _SHORTEST)
    ids, mask = np.zeros(shape, np.int32), np.zeros(shape, bool)
    for row, prompt in enumerate(prompts):
        ids[row, -len(prompt) :], mask[row, -len(prompt) :] = prompt, True
    ids, senses = batching.read(ids)
    return ids, mask, senses


class CodeWriter:
    def __init__(self, backbone: UnifiedIO) -> None:
        self._backbone = backbone
        self._write = jax.jit(self._written, static_argnums=0)
        self._decode = jax.jit(self._decoded, static_argnums=0)

    def write(
        self, modality: str, prompts: Sequence[Sequence[int]], how: Sampling, guidance: float
    ) -> NDArray[np.int32]:
        """The tokens for the first prompt. With a second, they are guided away from that one's."""
        hosts.require_same({"the prompts' checksum": hash(tuple(map(tuple, prompts)))})
        inputs = padded(prompts)
        tokens = getattr(self._backbone, f"{modality}_codes").table.shape[0]
        draw = draw_of(how, Stops(), seed_of(how), tokens)
        values = self._backbone.values()
        return hosts.fetch(self._write(modality, values, inputs, draw, np.float32(guidance)))

    def decode(self, modality: str, tokens: NDArray[np.int32]) -> NDArray[np.float32]:
        """A picture from 0 to 1, or the logarithm of a spectrogram, `[bands, frames]`."""
        return hosts.fetch(self._decode(modality, self._backbone.values(), tokens))

    def start(self, scope: Scope, inputs: Any, count: int) -> Caches:
        """With the encoder's keys and values, and room for that many tokens."""
        ids, context = self._backbone.prompt_context(scope, *inputs)
        caches = self._backbone.new_caches(scope, context, count)
        return self._backbone.decode(scope, ids, context, caches)[1]

    def step(
        self, scope: Scope, modality: str, mask: Array, place: Array, token: Array, caches: Caches
    ) -> tuple[Array, Caches]:
        """Every row reads the same token."""
        slots, count = jnp.full((len(mask), 1), place), math.prod(CODE_GRIDS[modality])
        scope = replace(scope, distribution=scope.distribution.stationary())
        context = self._backbone.token_context(scope, mask, slots, count, mask.any(1))
        return self._backbone.next_code(
            scope, modality, jnp.full_like(slots, token), context, caches
        )

    def _written(
        self, modality: str, values: Values, inputs: Any, draw: Draw, guidance: Array
    ) -> Array:
        def advance(state: tuple[Array, Caches], place: Array) -> Any:
            logits, caches = self.step(scope, modality, inputs[1], place, *state)
            # Classifier-free guidance (Ho and Salimans, 2022). With one row it changes nothing.
            logits = logits[:1] + guidance * (logits[:1] - logits[-1:])
            if draw.temperature is None:
                token = logits[0].argmax()
            else:
                keys = jax.random.fold_in(jax.random.key(draw.seed), place)[None]
                token = sampling.sample(keys, logits / draw.temperature, draw.filters)[0]
            return (token, caches), token

        count = math.prod(CODE_GRIDS[modality])
        with self._backbone.precision():
            scope = self._backbone.scope(values)
            start = jnp.int32(0), self.start(scope, inputs, count)
            return self._everywhere(lax.scan(advance, start, jnp.arange(count))[1])

    def _decoded(self, modality: str, values: Values, tokens: Array) -> Array:
        """In float32, whatever the model's type. A token that is no code counts as the nearest."""
        decoder = getattr(self._backbone, f"{modality}_decoder")
        codes = jnp.clip(tokens - FIRST_CODE, 0, decoder.codebook.shape[0] - 1)
        with jax.default_matmul_precision("float32"):
            scope = Scope(values, "float32", self._backbone.distribution)
            return self._everywhere(decoder.forward(codes[None], scope)[0])

    def _everywhere(self, x: Array) -> Array:
        layout = self._backbone.distribution.replicated().backend_layout
        return lax.with_sharding_constraint(x, layout)
