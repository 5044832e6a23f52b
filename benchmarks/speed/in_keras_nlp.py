"""LoRA in stock KerasNLP, which pads each example and adapts only the queries and the values."""

import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import kerasft
from benchmarks.speed.results import Result
from benchmarks.speed.rows import trained_rows
from kerasft.data.tokenizer import Tokenizer
from kerasft.formats.preset import Preset

_CONVERT = (
    "import sys, kerasft as k; k.CausalLM.from_preset(sys.argv[1]).save_to_preset(sys.argv[2])"
)


def _rows(job: dict[str, Any], tokenizer: Tokenizer) -> tuple[dict[str, Any], Any, Any]:
    """The inputs, the targets and their weights, as long as the longest example."""
    rows = trained_rows(job)
    data = kerasft.load_dataset(rows, tokenizer, batch_size=1, packing=False)
    names = "token_ids", "padding_mask", "target_ids", "target_weights"
    ids, mask, targets, weights = (
        np.stack([np.ravel(getattr(batch, name))[: data.longest_example] for batch in data])
        for name in names
    )
    return {"token_ids": ids, "padding_mask": mask}, targets, weights


def train(job: dict[str, Any], folder: Path) -> Result:
    import keras
    import keras_nlp

    subprocess.run([sys.executable, "-c", _CONVERT, job["model"], folder / "preset"], check=True)
    model = keras_nlp.models.CausalLM.from_preset(str(folder / "preset"), preprocessor=None)
    model.backbone.enable_lora(16)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(job["rate"]), loss, weighted_metrics=None)
    x, y, weights = _rows(job, Preset(job["model"]).require_tokenizer())
    result, tokens = Result(ready=time.time()), x["padding_mask"].sum(1).cumsum()

    def clock(step: int, logs: Any) -> None:
        float(logs["loss"])
        result.steps.append((time.time(), int(tokens[step])))

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=clock)]
    model.fit(x, y, sample_weight=weights, batch_size=1, shuffle=False, callbacks=callbacks)
    return result
