"""T5's backbone: the decoder, with an encoder of the same blocks before it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from kerasft.backbones import building, inputs
from kerasft.backbones.backbone import Backbone
from kerasft.data.batch import Batch, EncoderInputs
from kerasft.modeling.blocks import Block, Carry
from kerasft.modeling.distances import DistanceBias
from kerasft.modeling.mixer import Context, Decoding, EncoderOutputs
from kerasft.modeling.norm import Norm
from kerasft.modeling.paths import LayerPath, Role
from kerasft.modeling.scope import Scope
from kerasft.modeling.weights import Weight


class EncoderDecoder(Backbone):
    """Attention tells places apart by their distance in the row, so no token has a position."""

    def _add_layers(self, root: LayerPath) -> None:
        super()._add_layers(root)
        spec, encoder, reading = self.spec, self.spec.encoder, replace(root, reads_encoder=True)
        assert encoder
        self._start_id, self._output_scale = encoder.start_id, encoder.output_scale
        sizes = encoder.depth, self.frozen_blocks
        scans = building.stacks(reading / "encoder", spec, *sizes, has_distance_bias=True)
        self._encoder_scans = self._adopt(scans)
        self.encoder_norm = self._new_norm(reading / "encoder_norm")
        buckets = spec.heads, encoder.buckets, encoder.max_distance
        self.encoder_bias = DistanceBias(root / "encoder_bias", *buckets, both_ways=True)
        self.decoder_bias = DistanceBias(root / "decoder_bias", *buckets, both_ways=False)

    def _new_blocks(self, path: LayerPath) -> list[list[Block]]:
        sizes = self.spec.depth, self.frozen_blocks
        return building.stacks(
            path, self.spec, *sizes, has_distance_bias=True, has_cross_attention=True
        )

    def _spread(self, weight: Weight) -> float:
        """As T5X starts them. The queries' holds the scale that other models apply to scores."""
        spec = self.spec
        inputs = weight.full_shape[-2] if weight.role is Role.KERNEL else spec.width
        inputs *= spec.head_dim if weight.layer_path.layer.endswith("/query") else 1
        return spec.initializer_range * (
            1 if weight is self.token_embedding.table else inputs**-0.5
        )

    def _encode(self, scope: Scope, rows: EncoderInputs, keep: bool = False) -> EncoderOutputs:
        scope = scope.apart("encoder")
        context = replace(self._whole_rows(rows), bias=self.encoder_bias.forward(scope))
        periods = self.periods(self._encoder_scans)
        x = self._through(periods, scope, Carry(rows.token_ids), context, keep).x
        states = self._last_norm(self.encoder_norm, x, scope)
        return EncoderOutputs(states, rows.padding_mask, rows.cross_mask)

    def _context(self, scope: Scope, batch: Batch, keep_products: bool) -> Context:
        assert batch.encoder
        encoder = self._encode(scope, batch.encoder, keep_products)
        return replace(self._whole_rows(batch), bias=self._decoder_bias(scope), encoder=encoder)

    def _decoder_bias(self, scope: Scope) -> Array | None:
        return self.decoder_bias.forward(scope)

    def decoder_tokens(self, prompt: Sequence[int]) -> list[int]:
        return [self._start_id]

    def prompt_context(
        self, scope: Scope, ids: Array, mask: Array, pictures: Any = None
    ) -> tuple[Array, Context]:
        """The encoder reads them. A pass of the decoder then caches their keys and values."""
        rows = inputs.for_encoder(ids, mask, decoder_length=1)
        encoder = self._encode(scope, rows._replace(senses=pictures))
        zeros = jnp.zeros((len(ids), 1), int)
        context = self.token_context(scope, mask, zeros, 1, mask.any(1))
        return zeros + self._start_id, replace(context, encoder=encoder)

    def token_context(
        self, scope: Scope, prompts: Array, slots: Array, capacity: int, is_busy: Array
    ) -> Context:
        ones, bias = jnp.ones_like(slots), self._decoder_bias(scope)
        decoding = Decoding(slots, jnp.arange(capacity) <= slots[..., None])
        encoder = EncoderOutputs(None, prompts)
        return Context(slots, ones > 0, ones, (), decoding=decoding, bias=bias, encoder=encoder)

    def finish(self, x: Array, scope: Scope) -> Array:
        return self._last_norm(self.final_norm, x, scope) * self._output_scale

    def _last_norm(self, norm: Norm, x: Array, scope: Scope) -> Array:
        return scope.dropout(norm.forward(x, scope), self.spec.embedding_dropout, "last")
