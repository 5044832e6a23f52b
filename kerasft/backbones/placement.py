"""Puts a model on the devices: which mesh, and which attention kernel."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import keras

from kerasft._internal.defaults import INT8
from kerasft._internal.errors import OutOfMemoryError
from kerasft._internal.notices import notify, warn
from kerasft.backbones import sight, tower_adapters
from kerasft.backbones.backbone import Backbone
from kerasft.backbones.encoder_decoder import EncoderDecoder
from kerasft.backbones.unified_io import UnifiedIO
from kerasft.distribution import mesh
from kerasft.distribution.rules import MeshShape
from kerasft.families import family_of, unified_io
from kerasft.families.towers import Vision
from kerasft.modeling.blocks import Block
from kerasft.modeling.lora import Lora
from kerasft.modeling.scope import Scope
from kerasft.modeling.towers.tower import Tower
from kerasft.ops import quantization
from kerasft.ops.attention import choice
from kerasft.planning import budget, hardware, machine, report, search
from kerasft.planning.hardware import Hardware
from kerasft.planning.workload import Tensor, tensors_of

_BACKBONES = {"CausalLM": Backbone, "TextClassifier": Backbone, "Seq2SeqLM": EncoderDecoder}


def backbone_class(config: Mapping[str, Any]) -> type[Backbone]:
    return UnifiedIO if unified_io.describes(config) else _BACKBONES[family_of(config).task]


def outline(
    config: Mapping[str, Any], dtype: str, frozen_blocks: int = 0, is_narrow: bool = False
) -> tuple[tuple[Tensor, ...], tuple[Block, ...]]:
    """A model's weights and its stacks, built without any values."""
    built: list[Backbone] = []
    sizes = config, dtype, hardware.CPU, None, frozen_blocks, is_narrow
    with (distribution := mesh.distribute(devices=jax.local_devices()[:1])).scope():
        jax.eval_shape(lambda: built.append(backbone_class(config)(*sizes)))
    return tensors_of(built[0].weights, distribution), tuple(built[0].stacks())


def tower_outline(vision: Vision, lora: Lora | None) -> tuple[Tensor, ...]:
    """A tower's weights, with its part of any adapter."""
    spec, names, built = vision.spec, vision.family, list[Tower]()

    def build() -> None:
        built.append(sight.new_tower(spec, "float32"))
        if lora:
            tower_adapters.require_named(built[0], names, lora)
            tower_adapters.enable(built[0], names, lora, 0, Scope({}, "float32", distribution))

    with (distribution := mesh.distribute(devices=jax.local_devices()[:1])).scope():
        jax.eval_shape(build)
    return tensors_of(built[0].weights, distribution)


def devices_in_use() -> Hardware:
    """Those of the mesh that is set, or else all."""
    chosen = mesh.chosen()
    return machine.this_machine(chosen and frozenset(chosen.mesh.devices.flat))


def new_backbone(
    config: Mapping[str, Any],
    dtype: str,
    check_memory: bool,
    quantize: str | None = None,
    frozen_blocks: int = 0,
    is_narrow: bool = False,
) -> Backbone:
    """Builds a model on the mesh that is set, or else on all devices, if its weights fit."""
    chosen, here = mesh.chosen(), devices_in_use()
    scheme = None if quantize is None else quantization.named(quantize)
    tensors = outline(config, dtype, frozen_blocks, is_narrow)[0]
    tensors = tuple(tensor.quantized(scheme) for tensor in tensors)
    distribution = chosen or mesh.of_shape(search.mesh_for_loading(tensors, here.devices))
    tensors = tuple(replace(t, pieces=distribution.pieces(t.key, t.shape)) for t in tensors)
    needed = sum(tensor.at_rest(distribution.shape) * tensor.itemsize for tensor in tensors)
    if check_memory and needed > here.memory:
        half = here.half or "bfloat16"
        ways = [f'dtype="{half}"'] * (dtype not in ("bfloat16", "float16"))
        ways += {None: ['quantize="int8"'], INT8: ['quantize="nf4"']}.get(quantize, [])
        fix = f"Give {' or '.join(ways)}, or use" if ways else "Use"
        raise OutOfMemoryError(
            f"The weights alone take {report.size(needed)} per device on {here}, which have "
            f"{report.size(here.memory)} usable each. {fix} more devices or a smaller model; "
            f"`kerasft plan` compares them. {budget.OVERRIDE}"
        )
    _warn_of_whole_weights(tensors, distribution.shape)
    with distribution.scope(), budget.explaining(lambda: None):
        backbone = backbone_class(config)(config, dtype, here, scheme, frozen_blocks, is_narrow)
    backbone.mesh_is_automatic, backbone.check_memory = chosen is None, check_memory
    _choose_kernel(backbone)
    if chosen is None and (here.devices > 1 or here.platform != "cpu"):
        notify(
            f"Using {here} as the mesh {distribution}, in {dtype}, with {backbone.kernel.name} "
            "attention."
        )
    return backbone


def _warn_of_whole_weights(tensors: tuple[Tensor, ...], shape: MeshShape) -> None:
    held = sum(tensor.at_rest(shape) for tensor in tensors if tensor.pieces is None)
    total = sum(tensor.size for tensor in tensors if tensor.pieces is None)
    if held * shape.fsdp * shape.sequence >= 1.5 * total > 0:
        warn(
            f"The mesh {shape} does not divide this model's weights, so each device holds "
            f"{held / total:.0%} of them. Choose fsdp and sequence sizes that divide its width."
        )


def _choose_kernel(backbone: Backbone) -> None:
    name = backbone.hardware.kernel(backbone.compute_dtype, backbone.spec)
    spare = backbone.kernel
    if name != spare.name and keras.config.is_flash_attention_enabled() is not False:
        fused = choice.fused(name, backbone.spec.score_cap)
        backbone.kernel = choice.checked(fused, spare, backbone.spec.head_dim)
