"""Learning from the rewards of the model's own completions."""

import functools
import hashlib
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax import Array
from numpy.typing import NDArray

from kerasft._internal import defaults
from kerasft._internal.errors import InputError, as_whole, require_at_least, require_one_of
from kerasft.data.batch import Batch, Rewarded
from kerasft.modeling.heads import Logits
from kerasft.objectives.objective import Objective, Sums
from kerasft.objectives.restoring import restored
from kerasft.rewards.scoring import Rewards
from kerasft.rewards.tools import Tools

Floats = NDArray[np.floating]


@keras.saving.register_keras_serializable(package="kerasft")
class GRPO(Objective):
    """Group relative policy optimization (Shao et al., 2024), with TRL's defaults.

    In each step the model writes several completions of each prompt from `kerasft.load_prompts`,
    and moves toward those that score above the others of their group.

    Args:
        rewards: One or a list of: a function as TRL takes it, a `TextClassifier` with one output,
            `"exact_match"`, `"last_number"`, `"json"` or `"regex:PATTERN"`.
        reward_weights: What each counts for in their sum.
        num_generations: The completions of each prompt.
        max_completion_length: Their most tokens, with those of any tools' results.
        beta: The weight of the KL divergence from the model as its run began.
        loss_type: The mean is over a step's tokens (`dapo`), over each completion's own (`grpo`),
            or over `max_completion_length` (`dr_grpo`). `rloo` is the leave-one-out baseline.
        scale_rewards: Advantages are divided by the deviation in the `group`, in the `batch`, or
            by `none`. `rloo` never divides.
        num_iterations: The steps that are taken on each batch of completions.
        epsilon, epsilon_high: In the later ones, how far below and above 1 a probability's ratio
            to the first step's still passes a gradient.
        importance_sampling_level: That ratio is each `token`'s, or as in GSPO, the `sequence`'s.
        mask_truncated_completions: Whether a completion that is cut short is left untrained.
        tools: Functions that the model may call, with type hints and a docstring.
        chat_template_kwargs: More values for the template, such as `enable_thinking`.

    Example:
        model.compile(loss=kerasft.losses.GRPO(["last_number"], num_generations=8))
    """

    kind, needs_logits, judged_by = "prompts", True, "reward"

    def __init__(
        self,
        rewards: Any,
        *,
        reward_weights: Sequence[float] | None = None,
        num_generations: int = defaults.NUM_GENERATIONS,
        max_completion_length: int = defaults.MAX_COMPLETION_LENGTH,
        temperature: float = 1.0,
        beta: float = 0.0,
        loss_type: str = "dapo",
        scale_rewards: str = "group",
        num_iterations: int = 1,
        epsilon: float = 0.2,
        epsilon_high: float | None = None,
        importance_sampling_level: str = "token",
        mask_truncated_completions: bool = False,
        tools: Sequence[Any] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._rewards, self._tools = Rewards(rewards), Tools(tools or ())
        self.reward_weights = [float(w) for w in reward_weights or [1] * len(self._rewards)]
        if not self._rewards or len(self.reward_weights) != len(self._rewards):
            raise InputError(
                "GRPO needs one reward or more, and as many reward_weights. Received: "
                f"{len(self._rewards)} and {len(self.reward_weights)}."
            )
        for name, value in ("beta", beta), ("epsilon", epsilon), ("epsilon_high", epsilon_high):
            require_at_least(name, value, 0)
        require_one_of("loss_type", loss_type, ("dapo", "grpo", "dr_grpo", "rloo"))
        require_one_of("scale_rewards", scale_rewards, ("group", "batch", "none"))
        require_one_of(
            "importance_sampling_level", importance_sampling_level, ("token", "sequence")
        )
        self.num_generations = as_whole("num_generations", num_generations, 2)
        self.max_completion_length = as_whole("max_completion_length", max_completion_length, 1)
        self.num_iterations = as_whole("num_iterations", num_iterations, 1)
        self.temperature, self.beta = checked_temperature(temperature), beta
        self.loss_type, self.scale_rewards = loss_type, scale_rewards
        self.epsilon, self.epsilon_high = epsilon, epsilon if epsilon_high is None else epsilon_high
        self.importance_sampling_level = importance_sampling_level
        self.mask_truncated_completions = mask_truncated_completions
        self.chat_template_kwargs = dict(chat_template_kwargs or {})
        self.uses_reference = beta > 0

    @property
    def rewards(self) -> Rewards:
        return self._rewards

    @property
    def tools(self) -> Tools:
        return self._tools

    def other_models(self) -> Sequence[Any]:
        return list(self._rewards.models.values())

    def logged(self) -> tuple[str, ...]:
        return (
            "loss",
            *["kl"] * (self.beta > 0),
            *["clip_ratio/region_mean"] * (self.num_iterations > 1),
        )

    def total(self, scores: Floats) -> Floats:
        """Of each completion's rewards. It is NaN if none applies."""
        return np.where(np.isnan(scores).all(1), np.nan, np.nansum(scores * self.reward_weights, 1))

    def advantages(self, rewards: Floats, log_ratios: Floats | float = 0) -> Floats:
        """`log_ratios` are each completion's to the reference. A group's are adjacent."""
        is_rloo = self.loss_type == "rloo"
        groups = (rewards - is_rloo * self.beta * log_ratios).reshape(-1, self.num_generations)
        with warnings.catch_warnings(action="ignore"):  # A group may have no reward, or only one.
            # By way of the highest, so that equal rewards give exactly zero.
            groups = groups - np.nanmax(groups, 1, keepdims=True)
            found = groups - np.nanmean(groups, 1, keepdims=True)
            if is_rloo:
                scored = np.isfinite(groups).sum(1, keepdims=True)
                found *= scored / (scored - 1)
            elif self.scale_rewards == "group":
                found /= np.nanstd(groups, 1, ddof=1, keepdims=True) + 1e-4
            elif self.scale_rewards == "batch":
                found /= np.nanstd(rewards, ddof=1) + 1e-4
        return np.nan_to_num(found, nan=0).ravel()

    def token_shares(self, lengths: NDArray[np.int64]) -> Floats:
        """For each completion with that many trained tokens, one token's share of the loss."""
        if self.loss_type == "dapo":
            return np.full(len(lengths), 1 / max(lengths.sum(), 1))
        if self.loss_type == "dr_grpo":
            return np.full(len(lengths), 1 / (len(lengths) * self.max_completion_length))
        return 1 / (len(lengths) * np.maximum(lengths, 1))

    def log_probabilities(self, logits: Logits, batch: Batch) -> Array:
        return -replace(logits, temperature=self.temperature).token_losses(batch.target_weights)[0]

    def sums(self, logits: Logits, batch: Batch, overview: Sums) -> Sums:
        assert batch.rewarded
        given, mask, now = (
            batch.rewarded,
            batch.target_weights,
            self.log_probabilities(logits, batch),
        )
        old = jax.lax.stop_gradient(now) if given.old is None else given.old
        ratio = jnp.exp(self._pooled(now - old, mask, given))
        clipped = jnp.clip(ratio, 1 - self.epsilon, 1 + self.epsilon_high) * given.advantages
        is_clipped = clipped < ratio * given.advantages
        losses = -jnp.where(is_clipped, clipped, ratio * given.advantages)
        sums = {"clip_ratio/region_mean": (is_clipped * mask).sum(), "count": given.counts.sum()}
        if self.beta and self.loss_type == "rloo":
            sums["kl"] = ((old - given.reference) * mask).sum()
        elif self.beta:
            # Schulman's estimate. The ratio makes its gradient that of the divergence itself.
            gap = given.reference - now
            divergence = (jnp.expm1(gap) - gap) * jnp.exp(now - old)
            losses, sums["kl"] = losses + self.beta * divergence, (divergence * mask).sum()
        return sums | {"loss": (losses * given.weights).sum()}

    def _pooled(self, log_ratios: Array, mask: Array, given: Rewarded) -> Array:
        if self.loss_type != "rloo" and self.importance_sampling_level == "token":
            return log_ratios

        def of_completion(values: Array) -> Array:
            add = functools.partial(jax.ops.segment_sum, num_segments=values.shape[1])
            return jnp.take_along_axis(jax.vmap(add)(values, given.slots), given.slots, axis=1)

        total = of_completion(log_ratios * mask) * mask
        return total if self.loss_type == "rloo" else total / of_completion(mask).clip(1)

    def get_config(self) -> dict[str, Any]:
        own = {"rewards": self._rewards.identities, "tools": list(self._tools.functions)}
        return own | {k: v for k, v in super().get_config().items() if k != "uses_reference"}

    def public_config(self) -> dict[str, Any]:
        """A pattern or a template's value may hold an answer or a document."""
        kept = [
            f"regex:{_digest(r)}" if r.startswith("regex:") else r for r in self._rewards.identities
        ]
        values = {name: _digest(value) for name, value in self.chat_template_kwargs.items()}
        return self.get_config() | {"rewards": kept, "chat_template_kwargs": values}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        found: dict[str, Any] = {n: [*map(restored, config[n])] for n in ("rewards", "tools")}
        return cls(**config | found)


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def checked_temperature(temperature: float) -> float:
    if not 0 < temperature < math.inf:
        raise InputError(f"temperature must be a number above 0. Received: {temperature}.")
    return temperature
