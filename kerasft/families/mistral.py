"""Mistral and Ministral 3, whose every block has the same sliding window, or none."""

from dataclasses import replace

from kerasft.families.common import MODULES, Defaults, read_decoder
from kerasft.families.config import Config
from kerasft.families.family import Family
from kerasft.families.rotary import rope_section, with_default_rope
from kerasft.families.spec import Spec

_THIRD = Defaults(131072, 4096, 14336, 34, 32, 8, 128, 262144, 1e-5)
_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "llama_4_scaling_beta": 0.1}
_ROPE |= {"original_max_position_embeddings": 16384, "mscale": 1.0, "mscale_all_dim": 1.0}


def _read(config: Config) -> Spec:
    config.require_default("layer_types")  # transformers takes that for another family.
    spec = read_decoder(config, Defaults(mlp_width=14336, kv_heads=8, context_length=131072))
    return replace(spec, windows=(config.optional_size("sliding_window", 4096),) * spec.depth)


def _read_3(config: Config) -> Spec:
    config.require_default("layer_types")
    config = with_default_rope(config, _ROPE)
    spec, rope = read_decoder(config, _THIRD), rope_section(config)
    period = rope.size("original_max_position_embeddings", spec.context_length)
    return replace(
        spec,
        windows=(config.optional_size("sliding_window", None),) * spec.depth,
        query_growth=(rope.get("llama_4_scaling_beta", 0.0), period),
    )


MISTRAL = Family(
    "mistral",
    "MistralForCausalLM",
    _read,
    "model.",
    MODULES,
    buffers=r"rotary_emb\.inv_freq$|(^|\.)(vision_tower|multi_modal_projector)\.",
    renames={r"^language_model\.": "", r"^model\.language_model\.": "model."},
    inside=("mistral3",),
)
MINISTRAL3 = replace(
    MISTRAL, model_type="ministral3", architecture="Ministral3ForCausalLM", read=_read_3
)
