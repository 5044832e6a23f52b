"""What a vision tower adds to a step: its memory, and its multiplications."""

from kerasft.planning.hardware import Hardware
from kerasft.planning.workload import Split, Tensor, Workload


def _cells(work: Workload, split: Split) -> float:
    """Those of a micro-batch on one device."""
    return split.rows * max(work.pictures.largest_view, work.pictures.share * split.length)


def _blocks(work: Workload) -> list[Tensor]:
    return [tensor for tensor in work.tensors if tensor.path.is_in_tower and tensor.path.blocks]


def _learns(work: Workload) -> bool:
    return any(map(work.learns, _blocks(work)))


def activations(work: Workload, split: Split, hardware: Hardware) -> tuple[float, float]:
    """The bytes that last for a whole micro-batch, and those needed while the tower runs."""
    if not (spec := work.tower) or not work.pictures.largest_view:
        return 0, 0
    cells, outputs, learns = _cells(work, split), 1 + len(spec.deepstack), _learns(work)
    size = 4 if hardware.widens else work.itemsize
    pixels = 4 * cells * 3 * spec.cell**2
    states = size * cells * spec.merge**2 * spec.width * outputs
    tokens = size * split.rows * split.length * spec.output_width * outputs
    # The decoder's backward pass sums the tokens' gradient as it goes.
    held = pixels * (split.micro_batches + 1) + tokens + (tokens + states) * learns
    view = work.pictures.largest_view * spec.merge**2
    patches = min(max(view, hardware.patches_at_once), cells * spec.merge**2)
    live = (7 * spec.width + 5 * spec.mlp_width) / (1 if learns else 3)
    live += spec.depth * spec.width * learns
    scores = 3 * 4 * spec.heads * min(hardware.attention_tile, view) * patches
    weights = sum(t.in_use(split.mesh) * (1 + work.learns(t)) for t in _blocks(work))
    return held, 3 * states + size * (patches * live + weights) + scores


def multiplications(work: Workload) -> float:
    """For each cell, with the recomputation that a tower that trains needs."""
    if not (spec := work.tower) or not work.pictures.largest_view:
        return 0
    view = work.pictures.largest_view * spec.merge**2
    patch = sum(tensor.size for tensor in _blocks(work)) + 2 * spec.depth * spec.width * view
    return patch * spec.merge**2 * (4 if _learns(work) else 1)


def of_micro_batch(work: Workload, split: Split) -> float:
    return _cells(work, split) * multiplications(work) / split.mesh.tensor
