"""A KerasNLP model that stays one, under our mesh, time limit and loggers."""

import json

import keras
import numpy as np
import pytest

import kerasft
from tests.keras_nlp import peers


def trained(distribution, folder, *callbacks):
    keras.distribution.set_distribution(distribution)
    model = peers.causal_lm("gemma", vocabulary_size=424)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01), loss)
    callbacks = [kerasft.callbacks.MetricsLog(folder), *callbacks]
    texts = peers.corpus()[:24]
    model.fit(texts, batch_size=8, epochs=2, shuffle=False, callbacks=callbacks, verbose=0)
    return model, [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_it_trains_sharded_to_the_losses_of_one_device(tmp_path, capsys):
    _, expected = trained(None, tmp_path / "plain")
    watching = kerasft.callbacks.Progress(), kerasft.callbacks.TensorBoard(tmp_path)
    model, lines = trained(kerasft.distribute(), tmp_path, *watching)
    for variable in *model.weights, *model.optimizer.variables[2:]:
        assert variable.value.addressable_shards[0].data.size * 8 == variable.value.size
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    losses = [line["loss"] for line in lines]
    assert losses == pytest.approx([line["loss"] for line in expected], rel=1e-4)
    assert losses[-1] < losses[0]
    assert "step 6/6" in capsys.readouterr().err
    assert next((tmp_path / "tensorboard").iterdir()).read_bytes().count(b"learning_rate") == 6
    ids = np.arange(64).reshape(8, 8)
    peers.assert_same_logits(kerasft.CausalLM.from_preset(model), model, ids)


def test_the_time_limit_stops_it(tmp_path):
    limit = kerasft.callbacks.TimeLimit(0.001)
    model, lines = trained(kerasft.distribute(tensor=2), tmp_path, limit)
    assert limit.reached
    assert len(lines) == model.optimizer.iterations.numpy() == 1
