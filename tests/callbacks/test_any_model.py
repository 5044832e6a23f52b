"""The time limit and the loggers, under the `fit` of a model that kerasft did not make."""

import json

import keras
import numpy as np
import pytest

import kerasft
from kerasft import callbacks

X, Y = (np.random.default_rng(0).normal(size=(10, n)).astype("float32") for n in (4, 1))


def model_with(rate=0.0, **options):
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(rate), "mse", metrics=["mae"], **options)
    return model


def fit(model, *given, **options):
    return model.fit(X, Y, batch_size=4, shuffle=False, verbose=0, callbacks=list(given), **options)


def lines(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_a_line_has_its_own_steps_means_and_an_epochs_last_has_the_validation(tmp_path):
    model = model_with()
    history = fit(model, callbacks.MetricsLog(tmp_path), epochs=2, validation_data=(X, Y)).history
    errors = np.split(np.asarray(model(X)) - Y, [4, 8]) * 2
    found = lines(tmp_path)
    assert [line["step"] for line in found] == [1, 2, 3, 4, 5, 6]
    assert [line["epoch"] * 3 for line in found] == pytest.approx([1, 2, 3, 4, 5, 6], abs=1e-5)
    for name, measure in ("loss", np.square), ("mae", np.abs):
        expected = [measure(each).mean() for each in errors]
        assert [line[name] for line in found] == pytest.approx(expected, rel=1e-4)
    assert [line.get("val_loss") for line in found] == [None, None, history["val_loss"][0]] * 2


def test_an_epoch_of_unknown_length_keeps_its_validation(tmp_path):
    batches, log = ((X, Y) for _ in range(2)), callbacks.MetricsLog(tmp_path)
    options = {"validation_data": (X, Y), "shuffle": False, "verbose": 0}
    history = model_with().fit(batches, callbacks=[log], **options).history
    assert [line.get("val_loss") for line in lines(tmp_path)] == [None, *history["val_loss"]]


def test_a_second_fit_goes_on_and_a_new_model_starts_a_new_log(tmp_path):
    model = model_with(keras.optimizers.schedules.PolynomialDecay(0.6, 6, 0))
    fit(model, log := callbacks.MetricsLog(tmp_path))
    fit(model, log)
    assert [line["step"] for line in lines(tmp_path)] == [1, 2, 3, 4, 5, 6]
    rates = [line["learning_rate"] for line in lines(tmp_path)]
    assert rates == pytest.approx([0.6, 0.5, 0.4, 0.3, 0.2, 0.1], abs=1e-6)
    keras.distribution.set_distribution(None)
    fit(model_with(steps_per_execution=2), log)
    assert [line["step"] for line in lines(tmp_path)] == [2, 3]
    assert (tmp_path / "metrics-earlier.jsonl").exists()


def test_the_time_limit_stops_early_only_if_steps_are_left(tmp_path):
    model, limit = model_with(), callbacks.TimeLimit(1e-3)
    fit(model, limit, callbacks.MetricsLog(tmp_path), epochs=3)
    assert (limit.reached, model.optimizer.iterations.numpy(), len(lines(tmp_path))) == (True, 1, 1)
    fit(model, limit, steps_per_epoch=1)
    assert not limit.reached
    fit(model, callbacks.TimeLimit("1h"), epochs=2)
    assert model.optimizer.iterations.numpy() == 8


def test_a_logger_serves_again_after_an_error_and_for_a_kerasft_model(tmp_path, llama):
    log, model = callbacks.MetricsLog(tmp_path), model_with()
    fail = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(model, log, fail)
    fit(model, log)
    assert len(lines(tmp_path)) == 6
    ours = kerasft.CausalLM.from_preset(llama)
    ours.compile()
    ours.fit(np.arange(16).reshape(2, 8), callbacks=[log], verbose=0)
    assert [line["step"] for line in lines(tmp_path) if "tokens_per_second" in line] == [1]


def test_wandb_logs_each_step(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    fit(model_with(), callbacks.WandB(tmp_path, mode="disabled"))
    assert json.loads((tmp_path / "wandb" / "logged.json").read_text())["step"] == 3


def test_the_other_callbacks_say_that_they_need_a_kerasft_model(tmp_path):
    with pytest.raises(kerasft.InputError, match="Checkpoint needs a kerasft model.* Sequential"):
        fit(model_with(), callbacks.Checkpoint(tmp_path))
