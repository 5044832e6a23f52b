"""LoRA from Python, with a held-out split, a schedule and Keras's own early stopping.

Usage: python examples/lora.py   (in a folder that holds chats.jsonl)
"""

import os

import kerasft  # isort: skip (before Keras, so that it can select the JAX backend)
import keras

EPOCHS = 2

if os.path.exists("adapter"):
    raise SystemExit("The result goes in adapter/, which exists. Move it first.")

model = kerasft.CausalLM.from_preset("hf://HuggingFaceTB/SmolLM2-135M-Instruct")
model.enable_lora(rank=16)
train, held_out = kerasft.load_dataset("chats.jsonl", model.tokenizer).split(0.1)

rate = kerasft.optimizers.Schedule("cosine", 2e-4, total_steps=EPOCHS * len(train), warmup_steps=2)
model.compile(optimizer=kerasft.optimizers.AdamW(rate, global_clipnorm=1.0))
stop_early = keras.callbacks.EarlyStopping("val_loss", restore_best_weights=True)

before = model.evaluate(held_out, return_dict=True)["loss"]
model.fit(train, validation_data=held_out, epochs=EPOCHS, callbacks=[stop_early])
after = model.evaluate(held_out, return_dict=True)["loss"]

print(f"Held-out loss: {before:.4f} before, {after:.4f} after.")
model.export_to_peft("adapter")
