"""Reads and writes small files so that a fault names the file, and a kill leaves no half of one."""

import codecs
import contextlib
import errno
import itertools
import json
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kerasft.errors import InputError, suggest

_MARKS = {
    "utf-8-sig": (codecs.BOM_UTF8,),
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_text(path: Path) -> str:
    require_file(path)
    try:
        return path.read_text(encoding=encoding_of(path))
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None


def encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        return marked_encoding(file.read(4)) or "utf-8"


def marked_encoding(start: bytes) -> str | None:
    """The encoding that a byte order mark names, if a file starts with one."""
    return next((name for name, marks in _MARKS.items() if start.startswith(marks)), None)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Mend or fetch it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object. It holds: {str(content)[:60]}")
    return content


def read_yaml(path: Path) -> dict[Any, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            keys = [str(key.value).replace("-", "_") for key, _ in node.value]
            if len(set(keys)) < len(keys):
                raise InputError(f"{path} sets {max(keys, key=keys.count)} twice. Remove one.")
            return super().construct_mapping(node, deep)

    try:
        content = yaml.load(read_text(path), Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold lines such as `learning_rate: 2e-4`.")
    return content


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.partial")
    draft.write_text(text, encoding="utf-8", newline="")
    draft.replace(path)


def write_json(path: Path, content: object) -> None:
    text = json.dumps(content, indent=2, ensure_ascii=False)
    # Half a character, as in a file's name, has no UTF-8, but it has an escape in JSON.
    write_text(path, text.encode(errors="backslashreplace").decode() + "\n")


def append_line(path: Path, text: str) -> None:
    """A full disk leaves no half of the line."""
    data = f"{text}\n".encode()
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        if file.write(data) != len(data):
            file.truncate(size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))


def set_aside(path: Path, label: str) -> Path:
    """Renames a file or a folder, and never over another."""
    labels = itertools.chain([label], (f"{label}-{n}" for n in itertools.count(2)))
    names = (path.with_stem(f"{path.stem}-{each}") for each in labels)
    return path.rename(next(name for name in names if not name.exists()))


def local_path(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).expanduser()
    if path.parts and path.parts[0].endswith(":"):
        raise InputError(
            f"This folder must be a local path. Received: {folder}. Only checkpoints can go to a "
            "bucket, by --checkpoint-dir or Checkpoint."
        )
    return path


def cut_back(path: Path, is_kept: Callable[[bytes], bool]) -> None:
    """Removes a log's last lines, back to a whole one that is kept. It reads only those."""
    if not path.is_file() or not path.stat().st_size:
        return
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            end = text.rfind(b"\n", 0) + 1
            while end and not is_kept(text[(start := text.rfind(b"\n", 0, end - 1) + 1) : end]):
                end = start
        file.truncate(end)


@contextlib.contextmanager
def sole_run(lock: Path) -> Iterator[None]:
    """Keeps other runs out of the lock's folder. The system lets go if this process is killed."""
    import filelock

    try:
        held = filelock.FileLock(lock, thread_local=False).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(
            f"Another run is using {lock.parent} now. Wait for it, stop it, or choose another "
            "folder."
        ) from None
    with held:
        yield


def require_file(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the path of a file.")
    if not path.exists():
        raise InputError(f"{path} does not exist.{suggest_path(path) or ' Check the path.'}")
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Save its content to a file first.")


def suggest_path(path: Path) -> str:
    neighbours = os.listdir(path.parent) if path.parent.is_dir() else []
    return suggest(path.name, neighbours)


def require_empty(folder: Path) -> None:
    if local_path(folder).exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{folder} exists and is not an empty folder. kerasft overwrites nothing: "
            "choose another path, or remove this one."
        )


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a draft folder, whose files become `folder` once all are written."""
    require_empty(folder)
    in_place = folder.exists()  # It may be a mount point or the working folder, so it must stay.
    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=folder if in_place else folder.parent))
    try:
        draft = scratch / "draft"
        draft.mkdir()
        yield draft
        if in_place:
            for path in draft.iterdir():
                path.rename(folder / path.name)
        else:
            draft.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
