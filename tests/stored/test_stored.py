"""What was stored under each format version opens, and goes on to the same end."""

import json
import re
import shutil

import keras
import pytest

import kerasft
from kerasft.cli import main
from kerasft.data import cache
from kerasft.formats import checkpoints
from kerasft.recipes import folder as run_folder
from kerasft.training import reference_scores
from tests import snippets, tiny
from tests.small_run import learned
from tests.stored import write


def each_version(*kinds):
    names = [f"{kind}-{n + 1}" for kind in kinds for n in range(write.VERSIONS[kind])]
    return pytest.mark.parametrize("stored", names, indirect=True)


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write.write_inputs(tmp_path)
    return shutil.copytree(write.HERE / request.param, tmp_path / "run")


def expected(folder, name="loss", within=1e-4):
    return pytest.approx(json.loads((folder / "expected.json").read_text())[name], abs=within)


@each_version("run")
def test_a_stored_run_opens_and_resumes(stored, caplog):
    settings = stored / "run.yaml"
    settings.write_text(settings.read_text().replace("FOLDER", str(stored.parent)))
    assert kerasft.CausalLM.from_preset(stored / "checkpoints" / "1").backbone.lora.rank == 2
    assert main([*write.WORDS, "--output-dir=run"]) == 0
    assert "Resuming after step 1" in caplog.text
    assert learned(stored)[-1]["val_loss"] == expected(stored, "val_loss")


@pytest.mark.slow
@each_version("int8", "all_in_8bit")
def test_a_stored_run_in_8_bits_goes_on_with_its_own_scales(stored, caplog, request):
    settings, kind = stored / "run.yaml", request.node.callspec.id.partition("-")[0]
    settings.write_text(settings.read_text().replace("FOLDER", str(stored.parent)))
    assert main([*write.RUNS[kind], "--output-dir=run"]) == 0
    assert "Resuming after step 1" in caplog.text
    # Another processor may round a few of the updates the other way.
    wanted = expected(stored, "val_loss", 1e-4 if kind == "int8" else 2e-3)
    assert learned(stored)[-1]["val_loss"] == wanted
    adapter, checkpoint = map(
        kerasft.CausalLM.from_preset, (stored / "model", stored / "checkpoints/3")
    )
    assert write.loss_of(adapter) == pytest.approx(write.loss_of(checkpoint), abs=1e-5)


@each_version("keras")
def test_a_stored_keras_file_opens_and_trains_on(stored):
    model = keras.saving.load_model(stored / "model.keras")
    assert write.loss_of(model) == expected(stored)
    model.fit(write.data_for(model), verbose=0)
    assert write.loss_of(model) == expected(stored, "after_an_epoch")


@each_version("adapter")
def test_a_stored_adapter_opens_on_its_quantized_base(stored):
    assert write.loss_of(kerasft.CausalLM.from_preset(stored)) == expected(stored)


@each_version("reference")
def test_a_stored_adapter_is_scored_against_its_reference(stored):
    assert write.preference_loss_of(kerasft.CausalLM.from_preset(stored)) == expected(stored)


@each_version("classifier")
def test_a_stored_classifier_keeps_its_labels(stored):
    model = kerasft.TextClassifier.from_preset(stored)
    assert list(model.class_names) == ["cat", "mat"]
    assert model.predict(["the cat"])[0].tolist() == expected(stored, "logits")


@each_version("checksums")
def test_a_stored_adapter_knows_its_base(stored, tmp_path):
    assert write.loss_of(kerasft.CausalLM.from_preset(stored)) == expected(stored)
    base = tmp_path / "base"
    tiny.write_tensors(base, {name: -values for name, values in tiny.read_tensors(base).items()})
    with pytest.raises(kerasft.InputError, match="was trained on other weights"):
        kerasft.CausalLM.from_preset(stored)


@each_version("preset")
def test_a_stored_preset_opens_with_its_template_and_context(stored):
    model = kerasft.CausalLM.from_preset(stored)
    assert (model.tokenizer.chat_template, model.tokenizer.context_length) == (tiny.CHATML, 96)
    assert write.loss_of(model) == expected(stored)


@each_version("stream")
def test_a_stored_streams_state_leads_to_the_same_rows(stored):
    fingerprint, steps = write.stream_steps()
    steps.set_state(json.loads((stored / "state.json").read_text()))
    found = {"fingerprint": fingerprint, "next": write.tokens_in(next(steps))}
    assert found == json.loads((stored / "expected.json").read_text())


@each_version("scores")
def test_stored_scores_are_compared(stored, capsys):
    assert main(["compare", str(stored), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["scores"]
    assert found == json.loads((stored / "expected.json").read_text())


def test_the_manual_gives_each_formats_version():
    page = (snippets.ROOT / "docs" / "formats.md").read_text()
    assert dict(re.findall(r"^\| ([^|]+) \| (\d+) \|", page, re.M)) == {
        "A run folder": str(run_folder.FORMAT_VERSION),
        "A checkpoint": str(checkpoints.FORMAT_VERSION),
        "A `.keras` file": str(write.VERSIONS["keras"]),
        "`base_quantization.json`": str(write.VERSIONS["adapter"]),
        "`base_checksums.json`": str(write.VERSIONS["checksums"]),
        "`reference/`": str(write.VERSIONS["reference"]),
        "`kerasft.json`": str(write.VERSIONS["preset"]),
        "`scores.jsonl`": str(write.VERSIONS["scores"]),
        "Tokens": str(cache.FORMAT_VERSION),
        "A reference's scores": str(reference_scores.FORMAT_VERSION),
    }
