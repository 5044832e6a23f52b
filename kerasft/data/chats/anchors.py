"""Finds where each piece of a chat lands in its rendering.

The chat is rendered a second time, with a numbered mark inside each piece. Without the marks the
two texts must be equal. So a place is exact even where a reply also occurs in a prompt, and a
piece that the template leaves out shows as a missing mark.
"""

import re
from collections.abc import Container
from typing import Literal, NamedTuple

from kerasft.data.chats.messages import PICTURE, Chat, Message

_MARK = "7301958462"
MARKS = re.compile(rf"{_MARK}(\d{{7}})")
# How data sets write reasoning inside a reply's text.
THINK, END_OF_THINK = "<think>", "</think>"

Kind = Literal["text", "reasoning", "call"]


class Piece(NamedTuple):
    turn: int
    kind: Kind
    # Without outer white space, which a template may trim.
    text: str
    # Where it starts in the message's content, or -1 if it is not part of that.
    offset: int
    # How far into it the mark is.
    cut: int


class Anchor(NamedTuple):
    """A piece in the rendering. `start` and `stop` are exact if it is there word for word."""

    at: int
    start: int
    stop: int
    number: int
    piece: Piece


def mark_of(number: int) -> str:
    return f"{_MARK}{number:07d}"


def marked(chat: Chat, bare: Container[int]) -> tuple[Chat, list[Piece]]:
    """The turns in `bare` get no mark."""
    pieces: list[Piece] = []
    messages = [
        message if turn in bare else _marked_message(message, turn, pieces)
        for turn, message in enumerate(chat.messages)
    ]
    return Chat(tuple(messages), chat.tools, chat.variables), pieces


def _marked_message(message: Message, turn: int, pieces: list[Piece]) -> Message:
    def put(kind: Kind, text: str, offset: int = -1) -> str:
        if not (core := text.strip()):
            return text
        # Between words, the mark leaves alone the tags that a template tests either end for.
        words = core.rsplit(None, 1)
        before, cut = len(text) - len(text.lstrip()), len(words[0])
        pieces.append(Piece(turn, kind, core, offset if offset < 0 else offset + before, cut))
        return text[: before + cut] + mark_of(len(pieces) - 1) + text[before + cut :]

    role, content, trained, reasoning, calls, labels, pictures = message
    if role == "assistant" and (end := content.rfind(END_OF_THINK)) >= 0:
        start = content.find(THINK, 0, end)
        start, rest = 0 if start < 0 else start + len(THINK), end + len(END_OF_THINK)
        thought = put("reasoning", content[start:end], start)
        content = content[:start] + thought + END_OF_THINK + put("text", content[rest:], rest)
    elif pictures:
        content = PICTURE.join(put("text", text) for text in message.texts)
    else:
        content = put("text", content, 0)
    if reasoning or calls:
        reasoning = put("reasoning", reasoning)
        calls = tuple(call._replace(name=put("call", call.name)) for call in calls)
    return Message(role, content, trained, reasoning, calls, labels, pictures)


def find(text: str, marked_text: str, pieces: list[Piece]) -> list[Anchor] | None:
    """Every mark, in the order of the text; or `None` if the marks changed the rendering."""
    parts = MARKS.split(marked_text)
    if "".join(parts[::2]) != text:
        return None
    anchors, at = [], 0
    for before, digits in zip(parts[::2], parts[1::2], strict=False):
        at += len(before)
        piece = pieces[number := int(digits)]
        anchors.append(Anchor(at, at - piece.cut, at - piece.cut + len(piece.text), number, piece))
    return anchors
