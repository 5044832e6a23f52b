"""Whether `fit` trains on a dataset as it is, or on what the model writes for it."""

import keras

from kerasft.data.dataset import Dataset
from kerasft.objectives.distillation import Distillation
from kerasft.objectives.grpo import GRPO
from kerasft.objectives.objective import Objective
from kerasft.planning import generating
from kerasft.rewards.scoring import Rewards
from kerasft.training import arguments
from kerasft.training.planner import Planner
from kerasft.training.rollouts.rewarded import RewardedCompletions
from kerasft.training.rollouts.source import Rollouts
from kerasft.training.rollouts.student import StudentReplies
from kerasft.training.rollouts.writing import Prompting


def source_for(
    model: keras.Model, planner: Planner, data: Dataset, metrics: Rewards
) -> Dataset | Rollouts:
    loss, planner.generated = planner.step.objective, None
    arguments.check_data(data, loss)
    if not (sizes := sizes_of(loss, data, model.tokenizer)):
        return data
    model.backbone.spec.require("chats", "Training on its own replies", "Give it the replies.")
    if isinstance(loss, GRPO):
        return RewardedCompletions(model, planner, data, sizes, loss, metrics)
    assert isinstance(loss, Distillation)
    return StudentReplies(model, planner, data, sizes, loss)


def sizes_of(loss: Objective, data: Dataset, tokenizer: object) -> generating.Sizes | None:
    if isinstance(loss, GRPO):
        longest = Prompting(tokenizer, loss.tools, loss.chat_template_kwargs).longest(data)
        return sizes_for(loss, data.most_examples, longest)
    if isinstance(loss, Distillation) and (
        data.corpus.kind == "prompts" or loss.on_policy_fraction
    ):
        return generating.Sizes(
            data.longest_example, loss.max_completion_length, data.most_examples
        )
    return None


def sizes_for(loss: GRPO, prompts: int, longest: int) -> generating.Sizes:
    group = loss.num_generations
    return generating.Sizes(longest, loss.max_completion_length, prompts * group, group)
