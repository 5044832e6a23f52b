"""What a preset holds and kerasft cannot compute. tests/formats has the other direction."""

import keras
import pytest

import kerasft
from kerasft.formats.preset import Preset
from tests import tiny
from tests.keras_nlp import peers


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("gemma", {"layer_norm_epsilon": 1e-3}),
        ("gemma", {"final_logit_soft_cap": 30.0}),
        ("gemma", {"use_sliding_window_attention": True}),
        ("gemma2", {"use_post_ffw_norm": False}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"use_query_key_norm": False}),
        ("gemma3", {"vision_encoder": {"class_name": "Gemma3VisionEncoder"}}),
        ("llama3", {"rope_low_freq_factor": None}),
        ("llama", {"num_experts": 4}),
        ("llama", {"num_layers": "2"}),
    ],
)
def test_a_setting_is_refused_by_name(case, changes, saved):
    _, folder = saved(case)
    peers.edit_settings(folder / "config.json", **changes)
    with pytest.raises(kerasft.InputError, match=f"backbone has {next(iter(changes))} = "):
        Preset(folder)


@pytest.mark.filterwarnings("ignore:Layer .* does not have a `quantize`")
def test_a_quantized_model_is_refused_live_saved_and_mislabelled(saved, tmp_path):
    theirs, (_, plain) = peers.causal_lm("llama"), saved("llama")
    theirs.backbone.quantize("int8")
    theirs.backbone.save_to_preset(str(folder := tmp_path / "int8"))
    for source in theirs, folder:
        with pytest.raises(kerasft.InputError, match="quantized dtype policy"):
            Preset(source)
    (folder / "model.weights.h5").replace(plain / "model.weights.h5")
    with pytest.raises(kerasft.InputError, match="stored as int8"):
        Preset(plain).weights()


def test_other_backbones_subclasses_and_other_objects_are_refused(saved):
    class LlamaBackbone(peers.models.LlamaBackbone):
        pass

    keras.saving.register_keras_serializable("mine")(LlamaBackbone)
    bert = peers.models.BertBackbone(10, 1, 1, 4, 4)
    for source, said in [
        (bert, "is a BertBackbone, which kerasft does not read"),
        (LlamaBackbone(**peers.CASES["llama"][1]), "is a mine>LlamaBackbone"),
        (keras.Sequential(), "object of type Sequential"),
    ]:
        with pytest.raises(kerasft.InputError, match=said):
            kerasft.CausalLM.from_preset(source)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"num_layers": 3}, r"llama_transformer_decoder_2/\S+ is missing from \S+weights.h5"),
        ({"num_layers": 1}, r"llama_transformer_decoder_1/\S+ in .* has no place"),
        ({"num_query_heads": 2, "num_key_value_heads": 1}, r"\[32, 2, 8\], .* needs \[32, 1, 16\]"),
    ],
)
def test_weights_that_do_not_fit_are_named_as_the_preset_names_them(changes, said, saved):
    _, folder = saved("llama")
    peers.edit_settings(folder / "config.json", **changes)
    with pytest.raises(kerasft.InputError, match=said):
        Preset(folder).weights()


@pytest.mark.parametrize(
    ("case", "name"),
    [
        *(("gpt2", name) for name in ("config.json", "model.weights.h5", "preprocessor.json")),
        *(("gpt2", f"assets/tokenizer/{name}") for name in ("vocabulary.json", "merges.txt")),
        ("llama", "assets/tokenizer/vocabulary.spm"),
    ],
)
def test_a_damaged_file_is_named(case, name, saved):
    _, folder = saved(case)
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: len(content) // 2] + b" a b c")
    with pytest.raises(kerasft.InputError, match=name):
        kerasft.CausalLM.from_preset(folder)


def test_a_tokenizer_that_would_give_other_ids_is_refused(saved):
    _, folder = saved("llama")
    proto, config = folder / "assets/tokenizer/vocabulary.spm", folder / "tokenizer.json"
    for change, said in [
        (lambda: proto.write_bytes(peers.pieces(**peers.GEMMA_PIECES)), "lacks <s>"),
        (lambda: proto.write_bytes(peers.pieces(model_type="char")), "model_type CHAR"),
        (lambda: proto.write_bytes(peers.pieces(user_defined_symbols="\n")), "spared"),
        (lambda: peers.edit_settings(config, add_eos=True), "add_eos"),
        (lambda: tiny.edit_json(config, registered_name="os>system"), "the class os>system"),
    ]:
        change()
        with pytest.raises(kerasft.InputError, match=said):
            Preset(folder).require_tokenizer()
