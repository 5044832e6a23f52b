"""Times kerasft beside PyTorch, and prints the ratios. docs/measurements.md gives the method.

Each run is its own process, and the systems take turns, so that a machine whose speed drifts
treats them alike.
"""

import argparse
import itertools
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.speed import chart, jobs, report, systems
from benchmarks.speed.results import Result

_LOOPS = ("torch", "torch-packed", "torch-plain-loss", "torch-compiled")
# The first of each is the fastest that was tried.
_PEERS = {
    "lora": (*_LOOPS, "torch-packed-compiled", "trl", "trl-packed", "trl-defaults"),
    "full": (*_LOOPS, "trl"),
    "system": (*_LOOPS, "trl"),
    "dpo": (*_LOOPS, "trl"),
    "grpo": ("trl", "trl-small-batches"),
    "decoding": ("torch", "torch-compiled"),
    "start": ("torch", "trl"),
}
# These are only shown beside the peers, and run in the first round alone.
_OTHERS = {"lora": ("kerasft-int8", "keras-nlp")}
_FUNCTIONS = {"grpo": "reinforce", "decoding": "decode"}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="has gsm8k_train.jsonl, oasst_preferences.jsonl")
    add("--keras-nlp", required=True, help="the Python of an environment that has KerasNLP")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--works", nargs="+", choices=_PEERS, default=list(_PEERS))
    add("--rounds", type=int, default=3)
    add("--search", nargs="+", choices=_PEERS, default=[], help="works to try every peer on")
    add("--chart", type=Path, help="an SVG file to write")
    return parser.parse_args()


class _Bench:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self._arguments, self._folders = arguments, (scratch / str(n) for n in itertools.count())
        files = (arguments.data / f"{name}.jsonl" for name in ("gsm8k_train", "oasst_preferences"))
        self._sources = arguments.model, *files, scratch

    def _run(self, system: str, function: str, job: jobs.Job, **more: Any) -> tuple[Result, Path]:
        python = self._arguments.keras_nlp if system == "keras-nlp" else ""
        folder = next(self._folders)
        return systems.run(system, function, job, folder, python, **more), folder

    def best_product(self) -> dict[str, float]:
        return {name: self._run(name, "multiply", {})[0].flops for name in ("kerasft", "torch")}

    def measure(self, work: str) -> report.Work:
        job = jobs.make(work, *self._sources)
        found = report.Work(job)
        peers = _PEERS[work][: None if work in self._arguments.search else 1]
        if work == "start":
            for system in "kerasft", *peers:
                self._run(system, "train", job)
        saved = {s: self._once(s, found) for s in ("kerasft", *peers, *_OTHERS.get(work, ()))}
        found.peer = max(peers, key=lambda peer: found.speeds(peer)[0])
        for _ in range(1, self._arguments.rounds):
            for system in "kerasft", found.peer:
                self._once(system, found)
        if work not in ("grpo", "decoding", "start"):
            for path in None, saved["kerasft"], saved[found.peer]:
                found.losses.append(self._run("torch", "score", job, trained=path)[0].loss)
        return found

    def _once(self, system: str, found: report.Work) -> str:
        """Gives the folder of what it trained."""
        job = found.job
        result, folder = self._run(system, _FUNCTIONS.get(job["work"], "train"), job)
        if "tokens" in job and result.steps[-1][1] != job["tokens"]:
            sys.exit(f"{system} trained on {result.steps[-1][1]} tokens, not {job['tokens']}.")
        found.runs.setdefault(system, []).append(result)
        speeds = ", ".join(f"{speed:.3g}" for speed in found.speeds(system)[-1])
        print(f"{job['work']}, {system}: {speeds}; {result.peak_gib:.2f} GiB", file=sys.stderr)
        return str(folder / "model")


def main() -> None:
    arguments = _arguments()
    with tempfile.TemporaryDirectory() as scratch:
        # What earlier runs have left in a cache has no part in this one.
        os.environ |= {"KERASFT_CACHE": f"{scratch}/cache", "JAX_PLATFORMS": "cpu"}
        bench = _Bench(arguments, Path(scratch))
        flops = bench.best_product()
        works = [bench.measure(work) for work in arguments.works]
    rows = [row for work in works for row in work.rows(max(flops.values()))]
    report.show(works, rows, flops)
    if arguments.chart:
        arguments.chart.write_text(chart.draw(rows))


main()
