"""What comes and goes in a step on a GPU. `make compile-gpu` holds these sums to its compiler's."""

from collections.abc import Mapping

from kerasft.modeling import scans
from kerasft.modeling.blocks import Block
from kerasft.modeling.cost import Cost
from kerasft.planning.hardware import Hardware
from kerasft.planning.workload import Split, Tensor, Workload

# Of the arrays that a block makes, the share that the compiler does not fuse away.
_UNFUSED = 0.75
# The gaps between arrays are this share of them, up to so many bytes.
_GAPS, _MOST_GAPS = 0.15, 2**30
# The bytes of cuDNN's workspace; and of plain attention's tiles, if a row has several.
_WORKSPACE, _TILES = 2**27, 2**28


def activations(
    work: Workload, split: Split, hardware: Hardware, costs: Mapping[Block, Cost], saved: float
) -> float:
    """The most bytes beside the weights, their gradients and the optimizer's state."""
    learning = [t.trained_itemsize * t.at_rest(split.mesh) for t in work.tensors if work.learns(t)]
    # A type that the device lacks is widened for each product.
    size = work.itemsize if work.compute_dtype in (hardware.half, "float16") else 4
    blocks = (_block(work, split, hardware, *each, size) for each in costs.items())
    # The loss comes before the blocks' gradients, and takes some of their room, if that is free.
    is_summed = split.micro_batches > 1 or any(t.trains and t.is_quantized for t in work.tensors)
    loss = _loss(work, split, hardware, size) - sum(learning) / 2 * (not is_summed)
    peak = max(*blocks, loss)
    is_tiled = work.kernel(hardware) == "blockwise" and split.length > 4 * hardware.attention_tile
    passing = saved + peak + min(_GAPS * peak, _MOST_GAPS) + (_TILES if is_tiled else _WORKSPACE)
    # An optimizer that goes through a stack in place needs a copy, in case the step is skipped.
    return max(passing, 2 * max(learning, default=0) * (work.slots < 2))


def _block(
    work: Workload, split: Split, hardware: Hardware, stack: Block, cost: Cost, size: int
) -> float:
    """The bytes that one turn of a stack's loop needs."""
    width, tokens = work.spec.width, work.tokens(split, stack.layer_path)
    weights = sum(_in_use(work, split, hardware, tensor, size) for tensor in work.by_stack[stack])
    live = (7 * width + cost.live) * _UNFUSED / (3 if work.passes(split, stack) == 1 else 1)
    # The tiles' inputs and outputs are copies.
    live += 2 * width * (split.mlp_tiles > 1)
    # Unlike blocks share a turn, which takes out what they all have kept.
    own = [work.spec.windows[number] for number in stack.numbers if work.spec.windows]
    windows = [window if window and window < split.length else None for window in own]
    sharing = max(map(len, scans.periods(windows)), default=1)
    others = sharing * (stack.numbers.step if stack.depth > 1 else 1) - 1
    kept = others * (width + (width + cost.kept) * split.keep_products)
    scratch = max(4 * split.rows * cost.scratch - _WORKSPACE, 0)
    return weights * max(others, 1) + tokens * (live + kept) * size + scratch


def _in_use(work: Workload, split: Split, hardware: Hardware, tensor: Tensor, size: int) -> float:
    """Its slice of the stack, what that is widened to, and any gradient."""
    values = work.in_use(tensor, split.mesh, hardware)
    if tensor.path.experts:
        # All the experts are held, and their gradients are summed in float32.
        return values * (min(tensor.itemsize, size) + (4 + size) * work.learns(tensor))
    # Unless they are gathered, or serve many tiles, about half of a block's are at hand at a time.
    held = 1 if split.mesh.shards("stored_embed") > 1 or split.mlp_tiles > 1 else 0.5
    return values * size * (held + work.learns(tensor))


def _loss(work: Workload, split: Split, hardware: Hardware, size: int) -> float:
    """The bytes for the head, its gradient, the tokens' states and one chunk of logits."""
    if not (head := work.head):
        return 0
    entries = work.spec.vocabulary_size / split.mesh.tensor / split.pooled
    is_cast = head.itemsize != size or work.compute_dtype == "float16"
    per_entry = size * (2 if split.mesh.shards("stored_embed") > 1 else is_cast)
    # An adapter's factor is joined to a copy of the head, and the gradient is taken of both.
    per_entry += size * work.adapts_head
    per_entry += 4 * (work.learns(head) or (work.adapts_head and not work.forward_only))
    tokens = split.tokens * split.pooled
    per_token = 2 * size + 4 * (not work.forward_only)
    logits = (4 + size) * min(split.loss_chunk(hardware), tokens) * entries
    return work.spec.width * (entries * per_entry + tokens * per_token) + logits
