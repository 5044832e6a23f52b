"""What a tokenizer's files hold besides `tokenizer.json`, kept for whoever opens the export."""

import base64
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kerasft._internal.files import read_json, read_text, write_text

Find = Callable[[str], Path | None]

# The key of tokenizer_config.json that lists the tokens which were given to `add_tokens`.
USERS_TOKENS = "kerasft_added_tokens"
_TEMPLATES = "additional_chat_templates"
_VOCABULARIES = ("tokenizer.model", "spiece.model", "vocab.json", "merges.txt")
# Checkpoints hold a tokenizer's files as JSON.
_AS_TEXT = ".base64"
# These name code or a local file, or tell transformers to rebuild the tokenizer.
_NOT_KEPT = re.compile(
    r"chat_template|auto_map|_?name_or_path|.*_file|is_local|local_files_only|from_slow|"
    r"fix_mistral_regex"
)
# The one class that uses tokenizer.json as it stands.
_PLAIN_CLASS = "PreTrainedTokenizerFast"
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    r"\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_NFC, _SPACES = {"type": "NFC"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_METASPACE = {"type": "Metaspace", "prepend_scheme": "always", "split": True}
# transformers 5 keeps only the vocabulary for these classes, and puts its own steps before it.
_STEPS: dict[str, list[list[dict[str, Any]]]] = {
    "GPT2Tokenizer": [[_BYTES]],
    "GPTNeoXTokenizer": [[_NFC, _BYTES]],
    "Qwen2Tokenizer": [
        [_NFC, {"type": "Split", "pattern": {"Regex": QWEN_WORDS}}, _BYTES | {"use_regex": False}]
    ],
    "LlamaTokenizer": [[_METASPACE | {"prepend_scheme": "first", "split": False}]],
    "GemmaTokenizer": [[_SPACES], [_SPACES, {"type": "Split", "pattern": {"String": " "}}]],
    "T5Tokenizer": [[{"type": "Precompiled"}, {"type": "WhitespaceSplit"}, _METASPACE]],
}


@dataclass(frozen=True)
class Extras:
    config: Mapping[str, Any] = field(default_factory=dict)
    # The chat templates by name. The usual one is `default`.
    templates: Mapping[str, str] = field(default_factory=dict)
    # The vocabulary in its older forms, which llama.cpp and Ollama read.
    vocabularies: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    @classmethod
    def read(cls, find: Find, folder: Path) -> "Extras":
        config: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if found := find(name):
                config |= {k: v for k, v in read_json(found).items() if v is not None}
        files = {name: found.read_bytes() for name in _VOCABULARIES if (found := find(name))}
        return cls(config, _templates(find, folder, config.get("chat_template")), files)

    def settings(self, definition: Mapping[str, Any]) -> dict[str, Any]:
        """The source's own, with a class that gives the ids of `definition`."""
        kept = {key: value for key, value in self.config.items() if not _NOT_KEPT.fullmatch(key)}
        if not _is_faithful(self.config, definition):
            kept["tokenizer_class"] = _PLAIN_CLASS
        tokens = {str(token["id"]): dict(token) for token in definition["added_tokens"]}
        for token in tokens.values():
            del token["id"]
        return kept | {"added_tokens_decoder": tokens}

    def named_tokens(self) -> dict[str, str]:
        """Such as `image_token`."""
        nested = (self.config.get(f"{n}_special_tokens") for n in ("extra", "model_specific"))
        named = {k: v for each in nested if isinstance(each, dict) for k, v in each.items()}
        return {k: v for k, v in (named | dict(self.config)).items() if isinstance(v, str)}

    def texts(self, with_templates: bool) -> dict[str, str]:
        texts = {n + _AS_TEXT: base64.b64encode(b).decode() for n, b in self.vocabularies.items()}
        named = {name: text for name, text in self.templates.items() if name != "default"}
        return texts | {f"{_TEMPLATES}/{n}.jinja": t for n, t in named.items() if with_templates}


def write(folder: Path, texts: Mapping[str, str]) -> None:
    for name, text in texts.items():
        if not re.fullmatch(rf"({_TEMPLATES}/)?\w[\w.-]*", name):
            continue  # Names come from a model's files, and must not lead out of the folder.
        (path := folder / name.removesuffix(_AS_TEXT)).parent.mkdir(exist_ok=True)
        if name.endswith(_AS_TEXT):
            path.write_bytes(base64.b64decode(text))
        else:
            write_text(path, text)


def _templates(find: Find, folder: Path, listed: Any) -> dict[str, str]:
    """As in transformers, files come before the config's entry."""
    if not (usual := find("chat_template.jinja")):
        if isinstance(listed, list):
            return {entry["name"]: entry["template"] for entry in listed}
        return (
            dict(listed) if isinstance(listed, Mapping) else {"default": listed} if listed else {}
        )
    # A hub repository's files are in its folder only once they have been asked for.
    asked = filter(None, (find(f"{_TEMPLATES}/{name}.jinja") for name in ("tool_use", "rag")))
    paths = sorted({*asked, *(folder / _TEMPLATES).glob("*.jinja")})
    return {path.stem: read_text(path) for path in paths} | {"default": read_text(usual)}


def _is_faithful(config: Mapping[str, Any], definition: Mapping[str, Any]) -> bool:
    name = str(config.get("tokenizer_class")).removesuffix("Fast")
    # These change the steps that the class builds.
    is_altered = config.get("add_prefix_space", name in ("LlamaTokenizer", "T5Tokenizer")) != (
        name in ("LlamaTokenizer", "T5Tokenizer")
    )
    if is_altered or definition["model"].get("ignore_merges"):
        return False
    if name == "LlamaTokenizer" and config.get("legacy"):
        return False
    steps = [*_flat(definition["normalizer"]), *_flat(definition["pre_tokenizer"])]
    return any(
        len(steps) == len(wanted)
        and all(step | want == step for step, want in zip(steps, wanted, strict=True))
        for wanted in _STEPS.get(name, ())
    )


def _flat(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        inner = step.get("normalizers") or step.get("pretokenizers", [])
        return [each for part in inner for each in _flat(part)]
    return [step] if step else []
