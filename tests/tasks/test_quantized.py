import json
import shutil

import jax
import keras
import ml_dtypes
import numpy as np
import pytest

import kerasft
from kerasft.backbones import inputs
from kerasft.callbacks import Checkpoint
from kerasft.saving import loading
from tests import small_run, tiny
from tests.sampling import sampled

IDS = tiny.token_ids(8, 16)
load = kerasft.CausalLM.from_preset
both = pytest.mark.parametrize("name", ["int8", "nf4"])


def losses(model, **options):
    model.compile(keras.optimizers.SGD(0.1), **options)
    return model.fit(IDS, epochs=3, verbose=0).history["loss"]


@pytest.mark.slow
@both
@pytest.mark.parametrize("family", sampled(["llama", "gpt2"], ["llama"]), indirect=True)
def test_codes_train_and_generate_as_the_floats_that_they_stand_for(name, family, tmp_path, caplog):
    model = load(family, quantize=name)
    model.export_to_transformers(tmp_path)
    assert {tensor.dtype.name for tensor in tiny.read_tensors(tmp_path).values()} == {"float32"}
    floats, before = load(tmp_path), tiny.snapshot(model.weights)
    assert 1e-3 < np.abs(load(family)(IDS) - floats(IDS)).max() < {"int8": 0.2, "nf4": 3}[name]
    assert model.count_params() == floats.count_params()
    floats.enable_lora(16)
    assert losses(model) == pytest.approx(losses(floats), abs=1e-5)
    assert "cannot learn, so a LoRA adapter of rank 16" in caplog.text
    assert model.generate([5, 6], max_new_tokens=9) == floats.generate([5, 6], max_new_tokens=9)
    np.testing.assert_equal(
        {k: v for k, v in tiny.snapshot(model.weights).items() if k in before}, before
    )


@both
@pytest.mark.parametrize("mesh", [{"fsdp": 8}, {"fsdp": 2, "tensor": 2, "sequence": 2}], ids=str)
@pytest.mark.slow
def test_codes_and_scales_are_sharded_and_learn_what_one_device_does(name, mesh, tmp_path):
    folder = tiny.write_llama(tmp_path, intermediate_size=128)
    one = load(folder, quantize=name)
    expected = losses(one)
    keras.distribution.set_distribution(kerasft.distribute(**mesh))
    model = load(folder, quantize=name)
    for weight, whole in zip(
        model.weights, (w for w in one.weights if "lora" not in w.key), strict=True
    ):
        np.testing.assert_array_equal(weight.numpy(), whole.numpy())
        if weight.quantization or weight.name == "scales":
            pieces = weight.value.size // weight.value.addressable_shards[0].data.size
            assert pieces >= (8 if weight.name == "kernel" else 4), weight.key
    assert losses(model) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@both
@pytest.mark.parametrize("keep", [False, True])
def test_the_backward_pass_keeps_no_decoded_matrix(name, keep, llama):
    model = load(llama, quantize=name)
    model.enable_lora(2)
    backbone, rows = model.backbone, inputs.as_batch(IDS[:1, :5], model.backbone.spec)

    def hidden(trainable):
        return backbone.hidden(backbone.scope(backbone.values() | trainable), rows, keep)[0]

    kept = jax.tree.leaves(jax.vjp(hidden, {w.key: w.value for w in model.trainable_weights})[1])
    shapes = {layer.kernel.full_shape for layer in backbone.projections()}
    assert any(x.dtype == backbone.scheme.dtype for x in kept)
    assert not [x.shape for x in kept if x.dtype == "float32" and x.shape in shapes]


@both
def test_set_weights_fits_whether_the_codes_or_the_adapter_came_first(name, gpt2):
    loaded, before, after = load(gpt2, quantize=name), load(gpt2), load(gpt2)
    before.quantize(name)
    for model in loaded, before, after:
        model.enable_lora(2)
    after.quantize(name)
    for weight in loaded.trainable_weights:
        weight.assign(np.random.default_rng(0).normal(size=weight.shape))
    for model in before, after:
        model.set_weights(loaded.get_weights())
        np.testing.assert_equal(tiny.snapshot(model.weights), tiny.snapshot(loaded.weights))


@pytest.mark.slow
@both
def test_quantizing_in_place_is_as_quantizing_on_loading(name, llama, tmp_path):
    model, expected = load(llama), load(llama, quantize=name)
    model(IDS)
    model.quantize(name)
    np.testing.assert_array_equal(model(IDS), expected(IDS))
    assert model.origin == expected.origin
    model.trainable = True
    assert not [w for w in model.trainable_weights if w.name in ("kernel", "scales")]
    losses(model)
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        keras.saving.load_model(tmp_path / "model.keras")(IDS), model(IDS)
    )


def test_an_adapter_is_loaded_on_the_base_that_it_was_trained_on(llama, tmp_path, caplog):
    losses(model := load(llama, load_in_4bit=True))
    model.export_to_peft(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())[
        "base_model_name_or_path"
    ] == str(llama)
    np.testing.assert_array_equal(load(tmp_path)(IDS), model(IDS))
    assert "quantized to nf4, as it was in training" in caplog.text
    for options, name in [
        ({"quantize": False}, None),
        ({"load_in_4bit": False}, None),
        ({"load_in_8bit": False}, "nf4"),
        ({"load_in_8bit": True}, "int8"),
    ]:
        assert load(tmp_path, **options).quantization == name


@pytest.mark.slow
@pytest.mark.parametrize("changed", [False, True], ids=["as-loaded", "changed"])
def test_a_checkpoint_holds_codes_only_if_its_base_could_not_give_them(changed, llama, tmp_path):
    model, data = small_run.new(llama)
    kernel = model.backbone.blocks.mlp.up.kernel
    kernel.assign(kernel.value * (1 + changed))
    model.quantize("nf4")
    model.fit(data, callbacks=[Checkpoint(tmp_path)], verbose=0)
    record = (tmp_path / "checkpoints/4/record/record.json").read_text()
    assert ('"weights/blocks/mlp/up/kernel"' in record) == changed
    assert '"weights/blocks/mlp/down/' not in record
    np.testing.assert_array_equal(load(tmp_path)(IDS), model(IDS))
    if changed:
        with pytest.raises(kerasft.InputError, match="up/kernel only in nf4"):
            load(tmp_path, quantize=False)
    else:
        original = load(tmp_path, quantize=False).backbone.blocks.mlp.up.kernel
        np.testing.assert_array_equal(original, load(llama).backbone.blocks.mlp.up.kernel)


@pytest.mark.parametrize("lora", [False, True])
def test_a_checkpoint_of_floats_can_be_loaded_as_codes(lora, llama, tmp_path):
    model = small_run.train(llama, Checkpoint(tmp_path), epochs=1, lora=lora)
    model.quantize("int8")
    np.testing.assert_array_equal(load(tmp_path, quantize="int8")(IDS), model(IDS))


@pytest.mark.slow
def test_a_run_with_a_scale_for_each_output_resumes_with_those(llama, tmp_path):
    def run(*callbacks, by_output):
        model, data = small_run.new(llama)
        model.quantize("int8")
        if by_output:
            loading.quantize_by_output(model.backbone, model.origin)
        model.compile(keras.optimizers.AdamW(0.01))
        model.fit(data, callbacks=callbacks, verbose=0)
        return tiny.snapshot(model.weights)

    with pytest.raises(RuntimeError, match="crashed"):
        run(Checkpoint(tmp_path, every_steps=1), small_run.At(3, small_run.crash), by_output=True)
    found = run(Checkpoint(tmp_path), by_output=False)
    np.testing.assert_equal(found, run(by_output=True))
    assert found["blocks/mlp/down/scales"].shape == (2, 1, 48)


def test_a_quantized_run_notices_another_base_or_quantization(llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    model, data = small_run.new(base)
    model.quantize("int8")
    model.fit(data, callbacks=[Checkpoint(tmp_path / "run")], verbose=0)
    with pytest.raises(kerasft.InputError, match="quantize was int8-g32, and is now None"):
        small_run.train(base, Checkpoint(tmp_path / "run"))
    tensors = tiny.read_tensors(base)
    tiny.write_tensors(base, {k: v * (1 + ("1.mlp.up" in k)) for k, v in tensors.items()})
    with pytest.raises(kerasft.InputError, match="up/kernel in .* has changed"):
        load(tmp_path / "run")


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda m: load(m, quantize="int4"), "int8 or nf4. Received: 'int4'"),
        (lambda m: load(m, quantize=True), "int8 or nf4. Received: True"),
        (lambda m: load(m, load_in_8bit=True, load_in_4bit=True), "only one of"),
        (lambda m: load(m, quantize="nf4", load_in_8bit=True), "only one of"),
        (lambda m: load(m, quantize="nf4").quantize("int8"), "in nf4 already"),
        (lambda m: load(m, quantize="nf4").enable_lora(2, modules_to_save="up_proj"), "up_proj"),
    ],
)
def test_mistakes_are_named(mistake, complaint, llama):
    with pytest.raises(kerasft.InputError, match=complaint):
        mistake(llama)


@pytest.mark.parametrize("stored", [np.float32, ml_dtypes.bfloat16])
def test_codes_of_rounded_weights_come_back_as_they_were(stored, tmp_path):
    base = tiny.write_llama(tmp_path / "base")
    tiny.write_tensors(base, {k: v.astype(stored) for k, v in tiny.read_tensors(base).items()})
    model = load(base, dtype="bfloat16")
    model.quantize("nf4")
    model.enable_lora(2)
    model.export_to_peft(tmp_path / "adapter")
    assert (tmp_path / "adapter/base").exists() == (stored is np.float32)
    np.testing.assert_array_equal(load(tmp_path / "adapter", dtype="bfloat16")(IDS), model(IDS))


@pytest.mark.parametrize("part", ["kernel", "scales"])
def test_codes_and_scales_are_saved_together(part, llama, tmp_path):
    model, data = small_run.new(llama)
    model.quantize("int8")
    weight = getattr(model.backbone.blocks.mlp.up, part)
    weight.assign(weight.value[::-1])
    model.fit(data, callbacks=[Checkpoint(tmp_path / "run")], verbose=0)
    model.export_to_peft(tmp_path / "adapter")
    for name in "run", "adapter":
        np.testing.assert_allclose(load(tmp_path / name)(IDS), model(IDS), atol=1e-5)


@pytest.mark.slow
def test_quantizing_a_compiled_model_asks_for_another_compile(llama, tmp_path):
    losses(model := load(llama))
    model.quantize("int8")
    with pytest.raises(kerasft.InputError, match="needs an optimizer"):
        model.fit(IDS)
    model.save(tmp_path / "model.keras")
    again = keras.saving.load_model(tmp_path / "model.keras")
    assert again.evaluate(IDS, verbose=0) == model.evaluate(IDS, verbose=0)
