"""The disk space that a command will take, from its settings and the model's shapes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kerasft._internal import disk
from kerasft._internal.files import read_json
from kerasft.backbones import placement
from kerasft.distribution import hosts
from kerasft.formats import checkpoint_space, checkpoints, dealing
from kerasft.formats.keras_nlp import is_preset
from kerasft.formats.preset import Preset
from kerasft.planning.workload import Workload
from kerasft.recipes.settings import HOLDING_OUT, Settings
from kerasft.saving.export import bytes_per_value

# What has trained is exported in float32.
_FLOAT = 4


def for_training(
    settings: Settings,
    preset: Preset,
    work: Workload,
    steps: int | None,
    steps_per_epoch: int | None,
) -> dict[str, disk.Need]:
    """In the order in which they are written. Steps that are not known are taken to be many."""
    run = Path(settings.output_dir or ".").expanduser()
    learning = [tensor for tensor in work.tensors if tensor.trains]
    is_validated = any(getattr(settings, name) for name in HOLDING_OUT)
    # By the clock, a save may come at any step.
    every = [1 if settings.save_minutes else settings.save_steps or 1]
    every += [settings.eval_steps or steps_per_epoch or 1] * is_validated
    saving = checkpoint_space.need(
        checkpoints.location(settings.checkpoint_dir or run) / checkpoints.FOLDER,
        int(sum(t.size * (t.trained_itemsize + _FLOAT * work.slots) for t in learning)),
        steps,
        every,
        kept=settings.keep_checkpoints + is_validated,
        uploaded=settings.hub_checkpoints,
    )
    result = _FLOAT * sum(tensor.size for tensor in learning)
    if work.has_lora and not _peft_can_open(preset):
        result += _FLOAT * sum(tensor.size for tensor in work.tensors if "rank" not in tensor.axes)
    sources = () if settings.from_scratch else (preset.source, preset.base)
    return {
        "download": dealing.need(*sources),
        "checkpoints": saving,
        "export": disk.Need("the result", run / "model", result),
    }


def for_export(
    preset: Preset, folder: Path, dtype: str | None, adapter_only: bool, merge: bool
) -> list[disk.Need]:
    """Without a `dtype`, a weight keeps its source's type unless training has changed it."""
    declared = preset.config.get("dtype") or preset.config.get("torch_dtype")
    size = 0
    for tensor in placement.outline(preset.config, "float32")[0]:
        is_merged = merge and not adapter_only and tensor.is_quantizable
        has_changed = is_merged if preset.adapter_config else bool(preset.checkpoints)
        size += tensor.size * bytes_per_value(dtype, declared, has_changed)
    size = 0 if adapter_only and _peft_can_open(preset) else size
    return [dealing.need(preset.source, preset.base), disk.Need("the export", folder, size)]


def _peft_can_open(preset: Preset) -> bool:
    """If it cannot, the adapter is written with a copy of its base."""
    base = preset.lasting_base
    config = base and base.find("config.json")
    return bool(config and not is_preset(read_json(config)))


def require(needs: Sequence[disk.Need]) -> None:
    """Each host fetches its share of the model. The first answers for the rest."""
    with hosts.failing_together():
        disk.require(*(needs if hosts.is_first() else needs[:1]))


def as_json(needs: dict[str, disk.Need], here: bool) -> dict[str, Any]:
    """Unless the run is to be `here`, nothing is known of the disks."""
    found = disk.disks(list(needs.values())) if here else []
    return {
        "fits": all(each.fits for each in found) if here else None,
        "bytes": {name: need.size + need.passing for name, need in needs.items()},
        "peak_bytes": disk.Disk(tuple(needs.values()), None).peak,
        "disks": [
            {"folders": [str(need.folder) for need in each.needs]}
            | {"peak_bytes": each.peak, "free_bytes": each.free}
            for each in found
        ],
    }


def as_text(needs: dict[str, disk.Need], here: bool) -> str:
    if here:
        return "\n".join(f"Disk: {each}" for each in disk.disks(list(needs.values())))
    whole = disk.Disk(tuple(need for need in needs.values() if need.size or need.passing), None)
    lines = (f"  {disk.size(need.size + need.passing):>11}  {need.what}" for need in whole.needs)
    return "\n".join([f"Disk: {disk.size(whole.peak)} at once:", *lines])
