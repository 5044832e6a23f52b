"""An optimizer's state for one weight, which is split over the devices as that weight is."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import keras
from jax.sharding import NamedSharding

from kerasft._internal import private_keras
from kerasft.distribution.shardings import sharding_like


@dataclass(frozen=True)
class Form:
    """What an optimizer knows of a weight, besides its values."""

    path: str
    shape: tuple[int, ...]
    # The dimensions' names. A plain Keras variable has none.
    axes: Sequence[str] = ()
    sharding: NamedSharding | None = None

    @classmethod
    def of(cls, weight: keras.Variable) -> "Form":
        path, axes = getattr(weight, "key", weight.path), getattr(weight, "axes", ())
        return cls(path, tuple(weight.shape), axes, private_keras.own_sharding(weight))

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def own_dimensions(self) -> tuple[int, ...]:
        """Those of one layer's weight, or one expert's: all but the ones that stack them."""
        stacking = itertools.takewhile(lambda axis: axis in ("layers", "experts"), self.axes)
        return tuple(range(len(list(stacking)), len(self.shape)))

    @property
    def shard_shape(self) -> tuple[int, ...]:
        return self.sharding.shard_shape(self.shape) if self.sharding else self.shape

    @property
    def has_whole_layers_axis(self) -> bool:
        """Whether it is a stack of layers, with a part of each on every device."""
        return "layers" in self.axes[:1] and self.shard_shape[0] == self.shape[0]

    def resized(self, dimension: int, size: int) -> tuple[int, ...]:
        shape = list(self.shape)
        shape[dimension] = size
        return tuple(shape)


class Slot(keras.Variable):
    """Starts at zero, on its shards. It has its weight's dimensions, and one may be shorter."""

    def __init__(self, weight: keras.Variable, name: str, like: jax.ShapeDtypeStruct) -> None:
        form = Form.of(weight)
        sharding = form.sharding and sharding_like(form.sharding, like.shape)
        super().__init__(
            jnp.zeros(like.shape, like.dtype, device=sharding),
            trainable=False,
            autocast=False,
            name=f"{form.path.replace('/', '_')}_{name}",
            layout=sharding and private_keras.layout_of(sharding),
        )
        self._weight = weight

    def follow(self) -> None:
        """Moves to the mesh that its weight has moved to."""
        sharding = sharding_like(self._weight.sharding, self.shape)
        private_keras.pin(self, private_keras.layout_of(sharding))
