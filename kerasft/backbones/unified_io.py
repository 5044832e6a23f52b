"""Unified-IO 2's backbone: an encoder-decoder that also sees and hears, and writes codes."""

import math
from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from kerasft.backbones import building
from kerasft.backbones.backbone import Backbone
from kerasft.backbones.encoder_decoder import EncoderDecoder
from kerasft.data.batch import EncoderInputs
from kerasft.data.unified_io.senses import KINDS, Frames, Kind, Senses
from kerasft.families.unified_io import parts_of
from kerasft.modeling import scans
from kerasft.modeling.attention import AttentionSettings
from kerasft.modeling.blocks import Block, BlockSettings, Caches, Carry
from kerasft.modeling.embedding import Embedding
from kerasft.modeling.layer import HIDDEN
from kerasft.modeling.mixer import Context, EncoderOutputs
from kerasft.modeling.mlp import MLP, MLPSettings
from kerasft.modeling.paths import LayerPath, Role
from kerasft.modeling.scope import Scope
from kerasft.modeling.unified_io import attention
from kerasft.modeling.unified_io.embedders import HistoryEmbedding, Modality, PatchEmbedding
from kerasft.modeling.unified_io.picture_decoder import PictureDecoder
from kerasft.modeling.unified_io.settings import CODE_GRIDS
from kerasft.modeling.unified_io.sound_decoder import SoundDecoder
from kerasft.modeling.unified_io.towers import PictureTower, SoundTower
from kerasft.modeling.weights import Weight

# The towers, as in the authors' training; and whatever no text target depends on.
_FROZEN = {f"{m}_{part}" for m in CODE_GRIDS for part in ("tower", "codes", "reply", "decoder")}


class UnifiedIO(EncoderDecoder):
    def _add_layers(self, root: LayerPath) -> None:
        Backbone._add_layers(self, root)
        parts, width, reading = (
            parts_of(self.spec),
            self.spec.width,
            replace(root, reads_encoder=True),
        )
        self._start_id, self._output_scale = parts.start_id, parts.output_scale
        self._encoder_scans = self._adopt(self._stacks(reading / "encoder", parts.depth))
        self.encoder_norm = self._new_norm(reading / "encoder_norm")
        self.prompt_embedding = Modality(reading / "prompt_embedding", width)
        self.reply_embedding = Modality(root / "reply_embedding", width)
        taken, made = reading.in_floats(), root.in_floats()
        self.picture_tower = PictureTower(taken / "picture_tower", parts.towers[0])
        self.sound_tower = SoundTower(taken / "sound_tower", parts.towers[1])
        self.picture_decoder = PictureDecoder(made / "picture_decoder", parts.picture_codes)
        self.sound_decoder = SoundDecoder(made / "sound_decoder", parts.sound_codes)
        tables = parts.picture_codes.tokens, parts.sound_codes.tokens
        sizes = zip(CODE_GRIDS, parts.towers, parts.resamplers, tables, strict=True)
        for name, tower, resampler, tokens in sizes:
            for layer in (
                PatchEmbedding(taken / f"{name}_embedding", width, tower.width),
                HistoryEmbedding(
                    taken / f"{name}_history_embedding", width, tower.width, resampler
                ),
                Embedding(made / f"{name}_codes", ("codes", tokens), width),
                Modality(made / f"{name}_reply", width),
            ):
                setattr(self, layer.name, layer)

    def _new_blocks(self, path: LayerPath) -> list[list[Block]]:
        return self._stacks(path, self.spec.depth)

    def _stacks(self, path: LayerPath, depth: int) -> list[list[Block]]:
        spec, norm = self.spec, building.norm_settings(self.spec)
        heads = spec.heads, spec.heads, spec.head_dim
        sizes = spec.width, AttentionSettings(*heads, spec.query_scale, key_norm=norm)
        mlp = MLPSettings(spec.mlp_width, spec.activation)
        kind = attention.EncoderAttention if path.reads_encoder else attention.DecoderAttention

        def crossing(block: LayerPath) -> attention.AttentionToEncoder:
            return attention.AttentionToEncoder(block / "cross_attention", *sizes)

        def stack(numbers: range) -> Block:
            return Block(
                path.stacking(numbers),
                spec.width,
                BlockSettings(norm),
                lambda block: kind(block / "attention", *sizes),
                lambda block: MLP(block / "mlp", spec.width, mlp),
                None if path.reads_encoder else crossing,
            )

        ranges = range(depth)[: self.frozen_blocks], range(depth)[self.frozen_blocks :]
        return [[stack(numbers)] for numbers in ranges if numbers]

    def is_frozen(self, weight: Weight) -> bool:
        part = weight.key.partition("/")[0]
        is_before = bool(self.frozen_blocks) and part.endswith("_embedding")
        return part in _FROZEN or is_before or super().is_frozen(weight)

    def _spread(self, weight: Weight) -> float:
        if weight.role is Role.KERNEL:
            return float(weight.full_shape[-2] ** -0.5)
        if weight.name == "weight":  # A convolution's.
            return float(math.prod(weight.shape[1:]) ** -0.5)
        return 1.0 if weight.role is Role.TABLE else 0.02

    def _decoder_bias(self, scope: Scope) -> None:
        return None

    def _embed(self, scope: Scope, ids: Array, context: Context) -> Array:
        return self.reply_embedding.marked(super()._embed(scope, ids, context), scope)

    def _encode(self, scope: Scope, rows: EncoderInputs, keep: bool = False) -> EncoderOutputs:
        scope, context = scope.apart("encoder"), self._whole_rows(rows)
        x = self.prompt_embedding.marked(super()._embed(scope, rows.token_ids, context), scope)
        places = attention.in_text(rows.positions)
        if rows.senses:
            x, places = self._with_senses(scope, x, rows.positions, rows.senses)
        periods, context = self.periods(self._encoder_scans), replace(context, positions=places)
        x = self._through_states(periods, scope, Carry(x), context, keep).x
        states = self.encoder_norm.forward(x, scope)
        return EncoderOutputs(states, rows.padding_mask, rows.cross_mask, places)

    def _with_senses(
        self, scope: Scope, x: Array, positions: Array, senses: Senses
    ) -> tuple[Array, Array]:
        """The states and the coordinates of all the tokens. Text counts only its own places."""
        states = [x]
        for kind, frames in zip(KINDS, senses.frames, strict=True):
            states += [self._sensed(scope, kind, frames, states[-1])] if frames else []
        sensed = jnp.concatenate(states[1:], 1)
        taken = jnp.take_along_axis(sensed, jnp.maximum(senses.sources - 1, 0)[..., None], 1)
        is_sensed = senses.sources > 0
        earlier, starts = is_sensed.cumsum(1) - is_sensed, jnp.arange(x.shape[1]) - positions
        in_text = attention.in_text(positions - earlier + jnp.take_along_axis(earlier, starts, 1))
        on_grid = attention.on_grid(senses.rows, senses.columns)
        x = scope.distribution.constrain(jnp.where(is_sensed[..., None], taken, x), HIDDEN)
        return x, jnp.where(is_sensed[..., None], on_grid, in_text)

    def _sensed(self, scope: Scope, kind: Kind, frames: Frames, before: Array) -> Array:
        """`[rows, frames * tokens, width]`. It waits for the states `before` it."""
        # Loops that are free to run in either order deadlock several CPU devices, and XLA drops a
        # barrier before it runs them. This zero orders them in both passes.
        zero = 0 * before[:, :1, 0]
        patches = (frames.values + lax.stop_gradient(zero)).reshape(-1, kind.patches, kind.values)
        mask = frames.mask.reshape(-1, kind.patches)
        features = getattr(self, f"{kind.modality}_tower").forward(patches, mask, kind.grid, scope)
        features = [(x.reshape(len(zero), -1) + zero).reshape(x.shape) for x in features]
        embedding = getattr(self, kind.modality + "_history" * bool(kind.latents) + "_embedding")
        states: Array = embedding.forward(*features, mask, scope)
        return states.reshape(len(frames.mask), -1, self.spec.width)

    def _through_states(
        self, periods: list[list[Block]], scope: Scope, carry: Carry, context: Context, keep: bool
    ) -> Carry:
        context = replace(context, static_loops=self.hardware.static_loops)
        for period in periods:
            carry = scans.scan(period, carry, scope, context, keep)
        return carry

    def next_code(
        self, scope: Scope, modality: str, ids: Array, context: Context, caches: Caches
    ) -> tuple[Array, Caches]:
        """As `decode`, for a picture's or a sound's tokens `[rows, 1]`. It gives their logits."""
        table: Embedding = getattr(self, f"{modality}_codes")
        x = getattr(self, f"{modality}_reply").marked(table.forward(ids, scope), scope)
        places = attention.on_grid(*jnp.divmod(context.positions, CODE_GRIDS[modality][1]))
        context = replace(context, positions=places)
        x, written, _ = self._through_states(
            self.periods(), scope, Carry(x, caches), context, False
        )
        assert written
        x = scope.beside(self.finish(x, scope)[:, 0], table.table, -1)
        rows = scope.read(table.table)
        return jnp.einsum("rw,cw->rc", x, rows, preferred_element_type=jnp.float32), written
