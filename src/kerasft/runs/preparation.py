"""What the commands do with their settings before any weight is read."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from kerasft.data import defaults, loading
from kerasft.data.dataset import Batching, Dataset, split
from kerasft.data.reading import Options
from kerasft.data.sources import locating
from kerasft.files import read_text, require_file
from kerasft.formats.preset import Preset
from kerasft.runs.settings import Settings, as_list

if TYPE_CHECKING:
    from kerasft.models.causal_lm import CausalLM


def template_file(settings: Settings) -> Path | None:
    named = settings.chat_template
    return Path(named).expanduser() if named and named not in ("none", "default") else None


def open_preset(settings: Settings) -> Preset:
    """The model's small files, with the chosen template and tokens. Paths are checked first."""
    for source in as_list(settings.data) + as_list(settings.eval_data):
        locating.require_found(source)
    if template := template_file(settings):
        require_file(template)
    preset = Preset(settings.model)
    if template:
        preset.require_tokenizer().use_template(read_text(template), f"The template {template}")
    elif settings.chat_template == "default":
        preset.require_tokenizer().use_default_template()
    elif settings.chat_template:
        preset.require_tokenizer().chat_template = None
    if settings.add_tokens:
        preset.require_tokenizer().add_tokens(settings.add_tokens)
    return preset


def load_data(settings: Settings, preset: Preset) -> tuple[Dataset, Dataset | None]:
    """The examples to train on, and the held-out. A default `max_length` holds both."""
    tokenizer, options = (
        preset.require_tokenizer(),
        Options(settings.columns, settings.skip_bad_rows),
    )
    sources, others = loading.open_sources(as_list(settings.data), settings.split), []
    if settings.eval_data or settings.eval_split:
        named = as_list(settings.eval_data or settings.data)
        others = loading.open_sources(named, settings.eval_split)
    readers = loading.readers_for(sources + others, options)
    if not settings.chat_template:
        loading.provide_template(readers, tokenizer)
    corpus = loading.read_corpus(readers[: len(sources)], tokenizer, settings.data_weights)
    other = loading.read_corpus(readers[len(sources) :], tokenizer) if others else None
    loading.require_columns_used(settings.columns, corpus, other)
    context = tokenizer.context_length
    fitting = (defaults.max_length(each, context) for each in (corpus, other) if each)
    batching = Batching(
        settings.batch_size,
        settings.gradient_accumulation_steps,
        settings.max_length or max(fitting),
        settings.packing,
        settings.shuffle,
        settings.seed,
    )
    if settings.eval_fraction:
        return split(corpus, batching, settings.eval_fraction)
    data = Dataset(corpus, batching, context)
    return data, data.like(other) if other else None


def check_data(settings: Settings, data: Dataset, preset: Preset) -> None:
    spec = preset.spec
    if settings.add_tokens:
        size = max(spec.vocabulary_size, preset.require_tokenizer().vocabulary_size)
        spec = replace(spec, vocabulary_size=size)
    spec.require_length(data.longest_example)
    spec.require_token(data.largest_id)


def load_model(settings: Settings, preset: Preset, dtype: str | None = None) -> "CausalLM":
    import keras

    import kerasft
    from kerasft.runs import plan

    if settings.mesh:
        keras.distribution.set_distribution(kerasft.distribute(devices=None, **settings.mesh))
    dtype = dtype or settings.dtype or plan.default_dtype(plan.here(settings))
    return kerasft.CausalLM.from_preset(preset, dtype=dtype, check_memory=settings.check_memory)
