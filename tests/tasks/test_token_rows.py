"""Added and untrained tokens learn under LoRA, and go wherever the adapter goes."""

import jax
import keras
import numpy as np
import pytest

import kerasft
from tests import tiny

MARKERS = ["<|input|>", "<|response|>"]
# The first and the last rows of the vocabulary, and so on different devices.
IDS = np.array([[0, 293, 30, 294, 3, 31, 300, 1]])
ROWS = [{"input_ids": IDS[0].tolist()}]


def marked(folder, more=()):
    model = kerasft.CausalLM.from_preset(folder)
    model.add_tokens([*MARKERS, "<|end|>", *more])
    model.enable_lora(2)
    return model


def step(model, rows=ROWS, epochs=1):
    model.compile(keras.optimizers.SGD(0.5))
    data = kerasft.load_dataset(rows, model.tokenizer)
    return model.fit(data, epochs=epochs, verbose=0).history["loss"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh",
    [pytest.param({}, marks=pytest.mark.exhaustive), {"fsdp": 2, "tensor": 2, "sequence": 2}],
    ids=["1", "8"],
)
def test_the_rows_get_the_update_of_full_tuning_and_no_others_do(family, tmp_path, mesh):
    full = kerasft.CausalLM.from_preset(family)
    step(full)
    keras.distribution.set_distribution(
        kerasft.distribute(**mesh, devices=jax.devices()[: 8 if mesh else 1])
    )
    model = marked(family)
    step(model)
    model.export_to_transformers(tmp_path)
    before, after = tiny.read_tensors(family), tiny.read_tensors(tmp_path)
    tables = [w for w in full.weights if w.axes[0] == "vocabulary"]
    for weight in tables:
        name = f"{full.backbone.family.modules[weight.key.partition('/')[0]]}.weight"
        assert np.flatnonzero((after[name] != before[name]).any(1)).tolist() == [3, 293, 294]
        expected = weight.numpy()[[3, 293, 294]]
        np.testing.assert_allclose(after[name][[3, 293, 294]], expected, atol=1e-5)


@pytest.mark.slow
def test_trained_rows_come_back_from_every_format(family, tmp_path):
    model = marked(family, [f"<|{n}|>" for n in range(9)])
    assert model.backbone.spec.vocabulary_size == 304
    model.compile(keras.optimizers.SGD(0.5))
    data = kerasft.load_dataset(ROWS, model.tokenizer)
    model.fit(data, epochs=2, verbose=0, callbacks=[kerasft.callbacks.Checkpoint(tmp_path / "run")])
    model.export_to_peft(tmp_path / "adapter")
    model.export_to_transformers(tmp_path / "merged")
    model.save(tmp_path / "model.keras")
    copies = [kerasft.CausalLM.from_preset(tmp_path / n) for n in ("run", "adapter", "merged")]
    for copy in *copies, keras.saving.load_model(tmp_path / "model.keras"):
        np.testing.assert_allclose(copy(IDS), model(IDS), atol=1e-4)
        assert copy.tokenizer.encode("<|8|>") == [0, 303]
    assert step(copies[1], epochs=2) == pytest.approx(step(model, epochs=2), abs=1e-5)


def test_tokens_may_come_from_a_generator(llama):
    model = kerasft.CausalLM.from_preset(llama)
    size = model.tokenizer.vocabulary_size
    model.add_tokens(f"<|mark_{number}|>" for number in range(2))
    assert model.tokenizer.encode("<|mark_1|>")[-1] == size + 1


def test_tokens_may_be_added_after_the_adapter(gpt2):
    model = marked(gpt2)
    step(model)
    before = model(IDS)
    model.add_tokens(["<|start|>"])
    assert model.backbone.lora.token_ids == (293, 294, 3, 2)
    np.testing.assert_allclose(model(IDS), before, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "token", "value", "expected"),
    [
        ("model.embed_tokens", 2, "zero", (2,)),
        ("lm_head", 3, "twin", (3,)),
        # It is never a target, so its row in the head does not matter.
        ("lm_head", 2, "twin", ()),
    ],
)
def test_a_marker_that_the_base_never_learned_is_found(tmp_path, name, token, value, expected):
    tensors = tiny.read_tensors(tiny.write_llama(tmp_path))
    tensors[f"{name}.weight"][token] = tensors[f"{name}.weight"][300] * (value == "twin")
    tiny.write_tensors(tmp_path, tensors)
    model = kerasft.CausalLM.from_preset(tmp_path)
    model.enable_lora(2)
    step(model, tiny.chats(2))
    assert model.backbone.lora.token_ids == expected


def test_a_later_fit_does_not_leave_such_a_marker_frozen(tmp_path):
    tensors = tiny.read_tensors(tiny.write_llama(tmp_path))
    tensors["lm_head.weight"][3] = 0
    tiny.write_tensors(tmp_path, tensors)
    model = kerasft.CausalLM.from_preset(tmp_path)
    model.enable_lora(2)
    step(model, [{"text": "the cat"}])
    with pytest.raises(kerasft.InputError, match=r"never learned <\|end\|>.*new optimizer"):
        model.fit(kerasft.load_dataset(tiny.chats(2), model.tokenizer), verbose=0)
