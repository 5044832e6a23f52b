"""Teach an adapter from demonstrations, and then refine it on preferences.

Usage: python examples/sft_then_dpo.py   (in a folder with chats.jsonl and preferences.jsonl)
"""

import os

import kerasft
from kerasft.optimizers import AdamW

if os.path.exists("preferred"):
    raise SystemExit("The result goes in preferred/, which exists. Move it first.")

model = kerasft.CausalLM.from_preset("hf://HuggingFaceTB/SmolLM2-135M-Instruct")
model.enable_lora(rank=16)

model.compile(AdamW(2e-4, global_clipnorm=1.0))
model.fit(kerasft.load_dataset("chats.jsonl", model.tokenizer))

# DPO's reference is the model as it is now, with what the adapter has just learned.
model.compile(AdamW(1e-5, global_clipnorm=1.0), loss=kerasft.losses.DPO(beta=0.1))
preferences = kerasft.load_dataset("preferences.jsonl", model.tokenizer)
losses = model.fit(preferences, epochs=2).history["loss"]

print(f"DPO's loss starts at 0.693, and was {losses[-1]:.3f} in the last epoch.")
model.export_to_transformers("preferred")
