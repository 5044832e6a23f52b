"""Each example runs as it is written, against a hub on loopback that has small models.

The large ones are also planned at their real sizes, from a config alone.
"""

import csv
import json
import math
import os
import re
import shlex
import shutil
import subprocess

import keras
import pyarrow.feather
import pytest

import kerasft
from kerasft.cli import main
from tests import snippets, tiny, tiny_vision
from tests.shapes import CONFIGS
from tests.small_run import learned

GEMMA, LLAMA3 = "google/gemma-7b-it", "meta-llama/Meta-Llama-3-8B-Instruct"
LLAMA2, SMOL = "meta-llama/Llama-2-7b-chat-hf", "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = (snippets.ROOT / "docs" / "examples.md").read_text()
SMALL = ["--max-length=64", "--max-steps=2", "--samples=0"]


def write_data(folder, rows):
    pairs = [list(row.values()) for row in rows]
    chats = [tiny.chat(*pair) for pair in pairs]
    tiny.write_rows(folder / "chats.jsonl", chats)
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(chats), folder / "chats.arrow")
    (folder / "pairs.json").write_text(json.dumps([{"prompt": a, "response": b} for a, b in pairs]))
    with (folder / "documents.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["document", "summary"], *pairs])


@pytest.fixture(autouse=True)
def folder(tmp_path, hub_server, llama, gpt2, monkeypatch):
    shape = {"head_dim": 8, "tie_word_embeddings": True}
    gemma = tiny.write_llama(tmp_path / "gemma", model_type="gemma", **shape)
    hub_server.repositories |= {GEMMA: gemma, LLAMA3: llama, LLAMA2: llama, SMOL: llama}
    hub_server.repositories["openai-community/gpt2"] = gpt2
    work = tmp_path / "work"
    shutil.copytree(snippets.ROOT / "examples", work / "examples")
    monkeypatch.chdir(work)
    write_data(work, tiny.pairs(24))
    tiny.write_rows(work / "preferences.jsonl", tiny.preferences(6))
    return work


def use_all_devices():
    keras.distribution.set_distribution(None)


def text_of(name):
    return (snippets.ROOT / "examples" / name).read_text()


def run(command, name, *more):
    """The command in the example's own heading."""
    (line,) = re.findall(rf"^#\s+kerasft ({command} .*)", text_of(name), re.M)
    assert main([*shlex.split(line), *more]) == 0


def test_the_manual_lists_every_example():
    listed = re.findall(r"\(\.\./examples/([^)]+)\)", PAGE)
    assert set(listed) == {path.name for path in snippets.ROOT.glob("examples/*.*")}


@pytest.mark.parametrize(
    ("name", "model", "shape", "step"),
    [
        ("gemma_kaggle.yaml", GEMMA, "Gemma-7B", "8 rows of 2,048 tokens, on 8 TPU v5e"),
        ("llama3_long.yaml", LLAMA3, "Llama-3-8B", "8 rows of 8,192 tokens, on 8 TPU v3"),
        ("llama2_gpus.yaml", LLAMA2, "Llama-2-7B", "8 rows of 4,096 tokens, on 8 A100"),
    ],
)
def test_a_large_example_fits_the_hardware_that_it_names(
    name, model, shape, step, hub_server, folder, capsys
):
    write_data(folder, [row | {"completion": " cat" * 8192} for row in tiny.pairs(24)])
    hub_server.repositories[model] = real = folder / "real"
    real.mkdir()
    (real / "config.json").write_text(json.dumps(CONFIGS[shape]))
    tiny.write_tokenizer(real)
    run("plan", name)
    said = capsys.readouterr().out
    assert step in said
    assert said.endswith("It fits.\n")
    total = re.search(r"total +([\d.]+ GiB)", said)[1]
    assert re.search(rf"examples/{name}\).*\| {total}", PAGE)


@pytest.mark.slow
def test_gpt2_learns_the_responses_between_its_own_markers(folder, capsys, caplog):
    run("inspect", "gpt2_markers.yaml")
    shown = "<|input|>{prompt}<|response|>⟦{completion}</s>⟧".format(**tiny.pairs(1)[0])
    assert shown in capsys.readouterr().out
    run("sft", "gpt2_markers.yaml", *SMALL, "--learning-rate=0.01")
    assert "(all weights) in bfloat16" in caplog.text
    first, second = learned(folder / "runs/gpt2")
    assert second["loss"] < first["loss"]
    tuned = kerasft.CausalLM.from_preset("runs/gpt2")
    assert len(tuned.tokenizer.encode("<|input|><|response|>")) == 3


@pytest.mark.slow
def test_gemma_trains_in_8_bits_and_loads_from_the_hub(hub_server):
    run("sft", "gemma_kaggle.yaml", *SMALL)
    assert hub_server.private == {"me/gemma-7b-tuned"}
    pushed = kerasft.CausalLM.from_preset("me/gemma-7b-tuned")
    assert (pushed.quantization, pushed.backbone.lora.rank) == ("int8", 16)


@pytest.mark.slow
def test_llama3_stops_in_time_and_goes_on_on_another_machine(folder, hub_server, caplog):
    run("sft", "llama3_long.yaml", *SMALL, "--time-limit=0.001s")
    shutil.rmtree("runs")
    use_all_devices()
    run("sft", "llama3_long.yaml", *SMALL)
    assert "Resuming after step 1" in caplog.text
    assert [line["step"] for line in learned(folder / "runs/llama3")] == [1, 2]
    assert (hub_server.repositories["me/llama3-summaries"] / "adapter_config.json").exists()


@pytest.mark.slow
def test_llama2_trains_on_eight_devices_from_an_arrow_file(capsys, caplog):
    use_all_devices()
    run("sft", "llama2_gpus.yaml", *SMALL, "--learning-rate=1e-3")
    assert "per device: mesh" in caplog.text
    before, after = re.search(r"([\d.]+) before, ([\d.]+) after", capsys.readouterr().out).groups()
    assert float(after) < float(before)


@pytest.mark.slow
def test_three_rates_are_compared(folder, capsys):
    """The shell gives the commands, and they run in this process, which has JAX loaded."""
    (folder / "kerasft").write_text('#!/bin/sh\necho "$@"\n')
    (folder / "kerasft").chmod(0o755)
    variables = {"PATH": f"{folder}{os.pathsep}{os.defpath}"}
    words = ["sh", "examples/learning_rates.sh", *SMALL]
    for line in subprocess.check_output(words, env=variables, text=True).splitlines():
        assert main(line.split()) == 0
    assert re.search(r"learning_rate +5e-05 +0.0002 +0.001", capsys.readouterr().out)
    assert (folder / "compare.html").exists()


def test_lora_lowers_its_held_out_loss(folder):
    names = snippets.run_python(text_of("lora.py"), folder)
    assert names["after"] < names["before"]


def test_a_loss_of_ones_own_raises_its_margin(folder):
    names = snippets.run_python(text_of("own_loss.py"), folder)
    assert names["margins"][-1] > names["margins"][0] + 1e-3


@pytest.mark.slow
def test_the_grpo_example_rewards_the_answer_alone(folder, monkeypatch):
    monkeypatch.setattr("sys.argv", ["grpo.py"])
    code = text_of("grpo.py").replace("epoch=30", "epoch=2").replace("range(400)", "range(16)")
    names = snippets.run_python(code, folder)
    assert names["model"].cursor.step == 2
    assert names["brief_and_right"](["Lima.", "To Lima!", "Rome"], ["Lima"] * 3) == [1, 0.5, 0]


@pytest.mark.slow
def test_the_pictures_example_trains_on_its_pictures(folder, hub_server):
    model = tiny_vision.write("idefics3", folder / "smolvlm")
    hub_server.repositories["HuggingFaceTB/SmolVLM-256M-Instruct"] = model
    code = (
        text_of("pictures.py").replace("range(320)", "range(8)").replace("range(100)", "range(2)")
    )
    names = snippets.run_python(code.replace('edge": 256', 'edge": 32'), folder)
    assert names["model"].cursor.step == len(names["data"])
    assert "Pictures take 128 tokens" in names["data"].summary()


@pytest.mark.slow
def test_dpo_goes_on_from_sft(folder):
    losses = snippets.run_python(text_of("sft_then_dpo.py"), folder)["losses"]
    assert losses[-1] < losses[0] == pytest.approx(math.log(2), abs=0.02)
    assert (folder / "preferred" / "model.safetensors").exists()


@pytest.mark.slow
def test_the_notebook_trains_reports_exports_and_can_be_run_again(folder):
    cells = [c for c in json.loads(text_of("notebook.ipynb"))["cells"] if c["cell_type"] == "code"]
    install, *others = ("".join(cell["source"]) for cell in cells)
    assert "%pip install" in install
    use_all_devices()
    first = snippets.run_python("\n".join(others), folder)
    losses = first["history"].history["val_loss"]
    assert losses[1] < losses[0]
    assert (folder / "runs/notebook/report.html").exists()
    assert (folder / first["result"] / "model.safetensors").exists()
    assert snippets.run_python("\n".join(others), folder)["result"] == first["result"]
