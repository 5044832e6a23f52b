"""The work that every system is given: its examples, and which of them each step holds."""

import itertools
import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.results import BATCH_SIZES
from benchmarks.speed.rows import Rows, read
from kerasft.data import defaults
from kerasft.data.dataset import Dataset
from kerasft.planning import hardware, speed
from kerasft.recipes import demo_data, plan, preparation
from kerasft.recipes.choosing import read_settings

Job = dict[str, Any]

_STEPS = {"lora": 2, "full": 2, "system": 3}
_EXAMPLES = {"dpo": 16, "start": 3}
_RATES = {"full": 2e-5, "dpo": 1e-4}
_HELD_OUT = 8
_SYSTEM_TOKENS = 300
_NEW_TOKENS = 128
_PROMPTS, _GRPO_STEPS = 2, 3
_GRPO = {"num_generations": 8, "max_completion_length": 64}


def make(work: str, model: str, gsm8k: Path, oasst: Path, folder: Path) -> Job:
    job = {"work": work, "model": model, "lora": work not in ("full", "decoding")}
    if work == "decoding":
        prompts = [row["prompt"] for row in _problems(gsm8k)[: max(BATCH_SIZES)]]
        orders = _turns((r["prompt"], "") for r in demo_data.generate(16, held_out=False))
        pairs = zip(prompts, orders, strict=False)
        job["uneven"] = [each for problem, order in pairs for each in (problem, order["prompt"])]
        # For each new token: a forward pass, which is half of a frozen model's step.
        operations = _operations(job | {"lora": True}, _NEW_TOKENS, 1) / 2
        return job | {"prompts": prompts, "new_tokens": _NEW_TOKENS, "operations": operations}
    if work == "grpo":
        prompts = [{"prompt": row["prompt"]} for row in _problems(gsm8k)[: _PROMPTS * _GRPO_STEPS]]
        return job | {"rows": prompts, "batch_size": _PROMPTS, "settings": _GRPO, "rate": 1e-5}
    job |= {"command": "dpo" if work == "dpo" else "sft", "rate": _RATES.get(work, 2e-4)}
    rows = (
        read(oasst) if work == "dpo" else _orders(model) if work == "system" else _problems(gsm8k)
    )
    return _training(job, rows, folder)


def _training(job: Job, rows: Rows, folder: Path) -> Job:
    """Steps of the size that kerasft chooses for all the rows: the first few, or a short epoch."""
    work = job["work"]
    paths = {name: folder / f"{work}-{name}.jsonl" for name in ("all", "data", "held_out")}
    parts = rows, rows[: _EXAMPLES.get(work, -_HELD_OUT)], rows[-_HELD_OUT:]
    for path, part in zip(paths.values(), parts, strict=True):
        path.write_text("".join(json.dumps(row) + "\n" for row in part))
    whole = _load(model=job["model"], data=str(paths.pop("all")))
    job |= {name: str(path) for name, path in paths.items()}
    job |= {
        "max_length": defaults.row_length(whole.corpus, None),
        "batch_size": 1 if work == "start" else whole.batch_size,
    }
    data = _load(**{key: job[key] for key in ("model", "data", "max_length", "batch_size")})
    steps = [data.numbers(step) for step in range(_STEPS.get(work, len(data)))]
    examples = [side for step in steps for n in step for side in data.examples[n].sides()]
    lengths = np.array([len(example) for example in examples])
    tokens, targets = lengths.sum(), sum(example.trained.sum() for example in examples)
    operations = _operations(job, (lengths**2).sum() / 2 / tokens, targets / tokens)
    return job | {
        "steps": [data.examples.table["record"][step].tolist() for step in steps],
        "tokens": int(tokens),
        # The reference adds a third pass to LoRA's two.
        "operations": float(operations) * (1.5 if work == "dpo" else 1),
    }


def _operations(job: Job, keys_seen: float, trained_share: float) -> float:
    """What a token needs, if nothing is padded, shared or recomputed."""
    settings = read_settings({"model": job["model"], "lora_r": 16 if job["lora"] else None})
    preset = preparation.open_preset(settings)
    work = plan.work_for(settings, preset, hardware.CPU, (1, 1, 1))
    return speed.model_operations(work, keys_seen, trained_share)


def _load(**given: Any) -> Dataset:
    settings = read_settings(given)
    preset = preparation.open_preset(settings)
    preset.source.find("model.safetensors")  # No system is timed on a download.
    return preparation.load_data(settings, preset)[0]


def _turns(pairs: Iterable[tuple[str, str]], *before: dict[str, str]) -> Rows:
    return [
        {
            "prompt": [*before, {"role": "user", "content": asked}],
            "completion": [{"role": "assistant", "content": answer}],
        }
        for asked, answer in pairs
    ]


def _problems(path: Path) -> Rows:
    return _turns((row["question"], row["answer"]) for row in read(path))


def _orders(model: str) -> Rows:
    """The demo's generated orders, under one system prompt of worked examples."""
    tokenizer = preparation.open_preset(read_settings({"model": model})).require_tokenizer()
    rows = demo_data.generate(4000, held_out=False)
    instruction = rows[0]["prompt"].partition(". ")[0] + "."
    pairs = [(row["prompt"].removeprefix(instruction + " "), row["completion"]) for row in rows]
    shown = itertools.chain(*random.Random(0).sample(pairs, 20))
    ids = tokenizer.encode("\n".join([instruction, *shown]))[:_SYSTEM_TOKENS]
    return _turns(pairs, {"role": "system", "content": tokenizer.decode(ids)})
