import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from kerasft.ops import rounding
from kerasft.optimizers.quantized_moments import MOMENTUM, VELOCITY, Blocks
from kerasft.optimizers.slots import Form

THRESHOLDS = np.asarray(rounding.threshold(jnp.arange(1, 1001)))
LEVELS = {
    MOMENTUM: np.linspace(-1, 1, 255) ** 3 * abs(np.linspace(-1, 1, 255)),
    VELOCITY: np.linspace(0, 1, 256) ** 8,
}
scales = st.integers(-15, 15).map(lambda power: 10.0**power)


def rounded(code, value, scale):
    """What the value becomes at each of a thousand steps."""
    codes = code.encode(jnp.full(len(THRESHOLDS), value), scale, THRESHOLDS)
    return np.asarray(code.decode(codes, scale), float)


@pytest.mark.parametrize(("code", "sign"), [(MOMENTUM, 1), (MOMENTUM, -1), (VELOCITY, 1)])
@hypothesis.given(power=st.floats(-7, 0), scale=scales)
def test_a_value_becomes_a_neighbouring_level_and_is_right_on_average(code, sign, power, scale):
    share = sign * 10**power
    found, levels = rounded(code, share * scale, scale) / scale, LEVELS[code]
    above = np.searchsorted(levels, share).clip(1, len(levels) - 1)
    neighbours = levels[above - 1 : above + 1]
    assert np.isclose(found[:, None], neighbours, rtol=1e-5, atol=0).any(1).all()
    assert abs(found.mean() - share) < 0.005 * np.ptp(neighbours)


@hypothesis.given(power=st.floats(-22, 0), scale=scales)
def test_no_velocity_is_flushed_to_zero(power, scale):
    assert rounded(VELOCITY, 10**power * scale, scale).min() > 0


@pytest.mark.parametrize("code", [MOMENTUM, VELOCITY])
@pytest.mark.parametrize("scale", [0.0, 1.0])
def test_zero_stays_zero(code, scale):
    assert not rounded(code, 0.0, scale).any()


@hypothesis.settings(max_examples=15)
@hypothesis.given(rows=st.integers(64, 300), columns=st.sampled_from([1, 16, 64, 129, 200, 576]))
def test_each_value_is_given_the_largest_of_a_run_of_at_least_64(rows, columns):
    x = np.random.default_rng(0).normal(size=(rows, columns)).astype("float32")
    blocks = Blocks.of(Form("kernel", x.shape))
    found = np.asarray(jax.jit(lambda x: blocks.spread(blocks.largest(x)))(x))
    x, found = (x, found) if columns >= 64 else (x.T, found.T)
    assert blocks.size >= 64
    assert blocks.size < 128 or blocks.size % 2
    for start in range(0, x.shape[1], blocks.size):
        run = slice(start, start + blocks.size)
        assert (found[:, run] == abs(x[:, run]).max(1, keepdims=True)).all()
