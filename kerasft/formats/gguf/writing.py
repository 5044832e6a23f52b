"""Writes a GGUF file with the gguf package, one tensor at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kerasft._internal import extras
from kerasft._internal.errors import InputError
from kerasft.formats.gguf.description import Description
from kerasft.formats.gguf.tensors import Piece, Tensor, tensors_of

_BLOCK = 32


def package() -> Any:
    return extras.imported("gguf", "gguf", "Writing GGUF")


class File:
    """Knows every tensor's type and size from `outline`, whose pieces have only their shapes."""

    def __init__(self, model: Description, outline: Sequence[Piece], quantization: str) -> None:
        self._gguf, self._model, self._quantization = package(), model, quantization
        self._listed = [(t.name, t.values.shape, self._type(t)) for t in self._tensors(outline)]

    def _tensors(self, pieces: Iterable[Piece]) -> Iterator[Tensor]:
        yield from (Tensor(name, values) for name, values in self._model.constants.items())
        for piece in pieces:
            yield from tensors_of(piece, self._model)

    def _type(self, tensor: Tensor) -> Any:
        name = self._quantization
        head = "token_embd.weight" if self._model.spec.tied_head else "output.weight"
        if name == "q4_0" and tensor.name in (head, "output.weight"):
            name = "q8_0"  # No other layer costs so much in four bits.
        if name.startswith("q") and tensor.values.shape[-1] % _BLOCK:
            name = "f16"
        return self._gguf.GGMLQuantizationType[name.upper() if tensor.may_be_rounded else "F32"]

    def _bytes(self, shape: tuple[int, ...], kind: Any) -> int:
        return math.prod(self._gguf.quant_shape_to_byte_shape(shape, kind))

    @property
    def size(self) -> int:
        return sum(self._bytes(shape, kind) for _, shape, kind in self._listed)

    def write(self, path: Path, pieces: Iterable[Piece]) -> None:
        gguf = self._gguf
        writer = gguf.GGUFWriter(path, self._model.architecture.name)
        writer.add_type("model")
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{self._quantization.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        types = {int: gguf.GGUFValueType.UINT32, bytes: gguf.GGUFValueType.ARRAY}
        for key, value in self._model.keys.items():
            kind = types.get(type(value)) or gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for name, shape, kind in self._listed:
            writer.add_tensor_info(name, shape, np.dtype("f4"), self._bytes(shape, kind), kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensor, (_, _, kind) in zip(self._tensors(pieces), self._listed, strict=True):
                writer.write_tensor_data(self._stored(tensor, kind))
        finally:
            writer.close()

    def _stored(self, tensor: Tensor, kind: Any) -> Any:
        values = np.ascontiguousarray(tensor.values, np.float32)
        largest = max(values.max(), -values.min())
        if kind.name not in ("F32", "BF16") and largest > np.finfo(np.float16).max:
            raise InputError(
                f"{tensor.name} has a value of {largest:g}, which {kind.name.lower()} cannot hold. "
                "Export it as bf16."
            )
        return self._gguf.quantize(values, kind)
