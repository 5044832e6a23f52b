"""Times LoRA fine-tuning in kerasft and in TRL, on the same examples, and prints the ratios.

Each run is its own process, and the systems take turns, so that a machine whose speed drifts
treats them alike. Usage: python benchmarks/sft.py --data FILE
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from systems import OURS, PEERS, SYSTEMS

from kerasft.data import loading
from kerasft.data.completions import Pair
from kerasft.data.reading import Options
from kerasft.runs import preparation
from kerasft.runs.settings import read_settings

MEASURES = {"tokens/s": "{:.0f}", "peak GiB": "{:.2f}", "first step, s": "{:.1f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="JSON Lines of prompts and completions")
    parser.add_argument("--columns", help="as for kerasft sft")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--examples", type=int, default=56)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="+", choices=SYSTEMS[1:], default=["kerasft-int8", *PEERS])
    arguments = parser.parse_args()

    runs: dict[str, list[dict[str, float]]] = {name: [] for name in ("kerasft", *arguments.peers)}
    with tempfile.TemporaryDirectory() as scratch:
        job = prepare(arguments, Path(scratch))
        for _ in range(arguments.rounds):
            for name, results in runs.items():
                results.append(measure(name, job, Path(scratch)))
                print(name, json.dumps(results[-1]), file=sys.stderr, flush=True)
    report(runs)


def prepare(arguments: argparse.Namespace, scratch: Path) -> dict[str, object]:
    """Writes the first examples, and takes kerasft's defaults from the whole file."""
    settings = read_settings({key: getattr(arguments, key) for key in ("model", "data", "columns")})
    preset = preparation.open_preset(settings)
    preset.source.find("model.safetensors")  # No system is timed on a download.
    data, _ = preparation.load_data(settings, preset)
    sources = loading.open_sources([arguments.data], None)
    (reader,) = loading.readers_for(sources, Options(settings.columns))
    pairs = list(itertools.islice(reader.each(lambda example: example), arguments.examples))
    if not all(isinstance(pair, Pair) for pair in pairs):
        sys.exit(f"The benchmark needs prompts and completions, not {data.corpus.layout}.")
    path = scratch / "examples.jsonl"
    rows = ({"prompt": pair.prompt, "completion": pair.completion} for pair in pairs)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    tokens = int(data.corpus.records.lengths[: len(pairs)].sum())
    print(f"{len(pairs)} examples, {tokens:,} tokens; {os.cpu_count()} cores", flush=True)
    return {
        "model": arguments.model,
        "data": str(path),
        "tokens": tokens,
        "max_length": data.max_length,
        "batch_size": data.batch_size,
    }


def measure(name: str, job: dict[str, object], scratch: Path) -> dict[str, float]:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    worker = Path(__file__).with_name("systems.py")
    started = time.time()
    with (folder / "log").open("w") as log:
        command = [sys.executable, str(worker), name, json.dumps(job), str(folder)]
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed:\n{(folder / 'log').read_text()}")
    # When each step ended, and the examples' tokens up to then.
    steps = json.loads((folder / "steps.json").read_text())
    (first_end, first_tokens), (last_end, tokens) = steps[0], steps[-1]
    if tokens != job["tokens"] or len(steps) < 2:
        sys.exit(
            f"{name} trained on {tokens} tokens in {len(steps)} steps. It must take all "
            f"{job['tokens']}, in two steps or more."
        )
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 2**30
    speed = (tokens - first_tokens) / (last_end - first_end)
    return dict(zip(MEASURES, (speed, peak, first_end - started), strict=True))


def report(runs: dict[str, list[dict[str, float]]]) -> None:
    def row(*cells: str) -> None:
        print(f"| {' | '.join(cells)} |")

    def spread(values: list[float], form: str) -> str:
        low, middle, high = map(form.format, (min(values), statistics.median(values), max(values)))
        return f"{middle} ({low} to {high})"

    print("\nMedians, with the range over rounds:\n")
    row("System", *MEASURES)
    row(*["---"] * 4)
    for name, results in runs.items():
        row(name, *(spread([r[key] for r in results], form) for key, form in MEASURES.items()))
    print("\nRatios within each round:\n")
    row("Systems", "tokens/s", "peak memory", "time to first step")
    row(*["---"] * 4)
    for ours, other in itertools.permutations(runs, 2):
        if ours in OURS and (other == "kerasft" or other not in OURS):
            pairs = list(zip(runs[ours], runs[other], strict=True))
            ratios = (spread([a[key] / b[key] for a, b in pairs], "{:.2f}") for key in MEASURES)
            row(f"{ours} / {other}", *ratios)


if __name__ == "__main__":
    main()
