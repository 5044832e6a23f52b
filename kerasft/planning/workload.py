"""What a step has to do, and one way of doing it."""

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import jax.numpy as jnp

from kerasft.data.batch import NO_PICTURES, PictureSizes
from kerasft.distribution.mesh import Distribution
from kerasft.distribution.rules import MeshShape
from kerasft.families.spec import Spec
from kerasft.modeling.blocks import Block
from kerasft.modeling.cost import Conditions, Cost
from kerasft.modeling.paths import LayerPath, Role
from kerasft.modeling.towers.settings import TowerSpec
from kerasft.modeling.weights import Weight
from kerasft.ops.quantization import Scheme, bytes_per_value
from kerasft.planning.hardware import Hardware


@dataclass(frozen=True)
class Tensor:
    """A weight's shape, without its values."""

    key: str
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    # Bytes for each value, with its share of any scales.
    itemsize: float
    trains: bool
    path: LayerPath = field(compare=False)
    role: Role = field(compare=False)
    # How many pieces a user's own layout cuts it into.
    pieces: int | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def blocks(self) -> int:
        return len(self.path.blocks or [0])

    @property
    def is_quantizable(self) -> bool:
        return self.role is Role.KERNEL and self.path.is_quantizable

    def quantized(self, scheme: Scheme | None) -> "Tensor":
        if not scheme:
            return self
        is_embedding = self.role is Role.TABLE and self.axes[-1] == "embed"
        is_taken = self.is_quantizable or (is_embedding and scheme.trains)
        if not (is_taken and self.path.takes(scheme)):
            return self
        size = bytes_per_value(scheme, self.shape[-2])
        return replace(self, itemsize=size, trains=self.trains and scheme.trains)

    @property
    def is_quantized(self) -> bool:
        return self.itemsize < 2

    @property
    def trained_itemsize(self) -> float:
        """The bytes for each value while it trains. Its gradient takes no more."""
        return self.itemsize if self.is_quantized else 4

    @functools.lru_cache(maxsize=4096)  # noqa: B019 (a few small values, asked for very often)
    def at_rest(self, mesh: MeshShape) -> int:
        """The values that one device stores."""
        return self.size // (self.pieces or mesh.pieces(mesh.at_rest(self.axes, self.shape)))

    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def in_use(self, mesh: MeshShape) -> int:
        """The values that one device gathers at a time: for a stacked weight, one block's."""
        return self.size // self.blocks // mesh.pieces(mesh.in_use(self.axes, self.shape))


def tensors_of(weights: Sequence[Weight], distribution: Distribution) -> tuple[Tensor, ...]:
    """Scales count as part of their kernel."""

    def of(w: Weight) -> Tensor:
        size, pieces = jnp.dtype(w.dtype).itemsize, distribution.pieces(w.key, w.shape)
        tensor = Tensor(
            w.key, w.axes, w.full_shape, size, w.trainable, w.layer_path, w.role, pieces
        )
        return tensor.quantized(w.quantization and w.quantization.scheme)

    return tuple(of(weight) for weight in weights if weight.role is not Role.SCALES)


@dataclass(frozen=True)
class Workload:
    spec: Spec
    tensors: tuple[Tensor, ...]
    # They are asked for their costs, and need hold no values.
    stacks: tuple[Block, ...]
    compute_dtype: str
    batch_size: int
    accumulation_steps: int
    length: int
    # The optimizer's values for each one that trains.
    slots: float = 2
    # Whether this is an evaluation, which has no backward pass.
    forward_only: bool = False
    # What the user has fixed. `None` is chosen.
    mesh: MeshShape | None = None
    gradient_checkpointing: bool | None = None
    # How far attention looks, if that does not follow the rows' length.
    reach: int | None = None
    # That of an encoder's rows.
    encoder_length: int = 0
    applies_dropout: bool = True
    # Whether the head gives logits over the vocabulary.
    has_logits: bool = True
    frozen_blocks: int = 0
    # The objective's frozen models, which run on the same rows; and whether a copy of the weights
    # that train is kept, as a reference.
    frozen_models: tuple["Workload", ...] = ()
    holds_reference: bool = False
    # If the step writes its own examples: how many, and the most tokens in one with its prompt.
    generated: tuple[int, int] | None = None
    # As its family says.
    fits_float16: bool = True
    tower: TowerSpec | None = None
    pictures: PictureSizes = NO_PICTURES

    @property
    def itemsize(self) -> int:
        return 4 if self.compute_dtype == "float32" else 2

    @property
    def longest(self) -> int:
        """The rows' length, on whichever side has the longer ones."""
        return max(self.length, self.encoder_length)

    @functools.cached_property
    def has_lora(self) -> bool:
        return any(tensor.role is Role.ADAPTER for tensor in self.tensors)

    @functools.cached_property
    def blocks(self) -> list[Tensor]:
        """The text model's."""
        names = {stack.name for stack in self.stacks}
        return [t for t in self.tensors if t.path.blocks and t.key.partition("/")[0] in names]

    @functools.cached_property
    def by_stack(self) -> dict[Block, list[Tensor]]:
        """Each stack's weights, in the order in which the stacks run."""
        stacks = sorted(self.stacks, key=lambda stack: not stack.layer_path.reads_encoder)
        return {s: [t for t in self.blocks if t.key.startswith(f"{s.name}/")] for s in stacks}

    @functools.cached_property
    def backward_stacks(self) -> list[Block]:
        """Those that the backward pass goes through: all from the first weight that learns."""
        stacks = list(self.by_stack)
        before = (t for t in self.tensors if "_embedding" in t.path.layer or t.path.is_in_tower)
        if any(map(self.learns, before)):
            return stacks
        return [*itertools.dropwhile(lambda s: not any(map(self.learns, self.by_stack[s])), stacks)]

    @functools.cached_property
    def head(self) -> Tensor | None:
        """The table that gives the logits."""
        layer = "token_embedding" if self.spec.tied_head else "head"
        tables = (t for t in self.tensors if t.role is Role.TABLE and t.path.layer == layer)
        return next(tables) if self.has_logits else None

    def kernel(self, hardware: Hardware) -> str:
        """The fused kernels drop nothing."""
        drops = self.spec.attention_dropout and self.applies_dropout and not self.forward_only
        return "blockwise" if drops else hardware.kernel(self.compute_dtype, self.spec)

    def expert_shards(self, path: LayerPath, mesh: MeshShape, hardware: Hardware) -> int:
        """How many devices share a layer's experts out. With static loops, each has them all."""
        return mesh.expert_shards(path.experts) if path.experts and not hardware.static_loops else 1

    def in_use(self, tensor: Tensor, mesh: MeshShape, hardware: Hardware) -> int:
        gathered = hardware.static_loops and tensor.path.experts
        return tensor.in_use(mesh) * (mesh.expert_shards(gathered) if gathered else 1)

    def padded_length(self, mesh: MeshShape) -> int:
        multiples = (m.length_multiple(mesh) for stack in self.stacks for m in stack.mixers())
        return self.length + -self.length % math.lcm(*multiples)

    def passes(self, split: "Split", stack: Block | None = None) -> int:
        """How often the activations go through a stack, or else through the head."""
        if self.forward_only or (stack and stack not in self.backward_stacks):
            return 1
        return 2 if split.keep_products or not stack else 3

    def tokens(self, split: "Split", path: LayerPath) -> int:
        """Those of a micro-batch that a layer works on, on one device."""
        return split.rows * self.encoder_length if path.reads_encoder else split.tokens

    def cost(self, stack: Block, split: "Split", hardware: Hardware) -> Cost:
        is_encoder = stack.layer_path.reads_encoder
        conditions = Conditions(
            split.mesh,
            self.tokens(split, stack.layer_path) // split.rows,
            self.encoder_length / split.length,
            (self.encoder_length if is_encoder else (self.reach or split.length) / 2),
            self.passes(split, stack),
            self.has_lora,
            self.applies_dropout and not self.forward_only,
            hardware.attention_tile,
            self.kernel(hardware) != "blockwise",
            hardware.static_loops,
            hardware.recurrent_span,
            split.mlp_tiles,
        )
        return stack.cost(conditions)

    def block_inputs(self, split: "Split") -> int:
        """The values that one device's backward pass starts its blocks from."""
        tokens = sum(s.depth * self.tokens(split, s.layer_path) for s in self.backward_stacks)
        return tokens * self.spec.width

    def learns(self, tensor: Tensor) -> bool:
        return tensor.trains and not self.forward_only

    @property
    def adapts_head(self) -> bool:
        adapted = {t.path.layer for t in self.tensors if "rank" in t.axes}
        return bool(self.head and self.head.path.layer in adapted)

    def in_dtype(self, dtype: str) -> "Workload":
        """As `--dtype` has it. Weights that train or are quantized stay as they are."""
        size = 2 if dtype in ("bfloat16", "float16") else 4
        tensors = (
            t if t.trains or t.is_quantized else replace(t, itemsize=size) for t in self.tensors
        )
        return replace(self, tensors=tuple(tensors), compute_dtype=dtype.removeprefix("mixed_"))

    def quantized(self, scheme: Scheme | None) -> "Workload":
        return replace(self, tensors=tuple(tensor.quantized(scheme) for tensor in self.tensors))

    def narrowed(self) -> "Workload":
        """With the frozen projections in 16 bits, whatever it computes in."""
        tensors = (
            replace(t, itemsize=min(t.itemsize, 2)) if t.is_quantizable and not t.trains else t
            for t in self.tensors
        )
        return replace(self, tensors=tuple(tensors))

    def with_lora(
        self, rank: int, adapted: Collection[str] | None = None, saved: Collection[str] = ()
    ) -> "Workload":
        """Adapts the layers at those paths, or else all; only the `saved` ones still train."""
        tensors = [replace(t, trains=t.trains and t.path.layer in saved) for t in self.tensors]
        for base in self.tensors:
            path, roles = base.path, (Role.KERNEL, Role.TABLE) if adapted else (Role.KERNEL,)
            is_frozen = path.blocks and path.blocks.start < self.frozen_blocks
            is_frozen = is_frozen or path.is_in_tower
            if base.role in roles and not is_frozen and (adapted is None or path.layer in adapted):
                for name, side in ("lora_a", -1), ("lora_b", -2):
                    axes, shape = list(base.axes), list(base.shape)
                    axes[side], shape[side] = "rank", rank
                    form = (path / name).key, tuple(axes), tuple(shape)
                    tensors.append(Tensor(*form, 4, True, path, Role.ADAPTER))
        return replace(self, tensors=tuple(tensors))


@dataclass(frozen=True)
class Split:
    """How one update's rows are worked through. Nothing here changes what is learned."""

    mesh: MeshShape
    micro_batches: int
    # The rows of a micro-batch that one device works on, and their length with its padding.
    rows: int
    length: int
    # Whether the backward pass keeps the matrix products, or recomputes each block.
    keep_products: bool
    # Whether the loss brings the tokens to the head's shards, or gathers the head.
    spread_head: bool
    # In how many parts an MLP takes a row, and whether the blocks' inputs wait on the host.
    mlp_tiles: int = 1
    offloads: bool = False

    @property
    def tokens(self) -> int:
        """One device's part of a micro-batch."""
        return self.rows * self.length // self.mesh.sequence

    def loss_chunk(self, hardware: Hardware) -> int:
        """The tokens whose logits are held at once. Where MLPs take tiles, so does the head."""
        tile = 8 * math.ceil(self.tokens / self.mlp_tiles / 8)
        return min(hardware.loss_chunk, tile) if self.mlp_tiles > 1 else hardware.loss_chunk

    @property
    def pooled(self) -> int:
        """How many devices' tokens the loss takes together."""
        return self.mesh.shards("stored_embed") if self.spread_head else 1
