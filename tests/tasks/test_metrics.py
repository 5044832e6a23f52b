import keras
import numpy as np
import pytest
from keras import metrics

import kerasft
from kerasft import callbacks
from tests import small_run, tiny


class Highest(metrics.Metric):
    def __init__(self):
        super().__init__(name="highest")
        self.value = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(keras.ops.maximum(self.value, keras.ops.max(y_pred)))

    def result(self):
        return self.value


def spread(y_true, y_pred):
    return keras.ops.std(y_pred, axis=-1)


def test_keras_metrics_get_what_whole_logits_would_give_them(llama, tmp_path, capsys):
    model, ids = kerasft.CausalLM.from_preset(llama), tiny.token_ids(4, 150)
    labels = np.where(np.random.default_rng(0).random(ids.shape) < 0.3, np.roll(ids, 7), -100)
    top, logits = (
        metrics.SparseTopKCategoricalAccuracy(40, "top"),
        np.array(model(ids))[labels >= 0],
    )
    expected = {"top": float(top(labels[labels >= 0], logits)), "spread": logits.std(-1).mean()}
    model.compile(keras.optimizers.SGD(0.0), metrics=[spread], weighted_metrics=[top])
    watching = [callbacks.MetricsLog(tmp_path), callbacks.Report(tmp_path), callbacks.Progress()]
    history = model.fit(ids, labels, batch_size=2, callbacks=watching, verbose=0).history
    assert {name: history[name][0] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert np.mean([line["spread"] for line in small_run.learned(tmp_path)]) == pytest.approx(
        expected["spread"], rel=0.01
    )
    assert "spread" in capsys.readouterr().err
    assert "<figcaption>spread" in (tmp_path / "report.html").read_text()


def test_a_reward_function_scores_replies_with_their_rows_and_chooses_the_best(llama, tmp_path):
    def scripted(prompts, completions, answer, colour):
        seen.append((prompts, completions, answer, colour))
        return [[0.1, 0.2, 0.9, 0.3][model.cursor.step]] * len(prompts)

    seen, rows = [], [row | {"colour": n} for n, row in enumerate(tiny.pairs(10))]
    model = kerasft.CausalLM.from_preset(
        tiny.write_llama(tmp_path / "llama", eos_token_id=[*range(200)])
    )
    model.compile(metrics=[scripted])
    given = [{"prompt": "bad"}, *rows]
    train, held_out = kerasft.load_dataset(given, model.tokenizer, skip_bad_rows=True).split(0.3)
    checkpoint = callbacks.Checkpoint(tmp_path / "run")
    validation = callbacks.Validation(held_out, every_steps=1, monitor="scripted")
    model.fit(train, steps_per_epoch=3, callbacks=[validation, checkpoint], verbose=0)
    assert checkpoint.best.endswith("/2")
    prompts, completions, answers, colours = seen[-1]
    assert len(colours) == 3
    assert prompts == [rows[n]["prompt"] for n in colours]
    assert answers == [rows[n]["completion"] for n in colours]
    assert completions == model.generate(prompts)
    bare = kerasft.load_prompts([row | {"answer": ""} for row in rows], model.tokenizer)
    assert model.evaluate(bare, return_dict=True) == {"scripted": pytest.approx(0.3)}


@pytest.mark.parametrize(
    ("metric", "complaint"),
    [
        (Highest, "depends on how a batch is divided"),
        (lambda: "exact_mach", "Did you mean exact_match"),
        (lambda: metrics.F1Score(), "cannot take labels of shape"),
        (lambda: metrics.SparseCategoricalAccuracy("loss"), "Two metrics are called loss"),
    ],
)
def test_a_metric_that_would_be_wrong_is_refused(llama, metric, complaint):
    with pytest.raises(kerasft.InputError, match=complaint):
        kerasft.CausalLM.from_preset(llama).compile(metrics=[metric()])


@pytest.mark.slow
@pytest.mark.parametrize("failing_at", [1, 2])
def test_a_failure_in_validation_loses_no_step_and_is_made_up_for(llama, tmp_path, failing_at):
    def train(failing_at):
        def steps(completions, **columns):
            scored.append(step := model.cursor.step)
            return [step / (step != failing_at)] * len(completions)

        model = kerasft.CausalLM.from_preset(stopping)
        model.compile(metrics=[steps])
        data, held_out = kerasft.load_dataset(tiny.pairs(10), model.tokenizer).split(0.3)
        validation = callbacks.Validation(held_out, every_steps=1, monitor="steps")
        saving = [callbacks.MetricsLog(tmp_path / "run"), callbacks.Checkpoint(tmp_path / "run")]
        model.fit(data, steps_per_epoch=2, callbacks=[validation, *saving], verbose=0)
        return validation

    scored, stopping = [], tiny.write_llama(tmp_path / "llama", eos_token_id=[*range(200)])
    with pytest.raises(kerasft.InputError, match="steps raised ZeroDivisionError"):
        train(failing_at)
    scored.clear()
    assert train(None).losses() == {"before": 0, "after": 2}
    assert failing_at in scored
    assert len(small_run.learned(tmp_path / "run")) == 2
