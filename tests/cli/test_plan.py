import json
import re
import shlex

import pytest
import yaml

from tests.shapes import CONFIGS


@pytest.fixture
def plan(cli, tmp_path):
    def run(flags, model="Llama-3-8B", status=0):
        (tmp_path / "config.json").write_text(json.dumps(CONFIGS[model]))
        return cli("plan", "--model", tmp_path, *shlex.split(flags), status=status)

    return run


def test_full_adamw_on_8b_does_not_fit_a_v3_8_and_what_is_advised_does(plan):
    flags = "--hardware tpu-v3-8 --batch-size 1 --max-length 8192"
    found = json.loads(plan(f"{flags} --json").out)
    # Four float32 values for each parameter fill a core before any activation.
    state = sum(found["bytes"][part] for part in ("weights", "gradients", "optimizer"))
    assert state >= 8_030_261_248 * 16 / 8 > found["usable_bytes_per_device"]
    assert not found["fits"]
    offers = ["--optimizer adamw_8bit", "--train-in-8bit", "--lora-r 16", "--load-in-8bit"]
    offers.append("a tpu-v3-16")
    assert [each["changes"] for each in found["would_fit"]] == [[offer] for offer in offers]
    assert re.search(r"It does not fit.*\n  --optimizer adamw_8bit \(", plan(flags).out)
    for change in "--lora-r 16", "--hardware tpu-v3-16":
        assert plan(f"{flags} {change}").out.endswith("It fits.\n")


def test_a_70b_model_is_planned_for_a_pod(plan):
    found = json.loads(plan("--hardware v5p-128 --batch-size 64 --json", "Llama-3-70B").out)
    assert (found["fits"], found["devices"], found["attention"]) == (True, 64, "splash")
    assert found["bytes_per_device"] == sum(found["bytes"].values())


def test_devices_may_be_described_by_their_memory(plan):
    found = json.loads(plan("--devices 4 --device-memory 24GiB --mesh tensor=2 --json").out)
    assert found["usable_bytes_per_device"] == int(0.9 * 24 * 2**30)
    assert found["mesh"] == {"data": 1, "fsdp": 2, "tensor": 2, "sequence": 1}


@pytest.mark.slow
def test_training_does_what_was_planned(cli, llama, chats_file, tmp_path):
    words = ["--model", llama, "--data", chats_file, "--batch-size=3", "--mesh=sequence=2"]
    planned = json.loads(cli("plan", *words, "--json").out)
    cli("sft", *words, "--max-steps=1", "--output-dir", tmp_path / "run")
    record = yaml.safe_load((tmp_path / "run" / "run.yaml").read_text())["record"]
    del planned["disk"]
    assert record["plan"] | {"would_fit": []} == planned
    again = cli("plan", "--config", tmp_path / "run" / "run.yaml", "--json")
    assert json.loads(again.out) | {"disk": None} == planned | {"disk": None}


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--hardware h1000", "must be one of.*Did you mean h100"),
        ("--hardware tpu-v3", "with its size.*tpu-v3-8"),
        ("--hardware tpu-v4-7", "with its size"),
        ("--hardware tpu-v3-8 --devices 4", "no --devices"),
        ("--devices 4", "needs --device-memory or --hardware"),
        ("--device-memory 16", "--device-memory must be"),
        ("--hardware t4 --mesh fsdp=2", "number of devices, which is 1"),
    ],
)
def test_a_mistake_is_named(plan, flags, complaint):
    assert re.search(complaint, plan(flags, status=2).err)
