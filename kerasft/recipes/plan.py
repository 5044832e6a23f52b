"""From a command's settings and a model's config to a plan. No weight is read."""

from dataclasses import replace

import keras

from kerasft.backbones import placement
from kerasft.data.batch import NO_PICTURES, PictureSizes
from kerasft.data.dataset import Dataset
from kerasft.distribution import mesh
from kerasft.distribution.rules import mesh_shape
from kerasft.families import adapting
from kerasft.formats import peft_targets
from kerasft.formats.preset import Preset
from kerasft.modeling.lora import Lora
from kerasft.ops import quantization
from kerasft.optimizers import catalogue
from kerasft.planning import budget, machine, search
from kerasft.planning.hardware import Hardware
from kerasft.planning.workload import Workload
from kerasft.recipes import jobs, preparation
from kerasft.recipes.settings import Settings


def here(settings: Settings) -> Hardware:
    """`--mesh` is over all the devices; a distribution that is already set may have fewer."""
    return machine.this_machine(None) if settings.mesh else placement.devices_in_use()


def work_for(
    settings: Settings,
    preset: Preset,
    hardware: Hardware,
    shape: tuple[int, int, int],
    encoder_length: int = 0,
    data: Dataset | None = None,
) -> Workload:
    """`shape` is the batch size, the accumulation steps and the rows' length."""
    job, dtype = jobs.of(settings), preset.dtype(settings.dtype, hardware)
    if written := job.written(preset, data, shape):
        shape = written.shape(hardware)
    others = (
        work_for(Settings(dtype=dtype), Preset(name), hardware, shape, encoder_length)
        for name in dict.fromkeys(job.other_models())
    )
    tensors, stacks = placement.outline(preset.config, "float32", preset.frozen_blocks)
    work = Workload(
        preset.spec,
        tensors,
        stacks,
        "float32",
        *shape,
        mesh=mesh_shape(hardware.devices, **settings.mesh) if settings.mesh else None,
        gradient_checkpointing=settings.gradient_checkpointing,
        encoder_length=encoder_length,
        applies_dropout=job.applies_dropout,
        has_logits=not preset.classes,
        frozen_models=tuple(_forward_only(other).in_dtype(dtype) for other in others),
        holds_reference=bool(written and settings.command == "grpo" and settings.beta),
        generated=written and written.cached,
        frozen_blocks=preset.frozen_blocks,
        fits_float16=preset.family.fits_float16,
    )
    if lora := adapter(settings, preset):
        layers = {tensor.path.layer for tensor in work.tensors}
        saved = adapting.saved_layers(preset.family, lora, layers)
        adapted = adapting.adapted_layers(preset.family, lora, preset.spec.tied_head)
        work = work.with_lora(lora.rank, adapted, saved)
    if name := preparation.quantization(settings, preset):
        whole = (t.path.layer for t in work.tensors if lora and t.trains and t.is_quantizable)
        adapting.require_floats(preset.family, whole)
        work = work.quantized(quantization.named(name))
    pictures = data.pictures if data else NO_PICTURES
    if preset.family.has_senses:  # Without data, its rows are taken to be full of pictures.
        work = replace(work, pictures=pictures if data else PictureSizes(encoder_length, 1))
    elif pictures.largest_view or (lora and lora.names_tower):
        tower = placement.tower_outline(vision := preset.vision(), lora)
        work = replace(work, tensors=work.tensors + tower, tower=vision.spec, pictures=pictures)
    work = replace(work, slots=catalogue.slots(settings.optimizer, work.tensors))
    work = work.in_dtype(dtype)
    return work.narrowed() if preset.is_narrow(dtype, hardware) else work


def _forward_only(work: Workload) -> Workload:
    frozen = tuple(replace(tensor, trains=False) for tensor in work.tensors)
    return replace(work, tensors=frozen, forward_only=True)


def adapter(settings: Settings, preset: Preset) -> Lora | None:
    """A loaded one's targets are known only from its tensors, so this counts them all."""
    if not (config := preset.adapter_config):
        return preparation.new_lora(settings, preset)
    family, rank = preset.family, peft_targets.highest_rank(config)
    lora = adapting.new_lora(
        family, rank, modules_to_save=peft_targets.saved_modules(config, family)
    )
    targets, saved = (tuple(config.get(f"tower_{name}", ())) for name in ("targets", "saved"))
    lora = replace(lora, tower_targets=targets, tower_saved=saved)
    tables = peft_targets.adapted_tables(config, family)
    return replace(lora, target_modules=(*lora.target_modules, *tables))


def arrange(settings: Settings, preset: Preset, data: Dataset, training: bool) -> search.Plan:
    """Plans for this machine, refuses what does not fit, and sets the mesh for the model."""
    chosen = None if settings.mesh else mesh.chosen()
    hardware = here(settings)
    work = work_for(settings, preset, hardware, data.shape, data.encoder_length, data)
    if chosen:
        work = replace(work, mesh=chosen.shape)
    if not training:
        work = _forward_only(work).in_dtype(preset.dtype(settings.dtype, hardware))
    plan = search.choose(work, hardware)
    if settings.check_memory:
        budget.require_fit(plan, python=False)
        budget.require_room_to_save(plan.host_bytes)
    keras.distribution.set_distribution(chosen or mesh.of_shape(plan.split.mesh))
    return plan
