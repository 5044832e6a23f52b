"""Which of llama.cpp's ways of cutting text into words is that of a byte-level tokenizer.

A GGUF file holds only the way's name. A tokenizer can spell one way in several, so they are
compared by what they make of awkward text.
"""

import itertools
from typing import Any

from tokenizers import Regex, pre_tokenizers

from kerasft.data.tokenizer_files import QWEN_WORDS

_ENDINGS, _BEFORE = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_case(ending: str, digits: str) -> str:
    words = f"{_BEFORE}{_UPPER}*{_LOWER}+{ending}|{_BEFORE}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# Each pattern cuts the pieces that the one before it left.
PATTERNS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "falcon": [r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"],
    "llama-bpe": [_LLAMA3],
    "qwen2": [QWEN_WORDS],
    "qwen35": [
        rf"{_ENDINGS}|{_BEFORE}[\p{{L}}\p{{M}}]+|\p{{N}}|"
        rf" ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
    ],
    "tekken": [_by_case("", r"\p{N}")],
    "gpt-4o": [_by_case(f"{_ENDINGS}?", r"\p{N}{1,3}")],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
        + _SPACES,
    ],
}
_PARTS = ["word", "Word", "WORD", "'ll", "'LL", "1234567", " ", "  ", "\n", "\r\n", "\t", "/", "!?"]
_PARTS += ["$", "_", "é", "\u0915\u093f", "日本", "かな", "🙂"]
_TEXT = "".join(map("".join, itertools.product(_PARTS, repeat=2)))


def pre_tokenizer(name: str) -> Any:
    steps: list[Any] = [pre_tokenizers.Split(Regex(each), "isolated") for each in PATTERNS[name]]
    return pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=False)])


def name_of(backend: Any) -> str | None:
    own = backend.pre_tokenizer.pre_tokenize_str(_TEXT) if backend.pre_tokenizer else None
    name = next((n for n in PATTERNS if pre_tokenizer(n).pre_tokenize_str(_TEXT) == own), None)
    # Under Llama's name, a word that is a token is never built by merges.
    return "dbrx" if name == "llama-bpe" and not backend.model.ignore_merges else name
