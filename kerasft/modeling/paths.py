"""Where a layer is in a model, and what each of its weights is for. Planning reads these too."""

import enum
from dataclasses import dataclass, replace

from kerasft.ops.quantization import Scheme

# What the keys of a vision tower's weights start with.
TOWER = "tower"


class Role(enum.Enum):
    # A projection's matrix, which LoRA can adapt.
    KERNEL = enum.auto()
    # Those of a quantized kernel.
    SCALES = enum.auto()
    BIAS = enum.auto()
    # A norm's scale.
    NORM = enum.auto()
    # A vector for each token, position or distance.
    TABLE = enum.auto()
    # Any of an adapter's.
    ADAPTER = enum.auto()
    # It is stored with the model, and never trains.
    BUFFER = enum.auto()
    OTHER = enum.auto()


def is_matrix(role: Role, axes: tuple[str, ...]) -> bool:
    """Whether it is a kernel or one of LoRA's factors. A block's are summed in place."""
    return role is Role.KERNEL or "rank" in axes


@dataclass(frozen=True)
class LayerPath:
    """Where a layer sits, and how its weights are stored. `path / "name"` is that of a part of it.

    Example:
        self.inputs = kerasft.layers.Projection(path / "inputs", ("embed", 64), ("mlp", 128))
    """

    # The start of its weights' keys. A stack's name has its first block, as in `blocks_2/mlp`.
    key: str
    # The same without that number, as a family's `modules` has it.
    layer: str
    dtype: str
    # The blocks whose weights are stacked in it, if it is inside a scan.
    blocks: range | None = None
    experts: int | None = None
    # The share of the experts that each token goes to.
    active_share: float = 1
    # Whether it works on the encoder's tokens.
    reads_encoder: bool = False
    # Whether a quantized model quantizes its kernels, and how this one does.
    is_quantizable: bool = True
    scheme: Scheme | None = None
    # Whether those kernels start in bfloat16, as they were released, though the model is float32.
    is_narrow: bool = False

    def __truediv__(self, name: str) -> "LayerPath":
        key, layer = (f"{parent}/{name}".lstrip("/") for parent in (self.key, self.layer))
        return replace(self, key=key, layer=layer)

    @property
    def is_in_tower(self) -> bool:
        return self.key.startswith(f"{TOWER}/")

    def stacking(self, blocks: range) -> "LayerPath":
        key = f"{self.key}_{blocks.start}" if blocks.start else self.key
        return replace(self, key=key, blocks=blocks)

    def takes(self, scheme: Scheme | None) -> bool:
        """Whether a model in that scheme holds this layer's kernel in it."""
        return bool(scheme and self.is_quantizable and (self.experts or not scheme.experts_only))

    def in_floats(self) -> "LayerPath":
        return replace(self, is_quantizable=False, scheme=None)
