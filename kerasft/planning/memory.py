"""The most memory that a step holds on one device. `benchmarks/memory.py` checks the sums."""

from typing import NamedTuple

from kerasft.distribution.rules import MeshShape
from kerasft.modeling.blocks import Block
from kerasft.modeling.cost import Cost
from kerasft.modeling.paths import is_matrix
from kerasft.planning import generating, gpu_memory, towers
from kerasft.planning.hardware import Hardware
from kerasft.planning.workload import Split, Workload

# The share of memory that may be spent on speed. The rest covers the estimate's error, and on a
# CPU the user's other programs.
_COMFORTABLE = {"cpu": 0.5, "gpu": 0.85, "tpu": 0.85}
# The further arrays of a chunk's logits, where two models' are compared.
_COMPARED_LOGITS = 2
# The share of those floats that is held beside the loss's own.
_TABLES_AT_ONCE = 0.5


class Memory(NamedTuple):
    """Bytes on one device."""

    weights: int
    gradients: int
    optimizer: int
    # With the weights that are gathered or cast for use, and the loss's chunk of logits.
    activations: int

    @property
    def total(self) -> int:
        return sum(self)


def estimate(work: Workload, split: Split, hardware: Hardware) -> Memory:
    mesh = split.mesh
    weights, trained = _at_rest(work, mesh)
    gradients = _gradients(work, split)
    # Of the arrays that come and go, about half are float32 whatever the type.
    kept, brief = work.itemsize, (work.itemsize + 4) // 2
    if hardware.widens:
        kept, brief = 4, 4
    costs = {stack: work.cost(stack, split, hardware) for stack in work.stacks}
    saved = sum(_kept(work, split, stack, costs[stack]) for stack in work.backward_stacks)
    saved -= work.block_inputs(split) * split.offloads
    # An encoder's final states, and their gradient.
    saved += 2 * split.rows * work.encoder_length * work.spec.width * (not work.forward_only)
    if hardware.platform == "gpu":
        activations = gpu_memory.activations(work, split, hardware, costs, saved * kept)
    else:
        blocks = (_block(work, split, stack, cost, brief) for stack, cost in costs.items())
        activations = saved * kept + max(*blocks, _loss(work, split, hardware, brief))
    # A table in 8 bits is widened for the whole of a micro-batch, and so is its gradient.
    tables = sum(t.at_rest(mesh) for t in work.tensors if t.is_quantized and not t.path.blocks)
    activations += tables * (kept + 4 * (not work.forward_only)) * _TABLES_AT_ONCE
    held, running = towers.activations(work, split, hardware)
    activations = held + max(activations, running)
    for other in work.frozen_models:
        chunk = (
            min(split.loss_chunk(hardware), split.tokens) * work.spec.vocabulary_size / mesh.tensor
        )
        activations += estimate(other, split, hardware).activations + _COMPARED_LOGITS * 4 * chunk
    if work.generated:  # The cache is gone before the gradients are made.
        activations = max(activations, replies_at_once(work, mesh, hardware)[1] - gradients)
    return Memory(weights, gradients, int(work.slots * trained), int(activations))


def replies_at_once(work: Workload, mesh: MeshShape, hardware: Hardware) -> tuple[int, float]:
    """How many are decoded together, and the bytes that they take on one device."""
    weights, trained = _at_rest(work, mesh)
    room = comfortable(hardware) - weights - work.slots * trained
    return generating.at_once(work, mesh, hardware, room)


def comfortable(hardware: Hardware) -> float:
    return hardware.memory * _COMFORTABLE[hardware.platform]


def _at_rest(work: Workload, mesh: MeshShape) -> tuple[int, int]:
    """The bytes of all the weights; and of those that train, as if they were float32."""
    trained = [tensor for tensor in work.tensors if tensor.trains]
    tensors = [t for each in (work, *work.frozen_models) for t in each.tensors]
    held = sum(t.at_rest(mesh) * t.itemsize for t in tensors + trained * work.holds_reference)
    return int(held), sum(4 * tensor.at_rest(mesh) for tensor in trained)


def _gradients(work: Workload, split: Split) -> int:
    """The blocks' matrices are summed in place. Others hold a micro-batch's beside their sum."""
    in_place = {t.key for t in work.blocks if is_matrix(t.role, t.axes)}
    total = 0.0
    for tensor in filter(work.learns, work.tensors):
        copies = 1 if tensor.is_quantized or tensor.key in in_place else min(split.micro_batches, 2)
        total += copies * tensor.trained_itemsize * tensor.at_rest(split.mesh)
    return int(total)


def _kept(work: Workload, split: Split, stack: Block, cost: Cost) -> float:
    """The values that a stack's forward pass leaves for the backward pass."""
    per_token: float = work.spec.width
    if split.keep_products:
        ranks = sum(t.shape[-1] for t in work.by_stack[stack] if t.axes[-1] == "rank")
        per_token += work.spec.width + ranks + cost.kept
    return stack.depth * work.tokens(split, stack.layer_path) * per_token


def _block(work: Workload, split: Split, stack: Block, cost: Cost, itemsize: int) -> float:
    """The bytes that one block needs while it runs. The factors are counts of live arrays."""
    # Quantized weights are widened just before each use, so about half of a block's are at a time.
    gathered = sum(
        t.in_use(split.mesh) * (0.5 if t.is_quantized and not t.trains else 1 + work.learns(t))
        for t in work.by_stack[stack]
    )
    per_token = (7 * work.spec.width + cost.live) / (3 if work.passes(split, stack) == 1 else 1)
    values = gathered + work.tokens(split, stack.layer_path) * per_token
    return values * itemsize + 4 * split.rows * cost.scratch


def _loss(work: Workload, split: Split, hardware: Hardware, itemsize: int) -> float:
    """The bytes for the head, its gradient, the tokens' states and one chunk of logits."""
    spec, head = work.spec, work.head
    if not head:
        return 0
    entries = spec.vocabulary_size / split.mesh.tensor / split.pooled
    is_copied = split.mesh.size() > split.mesh.data or head.itemsize != work.itemsize
    per_entry = itemsize * (2 if split.mesh.shards("stored_embed") > 1 else is_copied)
    # An adapter's factor is joined to a copy of the head, and the gradient is taken of both.
    per_entry += itemsize * work.adapts_head
    has_gradient = work.learns(head) or (work.adapts_head and not work.forward_only)
    per_entry += 4 * has_gradient * (1 + (split.mesh.size() > 1))
    tokens = split.tokens * split.pooled
    per_token = 2 * itemsize + 4 * (not work.forward_only)
    logits = 2 * 4 * min(split.loss_chunk(hardware), tokens) * entries
    return spec.width * (entries * per_entry + tokens * per_token) + logits
