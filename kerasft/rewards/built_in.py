"""The rewards that have names. Each gives 1 or 0, or `None` for a row without an answer."""

import decimal
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from kerasft._internal.errors import InputError

# A dash after a word, a number or a bracket is no minus sign.
_NUMBER = re.compile(
    r"(?:(?<![\w)\]])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)
NAMES = ("exact_match", "last_number", "json", "regex:PATTERN")


def text_of(completion: Any) -> str:
    """A string, or the last of some messages."""
    is_chat = isinstance(completion, list) and completion and isinstance(completion[-1], dict)
    content = completion[-1].get("content", "") if is_chat else completion
    has_parts = is_chat and isinstance(content, list)
    return "".join(part.get("text", "") for part in content) if has_parts else str(content)


def exact_match(completions: Sequence[Any], answer: Sequence[Any]) -> list[float | None]:
    return _agree(completions, answer, str.strip)


def last_number(completions: Sequence[Any], answer: Sequence[Any]) -> list[float | None]:
    return _agree(completions, answer, _last_number)


def _agree(
    completions: Sequence[Any], answers: Sequence[Any], key: Callable[[str], Any]
) -> list[float | None]:
    wanted = [None if answer is None else key(text_of(answer)) for answer in answers]
    pairs = zip(completions, wanted, strict=True)
    return [None if right is None else float(key(text_of(own)) == right) for own, right in pairs]


def _last_number(text: str) -> decimal.Decimal | None:
    found = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return decimal.Decimal(found[-1].replace(",", "")) if found else None


def _is_json(completions: Sequence[Any]) -> list[float]:
    def holds(text: str) -> bool:
        try:
            return isinstance(json.loads(text, parse_constant=int), dict | list)
        except (ValueError, RecursionError):
            return False

    return [float(holds(text_of(completion))) for completion in completions]


_PLAIN: dict[str, Any] = {"exact_match": exact_match, "last_number": last_number, "json": _is_json}


def named(name: str) -> Callable[..., Sequence[float | None]] | None:
    if not name.startswith("regex:"):
        return _PLAIN.get(name)
    try:
        pattern = re.compile(name.removeprefix("regex:"), re.DOTALL)
    except re.error as error:
        raise InputError(f"{name} is not a regular expression: {error}. Correct it.") from None
    return lambda completions: [float(bool(pattern.search(text_of(c)))) for c in completions]
