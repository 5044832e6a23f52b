"""The ways in which a step saves memory change nothing that it learns."""

from dataclasses import replace

import jax
import keras
import ml_dtypes
import numpy as np
import pytest

import kerasft
from kerasft.cli import main
from kerasft.planning import hardware, search
from tests import shapes, small_run, tiny

IDS = tiny.token_ids(4, 37)
load = kerasft.CausalLM.from_preset


def learned(model, *callbacks):
    model.compile(keras.optimizers.SGD(0.5))
    losses = model.fit(IDS, epochs=2, callbacks=callbacks, verbose=0).history["loss"]
    return losses, tiny.snapshot(model.weights)


def assert_close(found, expected):
    assert found[0] == pytest.approx(expected[0], rel=1e-5)
    for name, value in expected[1].items():
        np.testing.assert_allclose(found[1][name], value, atol=2e-5, err_msg=name)


def released_in_bfloat16(folder, declared):
    """But for one matrix, which that type cannot hold."""
    tensors = tiny.read_tensors(tiny.write_llama(folder, torch_dtype=declared))
    narrow = {k: v.astype(ml_dtypes.bfloat16) for k, v in tensors.items() if "1.mlp.up" not in k}
    tiny.write_tensors(folder, tensors | narrow)
    return folder


@pytest.mark.slow
def test_a_frozen_base_is_held_as_released_while_it_trains_an_adapter(tmp_path):
    results, held = [], []

    def look(model):
        mlp = model.backbone.blocks.mlp
        held.append([mlp.up.kernel.dtype, mlp.down.kernel.dtype])
        model.save(tmp_path / "during.keras")
        model.export_to_transformers(tmp_path / f"during-{len(held)}")

    for declared in "bfloat16", "float32":
        model = load(released_in_bfloat16(tmp_path / declared, declared))
        model.enable_lora(2)
        results.append(learned(model, small_run.At(2, look)))
        assert {weight.dtype for weight in model.weights} == {"float32"}
        saved = keras.saving.load_model(tmp_path / "during.keras")
        np.testing.assert_equal(tiny.snapshot(saved.weights), results[-1][1])
        np.testing.assert_allclose(
            load(tmp_path / f"during-{len(held)}")(IDS), model(IDS), atol=1e-5
        )
    assert held == [["float32", "bfloat16"], ["float32", "float32"]]
    assert_close(*results)


@pytest.mark.slow
def test_the_command_gives_the_same_adapter_from_a_narrow_base(tmp_path, chats_file):
    for name in "bfloat16", "float32":
        model = released_in_bfloat16(tmp_path / name, name)
        flags = f"--model={model}", f"--data={chats_file}", "--lora-r=2", "--max-steps=2"
        assert main(["sft", *flags, "--samples=1", f"--output-dir={tmp_path / name}-run"]) == 0
    found, expected = (load(tmp_path / f"{name}-run") for name in ("bfloat16", "float32"))
    np.testing.assert_allclose(found(IDS), expected(IDS), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"fsdp": 2, "tensor": 2, "sequence": 2}], ids=str)
def test_mlps_in_tiles_and_sums_in_place_learn_what_whole_rows_do(mesh, llama, monkeypatch):
    expected, splits = learned(load(llama)), search._splits
    lean = {"mlp_tiles": 3, "keep_products": False}
    monkeypatch.setattr(
        search, "_splits", lambda *a: (replace(s, **lean) for s in splits(*a) if s.rows == 1)
    )
    keras.distribution.set_distribution(kerasft.distribute(**mesh))
    assert_close(learned(load(llama)), expected)


@pytest.mark.slow
def test_offloaded_activations_come_back_for_the_backward_pass(llama, monkeypatch):
    expected, splits = learned(load(llama)), search._splits
    monkeypatch.setattr(
        search, "_splits", lambda *a: (replace(s, offloads=True) for s in splits(*a))
    )
    keras.distribution.set_distribution(kerasft.distribute(devices=jax.devices()[:1]))
    assert_close(learned(load(llama)), expected)


def test_a_plan_tiles_and_offloads_only_where_nothing_else_fits():
    h100 = hardware.named("h100", 1, None)
    usual, long = (
        shapes.planned("Llama-3-8B", h100, length, batch_size=1, lora_r=16)[2]
        for length in (65536, 262144)
    )
    assert (usual.fits, usual.split.mlp_tiles, usual.offloaded_bytes) == (True, 1, 0)
    assert long.fits
    assert long.split.mlp_tiles > 1
    assert long.offloaded_bytes == 32 * 262144 * 4096 * 2
