"""Runs several real processes that meet on loopback."""

import concurrent.futures
import os
import signal
import socket
import subprocess
import sys

from tests import compile_cache

KILLED_IN_STEP_4 = """
import os, signal, sys, time
from pathlib import Path
from kerasft.callbacks import Progress
from kerasft.cli import main

def write(self, line):
    if line["step"] == 4:
        while not Path(sys.argv[-1], "checkpoints", "3").exists():
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)

Progress.write = write
main(sys.argv[1:])
"""


def free_address():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{listener.getsockname()[1]}"


def environment(devices=1, alone=True):
    flags = os.environ["XLA_FLAGS"].replace("device_count=8", f"device_count={devices}")
    found = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    found |= {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    return found | (compile_cache.variables() if alone and devices == 1 else {})


def run_together(commands, devices=2, folders=None):
    """Each command is the arguments of one Python, which gets `devices` simulated devices."""
    variables = environment(devices, alone=len(commands) == 1)

    def run(words, folder):
        words = [sys.executable, *map(str, words)]
        options = {"capture_output": True, "text": True, "timeout": 280}
        return subprocess.run(words, env=variables, cwd=folder, **options)

    with concurrent.futures.ThreadPoolExecutor(len(commands)) as pool:
        return list(pool.map(run, commands, folders or [None] * len(commands)))


def kill_and_resume(words, folder):
    """A training command on eight devices. Gives what it said when it went on."""
    words = [*words, "--save-steps=3", "--output-dir", folder]
    (killed,) = run_together([["-c", KILLED_IN_STEP_4, *words]], devices=8)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    (resumed,) = run_together([["-m", "kerasft", *words]], devices=8)
    assert (resumed.returncode, "Resuming after step 3" in resumed.stderr) == (0, True), (
        resumed.stderr
    )
    return resumed.stderr


def two_hosts(*words, own=((), ()), program=("-m", "kerasft"), **options):
    """A kerasft command as two processes. `own` has more words for each."""
    meeting = ["--coordinator", free_address(), "--num-processes", 2]
    commands = [[*program, *words, *meeting, "--process-id", i, *own[i]] for i in (0, 1)]
    return run_together(commands, **options)
