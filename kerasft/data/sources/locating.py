"""From what the user gave as data to the files or the object to read."""

import contextlib
import glob
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kerasft._internal.errors import InputError
from kerasft._internal.files import require_file
from kerasft.data.sources import buckets, cards, hub, splits, tfds
from kerasft.data.sources.base import UNNAMED, DataSource
from kerasft.data.sources.files import File, kind_of
from kerasft.data.sources.objects import Items


def is_remote(text: str | os.PathLike[str]) -> bool:
    """Whether this names a data set elsewhere. A mistyped path must not pass for one."""
    if not isinstance(text, str):
        return False
    if text.startswith(("hf://", tfds.PREFIX)):
        return True
    match, path = hub.NAME.fullmatch(text), Path(text)
    return bool(match and not Path(path.parts[0]).exists() and not kind_of(path))


def is_in_bucket(text: str | os.PathLike[str]) -> bool:
    return isinstance(text, str) and bool(buckets.ADDRESS.match(text))


def require_found(given: str | os.PathLike[str]) -> None:
    """Refuses a local path that leads nowhere. It reads nothing, and asks no server."""
    text = os.fspath(given)
    path = Path(text).expanduser()
    if "\n" in text or max(map(len, path.parts), default=256 * (text == "")) > 255:
        raise InputError(
            f'The data {text[:40]!r} is not a path. Give texts as rows, such as [{{"text": ...}}].'
        )
    if is_remote(given) or is_in_bucket(given) or path.is_dir() or _is_config(path):
        return
    if re.match(r"\w+://", text):
        raise InputError(f"{text} is an address. Download it, and give the file's path.")
    if path.exists() or not re.search(r"[*?[]", text):
        require_file(path)
    elif not _matches(path):
        raise InputError(f"{text} matches no file. Check the pattern.")


def locate(given: Any, split: str | None, streaming: bool = False) -> DataSource:
    """With `streaming`, nothing is downloaded."""
    if isinstance(given, Mapping) and _holds_columns(given):
        given = [dict(zip(given, row, strict=True)) for row in zip(*given.values(), strict=True)]
    if isinstance(given, Mapping):
        chosen = splits.choose(UNNAMED, list(map(str, given)), split)
        return replace(locate(given[chosen], None), split=chosen)
    if not isinstance(given, str | os.PathLike):
        return DataSource(UNNAMED, [Items(UNNAMED, given)])
    require_found(given)
    text, path = os.fspath(given), Path(given).expanduser()
    if text.startswith(tfds.PREFIX) or tfds.is_built(path):
        return tfds.open_dataset(text, split)
    if is_remote(given):
        return hub.open_dataset(text, split, streaming)
    if is_in_bucket(given):
        if not streaming:
            raise InputError(
                f"{text} is an address in a bucket. Download it, and give the file's path; or "
                "train on it with --streaming."
            )
        return buckets.open_shards(text, split)
    if _is_config(path):
        return _open_folder(path.parent, path.name, split)
    if path.is_dir():
        return _open_folder(path, "", split)
    names = [str(path)] if path.exists() else _matches(path)
    sheet = split if all(kind_of(Path(name)) == "workbook" for name in names) else None
    return DataSource(text, [File(name, Path(name), sheet=sheet) for name in names], sheet)


def _holds_columns(given: Mapping[str, Any]) -> bool:
    """A dict of splits holds lists of rows; one of columns, equally long lists of anything else."""
    lists = [each for each in given.values() if isinstance(each, list) and each]
    is_even = len(lists) == len(given) and len(set(map(len, lists))) == 1
    return is_even and "train" not in given and not any(isinstance(e[0], Mapping) for e in lists)


def _matches(pattern: Path) -> list[str]:
    """A folder that exists is no part of the pattern, whatever its name holds."""
    folder = next((parent for parent in pattern.parents if parent.is_dir()), pattern.parent)
    names = glob.glob(str(pattern.relative_to(folder)), root_dir=folder, recursive=True)
    return splits.in_order(filter(os.path.isfile, (str(folder / name) for name in names)))


def _is_config(path: Path) -> bool:
    """Whether its last name is a config in the card of the folder before that."""
    with contextlib.suppress(InputError, OSError):
        card = cards.Card() if path.is_file() else cards.read(path.parent / cards.CARD, "")
        return path.name in card.placed()
    return False


def _open_folder(folder: Path, wanted: str, split: str | None) -> DataSource:
    inside = glob.glob("**", root_dir=folder, recursive=True)
    files, name = [name for name in inside if (folder / name).is_file()], str(folder / wanted)
    card = cards.read(folder / cards.CARD, str(folder))
    if card.placed():
        config = cards.choose(str(folder), card.configs, wanted)
        if config.folder is None or config.has_readers_options:
            raise InputError(
                f"The card of {name} needs a script, or an option that kerasft does not have. Name "
                "the files to read, or load it with `datasets` and save it with to_parquet."
            )
        (chosen, split), names = config.files(name, files, split), card.names_for(config.name)
    else:
        (chosen, split), names = splits.choose_files(name, files, split), card.names_for(None)
    return DataSource(
        name, [File(str(folder / each), folder / each, names) for each in chosen], split
    )
