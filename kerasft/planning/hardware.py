"""The devices that a plan is for. docs/devices.md gives the source of each figure."""

import re
from dataclasses import dataclass, replace

from kerasft._internal.defaults import USABLE_MEMORY
from kerasft._internal.errors import InputError, suggest
from kerasft._internal.notices import count
from kerasft.families.spec import Spec
from kerasft.planning.gpus import GPUS, PCIE_4, Gpu

GIB = 2**30


@dataclass(frozen=True)
class Hardware:
    name: str
    platform: str
    # The bytes that a program may use on one device.
    memory: int
    # Multiplications and additions a second, in half precision if the device has it.
    flops: float
    # Bytes a second to other devices.
    link: float
    # The 16-bit type that it computes in, if it has one.
    half: str | None = "bfloat16"
    # The fused attention kernel that it can run, in bfloat16.
    fused_kernel: str | None = None
    # Whether its compiler turns bfloat16 into float32, for all the blocks' weights at once.
    widens: bool = False
    gpu: Gpu | None = None
    devices: int = 1
    hosts: int = 1

    def __str__(self) -> str:
        return count(self.devices, f"{self.name} device")

    def default_dtype(self, fits_float16: bool) -> str:
        return self.half if self.half and (fits_float16 or self.half != "float16") else "float32"

    def kernel(self, compute_dtype: str, spec: Spec) -> str:
        if self.gpu and (
            spec.score_cap or spec.head_dim % 8 or spec.head_dim > self.gpu.widest_head
        ):
            return "blockwise"
        return (compute_dtype == "bfloat16" and self.fused_kernel) or "blockwise"

    @property
    def is_accelerator(self) -> bool:
        return self.platform != "cpu"

    @property
    def static_loops(self) -> bool:
        """A GPU waits for the host at each branch, and at each turn of any other loop."""
        return self.platform == "gpu"

    @property
    def recurrent_span(self) -> int:
        """The tokens of a row that linear attention works on together. Many fill an accelerator."""
        return 32 if self.platform == "cpu" else 1024

    @property
    def patches_at_once(self) -> int:
        """Those that a vision tower takes together on one device, unless a view has more."""
        return 1024 if self.platform == "cpu" else 16384

    @property
    def attention_tile(self) -> int:
        """Small tiles stay in a CPU's cache, and skip more of a packed row."""
        return 64 if self.platform == "cpu" else 512

    @property
    def loss_chunk(self) -> int:
        return 128 if self.platform == "cpu" else 1024


def _usable(gib: float) -> int:
    return int(gib * GIB * USABLE_MEMORY)


def _of_gpu(gpu: Gpu) -> Hardware:
    half, kernel = ("bfloat16", "cudnn") if gpu.widest_head else ("float16", None)
    figures = _usable(gpu.gib), gpu.teraflops * 1e12, gpu.link
    return Hardware(gpu.name, "gpu", *figures, half, kernel, gpu=gpu)


# A device is a core of a TPU v3, and a chip of the later ones.
CHIPS = {
    "tpu-v3": Hardware("TPU v3", "tpu", _usable(16), 70e12, 100e9),
    "tpu-v4": Hardware("TPU v4", "tpu", _usable(32), 275e12, 90e9, fused_kernel="splash"),
    "tpu-v5e": Hardware("TPU v5e", "tpu", _usable(16), 197e12, 90e9, fused_kernel="splash"),
    "tpu-v5p": Hardware("TPU v5p", "tpu", _usable(95), 459e12, 180e9, fused_kernel="splash"),
    "tpu-v6e": Hardware("TPU v6e", "tpu", _usable(32), 920e12, 180e9, fused_kernel="splash"),
} | {key: _of_gpu(gpu) for key, gpu in GPUS.items()}
CPU = Hardware("CPU", "cpu", 0, 1e11, 1e10, half=None)
# These slices are named by their cores, of which a device has two.
_TWO_CORES = ("tpu-v4", "tpu-v5p")
_OTHER_NAMES = {"a100": "a100-40gb", "tpu-v5litepod": "tpu-v5e", "h100-80gb": "h100"}
_OTHER_NAMES |= {"4090": "rtx-4090", "rtx4090": "rtx-4090"}


def named(name: str | None, devices: int | None, memory: int | None) -> Hardware:
    """Without a name, the devices are taken to be like an A100 on PCIe, but for their memory."""
    if name:
        chip = _chip(name, devices)
    elif memory:
        chip = replace(CHIPS["a100-80gb"], name="GPU", link=PCIE_4)
    else:
        raise InputError("--devices needs --device-memory or --hardware. Add one of them.")
    usable = int(memory * USABLE_MEMORY) if memory else chip.memory
    return replace(chip, devices=devices or chip.devices, memory=usable)


def _chip(name: str, devices: int | None) -> Hardware:
    key = re.sub(r"^(?=v\d)", "tpu-", name.lower().replace(" ", "-"))
    size = re.fullmatch(r"(tpu-\w+)-([1-9]\d*)", key)
    key = size[1] if size else key
    key = _OTHER_NAMES.get(key, key)
    known = [f"{each}-8" if each.startswith("tpu") else each for each in CHIPS]
    if key not in CHIPS:
        raise InputError(
            f"--hardware must be one of {', '.join(known)}; a TPU slice may have another size. "
            f"Received: {name!r}.{suggest(name, known)} For other devices, give --device-memory."
        )
    cores = 2 if key in _TWO_CORES else 1
    if key.startswith("tpu") and (bool(size) == bool(devices) or (size and int(size[2]) % cores)):
        raise InputError(
            f"Give a TPU slice with its size and no --devices, as in {key}-8. Received: {name!r}."
        )
    return replace(CHIPS[key], devices=int(size[2]) // cores if size else 1)


def slice_name(hardware: Hardware) -> str | None:
    key = next((key for key, chip in CHIPS.items() if chip.name == hardware.name), "")
    size = hardware.devices * (2 if key in _TWO_CORES else 1)
    return f"{key}-{size}" if key.startswith("tpu") else None
