"""llama.cpp runs every family's export as we run the model."""

import json
import re

import gguf
import numpy as np
import pytest

import kerasft
from kerasft.cli import main
from kerasft.families import ENCODER_DECODERS, FAMILIES
from kerasft.formats.gguf.architectures import ARCHITECTURES
from tests import tiny, tiny_t5
from tests.family_configs import CONFIGS
from tests.parity import llama_cpp, peers
from tests.sampling import sampled

TEXT = " ".join(tiny.WORDS * 3)
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_UNBIASED = {"attention_bias": False}
_WHOLE = {"sliding_window": None, "use_sliding_window": False, "layer_types": None}
_DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "rms_norm_eps": 1e-6} | _UNBIASED
_SPARSE = {"norm_topk_prob": True, "mlp_only_layers": []}
# The nearest to each test config that llama.cpp has the code for.
CHANGES = {
    "llama": {},
    "llama-older-linear": {"hidden_act": "silu"},
    "llama-yarn": {},
    "mistral": _WHOLE,
    "mixtral": _WHOLE,
    "ministral3": {
        "rope_parameters": _YARN
        | {
            "original_max_position_embeddings": 16,
            "rope_theta": 500.0,
            "llama_4_scaling_beta": 0.4,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        }
    },
    "granite": {},
    "smollm3": _WHOLE | {"no_rope_layer_interval": 4, "num_hidden_layers": 4, "mlp_bias": False},
    "qwen2": _WHOLE | {"rope_parameters": _YARN},
    "qwen3": _WHOLE | _UNBIASED,
    "qwen3_moe": _WHOLE | _SPARSE,
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA,
    "qwen3_next": _DELTA | _SPARSE | {"layer_types": ["linear_attention", "full_attention"]},
    "gemma": {},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3_text": {"query_pre_attn_scalar": 16},
    "gemma3-older": {"query_pre_attn_scalar": 16},
    "gemma4_text": {},
    "gemma4-experts": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": False},
    "gpt_neox": {"hidden_act": "gelu_new", "tie_word_embeddings": True},
    "gpt_neox-serial": {"hidden_act": "gelu_new", "attention_bias": True},
    "falcon": {"activation": "gelu_new", "bias": False},
    "falcon-one-key": {"activation": "gelu_new"},
    "olmo2": _UNBIASED,
    "olmo3": {},
    "phi3": _WHOLE | {"original_max_position_embeddings": 20},
    "gpt_oss": {"swiglu_limit": 7.0, "rope_scaling": _YARN},
    "lfm2": {"conv_bias": False},
    "deepseek_v3": _UNBIASED
    | {"rms_norm_eps": 1e-6, "rope_scaling": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    # One token's third and fourth experts score within 2e-4, so rounding to f16 swaps them.
    "deepseek_v3-whole-queries": {"rms_norm_eps": 1e-6, "num_experts_per_tok": 2},
    "glm4_moe": {},
    "nemotron_h": {"hybrid_override_pattern": "ME*E"},
    "nemotron_h-dense": {"use_bias": False},
}


def test_every_family_has_an_architecture_and_a_case():
    assert set(ARCHITECTURES) == {*FAMILIES, *ENCODER_DECODERS}
    assert set(FAMILIES) <= set(CHANGES)


def assert_runs_alike(model, file, tolerance=0.02):
    prompt = model.tokenizer.encode(TEXT)
    with llama_cpp.server(file, *llama_cpp.EXACT, "--ctx-size", 256, "--parallel", 1) as post:
        options = {"temperature": 0, "n_predict": 12, "return_tokens": True}
        options["logit_bias"] = [[index, False] for index in UNFINISHED]
        reply = post("completion", prompt=prompt, **options)["tokens"]
    logits = np.array(model(np.array([prompt + reply]))[0, len(prompt) - 1 : -1])
    peers.assert_close(llama_cpp.last_logits(file, TEXT), logits[0], tolerance)
    logits[:, UNFINISHED] = -np.inf
    assert (len(reply), reply) == (12, logits.argmax(-1).tolist())


# The tokens that end a reply, and those that are part of a character, which its server refuses.
UNFINISHED = [*range(4), *range(98, 192), *range(225, 260)]


@pytest.mark.parametrize("name", sampled(CHANGES, [n for n in CHANGES if n in FAMILIES]))
def test_f16_gives_our_logits_and_greedy_tokens(name, tmp_path):
    model = kerasft.CausalLM.from_preset(peers.write(name, tmp_path / "in", **CHANGES[name]))
    model.export_to_gguf(tmp_path / "model.gguf")
    assert_runs_alike(model, tmp_path / "model.gguf")


@pytest.mark.parametrize("gated", [True, False])
def test_t5_gives_our_reply(gated, tmp_path):
    model = kerasft.Seq2SeqLM.from_preset(tiny_t5.write_even(tmp_path / "in", gated))
    model.export_to_gguf(file := tmp_path / "model.gguf")
    ids = model.generate(model.tokenizer.encode(TEXT), max_new_tokens=12)
    found = llama_cpp.generated(file, "--prompt", TEXT, "--predict", 12, "--no-display-prompt")
    expected = "".join(model.tokenizer.backend.id_to_token(i) or "" for i in ids if i > 2)
    assert len(ids) > 3
    assert found.strip() == expected.replace("▁", " ").strip()


def test_an_adapter_and_its_new_tokens_are_merged(llama, tmp_path):
    model = kerasft.CausalLM.from_preset(llama, load_in_8bit=True)
    model.add_tokens([f"<new{number}>" for number in range(12)])
    model.enable_lora(4, use_dora=True)
    tiny.stir_adapter(model).export_to_gguf(tmp_path / "model.gguf")
    assert_runs_alike(model, tmp_path / "model.gguf")


@pytest.mark.parametrize(("kind", "tolerance"), [("bf16", 0.1), ("q8_0", 0.15), ("q4_0", 1.5)])
def test_the_command_writes_each_type(kind, tolerance, tmp_path):
    folder = peers.write("mixtral", tmp_path / "in", hidden_size=96, **_WHOLE)
    words = ["--model", folder, "--format=gguf", "--quantization", kind]
    assert main(["export", *map(str, words), "--output-dir", str(tmp_path / "out")]) == 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"model.gguf", "Modelfile"}
    file = tmp_path / "out" / "model.gguf"
    types = {each.name: each.tensor_type.name.lower() for each in gguf.GGUFReader(file).tensors}
    assert types["blk.0.attn_q.weight"] == types["blk.2.ffn_up_exps.weight"] == kind
    assert types["blk.0.ffn_gate_inp.weight"] == types["output_norm.weight"] == "f32"
    # Its rows of 80 values are no whole number of blocks.
    assert types["blk.0.ffn_down_exps.weight"] == ("bf16" if kind == "bf16" else "f16")
    assert types["output.weight"] == kind.replace("q4", "q8")
    expected = peers.logits(
        peers.load(folder), [kerasft.CausalLM.from_preset(folder).tokenizer.encode(TEXT)]
    )
    peers.assert_close(llama_cpp.last_logits(file, TEXT), expected[0, -1], tolerance)


REFUSED = {
    "llama-older-linear": "the activation gelu",
    "gpt2": "scale_attn_by_inverse_layer_idx",
    "gpt2-untied": "the activation relu, or with attention's scores scaled by 1",
    "qwen2": "its scaling of RoPE",
    "qwen3": "attention_bias",
    "gemma2": "attention's scores scaled by 0.3333",
    "smollm3": "mlp_bias, or with no_rope_layers other than every fourth",
    "olmo2": "attention_bias",
    "gpt_neox-serial": "no attention_bias",
    "qwen3_moe": "blocks without experts, or with no norm_topk_prob",
    "falcon-serial": "no parallel_attn",
    "qwen3_next": "layer_types that do not repeat, or with linear keys and values of two sizes",
    "gpt_oss": "another swiglu_limit",
    "lfm2": "conv_bias",
    "deepseek_v3": "attention_bias, or with an mscale that is not mscale_all_dim",
    "nemotron_h": "both experts and plain MLPs",
    "nemotron_h-dense": "use_bias",
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_llama_cpp_would_run_wrongly_is_refused_before_any_weight_is_read(
    name, tmp_path, capsys
):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    tiny.write_tokenizer(tmp_path)
    words = ["--model", str(tmp_path), "--format=gguf", "--output-dir", str(tmp_path / "out")]
    assert main(["export", *words]) == 2
    cause = f"a {CONFIGS[name]['model_type']} model with {REFUSED[name]}"
    assert cause in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "out").exists()


def test_a_window_that_llama_cpp_lacks_becomes_the_context_length(tmp_path, caplog):
    model = kerasft.CausalLM.from_preset(peers.write("mistral", tmp_path / "in"))
    model.export_to_gguf(tmp_path / "model.gguf")
    assert gguf.GGUFReader(tmp_path / "model.gguf").fields["llama.context_length"].contents() == 11
    assert "the window, 11 tokens" in caplog.text


def test_nothing_is_written_over_and_a_failure_leaves_nothing(llama, tmp_path):
    model = kerasft.CausalLM.from_preset(llama)
    model.export_to_gguf(tmp_path / "one.gguf")
    model.export_to_gguf(tmp_path / "two.gguf", "q8_0")
    assert (tmp_path / "Modelfile").read_text().startswith("FROM ./one.gguf\n")
    assert (tmp_path / "two.Modelfile").read_text().startswith("FROM ./two.gguf\n")
    before = sorted(tmp_path.iterdir())
    kernel = next(weight for weight in model.weights if weight.name == "kernel")
    kernel.assign(np.full(kernel.shape, 7e4))
    mistakes = {"one.gguf exists": ["one.gguf"], "must end in .gguf": ["three"]}
    mistakes |= {"'q4_k_m'": ["three.gguf", "q4_k_m"], "Export it as bf16": ["three.gguf"]}
    mistakes["is a file"] = ["one.gguf/four.gguf"]
    for cause, (name, *rest) in mistakes.items():
        with pytest.raises(kerasft.InputError, match=re.escape(cause)):
            model.export_to_gguf(tmp_path / name, *rest)
    assert sorted(tmp_path.iterdir()) == before
