"""What the commands do with their settings before any weight is read."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kerasft._internal import defaults
from kerasft._internal.errors import InputError
from kerasft._internal.files import read_text, require_file
from kerasft._internal.notices import notify, warn
from kerasft.data import annotated, corpora, loading
from kerasft.data.dataset import Batching, Dataset, split
from kerasft.data.reading import Options
from kerasft.data.sources import locating
from kerasft.data.sources.base import DataSource
from kerasft.data.streaming.stream import Stream
from kerasft.data.tokenizer import Tokenizer
from kerasft.families import adapting
from kerasft.formats import quantizing
from kerasft.formats.preset import Preset
from kerasft.modeling.lora import ALL_TRAIN_IN_8BIT, DEFAULT_RANK, QUANTIZED_NEEDS_ADAPTER, Lora
from kerasft.recipes import jobs, judges, launch, own_adapter
from kerasft.recipes.settings import Settings, as_list, lora_options

_HAS_ADAPTER = (
    "--train-in-8bit trains all the weights, and this model has an adapter. Merge that with "
    "`kerasft export`, and give the result as --model."
)


def template_file(settings: Settings) -> Path | None:
    named = settings.chat_template
    return Path(named).expanduser() if named and named not in ("none", "default") else None


def open_preset(settings: Settings, strict: bool = False) -> Preset:
    """The model's small files, with the chosen template and tokens. Paths are checked first."""
    for source in as_list(settings.data) + as_list(settings.eval_data):
        locating.require_found(source)
    if template := template_file(settings):
        require_file(template)
    preset = Preset(settings.model, settings.base_model)
    if settings.from_scratch:
        preset.adapter_config = preset.saved_quantize = None
    preset.freeze(settings.frozen_blocks)
    if settings.tokenizer and settings.from_scratch:
        preset.use_tokenizer_of(Preset(settings.tokenizer))
    elif settings.tokenizer and preset.own_tokenizer and not strict:
        # A run's result has the tokenizer that its run.yaml names.
        warn(f"{settings.model} has its own tokenizer, so {settings.tokenizer} is not read.")
    elif settings.tokenizer:
        preset.take_tokenizer(settings.tokenizer)
    if settings.chat_template not in (None, "none"):
        preset.spec.require("chats", "--chat-template", "It reads a prompt as it is. Drop it.")
    if template:
        preset.require_tokenizer().use_template(read_text(template), f"The template {template}")
    elif settings.chat_template == "default":
        preset.require_tokenizer().use_default_template()
    elif settings.chat_template:
        preset.require_tokenizer().chat_template = None
    if settings.image_processor:
        preset.require_tokenizer().configure_pictures(**settings.image_processor)
    if settings.add_tokens:
        preset.require_tokenizer().add_tokens(settings.add_tokens)
    return preset


def quantization(settings: Settings, preset: Preset) -> str | None:
    switches = settings.load_in_8bit, settings.load_in_4bit, settings.train_in_8bit
    return quantizing.chosen(preset.saved_quantize, None, *switches)


def for_training(asked: Settings, preset: Preset) -> Settings:
    """Checks and fills in what is to be quantized and adapted. What is off is left at `None`."""
    preset.spec.require_router(asked.router_aux_loss_coef)
    jobs.of(asked).require_model(preset)
    name, trained = quantization(asked, preset), preset.saved_quantize
    on_8, on_4 = (
        name == n or (False if n == trained and not name else None)
        for n in quantizing.of_switches(trained)
    )
    trains = name == defaults.TRAINABLE_INT8
    if trains and (asked.lora_r or preset.adapter_config):
        raise InputError(ALL_TRAIN_IN_8BIT if trained == name else _HAS_ADAPTER)
    in_8bit = trains or (False if trained == defaults.TRAINABLE_INT8 and not name else None)
    asked = replace(asked, load_in_8bit=on_8, load_in_4bit=on_4, train_in_8bit=in_8bit)
    asked = replace(asked, optimizer=defaults.optimizer(trains, asked.optimizer))
    asked = replace(
        asked,
        use_rslora=asked.use_rslora or None,
        use_dora=asked.use_dora or None,
        streaming=asked.streaming or None,
        from_scratch=asked.from_scratch or None,
        frozen_blocks=asked.frozen_blocks or None,
    )
    if preset.adapter_config:
        asked = own_adapter.adopted(asked, preset)
    elif name and not trains and not asked.lora_r:
        asked = replace(asked, lora_r=DEFAULT_RANK)
        notify(f"{QUANTIZED_NEEDS_ADAPTER} For another, give --lora-r.")
    adapts = asked.lora_r or preset.adapter_config
    preset.is_frozen = bool(adapts) and not (asked.metric or asked.command in ("grpo", "distill"))
    if adapts and (asked.add_tokens or asked.trainable_token_indices):
        adapting.require_trainable_embedding(preset.family, adapting.TOKEN_ROWS)
    if not (lora := new_lora(asked, preset)):
        return asked
    targets = [*lora.target_modules, *lora.tower_targets]
    return replace(asked, lora_alpha=lora.alpha, lora_target_modules=targets)


def new_lora(settings: Settings, preset: Preset) -> Lora | None:
    options = lora_options(settings)
    for token_id in options.pop("trainable_token_indices", ()):
        preset.spec.require_token(token_id)
    if preset.adapter_config or not settings.lora_r:
        return None
    return adapting.new_lora(preset.family, settings.lora_r, **options)


def load_data(settings: Settings, preset: Preset) -> tuple[Dataset, Dataset | None]:
    """What `load_dataset` does, with the held-out examples too."""
    s, tokenizer = settings, preset.require_tokenizer()
    options = Options(s.columns, s.skip_bad_rows, encoding=s.encoding, header=s.header)
    sizes = s.batch_size, s.gradient_accumulation_steps, s.max_length
    batching, context = Batching(*sizes, s.packing, s.shuffle, s.seed), tokenizer.context_length
    if s.streaming:
        return _load_stream(s, tokenizer, options, batching)
    sources, others = loading.open_sources(as_list(s.data), s.split), _held_out_sources(s)
    if how := jobs.of(s).reading(sources, options):
        given = tokenizer, options, how
        corpus = annotated.read(sources, *given, s.data_weights, not s.chat_template)
        other = annotated.read(others, *given, None, not s.chat_template) if others else None
    else:
        corpus, other = corpora.read_corpora(
            sources, others, tokenizer, options, s.data_weights, s.max_length, not s.chat_template
        )
    if settings.eval_fraction:
        return split(corpus, batching, context, settings.eval_fraction)
    data = Dataset(corpus, batching, context)
    return data, data.like(other) if other else None


def _held_out_sources(settings: Settings) -> list[DataSource]:
    if not (settings.eval_data or settings.eval_split):
        return []
    return loading.open_sources(as_list(settings.eval_data or settings.data), settings.eval_split)


def _load_stream(
    settings: Settings, tokenizer: Tokenizer, options: Options, batching: Batching
) -> tuple[Dataset, Dataset | None]:
    """The held-out examples are read whole. The hosts wait for each other in it."""
    if settings.command not in ("sft", "pretrain", "distill"):
        raise InputError(
            f"`kerasft {settings.command}` must see all its rows before the first step. Drop "
            "--streaming, which is for sft, pretrain and distill."
        )
    provides_template = not settings.chat_template
    with launch.failing_together(settings):
        sources = loading.open_sources(as_list(settings.data), settings.split, streaming=True)
        readers = corpora.readers_for(_held_out_sources(settings), options)
        if provides_template:
            corpora.provide_template(readers, tokenizer)
    stream = Stream(sources, tokenizer, options, settings.data_weights, batching, provides_template)
    if not readers:
        return stream, None
    with launch.failing_together(settings):
        return stream, stream.like(
            corpora.read_corpus(readers, tokenizer, None, settings.max_length)
        )


def resolved(settings: Settings, preset: Preset, datasets: Sequence[Dataset]) -> Settings:
    """Checks the model, the data and any functions together, and fills in the loss's settings."""
    settings = jobs.of(settings).resolved(preset, datasets)
    for data in datasets:
        check_data(settings, data, preset)
    for data in datasets[-1:] if settings.metric else ():
        judges.try_out(settings.metric, data, preset)
    return settings


def check_data(settings: Settings, data: Dataset, preset: Preset) -> None:
    spec = preset.spec
    if settings.add_tokens or preset.adapter_config:
        size = max(spec.vocabulary_size, preset.require_tokenizer().vocabulary_size)
        spec = replace(spec, vocabulary_size=size)
    if data.pictures.largest_view and not preset.family.has_senses:
        preset.vision()
    spec.require_length(data.longest_example)
    spec.require_token(data.largest_id)


def load_model(settings: Settings, preset: Preset, dtype: str | None = None) -> Any:
    import keras

    import kerasft
    from kerasft.recipes import programs

    programs.keep()
    if settings.mesh:
        keras.distribution.set_distribution(kerasft.distribute(devices=None, **settings.mesh))
    return task_class(preset).from_preset(
        preset,
        dtype=dtype or settings.dtype,
        load_in_8bit=settings.load_in_8bit,
        load_in_4bit=settings.load_in_4bit,
        train_in_8bit=settings.train_in_8bit,
        load_weights=not settings.from_scratch,
        seed=settings.seed,
        check_memory=settings.check_memory,
    )


def compile_arguments(settings: Settings) -> dict[str, Any]:
    """The loss and the metrics, with any teacher and reward models loaded."""

    @functools.cache
    def load(name: str) -> Any:
        preset = Preset(name)
        options = {"dtype": settings.dtype, "check_memory": settings.check_memory}
        return task_class(preset).from_preset(preset, **options)

    return {
        "loss": jobs.of(settings).objective(load),
        "metrics": judges.loaded(settings.metric, load),
    }


def task_class(preset: Preset) -> Any:
    import kerasft

    return getattr(kerasft, preset.family.task)
