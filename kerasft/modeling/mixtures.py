"""Feed-forward layers that route each token to a few experts, and the loss that spreads them."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from kerasft.modeling.cost import Conditions, Cost
from kerasft.modeling.experts import Experts
from kerasft.modeling.layer import Layer
from kerasft.modeling.mlp import MLP, MLPSettings
from kerasft.modeling.norm import Norm, NormSettings, Scale, normalised
from kerasft.modeling.paths import LayerPath, Role
from kerasft.modeling.projection import Projection
from kerasft.modeling.scope import Scope
from kerasft.modeling.settings import Mixture
from kerasft.ops.mask import Mask


class MixtureOfExperts:
    """Its parts are stored side by side in their block."""

    has_input_norm = False

    def __init__(self, block: LayerPath, width: int, mlp: MLPSettings, mixture: Mixture) -> None:
        self._width, self._mixture, routes = width, mixture, ("routes", mixture.experts)
        # A router is small, and rounding it would send tokens to other experts.
        path = (block / "router").in_floats()
        self._router = Projection(path, ("embed", width), routes, mixture.router_bias)
        self._experts = Experts(block / "experts", width, mlp, mixture)
        self._balance = mixture.groups and _Balance(block / "balance", routes)
        self._shared: MLP | None = None
        if mixture.shared_width:
            kind = _GatedShared if mixture.gates_shared else MLP
            shared = replace(mlp, inner_width=mixture.shared_width)
            self._shared = kind(block / "shared_expert", width, shared)

    def parts(self) -> list[Layer]:
        return [self._router, self._experts, *filter(None, (self._balance, self._shared))]

    def routed(self, x: Array, scope: Scope, static_loops: bool) -> tuple[Array, Array]:
        chosen, gates, routing = self._route(x, scope)
        output = self._experts.mix(x, chosen, gates, scope, static_loops)
        return output + self._shared.forward(x, scope) if self._shared else output, routing

    def _route(self, x: Array, scope: Scope) -> tuple[Array, Array, Array]:
        """Each token's experts, their gates, and its choices and shares, `[..., 2, experts]`."""
        mixture = self._mixture
        if self._balance:
            # These routers are trained in float32: their scores lie too close for bfloat16.
            logits = self._router.forward(x.astype(jnp.float32), replace(scope, dtype="float32"))
            scores = jax.nn.sigmoid(logits)
            chosen = self._within_groups(scores + scope.read(self._balance.bias, "float32"))
            gates, shares = jnp.take_along_axis(scores, chosen, -1), _summing_to_one(scores)
        else:
            shares = jax.nn.softmax(self._router.forward(x, scope).astype(jnp.float32))
            gates, chosen = jax.lax.top_k(shares, mixture.chosen)
        gates = (_summing_to_one(gates) if mixture.normalised else gates) * mixture.scale
        choices = (chosen[..., None] == jnp.arange(mixture.experts)).sum(-2)
        return chosen, gates, jnp.stack([choices, shares], -2)

    def _within_groups(self, scores: Array) -> Array:
        """The best experts of the best groups. A group scores the sum of its best two."""
        assert self._mixture.groups
        count, chosen = self._mixture.groups
        if chosen < count:
            grouped = scores.reshape(*scores.shape[:-1], count, -1)
            best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(-1), chosen)[1]
            is_open = (best[..., None] == jnp.arange(count)).any(-2)
            scores = jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(scores.shape)
        return jax.lax.top_k(scores, self._mixture.chosen)[1]

    def cost(self, conditions: Conditions) -> Cost:
        """What routed experts compute is never kept."""
        mesh, width = conditions.mesh, self._width
        pooled = 1 if conditions.static_loops else mesh.expert_shards(self._mixture.experts)
        own = Cost(live=5 * width * pooled, sent=conditions.passes * 2 * width * (pooled - 1))
        return own.plus(self._shared.cost(_whole(conditions))) if self._shared else own


def _whole(conditions: Conditions) -> Conditions:
    """An MLP beside experts takes a row whole."""
    return conditions._replace(mlp_tiles=1)


def _summing_to_one(x: Array) -> Array:
    return x / (x.sum(-1, keepdims=True) + 1e-20)


class _Balance(Layer):
    """A bias that steers the choice of experts and not their gates. Tuning leaves it as it is."""

    def __init__(self, path: LayerPath, routes: tuple[str, int]) -> None:
        super().__init__(path)
        self.bias = self.new_weight("bias", dict([routes]), Role.BUFFER, "float32")


class _GatedShared(MLP):
    """A shared expert whose share each token chooses."""

    def __init__(self, path: LayerPath, width: int, settings: MLPSettings) -> None:
        super().__init__(path, width, settings)
        self.share = Projection((path / "share").in_floats(), ("embed", width), ("routes", 1))

    def forward(self, x: Array, scope: Scope) -> Array:
        return super().forward(x, scope) * jax.nn.sigmoid(self.share.forward(x, scope))


class ExpertsBesideMLP(MixtureOfExperts):
    """Gemma 4's. The MLP, the experts and the router each normalise the block's states apart."""

    has_input_norm = True

    def __init__(
        self, block: LayerPath, width: int, mlp: MLPSettings, mixture: Mixture, norm: NormSettings
    ) -> None:
        super().__init__(block, width, mlp, mixture)
        embed, self._epsilon = ("embed", width), norm.epsilon
        names = "mlp_norm", "dense_output_norm", "experts_norm", "experts_output_norm"
        self._norms = [Norm(block / name, embed, norm) for name in names]
        self._mlp = MLP(block / "mlp", width, mlp)
        self._router_scale = Scale(block / "router_scale", embed)
        self._gate_scale = Scale(block / "gate_scale", ("routes", mixture.experts))

    def parts(self) -> list[Layer]:
        return [*super().parts(), *self._norms, self._mlp, self._router_scale, self._gate_scale]

    def routed(self, x: Array, scope: Scope, static_loops: bool) -> tuple[Array, Array]:
        before_mlp, after_mlp, before_experts, after_experts = (
            functools.partial(norm.forward, scope=scope) for norm in self._norms
        )
        judged = self._router_scale.forward(normalised(x, self._epsilon), scope) * self._width**-0.5
        chosen, gates, routing = self._route(judged.astype(x.dtype), scope)
        gates *= scope.read(self._gate_scale.scale, "float32")[chosen]
        sparse = self._experts.mix(before_experts(x), chosen, gates, scope, static_loops)
        return after_mlp(self._mlp.forward(before_mlp(x), scope)) + after_experts(sparse), routing

    def cost(self, conditions: Conditions) -> Cost:
        return super().cost(conditions).plus(self._mlp.cost(_whole(conditions)))


def router_loss(routing: Array, mask: Mask, padding_mask: Array, shares: Array) -> Array:
    """Switch Transformer's balancing loss of each example, weighted by its positions' `shares`.

    `routing` is the mean over the blocks. Taken over a batch, as in transformers, the loss would
    depend on which examples shared a micro-batch.
    """
    real = padding_mask.astype(jnp.float32)
    by_end = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=real.shape[1]))

    def seen(x: Array) -> Array:
        """The sum over what each position sees. At an example's end, that is the example."""
        return (x - by_end(x, mask.last_query + 1)).cumsum(1)

    totals, lengths = seen(routing * real[..., None, None]), seen(real)
    weights = by_end(shares, mask.last_query)
    losses = (totals[..., 0, :] * totals[..., 1, :]).sum(-1) / jnp.maximum(lengths, 1) ** 2
    return routing.shape[-1] * (losses * weights).sum()
