"""Pre-training, SFT and DPO in turn, each from the run folder of the one before."""

import math

import pytest

import kerasft
from kerasft.cli import main
from tests import processes, tiny
from tests.parity import peers
from tests.small_run import learned


@pytest.mark.exhaustive
def test_three_stages_survive_a_kill_each_on_eight_devices(llama, chats_file, tmp_path):
    (book := tmp_path / "book.txt").write_text(" ".join(r["prompt"] for r in tiny.pairs(200)))
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.preferences(6))
    stages = {
        "pretrain": [book, "--from-scratch", "--optimizer=muon", "--scheduler=wsd"],
        "sft": [chats_file, "--lora-r=4", "--optimizer=adamw_8bit", "--neftune-noise-alpha=5"],
        "dpo": [pairs, "--optimizer=adafactor", "--eval-fraction=0.2"],
    }
    model, starts = llama, {}
    for command, (data, *flags) in stages.items():
        words = [command, "--model", model, "--data", data, *flags, "--max-steps=6", "--samples=0"]
        words += ["--batch-size=2", "--max-length=80", "--learning-rate=3e-3"]
        mesh, model = "--mesh=fsdp=2,tensor=2,sequence=2", tmp_path / command
        assert "Scoring" not in processes.kill_and_resume([*words, mesh], model)
        assert main([*map(str, words), f"--output-dir={tmp_path / f'whole-{command}'}"]) == 0
        found, expected = (
            [line["loss"] for line in learned(run)]
            for run in (model, tmp_path / f"whole-{command}")
        )
        assert found == pytest.approx(expected, abs=1e-4)
        starts[command] = found[0]
    assert starts["pretrain"] == pytest.approx(math.log(tiny.VOCABULARY), rel=0.01)
    assert starts["dpo"] == pytest.approx(math.log(2), abs=1e-5)
    assert found[-1] < starts["dpo"] - 0.01
    assert main(["export", f"--model={model}", f"--output-dir={tmp_path / 'merged'}"]) == 0
    ids = tiny.token_ids()
    theirs = peers.logits(peers.load(tmp_path / "merged"), ids)
    peers.assert_close(kerasft.CausalLM.from_preset(model)(ids), theirs, 1e-4)
