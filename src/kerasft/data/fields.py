"""Checks one value of a row. A fault names the field, the value and what was expected."""

import json
import math
from collections.abc import Mapping
from typing import Any, NoReturn

from kerasft.data.sources.json_rows import DECODER, Number
from kerasft.data.sources.parts import (
    DEEPEST_ROW,
    LONGEST_ROW,
    TOO_DEEP,
    TOO_LONG,
    BadRowError,
    EmptyCell,
)


def refuse(field: str, value: object, expected: str) -> NoReturn:
    shown = "empty" if isinstance(value, EmptyCell) else _shown(value)
    raise BadRowError(f"{field} is {shown}.\nExpected {expected}.")


def _shown(value: object) -> str:
    text = ""
    # Piece by piece, since the value may be huge or deep.
    encoder = json.JSONEncoder(skipkeys=True, ensure_ascii=False, default=repr)
    for piece in encoder.iterencode(value):
        if len(text := text + piece[:61]) > 60:
            return f"{text[:57]}..."
    return text


def text(value: object, field: str) -> str:
    """A number counts as its digits."""
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, str) and not isinstance(value, EmptyCell):
        if len(value) > LONGEST_ROW:
            raise BadRowError(TOO_LONG)
        if not value.isascii():
            _require_unicode(value, field)
        return value
    if isinstance(value, Number):
        return value.spelling
    if type(value) is int or (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    refuse(field, value, "a string")


def optional_text(value: object, field: str) -> str:
    return "" if value is None or value == "" else text(value, field)


def _require_unicode(value: str, field: str) -> None:
    try:
        value.encode()
    except UnicodeEncodeError as error:
        code = ord(value[error.start])
        if 0xDC80 <= code <= 0xDCFF:
            fault = f"the byte {code & 0xFF:#x}, which is not UTF-8.\nSave all the file as UTF-8."
        else:
            fault = f"{chr(code)!a}, which is half of a character.\nExpected valid Unicode."
        raise BadRowError(f"{field} holds {fault}") from None


def structure(value: object, field: str, kind: Any, expected: str) -> Any:
    """A list or a mapping. Tables, and some APIs, hold these as JSON in a string."""
    if isinstance(value, str):
        try:
            value = DECODER.decode(value)
        except RecursionError:
            raise BadRowError(TOO_DEEP) from None
        except ValueError:
            refuse(field, value, f"{expected}, or that as JSON")
    if isinstance(value, tuple):
        value = list(value)
    if not isinstance(value, kind):
        refuse(field, value, expected)
    return value


def plain(value: object, field: str, depth: int = 0) -> Any:
    """A free-form value, such as a tool's schema, checked to be JSON that a template can take."""
    if depth > DEEPEST_ROW:
        raise BadRowError(TOO_DEEP)
    if isinstance(value, Mapping):
        return {text(k, field): plain(item, field, depth + 1) for k, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, field, depth + 1) for item in value]
    if isinstance(value, float):
        return float(value)
    return value if value is None or isinstance(value, int) else text(value, field)


def as_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """As transformers' `tojson` filter writes it."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
