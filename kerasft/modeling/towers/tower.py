"""What all towers do: split cells into patches, and run blocks in which a view sees itself."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kerasft._internal.errors import InputError
from kerasft.data.batch import Cells, Pictures
from kerasft.distribution.rules import MeshShape
from kerasft.modeling import scans
from kerasft.modeling.attention import Attention, AttentionSettings
from kerasft.modeling.blocks import Block, BlockSettings, Carry
from kerasft.modeling.layer import HIDDEN, Layer
from kerasft.modeling.mixer import Context
from kerasft.modeling.mlp import MLP, MLPSettings
from kerasft.modeling.paths import LayerPath, Role
from kerasft.modeling.scope import Scope
from kerasft.modeling.settings import Rotary
from kerasft.modeling.towers.settings import TowerSpec
from kerasft.ops.mask import Mask


class Patches(NamedTuple):
    """Each is `[strips, patches]`: a patch's place in its view, and that view's size."""

    y: Array
    x: Array
    height: Array
    width: Array


class Parameter(Layer):
    """One weight, in the shape that it is stored in."""

    def __init__(self, path: LayerPath, shape: dict[str, int], role: Role = Role.OTHER) -> None:
        super().__init__(path)
        self.weight = self.new_weight("weight", shape, role)

    def read(self, scope: Scope, dtype: str | None = None) -> Array:
        return scope.read(self.weight, dtype)


class PatchConvolution(Layer):
    """A convolution whose stride is its size, which is one product."""

    def __init__(self, path: LayerPath, width: int, extent: dict[str, int]) -> None:
        super().__init__(path)
        self.weight = self.new_weight("weight", {"embed": width, "channels": 3} | extent)
        self.bias = self.new_weight("bias", {"embed": width}, Role.BIAS)

    def forward(self, pixels: Array, scope: Scope) -> Array:
        """`pixels` end in a patch's channels, rows and columns."""
        kernel = scope.read(self.weight, "float32")
        kernel = kernel.sum(2) if "frames" in self.weight.axes else kernel
        matrix = kernel.reshape(len(kernel), -1).T.astype(scope.dtype)
        return pixels.reshape(*pixels.shape[:2], -1) @ matrix + scope.read(self.bias)


class PatchAttention(Attention):
    def _ring(self, mesh: MeshShape) -> tuple[str, ...]:
        return ()


class Tower(Layer):
    """A subclass adds the layers before and after the blocks."""

    attention: ClassVar[type[Attention]] = PatchAttention
    mlp: ClassVar[type[MLP]] = MLP

    def __init__(self, path: LayerPath, spec: TowerSpec) -> None:
        super().__init__(path)
        self.spec = spec

    def embed(self, pixels: Array, patches: Patches, scope: Scope) -> Array:
        """From `[strips, patches, 3, side, side]` to the first block's input."""
        raise NotImplementedError

    def project(self, states: Sequence[Array], scope: Scope) -> list[Array]:
        """From each stack's `[rows, cells, patches, width]` to tokens, the last one's first."""
        raise NotImplementedError

    def rotary_positions(self, patches: Patches) -> tuple[Array, Array] | None:
        """Those of the first half of the rotary pairs, and of the second."""
        return None

    def add_blocks(self, block: BlockSettings, mlp: MLPSettings, **more: object) -> None:
        """A stack ends wherever states are taken out. `more` are settings of attention."""
        s, path = self.spec, self.layer_path / "blocks"
        exponents = np.arange(0, s.head_dim // 2, 2, dtype=np.float32) / (s.head_dim // 2)
        turns = 1 / np.float32(s.rope_theta or 1) ** exponents
        rotaries = (Rotary(2 * tuple(turns.tolist())),) * s.depth * bool(s.rope_theta)
        usual = AttentionSettings(s.heads, s.kv_heads, s.head_dim, s.head_dim**-0.5, rotaries)
        attention = replace(usual, may_fuse=False, **more)  # type: ignore[arg-type]
        self._edges = sorted({0, *(number + 1 for number in s.deepstack), s.depth})
        for start, stop in itertools.pairwise(self._edges):
            stack = Block(
                path.stacking(range(start, stop)),
                s.width,
                block,
                lambda own: self.attention(own / "attention", s.width, attention),
                lambda own: self.mlp(own / "mlp", s.width, mlp),
            )
            setattr(self, stack.name, stack)

    def stacks(self) -> list[Block]:
        return [getattr(self, f"blocks_{n}" if n else "blocks") for n in self._edges[:-1]]

    def forward(
        self, pictures: Pictures, scope: Scope, context: Context, at_once: int
    ) -> list[Array]:
        """What `project` gives, each `[rows, cells, width]`.

        Args:
            context: The decoder's, for its kernels.
            at_once: The patches that a device should take at a time.
        """
        s, (rows, strips) = self.spec, pictures.is_filled.shape
        length = pictures.cells.y.shape[1] // strips
        self._require_cell(math.isqrt(pictures.pixels.shape[1] // (3 * strips * length)))
        shards = math.gcd(rows, scope.distribution.shape.shards("rows"))
        own, most = rows * strips // shards, max(at_once // (length * s.merge**2), 1)
        together = max(n for n in range(1, most + 1) if own % n == 0)

        def dealt(x: Array) -> Array:
            """From `[rows, strips, ...]` to turns, which each take some of every shard's."""
            x = x.reshape(shards, -1, together, *x.shape[2:]).swapaxes(0, 1)
            return x.reshape(len(x), -1, *x.shape[3:])

        def gathered(x: Array) -> Array:
            x = x.reshape(len(x), shards, -1, s.width).swapaxes(0, 1)
            return x.reshape(rows, -1, s.merge**2, s.width)

        @jax.checkpoint
        def turn(given: tuple[Array, Cells, Array, Array | None]) -> list[Array]:
            pixels, cells, is_filled, keys = given
            own = replace(scope, row_keys=keys)
            run: Callable[[], list[Array]] = lambda: self._states(pixels, cells, own, context)  # noqa: E731
            if context.static_loops:
                return run()
            shape = len(pixels), length * s.merge**2, s.width
            nothing = [jnp.zeros(shape, scope.dtype)] * len(self.stacks())
            found: list[Array] = jax.lax.cond(is_filled.any(), run, lambda: nothing)
            return found

        pixels = pictures.pixels.reshape(rows, strips, length, -1)
        cells = jax.tree.map(lambda x: x.reshape(rows, strips, length), pictures.cells)
        keys = scope.row_keys
        keys = keys if keys is None else jax.vmap(lambda key: jax.random.split(key, strips))(keys)
        turns = jax.tree.map(dealt, (pixels, cells, pictures.is_filled, keys))
        return self.project([*map(gathered, jax.lax.map(turn, turns))], scope)

    def _require_cell(self, side: int) -> None:
        if side != self.spec.cell:
            raise InputError(
                f"This model's tower makes a token of {self.spec.cell} pixels a side, and the "
                f"picture processor of {side}. Use the model's own tokenizer; and if you change "
                "a tile's size, change its number of tokens to match."
            )

    def _states(self, pixels: Array, cells: Cells, scope: Scope, context: Context) -> list[Array]:
        """After each stack. A cell's patches are side by side."""
        merge, side, strips = self.spec.merge, self.spec.patch, len(pixels)
        pixels = pixels.astype(scope.dtype).reshape(strips, -1, 3, merge, side, merge, side)
        pixels = pixels.transpose(0, 1, 3, 5, 2, 4, 6).reshape(strips, -1, 3, side, side)
        y, x, height, width, stop = (jnp.repeat(each * merge, merge**2, axis=1) for each in cells)
        down, across = np.divmod(np.arange(y.shape[1]) % merge**2, merge)
        patches = Patches(y + down, x + across, height, width)
        sizes = height * width
        own = Context(
            patches.y,
            sizes > 0,
            sizes,
            context.kernels,
            Mask(jnp.maximum(stop * merge - 1, 0), sizes),
            static_loops=context.static_loops,
        )
        if axes := self.rotary_positions(patches):
            pairs = jnp.repeat(jnp.stack(axes, -1), self.spec.head_dim // 4, axis=-1)
            own = replace(own, rotary_positions=pairs)
        states = [scope.distribution.constrain(self.embed(pixels, patches, scope), HIDDEN)]
        for stack in self.stacks():
            states.append(scans.scan([stack], Carry(states[-1]), scope, own, False).x)
        return states[1:]
