"""What quantizing costs in held-out loss, before and after the same LoRA run.

Usage: python -m benchmarks.quantization --data FILE
"""

import argparse
import json
import tempfile
from pathlib import Path

import bitsandbytes.functional as bitsandbytes
import safetensors.torch

import kerasft


def reference_nf4(source: str, folder: Path) -> Path:
    """The model in float32, with its projections taken through bitsandbytes' NF4."""
    kerasft.CausalLM.from_preset(source, dtype="float32").export_to_transformers(folder)
    for path in folder.glob("*.safetensors"):
        tensors = safetensors.torch.load_file(path)
        for name in (name for name in tensors if name.endswith("_proj.weight")):
            coded = bitsandbytes.quantize_4bit(tensors[name], blocksize=64, quant_type="nf4")
            tensors[name] = bitsandbytes.dequantize_4bit(*coded)
        safetensors.torch.save_file(tensors, path.with_suffix(".new"))
        path.with_suffix(".new").replace(path)
    return folder


def measure(model: kerasft.CausalLM, train: list, held_out: list) -> list[float]:
    """The projections' bytes, and the loss before and after any training."""
    size = sum(w.value.nbytes for w in model.weights if w.name in ("kernel", "scales"))
    held = kerasft.load_dataset(held_out, model.tokenizer, max_length=640, batch_size=2)
    results = [size, model.evaluate(held, verbose=0, return_dict=True)["loss"]]
    if train:
        data = kerasft.load_dataset(train, model.tokenizer, max_length=640, batch_size=2)
        model.enable_lora(16)
        rate = kerasft.optimizers.Schedule("cosine", 2e-4, len(data), warmup_steps=2)
        model.compile(kerasft.optimizers.AdamW(rate, global_clipnorm=1.0))
        results += model.fit(data, validation_data=held, verbose=0).history["val_loss"]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="JSON Lines, such as GSM8K's")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    rows = list(map(json.loads, Path(arguments.data).read_text().splitlines()))
    train, held_out, floats = rows[:256], rows[-128:], []
    print("| Base | Projections' bytes | Held-out loss | After LoRA |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, source, quantize, data in (
            ("float32", arguments.model, None, train),
            ("int8", arguments.model, "int8", train),
            ("NF4", arguments.model, "nf4", train),
            ("bitsandbytes' NF4", reference_nf4(arguments.model, Path(scratch)), None, []),
        ):
            model = kerasft.CausalLM.from_preset(source, dtype="float32", quantize=quantize)
            size, *losses = found = measure(model, data, held_out)
            floats = floats or found
            cells = [
                f"{x:.6f} ({x / y - 1:+.2%})" for x, y in zip(losses, floats[1:], strict=False)
            ]
            share = f"{size / floats[0]:.3f}" if data else ""
            print(f"| {name} | {share} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
