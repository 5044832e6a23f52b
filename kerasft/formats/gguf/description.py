"""All of a GGUF file that comes before its weights. Making one refuses what it cannot hold."""

import math
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from kerasft._internal.errors import InputError
from kerasft.data.tokenizer import Tokenizer
from kerasft.families.family import Family
from kerasft.families.spec import Spec
from kerasft.formats.gguf import architectures
from kerasft.formats.gguf.architectures import Architecture, Keys
from kerasft.formats.gguf.rotation import rotation_of
from kerasft.formats.gguf.vocabulary import OTHER_FORMAT, Vocabulary, vocabulary_of


@dataclass(frozen=True)
class Description:
    architecture: Architecture
    spec: Spec
    # By their whole names.
    keys: Keys
    # The tensors that are no weights.
    constants: dict[str, NDArray[Any]]
    vocabulary: Vocabulary
    # Where llama.cpp will differ, for the user.
    notes: list[str]


def describe(
    family: Family, spec: Spec, tokenizer: Tokenizer | None, stop_ids: list[int]
) -> Description:
    architecture = architectures.architecture_of(family.model_type, spec)
    if not architecture or family.classifies:
        kind = "a classifier" if family.classifies else f"the family {family.model_type}"
        raise InputError(f"GGUF cannot hold {kind}. {OTHER_FORMAT}")
    (own, lacks), rotation = architecture.own(spec), rotation_of(spec, architecture)
    lacks = {**_lacks(spec, architecture), **lacks, "its scaling of RoPE": not rotation.is_held}
    if found := [name for name, is_there in lacks.items() if is_there]:
        raise InputError(
            f"llama.cpp cannot run a {family.model_type} model with {', or with '.join(found)}, so "
            f"its GGUF would give wrong replies. {OTHER_FORMAT}"
        )
    if tokenizer is None:
        raise InputError("A GGUF file holds its tokenizer, and this model has none. Give it one.")
    vocabulary = vocabulary_of(tokenizer, spec.vocabulary_size, stop_ids)
    keys, notes = _sizes(spec) | rotation.keys | own, [*vocabulary.notes]
    window = min(filter(None, spec.windows), default=spec.context_length)
    if not architecture.has_windows and window < spec.context_length:
        keys["context_length"] = window
        notes.append(
            f"llama.cpp has no sliding window for {family.model_type}, so the file gives the "
            f"window, {window:,} tokens, as its context length."
        )
    named = {f"{architecture.name}.{key}": each for key, each in keys.items() if each is not None}
    return Description(
        architecture, spec, named | vocabulary.keys, rotation.factors, vocabulary, notes
    )


def _lacks(spec: Spec, architecture: Architecture) -> dict[str, object]:
    biases = {"inputs": spec.attention_bias, "mlp": spec.mlp_bias}
    biases["output"] = spec.attention_bias and not spec.unbiased_output
    unheld = {name for name, is_there in biases.items() if is_there} - {*architecture.biases}
    is_scaled = not math.isclose(spec.query_scale, architecture.query_scale(spec))
    is_square = spec.heads * spec.head_dim == spec.width
    return {
        f"the activation {spec.activation}": spec.activation not in architecture.activations,
        "attention_bias": unheld - {"mlp"},
        "mlp_bias": "mlp" in unheld,
        f"attention's scores scaled by {spec.query_scale:.4g}": is_scaled,
        f"a head_dim of {spec.head_dim}": architecture.is_square and not is_square,
    }


def _sizes(spec: Spec) -> Keys:
    epsilon = "layer_norm_rms_epsilon" if spec.norm == "rms" else "layer_norm_epsilon"
    keys: Keys = {
        "vocab_size": spec.vocabulary_size,
        "context_length": spec.context_length,
        "embedding_length": spec.width,
        "block_count": spec.depth,
        "feed_forward_length": spec.mlp_width,
        "attention.head_count": spec.heads,
        "attention.head_count_kv": spec.kv_heads,
        "attention.key_length": spec.head_dim,
        "attention.value_length": spec.head_dim,
        f"attention.{epsilon}": float(spec.norm_epsilon),
    }
    if mixture := spec.mixture:
        keys |= {"expert_count": mixture.experts, "expert_used_count": mixture.chosen}
        keys["expert_feed_forward_length"] = mixture.width
        keys["expert_shared_feed_forward_length"] = mixture.shared_width or None
    return keys
