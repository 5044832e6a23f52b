"""A variable that names its axes, and is never whole on one device."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.sharding import NamedSharding
from numpy.typing import NDArray

from kerasft._internal import private_keras
from kerasft.distribution import hosts, mesh
from kerasft.modeling.paths import LayerPath, Role
from kerasft.ops.quantization import Scheme

Values = Mapping[str, jax.Array]
# In a checksum, a step along one axis counts as so many along the next.
_STRIDE = 40503


class Quantization(NamedTuple):
    """What is needed to dequantize a kernel."""

    scheme: Scheme
    scales: "Weight"
    inputs: int


class Weight(keras.Variable):
    """A sharded variable that starts at zero.

    Attributes:
        key: Its path within the model, such as `blocks/attention/query/kernel`.
        layer_path, role: Where its layer is, and what it is for.
        axes: A name for each dimension, from which its layout follows.
        quantization: Set if it is a quantized kernel or table.
        is_narrow: Whether it is a float32 model's, and in bfloat16 only while that loses nothing.
        start: From a random key and a shape to its values in a model that is not loaded, if they
            are not the usual ones.
    """

    def __init__(
        self, path: LayerPath, name: str, role: Role, shape: Mapping[str, int], dtype: str
    ) -> None:
        self.key, self.axes = (path / name).key, tuple(shape)
        self.layer_path, self.role = path, role
        self.quantization: Quantization | None = None
        self.is_narrow = False
        # The weight whose scales it is, if any; and the checksums that it was quantized with.
        self._scaled: Weight | None = None
        self._encoded = Checksum(0, 0)
        self.start: Callable[[jax.Array, tuple[int, ...]], jax.Array] | None = None
        self._distribution = mesh.current()
        sizes = tuple(shape.values())
        layout = self._layout_for(sizes)
        with contextlib.ExitStack() as stack:
            for parent in path.key.split("/"):
                stack.enter_context(keras.name_scope(parent))
            super().__init__(
                _Zeros(layout.backend_layout),
                shape=sizes,
                dtype=dtype,
                name=name,
                autocast=False,
                layout=layout,
            )

    def _layout_for(self, shape: tuple[int, ...]) -> keras.distribution.TensorLayout:
        return self._distribution.weight_layout(self.key, self.axes, shape)

    @property
    def sharding(self) -> NamedSharding:
        sharding: NamedSharding = self._layout_for(self.shape).backend_layout
        return sharding

    @property
    def trainable(self) -> bool:
        if self._scaled is not None:
            return self._scaled.trainable
        can_learn = self.quantization.scheme.trains if self.quantization else True
        return can_learn and self.role is not Role.BUFFER and super().trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        keras.Variable.trainable.fset(self, value)
        if value:
            self.widen()

    def narrow(self) -> None:
        """From float32 to bfloat16, if that holds every value exactly."""
        if self.dtype == "float32" and hosts.fetch(_fits_bfloat16(self.value)):
            self.become(self.value.astype(jnp.bfloat16))
            self.is_narrow = True

    def widen(self) -> None:
        if self.is_narrow:
            self.become(self.value.astype(jnp.float32))

    def assign(self, value: Any) -> Any:
        if self.is_narrow and getattr(value, "dtype", None) != jnp.bfloat16:
            self.widen()
        return super().assign(value)

    @property
    def is_quantizable(self) -> bool:
        return self.role is Role.KERNEL and self.layer_path.is_quantizable

    @property
    def full_shape(self) -> tuple[int, ...]:
        """That of the floats which it stands for."""
        shape: tuple[int, ...] = self.shape
        return (*shape[:-2], self.quantization.inputs, shape[-1]) if self.quantization else shape

    @property
    def full_sharding(self) -> NamedSharding:
        sharding: NamedSharding = self._layout_for(self.full_shape).backend_layout
        return sharding

    def fill(self, read: Callable[[tuple[slice, ...]], NDArray[Any]]) -> None:
        """Sets the value from a function that gives each device its own slice of the floats."""

        def gathered(shape: tuple[int, ...], read: Callable[..., NDArray[Any]]) -> jax.Array:
            return jax.make_array_from_callback(shape, self._layout_for(shape).backend_layout, read)

        def block(index: Any) -> jax.Array:
            if index is ...:
                return gathered(self.full_shape, read)
            own = slice(index, index + 1)
            return gathered((1, *self.full_shape[1:]), lambda part: read((own, *part[1:])))

        if isinstance(self.value, jax.core.Tracer):
            return  # Only the shapes are wanted, perhaps for devices that are not here.
        if self.quantization:
            self.assign(_Zeros(self.sharding)(self.shape, self.dtype))
            self.encode(block)
        elif (value := gathered(self.shape, read)).dtype == jnp.float32 and self.is_narrow:
            self.become(value)
        else:
            self.assign(value)

    def generate(self, make: Callable[[tuple[int, ...]], jax.Array]) -> None:
        """Sets the value from a JAX function of the shape; each device computes its own part."""
        shape, dtype = self.full_shape, "float32" if self.quantization else self.dtype
        value = jax.jit(lambda: make(shape).astype(dtype), out_shardings=self.full_sharding)()
        if self.quantization:
            self.encode(value.__getitem__)
        else:
            self.assign(value)

    def hold_quantized(self, quantization: Quantization) -> None:
        """Gives up any floats, to be set by `encode`."""
        self.quantization, quantization.scales._scaled = quantization, self
        if self.dtype != quantization.scheme.dtype:
            shape = (
                *self.shape[:-2],
                quantization.scheme.rows(quantization.inputs)[0],
                self.shape[-1],
            )
            self.become(
                _Zeros(self._layout_for(shape).backend_layout)(shape, quantization.scheme.dtype)
            )

    def encode(self, floats_of: Callable[[Any], jax.Array]) -> None:
        """Quantizes each block's floats in turn, so that they are never all held.

        A table is asked for whole, by `...`, and takes the shape that it is given.
        """
        assert self.quantization
        if self.layer_path.blocks:
            self._set_blocks(_encode, floats_of)
            return
        floats = floats_of(...)
        self.quantization = self.quantization._replace(inputs=len(floats))
        encoded = _encode_whole(self.quantization.scheme, floats)
        for weight, value in zip(self.with_scales(), encoded, strict=True):
            weight.become(value)
        self._note_encoded(checksums({"": floats})[""].rough)

    def fill_with_codes(self, read: Callable[[int], Sequence[NDArray[Any]]]) -> None:
        """Sets each block's quantized values and scales, which `read` gives as stacks of one."""

        def placed(index: int) -> list[jax.Array]:
            return [
                jax.make_array_from_callback(x.shape, weight.sharding, x.__getitem__)
                for weight, x in zip(self.with_scales(), read(index), strict=True)
            ]

        for weight in self.with_scales():
            weight.assign(_Zeros(weight.sharding)(weight.shape, weight.dtype))
        self._set_blocks(_place, placed)

    def _set_blocks(self, update: Callable[..., Any], given: Callable[[int], Any]) -> None:
        assert self.quantization
        scheme, scales, inputs = self.quantization
        total, form = np.zeros(2, np.uint32), (scheme, inputs, (self.sharding, scales.sharding))
        for index in range(self.shape[0]):
            stacks, checksum = update(form, (self.value, scales.value), given(index), index)
            for weight, stack in zip((self, scales), jax.block_until_ready(stacks), strict=True):
                weight.assign(stack)
            total += hosts.fetch(checksum)
        self._note_encoded(int(total[1]))

    def _note_encoded(self, rough: int) -> None:
        exact = checksums({"": self.value})[""].exact if self.trains_quantized else 0
        self._encoded = Checksum(exact, rough)

    @property
    def trains_quantized(self) -> bool:
        """Whether it is held in a scheme in which it can learn."""
        return bool(self.quantization and self.quantization.scheme.trains)

    def with_scales(self) -> list["Weight"]:
        return [self, self.quantization.scales] if self.quantization else [self]

    def checksum(self) -> "Checksum":
        """A quantized kernel's rough one is its floats', since devices may round a few apart."""
        found = checksums({self.key: self.value})[self.key]
        has_learned = self.trains_quantized and found.exact != self._encoded.exact
        is_rounded = self.quantization and not has_learned
        return found._replace(rough=self._encoded.rough) if is_rounded else found

    def floats(self, block: Any = ...) -> jax.Array:
        """Its values or one block's, dequantized if need be."""
        if not self.quantization:
            return self.value if block is ... else self.value[block]
        scheme, scales, inputs = self.quantization
        return _decode(scheme, self.value[block], scales.value[block], inputs)

    def decoded(self, values: Values, is_local: bool = False) -> jax.Array:
        """Its entry in `values`, as floats. They are on the mesh, unless `is_local`."""
        value = values[self.key]
        if not self.quantization or jnp.issubdtype(value.dtype, jnp.floating):
            return value
        scheme, scales, inputs = self.quantization
        parts = 1 if is_local else self.shape[-2] // self.sharding.shard_shape(self.shape)[-2]
        return scheme.decode(value, values[scales.key], inputs, parts)

    def move_to(self, distribution: mesh.Distribution) -> keras.distribution.TensorLayout:
        self._distribution = distribution
        private_keras.pin(self, layout := self._layout_for(self.shape))
        return layout

    def become(self, value: jax.Array) -> None:
        """Takes a value of another shape or type."""
        self.is_narrow &= value.dtype == jnp.bfloat16
        private_keras.replace(self, value, self._layout_for(value.shape))


@dataclass(frozen=True)
class _Zeros:
    """An object, since for a large variable Keras compiles the initializer's `__call__`."""

    sharding: NamedSharding

    def __call__(self, shape: tuple[int, ...], dtype: str) -> jax.Array:
        return jnp.zeros(shape, dtype, device=self.sharding)


class Checksum(NamedTuple):
    """Tells tensors apart. It is the same on any mesh, and after a cast to float32."""

    exact: int
    # Of the values rounded to bfloat16, and so the same in whichever type they were loaded.
    rough: int


def checksums(values: Values) -> dict[str, Checksum]:
    # One at a time: a long queue of programs with collectives deadlocks several CPU devices.
    return {key: Checksum(*hosts.fetch(_checksum(x)).tolist()) for key, x in values.items()}


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _encode(form: Any, stacks: Any, floats: jax.Array, block: int) -> Any:
    scheme, _, shardings = form
    floats = floats.reshape(floats.shape[1 - stacks[0].ndim :]).astype(jnp.float32)
    stacks = tuple(s.at[block].set(x) for s, x in zip(stacks, scheme.encode(floats), strict=True))
    return jax.lax.with_sharding_constraint(stacks, shardings), _checksum(floats, block)


@functools.partial(jax.jit, static_argnums=0)
def _encode_whole(scheme: Scheme, floats: jax.Array) -> tuple[jax.Array, jax.Array]:
    return scheme.encode(floats.astype(jnp.float32))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _place(form: Any, stacks: Any, own: Any, block: int) -> Any:
    (scheme, inputs, shardings), own = form, [x[0] for x in own]
    stacks = tuple(s.at[block].set(x) for s, x in zip(stacks, own, strict=True))

    def of_matrix(given: Any) -> jax.Array:
        return _checksum(scheme.decode(*given[1:], inputs), given[0])

    if own[0].ndim == 2:
        checksum = of_matrix((block, *own))
    else:  # One expert's floats at a time.
        places = jnp.uint32(block) * _STRIDE + jnp.arange(len(own[0]), dtype=jnp.uint32)
        checksum = jax.lax.map(of_matrix, (places, *own)).sum(0)
    return jax.lax.with_sharding_constraint(stacks, shardings), checksum


@functools.partial(jax.jit, static_argnums=(0, 3))
def _decode(scheme: Scheme, quantized: jax.Array, scales: jax.Array, inputs: int) -> jax.Array:
    return scheme.decode(quantized, scales, inputs)


@jax.jit
def _fits_bfloat16(x: jax.Array) -> jax.Array:
    return ~(jax.lax.bitcast_convert_type(x, jnp.uint32).astype(jnp.uint16) != 0).any()


@jax.jit
def _checksum(x: jax.Array, block: int = 0) -> jax.Array:
    """A stack's checksum is the sum of its blocks'."""
    places = (jax.lax.broadcasted_iota(jnp.uint32, x.shape, d) for d in range(x.ndim))
    odd = 2 * functools.reduce(lambda a, b: a * _STRIDE + b, places, jnp.uint32(block)) + 1
    exact = jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
    rough = jax.lax.bitcast_convert_type(x.astype(jnp.bfloat16), jnp.uint16).astype(jnp.uint32)
    terms, zeros = ((exact ^ (exact >> 16)) * odd, rough * odd), (jnp.uint32(0),) * 2
    # As one reduction: for two plain sums, the CPU compiler writes all their terms out first.
    sums = jax.lax.reduce(terms, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), range(x.ndim))
    return jnp.stack(sums)
