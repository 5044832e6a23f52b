"""For work that does not fit, the smallest changes that would make it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from kerasft._internal.defaults import INT8, TRAINABLE_INT8
from kerasft.modeling.lora import DEFAULT_RANK
from kerasft.ops.quantization import Scheme, named
from kerasft.planning.hardware import Hardware, slice_name
from kerasft.planning.search import Plan, choose
from kerasft.planning.workload import Workload

# Two bytes a value and two float32 scales for each block of 64, over a float32 weight's four.
ADAMW_8BIT_SLOTS = (2 + 8 / 64) / 4
_SHORTEST_ROW = 128
_MOST_DEVICES = 4096


@dataclass(frozen=True)
class Change:
    # The same change on the command line, and in Python.
    flags: str
    python: str
    apply: Callable[[Workload], Workload] = lambda work: work


@dataclass(frozen=True)
class Remedy:
    changes: Sequence[Change]
    plan: Plan


def remedies(work: Workload, hardware: Hardware) -> list[Remedy]:
    """Sets of changes that fit and need all their members, the mildest first."""
    found: list[Remedy] = []
    options = list(_options(work, hardware))
    needless: list[set[int]] = []
    for size in range(1, len(options) + 1):
        for chosen in itertools.combinations(range(len(options)), size):
            if any(smaller <= set(chosen) for smaller in needless):
                continue
            attempts = itertools.product(*(options[index] for index in chosen))
            possible = itertools.filterfalse(_are_at_odds, attempts)
            tried = (Remedy(each, choose(_changed(work, each), hardware)) for each in possible)
            if remedy := next((each for each in tried if each.plan.fits), None):
                found.append(remedy)
                needless.append(set(chosen))
    return found[:6] + list(itertools.islice(_more_devices(work, hardware), 1))


def _changed(work: Workload, changes: Sequence[Change]) -> Workload:
    for change in changes:
        work = change.apply(work)
    return work


def _options(work: Workload, hardware: Hardware) -> Iterator[list[Change]]:
    """Each kind of change, as its steps from the smallest up."""
    if work.mesh and hardware.devices > 1:
        yield [Change("no --mesh", "no set_distribution", lambda w: replace(w, mesh=None))]
    if work.gradient_checkpointing is False:
        words = "--gradient-checkpointing", "compile(gradient_checkpointing=True)"
        yield [Change(*words, lambda w: replace(w, gradient_checkpointing=True))]
    # Only in place of AdamW's two moments: after another optimizer, it would learn differently.
    if work.slots >= 2 and not work.forward_only:
        words = "--optimizer adamw_8bit", "compile(kerasft.optimizers.AdamW8bit(...))"
        yield [Change(*words, lambda w: replace(w, slots=ADAMW_8BIT_SLOTS))]
    trains_in_8bit = any(tensor.trains and tensor.is_quantized for tensor in work.tensors)
    if not (work.has_lora or work.forward_only or trains_in_8bit):
        yield [Change("--train-in-8bit", "from_preset(train_in_8bit=True)", _in_8_bits)]
        python = f"enable_lora({DEFAULT_RANK})"
        python += f' with from_preset(dtype="{work.compute_dtype}")' * (work.itemsize == 2)
        yield [Change(f"--lora-r {DEFAULT_RANK}", python, _with_lora)]
    half = work.compute_dtype if work.itemsize == 2 else hardware.half or "bfloat16"
    if work.in_dtype(half) != work and (half != "float16" or work.fits_float16):
        words = f"--dtype {half}", f'from_preset(dtype="{half}")'
        yield [Change(*words, lambda w: w.in_dtype(half))]
    kernels = [tensor for tensor in work.tensors if tensor.is_quantizable]
    # A release's own codes are not rounded again, into as many bits.
    least = min(kernels, key=lambda tensor: tensor.itemsize)
    known = named(INT8), named("nf4")
    schemes = (s for s in known if least.quantized(s).itemsize < 0.7 * least.itemsize)
    if (smaller := [_quantize(scheme) for scheme in schemes]) and not trains_in_8bit:
        yield smaller
    powers = reversed(range(_SHORTEST_ROW.bit_length() - 1, (work.longest - 1).bit_length()))
    if shorter := [_shorten(1 << power) for power in powers]:
        yield shorter


def _in_8_bits(work: Workload) -> Workload:
    slots = ADAMW_8BIT_SLOTS if work.slots >= 2 else work.slots
    return replace(work.quantized(named(TRAINABLE_INT8)), slots=slots)


def _are_at_odds(changes: Sequence[Change]) -> bool:
    """Whether they would train all the weights in 8 bits, and an adapter too."""
    flags = [change.flags for change in changes]
    return "--train-in-8bit" in flags and any(f.startswith(("--lora", "--load-in")) for f in flags)


def _with_lora(work: Workload) -> Workload:
    adapted = work if work.has_lora or work.forward_only else work.with_lora(DEFAULT_RANK)
    return adapted.in_dtype(work.compute_dtype)


def _quantize(scheme: Scheme) -> Change:
    flag, name = ("--load-in-8bit", "int8") if scheme.name == INT8 else ("--load-in-4bit", "nf4")
    python = f'from_preset(quantize="{name}")'
    return Change(flag, python, lambda work: _with_lora(work).quantized(scheme))


def _shorten(length: int) -> Change:
    words = f"--max-length {length}", f"load_dataset(max_length={length})"

    def apply(work: Workload) -> Workload:
        own, source = (min(length, each) for each in (work.length, work.encoder_length))
        return replace(work, length=own, encoder_length=source)

    return Change(*words, apply)


def _more_devices(work: Workload, hardware: Hardware) -> Iterator[Remedy]:
    while hardware.platform != "cpu" and 2 * hardware.devices <= _MOST_DEVICES:
        hardware = replace(hardware, devices=2 * hardware.devices, hosts=2 * hardware.hosts)
        if (plan := choose(replace(work, mesh=None), hardware)).fits:
            name = f"a {slice_name(hardware)}" if slice_name(hardware) else str(hardware)
            yield Remedy([Change(name, name)], plan)


def leaner(plan: Plan) -> list[Remedy]:
    """For a plan that ran out of memory after all: ways to need a fifth less."""
    hardware = replace(plan.hardware, memory=int(0.8 * plan.memory.total))
    work = replace(plan.work, mesh=None, gradient_checkpointing=None)
    if not (same := choose(work, hardware)).fits:
        return remedies(work, hardware)
    split = same.split
    size = split.rows * split.mesh.shards("rows")
    steps, left = divmod(plan.work.batch_size * plan.work.accumulation_steps, size)
    if left:
        size, steps = 1, plan.work.batch_size * plan.work.accumulation_steps
    changes = []
    if split.mesh != plan.split.mesh:
        changes.append(Change(f"--mesh {split.mesh}", f"kerasft.distribute({split.mesh})"))
    if plan.split.keep_products and not split.keep_products:
        changes.append(Change("--gradient-checkpointing", "compile(gradient_checkpointing=True)"))
    if size < plan.work.batch_size:
        flags = f"--batch-size {size} --gradient-accumulation-steps {steps}"
        python = f"load_dataset(batch_size={size}, gradient_accumulation_steps={steps})"
        changes.append(Change(flags, python))
    return [Remedy(changes, same)]
