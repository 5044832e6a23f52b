"""Chooses the files of one split from those of a folder or a repository."""

import itertools
import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from kerasft._internal.errors import InputError, suggest
from kerasft._internal.notices import count, notify, warn
from kerasft.data.sources.files import kind_of

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(["validation", "valid", "val", "dev", "eval"], "validation")
_ABOUT_DATA = re.compile(
    r"(readme|licen[cs]e|changelog)(\.(md|txt))?|cache-[0-9a-f]{16}.*\.arrow"
    r"|(config|dataset_infos?|dataset_dict|state)\.json",
    re.IGNORECASE,
)
_SHARD = re.compile(r"((?:train|test|validation)_.+)-\d+-of-\d+(-[0-9a-f]+)?")
_UNNAMED = "others"
_PACKED = (".zip", ".lz4", ".7z")


def choose(name: str, splits: Collection[str], wanted: str | None) -> str:
    """The split that is asked for, or else the train split, or the only one."""
    alike = [split for split in splits if _SPLITS.get(split) == _SPLITS.get(wanted or "train", "")]
    fitting = [split for split in splits if split == (wanted or "train")] or alike
    if not fitting and not wanted and len(splits) == 1:
        fitting = list(splits)
    if len(fitting) != 1:
        raise InputError(
            f"{name} has no split named {wanted or 'train'}. It has: {', '.join(splits)}. Choose "
            f"with --split or --eval-split.{suggest(wanted or 'train', splits)}"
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
    found = [PurePosixPath(path) for path in paths if not is_about_data(path)]
    readable = _without_copies([*filter(kind_of, found)])
    for path in readable:
        groups.setdefault(path.parts[0] if saved else _split_of(path), []).append(path)
    if not groups:
        raise InputError(
            f"{name} holds no JSON, CSV, TSV, Parquet, Arrow or text file, and no workbook."
        )
    split = choose(name, groups, wanted) if groups.keys() != {_UNNAMED} else None
    files = groups[split or _UNNAMED]
    if len(kinds := {kind_of(path): path for path in files}) > 1:
        first, second, *_ = kinds.values()
        raise InputError(
            f"{name} holds files of several formats, such as {first} and {second}. Name the ones "
            f"to read, as in '{name}/{first.with_name('*' + first.suffix)}'."
        )
    subsets = sorted(set(map(_subset_of, files)) - {""})
    if split and len(subsets) > 1:
        raise InputError(
            f"{name} has a {split} split in each of: {', '.join(subsets)}. Choose one, as in "
            f"{name}/{subsets[0]}."
        )
    if lost := [path for path in packed(paths) if _split_of(path) == (split or _UNNAMED)]:
        raise InputError(
            f"{name} holds {lost[0]}, which kerasft cannot unpack. Unpack it, or name the files to "
            "read."
        )
    unknown = [path for path in found if not kind_of(path)]
    unnamed = groups.get(_UNNAMED, []) if split not in (None, _UNNAMED) else []
    for passed, why in (
        (unknown, "in no format that kerasft reads"),
        (sorted({*filter(kind_of, found)} - {*readable}), "beside the data in another format"),
        (unnamed, "named for no split"),
    ):
        if passed:
            names = ", ".join(map(str, passed[:5])) + ", ..." * (len(passed) > 5)
            warn(f"Passed over {count(len(passed), 'file')} of {name}, {why}: {names}")
    return list(map(str, files)), split


def _without_copies(paths: list[PurePosixPath]) -> list[PurePosixPath]:
    """Leaves out what others were probably made from: a packed twin, or a split's workbook."""
    there = set(paths)
    paths = [
        p for p in paths if not (p.suffix.lower().startswith(".zst") and p.with_suffix("") in there)
    ]
    taken = {_split_of(path) for path in paths if kind_of(path) != "workbook"}
    return [path for path in paths if kind_of(path) != "workbook" or _split_of(path) not in taken]


def choose_below(
    name: str, paths: Iterable[str], prefix: str, wanted: str | None
) -> tuple[list[str], str | None]:
    """As `choose_files`, among the paths in one folder. Its own name says nothing of a split."""
    below = (path.removeprefix(prefix) for path in paths if path.startswith(prefix))
    chosen, split = choose_files(name, below, wanted)
    return [prefix + path for path in chosen], split


def packed(paths: Collection[str]) -> list[PurePosixPath]:
    """The data files that are there only in a compression that kerasft lacks."""
    found = (PurePosixPath(p) for p in paths if p.endswith(_PACKED) and not is_about_data(p))
    inner, there = {path: path.with_suffix("") for path in found}, set(paths)
    return [path for path, plain in inner.items() if kind_of(plain) and str(plain) not in there]


def in_order(paths: Iterable[str]) -> list[str]:
    """As people count, with part-2 before part-10."""
    return sorted(paths, key=lambda p: (re.sub(r"\d+", lambda n: n[0].zfill(20), p), p))


def is_about_data(name: str) -> bool:
    path = PurePosixPath(name)
    is_hidden = any(part.startswith((".", "__", "~$")) for part in path.parts)
    return is_hidden or bool(_ABOUT_DATA.fullmatch(path.name))


def _split_in(name: str) -> str | None:
    """`train_eval` is held out, not trained on."""
    words = (re.sub(r"(data|set)+$", "", word) for word in re.split(r"[\W_\d]+", name.lower()))
    named = [_SPLITS[word] for word in words if word in _SPLITS]
    return min(named, key=lambda split: split == "train", default=None)


def _split_of(path: PurePosixPath) -> str:
    """By the file's name, or else by its nearest folder's."""
    stem = path.name.partition(".")[0]
    # The hub's shards begin with their split's whole name, such as `train_sft`.
    if shard := _SHARD.fullmatch(stem):
        return shard[1]
    # A word in a text's name, such as night_train.txt, says nothing of a split.
    own = _SPLITS.get(stem.lower()) if kind_of(path) == "text" else _split_in(path.name)
    return own or next(filter(None, map(_split_in, path.parts[-2::-1])), _UNNAMED)


def _subset_of(path: PurePosixPath) -> str:
    """The folders above any that is named for a split."""
    return "/".join(itertools.takewhile(lambda name: not _split_in(name), path.parts[:-1]))
