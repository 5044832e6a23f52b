"""The jobs in kerasft. Training is the command itself, with its defaults for speed and memory."""

import json
import logging
import re
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import kerasft
from benchmarks.speed.results import Result, time_decoding, time_products
from benchmarks.speed.rows import varied_words
from kerasft import cli
from kerasft.data import cache

Job = dict[str, Any]


def train(job: Job, folder: Path, flags: tuple[str, ...] = ()) -> Result:
    result = Result()
    # An earlier round has left the reference's scores there, and that pass is to be timed.
    shutil.rmtree(cache.root() / "references", ignore_errors=True)

    def listen(record: logging.LogRecord) -> bool:
        """The command says what it will train once the model is loaded."""
        if record.getMessage().startswith("Training "):
            result.ready = time.time()
        if saved := re.search(r"saves up to (\d+)% of the tokens", record.getMessage()):
            result.computed = 1 - int(saved[1]) / 100
        return True

    logging.getLogger("kerasft").addFilter(listen)
    given = [f"--{key}={job[key]}" for key in ("model", "data", "max_length", "batch_size")]
    given += [f"--learning-rate={job['rate']}", "--scheduler=constant", "--warmup-steps=0"]
    given += ["--lora-r=16"] * job["lora"] + [
        f"--max-steps={len(job['steps'])}",
        "--samples=0",
        *flags,
    ]
    if status := cli.main([job["command"], *given, f"--output-dir={folder / 'run'}"]):
        sys.exit(status)
    (folder / "run" / "model").rename(folder / "model")
    log = folder / "run" / "metrics.jsonl"
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    # The log was last written as the last step ended.
    began = log.stat().st_mtime - lines[-1]["elapsed_seconds"]
    result.steps = [(began + line["elapsed_seconds"], line["num_tokens"]) for line in lines]
    return result


def reinforce(job: Job, folder: Path) -> Result:
    import keras

    model = kerasft.CausalLM.from_preset(job["model"])
    model.enable_lora(rank=16)
    optimizer = kerasft.optimizers.AdamW(job["rate"], global_clipnorm=1.0)
    model.compile(optimizer, kerasft.losses.GRPO(varied_words, **job["settings"]))
    size, result = job["batch_size"], Result()

    def note(step: int, logs: Any) -> None:
        result.steps.append((time.time(), (step + 1) * size * job["settings"]["num_generations"]))

    data = kerasft.load_prompts(job["rows"], model.tokenizer, batch_size=size, shuffle=False)
    model.fit(data, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=note)])
    return result


def decode(job: Job, folder: Path) -> Result:
    from kerasft.generation.prompts import read_prompts

    model = kerasft.CausalLM.from_preset(job["model"])

    def generate(chats: list[Any], size: int, stops: bool) -> list[list[int]]:
        ids = [p.ids for p in read_prompts(chats, model.tokenizer, model.backbone.spec, None)[0]]
        return model.generate(
            ids,
            max_new_tokens=job["new_tokens"],
            stop_token_ids="auto" if stops else None,
            batch_size=size,
        )

    return time_decoding(generate, job)


def multiply(job: Job, folder: Path) -> Result:
    import jax

    def product_of(*matrices: Any) -> Any:
        a, b = jax.device_put(matrices)
        return lambda: (a @ b).block_until_ready()

    return time_products(product_of)
