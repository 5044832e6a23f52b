"""Small KerasNLP models and tokenizers, made without kerasft. Settings are off their defaults."""

import functools
import io
import json
import random

import keras_nlp
import numpy as np
import sentencepiece
import tokenizers
from hypothesis import strategies

from tests import tiny

models = keras_nlp.models
NAME = "gemma_2b_en"
VOCABULARY = 420
_SIZES = {"vocabulary_size": VOCABULARY, "num_layers": 2, "hidden_dim": 32, "intermediate_dim": 48}
_GROUPED = _SIZES | {"num_query_heads": 4, "num_key_value_heads": 2}
_ROTARY = _GROUPED | {"rope_max_wavelength": 500, "layer_norm_epsilon": 1e-2}
_GEMMA = _GROUPED | {"head_dim": 12}
_LATER_GEMMA = _GEMMA | {"use_post_attention_norm": True, "use_post_ffw_norm": True}
_LATER_GEMMA |= {"use_sliding_window_attention": True, "sliding_window_size": 5}
_LATER_GEMMA |= {"final_logit_soft_cap": 3.0}
_LLAMA3_ROPE = {"rope_frequency_adjustment_factor": 8.0, "rope_pretraining_sequence_length": 32}
_LLAMA3_ROPE |= {"rope_low_freq_factor": 1.0, "rope_high_freq_factor": 4.0}
_GEMMA3 = {"num_layers": 7, "image_size": None}
_GEMMA3 |= {"local_rope_scaling_factor": 2.0, "global_rope_scaling_factor": 8.0}

# For each: what its classes' names begin with, and its backbone's settings.
CASES = {
    "gpt2": ("GPT2", _SIZES | {"num_heads": 4, "max_sequence_length": 128, "dropout": 0.0}),
    "llama": ("Llama", _ROTARY),
    "llama3": ("Llama3", _ROTARY | _LLAMA3_ROPE),
    "mistral": (
        "Mistral",
        _ROTARY | {"sliding_window": 5, "head_dim": 12, "rope_scaling_factor": 2.0},
    ),
    "qwen2": ("Qwen", _ROTARY | {"rope_scaling_factor": 2.0}),
    "qwen3": ("Qwen3", _ROTARY | {"head_dim": 12, "tie_word_embeddings": False}),
    "gemma": ("Gemma", _GEMMA),
    "gemma2": ("Gemma", _LATER_GEMMA | {"num_layers": 3, "attention_logit_soft_cap": 1.5}),
    "gemma3": ("Gemma3", _LATER_GEMMA | _GEMMA3),
}
_BYTE_PAIR_TOKENS = {
    "GPT2": ["<|endoftext|>"],
    "Llama3": [
        *("<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"),
        *("<|start_header_id|>", "<|end_header_id|>"),
    ],
    "Qwen": ["<|endoftext|>"],
    "Qwen3": ["<|endoftext|>", "<|im_end|>"],
    "MistralTekken": ["<unk>", "<s>", "</s>"],
}
LLAMA_PIECES = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}
GEMMA_PIECES = LLAMA_PIECES | {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
GEMMA_PIECES |= {"bos_piece": "<bos>", "eos_piece": "<eos>", "add_dummy_prefix": False}
GEMMA_PIECES |= {"user_defined_symbols": "<start_of_turn>,<end_of_turn>,\n,\n\n,▁▁,▁▁▁"}

_WORDS = [*tiny.WORDS, "The", "it's", "12", "2024", "(x)", "naïve", "日本", "straße", "aaaa", "   "]
_RARE = ["\n", "\n\n", "\t", "  ", "🙂", "e\u0301", "\ufb01", "\u00a0", "▁", "1234567", "\r\n"]
TEXTS = strategies.lists(
    strategies.sampled_from([*_WORDS, *_RARE, *" " * 12, "<end_of_turn>", "<|im_end|>"])
    | strategies.text(max_size=3),
    max_size=12,
).map("".join)


def corpus():
    draw = random.Random(0)
    return [" ".join(draw.choices(_WORDS, k=9)) + draw.choice(".,!?") for _ in range(300)]


def byte_pairs(special):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(corpus(), 400, special_tokens=special, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    return {"vocabulary": model["vocab"], "merges": [" ".join(pair) for pair in model["merges"]]}


@functools.cache
def pieces(**options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()),
        model_writer=(written := io.BytesIO()),
        vocab_size=400,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    return written.getvalue()


def tokenizer(name, **settings):
    kind = getattr(models, f"{name}Tokenizer")
    if name in _BYTE_PAIR_TOKENS:
        return kind(**byte_pairs(_BYTE_PAIR_TOKENS[name]), **settings)
    settings |= {"has_vision_tokens": False} if name == "Gemma3" else {}
    return kind(pieces(**GEMMA_PIECES if "Gemma" in name else LLAMA_PIECES), **settings)


def causal_lm(case, **changes):
    name, settings = CASES[case]
    backbone = getattr(models, f"{name}Backbone")(**settings | changes)
    stir(backbone.weights)
    preprocessor = getattr(models, f"{name}CausalLMPreprocessor")(
        tokenizer(name), sequence_length=16
    )
    return getattr(models, f"{name}CausalLM")(backbone=backbone, preprocessor=preprocessor)


def stir(weights):
    """Fresh biases and norms are constant, and so would hide a swap."""
    draw = np.random.default_rng(0)
    for weight in weights:
        weight.assign(draw.normal(weight.name in ("scale", "gamma"), 0.15, weight.shape))


def logits(model, ids=None):
    ids = tiny.token_ids() if ids is None else ids
    return np.asarray(model({"token_ids": ids, "padding_mask": np.ones_like(ids)}), np.float32)


def assert_same_logits(found, expected, ids=None):
    np.testing.assert_allclose(logits(found, ids), logits(expected, ids), rtol=0, atol=1e-4)


def prompt_ids(model, text):
    """What KerasNLP's `generate` starts from."""
    packed = model.preprocessor.generate_preprocess([text], sequence_length=128)
    return np.asarray(packed["token_ids"])[np.asarray(packed["padding_mask"], bool)].tolist()


def edit_settings(path, **changes):
    tiny.edit_json(path, config=json.loads(path.read_text())["config"] | changes)
