"""Keeps a control token's spelling in a user's text from becoming that token.

Such a spelling is broken by a mark while the template is rendered, so that every whole spelling
in the result is the template's own. Those get other names, and the marks are taken out. The text
then goes to a copy of the tokenizer that knows the control tokens by their other names alone. So
the user's spelling is tokenized as any text is, together with what stands around it.
"""

import bisect
import functools
import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tokenizers

from kerasft.data.chats.messages import Call, Chat, Message
from kerasft.data.sources.base import BadRowError

# Digits come through any filter of a template as they are.
_MARK = "5820463917046"
# Unicode sets these aside for a program's own use. One takes the place of a name's first character.
_STAND_INS = [chr(code) for code in range(0xFDD0, 0xFDF0)]
_STAND_IN = re.compile(f"[{''.join(_STAND_INS)}]")


class ControlTokens:
    """`markup` are those of `tokens` that a reply may use, such as reasoning and tool-call tags."""

    def __init__(self, backend: Any, tokens: Collection[str], markup: Collection[str]) -> None:
        self._original, tokens = backend, {token for token in tokens if len(token) > 1}
        firsts = dict(zip(sorted({token[0] for token in tokens}), itertools.cycle(_STAND_INS)))
        self._names = {token: firsts[token[0]] + token[1:] for token in tokens}
        self._any, self._in_reply = _any_of(tokens), _any_of(tokens - set(markup))

    def are_in(self, text: str) -> bool:
        """A tokenizer may fold other forms of a character, such as the full-width, into its own."""
        return bool(self._any.search(unicodedata.normalize("NFKC", text)) or self._any.search(text))

    def marked_chat(self, chat: Chat) -> Chat | None:
        """The chat with a mark in each spelling that is only text; `None` if it has none."""
        texts = list[str]()
        _each_text(chat, lambda text, _: texts.append(text) or text)  # type: ignore[func-returns-value]
        if not self.are_in(whole := "\n".join(texts)):
            return None
        require_no_stand_in(whole)

        def mark(text: str, is_reply: bool) -> str:
            return (self._in_reply if is_reply else self._any).sub(_broken, text)

        return _each_text(chat, mark)

    def marked(self, text: str) -> str:
        require_no_stand_in(text)
        return self._any.sub(_broken, text)

    def renamed(self, text: str, places: Sequence[int] = ()) -> tuple[str, list[int]]:
        """A marked text as `backend` takes it, and where each of `places` is in that."""
        marks = [found.start() for found in re.finditer(_MARK, text)]
        moved = [place - len(_MARK) * bisect.bisect_left(marks, place) for place in places]
        return self._any.sub(lambda found: self._names[found[0]], text).replace(_MARK, ""), moved

    @functools.cached_property
    def backend(self) -> Any:
        """The names change in the vocabulary too, where pieces could otherwise join into one."""
        definition, names = json.loads(self._original.to_str()), self._names
        for token in definition["added_tokens"]:
            token["content"] = names.get(token["content"], token["content"])
        model = definition["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {names.get(piece, piece): i for piece, i in model["vocab"].items()}
        else:
            model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
        if unknown := model.get("unk_token"):
            model["unk_token"] = names.get(unknown, unknown)
        if merges := model.get("merges"):
            model["merges"] = [m for m in merges if names.keys().isdisjoint([*m, "".join(m)])]
        return tokenizers.Tokenizer.from_str(json.dumps(definition))


def unmarked(message: str) -> str:
    return message.replace(_MARK, "")


def _broken(found: re.Match[str]) -> str:
    return found[0][0] + _MARK + found[0][1:]


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    """Grouped by their starts, since a tokenizer may reserve thousands."""
    ordered = sorted(tokens, key=lambda token: (token[:2], -len(token), token))
    groups = (
        f"{re.escape(start)}(?:{'|'.join(re.escape(token[2:]) for token in group)})"
        for start, group in itertools.groupby(ordered, lambda token: token[:2])
    )
    return re.compile("|".join(groups) or "(?!)")


def require_no_stand_in(text: str) -> None:
    if found := _STAND_IN.search(text):
        raise BadRowError(
            f"this text holds a special token's spelling and {found[0]!a}, which Unicode sets "
            "aside as not a character.\nExpected text without it."
        )


def _each_text(chat: Chat, change: Callable[[str, bool], str]) -> Chat:
    """`change` is told whether the text is a reply's own."""

    def inside(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {change(key, False): inside(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(inside, value))
        return change(value, False) if isinstance(value, str) else value

    def turn(message: Message) -> Message:
        role, content, trained, reasoning, calls, labels, pictures = message
        content = change(content, role == "assistant")
        if reasoning or calls or labels:
            reasoning, labels = change(reasoning, True), inside(labels)
            calls = tuple(Call(*map(inside, call)) for call in calls)
        return Message(role, content, trained, reasoning, calls, labels, pictures)

    return Chat(tuple(map(turn, chat.messages)), inside(chat.tools), inside(chat.variables))
