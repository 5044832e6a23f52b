"""Write a model or a run as a transformers folder, a PEFT adapter, GGUF or a KerasNLP preset."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from kerasft._internal.defaults import GGUF_QUANTIZATIONS
from kerasft._internal.errors import InputError
from kerasft._internal.files import new_folder, require_empty
from kerasft._internal.notices import inert
from kerasft.cli import parsing
from kerasft.cli.parsing import OWN
from kerasft.recipes.settings import QUANTIZING, Settings, flag
from kerasft.recipes.values import Switch, setting

_GGUF = "model.gguf"


@dataclass(frozen=True)
class Arguments(parsing.Arguments):
    takes = (
        *("model", "base_model", "output_dir", "tokenizer", "chat_template", "check_memory"),
        *QUANTIZING,
    )
    format: str = setting(
        OWN,
        Literal["transformers", "peft", "vllm", "gguf", "keras-nlp", "safetensors"],
        "NAME",
        "transformers, peft, vllm (an adapter), gguf or keras-nlp; for any T5X checkpoint, "
        "safetensors",
        "transformers",
    )
    no_merge: bool = setting(OWN, Switch, "", "write the base and the adapter side by side", False)
    dtype: str | None = setting(
        OWN,
        Literal["float32", "bfloat16"],
        "TYPE",
        "float32 or bfloat16, for all weights (default: the source's, or float32 if trained)",
    )
    quantization: str | None = setting(
        OWN,
        Literal["f16", "bf16", "q8_0", "q4_0"],
        "TYPE",
        "for gguf: f16 (the default), bf16, q8_0 or q4_0",
    )


def run(arguments: Arguments) -> None:
    settings = arguments.settings()
    folder, to_peft = Path(settings.output_dir).expanduser(), arguments.format in ("peft", "vllm")
    require_empty(folder)
    if arguments.format == "gguf":
        _to_gguf(arguments, settings, folder)
        return
    if arguments.quantization:
        raise InputError(f"--quantization is for GGUF, not {arguments.format}. Give --format gguf.")
    if arguments.format == "safetensors":
        _convert(arguments, settings, folder)
        return
    if to_peft and arguments.dtype == "bfloat16":
        raise InputError("An adapter is always stored in float32. Drop --dtype.")
    to_preset = arguments.format == "keras-nlp"
    if to_preset and (arguments.no_merge or arguments.dtype == "bfloat16"):
        given = "--no-merge" if arguments.no_merge else "--dtype"
        raise InputError(f"A preset is written merged, and in float32. Drop {given}.")
    from kerasft.formats import keras_nlp
    from kerasft.recipes import launch, preparation, space

    launch.start(settings)
    preset = preparation.open_preset(settings)
    if to_peft and preset.adapter_config is None:
        raise InputError(f"{settings.model} has no LoRA adapter. Use --format transformers.")
    if to_preset and preset.classes:
        raise InputError("A preset holds a language model. Use --format transformers.")
    if to_preset:
        keras_nlp.require_writable(preset.config, preset.tokenizer)
    dtype = "float32" if to_preset else arguments.dtype
    space.require(space.for_export(preset, folder, dtype, to_peft, merge=not arguments.no_merge))
    model = preparation.load_model(settings, preset, "float32")
    if to_peft:
        model.export_to_peft(folder, for_vllm=arguments.format == "vllm")
    elif to_preset:
        model.save_to_preset(folder)
    else:
        merge = not arguments.no_merge
        model.export_to_transformers(folder, merge=merge, dtype=arguments.dtype)
    print(f"The {'adapter' if to_peft else 'model'} is in {folder}")


def _to_gguf(arguments: Arguments, settings: Settings, folder: Path) -> None:
    if arguments.no_merge or arguments.dtype:
        given = "--no-merge" if arguments.no_merge else "--dtype"
        raise InputError(f"GGUF is written merged, in the type of --quantization. Drop {given}.")
    from kerasft.distribution import hosts
    from kerasft.formats import dealing
    from kerasft.formats.gguf import description, writing
    from kerasft.recipes import launch, preparation, space

    writing.package()
    launch.start(settings)
    preset = preparation.open_preset(settings)
    description.describe(preset.family, preset.spec, preset.tokenizer, [])
    space.require([dealing.need(preset.source, preset.base)])
    model = preparation.load_model(settings, preset, "float32")
    with hosts.new_folder(folder) as draft:
        model.export_to_gguf(draft / _GGUF, arguments.quantization or GGUF_QUANTIZATIONS[0])
    print(f"The model is {folder / _GGUF}, and Ollama's Modelfile is beside it")


def _convert(arguments: Arguments, settings: Settings, folder: Path) -> None:
    """Needs no model, so it serves any architecture. Each tensor is listed as it is read."""
    unused = ("no_merge", "base_model", "tokenizer", "chat_template", *QUANTIZING)
    if given := [flag(name) for name in unused if (vars(settings) | vars(arguments))[name]]:
        raise InputError(f"--format safetensors copies tensors as they are. Drop {given[0]}.")
    from kerasft.formats import tensor_files
    from kerasft.formats.t5x import index

    def tensors() -> Iterator[tuple[str, Any]]:
        for name, stored in index.read(index.require(settings.model)).items():
            values = stored.read(..., stored.cast_to(arguments.dtype))
            print(f"{inert(name)}  {list(values.shape)}  {values.dtype.name}", flush=True)
            yield name, values

    with new_folder(folder) as draft:
        tensor_files.write_shards(draft, tensors())
    print(f"The tensors are in {folder}")
