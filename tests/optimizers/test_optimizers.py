import keras
import numpy as np
import pytest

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
