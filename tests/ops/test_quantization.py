import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kerasft.ops import rounding
from kerasft.ops.quantization import Int8, bytes_per_value, named


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "half_step"), [("int8", 0.5 / 127), ("int8-g32", 0.5 / 127), ("nf4", 0.152)]
)
@hypothesis.given(st.integers(0, 99), st.sampled_from([1, 47, 128, 131]), st.integers(-20, 20))
def test_each_value_is_within_half_a_step_of_its_own_scale(name, half_step, seed, inputs, power):
    scheme, draw = named(name), np.random.default_rng(seed)
    matrix = draw.standard_t(3, (2, inputs, 3)) * 10.0**power * [1, 1000, 0]
    codes, scales = jax.jit(scheme.encode)(matrix := matrix.astype(np.float32))
    assert (codes.dtype, (codes.shape[1], scales.shape[1])) == (scheme.dtype, scheme.rows(inputs))
    assert (codes.nbytes + scales.nbytes) / matrix.size == bytes_per_value(scheme, inputs)
    decoded = jax.jit(scheme.decode, static_argnums=2)(codes, scales, inputs)
    for start in range(0, inputs, size := inputs if name == "int8" else scheme.block):
        own, found = (x[:, start : start + size] for x in (matrix, decoded))
        assert (np.abs(found - own) <= 1.001 * half_step * np.abs(own).max(1, keepdims=True)).all()
    np.testing.assert_array_equal(jax.jit(scheme.encode)(decoded)[0], codes)


@pytest.mark.parametrize("name", ["int8", "int8-g32", "nf4"])
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_not_hidden(name, fault):
    matrix = np.array([[1, 1], [fault, 2]], np.float32)
    decoded = named(name).decode(*named(name).encode(matrix), 2)
    assert np.isfinite(decoded).all(0).tolist() == [False, True]


def after_changes(matrix, change, steps):
    scheme = Int8(32, trains=True)

    def add(step, held):
        return scheme.add(*held, change, rounding.thresholds(matrix.shape, step))

    return scheme.decode(*jax.lax.fori_loop(0, steps, add, scheme.encode(matrix)), len(matrix))


@pytest.mark.parametrize("levels", [0.01, -0.3, 2.5])
def test_changes_add_up_however_small_they_are_beside_a_level(levels):
    matrix = np.random.default_rng(0).uniform(-1, 1, (70, 50)).astype(np.float32)
    error = after_changes(matrix, jnp.full(matrix.shape, levels / 127), 200) - matrix
    error = np.asarray(error) * 127 - 200 * levels
    assert abs(error.mean()) < 0.02 * abs(200 * levels)
    assert error.std() < 2 + 0.03 * abs(200 * levels)


def test_weights_that_are_not_changed_stay_as_they_are_and_zeros_can_grow():
    matrix = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32) * [1, 0, 0]
    found = after_changes(matrix, jnp.zeros(matrix.shape) + jnp.array([0, 0, 1e-9]), 50)
    np.testing.assert_array_equal(found[:, :2], after_changes(matrix, matrix, 0)[:, :2])
    np.testing.assert_allclose(found[:, 2], 50e-9, rtol=0.05)
