"""Chooses the files of one split from those of a folder or a repository."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from kerasft.data.sources.files import kind_of
from kerasft.errors import InputError, suggest
from kerasft.notices import notify

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(["validation", "valid", "val", "dev", "eval"], "validation")
_NOT_DATA = re.compile(
    r"readme|licen[cs]e|changelog|config|dataset_infos?|dataset_dict|state|cache-[0-9a-f]{16}", re.I
)
_SHARD = re.compile(r"(.+)-\d+-of-\d+(-[0-9a-f]+)?")
_UNNAMED = "others"


def choose(name: str, splits: Collection[str], wanted: str | None) -> str:
    """The split that is asked for, or else the train split, or the only one."""
    alike = [split for split in splits if _SPLITS.get(split) == _SPLITS.get(wanted or "train", "")]
    fitting = [split for split in splits if split == (wanted or "train")] or alike
    if not fitting and not wanted and len(splits) == 1:
        fitting = list(splits)
    if len(fitting) != 1:
        raise InputError(
            f"{name} has no split named {wanted or 'train'}. It has: {', '.join(splits)}. Choose "
            f"with --split (in Python, split=).{suggest(wanted or 'train', splits)}"
        )
    others = ", ".join(split for split in splits if split != fitting[0])
    notify(f"Using the {fitting[0]} split of {name}{f', and not: {others}' if others else ''}.")
    return fitting[0]


def choose_files(
    name: str, paths: Iterable[str], wanted: str | None
) -> tuple[list[str], str | None]:
    """The data files to read, in order, and their split if they have one. Paths are relative."""
    paths = in_order(paths)
    saved = "dataset_dict.json" in paths
    groups: dict[str, list[PurePosixPath]] = {}
    for path in filter(_is_data, map(PurePosixPath, paths)):
        groups.setdefault(path.parts[0] if saved else _split_of(path), []).append(path)
    if not groups:
        raise InputError(f"{name} holds no JSON, CSV, TSV, Parquet, Arrow or text file.")
    split = choose(name, groups, wanted) if groups.keys() != {_UNNAMED} else None
    files = groups[split or _UNNAMED]
    if len(kinds := {kind_of(path): path for path in files}) > 1:
        first, second, *_ = kinds.values()
        raise InputError(
            f"{name} holds files of several formats, such as {first} and {second}. Name the ones "
            f"to read, as in '{name}/{first.with_name('*' + first.suffix)}'."
        )
    subsets = sorted({path.parts[0] for path in files if len(path.parts) > 1})
    if split and len(subsets) > 1:
        raise InputError(
            f"{name} has a {split} split in each of: {', '.join(subsets)}. Choose one, as in "
            f"{name}/{subsets[0]}."
        )
    return list(map(str, files)), split


def in_order(paths: Iterable[str]) -> list[str]:
    """As people count, with part-2 before part-10."""
    return sorted(paths, key=lambda p: (re.sub(r"\d+", lambda n: n[0].zfill(20), p), p))


def _is_data(path: PurePosixPath) -> bool:
    is_hidden = any(part.startswith((".", "__")) for part in path.parts)
    return bool(kind_of(path)) and not is_hidden and not _NOT_DATA.fullmatch(_stem(path))


def _stem(path: PurePosixPath) -> str:
    return path.name.partition(".")[0]


def _split_of(path: PurePosixPath) -> str:
    """The hub's shards begin with their split's whole name, such as `train_sft`."""
    shard = _SHARD.fullmatch(_stem(path))
    if shard and re.match(r"(train|test|validation)_", shard[1]):
        return shard[1]
    # A word in a text's name, such as night_train.txt, says nothing of a split.
    words = [_stem(path)] if kind_of(path) == "text" else re.split(r"[\W_\d]+", path.name)
    named = (word.lower() for word in (*path.parts[:-1], *words))
    return next((_SPLITS[word] for word in named if word in _SPLITS), _UNNAMED)
