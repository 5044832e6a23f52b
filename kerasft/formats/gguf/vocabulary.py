"""A tokenizer, its chat template and its end tokens, as GGUF holds them."""

import base64
import json
import unicodedata
from dataclasses import dataclass
from typing import Any, NamedTuple

from kerasft._internal.errors import InputError
from kerasft.data.chats.template import ASKED
from kerasft.data.tokenizer import Tokenizer
from kerasft.data.tokenizer_files import USERS_TOKENS
from kerasft.formats.gguf import words
from kerasft.formats.gguf.architectures import Keys
from kerasft.formats.keras_nlp.sentence_pieces import SPACE

OTHER_FORMAT = "Export it in the transformers format instead."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_BYTES = {f"<0x{byte:02X}>" for byte in range(256)}
_UNCOMMON = " Ａ  É\u0301e\u0301 ﬁ\tZ \n"  # noqa: RUF001 (what normalizers change)
# llama.cpp strips the space after special tokens only for a model of this name, with these tokens.
_STRIPPING, _OF_PHI3 = "Phi-3", {"<unk>", "<s>", "</s>", "<|endoftext|>"}


class Vocabulary(NamedTuple):
    keys: Keys
    # The token that llama.cpp puts before every prompt, if any.
    start: str
    stops: list[str]
    notes: list[str]


@dataclass(frozen=True)
class _Source:
    tokenizer: Tokenizer
    # Its `tokenizer.json`.
    definition: dict[str, Any]
    # By id, for every row of the embedding.
    tokens: list[str]
    # What the chat template writes to ask for a reply. Where llama.cpp cannot match both that and
    # plain text, this decides.
    prompt: str | None

    def merges(self) -> list[list[str]]:
        return list(self.definition["model"]["merges"])

    def pieces(self, text: str) -> list[str]:
        return list(self.tokenizer.backend.encode(text).tokens)

    def steps(self, step: dict[str, Any] | None) -> list[dict[str, Any]]:
        inner = (step or {}).get("normalizers")
        return [each for part in inner for each in self.steps(part)] if inner else [step or {}]


def vocabulary_of(tokenizer: Tokenizer, size: int, stop_ids: list[int]) -> Vocabulary:
    files, backend = tokenizer.texts(), tokenizer.backend
    definition, config = (json.loads(files[f"tokenizer{end}.json"]) for end in ("", "_config"))
    tokens = [backend.id_to_token(index) or f"[PAD{index}]" for index in range(size)]
    templates = [template for template, _ in tokenizer.all_chats()]
    prompt = templates[0].trial(ASKED, prompting=True) if templates else None
    source, notes = _Source(tokenizer, definition, tokens, prompt), list[str]()
    keys = _model(source, notes)

    def id_of(name: str) -> int | None:
        found = backend.token_to_id(config[name]) if config.get(name) else None
        return found if found is not None and found < size else None

    start = tokenizer.with_start([])
    if len(start) > 1:
        raise _refusal(f"puts {len(start)} tokens before a text")
    start = start if prompt is None or prompt.startswith(tokenizer.decode(start)) else []
    end = backend.token_to_id(tokenizer.end_of_text())
    stops = [i for i in dict.fromkeys([end, *tokenizer.end_ids(), *stop_ids]) if i < size]
    ids = {"bos": next(i for i in (*start, id_of("bos_token"), end) if i is not None)}
    ids |= zip(("eos", "eot", "eom"), stops, strict=False)
    ids |= {"unknown": id_of("unk_token"), "padding": id_of("pad_token")}
    keys |= {f"{name}_token_id": index for name, index in ids.items() if index is not None}
    keys |= {"add_bos_token": bool(start), "add_eos_token": not tokenizer.framing.has_turns}
    keys |= {"eos_token_ids": stops} | _tokens(source, config, stops, keys["model"] != "gpt2")
    keys = {f"tokenizer.ggml.{name}": value for name, value in keys.items()}
    for name, template in zip(("", ".tool_use"), templates, strict=False):
        keys[f"tokenizer.chat_template{name}"] = template.source
    if len(templates) > 1:
        keys["tokenizer.chat_templates"] = ["tool_use"]
    stripping = [t["content"] for t in definition["added_tokens"] if t["lstrip"] or t["rstrip"]]
    if stripping and _OF_PHI3.issubset(tokens):
        keys["general.name"] = _STRIPPING
    elif used := [token for token in stripping if token in (prompt or "")]:
        notes.append(f"llama.cpp keeps white space beside {used[0]}, which this tokenizer drops.")
    return Vocabulary(keys, tokenizer.decode(start), [tokens[index] for index in stops], notes)


def _tokens(source: _Source, config: dict[str, Any], stops: list[int], are_pieces: bool) -> Keys:
    tokens, model = [*source.tokens], source.definition["model"]
    known = source.tokenizer.backend.get_vocab()
    types = [_NORMAL if token in known else _UNUSED for token in tokens]
    merged = {*map("".join, model.get("merges", ()))} if are_pieces else set()
    for added in source.definition["added_tokens"]:
        index, text = added["id"], added["content"]
        # A reply shows the user's own tokens, as it does here.
        is_hidden = added["special"] and text not in config.get(USERS_TOKENS, ())
        if index < len(tokens) and (is_hidden or index in stops):
            types[index] = _UNKNOWN if text == config.get("unk_token") and are_pieces else _CONTROL
        elif index < len(tokens) and not (SPACE in text and text in merged):
            types[index] = _USER_DEFINED
            tokens[index] = text.replace(SPACE, " ") if are_pieces else text
    for token in _BYTES & known.keys() if model.get("byte_fallback") else ():
        types[known[token]] = _BYTE
    return {"tokens": tokens, "token_type": types}


def _model(source: _Source, notes: list[str]) -> Keys:
    model = source.definition["model"]
    if model["type"] == "Unigram" and not model.get("byte_fallback"):
        return _unigram(source)
    if model["type"] != "BPE":
        raise _refusal(f"is {model['type']}{' with byte fallback' * (model['type'] == 'Unigram')}")
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise _refusal("marks the ends of words")
    normalizer = source.tokenizer.backend.normalizer
    normalized = normalizer.normalize_str(_UNCOMMON) if normalizer else _UNCOMMON
    allowed = _UNCOMMON, unicodedata.normalize("NFC", _UNCOMMON)
    if normalized.replace(SPACE, " ") not in [lead + t for t in allowed for lead in ("", " ")]:
        kinds = (step["type"] for step in source.steps(source.definition["normalizer"]))
        raise _refusal(f"normalizes text by {', '.join(kinds)}")
    merges = [" ".join(pair) for pair in source.merges()]
    if model.get("byte_fallback") and _BYTES.issubset(source.tokens):
        return _sentence_pieces(source, notes) | {"merges": merges}
    if not (name := words.name_of(source.tokenizer.backend)):
        raise _refusal("cuts text into words in a way that llama.cpp does not have")
    return {"model": "gpt2", "pre": name, "merges": merges}


def _sentence_pieces(source: _Source, notes: list[str]) -> Keys:
    """llama.cpp joins any neighbours that make a token, the best score first."""
    made = dict.fromkeys(map("".join, source.merges()))
    scores = {token: -float(rank) for rank, token in enumerate(made)}
    at_start = source.pieces("a")[0].startswith(SPACE)
    after_token = source.pieces(source.tokenizer.end_of_text() + "a")[1].startswith(SPACE)
    if at_start != after_token:
        wrong = "text after a special token" if source.prompt is None else "a prompt's first word"
        notes.append(
            "This tokenizer puts a space only before the first text, which llama.cpp cannot do. "
            f"There, {wrong} {'gets one too' if source.prompt is None else 'gets none'}."
        )
    return {
        "model": "llama",
        "pre": "default",
        "scores": [scores.get(token, -1e9) for token in source.tokens],
        "add_space_prefix": at_start if source.prompt is None else after_token,
    }


def _unigram(source: _Source) -> Keys:
    scores = dict(source.definition["model"]["vocab"])
    keys = {
        "model": "t5",
        "pre": "default",
        "scores": [float(scores.get(token, -1e4)) for token in source.tokens],
        "add_space_prefix": source.pieces("a")[0].startswith(SPACE),
        "remove_extra_whitespaces": source.pieces("a  a") == source.pieces("a a"),
    }
    for step in source.steps(source.definition["normalizer"]):
        if step.get("precompiled_charsmap"):
            keys["precompiled_charsmap"] = base64.b64decode(step["precompiled_charsmap"])
        elif step.get("type") not in (
            None,
            "Sequence",
            "Precompiled",
            "Replace",
            "Strip",
            "Prepend",
        ):
            raise _refusal(f"normalizes text by {step['type']}")
    return keys


def _refusal(cause: str) -> InputError:
    return InputError(
        f"This model's tokenizer {cause}, so from a GGUF file llama.cpp would give other token "
        f"ids. {OTHER_FORMAT}"
    )
