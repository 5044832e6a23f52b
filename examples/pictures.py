"""LoRA teaches SmolVLM which bin each part goes in. Only the picture tells.

The pictures are generated. Every prompt is the same, so with the pictures shuffled the model can do
no better than chance, which is one in four.
"""

import random

from PIL import Image, ImageDraw

import kerasft

QUESTION = "Which bin does this part go in?"
# By a part's number of sides. The last is nearly a circle.
BINS = {3: "north", 4: "south", 6: "east", 40: "west"}


def part(draw):
    sides, image = draw.choice(list(BINS)), Image.new("RGB", (160, 120), "white")
    circle = draw.randint(50, 110), draw.randint(50, 70), draw.randint(30, 48)
    colour = tuple(draw.randrange(200) for _ in range(3))
    ImageDraw.Draw(image).regular_polygon(circle, sides, draw.randint(-10, 10), colour)
    return {"image": image, "prompt": QUESTION, "completion": BINS[sides]}


def accuracy(model, images, answers):
    contents = ([{"type": "image", "image": i}, {"type": "text", "text": QUESTION}] for i in images)
    replies = model.generate([[{"role": "user", "content": c}] for c in contents], max_new_tokens=4)
    return sum(r.strip() == a for r, a in zip(replies, answers, strict=True)) / len(answers)


draw = random.Random(0)
train, held_out = [part(draw) for _ in range(320)], [part(draw) for _ in range(100)]
images, answers = ([row[column] for row in held_out] for column in ("image", "completion"))

model = kerasft.CausalLM.from_preset("hf://HuggingFaceTB/SmolVLM-256M-Instruct")
# By default a picture is 17 tiles of 64 tokens. These need only one small tile.
model.tokenizer.configure_pictures(
    do_image_splitting=False, max_image_size={"longest_edge": 256}, image_seq_len=16
)
model.enable_lora(rank=16)
model.compile(kerasft.optimizers.AdamW(5e-4, global_clipnorm=1.0))
before = accuracy(model, images, answers)
data = kerasft.load_dataset(train, model.tokenizer, batch_size=1, max_length=256)
model.fit(data, callbacks=[kerasft.callbacks.Progress()])
after = accuracy(model, images, answers)
shuffled = accuracy(model, draw.sample(images, len(images)), answers)
print(f"Held-out accuracy: {before:.2f} before, {after:.2f} after, {shuffled:.2f} if shuffled")
