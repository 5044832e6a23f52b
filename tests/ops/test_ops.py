import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec

import kerasft
from kerasft.ops.cross_entropy import Chunking, cross_entropy
from kerasft.ops.quantization import NF4
from kerasft.ops.sampling import kept, sample
from tests import collectives


def assert_same_value_and_gradients(ours, plain, *arrays):
    results = [
        jax.jit(jax.value_and_grad(function, range(len(arrays))))(*arrays)
        for function in (ours, plain)
    ]
    for found, expected in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("mesh", [{"devices": jax.devices()[:1]}, {"tensor": 2, "sequence": 2}])
@pytest.mark.parametrize("density", [0, 0.4, 1])
def test_the_chunked_loss_equals_the_loss_on_full_logits(mesh, density):
    draw, distribution = np.random.default_rng(0), kerasft.distribute(**mesh)
    hidden, head = (draw.normal(size=s).astype(np.float32) for s in [(2, 22, 8), (13, 8)])
    targets = draw.integers(0, 13, (2, 22))
    weights = (draw.random((2, 22)) * (draw.random((2, 22)) < density)).astype(np.float32)
    tokens = distribution.spec(("rows", "length"), targets.shape)
    walk = Chunking(distribution.mesh, tokens, ("tensor",), chunk=4, train_head=True)

    def plain(hidden, head):
        chances = jax.nn.log_softmax(hidden @ head.T)
        return -3 * (jnp.take_along_axis(chances, targets[..., None], -1)[..., 0] * weights).sum()

    assert_same_value_and_gradients(
        lambda *arrays: 3 * cross_entropy(walk, *arrays, None, targets, weights)[0],
        plain,
        hidden,
        head,
    )
    correct = jax.jit(cross_entropy, static_argnums=0)(walk, hidden, head, None, targets, weights)[
        1
    ]
    assert correct == pytest.approx((((hidden @ head.T).argmax(-1) == targets) * weights).sum())


def test_the_loss_never_holds_all_the_logits():
    distribution = kerasft.distribute(devices=jax.devices()[:1])
    walk = Chunking(
        distribution.mesh, distribution.spec((), ()), ("tensor",), 128, train_head=False
    )
    hidden, head = jnp.zeros((1, 4096, 8)), jnp.zeros((5000, 8))
    targets, weights = jnp.zeros((1, 4096), int), jnp.ones((1, 4096))
    gradient = jax.jit(
        jax.grad(lambda x, head, *rest: cross_entropy(walk, x, head, None, *rest)[0])
    )
    memory = gradient.lower(hidden, head, targets, weights).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4096 * 5000 * 4 / 8


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "odds"),
    [
        (1, 4, 1, [1, 4, 2, 3]),
        (0.5, 4, 1, [1, 16, 4, 9]),
        (1, 3, 1, [0, 4, 2, 3]),
        (1, 4, 0.6, [0, 4, 0, 3]),
        (1, 2, 0.5, [0, 1, 0, 0]),
    ],
)
def test_sampling_draws_from_the_truncated_distribution(temperature, top_k, top_p, odds):
    logits = jnp.tile(jnp.log(jnp.array([0.1, 0.4, 0.2, 0.3])), (8000, 1))
    # Two share a block, and the last block is not whole.
    places, keys = np.array([3, 100, 130, 290]), jax.random.split(jax.random.key(0), 8000)
    logits = jnp.full((8000, 300), -jnp.inf).at[:, places].set(logits / temperature)
    shares = np.bincount(sample(keys, logits, (top_k, top_p)), minlength=300)[places] / 8000
    np.testing.assert_allclose(shares, np.divide(odds, sum(odds)), atol=0.02)


def kept_by_sorting(logits, top_k, top_p):
    ranked = -jnp.sort(-logits)
    within_k = jnp.arange(ranked.shape[-1]) < top_k
    probabilities = jax.nn.softmax(jnp.where(within_k, ranked, -jnp.inf))
    taken = within_k & ((jnp.cumsum(probabilities, -1) - probabilities < top_p) | (top_p >= 1))
    return logits >= jnp.where(taken, ranked, jnp.inf).min(-1, keepdims=True)


KEPT, KEPT_BY_SORTING = jax.jit(kept), jax.jit(kept_by_sorting)
# Few values, so that many tie.
LOGITS = st.sampled_from([-np.inf, -1e30, -2.0, -0.0, 0.0, 0.5, 1.0]) | st.floats(
    -30, 30, width=32, allow_subnormal=False
)


@given(
    st.lists(LOGITS, min_size=12, max_size=12).filter(lambda row: max(row) > -np.inf),
    st.integers(1, 14),
    st.just(1.0) | st.floats(1e-6, 0.999),
)
def test_bisection_keeps_the_tokens_that_sorting_does(row, top_k, top_p):
    logits, top_k = np.float32([row]), np.float32(top_k)
    # The two add in different orders, which decides a sum that is within rounding of top_p.
    fewest, most = (
        KEPT_BY_SORTING(logits, top_k, np.float32(top_p * (slack if top_p < 1 else 1)))
        for slack in (1 - 1e-6, 1 + 1e-6)
    )
    found = KEPT(logits, top_k, np.float32(top_p))
    assert (fewest <= found).all()
    assert (found <= most).all()


@pytest.mark.parametrize(
    ("row", "top_k", "top_p", "expected"),
    [
        ([1, 0, 0, 0], 2, 0.7, [1, 0, 0, 0]),
        ([1, 0, 0, 0], 2, 0.8, [1, 1, 1, 1]),
        ([0.0, -0.0, -1, -np.inf], 1, 1.0, [1, 1, 0, 0]),
        ([3, 2, 1, 0], 4, 1e-45, [1, 0, 0, 0]),
    ],
)
def test_ties_are_kept_together_and_some_token_always_is(row, top_k, top_p, expected):
    assert KEPT(np.float32([row]), np.float32(top_k), np.float32(top_p)).tolist() == [expected]


def test_a_vocabulary_that_is_split_stays_so_and_gives_the_draws_of_sorting():
    logits = np.random.default_rng(0).normal(0, 3, (16, 4096)).astype(np.float32)
    keys, mesh = jax.random.split(jax.random.key(0), 16), kerasft.distribute(tensor=8).mesh
    split = jax.device_put(logits, NamedSharding(mesh, PartitionSpec(None, "tensor")))
    program = jax.jit(sample).lower(keys, split, tuple(np.float32([1, 1]))).compile()
    assert " sort(" not in program.as_text()
    assert collectives.largest(program.as_text()).values <= 16 * 128
    for temperature, *cuts in np.float32([(1, 4096, 1), (0.7, 50, 0.9), (2, 4096, 0.5), (3, 7, 1)]):
        scaled = logits / temperature
        allowed = jnp.where(KEPT_BY_SORTING(scaled, *cuts), scaled, -jnp.inf)
        found = program(keys, split / temperature, tuple(cuts))
        np.testing.assert_array_equal(found, jax.jit(sample)(keys, allowed))


@pytest.mark.parametrize(("inputs", "parts"), [(192, 2), (192, 3), (144, 8), (48, 4)])
def test_nf4_is_decoded_the_same_in_parts_that_cut_its_blocks(inputs, parts):
    stored = NF4().encode(np.random.default_rng(0).normal(size=(inputs, 3)).astype(np.float32))
    decode = jax.jit(NF4().decode, static_argnums=(2, 3))
    np.testing.assert_array_equal(decode(*stored, inputs, parts), decode(*stored, inputs, 1))
