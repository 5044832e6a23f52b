"""Batches for distillation, in which the student may have written the replies."""

from dataclasses import replace

import keras
import numpy as np

from kerasft.data import annotated
from kerasft.data.batch import Batch
from kerasft.data.dataset import Batching, Dataset
from kerasft.data.store import Tokens
from kerasft.generation.sampling import Sampling
from kerasft.objectives.distillation import Distillation
from kerasft.planning.generating import Sizes
from kerasft.training.planner import Planner
from kerasft.training.rollouts.source import Rollouts
from kerasft.training.rollouts.writing import Writer


class StudentReplies(Rollouts):
    def __init__(
        self, model: keras.Model, planner: Planner, data: Dataset, sizes: Sizes, loss: Distillation
    ) -> None:
        super().__init__(model, planner, data, sizes)
        self._loss, self._write = loss, Writer(model, planner, loss.max_completion_length)

    def batch(self, step: int, model: keras.Model) -> Batch:
        data, fraction = self.dataset, self._loss.on_policy_fraction
        examples = list(data.examples.where(data.numbers(step)))
        if fraction is None or np.random.default_rng([data.seed, step, 3]).random() < fraction:
            sampling = self.sampling(step, self._loss.temperature)
            found = self._write(_prompts(data, examples), sampling)
            examples = [completion.example() for completion in found]
        return self.dealt(self.laid_out(examples).batch)


def _prompts(data: Dataset, examples: list[Tokens]) -> list[list[int]]:
    """The student writes an example's last reply."""
    is_whole = data.corpus.kind == "prompts"
    return [each.ids[: None if is_whole else each.last_reply()[0]].tolist() for each in examples]


def with_replies(
    model: keras.Model, planner: Planner, data: Dataset, loss: Distillation
) -> Dataset:
    """To evaluate on: prompts with the student's replies, which are always drawn by one seed."""
    prompts, sampling = _prompts(data, list(data.examples)), Sampling(loss.temperature, seed=0)
    found = Writer(model, planner, loss.max_completion_length)(prompts, sampling)
    findings = replace(data.corpus.findings[0], kinds=["demos"])
    examples = [completion.example() for completion in found]
    corpus = annotated.corpus_of([data.corpus.name], [findings], [(examples, ())])
    # One length, whatever was written, so that the step is compiled once.
    sizes = Sizes(data.longest_example, loss.max_completion_length, len(examples))
    rows, _, length = sizes.shape(model.backbone.hardware)
    return Dataset(corpus, Batching(rows, max_length=length), None)
