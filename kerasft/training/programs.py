"""A model's compiled steps, and the state on the mesh that they work on."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax import Array

from kerasft._internal import private_keras
from kerasft._internal.errors import InputError
from kerasft._internal.notices import notify
from kerasft.backbones import inputs
from kerasft.data.batch import Batch
from kerasft.modeling.weights import Values, Weight
from kerasft.objectives.objective import Sums
from kerasft.optimizers import catalogue
from kerasft.planning import budget, report
from kerasft.planning.workload import Split
from kerasft.saving import loading
from kerasft.training import loss_scaling, means, step
from kerasft.training.loader import Ticket
from kerasft.training.planner import Planner
from kerasft.training.step import Step
from kerasft.training.step_function import State, StepFunction


class Programs:
    """What a task's `train_step`, `test_step` and `make_*_function` do.

    Attributes:
        redeem: From a step's number to its batch, while a batch source reads the model.
    """

    def __init__(self, model: keras.Model, first: Step) -> None:
        self._model, self.means = model, means.Means()
        self.planner = Planner(first)
        self.redeem: Callable[[int], Batch] | None = None
        # By whether it trains, and by the batch's shapes.
        self._splits: dict[object, Split] = {}
        # The weights that the compiled functions, and the optimizer, were made for.
        self._traced_for = self._optimizing = ""
        # The frozen models' weights as a compiled step's inputs, while it is traced.
        self._lent: list[Values] | None = None

    @property
    def step(self) -> Step:
        return self.planner.step

    def use(self, new: Step, is_new_optimizer: bool) -> None:
        routed = ["aux_loss"] if new.backbone.spec.mixture else []
        self.planner = Planner(new)
        self.means = means.Means([*new.objective.logged()[1:], *routed], new.metrics)
        self._optimizing = "" if is_new_optimizer else self._optimizing
        self._traced_for = ""

    @contextlib.contextmanager
    def on_mesh(self) -> Iterator[None]:
        own, chosen = self.step.backbone.distribution, keras.distribution.distribution()
        if chosen is not None and getattr(chosen, "mesh", None) != own.mesh:
            raise InputError(
                f"This model was loaded on the mesh {own}, but {chosen} is set now. "
                "Call keras.distribution.set_distribution before from_preset."
            )
        with own.scope(), budget.explaining(lambda: self.planner.latest):
            yield

    def promote(self) -> None:
        """In bfloat16 a small update rounds to nothing, and training stalls."""
        model = self._model
        narrow = [w for w in model.trainable_weights if w.dtype != "float32" and not w.quantization]
        loading.widen(narrow, model.backbone, model.origin)
        self.planner.slots = catalogue.slots_per_weight(model.optimizer, model.trainable_weights)

    def state(self) -> list[keras.Variable]:
        model = self._model
        optimizer = model.optimizer.variables if model.compiled and model.optimizer else []
        return [*model.metrics_variables, *optimizer]

    def settle(self) -> None:
        """Puts all state on the mesh, and drops compiled functions made for other weights."""
        model, distribution = self._model, self.step.backbone.distribution
        for variable in [*model.weights, *self.state()]:
            inherited = variable.shape and distribution.get_variable_layout(variable)
            private_keras.pin(variable, inherited or distribution.replicated())
        groups = model.trainable_weights, model.non_trainable_weights
        if (now := repr([*map(_describe, groups), distribution.shape])) != self._traced_for:
            model.train_function = model.test_function = model.predict_function = None
            self._traced_for, self._splits = now, {}

    def prepare(self) -> None:
        """Builds the optimizer for the weights that train now."""
        model = self._model
        if model.compiled and model.optimizer is not None:
            self.promote()
            if not (trainable := _describe(model.trainable_weights)):
                raise InputError("No weight is trainable. Set model.trainable = True.")
            if not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
            elif self._optimizing not in ("", trainable):
                raise InputError(
                    "The trainable weights have changed since the optimizer was built, as they do "
                    "when a picture first brings in an adapter's part for the tower. "
                    "Call model.compile again, with a new optimizer."
                )
            self._optimizing = trainable
            self.planner.slots = catalogue.slots_per_weight(
                model.optimizer, model.trainable_weights
            )
        self.settle()

    def train_function(self) -> Callable[..., Any]:
        optimizer = self._model.optimizer
        rate = jax.jit(lambda slots: step.learning_rate(optimizer, slots)[1])

        def traced(state: State, data: Any, others: list[Values], *rate: Array) -> Any:
            with private_keras.rate_fixed(optimizer, *rate):
                return self.lending_step(state, data, others)

        def given(state: State) -> tuple[Any, ...]:
            """So the compiled step is the same for any schedule, and a cache can keep it."""
            rates = (rate(state[2]),) if private_keras.has_schedule(optimizer) else ()
            return self._others(), *rates

        return self._function(traced, given, training=True)

    def lending_step(self, state: State, data: Any, others: list[Values]) -> Any:
        """The model's `train_step`, with the frozen models' weights as inputs."""
        with self._lending(others):
            return self._model.train_step(state, data)

    def test_function(self) -> Callable[..., Any]:
        def traced(state: State, data: Any, others: list[Values]) -> Any:
            with self._lending(others):
                return self._model.test_step(state, data)

        return self._function(traced, lambda state: (self._others(),), training=False)

    def _function(self, traced: Any, given: Any, training: bool) -> Callable[..., Any]:
        model, spec = self._model, self.step.backbone.spec
        groups = [model.trainable_variables, model.non_trainable_variables]
        groups += [model.optimizer.variables] if training else []
        shardings = [
            [v.value.sharding for v in group] for group in (*groups, model.metrics_variables)
        ]

        def plan(data: Any) -> None:
            self._split(jax.eval_shape(lambda x: inputs.with_targets(x, spec), data), training)

        function = StepFunction(traced, (0, 2, 3) if training else (2,), shardings, given, plan)
        run = function.eager if model.run_eagerly or not model.jit_compile else function
        return lambda state, iterator: run(state, self._redeemed(next(iterator)))

    def _redeemed(self, data: Any) -> Any:
        if not (isinstance(data, tuple) and isinstance(data[0], Ticket)):
            return data
        assert self.redeem
        return (self.redeem(data[0].number()),)

    def _split(self, batch: Batch, training: bool) -> Split:
        """Each shape is planned once. A compiled step asks before it is traced."""
        key = training, batch.token_ids.shape, batch.encoder_length, batch.picture_sizes
        if key not in self._splits:
            plan = self.planner.for_batch(batch, training)
            self._splits[key] = plan.split
            if training:
                is_fused = plan.work.kernel(plan.hardware) != "blockwise"
                kernel = self.step.backbone.kernel.name if is_fused else "blockwise"
                settings = report.settings(plan, kernel, batch.copies is not None)
                notify(
                    f"A step takes about {report.size(plan.memory.total)} per device: {settings}."
                )
        return self._splits[key]

    def _others(self) -> list[Values]:
        if self._lent is not None:
            return self._lent
        return [{w.key: w.value for w in m.weights} for m in self.step.objective.frozen_models()]

    @contextlib.contextmanager
    def _lending(self, others: list[Values]) -> Iterator[None]:
        self._lent = others
        try:
            yield
        finally:
            self._lent = None

    def train_step(self, state: State, data: Any) -> tuple[Sums, State]:
        model, (trainable, frozen, slots, metric_state) = self._model, state
        batch = inputs.with_targets(data, self.step.backbone.spec)
        iteration, learning_rate = step.learning_rate(model.optimizer, slots)
        by_key, sums = self.step.gradients(
            _by_key(model.trainable_variables, trainable),
            _by_key(model.non_trainable_variables, frozen),
            batch,
            self._split(batch, training=True),
            self._others(),
            iteration,
            loss_scaling.scale(model.optimizer, slots),
        )
        # Scales change with their weight, though Keras wants a gradient for each variable.
        gradients = [by_key.get(w.key, jnp.zeros(())) for w in model.trainable_variables]
        may_branch = not self.step.backbone.hardware.static_loops
        (trainable, slots), norm, applied = step.apply_if_finite(
            model.optimizer, (trainable, slots), gradients, sums, may_branch
        )
        slots = loss_scaling.updated(model.optimizer, slots, sums["loss"], norm)
        counted = jax.tree.map(lambda total: jnp.where(applied, total, 0), sums)
        metric_state, _ = self.means.record(model.metrics, metric_state, counted)
        logs = self.means.of_step(model.metrics, sums)
        logs |= {"grad_norm": norm, "learning_rate": learning_rate, "tokens": batch.count_tokens()}
        return logs, (trainable, frozen, slots, metric_state)

    def test_step(self, state: State, data: Any) -> tuple[Sums, State]:
        model, (trainable, frozen, metric_state) = self._model, state
        values = _by_key(
            [*model.trainable_variables, *model.non_trainable_variables], [*trainable, *frozen]
        )
        batch = inputs.with_targets(data, self.step.backbone.spec)
        sums = self.step.evaluate(values, batch, self._split(batch, training=False), self._others())
        metric_state, logs = self.means.record(model.metrics, metric_state, sums)
        return logs, (trainable, frozen, metric_state)


def _by_key(weights: Sequence[Weight], values: Sequence[Array]) -> dict[str, Array]:
    return {weight.key: value for weight, value in zip(weights, values, strict=True)}


def _describe(weights: Sequence[Weight]) -> str:
    return "".join(f"{weight.key}{weight.shape};" for weight in weights)
