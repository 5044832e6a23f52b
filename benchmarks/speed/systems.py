"""Every system and setting, and how one is run in a process of its own."""

import dataclasses
import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.speed.results import Result

# The module, and the options of its functions.
SYSTEMS: dict[str, tuple[str, dict[str, Any]]] = {
    "kerasft": ("in_kerasft", {}),
    "kerasft-int8": ("in_kerasft", {"flags": ["--load-in-8bit"]}),
    "torch": ("in_torch", {}),
    "torch-plain-loss": ("in_torch", {"plain_loss": True}),
    "torch-packed": ("in_torch", {"pack": 768}),
    "torch-compiled": ("in_torch", {"compiled": True}),
    "torch-packed-compiled": ("in_torch", {"pack": 768, "compiled": True}),
    "trl": ("in_trl", {}),
    "trl-packed": ("in_trl", {"pack": True}),
    "trl-defaults": ("in_trl", {"defaults": True}),
    "trl-small-batches": ("in_trl", {"micro_batch": 2}),
    "keras-nlp": ("in_keras_nlp", {}),
}


def run(
    system: str, function: str, job: dict[str, Any], folder: Path, python: str = "", **more: Any
) -> Result:
    module, options = SYSTEMS[system]
    call = json.dumps([module, function, job, str(folder), options | more])
    folder.mkdir()
    started = time.time()
    with (folder / "log").open("w") as log:
        command = [python or sys.executable, "-m", __name__, call]
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{system} failed:\n{(folder / 'log').read_text()}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 2**30
    found = json.loads((folder / "result.json").read_text())
    return Result(**found | {"started": started, "peak_gib": peak})


def _work(module: str, function: str, job: Any, folder: str, options: dict[str, Any]) -> None:
    work = getattr(importlib.import_module(f"benchmarks.speed.{module}"), function)
    result = work(job, Path(folder), **options)
    Path(folder, "result.json").write_text(json.dumps(dataclasses.asdict(result)))


if __name__ == "__main__":
    _work(*json.loads(sys.argv[1]))
