"""Hands requests to worker processes, and gives their replies in order."""

import collections
import contextlib
import json
import os
import queue
import struct
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

# Some JSON, and runs of bytes.
Message = tuple[Any, Sequence[bytes]]
_SIZE = struct.Struct("<Q")
_QUOTA = Path("/sys/fs/cgroup/cpu.max")
# Each holds a tokenizer, of up to half a gibibyte.
_MOST = 64


class WorkerError(Exception):
    """The work is then done in one process, which names any fault in the data."""


def cores() -> int:
    """Those that this process may use, in a container too."""
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, _QUOTA.read_text().split())
        own = min(own, max(quota // period, 1))
    return min(own, _MOST)


def send(pipe: IO[bytes], message: Message) -> None:
    head = json.dumps([message[0], [*map(len, message[1])]]).encode()
    pipe.writelines([_SIZE.pack(len(head)), head, *message[1]])
    pipe.flush()


def receive(pipe: IO[bytes]) -> Message:
    def read(size: int) -> bytes:
        if len(found := pipe.read(size)) < size:
            raise EOFError
        return found

    content, sizes = json.loads(read(*_SIZE.unpack(read(_SIZE.size))))
    return content, [read(size) for size in sizes]


def replies(setup: Any, requests: Iterable[Message], count: int) -> Iterator[Message]:
    """Each of `count` workers is first given the `setup`."""
    idle, waiting = queue.SimpleQueue[Any](), collections.deque[Future[Message]]()
    workers, prepared = list[subprocess.Popen[bytes]](), set[int]()

    def ask(request: Message) -> Message:
        worker = idle.get()
        try:
            if worker.pid not in prepared:
                prepared.add(worker.pid)
                send(worker.stdin, (setup, ()))
            send(worker.stdin, request)
            return receive(worker.stdout)
        except (OSError, EOFError, ValueError) as error:
            raise WorkerError from error
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(count) as threads:
        try:
            for _ in range(count):
                workers.append(_start())
                idle.put(workers[-1])
            for request in requests:
                waiting.append(threads.submit(ask, request))
                if len(waiting) > 2 * count:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            for worker in workers:
                worker.kill()
            threads.shutdown(cancel_futures=True)
            for worker in workers:
                with contextlib.suppress(OSError), worker:
                    pass  # This closes its pipes, and waits for it.


def _start() -> "subprocess.Popen[bytes]":
    own = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "TOKENIZERS_PARALLELISM": "false"}
    own["OMP_NUM_THREADS"] = "1"
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "kerasft.data.workers"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | own,
        )
    except OSError as error:
        raise WorkerError from error
