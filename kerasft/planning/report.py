"""A plan in words, and as JSON."""

from collections.abc import Sequence
from typing import Any

from kerasft._internal.disk import size as size
from kerasft._internal.notices import count
from kerasft.planning.advice import Remedy
from kerasft.planning.search import Plan


def settings(plan: Plan, kernel: str | None = None, as_needed: bool = False) -> str:
    """`kernel` is the one in use, if that is known. `as_needed` micro-batches vary in number."""
    split = plan.split
    rows = count(split.rows * split.mesh.shards("rows"), "row")
    batches = f"{split.micro_batches:,} micro-batch{'es' * (split.micro_batches > 1)} of {rows}"
    batches = f"micro-batches of {rows}" if as_needed else batches
    parts = [f"mesh {split.mesh}"] * (split.mesh.size() > 1) + [batches]
    if not plan.work.forward_only:
        parts.append(f"gradient checkpointing {'off' if split.keep_products else 'on'}")
    if split.mlp_tiles > 1:
        parts.append(f"MLPs in {split.mlp_tiles:,} tiles")
    if split.offloads:
        parts.append(f"{size(plan.offloaded_bytes)} of activations offloaded to the host")
    kernel = kernel or plan.work.kernel(plan.hardware)
    return "; ".join([*parts, f"{kernel} attention"])


def memory(plan: Plan) -> str:
    parts = plan.memory._asdict() | {"total": plan.memory.total}
    lines = [f"  {name:<12}{size(value):>12}" for name, value in parts.items()]
    return "\n".join(["Memory per device:", *lines]) + f" of {size(plan.hardware.memory)} usable"


def advice(remedies: Sequence[Remedy], python: bool = False, sure: bool = True) -> str:
    """With `python`, each change is given as a call too."""
    if not remedies:
        return "No setting makes it fit. Choose a smaller model, or devices with more memory."
    choice = "any one of these" if len(remedies) > 1 else "this"
    lines = [f"It would {'fit' if sure else 'need less'} with {choice}:"]
    for remedy in remedies:
        flags = " and ".join(change.flags for change in remedy.changes)
        calls = " and ".join(change.python for change in remedy.changes)
        also = f"; in Python, {calls}" if python and calls != flags else ""
        lines.append(f"  {flags} ({size(remedy.plan.memory.total)}){also}")
    return "\n".join(lines)


def as_json(plan: Plan) -> dict[str, Any]:
    split = plan.split
    return {
        "fits": plan.fits,
        "mesh": split.mesh._asdict(),
        "bytes_per_device": plan.memory.total,
        "bytes": plan.memory._asdict(),
        "usable_bytes_per_device": plan.hardware.memory,
        "host_bytes_to_save": plan.host_bytes,
        "devices": plan.hardware.devices,
        "dtype": plan.work.compute_dtype,
        "micro_batches": split.micro_batches,
        "micro_batch_size": split.rows * split.mesh.shards("rows"),
        "gradient_checkpointing": not split.keep_products,
        "mlp_tiles": split.mlp_tiles,
        "offloaded_bytes_per_device": plan.offloaded_bytes,
        "attention": plan.work.kernel(plan.hardware),
    }
