"""A training command: the calls of the README's example, driven by settings."""

import contextlib
import datetime
import math
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kerasft._internal import files
from kerasft._internal.defaults import learning_rate, warmup_steps
from kerasft._internal.errors import InputError
from kerasft._internal.notices import count, notify, warn
from kerasft.data import defaults
from kerasft.data.dataset import Dataset
from kerasft.data.sources.locating import is_in_bucket, is_remote
from kerasft.formats import checkpoints, run_files
from kerasft.formats.run_files import CHOSEN, RECORD
from kerasft.recipes import jobs, judges, launch, moved_base, preparation
from kerasft.recipes.folder import RunFolder, chosen, own_settings
from kerasft.recipes.outcome import Outcome
from kerasft.recipes.settings import LORA_OPTIONS, Settings, lora_options

if TYPE_CHECKING:
    from kerasft.tasks.task import Task


class Run:
    """Making one checks all that it can without the weights. Entering it takes the folder."""

    def __init__(self, asked: Settings, began: float | None = None) -> None:
        self._asked = asked
        self._began, self._held = began or time.monotonic(), contextlib.ExitStack()
        launch.start(asked)
        with launch.failing_together(asked):
            self.folder = RunFolder(asked.output_dir)
            stored, saved = self.folder.begun(), self.folder.saved()
        self._stored, self._saved = launch.first_hosts(asked, (stored, saved))
        with launch.failing_together(asked):
            asked = self._open(asked)
        with contextlib.nullcontext() if asked.streaming else launch.failing_together(asked):
            self.data, self.held_out = preparation.load_data(asked, self.preset)
        with launch.failing_together(asked):
            self._settle(asked)

    def _open(self, asked: Settings) -> Settings:
        if asked.streaming and not (asked.max_steps or asked.max_tokens):
            raise InputError("A stream has no known length. Give --max-steps or --max-tokens.")
        if self._stored and run_files.run_of(asked.model) == self.folder.path.resolve():
            raise InputError(
                f"--model is the run in {self.folder.path}, which is also where the results would "
                "go. To train it further on other data, give another --output-dir."
            )
        # The hub's repository may have moved on since the run began.
        revision = self._stored.get(RECORD, {}).get("model_revision")
        same = revision and self._stored["model"] == asked.model.removeprefix("hf://")
        pinned = replace(asked, model=f"{asked.model.partition('@')[0]}@{revision}")
        self.preset = preset = preparation.open_preset(pinned if same else asked, strict=True)
        begun = self._saved["model"].get("quantize") if self._saved else None
        if asked.load_in_8bit and begun == "int8":  # With one scale for each output.
            preset.saved_quantize = begun
        asked = preparation.for_training(asked, preset)
        if date := self._stored.get(RECORD, {}).get("template_date"):
            preset.require_tokenizer().date = datetime.date.fromisoformat(str(date))
        # A run keeps its batches, whatever a later release would choose for the same data.
        length = asked.max_length or self._stored.get("max_length")
        size = asked.batch_size or self._stored.get("batch_size")
        return replace(asked, max_length=length, batch_size=size)

    def _settle(self, asked: Settings) -> None:
        preset, datasets = self.preset, [*filter(None, (self.data, self.held_out))]
        asked = preparation.resolved(asked, preset, datasets)
        for data in datasets:
            notify(data.summary())
        epochs, self.steps = length_of(asked, self.data)
        self.uses_lora = bool(asked.lora_r or preset.adapter_config)
        self.settings = self._resolve(asked, epochs)
        self._moved = moved_base.find(self._saved, self._stored, self.settings.model, preset)

    @property
    def outcome(self) -> Outcome:
        return Outcome.of(self._saved)

    def _goes_further(self) -> bool:
        """Whether these settings give a finished run more steps."""
        if self.outcome.stopped_early:
            return self.outcome.waited < (self.settings.early_stopping_patience or math.inf)
        return bool(self.steps > self._stored.get(RECORD, {}).get("steps", 0))

    def __enter__(self) -> "Run":
        from kerasft.callbacks import PushToHub
        from kerasft.distribution import hosts
        from kerasft.planning import report
        from kerasft.recipes import plan, space, watching

        folder, fingerprint = self.folder, self.data.fingerprint
        dtype = self.settings.dtype or self._stored.get("dtype")
        dtype = self.preset.dtype(dtype, plan.here(self.settings))
        self.settings = settings = replace(self.settings, dtype=dtype)
        paths = {"model", "base_model", "tokenizer", "chat_template"}
        paths |= {"data", "eval_data", "output_dir", "teacher", "reward", "metric", "tools"}
        facts = {name: value for name, value in own_settings(settings).items() if name not in paths}
        hosts.require_same(facts | {"the data's fingerprint": fingerprint})
        record: dict[str, Any] = {"command": settings.command}
        record["model_revision"] = self.preset.source.revision
        record |= {"data_fingerprint": fingerprint, "steps": self.steps}
        record[CHOSEN] = self._stored.get(RECORD, {}).get(CHOSEN, {}) | chosen(
            self._asked, settings
        )
        if date := self.data.corpus.date:
            record["template_date"] = str(date)
        if self._goes_further() or not hosts.on_first(lambda: folder.finished):
            arranged = plan.arrange(settings, self.preset, self.data, True)
            record["plan"] = report.as_json(arranged)
            hosts.on_first(lambda: files.sweep_drafts(folder.path))
            epoch = self.steps if settings.streaming else len(self.data)
            needs = space.for_training(settings, self.preset, arranged.work, self.steps, epoch)
            space.require([*needs.values()])
            if not settings.checkpoint_dir:
                hosts.require_shared(folder.path)
        self._callbacks = watching.for_run(settings, folder, self.data, self.held_out)
        self._pusher = next((each for each in self._callbacks if isinstance(each, PushToHub)), None)
        if self._pusher:
            hosts.on_first(self._pusher.repository.require_access)
        free = ["model", "model_revision"] if self._moved else []
        free += ["lora_r", *LORA_OPTIONS] if self.preset.adapter_config else []
        with contextlib.ExitStack() as held:
            hosts.on_first(lambda: folder.claim(settings, record, held, free))
            is_written: bool = hosts.on_first(lambda: folder.finished)
            self.finished = is_written and not self._goes_further()
            if self.finished and self._moved:
                self._follow_base()
            self._held = held.pop_all()
        before = self._stored.get(RECORD, {}).get("steps", self.steps)
        if self.steps > before and not self.finished:
            notify(f"Extending the run from {before:,} steps to {self.steps:,}.")
        return self

    def _follow_base(self) -> None:
        from kerasft.distribution import hosts

        base, name = self.load_model().origin.source, self.settings.model
        hosts.on_first(lambda: moved_base.point_at(self.folder.model, base))
        hosts.on_first(lambda: self.folder.name_model(name, self.preset.source.revision))

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def _resolve(self, asked: Settings, epochs: float) -> Settings:
        """Fills in every default, and makes paths absolute, so that run.yaml says it all."""
        rate = asked.learning_rate or _default_rate(asked, self.uses_lora)
        # A run that is extended keeps its warm-up.
        warmup = self._stored.get("warmup_steps", warmup_steps(self.steps))
        warmup = warmup if asked.warmup_steps is None else asked.warmup_steps
        if asked.learning_rate_end > rate:
            raise InputError(
                f"--learning-rate-end ({asked.learning_rate_end:g}) is above the peak rate "
                f"({rate:g}). Lower it, or raise --learning-rate."
            )
        if warmup >= self.steps:
            warn(f"The run has {count(self.steps, 'step')}, so it ends within its warm-up.")
        template = preparation.template_file(asked)
        return replace(
            asked,
            model=self._located_start(asked.model),
            base_model=asked.base_model and _located_model(asked.base_model),
            tokenizer=asked.tokenizer and _located_model(asked.tokenizer),
            teacher=asked.teacher and _located_model(asked.teacher),
            reward=judges.located(asked.reward),
            metric=judges.located(asked.metric),
            tools=judges.located(asked.tools),
            data=_located(asked.data),
            output_dir=_absolute(asked.output_dir),
            checkpoint_dir=asked.checkpoint_dir and str(checkpoints.location(asked.checkpoint_dir)),
            eval_data=asked.eval_data and _located(asked.eval_data),
            chat_template=_absolute(str(template)) if template else asked.chat_template,
            batch_size=self.data.batch_size,
            epochs=None if asked.max_steps or asked.max_tokens else epochs,
            learning_rate=rate,
            warmup_steps=warmup,
        )

    def _located_start(self, model: str) -> str:
        source = self.preset.source
        if self.preset.checkpoints and model.endswith(run_files.BEST):
            return source.name  # Another step may become the best.
        is_local = source.is_folder and not checkpoints.in_bucket(model)
        return _absolute(model) if is_local else model.removeprefix("hf://")

    def load_model(self) -> Any:
        settings = self.settings
        model = preparation.load_model(settings, self.preset)
        if settings.add_tokens:
            model.add_tokens(settings.add_tokens)
        if settings.lora_r and not self.preset.adapter_config:
            model.enable_lora(settings.lora_r, seed=settings.seed, **lora_options(settings))
        if self._moved:
            self._moved.require_weights(model.origin.fingerprint)
        return model

    def train(self, model: "Task") -> int:
        """Trains, and writes `model/` unless it is stopped. Gives the command's exit status."""
        from kerasft.recipes import watching
        from kerasft.saving import towers
        from kerasft.training import token_rows

        if self.data.pictures.largest_view:
            towers.load(model.backbone, model.origin)  # So that its parameters are counted.
        token_rows.thaw(model, self.data)
        self._compile(model)
        self._announce(model)
        callbacks = self._callbacks + watching.time_limit(self.settings, self._began)
        status = 0
        try:
            model.fit(self.data, steps_per_epoch=self.steps, callbacks=callbacks, verbose=0)
        except (KeyboardInterrupt, SystemExit) as signal:
            if model.cursor.saved_step != model.cursor.step:
                raise
            status = getattr(signal, "code", 130)
        now = self.folder.finished, self.folder.saved()
        self.finished, self._saved = launch.first_hosts(self.settings, now)
        if self.finished and self._pusher and not self._pusher.pushed:
            warn("The same command tries the upload again.")
            return status or 1
        return 1 if model.cursor.upload_failed else status

    def push_again(self) -> int:
        """Uploads a finished run's result, if that is asked for. Gives the exit status."""
        from kerasft.distribution import hosts

        pusher, model = self._pusher, self.folder.model
        return int(bool(pusher and not hosts.on_first(lambda: pusher.repository.push_model(model))))

    def _compile(self, model: "Task") -> None:
        from kerasft.optimizers import Schedule, catalogue

        settings = self.settings
        assert settings.learning_rate is not None
        rate = Schedule(
            settings.scheduler,
            settings.learning_rate,
            self.steps,
            settings.warmup_steps or 0,
            settings.learning_rate_end,
        )
        optimizer = catalogue.build(
            settings.optimizer, rate, settings.weight_decay, settings.max_grad_norm
        )
        model.compile(
            optimizer,
            **preparation.compile_arguments(settings),
            neftune_noise_alpha=settings.neftune_noise_alpha,
            gradient_checkpointing=settings.gradient_checkpointing,
            router_aux_loss_coef=settings.router_aux_loss_coef,
            share_prefixes=settings.share_prefixes,
        )

    def _announce(self, model: "Task") -> None:
        from kerasft.modeling import summary

        settings, lora = self.settings, model.backbone.lora
        trainable = summary.count(model.trainable_weights)
        how = f"{lora.name} of rank {lora.rank}, alpha {lora.alpha:g}" if lora else "all weights"
        if model.backbone.trains_in_8bit:
            how += ", held in 8 bits"
        elif model.quantization:
            how += f", on {model.quantization} projections"
        loss = jobs.of(settings).describe()
        epochs = count(round(self.steps / _steps_in_epoch(settings, self.data), 2), "epoch")
        epochs = "streamed" if settings.streaming else epochs
        notify(
            f"Training {trainable:,} of {model.count_params():,} parameters ({how}) in "
            f"{settings.dtype}{loss}.\n  {count(self.steps, 'step')} ({epochs}) at "
            f"batch size {settings.batch_size}; {type(model.optimizer).__name__} at "
            f"{settings.learning_rate:g}, {settings.scheduler}, with "
            f"{count(settings.warmup_steps or 0, 'warm-up step')}."
        )


def length_of(settings: Settings, data: Dataset) -> tuple[float, int]:
    """The epochs, where those decide it, and the steps."""
    steps = _steps_in_epoch(settings, data)
    epochs = settings.epochs or defaults.epochs(steps)
    budget = settings.max_tokens and data.steps_for(settings.max_tokens)
    return epochs, settings.max_steps or budget or math.ceil(round(epochs * steps, 6))


def _steps_in_epoch(settings: Settings, data: Dataset) -> int:
    return len(data) * (settings.num_iterations or 1)


def _default_rate(settings: Settings, uses_lora: bool) -> float:
    from kerasft.optimizers import catalogue

    rate = learning_rate(uses_lora, jobs.of(settings).moves_gently, bool(settings.from_scratch))
    return round(rate * catalogue.rate_factor(settings.optimizer), 12)


def _located_model(name: str) -> str:
    return _absolute(name) if Path(name).expanduser().exists() else name.removeprefix("hf://")


def _located(sources: str | list[str]) -> Any:
    if isinstance(sources, list):
        return list(map(_located, sources))
    return sources if is_remote(sources) or is_in_bucket(sources) else _absolute(sources)


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().resolve())
