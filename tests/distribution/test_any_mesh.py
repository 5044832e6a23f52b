"""Awkward sizes, and everything but the update itself, on several devices against one."""

import dataclasses
import json

import jax
import keras
import numpy as np
import pytest

import kerasft
from kerasft.planning import hardware, machine
from tests import tiny
from tests.sampling import sampled


def on(mesh, source, **options):
    keras.distribution.set_distribution(mesh and kerasft.distribute(**mesh))
    return kerasft.CausalLM.from_preset(source, **options)


ONE = {"devices": jax.devices()[:1]}


def trained(model, batch_size):
    """Fourteen rows, so that the last batch is short."""
    data = kerasft.load_dataset(
        tiny.pairs(14), model.tokenizer, batch_size=batch_size, packing=False
    )
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5))
    history = model.fit(data, validation_data=data, verbose=0).history
    return {name: values[0] for name, values in history.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch_size", "mesh"), [(1, "fsdp=1,tensor=1,sequence=8"), (3, None), (13, None)]
)
def test_any_batch_size_trains_with_no_mesh_given(llama, batch_size, mesh, caplog):
    expected = trained(on(ONE, llama), batch_size)
    assert trained(on(None, llama), batch_size) == pytest.approx(expected, abs=1e-5)
    assert f"per device: mesh data=1,{mesh or ''}" in caplog.text


@pytest.mark.parametrize("kv_heads", sampled([1, 3], [3]))
@pytest.mark.slow
def test_heads_that_the_tensor_axis_does_not_divide_train(llama, tmp_path, kv_heads):
    config = json.loads((llama / "config.json").read_text()) | {"num_key_value_heads": kv_heads}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tiny.write_tokenizer(tmp_path)
    found, expected = (
        trained(on(m, tmp_path, load_weights=False), 8) for m in ({"tensor": 2}, ONE)
    )
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "mesh",
    [{"fsdp": 2, "tensor": 2, "sequence": 2}, {"data": 2, "tensor": 4}, {"sequence": 8}],
    ids=str,
)
@pytest.mark.slow
@pytest.mark.parametrize("family", sampled(["llama", "gpt2"], ["llama"]), indirect=True)
def test_logits_and_replies_are_the_same(family, mesh):
    ids, prompts = tiny.token_ids(3, 21), [[5, 6, 7], [8] * 30, [9], [4, 4]]
    (logits, replies), expected = (
        (np.asarray(model(ids)), model.generate(prompts, max_new_tokens=8))
        for model in (on(each, family) for each in (mesh, ONE))
    )
    np.testing.assert_allclose(logits, expected[0], atol=1e-5)
    assert replies == expected[1]


@pytest.mark.slow
def test_the_mesh_follows_the_data_and_the_optimizer_follows_the_weights(llama, monkeypatch):
    def run(model):
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9))
        meshes, replies = [], []
        for rows, length in (64, 8), (1, 256):
            model.fit(tiny.token_ids(rows, length), batch_size=rows, verbose=0)
            meshes.append(model.backbone.distribution.shape)
            replies.append(model.generate([5, 6], max_new_tokens=3))
        return meshes, replies, tiny.snapshot(model.weights)

    _, *expected = run(on(ONE, llama))
    slow_links = dataclasses.replace(hardware.CHIPS["t4"], devices=8, link=1e11)
    monkeypatch.setattr(machine, "this_machine", lambda *_: slow_links)
    meshes, replies, weights = run(model := on(None, llama, dtype="float32"))
    assert meshes[0] != meshes[1]
    assert replies == expected[0]
    for path, values in weights.items():
        np.testing.assert_allclose(values, expected[1][path], atol=1e-5)
    slots = [slot.value.sharding for slot in model.optimizer.variables if slot.shape]
    assert slots == [weight.value.sharding for weight in model.weights]


def test_a_mesh_that_does_not_divide_the_weights_is_reported(llama, caplog):
    on({"devices": jax.devices()[:5]}, llama)
    assert "each device holds 100% of them" in caplog.text


@pytest.mark.parametrize("rule", [("fsdp", None), (None, None, None)])
def test_a_rule_that_cannot_hold_names_the_weight(llama, rule):
    keras.distribution.set_distribution(distribution := kerasft.distribute())
    distribution.layout_map["head/table"] = rule
    with pytest.raises(kerasft.InputError, match=r"head/table, of shape \[301, 48\]"):
        kerasft.CausalLM.from_preset(llama)
