import json

import keras
import numpy as np
import pytest

import kerasft
from kerasft.callbacks import Checkpoint
from kerasft.cli import main
from kerasft.optimizers import catalogue
from kerasft.planning import advice, hardware
from tests import shapes, small_run, tiny
from tests.sampling import sampled

IDS = tiny.token_ids(8, 16)
load = kerasft.CausalLM.from_preset
slow = pytest.mark.slow


def trained(model, optimizer="adamw_8bit", rate=2e-4, epochs=4, callbacks=(), **options):
    """The default rate moves a weight by a tenth of a level, which the nearest level would undo."""
    model.compile(catalogue.build(optimizer, rate, options.pop("decay", 0.0), 1.0))
    options |= {"batch_size": 2, "gradient_accumulation_steps": 2, "packing": False}
    data = kerasft.load_dataset(tiny.pairs(8), model.tokenizer, **options)
    return model.fit(data, epochs=epochs, callbacks=callbacks, verbose=0).history["loss"]


def as_floats(model, folder):
    model.export_to_transformers(folder)
    return load(folder)


@slow
@pytest.mark.parametrize(
    "optimizer",
    [
        "adamw_8bit",
        *(pytest.param(n, marks=pytest.mark.exhaustive) for n in ("lion", "adafactor", "muon")),
    ],
)
def test_it_learns_what_floats_do_from_steps_smaller_than_a_level(optimizer, llama, tmp_path):
    model = load(llama, train_in_8bit=True)
    floats = as_floats(model, tmp_path / "before")
    found, expected = (trained(each, optimizer, epochs=12) for each in (model, floats))
    assert found[0] - found[-1] == pytest.approx(expected[0] - expected[-1], rel=0.1)
    assert expected[0] - expected[-1] > 0.1
    assert {w.dtype for w in model.weights if w.name in ("kernel", "table")} == {"int8"}
    assert model.count_params() == floats.count_params()

    after = as_floats(model, tmp_path / "after")
    assert {x.dtype.name for x in tiny.read_tensors(tmp_path / "after").values()} == {"float32"}
    np.testing.assert_allclose(after(IDS), model(IDS), atol=1e-5)
    assert after.generate([5, 6], max_new_tokens=9) == model.generate([5, 6], max_new_tokens=9)


@slow
def test_weight_decay_shrinks_the_weights_once(llama, tmp_path):
    model = load(llama, train_in_8bit=True)
    floats = as_floats(model, tmp_path)
    sizes = []
    for each in model, floats:
        trained(each, decay=200.0)
        sizes.append(np.abs(each.backbone.blocks.mlp.up.kernel.floats()).mean())
    assert sizes[0] == pytest.approx(sizes[1], rel=0.01)
    assert sizes[1] < 0.8 * np.abs(load(llama).backbone.blocks.mlp.up.kernel).mean()


@slow
@pytest.mark.parametrize(
    "mesh",
    sampled(
        [mixed := {"fsdp": 2, "tensor": 2, "sequence": 2}, {"fsdp": 8}, {"data": 8, "fsdp": 1}],
        [mixed],
    ),
    ids=str,
)
def test_a_mesh_learns_what_one_device_does(mesh, tmp_path):
    source = tiny.write_llama(tmp_path, intermediate_size=128, tie_word_embeddings=True)
    expected = trained(load(source, train_in_8bit=True))
    keras.distribution.set_distribution(kerasft.distribute(**mesh))
    model = load(source, train_in_8bit=True)
    assert trained(model) == pytest.approx(expected, abs=0.01)
    assert expected[0] - expected[-1] > 0.05
    codes = model.backbone.blocks.mlp.up.kernel.value
    assert codes.size // codes.addressable_shards[0].data.size == 8 // mesh.get("data", 1)


@slow
def test_a_broken_run_resumes_bit_for_bit_and_opens_as_it_was_trained(gpt2, tmp_path, caplog):
    def run(*callbacks):
        trained(model := load(gpt2, train_in_8bit=True), epochs=3, callbacks=callbacks)
        return model

    unbroken = run()
    with pytest.raises(RuntimeError, match="crashed"):
        run(Checkpoint(tmp_path / "run", every_steps=1), small_run.At(4, small_run.crash))
    resumed = run(Checkpoint(tmp_path / "run"))
    assert "Resuming after step 3" in caplog.text
    resumed.save(tmp_path / "model.keras")
    for found in resumed, load(tmp_path / "run"), keras.saving.load_model(tmp_path / "model.keras"):
        np.testing.assert_equal(tiny.snapshot(found.weights), tiny.snapshot(unbroken.weights))
    floats = load(tmp_path / "run", quantize=False)
    assert floats.quantization is None
    np.testing.assert_allclose(floats(IDS), unbroken(IDS), atol=1e-5)
    floats.quantize("nf4")
    frozen = load(tmp_path / "run", load_in_4bit=True)
    np.testing.assert_array_equal(frozen(IDS), floats(IDS))
    assert load(tmp_path / "run", load_in_8bit=True).backbone.needs_adapter


def test_added_tokens_get_rows_in_8_bits(llama, tmp_path):
    model = load(llama, train_in_8bit=True)
    before = model(IDS)
    model.add_tokens([f"<|{number}|>" for number in range(40)])
    logits = model(IDS)
    assert logits.shape[-1] >= before.shape[-1] + 30
    np.testing.assert_allclose(logits[..., : before.shape[-1]], before, atol=0.05)
    np.testing.assert_allclose(as_floats(model, tmp_path)(IDS), logits, atol=1e-5)


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda model: model.enable_lora(2), "takes no adapter.*load_in_8bit"),
        (lambda model: model.compile(keras.optimizers.AdamW()), "AdamW cannot update.*AdamW8bit"),
        (lambda model: model.compile(kerasft.optimizers.Lion(clipnorm=1.0)), "clipnorm needs"),
        (lambda model: model.quantize("nf4"), "already"),
    ],
)
def test_mistakes_are_named(mistake, complaint, llama):
    with pytest.raises(kerasft.InputError, match=complaint):
        mistake(load(llama, train_in_8bit=True))


def test_all_of_gemma_7b_fits_a_v3_8_with_half_to_spare_and_the_plan_suggests_it(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(shapes.CONFIGS["Gemma-7B"]))
    flags = "--hardware=tpu-v3-8", "--max-length=4096", "--device-memory=8GiB", "--json"
    assert main(["plan", f"--model={tmp_path}", *flags, "--train-in-8bit"]) == 0
    target = hardware.named("tpu-v3-8", None, None)
    assert json.loads(capsys.readouterr().out)["bytes_per_device"] < target.memory / 2

    floats = shapes.planned("Gemma-7B", target, 4096, batch_size=8)[2]
    assert not floats.fits
    remedies = {r.changes[0].flags: r.plan for r in advice.remedies(floats.work, target)}
    held = 8 * sum(remedies["--train-in-8bit"].memory[:3])
    assert held < 5 * sum(tensor.size for tensor in floats.work.tensors)
