"""What the train step asks of an objective."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from kerasft.data.batch import Batch
from kerasft.data.layouts import Kind

# Each metric's sum, and the `count` to divide by. `<metric> count` is one metric's own.
Sums = dict[str, Array]
# Runs the model forward over a step's micro-batches, and adds up what a function makes of each
# one's outputs.
AddUp = Callable[[Callable[[Any, Batch], Sums]], Sums]


class Predictions(NamedTuple):
    """What a Keras metric is fed. The first two axes of each are the rows and their length."""

    labels: Array
    logits: Any
    weights: Array


class Objective:
    """Subclass this for a loss on a head's outputs, or on whole logits. Define `sums`.

    Its public attributes are its settings, which a checkpoint compares.

    Attributes:
        kind: The data that it takes: `demos`, `pairs` or `labels`.
        metric_names: `loss`, and any other sums that are logged.

    Example:
        class Entropy(kerasft.losses.Objective):
            def sums(self, logits, batch, overview):
                each = logits.map(lambda z: -(jax.nn.softmax(z) * jax.nn.log_softmax(z)).sum(-1))
                weights = batch.target_weights
                return {"loss": (each * weights).sum(), "count": weights.sum()}
    """

    kind: ClassVar[Kind] = "demos"
    metric_names: ClassVar[tuple[str, ...]] = ("loss",)
    # Whether it works only with a language model's head.
    needs_logits: ClassVar[bool] = False
    # What tells a better model from a worse one, on held-out data.
    judged_by: ClassVar[str] = "loss"
    uses_reference = False
    # Whether the loss has terms in the prompt, which examples then cannot share.
    trains_prompts = False

    @property
    def applies_dropout(self) -> bool:
        """Dropout would make a model differ from a reference that it equals."""
        return self.kind in ("demos", "classes")

    @property
    def moves_gently(self) -> bool:
        """Whether its default learning rate is the lower one."""
        return self.kind not in ("demos", "classes")

    @property
    def takes_trees(self) -> bool:
        """Whether examples may share prefixes. It must then not read a prompt by its place."""
        return self.needs_logits

    def takes(self, kind: Kind) -> bool:
        return kind == self.kind

    def require_model(self, model: Any) -> None:
        """Refuses a model that it cannot train."""

    def logged(self) -> tuple[str, ...]:
        """`metric_names`, where those depend on its settings."""
        return self.metric_names

    def own_metrics(self) -> list[Any]:
        """New Keras metrics that it always has."""
        return []

    def predictions(self, outputs: Any, batch: Batch) -> Predictions:
        return Predictions(batch.target_ids, outputs, batch.target_weights)

    def made_up_predictions(self, outputs: int) -> tuple[Array, Array]:
        """A few labels and logits, to try a Keras metric on."""
        logits = np.random.default_rng(0).standard_normal((5, outputs), np.float32)
        return jnp.arange(5) % outputs, jnp.asarray(logits)

    def frozen_models(self) -> Sequence[Any]:
        """Other kerasft models, such as a teacher. Their outputs follow `overview` in `sums`."""
        return ()

    def other_models(self) -> Sequence[Any]:
        """All those that it keeps on the devices, for the plan."""
        return self.frozen_models()

    def overview(self, batch: Batch, add_up: AddUp) -> Sums:
        """What `sums` must know of the whole step. It passes no gradient."""
        return {}

    def sums(self, outputs: Any, batch: Batch, overview: Sums) -> Sums:
        """A JAX function of one micro-batch. It gives each metric's sum, and their `count`.

        They are divided once per update, since a mean per micro-batch would skew the weights.
        `outputs` are the head's: for a language model, `kerasft.layers.Logits`.
        """
        raise NotImplementedError

    def shares(self, batch: Batch) -> Array:
        """Each position's part of the `count`."""
        return batch.target_weights

    def get_config(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def public_config(self) -> dict[str, Any]:
        """What checkpoints and model cards say of it. They may be uploaded."""
        return self.get_config()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)
