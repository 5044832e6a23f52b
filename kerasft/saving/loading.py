"""Fills a backbone from a preset: with a model's weights, an adapter's or a checkpoint's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from kerasft._internal.defaults import TRAINABLE_INT8
from kerasft._internal.errors import InputError
from kerasft._internal.notices import notify
from kerasft.backbones import adapters
from kerasft.backbones.backbone import Backbone
from kerasft.distribution.shardings import sharding_like
from kerasft.families import classifying
from kerasft.formats import bases, checkpoints, classifiers, dealing, naming, peft
from kerasft.formats.naming import Named
from kerasft.formats.originals import Original
from kerasft.formats.preset import Preset, open_weights
from kerasft.formats.source import ModelSource
from kerasft.formats.tensor_files import Stored
from kerasft.modeling.paths import TOWER, Role
from kerasft.modeling.weights import Checksum, Weight, checksums
from kerasft.ops import quantization
from kerasft.saving import adapter_loading, towers
from kerasft.saving.origin import Origin, by_full_name, checksums_of

# Rows of zeros do not show in a checksum, so a table of another size gets one that nothing has.
_NO_CHECKSUM = -1


def load(preset: Preset, backbone: Backbone, load_weights: bool, seed: int) -> Origin:
    family = preset.family
    if not load_weights:
        backbone.randomize(seed)
        return Origin(preset.config, preset.generation_config())
    if preset.checkpoints:
        paths, base = preset.checkpoints, preset.base
        saved = checkpoints.first_whole(paths, lambda path: _load_saved(path, backbone, base))[1]
        return replace(saved, config=preset.config) if family.classifies else saved
    stored = by_full_name(preset.weights(dealing.open_tensors), backbone)
    original = _original(preset.base, stored, backbone) if preset.has_files else None
    fix = "Use the config that was saved with these weights, or fetch the model again."
    stored = naming.with_both_tables(stored, family) if preset.is_untied else stored
    naming.load_weights([Named.of(w, family) for w in backbone.base_weights()], stored, family, fix)
    sums = checksums_of(backbone.weights)
    if preset.adapter_config is not None:
        loaded = {key: checksum.rough for key, checksum in sums.items()}
        trained_on = bases.read_checksums(preset.source)
        if family.classifies:
            trained_on.pop("head/table", None)
        bases.require_same(preset.source, preset.base, trained_on, loaded)
        adapted = adapter_loading.load(preset, preset.adapter_config, backbone)
        is_resized = backbone.spec.vocabulary_size != preset.spec.vocabulary_size
        for weight in adapted:
            # A run starts from what the adapter holds, but could read only the base's again.
            now = weight.checksum()
            is_other = is_resized and weight.role is Role.TABLE
            exact = _NO_CHECKSUM if is_other else sums.get(weight.key, now).exact
            sums[weight.key] = Checksum(exact, now.rough)
    settings = preset.config, preset.generation_config()
    return Origin(*settings, preset.lasting_base, sums, preset.is_part, original)


def _original(source: ModelSource, stored: Mapping[str, Stored], backbone: Backbone) -> Original:
    """The first host fetches what an export copies: tensors that are not loaded, or are rounded."""
    held = {weight.dtype for weight in backbone.base_weights() if not weight.quantization}
    dealing.fetch_on_first(
        tensor
        for name, tensor in stored.items()
        if isinstance(tensor, dealing.Dealt)
        and (
            re.search(backbone.family.buffers, name)
            or not all(np.can_cast(tensor.float_type(), dtype) for dtype in held)
        )
    )
    return Original.of(source, stored, backbone.family)


def _load_saved(path: epath.Path, backbone: Backbone, base: ModelSource) -> Origin:
    from kerasft.formats import checkpoint_tensors  # Orbax is slow to import.

    record = checkpoints.read_record(path)
    saved, origin = record["model"], Origin.from_json(record["model"]["origin"])
    origin = replace(origin, source=origin.source and base)
    if (
        any(name.startswith(f"weights/{TOWER}/") for name in record["tensors"])
        and not backbone.tower
    ):
        backbone.add_tower(saved["tower"])
    if saved["lora"] and not backbone.lora:
        adapters.restore(backbone, saved["lora"])
    was, now = saved.get("quantize"), backbone.scheme and backbone.scheme.name
    from_source = []
    for weight in backbone.weights:
        weight.trainable = weight.key in saved["trainable"]
        if (name := f"weights/{weight.key}") not in record["tensors"]:
            from_source += [] if weight.role is Role.SCALES else [weight]
        elif was == TRAINABLE_INT8 != now and weight.role is Role.SCALES:
            continue
        elif was == TRAINABLE_INT8 != now and record["tensors"][name]["dtype"] == "int8":
            floats = _trained_in_8_bits(weight, path, record)
            if weight.quantization:
                weight.encode(floats.__getitem__)
            else:
                weight.become(floats)
        elif was not in (None, now) and (weight.is_quantizable or weight.quantization):
            raise InputError(f"{path} holds {weight.key} only in {was}. Load it as it was trained.")
        elif weight.quantization and not was:
            floats = checkpoint_tensors.read(path, record, name, weight.full_sharding)
            weight.encode(floats.__getitem__)
        else:
            # What has been trained stays float32, so that it is not rounded.
            value = checkpoint_tensors.read(path, record, name, weight.sharding)
            weight.become(value if weight.trainable else value.astype(weight.dtype))
    if of_text := [weight for weight in from_source if not weight.layer_path.is_in_tower]:
        original = _load_again(of_text, origin, backbone, f"The checkpoint {path}")
        origin = replace(origin, original=original)
    if of_tower := [weight for weight in from_source if weight.layer_path.is_in_tower]:
        towers.fill(backbone, origin, of_tower)
    notify(f"Loaded the checkpoint of step {record['step']:,}, {path}.")
    return origin


def _trained_in_8_bits(weight: Weight, path: epath.Path, record: checkpoints.Record) -> jax.Array:
    """The floats that a checkpoint's codes stand for."""
    from kerasft.formats import checkpoint_tensors  # Orbax is slow to import.

    def read(name: str) -> jax.Array:
        key = f"weights/{(weight.layer_path / name).key}"
        sharding = sharding_like(weight.full_sharding, record["tensors"][key]["shape"])
        return cast(jax.Array, checkpoint_tensors.read(path, record, key, sharding))

    decode = jax.jit(
        quantization.named(TRAINABLE_INT8).decode,
        static_argnums=2,
        out_shardings=weight.full_sharding,
    )
    return cast(jax.Array, decode(read(weight.name), read("scales"), weight.full_shape[-2]))


def _load_again(
    weights: Sequence[Weight], origin: Origin, backbone: Backbone, owner: str
) -> Original:
    """Reads what a checkpoint left in its base, and notes the checksums in the type of today."""
    assert origin.source
    fix = f"{owner} was trained on other weights. Give that model as {bases.OPTION}."
    wanted = [Named.of(weight, backbone.family) for weight in weights]
    names = {name for named in wanted for name in named.names.flat}
    try:
        stored = by_full_name(open_weights(origin.source, dealing.open_tensors), backbone)
    except InputError as error:
        raise bases.not_found(owner, str(error)) from None
    original = _original(origin.source, stored, backbone)
    stored = naming.with_both_tables(stored, backbone.family)
    stored = {name: tensor for name, tensor in stored.items() if name in names}
    naming.load_weights(wanted, stored, backbone.family, fix)
    for key, checksum in checksums_of(weights).items():
        if checksum.rough != origin.checksums[key].rough:
            raise InputError(f"{key} in {origin.source.name} has changed. {fix}")
        origin.checksums[key] = checksum
    origin.checksums.update(
        checksums_of([w.quantization.scales for w in weights if w.quantization])
    )
    return original


def quantize_by_output(backbone: Backbone, origin: Origin) -> None:
    """Reads an int8 base again, with a scale for each output. A checkpoint has what changed."""
    kernels = [weight for weight in backbone.base_weights() if weight.quantization]
    changed = {weight.key for weight in origin.not_in_source(kernels)}
    backbone.scheme = scheme = quantization.Int8ByOutput()
    for kernel in kernels:
        assert kernel.quantization
        scales = kernel.quantization.scales
        scales.become(scales.value[..., :1, :])
        kernel.hold_quantized(kernel.quantization._replace(scheme=scheme))
    if same := [kernel for kernel in kernels if kernel.key not in changed]:
        _load_again(same, origin, backbone, "The run")


def widen(weights: Sequence[Weight], backbone: Backbone, origin: Origin) -> None:
    """Makes them float32. Any that loading has only rounded get their source's values back."""
    original = origin.original
    found = original.tensors if original and original.is_intact else {}
    for weight in weights:
        stored, family = found, backbone.family
        if backbone.vision and weight.layer_path.is_in_tower:
            stored, family = towers.by_tower_name(found), backbone.vision.family
        weight.become(whole := weight.value.astype("float32"))
        if not stored or weight.key not in origin.checksums:
            continue
        names = list(Named.of(weight, family).names.flat)
        own = {name: stored[name] for name in names if name in stored}
        if len(own) < len(names) or all(tensor.dtype == "BF16" for tensor in own.values()):
            continue
        # Tokens may have been added since.
        rows = own[names[0]].shape[0] if weight.role is Role.TABLE else len(whole)
        kept, added = whole[:rows], whole[rows:]
        if checksums({"": kept})[""].exact == origin.checksums[weight.key].exact:
            weight.become(kept)
            naming.load_weights([Named.of(weight, family)], own, family, "")
            origin.checksums[weight.key] = weight.checksum()
            if len(added):
                weight.become(jnp.concatenate([weight.value, added]))


def load_head(preset: Preset, weights: Sequence[Weight]) -> None:
    """Sets those that the preset's checkpoint holds, if it is one."""
    for path in preset.checkpoints[:1]:
        from kerasft.formats import checkpoint_tensors  # Orbax is slow to import.

        record = checkpoints.read_record(path)
        for weight in weights:
            if (name := f"weights/{weight.key}") in record["tensors"]:
                weight.assign(checkpoint_tensors.read(path, record, name, weight.sharding))


def load_scores(preset: Preset, weight: Weight) -> None:
    """Sets a classifier's head, unless that is new."""
    if preset.has_new_head:
        return
    if preset.checkpoints:
        load_head(preset, [weight])
        return
    if (preset.adapter_config or {}).get("task_type") == peft.CLASSIFYING:
        stored: Stored | None = classifiers.scores_of_adapter(preset.source)
    else:
        stored = preset.weights(dealing.open_tensors).get(classifying.SCORES)
    if not stored or stored.shape != weight.shape[::-1]:
        raise InputError(
            f"The config of {preset.source.name} needs {classifying.SCORES} of shape "
            f"{list(weight.shape[::-1])}. Found: {list(stored.shape) if stored else 'none'}. Use "
            "the config that was saved with these weights."
        )
    weight.fill(naming.whole(stored).T.astype(np.float32).__getitem__)
