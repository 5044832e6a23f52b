"""The same command again, after whatever ended it."""

import json
import signal
import subprocess
import sys

import pytest
import yaml

from kerasft.callbacks import Progress
from kerasft.recipes.settings import Settings
from kerasft.recipes.training import Run
from tests import processes, snippets, tiny
from tests.sampling import sampled
from tests.small_run import assert_same_run, saved_steps


@pytest.fixture
def words(gpt2, tmp_path):
    data = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pairs(12))
    return ["sft", "--model", gpt2, "--data", data, "--batch-size=3", "--no-packing", "--samples=0"]


@pytest.mark.slow
def test_a_time_limit_and_sigterm_stop_a_run_and_run_yaml_takes_it_up(
    cli, words, tmp_path, monkeypatch, caplog
):
    first, second = tmp_path / "first", tmp_path / "second"
    said = cli(*words, "--max-steps=7", "--eval-fraction=0.2", "--output-dir", first).out
    again = ["sft", "--config", first / "run.yaml", "--output-dir", second]
    assert "has steps left" in cli(*again, "--time-limit=1s").out
    assert "stopped after step 1 of 7" in (second / "report.html").read_text()
    with monkeypatch.context() as patch:
        send = {4: lambda: signal.raise_signal(signal.SIGTERM)}
        patch.setattr(Progress, "write", lambda _, line: send.get(line["step"], bool)())
        cli(*again, status=143)
    assert "Stopped by SIGTERM after step 5" in caplog.text
    assert not (second / "model").exists()
    cli("generate", "--model", second, "a", "--max-new-tokens=1")
    assert "checkpoint of step 5" in caplog.text
    assert cli(*again).out.splitlines()[0] == said.splitlines()[0]
    assert_same_run(second, first)


@pytest.mark.slow
def test_raising_the_steps_extends_a_finished_run_and_keeps_its_result(
    cli, words, tmp_path, caplog
):
    words += ["--scheduler=constant", "--output-dir"]
    run, whole = tmp_path / "run", tmp_path / "whole"
    cli(*words, run, "--max-steps=3")
    earlier = (run / "model" / "model.safetensors").read_bytes()
    assert "max_steps was 3, and is now 2" in cli(*words, run, "--max-steps=2", status=2).err
    assert "seed was 0" in cli(*words, run, "--max-steps=9", "--seed=1", status=2).err
    cli(*words, run, "--epochs=6")
    assert "Extending the run from 3 steps to 24" in caplog.text
    assert (run / "model-step-3" / "model.safetensors").read_bytes() == earlier
    assert yaml.safe_load((run / "run.yaml").read_text())["warmup_steps"] == 0
    cli(*words, whole, "--epochs=6", "--warmup-steps=0")
    assert_same_run(run, whole)
    assert saved_steps(run) == [3, 24]


def test_a_second_live_command_is_refused(words, gpt2, tmp_path):
    command = [sys.executable, "-m", "kerasft", *words, "--output-dir", tmp_path / "run"]
    with Run(Settings(str(gpt2), str(words[4]), str(tmp_path / "run"))):
        before = (tmp_path / "run" / "run.yaml").read_text()
        second = subprocess.run(command, capture_output=True, text=True)
    assert (second.returncode, "Another run is using" in second.stderr) == (2, True)
    assert (tmp_path / "run" / "run.yaml").read_text() == before


@pytest.mark.slow
@pytest.mark.parametrize("kills", sampled([5, 20], [5]))
def test_kills_change_no_bit(kills, cli, words, tmp_path):
    flags = "--lora-r=2 --lora-dropout=0.2"
    words[2] = tiny.write_gpt2(tmp_path / "gpt2", resid_pdrop=0.1)
    words += [f"--max-steps={8 * kills + 10}", "--learning-rate=1e-3", *flags.split()]
    program = snippets.ROOT / "tests/cli/killed_program.py"
    (result,) = processes.run_together(
        [[program, str(kills), flags, tmp_path / "killed", *words, "--save-steps=3"]], devices=1
    )
    found = json.loads(result.stdout)
    assert found["statuses"] == [-signal.SIGKILL] * kills + [0], result.stderr
    assert found["in_a_save"] >= 3 or kills < 20
    print(f"{found['in_a_save']} of {kills} kills were during a save")
    cli(*words, "--output-dir", tmp_path / "unbroken")
    assert_same_run(tmp_path / "killed", tmp_path / "unbroken")
