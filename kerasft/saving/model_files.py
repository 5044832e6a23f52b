"""Writes a whole model as transformers reads it, in its source's shape and types where it can."""

import itertools
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from kerasft._internal.errors import InputError
from kerasft._internal.files import write_json
from kerasft._internal.notices import warn
from kerasft.backbones.backbone import Backbone
from kerasft.distribution import hosts
from kerasft.formats import bases, multimodal, stacked_experts, tensor_files
from kerasft.formats.originals import Original, whole_config
from kerasft.formats.preset import open_weights
from kerasft.formats.tensor_files import Stored
from kerasft.saving import merging, towers
from kerasft.saving.origin import STALE, Origin, by_full_name

_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}


def write(
    folder: Path,
    backbone: Backbone,
    origin: Origin,
    merge: bool,
    dtype: str | None,
    head: Mapping[str, NDArray[Any]],
) -> bool:
    """Every host must call it. Gives whether the model that it wrote is multimodal.

    `head` has a classifier's tensors. Of a multimodal model, that has only the text model.
    """
    others = towers.changed_tensors(backbone, origin)
    others |= towers.adapter_tensors(backbone) if merge else {}
    ours = itertools.chain(merging.tensors(backbone, merge), head.items())
    if not hosts.is_first():
        for _ in ours:
            pass  # Each is gathered from all the hosts.
        return False
    original, family, types = _original(backbone, origin), backbone.family, set()
    if head:
        own = {n: t for n, t in original.tensors.items() if not re.search(family.buffers, n)}
        original = Original(own)
    declared = origin.config.get("dtype") or origin.config.get("torch_dtype")
    embedding = original.tensors.get(f"{family.module('token_embedding')}.weight")

    def typed(values: NDArray[Any], stored: Stored | None) -> NDArray[Any]:
        values = values.astype(dtype) if dtype else _as_in_source(values, stored, declared)
        types.add(values.dtype.name)
        return values

    def loaded() -> Iterator[tuple[str, NDArray[Any]]]:
        for name, values in ours:
            stored = original.tensors.get(name)
            if original.whole and embedding:
                name = stored.name if stored else multimodal.stored_head(embedding.name)
            yield name, typed(values, stored or embedding)

    def tensors() -> Iterator[tuple[str, NDArray[Any]]]:
        yield from stacked_experts.together(loaded()) if family.stacks_experts else loaded()
        for name, stored in original.tensors.items():
            if not re.search(family.buffers, name):
                continue
            name = stored.name if original.whole else name
            if not stored.dtype.startswith(("F", "BF")):
                with safetensors.safe_open(stored.file, "numpy") as file:  # A mask or an index.
                    yield name, file.get_tensor(stored.name)
            elif original.whole:
                values = merging.unloaded(name, stored.map(), others, backbone.lora)
                yield name, typed(values, stored)
            else:
                yield name, stored.map()

    tensor_files.write_shards(folder, tensors())
    # transformers casts every tensor to the config's type, so that must hold them all.
    widest, spec = types.pop() if len(types) == 1 else "float32", backbone.spec
    config = origin.config_of(backbone) | {"dtype": widest, "torch_dtype": widest}
    if original.whole:
        whole = {name: value for name, value in original.whole.items() if name not in STALE}
        config = multimodal.trained_config(whole, spec.vocabulary_size, spec.tied_head, widest)
    write_json(folder / "config.json", family.as_stored(config))
    for path in original.processor:
        shutil.copyfile(path, folder / path.name)
    return bool(original.whole)


def _original(backbone: Backbone, origin: Origin) -> Original:
    family, source, cause = backbone.family, origin.source, "it is gone or has changed"
    if origin.original and origin.original.is_intact:
        return origin.original
    try:
        # Nothing is downloaded only to learn its type, which the config gives too.
        if source and not origin.original and (source.is_folder or whole_config(source, family)):
            return Original.of(source, by_full_name(open_weights(source), backbone), family)
    except InputError as error:  # What was trained is in memory, and must be written anyway.
        cause = str(error).rstrip(".")
    if origin.is_part and not family.classifies:
        warn(
            f"The rest of the multimodal model could not be read from its source ({cause}), so "
            f"this export is the text model alone. For the whole, load a checkpoint or the "
            f"adapter with {bases.OPTION}, and export that."
        )
    return Original()


def _as_in_source(values: NDArray[Any], stored: Stored | None, declared: Any) -> NDArray[Any]:
    """The source's tensor if this is that, rounded; else in the source's type, if that is exact."""
    # Few libraries compute in 8-bit floats, and bfloat16 holds them all.
    name = _TYPES.get(stored.dtype, "bfloat16") if stored else declared
    if name not in _TYPES.values() or name == values.dtype.name:
        return values
    if stored and stored.shape == values.shape and not np.can_cast(name, values.dtype):
        original = stored.map()
        if np.array_equal(original.astype(values.dtype), values):
            return original.astype(name)
    with np.errstate(over="ignore"):
        cast = values.astype(name)
    is_wider = cast.itemsize > values.itemsize
    return cast if not is_wider and np.array_equal(cast.astype(values.dtype), values) else values
