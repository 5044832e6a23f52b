"""DPO on real preferences: where it starts, and what one pass learns.

Usage: python -m benchmarks.preferences --data FILE
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np

import kerasft


def first_loss(source: str, start: str, rows: list[dict]) -> float:
    model = kerasft.CausalLM.from_preset(source, load_in_8bit=start == "int8")
    if start != "all weights":
        model.enable_lora(16)
    if start == "a trained adapter":
        chats = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
        model.compile(kerasft.optimizers.AdamW(1e-3))
        model.fit(kerasft.load_dataset(chats, model.tokenizer, max_length=256), verbose=0)
    model.compile(loss=kerasft.losses.DPO())
    data = kerasft.load_dataset(rows, model.tokenizer, max_length=256)
    return model.fit(data, steps_per_epoch=1, verbose=0).history["loss"][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="JSON Lines of prompt, chosen and rejected")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    model = kerasft.CausalLM.from_preset(arguments.model)
    model.enable_lora(16)
    whole = kerasft.load_dataset(arguments.data, model.tokenizer, max_length=384, batch_size=4)
    train, held_out = whole.split(0.25)
    rate = kerasft.optimizers.Schedule("cosine", 1e-4, len(train), warmup_steps=1)
    model.compile(kerasft.optimizers.AdamW(rate, global_clipnorm=1.0), kerasft.losses.DPO())
    model.fit(train, verbose=0)
    print("| After one pass | Pairs | Loss | Margin | Accuracy | The longer reply is chosen |")
    print("|---|---|---|---|---|---|")
    for name, data in ("Training", train), ("Held out", held_out):
        found = model.evaluate(data, verbose=0, return_dict=True)
        uncut = whole.corpus.records.where(data.examples.table["record"])
        longer = [np.sign(np.subtract(*map(len, pair.sides()))) / 2 + 0.5 for pair in uncut]
        means = (f"{found[key]:.3f}" for key in ("loss", "rewards/margins", "rewards/accuracies"))
        print(
            f"| {name} | {len(longer)} | {' | '.join(means)} | {np.mean(longer):.3f} |", flush=True
        )
    del model
    rows = list(map(json.loads, Path(arguments.data).read_text().splitlines()))[:3]
    for start in "all weights", "LoRA", "int8", "a trained adapter":
        error = first_loss(arguments.model, start, rows) - math.log(2)
        print(f"From {start}, the first loss is ln 2 {error:+.1e}.", flush=True)


if __name__ == "__main__":
    main()
