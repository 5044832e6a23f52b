"""Plans a model's steps before they are traced: its mesh, its micro-batches and its memory."""

import math
from collections.abc import Sequence
from dataclasses import replace

import keras

from kerasft._internal import private_keras
from kerasft.backbones.backbone import Backbone
from kerasft.data.batch import NO_PICTURES, Batch, PictureSizes
from kerasft.distribution import mesh
from kerasft.distribution.rules import MeshShape
from kerasft.modeling.heads import LanguageModelHead
from kerasft.modeling.weights import Weight
from kerasft.objectives.next_token import NextToken
from kerasft.optimizers.slots import Slot
from kerasft.planning import budget, memory, search
from kerasft.planning.search import Plan
from kerasft.planning.workload import Workload, tensors_of
from kerasft.training.step import Step


class Planner:
    """Makes the plans of one `Step`.

    Attributes:
        slots: The optimizer's values for each one that trains.
        generated: As a workload has it, while the data is of the model's own writing.
        latest: The plan that was made last, to explain an error by.
    """

    def __init__(self, step: Step, slots: float = 0) -> None:
        self.step, self.slots = step, slots
        self.latest: Plan | None = None
        self.generated: tuple[int, int] | None = None

    def workload(
        self,
        shape: Sequence[int],
        encoder_length: int,
        training: bool,
        any_mesh: bool = False,
        pictures: PictureSizes = NO_PICTURES,
    ) -> Workload:
        """`shape` is `[batch_size, length]` or `[batch_size, accumulation steps, length]`."""
        step, backbone = self.step, self.step.backbone
        others = (
            Planner(replace(step, backbone=model.backbone, head=model.head, objective=NextToken()))
            for model in step.objective.other_models()
        )
        return Workload(
            backbone.spec,
            tensors_of(step.weights(), backbone.distribution),
            tuple(backbone.stacks()),
            backbone.compute_dtype,
            shape[0],
            math.prod(shape[1:-1]),
            shape[-1],
            self.slots,
            forward_only=not training,
            mesh=None if any_mesh else backbone.distribution.shape,
            gradient_checkpointing=step.options.gradient_checkpointing,
            encoder_length=encoder_length,
            applies_dropout=step.objective.applies_dropout,
            has_logits=isinstance(step.head, LanguageModelHead),
            frozen_blocks=backbone.frozen_blocks,
            fits_float16=backbone.family.fits_float16,
            frozen_models=tuple(
                each.workload(shape, encoder_length, False, False, pictures) for each in others
            ),
            holds_reference=training and bool(self.generated) and step.objective.uses_reference,
            generated=self.generated if training else None,
            tower=backbone.tower.spec if backbone.tower else None,
            pictures=pictures,
        )

    def plan(self, work: Workload) -> Plan:
        """Refuses work that will not fit."""
        self.latest = search.choose(work, self.step.backbone.hardware)
        if self.step.backbone.check_memory:
            budget.require_fit(self.latest)
        return self.latest

    def replies_at_once(self, replies: int, tokens: int) -> int:
        """As many as there is room for, if each has up to `tokens` with its prompt."""
        work, backbone = self.workload((1, 1), 0, training=True), self.step.backbone
        work = replace(work, generated=(replies, tokens))
        return memory.replies_at_once(work, backbone.distribution.shape, backbone.hardware)[0]

    def for_batch(self, batch: Batch, training: bool) -> Plan:
        """Only its shapes are read."""
        sizes = batch.token_ids.shape, batch.encoder_length
        return self.plan(self.workload(*sizes, training, pictures=batch.picture_sizes))


def move(
    backbone: Backbone,
    weights: Sequence[Weight],
    others: Sequence[keras.Variable],
    shape: MeshShape,
) -> None:
    """Changes the mesh, a variable at a time.

    Of the `others`, a `Slot` follows its own weight, and any other a weight that it is like.
    """
    distribution = mesh.of_shape(shape)
    followed = {}
    for weight in weights:
        before = weight.shape, weight.sharding
        followed[before] = weight.move_to(distribution)
    for variable in others:
        if isinstance(variable, Slot):
            variable.follow()
        else:
            layout = followed.get((variable.shape, variable.value.sharding))
            private_keras.pin(variable, layout or distribution.replicated())
    backbone.distribution = distribution
