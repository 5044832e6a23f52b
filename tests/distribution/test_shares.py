"""No device holds more than its share of the model, plus one tensor."""

import collections
import gc
import sys

import jax
import keras
import pytest

import kerasft
from tests import tiny
from tests.sampling import sampled


def held():
    """The most bytes of live arrays on any one device."""
    buffers = {
        shard.data.unsafe_buffer_pointer(): (shard.device, shard.data.nbytes)
        for array in jax.live_arrays()
        for shard in array.addressable_shards
    }
    totals = collections.Counter()
    for device, size in buffers.values():
        totals[device] += size
    return totals


class Peak:
    """Looks at the devices whenever an array is placed, assigned or fetched."""

    WATCHED = frozenset({"assign", "_direct_assign", "fill", "fetch", "device_put"})

    def __init__(self):
        gc.collect()
        self.before, self.bytes, self.looks = held(), 0, 0

    def look(self):
        self.bytes = max([self.bytes, *(held() - self.before).values()])
        self.looks += 1

    def __call__(self, action):
        def profile(frame, event, result):
            if event == "return" and frame.f_code.co_name in self.WATCHED:
                self.look()

        self.bytes = self.looks = 0
        sys.setprofile(profile)
        try:
            result = action()
        finally:
            sys.setprofile(None)
        assert self.looks
        return result


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh", sampled([{"fsdp": 8}, {"fsdp": 2, "sequence": 4}], [{"fsdp": 8}]), ids=str
)
def test_loading_building_the_optimizer_saving_and_exporting_stay_sharded(llama, tmp_path, mesh):
    sizes = [tensor.nbytes for tensor in tiny.read_tensors(llama).values()]
    # A kilobyte covers the optimizer's and the metrics' scalars.
    share, one_tensor = sum(sizes) / 8, max(sizes) + 1024
    keras.distribution.set_distribution(kerasft.distribute(**mesh))
    peak = Peak()
    model = peak(lambda: kerasft.CausalLM.from_preset(llama))
    assert share <= peak.bytes <= share + one_tensor
    model.compile()
    peak(lambda: model.optimizer.build(model.trainable_variables))
    assert 3 * share <= peak.bytes <= 3 * share + one_tensor
    data = kerasft.load_dataset(tiny.pairs(2), model.tokenizer, batch_size=2)
    checkpoint = kerasft.callbacks.Checkpoint(tmp_path / "run")
    model.fit(data, callbacks=[checkpoint], verbose=0)
    for action in (
        lambda: model.fit(data, epochs=2, callbacks=[checkpoint], verbose=0),
        lambda: model.export_to_transformers(tmp_path / "export"),
    ):
        peak(action)
        assert 3 * share <= peak.bytes <= 3 * share + one_tensor
    assert tiny.read_tensors(tmp_path / "export")["lm_head.weight"].shape == (tiny.VOCABULARY, 48)
