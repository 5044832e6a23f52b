"""Llama 1 to 3, and the models that share its type, such as SmolLM2 and TinyLlama."""

from dataclasses import replace

from kerasft.families.common import MODULES, Defaults, read_decoder
from kerasft.families.config import Config
from kerasft.families.family import Family
from kerasft.families.spec import Spec


def _read(config: Config) -> Spec:
    config.require_default("sliding_window")
    return replace(
        read_decoder(config, Defaults()),
        attention_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
    )


LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    _read,
    "model.",
    MODULES,
    buffers=r"rotary_emb\.inv_freq$|(^|\.)(vision_model|connector)\.",
    renames={r"^model\.text_model\.": "model."},
    inside=("idefics3", "smolvlm"),
    inner_name="text_model.",
)
