"""Counts of operations, and a rough time for a step that is good only for ranking plans."""

from kerasft.distribution.rules import MeshShape
from kerasft.modeling.blocks import Block
from kerasft.modeling.cost import Conditions
from kerasft.modeling.paths import LayerPath
from kerasft.planning import towers
from kerasft.planning.gpus import PCIE_4
from kerasft.planning.hardware import Hardware
from kerasft.planning.workload import Split, Tensor, Workload

# Reading a weight from memory takes about as long as multiplying it with this many tokens.
_TOKENS_PER_READ = {"cpu": 32, "gpu": 256, "tpu": 256}
# An accelerator multiplies true float32 about this many times slower than half precision.
_FLOAT32_COST = 6
# Along `tensor` and `sequence`, devices wait for each other's results within every block.
_WAITING = 1.1


def seconds(work: Workload, split: Split, hardware: Hardware) -> float:
    flops = hardware.flops
    if hardware.half and work.compute_dtype != hardware.half:
        flops /= _FLOAT32_COST
    operations, sent = _of_head(work, split, hardware)
    operations += towers.of_micro_batch(work, split)
    for stack in work.stacks:
        more = _of_stack(work, split, hardware, stack)
        operations, sent = operations + more[0], sent + more[1]
    waiting = _WAITING ** ((split.mesh.tensor > 1) + (split.mesh.sequence > 1))
    offloaded = 2 * work.block_inputs(split) * work.itemsize * split.offloads
    moving = sent / hardware.link + offloaded / PCIE_4
    return split.micro_batches * (2 * operations / flops * waiting + moving)


def model_operations(
    work: Workload, keys_seen: float, trained_share: float, encoder_share: float = 0
) -> float:
    """What training needs for a token, without padding or recomputation.

    A token attends to `keys_seen` others on average. Of all the tokens, `trained_share` need
    logits, and an encoder reads `encoder_share`.
    """

    def share(path: LayerPath) -> float:
        return encoder_share if path.reads_encoder else 1 - encoder_share

    matrices = (tensor for tensor in work.blocks if len(tensor.shape) > 2)
    total = sum(t.size * t.path.active_share * share(t.path) * (2 + t.trains) for t in matrices)
    total += work.head.size * trained_share * (2 + work.head.trains) if work.head else 0
    conditions = Conditions(
        MeshShape(), work.length, work.encoder_length / work.length, keys_seen, 2
    )
    for stack in work.stacks:
        total += 3 * stack.depth * share(stack.layer_path) * stack.cost(conditions).operations
    return 2 * total


def _of_stack(
    work: Workload, split: Split, hardware: Hardware, stack: Block
) -> tuple[float, float]:
    """A micro-batch's multiplications on one device, and the bytes that it sends."""
    mesh, passes, cost = split.mesh, work.passes(split, stack), work.cost(stack, split, hardware)
    tokens = stack.depth * work.tokens(split, stack.layer_path)
    # Attention's backward pass has five products to the forward's two.
    operations = tokens * cost.operations * (passes + 1.5 * (passes > 1))
    # Each block sums its output over `tensor` twice, and a sum sends everything twice.
    summed = passes * 4 * work.spec.width * (1 - 1 / mesh.tensor)
    sent = tokens * (summed + cost.sent) * work.itemsize
    for tensor in work.by_stack[stack]:
        path, needed = tensor.path, work.in_use(tensor, mesh, hardware) * tensor.blocks
        met = needed * path.active_share * work.expert_shards(path, mesh, hardware)
        reads = split.mlp_tiles if "/mlp/" in tensor.key else 1
        uses = work.tokens(split, path) + reads * _TOKENS_PER_READ[hardware.platform]
        operations += met * uses * (passes + work.learns(tensor))
        sent += reads * _gathering(
            work, split, tensor, max(needed - tensor.at_rest(mesh), 0), min(passes, 2)
        )
    return operations, sent


def _of_head(work: Workload, split: Split, hardware: Hardware) -> tuple[float, float]:
    if not (head := work.head):
        return 0, 0
    mesh, passes = split.mesh, work.passes(split)
    uses = split.tokens + _TOKENS_PER_READ[hardware.platform]
    held = head.at_rest(mesh)
    missing = held if split.spread_head else max(head.in_use(mesh) - held, 0)
    states = (
        (split.pooled - 1) * split.tokens * work.spec.width * (work.itemsize + 8 * (passes > 1))
    )
    operations = head.size // mesh.tensor * uses * (passes + work.learns(head))
    return operations, states + _gathering(work, split, head, missing, 1)


def _gathering(work: Workload, split: Split, tensor: Tensor, missing: int, times: int) -> float:
    """The bytes to fetch a weight's `missing` values so many times, and to sum any gradient."""
    summed = missing + 2 * tensor.at_rest(split.mesh) * (1 - 1 / split.mesh.data)
    size = work.itemsize if tensor.trains else min(work.itemsize, tensor.itemsize)
    return missing * size * times + 4 * summed * work.learns(tensor)
