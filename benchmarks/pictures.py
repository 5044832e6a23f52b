"""LoRA on SmolVLM-256M and generated pictures, beside TRL's `SFTTrainer` on the same examples.

Usage: python -m benchmarks.pictures [--tile 512] [--examples 48]
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from typing import Any

from PIL import Image, ImageDraw

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
BATCH, RANK, RATE = 8, 16, 2e-4
_WARM_UP = 2
_PIXELS_FOR_A_TOKEN = 64


def rows(count: int) -> list[dict[str, Any]]:
    draw, found = random.Random(0), []
    for _ in range(count):
        image, sides = Image.new("RGB", (640, 480), "white"), draw.randint(3, 8)
        ImageDraw.Draw(image).regular_polygon((draw.randint(200, 440), 240, 180), sides, 0, "teal")
        asked = {"role": "user", "content": "How many sides does this part have?"}
        reply = {"role": "assistant", "content": f"It has {sides} sides."}
        found.append({"images": [image], "prompt": [asked], "completion": [reply]})
    return found


def settings(tile: int) -> dict[str, Any]:
    return {"do_image_splitting": False, "max_image_size": {"longest_edge": tile}}


def in_kerasft(data: list[dict[str, Any]], tile: int, _: int) -> list[float]:
    """The time at which each step ended."""
    import kerasft  # noqa: I001 (it selects the backend)
    import keras

    model, ends = kerasft.CausalLM.from_preset(MODEL), []
    tokens = (tile // _PIXELS_FOR_A_TOKEN) ** 2
    model.tokenizer.configure_pictures(**settings(tile), image_seq_len=tokens)
    model.enable_lora(RANK)
    model.compile(keras.optimizers.AdamW(RATE))

    def note(batch: int, logs: dict[str, float]) -> None:
        float(logs["loss"])  # This waits for the step.
        ends.append(time.perf_counter())

    loaded = kerasft.load_dataset(
        data, model.tokenizer, batch_size=BATCH, packing=False, shuffle=False
    )
    noting = keras.callbacks.LambdaCallback(on_train_batch_end=note)
    model.fit(loaded, callbacks=[noting], verbose=0)
    return ends


def in_trl(data: list[dict[str, Any]], tile: int, micro_batch: int) -> list[float]:
    """In float32, without gradient checkpointing, and with the decoder's projections as targets."""
    import datasets
    import peft
    import torch
    import transformers
    import trl

    tokens, ends = (tile // _PIXELS_FOR_A_TOKEN) ** 2, []
    pictures = transformers.Idefics3ImageProcessorPil.from_pretrained(MODEL, **settings(tile))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    processor = transformers.Idefics3Processor(pictures, tokenizer, tokens, tokenizer.chat_template)

    class Noting(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        config = trl.SFTConfig(
            folder,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=BATCH // micro_batch,
            learning_rate=RATE,
            num_train_epochs=1,
            logging_steps=1,
            max_length=None,
            gradient_checkpointing=False,
            train_sampling_strategy="sequential",
            bf16=False,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = trl.SFTTrainer(
            transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32),
            config,
            train_dataset=datasets.Dataset.from_list(data),
            processing_class=processor,
            peft_config=peft.LoraConfig(
                r=RANK, lora_alpha=2 * RANK, target_modules=r".*text_model.*_proj"
            ),
            callbacks=[Noting()],
        )
        trainer.train()
    return ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tile", type=int, default=512, help="a picture's side, in pixels")
    parser.add_argument("--examples", type=int, default=48)
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.only:
        run = {"kerasft": in_kerasft, "TRL": in_trl}[given.only[0]]
        ends = run(rows(given.examples), given.tile, int(given.only[1]))
        rate = BATCH * (len(ends) - _WARM_UP) / (ends[-1] - ends[_WARM_UP - 1])
        print(json.dumps([rate, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20]))
        return
    rates = []
    for name, micro_batch in ("kerasft", BATCH), ("TRL", BATCH), ("TRL", 2):
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--only", name]
        said = subprocess.check_output([*command, str(micro_batch)], text=True)
        rate, peak = json.loads(said.splitlines()[-1])
        how = f", {micro_batch} at a time" * (name == "TRL")
        print(f"{name}{how}: {rate:.2f} examples a second, {peak:.2f} GiB")
        rates.append(rate)
    print(f"kerasft is {rates[0] / max(rates[1:]):.2f} times as fast as TRL's faster setting.")


if __name__ == "__main__":
    main()
