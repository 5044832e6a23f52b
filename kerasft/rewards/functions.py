"""Users' own functions: found in a file that they name, and called even if they are async."""

import asyncio
import functools
import importlib.util
import inspect
import re
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from kerasft._internal.errors import InputError, brief, suggest
from kerasft._internal.files import require_file


def place_of(name: str) -> tuple[Path, str] | None:
    """The two parts of `FILE.py:FUNCTION`."""
    if name.startswith("regex:") or not (found := re.fullmatch(r"(.+\.py)(?::(\w*))?", name)):
        return None
    if not found[2]:
        raise InputError(f"{name} names no function. Give it as {found[1]}:FUNCTION.")
    return Path(found[1]).expanduser(), found[2]


def load(path: Path, name: str) -> Callable[..., Any]:
    require_file(path)
    own = {key: value for key, value in vars(_module(path.resolve())).items() if callable(value)}
    if name not in own:
        raise InputError(f"{path} has no function {name}.{suggest(name, own) or ' Define it.'}")
    function: Callable[..., Any] = own[name]
    return function


@functools.cache
def _module(path: Path) -> ModuleType:
    """Runs the file once, as `python FILE` would: it can import what lies beside it."""
    spec = importlib.util.spec_from_file_location(f"kerasft_user_{path.stem}", path)
    assert spec
    assert spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"Running {path} raised {described(error)}. Correct it.") from error
    return module


def name_of(function: Any) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def described(error: BaseException) -> str:
    """With the line that raised it."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    place = (
        ""
        if last.filename.startswith("<")
        else f" ({Path(last.filename).name}, line {last.lineno})"
    )
    return f"{type(error).__name__}: {brief(error)}{place}"


def result_of(value: Any) -> Any:
    """What a call gave, once it is done."""
    if not inspect.iscoroutine(value):
        return value
    return asyncio.run_coroutine_threadsafe(value, _event_loop()).result()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """A client keeps to the loop that it first ran in, and a notebook's own loop is busy."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
