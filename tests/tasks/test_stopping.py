"""An adapter learns its base's stop token after a reply, where the base would not stop."""

import keras
import numpy as np
import pytest

import kerasft
from tests import tiny

STOP, END = 1, 3


@pytest.mark.slow
@pytest.mark.parametrize("stops", [STOP, [STOP, END]])
def test_each_reply_gets_one_more_target_only_if_the_base_would_go_on(tmp_path, stops):
    model = kerasft.CausalLM.from_preset(tiny.write_llama(tmp_path, eos_token_id=stops))
    model.enable_lora(2)
    model.compile(keras.optimizers.SGD(0.0))
    data = kerasft.load_dataset([tiny.chat("a", "cat", "the", "dog")], model.tokenizer)
    (example,) = data.examples
    logs = np.asarray(keras.ops.log_softmax(model(example.ids[None])[0]))
    (places,) = example.trained.nonzero()
    losses = [*-logs[places - 1, example.ids[places]]]
    assert model.evaluate(data, return_dict=True)["loss"] == pytest.approx(np.mean(losses), 1e-5)
    if stops == STOP:
        losses += [*-logs[places[example.ids[places] == END], STOP]]
        assert len(losses) == len(places) + 2
    assert model.fit(data, verbose=0).history["loss"] == pytest.approx([np.mean(losses)], 1e-5)


@pytest.mark.slow
def test_distillation_says_that_it_cannot_teach_the_stop(tmp_path, caplog):
    folder = tiny.write_llama(tmp_path, eos_token_id=STOP)
    model, teacher = (kerasft.CausalLM.from_preset(folder) for _ in range(2))
    model.enable_lora(2)
    model.compile(loss=kerasft.losses.Distillation(teacher))
    model.fit(kerasft.load_dataset([tiny.chat("a", "cat")], model.tokenizer), verbose=0)
    assert f"eos_token_id={[STOP, END]}" in caplog.text
    assert "also learns" not in caplog.text
