"""Every use of Keras's private API. `tests/test_private_keras.py` holds each to its contract."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import keras
import optree


def pin(variable: keras.Variable, layout: keras.distribution.TensorLayout) -> None:
    """Moves a variable to `layout`, and keeps it there through later assignments."""
    replace(variable, variable.value, layout)


def replace(
    variable: keras.Variable, value: jax.Array, layout: keras.distribution.TensorLayout
) -> None:
    """Gives a variable a value of another shape or type, which `assign` refuses to do."""
    variable._shape = tuple(value.shape)
    variable._dtype = value.dtype.name
    variable._layout = layout
    # `assign` alone keeps a value whose placement is equivalent, and the step then compiles twice.
    variable.assign(jax.device_put(value, layout.backend_layout))


def remove_layer(parent: keras.layers.Layer, name: str) -> None:
    """Sets that attribute to `None`. Keras itself would keep the layer, and its weights."""
    parent._tracker.untrack(getattr(parent, name))
    setattr(parent, name, None)


def register_static(kind: type) -> None:
    """Has Keras's data adapters pass on such an object as it is, though it differs by batch."""

    def unflatten(held: Any, children: Any) -> Any:
        return held.value

    optree.register_pytree_node(kind, lambda x: ((), _Unchecked(x)), unflatten, namespace="keras")


@dataclass(frozen=True)
class _Unchecked:
    """Keras requires each batch to have the structure of the first."""

    value: Any = field(compare=False)


def own_layout(variable: keras.Variable) -> keras.distribution.TensorLayout | None:
    """The layout that a variable was given, or took from the weight whose state it holds."""
    return variable._layout


def own_sharding(variable: keras.Variable) -> jax.sharding.NamedSharding | None:
    """As `own_layout`, in JAX's terms, in which Keras may already hold it."""
    layout = own_layout(variable)
    return getattr(layout, "backend_layout", layout)


def layout_of(sharding: jax.sharding.NamedSharding) -> keras.distribution.TensorLayout:
    devices, names = sharding.mesh.devices, list(sharding.mesh.axis_names)
    return NestedLayout(sharding.spec, keras.distribution.DeviceMesh(devices.shape, names, devices))


class NestedLayout(keras.distribution.TensorLayout):
    """A layout that may split one dimension over several mesh axes, which Keras's refuses."""

    def _validate_axes(self) -> None:
        pass


def forget_validation_batches(options: dict[str, Any]) -> None:
    """`fit` tells `evaluate` to use the batches that it was given at first, and not `x`."""
    options.pop("_use_cached_eval_dataset", None)


def is_better_higher(metric: keras.metrics.Metric) -> bool:
    return getattr(metric, "_direction", None) == "up"


def has_schedule(optimizer: keras.optimizers.Optimizer) -> bool:
    return isinstance(optimizer._learning_rate, keras.optimizers.schedules.LearningRateSchedule)


@contextlib.contextmanager
def rate_fixed(
    optimizer: keras.optimizers.Optimizer, rate: jax.Array | None = None
) -> Iterator[None]:
    """Within this the optimizer takes `rate`, if there is one, in place of its schedule's."""
    if rate is not None:
        vars(optimizer)["_get_current_learning_rate"] = lambda: rate
    try:
        yield
    finally:
        vars(optimizer).pop("_get_current_learning_rate", None)


@contextlib.contextmanager
def shaped_as(pairs: Sequence[tuple[keras.Variable, Any]]) -> Iterator[None]:
    """Within this each variable claims the shape of the array beside it."""
    before = [(variable, variable.shape) for variable, _ in pairs]

    def claim(variable: keras.Variable, shape: tuple[int, ...]) -> None:
        variable._shape, variable._ndim = tuple(shape), len(shape)

    for variable, array in pairs:
        claim(variable, array.shape)
    try:
        yield
    finally:
        for variable, shape in before:
            claim(variable, shape)


def tell_muon_shapes(
    optimizer: keras.optimizers.Muon, shape_of: Callable[[keras.Variable], tuple[int, ...]]
) -> None:
    """Muon tells a matrix by these shapes, when it is built and when it decays weights."""
    decide = optimizer._should_use_adamw

    def by_shape(variable: keras.Variable) -> bool:
        with shaped_as([(variable, jax.ShapeDtypeStruct(shape_of(variable), variable.dtype))]):
            return bool(decide(variable))

    vars(optimizer)["_should_use_adamw"] = by_shape


def clip_in_parts(optimizer: keras.optimizers.Optimizer, over_parts: Callable[..., Any]) -> None:
    """`over_parts(variable, clip)` is what applies `clipnorm` to that variable's gradient."""
    apply = optimizer._backend_apply_gradients

    def clipped_first(grads: Any, variables: Sequence[keras.Variable]) -> None:
        if (limit := optimizer.clipnorm) and limit > 0:
            pairs = zip(grads, variables, strict=True)
            grads = [over_parts(v, optimizer._clip_by_norm)(jnp.asarray(g)) for g, v in pairs]
        optimizer.clipnorm = None
        try:
            apply(grads, variables)
        finally:
            optimizer.clipnorm = limit

    vars(optimizer)["_backend_apply_gradients"] = clipped_first


class LateClipping:
    """Mixed into an optimizer. Its `update_step` gets a gradient and a factor to multiply it by.

    Keras would apply `global_clipnorm` first, and a loop over layers then needs a second copy of
    all the gradients. The optimizer gives `_squared_norm(gradient)`.
    """

    def _clip_gradients(self: keras.optimizers.Optimizer, grads: Any) -> list[tuple[Any, Any]]:
        if not (limit := self.global_clipnorm) or limit < 0:
            return [(each, 1.0) for each in keras.optimizers.Optimizer._clip_gradients(self, grads)]
        norm = jnp.sqrt(sum(map(self._squared_norm, grads)))
        factor = limit / jnp.maximum(norm, limit)
        return [(each, factor) for each in grads]


class OwnDecay:
    """Mixed into an optimizer. Keras leaves alone a variable of which `_decays_itself` is true."""

    def _apply_weight_decay(self: keras.optimizers.Optimizer, variables: Any) -> None:
        others = [variable for variable in variables if not self._decays_itself(variable)]
        keras.optimizers.Optimizer._apply_weight_decay(self, others)

    def decay_of(self: keras.optimizers.Optimizer, variable: keras.Variable) -> float:
        return (self.weight_decay or 0.0) if self._use_weight_decay(variable) else 0.0


class OwnQuantize:
    """Mixed into a layer. Keras 3.15 wraps each one's `quantize`, and allows only its own modes."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls, *args, **kwargs)
        vars(layer).pop("quantize", None)
        return layer


class LoopChanges:
    """Mixed into a model, ahead of `keras.Model`."""

    def _get_metrics_result_or_logs(self: keras.Model, logs: Any) -> dict[str, Any]:
        """Keras would report the last step's logs for the whole epoch, as steps log more keys."""
        return dict(self.get_metrics_result())

    def _purge_model_variables(self, *args: Any, **kwargs: Any) -> None:
        """Keras empties the variables before a step, and so loses the model if the step raises.

        The step donates their memory, so nothing is gained by it.
        """
