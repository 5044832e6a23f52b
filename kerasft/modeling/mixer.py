"""What a block mixes tokens with, and what it is told about them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from kerasft._internal.errors import InputError
from kerasft.data.batch import Pictures
from kerasft.distribution.rules import MeshShape
from kerasft.modeling.cost import Conditions, Cost
from kerasft.modeling.layer import Layer
from kerasft.modeling.paths import LayerPath, Role
from kerasft.modeling.scope import Scope
from kerasft.ops.attention.kernel import Kernel
from kerasft.ops.mask import Mask


class Decoding(NamedTuple):
    """Where each row's new tokens go in a cache."""

    slots: Array  # [rows, tokens]
    # `[rows, tokens, capacity]`: the slots that hold each of them, or an earlier token of its row.
    filled: Array


class EncoderOutputs(NamedTuple):
    # `None` once a cache holds what is needed of them.
    states: Array | None
    padding_mask: Array
    cross_mask: Mask | None = None
    # Those of the states, if attention to them turns its keys.
    positions: Array | None = None


@dataclass(frozen=True)
class Context:
    """What a mixer knows of the tokens, besides their states. Arrays are `[rows, length]`.

    Attributes:
        positions: Each token's place in its own example. A row may hold several examples, and a
            token must see none of the others: so it may look back no farther than this.
        padding_mask: True at the examples' own tokens.
        decoding: Set when each row has one new token, and a cache holds what came before it.

    Example:
        earlier = jnp.where(context.positions[..., None] > 0, jnp.roll(x, 1, axis=1), 0)
    """

    positions: Array
    padding_mask: Array
    # The length of each token's example.
    lengths: Array
    # The kernels that attention may use, the fastest first.
    kernels: Sequence[Kernel]
    mask: Mask | None = None
    decoding: Decoding | None = None
    # Whether examples share their prefixes in these rows.
    is_tree: bool = False
    # For attention's scores, by distance, as `ops.attention.ring.attention` takes it.
    bias: Array | None = None
    encoder: EncoderOutputs | None = None
    # What the mixer's own `prepare` gave.
    prepared: Any = None
    # The most tokens in an example, if that is known and a row is longer.
    reach: int | None = None
    # Whether loops must be of a fixed length and hold no branch; and then, the block's `variant`.
    static_loops: bool = False
    variant: Hashable = None
    # The tokens of a row that a recurrent mixer works on together.
    recurrent_span: int = 1
    # By their blocks' numbers, the caches of the earlier mixers that lend them.
    lent: Mapping[int, "Cache"] = field(default_factory=dict)
    # Until the tokens are embedded. The fields below then say what the blocks need of them.
    pictures: Pictures | None = None
    # In place of `positions` for rotation: one for each rotary pair, or one for all.
    rotary_positions: Array | None = None
    # How many places before itself each token is seen from; and whether only through a window.
    seen_early: Array | None = None
    early_needs_window: bool = False
    # `[blocks, rows, length, width]`, to add after the first blocks.
    additions: Array | None = None


jax.tree_util.register_dataclass(
    Context,
    (
        *("positions", "padding_mask", "lengths", "mask", "decoding", "bias", "encoder", "lent"),
        *("pictures", "rotary_positions", "seen_early", "additions"),
    ),
    (
        *("kernels", "is_tree", "prepared", "reach", "static_loops", "variant", "recurrent_span"),
        "early_needs_window",
    ),
)


class Cache(NamedTuple):
    """One block's view of a mixer's cache, whose arrays are stacked so that a scan can carry them.

    Example:
        cache = cache.write("window", jnp.concatenate([cache.read("window")[:, 1:], x], 1))
    """

    stacked: Mapping[str, Array]
    turn: Array

    def read(self, name: str) -> Array:
        """One of the arrays that `init_cache` gave, as it is now."""
        return self.stacked[name][self.turn]

    def write(self, name: str, values: Array, start: Sequence[Array | int] = ()) -> "Cache":
        """Puts `values` at the beginning of that array, or else at `start`."""
        stack, start = self.stacked[name], (self.turn, *(start or [0] * values.ndim))
        written = lax.dynamic_update_slice(stack, values.astype(stack.dtype)[None], start)
        return self._replace(stacked={**self.stacked, name: written})


class Mixer(Layer):
    """Subclass this for a layer that takes attention's place, and name it in `register_family`.

    It is made as `Mixer(path, width)`. Define `forward`; and for generation, `init_cache` too.

    Attributes:
        supports_prefix_sharing: Set it if the mixer follows `context.mask` where rows are trees.

    Example:
        class Shift(kerasft.layers.Mixer):
            def forward(self, x, scope, context, cache):
                return jnp.where(context.positions[..., None] > 0, jnp.roll(x, 1, 1), 0), cache
    """

    supports_prefix_sharing = False
    # Whether later blocks read its cache, which it is then given in training too.
    lends_cache = False
    # Whether its cache has a slot for each token. It can then take several, or drop the last few.
    caches_by_slot = False

    def __init__(self, path: LayerPath, width: int) -> None:
        super().__init__(path)
        self.width = width

    def forward(
        self, x: Array, scope: Scope, context: Context, cache: Cache | None
    ) -> tuple[Array, Cache | None]:
        """From states `[rows, length, width]` to others, and the cache as it is after them.

        In training there is no cache. Prompts are padded on the left.
        """
        raise NotImplementedError

    def prepare(self, context: Context) -> Any:
        """Whatever all its blocks need, which is then computed once and not inside their scan."""
        return None

    def variant(self, context: Context, block: int) -> Hashable:
        """Under `static_loops`, blocks that differ in this are compiled apart."""
        return None

    def init_cache(self, scope: Scope, context: Context, capacity: int) -> dict[str, Array]:
        """One block's empty cache, for up to `capacity` tokens. Each array has the rows first."""
        raise InputError(f"{type(self).__name__} cannot generate. Define its init_cache.")

    def cost(self, conditions: Conditions) -> Cost:
        """For `plan`. By default, that of its projections' outputs."""
        outputs = sum(weight.shape[-1] for weight in self.weights if weight.role is Role.KERNEL)
        return Cost(kept=outputs, live=2 * outputs)

    def cache_bytes(self, capacity: int, itemsize: int) -> int:
        """For `plan`: the size of one row of one block's cache."""
        return 0

    def length_multiple(self, mesh: MeshShape) -> int:
        """What a row's length is padded to a multiple of."""
        return mesh.sequence
