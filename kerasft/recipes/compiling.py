"""Builds a plan's whole step from shapes alone, and asks a GPU's compiler what it needs."""

import contextlib
import importlib.util
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import keras
from jax.experimental import topologies
from jax.extend.mlir import ir

from kerasft._internal.errors import InputError
from kerasft.backbones import adapters, placement
from kerasft.data.batch import Batch, Rewarded
from kerasft.data.framing import Framing, framing_of
from kerasft.data.pictures import batching
from kerasft.data.rows import Sharing, build_comparisons
from kerasft.distribution import mesh
from kerasft.formats.preset import Preset
from kerasft.ops import quantization
from kerasft.ops.attention import choice
from kerasft.optimizers import catalogue
from kerasft.planning.gpus import GPUS
from kerasft.planning.hardware import Hardware
from kerasft.planning.search import Plan
from kerasft.recipes import jobs, preparation
from kerasft.recipes import plan as planning
from kerasft.recipes.settings import Settings
from kerasft.saving.origin import Origin
from kerasft.training.step_function import StepFunction


def gpus(hardware: Hardware) -> list[jax.Device]:
    """Devices that can be compiled for. Putting an array on one would crash the process."""
    if not hardware.gpu:
        raise InputError(
            f"--compile asks a GPU's compiler, and this plan is for {hardware}. Give --hardware "
            f"as one of {', '.join(GPUS)}."
        )
    if not any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)):
        raise InputError(
            "--compile needs JAX's CUDA compiler, though no GPU. On Linux, install kerasft with "
            'its cuda extra: pip install ".[cuda]".'
        )
    # A program that is kept cannot be read back without a device.
    jax.config.update("jax_enable_compilation_cache", False)
    layout, config = f"1x1x{hardware.devices}", hardware.gpu.target_config()
    return topologies.get_topology_desc("", "cuda", target_config=config, topology=layout).devices


def compiled_step(settings: Settings, preset: Preset, plan: Plan) -> jax.stages.Compiled:
    return without_a_device(traced_step(settings, preset, plan, gpus(plan.hardware)))


def without_a_device(traced: jax.stages.Traced) -> jax.stages.Compiled:
    """No kernel is timed. From JAX 0.12 on, XLA would build cuDNN's, which takes a driver."""
    lowered, mocks = traced.lower(), jax.__version_info__ >= (0, 12)
    if mocks:
        module: Any = lowered.compiler_ir()
        module.operation.walk(_rename_cudnn)
    return lowered.compile({"xla_gpu_autotune_level": 0, "xla_gpu_mock_custom_calls": mocks})


def _rename_cudnn(operation: Any) -> Any:
    is_call, attributes = operation.name == "stablehlo.custom_call", operation.attributes
    if is_call and (name := attributes["call_target_name"].value).startswith("__cudnn$"):
        attributes["call_target_name"] = ir.StringAttr.get(f"mock{name}", operation.context)
    return ir.WalkResult.ADVANCE


def bytes_per_device(compiled: jax.stages.Compiled) -> int:
    found: Any = compiled.memory_analysis()
    written = found.output_size_in_bytes - found.alias_size_in_bytes
    return found.argument_size_in_bytes + found.temp_size_in_bytes + written


def traced_step(
    settings: Settings, preset: Preset, plan: Plan, devices: Sequence[jax.Device]
) -> jax.stages.Traced:
    """The step that `fit` would run, on rows that are full."""
    with empty_model(settings, preset, plan, devices) as model:
        groups = [model.trainable_variables, model.non_trainable_variables]
        groups += [model.optimizer.variables, model.metrics_variables]
        state = tuple([abstract(variable) for variable in group] for group in groups)
        shardings = jax.tree.map(lambda x: x.sharding, state)
        programs = model._trainer.programs
        function = StepFunction(programs.lending_step, (0, 2, 3), shardings)
        teachers = programs.step.objective.frozen_models()
        others = [{weight.key: abstract(weight) for weight in each.weights} for each in teachers]
        framing, distribution = framing_of(preset.config), model.backbone.distribution
        batch = _batch(plan, framing, distribution, settings)
        return function.compiled.trace(*function.divide(state), (batch,), others)


def abstract(variable: keras.Variable) -> Any:
    sharding = mesh.current().get_variable_layout(variable).backend_layout
    return jax.ShapeDtypeStruct(variable.shape, variable.dtype, sharding=sharding)


@contextlib.contextmanager
def empty_model(
    settings: Settings, preset: Preset, plan: Plan, devices: Sequence[jax.Device]
) -> Iterator[keras.Model]:
    """Compiled for training on the plan's mesh. Its variables hold no values."""
    built: list[keras.Model] = []
    with mesh.distribute(**plan.split.mesh._asdict(), devices=devices).scope():
        jax.eval_shape(lambda: built.append(_model(settings, preset, plan)))
        yield built[0]


def _model(settings: Settings, preset: Preset, plan: Plan) -> keras.Model:
    model = _unfilled(settings, preset, plan)

    def load(name: str) -> keras.Model:
        return _unfilled(Settings(dtype=settings.dtype), Preset(name), plan)

    optimizer = catalogue.build(
        settings.optimizer, 0.0, settings.weight_decay, settings.max_grad_norm
    )
    model.compile(
        optimizer,
        jobs.of(settings).objective(load),
        neftune_noise_alpha=settings.neftune_noise_alpha,
        gradient_checkpointing=not plan.split.keep_products,
        router_aux_loss_coef=settings.router_aux_loss_coef,
    )
    optimizer.build(model.trainable_variables)
    return model


def _unfilled(settings: Settings, preset: Preset, plan: Plan) -> keras.Model:
    name, kind = preparation.quantization(settings, preset), placement.backbone_class(preset.config)
    scheme = quantization.named(name) if name else None
    dtype = preset.dtype(settings.dtype, plan.hardware)
    is_narrow = preset.is_narrow(dtype, plan.hardware)
    backbone = kind(preset.config, dtype, plan.hardware, scheme, preset.frozen_blocks, is_narrow)
    backbone.check_memory = False
    if (kernel := plan.work.kernel(plan.hardware)) != "blockwise":
        backbone.kernel = choice.fused(kernel, preset.spec.score_cap)
    model = preparation.task_class(preset)(backbone, Origin(preset.config))
    if plan.work.tower:
        backbone.add_tower(preset.vision().config)
    if lora := planning.adapter(settings, preset):
        adapters.restore(backbone, lora.as_json())
    return model


def _batch(
    plan: Plan, framing: Framing, distribution: mesh.Distribution, settings: Settings
) -> Batch:
    work = plan.work
    width, steps = plan.split.mesh.padded_batch(work.batch_size, work.accumulation_steps)
    rows: list[list[Any]] = [[]] * (width * steps)
    batch = framing.batch(rows, (work.encoder_length, work.length), Sharing.NONE)
    each = batch.target_weights
    if settings.command == "grpo":
        is_reused, beta = (settings.num_iterations or 1) > 1, settings.beta
        old = each if is_reused or (beta and settings.loss_type == "rloo") else None
        batch = batch._replace(
            rewarded=Rewarded(batch.positions, each, each, each, old, each if beta else None)
        )
    elif settings.command == "classify":
        batch = batch._replace(labels=(each,))
    elif jobs.of(settings).compares:
        found = build_comparisons(rows, rows, work.length)
        batch = batch._replace(comparisons=found._replace(references=(each, each)))
    if work.tower and (view := work.pictures.largest_view):
        strips = max(int(work.pictures.share * work.length / view), 1)
        room = batching.Room(strips, view, 3 * work.tower.cell**2)
        batch = batch._replace(pictures=batching.empty(len(rows), work.length, room))
    if work.pictures.largest_view:
        batch = framing.with_room(batch)
    layout = distribution.get_data_layout((width,)).backend_layout
    return batch.grouped(width).map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout)
    )
