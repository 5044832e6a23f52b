import json
import os
import subprocess
import sys

import jupyter_client.manager
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kerasft
from kerasft import callbacks
from kerasft.planning import machine
from tests import processes, small_run, snippets
from tests.small_run import At, crash, learned, train


def test_metrics_have_the_speed_the_memory_and_keras_own_validation(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "peak_flops", lambda *_: 1e9)
    (tmp_path / "metrics.jsonl").write_text("an earlier run\n")
    model = train(llama, callbacks.MetricsLog(tmp_path), epochs=2, lora=False, validated=True)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    validated = {line["step"]: line["val_loss"] for line in lines if "val_loss" in line}
    assert validated == dict(zip([4, 8], model.history.history["val_loss"], strict=True))
    data = model.cursor.data
    in_blocks, head = 2 * 48 * (48 + 16 + 16 + 48 + 3 * 64), 48 * 301
    pairs = sum(len(example) * (len(example) + 1) / 2 for example in data.examples)
    # A whole step has two examples, and computes their common start once.
    steps = [[data.examples[n].ids.tolist() for n in data.numbers(step)] for step in range(3)]
    shared = sum([a == b for a, b in zip(*two, strict=False)].index(False) for two in steps)
    computed = 1 - shared / sum(len(ids) for two in steps for ids in two)
    operations = computed * (6 * in_blocks * data.tokens + 12 * 2 * 48 * pairs)
    operations += 6 * head * data.trained_tokens
    for line in lines:
        expected = line["tokens_per_second"] * operations / data.tokens / 1e9
        assert line["mfu"] == pytest.approx(expected, rel=0.01)
        assert 2**26 < line["peak_memory_bytes"] < 2**36
    assert (tmp_path / "metrics-earlier.jsonl").read_text() == "an earlier run\n"


def test_tensorboard_reads_each_step_once_after_a_resume(llama, tmp_path, unbroken):
    own = callbacks.Checkpoint(tmp_path, every_steps=3), callbacks.TensorBoard(tmp_path)
    with pytest.raises(RuntimeError, match="crashed"):
        train(llama, *own, At(8, crash))
    train(llama, *own)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    expected = [(line["step"], line["loss"]) for line in learned(unbroken[0])]
    assert [(event.step, event.value) for event in events] == expected


WITH_WANDB = """
import contextlib, json, sys
from kerasft import callbacks
from tests.small_run import At, crash, train
import wandb

logged, log = [], wandb.Run.log
wandb.Run.log = lambda run, values, **options: (
    logged.append([run.id, run.offline, options["step"], values["loss"]]),
    log(run, values, **options),
)
source, folder = sys.argv[1:]
for step in 8, None:
    with contextlib.suppress(RuntimeError):
        saving = callbacks.Checkpoint(folder, every_steps=3)
        train(source, saving, callbacks.WandB(folder), At(step, crash))
print(json.dumps(logged))
"""


@pytest.mark.slow
def test_wandb_logs_each_step_once_to_one_offline_run(llama, tmp_path, unbroken):
    environment = {k: v for k, v in processes.environment().items() if not k.startswith("WANDB_")}
    environment |= {"HOME": str(tmp_path), "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "0"}
    words = [sys.executable, "-c", WITH_WANDB, llama, tmp_path / "run"]
    options = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL, "timeout": 200}
    result = subprocess.run(words, env=environment, cwd=snippets.ROOT, **options)
    assert "failed" not in result.stderr
    ids, offline, steps, losses = zip(*json.loads(result.stdout), strict=True)
    assert (len(set(ids)), all(offline), steps) == (1, True, tuple(range(1, 13)))
    assert list(losses) == [line["loss"] for line in learned(unbroken[0])]
    stored = [*tmp_path.glob(f"run/wandb/offline-*/run-{ids[0]}.wandb")]
    assert [b"mean_token_accuracy" in path.read_bytes() for path in stored] == [True, True]


def test_wandb_without_a_key_goes_offline_and_does_not_prompt(llama, tmp_path, monkeypatch, caplog):
    import wandb

    for name in [name for name in os.environ if name.startswith(("WANDB_", "NETRC"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "0")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    asked = {}
    monkeypatch.setattr(wandb, "init", lambda **options: asked.update(options) or 1 / 0)
    try:
        model = train(llama, callbacks.WandB(tmp_path, project="p"), epochs=1)
    finally:
        wandb.teardown()
    assert (asked["mode"], asked["project"], model.cursor.step) == ("offline", "p", 4)
    assert "no API key" in caplog.text
    assert "WandB failed, and training goes on" in caplog.text


def test_a_logger_that_fails_warns_once_and_training_goes_on(llama, tmp_path, caplog):
    (tmp_path / "tensorboard").write_text("in the way")
    log = tmp_path / "metrics.jsonl"
    blocks, frees = At(2, lambda _: (log.unlink(), log.mkdir())), At(6, lambda _: log.rmdir())
    train(llama, callbacks.TensorBoard(tmp_path), callbacks.MetricsLog(tmp_path), blocks, frees)
    assert [caplog.text.count(f"{kind} failed") for kind in ("TensorBoard", "MetricsLog")] == [1, 1]
    assert [line["step"] for line in learned(tmp_path)] == list(range(7, 13))


def test_samples_are_the_models_replies_and_outlive_a_resume(llama, tmp_path):
    def run(*more):
        samples = callbacks.SampleReplies(["a cat"], every_steps=5, max_new_tokens=4)
        model = train(llama, samples, callbacks.Checkpoint(tmp_path), *more, rate=0.3)
        return samples.replies, model.generate(["a cat"], max_new_tokens=4)

    before = kerasft.CausalLM.from_preset(llama).generate(["a cat"], max_new_tokens=4)
    run(At(6, small_run.stop))
    replies, after = run()
    assert (sorted(replies), replies[0], replies[12]) == ([0, 5, 10, 12], before, after)
    assert before != after


def test_a_profile_holds_the_step(llama, tmp_path):
    train(llama, callbacks.Profile(tmp_path, steps=2), epochs=1)
    (trace,) = tmp_path.glob("profile/**/*.xplane.pb")
    assert b"step_in_place" in trace.read_bytes()


@pytest.mark.slow
def test_a_notebook_gets_one_line_that_is_redrawn(llama, tmp_path):
    options = {"cwd": snippets.ROOT, "env": processes.environment() | {"IPYTHONDIR": str(tmp_path)}}
    manager, client = jupyter_client.manager.start_new_kernel(**options)
    code = "import kerasft; from tests import small_run\n"
    code += f"model, data = small_run.new({str(llama)!r})\n"
    code += "model.fit(data, epochs=2, callbacks=[kerasft.callbacks.Progress()]);"
    messages = []
    try:
        client.execute_interactive(code, output_hook=messages.append, timeout=200)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    kinds = [message["msg_type"] for message in messages]
    assert (kinds.count("display_data"), kinds.count("error")) == (1, 0)
    last = [m for m in messages if m["msg_type"] == "update_display_data"][-1]["content"]["data"]
    assert last["text/html"].startswith('<progress value="8" max="8">')
    assert not [m for m in messages if "loss" in m["content"].get("text", "")]
