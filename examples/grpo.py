"""GRPO teaches a chatty model to answer with the answer alone. Its argument is a seed.

The orders are generated. No reply is ever shown to the model: it learns from one function.
"""

import random
import sys

import kerasft

FIELDS = {
    "Who placed it?": ["Anna", "Omar", "Lucy", "Peter", "Maria", "James", "Nina", "Victor"],
    "What is in it?": ["books", "shoes", "lamps", "plates", "apples", "chairs", "towels"],
    "Which city does it go to?": ["Paris", "Tokyo", "Cairo", "Lima", "Berlin", "Sydney", "Rome"],
    "On which day does it arrive?": ["Monday", "Tuesday", "Thursday", "Friday", "Sunday"],
}


def order(draw):
    facts = {question: draw.choice(choices) for question, choices in FIELDS.items()}
    text = "{} placed an order for {}. It goes to {}, and arrives on {}.".format(*facts.values())
    question = draw.choice(list(facts))
    return {"prompt": f"{text} {question} Answer in one word.", "answer": facts[question]}


def brief_and_right(completions, answer, **columns):
    """The share of the reply that is the right answer."""
    replies = [completion.strip(" .\n").lower() for completion in completions]
    pairs = zip(replies, answer, strict=True)
    return [len(right) / len(reply) if right.lower() in reply else 0.0 for reply, right in pairs]


seed = int(sys.argv[1]) if sys.argv[1:] else 0
draw = random.Random(seed)
model = kerasft.CausalLM.from_preset("hf://HuggingFaceTB/SmolLM2-135M-Instruct")
model.enable_lora(rank=16, seed=seed)
loss = kerasft.losses.GRPO(brief_and_right, num_generations=8, max_completion_length=16)
model.compile(kerasft.optimizers.AdamW(2e-4, global_clipnorm=1.0), loss)

rows = [order(draw) for _ in range(400)]
train, held_out = kerasft.load_prompts(rows, model.tokenizer, batch_size=4, seed=seed).split(0.25)
before = model.evaluate(held_out, return_dict=True)["reward"]
model.fit(train, steps_per_epoch=30, callbacks=[kerasft.callbacks.Progress()])
after = model.evaluate(held_out, return_dict=True)["reward"]
print(f"Held-out reward: {before:.3f} before, {after:.3f} after")
