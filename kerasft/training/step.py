"""One optimizer update, or one evaluation batch, as pure functions of the weights and a plan."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import keras
from jax import Array

from kerasft._internal.errors import InputError
from kerasft.backbones.backbone import Backbone
from kerasft.data.batch import Batch
from kerasft.modeling.heads import Head, LossLayout
from kerasft.modeling.mixtures import router_loss
from kerasft.modeling.paths import Role, is_matrix
from kerasft.modeling.stand_ins import with_stand_ins
from kerasft.modeling.weights import Values, Weight
from kerasft.objectives.objective import Objective, Sums
from kerasft.objectives.replies import scores_by_example
from kerasft.optimizers.quantized_gradients import QuantizedGradient, squared_norm
from kerasft.planning.workload import Split
from kerasft.training import metrics as keras_metrics
from kerasft.training.accumulation import GradientSum
from kerasft.training.means import per_count

T = TypeVar("T")


class Options(NamedTuple):
    """As `compile` takes them."""

    gradient_checkpointing: bool | None = None
    # In place of the config's.
    router_aux_loss_coef: float | None = None
    neftune_noise_alpha: float | None = None
    share_prefixes: bool = True


@dataclass(frozen=True)
class Step:
    backbone: Backbone
    head: Head
    objective: Objective
    options: Options
    # The Keras metrics that are fed the head's outputs.
    metrics: tuple[keras.metrics.Metric, ...] = ()

    def weights(self) -> list[Weight]:
        return [*self.backbone.weights, *self.head.weights]

    @property
    def router_weight(self) -> float | None:
        mixture, given = self.backbone.spec.mixture, self.options.router_aux_loss_coef
        return mixture.loss_coefficient if mixture and given is None else given

    def learning_settings(self) -> dict[str, Any]:
        """What it does to the gradient. Each is `None` for plain next-token training."""
        own = {type(self.objective).__name__: self.objective.public_config()}
        return {
            "loss": None if own == {"NextToken": {}} else keras.saving.serialize_keras_object(own),
            "router_aux_loss_coef": self.router_weight,
            "neftune_noise_alpha": self.options.neftune_noise_alpha or None,
        }

    def evaluate(
        self, values: Values, batch: Batch, split: Split, others: Sequence[Values]
    ) -> Sums:
        """`others` are the weights of the objective's frozen models."""
        overview = self._overview(values, batch, split)
        return self._add_up(lambda b: self._sums(values, b, split, overview, others), batch, split)

    def scores(self, values: Values, batch: Batch, split: Split, examples: int) -> Array:
        """The log-probabilities of this batch's examples, at their places among all the data's."""
        return self.forward(values, batch, split, functools.partial(scores_by_example, examples))

    def gradients(
        self,
        trainable: Values,
        frozen: Values,
        batch: Batch,
        split: Split,
        others: Sequence[Values],
        iteration: Array,
        loss_scale: Array | None = None,
    ) -> tuple[dict[str, Any], Sums]:
        """The gradient of the mean loss over all the rows, and the objective's sums.

        A quantized weight's may be a `QuantizedGradient`, and its scales have none.
        """
        key, values = jax.random.fold_in(jax.random.key(0), iteration), {**frozen, **trainable}
        learning = [w for w in self.weights() if w.key in trainable and w.role is not Role.SCALES]
        totals = {w.key: GradientSum.of(w) for w in learning if self._is_summed_in_place(w, split)}
        shardings = {w.key: w.sharding for w in learning if w.key not in totals}
        overview = self._overview(values, batch, split)

        def loss(own: Values, anchor: Array, micro: Batch) -> tuple[Array, Sums]:
            row_keys = jax.vmap(jax.random.fold_in, (None, 0))(key, micro.row_seeds[:, 0])
            keys = row_keys if self.objective.applies_dropout else None
            seed = jax.random.key_data(row_keys).sum()
            stand_ins = {k: functools.partial(s.stand_in, anchor, seed) for k, s in totals.items()}
            tables = {w.key: stand_ins[w.key]() for w in learning if _is_quantized_table(w)}
            given = with_stand_ins(learning, {**values, **own}, tables)
            sums = self._sums(given, micro, split, overview, others, keys, stand_ins)
            weight = self.router_weight
            total = sums["loss"] + weight * sums["aux_loss"] if weight else sums["loss"]
            return total if loss_scale is None else total * loss_scale, sums

        def differentiate(micro: Batch) -> tuple[Values, Sums]:
            own = {name: trainable[name] for name in shardings}
            (gradients, _), sums = jax.grad(loss, (0, 1), has_aux=True)(own, jnp.zeros(()), micro)
            return jax.lax.with_sharding_constraint(gradients, shardings), sums

        gradients, sums = self._add_up(differentiate, batch, split)
        count = sums["count"] if loss_scale is None else sums["count"] * loss_scale
        means = {name: per_count(total, count) for name, total in gradients.items()}
        return means | {name: total.mean(count) for name, total in totals.items()}, sums

    def _is_summed_in_place(self, weight: Weight, split: Split) -> bool:
        """The blocks' matrices are most of a model, and only the scan over them reads them."""
        stacks = {stack.name for stack in self.backbone.stacks()}
        is_scanned = is_matrix(weight.role, weight.axes) and weight.key.partition("/")[0] in stacks
        return bool(weight.quantization) or (is_scanned and split.micro_batches > 1)

    def _overview(self, values: Values, batch: Batch, split: Split) -> Sums:
        return self.objective.overview(batch, functools.partial(self.forward, values, batch, split))

    def forward(
        self, values: Values, batch: Batch, split: Split, use: Callable[[Any, Batch], T]
    ) -> T:
        """The sum of what `use` makes of each micro-batch's outputs."""
        return self._add_up(lambda b: use(self._outputs(values, b, split)[0], b), batch, split)

    def _sums(
        self,
        values: Values,
        batch: Batch,
        split: Split,
        overview: Sums,
        others: Sequence[Values],
        row_keys: Array | None = None,
        stand_ins: Mapping[str, Callable[[Array], Array]] | None = None,
    ) -> Sums:
        outputs, routing = self._outputs(values, batch, split, row_keys, stand_ins)
        steps = (
            replace(self, backbone=m.backbone, head=m.head) for m in self.objective.frozen_models()
        )
        frozen = [
            step._outputs(own, batch, split)[0] for step, own in zip(steps, others, strict=True)
        ]
        sums = self.objective.sums(outputs, batch, overview, *frozen)
        if missing := {"count", *self.objective.logged()} - sums.keys():
            name = type(self.objective).__name__
            raise InputError(
                f"{name}.sums must give {min(missing)!r} too. Received: {sorted(sums)}."
            )
        if self.metrics:
            predictions = self.objective.predictions(outputs, batch)
            sums = sums | keras_metrics.sums(self.metrics, predictions)
        sums = {name: jnp.asarray(total, jnp.float32) for name, total in sums.items()}
        if routing is not None:
            shares = self.objective.shares(batch)
            sums["aux_loss"] = router_loss(routing, batch.mask, batch.padding_mask, shares)
        return sums

    def _outputs(
        self,
        values: Values,
        batch: Batch,
        split: Split,
        row_keys: Array | None = None,
        stand_ins: Mapping[str, Callable[[Array], Array]] | None = None,
    ) -> tuple[Any, Array | None]:
        """The head's outputs as an objective takes them, and any routing."""
        scope = self.backbone.scope(values, row_keys)
        scope = replace(
            scope,
            noise_alpha=self.options.neftune_noise_alpha,
            stand_ins=stand_ins or {},
            mlp_tiles=split.mlp_tiles,
            offloads=split.offloads,
        )
        hidden, routing = self.backbone.hidden(scope, batch, split.keep_products)
        return self.head.for_loss(hidden, scope, batch, self._loss_layout(batch, split)), routing

    def _loss_layout(self, batch: Batch, split: Split) -> LossLayout:
        """The chunks' loop has collectives, so all of an accelerator's shards take equal turns."""
        hardware, objective, most = self.backbone.hardware, self.objective, None
        if hardware.is_accelerator:
            # A user's own may give weight to places that have no target.
            is_ours = type(objective).sums.__module__.startswith("kerasft.")
            bounds = batch.bounds if is_ours and not objective.trains_prompts else None
            most = (bounds and bounds.targets) or split.length
        return LossLayout(split.loss_chunk(hardware), split.spread_head, most)

    def _add_up(self, work: Callable[[Batch], T], batch: Batch, split: Split) -> T:
        """Sums `work` over micro-batches, which each take some of every device's rows."""
        shape = (split.mesh.shards("rows"), split.micro_batches, split.rows)
        batch = batch.flattened()
        extra = split.length - batch.token_ids.shape[1]
        padded = batch._replace(encoder=None, pictures=None).map(
            lambda x: jnp.pad(x, [(0, 0), (0, extra)])
        )

        def arrange(x: Array) -> Array:
            # Each shard keeps its own rows, of which the bounds count the first.
            x = jnp.pad(x, [(0, -len(x) % shape[0]), (0, 0)]).reshape(shape[0], -1, x.shape[1])
            x = jnp.pad(x, [(0, 0), (0, math.prod(shape[1:]) - x.shape[1]), (0, 0)])
            x = x.reshape(*shape, -1).swapaxes(0, 1).reshape(split.micro_batches, -1, x.shape[2])
            return self.backbone.distribution.constrain(x, (None, "rows", None))

        padded = padded._replace(encoder=batch.encoder, pictures=batch.pictures)
        stacked, work = padded.map(arrange), jax.jit(work)

        def micro_batch(index: Array | int) -> Batch:
            return stacked.map(lambda x: x[index])

        def add(index: Array, total: T) -> T:
            return jax.tree.map(jnp.add, total, work(micro_batch(index)))

        turns: Array | int = split.micro_batches
        if batch.bounds and batch.bounds.rows:
            turns = math.ceil(batch.bounds.rows / split.rows)
        with self.backbone.precision():
            if turns == 1:
                return work(micro_batch(0))
            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(work, micro_batch(0)))
            if not self.backbone.hardware.static_loops:
                # An epoch's last batch ends in empty rows, as trees do. They need no work.
                turns = (
                    (stacked.target_weights != 0).any((1, 2)) * (jnp.arange(shape[1]) + 1)
                ).max()
            return jax.lax.fori_loop(0, turns, add, zeros)


def _is_quantized_table(weight: Weight) -> bool:
    return bool(weight.quantization) and weight.role is Role.TABLE


def apply_if_finite(
    optimizer: keras.optimizers.Optimizer,
    state: tuple[Sequence[Array], Sequence[Array]],
    gradients: Sequence[Array | QuantizedGradient],
    sums: Sums,
    may_branch: bool = True,
) -> tuple[Any, Array, Array]:
    """Updates `(weights, optimizer variables)`, or leaves every bit of them as it was.

    Returns:
        The state, the gradient's norm before clipping, and whether the update was made.
    """
    weights, slots = state
    norm = jnp.sqrt(sum(map(squared_norm, gradients)))
    applied = jnp.isfinite(norm) & jnp.isfinite(sums["loss"]) & (sums["count"] > 0)

    def update(state: Any) -> Any:
        return tuple(map(list, optimizer.stateless_apply(state[1], gradients, state[0])))

    old = list(weights), list(slots)
    if may_branch:  # Choosing between the old values and the new, a CPU would hold both.
        return jax.lax.cond(applied, update, lambda state: state, old), norm, applied
    return jax.tree.map(functools.partial(jnp.where, applied), update(old), old), norm, applied


def learning_rate(optimizer: keras.optimizers.Optimizer, slots: Sequence[Array]) -> tuple[Any, Any]:
    """The number of updates so far, and the rate of the next."""
    with keras.StatelessScope(state_mapping=list(zip(optimizer.variables, slots, strict=True))):
        convert = keras.ops.convert_to_tensor
        return convert(optimizer.iterations), convert(optimizer.learning_rate, "float32")
