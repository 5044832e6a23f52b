"""A run goes on after its folder, its base or kerasft's own settings have changed."""

import json
import shutil
from dataclasses import replace

import pytest
import yaml

import kerasft
from kerasft.data import defaults
from kerasft.formats.preset import Preset
from kerasft.recipes.choosing import read_settings
from kerasft.recipes.training import Run
from tests import tiny
from tests.small_run import learned


@pytest.fixture
def words(gpt2, tmp_path):
    data = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pairs(12))
    return ["sft", "--model", gpt2, "--data", data, "--batch-size=3", "--no-packing", "--samples=0"]


def test_a_run_yaml_may_lack_any_setting_that_was_left_at_its_default(
    cli, words, tmp_path, monkeypatch
):
    words += ["--max-steps=1", "--output-dir", tmp_path / "run"]
    cli(*words)
    path = tmp_path / "run" / "run.yaml"
    stored = yaml.safe_load(path.read_text())
    del stored["record"]["chosen"]
    path.write_text(yaml.safe_dump(stored))
    with monkeypatch.context() as patch:
        patch.setattr(defaults, "batch_size", lambda *_: 1)
        assert "already finished" in cli(*words).out

    given = ("model", "data", "batch_size", "packing", "samples", "max_steps", "record")
    path.write_text(yaml.safe_dump({name: stored[name] for name in given}))
    assert "already finished" in cli(*words).out
    assert "optimizer was adamw, and is now lion" in cli(*words, "--optimizer=lion", status=2).err


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_nothing_moves_before_a_longer_run_has_taken_a_step(cli, words, tmp_path, monkeypatch):
    words += ["--output-dir", run := tmp_path / "run"]
    cli(*words, "--max-steps=1")
    before = contents(run / "model"), (run / "run.yaml").read_text()

    def no_memory(*_):
        raise kerasft.InputError("The step does not fit.")

    with monkeypatch.context() as patch:
        patch.setattr(kerasft.CausalLM, "train_step", no_memory)
        assert "does not fit" in cli(*words, "--max-steps=2", status=2).err
    (run / "checkpoints" / "1" / "record" / "record.json").write_text("{}")
    assert "No checkpoint" in cli(*words, "--max-steps=2", status=2).err
    assert (contents(run / "model"), (run / "run.yaml").read_text()) == before
    assert "already finished" in cli(*words, "--max-steps=1").out


@pytest.mark.slow
def test_a_run_goes_on_where_it_and_its_base_have_been_moved(cli, words, gpt2, tmp_path):
    old, new, whole = tmp_path / "old", tmp_path / "new", tmp_path / "whole"
    words += ["--max-steps=3", "--lora-r=2"]
    cli(*words, "--output-dir", whole)
    shutil.copytree(gpt2, old / "base")
    words += ["--model", old / "base", "--data", shutil.copy(words[4], old), "--time-limit=1s"]
    cli(*words, "--output-dir", old / "a", "--checkpoint-dir", old / "a" / "saved")

    (old / "a").rename(old / "b")
    assert "steps left" in cli("sft", "--config", old / "b" / "run.yaml").out
    assert not (old / "a").exists()

    run = old.rename(new) / "b"
    again = ["sft", "--config", run / "run.yaml", "--time-limit=1h", "--model"]
    other = shutil.copytree(gpt2, tmp_path / "other")
    tiny.write_tensors(other, {k: 2 * v for k, v in tiny.read_tensors(other).items()})
    settings = (run / "run.yaml").read_text()
    assert "has other weights" in cli(*again, other, status=2).err
    deeper = tiny.write_gpt2(tmp_path / "deeper", layer_norm_epsilon=0.1, n_positions=128)
    assert "n_positions was 256, and is now 128" in cli(*again, deeper, status=2).err
    assert (run / "run.yaml").read_text() == settings
    cli(*again, (new / "base").rename(tmp_path / "second"))
    assert not old.exists()
    assert learned(run) == learned(whole)

    assert "has other weights" in cli(*again, other, status=2).err
    third = (tmp_path / "second").rename(tmp_path / "third")
    assert "already finished" in cli(*again, third).out
    assert Preset(run).base.name == yaml.safe_load((run / "run.yaml").read_text())["model"]


def test_a_copy_of_run_yaml_goes_where_it_says(tmp_path):
    (config := tmp_path / "run.yaml").write_text("output_dir: /elsewhere\nrecord: {}")
    assert read_settings({}, str(config)).output_dir == "/elsewhere"


def test_a_run_yaml_goes_on_from_its_result_with_new_data(cli, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli(*words, "--output-dir=a", "--max-steps=1", "--lora-r=2", "--checkpoint-dir=saved")
    tiny.write_rows(tmp_path / "week2.jsonl", [{"prompt": "a", "completion": "b" * 150}])
    again = ["sft", "--config=a/run.yaml", "--model=a", "--data=week2.jsonl"]
    assert "give another --output-dir" in cli(*again, status=2).err
    said = cli(*again, "--output-dir=b", "--lora-r=4", "--lora-target-modules=c_fc", status=2).err
    assert "--lora-r is 4, and the adapter's is 2\n  --lora-target-modules is c_fc, and" in said
    cli(*again, "--output-dir=b")
    assert learned(tmp_path / "b")[0]["num_tokens"] > 150
    compared = json.loads(cli("compare", "a", "b", "--json").out.splitlines()[1])["settings"]
    assert not [name for name in compared if "lora" in name]

    tiny.write_rows(tmp_path / "judged.jsonl", tiny.preferences(2))
    for model in "a", "saved":
        flags = {"model": model, "data": "judged.jsonl", "output_dir": "c", "lora_r": 2}
        flags["lora_target_modules"] = "all-linear"
        assert Run(replace(read_settings(flags), command="dpo")).settings.lora_alpha == 4
