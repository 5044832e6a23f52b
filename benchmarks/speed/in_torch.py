"""The jobs in transformers and PEFT, as a plain loop with nothing in it that could be left out."""

import functools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers

from benchmarks.speed.results import Result, time_decoding, time_products
from benchmarks.speed.rows import Rows, read, trained_rows

Job = dict[str, Any]
_BETA = 0.1


class Example(NamedTuple):
    ids: list[int]
    # The places of the reply's tokens, with its end token.
    reply: range


def load(job: Job, source: str | None = None) -> tuple[Any, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source or job["model"], dtype=torch.float32
    )
    # The class that reads tokenizer.json as it stands, so that the ids are the same.
    return model, transformers.PreTrainedTokenizerFast.from_pretrained(job["model"])


def lora() -> peft.LoraConfig:
    return peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")


def _examples(rows: Rows, tokenizer: Any) -> list[list[Example]]:
    """Each row's one example, or its chosen and its rejected."""

    def example(prompt: list[Any], reply: list[Any]) -> Example:
        start = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(prompt + reply)["input_ids"]
        return Example(ids, range(len(start), len(ids) - ids[::-1].index(tokenizer.eos_token_id)))

    sides = ("completion", "chosen", "rejected")
    return [[example(row["prompt"], row[s]) for s in sides if s in row] for row in rows]


def _scores(model: Any, examples: list[Example], plain_loss: bool = False) -> torch.Tensor:
    """Each example's log-probability, from one row. The head skips positions without a target."""
    ids = torch.tensor([token for example in examples for token in example.ids])
    positions, places, start = [], [], 0
    for example in examples:
        positions += range(len(example.ids))
        places += [start + place - 1 for place in example.reply]
        start += len(example.ids)
    before = torch.tensor(places)
    # From the positions, transformers keeps the examples of a row apart.
    packed = {"position_ids": torch.tensor([positions])} if len(examples) > 1 else {}
    kept = 0 if plain_loss else before
    logits = model(input_ids=ids[None], use_cache=False, logits_to_keep=kept, **packed).logits[0]
    losses = torch.nn.functional.cross_entropy(
        logits[before] if plain_loss else logits, ids[before + 1], reduction="none"
    )
    return -torch.stack([part.sum() for part in losses.split([len(e.reply) for e in examples])])


def _packed(examples: list[Example], length: int) -> list[list[Example]]:
    rows: list[list[Example]] = []
    for example in sorted(examples, key=lambda example: -len(example.ids)):
        room = (row for row in rows if sum(len(e.ids) for e in (*row, example)) <= length)
        if (row := next(room, None)) is None:
            rows.append(row := [])
        row.append(example)
    return rows


def _losses(
    model: Any, rows: list[list[Example]], pack: int = 0, plain_loss: bool = False
) -> Iterator[torch.Tensor]:
    """A micro-batch at a time, the terms of these rows' mean loss."""
    if len(rows[0]) == 1:
        examples = [example for (example,) in rows]
        targets = sum(len(example.reply) for example in examples)
        for row in _packed(examples, pack):
            yield -_scores(model, row, plain_loss).sum() / targets
        return
    for pair in rows:
        parts = [pair] if pack else [pair[:1], pair[1:]]
        with torch.no_grad(), model.disable_adapter():
            reference = torch.cat([_scores(model, part, plain_loss) for part in parts])
        chosen, rejected = torch.cat([_scores(model, p, plain_loss) for p in parts]) - reference
        yield -torch.nn.functional.logsigmoid(_BETA * (chosen - rejected)) / len(rows)


def train(job: Job, folder: Path, compiled: bool = False, **options: Any) -> Result:
    model, tokenizer = load(job)
    blocks, rows = model.model.layers, iter(_examples(trained_rows(job), tokenizer))
    model = (peft.get_peft_model(model, lora()) if job["lora"] else model).train()
    for block in blocks if compiled else ():
        block.compile(dynamic=True)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, job["rate"], weight_decay=0, fused=True)
    result, tokens = Result(ready=time.time()), 0
    for numbers in job["steps"]:
        step = [next(rows) for _ in numbers]
        for loss in _losses(model, step, **options):
            loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tokens += sum(len(example.ids) for row in step for example in row)
        result.steps.append((time.time(), tokens))
    model.save_pretrained(folder / "model")
    return result


def decode(job: Job, folder: Path, compiled: bool = False) -> Result:
    model, tokenizer = load(job)
    tokenizer.padding_side, count = "left", job["new_tokens"]
    options = {"do_sample": False, "max_new_tokens": count}
    if compiled:
        options["cache_implementation"] = "static"
        model.forward = torch.compile(model.forward)

    def of_batch(prompts: list[Any], end: int | None) -> list[list[int]]:
        batch = tokenizer.apply_chat_template(
            prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        with torch.inference_mode():
            whole = model.generate(**batch, **options, eos_token_id=end)
        replies = whole[:, batch["input_ids"].shape[1] :].tolist()
        return [ids[: ids.index(end) + 1] if end in ids else ids for ids in replies]

    def generate(prompts: list[Any], size: int, stops: bool) -> list[list[int]]:
        end, starts = tokenizer.eos_token_id if stops else None, range(0, len(prompts), size)
        return [ids for start in starts for ids in of_batch(prompts[start : start + size], end)]

    return time_decoding(generate, job)


def score(job: Job, folder: Path, trained: str | None = None) -> Result:
    """The held-out loss of what any system saved, or of the base."""
    model, tokenizer = load(job, None if job["lora"] else trained)
    if job["lora"]:
        adapted = trained and peft.PeftModel.from_pretrained(model, trained)
        model = adapted or peft.get_peft_model(model, lora())
    with torch.no_grad():
        return Result(loss=float(sum(_losses(model, _examples(read(job["held_out"]), tokenizer)))))


def multiply(job: Job, folder: Path) -> Result:
    return time_products(lambda a, b: functools.partial(torch.mm, *map(torch.tensor, (a, b))))
