"""A `tf.data` dataset of text, as KerasNLP's guides make one."""

import keras
import pytest
import tensorflow as tf

import kerasft
from kerasft.training import texts
from tests import tiny

PAIRS = tiny.pairs(7)
STRINGS = [f"{row['completion']} é" for row in PAIRS]
OPTIONS = {"batch_size": 2, "packing": False, "shuffle": False}


def test_strings_and_dicts_give_the_examples_of_load_dataset(tokenizer):
    slices = tf.data.Dataset.from_tensor_slices
    columns = {
        "prompts": [r["prompt"] for r in PAIRS],
        "responses": [r["completion"] for r in PAIRS],
    }
    for given, rows in (STRINGS, [{"text": text} for text in STRINGS]), (columns, PAIRS):
        expected = kerasft.load_dataset(rows, tokenizer, **OPTIONS).fingerprint
        batched = slices(given).batch(2).cache().prefetch(tf.data.AUTOTUNE)
        assert texts.as_dataset(batched, tokenizer, None).fingerprint == expected
        named = {"prompt": "prompts", "completion": "responses"} if rows is PAIRS else None
        for source in batched, slices(given).filter(lambda _: True):
            loaded = kerasft.load_dataset(source, tokenizer, columns=named, **OPTIONS)
            assert loaded.fingerprint == expected
    with pytest.raises(kerasft.InputError, match="without end"):
        kerasft.load_dataset(batched.repeat(), tokenizer)


def test_fit_takes_a_step_for_each_batch(llama):
    model = kerasft.CausalLM.from_preset(llama)
    model.compile(keras.optimizers.Adam(0.01))
    data = tf.data.Dataset.from_tensor_slices(STRINGS).shuffle(7).batch(2)
    first, last = model.fit(data, epochs=2, verbose=0).history["loss"]
    assert (int(model.optimizer.iterations.numpy()), last < first) == (2 * len(data), True)
