import jax
import keras
import numpy as np
import pytest

import kerasft
from kerasft import callbacks
from tests import small_run, tiny

NAMES, ROWS = ["cat", "dog", "mat"], tiny.tickets(24)
TEXTS = [row["text"] for row in ROWS]


@pytest.fixture
def model(llama):
    return tiny.stir_head(kerasft.TextClassifier.from_preset(llama, class_names=NAMES))


def test_packed_examples_that_share_a_start_give_the_metrics_of_each_alone(model, caplog):
    rows = [row | {"text": "two birds saw the red mat and " * 6 + row["text"]} for row in ROWS]
    ids = [model.tokenizer.encode(row["text"]) for row in rows]
    mask = np.arange(80) < np.array([*map(len, ids)])[:, None]
    padded = np.array([np.pad(each, (0, 80 - len(each))) for each in ids])
    logits = np.array(model({"token_ids": padded, "padding_mask": mask}))
    np.testing.assert_allclose(model.predict([row["text"] for row in rows]), logits, atol=1e-5)

    model.compile(
        keras.optimizers.SGD(0.0), metrics=[keras.metrics.SparseTopKCategoricalAccuracy(2, "top")]
    )
    found = model.fit(
        kerasft.load_labelled(rows, model.tokenizer, batch_size=4, max_length=256), verbose=0
    ).history
    assert "computed once" in caplog.text
    true, said = np.array([NAMES.index(row["label"]) for row in rows]), logits.argmax(1)
    f1 = [
        2 * np.sum((true == n) & (said == n)) / (np.sum(true == n) + np.sum(said == n))
        for n in range(3)
    ]
    expected = {
        "loss": -np.mean(np.array(jax.nn.log_softmax(logits))[np.arange(24), true]),
        "macro_f1": np.mean(f1),
    }
    expected |= {"accuracy": np.mean(true == said), "top": np.mean(true != logits.argmin(1))}
    assert {name: value[0] for name, value in found.items()} == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_run_resumes_loads_again_and_is_the_same_on_a_mesh(llama, tmp_path):
    def train(folder, *more):
        model = kerasft.TextClassifier.from_preset(llama, class_names=NAMES, quantize="nf4")
        model.compile(keras.optimizers.Adam(0.01))
        data = kerasft.load_labelled(ROWS, model.tokenizer, batch_size=2)
        saving = [callbacks.MetricsLog(folder), callbacks.Report(folder), *more]
        history = model.fit(
            data,
            epochs=2,
            callbacks=[*saving, callbacks.Checkpoint(folder, every_steps=2)],
            verbose=0,
        )
        return model, history.history["macro_f1"]

    model, expected = train(tmp_path / "unbroken")
    with pytest.raises(RuntimeError, match="crashed"):
        train(tmp_path / "run", small_run.At(3, small_run.crash))
    assert train(tmp_path / "run")[1] == expected
    assert small_run.learned(tmp_path / "run") == small_run.learned(tmp_path / "unbroken")
    assert "Confusion matrix of the last epoch" in (tmp_path / "run" / "report.html").read_text()

    model.save(tmp_path / "model.keras")
    for again in (
        kerasft.TextClassifier.from_preset(tmp_path / "run"),
        keras.saving.load_model(tmp_path / "model.keras"),
    ):
        assert again.class_names == NAMES
        np.testing.assert_array_equal(again.predict(TEXTS), model.predict(TEXTS))
    keras.distribution.set_distribution(kerasft.distribute(fsdp=2, tensor=2, sequence=2))
    np.testing.assert_allclose(
        train(tmp_path / "mesh")[0].predict(TEXTS), model.predict(TEXTS), atol=1e-3
    )


def test_a_classifier_keeps_its_head_only_for_its_own_classes(model, llama, tmp_path, caplog):
    model.export_to_transformers(tmp_path / "out")
    load, head = kerasft.TextClassifier.from_preset, model.head.weights[0].numpy()
    np.testing.assert_array_equal(load(tmp_path / "out", num_classes=3).head.weights[0], head)
    assert not load(tmp_path / "out", class_names=["a", "b", "c"]).head.weights[0].numpy().any()
    assert "gets a new head" in caplog.text
    for source, options, complaint in [
        (tmp_path / "out", {"class_names": NAMES[::-1]}, "in another order"),
        (llama, {}, "needs class_names"),
        (llama, {"class_names": "cat"}, "must be a list"),
        (llama, {"class_names": ["cat", "cat"]}, "its own name"),
    ]:
        with pytest.raises(kerasft.InputError, match=complaint):
            load(source, **options)
    with pytest.raises(kerasft.InputError, match=r"is a classifier.*TextClassifier\.from_preset"):
        kerasft.CausalLM.from_preset(tmp_path / "out")
    with pytest.raises(kerasft.InputError, match="num_classes=1"):
        model.compile(loss=kerasft.losses.BradleyTerry())


def test_a_language_models_adapter_becomes_a_reward_models(llama, tmp_path):
    tuned = kerasft.CausalLM.from_preset(llama)
    tuned.enable_lora(2)
    tiny.stir_adapter(tuned).export_to_peft(tmp_path / "adapter")
    model, ids = (
        kerasft.TextClassifier.from_preset(tmp_path / "adapter", num_classes=1),
        tiny.token_ids(),
    )
    np.testing.assert_allclose(model.backbone(ids), tuned.backbone(ids), atol=1e-6)
