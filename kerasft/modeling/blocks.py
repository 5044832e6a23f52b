"""A block, which stands for a stack of equal ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kerasft._internal.errors import InputError
from kerasft.modeling.cost import Conditions, Cost
from kerasft.modeling.layer import HIDDEN, Layer
from kerasft.modeling.mixer import Cache, Context, Mixer
from kerasft.modeling.mlp import FeedForward
from kerasft.modeling.norm import Norm, NormSettings, Scale
from kerasft.modeling.paths import LayerPath, Role
from kerasft.modeling.per_layer import PerLayerInput
from kerasft.modeling.scope import Scope
from kerasft.modeling.settings import PerLayer

# By each mixer's key, its arrays for all the blocks of its stack.
Caches = dict[str, Mapping[str, Array]]


class Carry(NamedTuple):
    """What passes from block to block."""

    x: Array
    caches: Caches | None = None
    # If it is wanted, the sum so far of how the experts were chosen for each token.
    routing: Array | None = None


@dataclass(frozen=True)
class BlockSettings:
    norm: NormSettings
    # The mixer and the feed-forward layer have no norm before them, share one, or each have one.
    input_norms: int = 2
    output_norms: bool = False
    # Whether the feed-forward layer takes the block's input, and not the sum with the mixer's.
    parallel: bool = False
    # On what is added to the residual stream: by the mixer, and by any other layer.
    mixer_dropout: float = 0.0
    dropout: float = 0.0
    # Multiplies what is added to the residual stream.
    residual_scale: float = 1.0
    per_layer: PerLayer | None = None
    # Whether a stored number multiplies the block's output.
    has_output_scale: bool = False


class Block(Layer):
    """Stands for all the blocks in `path.blocks`. Each of its layers is made from that path."""

    def __init__(
        self,
        path: LayerPath,
        width: int,
        settings: BlockSettings,
        mixer: Callable[[LayerPath], Mixer] | None,
        feed_forward: Callable[[LayerPath], FeedForward] | None,
        cross_attention: Callable[[LayerPath], Mixer] | None = None,
    ) -> None:
        super().__init__(path)
        self.settings = settings

        def norm(name: str, wanted: object) -> Norm | None:
            return Norm(path / name, ("embed", width), settings.norm) if wanted else None

        # A `.keras` file has the layers under these attributes, and their state in this order.
        self.attention_norm = norm("attention_norm", mixer and settings.input_norms > 0)
        self._mixer = mixer and self._adopt(mixer(path))
        self.attention_output_norm = norm("attention_output_norm", settings.output_norms)
        self.cross_attention_norm = norm("cross_attention_norm", cross_attention)
        self._cross_attention = cross_attention and self._adopt(cross_attention(path))
        made = feed_forward(path) if feed_forward else None
        is_normed = made and not made.has_input_norm and settings.input_norms > 1
        self.mlp_norm = norm("mlp_norm", is_normed)
        self._feed_forward = made
        for layer in made.parts() if made else ():
            self._adopt(layer)
        self.mlp_output_norm = norm("mlp_output_norm", settings.output_norms)
        self.per_layer, self.output_scale = None, None
        if settings.per_layer:
            self.per_layer = PerLayerInput(
                path / "per_layer", width, settings.per_layer, settings.norm
            )
        if settings.has_output_scale:
            self.output_scale = Scale(path / "output_scale", ("scales", 1), Role.BUFFER)

    def _adopt(self, layer: Any) -> Any:
        setattr(self, layer.name, layer)
        return layer

    def mixers(self) -> list[Mixer]:
        return [mixer for mixer in (self._mixer, self._cross_attention) if mixer]

    @property
    def depth(self) -> int:
        return len(self.numbers)

    @property
    def numbers(self) -> range:
        assert self.layer_path.blocks
        return self.layer_path.blocks

    def number_at(self, turn: Any) -> Any:
        return self.numbers.start + turn * self.numbers.step

    def contexts(self, context: Context) -> dict[str, Context]:
        """Each mixer's own, by its key."""
        return {
            m.layer_path.key: replace(context, prepared=m.prepare(context)) for m in self.mixers()
        }

    def cost(self, conditions: Conditions) -> Cost:
        layers = *self.mixers(), self._feed_forward, self.per_layer
        # A norm after the feed-forward layer needs that layer's output.
        normed = self.mlp_output_norm.scale.shape[-1] if self.mlp_output_norm else 0
        return Cost(kept=normed).plus(*(layer.cost(conditions) for layer in layers if layer))

    def init_caches(self, scope: Scope, context: Context, capacity: int) -> Caches:
        own = {m.layer_path.key: m.init_cache(scope, context, capacity) for m in self.mixers()}
        if any(x.shape[:1] != (len(context.positions),) for x in jax.tree.leaves(own)):
            raise InputError(
                "Each array of a mixer's init_cache must have the rows as its first axis, since "
                f"they start and end apart. Received: {jax.tree.map(jnp.shape, own)}."
            )
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (self.depth, *x.shape)), own)

    def forward(
        self, carry: Carry, scope: Scope, contexts: Mapping[str, Context], turn: Array, static: bool
    ) -> Carry:
        """Runs the block at place `turn` in the stack. `static` is as `Context.static_loops`."""
        s, (x, caches, routing) = self.settings, carry
        caches = caches and dict(caches)

        def normed(norm: Norm | None, y: Array) -> Array:
            return y if norm is None else norm.forward(y, scope)

        def mixed(mixer: Mixer, y: Array) -> Array:
            key = mixer.layer_path.key
            cache = Cache(caches[key], turn) if caches and key in caches else None
            y, cache = mixer.forward(y, scope, contexts[key], cache)
            if caches and cache:
                caches[key] = cache.stacked
            return y.astype(x.dtype)

        def added(y: Array, update: Array, rate: float, name: str) -> Array:
            update = scope.dropout(update, rate, name)
            return y + (update if s.residual_scale == 1 else update * s.residual_scale)

        taken, y = normed(self.attention_norm, x), x
        if self._mixer:
            update = normed(self.attention_output_norm, mixed(self._mixer, taken))
            y = added(y, update, s.mixer_dropout, "attention")
        if self._cross_attention:
            update = mixed(self._cross_attention, normed(self.cross_attention_norm, y))
            y = added(y, update, s.dropout, "cross_attention")
        if layer := self._feed_forward:
            if s.input_norms != 1:
                taken = normed(
                    None if layer.has_input_norm else self.mlp_norm, x if s.parallel else y
                )
            update, routed = layer.routed(taken, scope, static)
            if routing is not None and routed is not None:
                routing += routed
            y = added(y, normed(self.mlp_output_norm, update), s.dropout, "mlp")
        if self.per_layer:
            y += self.per_layer.forward(y, scope)
        if self.output_scale:
            y = self.output_scale.forward(y, scope)
        if self._mixer and (more := contexts[self._mixer.layer_path.key].additions) is not None:
            y += more.at[scope.block].get(mode="fill", fill_value=0)
        return Carry(scope.distribution.constrain(y, HIDDEN), caches, routing)
