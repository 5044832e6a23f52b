"""All the transformer blocks, as one scan over stacked weights."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kerasft.distribution.weights import Values
from kerasft.layers.attention import Attention
from kerasft.layers.mlp import MLP
from kerasft.layers.norm import Norm
from kerasft.layers.part import HIDDEN, Part, Place, Scope
from kerasft.layers.projection import PRODUCT
from kerasft.layers.rotation import Rotation, rotations
from kerasft.layers.spec import Spec
from kerasft.ops.attention.ring import RESULT

# From (cache, block index, query, key, value) to (cache, output). Training has no cache.
Attend = Callable[[Any, Array, Array, Array, Array], tuple[Any, Array]]


class Blocks(Part):
    def __init__(self, place: Place, spec: Spec) -> None:
        place = replace(place, depth=spec.depth)
        super().__init__(place)
        self._spec = spec

        def norm(name: str, wanted: bool) -> Norm | None:
            return Norm(place / name, spec) if wanted else None

        self.attention_norm = norm("attention_norm", spec.input_norms > 0)
        self.attention = Attention(place / "attention", spec)
        self.attention_output_norm = norm("attention_output_norm", spec.output_norms)
        self.mlp_norm = norm("mlp_norm", spec.input_norms > 1)
        self.mlp = MLP(place / "mlp", spec)
        self.mlp_output_norm = norm("mlp_output_norm", spec.output_norms)

    def _block(
        self, x: Array, scope: Scope, rotation: Rotation | None, index: Array, attend: Any
    ) -> tuple[Array, Any]:
        def normed(norm: Norm | None, y: Array) -> Array:
            return y if norm is None else norm.forward(y, scope)

        spec, taken = self._spec, normed(self.attention_norm, x)
        cache, mixed = attend(index, *self.attention.project(taken, scope, rotation, index))
        update = normed(self.attention_output_norm, self.attention.combine(mixed, scope))
        attended = x + scope.dropout(update, spec.residual_dropout, "attention")
        if spec.input_norms != 1:
            taken = normed(self.mlp_norm, x if spec.parallel else attended)
        update = normed(self.mlp_output_norm, self.mlp.forward(taken, scope))
        return attended + scope.dropout(update, spec.residual_dropout, "mlp"), cache

    def forward(
        self,
        x: Array,
        scope: Scope,
        positions: Array,
        lengths: Array,
        attend: Attend,
        cache: Any = None,
        keep_products: bool = False,
    ) -> tuple[Array, Any]:
        """Runs every block. `lengths` are those of each position's example.

        The backward pass recomputes each block from its input. With `keep_products` it keeps the
        results of matrix multiplication, and recomputes only the cheap work between them.
        """
        rotation_of = rotations(positions, lengths, self._spec)

        def block(carry: tuple[Array, Any], own: tuple[Array, Values]) -> tuple[Any, None]:
            (x, cache), index, local = carry, own[0], scope.for_block(*own)
            with_cache = functools.partial(attend, cache)
            x, cache = self._block(x, local, rotation_of(index), index, with_cache)
            return (scope.distribution.constrain(x, HIDDEN), cache), None

        kept = (PRODUCT, RESULT) if keep_products else ()
        policy = jax.checkpoint_policies.save_only_these_names(*kept)
        stacked = {weight.key: scope.values[weight.key] for weight in self.weights}
        result: tuple[Array, Any] = jax.lax.scan(
            jax.checkpoint(block, policy=policy, prevent_cse=False),
            (x, cache),
            (jnp.arange(self._spec.depth), stacked),
        )[0]
        return result
