import json

import keras
import numpy as np
import pytest
import yaml

import kerasft
from tests import processes, tiny
from tests.small_run import learned

IDS = tiny.token_ids()


@pytest.mark.exhaustive
def test_a_gemma_in_8_bits_on_8_devices_is_killed_resumes_and_exports(cli, chats_file, tmp_path):
    shape = {"num_key_value_heads": 1, "head_dim": 8, "tie_word_embeddings": True}
    gemma = tiny.write_llama(tmp_path / "gemma", model_type="gemma", **shape)
    words = ["sft", "--model", gemma, "--data", chats_file, "--load-in-8bit", "--samples=0"]
    words += ["--max-steps=7", "--learning-rate=0.01", "--batch-size=3"]
    one, eight = tmp_path / "one", tmp_path / "eight"
    cli(*words, "--output-dir", one)
    processes.kill_and_resume([*words, "--mesh=fsdp=2,tensor=2,sequence=2"], eight)
    found, expected = ([line["loss"] for line in learned(run)] for run in (eight, one))
    assert found == pytest.approx(expected, abs=1e-5)
    assert found[-1] < found[0] - 0.1
    keras.distribution.set_distribution(kerasft.distribute(tensor=2))
    cli("export", "--model", eight, "--output-dir", tmp_path / "merged")
    merged, trained = (kerasft.CausalLM.from_preset(tmp_path / n)(IDS) for n in ("merged", "one"))
    np.testing.assert_allclose(merged, trained, atol=1e-3)


@pytest.mark.slow
def test_a_quantized_run_gets_an_adapter_and_keeps_its_base(
    cli, llama, chats_file, tmp_path, caplog
):
    run = tmp_path / "run"
    words = ["sft", "--model", llama, "--data", chats_file, "--max-steps=2", "--samples=0"]
    words += ["--output-dir", run, "--use-dora", "--lora-modules-to-save=norm"]
    assert "--use-dora has no effect without --lora-r" in cli(*words, status=2).err
    cli(*words, "--load_in_4bit", "--trainable-token-indices", "5,6", "--learning-rate=0.01")
    assert "cannot learn, so a LoRA adapter of rank 16 trains" in caplog.text
    assert "(DoRA of rank 16, alpha 32, on nf4 projections)" in caplog.text
    stored = yaml.safe_load((run / "run.yaml").read_text())
    assert [stored[key] for key in ("lora_r", "load_in_4bit", "load_in_8bit")] == [16, True, None]
    cli("sft", "--config", run / "run.yaml")
    changed = cli("sft", "--config", run / "run.yaml", "--load-in-8bit", status=2).err
    assert "load_in_4bit was True" in changed

    def loss(model, *flags):
        found = cli("evaluate", "--model", model, "--data", chats_file, "--json", *flags)
        return json.loads(found.out)["loss"]

    losses = []
    for name, flags in ("decoded", []), ("original", ["--no-load-in-4bit"]):
        cli("export", "--model", run, "--output-dir", tmp_path / name, *flags)
        losses.append(loss(run, *flags))
        assert loss(tmp_path / name) == pytest.approx(losses[-1], abs=1e-5)
    assert abs(losses[0] - losses[1]) > 1e-3


def test_the_plan_counts_codes_and_offers_them(cli, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma"}')

    def plan(*flags):
        return json.loads(cli("plan", "--model", tmp_path, "--json", *flags).out)

    gpu = ["--devices=1", "--device-memory=16GiB", "--dtype=bfloat16", "--max-length=512"]
    offers = [remedy["changes"] for remedy in plan(*gpu, "--lora-r=16")["would_fit"]]
    assert ["--load-in-8bit"] in offers
    projections, rest = 7_751_073_792, 786_432_000 * 2 + 50_003_968 * 4
    for flag, size in ("--load-in-8bit", 1.125), ("--load-in-4bit", 0.5625):
        found = plan(*gpu, flag)
        assert found["fits"]
        assert found["bytes"]["weights"] == pytest.approx(projections * size + rest, rel=2e-3)
    assert plan("--hardware=tpu-v3-8", "--load-in-8bit")["fits"]
