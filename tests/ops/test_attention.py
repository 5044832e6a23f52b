import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kerasft.ops.attention import choice
from kerasft.ops.attention.blockwise import Blockwise
from kerasft.ops.attention.by_head import ByHead
from kerasft.ops.attention.cudnn import Cudnn
from kerasft.ops.attention.splash import Splash
from kerasft.ops.mask import Mask
from tests.attending import assert_right, assert_right_both_ways, in_ring


@pytest.mark.parametrize(
    ("length", "devices", "window"),
    [(37, 1, None), (9, 1, 4), (128, 8, None), (54, 3, 20), (64, 4, 12), (64, 8, 3), (32, 2, 1)],
)
def test_blockwise_attention_is_right_in_any_ring(length, devices, window):
    assert_right(Blockwise(8), length, devices, window)


def test_scores_may_be_capped():
    assert_right(Blockwise(8, score_cap=1.5), 128, devices=2, window=40)


def test_each_key_may_have_its_own_last_query():
    last = np.minimum(np.arange(288) + np.random.default_rng(0).integers(0, 140, (2, 288)), 287)
    assert_right(Blockwise(8), 288, devices=2, last=last)


@pytest.mark.parametrize(("queries", "keys", "has_bias"), [(21, 37, False), (37, 37, True)])
def test_attention_both_ways_and_across_rows_is_right(queries, keys, has_bias):
    assert_right_both_ways(Blockwise(8), queries, keys, has_bias)


def test_attention_head_by_head_is_right():
    assert_right_both_ways(ByHead(16), 21, 37, has_bias=False)


def test_every_device_has_the_same_causal_work_at_every_step():
    pairs = []

    class Counting(Blockwise):
        def forward(self, query, key, value, mask):
            seen = jnp.maximum(mask.last_query + 1 - jnp.arange(key.shape[1]), 0).sum()
            jax.debug.callback(lambda count: pairs.append(int(count)), seen)
            return super().forward(query, key, value, mask)

    x = jnp.ones((1, 512, 1, 4))
    jax.block_until_ready(jax.jit(in_ring(Counting(8), 4))(x, x, x, Mask(jnp.full((1, 512), 511))))
    jax.effects_barrier()
    assert (len(pairs), sum(pairs)) == (16, 512 * 513 // 2)
    assert max(pairs) < 1.02 * min(pairs)


@dataclasses.dataclass(frozen=True)
class Wrong(Blockwise):
    factor: float = 1

    def backward(self, *args, **kwargs):
        d_query, d_key, d_value = super().backward(*args, **kwargs)
        return d_query, d_key * self.factor, d_value


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (Splash(), "splash kernel failed with"),
        (Cudnn(), "cudnn kernel failed with"),
        (Wrong(256, factor=1.1), "10%"),
        (Wrong(256, factor=np.nan), "nan"),
    ],
)
def test_a_kernel_that_fails_its_trial_is_replaced_with_a_warning(kernel, fault, caplog):
    assert choice.checked(kernel, Blockwise(256), 16) == Blockwise(256)
    assert fault in caplog.text
