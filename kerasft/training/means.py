"""Keras's running means of an objective's metrics, each by its own count; and its other metrics."""

from collections.abc import Sequence

import jax.numpy as jnp
import keras
from jax import Array
from keras.metrics import Metric

from kerasft.objectives.objective import Sums
from kerasft.training.metrics import keys


class Means:
    """A plain object, so that Keras does not track the metrics of an earlier `compile`.

    Args:
        fed: The metrics whose variables' changes are among a step's sums.
    """

    def __init__(self, names: Sequence[str] = (), fed: Sequence[Metric] = ()) -> None:
        self.metrics, self._fed = [], fed
        for name in names:
            # Keras refuses a slash in a new metric's name, and TRL's names have one.
            self.metrics.append(metric := keras.metrics.Mean(name=name.replace("/", "_")))
            metric.name = name
        self.metrics += fed

    def of_step(self, metrics: Sequence[Metric], sums: Sums) -> Sums:
        """A mean over examples that the step does not have is NaN."""
        names = [metric.name for metric in metrics if metric not in self._fed]
        found = {name: per_count(sums[name], sums["count"]) for name in names}
        found |= {n: sums[n] / sums[f"{n} count"] for n in names if f"{n} count" in sums}
        return found | {m.name: m.stateless_result([sums[k] for k in keys(m)]) for m in self._fed}

    def record(
        self, metrics: Sequence[Metric], state: Sequence[Array], sums: Sums
    ) -> tuple[list[Array], Sums]:
        """Adds a batch to the running metrics. Gives their state and their results."""
        variables = [variable for metric in metrics for variable in metric.variables]
        with keras.StatelessScope(state_mapping=list(zip(variables, state, strict=True))) as scope:
            for metric in metrics:
                if metric in self._fed:
                    for variable, key in zip(metric.variables, keys(metric), strict=True):
                        variable.assign_add(sums[key].astype(variable.dtype))
                else:
                    count = sums.get(f"{metric.name} count", sums["count"])
                    metric.update_state(per_count(sums[metric.name], count), sample_weight=count)
            results = {metric.name: metric.result() for metric in metrics}
        return [scope.get_current_value(variable) for variable in variables], results


def per_count(total: Array, count: Array) -> Array:
    return total / jnp.where(count == 0, 1, count)
