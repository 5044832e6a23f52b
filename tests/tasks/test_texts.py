"""`fit` takes text as KerasNLP's does."""

import grain
import keras
import numpy as np
import pytest

import kerasft
from kerasft.training import texts
from tests import tiny

PAIRS = tiny.pairs(7)
STRINGS = [row["completion"] for row in PAIRS]
COLUMNS = {"prompts": [row["prompt"] for row in PAIRS], "responses": STRINGS}
NAMED = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
source = grain.MapDataset.source


@pytest.mark.parametrize(
    ("given", "size", "rows"),
    [
        (STRINGS, 3, [{"text": text} for text in STRINGS]),
        (np.array(STRINGS, bytes), 3, [{"text": text} for text in STRINGS]),
        (source(STRINGS).batch(3), None, [{"text": text} for text in STRINGS]),
        (COLUMNS, 3, PAIRS),
        (NAMED, 3, PAIRS),
        (source(PAIRS), 3, PAIRS),
        (source(NAMED).batch(3).to_iter_dataset(), None, PAIRS),
    ],
)
def test_each_form_gives_the_batches_of_load_dataset(given, size, rows, tokenizer):
    assert texts.holds_text(given)
    expected = kerasft.load_dataset(rows, tokenizer, batch_size=3, packing=False, shuffle=False)
    assert texts.as_dataset(given, tokenizer, size).fingerprint == expected.fingerprint


def test_a_shuffled_dataset_is_the_same_data_in_every_run(tokenizer):
    found = (
        texts.as_dataset(source(STRINGS).shuffle(n).batch(2), tokenizer, None, True) for n in (1, 2)
    )
    assert len({data.fingerprint for data in found}) == 1


def test_load_dataset_gives_a_function_a_grain_datasets_rows_as_they_are(tokenizer):
    rows, joined = source([{"responses": STRINGS}]), lambda row: " ".join(row["responses"])
    (example,) = kerasft.load_dataset(rows, tokenizer, formatting_func=joined).examples
    assert " ".join(STRINGS) in tokenizer.decode(example.ids)


def test_an_endless_dataset_needs_its_steps(tokenizer, monkeypatch):
    monkeypatch.setattr(texts, "_MOST_ROWS", 50)
    endless = source(STRINGS).repeat().batch(2)
    for each in endless, endless.to_iter_dataset():
        assert len(texts.as_dataset(each, tokenizer, None, most_steps=5)) == 5
        with pytest.raises(kerasft.InputError, match="without end"):
            texts.as_dataset(each, tokenizer, None)
    assert not texts.holds_text(source([{"token_ids": np.ones(4, int)}] * 4).batch(2))


def test_fit_and_evaluate_take_it_as_they_take_the_loaded_data(llama):
    def fitted(train, held_out):
        model = kerasft.CausalLM.from_preset(llama)
        model.compile(keras.optimizers.SGD(0.1))
        train, held_out = train(model.tokenizer), held_out(model.tokenizer)
        history = model.fit(train, validation_data=held_out, shuffle=False, verbose=0).history
        return history, model.evaluate(held_out, verbose=0)

    options = {"batch_size": 2, "packing": False, "shuffle": False}
    assert fitted(
        lambda _: source(NAMED[:5]).batch(2), lambda _: source(NAMED[5:]).batch(2)
    ) == fitted(
        lambda tokenizer: kerasft.load_dataset(PAIRS[:5], tokenizer, **options),
        lambda tokenizer: kerasft.load_dataset(PAIRS[5:], tokenizer, **options),
    )
