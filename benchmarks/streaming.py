"""Streams a large corpus from a loopback hub that drops connections.

It times a run's first step, kills and resumes the run, and then reads on without a model to show
the memory. The shards are links to one file. Usage: python -m benchmarks.streaming --text BOOK
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests import hub

SHARD, STEPS, KILLED_AFTER = 250_000_000, 6, 3
READING = """
import resource, sys, time, kerasft
from kerasft.data.streaming import pipeline
from kerasft.formats.preset import Preset
options = {"streaming": True, "batch_size": 64, "max_length": 1024}
stream = kerasft.load_dataset("org/corpus", Preset(sys.argv[1]).tokenizer, **options)
steps, began = int(sys.argv[2]), time.monotonic()
batches = pipeline.steps(stream.pools, None, stream.packer, (0, 1), 64, steps)
for step, rows in enumerate(batches, 1):
    if step % (steps // 5) == 0:
        tokens, peak = step * 64 * 1024, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        fill = sum(len(each) for row in rows for each in row.examples) / 64 / 1024
        rate = tokens / (time.monotonic() - began)
        print(f"{tokens:,} tokens, {rate:,.0f} a second, {fill:.1%} full; peak {peak:.2f} GiB")
del batches
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--read-steps", type=int, default=600, help="of 65,536 tokens")
    arguments = parser.parse_args()
    from huggingface_hub import snapshot_download

    model = snapshot_download(arguments.model, allow_patterns=["*.json", "model.safetensors"])
    with tempfile.TemporaryDirectory() as scratch:
        corpus = write(Path(scratch, "corpus"), arguments.text, arguments.gigabytes)
        with hub.serve({"datasets/org/corpus": corpus}) as server:
            draw = random.Random(0)
            server.drops = lambda size: size // 2 if draw.random() < 0.25 else None
            os.environ |= {"HF_ENDPOINT": server.address, "HF_HOME": f"{scratch}/home"}
            os.environ |= {"KERASFT_CACHE": f"{scratch}/cache", "NO_PROXY": "127.0.0.1"}
            unbroken = train(model, Path(scratch, "unbroken"))
            print(f"It downloaded {sum(b - a for _, a, b in server.ranges) / 1e6:.1f} MB.")
            train(model, Path(scratch, "killed"), KILLED_AFTER)
            print(
                f"Resumed, it equals the first: {train(model, Path(scratch, 'killed')) == unbroken}"
            )
            reading = [sys.executable, "-c", READING, model, str(arguments.read_steps)]
            subprocess.run(reading, check=True)


def write(folder: Path, text: Path, gigabytes: float) -> Path:
    paragraphs, draw = text.read_text().split("\n\n"), random.Random(0)
    folder.mkdir()
    with (first := folder / "train-0.jsonl").open("w") as file:
        while file.tell() < SHARD:
            document = "\n\n".join(draw.choices(paragraphs, k=draw.randint(1, 20)))
            file.write(json.dumps({"text": document}) + "\n")
    for number in range(1, round(gigabytes * 1e9 / SHARD)):
        os.link(first, folder / f"train-{number}.jsonl")
    return folder


def train(model: str, folder: Path, killed_after: int | None = None) -> bytes:
    """Gives the adapter."""
    command = [sys.executable, "-m", "kerasft", "pretrain", "--model", model, "--data=org/corpus"]
    command += ["--streaming", "--lora-r=16", "--batch-size=1", "--max-length=1024", "--samples=0"]
    command += [f"--max-steps={STEPS}", f"--save-steps={KILLED_AFTER}", "--output-dir", str(folder)]
    began, log, loaded = time.monotonic(), folder / "metrics.jsonl", 0.0
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as run:
        assert run.stderr
        if not folder.exists():
            next(line for line in run.stderr if line.startswith(b"Training "))
            loaded = time.monotonic()
            while not (log.exists() and log.stat().st_size) and run.poll() is None:
                time.sleep(0.1)
            print(
                f"The model was loaded after {loaded - began:.1f} s, and the first step ended "
                f"{time.monotonic() - loaded:.1f} s later.",
                flush=True,
            )
        while killed_after and run.poll() is None:
            time.sleep(0.1)
            if (folder / "checkpoints" / str(killed_after)).exists():
                run.kill()
        run.communicate()
    return b"" if killed_after else (folder / "model" / "adapter_model.safetensors").read_bytes()


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main()
