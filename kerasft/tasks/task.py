"""A backbone, a head and a tokenizer, as a Keras model. Each method hands its work on."""

import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import jax
import keras
from jax import Array

from kerasft._internal import private_keras
from kerasft._internal.errors import InputError
from kerasft._internal.notices import notify
from kerasft.backbones import adapters, placement
from kerasft.backbones.backbone import Backbone
from kerasft.backbones.inputs import checked as checked_inputs
from kerasft.data.batch import Batch
from kerasft.data.tokenizer import Tokenizer
from kerasft.distribution import hosts
from kerasft.families import adapting
from kerasft.formats import quantizing, reference
from kerasft.formats.preset import Preset
from kerasft.modeling import summary
from kerasft.modeling.heads import Head
from kerasft.modeling.paths import LayerPath, Role
from kerasft.objectives.next_token import NextToken
from kerasft.objectives.objective import Objective, Sums
from kerasft.planning import budget, report, search
from kerasft.planning import hardware as devices
from kerasft.saving import loading, towers
from kerasft.saving.origin import Origin
from kerasft.tasks import keras_files
from kerasft.training.bookmarks import Bookmarks
from kerasft.training.metrics import Watched, restored_metrics
from kerasft.training.references import References
from kerasft.training.run import Cursor
from kerasft.training.step import Options
from kerasft.training.step_function import State, fetching
from kerasft.training.trainer import Trainer

_ON_SEVERAL_HOSTS = "Use export_to_transformers, export_to_peft or kerasft.callbacks.Checkpoint."


@keras.saving.register_keras_serializable(package="kerasft")
class Task(private_keras.OwnQuantize, private_keras.LoopChanges, keras.Model):
    """A model with a head of your own. It has `CausalLM`'s methods for training and saving.

    Example:
        model = kerasft.Task.from_preset("hf://HuggingFaceTB/SmolLM2-135M-Instruct", head=Score)
    """

    # The task that a family must name, for a class that takes only those.
    task: ClassVar[str | None] = None
    default_name: ClassVar[str] = "task"

    def __init__(
        self,
        backbone: Backbone,
        origin: Origin | None = None,
        tokenizer: Tokenizer | None = None,
        name: str | None = None,
        head: Callable[[LayerPath, int], Head] | None = None,
    ) -> None:
        if origin is None:
            raise InputError(f"Make a model with {type(self).__name__}.from_preset(source).")
        super().__init__(dtype=backbone.dtype_policy, name=name or self.default_name)
        self.backbone, self.origin, self.tokenizer = backbone, origin, tokenizer
        with backbone.distribution.scope():
            path = LayerPath("task_head", "task_head", "float32").in_floats()
            self.head = head(path, backbone.spec.width) if head else backbone.new_language_head()
        if head and not backbone.spec.tied_head:
            backbone.head.trainable = False
        self.cursor, self.references, self.is_from_scratch = Cursor(), References(), False
        self._make_head, self._trainer = head, Trainer(self)
        self._infer = jax.jit(functools.partial(backbone.outputs, head=self.head))
        self.built = True

    @classmethod
    def from_preset(
        cls,
        source: str | os.PathLike[str] | keras.Model | Preset,
        *,
        dtype: str | None = None,
        quantize: str | Literal[False] | None = None,
        load_in_8bit: bool | None = None,
        load_in_4bit: bool | None = None,
        train_in_8bit: bool | None = None,
        load_weights: bool = True,
        seed: int = 0,
        check_memory: bool = True,
        tokenizer: str | os.PathLike[str] | None = None,
        base_model: str | os.PathLike[str] | None = None,
        frozen_blocks: int | None = None,
        head: Callable[[LayerPath, int], Head] | None = None,
    ) -> Self:
        """Loads a model, sharded over the current mesh or else over all devices.

        Args:
            source: `hf://org/name` or `org/name`, with `@revision` if wished; a transformers
                folder; a PEFT adapter folder; a run's folder, for its result or else its latest
                checkpoint; one checkpoint's folder; a KerasNLP preset or live model; or a T5X
                checkpoint of a T5.
            dtype: `float32`; `bfloat16` or `float16`, to compute in it with frozen weights in
                16 bits; or `mixed_` and either, with all weights in float32. The default is
                `bfloat16` on a TPU or a GPU that has it, `float16` on a T4, and else `float32`;
                for a checkpoint, it is the run's.
            quantize: `int8` or `nf4` quantizes and freezes the blocks' projections. By default an
                adapter's or a run's base is as it was in training; `False` gives the original.
            load_in_8bit, load_in_4bit: The same, as transformers spells it.
            train_in_8bit: Holds the projections and the tables in 8 bits, and lets them train.
            load_weights: If false, none are downloaded, and they start as the family's do.
            seed: Decides those starting values.
            check_memory: Whether loading, `fit` and `evaluate` refuse work that is not expected to
                fit in the devices' memory.
            tokenizer: For a source that has none: the hub name or the folder of a model whose
                tokenizer fits, or a SentencePiece file for a T5.
            base_model: For an adapter or a checkpoint whose base has moved, or is stored
                quantized: the folder or the hub name of that model, as floats.
            frozen_blocks: How many of the first blocks do not train and get no adapter. The
                embedding is frozen with them, so the backward pass ends where they do.
            head: For `kerasft.Task`: a subclass of `kerasft.layers.Head`, in place of the logits.

        Example:
            model = kerasft.CausalLM.from_preset("runs/first", dtype="bfloat16")
        """
        preset = source if isinstance(source, Preset) else Preset(source, base_model)
        takes_any = cls.task is None and (head or not preset.classes)
        if not takes_any and cls.task != preset.family.task:
            kind = "classifier" if preset.classes else f"{preset.family.model_type} model"
            raise InputError(
                f"{preset.source.name} is a {kind}, which {cls.__name__} "
                f"cannot hold. Load it with kerasft.{preset.family.task}.from_preset."
            )
        if tokenizer is not None:
            preset.take_tokenizer(tokenizer)
        preset.freeze(frozen_blocks)
        own, asked = preset.tokenizer, (quantize, load_in_8bit, load_in_4bit, train_in_8bit)
        name = quantizing.chosen(preset.saved_quantize, *asked)
        if name and name == preset.saved_quantize and not any(asked):
            was = "in training" if preset.checkpoints or preset.adapter_config else "released"
            notify(f"The base is quantized to {quantizing.shown(name)}, as it was {was}.")
        chosen = preset.dtype(dtype, placement.devices_in_use())
        is_narrow = preset.is_narrow(chosen, placement.devices_in_use())
        backbone = placement.new_backbone(
            preset.config, chosen, check_memory, name, preset.frozen_blocks, is_narrow
        )
        backbone.dtype_is_automatic = preset.has_files and not (dtype or preset.saved_dtype)
        with budget.explaining(lambda: None):
            origin = loading.load(preset, backbone, load_weights, seed)
            model = cls(backbone, origin, own, head=head) if head else cls(backbone, origin, own)
        model.is_from_scratch = not load_weights
        if head:
            backbone.randomize(seed, model.head.weights)
            loading.load_head(preset, model.head.weights)
        if load_weights:
            model.references = References(*reference.of_preset(preset))
        return model

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, Batch) and inputs.pictures:
            towers.load(self.backbone, self.origin)
        return super().__call__(checked_inputs(inputs, self.backbone.spec), *args, **kwargs)

    def call(self, inputs: Any) -> Array:
        return self._infer({weight.key: weight.value for weight in self.weights}, inputs)

    @property
    def quantization(self) -> str | None:
        """`int8`, `nf4`, the name for a quantized release's own codes, or `None`."""
        return quantizing.shown(self.backbone.scheme.name) if self.backbone.scheme else None

    def quantize(self, mode: str) -> None:
        """Quantizes the blocks' projections to `int8` or `nf4`, in place.

        `from_preset(quantize=...)` does the same without ever holding their floats.

        Example:
            model.quantize("int8")
        """
        changed = self.origin.not_in_source(self.backbone.base_weights())
        changed += self.origin.rounded(self.backbone)
        self.backbone.quantize(mode)
        self.origin = self.origin.quantized(self.backbone, changed)
        if self.compiled and self.optimizer is not None and not self.backbone.lora:
            self.compile(None, self._trainer.step.objective)
            notify("Quantized weights cannot learn. To train an adapter, call compile again.")

    def count_params(self) -> int:
        """With any adapter's. A quantized weight counts as the floats that it stands for."""
        return summary.count(self.weights)

    def summary(
        self, line_length: int | None = None, *_: Any, print_fn: Any = None, **__: Any
    ) -> None:
        """Prints each layer, with the blocks that have it and the shapes of its weights."""
        summary.show(self.name, self.weights, line_length, print_fn)

    def enable_lora(
        self,
        rank: int,
        *,
        alpha: float | None = None,
        dropout: float = 0.0,
        target_modules: Sequence[str] | str = "all-linear",
        use_rslora: bool = False,
        use_dora: bool = False,
        modules_to_save: Sequence[str] | str = (),
        trainable_token_indices: Sequence[int] = (),
        seed: int = 0,
    ) -> None:
        """Freezes the model, and adds a float32 adapter that is exactly PEFT's LoRA.

        Args:
            rank: The adapter's inner size.
            alpha: Its output is scaled by `alpha / rank`. Twice the rank by default.
            dropout: Applies to its input.
            target_modules: Names as in transformers. By default, every projection in the blocks;
                the embedding, the head and a vision tower may be named too.
            use_rslora: Scales by `alpha / sqrt(rank)` instead.
            use_dora: Also trains the magnitude of each output's weights.
            modules_to_save: Layers that train whole beside it, such as `lm_head`.
            trainable_token_indices: Tokens whose rows in the embedding and the head train too.
            seed: Decides its starting values.

        Example:
            model.enable_lora(rank=16, target_modules=["q_proj", "v_proj"])
        """
        family = self.backbone.family
        if any(
            adapting.split_names(family, names)[1] for names in (target_modules, modules_to_save)
        ):
            towers.load(self.backbone, self.origin)
        self.backbone.enable_lora(
            rank,
            alpha=alpha,
            dropout=dropout,
            target_modules=target_modules,
            use_rslora=use_rslora,
            use_dora=use_dora,
            modules_to_save=modules_to_save,
            trainable_token_indices=trainable_token_indices,
            seed=seed,
        )

    def add_tokens(self, tokens: Sequence[str]) -> None:
        """Adds special tokens to the tokenizer, and rows for them to the embedding and the head.

        Those rows train under LoRA too, and are exported with the adapter.

        Example:
            model.add_tokens(["<|input|>", "<|response|>"])
        """
        tokens = tokens if isinstance(tokens, str) else list(tokens)
        is_list = not isinstance(tokens, str) and all(isinstance(t, str) and t for t in tokens)
        if self.tokenizer is None or not is_list:
            raise InputError("add_tokens needs a list of strings, and a model with a tokenizer.")
        if self.backbone.lora:
            adapting.require_trainable_embedding(self.backbone.family, adapting.TOKEN_ROWS)
        self.backbone.spec.require_room(self.tokenizer.size_with(tokens))
        ids = self.tokenizer.add_tokens(tokens)
        if self.tokenizer.vocabulary_size > self.backbone.spec.vocabulary_size:
            self.backbone.resize_vocabulary(self.tokenizer.vocabulary_size)
        adapters.train_tokens(self.backbone, ids)

    def compile(
        self,
        optimizer: Any = "auto",
        loss: Any = None,
        *,
        metrics: Sequence[Any] | None = None,
        gradient_checkpointing: bool | None = None,
        router_aux_loss_coef: float | None = None,
        neftune_noise_alpha: float | None = None,
        share_prefixes: bool = True,
        total_steps: int | None = None,
        ref_model: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        """Chooses the optimizer and the objective. The weights that will train become float32.

        A quantized model that has no adapter is given one of rank 16. With `train_in_8bit` there is
        none, the weights stay in 8 bits, and the default optimizer is `AdamW8bit`.

        Args:
            optimizer: A Keras optimizer, or `None` to evaluate only. `"auto"` is AdamW with
                clipping at 1, at a rate of 2e-4 under LoRA and 2e-5 otherwise; for a language
                model on preferences or rewards, at a twentieth of that.
            loss: One of `kerasft.losses`; `NextToken()` by default. A preference loss keeps its
                reference until `compile` is given another loss object.
            metrics: Keras metrics, which get the targets and their logits a chunk at a time; and
                whatever `GRPO` takes as a reward, which scores greedy replies in `evaluate` and in
                validation.
            gradient_checkpointing: Whether the backward pass recomputes each block's matrix
                products, to save memory. By default it does where memory is short.
            router_aux_loss_coef: The weight of the loss that spreads tokens over a mixture's
                experts. By default, the config's.
            neftune_noise_alpha: The size of the noise that is added to token vectors in `fit`.
            share_prefixes: Whether a prefix that a step's examples have in common, such as a
                system prompt, is computed once. That changes neither loss nor gradients.
            total_steps: With `"auto"`, the steps of the whole run. The rate then warms up and
                decays as on the command line, and is not constant.
            ref_model: The folder or hub name of a preference loss's reference. By default that is
                the model as `fit` begins; and before any `fit`, that of the run which saved it.

        Example:
            model.compile(optimizer=keras.optimizers.AdamW(2e-4))
        """
        options = Options(
            gradient_checkpointing, router_aux_loss_coef, neftune_noise_alpha, share_prefixes
        )
        metrics = [metrics, kwargs.pop("weighted_metrics", None)]
        self._trainer.compile(optimizer, loss, metrics, options, total_steps, ref_model, kwargs)

    def default_loss(self) -> Objective:
        return NextToken()

    def fingerprint(self) -> str:
        """Tells its weights from another model's, in whichever type they were loaded."""
        sums = sorted(
            (w.key, w.checksum().rough) for w in self.weights if w.role is not Role.SCALES
        )
        return hashlib.sha256(repr(sums).encode()).hexdigest()[:16]

    def plan(
        self, x: Any, batch_size: int | None = None, *, hardware: str | None = None
    ) -> dict[str, Any]:
        """What a step of `fit` would need, as `kerasft plan --json` gives it. Call `compile` first.

        Args:
            x, batch_size: As for `fit`.
            hardware: Other devices than the model's, such as `tpu-v5e-8` or `h100`.

        Example:
            print(model.plan(data)["bytes_per_device"])
        """
        work = self._trainer.planned(x, batch_size) if self.compiled and self.optimizer else None
        if not work:
            raise InputError(
                "plan needs compile's optimizer, and a dataset or an array of token ids."
            )
        if not hardware:
            return report.as_json(search.choose(work, self.backbone.hardware))
        target = devices.named(hardware, None, None)
        if self.backbone.dtype_is_automatic:
            work = work.in_dtype(target.default_dtype(work.fits_float16))
        return report.as_json(search.choose(replace(work, mesh=None), target))

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        """Keras's `fit`. `x` comes from `kerasft.load_dataset`, or is a `BatchSource` or ids.

        As in KerasNLP, it may also be text: a list or a `tf.data` or Grain dataset, of strings or
        of prompts and responses.

        A later call with the same dataset goes on in it, unless it is given `initial_epoch`.

        A step's logs are its own `loss`, `mean_token_accuracy`, `grad_norm`, `learning_rate` and
        `tokens`. An epoch's are means over its trained tokens. Ctrl-C and SIGTERM take effect once
        the step has ended, and a `Checkpoint` has saved it.

        Example:
            model.fit(train, validation_data=held_out, epochs=2)
        """
        with self._trainer.holding_narrow():
            return self._trainer.fit(x, y, batch_size, epochs, verbose, callbacks, kwargs)

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Keras's `evaluate`, which here needs no `compile`. Means are over trained tokens.

        Under `GRPO`, or for metrics that score replies, the model replies greedily to each prompt,
        in up to `max_new_tokens`.

        Example:
            model.evaluate(held_out, return_dict=True)["loss"]
        """
        return self._trainer.evaluate(x, y, batch_size, verbose, sample_weight, *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras's `predict`, which gathers every output in NumPy. It works on one host only."""
        return self._trainer.predict(x, *args, **kwargs)

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        result = self._trainer.on_batch(super().train_on_batch, *args, **kwargs)
        self.references.leave()
        return result

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        return self._trainer.on_batch(super().test_on_batch, *args, **kwargs)

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        return [*super().metrics, *self._trainer.programs.means.metrics]

    def watched(self, name: str | None = None, data: Any = None) -> Watched:
        return self._trainer.watched(name, data)

    def learning_settings(self) -> dict[str, Any]:
        return self._trainer.step.learning_settings()

    def train_step(self, state: State, data: Any) -> tuple[Sums, State]:
        return self._trainer.programs.train_step(state, data)

    def test_step(self, state: State, data: Any) -> tuple[Sums, State]:
        return self._trainer.programs.test_step(state, data)

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:
            self.train_function: Any = self._trainer.programs.train_function()

    def make_test_function(self, force: bool = False) -> None:
        if force or self.test_function is None:
            self.test_function: Any = self._trainer.programs.test_function()

    def make_predict_function(self, force: bool = False) -> None:
        if force or self.predict_function is None:
            super().make_predict_function(force)
            self.predict_function: Any = fetching(self.predict_function)

    def save(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `save`, with the tokenizer and any adapter. It works on one host only.

        Example:
            model.save("model.keras")
        """
        hosts.require_one("save", _ON_SEVERAL_HOSTS)
        return super().save(*args, **kwargs)

    def save_weights(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `save_weights`. It works on one host only."""
        hosts.require_one("save_weights", _ON_SEVERAL_HOSTS)
        return super().save_weights(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return keras_files.config_of(
            self, self._make_head, self._trainer.bookmarks.steps(self.cursor)
        )

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        model = cls(**keras_files.arguments_from(config))
        keras_files.restore_weights(model, config)
        steps = keras.saving.deserialize_keras_object(config.get("data_steps"))
        model._trainer.bookmarks = Bookmarks(steps)
        return model

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        step, built = self._trainer.step, self.optimizer is not None and self.optimizer.built
        config = {"optimizer": self.optimizer, "loss": step.objective, **step.options._asdict()}
        config["metrics"] = self._trainer.metrics.as_config()
        return {**keras.saving.serialize_keras_object(config), "optimizer_built": built}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        options = keras.saving.deserialize_keras_object(config)
        built = options.pop("optimizer_built")
        self.compile(**options | {"metrics": restored_metrics(options.get("metrics", ()))})
        if built:
            with self._trainer.programs.on_mesh():
                self._trainer.programs.prepare()

    def save_assets(self, folder: str) -> None:
        if self.tokenizer:
            self.tokenizer.save(Path(folder))
        self.references.save(Path(folder))

    def load_assets(self, folder: str | None) -> None:
        if folder:
            self.tokenizer = Tokenizer.from_folder(Path(folder), self.origin.config)
            self.references.load(Path(folder))
