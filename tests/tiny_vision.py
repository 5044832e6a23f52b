"""Small random vision-language models, with unusual settings, and generated pictures."""

import json

import numpy as np
import tokenizers
from PIL import Image

from tests import tiny

_TEXT = {"vocab_size": 384, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_TEXT |= {"max_position_embeddings": 512, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "layer_norm_eps": 1e-4}
_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN = _TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 25}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
_QWEN_PICTURES = _COLOURS | {"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 4}
_QWEN_PICTURES |= {"size": {"shortest_edge": 256, "longest_edge": 1100}, "merge_size": 2}
_LINEAR = {"linear_num_value_heads": 2, "linear_num_key_heads": 2, "linear_key_head_dim": 8}
_LINEAR |= {"linear_value_head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
_GEMMA4 = {"use_bidirectional_attention": "vision", "global_head_dim": 32}
_GEMMA4 |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 384}
_TILES = {"size": {"longest_edge": 30}, "max_image_size": {"longest_edge": 16}}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}

CONFIGS = {
    "gemma3": {
        "text_config": _TEXT | _WINDOWS,
        "vision_config": _SIGLIP | {"image_size": 24, "vision_use_head": False},
        "mm_tokens_per_image": 9,
        "tie_word_embeddings": True,
    },
    "gemma4": {
        "text_config": _TEXT | _WINDOWS | _GEMMA4,
        "vision_config": _SIGLIP
        | {"num_key_value_heads": 1, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2}
        | {"position_embedding_size": 160, "use_clipped_linears": True, "standardize": True},
        "audio_config": None,
        "tie_word_embeddings": True,
    },
    "qwen3_vl": {
        "text_config": _TEXT
        | {"num_hidden_layers": 3, "rope_parameters": _ROPE | {"mrope_section": [4, 2, 2]}},
        "vision_config": _QWEN | {"deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_5": {
        "text_config": _TEXT
        | _LINEAR
        | {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
        "vision_config": _QWEN | {"depth": 2, "temporal_patch_size": 3},
    },
    "idefics3": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _SIGLIP | {"image_size": 24},
        "scale_factor": 2,
    },
}
PICTURES = {
    "gemma3": _COLOURS
    | {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 24, "width": 24}}
    | {"resample": 3, "image_seq_length": 9},
    "gemma4": {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70}
    | {"patch_size": 2, "pooling_kernel_size": 2, "resample": 2},
    "qwen3_vl": _QWEN_PICTURES,
    "qwen3_5": _QWEN_PICTURES | {"temporal_patch_size": 3},
    "idefics3": _COLOURS
    | _TILES
    | {"image_processor_type": "Idefics3ImageProcessor", "image_seq_len": 4},
}
_QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
# The picture token is the second of each.
TOKENS = {
    "gemma3": ["<start_of_image>", "<image_soft_token>", "<end_of_image>"],
    "gemma4": ["<|image>", "<|image|>", "<image|>"],
    "qwen3_vl": _QWEN_TOKENS,
    "qwen3_5": _QWEN_TOKENS,
    "idefics3": ["<fake_token_around_image>", "<image>", "<global-img>", "<row_1_col_1>"],
}
_MARKERS = {"gemma3": "<start_of_image>", "gemma4": "<|image|>", "idefics3": "<image>"}
_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'MARKER' if part.type == 'image' else part.text | trim }}{% endfor %}{% endif %}"
)


def write_text_files(name, folder, template=None, more_tokens=()):
    """The config, the tokenizer and the processor's settings."""
    folder.mkdir(exist_ok=True)
    parts = _PARTS.replace("MARKER", _MARKERS.get(name, "".join(_QWEN_TOKENS)))
    tiny.write_tokenizer(folder, template or tiny.CHATML.replace("{{ m.content }}", parts))
    tokenizer = tokenizers.Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([*TOKENS[name], *more_tokens])
    tokenizer.save(path)
    start, token, end = map(tokenizer.token_to_id, TOKENS[name][:3])
    ids = {"image_token_index" if name == "gemma3" else "image_token_id": token}
    if name.startswith("qwen"):
        ids |= {"vision_start_token_id": start, "vision_end_token_id": end}
    (folder / "config.json").write_text(json.dumps({"model_type": name} | CONFIGS[name] | ids))
    (folder / "preprocessor_config.json").write_text(json.dumps(PICTURES[name]))
    lengths = {k: v for k, v in PICTURES[name].items() if k.startswith("image_seq")}
    (folder / "processor_config.json").write_text(json.dumps(lengths))
    return folder


def write(name, folder):
    """Its tensors' names and shapes are kerasft's own. `tests/parity` has transformers'."""
    from kerasft.backbones import placement
    from kerasft.formats import multimodal
    from kerasft.formats.naming import Named
    from kerasft.formats.preset import Preset

    preset = Preset(write_text_files(name, folder))
    backbone = placement.new_backbone(preset.config, "float32", False)
    backbone.add_tower(preset.vision().config)
    draw, tensors = np.random.default_rng(0), {}
    for weight in *backbone.base_weights(), *backbone.tower_weights():
        in_tower = weight.layer_path.is_in_tower
        named = Named.of(weight, backbone.vision.family if in_tower else backbone.family)
        start = {"scale": 1, "least": -2, "most": 2}.get(weight.name, 0)
        for own in named.names.flat:
            own = f"model.{own}" if in_tower else multimodal.live_name(own, backbone.family)
            tensors[own] = np.array(draw.normal(start, 0.15, named.stored_shape), np.float32)
    tiny.write_tensors(folder, tensors)
    return folder


def picture(seed, width=23, height=17):
    """Smooth, with some noise."""
    draw = np.random.default_rng(seed)
    coarse = Image.fromarray(draw.integers(0, 236, (3, 3, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(coarse) + draw.integers(0, 12, (height, width, 3), np.uint8))


def asking(*parts):
    """A user's turn, from texts and pictures."""
    content = [
        {"type": "text", "text": each} if type(each) is str else {"type": "image", "image": each}
        for each in parts
    ]
    return {"role": "user", "content": content}


def chats(count):
    """With one picture, with two in two turns, and with none."""
    rows = []
    for number, row in enumerate(tiny.pairs(count)):
        first, second = picture(number, 20 + number % 3 * 9), picture(99 + number, 11, 33)
        asked, reply = row["prompt"][:12], {"role": "assistant", "content": row["completion"][:16]}
        turns = (
            [asking(first, asked)],
            [asking(asked, first), reply, asking(second)],
            [asking(asked)],
        )
        rows.append({"messages": [*turns[number % 3], reply]})
    return rows
