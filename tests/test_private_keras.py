"""Each test fails if Keras changes the private part that `private_keras.py` relies on."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest

import kerasft
from kerasft._internal import private_keras


def test_a_pinned_variable_keeps_a_nested_layout_through_assignments():
    variable, mesh = keras.Variable(np.zeros(16)), kerasft.distribute(data=2).device_mesh
    private_keras.pin(variable, private_keras.NestedLayout([("data", "fsdp")], mesh))
    variable.assign(np.ones(16))
    assert [shard.data.size for shard in variable.value.addressable_shards] == [2] * 8


def test_a_removed_layer_takes_its_weights_with_it():
    parent = keras.layers.Layer()
    parent.kept, parent.gone = keras.layers.Dense(1), keras.layers.Dense(2)
    for layer in parent.kept, parent.gone:
        layer.build((1, 3))
    private_keras.remove_layer(parent, "gone")
    assert [weight.shape for weight in parent.weights] == [(3, 1), (1,)]


def test_a_layers_own_quantize_takes_any_mode():
    class Coded(private_keras.OwnQuantize, keras.layers.Layer):
        def quantize(self, mode):
            return mode

    assert Coded().quantize("nf4") == "nf4"


def test_a_replaced_variable_takes_values_of_its_new_shape_and_type():
    variable = keras.Variable(np.zeros(2), dtype="bfloat16")
    private_keras.replace(variable, jnp.zeros(3), kerasft.distribute().replicated())
    variable.assign(np.full(3, 1.001))
    np.testing.assert_array_equal(variable.numpy(), np.full(3, 1.001, np.float32))


def test_a_sharding_comes_back_from_a_variable_that_was_given_it():
    sharding = jax.NamedSharding(kerasft.distribute(data=2).mesh, jax.P(None, ("data", "fsdp")))
    for layout in private_keras.layout_of(sharding), sharding:
        variable = keras.Variable(np.zeros((2, 8)), layout=layout)
        assert private_keras.own_sharding(variable) == variable.value.sharding == sharding


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"global_clipnorm": 1.0}, [(3, 0.2), (4, 0.2)]),
        ({"global_clipnorm": 6.0}, [(3, 1), (4, 1)]),
        ({"clipvalue": 3.5}, [(3, 1), (3.5, 1)]),
    ],
)
def test_late_clipping_hands_each_update_its_gradient_and_a_factor(options, expected):
    class Recorder(private_keras.LateClipping, keras.optimizers.Optimizer):
        _squared_norm = staticmethod(jnp.square)

        def update_step(self, clipped, variable, learning_rate):
            given.append(clipped)

    given, variables = [], [keras.Variable(0.0), keras.Variable(0.0)]
    Recorder(1.0, **options).apply([jnp.float32(3), jnp.float32(4)], variables)
    np.testing.assert_allclose(given, expected)


def test_keras_leaves_the_decay_of_some_variables_to_the_optimizer():
    class Partly(private_keras.OwnDecay, keras.optimizers.SGD):
        def _decays_itself(self, variable):
            return variable.name == "own"

    variables = [keras.Variable(1.0, name=name) for name in ("own", "usual", "bias")]
    (optimizer := Partly(1.0, weight_decay=0.25)).exclude_from_weight_decay(var_names=["bias"])
    optimizer.apply([jnp.float32(0)] * 3, variables)
    assert [float(variable.value) for variable in variables] == [1, 0.75, 1]
    assert [*map(optimizer.decay_of, variables)] == [0.25, 0.25, 0]


def test_a_variable_claims_a_shape_for_a_while():
    variable, part = keras.Variable(np.zeros((3, 2))), jnp.ones(2)
    with private_keras.shaped_as([(variable, part)]), keras.StatelessScope([(variable, part)]):
        variable.assign_add(part)
        assert (variable.shape, variable.ndim, variable.value.tolist()) == ((2,), 1, [2, 2])
    assert (variable.shape, variable.ndim) == ((3, 2), 2)


def test_muon_takes_a_stack_for_the_matrix_that_it_is_told_of():
    optimizer, stack = keras.optimizers.Muon(), keras.Variable(np.zeros((3, 2, 2)))
    private_keras.tell_muon_shapes(optimizer, lambda variable: (2, 2))
    optimizer.build([stack])
    assert [variable.shape for variable in optimizer.variables] == [(), (), (3, 2, 2)]


def test_clipnorm_applies_to_the_parts_and_not_again_to_the_whole():
    optimizer, stack = keras.optimizers.SGD(1.0, clipnorm=1.0), keras.Variable(np.zeros((2, 2)))
    private_keras.clip_in_parts(optimizer, lambda variable, clip: jax.vmap(clip))
    optimizer.apply([jnp.array([[3.0, 4.0], [0.0, 0.5]])], [stack])
    np.testing.assert_allclose(stack.numpy(), [[-0.6, -0.8], [0, -0.5]])
    assert optimizer.get_config()["clipnorm"] == 1


def test_an_epochs_logs_are_the_metrics_although_steps_log_more():
    class Model(private_keras.LoopChanges, keras.Sequential):
        def train_step(self, state, data):
            logs, state = super().train_step(state, data)
            return logs | {"extra": 1.0}, state

    model = Model([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    assert list(model.fit(np.ones((2, 1)), np.ones((2, 1)), verbose=0).history) == ["loss"]


def test_a_step_that_raises_leaves_the_weights():
    class Model(private_keras.LoopChanges, keras.Sequential):
        def train_step(self, state, data):
            raise ArithmeticError

    model = Model([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    before = model.get_weights()
    with pytest.raises(ArithmeticError):
        model.fit(np.ones((2, 1)), np.ones((2, 1)), verbose=0)
    np.testing.assert_equal(model.get_weights(), before)


def test_a_fixed_rate_stands_in_for_the_schedule_and_is_then_forgotten():
    optimizer = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.5, 10**6))
    weight = keras.Variable(0.0)
    assert private_keras.has_schedule(optimizer)
    assert not private_keras.has_schedule(keras.optimizers.SGD(0.5))
    with private_keras.rate_fixed(optimizer, jnp.array(2.0)):
        optimizer.apply([jnp.array(1.0)], [weight])
    optimizer.apply([jnp.array(1.0)], [weight])
    assert float(weight.value) == pytest.approx(-2.5)
