"""Logits against live KerasNLP, in both directions."""

import json
import shutil

import h5py
import keras
import numpy as np
import pytest

import kerasft
from kerasft.formats.preset import Preset
from tests import tiny
from tests.keras_nlp import peers

TEXT = "The naïve cat  sat on 12 mats.\n\n日本 🙂"
load = kerasft.CausalLM.from_preset


def reopened(model, folder, **options):
    model.save_to_preset(folder)
    return peers.models.CausalLM.from_preset(str(folder), **options)


@pytest.mark.parametrize("case", peers.CASES)
def test_a_preset_goes_in_and_out_with_the_same_logits_and_ids(case, saved, tmp_path, notices):
    theirs, folder = saved(case)
    ours = load(folder)
    again = reopened(ours, tmp_path / "again")
    peers.assert_same_logits(ours, theirs)
    peers.assert_same_logits(again, theirs)
    assert type(again) is type(theirs)
    assert type(again.preprocessor.tokenizer) is type(theirs.preprocessor.tokenizer)
    expected = peers.prompt_ids(theirs, TEXT)
    assert ours.tokenizer.encode(TEXT) == peers.prompt_ids(again, TEXT) == expected
    assert not [said for said in notices if "merges across words" not in said]


@pytest.mark.parametrize("case", peers.CASES)
def test_a_live_model_gives_the_tensors_and_ids_of_its_preset(case, saved):
    theirs, folder = saved(case)
    live, stored = Preset(theirs), Preset(folder)
    assert live.config == stored.config
    assert live.tokenizer.encode(TEXT) == peers.prompt_ids(theirs, TEXT)
    found, expected = ({n: t.map() for n, t in p.weights().items()} for p in (live, stored))
    np.testing.assert_equal(found, expected)


def test_a_live_models_lora_and_tied_head_are_taken_over(tmp_path):
    theirs = peers.causal_lm("llama", tie_word_embeddings=True)
    theirs.backbone.enable_lora(2)
    peers.stir(theirs.trainable_weights)
    ours = load(theirs)
    peers.assert_same_logits(ours, theirs)
    assert ours.backbone.spec.tied_head
    assert ours.origin.source is None
    assert load(theirs.backbone).tokenizer is None


def test_a_tied_llama_that_keras_nlp_saved_as_untied_loads_with_a_notice(tmp_path, notices):
    theirs = peers.causal_lm("llama", tie_word_embeddings=True)
    theirs.save_to_preset(str(tmp_path))
    peers.assert_same_logits(load(tmp_path), theirs)
    assert "has no head" in notices[0]
    peers.edit_settings(tmp_path / "config.json", tie_word_embeddings=True)
    assert load(tmp_path).backbone.spec.tied_head


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama", {"rope_position_scaling_factor": 4.0}),
        ("qwen2", {"sliding_window_size": 5, "use_sliding_window_attention": True}),
        ("qwen3", {"sliding_window_size": 5}),
        ("gemma", {"query_head_dim_normalize": False}),
    ],
)
def test_a_setting_that_keras_nlp_does_not_apply_is_named_and_not_applied(case, changes, notices):
    theirs = peers.causal_lm(case, **changes)
    peers.assert_same_logits(load(theirs.backbone), theirs)
    assert next(iter(changes)) in notices[0]


def test_sharded_bfloat16_weights_load_onto_a_mesh_and_are_written_as_they_are(tmp_path):
    theirs = peers.causal_lm("gpt2", dtype="bfloat16")
    theirs.backbone.save_to_preset(str(tmp_path / "in"), max_shard_size=3e-5)
    assert len(list((tmp_path / "in").glob("*.h5"))) > 2
    keras.distribution.set_distribution(kerasft.distribute(tensor=2))
    ours = load(tmp_path / "in", dtype="bfloat16")
    keras.distribution.set_distribution(None)
    again = reopened(ours, tmp_path / "out")
    assert again.preprocessor is None
    for found, expected in zip(again.backbone.weights, theirs.backbone.weights, strict=True):
        np.testing.assert_array_equal(found.numpy(), expected.numpy().astype("float32"))
    with h5py.File(tmp_path / "out" / "model.weights.h5") as file:
        assert file["layers/reversible_embedding/vars/0"].dtype.itemsize == 2


def test_an_early_keras_nlp_preset_loads_and_so_does_a_compressed_file(saved):
    theirs, folder = saved("gemma")
    for path in folder / "config.json", folder / "tokenizer.json":
        path.write_text(path.read_text().replace("keras_hub", "keras_nlp"))
    early = {*peers.CASES["gemma"][1], "name", "trainable", "layer_norm_epsilon", "dropout"}
    settings = json.loads((folder / "config.json").read_text())["config"]
    tiny.edit_json(folder / "config.json", config={name: settings[name] for name in early})
    (folder / "preprocessor.json").unlink()
    first = shutil.move(folder / "model.weights.h5", folder / "first.h5")
    with h5py.File(first) as old, h5py.File(folder / "model.weights.h5", "w") as new:

        def copy(path, node):
            if isinstance(node, h5py.Dataset):
                path = path.replace("layers", "_layer_checkpoint_dependencies")
                new.create_dataset(path, data=node, compression="gzip")

        old.visititems(copy)
    peers.assert_same_logits(ours := load(folder), theirs)
    assert ours.tokenizer.encode(TEXT) == peers.prompt_ids(theirs, TEXT)


LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4}


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True, "rope_theta": 300, "rms_norm_eps": 0.01},
        {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 300}, "max_position_embeddings": 64},
        {
            "model_type": "mistral",
            "tie_word_embeddings": True,
            "sliding_window": None,
            "rope_scaling": {"type": "linear", "factor": 3},
        },
    ],
)
def test_a_transformers_model_is_written_with_its_adapter_merged(changes, tmp_path):
    ours = load(tiny.write_llama(tmp_path / "llama", **changes))
    ours.enable_lora(rank=2)
    ours.add_tokens(["<|tool|>", "<|done|>"])
    theirs = reopened(tiny.stir_adapter(ours), tmp_path / "preset")
    peers.assert_same_logits(theirs, ours)
    text = "<|start|>the cat<|tool|> sat<|end|>"
    assert peers.prompt_ids(theirs, text) == ours.tokenizer.encode(text)


def test_a_quantized_model_with_dora_is_written_as_floats(tmp_path):
    ours = load(tiny.write_llama(tmp_path / "llama"))
    ours.quantize("nf4")
    ours.enable_lora(rank=2, use_dora=True)
    peers.assert_same_logits(reopened(tiny.stir_adapter(ours), tmp_path / "preset"), ours)


def test_both_generate_the_same_text_and_keras_nlp_can_train_the_result(gpt2, tmp_path):
    ours = load(gpt2)
    theirs = reopened(ours, tmp_path / "preset")
    theirs.compile(sampler="greedy")
    reply = ours.generate("the cat sat", max_length=12)
    assert reply
    assert theirs.generate("the cat sat", max_length=12) == "the cat sat" + reply
    losses = theirs.fit(["the cat sat", "a dog ran"], batch_size=2, epochs=2, shuffle=False)
    assert losses.history["loss"][1] < losses.history["loss"][0]
    peers.assert_same_logits(load(theirs), theirs)
