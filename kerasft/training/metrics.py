"""The metrics that are given to `compile`: Keras's, fed a chunk at a time, and those of replies."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax import Array
from keras.metrics import Metric

from kerasft._internal import private_keras
from kerasft._internal.errors import InputError, brief, suggest
from kerasft.modeling.classifier import ClassifierHead
from kerasft.modeling.heads import LanguageModelHead, Logits
from kerasft.objectives.objective import Objective, Predictions, Sums
from kerasft.objectives.restoring import restored
from kerasft.rewards import built_in
from kerasft.rewards.scoring import Rewards, is_reward

# The loggers and the step use these names.
_TAKEN = ("grad_norm", "learning_rate", "tokens", "step", "epoch", "aux_loss", "reward")
_RISING = re.compile(r"accurac|margin|f1|^reward$|^rewards/.*/mean$")


class Chosen(NamedTuple):
    of_outputs: tuple[Metric, ...] = ()
    of_replies: Rewards = Rewards([])

    def as_config(self) -> list[Any]:
        return [*self.of_outputs, *({"reward": name} for name in self.of_replies.identities)]


class Watched(NamedTuple):
    """The metric by which one model is better than another."""

    name: str
    # 1 if lower is better, and else -1.
    sign: int


def watched(name: str, metrics: Chosen) -> Watched:
    own = name.removeprefix("val_")
    rising = [m.name for m in metrics.of_outputs if private_keras.is_better_higher(m)]
    rises = own in (*rising, *metrics.of_replies.functions) or _RISING.search(own)
    return Watched(name, -1 if rises else 1)


def restored_metrics(given: Sequence[Any]) -> list[Any]:
    return [restored(each["reward"]) if isinstance(each, dict) else each for each in given]


def chosen(given: Any, objective: Objective, model: keras.Model) -> Chosen:
    generates = isinstance(model.head, LanguageModelHead)
    outputs = model.head.outputs if isinstance(model.head, ClassifierHead) else None
    outputs = model.backbone.spec.vocabulary_size if generates else outputs
    given = [each for each in keras.tree.flatten(given) if each not in (None, *objective.logged())]
    of_replies = Rewards([each for each in given if is_reward(each)])
    if of_replies and not generates:
        raise InputError(
            f"The metric {next(iter(of_replies.functions))} scores replies, and this model writes "
            "none. Give Keras metrics."
        )
    own = [_keras_metric(each) for each in given if not is_reward(each)]
    names = [*_TAKEN, *objective.logged(), *(m.name for m in objective.own_metrics())]
    for name in *(metric.name for metric in own), *of_replies.functions:
        if name in names:
            raise InputError(f"Two metrics are called {name}. Give yours another name.")
        names.append(name)
    for metric in own:
        if outputs is None:
            raise InputError(
                f"kerasft cannot tell what {metric.name} should get from your own head. Give its "
                "sum in your Objective's sums, and its name in metric_names."
            )
        _try_out(metric, *objective.made_up_predictions(outputs))
    return Chosen(tuple(own), of_replies)


def _keras_metric(given: Any) -> Metric:
    if given in ("accuracy", "acc"):
        return keras.metrics.SparseCategoricalAccuracy(given)
    try:
        found = keras.metrics.get(given)
    except (ValueError, TypeError):
        hint = suggest(str(given), built_in.NAMES)
        raise InputError(
            "A metric is a Keras metric or its name, a reward function, or one of "
            f"{', '.join(built_in.NAMES)}. Received: {given!r}.{hint}"
        ) from None
    if isinstance(found, Metric):
        return found
    return keras.metrics.MeanMetricWrapper(found, name=found.__name__.strip("<>"))


def _try_out(metric: Metric, labels: Array, logits: Array) -> None:
    """It also builds the metric. Chunks and devices add up its state, which must allow that."""
    weights, halves = jnp.ones(len(labels)), (slice(2), slice(2, None))
    try:
        metric.reset_state()
        metric.update_state(labels, logits, sample_weight=weights)
        whole, result = [np.array(variable) for variable in metric.variables], metric.result()
        metric.reset_state()
        feed = jax.jit(lambda *given: _from_zero(metric, *given))
        parts = [feed(labels[half], logits[half], weights[half]) for half in halves]
    except Exception as error:
        raise InputError(
            f"The metric {metric.name} cannot take labels of shape {list(labels.shape)}, logits of "
            f"shape {list(logits.shape)} and a sample_weight: {brief(error)}"
        ) from error
    if not all(
        np.allclose(a + b, both, 1e-4, 1e-5) for a, b, both in zip(*parts, whole, strict=True)
    ):
        raise InputError(
            f"The metric {metric.name} depends on how a batch is divided, and it is fed a chunk at "
            "a time. Keep sums and counts in its variables, and combine them in result()."
        )
    if isinstance(result, dict) or np.ndim(result):
        raise InputError(f"The metric {metric.name} must give one number. Give it an average.")


def _from_zero(metric: Metric, labels: Array, logits: Array, weights: Array) -> list[Array]:
    zeros = [jnp.zeros(variable.shape, variable.dtype) for variable in metric.variables]
    return list(metric.stateless_update_state(zeros, labels, logits, sample_weight=weights))


def sums(metrics: Sequence[Metric], predictions: Predictions) -> Sums:
    """What a micro-batch adds to each of their variables."""

    def feed(logits: Array, labels: Array, weights: Array) -> Sums:
        flat = [x.reshape(-1, *x.shape[2:]) for x in (labels, logits, weights)]
        found = {metric: _from_zero(metric, *jax.lax.stop_gradient(flat)) for metric in metrics}
        return {key: x for m in metrics for key, x in zip(keys(m), found[m], strict=True)}

    labels, outputs, weights = predictions
    if isinstance(outputs, Logits):
        found: Sums = outputs.total(feed, labels, weights, where=weights)
        return found
    return feed(outputs, labels, weights)


def keys(metric: Metric) -> list[str]:
    return [f"{metric.name} variable {number}" for number in range(len(metric.variables))]
