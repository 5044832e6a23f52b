"""The held-out loss that tuning all the weights gains, in 8 bits and in float32.

Usage: python -m benchmarks.training_in_8_bits --data FILE
"""

import argparse
import json
from pathlib import Path

import kerasft


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="JSON Lines, such as GSM8K's")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    rows = list(map(json.loads, Path(arguments.data).read_text().splitlines()))
    print("| Weights | Held-out loss, before | After | Share of the gain | Bytes a parameter |")
    print("|---|---|---|---|---|")
    first: list[float] = []
    for name, in_8_bits in ("float32", False), ("8 bits", True):
        model = kerasft.CausalLM.from_preset(
            arguments.model, dtype="float32", train_in_8bit=in_8_bits
        )
        train, held_out = (
            kerasft.load_dataset(part, model.tokenizer, max_length=640, batch_size=2)
            for part in (rows[:256], rows[-128:])
        )
        model.compile(total_steps=len(train))
        before = model.evaluate(held_out, verbose=0, return_dict=True)["loss"]
        (after,) = model.fit(train, validation_data=held_out, verbose=0).history["val_loss"]
        # Both gains count from the released model's loss, so rounding it costs a part of the gain.
        first = first or [before, after]
        share = (first[0] - after) / (first[0] - first[1])
        # A gradient is held as its weight is.
        held = [*model.weights, *model.weights, *model.optimizer.variables]
        size = sum(variable.value.nbytes for variable in held) / model.count_params()
        print(f"| {name} | {before:.4f} | {after:.4f} | {share:.1%} | {size:.2f} |", flush=True)


if __name__ == "__main__":
    main()
