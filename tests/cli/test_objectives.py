import json
import math

import jax
import keras
import numpy as np
import pytest
import yaml

import kerasft
from kerasft.optimizers import catalogue
from kerasft.recipes.choosing import read_settings
from tests import processes, tiny
from tests.small_run import learned


@pytest.fixture
def files(tmp_path, chats_file):
    (tmp_path / "book.txt").write_text(" ".join(row["prompt"] for row in tiny.pairs(100)))
    rows = {"pairs": tiny.preferences(6), "labels": tiny.labelled(6)}
    found = {name: tiny.write_rows(tmp_path / f"{name}.jsonl", each) for name, each in rows.items()}
    return found | {"chats": chats_file, "text": tmp_path / "book.txt"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "name", "start"), [("pairs", "dpo", math.log(2)), ("labels", "kto", 0.5)]
)
def test_dpo_takes_the_loss_that_suits_its_data(data, name, start, cli, llama, files, tmp_path):
    run, words = tmp_path / "run", ["--model", llama, "--data", files[data]]
    flags = ["--max-steps=3", "--eval-fraction=0.3", "--lora-r=2", "--samples=0"]
    assert f"{start:.4f} before" in cli("dpo", *words, *flags, "--output-dir", run).out
    lines, stored = learned(run), yaml.safe_load((run / "run.yaml").read_text())
    assert lines[0]["loss"] == pytest.approx(start, abs=1e-5)
    assert {"rewards/margins", "val_rewards/chosen"} <= lines[-1].keys()
    assert [stored[key] for key in ("loss_type", "beta", "learning_rate")] == [name, 0.1, 1e-5]
    assert f"Made by {name.upper()}" in (run / "model/README.md").read_text()
    assert {"dpo": "Reward margin", "kto": "Drift"}[name] in (run / "report.html").read_text()
    again = ["--config", run / "run.yaml"]
    assert "already finished" in cli("dpo", *again).out
    assert "beta was 0.1" in cli("dpo", *again, "--beta=0.2", status=2).err
    assert "sets loss_type, which `kerasft sft`" in cli("sft", *again, status=2).err
    plan = json.loads(cli("plan", *again, "--json").out)
    assert plan["bytes_per_device"] == stored["record"]["plan"]["bytes_per_device"]


def test_inspect_shows_both_sides_and_the_labels(cli, llama, files):
    words, row = ["inspect", "--model", llama, "--data"], tiny.preferences(1)[0]
    shown = cli(*words, files["pairs"], "--examples=1").out
    for side in "chosen", "rejected":
        assert f"⟦{row[side][0]['content']}<|end|>⟧" in shown.partition(f"Example 1, {side}")[2]
    pair, judged = (
        json.loads(cli(*words, files[name], "--json").out.splitlines()[0])
        for name in ("pairs", "labels")
    )
    assert judged == pair["chosen"] | {"label": False}


def test_pretraining_takes_a_config_another_tokenizer_and_a_budget(cli, llama, files, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    (shape := tmp_path / "shape").mkdir()
    config = {"model_type": "llama", "num_hidden_layers": 1, "max_position_embeddings": 32}
    (shape / "config.json").write_text(json.dumps(config | sizes))
    (shape / "generation_config.json").write_text('{"eos_token_id": 77}')
    words = ["pretrain", "--model", shape, "--from-scratch", "--tokenizer", llama, "--samples=0"]
    words += ["--data", files["text"], "--batch-size=2", "--output-dir", tmp_path / "run"]
    cli(*words, "--max-tokens=0.2k")
    assert [line["num_tokens"] >= 200 for line in learned(tmp_path / "run")][-2:] == [False, True]
    cli(*words, "--max-tokens=300")
    model, lines = kerasft.CausalLM.from_preset(tmp_path / "run"), learned(tmp_path / "run")
    assert lines[-1]["num_tokens"] >= 300
    assert lines[0]["loss"] == pytest.approx(math.log(model.tokenizer.vocabulary_size), rel=0.01)
    assert model.origin.config["eos_token_id"] == 1
    assert 77 not in model.origin.generation_config["eos_token_id"]


def test_random_weights_are_born_sharded_and_follow_the_seed_alone(llama):
    def born(seed, **mesh):
        keras.distribution.set_distribution(kerasft.distribute(**mesh))
        return kerasft.CausalLM.from_preset(llama, load_weights=False, seed=seed).backbone

    sharded, one = born(3, tensor=2), {"devices": jax.devices()[:1]}
    kernel = sharded.blocks.mlp.up.kernel
    assert kernel.value.addressable_shards[0].data.size * 8 == kernel.value.size
    np.testing.assert_equal(tiny.snapshot(sharded.weights), tiny.snapshot(born(3, **one).weights))
    assert not np.allclose(kernel.numpy(), born(4, **one).blocks.mlp.up.kernel.numpy())


def test_the_plan_counts_the_optimizer_that_is_named(cli, llama):
    def state(name):
        found = cli("plan", "--model", llama, "--json", "--optimizer", name)
        return json.loads(found.out)["bytes"]["optimizer"]

    assert (
        state("lion") * 2
        == state("adamw")
        > state("lion")
        > state("adamw_8bit")
        > state("adafactor")
    )
    assert [read_settings({"optimizer": n}).optimizer for n in catalogue.NAMES] == [
        *catalogue.NAMES
    ]


@pytest.mark.slow
def test_two_hosts_score_the_reference_and_learn_as_one_does(cli, llama, files, tmp_path):
    words = ["dpo", "--model", llama, "--data", files["labels"], "--max-steps=3", "--samples=0"]
    words += ["--batch-size=3", "--learning-rate=1e-3", "--output-dir"]
    for result in processes.two_hosts(*words, tmp_path / "two"):
        assert result.returncode == 0, result.stderr
    cli(*words, tmp_path / "one")
    found, expected = ([x["loss"] for x in learned(tmp_path / n)] for n in ("two", "one"))
    assert found == pytest.approx(expected, abs=1e-5)
    assert found[0] == pytest.approx(0.5, abs=1e-5)


@pytest.mark.parametrize(
    ("command", "data", "flags", "complaint"),
    [
        ("sft", "pairs", "", "Use `kerasft dpo`"),
        ("dpo", "chats", "", "takes chosen and rejected replies"),
        ("dpo", "pairs", "--loss-type kto", "takes replies that are labelled"),
        ("dpo", "pairs", "--loss-type ipo --label-smoothing 0.1", "no effect on --loss-type ipo"),
        ("dpo", "pairs", "--max-length 8", "would lose a side"),
        ("pretrain", "chats", "", "pretrain takes text"),
        ("pretrain", "text", "--from-scratch --load-in-8bit", "--train-in-8bit"),
        ("pretrain", "text", "--from-scratch --lora-r 2", "Drop --lora-r"),
        ("pretrain", "text", "--tokenizer other", "has its own tokenizer"),
        ("pretrain", "text", "--max-tokens many", "as in 20000, 500M or 2B"),
    ],
)
def test_a_mistake_is_named_before_any_run_begins(
    command, data, flags, complaint, cli, llama, files, tmp_path
):
    words = ["--model", llama, "--data", files[data], "--output-dir", tmp_path / "run"]
    assert complaint in cli(command, *words, *flags.split(), status=2).err
    assert not (tmp_path / "run").exists()
