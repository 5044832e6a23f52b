"""What the optimizers share: a Keras optimizer made of a rule on arrays."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import keras
from jax import Array, lax

from kerasft._internal import private_keras
from kerasft._internal.errors import InputError
from kerasft.modeling.paths import Role
from kerasft.modeling.weights import Weight
from kerasft.ops import rounding
from kerasft.ops.quantization import Int8
from kerasft.optimizers.quantized_gradients import QuantizedGradient, Rounded, squared_norm
from kerasft.optimizers.slots import Form, Slot

# The names of norms' weights and of biases, in kerasft's layers and in Keras's.
NORMS_AND_BIASES = "^(scale|bias|gamma|beta)$"

Shapes = dict[str, jax.ShapeDtypeStruct]
State = dict[str, Array]
T = TypeVar("T")


class Optimizer(private_keras.LateClipping, private_keras.OwnDecay, keras.optimizers.Optimizer):
    """A subclass names its slots and gives the direction of a step. Keras decays the weights."""

    # The constructor's own arguments, each kept as an attribute.
    _settings: tuple[str, ...] = ()

    def __init__(self, learning_rate: Any, weight_decay: float, **kwargs: Any) -> None:
        super().__init__(learning_rate, weight_decay=weight_decay, **kwargs)
        self.exclude_from_weight_decay(var_names=[NORMS_AND_BIASES])

    def _shapes(self, form: Form) -> Shapes:
        """The slots that such a weight needs."""
        raise NotImplementedError

    def _direction(self, form: Form, gradient: Array, state: State) -> tuple[Array, State]:
        """What the weight loses at a learning rate of 1, and the slots' next values."""
        raise NotImplementedError

    def _layers_at_a_time(self, form: Form) -> int:
        return 1

    @property
    def _count(self) -> Array:
        """The number of this update, from 1."""
        return keras.ops.convert_to_tensor(self.iterations) + 1

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self._slots = {
            id(weight): {
                name: Slot(weight, name, like)
                for name, like in self._shapes(Form.of(weight)).items()
            }
            for weight in variables
            if not is_scales(weight)
        }

    def update_step(self, clipped: Any, variable: keras.Variable, learning_rate: Any) -> None:
        if is_scales(variable):
            return
        gradient, factor = clipped
        form, slots = Form.of(variable), self._slots[id(variable)]
        rate = keras.ops.cast(learning_rate, "float32")
        held = variable.with_scales() if self._is_quantized(variable) else [variable]

        def update(gradient: Any, old: tuple[list[Array], State]) -> tuple[list[Array], State]:
            values, state = old
            part = replace(form, shape=values[0].shape)
            gradient = gradient.floats(form) if isinstance(gradient, Rounded) else gradient
            direction, state = self._direction(part, gradient.astype(jnp.float32) * factor, state)
            if self._is_quantized(variable):
                return self._moved_in_8_bits(variable, values, direction, rate), state
            return [(values[0] - rate * direction).astype(values[0].dtype)], state

        is_rounded = isinstance(gradient, QuantizedGradient)
        gradient = gradient.rounded if is_rounded else keras.ops.convert_to_tensor(gradient)
        old = [each.value for each in held], {name: slot.value for name, slot in slots.items()}
        if form.has_whole_layers_axis:
            values, state = _by_layers(update, self._layers_at_a_time(form), gradient, old)
        else:
            values, state = update(gradient, old)
        for each, value in zip(held, values, strict=True):
            self.assign(each, value)
        for name, slot in slots.items():
            self.assign(slot, state[name])

    def _moved_in_8_bits(
        self, weight: Weight, values: list[Array], direction: Array, rate: Array
    ) -> list[Array]:
        """The next codes and scales. The decay is a part of the step, so it is rounded once."""
        assert weight.quantization
        scheme, _, inputs = weight.quantization
        assert isinstance(scheme, Int8)
        if decay := self.decay_of(weight):
            direction += decay * scheme.decode(values[0], values[1], inputs)
        seed = zlib.crc32(weight.key.encode()) >> 1
        thresholds = rounding.thresholds(direction.shape, self._count, seed)
        return list(scheme.add(values[0], values[1], -rate * direction, thresholds))

    def _is_quantized(self, variable: keras.Variable) -> bool:
        return isinstance(variable, Weight) and bool(variable.quantization)

    def _decays_itself(self, variable: keras.Variable) -> bool:
        return self._is_quantized(variable) or is_scales(variable)

    def _squared_norm(self, gradient: Any) -> Array:
        is_rounded = isinstance(gradient, QuantizedGradient)
        return squared_norm(gradient if is_rounded else keras.ops.convert_to_tensor(gradient))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {name: getattr(self, name) for name in self._settings}


def _by_layers(update: Callable[[Any, T], T], size: int, gradient: Any, stacks: T) -> T:
    """Updates the stacks in place, `size` layers at a time.

    Given them whole, the compiler holds a float32 copy or two of all the weights, which is as much
    as these optimizers save.
    """
    layers = len(jax.tree.leaves(gradient)[0])
    size = min(size, layers)

    def start_of(turn: Array | int) -> Array:
        """If `size` does not divide the layers, the last turn overlaps the one before."""
        return jnp.minimum(turn * size, layers - size)

    def read(turn: Array | int, arrays: Any) -> Any:
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start_of(turn), size), arrays)

    def take(turn: Array, carried: tuple[T, T]) -> tuple[T, T]:
        stacks, old = carried
        is_due = start_of(turn) + jnp.arange(size) >= turn * size

        def write(stack: Array, old: Array, new: Array) -> Array:
            new = jnp.where(jnp.expand_dims(is_due, range(1, new.ndim)), new, old)
            return lax.dynamic_update_slice_in_dim(stack, new, start_of(turn), 0)

        stacks = jax.tree.map(write, stacks, old, update(read(turn, gradient), old))
        # Read a turn ahead: for a read before a write, the compiler copies the stack in each turn.
        return stacks, read(turn + 1, stacks)

    return lax.fori_loop(0, math.ceil(layers / size), take, (stacks, read(0, stacks)))[0]


def is_scales(variable: keras.Variable) -> bool:
    """Those of a weight that trains in 8 bits have no state, and are updated with that weight."""
    return isinstance(variable, Weight) and variable.role is Role.SCALES


def slots_per_weight(optimizer: Optimizer, forms: Sequence[Form]) -> float:
    """The bytes that its slots would take, over those of such weights in float32."""
    slots = (like for form in forms for like in optimizer._shapes(form).values())
    state = sum(math.prod(like.shape) * like.dtype.itemsize for like in slots)
    return state / sum(4 * math.prod(form.shape) for form in forms)


def floats(**shapes: tuple[int, ...]) -> Shapes:
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}


def average(old: Array, new: Array, decay: Array | float) -> Array:
    """The next value of an exponential moving average."""
    return old + (new - old) * (1 - decay)


def require_decays(**decays: float) -> None:
    for name, value in decays.items():
        if not 0 <= value < 1:
            raise InputError(f"{name} must be at least 0 and less than 1. Received: {value}.")


def require_positive(**values: float) -> None:
    for name, value in values.items():
        if not value > 0:
            raise InputError(f"{name} must be more than 0. Received: {value}.")
