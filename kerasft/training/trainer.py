"""What a task does around Keras's `compile`, `fit` and `evaluate`."""

import contextlib
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import keras

from kerasft._internal import defaults, private_keras
from kerasft._internal.errors import InputError, as_whole
from kerasft._internal.notices import notify
from kerasft._internal.tables import Table
from kerasft.backbones import inputs
from kerasft.data.batch import NO_PICTURES, Batch
from kerasft.data.batch_source import BatchSource
from kerasft.data.dataset import Dataset, Derived, dataset_of
from kerasft.data.streaming.stream import Stream
from kerasft.distribution import hosts
from kerasft.modeling.lora import DEFAULT_RANK, QUANTIZED_NEEDS_ADAPTER
from kerasft.objectives.distillation import Distillation
from kerasft.objectives.grpo import GRPO
from kerasft.objectives.next_token import NextToken
from kerasft.optimizers import Schedule, catalogue
from kerasft.planning.workload import Workload
from kerasft.saving import towers
from kerasft.training import (
    arguments,
    confusion,
    held_out,
    loop,
    loss_scaling,
    metrics,
    narrowing,
    planner,
    prefixes,
    references,
    stopping,
    texts,
    token_rows,
)
from kerasft.training.bookmarks import Bookmarks
from kerasft.training.loader import DatasetLoader, Loader, TicketLoader
from kerasft.training.programs import Programs
from kerasft.training.rollouts import choosing, student
from kerasft.training.rollouts.judging import Judge
from kerasft.training.rollouts.rewarded import RewardedCompletions
from kerasft.training.run import Cursor, Run
from kerasft.training.step import Options, Step
from kerasft.training.streaming import StreamedSteps

_KERAS_BATCH_SIZE = 32


class Trainer:
    """Checks the data, and chooses the mesh and the loader, before each of Keras's loops."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self.bookmarks = model, Bookmarks()
        self.programs = Programs(model, Step(model.backbone, model.head, NextToken(), Options()))
        self._arranged_for_training, self.metrics = False, metrics.Chosen()
        # By the data's content.
        self._judges: dict[str, Judge] = {}
        self._confusion: Table | None = None

    @property
    def step(self) -> Step:
        return self.programs.step

    def compile(
        self,
        optimizer: Any,
        loss: Any,
        given_metrics: Any,
        options: Options,
        total_steps: int | None,
        ref_model: str | os.PathLike[str] | None,
        keras_options: dict[str, Any],
    ) -> None:
        model, backbone = self._model, self._model.backbone
        objective = arguments.objective(loss, model.default_loss())
        objective.require_model(model)
        arguments.check_step(step := Step(backbone, model.head, objective, options))
        chosen = metrics.chosen(given_metrics, objective, model)
        step = replace(step, metrics=(*objective.own_metrics(), *chosen.of_outputs))
        arguments.check_compile(keras_options)
        reference = references.given(ref_model, step)
        with self.programs.on_mesh():
            optimizer = arguments.checked_optimizer(self._optimizer(optimizer, step, total_steps))
            if optimizer is not None and backbone.trains_in_8bit:
                arguments.check_for_8_bits(optimizer)
            if optimizer is not None and backbone.compute_dtype == "float16":
                loss_scaling.add_to(optimizer)
            # Nothing changes before this, so a refusal leaves the earlier `compile` in force.
            if reference or objective is not self.step.objective:
                model.references.begin(reference)
            if optimizer is not None and backbone.needs_adapter and not backbone.lora:
                backbone.enable_lora(DEFAULT_RANK)
                notify(f"{QUANTIZED_NEEDS_ADAPTER} For another, call enable_lora before compile.")
            self.programs.use(step, optimizer is not vars(model).get("optimizer"))
            self.metrics, self._judges = chosen, {}
            keras_options = keras_options | {"auto_scale_loss": False}
            keras.Model.compile(model, optimizer=optimizer, **keras_options)
            if optimizer is not None:
                self.programs.promote()

    def _optimizer(self, given: Any, step: Step, total_steps: int | None) -> Any:
        if given != "auto":
            if total_steps is not None:
                raise InputError(
                    "total_steps is for the default optimizer. Give yours a "
                    "kerasft.optimizers.Schedule instead."
                )
            return given
        has_adapter = bool(step.backbone.lora or step.backbone.needs_adapter)
        is_new = total_steps is not None and self._model.is_from_scratch
        rate: Any = defaults.learning_rate(has_adapter, step.objective.moves_gently, is_new)
        if total_steps is not None:
            steps = as_whole("total_steps", total_steps, 1)
            rate = Schedule(defaults.SCHEDULER, rate, steps, defaults.warmup_steps(steps))
        name = defaults.optimizer(step.backbone.trains_in_8bit)
        return catalogue.build(name, rate, 0.0, defaults.MAX_GRAD_NORM)

    def holding_narrow(self) -> contextlib.AbstractContextManager[None]:
        """For a `fit`, unless much of that may be decoding."""
        if self.metrics.of_replies or isinstance(self.step.objective, GRPO | Distillation):
            return contextlib.nullcontext()
        return narrowing.frozen_weights(self.step.backbone, self._model.origin.config)

    def fit(
        self,
        x: Any,
        y: Any,
        batch_size: int | None,
        epochs: int,
        verbose: Any,
        callbacks: Sequence[keras.callbacks.Callback] | None,
        options: dict[str, Any],
    ) -> keras.callbacks.History:
        model, step, spec = self._model, self.step, self.step.backbone.spec
        if not model.compiled or model.optimizer is None:
            raise InputError("fit needs an optimizer. Call model.compile(optimizer=...) first.")
        arguments.check_overrides(model)
        if y is None and texts.holds_text(x):
            x, batch_size = texts.for_fit(x, model.tokenizer, batch_size, epochs, options), None
        if texts.holds_text(given := options.get("validation_data")):
            size, steps = (
                options.pop("validation_batch_size", None),
                options.get("validation_steps"),
            )
            options["validation_data"] = texts.as_dataset(
                given, model.tokenizer, size, False, steps
            )
        arguments.check_data(x, step.objective)
        arguments.say_what_is_not_applied(spec, step.backbone.lora, step.objective)
        run, epochs = Run(arguments.checked_callbacks(callbacks)), as_whole("epochs", epochs, 0)
        validation_x = held_out.as_parts(options.get("validation_data"))[0]
        self._see(x, validation_x)
        run.watched = self.watched(data=validation_x)
        loop.gather(model, run)
        self._see(*run.held_out())
        loop.quantize_as_begun(model, run)
        self.bookmarks.steps(model.cursor)
        # The training data itself is not held out, and is scored whole.
        is_held_out = validation_x is not x
        if isinstance(x, BatchSource):
            arguments.check_fit_on_dataset(y=y, batch_size=batch_size, **options)
            x = self._place_cursor(run, x, epochs, options)
        parts = arguments.checked_parts(x, y, options.get("sample_weight"), spec)
        validation, fraction = options.get("validation_data"), options.pop("validation_split", 0)
        if fraction and validation is None:
            parts, validation = held_out.split(parts, fraction, spec)
        x, y, options["sample_weight"] = parts
        whole = held_out.as_parts(validation)
        if validation is not None:
            validation = held_out.checked(
                whole, (run.cursor.data or x) if is_held_out else None, spec
            )
        if data := run.cursor.data:
            token_rows.thaw(model, data)
        self._arrange(x, batch_size, training=True)
        # `evaluate` may be given it whole, once the reference is no longer at hand.
        scored = [validation, whole[0]] if isinstance(validation, Dataset) else []
        scored = [*filter(self._has_loss, [*run.held_out(), *scored])]
        if isinstance(x, StreamedSteps):
            x.leave_out(
                [*run.held_out(), *(each for each in whole[:1] if isinstance(each, Dataset))]
            )
            x.last_step, x.stop = run.cursor.data_start + epochs * len(x), self._stop(x.dataset)
        self._score_references(scored if isinstance(x, Derived) else [x, *scored], run)
        self._confusion = None
        run.table = x.table if isinstance(x, RewardedCompletions) else self._latest_confusion
        options["validation_data"], x = self._loader(validation), self._loader(x, training=True)
        cursor = run.cursor
        if isinstance(x, Loader) and x.trees:
            cursor.computed = x.trees.computed
        if not hosts.is_first() or (run.shows_progress and verbose == "auto"):
            verbose = 0

        def keras_fit(callbacks: loop.Callbacks) -> keras.callbacks.History:
            if steps := cursor.steps_per_epoch:
                x.stop, first = steps, epochs if cursor.ended else cursor.step // steps
                options.update(shuffle=False, initial_epoch=first)
                # A resumed epoch is short on purpose.
                warnings.filterwarnings("ignore", "Your input ran out of data")
                if epochs and cursor.step >= epochs * steps:
                    notify(f"{cursor.step:,} steps are already done, and no more are asked for.")
            return keras.Model.fit(model, x, y, batch_size, epochs, verbose, callbacks, **options)

        with self.programs.on_mesh(), warnings.catch_warnings(), contextlib.ExitStack() as stack:
            if isinstance(cursor.source, StreamedSteps):
                stack.callback(cursor.source.close)
            self.programs.prepare()
            step.backbone.is_fitting = True
            stack.callback(setattr, step.backbone, "is_fitting", False)
            self.programs.redeem = x.redeem if isinstance(x, TicketLoader) else None
            is_given = isinstance(cursor.source, Dataset | StreamedSteps)
            run.workload = self.workload(cursor.data) if is_given else None
            return loop.run(model, run, x if cursor.source else None, keras_fit)

    def _see(self, *given: Any) -> None:
        """Reads the vision towers, if any of that data has pictures."""
        sources = (each.pictures for each in given if isinstance(each, BatchSource))
        batches = (each.picture_sizes for each in given if isinstance(each, Batch))
        if any(sizes.largest_view for sizes in (*sources, *batches)):
            for model in self._model, *self.step.objective.frozen_models():
                towers.load(model.backbone, model.origin)
            for other in self.step.objective.frozen_models():
                if not other.backbone.family.has_senses:  # Those have no settings.
                    other.tokenizer.processor.require_like(self._model.tokenizer.processor)

    def _place_cursor(
        self, run: Run, source: BatchSource, epochs: int, options: dict[str, Any]
    ) -> BatchSource:
        if isinstance(source, Dataset):
            source = self._source_for(loop.as_first_dated(source, run, options))
        if isinstance(dataset_of(source), Stream):
            source = self._streamed(source, options.get("steps_per_epoch"))
        steps = options.pop("steps_per_epoch", None) or len(source)
        run.cursor = Cursor(source, steps, epochs * steps, options.get("initial_epoch", 0) * steps)
        if "initial_epoch" not in options:
            run.cursor.data_start = self.bookmarks.start(source, self._model.cursor, run)
        return source

    def _streamed(self, source: BatchSource, steps: int | None) -> StreamedSteps:
        if not isinstance(source, Stream):
            raise InputError(
                "A model cannot reply to a stream's prompts. Load them without streaming."
            )
        if not steps:
            raise InputError("A stream has no known length. Give fit steps_per_epoch.")
        return StreamedSteps(source, as_whole("steps_per_epoch", steps, 1), self._model)

    def _source_for(self, data: Dataset) -> BatchSource:
        return choosing.source_for(
            self._model, self.programs.planner, data, self.metrics.of_replies
        )

    def watched(self, name: str | None = None, data: Any = None) -> metrics.Watched:
        """By default the loss's own measure on that held-out data, or else the first of replies."""
        loss, of_replies = self.step.objective, list(self.metrics.of_replies.functions)
        has_loss = not isinstance(data, Dataset) or loss.takes(data.corpus.kind)
        usual = of_replies[0] if of_replies and not has_loss else loss.judged_by
        return metrics.watched(name or f"val_{usual}", self.metrics)

    def _judge(self, data: Any) -> Judge | None:
        """What scores the model's replies to that data, if anything is to."""
        of_replies = self.metrics.of_replies
        if not isinstance(data, Dataset) or not (
            of_replies or isinstance(self.step.objective, GRPO)
        ):
            return None
        if data.content not in self._judges:
            self._judges[data.content] = Judge(self._model, self.programs.planner, data, of_replies)
        return self._judges[data.content]

    def _latest_confusion(self, examples: str = "last epoch") -> Table | None:
        names = getattr(self._model, "class_names", ())
        return self._confusion or confusion.table(self.step.metrics, names, examples)

    def evaluate(
        self,
        x: Any,
        y: Any,
        batch_size: int | None,
        verbose: Any,
        weights: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        model = self._model
        if not model.compiled:
            model.compile(optimizer=None)
        if y is None and texts.holds_text(x):
            x, batch_size = (
                texts.as_dataset(x, model.tokenizer, batch_size, False, kwargs.get("steps")),
                None,
            )
        limit, loss = kwargs.pop("max_new_tokens", None), self.step.objective
        self._see(data := x.data if isinstance(x, DatasetLoader) else x)
        if (
            isinstance(loss, Distillation)
            and isinstance(data, Dataset)
            and data.corpus.kind == "prompts"
        ):
            arguments.check_data(data, loss)
            x = student.with_replies(model, self.programs.planner, data, loss)
            private_keras.forget_validation_batches(kwargs)
        if not (judge := self._judge(data)):
            return self._evaluate(x, y, batch_size, verbose, weights, *args, **kwargs)
        logs, as_dict = {}, kwargs.pop("return_dict", False)
        if self._has_loss(data):
            logs = self._evaluate(
                x, y, batch_size, verbose, weights, *args, return_dict=True, **kwargs
            )
        logs = logs | judge(limit)
        return logs if as_dict else list(logs.values())

    def _has_loss(self, data: Any) -> bool:
        """Data that a judge takes may have none."""
        loss = self.step.objective
        if not self._judge(data):
            return True
        return not isinstance(loss, GRPO) and (
            data.corpus.kind != "prompts" or loss.takes("prompts")
        )

    def _evaluate(
        self,
        x: Any,
        y: Any,
        batch_size: int | None,
        verbose: Any,
        weights: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        model = self._model
        arguments.check_overrides(model)
        arguments.refuse_batch_source(x, "evaluate")
        x, y, weights = arguments.checked_parts(x, y, weights, model.backbone.spec)
        if not self._arranged_for_training:
            self._arrange(x, batch_size, training=False)
        if not isinstance(x, Loader) and model.references.of(x) is None:
            self._score_references([x])
        with self.programs.on_mesh():
            self.programs.prepare()
            given = self._loader(x), y, batch_size, verbose if hosts.is_first() else 0, weights
            found = keras.Model.evaluate(model, *given, *args, **kwargs)
        self._confusion = confusion.table(
            self.step.metrics, getattr(model, "class_names", ()), "held-out examples"
        )
        return found

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        hosts.require_one("predict", "Call the model, which gives a sharded array.")
        arguments.refuse_batch_source(x, "predict")
        self._see(x)
        if isinstance(x := arguments.checked_data(x, self.step.backbone.spec), Dataset):
            x = DatasetLoader(x)
        with self.programs.on_mesh():
            self.programs.settle()
            return keras.Model.predict(self._model, x, *args, **kwargs)

    def on_batch(
        self,
        call: Callable[..., Any],
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        arguments.check_data({}, self.step.objective)
        self._see(x)
        arguments.check_overrides(self._model)
        parts = arguments.checked_parts(x, y, sample_weight, self.step.backbone.spec)
        with self.programs.on_mesh():
            self.programs.prepare()
            return call(*parts, *args, **kwargs)

    def planned(self, x: Any, batch_size: int | None) -> Workload | None:
        """That of a step of `fit` on it."""
        self._see(x)
        return self.workload(self._source_for(x) if isinstance(x, Dataset) else x, batch_size)

    def workload(
        self, x: Any, batch_size: int | None = None, training: bool = True
    ) -> Workload | None:
        """That of a step, if `x` tells without being read from."""
        backbone = self.step.backbone
        if isinstance(x, BatchSource):
            shape, encoder_length = tuple(x.shape), x.encoder_length
        elif (sides := inputs.token_ids(x, backbone.spec)) and all(each.size for each in sides):
            shape = min(len(sides[-1]), batch_size or _KERAS_BATCH_SIZE), sides[-1].shape[1]
            encoder_length = sum(each.shape[1] for each in sides[:-1])
        else:
            return None
        any_mesh = backbone.mesh_is_automatic and (
            isinstance(x, BatchSource) or not hosts.several()
        )
        pictures = x.pictures if isinstance(x, BatchSource) else NO_PICTURES
        return self.programs.planner.workload(shape, encoder_length, training, any_mesh, pictures)

    def _arrange(self, x: Any, batch_size: int | None, training: bool) -> None:
        """Checks the memory before the optimizer takes any, and chooses the mesh if none is set."""
        if not (work := self.workload(x, batch_size, training)):
            return
        self._arranged_for_training = training
        with self.programs.on_mesh():
            mesh = self.programs.planner.plan(work).split.mesh
            for model in self._model, *self.step.objective.frozen_models():
                if mesh != model.backbone.distribution.shape:
                    others = self.programs.state() if model is self._model else ()
                    planner.move(model.backbone, model.weights, others, mesh)

    def _score_references(self, datasets: Sequence[Any], run: Run | None = None) -> None:
        """For a `run`, or else for an evaluation."""
        model = self._model
        for data in datasets:
            arguments.check_data(data, self.step.objective)
        if self.step.objective.uses_reference:
            saved = run.checkpoints.saved_run() if run and run.checkpoints else None
            with self.programs.on_mesh():
                weights = model.references.prepare(
                    self.step, model.origin, datasets, bool(run), saved
                )
                if run and isinstance(source := run.cursor.source, RewardedCompletions):
                    source.compare_with(*weights())
        elif run:
            model.references.leave()

    def _loader(self, x: Any, training: bool = False) -> Any:
        model = self._model
        if not isinstance(x, Dataset):
            return TicketLoader(x, model) if isinstance(x, BatchSource) else x
        if x.corpus.kind == "prompts":
            return DatasetLoader(x, model.backbone)  # Keras hands it back to `evaluate`.
        trees = prefixes.choose(self.programs.planner, x, training)
        has_labels = x.corpus.kind == "classes"
        labels = model.classes.targets(x.examples.annotations()) if has_labels else None
        stop = self._stop(x) if training else None
        return DatasetLoader(x, model.backbone, model.references.of(x), trees, stop, labels)

    def _stop(self, data: Dataset) -> stopping.Stop | None:
        model, loss = self._model, self.step.objective
        if not (model.backbone.lora and loss.needs_logits):
            return None
        learns = not isinstance(loss, Distillation)
        return stopping.for_adapter(model.origin, model.tokenizer, data, learns)
