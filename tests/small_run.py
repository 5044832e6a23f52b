"""A small run for the callbacks' tests: four steps an epoch, shuffled, with dropout."""

import json

import keras
import numpy as np

import kerasft
from tests import tiny


class At(keras.callbacks.Callback):
    """Calls `action` with the model when a step has ended."""

    def __init__(self, step, action):
        super().__init__()
        self.step, self.action = step, action

    def on_train_batch_end(self, batch, logs=None):
        if self.model.cursor.step == self.step:
            self.action(self.model)


def crash(model):
    raise RuntimeError("crashed")


def stop(model):
    model.stop_training = True


def new(source, rate=1e-2, seed=0, lora=True):
    model = kerasft.CausalLM.from_preset(source)
    if lora:
        model.enable_lora(2, dropout=0.2, target_modules=["v_proj"])
    options = {"batch_size": 2, "packing": False, "seed": seed}
    data = kerasft.load_dataset(tiny.pairs(7), model.tokenizer, **options)
    model.compile(keras.optimizers.AdamW(rate))
    return model, data


def train(source, *callbacks, epochs=3, validated=False, **options):
    model, data = new(source, **options)
    held_out = kerasft.load_dataset(tiny.pairs(2, seed=5), model.tokenizer) if validated else None
    model.fit(data, epochs=epochs, callbacks=callbacks, validation_data=held_out, verbose=0)
    return model


def learned(folder):
    """The lines of metrics.jsonl, without what depends on the machine."""
    timed = ("elapsed_seconds", "tokens_per_second", "mfu", "peak_memory_bytes")
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if k not in timed} for line in lines]


def saved_steps(folder):
    return sorted(int(p.name) for p in (folder / "checkpoints").iterdir() if p.name.isdecimal())


def assert_same_run(found, expected):
    assert learned(found) == learned(expected)
    (name,) = (path.name for path in expected.glob("model/*.safetensors"))
    np.testing.assert_equal(*(tiny.read_tensors(run / "model", name) for run in (found, expected)))
