"""Finds a row's sounds, in its column or among its messages' parts."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kerasft._internal.notices import count
from kerasft.data import fields, media
from kerasft.data.chats.messages import PICTURE, Chat, Message, Reference, require_no_mark
from kerasft.data.completions import Pair
from kerasft.data.layouts import simple
from kerasft.data.sounds.sound import Sound
from kerasft.data.sources.base import BadRowError


def columns_of(row: Mapping[Any, Any]) -> list[Any]:
    """One, or none."""
    found = [n for n in row if simple(n) in media.SOUND_COLUMNS and media.holds_media(row[n])]
    return sorted(found, key=lambda name: media.SOUND_COLUMNS.index(simple(name)))[:1]


def in_row(row: Mapping[Any, Any], folder: Path | None) -> list[Sound]:
    found = []
    for column in columns_of(row):
        if isinstance(value := row[column], str) and value.lstrip().startswith(("['", '["', "[]")):
            value = fields.structure(value, column, list, "a list of sounds")
        found += [
            Sound.of(each, column, folder)
            for each in (value if isinstance(value, list) else [value])
        ]
    return found


def taken_out(example: Chat | Pair) -> tuple[Chat | Pair, list[Reference]]:
    """Without the parts that are sounds, and those."""
    parts = example.pictures if isinstance(example, Chat) else []
    if isinstance(example, Pair) or not (named := [each for each in parts if each.is_sound]):
        return example, []

    def without(turn: Message) -> Message:
        marks = [" " if each.is_sound else PICTURE for each in turn.pictures]
        content = "".join(text + mark for text, mark in zip(turn.texts, [*marks, ""], strict=True))
        return turn._replace(
            content=content, pictures=tuple(p for p in turn.pictures if not p.is_sound)
        )

    return example._replace(messages=tuple(map(without, example.messages))), named


def put_in(
    example: Chat | Pair, named: Sequence[Reference], given: Sequence[Sound], folder: Path | None
) -> Chat | Pair:
    """Before the user's first turn. Those that are `given` fill the parts that name none."""
    own = [Sound.of(each.value, each.field, folder) for each in named if each.value is not None]
    if (wanted := len(named) - len(own)) and wanted != len(given):
        raise BadRowError(
            f"this row has {count(len(given), 'sound')}, and its messages have places for "
            f"{wanted}.\nExpected one for each."
        )
    # A row may name one sound both ways.
    if not (sounds := tuple({each.digest: each for each in (*own, *given)}.values())):
        return example
    if isinstance(example, Pair):
        reply = Message("assistant", example.completion, trained=True)
        example = Chat((Message("user", example.prompt), reply) * (not example.is_plain))
    messages = list(example.messages)
    if (turn := next((n for n, each in enumerate(messages) if each.role == "user"), None)) is None:
        raise BadRowError("this row has a sound, and no prompt.\nExpected one to put it in.")
    require_no_mark("".join((asked := messages[turn]).texts), f"message {turn}")
    content = PICTURE * len(sounds) + asked.content
    messages[turn] = asked._replace(content=content, pictures=sounds + asked.pictures)
    return example._replace(messages=tuple(messages))
