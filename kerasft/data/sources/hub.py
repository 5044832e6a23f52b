"""Fetches one split of a data set on the Hugging Face hub. No loading script is ever run."""

import contextlib
import functools
import re
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from kerasft._internal import disk
from kerasft._internal.errors import InputError, brief
from kerasft._internal.notices import count, notify
from kerasft.data import cache
from kerasft.data.sources import cards, remote, splits
from kerasft.data.sources.base import DataSource
from kerasft.data.sources.classes import Names
from kerasft.data.sources.files import File, kind_of

NAME = re.compile(
    r"(hf://(datasets/)?)?(?P<name>\w[\w.-]*/\w[\w.-]*)"
    r"(@(?P<revision>refs/convert/parquet|[^/\s]+))?(/(?P<path>.*))?"
)
# The branch in which the hub keeps a Parquet copy of each public data set, and its short name.
_CONVERSION, _SHORT = "refs/convert/parquet", "~parquet"
_CONVERTED = re.compile(r"(?P<config>[^/]+)/(?P<folder>[^/]+?)(-part\d+)?/[^/]+\.parquet")
_PARTIAL = "partial-"
_SECONDS_TO_WAIT, _TRIES_TO_LIST = 30, 6


@dataclass(frozen=True)
class _Commit:
    name: str
    sha: str
    # Each file's bytes, or 0 if the hub does not say.
    sizes: dict[str, int]

    @classmethod
    def at(cls, name: str, revision: str | None) -> "_Commit":
        """Offline, it is the one that the hub last listed."""
        import huggingface_hub as hub
        from huggingface_hub import constants

        def ask() -> tuple[str, dict[str, int]]:
            info = hub.HfApi().dataset_info(name, revision=revision, files_metadata=True)
            return str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or ()}

        key, refresh = ["hub files", name, revision], not constants.HF_HUB_OFFLINE
        return cls(name, *cache.remembered(key, ask, refresh))

    def fetch(self, path: str) -> Path:
        import huggingface_hub as hub
        from huggingface_hub import constants

        with disk.writing(constants.HF_HUB_CACHE, disk.ANOTHER_HUB_CACHE):
            return Path(
                hub.hf_hub_download(self.name, path, repo_type="dataset", revision=self.sha)
            )

    def streamed(self, path: str, names: Names) -> File:
        name, fetch = f"{self.name}/{path}", functools.partial(self._fetch_range, path)
        return remote.RemoteFile(name, Path(path), names, length=self.sizes[path], fetch=fetch)

    def _fetch_range(self, path: str, start: int, stop: int) -> remote.Chunk:
        import huggingface_hub as hub
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        address = hub.hf_hub_url(self.name, path, repo_type="dataset", revision=self.sha)
        headers = build_hf_headers()
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        response = hub.get_session().get(address, headers=headers, timeout=_SECONDS_TO_WAIT)
        response.raise_for_status()
        # A server that knows no ranges sends the whole file.
        return start * (response.status_code == HTTPStatus.PARTIAL_CONTENT), response.content

    def announce(self, paths: list[str]) -> None:
        """Says how much of these is still to be downloaded, and refuses what would not fit."""
        import huggingface_hub as hub
        from huggingface_hub import constants

        def is_here(path: str) -> bool:
            found = hub.try_to_load_from_cache(self.name, path, None, self.sha, "dataset")
            return isinstance(found, str)

        if missing := [path for path in paths if not is_here(path)]:
            size, folder = sum(map(self.sizes.__getitem__, missing)), constants.HF_HUB_CACHE
            disk.require(disk.Need(self.name, Path(folder), size, disk.ANOTHER_HUB_CACHE))
            notify(f"Downloading {count(len(missing), 'file')} of {self.name}: {disk.size(size)}.")

    def card(self) -> cards.Card:
        has_card, name = cards.CARD in self.sizes, f"hf://datasets/{self.name}"
        return cards.read(self.fetch(cards.CARD), name) if has_card else cards.Card()


class _Choice(NamedTuple):
    commit: _Commit
    paths: list[str]
    split: str | None
    class_names: Names = None


def open_dataset(text: str, split: str | None, streaming: bool) -> DataSource:
    from huggingface_hub import errors

    match = NAME.fullmatch(text)
    if not match:
        raise InputError(f"{text} is not a data set's name, such as hf://datasets/org/name.")
    name, inside = match["name"], (match["path"] or "").strip("/")
    revision = _CONVERSION if match["revision"] == _SHORT else match["revision"]
    whole = text[: match.end("revision" if revision else "name")]
    try:
        choose = functools.partial(_choose, whole, name, revision, inside, split)
        commit, paths, split, names = remote.retried(
            choose, text, _TRIES_TO_LIST if streaming else 1
        )
        if streaming:
            files = [commit.streamed(path, names) for path in paths]
        else:
            commit.announce(paths)
            files = [
                File(f"{name}/{path}", commit.fetch(path), names, is_downloaded=True)
                for path in paths
            ]
    except errors.GatedRepoError:
        raise InputError(
            f"{name} is gated. Accept its terms at https://huggingface.co/datasets/{name}, then "
            "run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{name} has no revision {revision}. Check its spelling.") from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"{text} is not a file or a folder, and the hub has no data set of that name. Check "
            "the spelling; for a private one, run `hf auth login`."
        ) from None
    except InputError:
        raise
    except Exception as error:  # The client passes on those of its HTTP library.
        if disk.no_room(error):
            raise
        raise InputError(
            f"{text} is not a file or a folder, and could not be fetched from the hub "
            f"({brief(error)}). Check the path and the connection; HF_HUB_OFFLINE=1 uses the "
            "cache alone."
        ) from None
    return DataSource(text, files, split)


def _choose(whole: str, name: str, revision: str | None, inside: str, split: str | None) -> _Choice:
    """`inside` follows `whole`, the data set's name. It is a config, a folder, a file or a glob."""
    commit, text = _Commit.at(name, revision), f"{whole}/{inside}".rstrip("/")
    paths = list(commit.sizes)
    if matching := [p for p in paths if inside and PurePosixPath(f"/{p}").match(f"/{inside}")]:
        return _named_files(commit, splits.in_order(matching))
    if revision == _CONVERSION and "/" not in inside:
        return _converted(commit, whole, inside, split)
    card = commit.card()
    if inside not in card.placed() and any(path.startswith(f"{inside}/") for path in paths):
        chosen, split = splits.choose_below(text, paths, f"{inside}/", split)
        return _Choice(commit, chosen, split, card.names_for(_config_of(card, whole, chosen)))
    has_data = any(kind_of(PurePosixPath(p)) and not splits.is_about_data(p) for p in paths)
    if has_data and not card.configs and not splits.packed(paths):
        if inside:
            raise InputError(f"{text} matches no file. The data set has: {', '.join(paths[:10])}.")
        return _Choice(commit, *splits.choose_files(text, paths, split), card.names_for(None))
    if card.placed():
        config = cards.choose(whole, card.configs, inside)
        own = [PurePosixPath(p) for p in paths if config.holds(p) and not splits.is_about_data(p)]
        is_readable = (all if config.patterns else any)(map(kind_of, own))
        if is_readable and not config.has_readers_options:
            return _Choice(commit, *config.files(text, paths, split), card.names_for(config.name))
        inside = config.name
    return _converted(_conversion(whole, commit, revision), whole, inside, split)


def _named_files(commit: _Commit, paths: list[str]) -> _Choice:
    """Naming files is the way around a card that cannot be read."""
    with contextlib.suppress(InputError):
        card = commit.card()
        return _Choice(commit, paths, None, card.names_for(_config_of(card, commit.name, paths)))
    return _Choice(commit, paths, None)


def _config_of(card: cards.Card, whole: str, paths: list[str]) -> str | None:
    """The config that has all these files. They may be of none, but not of several."""
    some = {name: each for name, each in card.placed().items() if any(map(each.holds, paths))}
    covering = [name for name, each in some.items() if all(map(each.holds, paths))]
    if len(some) > 1 and not covering:
        raise InputError(
            f"That folder of {whole} holds several configs: {', '.join(some)}. Choose one, as in "
            f"{whole}/{next(iter(some))}."
        )
    return next(iter(covering), None)


def _conversion(whole: str, commit: _Commit, revision: str | None) -> _Commit:
    from huggingface_hub import errors

    lack = "its Parquet conversion is only of the latest revision"
    if revision in (None, "main"):
        with contextlib.suppress(errors.RevisionNotFoundError):
            converted = _Commit.at(commit.name, _CONVERSION)
            notify(f"Reading the hub's Parquet conversion of {whole}, in place of its own files.")
            return converted
        lack = "the hub has no Parquet conversion of it"
    raise InputError(
        f"{whole} needs a script, or a format or an option that kerasft does not have, and {lack}. "
        f"Name a file, as in hf://datasets/{commit.name}/FILE, or load it with `datasets` and save "
        f"it with to_parquet. It has: {', '.join(list(commit.sizes)[:10])}."
    )


def _converted(commit: _Commit, whole: str, wanted: str, split: str | None) -> _Choice:
    found: dict[str, dict[str, list[str]]] = {}
    for match in filter(None, map(_CONVERTED.fullmatch, splits.in_order(commit.sizes))):
        found.setdefault(match["config"], {}).setdefault(match["folder"], []).append(match[0])
    if not found:
        raise InputError(
            f"The hub's Parquet conversion of {whole} is empty. Load it with `datasets`, and save "
            "it with to_parquet."
        )
    configs = {name: cards.Config(name, name == "default") for name in found}
    config = cards.choose(whole, configs, wanted).name
    folders = {folder.removeprefix(_PARTIAL): folder for folder in found[config]}
    split = splits.choose(f"{whole}/{config}", folders, split)
    if folders[split].startswith(_PARTIAL):
        raise InputError(
            f"The hub has converted only the start of {whole}'s {split} split. To train on that "
            f"part, give 'hf://datasets/{commit.name}@{_SHORT}/{config}/{folders[split]}*/*'."
        )
    return _Choice(commit, found[config][split], split)
