"""Learning a teacher's distribution over each next token."""

import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import keras
from jax import Array

from kerasft._internal import defaults
from kerasft._internal.errors import InputError, as_whole
from kerasft.data.batch import Batch
from kerasft.data.layouts import Kind
from kerasft.modeling.heads import LanguageModelHead, Logits
from kerasft.objectives.grpo import checked_temperature
from kerasft.objectives.objective import Objective, Sums
from kerasft.objectives.restoring import restored


@keras.saving.register_keras_serializable(package="kerasft")
class Distillation(Objective):
    """The generalised Jensen-Shannon divergence from a teacher (Agarwal et al., 2024), per token.

    Args:
        teacher: A kerasft model with the same tokenizer. It may be quantized, and never changes.
        beta: 0 is the forward KL divergence, which covers all that the teacher might say. 1 is the
            reverse, which keeps to what it most likely says.
        temperature: Of both distributions, and of the student's own replies.
        on_policy_fraction: The share of the steps in which the student writes the replies. By
            default it does so for data from `load_prompts`, and never for `load_dataset`'s.
        max_completion_length: The most tokens in such a reply.

    Example:
        model.compile(loss=kerasft.losses.Distillation(teacher, on_policy_fraction=0.5))
    """

    needs_logits = True

    def __init__(
        self,
        teacher: Any,
        *,
        beta: float = 1.0,
        temperature: float = 1.0,
        on_policy_fraction: float | None = None,
        max_completion_length: int = defaults.MAX_COMPLETION_LENGTH,
    ) -> None:
        if not isinstance(getattr(teacher, "head", None), LanguageModelHead):
            raise InputError(
                f"teacher must come from kerasft.CausalLM.from_preset. Received: {teacher!r}."
            )
        for name, value in ("beta", beta), ("on_policy_fraction", on_policy_fraction or 0):
            if not 0 <= value <= 1:
                raise InputError(f"{name} must be from 0 to 1. Received: {value}.")
        self._teacher = teacher
        self.beta, self.temperature = beta, checked_temperature(temperature)
        self.on_policy_fraction = on_policy_fraction
        self.max_completion_length = as_whole("max_completion_length", max_completion_length, 1)

    def frozen_models(self) -> Sequence[Any]:
        return [self._teacher]

    def takes(self, kind: Kind) -> bool:
        require_replies(kind != "prompts", self.on_policy_fraction)
        return kind in ("demos", "prompts")

    def require_model(self, model: Any) -> None:
        teacher = self._teacher
        if teacher is model:
            raise InputError("The teacher is the student itself. Load it again with from_preset.")
        if teacher.backbone.spec.input_prefixes != model.backbone.spec.input_prefixes:
            raise InputError("The teacher and the student must both be decoders, or both T5s.")
        if model.tokenizer and teacher.tokenizer:
            model.tokenizer.require_within(teacher.tokenizer, "the teacher")

    def sums(self, logits: Logits, batch: Batch, overview: Sums, *others: Logits) -> Sums:
        weights = batch.target_weights
        each = logits.map(self._divergence, *others, where=weights)
        return {"loss": (each * weights).sum(), "count": weights.sum()}

    def _divergence(self, student: Array, teacher: Array) -> Array:
        # Either table may be padded past the tokenizer's end.
        size = min(student.shape[-1], teacher.shape[-1])
        student, teacher = (
            jax.nn.log_softmax(logits[..., :size] / self.temperature)
            for logits in (student, teacher)
        )
        if self.beta in (0, 1):
            return _kl(student, teacher) if self.beta else _kl(teacher, student)
        mixture = jnp.logaddexp(student + math.log1p(-self.beta), teacher + math.log(self.beta))
        return self.beta * _kl(teacher, mixture) + (1 - self.beta) * _kl(student, mixture)

    def get_config(self) -> dict[str, Any]:
        return {"teacher": f"teacher:{self._teacher.fingerprint()}"} | super().get_config()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config | {"teacher": restored(config["teacher"])})


def require_replies(has_replies: bool, on_policy_fraction: float | None) -> None:
    if not has_replies and on_policy_fraction not in (None, 1):
        raise InputError(
            f"on_policy_fraction is {on_policy_fraction}, and bare prompts have no replies for the "
            "other steps. Drop it, or use data that has replies."
        )


def _kl(one: Array, other: Array) -> Array:
    """Both are log-probabilities."""
    return (jnp.exp(one) * (one - other)).sum(-1)
