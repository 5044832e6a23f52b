"""What leaves this machine holds no local path, and no text from the data."""

import json
import re
from pathlib import Path
from typing import Any

from kerasft._internal.files import read_json, write_json, write_text
from kerasft.formats import checkpoints, peft
from kerasft.formats.checkpoints import Record
from kerasft.formats.source import ModelSource

# transformers notes under such keys where it read a file. Nothing that loads a model needs them.
_PLACE = re.compile(r".*(path|_file|_dir|_folder)")
_IN_HUB_CACHE = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})")
BASE = "base_model_name_or_path"


def without_paths(content: Any) -> Any:
    if isinstance(content, list):
        return list(map(without_paths, content))
    if not isinstance(content, dict):
        return content
    return {key: without_paths(value) for key, value in content.items() if not _is_path(key, value)}


def _is_path(key: str, value: Any) -> bool:
    return isinstance(value, str) and bool(_PLACE.fullmatch(key) and re.search(r"[/\\]", value))


def public_source(source: ModelSource | None) -> ModelSource | None:
    """The name by which another machine could fetch it, if there is one."""
    if not source or not source.is_folder:
        return source
    match = _IN_HUB_CACHE.fullmatch(source.name)
    return ModelSource(f"{match[1]}/{match[2]}", match[3]) if match else None


def settings_files(folder: Path) -> dict[Path, bytes]:
    """What to publish in place of each file of a model's folder that names a local path."""
    found = {}
    for path in folder.rglob("*config.json"):
        public = without_paths(content := read_json(path))
        if path.name == peft.CONFIG and (name := content.get(BASE)):
            base = public_source(ModelSource(name, content.get("revision")))
            public |= {BASE: base and base.name, "revision": base and base.revision}
        if public != content:
            found[path] = _as_file(public).encode()
    return found


def _as_file(content: Any) -> str:
    return json.dumps(content, indent=2) + "\n"


def strip_checkpoint(copy: Path) -> None:
    """Each file is replaced and never written to, so `copy` may be made of hard links."""
    record = checkpoints.read_record(checkpoints.location(copy))
    texts = checkpoints.read_files(checkpoints.location(copy), record)
    for name, text in texts.items():
        if name.endswith("config.json") and without_paths(found := json.loads(text)) != found:
            texts[name] = _as_file(without_paths(found))
    origin = without_paths(record["model"]["origin"])
    if origin["source"]:
        base = public_source(ModelSource(**origin["source"]))
        origin["source"] = vars(base or ModelSource("a local folder"))
    record["model"]["origin"], record["run"] = origin, without_paths(record["run"])
    states = record["callbacks"].items()
    record["callbacks"] = {k: _without_completions(v) for k, v in states if not _are_samples(v)}
    record["files"] = checkpoints.digest(texts)
    write_json(copy / "files" / "files.json", texts)
    write_record(copy, record)
    # Orbax says in each where it saved.
    for mark in list(copy.rglob(checkpoints.COMMIT_MARK)):
        write_text(mark, "")


def _are_samples(state: dict[str, Any]) -> bool:
    """They are rows of the data, and a model's replies may repeat others."""
    return {"prompts", "replies"} <= state.keys()


def _without_completions(state: dict[str, Any]) -> dict[str, Any]:
    """GRPO's come with their prompts, as text and as token ids."""
    return {key: value for key, value in state.items() if key != "grpo_completions"}


def with_own_paths(fetched: Record, own: Record) -> Record:
    """Puts this machine's paths where `strip_checkpoint` took out another's."""
    public, origin = without_paths(own["run"]), fetched["model"]["origin"]
    same = (k for k in own["run"] if k not in public or public[k] == fetched["run"].get(k))
    origin = origin | {"source": own["model"]["origin"]["source"] or origin["source"]}
    return fetched | {
        "run": fetched["run"] | {key: own["run"][key] for key in same},
        "model": fetched["model"] | {"origin": origin},
    }


def write_record(checkpoint: Path, record: Record) -> None:
    write_json(checkpoint / "record" / "record.json", checkpoints.sealed(record))
