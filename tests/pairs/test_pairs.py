"""Every pair of features trains as it does unbroken on one device, or is refused beforehand."""

import functools
import json
import math
import re

import jax
import keras
import pytest

import kerasft
from kerasft.cli import main
from kerasft.families import ENCODER_DECODERS
from tests import tiny, tiny_t5
from tests.family_configs import CONFIGS
from tests.pairs import design
from tests.small_run import learned

RUNS = design.runs()
SAMPLE = design.sample(RUNS)
# While the model is still its own reference. IPO's is 1 / (2 beta), squared.
FIRST_LOSSES = {"dpo": math.log(2), "ipo": 25.0, "kto": 0.5}


def write_model(family, folder, weights):
    folder.mkdir()
    if family in ENCODER_DECODERS:
        tiny_t5.write(folder, gated=family == "mt5", model_type=family)
        if not weights:
            (folder / "model.safetensors").unlink()
        return folder
    (folder / "config.json").write_text(json.dumps(CONFIGS[family] | {"initializer_range": 0.1}))
    tiny.write_tokenizer(folder)
    if not weights:
        return folder
    model = kerasft.CausalLM.from_preset(folder, load_weights=False)
    model.export_to_transformers(folder / "drawn")
    return folder / "drawn"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def model(family, weights):
        return write_model(family, tmp_path_factory.mktemp(family) / "model", weights)

    return model


def command(row, model, folder):
    _, objective, quantization, adapter, *_ = row
    texts = [{"text": pair["completion"]} for pair in tiny.pairs(6)]
    rows = {"sft": tiny.pairs(6), "pretrain": texts, "scratch": texts, "kto": tiny.labelled(6)}
    data = tiny.write_rows(folder / "data.jsonl", rows.get(objective) or tiny.preferences(6))
    flags = design.OBJECTIVES[objective], design.QUANTIZATIONS[quantization]
    words = " ".join([*flags, design.ADAPTERS[adapter]]).split()
    words += [f"--model={model}", f"--data={data}", "--max-length=48", "--batch-size=2"]
    return [*words, "--max-steps=3", "--learning-rate=1e-3", "--samples=0"]


def use_two_devices(axis):
    sizes = {"fsdp": 1, axis: 2}
    keras.distribution.set_distribution(kerasft.distribute(**sizes, devices=jax.devices()[:2]))


def test_every_pair_is_in_a_run_or_among_the_refused():
    trained = set().union(*map(design.pairs_in, RUNS))
    assert trained == set(design.every_pair()) - design.REFUSED.keys()
    assert design.REFUSED.keys() <= set(design.every_pair())


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(row, marks=pytest.mark.slow if row in SAMPLE else pytest.mark.exhaustive)
        for row in RUNS
    ],
    ids="-".join,
)
def test_features_together_learn_what_one_unbroken_device_does(row, models, tmp_path, caplog):
    family, objective, *_, axis, resume = row
    words = command(row, models(family, weights=True), tmp_path)
    assert main([*words, f"--output-dir={tmp_path / 'one'}"]) == 0
    use_two_devices(axis)
    words.append(f"--output-dir={tmp_path / 'two'}")
    if resume == "resumed":
        assert main([*words, "--time-limit=0.001s"]) == 0
    assert main(words) == 0
    assert f"{axis}=2" in caplog.text
    assert ("Resuming after step 1" in caplog.text) == (resume == "resumed")

    found, expected = learned(tmp_path / "two"), learned(tmp_path / "one")
    assert [line["step"] for line in found] == [1, 2, 3]
    assert min(line["grad_norm"] for line in found) > 0
    # In 8 bits, other micro-batches round their gradients by other chances.
    within = 1e-2 if "all_in_8bit" in row else 2e-4
    for name in "loss", "grad_norm":
        values, wanted = ([line[name] for line in log] for log in (found, expected))
        assert values == pytest.approx(wanted, rel=within), name
    if objective in FIRST_LOSSES:
        assert found[0]["loss"] == pytest.approx(FIRST_LOSSES[objective], rel=1e-4)
    assert main(["export", f"--model={tmp_path / 'two'}", f"--output-dir={tmp_path / 'out'}"]) == 0


@pytest.mark.parametrize("pair", design.REFUSED, ids="-".join)
def test_a_refused_pair_gets_its_reason_before_the_weights_are_needed(
    pair, models, tmp_path, capsys
):
    row = next(
        r for r in design.rows_with(pair) if design.pairs_in(r) & {*design.REFUSED} == {pair}
    )
    words = command(row, models(row[0], weights=False), tmp_path)
    use_two_devices(row[4])
    assert main([*words, f"--output-dir={tmp_path / 'run'}"]) == 2
    assert re.search(f"error: .*{design.REFUSED[pair]}", said := capsys.readouterr().err), said
    assert not (tmp_path / "run").exists()
