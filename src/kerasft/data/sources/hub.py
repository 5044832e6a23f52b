"""Fetches one split of a data set on the Hugging Face hub. No loading script is ever run."""

import re
from pathlib import Path, PurePosixPath

from kerasft.data import cache
from kerasft.data.sources import splits
from kerasft.data.sources.files import File
from kerasft.data.sources.parts import Source
from kerasft.errors import InputError, brief

NAME = re.compile(
    r"(hf://(datasets/)?)?(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^/\s]+))?(/(?P<path>.*))?"
)


def open_dataset(text: str, split: str | None) -> Source:
    import huggingface_hub as hub
    from huggingface_hub import errors

    match = NAME.fullmatch(text)
    if not match:
        raise InputError(f"{text} is not a data set's name, such as hf://datasets/org/name.")
    name, inside = match["name"], (match["path"] or "").strip("/")
    try:
        commit, paths = _listing(name, match["revision"])
        chosen, split = _choose(text.rstrip("/"), paths, inside, split)
        local = [hub.hf_hub_download(name, p, repo_type="dataset", revision=commit) for p in chosen]
    except errors.GatedRepoError:
        raise InputError(
            f"{name} is gated. Accept its terms at https://huggingface.co/datasets/{name}, then "
            "run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise InputError(
            f"{text} is not a file or a folder, and the hub has no data set of that name. Check "
            "the spelling; for a private one, run `hf auth login`."
        ) from None
    except InputError:
        raise
    except Exception as error:  # The client passes on those of its HTTP library.
        raise InputError(
            f"{text} is not a file or a folder, and could not be fetched from the hub "
            f"({brief(error)}). Check the path and the connection; HF_HUB_OFFLINE=1 uses the "
            "cache alone."
        ) from None
    files = zip(chosen, local, strict=True)
    return Source(text, [File(f"{name}/{path}", Path(file)) for path, file in files], split)


def _listing(name: str, revision: str | None) -> tuple[str, list[str]]:
    """The commit, and its files. Offline, they are those that the hub last listed."""
    import huggingface_hub as hub

    def ask() -> tuple[str, list[str]]:
        info = hub.HfApi().dataset_info(name, revision=revision)
        return str(info.sha), [file.rfilename for file in info.siblings or ()]

    return cache.remembered(["hub", name, revision], ask, refresh=not hub.is_offline_mode())


def _choose(
    text: str, paths: list[str], inside: str, split: str | None
) -> tuple[list[str], str | None]:
    prefix = f"{inside}/" if inside else ""
    if below := [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]:
        chosen, split = splits.choose_files(text, below, split)
        return [prefix + path for path in chosen], split
    matching = [path for path in paths if PurePosixPath(f"/{path}").match(f"/{inside}")]
    if not matching:
        raise InputError(f"{text} matches no file. The data set has: {', '.join(paths[:10])}.")
    return splits.in_order(matching), None
