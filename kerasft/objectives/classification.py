"""The objectives of a `TextClassifier`: on labels, and on pairs for a reward model."""

from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax import Array

from kerasft._internal.errors import InputError, require_at_least
from kerasft.data.batch import Batch
from kerasft.data.class_labels import MULTI, REGRESSION, SINGLE, Problem
from kerasft.modeling.classifier import ClassifierHead
from kerasft.objectives.objective import Objective, Predictions, Sums
from kerasft.objectives.replies import by_slot, compared, on_side

_registered = keras.saving.register_keras_serializable(package="kerasft")


@_registered
class Classification(Objective):
    """As in transformers: cross-entropy, a mean of binary ones, or the mean squared error."""

    kind, takes_trees = "classes", True

    def __init__(self, problem_type: Problem, outputs: int) -> None:
        self.problem_type, self.outputs = problem_type, outputs

    def logged(self) -> tuple[str, ...]:
        return "loss", "mae" if self.problem_type == REGRESSION else "accuracy"

    def own_metrics(self) -> list[keras.metrics.Metric]:
        return [] if self.problem_type == REGRESSION else [MacroF1(self.problem_type, self.outputs)]

    def predictions(self, logits: Array, batch: Batch) -> Predictions:
        assert batch.labels
        labels = jnp.stack(batch.labels, -1)
        if self.problem_type == SINGLE:
            labels = labels[..., 0].astype(jnp.int32)
        elif self.problem_type == MULTI:
            labels = jax.nn.one_hot(labels.astype(jnp.int32), self.outputs).max(-2)
        return Predictions(labels, logits, batch.target_weights)

    def made_up_predictions(self, outputs: int) -> tuple[Array, Array]:
        labels, logits = super().made_up_predictions(outputs)
        return labels if self.problem_type == SINGLE else jax.nn.one_hot(labels, outputs), logits

    def sums(self, logits: Array, batch: Batch, overview: Sums) -> Sums:
        labels, _, weights = self.predictions(logits, batch)
        if self.problem_type == SINGLE:
            losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]
            other = logits.argmax(-1) == labels
        elif self.problem_type == MULTI:
            losses = (jax.nn.softplus(logits) - logits * labels).mean(-1)
            other = ((logits > 0) == labels).all(-1)
        else:
            losses, other = jnp.square(logits - labels).mean(-1), jnp.abs(logits - labels).mean(-1)
        terms = zip(self.logged(), (losses, other), strict=True)
        return {name: (term * weights).sum() for name, term in terms} | {"count": weights.sum()}


class MacroF1(keras.metrics.Metric):
    """The mean F1 score of the classes that occur, or are predicted.

    Attributes:
        counts: The confusion matrix, with a row for each true class. With several labels, a row
            has that class's true positives, false positives and false negatives.
    """

    def __init__(self, problem_type: Problem, classes: int) -> None:
        super().__init__(name="macro_f1")
        self.is_single = problem_type == SINGLE
        shape = classes, classes if self.is_single else 3
        self.counts = self.add_variable(shape, "zeros", name="counts")

    def update_state(self, y_true: Array, y_pred: Array, sample_weight: Array) -> None:
        if self.is_single:
            new = jnp.zeros(self.counts.shape).at[y_true, y_pred.argmax(-1)].add(sample_weight)
        else:
            true, said = y_true > 0, y_pred > 0
            kinds = jnp.stack([true & said, ~true & said, true & ~said], -1)
            new = (kinds * sample_weight[:, None, None]).sum(0)
        self.counts.assign_add(new)

    def result(self) -> Array:
        counts = keras.ops.convert_to_tensor(self.counts)
        right = jnp.diag(counts) if self.is_single else counts[:, 0]
        total = counts.sum(1) + (counts.sum(0) if self.is_single else right)
        return jnp.asarray((2 * right / total.clip(1)).sum() / (total > 0).sum().clip(1))


@_registered
class BradleyTerry(Objective):
    """Teaches a `TextClassifier` with one output to score chosen replies above rejected ones.

    Args:
        center_rewards_coefficient: The weight of a term that keeps the scores around zero.

    Example:
        model = kerasft.TextClassifier.from_preset("hf://Qwen/Qwen3-0.6B", num_classes=1)
        model.compile(loss=kerasft.losses.BradleyTerry())
    """

    kind, metric_names = "pairs", ("loss", "accuracy", "margin")
    takes_trees, moves_gently = True, False

    def __init__(self, center_rewards_coefficient: float = 0.0) -> None:
        require_at_least("center_rewards_coefficient", center_rewards_coefficient, 0)
        self.center_rewards_coefficient = center_rewards_coefficient

    def require_model(self, model: Any) -> None:
        if not isinstance(model.head, ClassifierHead) or model.head.outputs != 1:
            raise InputError(
                "BradleyTerry needs one score for each text. Make the model with "
                "kerasft.TextClassifier.from_preset(source, num_classes=1)."
            )

    def predictions(self, scores: Array, batch: Batch) -> Predictions:
        """The margin is the logit of a label that is always 1."""
        chosen, rejected = _sides(scores, batch)
        margins, is_pair = (chosen - rejected)[..., None], compared(batch).labels != 0
        return Predictions(jnp.ones_like(margins), margins, is_pair.astype(jnp.float32))

    def made_up_predictions(self, outputs: int) -> tuple[Array, Array]:
        margins = super().made_up_predictions(outputs)[1]
        return jnp.ones_like(margins), margins

    def sums(self, scores: Array, batch: Batch, overview: Sums) -> Sums:
        chosen, rejected = _sides(scores, batch)
        off_centre = self.center_rewards_coefficient * jnp.square(chosen + rejected)
        losses = jax.nn.softplus(rejected - chosen) + off_centre
        terms = {"loss": losses, "accuracy": chosen > rejected, "margin": chosen - rejected}
        is_pair = compared(batch).labels != 0
        return {name: (term * is_pair).sum() for name, term in (terms | {"count": 1}).items()}

    def shares(self, batch: Batch) -> Array:
        return on_side(batch, batch.is_last().astype(jnp.float32), 0)


def _sides(scores: Array, batch: Batch) -> list[Array]:
    """By slot, the score of the chosen and of the rejected."""
    at_ends = jnp.where(batch.is_last(), scores[..., 0], 0)
    return [by_slot(batch, on_side(batch, at_ends, side)) for side in (0, 1)]
