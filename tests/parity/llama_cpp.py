"""llama.cpp's programs, which `make parity` installs from conda-forge."""

import contextlib
import json
import os
import shutil
import subprocess
import time
import urllib.request

import numpy as np

from tests import processes

# Its own cache of keys and values would be in 16 bits.
EXACT = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
_QUIET = ["--threads", 1, "--no-warmup", "--offline", "--fit", "off"]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _command(name, *words):
    program = shutil.which(f"llama-{name}", path=os.environ.get("KERASFT_TEST_LLAMA_CPP"))
    assert program, "`make parity` installs llama.cpp. Or put its programs on the PATH."
    return [program, *map(str, words)]


def run(name, *words):
    done = subprocess.run(_command(name, *words), capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")


def generated(file, *words):
    return run("completion", "--model", file, *_QUIET, "--no-conversation", "--temp", 0, *words)[0]


def last_logits(file, text):
    saving = ["--save-logits", "--logits-output-dir", file.parent]
    run("debug", "--model", file, *_QUIET, *EXACT, "--ctx-size", 256, "--prompt", text, *saving)
    return np.fromfile(file.with_name(f"llamacpp-{file.stem}.bin"), np.float32)


@contextlib.contextmanager
def server(file, *words):
    """Gives a function that posts JSON to a route."""
    host, port = (address := processes.free_address()).split(":")
    command = _command("server", "--model", file, "--host", host, "--port", port, *_QUIET, *words)

    def post(route, **body):
        request = urllib.request.Request(f"http://{address}/{route}", json.dumps(body).encode())
        with _DIRECT.open(request, timeout=120) as response:
            return json.loads(response.read().decode(errors="replace"))

    log = file.with_suffix(".log")
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as child:
        try:
            while not _is_ready(post):
                assert child.poll() is None, log.read_text(errors="replace")[-3000:]
                time.sleep(0.02)
            yield post
        finally:
            child.kill()


def _is_ready(post):
    with contextlib.suppress(OSError):
        return post("tokenize", content="")
