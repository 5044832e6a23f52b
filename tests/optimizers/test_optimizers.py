import hypothesis
import keras
import numpy as np
import pytest
from hypothesis import strategies as st

import kerasft
from tests import tiny


@pytest.mark.parametrize(
    ("shape", "decay"),
    [
        ("constant", [9, 9, 9, 9, 9, 9]),
        ("linear", [9, 7, 5, 3, 1, 1]),
        ("cosine", [9, 5 + 8**0.5, 5, 5 - 8**0.5, 1, 1]),
    ],
)
def test_a_schedule_warms_up_and_then_runs_to_its_end(shape, decay):
    rate = kerasft.optimizers.Schedule(shape, 9.0, total_steps=6, warmup_steps=2, end=1.0)
    np.testing.assert_allclose([rate(step) for step in range(8)], [3, 6, *decay], rtol=1e-6)


def test_wsd_stays_at_the_peak_until_its_last_steps():
    rate = kerasft.optimizers.Schedule("wsd", 9.0, 8, warmup_steps=2, end=1.0, decay_steps=3)
    expected = [3, 6, 9, 9, 9, 9, 7, 3, 1, 1]
    np.testing.assert_allclose([rate(step) for step in range(10)], expected, rtol=1e-6)


@hypothesis.given(total=st.integers(1, 500), warmup=st.integers(0, 499))
def test_by_default_wsd_decays_over_a_fifth_of_what_follows_the_warm_up(total, warmup):
    hypothesis.assume(warmup < total)
    rates = np.array(kerasft.optimizers.Schedule("wsd", 1.0, total, warmup)(np.arange(501)))
    assert (np.diff(rates[warmup:]) <= 0).all()
    assert 0 <= (rates[warmup : total + 1] < 1).sum() - (total - warmup) / 5 < 1
    assert rates[total] == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize(
    ("shape", "steps", "message"),
    [("cosine", 2, 'for the shape "wsd"'), ("wsd", 9, "1 to the 8 steps"), ("wsd", 0, "from 1")],
)
def test_decay_steps_that_cannot_be_used_are_refused(shape, steps, message):
    with pytest.raises(kerasft.InputError, match=message):
        kerasft.optimizers.Schedule(shape, 1.0, 10, 2, decay_steps=steps)


def test_the_other_shapes_keep_the_config_that_saved_runs_have():
    config = kerasft.optimizers.Schedule("cosine", 1.0, 10).get_config()
    assert list(config) == ["shape", "peak", "total_steps", "warmup_steps", "end"]


def test_norms_and_biases_are_not_decayed(gpt2):
    weights = kerasft.CausalLM.from_preset(gpt2).weights
    before = tiny.snapshot(weights)
    optimizer = kerasft.optimizers.AdamW(1.0, weight_decay=0.5)
    optimizer.apply([weight.value * 0 for weight in weights], weights)
    for weight in weights:
        kept = 0.5 if weight.name in ("kernel", "table") else 1
        np.testing.assert_allclose(weight.numpy(), before[weight.path] * kept, err_msg=weight.path)


def test_epsilon_is_added_after_the_bias_is_corrected():
    weight, optimizer = keras.Variable(np.zeros(2, "float32")), kerasft.optimizers.AdamW(1.0)
    for step in 1, 2:
        optimizer.apply([np.array([1e-8, 1.0], "float32")], [weight])
        np.testing.assert_allclose(weight.numpy(), [-0.5 * step, -step], rtol=1e-4)
    assert optimizer.get_config()["epsilon"] == 1e-8
