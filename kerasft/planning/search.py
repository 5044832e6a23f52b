"""Chooses the mesh, the micro-batches and what to recompute: the fastest way that fits."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kerasft.distribution.rules import MeshShape
from kerasft.planning import speed
from kerasft.planning.hardware import Hardware
from kerasft.planning.memory import Memory, comfortable, estimate
from kerasft.planning.workload import Split, Tensor, Workload

# Expected times this close are a tie, which the smaller memory wins.
_TIE = 1.03
# A CPU multiplies at full rate with this many tokens; more only take memory.
CPU_TOKENS = 1024
# The tokens that an MLP may take at a time.
_MLP_TILES = (4096, 512)
# Beyond a host's devices, the links are too slow for the tensor axis.
_LARGEST_TENSOR_AXIS = 8
# The most that a machine which is only named is taken to have.
_DEVICES_ON_A_HOST = 8


@dataclass(frozen=True)
class Plan:
    work: Workload
    hardware: Hardware
    split: Split
    memory: Memory
    seconds: float

    @property
    def fits(self) -> bool:
        return self.memory.total <= self.hardware.memory

    @property
    def host_bytes(self) -> int:
        """A save first copies each host's share of what trains, and of its optimizer's state."""
        work = self.work
        trained = filter(work.learns, work.tensors)
        state = sum(tensor.size * (tensor.trained_itemsize + 4 * work.slots) for tensor in trained)
        hosts = max(self.hardware.hosts, math.ceil(self.hardware.devices / _DEVICES_ON_A_HOST))
        return int(state / hosts)

    @property
    def offloaded_bytes(self) -> int:
        """What one device keeps in its host's memory during a step."""
        return self.work.block_inputs(self.split) * self.work.itemsize * self.split.offloads


def choose(work: Workload, hardware: Hardware) -> Plan:
    """If nothing fits, this gives the way that comes nearest."""
    work.spec.require_sequence_axis(work.mesh.sequence if work.mesh else 1)

    def planned(s: Split) -> Plan:
        return Plan(
            work, hardware, s, estimate(work, s, hardware), speed.seconds(work, s, hardware)
        )

    plans = [
        planned(s)
        for mesh in ([work.mesh] if work.mesh else _meshes(hardware))
        if mesh.sequence == 1 or work.spec.supports("the sequence axis")
        for s in _splits(work, mesh, hardware)
    ]
    if not any(plan.fits for plan in plans):
        plans += [planned(s) for plan in plans for s in _leaner(plan)]
    least = min(plan.memory.total for plan in plans)
    room = max(comfortable(hardware), min(least * _TIE, hardware.memory))
    plans = [plan for plan in plans if plan.memory.total <= max(room, least)]
    fastest = min(plan.seconds for plan in plans)
    return min((p for p in plans if p.seconds <= fastest * _TIE), key=lambda p: p.memory.total)


def most_tokens(work: Workload, mesh: MeshShape, hardware: Hardware) -> int:
    """In a micro-batch's rows on one device: no more than the batch size asks, but for padding."""
    length = work.padded_length(mesh)
    asked = math.ceil(work.batch_size / mesh.shards("rows")) * length
    if hardware.platform == "cpu":
        own = CPU_TOKENS * mesh.sequence * length // max(length, work.encoder_length)
        return min(asked, max(own, length))
    return asked


def mesh_for_loading(tensors: Sequence[Tensor], devices: int) -> MeshShape:
    """FSDP over all the devices, or over as many as divide the weights."""
    meshes = (MeshShape(data, devices // data) for data in _divisors(devices))
    return min(meshes, key=lambda mesh: sum(tensor.at_rest(mesh) for tensor in tensors))


def _meshes(hardware: Hardware) -> Iterator[MeshShape]:
    divisors = _divisors(hardware.devices)
    # Simulated devices share one memory and one processor, so copies of a weight gain nothing.
    copies = [1] if hardware.platform == "cpu" else divisors
    for data, tensor, sequence in itertools.product(copies, copies, divisors):
        fsdp, left = divmod(hardware.devices, data * tensor * sequence)
        if (
            not left
            and tensor <= _LARGEST_TENSOR_AXIS
            and _suits_hosts(tensor * sequence, hardware)
        ):
            yield MeshShape(data, fsdp, tensor, sequence)


def _suits_hosts(devices_per_row: int, hardware: Hardware) -> bool:
    per_host = hardware.devices // hardware.hosts
    return not (devices_per_row % per_host and per_host % devices_per_row)


def _splits(work: Workload, mesh: MeshShape, hardware: Hardware) -> Iterator[Split]:
    width, steps = mesh.padded_batch(work.batch_size, work.accumulation_steps)
    length = work.padded_length(mesh)
    share, most = width // mesh.shards("rows") * steps, most_tokens(work, mesh, hardware) // length
    fixed = work.gradient_checkpointing
    keeping = [False] if work.forward_only else [True, False] if fixed is None else [not fixed]
    for count in sorted({math.ceil(share / rows) for rows in range(1, most + 1)}):
        for keep, spread in itertools.product(keeping, {False, mesh.shards("stored_embed") > 1}):
            yield Split(mesh, count, math.ceil(share / count), length, keep, spread)


def _leaner(plan: Plan) -> Iterator[Split]:
    """The ways that are tried only if nothing else fits, since they are never faster."""
    split = plan.split
    if split.rows > 1 or split.keep_products:
        return
    counts = {1, *(math.ceil(split.tokens / size) for size in _MLP_TILES)}
    can_offload = plan.hardware.is_accelerator and not plan.work.forward_only
    for count, offloads in itertools.product(sorted(counts), sorted({False, can_offload})):
        if count > 1 or offloads:
            yield replace(split, mlp_tiles=count, offloads=offloads)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
