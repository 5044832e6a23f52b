import jax
import keras
import numpy as np
import pytest

import kerasft
from tests import tiny


class Steps(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.logs = []

    def on_train_batch_end(self, batch, logs=None):
        self.logs.append(dict(logs))


@pytest.fixture
def model(llama):
    return kerasft.CausalLM.from_preset(llama)


def test_a_tuned_model_gives_its_reply_and_stops(model):
    rows = [tiny.chat("cat", "red mat"), tiny.chat("dog", "two birds sat")]
    data = kerasft.load_dataset(rows, model.tokenizer, batch_size=2)
    model.compile(keras.optimizers.AdamW(1e-2))
    history = model.fit(
        data, epochs=30, validation_data=data, validation_freq=10, verbose=0
    ).history
    assert history["val_loss"][-1] < 0.1 < history["loss"][0]
    assert model.generate(["cat", "dog"]) == ["red mat", "two birds sat"]


def test_steps_log_their_own_loss_and_epochs_the_mean_over_tokens(model):
    data, steps = kerasft.load_dataset(tiny.pairs(12), model.tokenizer, batch_size=3), Steps()
    model.compile(keras.optimizers.SGD(0.0))
    epoch = model.fit(data, callbacks=[steps], verbose=0).history["loss"][0]
    last = model.evaluate(data.batch(len(data) - 1), verbose=0)[0]
    counts = [batch.target_weights.sum() for batch in data]
    assert steps.logs[-1]["loss"] == pytest.approx(last, rel=1e-5)
    assert epoch == pytest.approx(model.evaluate(data, verbose=0)[0], rel=1e-5)
    assert epoch == pytest.approx(np.average([s["loss"] for s in steps.logs], weights=counts))
    assert sum(step["tokens"] for step in steps.logs) == data.tokens


def test_the_step_is_traced_once(model, monkeypatch):
    traces, step = [], type(model).train_step
    monkeypatch.setattr(type(model), "train_step", lambda *args: traces.append(1) or step(*args))
    data = kerasft.load_dataset(tiny.pairs(12), model.tokenizer, batch_size=3)
    model.compile()
    halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2 if epoch else rate)
    model.fit(data, epochs=2, validation_data=data, callbacks=[halve], verbose=0)
    assert traces == [1]


def test_a_callback_can_use_the_model_by_any_name(model):
    seen = []
    look = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: seen.append(model([[1]]))
    )
    model.compile()
    model.fit(tiny.token_ids().tolist(), batch_size=1, callbacks=[look], verbose=0)
    np.testing.assert_array_equal(seen[-1], model([[1]]))
    assert (seen[0] != seen[1]).any()


def test_keras_own_backup_resumes_on_the_right_batches(model, tmp_path):
    data, steps = kerasft.load_dataset(tiny.pairs(12), model.tokenizer, packing=False), Steps()
    options = {"epochs": 3, "steps_per_epoch": 2, "verbose": 0}
    crash = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (2 - epoch))
    model.compile()
    with pytest.raises(ZeroDivisionError):
        model.fit(data, callbacks=[keras.callbacks.BackupAndRestore(tmp_path), crash], **options)
    model.fit(data, callbacks=[keras.callbacks.BackupAndRestore(tmp_path), steps], **options)
    expected = [data.batch(step).padding_mask.sum() for step in (4, 5)]
    assert [step["tokens"] for step in steps.logs] == expected


def test_clipping_scales_the_whole_gradient(model):
    before, steps = tiny.snapshot(model.weights), Steps()
    model.compile(keras.optimizers.SGD(1.0, global_clipnorm=0.25))
    model.fit(tiny.token_ids(), callbacks=[steps], verbose=0)
    moved = [before[path] - value for path, value in tiny.snapshot(model.weights).items()]
    assert steps.logs[0]["grad_norm"] > 0.5
    assert np.sqrt(sum(np.square(x).sum() for x in moved)) == pytest.approx(0.25, rel=1e-4)


def test_arrays_train_as_kerasnlp_gives_them(model):
    ids = tiny.token_ids(4, 17)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(loss=loss)
    x = {"token_ids": ids[:, :-1], "padding_mask": np.ones((4, 16), bool)}
    weights = np.tile(np.arange(16) >= 6, (4, 1))
    expected = loss(ids[:, 7:], model.predict(x, verbose=0)[:, 6:])
    options = {"sample_weight": weights, "validation_data": [x, ids[:, 1:]], "verbose": 0}
    history = model.fit(x, ids[:, 1:], **options).history
    assert history["loss"][0] == pytest.approx(float(expected), rel=1e-5)


def test_a_batch_with_no_target_has_finite_gradients_and_changes_nothing(model):
    ids, steps = tiny.token_ids(), Steps()
    model.compile(keras.optimizers.AdamW(0.1))
    before = tiny.snapshot(model.weights)
    model.fit(ids, ids, sample_weight=np.zeros(ids.shape), callbacks=[steps], verbose=0)
    assert (steps.logs[0]["loss"], steps.logs[0]["grad_norm"]) == (0, 0)
    np.testing.assert_equal(tiny.snapshot(model.weights), before)


def test_a_step_that_is_not_finite_changes_nothing_and_is_reported(llama, caplog):
    ids = tiny.token_ids(3)

    def train(rows, weights):
        model = kerasft.CausalLM.from_preset(llama)
        model.compile(keras.optimizers.AdamW(0.01, name="adamw"))
        options = {"sample_weight": np.array(weights), "shuffle": False, "verbose": 0}
        history = model.fit(ids[rows], ids[rows], 1, **options).history
        return history, tiny.snapshot(model.weights + model.optimizer.variables)

    np.testing.assert_equal(train([0, 1, 2], [1, np.nan, 1]), train([0, 2], [1.0, 1.0]))
    assert "Step 2 was skipped" in caplog.text


def test_several_such_steps_stop_the_run_and_leave_the_model_whole(model):
    ids, before = tiny.token_ids(8), tiny.snapshot(model.weights)
    model.compile()
    with pytest.raises(kerasft.DivergedError, match="5 steps in a row.*at step 5"):
        model.fit(ids, ids, 1, sample_weight=np.full(8, np.inf), verbose=0)
    np.testing.assert_equal(tiny.snapshot(model.weights), before)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_what_trains_is_float32_on_a_bfloat16_base(llama, lora):
    model = kerasft.CausalLM.from_preset(llama, dtype="bfloat16")
    if lora:
        model.enable_lora(4)
    before = tiny.snapshot(model.weights)
    model.compile(keras.optimizers.AdamW(1e-6))
    loss = model.fit(tiny.token_ids(), epochs=2, verbose=0).history["loss"][0]
    slots = [variable for variable in model.optimizer.variables if variable.shape]
    assert {variable.dtype for variable in model.trainable_weights + slots} == {"float32"}
    assert {w.dtype for w in model.non_trainable_weights} == ({"bfloat16"} if lora else set())
    for weight in model.weights:
        assert (weight.numpy() != before[weight.path]).any() == weight.trainable, weight.path
    exact = kerasft.CausalLM.from_preset(llama).evaluate(tiny.token_ids(), verbose=0)[0]
    assert loss == pytest.approx(exact, rel=0.01)


def test_a_lora_target_that_matches_nothing_lists_the_valid_names(model):
    with pytest.raises(kerasft.InputError, match="'c_attn' matches no.*q_proj, k_proj, v_proj"):
        model.enable_lora(4, target_modules=["q_proj", "c_attn"])
    assert not model.non_trainable_weights


def test_lora_after_training_needs_a_new_optimizer(model):
    model.compile()
    model.fit(tiny.token_ids(), verbose=0)
    model.backbone.enable_lora(2)
    with pytest.raises(kerasft.InputError, match="compile again"):
        model.fit(tiny.token_ids(), verbose=0)


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda m, d: m.fit(d), "model.compile"),
        (lambda m, d: m.compile(loss="mse"), "kerasft.losses"),
        (lambda m, d: m.compile(metrics=["acuracy"]), "acuracy"),
        (lambda m, d: m.compile(keras.optimizers.SGD(gradient_accumulation_steps=2)), "averages"),
        (lambda m, d: m.compile() or m.fit(d, batch_size=4), "Give it to load_dataset"),
        (lambda m, d: m.compile() or m.fit(d, validation_split=0.1), "data.split"),
        (lambda m, d: m.compile() or m.fit(np.ones((1, 2), int), ["a cat"]), "load_dataset"),
        (lambda m, d: m.compile() or m.fit(d, epochs=0.5), "epochs must be a whole number"),
        (lambda m, d: m.compile() or m.fit((d, d)), "validation_data=held_out"),
        (
            lambda m, d: m.compile() or m.fit(d, callbacks=[kerasft.callbacks.Progress]),
            r"the class Progress.*Progress\(",
        ),
        (lambda m, d: m.compile(optimizer=2e-4), r"AdamW\(.*Received: 0.0002"),
        (lambda m, d: m.compile(optimizer="adamw_torch"), r"AdamW\(.*Received: 'adamw_torch'"),
        (lambda m, d: kerasft.CausalLM("org/name"), "CausalLM.from_preset"),
        (lambda m, d: kerasft.load_dataset([], m.tokenizer, batch_size="4"), "a number.*'4'"),
        (lambda m, d: kerasft.load_dataset([], m.tokenizer, batch_size=2.5), "a whole number"),
        (lambda m, d: kerasft.load_dataset([], m.tokenizer, columns="text=a"), "must be a dict"),
        (lambda m, d: kerasft.load_dataset(["a cat", "sat"], m.tokenizer), 'as {"text"'),
        (lambda m, d: m(np.array([[1, 999]])), "Received: 999"),
        (lambda m, d: m({"input_ids": np.array([[1]])}), "Received: input_ids"),
        (lambda m, d: m.compile() or m.fit(np.ones((2, 4), int), np.ones(2)), "y must hold"),
        (lambda m, d: m.compile(keras.optimizers.SGD(loss_scale_factor=8)), "scales the loss"),
        (lambda m, d: m.evaluate([[1, 999]]), "Received: 999"),
        (lambda m, d: m([[1, 2], [1]]), "one length"),
        (lambda m, d: m.enable_lora(0), "rank"),
        (lambda m, d: m.enable_lora(2) or m.enable_lora(2), "already has an adapter"),
        (
            lambda m, d: keras.distribution.set_distribution(kerasft.distribute()) or m.evaluate(d),
            "before",
        ),
    ],
)
def test_a_mistake_is_named_and_the_weights_survive_it(model, mistake, complaint):
    before = tiny.snapshot(model.weights)
    with pytest.raises(kerasft.InputError, match=complaint):
        mistake(model, kerasft.load_dataset(tiny.pairs(2), model.tokenizer))
    np.testing.assert_equal(tiny.snapshot(model.backbone.base_weights()), before)


@pytest.mark.parametrize(
    "mistake", [{"metrics": ["acuracy"]}, {"optimizer": "adamw_torch"}], ids=str
)
def test_a_refused_compile_leaves_the_earlier_one_in_force(model, mistake):
    model.compile(neftune_noise_alpha=5)
    before, references = model.get_compile_config(), model.references
    with pytest.raises(kerasft.InputError):
        model.compile(loss=kerasft.losses.DPO(), **mistake)
    assert model.get_compile_config() == before
    assert model.references is references


def test_a_whole_number_may_be_spelled_as_a_float(model):
    data = kerasft.load_dataset(tiny.pairs(9), model.tokenizer, max_length=1e2, batch_size=2.0)
    assert data.batch(0).token_ids.shape == (2, 100)


def test_learned_positions_limit_the_length(gpt2):
    model = kerasft.CausalLM.from_preset(gpt2)
    data = kerasft.load_dataset([{"text": "x" * 300}], model.tokenizer, max_length=512)
    with pytest.raises(kerasft.InputError, match="256 learned positions.*302 tokens"):
        model.evaluate(data)


def test_the_program_does_not_grow_with_depth(tmp_path):
    def size(depth):
        folder = tiny.write_llama(tmp_path / str(depth), num_hidden_layers=depth)
        model = kerasft.CausalLM.from_preset(folder, load_weights=False)
        return len(jax.jit(model).lower(tiny.token_ids()).as_text().splitlines())

    assert size(12) < 1.05 * size(2)
