"""What is logged of scored completions, and the scoring of greedy replies in `evaluate`."""

import functools
import math
import statistics
import warnings
from collections.abc import Sequence

import keras
import numpy as np

from kerasft._internal import defaults
from kerasft.data.dataset import Dataset
from kerasft.data.prompts import Question, prompts_of
from kerasft.distribution import hosts
from kerasft.generation.sampling import Sampling
from kerasft.objectives.grpo import GRPO
from kerasft.rewards import built_in
from kerasft.rewards.scoring import Rewards, Scores
from kerasft.training.planner import Planner
from kerasft.training.rollouts.writing import Completion, Prompting, Writer

# Room past the longest right answer, for one that is spelled in more tokens.
_SPARE_TOKENS = 16


def of_rewards(loss: GRPO, scores: Scores, completions: Sequence[Completion]) -> dict[str, float]:
    """By TRL's names. A mean leaves out the completions that have no such reward."""
    totals, calls = loss.total(scores.values), sum(each.calls for each in completions)
    with warnings.catch_warnings(action="ignore"):
        logs = {"reward": float(np.nanmean(totals)), "reward_std": float(np.nanstd(totals, ddof=1))}
    logs |= {f"rewards/{name}/mean": mean for name, mean in _means(loss.rewards, scores).items()}
    logs["completions/mean_length"] = statistics.fmean(sum(each.is_own) for each in completions)
    logs["completions/clipped_ratio"] = statistics.fmean(not c.has_ended for c in completions)
    if loss.tools:
        logs["tools/call_frequency"] = calls / len(completions)
        logs["tools/failure_frequency"] = sum(c.failed_calls for c in completions) / max(calls, 1)
    return scores.logged | logs


def of_metrics(metrics: Rewards, scores: Scores) -> dict[str, float]:
    return scores.logged | _means(metrics, scores)


def _means(rewards: Rewards, scores: Scores) -> dict[str, float]:
    columns = (column[~np.isnan(column)] for column in scores.values.T)
    means = (float(column.mean()) if len(column) else math.nan for column in columns)
    return dict(zip(rewards.functions, means, strict=True))


def try_out(model: keras.Model, questions: Sequence[Question], *all_rewards: Rewards) -> None:
    for rewards in all_rewards:
        hosts.on_first(functools.partial(rewards.try_out, questions, model.tokenizer))


class Judge:
    """Has the model reply to held-out prompts, for a loss's rewards and for `compile`'s metrics."""

    def __init__(
        self, model: keras.Model, planner: Planner, data: Dataset, metrics: Rewards
    ) -> None:
        self._model, self._planner, self._metrics = model, planner, metrics
        loss = planner.step.objective
        self._loss = loss if isinstance(loss, GRPO) else None
        examples = prompts_of(data, model.tokenizer)
        self._questions = examples.annotations()
        given = (self._loss.tools, self._loss.chat_template_kwargs) if self._loss else ()
        self._prompting = Prompting(model.tokenizer, *given)
        self._prompts = self._prompting(examples)
        try_out(model, self._questions, metrics, *[self._loss.rewards] if self._loss else [])

    def __call__(self, max_new_tokens: int | None) -> dict[str, float]:
        limit, tools = max_new_tokens or self._limit(), self._prompting.tools
        found = Writer(self._model, self._planner, limit, tools)(self._prompts, Sampling())
        answers = [each.to(question) for each, question in zip(found, self._questions, strict=True)]
        logs = dict[str, float]()
        if self._loss:
            logs |= of_rewards(self._loss, self._loss.rewards(answers, None, hosts.on_first), found)
        if self._metrics:
            logs |= of_metrics(self._metrics, self._metrics(answers, None, hosts.on_first))
        return logs

    def _limit(self) -> int:
        if self._loss:
            return self._loss.max_completion_length
        answers = [built_in.text_of(each.columns.get("answer")) for each in self._questions]
        longest = max(map(len, self._model.tokenizer.backend.encode_batch(answers)))
        return max(defaults.MAX_NEW_TOKENS, longest + _SPARE_TOKENS)
