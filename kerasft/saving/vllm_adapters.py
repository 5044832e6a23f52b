"""Rewrites a PEFT adapter as plain LoRA, which is all that vLLM loads.

A change to some rows of a table is a product of two factors: one picks those tokens, and the other
holds what is added to their rows. So trained token rows become LoRA on the tables, exactly.
"""

import math
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from kerasft._internal.errors import InputError
from kerasft._internal.files import read_json, write_json
from kerasft.backbones.backbone import Backbone
from kerasft.distribution import hosts
from kerasft.formats import naming, peft, tensor_files
from kerasft.saving import towers
from kerasft.saving.adapter_files import Base

# Those whose embedding and head vLLM 0.36 can adapt.
_WITH_TABLES = (
    *("granite", "lfm2", "llama", "mistral", "mixtral", "phi3", "qwen3", "qwen3_moe"),
    *("qwen3_5_text", "qwen3_5_moe_text"),
)


def require_servable(backbone: Backbone, base: Base | None) -> Base:
    lora, family = backbone.lora, backbone.family
    assert lora
    if not base or base.other_tables:
        _refuse("this adapter fits no model that vLLM could load from its source")
    if base.vocabulary_size != backbone.spec.vocabulary_size:
        _refuse("vLLM cannot add tokens to a base")
    if lora.use_dora or lora.modules_to_save:
        _refuse(f"vLLM does not take {'use_dora' if lora.use_dora else 'modules_to_save'}")
    others = towers.adapter_tensors(backbone).items()
    if any(".lora_" not in name or ("lora_B" in name and x.any()) for name, x in others):
        _refuse("it trains the vision tower, whose adapter vLLM ignores by default")
    adapts = any(layer.row_ids or layer.lora_scale for layer in backbone.table_layers())
    if adapts and family.model_type not in _WITH_TABLES:
        _refuse(f"it trains the embedding, which vLLM cannot adapt in a {family.model_type} model")
    return base


def _refuse(reason: str) -> NoReturn:
    raise InputError(
        f"The adapter cannot be served on its own: {reason}. Serve the merged model, which "
        "export_to_transformers and `kerasft export` write."
    )


def rewrite(folder: Path, backbone: Backbone) -> None:
    """Every host must call it, on the folder that it has written for PEFT."""
    lora, file = backbone.lora, folder / f"{peft.WEIGHTS}.safetensors"
    assert lora
    if not (ids := np.array(lora.token_ids, int)).size:
        return
    tensors, config = safetensors.numpy.load_file(file), read_json(folder / peft.CONFIG)
    rank, modules = max(lora.rank, len(ids)), set()
    picking = np.zeros((rank, backbone.spec.vocabulary_size), np.float32)
    picking[np.arange(len(ids)), ids] = 1

    def adapt(module: str, suffixes: tuple[str, str], *factors: NDArray[Any]) -> None:
        modules.add(module.rpartition(".")[2])
        tensors.update({f"{module}.{s}": x for s, x in zip(suffixes, factors, strict=True)})

    head = peft.PREFIX + backbone.family.adapter_module("head")
    for layer in backbone.table_layers():
        own = backbone.family.adapter_module(layer.layer_path.layer).rpartition(".")[2]
        before = hosts.fetch(layer.table.value[ids]).astype(np.float32)
        for name in [name for name in tensors if name.endswith(f".{own}.{naming.ROWS}")]:
            module = name.removesuffix(f".{naming.ROWS}")
            change = np.pad(
                (tensors.pop(name) - before) / lora.scale, [(0, rank - len(ids)), (0, 0)]
            )
            if module != head:
                adapt(module, ("lora_embedding_A", "lora_embedding_B"), picking, change.T)
            if module == head or backbone.spec.tied_head:
                adapt(head, ("lora_A.weight", "lora_B.weight"), change, picking.T)
    tensor_files.write_file(file, tensors)
    del config["trainable_token_indices"]
    config["target_modules"] += sorted(modules)
    if rank > lora.rank:
        alpha = lora.scale * (math.sqrt(rank) if lora.use_rslora else rank)
        for field, value in ("rank_pattern", rank), ("alpha_pattern", alpha):
            config[field] = config.get(field, {}) | dict.fromkeys(sorted(modules), value)
    write_json(folder / peft.CONFIG, config)
