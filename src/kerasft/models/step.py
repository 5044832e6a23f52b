"""One optimizer update, or one evaluation batch, as pure functions of the weights."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import keras
from jax import Array

from kerasft.distribution.rules import Axes
from kerasft.distribution.weights import Values
from kerasft.layers.experts import router_loss
from kerasft.losses import NextToken
from kerasft.models import budget, inputs
from kerasft.models.backbone import Backbone
from kerasft.models.inputs import Rows
from kerasft.notices import notify
from kerasft.ops.cross_entropy import Walk, cross_entropy
from kerasft.planning import report, search
from kerasft.planning.work import Split, Work

Sums = dict[str, Array]
T = TypeVar("T")


@dataclass
class Step:
    backbone: Backbone
    objective: NextToken
    gradient_checkpointing: bool | None = None
    # In place of the config's.
    router_aux_loss_coef: float | None = None
    # The optimizer's values for each one that trains.
    slots: float = 0
    # The latest that was made, to explain an error by.
    plan: search.Plan | None = None

    @property
    def router_weight(self) -> float | None:
        mixture, given = self.backbone.spec.mixture, self.router_aux_loss_coef
        return mixture.loss_coefficient if mixture and given is None else given

    def make_plan(
        self, shape: Sequence[int], training: bool, any_mesh: bool = False
    ) -> search.Plan:
        """`shape` is `[batch_size, length]` or `[batch_size, accumulation steps, length]`."""
        backbone = self.backbone
        work = Work(
            backbone.spec,
            backbone.tensors(),
            backbone.compute_dtype,
            shape[0],
            math.prod(shape[1:-1]),
            shape[-1],
            self.slots,
            forward_only=not training,
            mesh=None if any_mesh else backbone.distribution.shape,
            gradient_checkpointing=self.gradient_checkpointing,
        )
        self.plan = search.choose(work, backbone.hardware)
        if backbone.check_memory:
            budget.require_fit(self.plan)
        return self.plan

    def evaluate(self, values: Values, rows: Rows) -> Sums:
        split = self.make_plan(rows["token_ids"].shape, training=False).split
        return self._add_up(lambda micro: self._sums(values, micro, split), rows, split)

    def gradients(
        self, trainable: Values, frozen: Values, rows: Rows, iteration: Array
    ) -> tuple[Values, Sums]:
        """The gradient of the mean loss over all the rows, and the objective's sums."""
        plan = self.make_plan(rows["token_ids"].shape, training=True)
        notify(
            f"A step takes about {report.size(plan.memory.total)} per device: "
            f"{report.settings(plan, self.backbone.kernel.name)}."
        )
        split, train_head = plan.split, self.backbone.head_layer().table.key in trainable
        key = jax.random.fold_in(jax.random.key(0), iteration)
        shardings = {w.key: w.sharding for w in self.backbone.weights if w.key in trainable}

        def loss(trainable: Values, micro: Rows) -> tuple[Array, Sums]:
            row_keys = jax.vmap(jax.random.fold_in, (None, 0))(key, micro["row_seeds"][:, 0])
            sums = self._sums({**frozen, **trainable}, micro, split, row_keys, train_head)
            weight = self.router_weight
            return sums["loss"] + weight * sums["aux_loss"] if weight else sums["loss"], sums

        def differentiate(micro: Rows) -> tuple[Values, Sums]:
            gradients, sums = jax.grad(loss, has_aux=True)(trainable, micro)
            return jax.lax.with_sharding_constraint(gradients, shardings), sums

        gradients, sums = self._add_up(differentiate, rows, split)
        return {name: per_count(gradient, sums) for name, gradient in gradients.items()}, sums

    def _sums(
        self,
        values: Values,
        rows: Rows,
        split: Split,
        row_keys: Array | None = None,
        train_head: bool = False,
    ) -> Sums:
        distribution, scope = self.backbone.distribution, self.backbone.scope(values, row_keys)
        hidden, routing = self.backbone.hidden(scope, rows, split.keep_products)
        layer, chunk = self.backbone.head_layer(), self.backbone.hardware.loss_chunk
        weight = layer.table
        by_token: Axes
        if split.spread_head:
            by_token, by_entry = ("pooled_rows", None), "spread_vocabulary"
            head = values[weight.key].astype(scope.dtype)
        else:
            by_token, by_entry, head = ("rows", "length"), "vocabulary", scope.read(weight)
        tokens = distribution.spec(by_token, hidden.shape[:2])
        axes, cap = split.mesh.mesh_axes(by_entry), self.backbone.spec.logit_cap
        walk = Walk(distribution.mesh, tokens, axes, chunk, train_head, layer.row_ids, cap)
        score = functools.partial(cross_entropy, walk, hidden, head, layer.own_rows(scope))
        sums = self.objective.sums(score, rows)
        return sums if routing is None else sums | {"aux_loss": router_loss(routing, rows)}

    def _add_up(self, work: Callable[[Rows], T], rows: Rows, split: Split) -> T:
        """Sums `work` over micro-batches, which each take some of every device's rows."""
        distribution = self.backbone.distribution
        shape = split.mesh.shards("rows"), split.micro_batches, split.rows

        def arrange(x: Array) -> Array:
            x = inputs.flatten(x)
            x = jnp.pad(x, [(0, math.prod(shape) - len(x)), (0, split.length - x.shape[1])])
            x = x.reshape(*shape, -1).swapaxes(0, 1).reshape(split.micro_batches, -1, x.shape[1])
            return distribution.constrain(x, (None, "rows", None))

        stacked, work = jax.tree.map(arrange, rows), jax.jit(work)

        def micro_batch(index: Array | int) -> Rows:
            return {name: x[index] for name, x in stacked.items()}

        def add(index: Array, total: T) -> T:
            return jax.tree.map(jnp.add, total, work(micro_batch(index)))

        with self.backbone.precision():
            if split.micro_batches == 1:
                return work(micro_batch(0))
            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(work, micro_batch(0)))
            # An epoch's last batch ends in empty rows, which need no work.
            used = (stacked["target_weights"] != 0).any((1, 2)) * (jnp.arange(shape[1]) + 1)
            return jax.lax.fori_loop(0, used.max(), add, zeros)


def per_count(total: Array, sums: Sums) -> Array:
    return total / jnp.where(sums["count"] == 0, 1, sums["count"])


def apply_if_finite(
    optimizer: keras.optimizers.Optimizer,
    state: tuple[Sequence[Array], Sequence[Array]],
    gradients: Sequence[Array],
    sums: Sums,
) -> tuple[Any, Array, Array]:
    """Updates `(weights, optimizer variables)`, or leaves every bit of them as it was.

    Returns:
        The state, the gradient's norm before clipping, and whether the update was made.
    """
    weights, slots = state
    norm = jnp.sqrt(sum(jnp.square(gradient).sum() for gradient in gradients))
    applied = jnp.isfinite(norm) & jnp.isfinite(sums["loss"]) & (sums["count"] > 0)

    def update(state: Any) -> Any:
        return tuple(map(list, optimizer.stateless_apply(state[1], gradients, state[0])))

    # Choosing between the old values and the new, one by one, would hold both.
    kept = jax.lax.cond(applied, update, lambda state: state, (list(weights), list(slots)))
    return kept, norm, applied


def learning_rate(optimizer: keras.optimizers.Optimizer, slots: Sequence[Array]) -> tuple[Any, Any]:
    """The number of updates so far, and the rate of the next."""
    with keras.StatelessScope(state_mapping=list(zip(optimizer.variables, slots, strict=True))):
        convert = keras.ops.convert_to_tensor
        return convert(optimizer.iterations), convert(optimizer.learning_rate, "float32")


def record(
    metrics: Sequence[keras.metrics.Mean], state: Sequence[Array], sums: Sums
) -> tuple[list[Array], Sums]:
    """Adds a batch to the running means, by its count. Gives their state and their results."""
    variables = [variable for metric in metrics for variable in metric.variables]
    with keras.StatelessScope(state_mapping=list(zip(variables, state, strict=True))) as scope:
        for metric in metrics:
            metric.update_state(per_count(sums[metric.name], sums), sample_weight=sums["count"])
        results = {metric.name: metric.result() for metric in metrics}
    return [scope.get_current_value(variable) for variable in variables], results
