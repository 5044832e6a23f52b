"""The sizes of well-known models, and what `kerasft plan` makes of them."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

from kerasft.formats.preset import Preset
from kerasft.planning import search
from kerasft.recipes import plan as planning
from kerasft.recipes.choosing import command_for, read_settings


def _llama(vocabulary: int, width: int, mlp: int, depth: int, heads: int, kv_heads: int) -> dict:
    return {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 8192,
    }


_TIED = {"tie_word_embeddings": True}
CONFIGS = {
    "GPT-2": {"model_type": "gpt2", "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "SmolLM2-135M": _llama(49152, 576, 1536, 30, 9, 3) | _TIED,
    "Llama-3.2-1B": _llama(128256, 2048, 8192, 16, 32, 8) | _TIED,
    "Llama-2-7B": _llama(32000, 4096, 11008, 32, 32, 32),
    "Llama-3-8B": _llama(128256, 4096, 14336, 32, 32, 8),
    # These five are their families' default sizes.
    "Gemma-7B": {"model_type": "gemma"},
    "Mixtral-8x7B": {"model_type": "mixtral"},
    "Gemma-2-2B": {"model_type": "gemma2"},
    "Phi-3-mini": {"model_type": "phi3"},
    "Falcon-7B": {"model_type": "falcon"},
    "Qwen3-30B-A3B": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128},
    "Gemma-3-4B": {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
    | {"num_hidden_layers": 34, "sliding_window": 1024},
    "Mistral-7B": {"model_type": "mistral"},
    "Qwen3-4B": _llama(151936, 2560, 9728, 36, 32, 8)
    | {"model_type": "qwen3", "head_dim": 128}
    | _TIED,
    "T5-small": {"model_type": "t5"},
    "Flan-T5-XL": {"model_type": "t5", "d_model": 2048, "d_ff": 5120, "num_heads": 32}
    | {"num_layers": 24, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "Llama-3-70B": _llama(128256, 8192, 28672, 80, 64, 8),
    "Qwen3.5-0.8B": _llama(248320, 1024, 3584, 24, 8, 2)
    | {"model_type": "qwen3_5_text", "linear_num_value_heads": 16}
    | _TIED,
    "Qwen3.5-9B": {"model_type": "qwen3_5_text"},
    "Qwen3.5-35B-A3B": {"model_type": "qwen3_5_moe_text"},
    "Gemma-4-E2B": _llama(262144, 1536, 6144, 35, 8, 1)
    | {"model_type": "gemma4_text", "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
    | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "LFM2-1.2B": _llama(65536, 2048, 12288, 16, 32, 8)
    | {"model_type": "lfm2", "full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    "Ministral-3-8B": {"model_type": "ministral3"},
    "OLMo-3-7B": {"model_type": "olmo3", "vocab_size": 100278},
    "Granite-3.3-2B": _llama(49159, 2048, 8192, 40, 32, 8)
    | {"model_type": "granite", "residual_multiplier": 0.22, "logits_scaling": 8.0}
    | _TIED,
    "Moonlight-16B": _llama(163840, 2048, 11264, 27, 16, 16)
    | {"model_type": "deepseek_v3", "q_lora_rank": None, "first_k_dense_replace": 1}
    | {"n_routed_experts": 64, "num_experts_per_tok": 6, "n_shared_experts": 2}
    | {"moe_intermediate_size": 1408, "n_group": 1, "topk_group": 1},
    "GLM-4.5-Air": {"model_type": "glm4_moe", "head_dim": 128},
    "Nemotron-H-8B": {"model_type": "nemotron_h"}
    | {"hybrid_override_pattern": "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"},
}


def planned(model, hardware, length, encoder_length=0, steps=1, **flags):
    """The settings, the preset and the plan, as `kerasft.recipes.compiling` takes them."""
    settings = read_settings(flags)
    settings = replace(settings, command=command_for(settings, None))
    with tempfile.TemporaryDirectory() as folder:
        config = CONFIGS[model] if isinstance(model, str) else model
        Path(folder, "config.json").write_text(json.dumps(config))
        preset, shape = Preset(folder), (settings.batch_size, steps, length)
        work = planning.work_for(settings, preset, hardware, shape, encoder_length)
    return settings, preset, search.choose(work, hardware)
