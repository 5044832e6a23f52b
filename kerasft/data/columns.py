"""Finds the columns of rows that have no layout: prompts, and texts with labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kerasft._internal.errors import InputError, suggest
from kerasft.data import fields, layouts, media
from kerasft.data.chats.messages import Chat, Message, holds_chat, parse_messages
from kerasft.data.completions import Found, Pair, chat_of, opened, pair_of
from kerasft.data.layouts import listed, simple
from kerasft.data.pictures.placing import Gallery, placed
from kerasft.data.sources.base import BadRowError, MessagesCell, Passage


@dataclass(frozen=True)
class Columns:
    """Each of our names has its spellings, of which the first is the usual one."""

    spellings: Mapping[str, Sequence[str]]
    # The user's own choice of columns, by our names.
    given: Mapping[str, str]

    def __post_init__(self) -> None:
        if not isinstance(self.given, Mapping):
            example = f'{{"{next(iter(self.spellings))}": "body"}}'
            raise InputError(f"columns must be a dict, as in {example}. Received: {self.given!r}.")

    def count(self, names: Sequence[str]) -> int:
        """How many of ours a table's possible header has."""
        return sum(bool(self._matching(names, name)) for name in self.spellings)

    def find(self, row: Mapping[Any, Any], name: str, in_order: bool = False) -> str | None:
        """Several spellings are ambiguous, unless one is the usual or they count `in_order`."""
        found = self._matching(list(row), name)
        if not found and name in self.given:
            wanted = self.given[name]
            raise BadRowError(
                f'there is no column "{wanted}".\nThe columns are: {listed(row)}.'
                f"{suggest(wanted, map(str, row))}"
            )
        filled = [column for column in found if not fields.is_missing(row[column])] or found[:1]
        if len(filled) > 1 and simple(filled[0]) != name and not in_order:
            choices = " or ".join(f"--columns {name}={column}" for column in filled)
            raise InputError(f"The {name} may be in {listed(filled)}. Choose with {choices}.")
        return filled[0] if filled else None

    def require(self, row: Mapping[Any, Any], name: str) -> str:
        if (column := self.find(row, name)) is None:
            raise BadRowError(
                f'there is no "{name}".\nThe columns are: {listed(row)}. Say which it is, as in '
                f"--columns {name}=NAME, and pass --no-header if a table has no header."
            )
        return column

    def _matching(self, names: Sequence[Any], name: str) -> list[Any]:
        taken = {simple(column) for own, column in self.given.items() if own != name}
        spellings = [self.given[name]] if name in self.given else self.spellings.get(name, ())
        wanted = [each for each in map(simple, spellings) if each not in taken]
        return sorted(
            (column for column in names if simple(column) in wanted),
            key=lambda column: wanted.index(simple(column)),
        )


def conversation(
    row: Mapping[Any, Any], column: str, reply: str | None = None, gallery: Gallery | None = None
) -> Chat | Pair:
    """What that column says, with the reply in another, and whatever a chat takes beside them."""
    whole = _conversation(row, column, reply, gallery)
    given = gallery.media(row) if gallery else []
    if given and isinstance(whole, Pair) and not reply:
        whole = Chat((Message("user", whole.prompt),))
    return placed(whole, given, gallery)


def _conversation(
    row: Mapping[Any, Any], column: str, reply: str | None, gallery: Gallery | None
) -> Chat | Pair:
    found: Found = {"prompt": (value := row[column], column)}
    if isinstance(value, Passage):
        raise BadRowError(
            "a text file is one long text.\nExpected a row for each example: save them as CSV or "
            "as JSON Lines."
        )
    if fields.is_blank(value.strip() if isinstance(value, str) else value):
        fields.refuse(column, value, "a text or a list of messages")
    hears = bool(gallery and gallery.hears)
    for other in row:
        if media.is_unseen(simple(other), bool(gallery), hears) and other != column:
            media.refuse_media(row, other, found, False)
    found = {**layouts.beside_prompt(row, column), **found}
    if reply:
        return pair_of({**found, "completion": (row[reply], reply)})
    if isinstance(value, list | Mapping | MessagesCell) or holds_chat(value):
        found = opened(found, ["prompt"])
        return chat_of(parse_messages(*found["prompt"]), found)
    whole = pair_of({**found, "completion": ("", column)})
    return whole._replace(messages=whole.messages[:-1]) if isinstance(whole, Chat) else whole
