"""Refuses rows with media that the model is not given, whose text would teach it to guess."""

import re
from collections.abc import Mapping
from typing import Any

from kerasft.data import fields
from kerasft.data.sources.base import BadRowError

TEXT_ALONE = "this model takes only text there"
_NAMES = ("image", "img", "picture", "audio", "video")
_ENDINGS = ("s", "", "_paths", "_path", "_files", "_file", "_urls", "_url")
COLUMNS = frozenset(name + ending for name in _NAMES for ending in _ENDINGS)
# The likeliest come first.
PICTURE_COLUMNS = [name + ending for ending in _ENDINGS for name in _NAMES[:3]]
SOUND_COLUMNS = [f"audio{ending}" for ending in _ENDINGS]
# What `columns` calls them.
NAMED = ("image", "images")
_PLACEHOLDER = re.compile(rf"<\|?(start_of_)?({'|'.join(_NAMES)}|vision)\w*\|?>", re.IGNORECASE)


def other_columns(columns: Mapping[str, str]) -> dict[str, str]:
    return {name: column for name, column in columns.items() if name not in NAMED}


def is_unseen(column: str, sees_pictures: bool, hears: bool) -> bool:
    is_given = column in PICTURE_COLUMNS or (hears and column in SOUND_COLUMNS)
    return column in COLUMNS and not (sees_pictures and is_given)


def holds_media(value: object) -> bool:
    """A number or a switch under such a name only describes the row."""
    return not fields.is_blank(value) and not isinstance(value, int | float)


def refuse_media(row: Mapping[Any, Any], column: str, texts: object, is_needed: bool) -> None:
    """`is_needed` says that the texts depend on the column even if they do not point to it."""
    if not holds_media(row[column]):
        return
    if placeholder := _PLACEHOLDER.search(repr(texts)):
        raise BadRowError(
            f'this row has "{column}", and {placeholder[0]} in its text.\nExpected neither: '
            f"{TEXT_ALONE}."
        )
    if is_needed:
        raise BadRowError(
            f'this row has "{column}", which this model is not given.\nIf the replies do not '
            "depend on it, name the other columns with --columns."
        )
