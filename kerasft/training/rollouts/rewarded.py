"""Batches for GRPO: the model's completions, with what their rewards make of each token."""

import collections
import itertools
import math
import statistics
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax import Array
from numpy.typing import NDArray

from kerasft._internal.notices import warn
from kerasft._internal.tables import Table
from kerasft.data.batch import Batch, Rewarded
from kerasft.data.dataset import Dataset
from kerasft.data.store import Tokens
from kerasft.distribution import hosts
from kerasft.modeling.heads import Logits
from kerasft.modeling.weights import Values
from kerasft.objectives.grpo import GRPO
from kerasft.ops import compiling
from kerasft.planning import generating
from kerasft.planning.workload import Split
from kerasft.rewards import built_in
from kerasft.rewards.scoring import Answered, Rewards
from kerasft.training.planner import Planner
from kerasft.training.rollouts import judging
from kerasft.training.rollouts.source import Rollouts
from kerasft.training.rollouts.writing import Prompting, Writer
from kerasft.training.step import Step

_IDLE_STEPS_TO_WARN_AT = 10
_REPLIES_SHOWN = 3


class _Rollout(NamedTuple):
    """One batch of completions, as plain JSON. It has only those that are trained."""

    number: int
    ids: list[list[int]]
    trained: list[list[bool]]
    advantages: list[float]
    # Of each completion's tokens in the loss.
    shares: list[float]
    # Those that count, with the ones that need no pass.
    tokens: int
    # For each target, as `Rewarded` has them.
    old: list[float] | None = None
    reference: list[float] | None = None

    def examples(self) -> list[Tokens]:
        pairs = zip(self.ids, self.trained, strict=True)
        return [Tokens(np.array(ids, np.int32), np.array(trained)) for ids, trained in pairs]


class RewardedCompletions(Rollouts):
    # Its state. `_epoch` has, by name, the sum of the epoch's logs and their number.
    _held: _Rollout | None
    _logs: dict[str, float]
    _epoch: dict[str, Any]
    _idle: int
    _shown: list[list[str]]

    def __init__(
        self,
        model: keras.Model,
        planner: Planner,
        data: Dataset,
        sizes: generating.Sizes,
        loss: GRPO,
        metrics: Rewards,
    ) -> None:
        super().__init__(model, planner, data, sizes)
        self._prompting = Prompting(model.tokenizer, loss.tools, loss.chat_template_kwargs)
        self._write = Writer(model, planner, loss.max_completion_length, loss.tools)
        self._loss, self._metrics = loss, metrics
        judging.try_out(model, data.unmixed.annotations(), loss.rewards, metrics)
        self._policy = _Scorer(planner.step)
        self._reference: tuple[_Scorer, Values] | None = None
        self.set_state({})

    def compare_with(self, step: Step, values: Values) -> None:
        """Those of the reference. A step uses up the weights that train, so they are copied."""
        moving = {w.key for w in step.backbone.trainable_weights if values[w.key] is w.value}
        kept = {key: jnp.copy(value) if key in moving else value for key, value in values.items()}
        is_same = step.backbone is self._model.backbone
        self._reference = self._policy if is_same else _Scorer(step), kept

    def __len__(self) -> int:
        return len(self.dataset) * self._loss.num_iterations

    def batch(self, step: int, model: keras.Model) -> Batch:
        number = step // self._loss.num_iterations
        if not self._held or self._held.number != number:
            self._held = self._roll_out(number)
        else:
            self._logs = self._logs | {"tokens": 0}
        for name, value in self._logs.items():
            self._epoch[name] = np.add(self._epoch[name], [value, 1] if math.isfinite(value) else 0)
        held, laid = self._held, self.laid_out(self._held.examples())
        lengths = [sum(trained) for trained in held.trained]
        rewarded = Rewarded(
            laid.spread(laid.slots, np.int32),
            laid.spread(np.repeat(held.advantages, lengths)),
            laid.spread(np.repeat(held.shares, lengths) * held.tokens),
            laid.spread(held.tokens / sum(lengths)),
            *(each and laid.spread(each) for each in (held.old, held.reference)),
        )
        return self.dealt(laid.batch._replace(rewarded=rewarded))

    def _roll_out(self, number: int) -> _Rollout:
        """Nothing is noted until the rewards are in, so a failure leaves the last step's state."""
        loss, cursor = self._loss, self._model.cursor
        rows = self.dataset.examples.where(self.dataset.numbers(number))
        prompts = [each for each in self._prompting(rows) for _ in range(loss.num_generations)]
        questions = [each for each in rows.annotations() for _ in range(loss.num_generations)]
        found = self._write(prompts, self.sampling(number, loss.temperature))
        answers = [each.to(question) for each, question in zip(found, questions, strict=True)]
        state = SimpleNamespace(
            global_step=cursor.step, max_steps=cursor.last_step, epoch=cursor.step / len(self)
        )
        scores = loss.rewards(answers, state, hosts.on_first)
        logs = judging.of_rewards(loss, scores, found)
        if self._metrics:
            logs |= judging.of_metrics(self._metrics, self._metrics(answers, state, hosts.on_first))
        logs["entropy"] = statistics.fmean(itertools.chain(*(each.entropies for each in found)))
        logs["tokens"] = sum(len(each.prompt) + len(each.ids) for each in found)
        self._note(logs, answers, rewards := loss.total(scores.values))
        is_trained = [each.has_ended or not loss.mask_truncated_completions for each in found]
        return self._weighed(number, [each.example() for each in found], rewards, is_trained)

    def _weighed(
        self, number: int, examples: list[Tokens], rewards: NDArray[Any], is_trained: list[bool]
    ) -> _Rollout:
        loss, lengths = self._loss, np.array([each.trained.sum() for each in examples])
        shares, advantages = (
            loss.token_shares(lengths * is_trained) * is_trained,
            loss.advantages(rewards),
        )
        # With no advantage and no other term, a completion has no gradient, and so needs no pass.
        matters = (advantages != 0) | bool(loss.beta or self._planner.step.router_weight)
        # The optimizer's momentum moves the weights even if none does.
        kept = np.flatnonzero(matters & is_trained).tolist() or [0]
        examples, old, reference = [examples[index] for index in kept], None, None
        needs_both = bool(loss.beta) and loss.loss_type == "rloo"
        if self._reference:
            reference = self._scores(*self._reference, examples)
        if needs_both or loss.num_iterations > 1:
            old = self._scores(self._policy, self._model.backbone.values(), examples)
        if needs_both:
            starts, log_ratios = lengths[kept].cumsum() - lengths[kept], np.zeros(len(rewards))
            log_ratios[kept] = np.add.reduceat(np.subtract(old or 0, reference or 0), starts)
            advantages = loss.advantages(rewards, log_ratios)
        tokens = [each.ids.tolist() for each in examples], [e.trained.tolist() for e in examples]
        return _Rollout(
            number,
            *tokens,
            advantages[kept].tolist(),
            shares[kept].tolist(),
            max(int(lengths @ is_trained), 1),
            old,
            reference,
        )

    def _scores(self, scorer: "_Scorer", values: Values, examples: list[Tokens]) -> list[float]:
        laid = self.laid_out(examples)
        return list(scorer(values, self.dealt(laid.batch))[laid.targets].tolist())

    def _note(self, logs: dict[str, float], answers: list[Answered], rewards: NDArray[Any]) -> None:
        differ = self._loss.advantages(rewards).reshape(-1, self._loss.num_generations).any(1)
        self._logs = logs | {"frac_reward_zero_std": float(1 - differ.mean())}
        self._idle = 0 if differ.any() else self._idle + 1
        if self._idle == _IDLE_STEPS_TO_WARN_AT:
            warn(
                f"Nothing is being learned: in {self._idle} batches in a row, all the completions "
                f"of each prompt had the same reward (now {logs['reward']:.4g} on average). If "
                "that is the best, the task is solved. If not, give credit for part of an answer, "
                "use easier prompts, or raise num_generations or max_completion_length."
            )
        ranked = [i for i in np.argsort(-rewards, kind="stable") if np.isfinite(rewards[i])]
        self._shown = [
            [f"{rewards[i]:.4g}", built_in.text_of(answers[i].question.shown), _text(answers[i])]
            for i in dict.fromkeys(ranked[:_REPLIES_SHOWN] + ranked[-_REPLIES_SHOWN:])
        ]

    def logs(self, whole_epoch: bool) -> dict[str, float]:
        if not whole_epoch:
            return self._logs
        means = {name: total / steps for name, (total, steps) in self._epoch.items() if steps}
        self._epoch.clear()
        return {name: float(mean) for name, mean in means.items() if name != "tokens"}

    def table(self) -> Table:
        headings = ["Reward", "Prompt", "Completion"]
        return Table("The last step's best and worst completions", headings, self._shown)

    def get_state(self) -> dict[str, Any]:
        held = self._held if self._loss.num_iterations > 1 else None
        logs = {name: value if math.isfinite(value) else None for name, value in self._logs.items()}
        # Uploads leave out what is under this key.
        private = {"grpo_completions": {"held": held, "shown": self._shown}}
        return private | {"logs": logs, "epoch": self._epoch, "idle": self._idle}

    def set_state(self, state: dict[str, Any]) -> None:
        completions = state.get("grpo_completions", {"held": None, "shown": []})
        self._held = completions["held"] and _Rollout(*completions["held"])
        self._logs = {
            name: math.nan if value is None else value
            for name, value in state.get("logs", {}).items()
        }
        self._epoch = collections.defaultdict[str, Any](lambda: np.zeros(2), state.get("epoch", {}))
        self._idle = state.get("idle", 0)
        self._shown = completions["shown"]


def _text(answer: Answered) -> str:
    if isinstance(turns := answer.completion, str) or len(turns) == 1:
        return built_in.text_of(turns)
    return "\n".join(f"{t['role']}: {t['content']}{t.get('tool_calls', '')}" for t in turns)


class _Scorer:
    """The log-probability of each target of a batch, in the rows that their seeds number."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._split: Split | None = None
        self._run: Callable[..., Array] = jax.jit(
            self._scores, static_argnums=2, compiler_options=compiling.options()
        )

    def __call__(self, values: Values, batch: Batch) -> NDArray[np.float32]:
        self._split = self._split or Planner(self._step).for_batch(batch, training=False).split
        return hosts.fetch(self._run(values, batch, self._split))

    def _scores(self, values: Values, batch: Batch, split: Split) -> Array:
        loss, rows = self._step.objective, math.prod(batch.token_ids.shape[:-1])
        assert isinstance(loss, GRPO)

        def placed(logits: Logits, micro: Batch) -> Array:
            found = loss.log_probabilities(logits, micro)
            return jnp.zeros((rows, split.length)).at[micro.row_seeds[:, 0]].add(found)

        return self._step.forward(values, batch, split, placed)
