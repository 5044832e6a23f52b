"""Runs a command again and again, killing it at seeded moments, and then lets it finish.

Each attempt is a fork of this process, which saves importing Keras each time.
"""

import importlib
import json
import os
import random
import signal
import sys
import threading
from pathlib import Path

from kerasft.callbacks.progress import Progress
from kerasft.cli import main

importlib.import_module("kerasft.formats.checkpoint_tensors")
kills, seed, folder, *words = sys.argv[1:]


def attempt(steps, delay):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    seen = []

    def count(self, line):
        seen.append(line)
        if len(seen) == steps:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

    Progress.write = count
    os.dup2(2, 1)
    os._exit(main([*words, "--output-dir", folder]))


draw, statuses, in_a_save = random.Random(seed), [], 0
for _ in range(int(kills)):
    statuses.append(attempt(draw.randint(1, 6), draw.choice([0, draw.uniform(0, 0.15)])))
    in_a_save += any(Path(folder).glob("checkpoints/*tmp*"))
print(json.dumps({"statuses": [*statuses, attempt(None, 0)], "in_a_save": in_a_save}))
