"""Whole runs on streams."""

import collections
import json
import random
import signal

import jax
import keras
import numpy as np
import pytest

import kerasft
from kerasft.data.streaming import pipeline
from tests import hub, processes, tiny
from tests.small_run import At, assert_same_run, crash, learned, saved_steps


def write_shards(folder, count=4, rows=300):
    folder.mkdir()
    draw = random.Random(0)
    for number in range(count):
        texts = [{"text": f"{number} {n} {tiny.sentence(draw, 40)}"} for n in range(rows)]
        tiny.write_rows(folder / f"train-{number}.jsonl", texts)
    return folder


def new(llama):
    model = kerasft.CausalLM.from_preset(llama)
    model.compile(keras.optimizers.SGD(0.1))
    return model


def test_a_stream_in_order_teaches_what_the_loaded_data_does(llama, tmp_path):
    """One chat is longer than a row, and one is held out."""
    rows = tiny.chats(12)
    rows[5] = tiny.chat("a", " ".join(tiny.WORDS * 8))
    file = tiny.write_rows(
        tmp_path / "chats.jsonl", [*rows[:2], held := tiny.chat("a", "b"), *rows[2:]]
    )
    options = {
        "batch_size": 2,
        "gradient_accumulation_steps": 2,
        "packing": False,
        "shuffle": False,
    }
    loaded, streamed = new(llama), new(llama)
    loaded.fit(kerasft.load_dataset(rows, loaded.tokenizer, **options), verbose=0)
    stream = kerasft.load_dataset(file, streamed.tokenizer, streaming=True, **options)
    stream.shape, stream.packer.row_length = (2, 2, 64), 64
    held_out = kerasft.load_dataset([held, tiny.chat("c", "d")], streamed.tokenizer)
    for steps in 1, 2:
        given = {"validation_data": held_out, "validation_freq": 9, "verbose": 0}
        streamed.fit(stream, steps_per_epoch=steps, **given)
    for one, other in zip(loaded.weights, streamed.weights, strict=True):
        np.testing.assert_allclose(one.numpy(), other.numpy(), atol=1e-6)
    with pytest.raises(kerasft.InputError, match="Give fit steps_per_epoch"):
        streamed.fit(stream)
    with pytest.raises(kerasft.InputError, match="not streamed"):
        streamed.evaluate(stream)


@pytest.mark.slow
def test_in_python_it_resumes_and_eight_devices_learn_the_same(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_STEPS", 3)
    folder = write_shards(tmp_path / "shards")

    def run(name, *callbacks):
        model, options = new(llama), {"batch_size": 3, "max_length": 64, "streaming": True}
        stream = kerasft.load_dataset(folder, model.tokenizer, **options)
        saving = kerasft.callbacks.Checkpoint(tmp_path / name, every_steps=5)
        model.fit(stream, epochs=2, steps_per_epoch=4, callbacks=[saving, *callbacks], verbose=0)
        return tiny.snapshot(model.weights).values()

    unbroken = run("unbroken")
    with pytest.raises(RuntimeError, match="crashed"):
        run("broken", At(7, crash))
    np.testing.assert_equal([*run("broken")], [*unbroken])
    keras.distribution.set_distribution(kerasft.distribute(devices=jax.devices()))
    for one, other in zip(run("eight"), unbroken, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)


@pytest.mark.slow
def test_a_bad_row_far_in_saves_the_run_which_then_goes_on(cli, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_STEPS", 2)
    first, _ = sorted(write_shards(tmp_path / "shards", 2).iterdir())
    lines = first.read_text().splitlines()
    first.write_text("\n".join([*lines[:30], "{oops}", *lines[30:]]))
    held_out = tiny.write_rows(tmp_path / "held.jsonl", [{"text": "a red mat"}])
    words = [
        "--model",
        llama,
        "--data",
        first.parent,
        "--streaming",
        "--no-shuffle",
        "--batch-size=2",
    ]
    words += ["--max-length=64", "--eval-data", held_out]
    assert "streaming 2 shards" in cli("inspect", *words).out
    assert "It fits" in cli("plan", *words).out
    words += ["--output-dir", run := tmp_path / "run", "--samples=0"]
    assert "--max-steps or --max-tokens" in cli("pretrain", *words, status=2).err
    assert "Drop --streaming" in cli("dpo", *words, "--max-steps=1", status=2).err
    words += ["--max-tokens=2000"]
    assert "train-0.jsonl, line 31" in cli("pretrain", *words, status=2).err
    assert saved_steps(run) == [learned(run)[-1]["step"]] != [0]
    cli("pretrain", *words, "--skip-bad-rows")
    assert [line["step"] for line in learned(run)] == [*range(1, 17)]
    assert "examples: streamed" in (run / "model" / "README.md").read_text()
    scored = json.loads(cli("evaluate", "--model", run, "--json").out)
    assert scored["loss"] == pytest.approx(learned(run)[-1]["val_loss"], rel=1e-5)


@pytest.mark.slow
def test_two_hosts_read_each_shard_once_and_resume_after_a_kill(llama, tmp_path, monkeypatch):
    """Each host has a hub of its own, which drops a third of its connections."""
    repositories = {"datasets/org/corpus": write_shards(tmp_path / "shards")}
    words = ["pretrain", "--model", llama, "--data=org/corpus", "--streaming", "--max-length=64"]
    words += ["--batch-size=4", "--max-steps=6", "--save-steps=3", "--samples=0"]
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")

    def run(name, code="import sys, kerasft.cli; sys.exit(kerasft.cli.main(sys.argv[1:]))"):
        with hub.serve(repositories) as first, hub.serve(repositories) as second:
            draw = random.Random(0)
            first.drops = second.drops = lambda size: size // 2 if draw.random() < 0.3 else None
            addresses = [first.address, second.address]
            host = "int(sys.argv[sys.argv.index('--process-id') + 1])"
            code = f"import os, sys; os.environ['HF_ENDPOINT'] = {addresses}[{host}]\n{code}"
            own = [["--output-dir", tmp_path / name]] * 2
            results = processes.two_hosts(*words, program=("-c", code), own=own, devices=1)
        return results, [first.ranges, second.ranges]

    results, ranges = run("unbroken")
    assert [each.returncode for each in results] == [0, 0], results[0].stderr + results[1].stderr
    names = [{name for name, _, _ in own} for own in ranges]
    assert (len(names[0]), len(names[1]), len(names[0] | names[1])) == (2, 2, 4)
    read = collections.Counter((n, at) for own in ranges for n, *span in own for at in range(*span))
    assert set(read.values()) == {1}
    assert run("killed", processes.KILLED_IN_STEP_4)[0][0].returncode == -signal.SIGKILL
    assert "Resuming after step 3" in run("killed")[0][0].stderr
    assert_same_run(tmp_path / "killed", tmp_path / "unbroken")
