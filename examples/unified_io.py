"""Unified-IO 2 answers a question about a picture, from a T5X checkpoint, on all the devices.

Usage: python examples/unified_io.py large-3m tokenizer.model cat.png "What is it?" --dtype float32
"""

import argparse

import kerasft  # isort: skip (before Keras, so that it can select the JAX backend)
import keras

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", help="the folder of a T5X checkpoint")
parser.add_argument("tokenizer", help="Llama's tokenizer.model")
parser.add_argument("picture")
parser.add_argument("question")
parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
parser.add_argument("--max-new-tokens", type=int, default=32)
given = parser.parse_args()

# Each device reads only its own part of each matrix.
keras.distribution.set_distribution(kerasft.distribute(fsdp=-1))
model = kerasft.Seq2SeqLM.from_preset(
    given.checkpoint, tokenizer=given.tokenizer, dtype=given.dtype
)

content = [{"type": "image", "image": given.picture}, {"type": "text", "text": given.question}]
answer = model.generate([{"role": "user", "content": content}], max_new_tokens=given.max_new_tokens)
print(answer)
