"""What `fit` makes of its arguments, of an earlier call and of a subclass."""

import hypothesis
import jax
import keras
import numpy as np
import pytest
from hypothesis import strategies as st

import kerasft
from kerasft.backbones import inputs
from kerasft.formats.preset import Preset
from tests import small_run, tiny


@pytest.fixture
def model(llama):
    return kerasft.CausalLM.from_preset(llama)


def test_transformers_labels_train_each_next_token(model):
    ids = tiny.token_ids(2, 12)
    labels = np.where(np.arange(12) < 5, -100, ids)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    expected = float(loss(ids[:, 5:], model(ids)[:, 4:-1]))
    model.compile(keras.optimizers.SGD(0.0))
    history = model.fit(ids, labels.tolist(), validation_data=(ids + 1, ids + 1), verbose=0).history
    assert history["loss"][0] == pytest.approx(expected, rel=1e-5)
    whole = float(loss(ids[:, 1:] + 1, model(ids + 1)[:, :-1]))
    assert history["val_loss"][0] == pytest.approx(whole, rel=1e-5)


@hypothesis.given(seed=st.integers(0, 999), masking=st.sampled_from(["-100", "weights"]))
def test_labels_and_shifted_targets_give_the_same_rows(llama, seed, masking):
    draw = np.random.default_rng(seed)
    # Tokens repeat, but not from the fourth to the fifth, which is always trained.
    ids = draw.integers(0, 3, (2, 8)) + 3 * (np.arange(8) == 4)
    mask = (np.arange(8) >= draw.integers(0, 3, (2, 1))) & (np.arange(8) < draw.integers(5, 9))
    weights = draw.integers(0, 3, (2, 8)) * mask + (np.arange(8) == 4)
    wanted = np.pad(weights[:, 1:] * mask[:, :-1], [(0, 0), (0, 1)])
    if masking == "-100":
        wanted = np.sign(wanted)
    x, following = {"token_ids": ids, "padding_mask": mask}, np.roll(ids, -1, 1)
    for y, given in (ids, weights), (following, wanted):
        data = (x, np.where(given, y, -100)) if masking == "-100" else (x, y, given)
        rows = inputs.with_targets(data, Preset(llama).spec)
        np.testing.assert_array_equal(rows.target_weights, wanted)
        np.testing.assert_array_equal(rows.target_ids[wanted > 0], following[wanted > 0])


def test_a_label_on_the_last_token_alone_is_predicted_from_the_one_before(llama):
    data = np.array([[4, 5, 6]]), np.array([[-100, -100, 6]])
    rows = inputs.with_targets(data, Preset(llama).spec)
    assert (rows.target_weights.tolist(), rows.target_ids[0, 1]) == ([[0, 1, 0]], 6)


def steps_of(model, data, *callbacks, **options):
    """Each step's loss, which depends on its batch, its dropout and all the steps before."""
    losses = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: losses.append(logs["loss"])
    )
    model.fit(data, callbacks=[note, *callbacks], verbose=0, **options)
    return [float(loss) for loss in losses]


@pytest.fixture(scope="module")
def unbroken(llama):
    keras.distribution.set_distribution(kerasft.distribute(devices=jax.devices()[:1]))
    return steps_of(*small_run.new(llama), epochs=3)


@pytest.mark.slow
def test_later_calls_go_on_as_one_unbroken_call_would(llama, unbroken, tmp_path):
    model, data = small_run.new(llama)
    found = steps_of(model, data, steps_per_epoch=3) + steps_of(model, data)
    found += steps_of(model, data, small_run.At(1, small_run.stop))
    model.save(tmp_path / "model.keras")
    found += steps_of(keras.saving.load_model(tmp_path / "model.keras"), small_run.new(llama)[1])
    assert found == unbroken


def test_each_dataset_has_its_own_place_and_initial_epoch_names_one(llama):
    (model, data), (_, other) = small_run.new(llama), small_run.new(llama, seed=1)

    def tokens(data, **options):
        model.fit(data, steps_per_epoch=2, verbose=0, **options)
        return model.cursor.tokens

    def in_steps(data, first):
        return sum(data.batch(step).padding_mask.sum() for step in (first, first + 1))

    assert len({in_steps(each, first) for each in (data, other) for first in (0, 2)}) == 4
    assert [tokens(each) for each in (data, other, data, other)] == [
        in_steps(each, first) for first in (0, 2) for each in (data, other)
    ]
    assert tokens(data, initial_epoch=0) == in_steps(data, 0)
    assert tokens(other, initial_epoch=1, epochs=2) == in_steps(other, 2)


def test_text_in_any_container_is_told_of_load_dataset(model):
    pandas = pytest.importorskip("pandas")
    texts, ids = ["some", "strings"], tiny.token_ids()
    model.compile()
    arrays = [np.array(texts, kind) for kind in (str, bytes, object)]
    tables = [pandas.Series(texts), pandas.Series(texts, dtype="string"), pandas.DataFrame(texts)]
    for x in texts, {"token_ids": texts}, *arrays:
        for call in model.predict, model:
            with pytest.raises(kerasft.InputError, match="takes tokens.*load_dataset"):
                call(x)
        with pytest.raises(kerasft.InputError, match="load_dataset"):
            model.fit(ids, x)
    for x in tuple(texts), *tables:
        for call in model.fit, model.evaluate, model.predict, model:
            with pytest.raises(kerasft.InputError, match="takes tokens.*load_dataset"):
                call(x)
        for options in {"validation_data": x}, {"validation_data": (x,)}, {"y": x}:
            with pytest.raises(kerasft.InputError, match="load_dataset"):
                model.fit(ids, **options)
    assert not model.optimizer.built


@pytest.mark.parametrize("name", ["compute_loss", "compute_metrics", "call"])
def test_an_override_that_would_never_be_called_is_refused(llama, name):
    model = type("Mine", (kerasft.CausalLM,), {name: lambda self, x: 0.0}).from_preset(llama)
    model.compile()
    for call in model.fit, model.evaluate, model.train_on_batch, model.test_on_batch:
        with pytest.raises(
            kerasft.InputError, match=f"Mine overrides {name}.*(TokenLoss|callback|metrics=)"
        ):
            call(tiny.token_ids())


def test_overridden_steps_are_used(llama):
    class Reversing(kerasft.CausalLM):
        def train_step(self, state, data):
            return super().train_step(state, data[:, ::-1])

        def test_step(self, state, data):
            return super().test_step(state, data[:, ::-1])

    model, ids = Reversing.from_preset(llama), tiny.token_ids()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    expected = pytest.approx(float(loss(ids[:, -2::-1], model(ids[:, ::-1])[:, :-1])), rel=1e-5)
    model.compile()
    assert model.evaluate(ids, verbose=0)[0] == expected
    assert model.fit(ids, verbose=0).history["loss"][0] == expected


def test_weights_without_targets_say_which_tokens_are_trained(model):
    ids, weights = tiny.token_ids(2, 12), np.tile(np.arange(12) >= 5, (2, 1))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    expected = pytest.approx(float(loss(ids[:, 5:], model(ids)[:, 4:-1])), rel=1e-5)
    model.compile(keras.optimizers.SGD(0.0))
    assert model.evaluate(ids, sample_weight=weights, verbose=0)[0] == expected
    assert model.fit(ids, sample_weight=weights, verbose=0).history["loss"][0] == expected


def test_validation_leaves_out_examples_that_are_trained(llama, caplog):
    model, data = small_run.new(llama)
    new, options = tiny.pairs(2, seed=5), {"batch_size": 2, "packing": False}
    both = kerasft.load_dataset(tiny.pairs(3) + new, model.tokenizer, **options)
    found = model.fit(data, validation_data=both, verbose=0).history["val_loss"][0]
    expected = model.evaluate(kerasft.load_dataset(new, model.tokenizer, **options), verbose=0)[0]
    assert found == pytest.approx(expected, rel=1e-5)
    assert "Left out 3 examples" in caplog.text
    with pytest.raises(kerasft.InputError, match="none is left"):
        model.fit(data, validation_data=small_run.new(llama)[1])


def test_validation_leaves_out_rows_of_ids_that_are_trained(model, caplog):
    ids = tiny.token_ids(3)
    model.compile(keras.optimizers.SGD(0.0))
    expected = pytest.approx(model.evaluate(ids[2:], verbose=0)[0], rel=1e-5)
    mask = np.tile(np.arange(26) >= 2, (3, 1))
    padded = {"token_ids": np.pad(ids, [(0, 0), (2, 0)]).astype("int16"), "padding_mask": mask}
    given = model.fit(ids[:2], validation_data=(padded, padded["token_ids"]), verbose=0)
    assert given.history["val_loss"][0] == expected
    split = model.fit(ids[[0, 1, 1, 2]], validation_split=0.5, verbose=0)
    assert split.history["val_loss"][0] == expected
    assert "Left out 2 rows" in caplog.text
    assert "Left out 1 row " in caplog.text
    with pytest.raises(kerasft.InputError, match="none is left"):
        model.fit(ids, validation_data=ids[:1])
