"""Matches the model's weights with stored tensors, by transformers' and PEFT's names."""

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerasft._internal.errors import InputError
from kerasft.distribution import hosts
from kerasft.families import classifying
from kerasft.families.family import Family
from kerasft.formats import own_codes, peft, stacked_experts
from kerasft.formats.dealing import Dealt
from kerasft.formats.tensor_files import Stored
from kerasft.modeling.paths import Role
from kerasft.modeling.weights import Weight

ADAPTER_PREFIX = peft.PREFIX
ROWS = "token_adapter.trainable_tokens_delta"
_SUFFIXES = {"bias": "bias", "lora_a": "lora_A.weight", "lora_b": "lora_B.weight"}
_SUFFIXES |= {"lora_rows": ROWS, "lora_magnitude": "lora_magnitude_vector"}
# A table's first factor has a row for each token. For a head, those are the outputs.
_OF_TABLES = {
    "token_embedding/lora_a": "lora_embedding_A",
    "token_embedding/lora_b": "lora_embedding_B",
    "head/lora_a": "lora_B.weight",
    "head/lora_b": "lora_A.weight",
}
# By a tensor's name, and the part of each of its dimensions.
_Parts = dict[tuple[str, tuple[range, ...]], NDArray[Any]]


@dataclass(frozen=True)
class Named:
    """A weight as it is stored: one tensor, or one for each block and each expert."""

    weight: Weight
    # Strings, in the shape of the weight's leading axes.
    names: NDArray[Any]
    transposed: bool

    @classmethod
    def of(cls, weight: Weight, family: Family, in_adapter: bool = False) -> "Named":
        path, kind, blocks = weight.layer_path.layer, weight.name, weight.layer_path.blocks or [0]
        module = ADAPTER_PREFIX + family.adapter_module(path) if in_adapter else family.module(path)
        usual = kind if weight.role is Role.OTHER else "weight"
        usual = family.tensors.get(path, {}).get(kind) or _SUFFIXES.get(kind, usual)
        pattern = f"{module}.{_OF_TABLES.get(weight.key) or usual}"
        names = np.empty(weight.shape[: len({"layers", "experts"} & set(weight.axes))], object)
        for index in np.ndindex(names.shape):
            names[index] = pattern.format(blocks[sum(index[:1])], *index[1:])
        is_as_ours = family.stores_inputs_first or (
            family.experts_inputs_first and weight.layer_path.experts
        )
        transposed = (kind in ("lora_a", "lora_b") and path != "head") or (
            weight.role is Role.KERNEL and not is_as_ours
        )
        return cls(weight, names, transposed)

    @property
    def blocks(self) -> int:
        return len(self.names) if self.names.ndim else 1

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape_at(None)

    def shape_at(self, rank: int | None) -> tuple[int, ...]:
        """That of one tensor, whose adapter may have a lower rank than others in its stack."""
        sizes = zip(self.weight.axes, self.weight.full_shape, strict=True)
        shape = tuple((axis == "rank" and rank) or n for axis, n in sizes)[self.names.ndim :]
        return shape[::-1] if self.transposed else shape

    def stored(self, block: int, values: NDArray[Any]) -> Iterator[tuple[str, NDArray[Any]]]:
        """The tensors that hold what `fetch` gives for a block."""
        names = np.atleast_1d(self.names)[block, ...]
        for index, name in np.ndenumerate(names):
            yield name, values[index].T if self.transposed else values[index]

    def tensors(self) -> Iterator[tuple[str, NDArray[Any]]]:
        for block in range(self.blocks):
            yield from self.stored(block, fetch(self.weight, block))


def module_of(name: str) -> str:
    """The module that one of LoRA's tensors adapts."""
    return name.removeprefix(ADAPTER_PREFIX).partition(".lora_")[0]


def fetch(weight: Weight, block: int) -> NDArray[Any]:
    """One block's floats on the host, or all those of a weight outside the blocks."""
    return hosts.fetch(weight.floats(block if weight.layer_path.blocks else ...))


def load_weights(
    wanted: Sequence[Named], stored: Mapping[str, Stored], family: Family, fix: str
) -> None:
    """Fills every weight, after checking that the tensors are exactly those that they need."""
    _check(wanted, stored, family, fix)
    # Floats are held twice on their way to a CPU device, so the largest go first, into free memory.
    for named in wanted:
        named.weight.value.delete()
    for named in sorted(wanted, key=lambda named: -_floats_at_once(named.weight)):
        if own_codes.are_wanted(named.weight, stored):
            own_codes.fill(named.weight, named.names, stored)
        else:
            named.weight.fill(functools.partial(_read, named, stored, _receive(named, stored)))


def _floats_at_once(weight: Weight) -> int:
    return 0 if weight.quantization and weight.layer_path.blocks else math.prod(weight.shape)


def _check(wanted: Sequence[Named], stored: Mapping[str, Stored], family: Family, fix: str) -> None:
    shapes = {name: named.stored_shape for named in wanted for name in named.names.flat}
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
        if name not in shapes and not re.search(family.buffers, name) and not tensor.is_spare()
    ]
    if faults:
        more = [f"... and {len(faults) - 3} more."] if len(faults) > 3 else []
        raise InputError("\n".join([*faults[:3], *more, fix]))


def _receive(named: Named, stored: Mapping[str, Stored]) -> _Parts:
    """This host's parts of the tensors that one host sends to the rest. All must call it."""
    weight, leading, parts = named.weight, named.names.ndim, _Parts()
    own = weight.full_sharding.addressable_devices_indices_map(weight.full_shape).values()
    wanted = [(index, set(np.ravel(named.names[index[:leading]]))) for index in own if index]
    for name in named.names.flat:
        if isinstance(tensor := stored[name], Dealt):
            values = tensor.receive()
            for index, names in wanted:
                if name in names:
                    part = (values.T if named.transposed else values)[index[leading:]]
                    parts[name, _ranges(weight, index)[leading:]] = part.copy("K")
    return parts


def _ranges(weight: Weight, index: tuple[slice, ...]) -> tuple[range, ...]:
    return tuple(range(size)[part] for part, size in zip(index, weight.full_shape, strict=True))


def _read(
    named: Named, stored: Mapping[str, Stored], received: _Parts, index: tuple[slice, ...]
) -> NDArray[Any]:
    """One device's part of a weight. Each file is mapped only while it is copied from."""
    weight, leading, ranges = named.weight, named.names.ndim, _ranges(named.weight, index)
    is_wider = weight.is_narrow and any(stored[name].dtype != "BF16" for name in named.names.flat)
    dtype = "float32" if weight.quantization or is_wider else weight.dtype
    result = np.empty([*map(len, ranges)], dtype)
    for place, name in np.ndenumerate(named.names[index[:leading]]):
        if (key := (name, ranges[leading:])) in received:
            result[place] = received[key]
        else:
            tensor = stored[name].map()
            result[place] = (tensor.T if named.transposed else tensor)[index[leading:]]
    return result


def by_full_name(stored: Mapping[str, Stored], family: Family, tied: bool) -> dict[str, Stored]:
    """Restores the prefix that a headless checkpoint lacks, and keeps one copy of the embedding."""
    embedding, head = (f"{family.modules[path]}.weight" for path in ("token_embedding", "head"))
    for pattern, replacement in family.renames.items():
        stored = {re.sub(pattern, replacement, name): tensor for name, tensor in stored.items()}
    stored = stacked_experts.apart(stored, family)
    if family.classifies:  # Its own head is read apart, and a language model's not at all.
        stored = {name: t for name, t in stored.items() if name not in (head, classifying.SCORES)}
    prefix = "" if any(name.startswith(family.body) for name in stored) else family.body
    tensors = {name if name == head else prefix + name: t for name, t in stored.items()}
    for name in filter(tensors.__contains__, (*family.embedding_copies, *[head] * tied)):
        copy = tensors.pop(name)
        first = tensors.setdefault(embedding, copy)
        if first is not copy and not np.array_equal(whole(first), whole(copy)):
            fault = f"{name} in {copy.file} differs from {embedding}."
            raise InputError(
                f"config.json has tie_word_embeddings = true, but {fault} Set it to false to use "
                "both."
                if name == head
                else f"{fault} They must be one table. Fetch or save the model again."
            )
    return tensors


def whole(tensor: Stored) -> NDArray[Any]:
    return tensor.receive() if isinstance(tensor, Dealt) else tensor.map()


def with_both_tables(stored: Mapping[str, Stored], family: Family) -> dict[str, Stored]:
    """For a model whose adapter has untied it: the source's one table serves as the other too."""
    names = [f"{family.modules[path]}.weight" for path in ("token_embedding", "head")]
    found = [stored[name] for name in names if name in stored]
    return {**dict.fromkeys(names, found[0]), **stored} if found else dict(stored)


def of_adapter(
    adapter: Sequence[Weight], base: Sequence[Weight], stored: Mapping[str, Stored], family: Family
) -> tuple[list[Named], dict[str, Stored]]:
    """The weights that a PEFT file sets, and its tensors without the repeats of a tied head.

    PEFT may have trained the rows of an untied embedding alone, and saves tables that it resized.
    """
    head = f"{ADAPTER_PREFIX}{family.adapter_module('head')}."
    if not any(weight.key == "head/table" for weight in base):
        stored = {name: tensor for name, tensor in stored.items() if not name.startswith(head)}
    tables = [weight for weight in base if weight.axes[0] == "vocabulary"]
    required = {weight.key for weight in adapter} - {"head/lora_rows"}
    named = {w.key: Named.of(w, family, in_adapter=True) for w in (*adapter, *tables)}
    kept = [each for key, each in named.items() if key in required or each.names.item() in stored]
    return kept, dict(stored)
