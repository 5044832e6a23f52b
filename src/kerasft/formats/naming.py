"""Matches the model's weights with stored tensors, by transformers' and PEFT's names."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerasft.distribution import hosts
from kerasft.distribution.weights import Weight
from kerasft.errors import InputError
from kerasft.families.family import Family
from kerasft.formats.tensor_files import Stored

ADAPTER_PREFIX = "base_model.model."
_SUFFIXES = {"bias": "bias", "lora_a": "lora_A.weight", "lora_b": "lora_B.weight"}
_SUFFIXES["lora_rows"] = "token_adapter.trainable_tokens_delta"


@dataclass(frozen=True)
class Named:
    """A weight as it is stored: one tensor, or one for each block."""

    weight: Weight
    names: Sequence[str]
    transposed: bool

    @classmethod
    def of(cls, weight: Weight, family: Family) -> "Named":
        path, _, kind = weight.key.rpartition("/")
        is_adapter = kind.startswith("lora_")
        module = (
            ADAPTER_PREFIX + family.adapter_module(path) if is_adapter else family.modules[path]
        )
        pattern = f"{module}.{_SUFFIXES.get(kind, 'weight')}"
        blocks = weight.shape[0] if weight.axes[0] == "layers" else 1
        transposed = kind in ("lora_a", "lora_b") or (
            kind == "kernel" and not family.stores_inputs_first
        )
        return cls(weight, [pattern.format(index) for index in range(blocks)], transposed)

    @property
    def stacked(self) -> bool:
        return self.weight.axes[0] == "layers"

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shape = tuple(self.weight.shape[self.stacked :])
        return shape[::-1] if self.transposed else shape

    def fetch(self, index: int) -> NDArray[Any]:
        """One tensor on the host, the way round that the model holds it."""
        return hosts.fetch(self.weight.value[index] if self.stacked else self.weight.value)

    def tensors(self) -> Iterator[tuple[str, NDArray[Any]]]:
        for index, name in enumerate(self.names):
            yield name, self.fetch(index).T if self.transposed else self.fetch(index)


def load_weights(
    weights: Sequence[Weight], stored: Mapping[str, Stored], family: Family, fix: str
) -> None:
    """Fills every weight, after checking that the tensors are exactly those that they need."""
    wanted = [Named.of(weight, family) for weight in weights]
    _check(wanted, stored, family, fix)
    for named in wanted:
        named.weight.fill(functools.partial(_read, named, stored))


def _check(wanted: Sequence[Named], stored: Mapping[str, Stored], family: Family, fix: str) -> None:
    shapes = {name: named.stored_shape for named in wanted for name in named.names}
    files = ", ".join(sorted({str(tensor.file) for tensor in stored.values()})) or "the files"
    faults = []
    for name, shape in shapes.items():
        if name not in stored:
            faults.append(f"{name} is missing from {files}; the config needs shape {list(shape)}.")
        elif (tensor := stored[name]).shape != shape:
            faults.append(
                f"{tensor.name} in {tensor.file} has shape {list(tensor.shape)}, but the config "
                f"needs {list(shape)}."
            )
    faults += [
        f"{tensor.name} in {tensor.file}, of shape {list(tensor.shape)}, has no place in the "
        "model that the config describes."
        for name, tensor in stored.items()
        if name not in shapes and not re.search(family.buffers, name)
    ]
    if faults:
        more = [f"... and {len(faults) - 3} more."] if len(faults) > 3 else []
        raise InputError("\n".join([*faults[:3], *more, fix]))


def _read(named: Named, stored: Mapping[str, Stored], index: tuple[slice, ...]) -> NDArray[Any]:
    """One device's part of a weight. Each file is mapped only while it is copied from."""
    weight = named.weight
    shape = [
        len(range(*part.indices(size))) for part, size in zip(index, weight.shape, strict=True)
    ]
    result = np.empty(shape, weight.dtype)
    names = named.names[index[0]] if named.stacked else named.names
    for target, name in zip(result if named.stacked else [result], names, strict=True):
        tensor = stored[name].map()
        target[...] = (tensor.T if named.transposed else tensor)[index[named.stacked :]]
    return result


def by_full_name(stored: Mapping[str, Stored], family: Family, tied: bool) -> dict[str, Stored]:
    """Restores the prefix that a headless checkpoint lacks, and keeps one copy of a tied head."""
    embedding, head = (f"{family.modules[path]}.weight" for path in ("token_embedding", "head"))
    for pattern, replacement in family.renames.items():
        stored = {re.sub(pattern, replacement, name): tensor for name, tensor in stored.items()}
    prefix = "" if any(name.startswith(family.body) for name in stored) else family.body
    tensors = {name if name == head else prefix + name: t for name, t in stored.items()}
    if tied and head in tensors:
        copy = tensors.pop(head)
        first = tensors.setdefault(embedding, copy)
        if first is not copy and not np.array_equal(first.map(), copy.map()):
            raise InputError(
                f"config.json has tie_word_embeddings = true, but {head} in {copy.file} differs "
                f"from {embedding}. Set it to false to use both."
            )
    return tensors


def with_token_rows(
    weights: Sequence[Weight], stored: Mapping[str, Stored], family: Family
) -> tuple[list[Weight], dict[str, Stored]]:
    """PEFT may have trained rows of an untied embedding alone, and repeats a tied one's."""
    head = f"{ADAPTER_PREFIX}{family.adapter_module('head')}.{_SUFFIXES['lora_rows']}"
    is_untied = any(weight.key == "head/lora_rows" for weight in weights)
    kept = [weight for weight in weights if weight.key != "head/lora_rows" or head in stored]
    return kept, {name: tensor for name, tensor in stored.items() if name != head or is_untied}
