"""From the runs' results to the tables."""

import os
import platform
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.speed.results import BATCH_SIZES, Result

# A title for each row, the least ratio of speeds that is wanted, and the most of memory.
_GOALS: dict[str, list[tuple[str, float, float | None]]] = {
    "lora": [("LoRA, GSM8K", 1.8, 0.5)],
    "full": [("All weights, GSM8K", 1.6, 0.8)],
    "system": [("LoRA, a shared system prompt", 5, 0.5)],
    "dpo": [("DPO with LoRA, OASST", 2, 0.4)],
    "grpo": [("GRPO with LoRA, completions", 3, None)],
    "decoding": [
        *((f"Greedy decoding, batch {size}", 2, None) for size in BATCH_SIZES),
        ("Greedy decoding, uneven replies", 3, None),
    ],
    "start": [("Start to the first step's end", 1.5, None)],
}


class Row(NamedTuple):
    title: str
    # kerasft's over the peer's, in each round.
    ratios: list[float]
    cells: list[str]


@dataclass
class Work:
    job: dict[str, Any]
    runs: dict[str, list[Result]] = field(default_factory=dict)
    peer: str = ""
    # Held out: the base's, and after kerasft and the peer.
    losses: list[float] = field(default_factory=list)

    def speeds(self, system: str) -> list[list[float]]:
        """Tokens a second in each round, for each of this work's rows."""
        return [self._speeds(result) for result in self.runs[system]]

    def _speeds(self, result: Result) -> list[float]:
        if result.replies:
            calls = zip(result.replies, result.seconds, strict=True)
            return [sum(map(len, replies)) / seconds for replies, seconds in calls]
        starts = {"start": (result.started, 0), "dpo": (result.ready, 0)}
        began, before = starts.get(self.job["work"], result.steps[0])
        ended, tokens = result.steps[-1]
        return [(tokens - before) / (ended - began)]

    def rows(self, flops: float) -> list[Row]:
        rows, pair = [], ("kerasft", self.peer)
        peaks = [[result.peak_gib for result in self.runs[system]] for system in pair]
        for index, (title, goal, memory_goal) in enumerate(_GOALS[self.job["work"]]):
            speeds = [[each[index] for each in self.speeds(system)] for system in pair]
            ratios, shown = _ratios(*speeds), [_spread(each, "{:.3g}") for each in speeds]
            shares = [
                statistics.median(each) * self.runs[s][0].computed * self.job["operations"] / flops
                for s, each in zip(pair, speeds, strict=True)
                if "operations" in self.job
            ]
            if self.job["work"] == "start":
                seconds = ([self.job["tokens"] / speed for speed in each] for each in speeds)
                shown = [_spread(each, "{:.1f}") + " s" for each in seconds]
            cells = [*shown, _spread(ratios), _verdict(goal, statistics.median(ratios) >= goal)]
            memory = _ratios(*peaks)
            cells += [
                ", ".join(f"{statistics.median(each):.2f}" for each in peaks),
                _spread(memory),
            ]
            cells.append(_verdict(memory_goal, statistics.median(memory) <= (memory_goal or 0)))
            rows.append(Row(title, ratios, [*cells, ", ".join(f"{s:.0%}" for s in shares)]))
        return rows


def _ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def _spread(values: Sequence[float], form: str = "{:.2f}") -> str:
    low, middle, high = map(form.format, (min(values), statistics.median(values), max(values)))
    return middle if low == high else f"{middle} ({low} to {high})"


def _verdict(goal: float | None, is_met: bool) -> str:
    return f"{goal:g}, {'met' if is_met else 'missed'}" if goal else ""


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print()
    for cells in heads, ["---"] * len(heads), *rows:
        print(f"| {' | '.join(cells)} |")


def _processor() -> str:
    facts = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", facts.read_text() if facts.exists() else "")
    return named[1] if named else platform.processor()


def show(works: Sequence[Work], rows: Sequence[Row], flops: dict[str, float]) -> None:
    rates = " and ".join(f"{rate / 1e9:.0f} GFLOP/s in {name}" for name, rate in flops.items())
    print(f"{os.cpu_count()} cores of {_processor()}. A large product runs at {rates}.")
    heads = ["Work", "kerasft, tokens/s", "Peer", "Speed ratio", "Goal", "Peak GiB"]
    heads += ["Memory ratio", "Goal", "Share of the product's rate"]
    _table(heads, [[row.title, *row.cells] for row in rows])
    _table(
        [
            "Work",
            "Tokens",
            "Held-out loss, base",
            "After kerasft",
            "After the peer",
            "Apart",
            "Goal",
        ],
        [_agreement(work) for work in works if work.losses],
    )
    _table(
        ["Work", "System", "Tokens/s in the first round", "Peak GiB"],
        [
            [work.job["work"], system + " (the peer)" * (system == work.peer), speeds, peak]
            for work in works
            for system, (first, *_) in work.runs.items()
            for speeds in [", ".join(f"{speed:.3g}" for speed in work.speeds(system)[0])]
            for peak in [f"{first.peak_gib:.2f}"]
        ],
    )
    for work in (work for work in works if work.job["work"] == "decoding"):
        same = work.runs["kerasft"][0].replies == work.runs[work.peer][0].replies
        print(f"\nThe two decode {'the same' if same else 'different'} tokens.")


def _agreement(work: Work) -> list[str]:
    apart = abs(work.losses[1] / work.losses[2] - 1)
    cells = [_GOALS[work.job["work"]][0][0], f"{work.job['tokens']:,}"]
    cells += [f"{loss:.4f}" for loss in work.losses]
    return [*cells, f"{apart:.2%}", f"2%, {'met' if apart <= 0.02 else 'missed'}"]
